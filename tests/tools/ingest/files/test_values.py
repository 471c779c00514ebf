"""Types and spellings of values."""

import math
import random
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from hudi_flight_engine.schema.column_types import parse_type, type_name
from hudi_flight_tools.ingest.errors import LoadError


def column(read, values, stated=None, delimiter="\t", **settings):
    lines = [f"{number}{delimiter}{value}\n" for number, value in enumerate(values)]
    table = stated and {"n": pa.int64(), "v": parse_type(stated)}
    found = read("".join([f"n{delimiter}v\n", *lines]), table=table, data_line=2, **settings)["v"]
    return type_name(found.type), found.to_pylist()


def utc(*parts):
    return datetime(*parts, tzinfo=UTC)


LAST = datetime.max.replace(tzinfo=UTC)


@pytest.mark.parametrize(
    ("values", "kind", "expected"),
    [
        (["1", "-2", "+3", "0", "N/A"], "bigint", [1, -2, 3, 0, None]),
        (["9007199254740993"], "bigint", [9007199254740993]),
        (["1,234,567", "12", "1,00,000"], "bigint", [1234567, 12, 100000]),
        (["1.234", "2"], "double", [1.234, 2.0]),
        (["1e3", ".5", "\u22121.5", "inf", "NULL"], "double", [1000, 0.5, -1.5, math.inf, None]),
        (["1\u00a0234,5", "2,50-"], "double", [1234.5, -2.5]),
        (["0.30000000000000004", "1e300"], "double", [0.30000000000000004, 1e300]),
        (["1234567.123456789012"], "decimal(38,18)", [Decimal("1234567.123456789012")]),
        (["99999999999999.99"], "decimal(38,18)", [Decimal("99999999999999.99")]),
        (["True", "FALSE", "null"], "boolean", [True, False, None]),
        (["2026/3/5", "5 March 2026", "Thu, Mar 5th, 2026"], "date", [date(2026, 3, 5)] * 3),
        (["01/02/2026", "13/02/2026"], "date", [date(2026, 2, 1), date(2026, 2, 13)]),
        (["01/02/2026", "02/13/2026"], "date", [date(2026, 1, 2), date(2026, 2, 13)]),
        (["infinity", "2026-03-15", "-Infinity"], "date", [date.max, date(2026, 3, 15), date.min]),
        (["2026-03-15 10:00Z", "infinity"], "timestamp", [utc(2026, 3, 15, 10), LAST]),
        (["01/01/2026"], "date", [date(2026, 1, 1)]),
        (
            ["3/15/2026 12:05 AM", "3/15/2026 12:05:01.5 PM", "2026-03-15"],
            "timestamp_ntz",
            [datetime(2026, 3, 15, *time) for time in [(0, 5), (12, 5, 1, 500_000), ()]],
        ),
        (
            ["2026-03-15T14:00:00.000000000+05:30", "2026-03-15 08:30:00 UTC"],
            "timestamp",
            [utc(2026, 3, 15, 8, 30)] * 2,
        ),
    ],
)
def test_inferred_types(read, values, kind, expected):
    assert column(read, values) == (kind, expected)


@pytest.mark.parametrize(
    "values",
    [
        ["1", "007"],
        ["1", "-007"],
        ["0x1F", "2"],
        ["+4915112345678"],
        ["12345678901234567890", "1"],
        ["9007199254740993", "0.5"],
        ["1e999"],
        ["1,5", "2.5"],
        ["192.168.100.200"],
        ["555 123 456"],
        ["NA", "None"],
        ["Nan"],
        ["NO", "NA"],
        ["$5"],
        ["1.2.10"],
        ["10-20-3000"],
        ["2026-02-30"],
        ["13/01/2026", "01/13/2026"],
        ["2026-03-15 10:00:00.123456789"],
        ["2026-03-15 10:00:00", "2026-03-15 10:00:00Z"],
        ["14:25:30"],
    ],
    ids=" ".join,
)
def test_what_no_other_type_holds_exactly_stays_text(read, values):
    assert column(read, values) == ("string", values)


