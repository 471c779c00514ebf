import base64
import csv
import io
import json
import random
from datetime import UTC, date, datetime, time
from decimal import Decimal

import pyarrow as pa
import pytest

from hudi_flight_server.core.export.text import CsvWriter, json_lines, to_text

LETTERS = 'ab,"\\\n\r\t\0\x1b\x7f\x9bé\u202e😀 '
NESTED = pa.struct(
    {
        "text": pa.string(),
        "numbers": pa.list_(pa.float64()),
        "parts": pa.map_(pa.string(), pa.list_(pa.struct({"on": pa.bool_(), "raw": pa.binary()}))),
    }
)


def made_up(rng, type):
    """A value, and the same as JSON should give it back."""
    if rng.random() < 0.15:
        return None, None
    if pa.types.is_struct(type):
        pairs = {field.name: made_up(rng, field.type) for field in type}
    elif pa.types.is_map(type):
        pairs = {word(rng): made_up(rng, type.item_type) for _ in range(rng.randrange(3))}
    elif pa.types.is_list(type):
        items = [made_up(rng, type.value_type) for _ in range(rng.randrange(3))]
        return [one for one, _ in items], [one for _, one in items]
    elif type == pa.binary():
        raw = rng.randbytes(rng.randrange(6))
        return raw, base64.b64encode(raw).decode()
    else:
        number = rng.choice([0.0, -3.0, rng.random() * 10 ** rng.randrange(-30, 30)])
        return ({"string": word(rng), "double": number, "bool": number > 0}[str(type)],) * 2
    return tuple({key: pair[side] for key, pair in pairs.items()} for side in (0, 1))


def word(rng):
    return "".join(rng.choices(LETTERS, k=rng.randrange(4)))


@pytest.mark.parametrize("seed", range(20))
def test_json_and_csv_give_back_any_value(seed):
    rng = random.Random(seed)
    values, expected = zip(
        *(made_up(rng, NESTED) for _ in range(rng.randrange(3, 40))), strict=True
    )
    texts = [word(rng) for _ in values]
    batch = pa.record_batch({'a"\n': pa.array(values, NESTED), "b": texts}).slice(2)
    wanted = list(zip(expected, texts, strict=True))[2:]

    lines = json_lines(batch).to_pybytes().decode().split("\n")[:-1]
    assert all(line.isprintable() for line in lines)
    assert [json.loads(line) for line in lines] == [{'a"\n': a, "b": b} for a, b in wanted]

    raw = CsvWriter(escape_formulas=False)
    text = b"".join([raw.header(batch.schema.names), raw.lines(batch.columns)]).decode()
    header, *rows = csv.reader(io.StringIO(text, newline=""))
    assert header == batch.schema.names
    assert [(json.loads(a or "null"), b) for a, b in rows] == wanted


@pytest.mark.parametrize(
    ("value", "type", "text"),
    [
        (2.0, pa.float32(), "2.0"),
        (float("-inf"), pa.float64(), "-Infinity"),
        (Decimal(0), pa.decimal128(20, 10), "0.0000000000"),
        (Decimal("-0.0000000120"), pa.decimal128(20, 10), "-0.0000000120"),
        (date(1, 2, 3), pa.date32(), "0001-02-03"),
        (time(1, 2, 3), pa.time32("ms"), "01:02:03.000"),
        (datetime(2024, 1, 2, 3), pa.timestamp("ms"), "2024-01-02T03:00:00.000"),
        (datetime(2024, 1, 2, tzinfo=UTC), pa.timestamp("s", "Asia/Tokyo"), "2024-01-02T00:00:00Z"),
        (2**62, pa.timestamp("us"), "148108-07-06T14:00:27.387904"),
        (2**63 - 1, pa.timestamp("us", "UTC"), "9999-12-31T23:59:59.999999Z"),
        (1 - 2**63, pa.timestamp("s"), "0001-01-01T00:00:00"),
        (2**63 - 1, pa.timestamp("ns"), "9999-12-31T23:59:59.999999"),
        (1, pa.timestamp("ns", "UTC"), "1970-01-01T00:00:00.000000001Z"),
        (2**31 - 1, pa.date32(), "9999-12-31"),
        ([1 - 2**31], pa.list_(pa.date32()), '["0001-01-01"]'),
        (86_400_000_000, pa.time64("us"), "24:00:00"),
        (b"ab", pa.binary(2), "YWI="),
        ([1, 2], pa.list_(pa.int8(), 2), "[1,2]"),
        ({1: 2}, pa.map_(pa.int8(), pa.int8()), '{"1":2}'),
        ("a", pa.dictionary(pa.int8(), pa.string()), "a"),
    ],
)
def test_spellings(value, type, text):
    assert to_text(pa.array([None, value, None], type)).to_pylist() == [None, text, None]


def test_json_is_strict():
    batch = pa.record_batch({"x": [float("nan"), None, 1.0]})
    assert json_lines(batch).to_pybytes() == b'{"x":"NaN"}\n{"x":null}\n{"x":1.0}\n'


def test_a_lone_null_is_not_an_empty_line():
    assert CsvWriter().lines([pa.array([1, None])]).to_pybytes() == b'1\n""\n'
