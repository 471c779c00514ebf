"""Building and dropping the indexes of the metadata table.

That happens on request, when a table's properties change, and after an erasure. A build reserves a
time under the lock, and writes base files for one snapshot without it. It then takes the lock
again, adds logs for what was committed meanwhile, and commits.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa

from hudi_flight_engine.commit.conflicts import RetryableConflictError
from hudi_flight_engine.commit.context import TableContext, new_instant_time, timeline_clock
from hudi_flight_engine.commit.index_update import (
    RecordIndexEncoder,
    add_slice_keys,
    measure_slices,
)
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
from hudi_flight_engine.metadata.column_stats import (
    MAX_STATS_COLUMNS,
    STATS_COLUMN_LIST,
    PartitionAndName,
    StatsColumns,
    choose_stats_columns,
    column_stats_deletes,
    column_stats_records,
    partition_stats_records,
    ranges_by_partition,
)
from hudi_flight_engine.metadata.indexes import (
    METADATA_ENABLED,
    choose_file_group_count,
    choose_payload_schema,
    index_properties,
    requested_indexes,
    supports_partition_stats,
    with_related_indexes,
)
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
from hudi_flight_engine.read.snapshot_reader import SnapshotReader
from hudi_flight_engine.storage.base import Storage, join_path
from hudi_flight_engine.timeline.commit_metadata import WriteStat
from hudi_flight_engine.timeline.file_system_view import DataFile, FileGroupId, FileSlice
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.timeline.state import TableState
from hudi_flight_engine.write.recovery import run_service, with_retries

_FILE_ID_PREFIXES = {
    COLUMN_STATS: "col-stats",
    PARTITION_STATS: "partition-stats",
    RECORD_INDEX: "record-index",
}
_STORED_ROW_BYTES = 50
"""A low estimate of a row's size, for guessing from a table's size how many keys it has."""


@dataclass(frozen=True)
class IndexResult:
    """What `Table.index` did."""

    built: tuple[str, ...]
    dropped: tuple[str, ...]
    indexes: tuple[str, ...]
    """All the indexes that the table has now."""


def update_indexes(
    context: TableContext, wanted: Sequence[str] | None, unwanted: Sequence[str]
) -> IndexResult:
    """Drop the `unwanted` indexes, and build the `wanted` ones, or rebuild them if they exist.

    If neither is given, it builds the statistics and rebuilds the indexes that the table has.
    """
    config = context.current().config
    present = declared_indexes(config)
    if wanted is None:
        wanted = [] if unwanted else [COLUMN_STATS, *supported_indexes(config)]
    _check_names(config, wanted, unwanted)
    gone = {*unwanted, *([PARTITION_STATS] if COLUMN_STATS in unwanted else [])}
    if gone.intersection(wanted):
        raise InvalidRequestError(f"{min(gone.intersection(wanted))} cannot be built and dropped")
    built = [name for name in with_related_indexes(config, wanted) if name not in gone]
    dropped = [name for name in present if name in gone]
    if dropped:
        run_service(context, lambda context: _drop_indexes(context, dropped))
    if built:
        _build(context, built)
    return IndexResult(
        tuple(built), tuple(dropped), tuple(declared_indexes(context.current().config))
    )


def _check_names(config: TableConfig, wanted: Sequence[str], unwanted: Sequence[str]) -> None:
    known = sorted({*INDEXES, *declared_indexes(config)})
    for name in (*wanted, *unwanted):
        if name not in known:
            hint = did_you_mean(name, known) or f"; there are {', '.join(known)}"
            raise InvalidRequestError(f'no index "{name}"{hint}')
    for name in wanted:
        if name not in INDEXES:
            raise UnsupportedError(f'the index "{name}" cannot be built here; build it with Spark')
    is_new = PARTITION_STATS in wanted and PARTITION_STATS not in config.metadata_partitions
    if is_new and not supports_partition_stats(config):
        raise InvalidRequestError(
            f"{PARTITION_STATS} needs a partitioned table of version 8 or later"
        )


def apply_index_properties(context: TableContext, changed: Collection[str]) -> None:
    """Build and drop the indexes that the `changed` properties turn on and off."""
    if any(name.startswith("hoodie.metadata.") for name in changed):
        wanted, unwanted = requested_indexes(context.current().config, changed)
        if wanted or unwanted:
            update_indexes(context, wanted, unwanted)


def rebuild_indexes(context: TableContext) -> None:
    """Rebuild every index after an erasure. Old files hold erased keys, and bounds outlive rows."""
    run_service(context, _delete_undeclared)
    if names := supported_indexes(context.current().config):
        _build(context, names, after_erasure=True)


def _drop_indexes(context: TableContext, names: Collection[str]) -> None:
    """Drop indexes. Their definitions and properties go too, or Spark would rebuild them."""
    with context.lock.held():
        state = context.current()
        listed = [name for name in declared_indexes(state.config) if name in names]
        definitions = IndexDefinitions.load(state.storage, state.config)
        properties = index_properties(state.config, listed, on=False)
        config = replace(state.config, properties={**state.config.properties, **properties})
        with context.buffering() as buffer:
            if listed:
                context.metadata.drop(config, state.timeline, listed)
            if not definitions.entries.keys().isdisjoint(listed):
                definitions.without(*listed).store(buffer)
            context.commit_buffered(state)


def _delete_undeclared(context: TableContext) -> None:
    """Delete what failed builds left. A build that is under way then starts again."""
    folder = MetadataFolder(context.storage)
    if not set(folder.names("")).intersection(INDEXES):
        return
    with context.lock.held():
        state = context.current()
        with context.buffering() as buffer:
            for name in sorted(set(INDEXES) - set(declared_indexes(state.config))):
                MetadataFolder(buffer).delete_folder(name)
            context.commit_buffered(state)


# Building


def _build(context: TableContext, names: Sequence[str], *, after_erasure: bool = False) -> None:
    def attempt(_: Snapshot) -> None:
        _build_once(context, names, after_erasure=after_erasure)

    roll_back_dead_writes(context, context.current())
    with_retries(context, attempt)


def _build_once(context: TableContext, names: Sequence[str], *, after_erasure: bool) -> None:
    """Make one attempt at building indexes.

    After an erasure, it accepts even duplicate keys and changes no definition.
    """
    memory = context.runtime.memory
    with memory.reserve_once(memory.working_bytes):
        with context.lock.held(verify_on_exit=True):
            plan = _plan_build(context, names, after_erasure)
        schema = choose_payload_schema(plan.view, plan.columns)
        builder = IndexBuilder(
            context, plan.snapshot, plan.group_counts, plan.columns, schema, plan.time
        )
        may_be_committed = False
        try:
            builder.write_bases()
            with context.lock.held():
                now = context.current()
                with context.buffering() as buffer:
                    view = _catch_up(context, plan, builder, now)
                    if builder.duplicate_key is not None and not after_erasure:
                        raise InvalidRequestError(
                            f'the key "{builder.duplicate_key}" is in the table twice, and a '
                            "record index has one place for each key"
                        )
                    _commit_files(context, plan, builder, view, now)
                    if not after_erasure:
                        _declare_indexes(buffer, plan, now)
                    may_be_committed = True
                    context.commit_buffered(now)
        finally:
            if not may_be_committed:
                MetadataFolder(context.storage).delete(stat.path for stat in builder.stats)


@dataclass(frozen=True)
class _BuildPlan:
    """A build that has its time, and has written nothing yet."""

    snapshot: Snapshot
    view: MetadataView
    time: str
    group_counts: dict[str, int]
    """The indexes to build, and the number of file groups of each."""
    definitions: IndexDefinitions
    columns: StatsColumns

    @property
    def is_rebuild(self) -> bool:
        return not self.group_counts.keys().isdisjoint(self.snapshot.config.metadata_partitions)


def _plan_build(context: TableContext, names: Sequence[str], after_erasure: bool) -> _BuildPlan:
    """Make the metadata table ready, and reserve the build's time. Needs the lock."""
    state = context.current()
    definitions, schema = IndexDefinitions.load(state.storage, state.config), Snapshot(state).schema
    columns: StatsColumns = {}
    if COLUMN_STATS in names:
        # A rebuild keeps the columns that it had, unless properties choose them.
        is_chosen = any(map(state.config.text, (STATS_COLUMN_LIST, MAX_STATS_COLUMNS)))
        is_new = COLUMN_STATS not in state.config.metadata_partitions
        if not after_erasure and (is_chosen or is_new):
            definitions = definitions.without(COLUMN_STATS, PARTITION_STATS)
        columns = choose_stats_columns(state.config, definitions, schema, schema)
    with context.buffering():
        ensure_metadata_table(context, drop_unmaintained_indexes(context, state)[0])
        context.commit_buffered(state)

    state = context.current()
    with context.buffering():
        view = context.metadata.resolve_compactions(
            state.config, state.timeline, _open_view(context, state)
        )
        context.commit_buffered(state)
    time = new_instant_time(context, state, after=view.timeline.greatest_time)
    with context.buffering():
        snapshot, view = Snapshot(state), _open_view(context, state)
        group_counts = {name: _count_file_groups(snapshot, view, name) for name in names}
        context.commit_buffered(state, reserve=time)
    return _BuildPlan(snapshot, view, time, group_counts, definitions, columns)


