from datetime import date
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError
from hudi_flight_engine.keygen.partition_paths import partition_ranges, partition_values
from tests.engine.keygen.tables import DEFAULT, HIVE_STYLE, URL_ENCODED, config, paths_of

SCHEMA = pa.schema(
    {
        "s": pa.string(),
        "i": pa.int32(),
        "d": pa.date32(),
        "b": pa.bool_(),
        "f": pa.float64(),
        "n": pa.struct({"x": pa.decimal128(5, 2)}),
    }
)
TEXT = st.none() | st.just(DEFAULT) | st.text("as=/%2F é", max_size=5)


def test_a_path_gives_typed_values():
    table = config("", "s,i,d,b,n.x", HIVE_STYLE | URL_ENCODED)
    path = f"s=a%2Fb/i={DEFAULT}/d=2024-01-02/b=true/n.x=1.50"
    values = [value.as_py() for value in partition_values(table, SCHEMA, path).values()]
    assert values == ["a/b", None, date(2024, 1, 2), True, Decimal("1.5")]
    ranges = partition_ranges(table, SCHEMA, path)
    assert (
        ranges["n", "x"].low == ranges["n", "x"].high == pa.scalar(values[4], pa.decimal128(5, 2))
    )
    assert (ranges["i",].has_null, ranges["i",].has_value) == (True, False)


@pytest.mark.parametrize(
    ("table", "path"),
    [
        (config("", "i", kind="TIMESTAMP"), "20240102"),
        (config("", "i:TIMESTAMP"), "20240102"),
        (config("", "i", kind="CUSTOM"), "20240102"),
        (config("", "s", kind="USER_PROVIDED"), "a"),
        (config("", "s,i"), "a/b/1"),
        (config("", "s", HIVE_STYLE), "a"),
        (config("", "s", URL_ENCODED), "50%"),
        (config("", "i"), "007"),
        (config("", "i"), "99999999999"),
        (config("", "s"), "2024/01/02"),
        (config("", "gone"), "a"),
    ],
)
def test_an_unsure_path_proves_nothing(table, path):
    assert partition_ranges(table, SCHEMA, path) == {}
    with pytest.raises(UnsupportedError, match="not in the files"):
        partition_values(table, SCHEMA, path)


def test_a_date_may_have_slashes():
    assert partition_values(config("", "d"), SCHEMA, "2024/01/02")["d"].as_py() == date(2024, 1, 2)


def test_floats_are_read_but_never_prune():
    assert partition_values(config("", "f"), SCHEMA, "1.5")["f"].as_py() == 1.5
    assert partition_ranges(config("", "f"), SCHEMA, "1.5") == {}


@settings(deadline=None, derandomize=True, max_examples=300)
@given(TEXT, TEXT, st.sampled_from(["s", "s,t"]), st.booleans(), st.booleans())
def test_a_row_lies_within_the_ranges_of_its_path(s, t, columns, hive_style, url_encoded):
    rows = pa.table({"s": pa.array([s], pa.string()), "t": pa.array([t], pa.string())})
    style = (HIVE_STYLE if hive_style else {}) | (URL_ENCODED if url_encoded else {})
    table = config("", columns, style)
    try:
        [path] = paths_of(table, rows)
    except InvalidRequestError:
        assume(False)
    for (name,), bounds in partition_ranges(table, rows.schema, path).items():
        value = rows[name][0].as_py()
        if value is None:
            assert bounds.has_null
        else:
            assert bounds.has_value
            assert bounds.low.as_py() <= value <= bounds.high.as_py()
