"""The slice index, which leads from the hash of a record key straight to the slice's live rows.

The key index holds every stored version of a key, and leaves it to each look-up to merge them. A
slice index has merged them already. It is built for the latest snapshot, once look-ups keep coming
back to a slice. After a commit, only the keys in the new log blocks are merged again.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import accumulate, count, pairwise

import numpy as np
import pyarrow as pa

from hudi_flight_engine.arrow.arrays import Indices, Mask, take
from hudi_flight_engine.arrow.binary import Hashes, hash_strings
from hudi_flight_engine.read.decoder import LogFileBlock
from hudi_flight_engine.read.file_group_reader import merges_by_column
from hudi_flight_engine.read.key_filter import KeyFilter
from hudi_flight_engine.read.key_index import (
    KeyRun,
    get_base_runs,
    get_block_versions,
    get_log_runs,
    is_indexed,
)
from hudi_flight_engine.read.key_search import Located
from hudi_flight_engine.read.merge_mask import count_base_rows
from hudi_flight_engine.read.merger import KEY, RecordMerger
from hudi_flight_engine.read.snapshot_reader import SnapshotReader
from hudi_flight_engine.read.table_cache import CachedValue
from hudi_flight_engine.timeline.file_system_view import BaseFile, FileSlice

_ROW_BYTES = 17
_ROWS_PER_BUCKET = 2
_TABLE_GROWTH = 8
_BYTES_INDEXED_PER_LOOK_UP = 1 << 20
"""Indexing this much of a base file costs about as much as one look-up without an index."""


class _HashTable:
    """The sorted hashes of some rows' keys. The row of `hashes[n]` is at `first + order[n]`.

    Their leading bits divide them into buckets, since a binary search mostly waits for memory.
    """

    def __init__(self, hashes: Hashes, order: np.ndarray, first: int) -> None:
        self.hashes, self.order, self.first = hashes, order, first
        bits = max(1, (len(hashes) // _ROWS_PER_BUCKET).bit_length())
        self._shift = 64 - bits
        sizes = np.bincount(self._buckets(hashes), minlength=1 << bits)
        self._starts = np.concatenate([[0], sizes.cumsum()]).astype(np.int32)
        self._views = self._starts.data, hashes.data

    def find(self, sought: Hashes) -> Indices:
        """Return the positions of the rows that have these hashes."""
        buckets = self._buckets(sought)
        starts = self._starts[buckets]
        sizes = self._starts[buckets + 1] - starts
        candidates = expand_ranges(starts, sizes)
        hits = candidates[self.hashes[candidates] == sought.repeat(sizes)]
        positions: Indices = self.order[hits].astype(np.int64) + self.first
        return positions

    def find_one(self, sought: int) -> Indices | None:
        """Like `find`, or None if there are none. For one hash, numpy would be much slower."""
        (starts, hashes), bucket = self._views, sought >> self._shift
        end = starts[bucket + 1]
        start = bisect_left(hashes, sought, starts[bucket], end)
        if start == end or hashes[start] != sought:
            return None
        end = bisect_right(hashes, sought, start, end)
        return self.order[start:end].astype(np.int64) + self.first

    def _buckets(self, hashes: Hashes) -> Indices:
        return (hashes >> np.uint64(self._shift)).view(np.int64)


@dataclass(eq=False)
class SliceIndex:
    """The keys of one file slice.

    Positions count the rows of the base file, and then the entries of the log blocks as written.
    """

    base: BaseFile | None
    blocks: list[LogFileBlock]
    rules: Hashable
    """The schema and the merge rules under which it was built."""
    base_hashes: list[_HashTable]
    log_hashes: list[_HashTable]
    live: Mask
    block_starts: list[int]
    """The position of each block's first entry, and then the number of all positions."""
    checked_for: FileSlice | None = None
    """The latest snapshot's own object for the slice, once the index is known to fit it."""

    @property
    def nbytes(self) -> int:
        return _ROW_BYTES * len(self.live)

    def locate(self, sought: Hashes) -> Located:
        """Yield the base file and the blocks that have live rows with these distinct hashes.

        Each comes with the ascending positions in it. Another key may have the same hash.
        """
        tables = *self.base_hashes, *self.log_hashes
        if len(sought) == 1:
            value = sought.item()
            found = [hits for one in tables if (hits := one.find_one(value)) is not None]
        else:
            found = [one.find(sought) for one in tables]
        if not found:
            return
        positions = np.concatenate(found)
        positions = positions[self.live[positions]]
        positions.sort()
        edges = pairwise([0, *positions.searchsorted(self.block_starts).tolist()])
        sources = zip([self.base, *self.blocks], [0, *self.block_starts], edges, strict=False)
        for source, start, (first, last) in sources:
            if source and last > first:
                yield source, positions[first:last] - start

    def is_prefix_of(self, base: BaseFile | None, blocks: list[LogFileBlock]) -> bool:
        """Whether a slice has these same files, and perhaps more blocks after them."""
        ours, theirs = ([one.identity for one in some] for some in (self.blocks, blocks))
        same_base = (self.base and self.base.path) == (base and base.path)
        return same_base and ours == theirs[: len(ours)]


def find_index(reader: SnapshotReader, file_slice: FileSlice, keys: KeyFilter) -> SliceIndex | None:
    """Return the slice's index if it is cached, and fits the reader's snapshot as it is."""
    index: SliceIndex | None = reader.cache.find(_cache_key(file_slice, keys))
    if index is None or index.checked_for is file_slice:
        return index
    blocks = reader.log_blocks(file_slice)
    if len(blocks) != len(index.blocks) or not _can_extend(index, reader, file_slice, blocks):
        return None
    if reader.snapshot.is_latest:
        index.checked_for = file_slice
    return index


