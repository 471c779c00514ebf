"""Avro data blocks, with fastavro as the judge."""

import io
import json
import struct
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from random import Random

import fastavro
import pytest

from hudi_flight_engine.format.avro_blocks import decode_data_block
from tests.support.mutation import mutate

POINT = {"type": "record", "name": "point", "fields": [{"name": "x", "type": ["null", "int"]}]}
DECIMAL = {"type": "fixed", "name": "fixed", "size": 9, "logicalType": "decimal", "precision": 20}
FIELDS = {
    "flag": ("boolean", lambda random: random.random() < 0.5),
    "long": ("long", lambda random: random.randrange(-(2**63), 2**63) >> random.randrange(64)),
    "double": ("double", lambda random: random.gauss()),
    "text": ("string", lambda random: "añ東" * random.randrange(3)),
    "data": ("bytes", lambda random: random.randbytes(random.randrange(4))),
    "amount": (DECIMAL | {"scale": 2}, lambda random: Decimal(random.randint(-999, 999)) / 100),
    "day": (
        {"type": "int", "logicalType": "date"},
        lambda random: date(1970, 1, 1) + timedelta(random.randint(-999, 999)),
    ),
    "at": (
        {"type": "long", "logicalType": "timestamp-micros"},
        lambda random: datetime(random.randint(1900, 2100), 1, 1, 0, 0, 0, 1, UTC),
    ),
    "points": (
        {"type": "array", "items": ["null", POINT]},
        lambda random: random.choices([None, {"x": None}, {"x": -1}], k=random.randrange(3)),
    ),
    "numbers": ({"type": "array", "items": "long"}, lambda random: [7] * random.randrange(3)),
    "tolls": (
        {"type": "map", "values": ["null", "int"]},
        lambda random: dict([("a", 1), ("b", None)][: random.randrange(3)]),
    ),
}


def schema_of(types):
    fields = [{"name": name, "type": kind} for name, kind in types.items()]
    return {"type": "record", "name": "row", "fields": fields}


def block_of(schema, rows):
    parts = [struct.pack(">ii", 3, len(rows))]
    for row in rows:
        datum = io.BytesIO()
        fastavro.schemaless_writer(datum, schema, row)
        parts += [struct.pack(">i", datum.tell()), datum.getvalue()]
    return b"".join(parts)


def random_block(random, count):
    orders = [lambda kind: ["null", kind], lambda kind: [kind, "null"]]
    schema = schema_of({name: random.choice(orders)(kind) for name, (kind, _) in FIELDS.items()})
    rows = [
        {
            name: make(random) if random.random() < 0.8 else None
            for name, (_, make) in FIELDS.items()
        }
        for _ in range(count)
    ]
    return block_of(schema, rows), json.dumps(schema), rows


@pytest.mark.parametrize("count", [0, 1, 300])
def test_rows_round_trip(count):
    content, schema, rows = random_block(Random(count), count)
    assert decode_data_block(content, schema).to_pylist(maps_as_pydicts="strict") == rows


def test_damage_is_refused_or_leaves_the_other_rows_alone():
    """Values have no checksum, so a changed one cannot be noticed."""
    content, schema, rows = random_block(Random(0), 6)
    whole = decode_data_block(content, schema)
    for seed in range(250):
        try:
            found = decode_data_block(mutate(content, Random(seed)), schema)
        except ValueError:
            continue
        assert found.num_rows == len(rows), seed
        assert sum(not found[n : n + 1].equals(whole[n : n + 1]) for n in range(6)) <= 1, seed


@pytest.mark.parametrize("count", [-1, 1, 3, 2**31 - 1])
def test_a_wrong_count_is_refused(count):
    content, schema, _ = random_block(Random(0), 2)
    with pytest.raises(ValueError, match="Avro"):
        decode_data_block(struct.pack(">ii", 3, count) + content[8:], schema)
