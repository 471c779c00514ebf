"""JSON rows, sent through a server's actions as raw text, since their spelling is under test."""

import math
from datetime import UTC, date, datetime, time
from decimal import Decimal

import pyarrow as pa
import pytest

import hudi_flight
from hudi_flight_engine.schema.json_records import records_to_table
from tests.support.server import name, refused, warehouse, wire

__all__ = ["name", "warehouse", "wire"]

TYPES = {
    "id": "int",
    "small": "int",
    "big": "bigint",
    "single": "float",
    "double": "double",
    "flag": "boolean",
    "text": "string",
    "money": "decimal(30,2)",
    "day": "date",
    "at": "timestamp",
    "local": "timestamp_ntz",
    "blob": "binary",
    "days": "array<date>",
    "prices": "map<string,decimal(5,2)>",
    "place": "struct<name:string,since:date>",
}


def create(wire, table):
    schema = [{"name": name, "type": type} for name, type in TYPES.items()]
    wire.act("create_table", table=table, schema=schema, key=["id"])


def upsert(wire, table, column, text, options=""):
    records = f'[{{"id": 0}}, {{"id": 1, "{column}": {text}}}]'
    return wire.act_raw("upsert", f'{{"table": "{table}", {options} "records": {records}}}')


@pytest.fixture(scope="module")
def table(wire):
    create(wire, "values")
    return "values"


@pytest.mark.parametrize(
    ("column", "text", "expected"),
    [
        ("small", "3.0", 3),
        ("big", "9007199254740993", 2**53 + 1),
        ("big", "9007199254740993.0", 2**53 + 1),
        ("single", "0.1", pytest.approx(0.1)),
        ("double", "7", 7.0),
        ("double", '"-Infinity"', -math.inf),
        ("flag", "false", False),
        ("text", '"\\ud83d\\ude95"', "🚕"),
        ("money", "12345678901234567890.12", Decimal("12345678901234567890.12")),
        ("money", '"1.500"', Decimal("1.50")),
        ("money", "2", Decimal("2.00")),
        ("day", '"2026-03-15"', date(2026, 3, 15)),
        ("at", '"2026-03-15T14:25:30+02:00"', datetime(2026, 3, 15, 12, 25, 30, tzinfo=UTC)),
        ("at", '"2026-03-15 14:25:30.000001000"', datetime(2026, 3, 15, 14, 25, 30, 1, UTC)),
        ("local", '"2026-03-15T14:25:30"', datetime(2026, 3, 15, 14, 25, 30)),
        ("day", '"infinity"', date.max),
        ("at", '"Infinity"', datetime.max.replace(tzinfo=UTC)),
        ("local", '"-infinity"', datetime.min),
        ("blob", '"AP8="', b"\x00\xff"),
        ("days", '["2026-03-15", null]', [date(2026, 3, 15), None]),
        ("days", "[]", []),
        ("prices", '{"a": 1.10, "b": null}', [("a", Decimal("1.10")), ("b", None)]),
        ("prices", "{}", []),
        ("place", '{"since": "2026-03-15"}', {"name": None, "since": date(2026, 3, 15)}),
    ],
)
def test_a_value_is_read_by_its_column_type(wire, table, column, text, expected):
    upsert(wire, table, column, text)
    assert wire.rows(table, columns=["id", column]) == [(0, None), (1, expected)]


@pytest.mark.parametrize(
    ("column", "text"),
    [
        ("small", "1.5"),
        ("small", "2147483648"),
        ("small", "true"),
        ("small", '"1"'),
        ("big", "9223372036854775808"),
        ("big", "1.00000000000000000001"),
        ("single", "0.123456789012"),
        ("double", "9007199254740993"),
        ("double", "1e999"),
        ("flag", "1"),
        ("text", "5"),
        ("money", "1.005"),
        ("money", "1e40"),
        ("money", '"NaN"'),
        ("day", '"2026-03-15T10:00:00"'),
        ("day", "20000"),
        ("at", "1773584730"),
        ("at", '"2026-03-15T14:25:30.123456789Z"'),
        ("local", '"2026-03-15T14:25:30Z"'),
        ("blob", '"not base64"'),
        ("days", '"2026-03-15"'),
        ("prices", '[["a", 1]]'),
        ("place", '{"nmae": "x"}'),
        ("unknown", "1"),
    ],
)
def test_a_value_is_never_changed_to_fit(wire, table, column, text):
    with refused("schema_mismatch", column):
        upsert(wire, table, column, text)