def _count_file_groups(snapshot: Snapshot, view: MetadataView, index: str) -> int:
    if index in snapshot.config.metadata_partitions:
        with suppress(CorruptError):  # which this build then repairs
            return len(list_file_groups(view, index))
    rows = sum(one.size for one in snapshot.all_slices()) // _STORED_ROW_BYTES
    return choose_file_group_count(snapshot.config, index, rows)


def _open_view(context: TableContext, state: TableState) -> MetadataView:
    view = context.metadata.open(state.config)
    if view is None:
        raise RetryableConflictError("another writer removed the metadata table")
    for time in state.timeline.pending.keys() & view.timeline.commits.keys():
        raise RetryableConflictError(f"the commit {time} is half done")
    return view


def _catch_up(
    context: TableContext, plan: _BuildPlan, builder: IndexBuilder, now: TableState
) -> MetadataView:
    """Add what was committed during the build, or start again if that cannot be done."""
    before, view = plan.snapshot.state, _open_view(context, now)
    if now.config != before.config or Snapshot(now).schema != plan.snapshot.schema:
        raise RetryableConflictError("another writer changed the table's properties or schema")
    # Logs that came to the old index meanwhile would be lost with it.
    has_new_instants = view.timeline.names != plan.view.timeline.names
    if (has_new_instants and plan.is_rebuild) or view.timeline.start > plan.time:
        raise RetryableConflictError("other writers went on while the indexes were being built")
    if now.timeline.commits != before.timeline.commits:
        builder.catch_up(Snapshot(now))
    return view


