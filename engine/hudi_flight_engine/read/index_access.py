"""The metadata table's indexes, as one snapshot may use them."""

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
from hudi_flight_engine.expr.ranges import ColumnPath
from hudi_flight_engine.format.file_names import LogName
from hudi_flight_engine.metadata import partitions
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
from hudi_flight_engine.metadata.coverage import IndexCoverage, find_coverage, read_metadata_commit
from hudi_flight_engine.metadata.reader import KEY, IndexReader
from hudi_flight_engine.metadata.view import MetadataFolder, MetadataView, open_view
from hudi_flight_engine.read.decoder import LogCounts
from hudi_flight_engine.read.reader import SnapshotReader
from hudi_flight_engine.runtime.threads import concurrent_map, concurrent_pair
from hudi_flight_engine.schema.columns import META_COLUMNS
from hudi_flight_engine.schema.table_schema import TableSchema
from hudi_flight_engine.timeline.commit_metadata import CommitMetadata
from hudi_flight_engine.timeline.file_system_view import AnyFile, BaseFile
from hudi_flight_engine.timeline.instants import Instant, list_timeline, parse_instant
from hudi_flight_engine.timeline.state import SCHEMA_FOLDER, TableState

Answer = TypeVar("Answer")

# Costs are counted in openings of a small file.
_ASKING_COST = 16
_BYTES_FOR_AN_OPENING = 1 << 20


@dataclass
class _Memo:
    """What a table's calls share. Threads may race for it, and at worst repeat some work."""

    opened: tuple[object, MetadataView | None] = None, None
    """The metadata table, and the state of the data table that it was listed after."""
    spent: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """By partition: what asking the indexes for keys has cost so far."""
    nbytes = 0


@dataclass(frozen=True)
class _Read:
    commit: CommitMetadata

    @property
    def nbytes(self) -> int:
        return len(self.commit.extra.get("schema", "")) + 512 * len(self.commit.stats)


def _memo(reader: SnapshotReader) -> _Memo:
    return reader.cache.get("indexes", _Memo)


def pays(reader: SnapshotReader, cold: Sequence[BaseFile], extra_cost: int = 0) -> bool:
    """Whether to ask an index for keys, rather than open these files.

    Opening them costs more, but only once. So the index is asked until it has cost as much.
    """
    partitions = {base.partition for base in cold}
    spent, cost = _memo(reader).spent, _ASKING_COST + extra_cost
    opening = len(cold) + sum(base.size for base in cold) // _BYTES_FOR_AN_OPENING
    if cost + sum(spent[partition] for partition in partitions) >= opening:
        return False
    for partition in partitions:
        spent[partition] += cost / len(partitions)
    return True


def consult(
    reader: SnapshotReader, name: str, ask: Callable[[IndexReader], Answer | None]
) -> Answer | None:
    """None if the index is absent, damaged or changing under us. The files then answer instead."""
    state = reader.snapshot.state
    if name not in state.config.metadata_partitions:
        return None
    try:
        view = _view(reader)
        return ask(IndexReader(view, state.timeline, name, reader.cache.get)) if view else None
    except (CorruptError, UnsupportedError):
        _memo(reader).opened = None, None
        return None


def covered(
    reader: SnapshotReader, index: IndexReader, fetch: Callable[[], Answer]
) -> tuple[IndexCoverage, Answer] | None:
    """What `fetch` finds in an index that changes with the table, if that is up to date."""
    state = reader.snapshot.state

    def read(instant: Instant) -> CommitMetadata:
        key = "metadata commit", instant
        return reader.cache.get(key, lambda: _Read(read_metadata_commit(index, instant))).commit

    def check() -> IndexCoverage | None:
        now = list_timeline(state.storage, state.config, state.timeline)
        return find_coverage(index, state.history, now, read)

    if not reader.snapshot.is_latest:
        return None
    coverage, answer = concurrent_pair(state.storage, check, fetch)
    return (coverage, answer) if coverage else None


def remember_metadata_view(reader: SnapshotReader, view: MetadataView | None) -> None:
    """One that was listed after the reader's state, to spare `consult` opening it again."""
    state = reader.snapshot.state
    _memo(reader).opened = (state.timeline, state.config), view


def _view(reader: SnapshotReader) -> MetadataView | None:
    state = reader.snapshot.state
    listed_after, view = _memo(reader).opened
    if listed_after != (state.timeline, state.config):
        view = open_view(MetadataFolder(state.storage), view)
        remember_metadata_view(reader, view)
    return view


FEW_FILES = 8
"""Opening fewer than this costs less than opening the metadata table."""

_PATH, _PARTITION = "path", "partition"
_BOUNDS = (LOW, HIGH, HAS_NULL, HAS_VALUE)
_MOST_PREFIXES = 1000


