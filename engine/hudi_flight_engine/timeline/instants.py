"""Instants, and the active timeline that lists them."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache, partial

from hudi_flight_engine.config.table_config import TableConfig
from hudi_flight_engine.errors import CorruptError
from hudi_flight_engine.format.timeline_records import Record, decode_record
from hudi_flight_engine.runtime.cache import cached_property
from hudi_flight_engine.runtime.threads import concurrent_pair
from hudi_flight_engine.storage.base import Storage, join_path
from hudi_flight_engine.timeline.table_properties import check_not_dropped

COMMIT = "commit"
DELTA_COMMIT = "deltacommit"
REPLACE_COMMIT = "replacecommit"
COMPACTION = "compaction"
LOG_COMPACTION = "logcompaction"
CLUSTERING = "clustering"
CLEAN = "clean"
ROLLBACK = "rollback"
RESTORE = "restore"
SAVEPOINT = "savepoint"
INDEXING = "indexing"
SCHEMA_COMMIT = "schemacommit"

COMMIT_ACTIONS = (COMMIT, DELTA_COMMIT, REPLACE_COMMIT)
"""The actions under which changes to files are completed."""

_NAME = re.compile(r"(\d+)(?:_(\d+))?(?:\.([a-z]+))??(?:\.(requested|inflight))?")


class InstantState(IntEnum):
    REQUESTED = 0
    INFLIGHT = 1
    COMPLETED = 2


@dataclass(frozen=True)
class Instant:
    requested: str
    action: str
    state: InstantState
    completed: str = ""
    """Recorded from table version 8 on."""

    @property
    def is_commit(self) -> bool:
        return self.state is InstantState.COMPLETED and self.action in COMMIT_ACTIONS

    @property
    def effective(self) -> str:
        """The time by which incremental reads order a completed instant."""
        return self.completed or self.requested

    @property
    def file_name(self) -> str:
        if self.state is InstantState.COMPLETED:
            times = f"{self.requested}_{self.completed}" if self.completed else self.requested
            return f"{times}.{self.action}"
        if self.state is InstantState.INFLIGHT and self.action == COMMIT:
            return f"{self.requested}.inflight"
        return f"{self.requested}.{self.action}.{self.state.name.lower()}"

    def in_state(self, state: InstantState) -> "Instant":
        """The same work, requested or inflight."""
        return Instant(self.requested, self.action, state)


@lru_cache(maxsize=1 << 13)
def parse_instant(name: str) -> Instant | None:
    match = _NAME.fullmatch(name)
    if not match or not (match[3] or match[4]):
        return None
    state = InstantState[match[4].upper()] if match[4] else InstantState.COMPLETED
    return Instant(match[1], match[3] or COMMIT, state, match[2] or "")


class ActiveTimeline:
    """Each piece of work in its furthest state, by requested time."""

    def __init__(self, folder: str, names: Iterable[str]) -> None:
        self.folder = folder
        self.names = frozenset(names)
        furthest: dict[tuple[str, bool], Instant] = {}
        self._begun: set[str] = set()
        for instant in filter(None, map(parse_instant, self.names)):
            if instant.state is not InstantState.COMPLETED and instant.action != SAVEPOINT:
                self._begun.add(instant.requested)
            # A savepoint has the time of the commit that it saves.
            work = instant.requested, instant.action == SAVEPOINT
            if work not in furthest or furthest[work].state < instant.state:
                furthest[work] = instant
        self.instants = tuple(furthest[work] for work in sorted(furthest))

    @cached_property
    def commits(self) -> dict[str, Instant]:
        """The completed writes and services that changed files, by requested time."""
        return {instant.requested: instant for instant in self.instants if instant.is_commit}

    @cached_property
    def pending(self) -> dict[str, Instant]:
        return {
            instant.requested: instant
            for instant in self.instants
            if instant.state is not InstantState.COMPLETED and instant.action != SAVEPOINT
        }

    @cached_property
    def savepoints(self) -> frozenset[str]:
        return frozenset(instant.requested for instant in self.of_action(SAVEPOINT))

    @cached_property
    def start(self) -> str:
        """Commits before this one may be archived.

        Some stay behind a gap, and so do not count: savepointed ones, and those that have only
        their completed file, which are being archived or were published again by a late writer.
        """
        unsaved = [time for time in self.commits if time not in self.savepoints]
        whole = (time for time in unsaved if time in self._begun)
        return next(whole, min(unsaved, default=max(self.commits, default="")))

    @cached_property
    def greatest_time(self) -> str:
        return max((instant.effective for instant in self.instants), default="")

    def of_action(self, *actions: str) -> list[Instant]:
        return [instant for instant in self.instants if instant.action in actions]

    def is_committed(self, time: str) -> bool:
        return time in self.commits or self.is_archived(time)

    def is_archived(self, time: str) -> bool:
        return time < self.start and time not in self.commits and time not in self.pending

    def path(self, instant: Instant) -> str:
        return join_path(self.folder, instant.file_name)


def list_timeline(
    storage: Storage, config: TableConfig, known: ActiveTimeline | None = None
) -> ActiveTimeline:
    """The timeline now; `known` itself if nothing has changed."""
    folder = config.timeline_folder
    first = _instant_files(storage, folder)
    if known and known.folder == folder and known.names == first:
        return known

    if known and known.folder == folder and not any(map(_completion, first ^ known.names)):
        return ActiveTimeline(folder, first)

    while True:
        # A listing is not atomic: it may show a completion and miss an earlier one. A second
        # listing has all that completed before the newest that the first one showed.
        second = _instant_files(storage, folder)
        newest = max(map(_completion, first), default="") if second != first else ""
        too_new = {name for name in second - first if _completion(name) > newest}
        timeline = ActiveTimeline(folder, second - too_new)
        # One that races an archiver may show a commit and miss the next, as if that had failed.
        vanished = filter(None, map(parse_instant, first - second))
        if all(timeline.is_committed(one.requested) for one in vanished if one.is_commit):
            return timeline
        first = second


def load_config_and_timeline(
    storage: Storage,
    read_config: Callable[[], TableConfig],
    expected: TableConfig | None,
    known: ActiveTimeline | None,
) -> tuple[TableConfig, ActiveTimeline]:
    """The properties say where the timeline is. They seldom change, so both are asked at once."""
    if expected is None or storage.is_local:
        config = read_config()
    else:
        listing = partial(list_timeline, storage, expected, known)
        config, timeline = concurrent_pair(storage, read_config, listing)
        if config == expected:
            return config, timeline
    return config, list_timeline(storage, config, known)


def read_instant(storage: Storage, timeline: ActiveTimeline, instant: Instant) -> Record:
    path = timeline.path(instant)
    try:
        return decode_record(storage.read(path), path)
    except FileNotFoundError:
        if (
            instant.action in (REPLACE_COMMIT, CLUSTERING)
            and instant.state is InstantState.REQUESTED
        ):
            return {}  # it is being withdrawn, or half was, and so has no plan
        raise MissingInstantError(f"{path} is missing") from None


class MissingInstantError(CorruptError):
    """The file was listed and is gone, most likely archived or rolled back meanwhile."""


def _instant_files(storage: Storage, folder: str) -> frozenset[str]:
    names = frozenset(name for name in storage.names(folder) if name[0].isdigit())
    # A drop removes these first. Without them, this may be only what it has not reached yet.
    if not any(name.endswith((".requested", ".inflight")) for name in names):
        check_not_dropped(storage)
    return names


def _completion(name: str) -> str:
    instant = parse_instant(name)
    return instant.effective if instant and instant.state is InstantState.COMPLETED else ""


_COMPLETES_AS = {COMPACTION: COMMIT, LOG_COMPACTION: DELTA_COMMIT, CLUSTERING: REPLACE_COMMIT}


def write_instant(
    storage: Storage, config: TableConfig, instant: Instant, content: bytes = b""
) -> None:
    storage.create(instant_path(config, instant), content)


def completed_instant(pending: Instant, time: str, config: TableConfig) -> Instant:
    action = _COMPLETES_AS.get(pending.action, pending.action)
    return Instant(
        pending.requested, action, InstantState.COMPLETED, time if config.version > 6 else ""
    )


def delete_pending_instant(storage: Storage, config: TableConfig, pending: Instant) -> None:
    """Remove an instant that never completed."""
    states = InstantState.INFLIGHT, InstantState.REQUESTED
    storage.delete(instant_path(config, pending.in_state(state)) for state in states)


def instant_path(config: TableConfig, instant: Instant) -> str:
    return join_path(config.timeline_folder, instant.file_name)
