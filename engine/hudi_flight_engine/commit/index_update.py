"""What one commit puts into the indexes of the metadata table."""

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
    widen_file_ranges,
)
from hudi_flight_engine.metadata.indexes import MaintainedIndexes, choose_payload_schema
from hudi_flight_engine.metadata.partition_stats import partition_stats_records, ranges_by_partition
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
from hudi_flight_engine.metadata.value_ranges import (
    ValueRanges,
    merge_ranges,
)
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
from hudi_flight_engine.read.reader import SnapshotReader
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


def measure_slice(
    reader: SnapshotReader,
    one: FileSlice,
    columns: Collection[str],
    known: Collection[PartitionAndName] = (),
    *,
    as_stored: bool = False,
) -> dict[PartitionAndName, ValueRanges]:
    """The ranges of each file, replaced rows included. `known` files may be left out.

    Unless `as_stored`, a log of partial updates gets those of the whole slice.
    """
    blocks = [block for block in reader.log_blocks(one) if not block.holds_deletes]
    is_blended = not as_stored and any(block.is_partial for block in blocks)
    needed = top_level_columns(*columns)

    def tables(path: str) -> Iterator[pa.Table]:
        if one.base and one.base.path == path:
            for chunk in reader.chunks(one.base):
                yield from reader.read_base_rows(one.base, chunk, needed)
        yield from (
            reader.read_block_rows(block, needed) for block in blocks if block.file.path == path
        )

    found: dict[PartitionAndName, ValueRanges] = {}
    for file in one.files:
        if is_blended or (file.partition, str(file.name)) not in known:
            pieces = (measure_rows(rows, columns, {}) for rows in tables(file.path))
            found[file.partition, str(file.name)] = merge_ranges(pieces)
    if is_blended:  # a filter may match a row that is made of several files, and none of them
        total = merge_ranges(found.values())
        found |= {(log.partition, str(log.name)): total for log in one.logs}
    return found


def measure_slices(
    runtime: Runtime,
    reader: SnapshotReader,
    slices: Iterable[FileSlice],
    columns: StatsColumns,
    known: Collection[PartitionAndName] = (),
) -> dict[PartitionAndName, ValueRanges]:
    def work(one: FileSlice) -> dict[PartitionAndName, ValueRanges]:
        return widen_file_ranges(measure_slice(reader, one, columns, known), columns)

    storage = reader.snapshot.state.storage
    measured = runtime.map(work, slices if columns else (), storage, lambda one: one.size)
    return {file: ranges for files in measured for file, ranges in files.items()}


