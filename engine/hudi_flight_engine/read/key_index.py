"""The key index, which finds the stored versions of given keys without scanning for them.

It lives in the cache and is built on demand, as a `KeyRun` for each segment of a base file and for
each series of log blocks. The keys come from the files, unless this process has just written them
(see `written_keys`). A run holds its keys' hashes in sorted order, so a look-up costs by the number
of keys sought and not by the size of the table. Once the cache is full, runs go to spill files,
which are mapped only during a look-up.

Writes look up the keys of their rows (see `index.lookup`). Scans look up those that a filter names
(see `key_filter`).
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hudi_flight_engine.arrow.arrays import (
    AnyArray,
    Indices,
    min_max,
    take,
    to_mask,
)
from hudi_flight_engine.arrow.binary import Hashes, hash_strings
from hudi_flight_engine.format.bloom import KeyHashes
from hudi_flight_engine.read.decoder import SMALL_FILE_BYTES, LogFileBlock
from hudi_flight_engine.read.merger import KEY
from hudi_flight_engine.read.snapshot_reader import SnapshotReader
from hudi_flight_engine.read.table_cache import CachedValue
from hudi_flight_engine.read.written_keys import take_written_versions
from hudi_flight_engine.runtime.cache import cached_property
from hudi_flight_engine.schema.columns import RECORD_KEY
from hudi_flight_engine.timeline.file_system_view import BaseFile, FileSlice

PositionPairs = tuple[Indices, Indices]
"""Two arrays of equal length: the positions of equal keys on the one side and on the other."""
Bitmap = NDArray[np.uint8]
"""A bit for each of many equal ranges of hashes, which is set if a run has a hash there."""

_FEW_KEYS = 2000
"""Up to this many, keys are worth testing one by one against ranges and Bloom filters."""
_ENTRY_BYTES = 64
_MAX_BLOOM_PROBES = 16
"""A Bloom filter spares reading the keys, but once they are read, they answer faster."""
_BITMAP_SLOTS_PER_KEY = 16
_MAX_KEPT_BYTES = 64 << 10
"""Up to this size of its blocks, a run outlives the next one, for readers of the commit before."""

_HASH, _ORDER, _BITMAP = "hash", "order", "bitmap"
_NO_PAIRS: PositionPairs = np.empty(0, np.int64), np.empty(0, np.int64)


class KeyRun:
    """Keys with their hashes in sorted order, ready to be matched against others.

    It holds either the versions in part of a file, or just the keys that are sought. Positions
    refer to `versions`, which stays in its original order.
    """

    def __init__(self, table: pa.Table) -> None:
        """`table` comes from `_add_sorted_hashes`. As one table, a run can be spilled to disk."""
        self.versions = table.drop_columns([_HASH, _ORDER])
        self.nbytes = table.get_total_buffer_size()
        self.hashes: Hashes = np.asarray(table[_HASH])
        """In ascending order."""
        self.order = np.asarray(table[_ORDER])
        """For each hash, the position of its key."""
        if len(self) > _FEW_KEYS and _BITMAP in table.schema.names:
            self.versions = self.versions.drop_columns(_BITMAP)
            self._bitmap = np.asarray(table[_BITMAP]).view(np.uint8)

    @classmethod
    def from_keys(cls, keys: AnyArray) -> KeyRun:
        return cls(_add_sorted_hashes(pa.table({KEY: keys})))

    def __len__(self) -> int:
        return len(self.hashes)

    def matches(self, other: KeyRun) -> PositionPairs:
        """Find all pairs of equal keys. Returns our positions, ascending, and the other's."""
        ours, theirs = self.match_hashes(other)
        if len(ours) == 0:
            return _NO_PAIRS
        return _keep_equal_keys(self.versions[KEY], ours, other.versions[KEY], theirs)

    def match_hashes(self, other: KeyRun) -> PositionPairs:
        """Find all pairs of keys with equal hashes. Returns our positions, and the other's."""
        if len(other) == 1 and not self._has_hash(other.hashes[0]):
            return _NO_PAIRS
        if len(self) <= len(other):
            ours, theirs = other._find_hashes(self.hashes)
        else:
            theirs, ours = self._find_hashes(other.hashes)
        return self.order[ours], other.order[theirs]

    def matches_in(self, keys: AnyArray) -> PositionPairs:
        """Like `matches`, for keys that are seen once and so not worth sorting.

        Returns their positions, ascending, and ours.
        """
        hashes = hash_strings(keys)
        candidates = self._find_candidates(hashes)
        candidates = candidates[np.argsort(hashes[candidates])]
        theirs, ours = find_equal_hashes(hashes[candidates], self.hashes)
        return _keep_equal_keys(keys, candidates[theirs], self.versions[KEY], self.order[ours])

    def may_overlap(self, low: str, high: str) -> bool:
        """False only if no key lies between these two, inclusive."""
        if len(self) > _FEW_KEYS:
            least, greatest = self._min_max
            return bool(low <= greatest and least <= high)
        return bisect_left(self._sorted_keys, low) < bisect_right(self._sorted_keys, high)

    @cached_property
    def bloom_hashes(self) -> KeyHashes:
        return KeyHashes(self.versions[KEY])

    def _has_hash(self, value: np.uint64) -> bool:
        # A single key is absent from nearly all runs, which this finds in a fifth of the time.
        position = self.hashes.searchsorted(value)
        return bool(position < len(self.hashes) and self.hashes[position] == value)

    @cached_property
    def _min_max(self) -> tuple[str, str]:
        return min_max(self.versions[KEY])

    @cached_property
    def _sorted_keys(self) -> list[str]:
        return sorted(map(str, self.versions[KEY].drop_null().to_pylist()))

    @cached_property
    def _bitmap(self) -> Bitmap:
        return _build_bitmap(self.hashes)

    def _find_candidates(self, hashes: Hashes) -> Indices:
        """Return the positions of the hashes that we may have. One absent hash in 16 passes."""
        slots = _bitmap_slots(hashes, 8 * len(self._bitmap))
        return np.flatnonzero(self._bitmap.take(slots >> 3) >> (slots & 7) & 1)

    def _find_hashes(self, sought: Hashes) -> PositionPairs:
        """Like `find_equal_hashes` among our hashes, but spare most absent ones the search."""
        if len(sought) <= _FEW_KEYS:
            return find_equal_hashes(sought, self.hashes)
        candidates = self._find_candidates(sought)
        theirs, ours = find_equal_hashes(sought[candidates], self.hashes)
        return candidates[theirs], ours


