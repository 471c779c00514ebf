"""Asking the metadata table's indexes on behalf of a snapshot.

The indexes only ever narrow down which files are opened, so the files have the last word. Whenever
an index is absent, damaged, out of date or not worth its cost, the answer here is "unknown".

A file's column statistics hold for ever, and are cached. The record index and the partition
statistics change with the table, so each use checks that they cover the snapshot.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import starmap
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.arrays import (
    Indices,
    Mask,
    positions_in,
    to_mask,
    type_at,
    with_column,
)
from hudi_flight_engine.errors import CorruptError, UnsupportedError
from hudi_flight_engine.format.file_names import LogName
from hudi_flight_engine.metadata.column_stats import (
    COUNT,
    HAS_NULL,
    HAS_VALUE,
    HIGH,
    IS_TIGHT,
    LOW,
    column_prefix,
    column_stats_keys,
    decode_file_bounds,
    partition_stats_key,
    unknown_bounds,
)
from hudi_flight_engine.metadata.indexes import IndexCoverage, find_coverage, read_metadata_commit
from hudi_flight_engine.metadata.partitions import COLUMN_STATS
from hudi_flight_engine.metadata.reader import KEY, IndexReader
from hudi_flight_engine.metadata.view import MetadataFolder, MetadataView, open_view
from hudi_flight_engine.read.snapshot_reader import SnapshotReader
from hudi_flight_engine.read.table_cache import CachedValue
from hudi_flight_engine.runtime.threads import concurrent_map, concurrent_pair
from hudi_flight_engine.schema.columns import META_COLUMNS, ColumnPath
from hudi_flight_engine.schema.table_schema import TableSchema
from hudi_flight_engine.timeline.commit_metadata import CommitMetadata, WriteStat
from hudi_flight_engine.timeline.file_system_view import AnyFile, BaseFile
from hudi_flight_engine.timeline.history import TableHistory
from hudi_flight_engine.timeline.instants import Instant, list_timeline, parse_instant
from hudi_flight_engine.timeline.state import SCHEMA_FOLDER, TableState

Answer = TypeVar("Answer")

FEW_FILES = 8
"""Opening fewer than this costs less than opening the metadata table."""

# Costs are counted in openings of a small file.
_INDEX_QUERY_COST = 16
_BYTES_PER_OPENING = 1 << 20

_MAX_PREFIXES = 1000
_PATH, _PARTITION = "path", "partition"
_BOUNDS = (LOW, HIGH, HAS_NULL, HAS_VALUE)


def query_index(
    reader: SnapshotReader, name: str, query: Callable[[IndexReader], Answer | None]
) -> Answer | None:
    """Run `query` on a partition of the metadata table.

    Returns None if that is absent, damaged or being replaced under us.
    """
    state = reader.snapshot.state
    if name not in state.config.metadata_partitions:
        return None
    try:
        view = _get_metadata_view(reader)
        return query(IndexReader(view, state.timeline, name, reader.cache.get)) if view else None
    except (CorruptError, UnsupportedError):
        _get_usage(reader).opened = None, None
        return None


def fetch_if_current(
    reader: SnapshotReader, index: IndexReader, fetch: Callable[[], Answer]
) -> tuple[IndexCoverage, Answer] | None:
    """Fetch from an index that changes with the table, and meanwhile check what it covers.

    Returns None if its base files may hold a commit that the snapshot lacks.
    """
    state = reader.snapshot.state

    def load_commit(instant: Instant) -> CachedValue[CommitMetadata]:
        commit = read_metadata_commit(index, instant)
        return CachedValue(commit, len(commit.extra.get("schema", "")) + 512 * len(commit.stats))

    def get_commit(instant: Instant) -> CommitMetadata:
        return reader.cache.get(("metadata commit", instant), partial(load_commit, instant)).value

    def check_coverage() -> IndexCoverage | None:
        now = list_timeline(state.storage, state.config, state.timeline)
        return find_coverage(index, state.history, now, get_commit)

    if not reader.snapshot.is_latest:
        return None
    coverage, answer = concurrent_pair(state.storage, check_coverage, fetch)
    return (coverage, answer) if coverage else None


def charge_index_query(
    reader: SnapshotReader, unopened: Sequence[BaseFile], extra_cost: int = 0
) -> bool:
    """Decide whether to ask an index for keys rather than open these files, and count the cost.

    Opening the files costs more, but only once, since their keys then stay in the key index. So the
    index is asked until its queries have together cost as much as that.
    """
    partitions = {base.partition for base in unopened}
    spent, cost = _get_usage(reader).spent, _INDEX_QUERY_COST + extra_cost
    opening_cost = len(unopened) + sum(base.size for base in unopened) // _BYTES_PER_OPENING
    if cost + sum(spent[partition] for partition in partitions) >= opening_cost:
        return False
    for partition in partitions:
        spent[partition] += cost / len(partitions)
    return True


def remember_metadata_view(reader: SnapshotReader, view: MetadataView | None) -> None:
    """Let queries reuse a view of the metadata table that was listed after the reader's state."""
    state = reader.snapshot.state
    _get_usage(reader).opened = (state.timeline, state.config), view


