import base64
import json
import random
from datetime import UTC, date, datetime
from decimal import Decimal
from fractions import Fraction

import pyarrow as pa
import pytest

from hudi_flight_tools.ingest.decoding.json_parser import parse_objects
from hudi_flight_tools.ingest.errors import BadMessageError
from tests.support.events import dumps
from tests.support.numbers import STORED_TYPES, exact_values, number_text
from tests.tools.ingest.decoding import decode

GOOD = b'{"a":1}'


@pytest.mark.parametrize(
    "bad",
    [
        b'{"a":2}{"a":3}',
        b'{"a":2}\n{"a":3}',
        b"",
        b" \n",
        b"null",
        b"7",
        b'[{"a":2}]',
        b'{"a":2',
        b'{"a":2,"b":{"c":1}',
        b'{"a":2}}',
        b'{"a":2,}',
        b'{"a":2,"a":3}',
        b'{"a":2,"b":"\xff"}',
        b'{"a":2,"b":"\\ud800"}',
        b'{"a":"2"}',
        b'{"a":2.5}',
        b'{"a":18446744073709551615}',
        b'{"a":2,"b":-9223372036854775809}',
        b'{"a":2,"b":[0.5,9007199254740993]}',
        b'{"a":2,"b":[1,"x"]}',
        b'\x00\x00\x00\x00\x01{"a":2}',
        pytest.param(b'{"b":' * 100_000 + b"1" + b"}" * 100_000, id="deep"),
        None,
    ],
)
def test_a_bad_message_is_found_among_good_ones(bad):
    for before, after in ((0, 0), (70, 0), (1, 2)):
        rows, errors = decode([GOOD] * before + [bad] + [GOOD] * after, {"a": "int64"})
        assert list(errors) == [before]
        assert rows.to_pylist() == [{"a": 1}] * (before + after)


def test_two_faults_do_not_make_up_for_each_other():
    messages = [b'{"a":1}{"a":2}', b'{"b":[{"c":1}', b'{"c":2}]}', b'{"s":"}', b'{"}']
    assert list(decode(messages)[1]) == [0, 1, 2, 3, 4]


@pytest.mark.kafka
def test_damaged_messages_are_judged_as_python_judges_them():
    chance = random.Random(1)
    messages = []
    for number in range(150):
        text = bytearray(dumps({"n": number, "s": 'a"}\n{', "l": [{"x": True}]}))
        if chance.random() < 0.7:
            place = chance.randrange(len(text))
            text[place : place + chance.randrange(2)] = chance.choice(
                [b"", b"}", b"{", b'"', b"\n"]
            )
        messages.append(bytes(text))
    expected = {}
    for number, text in enumerate(messages):
        try:
            expected[number] = json.loads(text)
        except ValueError:
            continue
    rows, errors = decode(messages)
    assert sorted(set(range(150)) - set(errors)) == list(expected)
    for row, sent in zip(rows.to_pylist(), expected.values(), strict=True):
        assert (row["n"], row["s"]) == (sent.get("n"), sent.get("s"))


def test_white_space_and_a_byte_order_mark_are_fine():
    messages = [b'{\r\n "a": 1\r\n}\r\n', b'\xef\xbb\xbf{"a":2}', b' {"a":3.0} ', b"{}"]
    rows, errors = decode(messages, {"a": "int64"})
    assert (rows["a"].to_pylist(), errors) == ([1, 2, 3, None], {})


@pytest.mark.parametrize("plain", [0, 100])
def test_strings_that_look_like_times_stay_as_they_are(plain):
    row = {"a": "2026-03-15", "b": {"c": ["2026-03-15T14:25:30+02:00"]}}
    rows, _ = decode([b'{"a":"2026-03-16"}'] * plain + [dumps(row)])
    assert rows.to_pylist()[-1] == row


@pytest.mark.kafka
@pytest.mark.parametrize("indent", [None, 1])
def test_megabytes_of_messages_whose_later_ones_bring_new_columns(indent):
    sent = [{"n": number, "s": "x" * 3000, "new": None} for number in range(900)]
    sent[400]["new"] = {"at": "2026-03-15", "size": 1, "list": [None]}
    sent[500]["s"] = "y" * 1_500_000
    sent[899]["new"] = {"at": "soon", "size": 1.5, "list": [True]}
    messages = [json.dumps(row, indent=indent).encode() for row in sent]
    rows, errors = decode([*messages, b'{"n":1,"new":{"size":1}', b'{"n":1}{"n":2}'])
    assert (rows.to_pylist(), list(errors)) == (sent, [900, 901])


