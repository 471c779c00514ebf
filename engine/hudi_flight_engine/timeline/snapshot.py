"""A snapshot: a table's file slices and schema as a chosen set of commits left them.

The latest snapshot has every commit. Time travel, the end of an incremental window and a pinned
ticket are just other sets, each given by an `InstantRange`. `TimeTravel` chooses the set for a time
that a user gives.

Either time of a commit, requested or completion, means that commit. Any other time is a moment, and
means the commits that had been made by then. Those are the ones dated up to it, unless a wrong
clock dated some ahead, or we held some back: dated them early, so as not to hide the commits of a
writer whose time zone we do not know.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from itertools import chain, pairwise, takewhile

import pyarrow as pa

from hudi_flight_engine.config.table_config import ATTRIBUTES_COPY
from hudi_flight_engine.errors import (
    CorruptError,
    HistoryExpiredError,
    HudiError,
    InvalidRequestError,
)
from hudi_flight_engine.runtime.cache import cached_property
from hudi_flight_engine.runtime.threads import concurrent_map
from hudi_flight_engine.schema.attributes_copy import with_copied_attributes
from hudi_flight_engine.schema.table_schema import TableSchema
from hudi_flight_engine.storage.base import Storage, join_path
from hudi_flight_engine.storage.cached import disk_cache_of
from hudi_flight_engine.timeline.commit_metadata import SCHEMA_WITH_IDS, CommitMetadata
from hudi_flight_engine.timeline.extended_history import DataFileReader, ExtendedHistory, moved_path
from hudi_flight_engine.timeline.file_manifests import FileManifest, replay_files
from hudi_flight_engine.timeline.file_system_view import (
    FileGroup,
    FileSlice,
    FileSystemView,
    build_slice,
    has_lost_past_files,
    merge_file_listings,
)
from hudi_flight_engine.timeline.history import TableHistory
from hudi_flight_engine.timeline.instants import (
    CLEAN,
    COMMIT_ACTIONS,
    END_OF_TIME,
    REPLACE_COMMIT,
    RESTORE,
    SCHEMA_COMMIT,
    Instant,
    InstantState,
    parse_instant,
)
from hudi_flight_engine.timeline.plans import clustered_groups
from hudi_flight_engine.timeline.state import SCHEMA_FOLDER, TableState
from hudi_flight_engine.timeline.table_properties import load_config, store_config
from hudi_flight_engine.timeline.times import (
    BEGINNING,
    MAX_CLOCK_SKEW,
    TimeLike,
    format_time,
    is_instant_time,
    parse_time,
    wall_time,
)

CREATE_SCHEMA = "hoodie.table.create.schema"

_SCHEMA_ON_READ = "hoodie.schema.on.read.enable"
_NO_COLUMNS = json.dumps({"type": "record", "name": "empty", "fields": []})

MADE_AT = "hudi.flight.made.at"
"""The key in a commit's extra metadata for when it was made, if its instant time differs."""


@dataclass(frozen=True)
class InstantRange:
    """A set of commits: those requested and completed by two times. The default has them all."""

    requested: str = END_OF_TIME
    completed: str = END_OF_TIME
    excluded: tuple[str, ...] = ()
    """The requested times of commits that are left out nevertheless."""

    @property
    def until(self) -> str:
        """A time after which no commit in the range was requested."""
        return min(self.requested, self.completed)

    def includes(self, commit: Instant) -> bool:
        return (
            commit.requested <= self.requested
            and commit.effective <= self.completed
            and commit.requested not in self.excluded
        )


