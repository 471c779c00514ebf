"""What one transaction puts into the indexes: noted as it writes, and published as it commits."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import pyarrow as pa

from hudi_flight_engine.arrow.arrays import AnyArray
from hudi_flight_engine.commit.conflicts import RetryableConflictError
from hudi_flight_engine.commit.context import TableContext, timeline_clock
from hudi_flight_engine.commit.indexing import statistics
from hudi_flight_engine.commit.indexing.keys import Event, KeyEvents, add_slice_keys
from hudi_flight_engine.commit.indexing.locations import LocationWriter, doubled_key_error
from hudi_flight_engine.commit.indexing.measuring import File, made_safe, measure_rows
from hudi_flight_engine.commit.indexing.statistics import Records, Restatement
from hudi_flight_engine.errors import CorruptError
from hudi_flight_engine.format.file_names import BaseName, LogName, parse_file_name
from hudi_flight_engine.metadata.definitions import Definitions
from hudi_flight_engine.metadata.folder import MetadataFolder
from hudi_flight_engine.metadata.index_files import Logs, logs_of, write_logs
from hudi_flight_engine.metadata.indexes import Indexes, record_schema
from hudi_flight_engine.metadata.instants import commit_delta, completion_after
from hudi_flight_engine.metadata.keys import COLUMN_STATS, PARTITION_STATS, RECORD_INDEX
from hudi_flight_engine.metadata.lookup.groups import file_groups
from hudi_flight_engine.metadata.lookup.partition import IndexPartition
from hudi_flight_engine.metadata.standing import Parts
from hudi_flight_engine.metadata.statistics.ranges import Ranges, joined
from hudi_flight_engine.metadata.view import View
from hudi_flight_engine.read.reader import SnapshotReader
from hudi_flight_engine.runtime.cache import cached_property
from hudi_flight_engine.schema.meta import RECORD_KEY
from hudi_flight_engine.schema.table_schema import TableSchema
from hudi_flight_engine.storage.base import Storage
from hudi_flight_engine.timeline.commit_metadata import CommitMetadata, WriteStat
from hudi_flight_engine.timeline.file_system_view import DataFile, FileGroupId, FileSlice
from hudi_flight_engine.timeline.instants import Instant
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.timeline.state import TableState


class IndexUpdate:
    """Several threads may note things at once."""

    def __init__(
        self,
        context: TableContext,
        state: TableState,
        indexes: Indexes,
        view: View,
        schema: TableSchema,
        time: str,
        *,
        is_outdated: bool,
    ) -> None:
        """`schema` is that of its files, which for a compaction may be an outdated one."""
        self.has_keys = RECORD_INDEX in indexes.names
        self.keys_leave = False
        """To be set before any file is written, so that the keys which stay are noted too."""
        self.has_looked_up = False
        """Whether it rests on some keys being nowhere in the table."""
        self._context = context
        self._state = state
        self._indexes = indexes
        self._view = view
        self._reader = SnapshotReader(Snapshot(state), context.runtime.memory, schema)
        self._time = time
        self._measured_columns = [] if is_outdated else list(indexes.columns)
        self._schema = record_schema(view, indexes.columns)
        self._ranges: dict[File, Ranges] = {}
        self._file_records: Records = {}
        self._events = KeyEvents(self._count_key_groups, context.runtime.memory.step_bytes)
        self._key_logs: Logs = {}
        self._doubled: str | None = None
        self._met_stale_entries = False

    def measured(
        self, file: File, constants: Mapping[str, str], tables: Iterable[pa.Table]
    ) -> Iterator[pa.Table]:
        """The same rows, on their way to the file."""
        for rows in tables:
            ranges = measure_rows(rows, self._measured_columns, constants)
            self._ranges[file] = joined([self._ranges.get(file, {}), ranges])
            yield rows

    def note(self, keys: AnyArray, event: Event, group: FileGroupId) -> None:
        if self.has_keys and (self.keys_leave or event is not Event.STAYED):
            self._events.add(keys, event, group)

    def noted(
        self, tables: Iterable[pa.Table], event: Event, group: FileGroupId
    ) -> Iterator[pa.Table]:
        for rows in tables:
            self.note(rows[RECORD_KEY], event, group)
            yield rows

    def note_ended(self, slices: Iterable[FileSlice]) -> None:
        work = partial(add_slice_keys, self._events, self._reader, event=Event.LEFT)
        if self.has_keys:
            list(self._context.runtime.map(work, slices, self._state.storage, lambda one: one.size))

    def encode(self, commit: CommitMetadata) -> None:
        """Once the files are written. This is the costly part, and needs no lock."""
        files = [(stat.partition, stat.name) for stat in commit.stats]
        columns = self._indexes.columns
        self._ranges = made_safe({file: self._ranges.get(file, {}) for file in files}, columns)
        self._file_records = statistics.file_records(self._ranges, columns, self._schema)
        if self._events.numbers:
            with self._reading_unlocked():
                self._encode_keys(commit)

    def check(self, now: TableState, commit: CommitMetadata) -> None:
        """Under the lock, once it is known that no other writer changed the same rows."""
        if self._doubled is not None:
            raise doubled_key_error(self._doubled)
        if self._met_stale_entries and now.timeline.commits != self._state.timeline.commits:
            raise RetryableConflictError(
                "another writer may have moved keys that this write brings"
            )
        if commit.is_service and Snapshot(now).schema != self._reader.schema:
            self._measure_again(now, commit)

    def publish(
        self,
        draft: Storage,
        now: TableState,
        commit: CommitMetadata,
        completion: Instant,
        view: View,
    ) -> list[WriteStat]:
        """Within the decision. Returns the logs for the metadata table's commit."""
        if self._indexes.columns and self._has_moved(view):
            self._check_definitions(now)
        stats = self._publish_keys(view) if self._key_logs else []
        records = self._file_records
        if self._indexes.columns and not commit.is_service:  # which brings no new values
            restatement = self._restatement(draft, now, commit)
            open_index = partial(IndexPartition, self._stored(view), now.timeline, COLUMN_STATS)
            records = restatement.of_older_files(open_index) | records
            if PARTITION_STATS in self._indexes.names:
                stats += self._publish_partitions(now, restatement, completion, view)
        return stats + write_file_records(self._context, view, self._time, records, self._schema)

    @cached_property
    def _keys(self) -> IndexPartition:
        view = self._view.relisted()
        return IndexPartition(view, self._state.timeline, RECORD_INDEX, self._reader.cache.get)

    def _count_key_groups(self) -> int:
        with self._reading_unlocked():
            return len(self._keys.groups)

    @contextmanager
    def _reading_unlocked(self) -> Iterator[None]:
        """An index that is dropped or built anew meanwhile looks damaged."""
        try:
            yield
        except CorruptError as error:
            is_dropped = self._context.current().config != self._state.config
            if is_dropped or self._has_moved(self._view.relisted()):
                raise RetryableConflictError("another writer changed the record index") from error
            raise

    def _has_moved(self, view: View) -> bool:
        return view.timeline.commits != self._view.timeline.commits

    def _check_definitions(self, now: TableState) -> None:
        """Spark, or a build, may have chosen other columns."""
        if Definitions.load(now.storage, now.config) != self._indexes.definitions:
            raise RetryableConflictError("another writer changed what the statistics cover")

    def _stored(self, view: View) -> View:
        """A draft would read whole files."""
        return replace(view, folder=self._view.folder)

    def _stored_keys(self, number: int) -> Parts:
        return self._keys.parts([self._keys.groups[number]])[0]

    def _encode_keys(self, commit: CommitMetadata) -> None:
        config, runtime = self._state.config, self._context.runtime
        is_table_wide = config.global_keys or not config.partition_by
        was_looked_up = is_table_wide and commit.operation == "UPSERT" and commit.is_by_key
        needs_check = bool(config.key) and not (commit.is_service or was_looked_up)
        has_rows = bool(self._state.files.partitions)
        writer = LocationWriter(runtime, self._reader, self._events, self._time, self._schema)
        self._key_logs = writer.logs(self._stored_keys if needs_check and has_rows else None)
        self.has_looked_up = needs_check and writer.has_new_keys
        self._doubled = writer.doubled if needs_check else None
        self._met_stale_entries = writer.met_stale_entries

    def _measure_again(self, now: TableState, commit: CommitMetadata) -> None:
        """A compaction may have written a schema that is no longer the table's."""
        snapshot, runtime = Snapshot(now), self._context.runtime
        self._indexes = Indexes.of(now.storage, now.config, snapshot.schema, snapshot.schema)
        slices = [
            FileSlice(stat.partition, stat.file_id, DataFile(stat.partition, name, stat.size), ())
            for stat in commit.stats
            if isinstance(name := parse_file_name(stat.name), BaseName)
        ]
        reader, columns = SnapshotReader(snapshot, runtime.memory), self._indexes.columns
        ranges = statistics.measure_slices(runtime, reader, slices, columns)
        self._file_records = statistics.file_records(ranges, columns, self._schema)

    def _restatement(self, draft: Storage, now: TableState, commit: CommitMetadata) -> Restatement:
        runtime, snapshot, indexes = self._context.runtime, Snapshot(now), self._indexes
        earlier = indexes.columns
        if snapshot.schema != self._reader.schema:
            earlier = Indexes.of(now.storage, now.config, snapshot.schema, snapshot.schema).columns
            definitions = indexes.definitions
            if definitions and definitions.columns and list(earlier) != list(indexes.columns):
                definitions.with_columns(list(indexes.columns)).store(draft)
        reader = SnapshotReader(snapshot, runtime.memory, self._reader.schema)
        return Restatement(runtime, reader, commit, indexes.columns, earlier, self._schema)

    def _publish_keys(self, view: View) -> list[WriteStat]:
        groups, version = file_groups(view, RECORD_INDEX), view.config.version
        if len(groups) != self._events.num_groups:
            raise RetryableConflictError("another writer built the record index anew")
        folder = self._view.folder
        return write_logs(folder, version, RECORD_INDEX, groups, self._time, self._key_logs)

    def _publish_partitions(
        self, now: TableState, restatement: Restatement, completion: Instant, view: View
    ) -> list[WriteStat]:
        stored, keep = self._stored(view), self._reader.cache.get
        index = IndexPartition(stored, now.timeline, PARTITION_STATS, keep)
        records = restatement.of_partitions(index, self._ranges)
        # Logs apply by their requested times, and these must be the last to apply.
        names: list[LogName] = [log.name for group in index.groups for log in group.logs]
        is_late = view.config.version > 6 and any(name.instant > self._time for name in names)
        time = completion.effective if is_late else self._time
        logs = logs_of(PARTITION_STATS, time, records, len(index.groups), self._schema)
        stats = write_logs(view.folder, view.config.version, index.name, index.groups, time, logs)
        if not (is_late and stats):
            return stats
        clock = timeline_clock(self._context, now)
        commit_delta(view, time, completion_after(time, view, clock), stats)
        return []


def write_file_records(
    context: TableContext, view: View, time: str, records: Records, schema: str
) -> list[WriteStat]:
    """Past the decision, which could not hold those of a large write."""
    if not records:
        return []
    groups, folder = file_groups(view, COLUMN_STATS), MetadataFolder(context.storage)
    logs = logs_of(COLUMN_STATS, time, records, len(groups), schema)
    return write_logs(folder, view.config.version, COLUMN_STATS, groups, time, logs)
