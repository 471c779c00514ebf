"""Repeating a SQL write under its request id, from each client."""

import pyarrow as pa
import pytest
from adbc_driver_flightsql import dbapi
from typer.testing import CliRunner

import hudi_flight
from hudi_flight_engine.commit.inflight import OutcomeUnknownError
from hudi_flight_engine.write.coordinator import WriteCoordinator
from hudi_flight_tools.cli import app
from tests.support.sql import Sql, fails

ID = "/* hudi_request_id = 'job 7' */ "
HEADER = "adbc.flight.sql.rpc.call_header.hudi-ingest-request-id"


@pytest.fixture
def table(sql, name):
    sql.update(f"CREATE TABLE {name} PARTITIONED BY (day) AS SELECT 1 n, 'a' AS day")
    return name


@pytest.fixture
def lose_reply(monkeypatch):
    """The next write is committed, and then reports that its outcome is unknown."""

    def arrange():
        def write(self, *arguments):
            monkeypatch.undo()
            self.write(*arguments)
            raise OutcomeUnknownError(OSError())

        monkeypatch.setattr(WriteCoordinator, "write", write)

    return arrange


def numbers(sql, table):
    return sorted(sql.table(f"FROM {table}")["n"].to_pylist())


@pytest.mark.parametrize(
    ("text", "after"),
    [
        ("INSERT INTO {0} VALUES (2, 'a')", [1, 2]),
        ("INSERT INTO {0} SELECT n + 1, day FROM {0}", [1, 2]),
        ("INSERT OVERWRITE {0} VALUES (2, 'a')", [2]),
        ("INSERT OVERWRITE {0} PARTITION (day = 'a') VALUES (2)", [2]),
        ("UPDATE {0} SET n = n + 1", [2]),
        ("MERGE INTO {0} USING range(1) ON true WHEN MATCHED THEN UPDATE SET n = n + 1", [2]),
        ("DELETE FROM {0}", []),
        ("DELETE FROM {0} WHERE n = 9", [1]),
        ("TRUNCATE TABLE {0}", []),
        ("CALL erase('{0}', filter => 'true')", []),
    ],
)
def test_a_repeat_changes_nothing_and_another_statement_is_refused(sql, table, text, after):
    text = text.format(table)
    first = sql.rows(ID + text)
    sql.update(f"INSERT INTO {table} VALUES (9, 'a')")

    again = sql.rows(f"-- again\n{text} ; -- hudi_request_id='job%207'")
    assert again == first or text.startswith("CALL")
    with fails("invalid_request", "job 7", "an id of its own"):
        sql.update(f"{ID}INSERT INTO {table} VALUES (3, 'a')")
    assert numbers(sql, table) == [*after, 9]


def test_the_parameters_are_part_of_the_request(sql, table):
    text = f"{ID}INSERT INTO {table} VALUES (?, 'a')"
    with sql.connection.cursor() as cursor:
        for _ in range(2):
            cursor.executemany(text, [(2,), (3,)])
            assert cursor.rowcount == 2
        with fails("invalid_request", "different request"):
            cursor.executemany(text, [(2,), (4,)])
    assert numbers(sql, table) == [1, 2, 3]


@pytest.mark.parametrize(("rest", "rows"), [("(n INT)", []), ("AS SELECT 1 n", [1])])
def test_a_table_is_created_once(sql, name, rest, rows):
    for _ in range(2):
        sql.update(f"{ID}CREATE TABLE {name} {rest}")
    with fails("invalid_request", "different request"):
        sql.update(f"{ID}CREATE TABLE {name} {rest.replace('INT', 'DATE').replace('1', '2')}")
    with fails("already_exists"):
        sql.update(f"{ID.replace('7', '8')}CREATE TABLE {name} {rest}")
    assert numbers(sql, name) == rows


def test_an_id_is_never_ignored_by_a_change(sql, table):
    for text in ("DROP TABLE {}", "ALTER TABLE {} ADD COLUMN x INT", "CALL compact('{}')"):
        with fails("unsupported", "takes no request id"):
            sql.update(ID + text.format(table))
    for comment in (ID + ID, "/* hudi_request_id: 7 */", "/* hudi_request_id = '' */"):
        with fails("invalid_request", "one request id"):
            sql.update(f"{comment} DELETE FROM {table}")
    assert sql.rows(f"{ID}SELECT n FROM {table}") == [(1,)]


def test_other_comments_and_text_are_no_id(sql, table):
    for _ in range(2):
        sql.update(f"/* request_id='x' */ INSERT INTO {table} VALUES (length($${ID}$$), 'a')")
    assert numbers(sql, table) == [1, len(ID), len(ID)]


@pytest.mark.parametrize("mode", ["create", "create_append", "replace"])
def test_bulk_ingest_takes_a_header_that_statements_ignore(wire, name, mode):
    with dbapi.connect(wire.url, db_kwargs={HEADER: "load 1"}, autocommit=True) as connection:
        sql = Sql(connection)
        for _ in range(2):
            with connection.cursor() as cursor:
                assert cursor.adbc_ingest(name, pa.table({"n": [1]}), mode=mode) == 1
            sql.update(f"INSERT INTO {name} VALUES (2)")
        with connection.cursor() as cursor, fails("invalid_request", "different request"):
            cursor.adbc_ingest(name, pa.table({"n": [3]}), mode=mode)
        assert numbers(sql, name) == [1, 2, 2]


def test_a_header_can_be_for_one_ingest(sql, name):
    for request_id in ("a", "a", "b"):
        with sql.connection.cursor() as cursor:
            cursor.adbc_statement.set_options(**{HEADER: request_id})
            cursor.adbc_ingest(name, pa.table({"n": [1]}), mode="create_append")
    assert numbers(sql, name) == [1, 1]


def test_an_unknown_outcome_gives_advice_that_can_be_followed(sql, table, lose_reply):
    text = f"UPDATE {table} SET n = n + 1"
    lose_reply()
    with fails("storage", "look at the table", "/* hudi_request_id = '"):
        sql.update(text)
    lose_reply()
    with fails("storage", "repeat it with the same request_id"):
        sql.update(ID + text)
    assert (sql.update(ID + text), numbers(sql, table)) == (1, [3])


def test_the_client_retries_a_write_and_it_counts_once(wire, sql, table, lose_reply):
    text = f"-- a note\nUPDATE {table} SET n = n + 1"
    with hudi_flight.connect(wire.url) as db:
        lose_reply()
        assert db.sql(text).read_all().to_pylist() == [{"count": 1}]
        db.sql(text)
        for _ in range(2):
            db.sql(text, request_id="it's */ 100% é")
        with pytest.raises(hudi_flight.InvalidRequestError) as caught:
            db.sql(f"DELETE FROM {table}", request_id="it's */ 100% é")
    assert (caught.value.request_id, numbers(sql, table)) == ("it's */ 100% é", [4])


def test_a_script_can_be_run_again(wire, sql, name):
    insert = f"INSERT INTO {name} VALUES (1), (1)"
    script = (
        f"CREATE TABLE {name} (n INT PRIMARY KEY); {insert};" + f"UPDATE {name} SET n = n * 2;" * 2
    )
    command = ["sql", "--url", wire.url, "--request-id", "nightly", script]
    first, second = (CliRunner().invoke(app, command) for _ in range(2))

    assert (first.exit_code, second.exit_code, numbers(sql, name)) == (0, 0, [4])
    assert "Warning: 1 row repeats the key" in first.stderr
    assert (first.stdout.count("none now"), second.stdout.count("none now")) == (0, 4)