@pytest.mark.parametrize(
    ("stated", "values", "expected"),
    [
        ("string", ["1.50", "007", "NULL"], ["1.50", "007", "NULL"]),
        ("int", ["12.0", "1.2E+01", "007", "1 234", "(5)", "NaN"], [12, 12, 7, 1234, -5, None]),
        ("float", ["0.1", "0.100000001", "0.10000000149011612"], [pytest.approx(0.1)] * 3),
        (
            "float",
            ["0.50000000000", "-0.000000", "16777216", "1.5e-07"],
            [0.5, 0, 2**24, pytest.approx(1.5e-7)],
        ),
        ("double", ["0.10000000000000001", "0.100000000000000000000"], [0.1, 0.1]),
        ("date", [" infinity", "-infinity"], [date.max, date.min]),
        ("timestamp_ntz", ["+Infinity", "-infinity"], [datetime.max, datetime.min]),
        ("double", ["1152921504606846976", "1" + "0" * 23], [2.0**60, 1e23]),
        ("decimal(9,2)", ["1.234,5", "1e2"], [Decimal("1234.50"), Decimal(100)]),
        ("boolean", ["Yes", "n", "1", "0", "-"], [True, False, True, False, None]),
        ("date", ["20260315", "2026-03-15 00:00:00"], [date(2026, 3, 15)] * 2),
        ("timestamp", ["2026-03-15 10:00", "2026-03-15T11:00+01"], [utc(2026, 3, 15, 10)] * 2),
        ("binary", ["aGk=", "null"], [b"hi", b"\x9e\xe9e"]),
        ("array<int>", ["[1, 2]", ""], [[1, 2], None]),
    ],
)
def test_the_types_of_a_table_guide_the_reading(read, stated, values, expected):
    assert column(read, values, stated) == (stated, expected)


@pytest.mark.parametrize(
    ("stated", "value", "reason"),
    [
        ("int", "2147483648", "cannot be held exactly"),
        ("bigint", "1.5", "cannot be held exactly"),
        ("bigint", "0x1F", "is not a number"),
        ("bigint", "1.23457E+15", "rounded by a spreadsheet"),
        ("double", "9007199254740993", "has more digits"),
        ("float", "1e39", "is too large for a float"),
        ("float", "0.123456789", "has more digits.*--allow-lossy rounds it"),
        ("float", "16777217.5", "has more digits"),
        ("float", "1e-60", "has more digits"),
        ("double", "1e-400", "has more digits"),
        ("double", "99999999999999.99", "has more digits"),
        ("double", "0.12345678901234567891", "has more digits"),
        ("decimal(38,30)", "9223372036854775807", "cannot be held exactly"),
        ("decimal(38,0)", "1e-3", "cannot be held exactly"),
        ("date", "0000-01-01", "outside the years 1 to 9999"),
        ("timestamp", "9999-12-31 23:00:00-05:00", "outside the years 1 to 9999"),
        ("double", "5%", "has a unit"),
        ("decimal(9,2)", "0.125", "cannot be held exactly"),
        ("decimal(9,2)", str(2**128 + 1), "cannot be held exactly"),
        ("decimal(9,2)", str(2**256 + 1), "cannot be held exactly"),
        ("boolean", "2", "is not true or false"),
        ("date", "45322", "is not a date"),
        ("date", "31/02/2026", "is not a day or time that exists"),
        ("date", "2026-03-15 10:00", "has a time of day"),
        ("date", "15/03/26", "--first-year"),
        ("timestamp_ntz", "2026-03-15 10:00Z", "has an offset"),
        ("timestamp", "2026-03-15 13:00 PM", "is not a time of day"),
        ("array<int>", "[0.5]", "does not fit"),
    ],
)
def test_a_value_that_would_change_is_refused(read, stated, value, reason):
    with pytest.raises(LoadError, match=f'^in.csv, line 3: in column "v", .*{reason}'):
        column(read, ["", value], stated)


@pytest.mark.parametrize(
    ("value", "delimiter", "stated", "flags", "expected"),
    [
        ("01/02/2026", ",", None, {"date_order": "mdy"}, date(2026, 1, 2)),
        ("01.02.2026", ",", "date", {"date_order": "dmy"}, date(2026, 2, 1)),
        ("1.234", ";", None, {"decimal": ","}, 1234),
        ("1.234", ";", "int", {"decimal": ","}, 1234),
        ("1,234", "\t", "double", {"decimal": "."}, 1234),
        ('"1,2"', ",", None, {"decimal": ","}, 1.2),
    ],
)
def test_two_meanings_need_a_flag(read, value, delimiter, stated, flags, expected):
    (flag,) = flags
    with pytest.raises(LoadError, match=f"^in.csv, line 2: .* may be .*--{flag.replace('_', '-')}"):
        column(read, [value], stated, delimiter)
    assert column(read, [value], stated, delimiter, **flags)[1] == [expected]


@pytest.mark.parametrize("stated", [False, True])
def test_other_columns_of_the_file_resolve_an_ambiguity(read, stated):
    types = {"a": pa.int64(), "b": pa.float64(), "c": pa.date32(), "d": pa.date32()}
    rows = read("a;b;c;d\n1.234;2,5;1/2/2026;1/13/2026\n", table=types if stated else None)
    assert rows.schema == pa.schema(types.items())
    assert rows.to_pylist() == [
        {"a": 1234, "b": 2.5, "c": date(2026, 1, 2), "d": date(2026, 1, 13)}
    ]