@dataclass
class _IndexUsage:
    """What all calls on a table share. Threads may race for it, and at worst repeat some work."""

    opened: tuple[object, MetadataView | None] = None, None
    """A state of the data table, and the view of the metadata table that was listed after it."""
    spent: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """For each partition, what asking the indexes for keys has cost so far."""
    nbytes = 0


def _get_usage(reader: SnapshotReader) -> _IndexUsage:
    return reader.cache.get("indexes", _IndexUsage)


def _get_metadata_view(reader: SnapshotReader) -> MetadataView | None:
    state = reader.snapshot.state
    listed_after, view = _get_usage(reader).opened
    if listed_after != (state.timeline, state.config):
        view = open_view(MetadataFolder(state.storage), view)
        remember_metadata_view(reader, view)
    return view


# Column statistics


def fetch_file_bounds(
    reader: SnapshotReader, columns: Sequence[IndexedColumn], files: Sequence[AnyFile]
) -> dict[ColumnPath, pa.Table]:
    """Return, for each column, a table with the range of its values in each of the files."""
    identities = _identify_files(files)
    tasks = []
    for column in columns:
        uncached = np.flatnonzero(positions_in(identities, column.cached_bounds()[_PATH]) < 0)
        if len(uncached) >= FEW_FILES:
            tasks.append((column, sorted({files[n].partition for n in uncached.tolist()})))

    def load_all(index: IndexReader) -> None:
        concurrent_map(index.view.folder, lambda task: task[0].load_bounds(index, task[1]), tasks)

    if tasks:
        query_index(reader, COLUMN_STATS, load_all)
    logs = LogCounts(reader.snapshot.state.history)
    has_rows = np.array([not logs.has_only_deletes(file) for file in files], np.bool_)
    return {one.path: _select_bounds(one.cached_bounds(), identities, has_rows) for one in columns}


class IndexedColumn:
    """A column or struct field, with the `column_stats` that have been fetched for it so far."""

    def __init__(
        self, reader: SnapshotReader, path: ColumnPath, kind: pa.DataType, since: int
    ) -> None:
        self.path = path
        self.name = ".".join(path)
        self.kind = kind
        self.since = since
        """Files from before this instant knew it by another name or type, or not at all."""
        self._reader = reader
        self._cache_key = "bounds", path, reader.schema

    @classmethod
    def find(cls, reader: SnapshotReader, path: ColumnPath) -> IndexedColumn | None:
        """Return the column, or None if statistics stored under its name cannot be trusted."""
        kind = type_at(reader.full_schema, ".".join(path))
        if kind is None or any("." in name for name in path) or reader.comes_from_path(path[0]):
            return None
        # Older files are measured anew under today's names, whichever past is being read.
        snapshot = reader.snapshot
        schema = reader.schema if snapshot.is_latest else snapshot.latest_schema
        since = _find_last_change(schema, path)
        return None if since is None else cls(reader, path, kind, since)

    def cached_bounds(self) -> pa.Table:
        """A row for each file that has been asked about: its bounds, identity and partition."""
        return self._reader.cache.get_replaceable(
            self._cache_key, partial(self._unknown_bounds, [])
        )

    def load_bounds(self, index: IndexReader, partitions: Sequence[str]) -> None:
        """Fetch the bounds of all files in these partitions into the cache."""
        reader = self._reader
        slices = [one for partition in partitions for one in reader.snapshot.slices(partition)]
        files = [file for one in slices for file in one.files]
        prefixes = [partition_stats_key(self.name, partition) for partition in partitions]
        if len(prefixes) > _MAX_PREFIXES:
            prefixes = [column_prefix(self.name)]
        records, may_be_renamed = concurrent_pair(
            index.view.folder,
            partial(index.with_prefixes, prefixes, partial(decode_file_bounds, self.kind)),
            partial(_may_have_later_schema, reader.snapshot.state, index),
        )
        if may_be_renamed:
            return
        loaded = self._match_to_files(records, files)

        old, folders = self.cached_bounds(), pa.array(partitions, pa.string())
        others = old.filter(pa.array(positions_in(old[_PARTITION], folders) < 0))
        reader.cache.replace(self._cache_key, pa.concat_tables([others, loaded]).combine_chunks())

    def _match_to_files(self, records: pa.Table, files: list[AnyFile]) -> pa.Table:
        """Give each file the bounds of its newest record, or unknown ones."""
        keys = column_stats_keys(self.name, [(one.partition, str(one.name)) for one in files])
        newest_first = records.take(np.arange(records.num_rows)[::-1])
        positions = positions_in(keys.cast(pa.large_binary()), newest_first[KEY])
        found = _take_or_null(newest_first, positions)
        counts = np.asarray(found[COUNT].fill_null(pa.scalar(0)))
        is_usable = (positions >= 0) & self._are_trusted(files, counts, to_mask(found[IS_TIGHT]))

        unknown = self._unknown_bounds(files)
        bounds = {name: pc.if_else(is_usable, found[name], unknown[name]) for name in _BOUNDS}
        return pa.table(bounds | {name: unknown[name] for name in (_PATH, _PARTITION)})

    def _are_trusted(self, files: list[AnyFile], counts: Indices, is_tight: Mask) -> Mask:
        """Whether each file's record is of this very column, and of all the file's rows."""
        logs = LogCounts(self._reader.snapshot.state.history)

        def covers_file(file: AnyFile, count: int, tight: bool) -> bool:
            if not isinstance(file.name, LogName):
                return True
            # Hudi has been known to describe only the last block of a log.
            return logs.count_rows(file) == count or (tight and not file.writers)

        cases = zip(files, counts.tolist(), is_tight.tolist(), strict=True)
        is_recent = np.array([int(one.name.instant[:17]) >= self.since for one in files], np.bool_)
        return is_recent & np.array(list(starmap(covers_file, cases)), np.bool_)

    def _unknown_bounds(self, files: list[AnyFile]) -> pa.Table:
        partitions = pa.array([one.partition for one in files], pa.string())
        bounds = unknown_bounds(self.kind, len(files))
        bounds = bounds.append_column(_PATH, _identify_files(files))
        return bounds.append_column(_PARTITION, partitions)


