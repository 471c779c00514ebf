"""Delete blocks in Kryo's form, as old Hudi releases serialised them in `tests/fixtures/kryo`."""

import struct
from datetime import date
from decimal import Decimal

import pyarrow as pa
import pytest

from hudi_flight_engine.errors import UnsupportedError
from hudi_flight_engine.format.delete_blocks import decode_deletes
from tests.support.foreign import kryo_blocks

ORDERING_VALUES = {
    "empty": (pa.int64(), []),
    "int": (pa.int32(), [None, -1, 2**31 - 1, -(2**31), None]),
    "long": (pa.int64(), [0, 300, 2**63 - 1, -(2**63), None]),
    "float": (pa.float32(), [1.5, -0.25]),
    "double": (pa.float64(), [1.1, -1e300]),
    "boolean": (pa.bool_(), [True, False]),
    "string": (pa.string(), ["twice", "東", "twice"]),
    "utf8": (pa.string(), ["rider", "東😀", ""]),
    "decimal": (pa.decimal128(30, 2), [Decimal("-12.5"), 0, Decimal("12345678901234567890.12")]),
    "date": (pa.date32(), [date(2024, 2, 29), date(1969, 12, 31)]),
}


@pytest.fixture(params=["0.12.2", "0.14.0"])
def blocks(request):
    return kryo_blocks(request.param)


def with_body(block, body):
    return block[:4] + struct.pack(">i", len(body)) + body


def test_keys_alone(blocks):
    deletes = decode_deletes(blocks["keys"], "a.log")
    texts = ["", "a", "ab", "x" * 200, "é東😀\0", "twice", "twice", None, "shared", "shared"]
    assert deletes.keys.to_pylist() == texts
    assert deletes.ordering([pa.int64()])[1].all()


@pytest.mark.parametrize("name", ORDERING_VALUES)
def test_ordering_values(blocks, name):
    kind, expected = ORDERING_VALUES[name]
    deletes = decode_deletes(blocks[name], "a.log")
    (values,), is_unordered = deletes.ordering([kind])
    assert deletes.keys.to_pylist() == [f"k{n}" for n in range(len(expected))]
    assert (values.type, values.to_pylist()) == (kind, expected)
    assert is_unordered.tolist() == [value is None for value in expected]


def test_another_class_is_refused_by_name(blocks):
    with pytest.raises(UnsupportedError, match=r"java\.sql\.Timestamp.*a\.log"):
        decode_deletes(blocks["timestamp"], "a.log")


@pytest.mark.parametrize("name", ["keys", "long", "utf8", "decimal"])
def test_too_few_or_too_many_bytes_are_damage(blocks, name):
    body = blocks[name][8:]
    for damaged in [*(body[:size] for size in range(len(body))), body + b"\0"]:
        with pytest.raises(ValueError, match=r"end|longer|missing|not a delete block"):
            decode_deletes(with_body(blocks[name], damaged), "a.log")


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        (b"\xff\xff\xff\xff\x07", "longer than the block"),
        (b"\xff\xff\xff\xff\xff", "too large"),
        (b"\x02\x01\x05", "no name"),
        (b"\x02\x01\x00\x01", "was expected"),
        (b"\x02\x01\x01org.apache.hudi.common.model.DeleteRecor\xe4\x02", "leads to no object"),
    ],
)
def test_lengths_and_references_are_checked(blocks, ending, cause):
    before_length = blocks["empty"][8:-1]
    with pytest.raises(ValueError, match=cause):
        decode_deletes(with_body(blocks["empty"], before_length + ending), "a.log")