class KeySelection(KeyRun):
    """The keys in some rows of a batch, given the `hashes` of all. They are copied if needed."""

    def __init__(self, batch: pa.Table, hashes: Hashes, rows: Indices) -> None:
        self._batch, self._rows = batch, rows
        self.hashes, self.order = _sort_hashes(hashes[rows])

    @cached_property
    def versions(self) -> pa.Table:
        return take(self._batch.select([KEY]), self._rows)


def hash_keys(versions: pa.Table) -> Hashes:
    return hash_strings(versions[KEY])


def _add_sorted_hashes(versions: pa.Table) -> pa.Table:
    """Append the keys' hashes in sorted order, and the position that each hash came from.

    Many keys also get their bitmap, as a column of 16 bits a row.
    """
    versions = versions.combine_chunks()
    hashes, order = _sort_hashes(hash_keys(versions))
    with_hashes = versions.append_column(_HASH, pa.array(hashes))
    if len(hashes) > _FEW_KEYS:
        bitmap = _build_bitmap(hashes).view(np.uint16)
        with_hashes = with_hashes.append_column(_BITMAP, pa.array(bitmap))
    return with_hashes.append_column(_ORDER, pa.array(order.astype(np.uint32)))


def _build_bitmap(hashes: Hashes) -> Bitmap:
    is_set = np.zeros(_BITMAP_SLOTS_PER_KEY * max(1, len(hashes)), np.bool_)
    is_set[_bitmap_slots(hashes, len(is_set))] = True
    return np.packbits(is_set, bitorder="little")


def _bitmap_slots(hashes: Hashes, num_slots: int) -> Indices:
    """Scale the hashes down, keeping their order, so that sorted ones go through memory once."""
    half = np.uint64(32)
    return ((hashes >> half) * np.uint64(num_slots) >> half).view(np.int64)


def _sort_hashes(hashes: Hashes) -> tuple[Hashes, Indices]:
    """Return the hashes in ascending order, and where each came from.

    numpy sorts values several times as fast as it finds their order. So each position takes the
    place of its hash's lowest bits, which hardly ever decide.
    """
    if len(hashes) > _FEW_KEYS:
        low_bits = np.uint64((1 << len(hashes).bit_length()) - 1)
        packed = hashes & ~low_bits
        packed |= np.arange(len(hashes), dtype=np.uint64)
        packed.sort()
        packed &= low_bits
        in_order = hashes[order := packed.view(np.int64)]
        if (in_order[:-1] <= in_order[1:]).all():
            return in_order, order
    order = hashes.argsort()
    return hashes[order], order


