"""Our JDBC driver against a real server. Editor.java does the talking."""

import os
import subprocess
from pathlib import Path

import pytest

from hudi_flight_engine.errors import StorageError
from hudi_flight_server.sql import runner
from hudi_flight_server.sql.catalog.types import list_type_info
from hudi_flight_server.sql.transactions import TransactionStatement, run_transaction_statement
from tests.server.sql.test_jdbc import DRIVER

pytestmark = pytest.mark.sql

SOURCES = Path(__file__).parents[3] / "clients" / "java" / "jdbc"


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def losing_one_answer():
    """Make the first COMMIT in the schema `unlucky` fail, after it has taken effect."""
    errors = [StorageError("the answer was lost")]

    def run_statement(execution, tree, parameters):
        result = run_transaction_statement(execution, tree, parameters)
        is_unlucky = execution.tables.session.connection.schema == "unlucky"
        if is_unlucky and tree.name == "COMMIT" and errors:
            raise errors.pop()
        return result

    return run_statement


@pytest.fixture(scope="module")
def found(wire, sql, tmp_path_factory):
    sql.update("CREATE TABLE t (id INT PRIMARY KEY, n INT)")
    sql.update("CREATE TABLE shop.items (id INT, size STRING DEFAULT 'M') COMMENT 'For sale'")
    sql.update("CREATE SCHEMA unlucky")
    classes = tmp_path_factory.mktemp("classes")
    files = [*SOURCES.rglob("*.java"), Path(__file__).with_name("Editor.java")]
    quick = "-XX:TieredStopAtLevel=1"
    run("javac", f"-J{quick}", "--release", "11", "-cp", DRIVER, "-d", classes, *files)
    path = os.pathsep.join(map(str, [classes, SOURCES, DRIVER]))
    url = wire.url.replace("grpc:", "jdbc:hudi-flight:") + "?useEncryption=false"
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(runner._HANDLERS, TransactionStatement, losing_one_answer())
        opens = "--add-opens=java.base/java.nio=ALL-UNNAMED"
        output = run("java", opens, quick, "-cp", path, "Editor", url)
    return dict(line.split("=", 1) for line in output.splitlines())


def test_a_rollback_undoes_and_a_commit_keeps(found):
    assert found["uncommitted"] == "(1) ()"
    assert found["rolled back"] == "()"
    assert found["prepared"] == "(1;3)"


def test_switching_to_auto_commit_commits(found):
    assert found["switched"] == "(1;3) (1) true"
    assert found["auto-committed"] == "(1;2)"
    assert found["commit in auto-commit mode"] == "25000 25000"


def test_batches_are_part_of_the_transaction(found):
    assert found["prepared batch"] == "[-2, -2] 0 (1;2;3;4)"
    assert found["batch"] == "[2, 1] (5)"
    assert found["failed batch"] == "[1]"
    assert found["after batches"] == "(1;2)"


def test_manual_mode_outlasts_a_commit_in_sql(found):
    assert found["savepoint in SQL"] == "failed ()"
    assert found["after own statements"] == "(1;2)"


def test_the_connection_works_after_a_conflict(found):
    assert found["conflict"] == "40001"
    assert found["after the conflict"] == "11"
    assert found["no conflict"] == "failed failed"


def test_nothing_runs_until_a_commit_with_an_unknown_outcome_is_repeated(found):
    assert found["lost answer"] == "failed 25000 ok (1;2;3)"


def test_settings(found):
    assert found["schema"] == "hudi shop default 0"
    assert 'no schema "a"; USE \\"default"' in found["odd schema"]
    assert found["isolation"] == "4 unsupported"
    assert found["savepoints"] == "unsupported unsupported"
    assert found["read only"] == "false"


def test_metadata(found):
    types = sorted((one["data_type"], one["type_name"]) for one in list_type_info(None).to_pylist())
    assert found["types"] == ";".join(f"{name},{code}" for code, name in types)
    assert found["decimal"] == "18 38 precision,scale 38"
    assert found["transactions"] == "true 4 true false"
    assert found["remarks"] == "t,null;items,For sale"
    assert found["defaults"] == "null;'M'"
    assert found["default by number"] == "'M' false"
    assert found["ours"] == "true true true true"


def test_closing_rolls_back_and_ends_the_connection_on_the_server(found, warehouse):
    assert found["closed"] == "true true false 08003 (1;2;3)"
    assert list(warehouse.glob(".connections/*")) == []
