"""Building and dropping the indexes of the metadata table."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa

from hudi_flight_engine.commit import index_update
from hudi_flight_engine.commit.conflicts import RetryableConflictError
from hudi_flight_engine.commit.context import TableContext, new_instant_time, timeline_clock
from hudi_flight_engine.commit.index_update import RecordIndexEncoder, add_slice_keys
from hudi_flight_engine.commit.metadata_maintenance import (
    drop_unmaintained_indexes,
    ensure_metadata_table,
)
from hudi_flight_engine.commit.rollback import roll_back_dead_writes
from hudi_flight_engine.config.table_config import TableConfig
from hudi_flight_engine.errors import (
    CorruptError,
    InvalidRequestError,
    UnsupportedError,
    did_you_mean,
)
from hudi_flight_engine.format.file_names import PARTITION_MARKER, BaseName
from hudi_flight_engine.metadata import indexes
from hudi_flight_engine.metadata.column_stats import (
    MAX_STATS_COLUMNS,
    STATS_COLUMN_LIST,
    PartitionAndName,
    StatsColumns,
    choose_stats_columns,
    column_stats_deletes,
    column_stats_records,
)
from hudi_flight_engine.metadata.indexes import choose_payload_schema
from hudi_flight_engine.metadata.partition_stats import partition_stats_records, ranges_by_partition
from hudi_flight_engine.metadata.partitions import (
    COLUMN_STATS,
    DEFINITIONS_PATH,
    INDEXES,
    PARTITION_STATS,
    RECORD_INDEX,
    IndexDefinitions,
    declared_indexes,
    store_partition_list,
    supported_indexes,
)
from hudi_flight_engine.metadata.payload import EncodedRecords
from hudi_flight_engine.metadata.reader import IndexParts, RecordRun, read_index_file
from hudi_flight_engine.metadata.record_index import KEYS_DISTINCT, KeyEvent, KeyEvents
from hudi_flight_engine.metadata.value_ranges import ValueRanges
from hudi_flight_engine.metadata.view import (
    MetadataFileGroup,
    MetadataFolder,
    MetadataView,
    list_file_groups,
)
from hudi_flight_engine.metadata.writer import (
    IndexLogs,
    add_entries,
    commit_delta,
    encode_index_logs,
    next_completion_time,
    split_by_file_group,
    write_index_base,
    write_index_logs,
    write_partition_marker,
)
from hudi_flight_engine.read.reader import SnapshotReader
from hudi_flight_engine.services.retry import run_service, with_retries
from hudi_flight_engine.storage.base import Storage, join_path
from hudi_flight_engine.timeline.commit_metadata import WriteStat
from hudi_flight_engine.timeline.file_system_view import DataFile, FileSlice
from hudi_flight_engine.timeline.file_system_view import FileGroupId as DataGroup
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.timeline.state import TableState

_PREFIXES = {
    COLUMN_STATS: "col-stats",
    PARTITION_STATS: "partition-stats",
    RECORD_INDEX: "record-index",
}


class IndexBuilder:
    """None of them counts before the metadata table has a commit with their time."""

    def __init__(
        self,
        context: TableContext,
        snapshot: Snapshot,
        sizes: Mapping[str, int],
        columns: StatsColumns,
        schema: str,
        time: str,
    ) -> None:
        """`sizes` gives each index its number of file groups."""
        self.stats: list[WriteStat] = []
        self.doubled: str | None = None
        """A key that is in the table twice."""
        self._runtime = context.runtime
        self._folder = MetadataFolder(context.storage)
        self._reader = SnapshotReader(snapshot, context.runtime.memory)
        self._sizes = sizes
        self._columns = columns
        self._schema = schema
        self._time = time
        self._ranges: dict[PartitionAndName, ValueRanges] = {}

    def write_bases(self) -> None:
        slices = self._reader.snapshot.all_slices()
        self._ranges = index_update.measure_slices(
            self._runtime, self._reader, slices, self._columns
        )
        for index, records in self._records(self._ranges, ranges_by_partition(self._ranges)):
            shares = {
                number: [share]
                for number, share in split_by_file_group(records, self._sizes[index])
            }
            self._write_bases(index, defaultdict(list, shares).__getitem__)
        if RECORD_INDEX in self._sizes:
            writer = self._location_writer()
            self._note(writer.events, self._reader, slices, KeyEvent.CAME)
            values = writer.values({one.group: one.base_instant for one in slices})
            self._write_bases(RECORD_INDEX, partial(writer.entries, values=values))
            self.doubled = writer.doubled

    def catch_up(self, now: Snapshot) -> None:
        """With the commits that were made meanwhile, by writers that knew of no such index."""
        reader, before = SnapshotReader(now, self._runtime.memory), self._reader.snapshot
        old, new = ({one.group: one for one in some.all_slices()} for some in (before, now))
        changed = {one for one in old.keys() | new.keys() if _paths(old, one) != _paths(new, one)}

        grown = [new[group] for group in changed if group in new]
        added = index_update.measure_slices(
            self._runtime, reader, grown, self._columns, self._ranges
        )
        live = {(one.partition, str(file.name)) for one in new.values() for file in one.files}
        ranges = {file: one for file, one in (self._ranges | added).items() if file in live}
        totals = ranges_by_partition(ranges)
        touched = {partition: totals.get(partition, {}) for partition, _ in changed}
        gone = column_stats_deletes(self._ranges.keys() - live, self._columns)
        for index, records in self._records(added, touched):
            records |= gone if index == COLUMN_STATS else {}
            self._write_logs(
                index,
                encode_index_logs(index, self._time, records, self._sizes[index], self._schema),
            )

        if RECORD_INDEX in self._sizes:
            changed -= _only_updated(before, now)
            writer = self._location_writer()
            self._note(
                writer.events, self._reader, [old[g] for g in changed & old.keys()], KeyEvent.LEFT
            )
            self._note(writer.events, reader, [new[g] for g in changed & new.keys()], KeyEvent.CAME)
            self._write_logs(RECORD_INDEX, writer.logs(self._stored_keys))
            self.doubled = self.doubled or writer.doubled

    def _records(
        self, files: Mapping[PartitionAndName, ValueRanges], partitions: Mapping[str, ValueRanges]
    ) -> Iterator[tuple[str, EncodedRecords]]:
        columns, schema = self._columns, self._schema
        if COLUMN_STATS in self._sizes:
            yield COLUMN_STATS, column_stats_records(files, columns, schema)
        if PARTITION_STATS in self._sizes:
            yield PARTITION_STATS, partition_stats_records(partitions, columns, schema)

    def _location_writer(self) -> RecordIndexEncoder:
        events = KeyEvents(lambda: self._sizes[RECORD_INDEX], self._runtime.memory.step_bytes)
        return RecordIndexEncoder(self._runtime, self._reader, events, self._time, self._schema)

    def _note(
        self, events: KeyEvents, reader: SnapshotReader, slices: list[FileSlice], event: KeyEvent
    ) -> None:
        work = partial(add_slice_keys, events, reader, event=event)
        list(self._runtime.map(work, slices, self._folder, lambda one: one.size))

    def _write_bases(self, index: str, entries: Callable[[int], Iterable[pa.Table]]) -> None:
        def write(number: int) -> WriteStat:
            group, fill = (index, _file_id(index, number)), partial(add_entries, entries(number))
            return write_index_base(self._folder, group, self._time, self._schema, fill)

        for stat in self._runtime.map(write, range(self._sizes[index])):
            self.stats.append(stat)

    def _write_logs(self, index: str, logs: IndexLogs) -> None:
        version, groups = self._reader.config.version, self._groups(index)
        self.stats += write_index_logs(self._folder, version, index, groups, self._time, logs)

    def _groups(self, index: str) -> list[MetadataFileGroup]:
        bases = [stat for stat in self.stats if stat.partition == index][: self._sizes[index]]
        names = (BaseName(stat.file_id, self._time, extension="hfile") for stat in bases)
        return [
            MetadataFileGroup(name.file_id, DataFile(index, name, stat.size), ())
            for name, stat in zip(names, bases, strict=True)
        ]

    def _stored_keys(self, number: int) -> IndexParts:
        (base,) = self._groups(RECORD_INDEX)[number].files
        return [
            part
            for part in read_index_file(self._folder, base).parts
            if isinstance(part, RecordRun)
        ]


def _file_id(index: str, number: int) -> str:
    return f"{_PREFIXES[index]}-{number:04}-0"


def _paths(slices: Mapping[DataGroup, FileSlice], group: DataGroup) -> list[str]:
    return [file.path for file in slices[group].files] if group in slices else []


def _only_updated(before: Snapshot, now: Snapshot) -> set[DataGroup]:
    """File groups that were written meanwhile, and are known to have the same keys as before."""
    earlier, later = before.state.timeline, now.state.timeline
    if any(map(later.is_archived, [max(earlier.commits, default=""), *earlier.pending])):
        return set()
    same: set[DataGroup] = set()
    other: set[DataGroup] = set()
    for instant in (one for time, one in later.commits.items() if time not in earlier.commits):
        commit = now.state.history.commit(instant)
        is_plain = commit.is_ours and commit.replaced is None
        kept = {
            (stat.partition, stat.file_id)
            for stat in commit.stats
            if commit.operation == "COMPACT"
            or (is_plain and not stat.num_inserts and not stat.num_deletes)
        }
        same |= kept
        other |= commit.groups - kept
    return same - other


_STORED_ROW_BYTES = 50
"""On the low side, to guess from a table's size how many keys it has."""