class IndexedColumn:
    """A column or struct field whose statistics are kept under its name."""

    def __init__(
        self, reader: SnapshotReader, path: ColumnPath, kind: pa.DataType, since: int
    ) -> None:
        self.path = path
        self.name = ".".join(path)
        self.kind = kind
        self.since = since
        """Files from before this instant knew it by another name or type, or not at all."""
        self._reader = reader
        self._key = "bounds", path, reader.schema

    @classmethod
    def of(cls, reader: SnapshotReader, path: ColumnPath) -> "IndexedColumn | None":
        kind = type_at(reader.full_schema, ".".join(path))
        if kind is None or any("." in name for name in path) or reader.comes_from_path(path[0]):
            return None
        # Older files are measured anew under today's names, whichever past is being read.
        snapshot = reader.snapshot
        since = _unchanged_since(
            reader.schema if snapshot.is_latest else snapshot.latest_schema, path
        )
        return None if since is None else cls(reader, path, kind, since)

    def known(self) -> pa.Table:
        return self._reader.cache.latest(self._key, partial(self._unknown, []))

    def learn(self, index: IndexReader, partitions: Sequence[str]) -> None:
        reader = self._reader
        slices = [one for path in partitions for one in reader.snapshot.slices(path)]
        files = [file for one in slices for file in one.files]
        prefixes = [partition_stats_key(self.name, path) for path in partitions]
        if len(prefixes) > _MOST_PREFIXES:
            prefixes = [column_prefix(self.name)]
        records, is_overtaken = concurrent_pair(
            index.view.folder,
            partial(index.under, prefixes, partial(decode_file_bounds, self.kind)),
            partial(_may_have_later_names, reader.snapshot.state, index),
        )
        if is_overtaken:
            return
        learned = self._of_files(records, files)

        old, folders = self.known(), pa.array(partitions, pa.string())
        others = old.filter(pa.array(positions_in(old[_PARTITION], folders) < 0))
        reader.cache.replace(self._key, pa.concat_tables([others, learned]).combine_chunks())

    def _of_files(self, records: pa.Table, files: list[AnyFile]) -> pa.Table:
        wanted = column_stats_keys(self.name, [(one.partition, str(one.name)) for one in files])
        newest_first = records.take(np.arange(records.num_rows)[::-1])
        places = positions_in(wanted.cast(pa.large_binary()), newest_first[KEY])
        found = _rows_at(newest_first, places)
        counts = np.asarray(found[COUNT].fill_null(pa.scalar(0)))
        is_sound = (places >= 0) & self._believed(files, counts, to_mask(found[IS_TIGHT]))

        unknown = self._unknown(files)
        believed = {name: pc.if_else(is_sound, found[name], unknown[name]) for name in _BOUNDS}
        return pa.table(believed | {name: unknown[name] for name in (_PATH, _PARTITION)})

    def _believed(self, files: list[AnyFile], counts: Indices, is_tight: Mask) -> Mask:
        """Hudi has been known to describe only the last block of a log."""
        logs = LogCounts(self._reader.snapshot.state.history)

        def is_whole(file: AnyFile, count: int, tight: bool) -> bool:
            if not isinstance(file.name, LogName):
                return True
            return logs.rows(file) == count or (tight and not file.writers)

        cases = zip(files, counts.tolist(), is_tight.tolist(), strict=True)
        is_recent = np.array(
            [int(file.name.instant[:17]) >= self.since for file in files], np.bool_
        )
        return is_recent & np.array(list(starmap(is_whole, cases)), np.bool_)

    def _unknown(self, files: list[AnyFile]) -> pa.Table:
        bounds = unknown_bounds(self.kind, len(files))
        bounds = bounds.append_column(_PATH, _identities(files))
        return bounds.append_column(
            _PARTITION, pa.array([one.partition for one in files], pa.string())
        )


def bounds_of(
    reader: SnapshotReader, columns: Sequence[IndexedColumn], files: Sequence[AnyFile]
) -> dict[ColumnPath, pa.Table]:
    """For each column, a range for each file."""
    paths = _identities(files)
    lacking = [np.flatnonzero(positions_in(paths, one.known()[_PATH]) < 0) for one in columns]
    tasks = [
        (column, sorted({files[n].partition for n in numbers.tolist()}))
        for column, numbers in zip(columns, lacking, strict=True)
        if len(numbers) >= FEW_FILES
    ]

    def learn(index: IndexReader) -> None:
        concurrent_map(index.view.folder, lambda task: task[0].learn(index, task[1]), tasks)

    if tasks:
        consult(reader, partitions.COLUMN_STATS, learn)
    logs = LogCounts(reader.snapshot.state.history)
    has_rows = np.array([not logs.only_deletes(file) for file in files], np.bool_)
    return {one.path: _aligned(one, paths, has_rows) for one in columns}


def _aligned(column: IndexedColumn, paths: "pa.StringArray", has_rows: Mask) -> pa.Table:
    known = column.known()
    places = positions_in(paths, known[_PATH])
    found = _rows_at(known.select(list(_BOUNDS)), places)
    for name in (HAS_NULL, HAS_VALUE):
        found = with_column(found, name, pa.array((to_mask(found[name]) | (places < 0)) & has_rows))
    return found


def _identities(files: Sequence[AnyFile]) -> "pa.StringArray":
    """On HDFS, a log grows under the same name."""
    return pa.array([f"{file.path}:{file.size}" for file in files], pa.string())


def _rows_at(rows: pa.Table, places: Indices) -> pa.Table:
    """Nulls where the place is -1."""
    indices: Any = pa.array(places, mask=places < 0)
    return rows.take(indices)


def _may_have_later_names(state: TableState, index: IndexReader) -> bool:
    """Whether the index may have seen a change of schema that came after this state."""
    end = state.timeline.greatest_time
    if index.view.timeline.greatest_time <= end:
        return False
    saved = map(parse_instant, state.storage.names(SCHEMA_FOLDER))
    return any(instant.requested > end for instant in saved if instant)


def _unchanged_since(schema: TableSchema, path: ColumnPath) -> int | None:
    """None if the name has ever meant another column, or now means none."""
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
