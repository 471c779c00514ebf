"""The signs by which Hudi's writers know that a write is alive, and which files it made."""

import logging
from contextlib import suppress
from datetime import timedelta

from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.format.file_names import MARKER_FOLDER, BaseName, LogName, parse_file_name
from hudi_flight_engine.format.log_blocks import scan_blocks
from hudi_flight_engine.runtime.threads import concurrent_map
from hudi_flight_engine.storage.base import Storage, join_path
from hudi_flight_engine.timeline.file_system_view import has_failed, list_folders
from hudi_flight_engine.timeline.instants import (
    CLUSTERING,
    REPLACE_COMMIT,
    RESTORE,
    ROLLBACK,
    WRITES,
    Instant,
    InstantState,
    delete_pending_instant,
)
from hudi_flight_engine.timeline.plans import clustered_groups, is_our_plan
from hudi_flight_engine.timeline.state import TableState

HEARTBEAT_FOLDER = ".hoodie/.heartbeat"
HEARTBEAT_SECONDS = 30
DEAD_AFTER_SECONDS = 120


def heartbeat_path(instant: str) -> str:
    return join_path(HEARTBEAT_FOLDER, instant)


def own_write_path(instant: str) -> str:
    """An empty file among a write's markers that shows the write to be this engine's.

    It is written only in a table that is not adopted, where no other writer's are rolled back.
    """
    return f"{MARKER_FOLDER}/{instant}/hudi-flight"


def marker_path(instant: str, partition: str, name: BaseName | LogName | str, version: int) -> str:
    """Spark's rollback deletes only the files that have one."""
    kind = "APPEND" if version == 6 and isinstance(name, LogName) else "CREATE"
    return f"{MARKER_FOLDER}/{instant}/{join_path(partition, str(name))}.marker.{kind}"


def marked_files(storage: Storage, instant: str) -> list[str]:
    """The paths that any writer's markers name."""
    root = join_path(MARKER_FOLDER, instant)
    markers, waiting = [], [""]
    while waiting:
        folder = waiting.pop()
        listing = storage.listing(join_path(root, folder).rstrip("/"))
        waiting += [join_path(folder, name) for name in listing.folders]
        for name in listing.files:
            if not folder and name.removeprefix("MARKERS").isdigit():  # Spark's, a line each
                markers += storage.read(join_path(root, name)).decode(errors="replace").splitlines()
            else:
                markers.append(join_path(folder, name))
    return [marker.rpartition(".marker.")[0] for marker in markers if ".marker." in marker]


_DEAD_AFTER = timedelta(seconds=DEAD_AFTER_SECONDS)
_WITHOUT_HEARTBEAT = timedelta(hours=6)
"""A Spark job that is not set up for several writers gives no sign of life at all."""

_log = logging.getLogger(__name__)


def roll_back_dead_writes(context: TableContext, state: TableState) -> None:
    pending = state.timeline.pending.values()
    if any(instant.action in (ROLLBACK, RESTORE) for instant in pending):
        return  # Spark has begun the job, and needs to find things as it left them
    for instant in pending:
        is_failed_write = _is_write(instant, state) and is_dead(context, state, instant)
        if is_failed_write and may_roll_back(context, state, instant.requested):
            _roll_back(context, instant.requested)


def is_dead(context: TableContext, state: TableState, instant: Instant) -> bool:
    if instant.requested in context.abandoned:
        return True
    now = context.runtime.clock()
    if beat := context.storage.modified(heartbeat_path(instant.requested)):
        return now - beat > _DEAD_AFTER
    begun = context.storage.modified(state.timeline.path(instant))
    return begun is not None and now - begun > _WITHOUT_HEARTBEAT


def has_live_heartbeat(context: TableContext, time: str) -> bool:
    beat = heartbeat_path(time)
    return time not in context.abandoned and _is_recent(context, beat, within=_DEAD_AFTER)


def remove_leftovers(context: TableContext) -> None:
    """Markers and heartbeats of instants that are over, and files written after a rollback."""
    storage = context.storage
    times = set().union(*concurrent_map(storage, storage.names, [MARKER_FOLDER, HEARTBEAT_FOLDER]))
    if not times:
        return
    state = context.current()
    over = [
        time
        for time in sorted(times - state.timeline.pending.keys())
        if time.isdigit()
        and not has_live_heartbeat(context, time)
        and may_roll_back(context, state, time)
    ]
    if not over:
        return
    with context.lock.held(
        verify_on_exit=True
    ):  # or a stopped holder could still request one of them
        state = context.current()
    for time in over:
        if time not in state.timeline.pending:
            _remove_leftovers_of(context, state, time)


