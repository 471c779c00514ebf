"""Writing Parquet that every Hudi release reads, for base files and for the blocks of log files.

Row groups have 16,384 rows on a disk, and 131,072 on an object store, where each costs requests.
How each column is encoded is chosen from a sample of the first rows.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice, takewhile
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from hudi_flight_engine.arrow.arrays import count_bytes, count_rows_within, has_nan, min_max
from hudi_flight_engine.format.bloom import BloomBuilder
from hudi_flight_engine.schema.coercion import select_fields
from hudi_flight_engine.schema.columns import RECORD_KEY, SEQUENCE_NUMBER

HAS_NAN = "hudi.flight.has.nan"
"""The footer's entry for whether a float is NaN, which Parquet's bounds leave out."""

_LOCAL_GROUP_ROWS = 1 << 14
"""A read by key decodes a whole row group. On a disk, small ones cost a scan nothing."""
_REMOTE_GROUP_ROWS = 1 << 17
_BATCH_BYTES = 32 << 20
_BATCH_ROWS = 1 << 16
"""Small row groups go to pyarrow together, since each call holds the GIL for a while."""
_PAGE_STEP_BYTES = 4 << 20
"""How often pyarrow checks whether a page is full. Its own small steps cost a tenth of the time."""
_UNMEASURED_BYTES = 256 << 10
"""Up to this, the size of their buffers stands in for that of rows, which is slow to count."""
_SAMPLE_ROWS = 2048
"""Encodings are chosen from this many rows."""
_MIN_SAMPLED_ROWS = 8192
_MIN_SAMPLED_BYTES = 4 << 20
"""Data with fewer rows and fewer bytes than these is written with no sample taken."""
_MIN_SNAPPY_SAVING = 0.15
_LENGTH_BYTES = 4
_DICTIONARY_TYPE = pa.dictionary(pa.int32(), pa.string())
_SPARK_VERSION = {"org.apache.spark.version": "3.5.0"}
"""Without a version, Spark takes old dates to be Julian and refuses them."""
_FOOTER = {
    # Spark's bloom index fails on a file with no filter. This one says "maybe" to every key.
    "org.apache.hudi.bloomfilter": "/////wAAAAEBAAAACP8=",
    "hoodie_bloom_filter_type_code": "SIMPLE",
    **_SPARK_VERSION,
}


@dataclass(frozen=True)
class ParquetOptions:
    """What `write_parquet` needs to know of a file besides its rows."""

    schema: pa.Schema
    """The schema of the file, with the meta columns and the field ids."""
    codec: str
    constants: Mapping[str, str]
    """Columns with one value throughout, which the rows need not have."""
    is_local: bool
    with_statistics: Sequence[str] | None = None
    """The dotted names of the only columns that get statistics."""

    @property
    def group_rows(self) -> int:
        """The most rows in a row group."""
        return _LOCAL_GROUP_ROWS if self.is_local else _REMOTE_GROUP_ROWS


def write_parquet(
    sink: pa.NativeFile,
    options: ParquetOptions,
    tables: Iterable[pa.Table],
    bloom: BloomBuilder | None = None,
) -> int:
    """Write the rows as one file, with Hudi's entries in its footer. Returns the number of rows."""
    cut = _cut_batches(tables, max(options.group_rows, _BATCH_ROWS))
    leading = list(islice(cut, 1))
    layout = _Layout(options, leading[0] if leading else None)
    schema, batches = layout.schema, map(layout.arrange, chain(leading, cut))
    first = next(batches, None)
    count, found_nan = 0, False
    key_bounds: list[str] = []
    chosen = (
        {} if options.with_statistics is None else {"write_statistics": options.with_statistics}
    )
    sample = first or schema.empty_table()
    with _open_writer(sink, schema, sample, options.codec, **chosen) as writer:
        for batch in chain([first], batches) if first else ():
            writer.write_table(batch, options.group_rows)
            count += batch.num_rows
            found_nan = found_nan or has_nan(batch)
            key_bounds += filter(None, min_max(batch[RECORD_KEY]))  # some tables store no keys
            if bloom:
                bloom.add(batch[RECORD_KEY])
        real_filter = bloom.footer() if bloom and count else {}
        own = _key_range_metadata(key_bounds) | {HAS_NAN: str(found_nan).lower()}
        writer.add_key_value_metadata(_FOOTER | real_filter | own)
    return count