def test_another_file_settles_nothing(read):
    with pytest.raises(LoadError, match=r"^2in.csv, line 2: .*--date-order"):
        read("d\n13/02/2026\n", "d\n01/02/2026\n")


def test_years_and_zones_that_flags_give(read):
    years = column(read, ["31/01/49", "1-Feb-50"], first_year=1950)
    assert years == ("date", [date(2049, 1, 31), date(1950, 2, 1)])
    zoned = column(read, ["2026-07-01 12:00"], timezone="Europe/Berlin")
    assert zoned == ("timestamp", [utc(2026, 7, 1, 10)])
    with pytest.raises(LoadError, match=r"line 2: .*when the clocks change"):
        column(read, ["2026-10-25 02:30"], "timestamp", timezone="Europe/Berlin")


@pytest.mark.parametrize(
    ("early", "late", "kind", "first", "last"),
    [
        ("7", "007", "string", "7", "007"),
        ("7", "2.5", "double", 7.0, 2.5),
        ("1.50", "soon", "string", "1.50", "soon"),
        ("", "3", "bigint", None, 3),
        ("NA", "3", "bigint", None, 3),
        ("true", "3", "string", "true", "3"),
        ("1.234", "2,5", "double", 1234.0, 2.5),
        ("1/2/2026", "1/13/2026", "date", date(2026, 1, 2), date(2026, 1, 13)),
    ],
)
def test_the_last_row_counts_for_the_first(read, early, late, kind, first, last):
    found, values = column(read, [early] * 20_000 + [late], block_bytes=30_000)
    assert (found, values) == (kind, [first] * 20_000 + [last])
    assert read.passes > 1


def test_a_clean_file_is_read_once(read):
    assert column(read, ["1.5"] * 20_000, block_bytes=30_000)[0] == "double"
    assert (read.passes, read.notes) == (1, "")


def test_a_note_says_why_a_column_is_text(read):
    column(read, ["1", "2", "about 3"])
    assert 'line 4: in column "v", "about 3" is not a number, so the column is text' in read.notes


def test_keys_are_never_floats_or_null(read):
    assert read("v\n1.1\n1.10\n", key=["V"])["v"].to_pylist() == ["1.1", "1.10"]
    with pytest.raises(LoadError, match='line 3: the key column "v" has no value'):
        read("v,w\n1,a\n,b\n", key=["v"])


@pytest.mark.parametrize("block_bytes", [8, 1 << 20])
def test_a_key_of_whole_numbers_and_fractions_needs_a_type(read, block_bytes):
    with pytest.raises(LoadError, match=r'line 4: .*"2.5" is a fraction.*--column-type v=string'):
        read("v\n1.0\n2\n2.5\n", key=["v"], block_bytes=block_bytes)
    assert read("v\n1.0\n2.5\nx\n", key=["v"])["v"].to_pylist() == ["1.0", "2.5", "x"]


def test_a_type_from_a_flag_rounds_fractions(read):
    found = column(read, ["0.123456789"], "float", types={"v": pa.float32()})
    assert found == ("float", [pytest.approx(0.123456789)])


@pytest.mark.parametrize("kind", [np.float32, np.float64])
def test_floats_load_as_programs_print_them(read, kind):
    chance = np.random.default_rng(0)
    floats = (chance.normal(size=3000) * 10.0 ** chance.integers(-30, 30, 3000)).astype(kind)
    stated = "float" if kind is np.float32 else "double"
    digits = 9 if kind is np.float32 else 17
    for texts in (
        pa.array(floats).cast(pa.string()).to_pylist(),
        [f"{one:.{digits - 1}e}" for one in floats],
        [repr(float(one)) for one in floats],
    ):
        assert column(read, texts, stated)[1] == floats.tolist()


def test_merging_widens(read):
    assert column(read, ["1", str(2**40)], "int", merges=True) == ("bigint", [1, 2**40])


@pytest.mark.parametrize("seed", range(4))
def test_random_amounts_in_each_style(read, seed):
    chance = random.Random(seed)
    amounts = [Decimal(chance.randint(-(10**n), 10**n)) / 100 for n in range(15) for _ in range(9)]
    marks = [",.", ".,", "'.", "\u202f,"][seed]
    texts = [f"{amount:,.2f}".translate(str.maketrans(",.", marks)) for amount in amounts]
    assert column(read, texts, "decimal(20,2)", ";")[1] == amounts
    assert column(read, texts, None, ";")[1] == list(map(float, amounts))
