import re
from datetime import date
from decimal import Decimal

import pyarrow as pa
import pytest

from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.expr.clauses import parse_assignments

SCHEMA = pa.schema(
    [
        pa.field("id", pa.int64(), nullable=False),
        ("count", pa.int32()),
        ("ratio", pa.float32()),
        ("price", pa.decimal128(5, 2)),
        ("day", pa.date32()),
        ("code", pa.binary(2)),
        ("tags", pa.list_(pa.string())),
        ("labels", pa.map_(pa.string(), pa.int32())),
        ("point", pa.struct({"x": pa.int32(), "y": pa.int32()})),
    ],
    metadata={"kept": "yes"},
)
FIRST = {"id": 6, "count": 2, "price": Decimal("9.99"), "point": {"x": 1, "y": 2}}
ROWS = pa.Table.from_pylist(
    [{**FIRST, "tags": ["a"], "labels": [("k", 1)], "code": b"ab"}, {"id": 7, "count": 0}], SCHEMA
)


def updated(set, rows=ROWS):
    result = parse_assignments(set, SCHEMA).apply(rows)
    result.validate(full=True)
    assert result.schema.equals(SCHEMA, check_metadata=True)
    return result


@pytest.mark.parametrize(
    ("column", "sql", "expected"),
    [
        ("count", "id * 2.0", [12, 14]),
        ("count", "id * 2 / 2", [6, 7]),
        ("count", "NULL", [None, None]),
        ("count", "CASE WHEN count = 0 THEN -1 ELSE id / count END", [3, -1]),
        ("count", "CASE WHEN count = 0 THEN -1 WHEN id / count > 1 THEN 1 END", [1, -1]),
        ("count", "coalesce(nullif(count, 2), id DIV count)", [3, 0]),
        ("ratio", "0.1", [0.10000000149011612] * 2),
        ("price", "round(price * 1.075, 2)", [Decimal("10.74"), None]),
        ("price", "CAST(id / 3 AS decimal(5,2))", [Decimal("2.00"), Decimal("2.33")]),
        ("price", "id", [Decimal(6), Decimal(7)]),
        ("day", "'2024-04-01'", [date(2024, 4, 1)] * 2),
        ("day", "coalesce(day, '2024-04-01') + count", [date(2024, 4, 3), date(2024, 4, 1)]),
        ("code", "coalesce(code, 'zz')", [b"ab", b"zz"]),
        ("tags", "if(id = 6, tags, NULL)", [["a"], None]),
        ("labels", "if(id = 7, NULL, labels)", [[("k", 1)], None]),
        ("point", "NULL", [None, None]),
    ],
)
def test_a_column_is_replaced_and_the_others_stay(column, sql, expected):
    result = updated({column: sql})
    assert result[column].to_pylist() == expected
    assert result.drop_columns(column) == ROWS.drop_columns(column)


def test_every_expression_sees_the_old_row():
    result = updated({"id": "count", "count": "id"})
    assert result.select(["id", "count"]).to_pydict() == {"id": [2, 0], "count": [6, 7]}


def test_setting_a_field_keeps_its_siblings_and_makes_a_missing_struct():
    assignments = parse_assignments({"point.x": "id"}, SCHEMA)
    assert (assignments.targets, assignments.columns) == ({"point.x"}, {"point", "id"})
    points = assignments.apply(ROWS)["point"].to_pylist()
    assert points == [{"x": 6, "y": 2}, {"x": 7, "y": None}]


def test_chunked_and_empty_tables():
    chunked = pa.concat_tables([ROWS.slice(1), ROWS.slice(0, 0), ROWS])
    assert updated({"count": "id + 1"}, chunked)["count"].to_pylist() == [8, 7, 8]
    assert updated({"count": "1 / 0"}, SCHEMA.empty_table()).num_rows == 0


@pytest.mark.parametrize(
    ("set", "cause"),
    [
        ({}, "at least one column"),
        ({"ID": "1"}, 'no column "ID"; did you mean "id"?'),
        ({"count": 1}, "as a string"),
        ({"count": "day"}, 'cannot set "count": it is int and the value is date'),
        ({"count": "'many'"}, "many"),
        ({"count": "'5.7'"}, "5.7 does not fit int"),
        ({"price": "'1.005'"}, "1.005 does not fit decimal(5,2)"),
        ({"ratio": "16777217"}, "16777217 does not fit float"),
        ({"point": "NULL", "point.x": "1"}, 'both "point" and a field of it'),
    ],
)
def test_bad_assignment_is_refused_when_parsed(set, cause):
    with pytest.raises(InvalidRequestError, match=re.escape(cause)):
        parse_assignments(set, SCHEMA)


@pytest.mark.parametrize(
    ("column", "sql", "cause"),
    [
        ("count", "id / 2", "3.5 does not fit int"),
        ("count", "id * 1000000000", "6000000000 does not fit int"),
        ("count", "id / count", "by zero"),
        ("price", "price * 1000", "9990.00 does not fit"),
        ("price", "price * 1.075", "10.73925 does not fit .*; use round"),
        ("ratio", "id / 7", "0.857.* does not fit float"),
        ("ratio", "id * 1e300", "does not fit float"),
        ("day", "'2024-04-01 10:00:00'", "does not fit date"),
        ("code", "X'00'", "widths must match"),
        ("id", "point.x", "cannot be null"),
    ],
)
def test_a_value_that_would_be_lost_is_refused(column, sql, cause):
    with pytest.raises(InvalidRequestError, match=f'"{column}".*{cause}'):
        updated({column: sql})