def test_a_message_too_long_for_arrow_is_read_and_judged_alike():
    start = b'{"pad":"' + b"x" * 1_000_000 + b'",'
    ends = [b'"a":1234567890123456789.01,"at":"2026-03-15"}', b'"a":1,"a":2}', b'"b":NaN}']
    ends += [b'"b":18446744073709551615}', b'"b":[0.5,9007199254740993]}', b'"b":"\\ud800"}']
    rows, errors = decode([start + end for end in ends], {"a": pa.decimal128(30, 2)})
    assert list(errors) == [1, 2, 3, 4, 5]
    assert rows.drop_columns("pad").to_pylist() == [
        {"a": Decimal("1234567890123456789.01"), "at": "2026-03-15"}
    ]


def test_a_large_integer_is_never_rounded_by_a_fraction_in_another_message():
    messages = [b'{"a":9007199254740993}', b'{"a":0.5}']
    rows, errors = decode(messages, {"a": "int64"})
    assert (rows["a"].to_pylist(), list(errors)) == ([9007199254740993], [1])
    rows, errors = decode(messages, {"a": "float64"})
    assert (rows["a"].to_pylist(), list(errors)) == ([0.5], [0])


def test_a_large_double_may_stand_beside_a_large_integer():
    row = {"a": 1e300, "b": 1773584730123456789}
    assert decode([dumps(row)])[0].to_pylist() == [row]


def test_a_bad_message_does_not_decide_types():
    rows, _ = decode([b'{"a":1,"s":{"x":1}}', b"?", b'{"a":1.5,"s":{"y":[2]}}'])
    assert rows.to_pylist() == [
        {"a": 1.0, "s": {"x": 1, "y": None}},
        {"a": 1.5, "s": {"x": None, "y": [2]}},
    ]


INSTANT = pa.timestamp("us", "UTC")
MONEY = pa.decimal128(30, 2)


@pytest.mark.parametrize(
    ("kind", "sent", "expected"),
    [
        (pa.int32(), "7", 7),
        (pa.float32(), "0.5", 0.5),
        (pa.float64(), '"-Infinity"', float("-inf")),
        (MONEY, "1234567890123456789012.34", Decimal("1234567890123456789012.34")),
        (MONEY, '"-1.500"', Decimal("-1.50")),
        (MONEY, "12", Decimal("12.00")),
        (MONEY, "1.5e3", Decimal("1500.00")),
        (pa.date32(), '"2026-03-15"', date(2026, 3, 15)),
        (INSTANT, '"2026-03-15T14:00:00.5+02:00"', datetime(2026, 3, 15, 12, 0, 0, 500000, UTC)),
        (INSTANT, '"2026-03-15 14:00:00"', datetime(2026, 3, 15, 14, tzinfo=UTC)),
        (INSTANT, '"2026-03-15T14:00:00.000001000Z"', datetime(2026, 3, 15, 14, 0, 0, 1, UTC)),
        (pa.timestamp("us"), '"2026-03-15T14:00:00"', datetime(2026, 3, 15, 14)),
        (pa.map_(pa.string(), pa.int32()), '{"x":1,"y":2}', [("x", 1), ("y", 2)]),
        (pa.map_(pa.string(), pa.int32()), "{}", []),
        (pa.list_(pa.date32()), '["2026-03-15",null]', [date(2026, 3, 15), None]),
        (pa.list_(pa.string()), "[]", []),
        (pa.struct({"x": MONEY, "y": pa.bool_()}), '{"x":0.1}', {"x": Decimal("0.1"), "y": None}),
    ],
)
def test_a_column_takes_the_type_of_the_table(kind, sent, expected):
    rows, errors = decode([b'{"a":null}', f'{{"a":{sent}}}'.encode()], {"a": kind})
    assert errors == {}
    assert rows["a"].type == kind
    assert rows["a"].to_pylist() == [None, expected]


@pytest.mark.parametrize(
    ("kind", "sent", "words"),
    [
        (MONEY, "1.005", "cannot be held exactly"),
        (MONEY, "1e30", "cannot be held exactly"),
        (MONEY, "1e60", ""),
        (MONEY, '"1,5"', "not a decimal"),
        (pa.string(), "5", "not of type string"),
        (pa.bool_(), "1", "not of type boolean"),
        (pa.date32(), '"15/03/2026"', "15/03/2026"),
        (pa.date32(), "20260315", "--encoding a="),
        (INSTANT, "1773584730", "--encoding a="),
        (INSTANT, '"2026-03-15T14:00:00.0000001Z"', "0000001"),
        (pa.timestamp("us"), '"2026-03-15T14:00:00+02:00"', "offset"),
        (pa.binary(), '"abc"', "base64"),
        (pa.list_(pa.int64()), '{"x":1}', "array<bigint>"),
    ],
)
def test_a_value_that_would_change_is_refused(kind, sent, words):
    _, errors = decode([f'{{"a":{sent}}}'.encode()], {"a": kind})
    assert words in errors[0]