def may_roll_back(context: TableContext, state: TableState, time: str) -> bool:
    """Whether a failed write is ours to remove.

    Another engine may come back to its own, as Flink does when it resumes from a checkpoint.
    """
    if state.config.is_adopted or time in context.abandoned:
        return True
    return context.storage.modified(own_write_path(time)) is not None


def _remove_leftovers_of(context: TableContext, state: TableState, time: str) -> None:
    storage, commit = context.storage, state.history.find_commit(time)
    marked = marked_files(storage, time)
    if commit:
        stats = state.history.commit(commit).stats
        kept = {path for stat in stats for path in (stat.path, *stat.change_logs)}
        marked = [path for path in marked if path not in kept]
    elif _is_on_timeline(time, state) or (
        state.timeline.is_archived(time) and not has_failed(time, state.history)
    ):
        marked = []  # it may have completed, as a rollback that wrote logs does
    _remove_files(context, state, time, marked)
    # A writer that was only stopped may wake, leave more behind and die. Its signs lead to that.
    # At a compaction that another attempt completed, they are its markers alone.
    signs = [heartbeat_path(time)]
    if commit:
        signs = [marker_path(time, "", path, state.config.version) for path in marked]
    if not any(_is_recent(context, sign, within=_WITHOUT_HEARTBEAT) for sign in signs):
        storage.delete_folder(join_path(MARKER_FOLDER, time))
        storage.delete([heartbeat_path(time)])


def _is_recent(context: TableContext, path: str, *, within: timedelta) -> bool:
    modified = context.storage.modified(path)
    return modified is not None and context.runtime.clock() - modified <= within


def _is_on_timeline(time: str, state: TableState) -> bool:
    return any(instant.requested == time for instant in state.timeline.instants)


def _is_write(instant: Instant, state: TableState) -> bool:
    """Spark takes its own clusterings up again; ours are planned anew."""
    if instant.action in (REPLACE_COMMIT, CLUSTERING):  # version 6 has only the first
        request = state.history.request(instant)
        return is_our_plan(request) or not clustered_groups(request)
    return instant.action in WRITES


def _roll_back(context: TableContext, time: str) -> None:
    """Its markers and heartbeat are left to `remove_leftovers`."""
    storage = context.storage
    with context.lock.held():
        state = context.current()
        instant = state.timeline.pending.get(time)
        if instant is None or not is_dead(context, state, instant):
            return
        with context.buffering() as buffer:
            # Without its inflight file the write can never commit, even if it was only paused.
            buffer.delete([state.timeline.path(instant.in_state(InstantState.INFLIGHT))])
            context.metadata.undo(state.config, time)
            context.commit_buffered(state)

    _remove_files(context, state, time, marked_files(storage, time) or _files_named(context, time))
    delete_pending_instant(storage, state.config, instant)
    context.abandoned.discard(time)
    _log.warning("rolled back the failed write %s of %s", time, state.config.name)


def _files_named(context: TableContext, time: str) -> list[str]:
    listed = list_folders(context.storage).items()
    return [
        join_path(folder, name) for folder, names in listed for name in names if f"_{time}." in name
    ]


def _remove_files(context: TableContext, state: TableState, time: str, paths: list[str]) -> None:
    if own := [path for path in paths if _holds_only(context, state, time, path)]:
        context.storage.delete(own)


def _holds_only(context: TableContext, state: TableState, time: str, path: str) -> bool:
    """A version 6 log is named after its slice, and may hold the blocks of other commits."""
    partition, _, text = path.rpartition("/")
    name = parse_file_name(text.removesuffix(".cdc"))
    if not isinstance(name, LogName) or state.config.version > 6:
        return name is not None and name.instant == time
    if any(file.path == path and file.writers for file in state.files.of(partition)):
        return False
    with suppress(FileNotFoundError):
        return all(block.instant in (time, "") for block in scan_blocks(context.storage.read(path)))
    return False