class Snapshot:
    """A table as the commits in an `InstantRange` left it; by default, as it is now.

    It is cheap to make: slices and schema are worked out when they are first asked for.
    """

    def __init__(self, state: TableState, instant_range: InstantRange | None = None) -> None:
        self.state = state
        self.config = state.config
        self.storage = DataFileReader(state.storage, state.staged_paths)
        """What to read the snapshot's data files through."""
        self.disk_cache = disk_cache_of(state.storage)
        self.instant_range = instant_range or InstantRange()
        self._history = state.history
        commits = state.timeline.commits
        self._seen: Set[str] = commits.keys()
        if instant_range:
            self._seen = {time for time, one in commits.items() if instant_range.includes(one)}
        self.is_latest = len(self._seen) == len(state.timeline.commits)
        self._slices = state.latest_slices if self.is_latest else {}

    def sees(self, time: str) -> bool:
        """Whether what was written at this instant time is part of the snapshot."""
        if time in self._seen:
            return True
        if not self.state.timeline.is_archived(time):
            return False
        return self.is_latest or (time <= self.instant_range.until and time not in self._left_out)

    @cached_property
    def latest_schema(self) -> TableSchema:
        return Snapshot(self.state).schema

    @cached_property
    def last_commit(self) -> Instant | None:
        """The commit in the snapshot that took effect last."""
        return next(self._commits(), None)

    @cached_property
    def schema(self) -> TableSchema:
        return _schema_at(self.state, self.instant_range)

    @cached_property
    def checkpoint(self) -> str:
        """The latest time up to which every commit, present or future, is in the snapshot."""
        commits = () if self.is_latest else self.state.timeline.commits.values()
        limit = min(
            (one.effective for one in commits if not self.sees(one.requested)), default=END_OF_TIME
        )
        if not self._history.has_completion_times:
            limit = min(limit, self._earliest_pending_write())
        times = (commit.effective for commit in self._commits())
        return next((time for time in times if time < limit), BEGINNING)

    def pinned(self) -> InstantRange:
        """Return a range that gives these same rows whatever is committed later."""
        last = self.last_commit.effective if self.last_commit else BEGINNING
        return replace(
            self.instant_range,
            requested=min(self.instant_range.requested, last),
            completed=min(self.instant_range.completed, last),
            excluded=tuple(sorted({*self.instant_range.excluded, *self.state.timeline.pending})),
        )

    def partitions(self) -> list[str]:
        """Every partition that ever had files; `slices` says what it has now."""
        return sorted(self._files.partitions)

    def slices(self, partition: str) -> list[FileSlice]:
        """The file slices of a partition, by file id."""
        if partition not in self._slices:
            groups = self._files.partitions.get(partition, {})
            if not self.is_latest and any(
                has_lost_past_files(one, self.sees) for one in groups.values()
            ):
                raise self.expired()
            found = (self.slice_of(groups[name]) for name in sorted(groups))
            self._slices[partition] = [one for one in found if one]
        return self._slices[partition]

    def slice_of(self, group: FileGroup) -> FileSlice | None:
        return build_slice(group, self.sees, self.instant_range.until, self._history)

    def all_slices(self) -> list[FileSlice]:
        return [one for partition in self.partitions() for one in self.slices(partition)]

    def check_retained(self, slices: Iterable[FileSlice]) -> None:
        """Refuse, before any row is read, a past whose files the cleaner may have deleted."""
        if self.is_latest:
            return
        self._check_usable(self._history)
        if self.last_commit is None and self._has_files_of_unknown_commits():
            raise self.expired()
        self.locate_moved_files(slices)

    def locate_moved_files(self, slices: Iterable[FileSlice]) -> dict[str, str]:
        """Find the new paths of the files that have been moved. Raises if a file is gone."""
        if self.is_latest:
            return {}
        storage, staged = self.state.storage, self.state.staged_paths
        files = [file for one in slices for file in one.files if file.path not in staged]
        partitions = list({file.partition: None for file in files})
        listings = map(set, concurrent_map(storage, storage.names, partitions))
        present = dict(zip(partitions, listings, strict=True))
        away = [file.path for file in files if str(file.name) not in present[file.partition]]
        moved = {path: moved_path(path) for path in away}
        times = concurrent_map(storage, storage.modified, moved.values())
        for path in (path for path, time in zip(moved, times, strict=True) if time is None):
            if self._check_usable(self.state.history_now()):
                raise CorruptError(f"{path} is missing, though the table's history keeps it")
            raise self.explain_missing(path)
        return moved

    @property
    def is_in_place(self) -> bool:
        """Whether the cleaner leaves its files where Hudi's readers find them."""
        return self.is_latest or self._is_in_place(self._history)

    def explain_missing(self, path: str) -> HudiError:
        """Build the error for a file that is gone: either damage, or history that has expired."""
        latest = Snapshot(self.state)
        in_use = any(file.path == path for one in latest.all_slices() for file in one.files)
        instants = chain(self.state.timeline.instants, self._history.archive.newest_first())
        was_cleaned = any(instant.action in (CLEAN, RESTORE) for instant in instants)
        partition = path.rpartition("/")[0]
        is_known = any(file.path == path for file in self._files.in_partition(partition))
        if in_use or (is_known and not was_cleaned):
            return CorruptError(describe_lost_file(path))
        return self.expired()

    def expired(self, history: TableHistory | None = None) -> HistoryExpiredError:
        """Build the error that says that this snapshot can no longer be read."""
        history = history or self._history
        extended, time = ExtendedHistory.load(self.state.storage, history), self._newest_requested
        for before, after in pairwise(extended.spans):
            if before.until < time <= after.completed:
                return HistoryExpiredError(
                    "the table's history was thinned there, and the state of that time is gone; "
                    f"the usable times beside it are {before.until} and {after.requested}"
                )
        earliest = extended.earliest or max(history.timeline.commits, default=BEGINNING)
        return HistoryExpiredError(
            "the read needs files that were cleaned, rolled back or dropped; "
            f"the earliest usable time is {earliest}"
        )

    @cached_property
    def _files(self) -> FileSystemView:
        """The state's own view of the files if that reaches back far enough, or else a new one."""
        state, instants = self.state, self.instant_range
        # If the state began with a listing, it lacks the files that had been moved by then.
        has_all_files = self.is_latest or (
            self._sees_all_archived() and (state.is_from_commits or self.is_in_place)
        )
        if has_all_files:
            return state.files
        self._check_usable(self._history)

        def may_begin_at(manifest: FileManifest) -> bool:
            is_whole = all(time >= manifest.start for time in instants.excluded)
            return is_whole and manifest.completed <= instants.until

        replayed = state.is_from_commits and replay_files(
            state.storage, self._history, instants.until, instants.includes, may_begin_at
        )
        return replayed or self._list_files()

    def _list_files(self) -> FileSystemView:
        state, history, instants = self.state, self._history, self.instant_range
        listed = state.list_archived_files()
        # Check again, since a cleaner may have run before the listing.
        if extended := self._check_usable(state.history_now()):
            moved = extended.list_files(state.storage, instants.requested, instants.completed)
            listed = merge_file_listings(listed, moved)
        archived = history.archived_commits()
        if history.earliest_retained or not history.was_cleaned:
            # Later commits name what they superseded, which shows whether it is still there.
            limit = min([instants.until, *instants.excluded])
            archived = takewhile(lambda commit: commit.effective >= limit, archived)
        return state.files_in(listed, archived)

    @cached_property
    def _left_out(self) -> set[str]:
        """The commits that were requested early enough to be in the snapshot, and are not."""
        instants = self.instant_range
        commits = self._history.newest_first(instants.until)
        late = takewhile(lambda commit: commit.effective > instants.completed, commits)
        return {*instants.excluded, *(commit.requested for commit in late)}

    def _sees_all_archived(self) -> bool:
        timeline = self.state.timeline
        return (
            timeline.start in self._seen
            and self.state.files.since <= self.instant_range.completed
            and not any(map(timeline.is_archived, self.instant_range.excluded))
        )

    @cached_property
    def _newest_requested(self) -> str:
        """The latest requested time among the snapshot's commits."""
        newest = ""
        for commit in self._commits():
            if commit.effective < newest:
                break
            newest = max(newest, commit.requested)
        return newest

    def _commits(self) -> Iterator[Instant]:
        """Iterate over the snapshot's commits, latest completion first."""
        instants = self.instant_range
        return filter(instants.includes, self._history.newest_first(instants.until))

    def _check_usable(self, history: TableHistory) -> ExtendedHistory | None:
        """Raise unless the snapshot is kept. Returns the extended history if it needs that."""
        if self._is_in_place(history):
            return None
        extended, instants = ExtendedHistory.load(self.state.storage, history), self.instant_range
        if extended.time:
            for span in extended.spans:
                sees_first = (
                    span.requested <= instants.requested and span.completed <= instants.completed
                )
                is_inside = sees_first and self._newest_requested <= span.until
                if is_inside and not self._lacks_late_commit(history, span.completed):
                    return extended
        raise self.expired(history)

    def _is_in_place(self, history: TableHistory) -> bool:
        """Savepoints stay in place, and so does all that sees the earliest retained commit."""
        earliest, last = history.earliest_retained, self.last_commit
        if not earliest or last is None or self._is_savepoint(history):
            return True
        commit = history.find_commit(earliest)
        sees_it = self.instant_range.includes(commit) if commit else last.requested >= earliest
        return sees_it and not self._lacks_late_commit(history, earliest)

    def _lacks_late_commit(self, history: TableHistory, time: str) -> bool:
        """Whether it leaves out a commit that the cleaner takes to have been there by a time.

        Without completion times, a commit that came late seems to have been there all along.
        """
        return not history.has_completion_times and any(
            one <= time and history.find_commit(one) for one in self.instant_range.excluded
        )

    def _is_savepoint(self, history: TableHistory) -> bool:
        """Whether the snapshot has exactly the commits that were requested up to a savepoint."""
        time = max(filter(self.sees, history.timeline.savepoints), default="")
        commits = history.newest_first(max(time, self.instant_range.until))
        since = takewhile(lambda commit: commit.effective >= time, commits)
        return bool(time) and all(
            self.instant_range.includes(commit) == (commit.requested <= time) for commit in since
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
            if instant.action in COMMIT_ACTIONS and not self._is_clustering(instant):
                return time
        return END_OF_TIME

    def _is_clustering(self, instant: Instant) -> bool:
        if instant.action != REPLACE_COMMIT:
            return False
        return bool(clustered_groups(self._history.request(instant)))


def describe_lost_file(path: str) -> str:
    return (
        f"{path} is missing, though a completed commit wrote it; put it back from a copy, or give "
        "up its rows by overwriting the partition"
    )


def past_schemas(state: TableState) -> list[tuple[str, TableSchema]]:
    """List the requested time and the schema of each write, oldest first."""
    commits = _commits_with_schema(state, InstantRange())
    texts = sorted((time, one.extra["schema"]) for time, one in commits if not one.is_service)
    return [(time, TableSchema.from_avro(text)) for time, text in texts]


def save_schema_history(storage: Storage, commit: Instant, history: str) -> None:
    """Store all versions of a schema with column ids, as every commit of such a table must."""
    saved = replace(commit, action=SCHEMA_COMMIT)
    contents = {
        saved.in_state(InstantState.REQUESTED): b"",
        saved.in_state(InstantState.INFLIGHT): b"",
        saved: history.encode(),
    }
    for instant, content in contents.items():
        storage.replace(join_path(SCHEMA_FOLDER, instant.file_name), content)
    # Spark's writer takes settings from the table. Without this one it would null renamed columns.
    config = load_config(storage)
    if not config.text(_SCHEMA_ON_READ):
        store_config(storage, {**config.properties, _SCHEMA_ON_READ: "true"})


def _schema_at(state: TableState, instants: InstantRange) -> TableSchema:
    """Find the schema as of some commits.

    Commits record it. Failing that, it is the one that the table was created with, or that of its
    first commit.
    """
    created = state.config.text(CREATE_SCHEMA)
    if recorded := _recorded_schema(state, instants):
        schema = _with_lost_attributes(recorded, state, instants)
    elif created:
        schema = TableSchema.from_avro(created)
    elif later := list(_commits_with_schema(state, InstantRange())):
        schema = TableSchema.from_avro(later[-1][1].extra["schema"])
    elif state.files.partitions:
        raise CorruptError("the table has data files, but no commit records their schema")
    else:
        schema = TableSchema.from_avro(_NO_COLUMNS)

    if not state.config.drops_partition_columns:
        return schema
    declared = TableSchema.from_avro(created or _NO_COLUMNS).arrow
    return schema.with_columns(
        [
            declared.field(name) if name in declared.names else pa.field(name, pa.string())
            for name in state.config.partition_by
            if name not in schema.arrow.names
        ]
    )


def _recorded_schema(state: TableState, instants: InstantRange) -> TableSchema | None:
    """The schema that the newest of these commits records, with its column ids if it has any."""
    history = _read_schema_history(state)
    without_ids: list[tuple[str, TableSchema]] = []
    for time, commit in _commits_with_schema(state, instants):
        ids = commit.extra.get(SCHEMA_WITH_IDS)
        schema = TableSchema.from_avro(commit.extra["schema"], latest_schema=ids, history=history)
        if ids or not history:
            # Spark leaves the ids out unless told otherwise. Older files still need them.
            for later_time, later in reversed(without_ids):
                schema = schema.followed_by(later, later_time)
            return schema
        without_ids.append((time, schema))
    return without_ids[0][1] if without_ids else None


def _with_lost_attributes(
    schema: TableSchema, state: TableState, instants: InstantRange
) -> TableSchema:
    """Put back the comments, NOT NULL and defaults, if another engine's commit left them out."""
    if not (copy := state.config.text(ATTRIBUTES_COPY)):
        return schema
    time, commit = next(_commits_with_schema(state, instants))
    return schema if commit.is_ours else with_copied_attributes(schema, copy, time)


def _commits_with_schema(
    state: TableState, instants: InstantRange
) -> Iterator[tuple[str, CommitMetadata]]:
    """Yield the commits that record a schema, newest first.

    Services come last, since they may record the schema of when they began.
    """
    services = []
    for instant in filter(instants.includes, state.history.newest_first(instants.until)):
        commit = state.history.commit(instant)
        if not commit.extra.get("schema", "").lstrip().startswith("{"):
            continue
        if commit.is_service:
            services.append((instant.requested, commit))
        else:
            yield instant.requested, commit
    yield from services


def _read_schema_history(state: TableState) -> str | None:
    """Read all versions of a schema with column ids, if the table ever had one."""
    saved = [
        instant
        for instant in map(parse_instant, state.schema_folder.names())
        if instant
        and instant.state is InstantState.COMPLETED
        and state.timeline.is_committed(instant.requested)
    ]
    if not saved:
        return None
    path = join_path(SCHEMA_FOLDER, max(saved, key=lambda instant: instant.effective).file_name)
    try:
        return state.storage.read(path).decode()
    except (FileNotFoundError, UnicodeDecodeError) as error:
        raise CorruptError(f"{path} is missing or damaged") from error


# Time travel


def recorded_moment(state: TableState, commit: Instant) -> datetime | None:
    """When a commit was really made, if it records that."""
    text = state.history.commit(commit).extra.get(MADE_AT)
    return datetime.fromisoformat(text) if text else None


class TimeTravel:
    """Turns the times of one request into instant times, on one state of the table."""

    def __init__(self, state: TableState, now: datetime) -> None:
        self._state = state
        self._now = now

    def instant_range(self, as_of: TimeLike) -> InstantRange:
        """Choose the commits that a read `as_of` a time sees."""
        time = self._parse(as_of)
        named = self._commits_named(as_of)
        if any(commit.requested == time for commit in named):
            return InstantRange(requested=time)
        if named:  # a commit that was still running at this completion time does not count
            return InstantRange(completed=time)
        return InstantRange(requested=self._resolve_moment(as_of))

    def requested_time(self, as_of: TimeLike) -> str:
        """Resolve a time for savepoints, which go by requested times alone."""
        instant_range = self.instant_range(as_of)
        for commit in self._commits_named(as_of):
            if commit.effective == instant_range.completed:
                return commit.requested
        return instant_range.requested

    def start(self, given: TimeLike | None) -> str:
        """Resolve the start of an incremental window, in the order in which commits took effect."""
        if given is None:
            return BEGINNING
        if completion := self._completion_time(given):
            return completion
        # A checkpoint keeps its meaning, whatever is committed later.
        if is_instant_time(given):
            return self._parse(given)
        time = self._resolve_moment(given, is_start=True)
        # It is returned as a checkpoint, and must not then name a commit that had only begun.
        if time in self._state.timeline.pending or self._completion_time(time) not in (None, time):
            return format_time(wall_time(time) - timedelta(milliseconds=1))
        return time

    def end(self, given: TimeLike) -> str:
        """Resolve the end of an incremental window, in the order in which commits took effect."""
        return self._completion_time(given) or self._resolve_moment(given)

    def _completion_time(self, given: TimeLike) -> str | None:
        """When the commit that a time names took effect; None if it names no commit."""
        time, state = self._parse(given), self._state
        if named := self._commits_named(given):
            return min(commit.effective for commit in named)
        is_pending = is_instant_time(given) and time in state.timeline.pending
        if is_pending and state.history.has_completion_times:
            raise InvalidRequestError(f"a window cannot begin or end at {time}, which is pending")
        return None

    def _commits_named(self, given: TimeLike) -> list[Instant]:
        """The commits that have this time as their requested or completion time.

        There are two if Spark completed one commit and requested the next within a millisecond.
        """
        time = self._parse(given)
        if time == BEGINNING or not is_instant_time(given):
            return []
        commits = self._state.history.newest_first(until=time)
        since = takewhile(lambda one: one.effective >= time, commits)
        return [one for one in since if time in (one.requested, one.effective)]

    def _parse(self, given: TimeLike) -> str:
        """Turn a time into an instant time as it stands, with no regard for misdated commits."""
        zone = None if is_instant_time(given) else self._state.zone.likely
        return parse_time(given, zone, self._now)

    def _resolve_moment(self, given: TimeLike, *, is_start: bool = False) -> str:
        """Find the instant time that separates the commits made by a moment from the later ones."""
        state, time, now = self._state, self._parse(given), self._parse(self._now)
        dates = [commit.effective for commit in state.timeline.commits.values()]
        is_ahead = max(dates, default="") > now
        may_be_held_back = not state.config.utc_timeline and not is_instant_time(given)
        if time == BEGINNING or not (is_ahead or may_be_held_back):
            return time
        if any(now < date <= time for date in dates):
            return time  # it points in among the commits that are dated ahead

        made_by, first_later = self._split_commits(
            time, may_be_held_back, count_undated=not is_start
        )
        if first_later <= time:
            return made_by
        if is_start and may_be_held_back:  # and so may be those that are yet to come
            lag = state.zone.wall_time(self._now) - state.zone.earliest_wall_time(self._now)
            time = self._parse(max(wall_time(time), datetime.min + lag) - lag)
        return max(time, made_by)

    def _split_commits(self, time: str, held_back: bool, *, count_undated: bool) -> tuple[str, str]:
        """The dates of the last commit that was made by a time, and of the first made after it.

        A commit whose true time nothing shows came at some point after the one before it. With
        `count_undated` that is taken to be at once, so that no acknowledged row is missed.
        """
        undated, first_later = "", END_OF_TIME
        for commit in self._state.history.newest_first():
            made = self._time_made(commit, held_back and commit.effective <= time)
            if made is None:
                undated = undated or (commit.effective if count_undated else "")
            elif made <= time:
                return undated or commit.effective, first_later
            else:
                undated, first_later = "", commit.effective
        # Nothing shows when the table was made, only that it is there now.
        is_present = time >= self._parse(self._now - MAX_CLOCK_SKEW)
        return undated if undated and is_present else BEGINNING, first_later

    def _time_made(self, commit: Instant, held_back: bool) -> str | None:
        """When a commit was really made, as an instant time. None if nothing shows it."""
        state = self._state
        is_ahead = commit.effective > self._parse(self._now)
        if not is_ahead and not held_back:
            return commit.effective
        made = recorded_moment(state, commit)
        if made is None and not is_ahead:
            return commit.effective
        made = made or state.storage.modified(state.timeline.path(commit))
        if made is None or made > self._now + MAX_CLOCK_SKEW:
            return None
        return self._parse(made)
