"""Delete blocks, with fastavro as the judge."""

import io
import struct
from datetime import UTC, date, datetime
from decimal import Decimal
from random import Random

import fastavro
import pyarrow as pa
import pytest

from hudi_flight_engine.format.delete_blocks import decode_deletes, encode_deletes
from tests.support.mutation import mutate


def record(name, **types):
    fields = [{"name": field, "type": kind} for field, kind in types.items()]
    return {"type": "record", "name": name, "fields": fields}


BRANCHES = {name: name for name in ("boolean", "int", "long", "float", "double", "bytes", "string")}
BRANCHES |= {
    "date": "int",
    "decimal": {"type": "bytes", "logicalType": "decimal", "precision": 30, "scale": 15},
    "time": "long",
    "timestamp": "long",
}
WRAPPERS = [record(f"a_{name}", value=kind) for name, kind in BRANCHES.items()]
ITEMS = ["null", *(wrapper["name"] for wrapper in WRAPPERS)]
SEVERAL = record("a_list", value=["null", {"type": "array", "items": ITEMS}])
TEXT = ["null", "string"]
ENTRY = record("entry", key=TEXT, partition=TEXT, ordering=["null", *WRAPPERS, SEVERAL])
ENTRIES = fastavro.parse_schema({"type": "array", "items": ENTRY})
MOMENT = datetime(1970, 1, 1, 0, 0, 1, tzinfo=UTC)


def wrapped(branch, value):
    return f"a_{branch}", {"value": value}


def block_of(orderings):
    entries = [
        {"key": f"k{n}", "partition": "p", "ordering": one} for n, one in enumerate(orderings)
    ]
    body = io.BytesIO()
    fastavro.schemaless_writer(body, ENTRIES, entries)
    return struct.pack(">ii", 3, body.tell()) + body.getvalue()


def decoded(content, *types):
    """Each key with its ordering values, or with None if it always applies."""
    deletes = decode_deletes(content, "a.log")
    columns, unordered = deletes.ordering(types)
    values = zip(*(column.to_pylist() for column in columns), strict=True)
    entries = zip(deletes.keys.to_pylist(), values, unordered, strict=True)
    return [(key, None if always else value) for key, value, always in entries]


def test_the_bytes_are_hudis():
    content = encode_deletes(pa.array(["1"]), "", pa.array([11], pa.int32()))
    assert content == bytes.fromhex("00000003 00000009 02 02 02 31 02 00 04 16 00")


@pytest.mark.parametrize(
    ("kind", "branch", "make"),
    [
        (pa.int32(), "int", lambda random: random.randrange(-(2**31), 2**31) | 1),
        (
            pa.int64(),
            "long",
            lambda random: random.randrange(-(2**63), 2**63) >> random.randrange(64),
        ),
        (pa.float32(), "float", lambda random: random.randint(-99, 99) / 4),
        (pa.float64(), "double", lambda random: random.gauss()),
        (pa.string(), "string", lambda random: "é" * random.randrange(99)),
    ],
)
def test_deletes_round_trip(kind, branch, make):
    random = Random(0)
    values, keys = [make(random) for _ in range(200)], [f"k{n}" for n in range(200)]
    content = encode_deletes(pa.array(keys), "p", pa.array(values, kind))
    assert content == block_of([wrapped(branch, value) for value in values])
    assert decoded(content, kind) == [(key, (v,)) for key, v in zip(keys, values, strict=True)]


@pytest.mark.parametrize(
    ("ordering", "kind", "expected"),
    [
        (None, pa.int64(), None),
        (wrapped("int", 0), pa.int64(), None),
        (wrapped("long", 0), pa.int64(), 0),
        (wrapped("int", 7), pa.int64(), 7),
        (wrapped("string", "7"), pa.int64(), None),
        (wrapped("boolean", False), pa.bool_(), False),
        (wrapped("date", 1), pa.date32(), date(1970, 1, 2)),
        (wrapped("long", 10**6), pa.timestamp("us", "UTC"), MOMENT),
        (wrapped("timestamp", 10**6), pa.timestamp("us", "UTC"), MOMENT),
        (wrapped("decimal", Decimal("-1.5")), pa.decimal128(9, 2), Decimal("-1.50")),
    ],
)
def test_ordering_values_take_the_columns_type(ordering, kind, expected):
    found = decoded(block_of([None, ordering]), kind)
    assert found == [("k0", None), ("k1", None if expected is None else (expected,))]