def encode_parquet_block(options: ParquetOptions, rows: pa.Table) -> pa.Buffer:
    """Encode the content of a log block.

    A block is never pruned, so it needs no statistics. They would be two fifths of a small one's
    size, and a fifth of a large one's time.
    """
    layout = _Layout(options, rows)
    sink, rows = pa.BufferOutputStream(), layout.arrange(rows)
    with _open_writer(sink, layout.schema, rows, options.codec, write_statistics=False) as writer:
        writer.write_table(rows, options.group_rows)
        writer.add_key_value_metadata(_SPARK_VERSION)
    return sink.getvalue()


def _open_writer(
    sink: pa.NativeFile, schema: pa.Schema, first: pa.Table, codec: str, **choices: Any
) -> Any:
    """Open pyarrow's writer with the encodings that suit the `first` rows."""
    return pq.ParquetWriter(
        sink,
        schema,
        data_page_version="1.0",
        store_schema=False,
        write_page_checksum=True,
        write_batch_size=count_rows_within(first, _PAGE_STEP_BYTES),
        **_choose_encodings(first, codec) | choices,
    )


class _Layout:
    """The columns of a file as pyarrow's writer gets them.

    It compares and hashes every value of a text column, but only the distinct ones of an Arrow
    dictionary. So the constants are given as dictionaries, as is text that has one value in the
    `first` rows, such as a partition column or the commit time. The stored types are the same.
    For a few rows, dictionaries cost more than they save.
    """

    def __init__(self, options: ParquetOptions, first: pa.Table | None) -> None:
        self._constants = {name: _text_scalar(text) for name, text in options.constants.items()}
        self._group_rows = options.group_rows
        self._encoded: set[str] = set()
        self.schema = options.schema
        if first and _is_worth_sampling(first):
            sample = first.slice(0, _SAMPLE_ROWS)
            texts = (one.name for one in sample.schema if one.type == pa.string())
            uniform = {name for name in texts if _is_uniform(sample[name])}
            self._encoded = uniform - {RECORD_KEY} | self._constants.keys()
            self.schema = pa.schema(
                field.with_type(_DICTIONARY_TYPE) if field.name in self._encoded else field
                for field in options.schema
            )

    def arrange(self, rows: pa.Table) -> pa.Table:
        if self._encoded:
            columns = [self._column(rows, name) for name in self.schema.names]
            return pa.Table.from_arrays(columns, schema=self.schema)
        sent = rows.schema
        for name, value in self._constants.items():
            if sent.get_field_index(name) >= 0:
                rows = rows.drop_columns(name)
            rows = rows.append_column(name, pa.repeat(value, rows.num_rows))
        return select_fields(rows, self.schema)

    def _column(self, rows: pa.Table, name: str) -> Any:
        if name not in self._encoded:
            return rows[name]
        value: Any = self._constants.get(name)
        if value is None:
            if not _is_uniform(rows[name]):
                return _encode_each_group(rows[name], self._group_rows)
            value = rows[name][0]
        zeros = np.zeros(rows.num_rows, np.int32)
        return pa.DictionaryArray.from_arrays(zeros, pa.repeat(value, 1), safe=False)


@lru_cache(maxsize=1024)
def _text_scalar(text: str) -> "pa.StringScalar":
    return pa.scalar(text, pa.string())


def _encode_each_group(values: "pa.ChunkedArray[Any]", group_rows: int) -> "pa.ChunkedArray[Any]":
    """Give each row group its own dictionary, since pyarrow stores all of the one that it gets."""
    groups = (values.slice(start, group_rows) for start in range(0, len(values), group_rows))
    return pa.chunked_array([one for group in groups for one in group.dictionary_encode().chunks])


def _is_uniform(values: "pa.ChunkedArray[Any]") -> bool:
    return not values.null_count and bool(pc.all(pc.equal(values, values[0])).as_py())


