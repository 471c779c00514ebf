"""Arrow to Avro data blocks, a column at a time."""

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
_DECIMAL_BYTES = 16


def encode_data_block(rows: pa.Table, schema_text: str) -> bytes:
    """The rows have the types that files hold, and no null where the schema allows none."""
    named: dict[str, Any] = {}
    schema = fastavro.parse_schema(json.loads(schema_text), named)
    parts = [struct.pack(">ii", _BLOCK_VERSION, rows.num_rows)]
    for batch in rows.to_batches(_STEP_ROWS):
        records = _values(batch.to_struct_array(), schema, named)
        lengths = np.diff(value_offsets(records)).astype(">i4")
        parts.append(
            concat_values(join_binary([_rows_of(lengths.view(np.uint8).reshape(-1, 4)), records]))
        )
    return b"".join(parts)


def _values(values: Any, schema: Any, named: dict[str, Any]) -> pa.LargeBinaryArray:
    if len(values) == 0 or schema == "null":
        return _zeros(np.zeros(len(values), np.int64))
    if isinstance(schema, list):
        return _union(values, schema, named)
    if isinstance(schema, str):
        schema = named.get(schema, {"type": schema})

    match schema["type"]:
        case "record":
            fields = schema["fields"]
            return join_binary([_values(values.field(f["name"]), f["type"], named) for f in fields])
        case "array":
            return _collections(values, _values(_items(values), schema["items"], named))
        case "map":
            keys, items = _items(values).flatten()
            entries = join_binary([encode_values(keys), _values(items, schema["values"], named)])
            return _collections(values, entries)
        case "enum":
            return encode_values(pc.index_in(values, value_set=pa.array(schema["symbols"])))
        case "fixed":
            return _bare_bytes(values, schema["size"])
        case "bytes":
            return encode_values(_bare_bytes(values, _DECIMAL_BYTES))
        case _:
            return encode_values(values)


def _union(values: Any, branches: list[Any], named: dict[str, Any]) -> pa.LargeBinaryArray:
    """One type, with or without null."""
    number = next((n for n, branch in enumerate(branches) if branch != "null"), 0)
    present = join_binary(
        [bytes([2 * number]), _values(values.drop_null(), branches[number], named)]
    )
    if not values.null_count:
        return present
    null = pa.array([bytes([2 * branches.index("null")])], pa.large_binary())
    is_valid = np.asarray(values.is_valid())
    sources = np.where(is_valid, np.cumsum(is_valid), 0)
    mixed: Any = pa.concat_arrays([null, present])
    spread: pa.LargeBinaryArray = mixed.take(pa.array(sources))
    return spread


def _items(collections: Any) -> Any:
    return collections.values[collections.offsets[0].as_py() : collections.offsets[-1].as_py()]


def _collections(values: Any, items: pa.LargeBinaryArray) -> pa.LargeBinaryArray:
    """A count, the items and a zero; or, for none, the count alone."""
    starts = np.asarray(values.offsets) - values.offsets[0].as_py()
    counts = np.diff(starts)
    contents = binary_from_lengths(concat_values(items), np.diff(value_offsets(items)[starts]))
    return join_binary([encode_values(pa.array(counts)), contents, _zeros(counts > 0)])


def _bare_bytes(values: Any, decimal_size: int) -> pa.LargeBinaryArray:
    if not pa.types.is_decimal(values.type):
        as_is: pa.LargeBinaryArray = values.cast(pa.large_binary())
        return as_is
    width = values.type.byte_width
    little_endian = np.frombuffer(
        values.buffers()[1], np.uint8, width * len(values), width * values.offset
    ).reshape(-1, width)
    signs = (little_endian[:, -1:] >> 7) * np.uint8(0xFF)
    extended = np.hstack([little_endian, np.repeat(signs, max(0, decimal_size - width), axis=1)])
    return _rows_of(extended[:, decimal_size - 1 :: -1])


def _rows_of(matrix: Any) -> pa.LargeBinaryArray:
    return binary_from_lengths(matrix.tobytes(), np.full(len(matrix), matrix.shape[1]))


def _zeros(lengths: Any) -> pa.LargeBinaryArray:
    return binary_from_lengths(bytes(int(lengths.sum())), lengths)


_LONGEST_VARINT = 10


def encode_values(values: AnyArray) -> pa.LargeBinaryArray:
    """The bytes of each value: numbers, times, booleans, text or bytes, none of them null."""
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
    return _varints(array.to_numpy().astype(np.int64))


def _varints(numbers: "np.ndarray[Any, np.dtype[np.int64]]") -> pa.LargeBinaryArray:
    zigzag = ((numbers << 1) ^ (numbers >> 63)).view(np.uint64)
    shifts = np.arange(_LONGEST_VARINT, dtype=np.uint64) * np.uint64(7)
    needed = max(1, -(-int(zigzag.max(initial=0)).bit_length() // 7))
    rest = zigzag[:, None] >> shifts[:needed]
    digits = (rest & np.uint64(0x7F)).astype(np.uint8)
    digits[rest > 0x7F] |= 0x80
    used = rest > 0
    used[:, 0] = True
    return binary_from_lengths(digits[used], used.sum(axis=1))
