"""Reading base files, which are Parquet or ORC, a few row groups at a time."""

import math
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, product
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.orc as orc
import pyarrow.parquet as pq

from hudi_flight_engine.arrow.arrays import Indices
from hudi_flight_engine.expr.tree import ColumnRange
from hudi_flight_engine.format.bloom import BloomFilter
from hudi_flight_engine.format.gzip_pages import HEADER_BYTES, InflatedLayout, has_large_gzip_chunks
from hudi_flight_engine.runtime.cache import cached_property

_BATCH_ROWS = 1 << 17
_MIN_ROW_BYTES = 128
"""The least that a decoded row is taken to need, since dictionaries hide its real size."""
_BUFFER_BYTES = 1 << 20
_FOOTER_GROWTH = 8
"""A parsed footer takes about this many times its stored size."""


class Footer(ABC):
    """The footer of a base file: its schema and row groups, and the means to read them."""

    def __init__(
        self, schema: pa.Schema, group_rows: list[int], row_bytes: int, stored_bytes: int
    ) -> None:
        """`row_bytes` is about the most that a decoded row takes, and `stored_bytes` the footer."""
        self.schema = schema.remove_metadata()
        self.group_rows = group_rows
        self.num_rows = sum(group_rows)
        self.nbytes = stored_bytes * _FOOTER_GROWTH
        self._row_bytes = max(_MIN_ROW_BYTES, row_bytes)
        self._starts = [0, *accumulate(group_rows)]
        self._chunks: dict[int, list[range]] = {}

    def rows_of(self, groups: range) -> range:
        """Return the numbers, within the file, of the rows in these row groups."""
        return range(self._starts[groups.start], self._starts[groups.stop])

    def estimate_bytes(self, groups: range) -> int:
        """Estimate the decoded size of these row groups."""
        return len(self.rows_of(groups)) * self._row_bytes

    def chunks(self, batch_bytes: int) -> list[range]:
        """Divide the file into chunks: as many row groups as make one batch, or one larger one."""
        if batch_bytes not in self._chunks:
            groups = (group for group, rows in enumerate(self.group_rows) if rows)
            self._chunks[batch_bytes] = self.join_groups(groups, self._batch_rows(batch_bytes))
        return self._chunks[batch_bytes]

    def groups_with(self, positions: Indices) -> list[range]:
        """Return the runs of row groups that hold the rows at these ascending positions."""
        counts = np.diff(positions.searchsorted(self._starts))
        return self.join_groups(np.flatnonzero(counts).tolist())

    def join_groups(self, groups: Iterable[int], max_rows: float = math.inf) -> list[range]:
        """Join neighbouring row groups into runs of up to `max_rows`."""
        runs: list[range] = []
        for group in groups:
            is_adjacent = bool(runs) and runs[-1].stop == group
            if is_adjacent and self._starts[group + 1] - self._starts[runs[-1].start] <= max_rows:
                runs[-1] = range(runs[-1].start, group + 1)
            else:
                runs.append(range(group, group + 1))
        return runs

    def _batch_rows(self, batch_bytes: int) -> int:
        return max(1, min(_BATCH_ROWS, batch_bytes // self._row_bytes))

    @abstractmethod
    def read(
        self, file: pa.NativeFile, groups: range, columns: Sequence[str], batch_bytes: int
    ) -> Iterator[pa.Table]:
        """Read some columns of some row groups, in batches of about `batch_bytes`."""

    @cached_property
    def bloom_filter(self) -> BloomFilter | None:
        """The file's Bloom filter of record keys, if it has a useful one."""
        return BloomFilter.in_footer(self._key_value_metadata())

    def _key_value_metadata(self) -> Mapping[bytes, bytes]:
        return {}

    def range_of(self, group: int, path: tuple[str, ...], kind: pa.DataType) -> ColumnRange | None:
        """Return what a row group's statistics say of a column, as values of the given type."""
        return None


class ParquetFooter(Footer):
    """The footer of a Parquet base file or log block."""

    def __init__(self, file: pa.NativeFile) -> None:
        parquet = open_parquet(file)
        self.metadata = metadata = parquet.metadata
        groups = [metadata.row_group(n) for n in range(metadata.num_row_groups)]
        rows = [group.num_rows for group in groups]
        self._group_bytes = [group.total_byte_size for group in groups]
        sizes = zip(self._group_bytes, rows, strict=True)
        row_bytes = max((size // max(1, count) for size, count in sizes), default=0)
        super().__init__(parquet.schema_arrow, rows, row_bytes, metadata.serialized_size)
        self._row_type = pa.struct(list(self.schema))
        leaves = (metadata.schema.column(n) for n in range(metadata.num_columns))
        self.leaves = {
            leaf.path: n for n, leaf in enumerate(leaves) if leaf.max_repetition_level == 0
        }
        """The number of each Parquet column outside lists and maps, by its dotted path."""

    def read(
        self, file: pa.NativeFile, groups: range, columns: Sequence[str], batch_bytes: int
    ) -> Iterator[pa.Table]:
        # Unbuffered, the reader holds a whole row group as stored, and is faster.
        largest = max(self._group_bytes[groups.start : groups.stop])
        buffer = _BUFFER_BYTES if largest > 2 * batch_bytes else 0
        metadata = self.metadata
        if layout := self._inflated_layout:
            file, metadata, buffer = layout.open(file), layout.metadata, HEADER_BYTES
        batches = open_parquet(file, metadata, buffer).iter_batches(
            self._batch_rows(batch_bytes), list(groups), list(columns), use_threads=False
        )
        return (pa.Table.from_batches([batch]) for batch in batches)

    @cached_property
    def _inflated_layout(self) -> InflatedLayout | None:
        return InflatedLayout(self.metadata) if has_large_gzip_chunks(self.metadata) else None

    def _key_value_metadata(self) -> Mapping[bytes, bytes]:
        return self.metadata.metadata or {}

    def extents(self, groups: range, columns: Sequence[str]) -> Iterator[tuple[int, int]]:
        """Yield the start and end of each range of bytes that `read` will touch."""
        wanted = set(columns)
        for group, column in product(groups, range(self.metadata.num_columns)):
            leaf = self.metadata.row_group(group).column(column)
            if leaf.path_in_schema.partition(".")[0] in wanted:
                pages = leaf.data_page_offset
                start = min(leaf.dictionary_page_offset or pages, pages)
                yield start, start + leaf.total_compressed_size

    def range_of(self, group: int, path: tuple[str, ...], kind: pa.DataType) -> ColumnRange | None:
        leaf = self.leaves.get(".".join(path))
        if leaf is None:
            return None
        statistics: Any = self.metadata.row_group(group).column(leaf).statistics
        if statistics is None:
            return None
        nulls = statistics.null_count if statistics.has_null_count else None
        low = high = None
        if statistics.has_min_max:
            stored: Any = self._row_type
            for name in path:
                stored = stored.field(name).type
            low, high = _convert_bounds(statistics, stored, kind)
        return ColumnRange(
            low, high, has_null=nulls != 0, has_value=nulls != self.group_rows[group]
        )


class OrcFooter(Footer):
    """The footer of an ORC base file.

    pyarrow shows neither the length nor the statistics of stripes, so they all form one row group.
    """

    def __init__(self, file: pa.NativeFile) -> None:
        reader = orc.ORCFile(file)
        super().__init__(reader.schema, [reader.nrows], 0, reader.file_footer_length)

    def read(
        self, file: pa.NativeFile, groups: range, columns: Sequence[str], batch_bytes: int
    ) -> Iterator[pa.Table]:
        reader = orc.ORCFile(file)
        for stripe in range(reader.nstripes):
            yield pa.Table.from_batches([reader.read_stripe(stripe, list(columns))])


def parquet_footer_start(file: pa.NativeFile) -> int:
    """Return where the footer starts. This reads only the last eight bytes of the file."""
    trailer = file.size() - 8
    file.seek(trailer)
    length, magic = struct.unpack("<I4s", file.read(8))
    if magic != b"PAR1":
        raise ValueError("no Parquet footer")
    return trailer - int(length)


def open_parquet(
    file: pa.NativeFile, metadata: pq.FileMetaData | None = None, buffer: int = 0
) -> pq.ParquetFile:
    """Open a Parquet file so that checksums are verified and none of Arrow's threads read ahead."""
    return pq.ParquetFile(
        file,
        metadata=metadata,
        pre_buffer=False,
        buffer_size=buffer,
        coerce_int96_timestamp_unit="us",
        page_checksum_verification=True,
    )


def _convert_bounds(statistics: Any, stored: pa.DataType, kind: pa.DataType) -> tuple[Any, Any]:
    """Return the minimum and maximum as scalars of the type `kind`, or else as None."""
    try:
        if pa.types.is_temporal(stored):  # Python's dates cover too few years
            values = [statistics.min_raw, statistics.max_raw]
        else:
            values = [statistics.min, statistics.max]
        if any(isinstance(value, float) and math.isnan(value) for value in values):
            return None, None
        ends = pa.array(values, stored)
        low, high = ends if stored == kind else ends.cast(kind)
    except (ValueError, TypeError, OverflowError, NotImplementedError):
        return None, None
    return low, high
