"""What one commit puts into the indexes of the metadata table.

An `IndexUpdate` goes through four steps:

1. While data files are written, it tracks the range of their rows and the keys that come and go.
2. `encode` turns those into records and logs, before the lock is taken.
3. `validate` runs under the lock.
4. `write` stores the logs as the commit is buffered. They are too large for a commit intent, so
   most go straight to storage, where they count only once the commit has completed.

The services that build and verify an index share the helpers at the end of this module.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.arrays import AnyArray, top_level_columns
from hudi_flight_engine.commit.conflicts import RetryableConflictError
from hudi_flight_engine.commit.context import TableContext, timeline_clock
from hudi_flight_engine.errors import CorruptError, InvalidRequestError
from hudi_flight_engine.format.avro_fields import decode_fields
from hudi_flight_engine.format.file_names import BaseName, LogName, parse_file_name
from hudi_flight_engine.metadata.column_stats import (
    PartitionAndName,
    StatsColumns,
    changed_columns,
    column_stats_deletes,
    column_stats_keys,
    column_stats_records,
    decode_range,
    has_column,
    measure_rows,
    partition_stats_key,
    partition_stats_records,
    ranges_by_partition,
    widen_file_ranges,
)
from hudi_flight_engine.metadata.indexes import MaintainedIndexes, choose_payload_schema
from hudi_flight_engine.metadata.partitions import (
    COLUMN_STATS,
    PARTITION_STATS,
    RECORD_INDEX,
    IndexDefinitions,
)
from hudi_flight_engine.metadata.payload import EncodedRecords
from hudi_flight_engine.metadata.reader import (
    IndexParts,
    IndexReader,
    look_up_records,
    newest_records,
)
from hudi_flight_engine.metadata.record_index import (
    FILE_ID,
    PARTITION,
    KeyEvent,
    KeyEvents,
    decode_locations,
    encode_location,
    resolve_key_events,
)
from hudi_flight_engine.metadata.value_ranges import ValueRanges, merge_ranges
from hudi_flight_engine.metadata.view import MetadataFolder, MetadataView, list_file_groups
from hudi_flight_engine.metadata.writer import (
    EncodedLog,
    IndexLogs,
    commit_delta,
    encode_index_log,
    encode_index_logs,
    next_completion_time,
    write_index_logs,
)
from hudi_flight_engine.read.file_group_reader import open_slice
from hudi_flight_engine.read.snapshot_reader import SnapshotReader
from hudi_flight_engine.runtime.cache import cached_property
from hudi_flight_engine.runtime.runtime import Runtime
from hudi_flight_engine.schema.columns import RECORD_KEY
from hudi_flight_engine.schema.table_schema import TableSchema
from hudi_flight_engine.storage.base import Storage
from hudi_flight_engine.timeline.commit_metadata import CommitMetadata, WriteStat
from hudi_flight_engine.timeline.file_system_view import DataFile, FileGroupId, FileSlice
from hudi_flight_engine.timeline.instants import Instant
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.timeline.state import TableState

_SMALL_BYTES = 256 << 10
"""Below this, keys are encoded on the calling thread, and a log stays in memory."""
_INLINE_LOOK_UP_BYTES = 4 << 10
"""The same limit for keys that are looked up, each of which may cost a block of the index."""


class IndexUpdate:
    """One commit's changes to the indexes. Several threads may track rows and keys at once."""

    def __init__(
        self,
        context: TableContext,
        state: TableState,
        indexes: MaintainedIndexes,
        view: MetadataView,
        schema: TableSchema,
        time: str,
        *,
        is_outdated: bool,
    ) -> None:
        """`schema` is that of the commit's files. A compaction's may be outdated."""
        self._has_record_index = RECORD_INDEX in indexes.names
        self.removes_keys = False
        """Set it before any file is written, so that the keys which stay are tracked too."""
        self.has_checked_new_keys = False
        """Whether new keys were checked against the table, so that any partition can conflict."""
        self._context = context
        self._state = state
        self._indexes = indexes
        self._view = view
        self._reader = SnapshotReader(Snapshot(state), context.runtime.memory, schema)
        self._time = time
        self._tracked_columns = [] if is_outdated else list(indexes.columns)
        self._schema = choose_payload_schema(view, indexes.columns)
        self._ranges: dict[PartitionAndName, ValueRanges] = {}
        self._file_records: EncodedRecords = {}
        self._events = KeyEvents(self._count_record_index_groups, context.runtime.memory.step_bytes)
        self._key_logs: IndexLogs = {}
        self._duplicate_key: str | None = None
        self._met_stale_entries = False

    def track_ranges(
        self, file: PartitionAndName, constants: Mapping[str, str], tables: Iterable[pa.Table]
    ) -> Iterator[pa.Table]:
        """Measure rows on their way to a file, and yield them unchanged.

        `constants` gives the columns that are the same in every row.
        """
        for rows in tables:
            ranges = measure_rows(rows, self._tracked_columns, constants)
            self._ranges[file] = merge_ranges([self._ranges.get(file, {}), ranges])
            yield rows

    def track_keys(self, keys: AnyArray, event: KeyEvent, group: FileGroupId) -> None:
        """Track keys that are added to, kept in or removed from a file group."""
        if self._has_record_index and (self.removes_keys or event is not KeyEvent.KEPT):
            self._events.add(keys, event, group)

    def track_row_keys(
        self, tables: Iterable[pa.Table], event: KeyEvent, group: FileGroupId
    ) -> Iterator[pa.Table]:
        """Track the keys of rows on their way to a file, and yield the rows unchanged."""
        for rows in tables:
            self.track_keys(rows[RECORD_KEY], event, group)
            yield rows

    def track_replaced_slices(self, slices: Iterable[FileSlice]) -> None:
        """Track every key of these slices as removed, since the commit replaces them."""
        work = partial(add_slice_keys, self._events, self._reader, event=KeyEvent.REMOVED)
        if self._has_record_index:
            list(self._context.runtime.map(work, slices, self._state.storage, lambda one: one.size))

    def encode(self, commit: CommitMetadata) -> None:
        """Encode what was tracked, once the files are written. It is costly, and needs no lock."""
        files = [(stat.partition, stat.name) for stat in commit.stats]
        columns = self._indexes.columns
        self._ranges = widen_file_ranges(
            {file: self._ranges.get(file, {}) for file in files}, columns
        )
        self._file_records = column_stats_records(self._ranges, columns, self._schema)
        if self._events.numbers:
            with self._retrying_if_index_changed():
                self._encode_keys(commit)

    def validate(self, now: TableState, commit: CommitMetadata) -> None:
        """Refuse a duplicate key. Call it under the lock, after the check for conflicts."""
        if self._duplicate_key is not None:
            raise _duplicate_key_error(self._duplicate_key)
        if self._met_stale_entries and now.timeline.commits != self._state.timeline.commits:
            raise RetryableConflictError(
                "another writer may have moved keys that this write brings"
            )
        if commit.is_service and Snapshot(now).schema != self._reader.schema:
            self._measure_again(now, commit)

    def write(
        self,
        buffer: Storage,
        now: TableState,
        commit: CommitMetadata,
        completion: Instant,
        view: MetadataView,
    ) -> list[WriteStat]:
        """Store the logs, and return their stats for the metadata table's commit."""
        if self._indexes.columns and self._has_new_commits(view):
            self._check_definitions(now)
        stats = self._write_record_index(view) if self._key_logs else []
        records = self._file_records
        if self._indexes.columns and not commit.is_service:  # which brings no new values
            refresh = self._stats_refresh(buffer, now, commit)
            open_index = partial(IndexReader, self._unbuffered(view), now.timeline, COLUMN_STATS)
            records = refresh.column_stats_changes(open_index) | records
            if PARTITION_STATS in self._indexes.names:
                stats += self._write_partition_stats(now, refresh, completion, view)
        return stats + write_column_stats(self._context, view, self._time, records, self._schema)

    @cached_property
    def _record_index(self) -> IndexReader:
        view = self._view.reload()
        return IndexReader(view, self._state.timeline, RECORD_INDEX, self._reader.cache.get)

    def _count_record_index_groups(self) -> int:
        with self._retrying_if_index_changed():
            return len(self._record_index.groups)

    @contextmanager
    def _retrying_if_index_changed(self) -> Iterator[None]:
        """Without the lock, an index that is dropped or rebuilt meanwhile looks damaged."""
        try:
            yield
        except CorruptError as error:
            is_dropped = self._context.current().config != self._state.config
            if is_dropped or self._has_new_commits(self._view.reload()):
                raise RetryableConflictError("another writer changed the record index") from error
            raise

    def _has_new_commits(self, view: MetadataView) -> bool:
        return view.timeline.commits != self._view.timeline.commits

    def _check_definitions(self, now: TableState) -> None:
        """Start again if Spark or a build has chosen other columns meanwhile."""
        if IndexDefinitions.load(now.storage, now.config) != self._indexes.definitions:
            raise RetryableConflictError("another writer changed what the statistics cover")

    def _unbuffered(self, view: MetadataView) -> MetadataView:
        """Return the view on the real storage. The buffer would read whole files, not ranges."""
        return replace(view, folder=self._view.folder)

    def _record_index_parts(self, number: int) -> IndexParts:
        return self._record_index.parts([self._record_index.groups[number]])[0]

    def _encode_keys(self, commit: CommitMetadata) -> None:
        """Encode the record index's logs. New keys are checked unless the write looked them up."""
        config, runtime = self._state.config, self._context.runtime
        is_table_wide = config.global_keys or not config.partition_by
        was_looked_up = is_table_wide and commit.operation == "UPSERT" and commit.is_by_key
        needs_check = bool(config.key) and not (commit.is_service or was_looked_up)
        has_rows = bool(self._state.files.partitions)
        encoder = RecordIndexEncoder(runtime, self._reader, self._events, self._time, self._schema)
        self._key_logs = encoder.encode_logs(
            self._record_index_parts if needs_check and has_rows else None
        )
        self.has_checked_new_keys = needs_check and encoder.has_new_keys
        self._duplicate_key = encoder.duplicate_key if needs_check else None
        self._met_stale_entries = encoder.met_stale_entries

    def _measure_again(self, now: TableState, commit: CommitMetadata) -> None:
        """Measure a service's files again, since their schema is no longer the table's."""
        snapshot, runtime = Snapshot(now), self._context.runtime
        self._indexes = MaintainedIndexes.load(now.storage, now.config, snapshot.schema)
        slices = [
            FileSlice(stat.partition, stat.file_id, DataFile(stat.partition, name, stat.size), ())
            for stat in commit.stats
            if isinstance(name := parse_file_name(stat.name), BaseName)
        ]
        reader, columns = SnapshotReader(snapshot, runtime.memory), self._indexes.columns
        ranges = measure_slices(runtime, reader, slices, columns)
        self._file_records = column_stats_records(ranges, columns, self._schema)

    def _stats_refresh(
        self, buffer: Storage, now: TableState, commit: CommitMetadata
    ) -> _StatsRefresh:
        runtime, snapshot, indexes = self._context.runtime, Snapshot(now), self._indexes
        earlier = indexes.columns
        if snapshot.schema != self._reader.schema:
            earlier = MaintainedIndexes.load(now.storage, now.config, snapshot.schema).columns
            definitions = indexes.definitions
            if definitions and definitions.columns and list(earlier) != list(indexes.columns):
                definitions.with_columns(list(indexes.columns)).store(buffer)
        reader = SnapshotReader(snapshot, runtime.memory, self._reader.schema)
        return _StatsRefresh(runtime, reader, commit, indexes.columns, earlier, self._schema)

    def _write_record_index(self, view: MetadataView) -> list[WriteStat]:
        groups, version = list_file_groups(view, RECORD_INDEX), view.config.version
        if len(groups) != self._events.num_groups:
            raise RetryableConflictError("another writer built the record index anew")
        folder = self._view.folder
        return write_index_logs(folder, version, RECORD_INDEX, groups, self._time, self._key_logs)

    def _write_partition_stats(
        self, now: TableState, refresh: _StatsRefresh, completion: Instant, view: MetadataView
    ) -> list[WriteStat]:
        """Buffer the partitions' new records, under a later instant if a commit overtook ours."""
        stored, cached = self._unbuffered(view), self._reader.cache.get
        index = IndexReader(stored, now.timeline, PARTITION_STATS, cached)
        records = refresh.partition_stats_changes(index, self._ranges)
        # Logs apply by their requested times, and these must be the last to apply.
        names: list[LogName] = [log.name for group in index.groups for log in group.logs]
        is_late = view.config.version > 6 and any(name.instant > self._time for name in names)
        time = completion.effective if is_late else self._time
        logs = encode_index_logs(PARTITION_STATS, time, records, len(index.groups), self._schema)
        stats = write_index_logs(
            view.folder, view.config.version, index.name, index.groups, time, logs
        )
        if not (is_late and stats):
            return stats
        clock = timeline_clock(self._context, now)
        commit_delta(view, time, next_completion_time(time, view, clock), stats)
        return []


