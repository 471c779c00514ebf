import json
import random
from datetime import UTC, date, datetime
from decimal import Decimal
from fractions import Fraction

import pyarrow as pa
import pytest

from hudi_flight_tools.ingest.errors import IngestError
from tests.support.events import big_integer, decimal_field, dumps, event, field, tombstone
from tests.support.numbers import STORED_TYPES
from tests.tools.ingest.decoding import decode

ID = field("id", "int32")
TIME, CONNECT = "io.debezium.time.", "org.apache.kafka.connect.data."
VARIABLE = field(
    "a",
    "struct",
    "io.debezium.data.VariableScaleDecimal",
    fields=[field("scale", "int32"), field("value", "bytes")],
)


def changes(messages, schema=(), **options):
    return decode(messages, schema, key=("id",), format="debezium", **options)


def value_of(sent, declared=None, stored=None, **options):
    """The value of one column, or the reason against it."""
    message = event("c", {"id": 1, "a": sent}, declared and [ID, declared])
    rows, errors = changes([message], {"a": stored} if stored else (), **options)
    return errors[0] if errors else rows["a"][0].as_py()


@pytest.mark.parametrize(
    ("logical", "sent", "expected"),
    [
        (TIME + "Date", -1, date(1969, 12, 31)),
        (CONNECT + "Date", 20527, date(2026, 3, 15)),
        (TIME + "Time", 51_930_123, "14:25:30.123000"),
        (CONNECT + "Time", 1, "00:00:00.001000"),
        (TIME + "MicroTime", 86_400_000_000, "24:00:00.000000"),
        (TIME + "MicroTime", 91_800_000_000, "25:30:00.000000"),
        (TIME + "MicroTime", -3_600_000_000, "-01:00:00.000000"),
        (TIME + "NanoTime", 51_930_123_456_789, "14:25:30.123456789"),
        (TIME + "Timestamp", 1773584730123, datetime(2026, 3, 15, 14, 25, 30, 123000)),
        (CONNECT + "Timestamp", -1, datetime(1969, 12, 31, 23, 59, 59, 999000)),
        (TIME + "MicroTimestamp", 1773584730123456, datetime(2026, 3, 15, 14, 25, 30, 123456)),
        (TIME + "NanoTimestamp", 1773584730123456000, datetime(2026, 3, 15, 14, 25, 30, 123456)),
        (
            TIME + "ZonedTimestamp",
            "2026-03-15T14:25:30Z",
            datetime(2026, 3, 15, 14, 25, 30, 0, UTC),
        ),
        (TIME + "Date", -2_147_472_692, date.max),
        (TIME + "Date", -2_147_472_691, date.min),
        (TIME + "Timestamp", 9_223_372_036_825_200, datetime.max),
        (TIME + "Timestamp", -9_223_372_036_832_400_000, datetime.min),
        (TIME + "MicroTimestamp", 9_223_372_036_825_200_000, datetime.max),
        (TIME + "MicroTimestamp", -9_223_372_036_832_400_000, datetime.min),
        (TIME + "ZonedTimestamp", "infinity", datetime.max.replace(tzinfo=UTC)),
        (TIME + "ZonedTimestamp", "-infinity", datetime.min.replace(tzinfo=UTC)),
    ],
)
def test_times_are_read_by_the_schema_or_by_a_named_encoding(logical, sent, expected):
    assert value_of(sent, field("a", "int64", logical)) == expected
    assert value_of(sent, encodings={"a": logical.split(".")[-1]}) == expected


@pytest.mark.parametrize(
    ("logical", "sent"),
    [
        ("NanoTimestamp", 1773584730123456789),
        ("Timestamp", 10**15),
        ("Date", "2026-03-15"),
        ("ZonedTimestamp", "+10000-01-01T07:59:59Z"),
    ],
)
def test_a_time_that_cannot_be_stored_is_refused_or_kept_as_it_was_sent(logical, sent):
    declared = field("a", "int64", TIME + logical)
    assert 'column "a" cannot take' in value_of(sent, declared)
    plain = "int64" if isinstance(sent, int) else "string"
    assert value_of(sent, declared, encodings={"a": plain}) == sent


