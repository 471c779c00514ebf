"""What a default JDBC connection remembers. Connections.java does the talking."""

import subprocess
from pathlib import Path

import pytest

from tests.server.sql.test_jdbc import DRIVER

pytestmark = pytest.mark.sql


def test_a_connection_remembers(wire, sql):
    sql.update("CREATE TABLE t AS SELECT 'default' AS place")
    sql.update("CREATE TABLE sales.t AS SELECT 'sales' AS place")
    results = {
        "CREATE TEMP TABLE x AS SELECT 'temporary' AS place": None,
        "FROM t": "sales",
        "USE default": None,
        "SELECT place FROM t": "default",
        "FROM x": "temporary",
        "BEGIN": None,
        "DELETE FROM t": None,
        "SELECT count(*) FROM t": "0",
        "ROLLBACK": None,
        "SELECT count(*) FROM t AS again": "1",
        "START TRANSACTION": None,
        "INSERT INTO t FROM x": None,
        "COMMIT": None,
        "BEGIN TRANSACTION": None,
        "DELETE FROM t WHERE true": None,
    }
    url = wire.url.replace("grpc:", "jdbc:arrow-flight-sql:") + "/?useEncryption=false&schema=sales"
    options = ["--add-opens=java.base/java.nio=ALL-UNNAMED", "-XX:TieredStopAtLevel=1"]
    program = Path(__file__).with_name("Connections.java")
    command = ["java", *options, "-cp", DRIVER, program, url, *results]
    run = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.splitlines() == list(filter(None, results.values()))
    assert sql.rows("FROM t ORDER BY place") == [("default",), ("temporary",)]
