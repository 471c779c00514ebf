"""The rules for types that Hudi lacks, which loads and ingests share."""

import json
import random
import uuid
from datetime import UTC, date, datetime, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal

import pyarrow as pa
import pytest

from hudi_flight_tools.ingest.decoding.storable import (
    LossPolicy,
    decimal_type,
    fit_decimals,
    fit_floats,
    fit_times,
    format_times,
    parse_decimals,
    parse_iso_times,
    storable_type,
    to_storable,
    to_text,
)
from hudi_flight_tools.ingest.errors import LossyValueError

INSTANT, LOCAL = pa.timestamp("us", "UTC"), pa.timestamp("us")
ID = uuid.UUID("af06bd6d-03f6-11f2-95d3-02fc00000001")
EXACT = Context(prec=200)


def lossy(convert, *arguments):
    """What the flag stores, for a value that is refused without it and in a key."""
    with pytest.raises(LossyValueError, match="--allow-lossy"):
        convert(*arguments, LossPolicy())
    with pytest.raises(LossyValueError, match="a key must be exact"):
        convert(*arguments, LossPolicy(allows=True, is_key=True))
    policy = LossPolicy(allows=True)
    values = convert(*arguments, policy.for_column("v"))
    assert 'a value of "v"' in next(iter(policy.notes))
    return values.to_pylist()


@pytest.mark.parametrize(
    ("sent", "kind", "expected"),
    [
        (51_930, pa.time32("s"), "14:25:30.000000"),
        (51_930_123_456_789, pa.time64("ns"), "14:25:30.123456789"),
        (-91_800_001, pa.duration("ms"), "-25:30:00.001000"),
        (ID.bytes, pa.uuid(), str(ID)),
        ((14, -3, 10**9), pa.month_day_nano_interval(), "14 months -3 days 00:00:01.000000000"),
        ([(1, "a")], pa.map_(pa.int32(), pa.string()), [("1", "a")]),
        (
            [{"at": 1}],
            pa.large_list(pa.struct({"at": pa.time32("s")})),
            [{"at": "00:00:01.000000"}],
        ),
        (1000, pa.timestamp("ns"), datetime(1970, 1, 1, 0, 0, 0, 1)),
        (Decimal("123456789.5"), pa.decimal256(65, 30), Decimal("123456789.5")),
    ],
)
def test_a_value_that_loses_nothing_is_taken(sent, kind, expected):
    values = pa.array([sent, sent, None], kind)[1:]
    stored = to_storable(values, storable_type(kind), LossPolicy())
    stored.validate(full=True)
    assert stored.to_pylist() == [expected, None]


def test_bytes_are_hex_digits_only_in_a_key():
    values = pa.array([b"x", b"\x00\xff", b"", None])[1:]
    assert storable_type(values.type) == pa.binary()
    to = storable_type(values.type, is_key=True)
    assert to_storable(values, to, LossPolicy(is_key=True)).to_pylist() == ["00ff", "", None]


def test_text_keeps_all_of_a_nested_value():
    kind = pa.map_(pa.int8(), pa.struct({"at": pa.timestamp("ns"), "span": pa.duration("s")}))
    (text,) = to_text(pa.array([[(1, {"at": 1, "span": 60})]], kind)).to_pylist()
    at = "1970-01-01T00:00:00.000000001"
    assert json.loads(text) == {"1": {"at": at, "span": "00:01:00.000000"}}


def test_the_text_of_any_duration_gives_it_back():
    chance = random.Random(1)
    ticks = [0, -(2**63), *(chance.randrange(-(10**n), 10**n) for n in range(1, 19))]
    for micros, text in zip(ticks, format_times(pa.array(ticks), "us").to_pylist(), strict=True):
        hours, minutes, seconds = map(Decimal, text.removeprefix("-").split(":"))
        assert max(minutes, seconds) < 60
        size = (hours * 3600 + minutes * 60 + seconds) * 10**6
        assert (-size if text[0] == "-" else size) == micros


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        *[((10, 2), (10, 2)), ((None, None), (38, 18)), ((None, 2), (38, 2))],
        *[((65, 30), (38, 18)), ((40, 30), (38, 28)), ((78, 0), (38, 0)), ((50, 4), (38, 4))],
        *[((3, -2), (5, 0)), ((2, 5), (5, 5)), ((50, 50), (38, 38))],
    ],
)
def test_the_column_of_a_decimal(source, expected):
    assert decimal_type(*source) == pa.decimal128(*expected)