def _duplicate_key_error(key: str) -> InvalidRequestError:
    return InvalidRequestError(
        f'the key "{key}" would be in the table twice, which its record index cannot say; '
        "upsert it instead, with hoodie.index.type=RECORD_INDEX if keys are to move between "
        "partitions, or drop the index"
    )


# Statistics


def write_column_stats(
    context: TableContext, view: MetadataView, time: str, records: EncodedRecords, schema: str
) -> list[WriteStat]:
    """Store logs of `column_stats` directly, since a commit intent could not hold large ones."""
    if not records:
        return []
    groups, folder = list_file_groups(view, COLUMN_STATS), MetadataFolder(context.storage)
    logs = encode_index_logs(COLUMN_STATS, time, records, len(groups), schema)
    return write_index_logs(folder, view.config.version, COLUMN_STATS, groups, time, logs)


@dataclass
class _StatsRefresh:
    """What a write changes in the statistics beyond its own files. It needs the table's lock."""

    runtime: Runtime
    reader: SnapshotReader
    """Reads the table before the write, in the schema after it."""
    commit: CommitMetadata
    columns: StatsColumns
    earlier_columns: Collection[str]
    schema: str

    def column_stats_changes(self, open_index: Callable[[], IndexReader]) -> EncodedRecords:
        """Return the records that a change of schema alters for older files.

        A file must have records for all columns, or for none.
        """
        dropped = [name for name in self.earlier_columns if name not in self.columns]
        if not (self._changed_columns or dropped):
            return {}
        before, index = self.reader.snapshot.schema, self.reader.snapshot.state.files
        files = [
            (name, str(one.name)) for name in index.partitions for one in index.in_partition(name)
        ]
        retyped = [name for name in self._changed_columns if has_column(before, name)]
        if retyped and "isTightBound" not in self.schema:
            # Hudi 0.15 would merge records of two types. It skips no file that has none at all.
            return column_stats_deletes(files, {*self.columns, *dropped})
        # One column shows which files have statistics at all. The others stay without.
        sample_column = next(iter(self.earlier_columns), "")
        keys = [str(key) for key in column_stats_keys(sample_column, self._remeasured).to_pylist()]
        stored = look_up_records(open_index(), keys)
        pairs = zip(keys, self._remeasured.items(), strict=True)
        known = {file: ranges for key, (file, ranges) in pairs if key in stored}
        records = column_stats_deletes(files, [*retyped, *dropped])
        return records | column_stats_records(known, self._changed_columns, self.schema)

    def partition_stats_changes(
        self, index: IndexReader, written: Mapping[PartitionAndName, ValueRanges]
    ) -> EncodedRecords:
        """Return the new records of the partitions that the write touches.

        Each replaces the stored one, since Hudi would merge parts in Java's order and types.
        """
        dropped = [name for name in self.earlier_columns if name not in self.columns]
        new, remeasured = ranges_by_partition(written), ranges_by_partition(self._remeasured)
        all_partitions = self.reader.snapshot.partitions()
        partitions = sorted({*new, *remeasured, *(self.commit.replaced or ())})
        stored = self._stored_ranges(
            index, [one for one in partitions if self._remaining_slices(one)]
        )
        totals = {
            one: merge_ranges(known.get(one, {}) for known in (stored, remeasured, new))
            for one in partitions
        }
        gone = (partition_stats_key(column, one) for column in dropped for one in all_partitions)
        return dict.fromkeys(gone) | partition_stats_records(totals, self.columns, self.schema)

    def _stored_ranges(self, index: IndexReader, partitions: list[str]) -> dict[str, ValueRanges]:
        """Read partitions' ranges from the index, and measure those that it cannot give."""
        columns = {
            name: encoding
            for name, encoding in self.columns.items()
            if name not in self._changed_columns
        }
        keys = [partition_stats_key(column, one) for one in partitions for column in columns]
        records = look_up_records(index, keys)
        totals: dict[str, ValueRanges] = {}
        for partition in partitions:
            known = {}
            for column, encoding in columns.items():
                record = records.get(partition_stats_key(column, partition))
                if record and (found := decode_range(*record, encoding, is_merged=False)):
                    known[column] = encoding.widen(found) if isinstance(found.low, float) else found
            missing = {name: encoding for name, encoding in columns.items() if name not in known}
            slices = self._remaining_slices(partition) if missing else []
            measured = measure_slices(self.runtime, self.reader, slices, missing)
            totals[partition] = merge_ranges([known, *measured.values()])
        return totals

    def _remaining_slices(self, partition: str) -> list[FileSlice]:
        """Return the slices of a partition that the commit does not replace."""
        replaced_ids = set((self.commit.replaced or {}).get(partition, ()))
        return [
            one for one in self.reader.snapshot.slices(partition) if one.file_id not in replaced_ids
        ]

    @cached_property
    def _changed_columns(self) -> StatsColumns:
        """The columns that are new to the statistics, or whose stored ones no longer hold."""
        before, after = self.reader.snapshot.schema, self.reader.schema
        names = changed_columns(self.columns, before, after) if before != after else []
        names += [name for name in self.columns if name not in self.earlier_columns]
        return {name: self.columns[name] for name in names}

    @cached_property
    def _remeasured(self) -> dict[PartitionAndName, ValueRanges]:
        """The ranges of the changed columns in every file that remains."""
        partitions = self.reader.snapshot.partitions() if self._changed_columns else []
        slices = [one for partition in partitions for one in self._remaining_slices(partition)]
        return measure_slices(self.runtime, self.reader, slices, self._changed_columns)


