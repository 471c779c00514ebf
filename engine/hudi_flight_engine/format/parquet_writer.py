"""Writing Parquet that every Hudi release reads, for base files and log blocks."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, takewhile
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from hudi_flight_engine.arrow.arrays import count_rows_within, min_max, split_by_bytes
from hudi_flight_engine.format.bloom import BloomBuilder
from hudi_flight_engine.schema.columns import RECORD_KEY, SEQUENCE_NUMBER

_LOCAL_GROUP_ROWS = 1 << 14
"""A read by key decodes a whole row group. On a disk, small ones cost a scan nothing."""
_REMOTE_GROUP_ROWS = 1 << 17
_GROUP_BYTES = 32 << 20
_PAGE_STEP_BYTES = 4 << 20
"""The writer sees whether a page is full after so many rows. Its own small steps cost a tenth."""
_CONSTANT = pa.dictionary(pa.int32(), pa.string())
_FOOTER = {
    # Spark's bloom index fails on a file with no filter. This one says "maybe" to every key.
    "org.apache.hudi.bloomfilter": "/////wAAAAEBAAAACP8=",
    "hoodie_bloom_filter_type_code": "SIMPLE",
    # Without a version, Spark takes old dates to be Julian and refuses them.
    "org.apache.spark.version": "3.5.0",
}


@dataclass(frozen=True)
class ParquetOptions:
    schema: pa.Schema
    """With the meta columns."""
    codec: str
    constants: Mapping[str, str]
    """Columns with one value throughout, which the rows need not have."""
    is_local: bool


def write_parquet(
    sink: pa.NativeFile,
    shape: ParquetOptions,
    tables: Iterable[pa.Table],
    bloom: BloomBuilder | None = None,
) -> int:
    """Returns the number of rows."""
    schema = pa.schema(
        field.with_type(_CONSTANT) if field.name in shape.constants else field
        for field in shape.schema
    )
    most_rows = _LOCAL_GROUP_ROWS if shape.is_local else _REMOTE_GROUP_ROWS
    groups = (_with_constants(rows, schema, shape) for rows in _row_groups(tables, most_rows))
    first = next(groups, None)
    count = 0
    key_bounds: list[str] = []
    with pq.ParquetWriter(
        sink,
        schema,
        data_page_version="1.0",
        store_schema=False,
        write_page_checksum=True,
        write_batch_size=count_rows_within(first, _PAGE_STEP_BYTES) if first else None,
        **choose_encodings(first or schema.empty_table(), shape.codec),
    ) as writer:
        for group in chain([first], groups) if first else ():
            writer.write_table(group)
            count += group.num_rows
            key_bounds += min_max(group[RECORD_KEY])
            if bloom:
                bloom.add(group[RECORD_KEY])
        real_filter = bloom.footer() if bloom and count else {}
        writer.add_key_value_metadata(_FOOTER | real_filter | _key_range(key_bounds))
    return count


def _with_constants(rows: pa.Table, schema: pa.Schema, shape: ParquetOptions) -> pa.Table:
    zeros = np.zeros(rows.num_rows, np.int32)
    constants = {
        name: pa.DictionaryArray.from_arrays(zeros, pa.array([value], pa.string()), safe=False)
        for name, value in shape.constants.items()
    }
    columns = [constants[name] if name in constants else rows[name] for name in schema.names]
    return pa.Table.from_arrays(columns, schema=schema)


def _row_groups(tables: Iterable[pa.Table], most_rows: int) -> Iterator[pa.Table]:
    waiting: list[pa.Table] = []
    room, size = most_rows, 0
    for rows in (piece for table in tables for piece in split_by_bytes(table, _GROUP_BYTES)):
        start, row_bytes = 0, rows.nbytes / rows.num_rows
        while start < rows.num_rows:
            piece = rows.slice(start, room)
            waiting.append(piece)
            start += piece.num_rows
            room -= piece.num_rows
            size += int(piece.num_rows * row_bytes)
            if room == 0 or size > _GROUP_BYTES // 2:
                yield pa.concat_tables(waiting)
                waiting, room, size = [], most_rows, 0
    if waiting:
        yield pa.concat_tables(waiting)


def _key_range(keys: list[str]) -> dict[str, str]:
    if not keys:
        return {}
    # Java and Arrow order strings alike only where one of the two characters is ASCII.
    low, high = min(keys), max(keys)
    if not low.isascii():
        low = "".join(takewhile(str.isascii, low))
    if not high.isascii():
        high = "".join(takewhile(str.isascii, high)) + "\uffff\uffff"
    return {"hoodie_min_record_key": low, "hoodie_max_record_key": high}


_SAMPLE_ROWS = 2048
"""For fewer, choosing would take longer than writing."""
_LEAST_SAVING = 0.15
_LENGTH_BYTES = 4


def choose_encodings(rows: pa.Table, codec: str) -> dict[str, Any]:
    """Options for pyarrow's writer."""
    if rows.num_rows < _SAMPLE_ROWS:
        return {"compression": codec, "use_dictionary": False}
    sample = rows.slice(0, _SAMPLE_ROWS)
    flat = {field.name: sample[field.name] for field in sample.schema if _is_flat(field.type)}
    repetitive = [name for name, values in flat.items() if _is_repetitive(values)]
    leaves = _leaves(sample.schema)
    compression: str | dict[str, str] = codec
    # Snappy is chosen for speed, and is at its slowest on random values such as keys.
    if codec == "snappy":
        noise = [name for name in flat.keys() - repetitive if _is_noise(flat[name])]
        compression = dict.fromkeys(leaves, codec) | dict.fromkeys(noise, "none")
    bounded = [leaf for leaf in leaves if leaf != SEQUENCE_NUMBER]  # which nobody filters by
    return {"compression": compression, "use_dictionary": repetitive, "write_statistics": bounded}


def _is_flat(kind: pa.DataType) -> bool:
    return not pa.types.is_nested(kind)


def _is_repetitive(values: "pa.ChunkedArray[Any]") -> bool:
    """A dictionary that overflows costs much time and saves nothing."""
    return pa.types.is_dictionary(values.type) or 2 * len(pc.unique(values)) <= len(values)


def _is_noise(values: "pa.ChunkedArray[Any]") -> bool:
    present = pa.concat_arrays(values.drop_null().chunks)  # a copy, without the rest of a buffer
    *others, data = present.buffers()
    if data is None:
        return False
    lengths = _LENGTH_BYTES * len(present) if len(others) > 1 else 0
    compressed = len(pa.compress(data, "snappy")) + lengths // _LENGTH_BYTES
    return compressed > (1 - _LEAST_SAVING) * (len(data) + lengths)


def _leaves(schema: pa.Schema) -> list[str]:
    """The paths of the Parquet columns. pyarrow would not compress those that are left out."""
    sink = pa.BufferOutputStream()
    pq.write_metadata(schema, sink)
    stored = pq.read_metadata(pa.BufferReader(sink.getvalue())).schema
    return [stored.column(number).path for number in range(len(stored))]