@dataclass(frozen=True)
class _Plan:
    snapshot: Snapshot
    view: MetadataView
    time: str
    sizes: dict[str, int]
    definitions: IndexDefinitions
    columns: StatsColumns

    @property
    def is_anew(self) -> bool:
        return not self.sizes.keys().isdisjoint(self.snapshot.config.metadata_partitions)


def _build_once(context: TableContext, names: Sequence[str], *, as_they_are: bool = False) -> str:
    """Returns its time. `as_they_are` takes even repeated keys, and changes no definition."""
    memory = context.runtime.memory
    with memory.reserve_once(memory.working_bytes):
        with context.lock.held(verify_on_exit=True):
            plan = _plan(context, names, as_they_are)
        schema = choose_payload_schema(plan.view, plan.columns)
        files = IndexBuilder(context, plan.snapshot, plan.sizes, plan.columns, schema, plan.time)
        is_decided = False
        try:
            files.write_bases()
            with context.lock.held():
                now = context.current()
                with context.buffering() as buffer:
                    view = _caught_up(context, plan, files, now)
                    if files.doubled is not None and not as_they_are:
                        raise InvalidRequestError(
                            f'the key "{files.doubled}" is in the table twice, and a record index '
                            "has one place for each key"
                        )
                    _publish(context, plan, files, view, now)
                    if not as_they_are:
                        _define(buffer, plan, now)
                    is_decided = True
                    context.commit_buffered(now)
        finally:
            if not is_decided:
                MetadataFolder(context.storage).delete(stat.path for stat in files.stats)
    return plan.time