def measure_slices(
    runtime: Runtime,
    reader: SnapshotReader,
    slices: Iterable[FileSlice],
    columns: StatsColumns,
    known: Collection[PartitionAndName] = (),
) -> dict[PartitionAndName, ValueRanges]:
    """Measure file slices in parallel, and return each file's ranges, widened for storing."""

    def work(file_slice: FileSlice) -> dict[PartitionAndName, ValueRanges]:
        return widen_file_ranges(measure_slice(reader, file_slice, columns, known), columns)

    storage = reader.snapshot.state.storage
    measured = runtime.map(
        work, slices if columns else (), storage, lambda file_slice: file_slice.size
    )
    return {file: ranges for files in measured for file, ranges in files.items()}


def measure_slice(
    reader: SnapshotReader,
    file_slice: FileSlice,
    columns: Collection[str],
    known: Collection[PartitionAndName] = (),
    *,
    as_stored: bool = False,
) -> dict[PartitionAndName, ValueRanges]:
    """Read a file slice, and return the exact ranges of each file, replaced rows included.

    Files that are `known` may be left out. Unless `as_stored`, a log of partial updates gets the
    ranges of the whole slice.
    """
    blocks = [block for block in reader.log_blocks(file_slice) if not block.holds_deletes]
    has_partial_updates = not as_stored and any(block.is_partial for block in blocks)
    needed = top_level_columns(*columns)

    def tables(path: str) -> Iterator[pa.Table]:
        if file_slice.base and file_slice.base.path == path:
            for chunk in reader.chunks(file_slice.base):
                yield from reader.read_base_rows(file_slice.base, chunk, needed)
        yield from (
            reader.read_block_rows(block, needed) for block in blocks if block.file.path == path
        )

    found: dict[PartitionAndName, ValueRanges] = {}
    for file in file_slice.files:
        if has_partial_updates or (file.partition, str(file.name)) not in known:
            pieces = (measure_rows(rows, columns, {}) for rows in tables(file.path))
            found[file.partition, str(file.name)] = merge_ranges(pieces)
    if has_partial_updates:
        # A filter may match a row that is merged from several files, but none of them alone.
        total = merge_ranges(found.values())
        found |= {(log.partition, str(log.name)): total for log in file_slice.logs}
    return found