def _cut_batches(tables: Iterable[pa.Table], max_rows: int) -> Iterator[pa.Table]:
    """Cut rows into batches of `max_rows`, or of fewer if they are large."""
    waiting: list[pa.Table] = []
    room, size = max_rows, 0
    for rows in filter(len, tables):
        if (nbytes := rows.get_total_buffer_size()) > _UNMEASURED_BYTES:
            nbytes = count_bytes(rows)
        start, row_bytes = 0, max(1.0, nbytes / rows.num_rows)
        while start < rows.num_rows:
            piece = rows.slice(start, min(room, max(1, int(_BATCH_BYTES / row_bytes))))
            waiting.append(piece)
            start += piece.num_rows
            room -= piece.num_rows
            size += int(piece.num_rows * row_bytes)
            if room == 0 or size > _BATCH_BYTES // 2:
                yield pa.concat_tables(waiting)
                waiting, room, size = [], max_rows, 0
    if waiting:
        yield pa.concat_tables(waiting)


def _key_range_metadata(keys: list[str]) -> dict[str, str]:
    """Return the footer's entries for the least and greatest key, which Spark's index prunes by."""
    if not keys:
        return {}
    # Java and Arrow order strings alike only where one of the two characters is ASCII.
    low, high = min(keys), max(keys)
    if not low.isascii():
        low = "".join(takewhile(str.isascii, low))
    if not high.isascii():
        high = "".join(takewhile(str.isascii, high)) + "\uffff\uffff"
    return {"hoodie_min_record_key": low, "hoodie_max_record_key": high}


def _choose_encodings(rows: pa.Table, codec: str) -> dict[str, Any]:
    """Return options for pyarrow's writer: which columns get a dictionary, and which compression.

    A column that Snappy would shrink by under 15% goes without it.
    """
    if not _is_worth_sampling(rows):
        return {"compression": codec, "use_dictionary": False}
    sample = rows.slice(0, _SAMPLE_ROWS)
    flat = {field.name: sample[field.name] for field in sample.schema if _is_flat(field.type)}
    repetitive = [name for name, values in flat.items() if _is_repetitive(values)]
    leaves = _list_leaves(sample.schema)
    compression: str | dict[str, str] = codec
    # Snappy is chosen for speed, and is at its slowest on random values such as keys.
    if codec == "snappy":
        incompressible = [
            name for name in flat.keys() - repetitive if _is_incompressible(flat[name])
        ]
        compression = dict.fromkeys(leaves, codec) | dict.fromkeys(incompressible, "none")
    bounded = [leaf for leaf in leaves if leaf != SEQUENCE_NUMBER]  # which nobody filters by
    return {"compression": compression, "use_dictionary": repetitive, "write_statistics": bounded}


def _is_worth_sampling(rows: pa.Table) -> bool:
    """For little data, choosing encodings would take longer than writing does."""
    if rows.num_rows >= _MIN_SAMPLED_ROWS:
        return True
    return rows.num_rows >= _SAMPLE_ROWS and count_bytes(rows) >= _MIN_SAMPLED_BYTES


def _is_flat(kind: pa.DataType) -> bool:
    return not pa.types.is_nested(kind)


def _is_repetitive(values: "pa.ChunkedArray[Any]") -> bool:
    """Whether a dictionary pays. One that overflows costs much time and saves nothing."""
    return pa.types.is_dictionary(values.type) or 2 * len(pc.unique(values)) <= len(values)


def _is_incompressible(values: "pa.ChunkedArray[Any]") -> bool:
    present = pa.concat_arrays(values.drop_null().chunks)  # a copy, without the rest of a buffer
    *others, data = present.buffers()
    if data is None:
        return False
    lengths = _LENGTH_BYTES * len(present) if len(others) > 1 else 0
    compressed = len(pa.compress(data, "snappy")) + lengths // _LENGTH_BYTES
    return compressed > (1 - _MIN_SNAPPY_SAVING) * (len(data) + lengths)


def _list_leaves(schema: pa.Schema) -> list[str]:
    """Return the paths of all Parquet columns. pyarrow would not compress those left unnamed."""
    sink = pa.BufferOutputStream()
    pq.write_metadata(schema, sink)
    stored = pq.read_metadata(pa.BufferReader(sink.getvalue())).schema
    return [stored.column(number).path for number in range(len(stored))]