def _plan(context: TableContext, names: Sequence[str], as_they_are: bool) -> _Plan:
    state = context.current()
    definitions, schema = IndexDefinitions.load(state.storage, state.config), Snapshot(state).schema
    columns: StatsColumns = {}
    if COLUMN_STATS in names:
        is_chosen = any(map(state.config.text, (STATS_COLUMN_LIST, MAX_STATS_COLUMNS)))
        if not as_they_are and (is_chosen or COLUMN_STATS not in state.config.metadata_partitions):
            definitions = definitions.without(COLUMN_STATS, PARTITION_STATS)
        columns = choose_stats_columns(state.config, definitions, schema, schema)
    with context.buffering():
        ensure_metadata_table(context, drop_unmaintained_indexes(context, state)[0])
        context.commit_buffered(state)

    state = context.current()
    with context.buffering():
        view = context.metadata.settled(state.config, state.timeline, _open(context, state))
        context.commit_buffered(state)
    time = new_instant_time(context, state, after=view.timeline.greatest_time)
    with context.buffering():
        snapshot, view = Snapshot(state), _open(context, state)
        sizes = {name: _num_groups(snapshot, view, name) for name in names}
        context.commit_buffered(state, reserve=time)
    return _Plan(snapshot, view, time, sizes, definitions, columns)


