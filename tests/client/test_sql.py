"""`Connection.sql`: its parameters, and the frames of its result."""

from datetime import UTC, date, datetime
from decimal import Decimal

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pytest

from hudi_flight import InvalidRequestError
from tests.support.access import sql_command, sql_put
from tests.support.server import refused, tuples

NEW_ROWS = [(4, "rome", 1, None), (5, "it's", 1, 0.5)]
NEW_DICTS = [dict(zip(["id", "city", "ts", "fare"], row, strict=True)) for row in NEW_ROWS]


def values(result):
    return [tuple(row.values()) for row in result.to_arrow().to_pylist()]


@pytest.mark.parametrize(
    ("condition", "parameters"),
    [
        ("city = ? AND fare > ?", ["sf", 10]),
        ("fare > $2 AND city = $1", ("sf", 10)),
        ("city = $city AND fare > $n AND id < $n", {"n": 10, "unused": 1, "city": "sf"}),
        ("city = :city AND fare > :n", {"n": 10, "city": "sf"}),
        ("id = ANY(?)", [[2, 7]]),
        ("id = 2", []),
    ],
)
def test_a_query_takes_parameters(db, table, condition, parameters):
    assert values(db.sql(f"SELECT id FROM {table.name} WHERE {condition}", parameters)) == [(2,)]


def test_values_come_back_as_they_were_sent(db):
    sent = (None, True, 2**62, 0.1, "'; --?", b"\0\xff", Decimal("1.50"), date(2026, 3, 15))
    sent += (datetime(2026, 3, 15, 1, 2, 3, 4, UTC), [1, None], {"a": 1})
    columns = ", ".join(f"? AS c{number}" for number in range(len(sent)))
    assert values(db.sql(f"SELECT {columns}", sent)) == [sent]


@pytest.mark.parametrize(
    ("marks", "rows"),
    [
        ("?, ?, ?, ?", NEW_ROWS),
        ("$id, $city, $ts, $fare", [dict(reversed(row.items())) for row in NEW_DICTS]),
        ("?, ?, ?, ?", pd.DataFrame(NEW_DICTS)),
        ("$id, $city, $ts, $fare", pl.DataFrame(NEW_DICTS).select("fare", "ts", "city", "id")),
    ],
)
def test_many_rows_make_one_commit(db, table, marks, rows):
    before = len(table.history())
    assert values(db.sql(f"INSERT INTO {table.name} VALUES ({marks})", rows)) == [(2,)]
    assert tuples(table.scan(filter="id > 3").to_arrow()) == NEW_ROWS
    assert len(table.history()) == before + 1


def test_an_empty_frame_changes_nothing(db, table):
    nothing = pa.table({"id": pa.array([], pa.int64())})
    assert values(db.sql(f"DELETE FROM {table.name} WHERE id = ?", nothing)) == [(0,)]


def test_a_request_id_covers_the_parameters(db, table):
    update = f"UPDATE {table.name} SET fare = fare + ? WHERE id = 1"
    for _ in range(2):
        db.sql(update, [1], request_id="once")
    with pytest.raises(InvalidRequestError, match="request id"):
        db.sql(update, [2], request_id="once")
    assert table.get(1)["fare"].to_pylist() == [11]


@pytest.mark.parametrize(
    ("text", "parameters", "message"),
    [
        ("SELECT ?, ?", [1], "2 parameters, but 1"),
        ("SELECT 1", [1], "0 parameters, but 1"),
        ("SELECT ?", {"a": 1}, r"no \$name"),
        ("SELECT $a", [1], 'one value named "a"'),
        ("SELECT $a, ?", [1, 2], "write all parameters as"),
        ("SELECT ?", [(1,), (2,)], "one row of parameters"),
        ("SELECT ?", [(1,), (2, 3)], "same length"),
        ("SELECT $a", [{"a": 1}, {"b": 1}], "same names"),
        ("SELECT ?", [object()], "cannot be turned into Arrow"),
    ],
)
def test_parameters_that_do_not_fit_are_refused(db, text, parameters, message):
    with pytest.raises(InvalidRequestError, match=message):
        db.sql(text, parameters)


def test_a_text_is_not_taken_for_its_letters(db):
    with pytest.raises(TypeError, match="not str"):
        db.sql("SELECT ?, ?", "sf")


def test_parameters_with_no_end_change_nothing(wire, name):
    wire.create_trips(name, (1, "sf", 1, 10.0))
    delete = sql_command("CommandStatementQuery", query=f"DELETE FROM {name} WHERE id = ?")
    with refused("invalid_request", "no explicit end"):
        sql_put(wire, delete, pa.table({"id": [1]}))
    assert len(wire.rows(name)) == 1


def test_a_result_gives_frames(db):
    query = "SELECT * FROM (VALUES (9007199254740993, ['a'::ENUM('a')]), (NULL, [])) t(n, e)"
    assert db.sql(query).to_pandas()["n"].tolist() == [2**53 + 1, None]
    assert db.sql(query).to_polars().rows() == [(2**53 + 1, ["a"]), (None, [])]
    assert db.sql(f"{query} WHERE false").to_pandas().columns.tolist() == ["n", "e"]


def test_a_result_is_a_reader_to_other_libraries(db):
    query = "SELECT range AS n FROM range(300000)"
    result = db.sql(query)
    assert isinstance(result, pa.RecordBatchReader)
    with duckdb.connect() as duck:
        assert duck.from_arrow(result).sum("n").fetchall() == [(sum(range(300_000)),)]
    assert ds.Scanner.from_batches(db.sql(query)).count_rows() == 300_000
    assert db.sql(query).read_pandas()["n"].tolist() == list(range(300_000))


def test_a_result_that_fails_or_is_closed_does_not_just_end(db):
    failing = "SELECT if(range < 3000000, range, error('late')) FROM range(3000001)"
    with pytest.raises(InvalidRequestError, match="late"):
        db.sql(failing).to_arrow()
    with db.sql("SELECT * FROM range(1000000000)") as result:
        result.read_next_batch()
    with pytest.raises(InvalidRequestError, match="closed"):
        result.read_all()