def test_decimals_of_every_size_and_sign_are_exact():
    chance = random.Random(2)
    numbers = [0, -1, 127, 128, -128, -129, 10**38 - 1, 1 - 10**38]
    numbers += [chance.randrange(-(10**digits), 10**digits) for digits in range(1, 38)]
    fields = [ID, decimal_field("a", 38, 4)]
    sent = [event("r", {"id": 1, "a": big_integer(one)}, fields) for one in numbers]
    rows, _ = changes([*sent, event("r", {"id": 1, "a": None}, fields)])
    assert rows["a"].type == pa.decimal128(38, 4)
    assert rows["a"].to_pylist() == [*(Decimal(f"{one}E-4") for one in numbers), None]


@pytest.mark.parametrize("fields", [None, [ID, VARIABLE]])
def test_each_value_may_have_a_scale_of_its_own(fields):
    sent = [{"scale": scale, "value": big_integer(-15)} for scale in (3, 0, -2, 3)] + [None]
    messages = [event("c", {"id": 1, "a": one}, fields) for one in sent]
    rows, _ = changes(messages, {"a": pa.decimal128(10, 3)})
    assert rows["a"].to_pylist() == [*map(Decimal, ("-0.015", "-15", "-1500", "-0.015")), None]


def test_the_other_spellings_of_a_decimal():
    money = pa.decimal128(10, 2)
    assert value_of("12.50", field("a", "string"), money) == Decimal("12.50")
    assert value_of("1250", field("a", "string"), money) == Decimal(1250)
    assert value_of(12.1, field("a", "double"), money) == Decimal("12.10")
    assert value_of(12.1, decimal_field("a", 10, 2)) == Decimal("12.10")
    assert value_of(big_integer(1250), encodings={"a": "Decimal(10,2)"}) == Decimal("12.50")
    assert value_of({"scale": 1, "value": big_integer(5)}, VARIABLE) == Decimal("0.5")


def test_a_decimal_is_neither_guessed_nor_rounded():
    assert "--encoding a=" in value_of("1250", stored=pa.decimal128(10, 2))
    assert "cannot take" in value_of({"scale": 19, "value": big_integer(1)}, VARIABLE)
    assert "cannot take" in value_of(big_integer(10**10), decimal_field("a", 10, 2))
    assert "cannot take" in value_of(big_integer(10**38), decimal_field("a", 38, 0))
    assert "cannot take" in value_of("", decimal_field("a", 10, 2))


WIDE = decimal_field("a", 65, 30)
MICROS = field("a", "int64", TIME + "MicroTimestamp")


@pytest.mark.parametrize(
    ("declared", "sent", "encoding", "expected"),
    [
        (WIDE, big_integer(15 * 10**29), "Decimal(38,10)", Decimal("1.5")),
        (WIDE, big_integer(-15 * 10**48), "Decimal(38,10)", Decimal("-1.5e19")),
        (WIDE, big_integer(15 * 10**29), "VariableScaleDecimal", Decimal("1.5")),
        (WIDE, big_integer(15 * 10**29), "double", 1.5),
        (WIDE, big_integer(15 * 10**30), "int64", 15),
        (WIDE, big_integer(10**64 + 1), "string", f"1{'0' * 34}.{'0' * 29}1"),
        (decimal_field("a", 10, 2), big_integer(150), "Decimal(10,4)", Decimal("1.5")),
        (VARIABLE, {"scale": 20, "value": big_integer(1)}, "Decimal(38,20)", Decimal("1e-20")),
        (VARIABLE, {"scale": 1, "value": big_integer(15)}, "string", "1.5"),
        (field("a", "string"), "1250", "Decimal(10,2)", Decimal(1250)),
        (field("a", "bytes"), big_integer(1250), "Decimal(10,2)", Decimal("12.5")),
        (field("a", "string"), "AQ==", "bytes", b"\x01"),
        (MICROS, 10**6, "Timestamp", datetime(1970, 1, 1, 0, 0, 1)),
        (field("a", "int32", TIME + "Time"), 1000, "MicroTime", "00:00:01.000000"),
        (field("a", "int64"), 1000, "Timestamp", datetime(1970, 1, 1, 0, 0, 1)),
    ],
)
def test_an_encoding_never_overrides_a_scale_or_unit(declared, sent, encoding, expected):
    value = value_of(sent, declared, encodings={"a": encoding})
    assert (type(value), value) == (type(expected), expected)


