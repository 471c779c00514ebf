"""What `column_stats` says of a column in each of some files. Files never change, so it is kept."""

from collections.abc import Sequence
from functools import partial
from itertools import starmap
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrays import Indices, Mask, positions_in, to_mask, type_at, with_column
from hudi_flight_engine.expr.ranges import ColumnPath
from hudi_flight_engine.format.names import LogName
from hudi_flight_engine.metadata import keys
from hudi_flight_engine.metadata.lookup.partition import KEY, IndexPartition
from hudi_flight_engine.metadata.lookup.statistics import (
    COUNT,
    HAS_NULL,
    HAS_VALUE,
    HIGH,
    IS_TIGHT,
    LOW,
    file_bounds,
    unknown_bounds,
)
from hudi_flight_engine.read.files.log_counts import LogCounts
from hudi_flight_engine.read.files.rows import RowReader
from hudi_flight_engine.read.pruning.indexes import consult
from hudi_flight_engine.schema.meta import META_COLUMNS
from hudi_flight_engine.schema.table_schema import TableSchema
from hudi_flight_engine.storage.overlap import at_once, both
from hudi_flight_engine.timeline.files import AnyFile
from hudi_flight_engine.timeline.instants import parse_instant
from hudi_flight_engine.timeline.state import SCHEMA_FOLDER, TableState

FEW_FILES = 8
"""Opening fewer than this costs less than opening the metadata table."""

_PATH, _PARTITION = "path", "partition"
_BOUNDS = (LOW, HIGH, HAS_NULL, HAS_VALUE)
_MOST_PREFIXES = 1000


class IndexedColumn:
    """A column or struct field whose statistics are kept under its name."""

    def __init__(self, reader: RowReader, path: ColumnPath, kind: pa.DataType, since: int) -> None:
        self.path = path
        self.name = ".".join(path)
        self.kind = kind
        self.since = since
        """Files from before this instant knew it by another name or type, or not at all."""
        self._reader = reader
        self._key = "bounds", path, reader.schema

    @classmethod
    def of(cls, reader: RowReader, path: ColumnPath) -> "IndexedColumn | None":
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

    def learn(self, index: IndexPartition, partitions: Sequence[str]) -> None:
        reader = self._reader
        slices = [one for path in partitions for one in reader.snapshot.slices(path)]
        files = [file for one in slices for file in one.files]
        prefixes = [keys.partition_stats_key(self.name, path) for path in partitions]
        if len(prefixes) > _MOST_PREFIXES:
            prefixes = [keys.column_prefix(self.name)]
        records, is_overtaken = both(
            index.view.folder,
            partial(index.under, prefixes, partial(file_bounds, self.kind)),
            partial(_may_have_later_names, reader.snapshot.state, index),
        )
        if is_overtaken:
            return
        learned = self._of_files(records, files)

        old, folders = self.known(), pa.array(partitions, pa.string())
        others = old.filter(pa.array(positions_in(old[_PARTITION], folders) < 0))
        reader.cache.replace(self._key, pa.concat_tables([others, learned]).combine_chunks())

    def _of_files(self, records: pa.Table, files: list[AnyFile]) -> pa.Table:
        wanted = keys.column_stats_keys(
            self.name, [(one.partition, str(one.name)) for one in files]
        )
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
    reader: RowReader, columns: Sequence[IndexedColumn], files: Sequence[AnyFile]
) -> dict[ColumnPath, pa.Table]:
    """For each column, a range for each file."""
    paths = _identities(files)
    lacking = [np.flatnonzero(positions_in(paths, one.known()[_PATH]) < 0) for one in columns]
    tasks = [
        (column, sorted({files[n].partition for n in numbers.tolist()}))
        for column, numbers in zip(columns, lacking, strict=True)
        if len(numbers) >= FEW_FILES
    ]

    def learn(index: IndexPartition) -> None:
        at_once(index.view.folder, lambda task: task[0].learn(index, task[1]), tasks)

    if tasks:
        consult(reader, keys.COLUMN_STATS, learn)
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


def _may_have_later_names(state: TableState, index: IndexPartition) -> bool:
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
