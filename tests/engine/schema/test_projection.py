from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest

from hudi_flight_engine.errors import InvalidRequestError, SchemaMismatchError
from hudi_flight_engine.schema.projection import plan_projection
from tests.engine.schema.builders import altered, arrow, foreign, read, table_schema

SECOND = datetime(1970, 1, 1, 0, 0, 1, tzinfo=UTC)


@pytest.mark.parametrize(
    ("stored", "value", "now", "expected"),
    [
        (pa.int32(), 7, "bigint", 7),
        (pa.int64(), 2**24 + 1, "float", 2.0**24),
        (pa.float32(), 1.1, "double", 1.1),
        (pa.int32(), -7, "string", "-7"),
        (pa.float64(), 1e7, "string", "1.0E7"),
        (pa.int64(), 7, "decimal(5,2)", Decimal(7)),
        (pa.float64(), 1.005, "decimal(5,2)", Decimal("1.01")),
        (pa.decimal128(5, 2), Decimal("1.5"), "decimal(20,4)", Decimal("1.5")),
        (pa.decimal128(20, 10), Decimal(0), "string", "0E-10"),
        (pa.string(), "2024-1-2", "date", date(2024, 1, 2)),
        (pa.date32(), date(2024, 1, 2), "string", "2024-01-02"),
        (pa.string(), "é", "binary", "é".encode()),
        (pa.binary(), "é".encode(), "string", "é"),
        (pa.int32(), 7, "binary", b"7"),
        (pa.binary(2), b"ab", "binary", b"ab"),
        (pa.dictionary(pa.int32(), pa.string()), "clubs", "string", "clubs"),
        (pa.timestamp("ms", "+00:00"), 1000, "timestamp", SECOND),
        (pa.timestamp("ns"), 10**9, "timestamp", SECOND),
        (pa.null(), None, "array<int>", None),
    ],
    ids=str,
)
def test_old_values_read_as_hudi_promotes_them(stored, value, now, expected):
    file = pa.table({"v": pa.array([value, None], stored)})
    rows = read(table_schema(f"v {now}"), file)
    assert rows.schema == arrow(f"v {now}")
    assert rows["v"].to_pylist() == [expected, None]


@pytest.mark.parametrize(
    ("value", "now"),
    [(True, "int"), (1.5, "int"), ("x", "date"), (b"\xff", "string"), (1, "array<int>")],
)
def test_an_impossible_conversion_names_the_column(value, now):
    with pytest.raises(SchemaMismatchError, match=r'"s\.v" is stored as'):
        read(table_schema(f"s struct<v {now}>"), pa.table({"s": [{"v": value}]}))


def test_mislabelled_timestamps_follow_the_table():
    schema = foreign(
        {"name": "zoned", "type": {"type": "long", "logicalType": "timestamp-millis"}},
        {"name": "local", "type": {"type": "long", "logicalType": "local-timestamp-millis"}},
    )
    file = pa.table({"zoned": pa.array([1000], pa.timestamp("us", "UTC")), "local": [1000]})
    assert read(schema, file).to_pylist() == [
        {"zoned": SECOND, "local": SECOND.replace(tzinfo=None)}
    ]


def test_matching_columns_are_not_copied():
    file = pa.table({"b": ["x"], "a": [1]})
    rows = read(table_schema("a bigint, b string"), file)
    assert rows["a"].chunk(0).buffers()[1].address == file["a"].chunk(0).buffers()[1].address


def test_absent_columns_are_null_and_rows_are_kept():
    file = pa.table({"_hoodie_record_key": ["1", "2"], "a": [1, 2]})
    schema = table_schema("a bigint, b string")
    projection = plan_projection(schema, file.schema, "1", ["b", "_hoodie_record_key"])
    assert projection.file_columns == ("_hoodie_record_key",)
    assert projection.present == {"_hoodie_record_key"}
    assert read(schema, file, columns=["b"]).to_pydict() == {"b": [None, None]}
    assert plan_projection(schema, file.schema, "1", []).apply(file).shape == (2, 0)


def test_an_unknown_column_is_refused():
    with pytest.raises(InvalidRequestError, match='did you mean "fare"'):
        plan_projection(table_schema("fare int"), arrow("fare int"), "1", ["far"])


def test_old_layouts_of_nested_columns_become_canonical():
    item = pa.field("array", pa.struct([pa.field("x", pa.int32(), nullable=False)]), False)
    file = pa.table(
        {
            "l": pa.array([[{"x": 0}], [{"x": 1}, {"x": 2}], None, []], pa.list_(item)),
            "m": pa.array([[("z", 0)], None, [("k", 3)], []], pa.map_(pa.string(), pa.int32())),
        }
    )
    schema = table_schema("l array<struct<x bigint>>, m map<string,bigint>")
    rows = read(schema, file.slice(1))
    assert rows.to_pylist() == file.slice(1).to_pylist()
    assert str(rows["l"].chunk(0).type) == "list<element: struct<x: int64>>"


def test_ids_see_through_equal_names_and_types():
    first = table_schema("a bigint, b bigint, s struct<x bigint, y bigint>")
    schema = altered(first, rename={"a": "b", "b": "a"}, drop=["s.y"], add={"s.y": "bigint"})
    file = pa.table({"a": [1], "b": [2], "s": [{"x": 3, "y": 4}]})
    assert read(schema, file, "99").to_pylist() == [{"b": 1, "a": 2, "s": {"x": 3, "y": None}}]
    assert read(schema, file, "100").to_pylist() == file.to_pylist()


def test_a_compaction_planned_before_a_rename_may_hold_the_new_name():
    schema = altered(table_schema("old bigint"), "100", rename={"old": "new"})
    assert read(schema, pa.table({"new": [1]}), "50").to_pydict() == {"new": [1]}


def test_statistics_follow_renames_and_only_safe_retypes():
    first = table_schema("s struct<x int>, f float, n int, gone int, l array<int>")
    schema = altered(
        first,
        rename={"s": "t", "s.x": "y"},
        retype={"s.x": "bigint", "f": "double", "n": "string"},
        drop=["gone"],
        add={"gone": "int"},
    )
    projection = plan_projection(schema, first.arrow, "1", schema.arrow.names)
    assert projection.statistics_path(("t", "y")) == ("s", "x")
    for path in [("t",), ("f",), ("n",), ("gone",), ("l", "element"), ("t", "y", "z")]:
        assert projection.statistics_path(path) is None