@pytest.mark.parametrize(
    ("declared", "sent", "encoding", "stored", "words"),
    [
        (WIDE, big_integer(1), "Decimal(38,10)", None, "cannot be held exactly"),
        (WIDE, big_integer(15 * 10**29), "int64", None, "cannot be held exactly"),
        (WIDE, "1234", "bytes", pa.decimal128(10, 2), "not of type decimal"),
        (WIDE, 1, "Date", None, "is a Decimal, but --encoding says Date"),
        (MICROS, 1, "Date", None, "is a MicroTimestamp, but --encoding says Date"),
        (MICROS, 1, "Decimal(10,2)", None, "but --encoding says Decimal"),
        (MICROS, 1, "int64", pa.date32(), "does not say its unit"),
        (field("a", "int32", TIME + "Year"), 2024, "Date", None, "is a Year"),
        (field("a", "int32", TIME + "Year"), 2024, None, pa.date32(), "does not say its unit"),
        (field("a", "string"), "deadbeef", None, pa.binary(), "that it is base64"),
        (field("a", "bytes"), "AQ==", None, pa.string(), "not of type string"),
    ],
)
def test_what_contradicts_the_schema_is_refused(declared, sent, encoding, stored, words):
    assert words in value_of(sent, declared, stored, encodings={"a": encoding} if encoding else {})


