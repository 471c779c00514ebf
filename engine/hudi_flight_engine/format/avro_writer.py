"""Encoding Arrow rows as Avro, one column at a time and with no Python per value.

Each column becomes an array with the Avro bytes of each value, and a record joins those of its
fields.
"""

from __future__ import annotations

import json
import struct
from typing import Any

import fastavro
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.arrays import AnyArray
from hudi_flight_engine.arrow.binary import (
    binary_from_lengths,
    concat_values,
    join_binary,
    value_offsets,
)

_BLOCK_VERSION = 3
_STEP_ROWS = 1 << 14
_MAX_VARINT_BYTES = 10
_DECIMAL_BYTES = 16


def encode_data_block(rows: pa.Table, schema_text: str) -> bytes:
    """Encode the content of an Avro data block.

    The rows must have the types that files hold, and no null where the schema allows none.
    """
    named: dict[str, Any] = {}
    schema = fastavro.parse_schema(json.loads(schema_text), named)
    parts = [struct.pack(">ii", _BLOCK_VERSION, rows.num_rows)]
    for batch in rows.to_batches(_STEP_ROWS):
        records = _encode(batch.to_struct_array(), schema, named)
        lengths = np.diff(value_offsets(records)).astype(">i4")
        parts.append(
            concat_values(
                join_binary([_matrix_to_binary(lengths.view(np.uint8).reshape(-1, 4)), records])
            )
        )
    return b"".join(parts)


def encode_values(values: AnyArray) -> pa.LargeBinaryArray:
    """Return the Avro bytes of each number, time, boolean, text or bytes. None may be null."""
    array: Any = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
    if array.type in (pa.string(), pa.large_binary()):
        return join_binary([encode_values(pc.binary_length(array)), array.cast(pa.large_binary())])
    if pa.types.is_floating(array.type):
        width = array.type.byte_width
        data = array.to_numpy().astype(f"<f{width}").view(np.uint8)
        return binary_from_lengths(data, np.full(len(array), width))
    if pa.types.is_boolean(array.type):
        return binary_from_lengths(array.cast(pa.uint8()).to_numpy(), np.ones(len(array), np.int64))
    if pa.types.is_temporal(array.type):
        array = array.view(pa.int32() if array.type.bit_width == 32 else pa.int64())
    return _encode_varints(array.to_numpy().astype(np.int64))


def _encode(values: Any, schema: Any, named: dict[str, Any]) -> pa.LargeBinaryArray:
    """Return the Avro bytes of each value of any type. `named` holds the schema's named types."""
    if len(values) == 0 or schema == "null":
        return _zeros(np.zeros(len(values), np.int64))
    if isinstance(schema, list):
        return _encode_union(values, schema, named)
    if isinstance(schema, str):
        schema = named.get(schema, {"type": schema})

    match schema["type"]:
        case "record":
            fields = schema["fields"]
            return join_binary([_encode(values.field(f["name"]), f["type"], named) for f in fields])
        case "array":
            return _encode_collections(
                values, _encode(_flatten_items(values), schema["items"], named)
            )
        case "map":
            keys, items = _flatten_items(values).flatten()
            entries = join_binary([encode_values(keys), _encode(items, schema["values"], named)])
            return _encode_collections(values, entries)
        case "enum":
            return encode_values(pc.index_in(values, value_set=pa.array(schema["symbols"])))
        case "fixed":
            return _to_raw_bytes(values, schema["size"])
        case "bytes":
            return encode_values(_to_raw_bytes(values, _DECIMAL_BYTES))
        case _:
            return encode_values(values)


def _encode_union(values: Any, branches: list[Any], named: dict[str, Any]) -> pa.LargeBinaryArray:
    """Encode a union of one type, with or without null."""
    number = next((n for n, branch in enumerate(branches) if branch != "null"), 0)
    present = join_binary(
        [bytes([2 * number]), _encode(values.drop_null(), branches[number], named)]
    )
    if not values.null_count:
        return present
    null = pa.array([bytes([2 * branches.index("null")])], pa.large_binary())
    is_valid = np.asarray(values.is_valid())
    sources = np.where(is_valid, np.cumsum(is_valid), 0)
    mixed: Any = pa.concat_arrays([null, present])
    spread: pa.LargeBinaryArray = mixed.take(pa.array(sources))
    return spread


def _flatten_items(collections: Any) -> Any:
    return collections.values[collections.offsets[0].as_py() : collections.offsets[-1].as_py()]


def _encode_collections(values: Any, items: pa.LargeBinaryArray) -> pa.LargeBinaryArray:
    """Encode arrays or maps: a count, the items and a zero; or, if empty, the count alone."""
    starts = np.asarray(values.offsets) - values.offsets[0].as_py()
    counts = np.diff(starts)
    contents = binary_from_lengths(concat_values(items), np.diff(value_offsets(items)[starts]))
    return join_binary([encode_values(pa.array(counts)), contents, _zeros(counts > 0)])


def _to_raw_bytes(values: Any, decimal_size: int) -> pa.LargeBinaryArray:
    """Return binary values as they are, and decimals as big-endian numbers of this size."""
    if not pa.types.is_decimal(values.type):
        as_is: pa.LargeBinaryArray = values.cast(pa.large_binary())
        return as_is
    width = values.type.byte_width
    little_endian = np.frombuffer(
        values.buffers()[1], np.uint8, width * len(values), width * values.offset
    ).reshape(-1, width)
    signs = (little_endian[:, -1:] >> 7) * np.uint8(0xFF)
    extended = np.hstack([little_endian, np.repeat(signs, max(0, decimal_size - width), axis=1)])
    return _matrix_to_binary(extended[:, decimal_size - 1 :: -1])


def _matrix_to_binary(matrix: Any) -> pa.LargeBinaryArray:
    """Make a value of each row of a matrix of bytes."""
    return binary_from_lengths(matrix.tobytes(), np.full(len(matrix), matrix.shape[1]))


def _zeros(lengths: Any) -> pa.LargeBinaryArray:
    """Make values that consist of this many zero bytes each."""
    return binary_from_lengths(bytes(int(lengths.sum())), lengths)


def _encode_varints(numbers: np.ndarray[Any, np.dtype[np.int64]]) -> pa.LargeBinaryArray:
    zigzag = ((numbers << 1) ^ (numbers >> 63)).view(np.uint64)
    shifts = np.arange(_MAX_VARINT_BYTES, dtype=np.uint64) * np.uint64(7)
    needed = max(1, -(-int(zigzag.max(initial=0)).bit_length() // 7))
    rest = zigzag[:, None] >> shifts[:needed]
    digits = (rest & np.uint64(0x7F)).astype(np.uint8)
    digits[rest > 0x7F] |= 0x80
    used = rest > 0
    used[:, 0] = True
    return binary_from_lengths(digits[used], used.sum(axis=1))