# The record index


@dataclass
class RecordIndexEncoder:
    """Turns `KeyEvents` into entries and logs of the record index, and finds duplicate keys."""

    runtime: Runtime
    reader: SnapshotReader
    """Reads the snapshot that the stored index describes."""
    events: KeyEvents
    time: str
    schema: str
    duplicate_key: str | None = None
    """A key that turned out to be in two places, which the index cannot express."""
    has_new_keys: bool = False
    met_stale_entries: bool = False
    """Whether the index named a file group for a key that was not in it."""

    def encode_locations(self, times: Mapping[FileGroupId, str] | None = None) -> Any:
        """Encode each location of the events, dated with `times` or with the encoder's own."""
        utc = self.reader.config.utc_timeline
        encoded = [
            encode_location(self.schema, *group, times[group] if times else self.time, utc=utc)
            for group in self.events.locations
        ]
        return pa.array(encoded, pa.large_binary())

    def entries(
        self, number: int, locations: Any, stored: Callable[[int], IndexParts] | None = None
    ) -> Iterator[pa.Table]:
        """Yield the sorted entries for one file group of the index.

        If `stored` gives a file group's present parts, new keys are checked against them.
        """
        for events in self.events.sorted_events(number):
            entries, new_keys, duplicates = resolve_key_events(events, locations)
            self.has_new_keys |= len(new_keys) > 0
            if len(duplicates):
                self.duplicate_key = duplicates[0].as_py().decode()
            if stored and len(new_keys) and self.duplicate_key is None:
                self._find_duplicate(stored(number), new_keys)
            if entries.num_rows:
                yield entries

    def encode_logs(self, stored: Callable[[int], IndexParts] | None) -> IndexLogs:
        """Encode the logs of every file group of the index. See `entries` for `stored`."""
        locations, events = self.encode_locations(), self.events

        def encode(number: int) -> list[EncodedLog]:
            pieces = self.entries(number, locations, stored)
            logs = (encode_index_log(RECORD_INDEX, self.time, one, self.schema) for one in pieces)
            return [self._spill_if_large(log) for log in logs]

        storage = self.reader.snapshot.state.storage
        is_small = events.nbytes < _SMALL_BYTES
        if stored:
            is_small = storage.is_local and events.nbytes < _INLINE_LOOK_UP_BYTES
        logs_by_group = self.runtime.map(
            encode, events.numbers, storage, self._bytes_per_group, inline=is_small
        )
        return dict(zip(events.numbers, logs_by_group, strict=True))

    def _bytes_per_group(self, _: int) -> int:
        return self.events.nbytes // len(self.events.numbers)

    def _spill_if_large(self, log: EncodedLog) -> EncodedLog:
        if log.size < _SMALL_BYTES:
            return log
        (chunk,) = self.events.hold(pa.table({"log": [log.read()]})).parts
        return replace(log, content=chunk)

    def _find_duplicate(self, parts: IndexParts, new_keys: Any) -> None:
        """Look for keys that the table has already. The data decides, as entries may be stale."""
        for schema, cells in newest_records(parts, new_keys):
            locations = decode_locations(decode_fields(cells.values, schema), len(cells.keys))
            found = cells.keys.cast(pa.string())
            for location in locations.group_by([PARTITION, FILE_ID]).aggregate([]).to_pylist():
                key = self._first_live_key(found, (location[PARTITION], location[FILE_ID]))
                if key is not None:
                    self.duplicate_key = key
                    return
                self.met_stale_entries = True

    def _first_live_key(self, keys: Any, group: FileGroupId) -> str | None:
        for file_slice in self.reader.snapshot.slices(group[0]):
            if file_slice.group != group:
                continue
            for rows in chain.from_iterable(open_slice(self.reader, file_slice, [RECORD_KEY])):
                if len(live := rows[RECORD_KEY].filter(pc.is_in(rows[RECORD_KEY], keys))):
                    return str(live[0])
        return None


def add_slice_keys(
    events: KeyEvents, reader: SnapshotReader, file_slice: FileSlice, event: KeyEvent
) -> None:
    """Read the live keys of a file slice, and add them to `events`."""
    for rows in chain.from_iterable(open_slice(reader, file_slice, [RECORD_KEY])):
        events.add(rows[RECORD_KEY], event, file_slice.group)