def find_equal_hashes(few: Hashes, many: Hashes) -> PositionPairs:
    """Search the sorted `many` for each of `few`. Either may have repeats."""
    if len(few) == 0 or len(many) == 0:
        return _NO_PAIRS
    firsts = many.searchsorted(few)
    (hits,) = (many.take(firsts, mode="clip") == few).nonzero()
    if len(hits) == 0:
        return _NO_PAIRS
    firsts, sought = firsts[hits], few[hits]
    seconds = firsts + 1
    has_repeats = ((many.take(seconds, mode="clip") == sought) & (seconds < len(many))).any()
    if not has_repeats:
        return hits, firsts
    counts = many.searchsorted(sought, side="right") - firsts
    offsets = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    return np.repeat(hits, counts), np.repeat(firsts, counts) + offsets


def _keep_equal_keys(
    left: AnyArray, in_left: np.ndarray, right: AnyArray, in_right: np.ndarray
) -> PositionPairs:
    """Drop the pairs of which only the hashes are equal, and sort the rest by the left side."""
    ascending = np.argsort(in_left)
    in_left, in_right = in_left[ascending].astype(np.int64), in_right[ascending].astype(np.int64)
    same = to_mask(pc.equal(_take_keys(left, in_left), _take_keys(right, in_right)))
    return in_left[same], in_right[same]


def _take_keys(keys: AnyArray, positions: Indices) -> AnyArray:
    if isinstance(keys, pa.ChunkedArray) and keys.num_chunks != 1:
        return take(pa.table({KEY: keys}), positions)[KEY]
    return keys.take(positions)


# The runs of base files


@dataclass(frozen=True)
class _Segment:
    """Neighbouring chunks of a base file, whose keys fit in one step of work and make one run."""

    chunks: list[range]
    first_row: int
    num_rows: int
    key_range: tuple[str, str] | None
    bloom_probes: Iterator[int] = field(default_factory=count)
    """Counts the look-ups that the file's Bloom filter was asked about."""


def get_base_runs(
    reader: SnapshotReader, base: BaseFile, sought: KeyRun | None = None
) -> Iterator[tuple[int, KeyRun]]:
    """Yield all runs, or those that may hold a key sought, each after its first row's number."""
    segments = reader.cache.get(
        ("segments", base.path), partial(_split_into_segments, reader, base), base
    )
    for segment in segments.value:
        key = _run_key(reader, (base.path, segment.first_row))
        if sought is None or reader.cache.has(key) or _may_hold_keys(reader, base, segment, sought):
            load = partial(_load_segment, reader, base, segment)
            size = segment.num_rows * _ENTRY_BYTES
            yield segment.first_row, reader.cache.get_or_spill(key, load, base, size, KeyRun)


def is_indexed(reader: SnapshotReader, base: BaseFile) -> bool:
    """Whether an earlier look-up has indexed the file, or at least its first segment."""
    return reader.cache.has(_run_key(reader, (base.path, 0)))


def is_cheap_look_up(reader: SnapshotReader, num_keys: int, slices: Sequence[FileSlice]) -> bool:
    """Whether a look-up is mostly Python, so that threads would only wait for the GIL."""
    if num_keys > _FEW_KEYS or not reader.storage.is_local:
        return False
    large = (one.base for one in slices if one.base and one.base.size > SMALL_FILE_BYTES)
    return all(is_indexed(reader, base) for base in large)


def _split_into_segments(reader: SnapshotReader, base: BaseFile) -> CachedValue[list[_Segment]]:
    footer = reader.decoder.footer(base)
    groups: list[list[range]] = []
    for chunk in reader.chunks(base):
        joined = range(groups[-1][0].start, chunk.stop) if groups else None
        if joined and len(footer.rows_of(joined)) * _ENTRY_BYTES <= reader.memory.step_bytes:
            groups[-1].append(chunk)
        else:
            groups.append([chunk])
    return CachedValue([_describe_segment(reader, base, chunks) for chunks in groups])


def _describe_segment(reader: SnapshotReader, base: BaseFile, chunks: list[range]) -> _Segment:
    footer = reader.decoder.footer(base)
    row_groups = range(chunks[0].start, chunks[-1].stop)
    rows = footer.rows_of(row_groups)
    bounds = []
    for group in row_groups:
        keys = footer.range_of(group, (RECORD_KEY,), pa.string())
        if keys is None or keys.low is None or keys.high is None:
            return _Segment(chunks, rows.start, len(rows), None)
        bounds += [keys.low.as_py(), keys.high.as_py()]
    return _Segment(chunks, rows.start, len(rows), (min(bounds), max(bounds)))