@pytest.mark.parametrize(
    "to", [kind for kind in STORED_TYPES if pa.types.is_decimal(kind)], ids=str
)
def test_a_decimal_of_any_size_is_stored_exactly_if_its_column_can_hold_it(to):
    chance = random.Random(str(to))
    for _ in range(60):
        scale, digits = chance.choice([0, 2, 30, 45]), chance.choice([1, 4, 20, 40])
        unscaled = chance.randrange(-(10**digits), 10**digits) * 10 ** chance.choice(
            [0, scale // 2]
        )
        number = Decimal(f"{unscaled}e-{scale}")
        steps = Fraction(number) * 10**to.scale
        value = value_of(big_integer(unscaled), decimal_field("a", 76, scale), to)
        if steps.denominator == 1 and abs(steps) < 10**to.precision:
            assert value == number
        else:  # refused, or in a wider type for the schema strategy to judge
            assert value == number or "cannot be held exactly" in value


THIRD = {"scale": 20, "value": big_integer(10**20 // 3)}
NANOS = field("a", "int64", TIME + "NanoTimestamp")
ZONED = field("a", "string", TIME + "ZonedTimestamp")


@pytest.mark.parametrize(
    ("declared", "sent", "text", "nearest"),
    [
        (VARIABLE, THIRD, f"0.{'3' * 20}", Decimal(f"0.{'3' * 18}")),
        (VARIABLE, {"scale": 0, "value": big_integer(10**20)}, str(10**20), None),
        (WIDE, big_integer(5 * 10**11), f"0.{'0' * 18}5{'0' * 11}", Decimal("1e-18")),
        (NANOS, 1900, "1970-01-01T00:00:00.000001900", datetime(1970, 1, 1, 0, 0, 0, 1)),
        (ZONED, *["1970-01-01T02:00:00.0000019+02:00"] * 2, datetime(1970, 1, 1, 0, 0, 0, 1, UTC)),
        (ZONED, *["+10000-01-01T07:59:59Z"] * 2, datetime.max.replace(tzinfo=UTC)),
    ],
)
def test_a_loss_needs_the_flag_or_a_column_of_text(declared, sent, text, nearest):
    refusal = value_of(sent, declared)
    assert f"cannot take '{text}'" in refusal
    assert "--allow-lossy" in refusal
    assert value_of(sent, declared, allow_lossy=True) == nearest
    assert value_of(sent, declared, pa.string()) == text


def test_the_flag_rounds_to_a_column_that_cannot_grow_and_never_rounds_a_key():
    number, narrow = big_integer(123456789_5 * 10**29), pa.decimal128(38, 10)
    assert value_of(number, WIDE) == value_of(number, WIDE, narrow) == Decimal("123456789.5")
    small, declared = big_integer(15), decimal_field("a", 38, 11)
    assert "--allow-lossy rounds it" in value_of(small, declared, narrow)
    assert value_of(small, declared, narrow, allow_lossy=True) == Decimal("2e-10")
    grown = value_of(small, decimal_field("a", 12, 4), pa.decimal128(5, 2), allow_lossy=True)
    assert grown == Decimal("0.0015")
    _, errors = changes([event("c", {"id": 1900}, [NANOS | {"field": "id"}])], allow_lossy=True)
    assert "a key must be exact" in errors[0]


def test_an_encoding_adds_no_column_to_a_topic_that_lacks_it():
    for fields in (None, [ID]):
        rows, _ = changes([event("c", {"id": 1}, fields)], encodings={"price": "double"})
        assert rows.column_names == ["id"]


def test_the_schema_types_columns_that_have_no_values_yet():
    fields = [
        ID,
        field("tags", "array", items={"type": "string"}),
        field("attributes", "map", keys={"type": "string"}, values={"type": "int16"}),
        field("photo", "bytes"),
        field("ratio", "float", default=0),
        field("name", "string", default="none"),
    ]
    rows, _ = changes([event("c", {"id": 1}, fields)])
    assert rows.schema.types == [
        pa.int32(),
        pa.list_(pa.string()),
        pa.map_(pa.string(), pa.int32()),
        pa.binary(),
        pa.float32(),
        pa.string(),
    ]


def test_messages_with_different_wrappers_keep_their_order():
    old, new = [ID], [ID, field("a", "string")]
    key, value = event("u", {"id": 4, "a": "é"}, new)
    payload_first = json.dumps(dict(reversed(json.loads(value).items())), indent=2).encode()
    messages = [
        event("c", {"id": 0}, old),
        event("c", {"id": 1, "a": "x"}, new),
        event("d", {"id": 2}, old),
        event("c", {"id": 3, "a": "y"}),
        (key, payload_first),
        tombstone({"id": 5}, old),
        (dumps({"id": 6}), dumps({"schema": None, "payload": None})),
        (None, event("d", {"id": 7})[1]),
    ]
    rows, errors = changes(messages)
    assert errors == {}
    assert rows["id"].to_pylist() == list(range(8))
    assert rows["a"].to_pylist() == [None, "x", None, "y", "é", None, None, None]


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ({"op": "t", "source": {}}, "truncate"),
        ({"op": "m"}, '"op" is "m"'),
        ({"id": 1}, "not a Debezium event"),
        ({"op": "u", "after": None}, '"after" is not an object'),
        ({"op": "c", "after": '{"_id": 1}'}, '"after" is not an object'),
        ({"op": "c", "after": {"id": None}}, 'key column "id"'),
        ({"op": "d", "before": None}, '"before" is not an object'),
        ({"schema": {"fields": 3}, "payload": {"op": "c"}}, "Connect schema"),
        ({"schema": "x", "payload": {"op": "c"}}, "Connect schema"),
    ],
)
def test_what_is_no_row_change_is_refused(value, words):
    rows, errors = changes([event("c", {"id": 1}, [ID]), dumps(value)])
    assert rows["id"].to_pylist() == [1]
    assert words in errors[1]


def test_an_unknown_encoding_lists_the_known_ones():
    with pytest.raises(IngestError, match="MicroTimestamp"):
        value_of(1, encodings={"a": "micros"})
