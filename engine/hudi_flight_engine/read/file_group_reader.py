"""Reading a file slice: its base file merged with its log blocks.

Slices are merged by mask. First record positions, or else keys and ordering values, are turned into
a `MergeMask`, which says for each base row and each log entry whether it is live. Then the files
are streamed through that mask, so whole rows are never held or moved.

The exception is a slice with partial log blocks, or a table with a partial update mode. There a
live row is made of several versions, so the rows of the keys in the logs are merged column by
column.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa

from hudi_flight_engine.arrow.arrays import (
    Mask,
    consolidate,
    dictionary_encode,
    rebatch,
    split_by_bytes,
)
from hudi_flight_engine.config.table_config import PROPERTIES_FILE
from hudi_flight_engine.errors import CorruptError, UnsupportedError
from hudi_flight_engine.expr.clauses import Predicate
from hudi_flight_engine.read.column_cache import (
    join_pieces,
    open_base_file,
    open_base_rows,
    read_block_positions,
    read_live_block_rows,
)
from hudi_flight_engine.read.decoder import LogFileBlock
from hudi_flight_engine.read.key_index import (
    KeyRun,
)
from hudi_flight_engine.read.merge_mask import (
    MergeMask,
    build_mask,
    build_mask_for_keys,
    count_base_rows,
)
from hudi_flight_engine.read.merger import (
    KEY,
    PartialUpdateMerger,
    RecordMerger,
    find_missing_values,
)
from hudi_flight_engine.read.snapshot_reader import SnapshotReader
from hudi_flight_engine.runtime.sorting import Shuffle
from hudi_flight_engine.runtime.spill import RowSet, SpillFile
from hudi_flight_engine.schema.columns import nulls
from hudi_flight_engine.timeline.file_system_view import BaseFile, FileSlice

_DEFAULT_ORDERING = ("ts",)
"""Spark may record this for a table that was given no ordering column and has none so named."""
_MIN_LOG_PIECE_BYTES = 1 << 20

# Columns added to rows on their way through a shuffle. No column of a table can have a space in
# its name.
_VERSION = "the version"
_SOURCE = "the source"

_LiveBlock = tuple[LogFileBlock, Mask]
"""A log block, and which of its rows are live."""


def open_slice(
    reader: SnapshotReader,
    file_slice: FileSlice,
    columns: Sequence[str],
    predicate: Predicate | None = None,
    *,
    with_base: bool = True,
    keys: KeyRun | None = None,
) -> list[Iterator[pa.Table]]:
    """Merge a slice, and return its live rows as pieces that can be read lazily and in parallel.

    `predicate` and `keys`, which must be distinct, only save work: other rows may come too.
    Without `with_base`, the live rows of the base file are left out.
    """
    merged = _merge_slice(reader, file_slice, keys)
    pieces = []
    if with_base and (base := file_slice.base):
        if merged and not merged.has_all_keys:
            pieces += open_base_rows(reader, base, np.flatnonzero(merged.base_live), columns)
        else:
            live = merged.base_live if merged else None
            pieces += open_base_file(reader, base, columns, predicate, live)
    if merged:
        for blocks in _group_small_blocks(merged.live_blocks):
            pieces.append(_read_live_log_rows(reader, blocks, columns, merged.has_all_keys))
        if merged.combined_rows:
            pieces.append(rows.select(list(columns)) for rows in merged.combined_rows)
    return pieces


def read_slice(
    reader: SnapshotReader,
    file_slice: FileSlice,
    predicate: Predicate | None = None,
    keys: KeyRun | None = None,
) -> Iterator[pa.Table]:
    """Like `open_slice`, but read every column, on the calling thread."""
    for piece in open_slice(reader, file_slice, reader.full_schema.names, predicate, keys=keys):
        yield from piece


def is_slice_merged(reader: SnapshotReader, file_slice: FileSlice) -> bool:
    """Whether `open_slice`, with no keys, would find all that it needs in the cache."""
    base, decoder = file_slice.base, reader.decoder
    if (base and not decoder.has_footer(base)) or not all(
        map(decoder.has_contents, file_slice.logs)
    ):
        return False
    blocks = reader.log_blocks(file_slice)
    return not blocks or reader.cache.has(_merged_key(reader, base, blocks))


def count_live_rows(reader: SnapshotReader, file_slice: FileSlice) -> int:
    if merged := _merge_slice(reader, file_slice):
        masks = [merged.base_live, *(live for _, live in merged.live_blocks)]
        return sum(int(np.count_nonzero(mask)) for mask in masks) + len(merged.combined_rows)
    return count_base_rows(reader, file_slice.base)


def check_mergeable(reader: SnapshotReader) -> None:
    """Refuse a table whose logs we cannot merge as Hudi would."""
    if needs := reader.config.merge_rules.java_merger:
        raise UnsupportedError(
            f"merging rows needs {needs}, which is Java code; compact the table with Spark before "
            "you read it, and update it with Spark"
        )
    declared = reader.config.merge_rules.ordering
    if declared not in (reader.ordering, _DEFAULT_ORDERING):
        names = ",".join(declared)
        raise CorruptError(f'{PROPERTIES_FILE} orders rows by "{names}", which the schema lacks')


@dataclass(frozen=True)
class _MergedSlice:
    """Where the live rows of a slice are. It is cached until the file group changes."""

    base_live: Mask
    live_blocks: list[_LiveBlock]
    combined_rows: RowSet = field(default_factory=RowSet)
    """The rows that were merged column by column. They take the place of `live_blocks`."""
    combined_bytes: int = 0
    has_all_keys: bool = True
    """False if only some keys were merged, and the rows of the others count as not live."""

    @classmethod
    def from_mask(cls, mask: MergeMask, blocks: list[LogFileBlock]) -> _MergedSlice:
        pairs = zip(blocks, mask.logs_live, strict=True)
        return cls(mask.base_live, [(block, live) for block, live in pairs if live.any()])

    @property
    def nbytes(self) -> int:
        masks = self.base_live.nbytes + sum(live.nbytes for _, live in self.live_blocks)
        return masks + self.combined_bytes


def _merge_slice(
    reader: SnapshotReader, file_slice: FileSlice, keys: KeyRun | None = None
) -> _MergedSlice | None:
    """Find the live rows, or only those with these keys. None means all of the base file."""
    base, blocks = file_slice.base, reader.log_blocks(file_slice)
    if blocks:
        check_mergeable(reader)
    if keys is not None and not merges_by_column(reader, blocks):
        if mask := build_mask_for_keys(reader, base, blocks, keys):
            return replace(_MergedSlice.from_mask(mask, blocks), has_all_keys=False)
        return _MergedSlice(np.zeros(0, np.bool_), [], has_all_keys=False)
    if not blocks:
        return None
    merge = partial(_merge_files, reader, base, blocks)
    return reader.cache.get_for_slice(_merged_key(reader, base, blocks), merge, file_slice)


def _merged_key(
    reader: SnapshotReader, base: BaseFile | None, blocks: list[LogFileBlock]
) -> Hashable:
    files = base and base.path, *(block.identity for block in blocks)
    return "merged", files, reader.schema, reader.config.merge_rules


def _merge_files(
    reader: SnapshotReader, base: BaseFile | None, blocks: list[LogFileBlock]
) -> _MergedSlice:
    mask = build_mask(reader, base, blocks)
    if not merges_by_column(reader, blocks):
        return _MergedSlice.from_mask(mask, blocks)

    untouched, log_bytes = ~mask.base_in_logs, sum(block.decoded_size for block in blocks)
    combined = _merge_by_column(reader, base, blocks, mask.base_in_logs, log_bytes)
    if log_bytes > reader.merge_bytes:
        file, size = SpillFile(), reader.batch_bytes
        parts = [file.put(part) for rows in combined for part in split_by_bytes(rows, size)]
        # Counted as more than the mask, so that the cache keeps only a few such files open.
        return _MergedSlice(untouched, [], RowSet(tuple(parts)), reader.memory.step_bytes // 4)
    rows = consolidate(pa.concat_tables([reader.full_schema.empty_table(), *combined]))
    return _MergedSlice(untouched, [], RowSet.from_table(rows), rows.get_total_buffer_size())


def _group_small_blocks(blocks: list[_LiveBlock]) -> Iterator[list[_LiveBlock]]:
    """Group neighbouring blocks until each group is worth a task of its own."""
    group, size = [], 0
    for block, live in blocks:
        group.append((block, live))
        size += block.size
        if size >= _MIN_LOG_PIECE_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _read_live_log_rows(
    reader: SnapshotReader, blocks: list[_LiveBlock], columns: Sequence[str], has_all_keys: bool
) -> Iterator[pa.Table]:
    return join_pieces(
        [
            read_live_block_rows(reader, block, live, columns)
            if has_all_keys
            else read_block_positions(reader, block, np.flatnonzero(live), columns)
            for block, live in blocks
        ]
    )


# Merging column by column


def merges_by_column(reader: SnapshotReader, blocks: list[LogFileBlock]) -> bool:
    """Whether a live row of a slice with these blocks may be made of several versions."""
    has_mode = reader.config.merge_rules.partial_update_mode is not None
    return any(has_mode or block.is_partial for block in blocks)


def _merge_by_column(
    reader: SnapshotReader,
    base: BaseFile | None,
    blocks: list[LogFileBlock],
    base_in_logs: Mask,
    log_bytes: int,
) -> Iterator[pa.Table]:
    """Yield the merged row of each key in the logs, unless it is deleted."""
    all_columns = frozenset(reader.full_schema.names)
    written = [all_columns]
    written += [reader.block_columns(one) if one.is_partial else all_columns for one in blocks]
    tagged, step = _read_tagged_rows(reader, base, blocks, base_in_logs), reader.merge_bytes
    if log_bytes <= step:
        yield _merge_tagged_rows(reader, pa.concat_tables(tagged), written)
        return
    shuffle = Shuffle(2 * log_bytes, step)
    for rows in rebatch(tagged, step):
        shuffle.add(rows, _extract_versions(rows)[KEY])
    for bucket in shuffle:
        yield _merge_tagged_rows(reader, bucket, written)


def _read_tagged_rows(
    reader: SnapshotReader, base: BaseFile | None, blocks: list[LogFileBlock], base_in_logs: Mask
) -> Iterator[pa.Table]:
    """Yield whole rows, each with its version and its source: 0 for the base, then the blocks."""
    schema = reader.full_schema

    def tag(rows: pa.Table, versions: pa.Table, source: int) -> pa.Table:
        rows = rows.append_column(_VERSION, versions.to_struct_array())
        return rows.append_column(_SOURCE, pa.array(np.full(rows.num_rows, source)))

    if base:
        pieces = open_base_rows(reader, base, np.flatnonzero(base_in_logs), schema.names)
        for rows in chain.from_iterable(pieces):
            yield tag(rows, reader.build_base_versions(rows), 0)
    for source, block in enumerate(blocks, start=1):
        versions = reader.read_block_versions(block)
        if block.holds_deletes:
            rows = pa.table([nulls(len(versions), one.type) for one in schema], schema=schema)
        else:
            rows = reader.read_block_rows(block, schema.names)
        yield tag(rows, versions, source)


def _merge_tagged_rows(
    reader: SnapshotReader, tagged: pa.Table, written: list[frozenset[str]]
) -> pa.Table:
    """`written` has, for each source, the columns in which it has values."""
    versions, rows = _extract_versions(tagged), tagged.drop_columns([_VERSION, _SOURCE])
    sources = np.asarray(tagged[_SOURCE])
    missing = find_missing_values(rows, reader.config.merge_rules, reader.schema)
    for name in reader.schema.arrow.names:
        not_written = np.array([name not in columns for columns in written])[sources]
        missing[name] = missing.get(name, np.False_) | not_written
    codes, keys = dictionary_encode(versions[KEY])
    merger = RecordMerger.from_versions(versions, codes, len(keys))
    return PartialUpdateMerger(merger, missing).live_rows(rows)


def _extract_versions(tagged: pa.Table) -> pa.Table:
    flat = tagged.select([_VERSION]).flatten()
    return flat.rename_columns([name.removeprefix(f"{_VERSION}.") for name in flat.column_names])
