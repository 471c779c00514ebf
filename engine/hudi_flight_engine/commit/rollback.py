"""Rolling back the writes of writers that died: ours, and in an adopted table any engine's.

A write's heartbeat tells when it has died, and its markers tell which files to delete.
"""

import logging
from contextlib import suppress
from datetime import timedelta

from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.commit.lock import load_lock
from hudi_flight_engine.commit.markers import (
    HEARTBEAT_FOLDER,
    heartbeat_path,
    intent_file_path,
    own_write_path,
    read_markers,
)
from hudi_flight_engine.format.file_names import MARKER_FOLDER, LogName, parse_file_name
from hudi_flight_engine.format.log_blocks import scan_blocks
from hudi_flight_engine.runtime.threads import concurrent_map
from hudi_flight_engine.storage.base import Storage, join_path
from hudi_flight_engine.timeline.file_system_view import has_failed, list_folders
from hudi_flight_engine.timeline.instants import (
    CLUSTERING,
    COMMIT_ACTIONS,
    REPLACE_COMMIT,
    RESTORE,
    ROLLBACK,
    Instant,
    InstantState,
    delete_pending_instant,
)
from hudi_flight_engine.timeline.plans import clustered_groups, is_our_plan
from hudi_flight_engine.timeline.state import TableState

_HEARTBEAT_TIMEOUT = timedelta(seconds=120)
_TIMEOUT_WITHOUT_HEARTBEAT = timedelta(hours=6)
"""A Spark job that is not set up for several writers keeps no heartbeat at all."""

_log = logging.getLogger(__name__)


def roll_back_dead_writes(context: TableContext, state: TableState) -> None:
    """Remove the data files and the instant of each pending write whose writer has died."""
    pending = state.timeline.pending.values()
    if any(instant.action in (ROLLBACK, RESTORE) for instant in pending):
        return  # Spark has begun the job, and needs to find things as it left them
    for instant in pending:
        is_failed_write = _is_write(instant, state) and is_dead(context, state, instant)
        if is_failed_write and may_roll_back(context, state, instant.requested):
            _roll_back(context, instant.requested)


def remove_leftovers(context: TableContext) -> None:
    """Delete what instants that are over have left: markers, heartbeats and late data files."""
    storage = context.storage
    times = set().union(*concurrent_map(storage, storage.names, [MARKER_FOLDER, HEARTBEAT_FOLDER]))
    if not times:
        return
    state = context.current()
    finished = [
        time
        for time in sorted(times - state.timeline.pending.keys())
        if time.isdigit()
        and not has_live_heartbeat(context, time)
        and may_roll_back(context, state, time)
    ]
    if not finished:
        return
    # Taking the lock fences off a stalled holder that could still request one of them.
    with context.lock.held(verify_on_exit=True):
        state = context.current()
    for time in finished:
        if time not in state.timeline.pending:
            _remove_instant_leftovers(context, state, time)


def is_dead(context: TableContext, state: TableState, instant: Instant) -> bool:
    """Whether the writer of a pending instant has given it up, or has been silent for too long."""
    if instant.requested in context.abandoned_instants:
        return True
    now = context.runtime.clock()
    if heartbeat := context.storage.modified(heartbeat_path(instant.requested)):
        return now - heartbeat > _HEARTBEAT_TIMEOUT
    begun = context.storage.modified(state.timeline.path(instant))
    if begun is None or now - begun <= _HEARTBEAT_TIMEOUT:
        return False
    return now - begun > _TIMEOUT_WITHOUT_HEARTBEAT or _is_ours(context.storage, instant.requested)


def has_live_heartbeat(context: TableContext, time: str) -> bool:
    if time in context.abandoned_instants:
        return False
    return _is_recent(context, heartbeat_path(time), within=_HEARTBEAT_TIMEOUT)


def may_roll_back(context: TableContext, state: TableState, time: str) -> bool:
    """Whether a failed write is ours to remove.

    Another engine may come back to its own, as Flink does when it resumes from a checkpoint.
    """
    if state.config.is_adopted or time in context.abandoned_instants:
        return True
    return _is_ours(context.storage, time)


def _is_ours(storage: Storage, time: str) -> bool:
    """Whether this engine began an instant.

    The lock file names it at first. A server that takes the lock over writes a marker instead.
    """
    is_in_lock = not storage.is_local and load_lock(storage)[0].commit_time == time
    return is_in_lock or storage.modified(own_write_path(time)) is not None