@dataclass
class _StatsRefresh:
    """What a write changes in the statistics beyond its own files. It needs the table's lock."""

    runtime: Runtime
    reader: SnapshotReader
    """Of the table before the write, in the schema after it."""
    commit: CommitMetadata
    columns: StatsColumns
    earlier_columns: Collection[str]
    schema: str

    def of_older_files(self, open_index: Callable[[], IndexReader]) -> EncodedRecords:
        """After a change of schema. A file has records for all columns, or for none."""
        dropped = [name for name in self.earlier_columns if name not in self.columns]
        if not (self._changed or dropped):
            return {}
        before, index = self.reader.snapshot.schema, self.reader.snapshot.state.files
        files = [
            (name, str(one.name)) for name in index.partitions for one in index.in_partition(name)
        ]
        retyped = [name for name in self._changed if has_column(before, name)]
        if retyped and "isTightBound" not in self.schema:
            # Hudi 0.15 would merge records of two types. It skips no file that has none at all.
            return column_stats_deletes(files, {*self.columns, *dropped})
        witness = next(iter(self.earlier_columns), "")
        keys = [str(key) for key in column_stats_keys(witness, self._remeasured).to_pylist()]
        stored = look_up_records(open_index(), keys)
        pairs = zip(keys, self._remeasured.items(), strict=True)
        known = {file: ranges for key, (file, ranges) in pairs if key in stored}
        records = column_stats_deletes(files, [*retyped, *dropped])
        return records | column_stats_records(known, self._changed, self.schema)

    def of_partitions(
        self, index: IndexReader, written: Mapping[PartitionAndName, ValueRanges]
    ) -> EncodedRecords:
        """Each record is whole, since Hudi would merge parts in Java's order and types."""
        dropped = [name for name in self.earlier_columns if name not in self.columns]
        new, remeasured = ranges_by_partition(written), ranges_by_partition(self._remeasured)
        everywhere = self.reader.snapshot.partitions()
        partitions = sorted({*new, *remeasured, *(self.commit.replaced or ())})
        stored = self._stored(index, [one for one in partitions if self._staying(one)])
        totals = {
            one: merge_ranges(known.get(one, {}) for known in (stored, remeasured, new))
            for one in partitions
        }
        gone = (partition_stats_key(column, one) for column in dropped for one in everywhere)
        return dict.fromkeys(gone) | partition_stats_records(totals, self.columns, self.schema)

    def _stored(self, index: IndexReader, partitions: list[str]) -> dict[str, ValueRanges]:
        """What the index lacks, or holds in another form, is measured again."""
        columns = {name: form for name, form in self.columns.items() if name not in self._changed}
        keys = [partition_stats_key(column, one) for one in partitions for column in columns]
        records = look_up_records(index, keys)
        totals: dict[str, ValueRanges] = {}
        for partition in partitions:
            known = {}
            for column, form in columns.items():
                record = records.get(partition_stats_key(column, partition))
                if record and (found := decode_range(*record, form, is_merged=False)):
                    known[column] = form.safe(found) if isinstance(found.low, float) else found
            lacking = {name: form for name, form in columns.items() if name not in known}
            slices = self._staying(partition) if lacking else []
            measured = measure_slices(self.runtime, self.reader, slices, lacking)
            totals[partition] = merge_ranges([known, *measured.values()])
        return totals

    def _staying(self, partition: str) -> list[FileSlice]:
        ended = set((self.commit.replaced or {}).get(partition, ()))
        return [one for one in self.reader.snapshot.slices(partition) if one.file_id not in ended]

    @cached_property
    def _changed(self) -> StatsColumns:
        before, after = self.reader.snapshot.schema, self.reader.schema
        names = changed_columns(self.columns, before, after) if before != after else []
        names += [name for name in self.columns if name not in self.earlier_columns]
        return {name: self.columns[name] for name in names}

    @cached_property
    def _remeasured(self) -> dict[PartitionAndName, ValueRanges]:
        partitions = self.reader.snapshot.partitions() if self._changed else []
        slices = [one for partition in partitions for one in self._staying(partition)]
        return measure_slices(self.runtime, self.reader, slices, self._changed)


_SMALL_BYTES = 256 << 10
_FEW_LOOK_UPS_BYTES = 4 << 10
"""Each new key costs a block of the stored index."""


@dataclass
class RecordIndexEncoder:
    runtime: Runtime
    reader: SnapshotReader
    """Of the table that the stored index speaks for."""
    events: KeyEvents
    time: str
    schema: str
    doubled: str | None = None
    """A key that turned out to be there twice."""
    has_new_keys: bool = False
    met_stale_entries: bool = False

    def values(self, times: Mapping[FileGroupId, str] | None = None) -> Any:
        """For each place of the events."""
        utc = self.reader.config.utc_timeline
        encoded = [
            encode_location(self.schema, *group, times[group] if times else self.time, utc=utc)
            for group in self.events.places
        ]
        return pa.array(encoded, pa.large_binary())

    def entries(
        self, number: int, values: Any, stored: Callable[[int], IndexParts] | None = None
    ) -> Iterator[pa.Table]:
        """New keys are looked up in the `stored` parts of their file group."""
        for events in self.events.share(number):
            entries, new, doubled = resolve_key_events(events, values)
            self.has_new_keys |= len(new) > 0
            if len(doubled):
                self.doubled = doubled[0].as_py().decode()
            if stored and len(new) and self.doubled is None:
                self._look_up(stored(number), new)
            if entries.num_rows:
                yield entries

    def logs(self, stored: Callable[[int], IndexParts] | None) -> IndexLogs:
        values, events = self.values(), self.events

        def encode(number: int) -> list[EncodedLog]:
            pieces = self.entries(number, values, stored)
            logs = (encode_index_log(RECORD_INDEX, self.time, one, self.schema) for one in pieces)
            return [self._set_aside(log) for log in logs]

        storage = self.reader.snapshot.state.storage
        is_small = events.nbytes < _SMALL_BYTES
        if stored:
            is_small = storage.is_local and events.nbytes < _FEW_LOOK_UPS_BYTES
        shares = self.runtime.map(encode, events.numbers, storage, self._size, inline=is_small)
        return dict(zip(events.numbers, shares, strict=True))

    def _size(self, _: int) -> int:
        return self.events.nbytes // len(self.events.numbers)

    def _set_aside(self, log: EncodedLog) -> EncodedLog:
        if log.size < _SMALL_BYTES:
            return log
        (part,) = self.events.set_aside(pa.table({"log": [log.load()]})).parts
        return replace(log, load=lambda: part.load()[0][0].as_py())

    def _look_up(self, parts: IndexParts, keys: Any) -> None:
        """Spark's index may have stale entries, so the data has the last word."""
        for schema, cells in newest_records(parts, keys):
            places = decode_locations(decode_fields(cells.values, schema), len(cells.keys))
            found = cells.keys.cast(pa.string())
            for place in places.group_by([PARTITION, FILE_ID]).aggregate([]).to_pylist():
                if (
                    key := self._first_among(found, (place[PARTITION], place[FILE_ID]))
                ) is not None:
                    self.doubled = key
                    return
                self.met_stale_entries = True

    def _first_among(self, keys: Any, group: FileGroupId) -> str | None:
        for one in (one for one in self.reader.snapshot.slices(group[0]) if one.group == group):
            for rows in chain.from_iterable(open_slice(self.reader, one, [RECORD_KEY])):
                if len(live := rows[RECORD_KEY].filter(pc.is_in(rows[RECORD_KEY], keys))):
                    return str(live[0])
        return None


