"""The SQL names of types."""

import pyarrow as pa
import pytest

from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.schema.column_types import parse_type, type_name


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("LONG", "bigint"),
        ("varchar(20)", "string"),
        ("double  precision", "double"),
        ("FLOAT(24)", "float"),
        ("float(25)", "double"),
        ("array<float(53)>", "array<double>"),
        ("timestamp(3) without time zone", "timestamp_ntz"),
        ("varbinary(16)", "binary"),
        ("numeric", "decimal(10,0)"),
        ("DECIMAL( 20 , 2 )", "decimal(20,2)"),
        ("timestamp with time zone", "timestamp"),
        ("datetime", "timestamp_ntz"),
        ("int[][]", "array<array<int>>"),
        ("map<text, list<bool>>", "map<string,array<boolean>>"),
        ("struct<Date date, `a ``b`: bytes>", "struct<Date:date,`a ``b`:binary>"),
    ],
)
def test_aliases_have_one_name_that_parses_back(text, name):
    assert type_name(parse_type(text)) == name
    assert parse_type(name) == parse_type(text)


def test_timestamp_is_an_instant_as_in_spark():
    assert parse_type("timestamp") == pa.timestamp("us", "UTC")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("strng", 'did you mean "string"'),
        ("", "expected a type"),
        ("array<int", 'expected ">", found the end'),
        ("int>", "expected the end"),
        ("struct<>", "expected a field name"),
        ("decimal(39,0)", "precision is 1 to 38"),
        ("float(54)", "1 to 53 bits"),
        ("timestamp(9)", "at most 6 digits"),
        ("date(1)", "takes no length"),
        ("decimal(2,3)", "scale"),
        ("map<void,int>", "keys cannot be null"),
        ("array<" * 2000, "nests more than"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_types_are_explained(text, message):
    with pytest.raises(InvalidRequestError, match=message):
        parse_type(text)
