"""pyproject.toml declares what the code imports, with the bounds that it needs."""

import ast
import re
import sys
import tomllib
from importlib.metadata import distributions
from pathlib import Path

import pytest

from tests.lowest.pins import PYPROJECT, pin_to_lowest

SETTINGS = tomllib.loads(PYPROJECT.read_text())
PACKAGES = [
    PYPROJECT.parent / one
    for one in SETTINGS["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
]
EXTRAS = SETTINGS["project"]["optional-dependencies"]
REQUIREMENTS = {
    re.match(r"[\w.-]+", one)[0]: one
    for group in ("azure", "dbt", "kafka", "postgres", "spark", "sqlalchemy")
    for one in [*SETTINGS["project"]["dependencies"], *EXTRAS[group]]
}
IMPORT = re.compile(
    r"^ *(import [\w.]+(?: as \w+)?|from [\w.]+ import (?:\([^)]*\)|[\w, ]+))(?:  #.*)?$", re.M
)
"""Parsing only these statements is many times faster than parsing whole files."""
USERS_OWN = {"pandas", "polars"}
"""They are imported only for a caller who passes or asks for their frames."""


@pytest.fixture(scope="module")
def imported():
    """The full name of everything that the product imports from another library."""
    names = set()
    for file in (file for package in PACKAGES for file in package.rglob("*.py")):
        for node in ast.parse("\n".join(IMPORT.findall(file.read_text()))).body:
            if isinstance(node, ast.Import):
                names.update(alias.name for alias in node.names)
            else:
                names.update(f"{node.module}.{alias.name}" for alias in node.names)
    no_library = {*sys.stdlib_module_names, *(package.name for package in PACKAGES)}
    return {name for name in names if name.partition(".")[0] not in no_library}


@pytest.fixture(scope="module")
def find_library():
    """Maps an imported name to its distribution. Several of them share `azure` and `google`."""
    owners = {}
    for distribution in distributions():
        for line in (distribution.read_text("RECORD") or "").splitlines():
            if (file := line.partition(",")[0]).endswith("/__init__.py"):
                owners[Path(file).parent.parts] = distribution.name

    def find(name):
        parts = tuple(name.split("."))
        found = (owners.get(parts[:length]) for length in range(len(parts), 0, -1))
        return next(filter(None, found), parts[0]).lower().replace("_", "-")

    return find


def test_every_imported_library_is_declared(imported, find_library):
    assert set(map(find_library, imported)) - REQUIREMENTS.keys() == USERS_OWN


def test_a_library_whose_private_names_are_imported_has_an_upper_bound(imported, find_library):
    libraries = {find_library(name) for name in imported if "._" in name}
    assert "duckdb" in libraries
    assert [one for one in libraries if "<" not in REQUIREMENTS[one]] == []


def test_a_pin_is_the_lower_bound_and_keeps_its_marker():
    assert pin_to_lowest("a-b>=1.2,<2; os_name < 'x'") == "a-b==1.2; os_name < 'x'"
    with pytest.raises(ValueError, match="must begin with NAME>=VERSION"):
        pin_to_lowest("a-b")