def _duplicate_key_error(key: str) -> InvalidRequestError:
    return InvalidRequestError(
        f'the key "{key}" would be in the table twice, which its record index cannot say; '
        "upsert it instead, with hoodie.index.type=RECORD_INDEX if keys are to move between "
        "partitions, or drop the index"
    )


def add_slice_keys(
    events: KeyEvents, reader: SnapshotReader, one: FileSlice, event: KeyEvent
) -> None:
    for rows in chain.from_iterable(open_slice(reader, one, [RECORD_KEY])):
        events.add(rows[RECORD_KEY], event, one.group)


class IndexUpdate:
    """Several threads may note things at once."""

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
        self._schema = choose_payload_schema(view, indexes.columns)
        self._ranges: dict[PartitionAndName, ValueRanges] = {}
        self._file_records: EncodedRecords = {}
        self._events = KeyEvents(self._count_key_groups, context.runtime.memory.step_bytes)
        self._key_logs: IndexLogs = {}
        self._doubled: str | None = None
        self._met_stale_entries = False

    def measured(
        self, file: PartitionAndName, constants: Mapping[str, str], tables: Iterable[pa.Table]
    ) -> Iterator[pa.Table]:
        """The same rows, on their way to the file."""
        for rows in tables:
            ranges = measure_rows(rows, self._measured_columns, constants)
            self._ranges[file] = merge_ranges([self._ranges.get(file, {}), ranges])
            yield rows

    def note(self, keys: AnyArray, event: KeyEvent, group: FileGroupId) -> None:
        if self.has_keys and (self.keys_leave or event is not KeyEvent.STAYED):
            self._events.add(keys, event, group)

    def noted(
        self, tables: Iterable[pa.Table], event: KeyEvent, group: FileGroupId
    ) -> Iterator[pa.Table]:
        for rows in tables:
            self.note(rows[RECORD_KEY], event, group)
            yield rows

    def note_ended(self, slices: Iterable[FileSlice]) -> None:
        work = partial(add_slice_keys, self._events, self._reader, event=KeyEvent.LEFT)
        if self.has_keys:
            list(self._context.runtime.map(work, slices, self._state.storage, lambda one: one.size))

    def encode(self, commit: CommitMetadata) -> None:
        """Once the files are written. This is the costly part, and needs no lock."""
        files = [(stat.partition, stat.name) for stat in commit.stats]
        columns = self._indexes.columns
        self._ranges = widen_file_ranges(
            {file: self._ranges.get(file, {}) for file in files}, columns
        )
        self._file_records = column_stats_records(self._ranges, columns, self._schema)
        if self._events.numbers:
            with self._reading_unlocked():
                self._encode_keys(commit)

    def check(self, now: TableState, commit: CommitMetadata) -> None:
        """Under the lock, once it is known that no other writer changed the same rows."""
        if self._doubled is not None:
            raise _duplicate_key_error(self._doubled)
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
        view: MetadataView,
    ) -> list[WriteStat]:
        """Within the decision. Returns the logs for the metadata table's commit."""
        if self._indexes.columns and self._has_moved(view):
            self._check_definitions(now)
        stats = self._publish_keys(view) if self._key_logs else []
        records = self._file_records
        if self._indexes.columns and not commit.is_service:  # which brings no new values
            restatement = self._restatement(draft, now, commit)
            open_index = partial(IndexReader, self._stored(view), now.timeline, COLUMN_STATS)
            records = restatement.of_older_files(open_index) | records
            if PARTITION_STATS in self._indexes.names:
                stats += self._publish_partitions(now, restatement, completion, view)
        return stats + write_column_stats(self._context, view, self._time, records, self._schema)

    @cached_property
    def _keys(self) -> IndexReader:
        view = self._view.relisted()
        return IndexReader(view, self._state.timeline, RECORD_INDEX, self._reader.cache.get)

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

    def _has_moved(self, view: MetadataView) -> bool:
        return view.timeline.commits != self._view.timeline.commits

    def _check_definitions(self, now: TableState) -> None:
        """Spark, or a build, may have chosen other columns."""
        if IndexDefinitions.load(now.storage, now.config) != self._indexes.definitions:
            raise RetryableConflictError("another writer changed what the statistics cover")

    def _stored(self, view: MetadataView) -> MetadataView:
        """A draft would read whole files."""
        return replace(view, folder=self._view.folder)

    def _stored_keys(self, number: int) -> IndexParts:
        return self._keys.parts([self._keys.groups[number]])[0]

    def _encode_keys(self, commit: CommitMetadata) -> None:
        config, runtime = self._state.config, self._context.runtime
        is_table_wide = config.global_keys or not config.partition_by
        was_looked_up = is_table_wide and commit.operation == "UPSERT" and commit.is_by_key
        needs_check = bool(config.key) and not (commit.is_service or was_looked_up)
        has_rows = bool(self._state.files.partitions)
        writer = RecordIndexEncoder(runtime, self._reader, self._events, self._time, self._schema)
        self._key_logs = writer.logs(self._stored_keys if needs_check and has_rows else None)
        self.has_looked_up = needs_check and writer.has_new_keys
        self._doubled = writer.doubled if needs_check else None
        self._met_stale_entries = writer.met_stale_entries

    def _measure_again(self, now: TableState, commit: CommitMetadata) -> None:
        """A compaction may have written a schema that is no longer the table's."""
        snapshot, runtime = Snapshot(now), self._context.runtime
        self._indexes = MaintainedIndexes.of(
            now.storage, now.config, snapshot.schema, snapshot.schema
        )
        slices = [
            FileSlice(stat.partition, stat.file_id, DataFile(stat.partition, name, stat.size), ())
            for stat in commit.stats
            if isinstance(name := parse_file_name(stat.name), BaseName)
        ]
        reader, columns = SnapshotReader(snapshot, runtime.memory), self._indexes.columns
        ranges = measure_slices(runtime, reader, slices, columns)
        self._file_records = column_stats_records(ranges, columns, self._schema)

    def _restatement(
        self, draft: Storage, now: TableState, commit: CommitMetadata
    ) -> _StatsRefresh:
        runtime, snapshot, indexes = self._context.runtime, Snapshot(now), self._indexes
        earlier = indexes.columns
        if snapshot.schema != self._reader.schema:
            earlier = MaintainedIndexes.of(
                now.storage, now.config, snapshot.schema, snapshot.schema
            ).columns
            definitions = indexes.definitions
            if definitions and definitions.columns and list(earlier) != list(indexes.columns):
                definitions.with_columns(list(indexes.columns)).store(draft)
        reader = SnapshotReader(snapshot, runtime.memory, self._reader.schema)
        return _StatsRefresh(runtime, reader, commit, indexes.columns, earlier, self._schema)

    def _publish_keys(self, view: MetadataView) -> list[WriteStat]:
        groups, version = list_file_groups(view, RECORD_INDEX), view.config.version
        if len(groups) != self._events.num_groups:
            raise RetryableConflictError("another writer built the record index anew")
        folder = self._view.folder
        return write_index_logs(folder, version, RECORD_INDEX, groups, self._time, self._key_logs)

    def _publish_partitions(
        self, now: TableState, restatement: _StatsRefresh, completion: Instant, view: MetadataView
    ) -> list[WriteStat]:
        stored, keep = self._stored(view), self._reader.cache.get
        index = IndexReader(stored, now.timeline, PARTITION_STATS, keep)
        records = restatement.of_partitions(index, self._ranges)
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


def write_column_stats(
    context: TableContext, view: MetadataView, time: str, records: EncodedRecords, schema: str
) -> list[WriteStat]:
    """Past the decision, which could not hold those of a large write."""
    if not records:
        return []
    groups, folder = list_file_groups(view, COLUMN_STATS), MetadataFolder(context.storage)
    logs = encode_index_logs(COLUMN_STATS, time, records, len(groups), schema)
    return write_index_logs(folder, view.config.version, COLUMN_STATS, groups, time, logs)