def test_several_ordering_columns():
    both = wrapped("list", [wrapped("int", 0), wrapped("string", "a")])
    found = decoded(block_of([wrapped("int", 0), both]), pa.int32(), pa.string())
    assert found == [("k0", None), ("k1", (0, "a"))]


def test_a_block_with_no_deletes():
    assert decoded(block_of([]), pa.int64()) == []


def test_damage_is_refused_or_loses_no_delete():
    body = block_of([wrapped("long", 1000 + n) for n in range(6)])[8:]
    for seed in range(150):
        damaged = mutate(body, Random(seed))
        try:
            deletes = decode_deletes(struct.pack(">ii", 3, len(damaged)) + damaged, "a.log")
        except ValueError:
            continue
        assert (len(deletes.keys), deletes.keys.null_count) == (6, 0), seed


@pytest.mark.parametrize("seed", range(20))
def test_bytes_that_look_like_entries_mislead_nothing(seed):
    random = Random(seed)

    def text():
        return "".join(random.choices("\x00\x02\x04\x18", k=random.choice([0, 1, 7, 70])))

    def value():
        return random.choice(
            [None, wrapped("long", 1), wrapped("string", text()), wrapped("double", 1e-300)]
        )

    orderings = [
        wrapped("list", [value() for _ in range(random.randrange(4))] or random.choice([None, []]))
        if random.random() < 0.3
        else value()
        for _ in range(random.randrange(1, 200))
    ]
    entries = [
        {"key": text(), "partition": random.choice([None, text()]), "ordering": one}
        for one in orderings
    ]
    body = io.BytesIO()
    fastavro.schemaless_writer(body, ENTRIES, entries)
    found = decoded(struct.pack(">ii", 3, body.tell()) + body.getvalue(), pa.string())
    assert found == [
        (entry["key"], (one[1]["value"],) if one and one[0] == "a_string" else None)
        for entry, one in zip(entries, orderings, strict=True)
    ]


def test_no_temporary_directory_is_needed(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    assert decoded(block_of([wrapped("long", 5)]), pa.int64()) == [("k0", (5,))]


def encoded(schema, value):
    output = io.BytesIO()
    fastavro.schemaless_writer(output, schema, value)
    return output.getvalue()


def in_runs(items, random):
    """Lay out encoded items as an Avro array of several runs, some of which state their size."""
    body = b""
    while items:
        count = random.randint(1, min(len(items), 20))
        run, items = b"".join(items[:count]), items[count:]
        head = random.choice([[count], [-count, len(run)]])
        body += b"".join(encoded("long", number) for number in head) + run
    return body + b"\x00"


@pytest.mark.parametrize("seed", range(20))
def test_arrays_in_several_runs_and_null_keys_are_read(seed):
    random = Random(seed)
    texts = ["", "k", "\x02\x00" * 40, *[None] * (seed % 2)]
    expected = [(random.choice(texts), (n, -n, 1)) for n in range(random.randrange(1, 60))]
    entries = [
        encoded(TEXT, key)
        + encoded(TEXT, random.choice([None, "p"]))
        + b"\x18\x02"  # a list that is not null
        + in_runs([b"\x06" + encoded("long", value) for value in values], random)
        for key, values in expected
    ]
    body = in_runs(entries, random)
    assert decoded(struct.pack(">ii", 3, len(body)) + body, *[pa.int64()] * 3) == expected
    with pytest.raises(ValueError, match="the deletes"):
        decode_deletes(struct.pack(">ii", 3, len(body) - 1) + body[:-1], "a.log")
