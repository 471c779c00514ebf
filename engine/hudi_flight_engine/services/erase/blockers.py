"""What stands in the way of an erasure, named before anything is changed."""

from collections.abc import Set

from hudi_flight_engine.commit.conflicts import OvertakenError
from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.commit.recovery import is_dead, may_roll_back
from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.timeline.files import FileIndex
from hudi_flight_engine.timeline.instants import CLEAN, COMPACTION
from hudi_flight_engine.timeline.obsolete import paths_seen, saved_paths
from hudi_flight_engine.timeline.snapshot import Horizon, Snapshot
from hudi_flight_engine.timeline.state import TableState
from hudi_flight_engine.write.committer import CompactionPendingError


def check_at_rest(context: TableContext, planned: TableState, *, dry_run: bool) -> None:
    """Called after listing the files, it proves that none of them is still being written."""
    now = context.current()
    if now.timeline.commits != planned.timeline.commits:
        raise OvertakenError("another writer committed while the files were being listed")
    for time, instant in now.timeline.pending.items():
        # A real run finishes or rolls back these itself.
        is_ours_to_end = dry_run and (
            instant.action == COMPACTION
            or (is_dead(context, now, instant) and may_roll_back(context, now, time))
        )
        if instant.action != CLEAN and not is_ours_to_end:
            error = CompactionPendingError if instant.action == COMPACTION else OvertakenError
            raise error(f"the {instant.action} {time} is pending, and may hold copies of the rows")


def check_not_saved(state: TableState, index: FileIndex, paths: Set[str]) -> None:
    if paths.isdisjoint(saved_paths(state, index)):
        return

    def keeps_one(time: str) -> bool:
        return not paths.isdisjoint(paths_seen(index, Snapshot(state, Horizon(requested=time))))

    times = sorted(state.timeline.savepoints)
    named = ", ".join(list(filter(keeps_one, times)) or times)
    raise InvalidRequestError(
        f"a savepoint keeps files that hold these rows; remove it first ({named})"
    )
