import json
import os
import pty
import subprocess

import pytest
from typer.testing import CliRunner

import hudi_flight
from hudi_flight_tools.cli import app
from tests.support.server import COMMAND, serving

SCRIPT = """
CREATE TABLE t (id INT PRIMARY KEY, note STRING, tags ARRAY<INT>); -- not here; nor here
INSERT INTO t VALUES (1, 'a;' || chr(27) || '[2J', [1]), (20, NULL, NULL);;
SELECT * FROM t ORDER BY id
"""


def run(*arguments, input=None):
    return CliRunner().invoke(app, ["sql", *map(str, arguments)], input=input)


@pytest.mark.sql
def test_a_script_on_a_warehouse_in_each_format(tmp_path):
    script = tmp_path / "script.sql"
    script.write_text(SCRIPT)
    place = ("--warehouse", tmp_path / "warehouse")
    assert run(*place, "--file", script).stdout.splitlines()[1:] == [
        "2 rows changed",
        "id | note      | tags",
        "---+-----------+-----",
        " 1 | a;\\x1b[2J | [1]",
        "20 | NULL      | NULL",
        "(2 rows)",
    ]
    as_csv = run(*place, "--format", "csv", input="DELETE FROM t WHERE false; FROM t ORDER BY id")
    assert as_csv.stdout == '"id","note",tags\n1,"a;\x1b[2J","[1]"\n20,,\n'
    as_json = run(*place, "--format", "json", "SELECT id, id, 'nan'::DOUBLE x FROM t WHERE id = 1")
    assert json.loads(as_json.stdout) == {"id": 1, "id_": 1, "x": "NaN"}


def test_exit_codes(tmp_path):
    with serving(tmp_path) as wire:
        failed = run("--url", wire.url, "SELECT 1 a; FROM missing; CREATE TABLE t (a INT)")
        assert (failed.exit_code, failed.stdout.splitlines()[-1]) == (4, "(1 row)")
        assert failed.stderr.startswith('Error: [not_found] no table "missing"')
        assert not list(wire.client.list_flights())
    assert run("--url", wire.url, "SELECT 1").exit_code == 3
    assert run("--warehouse", tmp_path, "--format", "xml", "SELECT 1").exit_code == 2
    late = run("--warehouse", tmp_path, "SELECT error('x' || range) FROM range(1)")
    assert (late.exit_code, late.stderr[:24]) == (1, "Error: [invalid_request]")


@pytest.mark.parametrize("channel", ["--url", "--warehouse"])
def test_a_script_has_one_connection_and_rolls_back_at_its_end(wire, warehouse, name, channel):
    place = (channel, wire.url if channel == "--url" else warehouse, "--format", "csv")
    done = run(
        *place,
        f"""
        CREATE TABLE {name}.t (id INT); USE {name}; CREATE TEMP TABLE x AS SELECT 1 AS id;
        BEGIN; INSERT INTO t FROM x; COMMIT; BEGIN; DELETE FROM t; ROLLBACK
        """,
    )
    assert done.exit_code == 0
    assert done.stderr.splitlines()[-3:] == ["BEGIN", "1 row changed", "ROLLBACK"]
    for ending, exit_code in ("", 0), ("FROM missing", 4):
        left = run(*place, f"BEGIN; DELETE FROM {name}.t; {ending}")
        assert left.exit_code == exit_code
        assert "the open transaction is rolled back" in left.stderr
    assert run(*place, f"FROM {name}.t").stdout.split() == ["id", "1"]
    assert not [*warehouse.glob(".connections/*"), *warehouse.glob(".transactions/logs/*")]


def test_the_client_runs_sql(wire, name):
    with hudi_flight.connect(wire.url) as connection:
        made = connection.sql(f"CREATE TABLE {name} AS SELECT '{'é' * 200}' AS text")
        assert made.read_all().to_pylist() == [{"count": 1}]
        assert connection.sql(f"FROM {name}").read_all().to_pylist() == [{"text": "é" * 200}]
        with pytest.raises(hudi_flight.InvalidRequestError, match="x0"):
            connection.sql("SELECT error('x' || range) FROM range(1)").read_all()


@pytest.mark.sql
def test_the_prompt_outlives_errors_and_keeps_history(wire, tmp_path):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"FROM missing;\nSELECT 6 *\n7 AS answer;\nquit\n")
    environment = os.environ | {"HOME": str(tmp_path), "HUDI_FLIGHT_URL": wire.url}
    with os.fdopen(keyboard, "rb", 0) as screen:
        subprocess.run(
            [COMMAND, "sql"],
            stdin=terminal,
            stdout=terminal,
            stderr=terminal,
            env=environment,
            timeout=60,
            check=True,
        )
        shown = b""
        while b"(1 row)" not in shown:
            shown += screen.read(4096)
        os.close(terminal)
    assert b"[not_found]" in shown
    assert b"42" in shown
    assert "missing" in (tmp_path / ".hudi_flight_history").read_text()
