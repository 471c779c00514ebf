"""Rows are cast to the table's types without changing a value, or are refused."""

import io
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from hudi_flight_engine.errors import SchemaMismatchError
from hudi_flight_engine.schema import leaf_casts
from hudi_flight_engine.schema.coercion import cast_losslessly, coerce_rows, to_storage_types
from hudi_flight_engine.schema.column_types import parse_type
from tests.engine.schema.builders import foreign, read, table_schema

LONG_AGO = datetime(1900, 1, 1, tzinfo=UTC)
MILLIS = {"type": "long", "logicalType": "timestamp-millis"}


@pytest.mark.parametrize(
    ("value", "sent", "stored"),
    [
        (7, pa.uint64(), "int"),
        (2**60, pa.int64(), "double"),
        (7.0, pa.float64(), "bigint"),
        (1.5, pa.float64(), "float"),
        (1.5, pa.float16(), "double"),
        (float("inf"), pa.float64(), "float"),
        (7, pa.int64(), "decimal(3,2)"),
        (-0.25, pa.float64(), "decimal(3,2)"),
        (Decimal("7.00"), pa.decimal32(3, 2), "int"),
        (Decimal("-1.500"), pa.decimal256(50, 3), "decimal(2,1)"),
        (Decimal("1.5"), pa.decimal128(2, 1), "double"),
        ("é", pa.large_string(), "string"),
        ("é", pa.string_view(), "string"),
        ("é", pa.dictionary(pa.int8(), pa.string()), "string"),
        (b"ab", pa.binary(2), "binary"),
        (date(2024, 1, 2), pa.date64(), "date"),
        (LONG_AGO, pa.timestamp("s", "Asia/Tokyo"), "timestamp"),
        (LONG_AGO, pa.timestamp("ns", "UTC"), "timestamp"),
        (None, pa.float64(), "struct<x int>"),
        (["x", None], pa.large_list(pa.large_string()), "array<string>"),
        ([1, 2], pa.list_(pa.int8(), 2), "array<int>"),
        ([1, 2], pa.list_view(pa.int64()), "array<int>"),
        ([], pa.list_(pa.null()), "array<string>"),
        ([("k", 1)], pa.map_(pa.large_string(), pa.int64()), "map<string,int>"),
    ],
    ids=str,
)
def test_lossless_casts_are_made(value, sent, stored):
    result = cast_losslessly(pa.array([None, value, None], sent).slice(1), parse_type(stored), "v")
    result.validate(full=True)
    assert result.type == parse_type(stored)
    assert result.to_pylist() == [value, None]


@pytest.mark.parametrize(
    ("value", "sent", "stored"),
    [
        (2**31, pa.int64(), "int"),
        (2**63, pa.uint64(), "bigint"),
        (2**53 + 1, pa.int64(), "double"),
        (1.5, pa.float64(), "int"),
        (float("nan"), pa.float64(), "int"),
        (0.1, pa.float64(), "float"),
        (1e300, pa.float64(), "float"),
        (0.125, pa.float64(), "decimal(3,2)"),
        (10, pa.int64(), "decimal(3,2)"),
        (Decimal("1.5"), pa.decimal128(2, 1), "int"),
        (Decimal("1.55"), pa.decimal128(3, 2), "decimal(9,1)"),
        (Decimal("0.1000000000000000001"), pa.decimal128(20, 19), "double"),
        (1, pa.timestamp("ns"), "timestamp_ntz"),
        (2**62, pa.timestamp("s"), "timestamp_ntz"),
        ([0, 2**31], pa.list_(pa.int64()), "array<int>"),
    ],
    ids=str,
)
def test_a_value_that_would_change_is_refused_by_row(value, sent, stored):
    values = pa.chunked_array([[None, None], [None, value, value]], sent)
    with pytest.raises(SchemaMismatchError, match=r'row 3: column "v'):
        coerce_rows(pa.table({"v": values}), table_schema(f"v {stored}"))


@pytest.mark.parametrize(
    ("value", "message"),
    [("1", "int in the table, but string"), (True, "but boolean"), ([1], "but array<bigint>")],
)
def test_another_kind_of_value_is_refused(value, message):
    with pytest.raises(SchemaMismatchError, match=message):
        coerce_rows(pa.table({"v": [value]}), table_schema("v int"))


def test_a_timestamp_with_no_zone_is_taken_as_utc():
    values = pa.array([LONG_AGO.replace(tzinfo=None)])
    assert cast_losslessly(values, parse_type("timestamp"), "v").to_pylist() == [LONG_AGO]