def test_a_time_of_day_which_only_other_writers_tables_have():
    rows = records_to_table([{"clock": "14:25:30.5"}], pa.schema({"clock": pa.time64("us")}))
    assert rows.to_pylist() == [{"clock": time(14, 25, 30, 500_000)}]


def test_an_error_names_the_record_of_a_nested_value(wire, table):
    with refused("schema_mismatch", 'column "days", row 1', '"soon"'):
        upsert(wire, table, "days", '["2026-03-15", "2026-03-16", "soon"]')


def test_merge_grows_the_table_only_as_far_as_the_values_need(wire, name):
    def merge(column, text):
        upsert(wire, name, column, text, '"schema_strategy": "merge",')
        schema = wire.act("describe", table=name)["schema"]
        return next(each["type"] for each in schema if each["name"] == column)

    create(wire, name)
    assert merge("small", "7") == "int"
    assert merge("small", "2147483648") == "bigint"
    assert merge("extra", '{"n": [1, 2.5], "ok": true}') == "struct<n:array<double>,ok:boolean>"


def test_partial_tells_an_absent_field_from_a_null(wire, name):
    create(wire, name)
    wire.act("append", table=name, records=[{"id": 1, "text": "kept", "small": 5}])
    wire.act("upsert", table=name, partial=True, records=[{"id": 1, "small": None}])
    assert wire.rows(name, columns=["id", "text", "small"]) == [(1, "kept", None)]
    with refused("invalid_request", "same fields", '"text"'):
        wire.act("upsert", table=name, partial=True, records=[{"id": 1}, {"id": 2, "text": "x"}])


def test_a_partial_upsert_keeps_the_struct_fields_that_it_leaves_out(wire, name):
    with hudi_flight.connect(wire.url) as db:
        table = db.create_table(name, [{"id": 1, "s": {"a": 1, "b": 2}}], key="id")
        for sent in ({"a": 3}, {}):
            wire.act("upsert", table=name, partial=True, records=[{"id": 1, "s": sent}])
            assert wire.rows(name) == [(1, {"a": 3, "b": 2})]
        ragged = [{"id": 1, "s": {"a": 4}}, {"id": 2, "s": {"a": 4, "b": 4}}]
        with refused("invalid_request", "same fields", '"b"'):
            wire.act("upsert", table=name, partial=True, records=ragged)
        with pytest.raises(hudi_flight.InvalidRequestError, match=r'some lack "s\.b"'):
            table.upsert(ragged, partial=True)


@pytest.mark.parametrize("global_keys", [False, True])
def test_a_record_that_lacks_the_partition_column_is_not_given_a_null(wire, name, global_keys):
    with hudi_flight.connect(wire.url) as db:
        rows = [{"id": 1, "city": "sf"}]
        db.create_table(name, rows, key="id", partition_by="city", global_keys=global_keys)
    with refused("invalid_request", 'lack the partition column "city"'):
        wire.act("upsert", table=name, records=[{"id": 2, "city": "la"}, {"id": 1}])
    wire.act("upsert", table=name, records=[{"id": 2, "city": None}])
    assert sorted(wire.rows(name)) == [(1, "sf"), (2, None)]


def test_no_records_make_no_commit(wire, table):
    assert wire.act("upsert", table=table, records=[])["requested_time"] is None
    with refused("schema_mismatch", "no fields"):
        wire.act("append", table=table, records=[{}])