@pytest.mark.parametrize("size", [(38, 18), (38, 0), (38, 38), (5, 2), (1, 0)], ids=str)
def test_a_decimal_is_exact_or_else_the_nearest_or_else_null(size):
    chance, to = random.Random(str(size)), pa.decimal128(*size)
    for _ in range(60):
        digits, scale = chance.choice([1, 3, 20, 38, 70]), chance.choice([0, 2, 3, 20, 40, 70])
        unscaled = chance.choice([10**digits - 1, chance.randrange(-(10**digits), 10**digits)])
        number = Decimal(f"{unscaled}E-{scale}")
        nearest = number.quantize(Decimal(f"1E-{to.scale}"), ROUND_HALF_UP, EXACT)
        expected = nearest if nearest.copy_abs() < 10 ** (to.precision - to.scale) else None
        for convert, values in (
            (parse_decimals, pa.array([f"{number:f}", None])),
            (fit_decimals, pa.array([number, None], pa.decimal256(76, scale))),
        ):
            if expected == number:
                assert convert(values, to, LossPolicy()).to_pylist() == [number, None]
            else:
                assert lossy(convert, values, to) == [expected, None]


def test_numbers_that_no_decimal_holds():
    to = pa.decimal128(5, 2)
    assert lossy(parse_decimals, pa.array(["NaN", "-Infinity", "1"]), to) == [None, None, 1]
    floats = pa.array([1 / 3, 1e-30, 1e30, float("nan"), None])
    assert lossy(fit_decimals, floats, to) == [Decimal("0.33"), 0, None, None, None]
    with pytest.raises(ValueError, match="not a decimal number"):
        parse_decimals(pa.array(["1,5"]), to, LossPolicy(allows=True))


def test_a_float_is_rounded_but_never_made_infinite():
    assert lossy(fit_floats, pa.array([2**53 + 1, None]), pa.float64()) == [2.0**53, None]
    with pytest.raises(ValueError, match="too large for a float"):
        fit_floats(pa.array([1e39]), pa.float32(), LossPolicy(allows=True))


def test_a_seventh_digit_of_a_second_is_dropped_and_never_rounded_up():
    epoch, micro = datetime(1970, 1, 1), timedelta(microseconds=1)
    nanos = pa.array([1999, -1, None, 2**63 - 1], pa.timestamp("ns"))
    assert lossy(fit_times, nanos, LOCAL) == [epoch + micro, epoch - micro, None, datetime.max]
    text = pa.array(["9999-12-31T23:59:59.9999999Z", "1970-01-01T01:00:00.0000019+01:00"])
    expected = [datetime.max.replace(tzinfo=UTC), (epoch + micro).replace(tzinfo=UTC)]
    assert lossy(parse_iso_times, text, INSTANT) == expected
    zeros = pa.array(["1970-01-01 00:00:00.0000010", "infinity"])
    assert parse_iso_times(zeros, LOCAL, LossPolicy()).to_pylist() == [epoch + micro, datetime.max]


def test_a_year_out_of_range_becomes_infinite():
    for text, expected in (
        ("+10000-01-01T07:59:59Z", datetime.max),
        ("9999-12-31T23:59:59-08:00", datetime.max),
        ("0044-03-15 12:00:00+00 BC", datetime.min),
        ("-0043-03-15T12:00:00Z", datetime.min),
    ):
        assert lossy(parse_iso_times, pa.array([text]), INSTANT) == [expected.replace(tzinfo=UTC)]
    millis = pa.array([10**15, -(10**15), 0, None], pa.timestamp("ms"))
    assert lossy(fit_times, millis, LOCAL) == [
        datetime.max,
        datetime.min,
        datetime(1970, 1, 1),
        None,
    ]
    days = pa.array([3_000_000, -2_147_472_691], pa.date32())
    assert lossy(fit_times, days, pa.date32()) == [date.max, date.min]


@pytest.mark.parametrize(
    ("convert", "infinite", "last"),
    [
        (parse_iso_times, pa.array(["-infinity"]), pa.array(["9999-12-31"])),
        (to_storable, pa.array([2**31 - 1], pa.date32()), pa.array([date.max])),
        (to_storable, pa.array([2**63 - 1], pa.timestamp("ns")), pa.array([datetime.max])),
    ],
)
def test_a_key_is_never_infinite(convert, infinite, last):
    to = pa.date32() if last.type == pa.string() else last.type
    policy = LossPolicy(allows=True, is_key=True)
    with pytest.raises(LossyValueError, match=r"is infinite.*a key must be exact"):
        convert(infinite, to, policy)
    assert convert(last, to, policy) == last.cast(to)
