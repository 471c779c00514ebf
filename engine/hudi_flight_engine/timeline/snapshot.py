"""A table at one point of its history."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain, takewhile

from hudi_flight_engine.errors import CorruptError, HistoryExpiredError, HudiError
from hudi_flight_engine.runtime.cache import cached_property
from hudi_flight_engine.schema.table_schema import TableSchema
from hudi_flight_engine.timeline.files import FileGroup, FileIndex
from hudi_flight_engine.timeline.history import History
from hudi_flight_engine.timeline.instants import (
    CLEAN,
    REPLACE_COMMIT,
    RESTORE,
    WRITES,
    Instant,
)
from hudi_flight_engine.timeline.plans import clustered_groups
from hudi_flight_engine.timeline.schemas import schema_at
from hudi_flight_engine.timeline.slices import FileSlice, lost_its_past, slice_of
from hudi_flight_engine.timeline.state import TableState
from hudi_flight_engine.timeline.times import BEGINNING

_END = "9" * 17


@dataclass(frozen=True)
class Horizon:
    """Which commits count. The default lets all in."""

    requested: str = _END
    completed: str = _END
    excluded: tuple[str, ...] = ()

    @property
    def until(self) -> str:
        """No commit that was requested later counts."""
        return min(self.requested, self.completed)

    def admits(self, commit: Instant) -> bool:
        return (
            commit.requested <= self.requested
            and commit.effective <= self.completed
            and commit.requested not in self.excluded
        )


class Snapshot:
    def __init__(self, state: TableState, horizon: Horizon | None = None) -> None:
        self.state = state
        self.config = state.config
        self.horizon = horizon or Horizon()
        self._history = state.history
        self._seen = {
            time for time, commit in state.timeline.commits.items() if self.horizon.admits(commit)
        }
        self.is_latest = len(self._seen) == len(state.timeline.commits)
        self._slices = state.latest_slices if self.is_latest else {}

    def sees(self, time: str) -> bool:
        """Whether what was written at this instant time is part of the snapshot."""
        if time in self._seen:
            return True
        if not self.state.timeline.is_archived(time):
            return False
        if self.is_latest:
            return True
        commit = self._history.find_commit(time)
        return self.horizon.admits(commit) if commit else time <= self.horizon.until

    @cached_property
    def latest_schema(self) -> TableSchema:
        return Snapshot(self.state).schema

    @cached_property
    def last_commit(self) -> Instant | None:
        seen = (one for one in self._history.newest_first() if self.horizon.admits(one))
        return next(seen, None)

    @cached_property
    def schema(self) -> TableSchema:
        return schema_at(self.state, self.horizon.admits)

    @cached_property
    def checkpoint(self) -> str:
        """The latest time up to which every commit, present or future, is in the snapshot."""
        commits = self.state.timeline.commits.values()
        limit = min(
            (one.effective for one in commits if not self.sees(one.requested)), default=_END
        )
        if not self._history.has_completion_times:
            limit = min(limit, self._earliest_pending_write())
        for commit in self._history.newest_first():
            if self.horizon.admits(commit) and commit.effective < limit:
                return commit.effective
        return BEGINNING

    def pinned(self) -> Horizon:
        """A horizon that gives these same rows whatever is committed later."""
        last = self.last_commit.effective if self.last_commit else BEGINNING
        return replace(
            self.horizon,
            requested=min(self.horizon.requested, last),
            completed=min(self.horizon.completed, last),
            excluded=tuple(sorted({*self.horizon.excluded, *self.state.timeline.pending})),
        )

    def partitions(self) -> list[str]:
        """Every partition that ever had files; `slices` says what it has now."""
        return sorted(self._files.partitions)

    def slices(self, partition: str) -> list[FileSlice]:
        if partition not in self._slices:
            groups = self._files.partitions.get(partition, {})
            if not self.is_latest and any(lost_its_past(one, self.sees) for one in groups.values()):
                raise self.expired()
            found = (self.slice_of(groups[name]) for name in sorted(groups))
            self._slices[partition] = [one for one in found if one]
        return self._slices[partition]

    def slice_of(self, group: FileGroup) -> FileSlice | None:
        return slice_of(group, self.sees, self.horizon.until, self._history)

    def all_slices(self) -> list[FileSlice]:
        return [one for partition in self.partitions() for one in self.slices(partition)]

    def check_retained(self, slices: Iterable[FileSlice]) -> None:
        """Refuse, before any row is read, a past that the cleaner has reached."""
        if self.is_latest:
            return
        self._check_promised(self._history)
        if self.last_commit is None and self._has_files_of_unknown_commits():
            raise self.expired()

        present: dict[str, set[str]] = {}
        for file in (file for one in slices for file in one.files):
            if file.partition not in present:
                present[file.partition] = set(self.state.storage.names(file.partition))
            if str(file.name) not in present[file.partition]:
                raise self.explain_missing(file.path)

    def explain_missing(self, path: str) -> HudiError:
        """Why a file is gone, judged by this state of the table."""
        latest = Snapshot(self.state)
        in_use = any(file.path == path for one in latest.all_slices() for file in one.files)
        instants = chain(self.state.timeline.instants, self._history.archive.newest_first())
        was_cleaned = any(instant.action in (CLEAN, RESTORE) for instant in instants)
        is_known = any(file.path == path for file in self._files.of(path.rpartition("/")[0]))
        if in_use or (is_known and not was_cleaned):
            return CorruptError(f"{path} is missing, though a completed commit wrote it")
        return self.expired()

    def expired(self, history: History | None = None) -> HistoryExpiredError:
        history = history or self._history
        earliest = history.earliest_retained or max(history.timeline.commits, default=BEGINNING)
        return HistoryExpiredError(
            "the read needs files that were cleaned, rolled back or dropped; "
            f"the earliest usable time is {earliest}"
        )

    @cached_property
    def _files(self) -> FileIndex:
        state, history = self.state, self._history
        if self.is_latest or self._sees_all_archived():
            return state.files
        self._check_promised(history)
        listed = state.list_archived_files()
        self._check_promised(state.history_now())  # a cleaner may have come before the listing
        archived = history.archived_commits()
        if history.earliest_retained or not history.was_cleaned:
            # Later commits name what they superseded, which shows whether it is still there.
            limit = min([self.horizon.until, *self.horizon.excluded])
            archived = takewhile(lambda commit: commit.effective >= limit, archived)
        return state.files_in(listed, archived)

    def _sees_all_archived(self) -> bool:
        timeline = self.state.timeline
        return (
            timeline.start in self._seen
            and self.state.files.since <= self.horizon.completed
            and not any(map(timeline.is_archived, self.horizon.excluded))
        )

    def _check_promised(self, history: History) -> None:
        """The cleaner spares savepoints, and snapshots that see its earliest retained commit."""
        earliest, last = history.earliest_retained, self.last_commit
        if not earliest or last is None or self._is_savepoint(history):
            return
        commit = history.find_commit(earliest)
        sees_it = self.horizon.admits(commit) if commit else last.requested >= earliest
        # Without completion times, a commit that came late is taken to have been there all along.
        came_late = not history.has_completion_times and any(
            time < earliest and history.find_commit(time) for time in self.horizon.excluded
        )
        if came_late or not sees_it:
            raise self.expired(history)

    def _is_savepoint(self, history: History) -> bool:
        """Whether it has just the commits that were requested up to a savepoint."""
        time = max(filter(self.sees, history.timeline.savepoints), default="")
        since = takewhile(lambda commit: commit.effective >= time, history.newest_first())
        return bool(time) and all(
            self.horizon.admits(commit) == (commit.requested <= time) for commit in since
        )

    def _has_files_of_unknown_commits(self) -> bool:
        return any(
            not base.writers and not self._history.find_commit(base.name.instant)
            for groups in self._files.partitions.values()
            for group in groups.values()
            for base in group.bases.values()
        )

    def _earliest_pending_write(self) -> str:
        for time, instant in self.state.timeline.pending.items():
            if instant.action in WRITES and not self._is_clustering(instant):
                return time
        return _END

    def _is_clustering(self, instant: Instant) -> bool:
        if instant.action != REPLACE_COMMIT:
            return False
        return bool(clustered_groups(self._history.request(instant)))