def _commit_files(
    context: TableContext,
    plan: _BuildPlan,
    builder: IndexBuilder,
    view: MetadataView,
    now: TableState,
) -> None:
    """Commit the new files in the metadata table, and delete those that they replace."""
    ours = {stat.path for stat in builder.stats}
    present = {
        join_path(index, name) for index in plan.group_counts for name in view.folder.names(index)
    }
    if not ours <= present:
        raise RetryableConflictError("another writer removed the files of the index")
    completion = next_completion_time(plan.time, view, timeline_clock(context, now))
    extra = {}
    if RECORD_INDEX in plan.group_counts:
        extra[KEYS_DISTINCT] = "true" if builder.duplicate_key is None else "false"
    markers = {join_path(index, PARTITION_MARKER) for index in plan.group_counts}
    others = sorted(path for path in present - ours - markers if not path.endswith(".crc"))
    # Leftovers go before a new index is declared. An old index stays until the new one commits.
    listed = now.config.metadata_partitions
    view.folder.delete(path for path in others if path.partition("/")[0] not in listed)
    for index in plan.group_counts:
        write_partition_marker(view.folder, index, plan.time)
    commit_delta(view, plan.time, completion, builder.stats, "BULK_INSERT", extra)
    view.folder.delete(path for path in others if path.partition("/")[0] in listed)