def is_index_due(reader: SnapshotReader, file_slice: FileSlice, keys: KeyFilter) -> bool:
    """Count a look-up that found no index, and say whether to build or extend one now.

    An index is built once the look-ups without it have cost about as much as it will.
    """
    # An index of a transaction's workspace would keep displacing that of the table.
    if not reader.snapshot.is_latest or reader.snapshot.state.staged_paths:
        return False
    if reader.cache.has(_cache_key(file_slice, keys)):
        return True
    base, key = file_slice.base, ("look-ups", file_slice.group)
    earlier = next(reader.cache.get(key, lambda: CachedValue(count()), file_slice.files[0]).value)
    unread = base.size if base and not is_indexed(reader, base) else 0
    return earlier > unread // _BYTES_INDEXED_PER_LOOK_UP


def update_index(
    reader: SnapshotReader, file_slice: FileSlice, keys: KeyFilter
) -> SliceIndex | None:
    """Extend the slice's index to its new blocks, or build it. None if the slice can have none."""
    base, blocks = file_slice.base, reader.log_blocks(file_slice)
    index: SliceIndex | None = reader.cache.find(_cache_key(file_slice, keys))
    if index and not _can_extend(index, reader, file_slice, blocks):
        index = None
    new_blocks = blocks[len(index.blocks) :] if index else blocks
    if (
        merges_by_column(reader, blocks)
        or sum(block.decoded_size for block in new_blocks) > reader.merge_bytes
        or not (index or reader.memory.cache.has_room(_ROW_BYTES * count_base_rows(reader, base)))
        or not keys.finds_all_rows(reader, file_slice)
    ):
        return None
    index = _add_blocks(reader, index or _index_base_file(reader, base), new_blocks)
    reader.cache.put(_cache_key(file_slice, keys), index, file_slice.files[0])
    return index


def _index_base_file(reader: SnapshotReader, base: BaseFile | None) -> SliceIndex:
    runs = get_base_runs(reader, base, None) if base else ()
    hashes = [_HashTable(run.hashes, run.order, first) for first, run in runs]
    num_rows = count_base_rows(reader, base)
    live = np.ones(num_rows, np.bool_)
    return SliceIndex(base, [], _rules(reader), hashes, [], live, [num_rows])


def _add_blocks(reader: SnapshotReader, old: SliceIndex, new: list[LogFileBlock]) -> SliceIndex:
    """Make an index with these blocks too. Other look-ups may still be using the old one."""
    if not new:
        return old
    blocks = [*old.blocks, *new]
    log_runs = [run for _, run in get_log_runs(reader, blocks)]
    added = [get_block_versions(reader, block)[KEY] for block in new]
    keys = pa.chunked_array([chunk for one in added for chunk in one.chunks], pa.string())
    starts = [*old.block_starts[:-1], *accumulate(map(len, added), initial=len(old.live))]

    log_hashes = _add_hashes(old.log_hashes, hash_strings(keys), len(old.live))
    live = np.concatenate([old.live, np.zeros(len(keys), np.bool_)])
    index = SliceIndex(old.base, blocks, old.rules, old.base_hashes, log_hashes, live, starts)
    if len(distinct := keys.drop_null().unique()):
        _merge_keys(reader, index, KeyRun.from_keys(distinct), log_runs)
    return index


def _add_hashes(tables: list[_HashTable], hashes: Hashes, first: int) -> list[_HashTable]:
    """Add a table for the next positions. It takes in the last tables unless they are much larger.

    So the tables stay few, and a small commit sorts little.
    """
    tables, order = list(tables), np.arange(len(hashes), dtype=np.uint32)
    while tables and len(tables[-1].hashes) <= _TABLE_GROWTH * len(hashes):
        last = tables.pop()
        hashes = np.concatenate([last.hashes, hashes])
        order = np.concatenate([last.order, order + np.uint32(len(last.order))])
        first = last.first
    ascending = hashes.argsort()
    return [*tables, _HashTable(hashes[ascending], order[ascending], first)]


def _merge_keys(
    reader: SnapshotReader, index: SliceIndex, keys: KeyRun, log_runs: list[KeyRun]
) -> None:
    """Decide anew which versions of these keys are live."""
    runs = list(get_base_runs(reader, index.base, keys)) if index.base else []
    runs += zip(
        accumulate(map(len, log_runs), initial=index.block_starts[0]), log_runs, strict=False
    )

    positions, versions, codes = [], [], []
    for first, run in runs:
        in_run, in_keys = run.matches(keys)
        if len(in_run):
            positions.append(first + in_run)
            versions.append(take(run.versions, in_run))
            codes.append(in_keys)
    merger = RecordMerger.from_versions(
        pa.concat_tables(versions), np.concatenate(codes), len(keys)
    )
    index.live[np.concatenate(positions)] = merger.live


def _can_extend(
    index: SliceIndex, reader: SnapshotReader, file_slice: FileSlice, blocks: list[LogFileBlock]
) -> bool:
    return index.rules == _rules(reader) and index.is_prefix_of(file_slice.base, blocks)


def _rules(reader: SnapshotReader) -> Hashable:
    return reader.schema, reader.config.merge_rules


def _cache_key(file_slice: FileSlice, keys: KeyFilter) -> Hashable:
    # A look-up by key columns needs a check that one by record keys does not.
    return "slice index", file_slice.partition, file_slice.file_id, not keys.forms


def expand_ranges(starts: np.ndarray, counts: np.ndarray) -> Indices:
    """List the numbers in many ranges, each given by its start and its length."""
    offsets = (starts + counts - counts.cumsum()).repeat(counts)
    numbers: Indices = offsets + np.arange(len(offsets))
    return numbers