def _is_write(instant: Instant, state: TableState) -> bool:
    """Whether a pending instant is rolled back when its writer dies, rather than resumed.

    Spark resumes its own clusterings. Ours are planned anew.
    """
    if instant.action in (REPLACE_COMMIT, CLUSTERING):  # version 6 has only the first
        request = state.history.request(instant)
        return is_our_plan(request) or not clustered_groups(request)
    return instant.action in COMMIT_ACTIONS


def _roll_back(context: TableContext, time: str) -> None:
    """Roll one write back. Its markers and heartbeat are left to `remove_leftovers`."""
    storage = context.storage
    with context.lock.held():
        state = context.current()
        instant = state.timeline.pending.get(time)
        if instant is None or not is_dead(context, state, instant):
            return
        with context.buffering() as buffer:
            # Without its inflight file the write can never commit, even if it was only paused.
            buffer.delete([state.timeline.path(instant.in_state(InstantState.INFLIGHT))])
            context.metadata.roll_back(state.config, time)
            context.commit_buffered(state)

    marked = list(read_markers(storage, time))
    paths = marked or _find_unmarked_files(state, time)
    _delete_data_files(storage, state, time, paths, are_marked=bool(marked))
    delete_pending_instant(storage, state.config, instant)
    context.abandoned_instants.discard(time)
    _log.warning("rolled back the failed write %s of %s", time, state.config.name)


def _remove_instant_leftovers(context: TableContext, state: TableState, time: str) -> None:
    storage, commit = context.storage, state.history.find_commit(time)
    markers = read_markers(storage, time)
    orphans = list(markers)
    if commit:
        committed = state.history.commit(commit).paths
        orphans = [path for path in orphans if path not in committed]
    elif any(instant.requested == time for instant in state.timeline.instants) or (
        state.timeline.is_archived(time) and not has_failed(time, state.history)
    ):
        orphans = []  # it may have completed, as a rollback that wrote logs does
    _delete_data_files(storage, state, time, orphans)

    # A writer that only stalled may wake up, leave more files behind and die. So its markers stay
    # until it has long been silent. Where another attempt completed its compaction, the heartbeat
    # is gone, and only its markers show when it was last active. An empty intent file stays too,
    # since that keeps it from committing.
    traces = {heartbeat_path(time), own_write_path(time), intent_file_path(time)}
    if commit:
        traces = {trace for path in orphans for trace in (heartbeat_path(time), markers[path])}
    if not any(
        _is_recent(context, path, within=_TIMEOUT_WITHOUT_HEARTBEAT) for path in sorted(traces)
    ):
        storage.delete_folder(join_path(MARKER_FOLDER, time))
        storage.delete([heartbeat_path(time)])


def _find_unmarked_files(state: TableState, time: str) -> list[str]:
    """List the files that a write with no markers may have made.

    In version 6 that is any log, since only its blocks tell who wrote it.
    """
    return [
        join_path(folder, name)
        for folder, names in list_folders(state.storage).items()
        for name in names
        if f"_{time}." in name or (state.config.version == 6 and ".log." in name)
    ]


def _delete_data_files(
    storage: Storage, state: TableState, time: str, paths: list[str], *, are_marked: bool = True
) -> None:
    if own := [path for path in paths if _belongs_only_to(storage, state, time, path, are_marked)]:
        storage.delete(own)


def _belongs_only_to(
    storage: Storage, state: TableState, time: str, path: str, is_marked: bool
) -> bool:
    """Whether all of a file was written at this instant time.

    A version 6 log is named after its file slice, and may hold the blocks of other commits.
    """
    partition, _, text = path.rpartition("/")
    name = parse_file_name(text.removesuffix(".cdc"))
    if not isinstance(name, LogName) or state.config.version > 6:
        return name is not None and name.instant == time
    if any(file.path == path and file.writers for file in state.files.in_partition(partition)):
        return False
    with suppress(FileNotFoundError):
        writers = {block.instant for block in scan_blocks(storage.read(path))}
        # With no marker, a log that names no writer may be one that another write has just begun.
        return writers - {""} == {time} or (is_marked and writers <= {""})
    return False


def _is_recent(context: TableContext, path: str, *, within: timedelta) -> bool:
    modified = context.storage.modified(path)
    return modified is not None and context.runtime.clock() - modified <= within