def _declare_indexes(buffer: Storage, plan: _BuildPlan, now: TableState) -> None:
    """Record the new indexes in the table's properties and index definitions."""
    config, definitions = now.config, plan.definitions
    properties = {METADATA_ENABLED: "true", **index_properties(config, plan.group_counts, on=True)}
    if plan.columns and (config.version > 6 or config.text(DEFINITIONS_PATH)):
        definitions = definitions.with_columns(list(plan.columns))
    if RECORD_INDEX in plan.group_counts and config.version > 8:
        definitions = definitions.without(RECORD_INDEX).with_record_index()
    if definitions.entries:
        definitions.store(buffer)
        properties[DEFINITIONS_PATH] = definitions.path
    changed = replace(config, properties={**config.properties, **properties})
    names = {*config.metadata_partitions, *plan.group_counts}
    if changed != config or names != set(config.metadata_partitions):
        store_partition_list(buffer, changed, names)


class IndexBuilder:
    """Writes the files of new indexes: base files for one snapshot, and logs for later commits.

    None of them counts before the metadata table has a commit with their time.
    """

    def __init__(
        self,
        context: TableContext,
        snapshot: Snapshot,
        group_counts: Mapping[str, int],
        columns: StatsColumns,
        schema: str,
        time: str,
    ) -> None:
        """`group_counts` names the indexes, and gives each its number of file groups."""
        self.stats: list[WriteStat] = []
        self.duplicate_key: str | None = None
        """A key that is in the table twice."""
        self._runtime = context.runtime
        self._folder = MetadataFolder(context.storage)
        self._reader = SnapshotReader(snapshot, context.runtime.memory)
        self._group_counts = group_counts
        self._columns = columns
        self._schema = schema
        self._time = time
        self._ranges: dict[PartitionAndName, ValueRanges] = {}

    def write_bases(self) -> None:
        """Read the snapshot, and write a base file for each file group of each index."""
        slices = self._reader.snapshot.all_slices()
        self._ranges = measure_slices(self._runtime, self._reader, slices, self._columns)
        for index, records in self._stats_records(self._ranges, ranges_by_partition(self._ranges)):
            by_group = {
                number: [entries]
                for number, entries in split_by_file_group(records, self._group_counts[index])
            }
            self._write_bases(index, defaultdict(list, by_group).__getitem__)
        if RECORD_INDEX in self._group_counts:
            encoder = self._new_encoder()
            self._add_keys(encoder.events, self._reader, slices, KeyEvent.ADDED)
            locations = encoder.encode_locations({one.group: one.base_instant for one in slices})
            self._write_bases(RECORD_INDEX, partial(encoder.entries, locations=locations))
            self.duplicate_key = encoder.duplicate_key

    def catch_up(self, now: Snapshot) -> None:
        """Write logs for the commits since the snapshot, whose writers knew of no such index."""
        reader, before = SnapshotReader(now, self._runtime.memory), self._reader.snapshot
        old = {one.group: one for one in before.all_slices()}
        new = {one.group: one for one in now.all_slices()}
        groups = old.keys() | new.keys()
        changed = {group for group in groups if _file_paths(old, group) != _file_paths(new, group)}
        self._catch_up_statistics(reader, new, changed)

        if RECORD_INDEX in self._group_counts:
            changed -= _groups_with_same_keys(before, now)
            encoder = self._new_encoder()
            old_slices = [old[group] for group in changed & old.keys()]
            new_slices = [new[group] for group in changed & new.keys()]
            self._add_keys(encoder.events, self._reader, old_slices, KeyEvent.REMOVED)
            self._add_keys(encoder.events, reader, new_slices, KeyEvent.ADDED)
            self._write_logs(RECORD_INDEX, encoder.encode_logs(self._record_index_parts))
            self.duplicate_key = self.duplicate_key or encoder.duplicate_key

    def _catch_up_statistics(
        self,
        reader: SnapshotReader,
        slices: Mapping[FileGroupId, FileSlice],
        changed: Collection[FileGroupId],
    ) -> None:
        grown = [slices[group] for group in changed if group in slices]
        added = measure_slices(self._runtime, reader, grown, self._columns, self._ranges)
        live = {(one.partition, str(file.name)) for one in slices.values() for file in one.files}
        ranges = {file: one for file, one in (self._ranges | added).items() if file in live}
        totals = ranges_by_partition(ranges)
        touched = {partition: totals.get(partition, {}) for partition, _ in changed}
        for index, records in self._stats_records(added, touched):
            if index == COLUMN_STATS:
                records |= column_stats_deletes(self._ranges.keys() - live, self._columns)
            count = self._group_counts[index]
            logs = encode_index_logs(index, self._time, records, count, self._schema)
            self._write_logs(index, logs)

    def _stats_records(
        self, files: Mapping[PartitionAndName, ValueRanges], partitions: Mapping[str, ValueRanges]
    ) -> Iterator[tuple[str, EncodedRecords]]:
        columns, schema = self._columns, self._schema
        if COLUMN_STATS in self._group_counts:
            yield COLUMN_STATS, column_stats_records(files, columns, schema)
        if PARTITION_STATS in self._group_counts:
            yield PARTITION_STATS, partition_stats_records(partitions, columns, schema)

    def _new_encoder(self) -> RecordIndexEncoder:
        events = KeyEvents(
            lambda: self._group_counts[RECORD_INDEX], self._runtime.memory.step_bytes
        )
        return RecordIndexEncoder(self._runtime, self._reader, events, self._time, self._schema)

    def _add_keys(
        self, events: KeyEvents, reader: SnapshotReader, slices: list[FileSlice], event: KeyEvent
    ) -> None:
        work = partial(add_slice_keys, events, reader, event=event)
        list(self._runtime.map(work, slices, self._folder, lambda one: one.size))

    def _write_bases(self, index: str, entries: Callable[[int], Iterable[pa.Table]]) -> None:
        """Write each file group's base file. `entries` gives a group's, by its number."""

        def write(number: int) -> WriteStat:
            file_id, fill = _file_id(index, number), partial(add_entries, entries(number))
            return write_index_base(self._folder, index, file_id, self._time, self._schema, fill)

        for stat in self._runtime.map(write, range(self._group_counts[index])):
            self.stats.append(stat)

    def _write_logs(self, index: str, logs: IndexLogs) -> None:
        version, groups = self._reader.config.version, self._groups(index)
        self.stats += write_index_logs(self._folder, version, index, groups, self._time, logs)

    def _groups(self, index: str) -> list[MetadataFileGroup]:
        """Return the index's file groups, with the base files that were written first."""
        written = [stat for stat in self.stats if stat.partition == index]
        groups = []
        for stat in written[: self._group_counts[index]]:
            name = BaseName(stat.file_id, self._time, extension="hfile")
            groups.append(MetadataFileGroup(stat.file_id, DataFile(index, name, stat.size), ()))
        return groups

    def _record_index_parts(self, number: int) -> IndexParts:
        (base,) = self._groups(RECORD_INDEX)[number].files
        return [
            part
            for part in read_index_file(self._folder, base).parts
            if isinstance(part, RecordRun)
        ]


def _file_id(index: str, number: int) -> str:
    return f"{_FILE_ID_PREFIXES[index]}-{number:04}-0"


def _file_paths(slices: Mapping[FileGroupId, FileSlice], group: FileGroupId) -> list[str]:
    return [file.path for file in slices[group].files] if group in slices else []


def _groups_with_same_keys(before: Snapshot, now: Snapshot) -> set[FileGroupId]:
    """Return the file groups that were written meanwhile, but neither gained nor lost a key."""
    earlier, later = before.state.timeline, now.state.timeline
    if any(map(later.is_archived, [max(earlier.commits, default=""), *earlier.pending])):
        return set()
    same: set[FileGroupId] = set()
    other: set[FileGroupId] = set()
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