@pytest.mark.parametrize("pad", [0, pytest.param(1_000_000, marks=pytest.mark.kafka)])
def test_a_map_keeps_its_entries_of_null(pad):
    texts = pa.map_(pa.string(), pa.string())
    schema = {"m": texts, "deep": pa.list_(pa.map_(pa.string(), texts))}
    maps = [{"a": None, "b": ":null"}, {"b": '"a":null'}, {'\\"é': None, ":.a": "\\"}, {}, None]
    sent = [{"m": one, "deep": [{"k": one}, {}, None], "pad": "x" * pad} for one in maps]
    rows, errors = decode([json.dumps(row).encode() for row in sent], schema)
    assert (rows.to_pylist(maps_as_pydicts="strict"), errors) == (sent, {})


def test_maps_with_ever_new_keys_are_read_a_few_at_a_time():
    schema = {"m": pa.map_(pa.string(), pa.int64())}

    def read(keys):
        texts = pa.array([dumps({"m": {str(key): 1}}) for key in keys], pa.large_binary())
        return parse_objects(texts, pa.struct(schema))

    assert len(read(number % 3 for number in range(3000))) == 3000
    with pytest.raises(BadMessageError, match="a few at a time"):
        read(range(3000))


def test_the_values_of_a_map_may_differ_in_their_fields():
    kind = pa.map_(pa.string(), pa.struct({"x": pa.int32()}))
    rows, _ = decode([b'{"m":{"a":{"x":1},"b":{"y":2}}}', b'{"m":{"\\u0000a":null}}'], {"m": kind})
    assert rows["m"].to_pylist() == [[("a", {"x": 1, "y": None}), ("b", {"x": None, "y": 2})]]


def test_bytes_of_every_length_come_back():
    values = [random.Random(size).randbytes(size) for size in (0, 1, 2, 3, 4, 5, 100, 0)] + [None]
    sent = [dumps({"a": None if one is None else base64.b64encode(one).decode()}) for one in values]
    assert decode(sent, {"a": pa.binary()})[0]["a"].to_pylist() == values


@pytest.mark.parametrize(
    ("kind", "key", "expected"),
    [
        ("int64", b"7", 7),
        ("int64", b'{"id":7}', 7),
        ("string", b"007", "007"),
        ("string", b" a b ", " a b "),
        ("string", b'"caf\\u00e9"', "café"),
    ],
)
def test_a_tombstone_names_its_row_by_the_message_key(kind, key, expected):
    rows, _ = decode([(key, None)], {"id": kind}, key=("id",))
    assert rows.to_pylist() == [{"id": expected}]


@pytest.mark.parametrize("key", [None, b"seven", b'{"other":7}', b"\x00\x00\x00\x07"])
def test_a_tombstone_whose_key_is_unknown_is_refused(key):
    assert "key" in decode([(key, None)], {"id": "int64"}, key=("id",))[1][0]


@pytest.mark.parametrize("to", STORED_TYPES, ids=str)
def test_a_number_of_any_size_is_kept_or_refused(to):
    chance, kept = random.Random(str(to)), 0
    for text in (number_text(chance) for _ in range(150)):
        rows, errors = decode([f'{{"a": [{text}]}}'.encode()], {"a": pa.list_(to)})
        if not errors:
            kind, ((value,),) = rows["a"].type.value_type, rows["a"].to_pylist()
            is_double = pa.types.is_floating(to) and not text.lstrip("-").isdigit()
            sent = exact_values(float(text), pa.float64()) if is_double else {Fraction(text)}
            assert exact_values(value, kind) & sent, (text, value)
            kept += 1
    assert kept


@pytest.mark.parametrize("text", ["1.00000000000000000001", "1e-400", "4503599627370497.5"])
def test_a_fraction_that_a_double_would_drop_is_no_integer(text):
    rows, errors = decode([b'{"a": 1.0}', f'{{"a": {text}}}'.encode()], {"a": pa.int64()})
    assert (rows["a"].to_pylist(), list(errors)) == ([1], [1])