def test_columns_and_fields_match_by_name():
    schema = table_schema("a int, b string, s struct<x int, y int>")
    rows = pa.table({"s": [{"extra": 0, "y": 2}, None], "extra": [0, 0], "a": [1, 2]})
    assert coerce_rows(rows, schema).to_pylist() == [
        {"a": 1, "b": None, "s": {"x": None, "y": 2}},
        {"a": 2, "b": None, "s": None},
    ]
    assert coerce_rows(rows, schema, ["s", "a"]).column_names == ["s", "a"]


def test_a_lone_cast_drops_no_field():
    with pytest.raises(SchemaMismatchError, match=r'no column "s\.extra"'):
        cast_losslessly(pa.array([{"x": 1, "extra": 2}]), parse_type("struct<x int>"), "s")


def test_values_under_a_null_struct_do_not_count():
    values = pa.StructArray.from_arrays([pa.array([2**40, 1])], ["x"], mask=pa.array([True, False]))
    assert cast_losslessly(values, parse_type("struct<x int>"), "s").to_pylist() == [None, {"x": 1}]


def test_encodings_are_undone_chunk_by_chunk():
    categories = [pa.array(list(letters)).dictionary_encode() for letters in ("abc", "de")]
    runs = pc.run_end_encode(pa.array(list("xxyyyz"))).slice(1)
    rows = pa.table({"c": pa.chunked_array(categories), "r": runs})
    result = coerce_rows(rows, table_schema("c string, r string"))
    assert result.to_pydict() == {"c": list("abcde"), "r": list("xyyyz")}


@pytest.mark.parametrize(
    ("value", "sent", "stored"),
    [
        ("abcd", pa.large_string(), "string"),
        ("abcd", pa.dictionary(pa.int8(), pa.string()), "string"),
        (["ab", "cd"], pa.list_(pa.large_string()), "array<string>"),
    ],
    ids=str,
)
def test_more_text_than_offsets_can_address_is_split(monkeypatch, value, sent, stored):
    monkeypatch.setattr(leaf_casts, "MAX_CHUNK_BYTES", 10)
    result = coerce_rows(pa.table({"v": pa.array([value] * 8, sent)}), table_schema(f"v {stored}"))
    assert result["v"].to_pylist() == [value] * 8
    assert result["v"].num_chunks == 4


@pytest.fixture
def strict():
    inner = {"type": "record", "name": "inner", "fields": [{"name": "x", "type": "int"}]}
    fields = [
        {"name": "at", "type": MILLIS},
        {"name": "inner", "type": inner},
        {"name": "tags", "type": {"type": "map", "values": {"type": "array", "items": "string"}}},
    ]
    return foreign(
        {"name": "id", "type": "long"},
        {"name": "suit", "type": ["null", {"type": "enum", "name": "e", "symbols": ["clubs"]}]},
        {"name": "pair", "type": ["null", {"type": "fixed", "name": "f", "size": 2}]},
        {"name": "s", "type": ["null", {"type": "record", "name": "s", "fields": fields}]},
    )


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"suit": ["clubs"]}, '"id" is required, but is not sent'),
        ({"id": [1, None]}, 'row 1: column "id" is required'),
        ({"id": [1], "suit": ["spades"]}, '"suit" takes only one of clubs'),
        ({"id": [1], "pair": [b"abc"]}, 'row 0: column "pair"'),
        ({"id": [1, 2], "s": [None, {"at": LONG_AGO}]}, r'row 1: column "s\.inner" is required'),
        ({"id": [1], "s": [{"at": LONG_AGO.replace(microsecond=1)}]}, r'row 0: column "s\.at"'),
    ],
)
def test_a_foreign_schema_keeps_its_rules(strict, columns, message):
    with pytest.raises(SchemaMismatchError, match=message):
        coerce_rows(pa.table(columns), strict)


def test_rows_round_trip_through_a_foreign_schemas_types(strict):
    value = {"at": LONG_AGO, "inner": {"x": 1}, "tags": [("k", ["v"])]}
    sent = [{"id": 1}, {"id": 2, "suit": "clubs", "pair": b"ab", "s": value}, {"id": 3}]
    rows = coerce_rows(pa.Table.from_pylist(sent, strict.arrow), strict)
    file = io.BytesIO()
    pq.write_table(to_storage_types(rows, strict), file)
    stored = pq.read_table(file)
    assert stored.schema == strict.storage_schema
    assert read(strict, stored) == rows


def test_a_null_is_never_stored_in_a_required_field(strict):
    with pytest.raises(SchemaMismatchError, match='"id" is required'):
        to_storage_types(pa.Table.from_pylist([{}], strict.arrow), strict)
