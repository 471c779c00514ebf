"""Snapshots of several tables that agree: each commit over several is in all of them or in none.

Such a commit becomes visible in one table after another, and a reader also takes its snapshots one
after another. But the commit names its instant in every table, which shows a snapshot that has it
and one that lacks it to disagree.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from itertools import takewhile

from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.errors import BusyError, ConflictError
from hudi_flight_engine.read.plan import ScanSplit
from hudi_flight_engine.read.scan import Scan
from hudi_flight_engine.runtime.threads import run_later
from hudi_flight_engine.table import Table
from hudi_flight_engine.timeline.instants import Instant
from hudi_flight_engine.timeline.snapshot import InstantRange, Snapshot
from hudi_flight_engine.timeline.state import TableState
from hudi_flight_engine.timeline.times import MAX_CLOCK_SKEW, format_time

_FIRST_PAUSE_SECONDS = 0.002
_LONGEST_PAUSE_SECONDS = 0.5
_SECONDS_BEFORE_HELPING = 1
_TIMEOUT_SECONDS = 60

TableFinder = Callable[[str], Table | None]
"""Opens the table that has a name now, if there is one."""


class SnapshotsDisagreeError(ConflictError):
    """A commit over several tables came between two of a reader's snapshots."""

    def __init__(self, table: str) -> None:
        super().__init__(
            f'a transaction changed "{table}" together with a table that had been read before; '
            "try again"
        )


@dataclass(frozen=True)
class ChosenSnapshot:
    """A table's snapshot, in a form that any server can open and compare with others."""

    split: ScanSplit
    links: Mapping[str, str]
    """For each table that it shares commits with: the time of the last of those, in that table."""

    @classmethod
    def of(cls, snapshot: Snapshot, now: datetime) -> ChosenSnapshot:
        state, links = snapshot.state, dict[str, str]()
        for time, instant in state.timeline.commits.items():
            if snapshot.sees(time):
                links |= state.history.commit(instant).linked_commits
        return cls(ScanSplit.whole(snapshot, now), links)

    def lacks(self, time: str) -> bool:
        """Whether it lacks a commit of this time, if the table has one."""
        instants = self.split.instant_range
        return time > instants.requested or time in instants.excluded


class SnapshotSet:
    """The snapshots that one query or transaction has chosen, by table."""

    def __init__(self, find_table: TableFinder, chosen: Mapping[str, ChosenSnapshot]) -> None:
        self._find_table = find_table
        self._chosen = dict(chosen)

    def add(self, name: str, scan: Scan) -> None:
        """Add a query's scan, or raise `SnapshotsDisagreeError` if it must plan them all anew.

        Before that, it waits for the commit that they disagree on to be complete. It compares the
        tables as they were when the scans were planned, which also holds for time travel.
        """
        snapshot = Snapshot(scan.plan.snapshot.state)
        if missing := self._find_missing(name, snapshot):
            self._await_commits(name, missing)
            raise SnapshotsDisagreeError(name)
        for _, other, time in self._find_too_new(snapshot):
            self._await_commits(other, [time])
            raise SnapshotsDisagreeError(name)
        self._chosen[name] = ChosenSnapshot.of(snapshot, scan.plan.now)

    def choose(self, name: str, context: TableContext) -> Snapshot:
        """Choose the latest snapshot that agrees with the others, which cannot change any more."""
        snapshot = Snapshot(context.current())
        if missing := self._find_missing(name, snapshot):
            snapshot = Snapshot(await_commits(context, missing))
        if too_new := [commit for commit, _, _ in self._find_too_new(snapshot)]:
            snapshot = _snapshot_before(snapshot.state, too_new[-1])
            if self._find_missing(name, snapshot):
                raise ConflictError(
                    f'no state of "{name}" agrees with all that the transaction has read, since '
                    "other transactions have changed them together; roll back, and run it again"
                )
        return snapshot

    def _find_missing(self, name: str, snapshot: Snapshot) -> list[str]:
        """Find the commits of a table that another snapshot has, and this one lacks."""
        times = {one.links[name] for one in self._chosen.values() if name in one.links}
        return [time for time in times if not snapshot.sees(time) and _has(snapshot.state, time)]

    def _find_too_new(self, snapshot: Snapshot) -> Iterator[tuple[Instant, str, str]]:
        """Yield the commits that another snapshot lacks, newest first, with its table and time."""
        if not self._chosen:
            return
        states: dict[str, TableState | None] = {}
        for commit in self._list_recent_commits(snapshot.state):
            for other, time in snapshot.state.history.commit(commit).linked_commits.items():
                if other in self._chosen and self._chosen[other].lacks(time):
                    if other not in states:
                        table = self._find_table(other)
                        states[other] = table.writers.context.current() if table else None
                    # The name may have passed to another table since that commit.
                    if (state := states[other]) and _has(state, time):
                        yield commit, other, time

    def _list_recent_commits(self, state: TableState) -> list[Instant]:
        """List the active commits, and any that were made and archived since the first snapshot."""
        began = min(one.split.now for one in self._chosen.values())
        since = format_time(state.zone.wall_time(began - MAX_CLOCK_SKEW))
        commits = state.timeline.commits_newest_first
        if state.timeline.start <= since:
            return commits
        archived = state.history.archived_commits()
        return [*commits, *takewhile(lambda commit: commit.effective >= since, archived)]

    def _await_commits(self, name: str, times: list[str]) -> None:
        if table := self._find_table(name):
            await_commits(table.writers.context, times)


def await_commits(context: TableContext, times: list[str]) -> TableState:
    """Wait until commits that are decided are no longer pending, and return the state then.

    That takes moments, unless their server has died. Whoever takes the lock then applies them.
    """

    def take_lock() -> None:
        with context.lock.held():
            pass

    pause, waited = _FIRST_PAUSE_SECONDS, 0.0
    while not (state := context.current()).timeline.pending.keys().isdisjoint(times):
        if waited > _TIMEOUT_SECONDS:
            raise BusyError("a commit over several tables has not reached them all; try again")
        if waited <= _SECONDS_BEFORE_HELPING < waited + pause:
            # On another thread, since this one may hold a lock that comes later in the order.
            run_later(0, take_lock, "finishing a commit over several tables")
        context.runtime.sleep(pause)
        waited, pause = waited + pause, min(2 * pause, _LONGEST_PAUSE_SECONDS)
    return state


def _has(state: TableState, time: str) -> bool:
    return time in state.timeline.pending or state.history.find_commit(time) is not None


def _snapshot_before(state: TableState, commit: Instant) -> Snapshot:
    """Return the table as it was just before a commit took effect."""
    time = commit.effective
    unfinished = takewhile(lambda one: one.effective >= time, state.history.newest_first(time))
    excluded = tuple(one.requested for one in unfinished)
    return Snapshot(state, InstantRange(completed=time, excluded=excluded))
