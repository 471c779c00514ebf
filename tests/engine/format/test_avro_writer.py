"""The Avro data blocks that we write, with fastavro as the judge."""

import io
import json
import struct
from datetime import UTC, date, datetime
from decimal import Decimal
from random import Random

import fastavro
import pyarrow as pa
import pytest

from hudi_flight_engine.format.avro_blocks import encode_data_block
from hudi_flight_engine.schema.coercion import to_storage_types
from hudi_flight_engine.schema.table_schema import TableSchema


def record(name, **fields):
    listed = [{"name": field, "type": kind} for field, kind in fields.items()]
    return {"type": "record", "name": name, "namespace": "test", "fields": listed}


def decimal(precision, **storage):
    return {"logicalType": "decimal", "precision": precision, "scale": 2, **storage}


AMOUNTS = [Decimal("-999.99"), Decimal("0.00"), Decimal("1.28")]
POINTS = [{"x": 1, "label": None}, {"x": -70, "label": "é"}]
MOMENTS = [datetime(1900, 1, 1, tzinfo=UTC), datetime(2024, 1, 2, 3, 4, 5, 6000, UTC)]
FIELDS = {
    "flag": ("boolean", [True, False]),
    "int": (["int", "null"], [None, -(2**31), 63, 64]),
    "long": (["null", "long"], [None, -(2**63), 2**63 - 1]),
    "float": (["float"], [-1.5, float("inf")]),
    "double": (["null", "double"], [None, 0.1]),
    "text": (["null", "string"], [None, "", "añ東" * 30]),
    "data": ("bytes", [b"", b"\x00\xff"]),
    "pair": (["null", {"type": "fixed", "name": "pair", "size": 2}], [None, b"ab"]),
    "suit": ({"type": "enum", "name": "suit", "symbols": ["a", "b"]}, ["a", "b"]),
    "short": (["null", decimal(5, type="fixed", name="short", size=3)], [None, *AMOUNTS]),
    "padded": (decimal(5, type="fixed", name="padded", size=16), AMOUNTS),
    "loose": (decimal(38, type="bytes"), AMOUNTS),
    "day": ({"type": "int", "logicalType": "date"}, [date(1, 1, 1), date(2024, 1, 2)]),
    "micros": ({"type": "long", "logicalType": "timestamp-micros"}, MOMENTS),
    "millis": ({"type": "long", "logicalType": "timestamp-millis"}, MOMENTS),
    "point": (["null", record("point", x="int", label=["null", "string"])], [None, *POINTS]),
    "route": (["null", {"type": "array", "items": ["null", "point"]}], [None, [], [None, *POINTS]]),
    "grid": ({"type": "array", "items": {"type": "array", "items": "int"}}, [[], [[], [1] * 70]]),
    "tolls": (["null", {"type": "map", "values": ["null", "int"]}], [None, {}, {"a": 1, "": None}]),
}
SCHEMA = record("row", **{name: kind for name, (kind, _) in FIELDS.items()})


def decoded(block):
    source, schema = io.BytesIO(block), fastavro.parse_schema(SCHEMA)
    version, count = struct.unpack(">ii", source.read(8))
    assert version == 3
    for _ in range(count):
        (length,) = struct.unpack(">i", source.read(4))
        end = source.tell() + length
        yield fastavro.schemaless_reader(source, schema)
        assert source.tell() == end
    assert not source.read()


@pytest.mark.parametrize("seed", range(30))
def test_rows_come_back_from_any_slices_of_a_table(seed):
    random, schema = Random(seed), TableSchema.from_avro(json.dumps(SCHEMA))
    rows = [
        {name: random.choice(values) for name, (_, values) in FIELDS.items()}
        for _ in range(random.choice([0, 1, 3, 40]))
    ]
    stored = to_storage_types(pa.Table.from_pylist(rows, schema.arrow), schema)
    cut = random.randint(0, len(rows))
    swapped = pa.concat_tables([stored[cut:], stored[:cut]])
    assert list(decoded(encode_data_block(swapped, schema.avro))) == rows[cut:] + rows[:cut]
