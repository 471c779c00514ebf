"""The one range that holds several others."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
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
from hudi_flight_engine.expr import ColumnRange, Predicate
from hudi_flight_engine.expr.ranges import ColumnPath, Ranges
from hudi_flight_engine.keygen import partition_ranges
from hudi_flight_engine.metadata.column_stats import (
    COUNT,
    HAS_NULL,
    HAS_VALUE,
    HIGH,
    LOW,
    partition_stats_key,
)
from hudi_flight_engine.metadata.coverage import IndexCoverage
from hudi_flight_engine.metadata.partition_stats import decode_partition_bounds
from hudi_flight_engine.metadata.partitions import COLUMN_STATS, PARTITION_STATS, RECORD_INDEX
from hudi_flight_engine.metadata.reader import KEY, IndexReader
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
    bounds_of,
    consult,
    covered,
    pays,
)
from hudi_flight_engine.read.key_index import is_indexed
from hudi_flight_engine.read.reader import SnapshotReader
from hudi_flight_engine.runtime.threads import concurrent_map
from hudi_flight_engine.schema.columns import PARTITION_PATH, RECORD_KEY
from hudi_flight_engine.timeline.file_system_view import FileSlice
from hudi_flight_engine.timeline.history import TableHistory


class MergedBounds:
    def __init__(self, bounds: pa.Table) -> None:
        """Bounds are compared by their ranks, which numpy can do for any type."""
        self._low: Any = bounds[LOW].combine_chunks()
        self._high: Any = bounds[HIGH].combine_chunks()
        self._has_null = to_mask(bounds[HAS_NULL])
        self._has_value = to_mask(bounds[HAS_VALUE])
        self.low_ranks = _ranks(self._low, "ascending")
        self._high_ranks = _ranks(self._high, "descending")

    def of(self, rows: Indices) -> ColumnRange:
        has_null = bool(self._has_null[rows].any())
        rows = rows[self._has_value[rows]]
        if len(rows) == 0:
            return ColumnRange(None, None, has_null, False)
        low = self._low[int(rows[self.low_ranks[rows].argmin()])]
        high = self._high[int(rows[self._high_ranks[rows].argmin()])]
        return ColumnRange(_or_none(low), _or_none(high), has_null, True)


def _ranks(values: Any, order: Any) -> Indices:
    """The outermost has the least, and an unknown bound lies beyond all."""
    if values.null_count == len(values):
        return np.zeros(len(values), np.int64)
    ranks = np.asarray(pc.rank(values, order)).astype(np.int64)
    return np.where(to_mask(values.is_valid()), ranks, 0)


def _or_none(value: Any) -> Any:
    return value if value.is_valid else None


@dataclass(frozen=True)
class _Known:
    ranges: Ranges
    nbytes = 0


def partition_test(reader: SnapshotReader, predicate: Predicate | None) -> Callable[[str], bool]:
    config = reader.config
    if predicate is None:
        return lambda _: True
    if predicate.columns.isdisjoint(top_level_columns(PARTITION_PATH, *config.partition_by)):
        always = predicate.may_match({})
        return lambda _: always
    form = repr(config.properties), reader.schema

    def may_match(partition: str) -> bool:
        known = reader.cache.get(("path", form, partition), partial(_parse, reader, partition))
        return predicate.may_match(known.ranges)

    return may_match


def _parse(reader: SnapshotReader, partition: str) -> _Known:
    ranges = partition_ranges(reader.config, reader.schema.arrow, partition)
    if reader.config.has_meta_fields:
        path = pa.scalar(partition, pa.string())
        ranges[PARTITION_PATH,] = ColumnRange(path, path, False, True)
    return _Known(ranges)


Groups = set[tuple[str, str]]

_KEYS_FOR_AN_OPENING = 2


def groups_holding(
    reader: SnapshotReader, keys: AnyArray, slices: Sequence[FileSlice], *, by_columns: bool = False
) -> Groups | None:
    """Those in which the keys may be live, by partition and file id. None is any of them.

    `by_columns` asks for the rows whose key columns spell the keys.
    """
    config = reader.config
    if RECORD_INDEX not in config.metadata_partitions or not config.has_meta_fields:
        return None
    cold = [one.base for one in slices if one.base and not is_indexed(reader, one.base)]
    if not reader.snapshot.is_latest or not pays(reader, cold, len(keys) // _KEYS_FOR_AN_OPENING):
        return None
    return consult(reader, RECORD_INDEX, partial(_ask_record_index, reader, keys, by_columns))


def _ask_record_index(
    reader: SnapshotReader, keys: AnyArray, by_columns: bool, index: IndexReader
) -> Groups | None:
    found = covered(reader, index, partial(index.with_keys, keys, decode_locations))
    if found is None:
        return None
    coverage, records = found
    unlisted = unindexed_file_groups(reader.config, coverage)
    history = reader.snapshot.state.history
    if unlisted is None or (
        by_columns and not keys_match_columns(reader.config, coverage, history)
    ):
        return None
    parts: Any = records[PARTITION], records[FILE_ID], "/"
    paths = pc.binary_join_element_wise(*parts)
    places = (str(path).rpartition("/") for path in pc.unique(paths).to_pylist())
    return unlisted | {(partition, file_id) for partition, _, file_id in places}


def partitions_without(
    reader: SnapshotReader, predicate: Predicate, columns: Sequence[IndexedColumn], paths: list[str]
) -> set[str]:
    """Those of the paths that hold no matching row."""
    usable = [one for one in columns if one.since == 0 and one.kind != pa.string()]
    if not usable or not reader.snapshot.is_latest:
        return set()
    return (
        consult(
            reader, PARTITION_STATS, partial(_ask_partition_stats, reader, predicate, usable, paths)
        )
        or set()
    )


def _ask_partition_stats(
    reader: SnapshotReader,
    predicate: Predicate,
    columns: list[IndexedColumn],
    paths: list[str],
    index: IndexReader,
) -> set[str] | None:
    wanted = [(RECORD_KEY, pa.string()), *((one.name, one.kind) for one in columns)]
    fetch = partial(
        concurrent_map, index.view.folder, lambda one: _records(index, paths, *one), wanted
    )
    found = covered(reader, index, fetch)
    if found is None:
        return None
    coverage, (of_keys, *of_columns) = found
    stale = _in_doubt(coverage, reader.snapshot.state.history)

    ranges: dict[int, dict[ColumnPath, ColumnRange]] = defaultdict(dict)
    for column, records in zip(columns, of_columns, strict=True):
        for number, (count, known) in records.items():
            # A column that was added or indexed later is counted in fewer rows than the key.
            if number in of_keys and count == of_keys[number][0] > 0:
                ranges[number][column.path] = known
    return {paths[n] for n, known in ranges.items() if not predicate.may_match(known)} - stale


def _in_doubt(coverage: IndexCoverage, history: TableHistory) -> set[str]:
    """Spark loses the values of a write that a later one overtook."""
    commits = [one.commit for one in coverage.logged if not one.records]
    earliest_end = "9"
    for instant in reversed(history.timeline.commits.values()):
        if instant.effective > earliest_end and not history.commit(instant).is_ours:
            commits.append(history.commit(instant))
        earliest_end = min(earliest_end, instant.effective)
    stats = (stat for commit in commits if not commit.is_service for stat in commit.stats)
    return {stat.partition for stat in stats if stat.num_writes}


def _records(
    index: IndexReader, paths: list[str], column: str, kind: pa.DataType
) -> dict[int, tuple[int, ColumnRange]]:
    """By the number of the path: the sum of the counts of all versions, and their joint range."""
    keys = pa.array([partition_stats_key(column, path) for path in paths], pa.large_binary())
    records = index.with_keys(keys, partial(decode_partition_bounds, kind))
    counts, hulls = np.asarray(records[COUNT]), MergedBounds(records)
    return {
        number: (int(counts[rows].sum()), replace(hulls.of(rows), has_null=True))
        for number, rows in group_positions(positions_in(records[KEY], keys))
    }


_MANY_FILES = 2000
"""From here on, ruling out partitions first saves more than its requests cost."""
_MOST_KEYS = 100_000
_FAN_OUT = 16


def slices_that_may_match(
    reader: SnapshotReader, predicate: Predicate, slices: list[FileSlice]
) -> list[FileSlice]:
    cold = _unopened(reader, slices)
    found = (IndexedColumn.of(reader, path) for path in sorted(predicate.paths) if cold)
    columns = [column for column in found if column]
    if not columns:
        return slices
    empty: set[str] = set()
    if len(cold) - min(one.known().num_rows for one in columns) >= _MANY_FILES:
        paths = sorted({one.partition for one in cold})
        empty = partitions_without(reader, predicate, columns, paths) if len(paths) > 1 else empty
    tested = [one for one in cold if one.partition not in empty]
    bounds = bounds_of(reader, columns, [file for one in tested for file in one.files])
    ruled_out = {one.group for one in cold}
    ruled_out -= {tested[number].group for number in _Sieve(predicate, tested, bounds).matches()}
    return [one for one in slices if one.group not in ruled_out]


def groups_without(
    reader: SnapshotReader, keys: AnyArray, slices: Sequence[FileSlice]
) -> set[tuple[str, str]]:
    """Some in which none of the keys has ever had a row, going by the ranges of record keys."""
    cold = _unopened(reader, slices) if len(keys) <= _MOST_KEYS else []
    is_worth_it = pays(reader, [one.base for one in cold if one.base])
    column = IndexedColumn.of(reader, (RECORD_KEY,)) if is_worth_it else None
    if column is None or not reader.config.has_meta_fields:
        return set()
    files = [file for one in cold for file in one.files]
    may_hold = _may_hold(bounds_of(reader, [column], files)[column.path], keys)
    held = {(files[n].partition, files[n].name.file_id) for n in np.flatnonzero(may_hold)}
    return {one.group for one in cold} - held


def _unopened(reader: SnapshotReader, slices: Sequence[FileSlice]) -> list[FileSlice]:
    """A footer that is at hand says more. Java code could merge logs into anything."""
    if COLUMN_STATS not in reader.config.metadata_partitions or len(slices) < FEW_FILES:
        return []
    can_merge = not reader.config.merging.needs_java
    return [
        one
        for one in slices
        if (can_merge or not one.logs) and not (one.base and reader.decoder.has_footer(one.base))
    ]


def _may_hold(bounds: pa.Table, keys: AnyArray) -> Mask:
    count = bounds.num_rows
    parts = [bounds[LOW], bounds[HIGH], pa.chunked_array([pc.unique(keys)], pa.string())]
    together = pa.chunked_array([chunk for part in parts for chunk in part.chunks], pa.string())
    ranks = np.asarray(pc.rank(together, tiebreaker="dense"))
    sought = np.sort(ranks[2 * count :])
    within = sought.searchsorted(ranks[:count]) < sought.searchsorted(
        ranks[count : 2 * count], "right"
    )
    return (within | to_mask(bounds[LOW].is_null())) & to_mask(bounds[HAS_VALUE])


class _Sieve:
    """Tests neighbours together first, so that a selective filter needs few tests.

    A merge may take each column from another file, so a slice's files count as one range.
    """

    def __init__(
        self, predicate: Predicate, slices: list[FileSlice], bounds: Mapping[ColumnPath, pa.Table]
    ) -> None:
        self._predicate = predicate
        self._hulls = {path: MergedBounds(table) for path, table in bounds.items()}
        self._sizes = np.array([len(one.files) for one in slices], np.int64)
        self._starts = np.cumsum(self._sizes) - self._sizes

    def matches(self) -> Iterator[int]:
        """The numbers of the slices that may hold a matching row."""
        ranks = next(iter(self._hulls.values())).low_ranks
        return self._among(np.argsort(ranks[self._starts]))

    def _among(self, slices: Indices) -> Iterator[int]:
        if len(slices) == 0 or not self._may_match(self._files(slices), len(slices) == 1):
            return
        if len(slices) == 1:
            yield int(slices[0])
            return
        step = -(-len(slices) // _FAN_OUT)
        for start in range(0, len(slices), step):
            yield from self._among(slices[start : start + step])

    def _files(self, slices: Indices) -> Indices:
        sizes = self._sizes[slices]
        firsts = np.repeat(self._starts[slices] - (np.cumsum(sizes) - sizes), sizes)
        files: Indices = firsts + np.arange(len(firsts))
        return files

    def _may_match(self, files: Indices, is_one_slice: bool) -> bool:
        ranges = {path: hulls.of(files) for path, hulls in self._hulls.items()}
        if not self._predicate.may_match(ranges):
            return False
        if not is_one_slice or len(files) == 1:
            return True
        # Yet each column's value comes from one file, and not from the gap between two.
        return all(
            any(self._predicate.may_match(ranges | {path: hulls.of(one)}) for one in files[:, None])
            for path, hulls in self._hulls.items()
        )