def _num_groups(snapshot: Snapshot, view: MetadataView, index: str) -> int:
    if index in snapshot.config.metadata_partitions:
        with suppress(CorruptError):  # which this build then mends
            return len(list_file_groups(view, index))
    rows = sum(one.size for one in snapshot.all_slices()) // _STORED_ROW_BYTES
    return indexes.choose_file_group_count(snapshot.config, index, rows)


def _open(context: TableContext, state: TableState) -> MetadataView:
    view = context.metadata.open(state.config)
    if view is None:
        raise RetryableConflictError("another writer removed the metadata table")
    for time in state.timeline.pending.keys() & view.timeline.commits.keys():
        raise RetryableConflictError(f"the commit {time} is half done")
    return view


def _caught_up(
    context: TableContext, plan: _Plan, files: IndexBuilder, now: TableState
) -> MetadataView:
    before, view = plan.snapshot.state, _open(context, now)
    if now.config != before.config or Snapshot(now).schema != plan.snapshot.schema:
        raise RetryableConflictError("another writer changed the table's properties or schema")
    # Logs that came to the old index meanwhile would be lost with it.
    has_moved = view.timeline.names != plan.view.timeline.names
    if (has_moved and plan.is_anew) or view.timeline.start > plan.time:
        raise RetryableConflictError("other writers went on while the indexes were being built")
    if now.timeline.commits != before.timeline.commits:
        files.catch_up(Snapshot(now))
    return view


def _publish(
    context: TableContext,
    plan: _Plan,
    files: IndexBuilder,
    view: MetadataView,
    now: TableState,
) -> None:
    ours = {stat.path for stat in files.stats}
    present = {join_path(index, name) for index in plan.sizes for name in view.folder.names(index)}
    if not ours <= present:
        raise RetryableConflictError("another writer removed the files of the index")
    completion = next_completion_time(plan.time, view, timeline_clock(context, now))
    extra = (
        {KEYS_DISTINCT: str(files.doubled is None).lower()} if RECORD_INDEX in plan.sizes else {}
    )
    markers = {join_path(index, PARTITION_MARKER) for index in plan.sizes}
    others = sorted(path for path in present - ours - markers if not path.endswith(".crc"))
    # What is there must be gone before an index is listed, and stay while it is the only one.
    listed = now.config.metadata_partitions
    view.folder.delete(path for path in others if path.partition("/")[0] not in listed)
    for index in plan.sizes:
        write_partition_marker(view.folder, index, plan.time)
    commit_delta(view, plan.time, completion, files.stats, "BULK_INSERT", extra)
    view.folder.delete(path for path in others if path.partition("/")[0] in listed)


def _define(draft: Storage, plan: _Plan, now: TableState) -> None:
    config, definitions = now.config, plan.definitions
    properties = {
        indexes.METADATA_ENABLED: "true",
        **indexes.index_properties(config, plan.sizes, on=True),
    }
    if plan.columns and (config.version > 6 or config.text(DEFINITIONS_PATH)):
        definitions = definitions.with_columns(list(plan.columns))
    if RECORD_INDEX in plan.sizes and config.version > 8:
        definitions = definitions.without(RECORD_INDEX).with_record_index()
    if definitions.entries:
        definitions.store(draft)
        properties[DEFINITIONS_PATH] = definitions.path
    changed = replace(config, properties={**config.properties, **properties})
    names = {*config.metadata_partitions, *plan.sizes}
    if changed != config or names != set(config.metadata_partitions):
        store_partition_list(draft, changed, names)