def _may_hold_keys(
    reader: SnapshotReader, base: BaseFile, segment: _Segment, sought: KeyRun
) -> bool:
    """Ask the footer's key range and Bloom filter, before paying to index the segment."""
    if len(sought) == 0 or (segment.key_range and not sought.may_overlap(*segment.key_range)):
        return False
    if len(sought) > _FEW_KEYS or not reader.config.has_meta_fields:
        return True
    if next(segment.bloom_probes) >= _MAX_BLOOM_PROBES:
        return True
    bloom_filter = reader.decoder.footer(base).bloom_filter
    return bloom_filter is None or bool(bloom_filter.may_hold(sought.bloom_hashes).any())


def _load_segment(reader: SnapshotReader, base: BaseFile, segment: _Segment) -> pa.Table:
    """Index a segment, unless the disk cache has its run from before a restart."""
    index = partial(_index_segment, reader, base, segment)
    if not reader.config.has_meta_fields:  # its keys follow from properties, which may change
        return index()
    key = "keys", segment.first_row, segment.num_rows, reader.versions_cache_key
    return reader.decoder.derive(base, key, index)


def _index_segment(reader: SnapshotReader, base: BaseFile, segment: _Segment) -> pa.Table:
    versions = take_written_versions(reader, base)
    if versions is None or versions.num_rows != segment.num_rows:
        versions = pa.concat_tables(reader.read_base_versions(base, segment.chunks))
    return _add_sorted_hashes(versions)


# The runs of log blocks


def get_log_runs(
    reader: SnapshotReader, blocks: Sequence[LogFileBlock]
) -> Iterator[tuple[Sequence[LogFileBlock], KeyRun]]:
    """Yield the runs of a slice's log blocks in written order, each after the blocks in it.

    A run takes as many blocks as it can, in powers of two: 13 blocks make runs of 8, 4 and 1. So
    the runs of a long log stay few, and each new block makes just one new run.
    """
    while blocks:
        length = 1 << (len(blocks).bit_length() - 1)
        while length > 1 and _size_of(blocks[:length]) > reader.memory.step_bytes:
            length //= 2
        group, blocks = blocks[:length], blocks[length:]
        yield group, _get_log_run(reader, group)


def get_block_versions(reader: SnapshotReader, block: LogFileBlock) -> pa.Table:
    """Return a block's versions: from the index if it has them, and else without adding them."""
    if reader.cache.has(_log_run_key(reader, [block])):
        return _get_log_run(reader, [block]).versions
    return reader.read_block_versions(block)


def count_versions(reader: SnapshotReader, block: LogFileBlock) -> int:
    def load() -> CachedValue[int]:
        return CachedValue(get_block_versions(reader, block).num_rows)

    return reader.cache.get(("count", block.identity), load, block.file).value


def _get_log_run(reader: SnapshotReader, blocks: Sequence[LogFileBlock]) -> KeyRun:
    def load() -> pa.Table:
        return _add_sorted_hashes(pa.concat_tables(_collect_versions(reader, blocks)))

    key = _log_run_key(reader, blocks)
    return reader.cache.get_or_spill(key, load, blocks[0].file, _size_of(blocks), KeyRun)


def _collect_versions(reader: SnapshotReader, blocks: Sequence[LogFileBlock]) -> Iterator[pa.Table]:
    """Yield the versions for a new run, from the shorter runs that it succeeds where possible."""
    if len(blocks) == 1:
        (block,) = blocks
        versions = take_written_versions(reader, block.file, block.frame.end)
        versions = versions or reader.read_block_versions(block)
        reader.cache.put(("count", block.identity), CachedValue(versions.num_rows), block.file)
        yield versions
        return
    middle = len(blocks) // 2
    for half in blocks[:middle], blocks[middle:]:
        if reader.cache.has(key := _log_run_key(reader, half)):
            yield _get_log_run(reader, half).versions
            if _size_of(half) > _MAX_KEPT_BYTES:
                reader.cache.evict(key)
        else:
            yield from _collect_versions(reader, half)


def _size_of(blocks: Sequence[LogFileBlock]) -> int:
    return sum(block.size for block in blocks)


def _log_run_key(reader: SnapshotReader, blocks: Sequence[LogFileBlock]) -> Hashable:
    return _run_key(reader, tuple(block.identity for block in blocks))


def _run_key(reader: SnapshotReader, source: Hashable) -> Hashable:
    return "keys", source, reader.versions_cache_key
