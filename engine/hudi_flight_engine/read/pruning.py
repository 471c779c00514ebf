"""Ruling out partitions and file slices without opening them.

Partitions are pruned by their paths. Slices are pruned by the metadata table, if there is one: by
the record index for given keys, and else by partition and column statistics. Row groups are pruned
later, by their footers (`SnapshotReader.chunks`).

Pruning never changes a result: whatever is not ruled out for certain is read. Change queries,
`erase` and `verify` skip nothing by statistics.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.arrays import (
    AnyArray,
    Indices,
    Mask,
    group_positions,
    positions_in,
    to_mask,
    top_level_columns,
)
from hudi_flight_engine.expr.clauses import Predicate
from hudi_flight_engine.expr.tree import ColumnRange, Ranges
from hudi_flight_engine.keygen.partition_paths import partition_column, partition_ranges
from hudi_flight_engine.metadata.column_stats import (
    COUNT,
    HAS_NULL,
    HAS_VALUE,
    HIGH,
    LOW,
    decode_partition_bounds,
    partition_stats_key,
)
from hudi_flight_engine.metadata.indexes import IndexCoverage
from hudi_flight_engine.metadata.partitions import COLUMN_STATS, PARTITION_STATS, RECORD_INDEX
from hudi_flight_engine.metadata.reader import KEY as INDEX_KEY
from hudi_flight_engine.metadata.reader import IndexReader
from hudi_flight_engine.metadata.record_index import (
    FILE_ID,
    PARTITION,
    decode_locations,
    keys_match_columns,
    unindexed_file_groups,
)
from hudi_flight_engine.read.index_access import (
    FEW_FILES,
    IndexedColumn,
    charge_index_query,
    fetch_file_bounds,
    fetch_if_current,
    query_index,
)
from hudi_flight_engine.read.key_filter import KeyFilter
from hudi_flight_engine.read.key_index import is_indexed
from hudi_flight_engine.read.merger import KEY
from hudi_flight_engine.read.snapshot_reader import SnapshotReader
from hudi_flight_engine.read.table_cache import CachedValue
from hudi_flight_engine.runtime.threads import concurrent_map
from hudi_flight_engine.schema.columns import PARTITION_PATH, RECORD_KEY, ColumnPath
from hudi_flight_engine.timeline.file_system_view import FileGroupId, FileSlice
from hudi_flight_engine.timeline.history import TableHistory

_MANY_FILES = 2000
"""From here on, ruling out whole partitions first saves more than its requests cost."""
_MAX_KEYS_FOR_RANGES = 100_000
_KEYS_PER_OPENING = 2
"""Looking up this many keys in the record index costs about as much as opening a small file."""
_FAN_OUT = 16
_MANY_PARTITIONS = 64


def prune_partitions(
    reader: SnapshotReader, predicate: Predicate | None, partitions: Iterable[str]
) -> list[str]:
    """Keep the partitions whose paths allow a row that matches."""
    config = reader.config
    if predicate is None:
        return list(partitions)
    if predicate.columns.isdisjoint(top_level_columns(PARTITION_PATH, *config.partition_by)):
        return list(partitions) if predicate.may_match({}) else []
    layout, candidates = (repr(config.properties), reader.schema), list(partitions)
    for name in config.partition_by:
        if len(candidates) > _MANY_PARTITIONS and tuple(name.split(".")) in predicate.paths:
            candidates = _narrow_partitions(reader, predicate, candidates, name)

    def may_match(partition: str) -> bool:
        parse = partial(_parse_partition_path, reader, partition)
        return predicate.may_match(reader.cache.get(("path", layout, partition), parse).value)

    return list(filter(may_match, candidates))


def list_matching_slices(
    reader: SnapshotReader, predicate: Predicate | None, partitions: Set[str] | None = None
) -> list[FileSlice]:
    """List the slices that `prune_partitions` leaves of these partitions, or of all."""
    snapshot = reader.snapshot
    candidates = snapshot.partitions() if partitions is None else sorted(partitions)
    matching = prune_partitions(reader, predicate, candidates)
    return [one for partition in matching for one in snapshot.slices(partition)]


def prune_slices(
    reader: SnapshotReader, predicate: Predicate, slices: list[FileSlice]
) -> list[FileSlice]:
    """Keep the slices whose merged rows may match, going by the metadata table."""
    has_record_index = RECORD_INDEX in reader.config.metadata_partitions
    if has_record_index and (key_filter := KeyFilter.from_predicate(predicate, reader)):
        keys, by_columns = key_filter.keys.versions[KEY], bool(key_filter.forms)
        groups = find_groups_with_keys(reader, keys, slices, by_columns=by_columns)
        if groups is not None:
            return [one for one in slices if one.group in groups]
    return prune_by_statistics(reader, predicate, slices)


def _narrow_partitions(
    reader: SnapshotReader, predicate: Predicate, partitions: list[str], name: str
) -> list[str]:
    """Rule out many partitions in few tests: sort them by one column, and test whole runs."""
    values: Any = partition_column(reader.config, reader.schema.arrow, partitions, name)
    if values is None:
        return partitions
    keep, path = to_mask(values.is_null()).copy(), tuple(name.split("."))
    runs = [np.asarray(pc.sort_indices(values))[: len(values) - values.null_count]]
    while runs and len(run := runs.pop()):
        low, high = values[int(run[0])], values[int(run[-1])]
        if predicate.may_match({path: ColumnRange(low, high, has_null=False, has_value=True)}):
            if len(run) > _FAN_OUT:
                runs += np.array_split(run, 2)
            else:
                keep[run] = True
    return [partitions[number] for number in np.flatnonzero(keep)]


def _parse_partition_path(reader: SnapshotReader, partition: str) -> CachedValue[Ranges]:
    ranges = partition_ranges(reader.config, reader.schema.arrow, partition)
    if reader.config.has_meta_fields:
        path = pa.scalar(partition, pa.string())
        ranges[PARTITION_PATH,] = ColumnRange(path, path, False, True)
    return CachedValue(ranges)


# By keys


def find_groups_with_keys(
    reader: SnapshotReader, keys: AnyArray, slices: Sequence[FileSlice], *, by_columns: bool = False
) -> set[FileGroupId] | None:
    """Ask the record index in which file groups the keys may be live. None means in any.

    With `by_columns`, the keys were generated from values of the key columns, so the answer holds
    only if every stored record key follows from its row's columns too.
    """
    config = reader.config
    if RECORD_INDEX not in config.metadata_partitions or not config.has_meta_fields:
        return None
    unopened = [one.base for one in slices if one.base and not is_indexed(reader, one.base)]
    cost = len(keys) // _KEYS_PER_OPENING
    if not reader.snapshot.is_latest or not charge_index_query(reader, unopened, cost):
        return None
    return query_index(reader, RECORD_INDEX, partial(_query_record_index, reader, keys, by_columns))


def find_groups_without_keys(
    reader: SnapshotReader, keys: AnyArray, slices: Sequence[FileSlice]
) -> set[FileGroupId]:
    """Find file groups that never had any of the keys, going by their ranges of record keys."""
    unopened = _list_unopened(reader, slices) if len(keys) <= _MAX_KEYS_FOR_RANGES else []
    is_worth_asking = charge_index_query(reader, [one.base for one in unopened if one.base])
    column = IndexedColumn.find(reader, (RECORD_KEY,)) if is_worth_asking else None
    if column is None or not reader.config.has_meta_fields:
        return set()
    files = [file for one in unopened for file in one.files]
    may_hold = _may_hold_keys(fetch_file_bounds(reader, [column], files)[column.path], keys)
    candidates = {(files[n].partition, files[n].name.file_id) for n in np.flatnonzero(may_hold)}
    return {one.group for one in unopened} - candidates


def _query_record_index(
    reader: SnapshotReader, keys: AnyArray, by_columns: bool, index: IndexReader
) -> set[FileGroupId] | None:
    found = fetch_if_current(reader, index, partial(index.with_keys, keys, decode_locations))
    if found is None:
        return None
    coverage, records = found
    config, history = reader.config, reader.snapshot.state.history
    unindexed = unindexed_file_groups(config, coverage)
    if unindexed is None or (by_columns and not keys_match_columns(config, coverage, history)):
        return None
    parts: Any = records[PARTITION], records[FILE_ID], "/"
    paths = pc.unique(pc.binary_join_element_wise(*parts)).to_pylist()
    groups = (str(path).rpartition("/") for path in paths)
    return unindexed | {(partition, file_id) for partition, _, file_id in groups}


def _may_hold_keys(bounds: pa.Table, keys: AnyArray) -> Mask:
    """For each range in `bounds`, whether any of the keys may lie in it."""
    count = bounds.num_rows
    parts = [bounds[LOW], bounds[HIGH], pa.chunked_array([pc.unique(keys)], pa.string())]
    together = pa.chunked_array([chunk for part in parts for chunk in part.chunks], pa.string())
    ranks = np.asarray(pc.rank(together, tiebreaker="dense"))
    lows, highs, sought = ranks[:count], ranks[count : 2 * count], np.sort(ranks[2 * count :])
    has_key_within = sought.searchsorted(lows) < sought.searchsorted(highs, "right")
    return (has_key_within | to_mask(bounds[LOW].is_null())) & to_mask(bounds[HAS_VALUE])


# By column statistics


def prune_by_statistics(
    reader: SnapshotReader, predicate: Predicate, slices: list[FileSlice]
) -> list[FileSlice]:
    """Keep the slices that `partition_stats` and `column_stats` do not rule out."""
    unopened = _list_unopened(reader, slices)
    found = (IndexedColumn.find(reader, path) for path in sorted(predicate.paths) if unopened)
    columns = [column for column in found if column]
    if not columns:
        return slices

    candidates = unopened
    if len(unopened) - min(one.cached_bounds().num_rows for one in columns) >= _MANY_FILES:
        partitions = sorted({one.partition for one in unopened})
        without_matches = _rule_out_partitions(reader, predicate, columns, partitions)
        candidates = [one for one in unopened if one.partition not in without_matches]

    bounds = fetch_file_bounds(reader, columns, [file for one in candidates for file in one.files])
    matching = {candidates[n].group for n in _SliceSearch(predicate, candidates, bounds).run()}
    ruled_out = {one.group for one in unopened} - matching
    return [one for one in slices if one.group not in ruled_out]


def _list_unopened(reader: SnapshotReader, slices: Sequence[FileSlice]) -> list[FileSlice]:
    """List the slices that `column_stats` could help with.

    A footer that is cached already says more. And custom Java code could merge logs into anything.
    """
    if COLUMN_STATS not in reader.config.metadata_partitions or len(slices) < FEW_FILES:
        return []
    can_merge = not reader.config.merge_rules.java_merger
    return [
        one
        for one in slices
        if (can_merge or not one.logs) and not (one.base and reader.decoder.has_footer(one.base))
    ]


class _SliceSearch:
    """Finds the slices whose bounds allow a matching row, in few tests if the filter is selective.

    Slices are sorted by their lower bounds and tested in large groups first. Only a group that may
    match is divided further.

    A merge may take each column from another file, so a slice is ruled out only if no mixture of
    its files' values can match.
    """

    def __init__(
        self, predicate: Predicate, slices: list[FileSlice], bounds: Mapping[ColumnPath, pa.Table]
    ) -> None:
        self._predicate = predicate
        self._bounds = {path: _MergedBounds(table) for path, table in bounds.items()}
        self._file_counts = np.array([len(one.files) for one in slices], np.int64)
        self._first_files = np.cumsum(self._file_counts) - self._file_counts

    def run(self) -> Iterator[int]:
        """Yield the numbers of the slices that may hold a matching row."""
        ranks = next(iter(self._bounds.values())).low_ranks
        return self._search(np.argsort(ranks[self._first_files]))

    def _search(self, slices: Indices) -> Iterator[int]:
        if len(slices) == 0 or not self._may_match(self._list_files(slices), len(slices) == 1):
            return
        if len(slices) == 1:
            yield int(slices[0])
            return
        step = -(-len(slices) // _FAN_OUT)
        for start in range(0, len(slices), step):
            yield from self._search(slices[start : start + step])

    def _list_files(self, slices: Indices) -> Indices:
        counts = self._file_counts[slices]
        offsets = np.repeat(self._first_files[slices] - (np.cumsum(counts) - counts), counts)
        files: Indices = offsets + np.arange(len(offsets))
        return files

    def _may_match(self, files: Indices, is_one_slice: bool) -> bool:
        ranges = {path: bounds.merge(files) for path, bounds in self._bounds.items()}
        may_match = self._predicate.may_match
        if not may_match(ranges):
            return False
        if not is_one_slice or len(files) == 1:
            return True
        # Each column's value still comes from one file, and not from the gap between two.
        return all(
            any(may_match(ranges | {path: bounds.merge(file)}) for file in files[:, None])
            for path, bounds in self._bounds.items()
        )


class _MergedBounds:
    """Many ranges of one column, of which any subset can be merged into the range that spans it."""

    def __init__(self, bounds: pa.Table) -> None:
        self._low: Any = bounds[LOW].combine_chunks()
        self._high: Any = bounds[HIGH].combine_chunks()
        self._has_null = to_mask(bounds[HAS_NULL])
        self._has_value = to_mask(bounds[HAS_VALUE])
        # Bounds are compared by their ranks, which numpy can do for any type.
        self.low_ranks = _rank_bounds(self._low, "ascending")
        self._high_ranks = _rank_bounds(self._high, "descending")

    def merge(self, rows: Indices) -> ColumnRange:
        has_null = bool(self._has_null[rows].any())
        rows = rows[self._has_value[rows]]
        if len(rows) == 0:
            return ColumnRange(None, None, has_null, False)
        low = self._low[int(rows[self.low_ranks[rows].argmin()])]
        high = self._high[int(rows[self._high_ranks[rows].argmin()])]
        return ColumnRange(
            low if low.is_valid else None, high if high.is_valid else None, has_null, True
        )


def _rank_bounds(values: Any, order: Any) -> Indices:
    """Give the outermost bound the least rank. An unknown bound lies beyond all others."""
    if values.null_count == len(values):
        return np.zeros(len(values), np.int64)
    ranks = np.asarray(pc.rank(values, order)).astype(np.int64)
    return np.where(to_mask(values.is_valid()), ranks, 0)


# By partition statistics


def _rule_out_partitions(
    reader: SnapshotReader,
    predicate: Predicate,
    columns: Sequence[IndexedColumn],
    partitions: list[str],
) -> set[str]:
    """Find the partitions that hold no matching row, going by `partition_stats`."""
    usable = [one for one in columns if one.since == 0 and one.kind != pa.string()]
    if len(partitions) < 2 or not usable or not reader.snapshot.is_latest:
        return set()
    query = partial(_query_partition_stats, reader, predicate, usable, partitions)
    return query_index(reader, PARTITION_STATS, query) or set()


def _query_partition_stats(
    reader: SnapshotReader,
    predicate: Predicate,
    columns: list[IndexedColumn],
    partitions: list[str],
    index: IndexReader,
) -> set[str] | None:
    wanted = [(RECORD_KEY, pa.string()), *((one.name, one.kind) for one in columns)]
    read = partial(_read_partition_stats, index, partitions)
    found = fetch_if_current(reader, index, lambda: concurrent_map(index.view.folder, read, wanted))
    if found is None:
        return None
    coverage, (key_stats, *column_stats) = found

    ranges: dict[int, dict[ColumnPath, ColumnRange]] = defaultdict(dict)
    for column, stats in zip(columns, column_stats, strict=True):
        for number, (count, known) in stats.items():
            # A column that was added or indexed later is counted in fewer rows than the key.
            if number in key_stats and count == key_stats[number][0] > 0:
                ranges[number][column.path] = known
    ruled_out = {partitions[n] for n, known in ranges.items() if not predicate.may_match(known)}
    return ruled_out - _find_stale_partitions(coverage, reader.snapshot.state.history)


def _read_partition_stats(
    index: IndexReader, partitions: list[str], column: tuple[str, pa.DataType]
) -> dict[int, tuple[int, ColumnRange]]:
    """Map each partition's number to a column's count and range, over all its records."""
    name, kind = column
    keys = pa.array([partition_stats_key(name, one) for one in partitions], pa.large_binary())
    records = index.with_keys(keys, partial(decode_partition_bounds, kind))
    counts, bounds = np.asarray(records[COUNT]), _MergedBounds(records)
    return {
        number: (int(counts[rows].sum()), replace(bounds.merge(rows), has_null=True))
        for number, rows in group_positions(positions_in(records[INDEX_KEY], keys))
    }


def _find_stale_partitions(coverage: IndexCoverage, history: TableHistory) -> set[str]:
    """Find the partitions whose statistics may lack a write.

    That is one which logged no statistics, or one of Spark's that a later write overtook: Spark
    loses the values of those.
    """
    commits = [one.commit for one in coverage.logged if not one.records]
    earliest_end = "9"  # after any instant time
    for instant in reversed(history.timeline.commits.values()):
        if instant.effective > earliest_end and not history.commit(instant).is_ours:
            commits.append(history.commit(instant))
        earliest_end = min(earliest_end, instant.effective)
    stats = (stat for commit in commits if not commit.is_service for stat in commit.stats)
    return {stat.partition for stat in stats if stat.num_writes}