def _drop_indexes(context: TableContext, names: Collection[str]) -> None:
    """Their definitions and properties go too, or Spark would build them again."""
    with context.lock.held():
        state = context.current()
        listed = [name for name in declared_indexes(state.config) if name in names]
        definitions = IndexDefinitions.load(state.storage, state.config)
        switches = indexes.index_properties(state.config, listed, on=False)
        config = replace(state.config, properties={**state.config.properties, **switches})
        with context.buffering() as buffer:
            if listed:
                context.metadata.drop(config, state.timeline, listed)
            if not definitions.entries.keys().isdisjoint(listed):
                definitions.without(*listed).store(buffer)
            context.commit_buffered(state)


def _remove_unlisted(context: TableContext) -> None:
    """What failed builds left. One that is under way then begins again."""
    folder = MetadataFolder(context.storage)
    if not set(folder.names("")).intersection(INDEXES):
        return
    with context.lock.held():
        state = context.current()
        with context.buffering() as buffer:
            for name in sorted(set(INDEXES) - set(declared_indexes(state.config))):
                MetadataFolder(buffer).delete_folder(name)
            context.commit_buffered(state)


@dataclass(frozen=True)
class IndexResult:
    built: tuple[str, ...]
    dropped: tuple[str, ...]
    indexes: tuple[str, ...]
    """All that the table has now."""


def update_indexes(
    context: TableContext, wanted: Sequence[str] | None, unwanted: Sequence[str]
) -> IndexResult:
    config = context.current().config
    present = declared_indexes(config)
    if wanted is None:
        wanted = [] if unwanted else [COLUMN_STATS, *supported_indexes(config)]
    _check(config, wanted, unwanted)
    gone = {*unwanted, *([PARTITION_STATS] if COLUMN_STATS in unwanted else [])}
    if gone.intersection(wanted):
        raise InvalidRequestError(f"{min(gone.intersection(wanted))} cannot be built and dropped")
    built = [name for name in indexes.with_related_indexes(config, wanted) if name not in gone]
    dropped = [name for name in present if name in gone]
    if dropped:
        run_service(context, lambda context: _drop_indexes(context, dropped))
    if built:
        _build(context, built)
    return IndexResult(
        tuple(built), tuple(dropped), tuple(declared_indexes(context.current().config))
    )


def apply_index_properties(context: TableContext, changed: Collection[str]) -> None:
    if any(name.startswith("hoodie.metadata.") for name in changed):
        wanted, unwanted = indexes.requested_indexes(context.current().config, changed)
        if wanted or unwanted:
            update_indexes(context, wanted, unwanted)


def rebuild_indexes(context: TableContext) -> None:
    """Old files hold erased keys, and bounds outlive their rows, so all is built anew."""
    run_service(context, _remove_unlisted)
    if names := supported_indexes(context.current().config):
        _build(context, names, as_they_are=True)


def _build(context: TableContext, names: Sequence[str], *, as_they_are: bool = False) -> None:
    def attempt(_: Snapshot) -> None:
        _build_once(context, names, as_they_are=as_they_are)

    roll_back_dead_writes(context, context.current())
    with_retries(context, attempt)


def _check(config: TableConfig, wanted: Sequence[str], unwanted: Sequence[str]) -> None:
    known = sorted({*INDEXES, *declared_indexes(config)})
    for name in (*wanted, *unwanted):
        if name not in known:
            hint = did_you_mean(name, known) or f"; there are {', '.join(known)}"
            raise InvalidRequestError(f'no index "{name}"{hint}')
    for name in wanted:
        if name not in INDEXES:
            raise UnsupportedError(f'building the index "{name}"')
    is_new = PARTITION_STATS in wanted and PARTITION_STATS not in config.metadata_partitions
    if is_new and not indexes.supports_partition_stats(config):
        raise InvalidRequestError(
            f"{PARTITION_STATS} needs a partitioned table of version 8 or later"
        )
