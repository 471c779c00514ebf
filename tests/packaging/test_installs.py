"""Each way of installing gives a command that works away from the checkout."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.packaging

ROOT = Path(__file__).parents[2]
GIT_URL = f"git+{ROOT.as_uri()}"
"""Installs what is committed, not the working tree."""
WHERE_FROM = "import hudi_flight_engine as engine; print(engine.__file__)"


def run(*line, cwd):
    result = subprocess.run(line, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def built_wheel(folder):
    """Made from the source distribution, which is thereby checked too."""
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT, cwd=folder)
    (wheel,) = folder.glob("*.whl")
    return wheel


def assert_runs_the_demo(environment, folder):
    scripts = environment / "bin"
    assert run(scripts / "python", "-c", WHERE_FROM, cwd=folder).startswith(str(environment))
    output = run(scripts / "hudi-flight", "demo", cwd=folder)
    assert "time travel" in output
    assert "compact" in output


def test_a_wheel_runs_the_demo(tmp_path, installed):
    assert_runs_the_demo(installed(built_wheel), tmp_path)


def test_a_wheel_has_the_dbt_adapter_and_leaves_dbt_its_own_files(installed):
    (folder,) = installed(built_wheel).glob("lib/*/site-packages/dbt")
    assert (folder / "adapters/hudi_flight/__init__.py").exists()
    assert (folder / "include/hudi_flight/dbt_project.yml").exists()
    assert (folder / "include/hudi_flight/macros/materializations/models.sql").exists()
    assert [*folder.glob("*.py"), *folder.glob("*/*.py")] == []


def test_dbt_can_be_installed_beside_the_server(tmp_path, installed):
    """The two must agree on a release of protobuf."""
    pip = installed(built_wheel) / "bin/pip"
    assert "dbt-core-1.11" in run(pip, "install", "--dry-run", "hudi-flight[dbt]", cwd=tmp_path)


def test_a_git_install_runs_the_demo(tmp_path, installed):
    """It finds its libraries among those of the wheel, which saves installing them all again."""
    environment = tmp_path / "env"
    run(sys.executable, "-m", "venv", environment, cwd=tmp_path)
    (theirs,), (own,) = (
        one.glob("lib/*/site-packages") for one in (installed(built_wheel), environment)
    )
    (own / "libraries.pth").write_text(str(theirs))
    run(environment / "bin/pip", "install", "--no-deps", "--force-reinstall", GIT_URL, cwd=tmp_path)
    assert_runs_the_demo(environment, tmp_path)
