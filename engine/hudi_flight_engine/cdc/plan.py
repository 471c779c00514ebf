"""From a request for changes to the two snapshots, and the file groups that may differ."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from hudi_flight_engine.cdc.sides import Group, Side
from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.read.files.rows import RowReader
from hudi_flight_engine.read.merging.merge import check_mergeable
from hudi_flight_engine.read.plan import ReadPlan, ReadRequest, matching_slices, plan_read
from hudi_flight_engine.runtime import Runtime
from hudi_flight_engine.timeline.commits import Commit
from hudi_flight_engine.timeline.instants import RESTORE, State
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.timeline.state import TableState
from hudi_flight_engine.timeline.times import BEGINNING

CHANGE = "_change"


@dataclass(frozen=True)
class ChangesPlan:
    read: ReadPlan
    """Of the snapshot at the window's end."""
    then: Side
    now: Side
    groups: list[Group]
    """Those that the window may have changed."""
    may_split_keys: bool
    """Whether a row may have changed while a duplicate of its key, elsewhere, stayed."""


def plan_changes(state: TableState, request: ReadRequest, runtime: Runtime) -> ChangesPlan:
    read = _plan_end(state, request, runtime)
    now = Side.of(read.reader, read.slices)
    if read.window is None or read.window.start == BEGINNING:
        return ChangesPlan(read, Side(read.reader, {}), now, sorted(now.slices), False)

    start, present = read.window.start, read.reader.snapshot
    horizon = present.horizon
    past = Snapshot(state, replace(horizon, completed=min(start, horizon.completed)))
    _check_not_undone(past, start)
    reader = RowReader(past, runtime.memory, read.reader.schema)
    commits, partitions = read.window.commits(present), read.window.partitions(present)
    by_key = commits is not None and _all_by_key(commits, state.config.global_keys)
    if state.config.global_keys and not by_key:  # a duplicate may be in any partition
        now, partitions = Side.of(read.reader, matching_slices(read.reader, read.predicate)), None
    then = Side.of(reader, matching_slices(reader, read.predicate, partitions=partitions))

    groups = then.slices.keys() | now.slices.keys()
    if commits is not None:
        groups &= {group for one in commits for group in one.groups}
        if all(one.is_service for one in commits) and not state.config.merging.fill:
            groups = {group for group in groups if _may_revive(now, group)}
    past.check_retained(then.among(groups))
    if any(one.logs for one in then.among(groups)):
        check_mergeable(reader)
    return ChangesPlan(read, then, now, sorted(groups), bool(state.config.key) and not by_key)


def _plan_end(state: TableState, request: ReadRequest, runtime: Runtime) -> ReadPlan:
    columns = request.columns
    if columns and not isinstance(columns, str):
        columns = [name for name in columns if name != CHANGE]
    read = plan_read(state, replace(request, columns=columns), runtime)
    if CHANGE in read.columns:
        raise InvalidRequestError(
            f'the table has a column "{CHANGE}" of its own; give columns, and leave it out'
        )
    if read.predicate and read.predicate.reads_clock:
        raise InvalidRequestError(
            "a filter on changes cannot use the current time, since rows would then leave it "
            "with no commit; give a fixed time"
        )
    return read


def _check_not_undone(past: Snapshot, start: str) -> None:
    """Spark's restore deletes commits, and with them all trace of the rows that they wrote."""
    history = past.state.history
    for restore in history.timeline.of_action(RESTORE):
        if restore.requested > start and restore.state is State.COMPLETED:
            undone = history.record(restore).get("instantsToRollback") or ()
            if any(time <= start for time in undone):
                raise past.expired()


def _may_revive(now: Side, group: Group) -> bool:
    """Compaction forgets deletes, so a late row in a later log may come to light.

    Our own writes log no late rows.
    """
    history = now.reader.snapshot.state.history
    logs = (log for one in now.among([group]) for log in one.logs)
    writers = (history.find_commit(time) for log in logs for time in log.writers or ("",))
    return not all(writer and history.commit(writer).is_ours for writer in writers)


def _all_by_key(commits: Sequence[Commit], global_keys: bool) -> bool:
    # With table-wide keys, an overwrite ends the rows of a key in some partitions only.
    writes = (one for one in commits if not one.is_service)
    return all(one.is_by_key and not (global_keys and one.replaced) for one in writes)
