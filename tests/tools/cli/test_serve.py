import signal
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from hudi_flight_engine.errors import HudiError
from hudi_flight_server.server import Server
from hudi_flight_tools.cli import app
from tests.support.server import COMMAND, Wire, serve_process

ROW = (1, "sf", 1, 10.0)
STEPS = ["create", "load", "upsert", "delete", "snapshot", "time travel", "incremental", "compact"]


def test_serve_until_a_signal(wire, warehouse, tmp_path):
    wire.create_trips("trips", ROW)
    mount = f"mounted={warehouse / 'trips'}"
    with serve_process(tmp_path / "new", "--table", mount, "--no-maintenance") as (process, url):
        served = Wire(url)
        assert served.rows("mounted") == [ROW]
        served.create_trips("own")
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 0
    assert (tmp_path / "new" / "own" / ".hoodie").is_dir()


def test_a_port_in_use_is_explained(wire, tmp_path):
    with pytest.raises(HudiError, match="is the port in use"):
        Server(tmp_path, port=int(wire.url.rpartition(":")[2]))


def test_a_mount_with_no_table_is_explained(tmp_path):
    line = [COMMAND, "serve", tmp_path, "--port", "0", "--table", f"trips={tmp_path / 'nothing'}"]
    result = subprocess.run(line, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith('Error: cannot mount "trips"')


@pytest.mark.parametrize(
    "options", [["--table", "trips"], ["--table", "a=x", "--table", "a=y"], ["--token-file", "x"]]
)
def test_a_bad_option_starts_no_server(tmp_path, options):
    result = CliRunner().invoke(app, ["serve", str(tmp_path), "--port", "0", *options])
    assert result.exit_code == 2
    assert options[0] in result.stderr


def test_help_loads_nothing_heavy():
    line = [sys.executable, "-X", "importtime", COMMAND, "--help"]
    result = subprocess.run(line, capture_output=True, text=True, check=True)
    assert "serve" in result.stdout
    loaded = {line.split()[-1].partition(".")[0] for line in result.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"pyarrow", "numpy", "rich", "sqlglot", "hudi_flight", "hudi_flight_engine"}


def test_the_demo_shows_each_step_with_its_rows():
    result = CliRunner().invoke(app, ["demo"], catch_exceptions=False)
    lines = [line for line in result.stdout.splitlines() if " rows " in line and " ms " in line]
    rows = {line[:12].strip(): int(line[12:].split()[0].replace(",", "")) for line in lines}
    assert list(rows)[: len(STEPS)] == STEPS
    assert rows["time travel"] == rows["load"] > rows["upsert"] > rows["delete"] > 0
    assert 0 < rows["compact"] <= rows["snapshot"]
    assert rows["snapshot"] == rows["read again"] == rows["load"] + 1000 - rows["delete"]