def _select_bounds(cached: pa.Table, identities: pa.StringArray, has_rows: Mask) -> pa.Table:
    """Pick the bounds of these files. One that is not cached may hold any value, and null."""
    positions = positions_in(identities, cached[_PATH])
    bounds = _take_or_null(cached.select(list(_BOUNDS)), positions)
    for name in (HAS_NULL, HAS_VALUE):
        flags = (to_mask(bounds[name]) | (positions < 0)) & has_rows
        bounds = with_column(bounds, name, pa.array(flags))
    return bounds


def _identify_files(files: Sequence[AnyFile]) -> pa.StringArray:
    # The path is not enough: on HDFS, a log grows under the same name.
    return pa.array([f"{file.path}:{file.size}" for file in files], pa.string())


def _take_or_null(rows: pa.Table, positions: Indices) -> pa.Table:
    indices: Any = pa.array(positions, mask=positions < 0)
    return rows.take(indices)


def _may_have_later_schema(state: TableState, index: IndexReader) -> bool:
    """Whether the index may have seen a change of schema that came after this state."""
    end = state.timeline.greatest_time
    if index.view.timeline.greatest_time <= end:
        return False
    saved = map(parse_instant, state.storage.names(SCHEMA_FOLDER))
    return any(instant.requested > end for instant in saved if instant)


def _find_last_change(schema: TableSchema, path: ColumnPath) -> int | None:
    """Find the instant since which a column has had its name and type.

    Returns None if the name has ever meant another column, or now means none.
    """
    history = schema.history
    if history is None or path[0] in META_COLUMNS:
        return 0
    now = dict(history.current.row.walk()).get(path)
    if now is None:
        return None
    since = None
    for version in reversed(history.versions):
        then = dict(version.row.walk()).get(path)
        if then and then.id != now.id:
            return None
        if then is None or then.type != now.type:
            since = None
        elif since is None:
            since = version.id
    return since if since is None or since >= 0 else None


class LogCounts:
    """How many rows and deletes a log file has, going by its commit and without opening it."""

    def __init__(self, history: TableHistory) -> None:
        self._history = history
        self._stats: dict[str, dict[str, WriteStat]] = {}

    def count_rows(self, log: AnyFile) -> int | None:
        stat = self._find_stat(log)
        return stat.num_writes if stat else None

    def has_only_deletes(self, file: AnyFile) -> bool:
        stat = self._find_stat(file)
        return stat is not None and stat.num_writes == 0 < stat.num_deletes

    def may_delete(self, log: AnyFile) -> bool:
        stat = self._find_stat(log)
        return stat is None or stat.num_deletes > 0 or stat.num_writes == 0

    def _find_stat(self, file: AnyFile) -> WriteStat | None:
        """None unless one active commit wrote all of it. In version 6, Spark appends to logs."""
        if not isinstance(file.name, LogName) or len(file.writers) != 1:
            return None
        (time,) = file.writers
        instant = self._history.timeline.commits.get(time)
        if instant is None:
            return None
        commit = self._history.commit(instant)
        if not commit.is_ours and time != file.name.instant:
            return None
        if time not in self._stats:
            self._stats[time] = {stat.path: stat for stat in commit.stats}
        return self._stats[time].get(file.path)
