"""One attempt at building indexes. The lock is held only to begin and to publish."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from hudi_flight_engine.commit.conflicts import RetryableConflictError
from hudi_flight_engine.commit.context import TableContext, new_instant_time, timeline_clock
from hudi_flight_engine.commit.indexing.readiness import with_metadata_table, with_stale_dropped
from hudi_flight_engine.errors import CorruptError, InvalidRequestError
from hudi_flight_engine.format.file_names import PARTITION_MARKER
from hudi_flight_engine.metadata import wishes
from hudi_flight_engine.metadata.definitions import PATH_PROPERTY, Definitions
from hudi_flight_engine.metadata.folder import MetadataFolder
from hudi_flight_engine.metadata.indexes import record_schema
from hudi_flight_engine.metadata.instants import commit_delta, completion_after
from hudi_flight_engine.metadata.keys import COLUMN_STATS, PARTITION_STATS, RECORD_INDEX
from hudi_flight_engine.metadata.lookup.groups import file_groups
from hudi_flight_engine.metadata.lookup.proof import DISTINCT
from hudi_flight_engine.metadata.partitions import list_partitions, mark_partition
from hudi_flight_engine.metadata.statistics.columns import (
    COLUMN_LIST,
    MOST_COLUMNS,
    Columns,
    indexed_columns,
)
from hudi_flight_engine.metadata.view import View
from hudi_flight_engine.services.index.contents import IndexFiles
from hudi_flight_engine.storage.base import Storage, join_path
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.timeline.state import TableState

_STORED_ROW_BYTES = 50
"""On the low side, to guess from a table's size how many keys it has."""


@dataclass(frozen=True)
class _Plan:
    snapshot: Snapshot
    view: View
    time: str
    sizes: dict[str, int]
    definitions: Definitions
    columns: Columns

    @property
    def is_anew(self) -> bool:
        return not self.sizes.keys().isdisjoint(self.snapshot.config.metadata_partitions)


def build(context: TableContext, names: Sequence[str], *, as_they_are: bool = False) -> str:
    """Returns its time. `as_they_are` takes even repeated keys, and changes no definition."""
    memory = context.runtime.memory
    with memory.reserve_once(memory.working_bytes):
        with context.lock.held(verify_on_exit=True):
            plan = _plan(context, names, as_they_are)
        schema = record_schema(plan.view, plan.columns)
        files = IndexFiles(context, plan.snapshot, plan.sizes, plan.columns, schema, plan.time)
        is_decided = False
        try:
            files.write_bases()
            with context.lock.held():
                now = context.current()
                with context.deciding(now) as draft:
                    view = _caught_up(context, plan, files, now)
                    if files.doubled is not None and not as_they_are:
                        raise InvalidRequestError(
                            f'the key "{files.doubled}" is in the table twice, and a record index '
                            "has one place for each key"
                        )
                    _publish(context, plan, files, view, now)
                    if not as_they_are:
                        _define(draft, plan, now)
                    is_decided = True
        finally:
            if not is_decided:
                MetadataFolder(context.storage).delete(stat.path for stat in files.stats)
    return plan.time


def _plan(context: TableContext, names: Sequence[str], as_they_are: bool) -> _Plan:
    state = context.current()
    definitions, schema = Definitions.load(state.storage, state.config), Snapshot(state).schema
    columns: Columns = {}
    if COLUMN_STATS in names:
        is_chosen = any(map(state.config.text, (COLUMN_LIST, MOST_COLUMNS)))
        if not as_they_are and (is_chosen or COLUMN_STATS not in state.config.metadata_partitions):
            definitions = definitions.without(COLUMN_STATS, PARTITION_STATS)
        columns = indexed_columns(state.config, definitions, schema, schema)
    with context.deciding(state):
        with_metadata_table(context, with_stale_dropped(context, state)[0])

    state = context.current()
    with context.deciding(state):
        view = context.metadata.settled(state.config, state.timeline, _open(context, state))
    time = new_instant_time(context, state, after=view.timeline.greatest_time)
    with context.deciding(state, reserve=time):
        snapshot, view = Snapshot(state), _open(context, state)
        sizes = {name: _num_groups(snapshot, view, name) for name in names}
    return _Plan(snapshot, view, time, sizes, definitions, columns)


def _num_groups(snapshot: Snapshot, view: View, index: str) -> int:
    if index in snapshot.config.metadata_partitions:
        with suppress(CorruptError):  # which this build then mends
            return len(file_groups(view, index))
    rows = sum(one.size for one in snapshot.all_slices()) // _STORED_ROW_BYTES
    return wishes.num_groups(snapshot.config, index, rows)


def _open(context: TableContext, state: TableState) -> View:
    view = context.metadata.open(state.config)
    if view is None:
        raise RetryableConflictError("another writer removed the metadata table")
    for time in state.timeline.pending.keys() & view.timeline.commits.keys():
        raise RetryableConflictError(f"the commit {time} is half done")
    return view


def _caught_up(context: TableContext, plan: _Plan, files: IndexFiles, now: TableState) -> View:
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
    files: IndexFiles,
    view: View,
    now: TableState,
) -> None:
    ours = {stat.path for stat in files.stats}
    present = {join_path(index, name) for index in plan.sizes for name in view.folder.names(index)}
    if not ours <= present:
        raise RetryableConflictError("another writer removed the files of the index")
    completion = completion_after(plan.time, view, timeline_clock(context, now))
    extra = {DISTINCT: str(files.doubled is None).lower()} if RECORD_INDEX in plan.sizes else {}
    markers = {join_path(index, PARTITION_MARKER) for index in plan.sizes}
    others = sorted(path for path in present - ours - markers if not path.endswith(".crc"))
    # What is there must be gone before an index is listed, and stay while it is the only one.
    listed = now.config.metadata_partitions
    view.folder.delete(path for path in others if path.partition("/")[0] not in listed)
    for index in plan.sizes:
        mark_partition(view.folder, index, plan.time)
    commit_delta(view, plan.time, completion, files.stats, "BULK_INSERT", extra)
    view.folder.delete(path for path in others if path.partition("/")[0] in listed)


def _define(draft: Storage, plan: _Plan, now: TableState) -> None:
    config, definitions = now.config, plan.definitions
    properties = {wishes.ENABLE: "true", **wishes.switches(config, plan.sizes, on=True)}
    if plan.columns and (config.version > 6 or config.text(PATH_PROPERTY)):
        definitions = definitions.with_columns(list(plan.columns))
    if RECORD_INDEX in plan.sizes and config.version > 8:
        definitions = definitions.without(RECORD_INDEX).with_record_index()
    if definitions.entries:
        definitions.store(draft)
        properties[PATH_PROPERTY] = definitions.path
    changed = replace(config, properties={**config.properties, **properties})
    names = {*config.metadata_partitions, *plan.sizes}
    if changed != config or names != set(config.metadata_partitions):
        list_partitions(draft, changed, names)
