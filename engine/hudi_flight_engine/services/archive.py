"""Archival: moving old instants off the active timeline, which every request lists.

Hudi takes any file that is older than the timeline's first commit to be committed and in use.
Most of the rules here follow from that.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.commit.rollback import list_marked_files, remove_leftovers
from hudi_flight_engine.config.service_policy import ServicePolicy
from hudi_flight_engine.config.table_config import TableConfig
from hudi_flight_engine.format.file_names import MARKER_FOLDER, parse_file_name
from hudi_flight_engine.metadata import compaction
from hudi_flight_engine.metadata.partitions import FILES, supported_indexes
from hudi_flight_engine.metadata.view import MetadataFolder, MetadataView, open_view
from hudi_flight_engine.services.clean import check_no_restore
from hudi_flight_engine.storage.base import Storage, join_path
from hudi_flight_engine.timeline.archive import Archive, copy_to_archive, pending_state_files
from hudi_flight_engine.timeline.instants import (
    CLEAN,
    SAVEPOINT,
    ActiveTimeline,
    Instant,
    InstantState,
    list_timeline,
    parse_instant,
)
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.timeline.state import SCHEMA_FOLDER, TableState

_MOST_AT_ONCE = 500
_DELETIONS_PER_TURN = 16
"""Writers get the lock in between."""


@dataclass(frozen=True)
class ArchiveResult:
    num_instants: int
    blocked_by: str | None = None
    """Why more commits than the table asks for are still active."""


def archive(context: TableContext) -> ArchiveResult:
    """May raise `MissingInstantError` if another archiver gets in first."""
    remove_leftovers(context)
    count = 0
    while True:
        state = context.current()
        check_no_restore(state)
        _delete_stale_files(context.storage, state.config)
        count += _delete_left_behind(context, state.config)
        view = _metadata_view(state)
        commits, blocked_by = _choose(state, view)
        if commits:
            instants = [*commits, *_old_cleans(state.timeline, before=commits[-1].requested)]
            move_to_archive(context, state, instants)
            _delete_old_schemas(state)
            count += len(instants)
        if view:
            _archive_metadata_table(context, view)
        if len(commits) < _MOST_AT_ONCE // 2:
            return ArchiveResult(count, blocked_by)


def move_to_archive(context: TableContext, state: TableState, instants: Sequence[Instant]) -> None:
    fresh = Archive(context.storage, state.config, state.history.archive)
    _move(context, fresh, state.timeline, instants)


def _move(
    context: TableContext, target: Archive, timeline: ActiveTimeline, instants: Sequence[Instant]
) -> None:
    copy_to_archive(target, timeline, instants)
    # Without its completed file an instant would look pending, so that goes last.
    unfinished = [one for one in pending_state_files(timeline, instants) if one.action != SAVEPOINT]
    target.storage.delete(map(timeline.path, unfinished))
    _delete_completed(context, target.storage, timeline, instants)


def _delete_completed(
    context: TableContext, storage: Storage, timeline: ActiveTimeline, instants: Sequence[Instant]
) -> None:
    ordered = sorted(instants, key=lambda instant: instant.requested)
    for first in range(0, len(ordered), _DELETIONS_PER_TURN):
        with context.lock.held():  # so that the timeline stands still for other holders
            for instant in ordered[first : first + _DELETIONS_PER_TURN]:
                storage.delete([timeline.path(instant)])  # one by one, to leave no gap


def _choose(state: TableState, view: MetadataView | None) -> tuple[list[Instant], str | None]:
    timeline, policy = state.timeline, ServicePolicy.of(state.config)
    commits = [one for time, one in timeline.commits.items() if time not in timeline.savepoints]
    wanted = max(0, len(commits) - policy.min_commits)
    count, blocked_by = min(wanted, _MOST_AT_ONCE), None
    for time, reason in _barriers(state, view, policy, commits[:count]):
        # One commit stays before it, or what lies there would count as archived.
        before = sum(commit.requested < time for commit in commits)
        if before <= count and wanted:
            count, blocked_by = max(0, before - 1), reason
    return commits[: _cut_by_completion(commits, count)], blocked_by


def _barriers(
    state: TableState,
    view: MetadataView | None,
    policy: ServicePolicy,
    candidates: Sequence[Instant],
) -> Iterator[tuple[str, str]]:
    """Times that must stay on the active timeline, and why."""
    timeline = state.timeline
    for time, instant in timeline.pending.items():
        yield time, f"the {instant.action} {time} is pending"
    for time in state.storage.names(MARKER_FOLDER):
        if time > timeline.start and time not in timeline.pending and _has_strays(state, time):
            yield time, f"the write {time} has left files behind"
    if not policy.archives_beyond_savepoint:
        yield from ((time, f"the savepoint {time}") for time in timeline.savepoints)
    if view:
        yield compaction.last_compaction(view), "the metadata table awaits a compaction"
    if schemas := [time for time in _saved_schemas(state).values() if time in timeline.commits]:
        yield max(schemas), f"Spark finds the column ids through the commit {max(schemas)}"
    for commit in candidates:
        if _has_replaced_files(state, commit):
            yield commit.requested, f"the files that {commit.requested} replaced are not cleaned"
            break


def _has_strays(state: TableState, time: str) -> bool:
    """Files that have a marker, and that no commit names."""
    commit = state.timeline.commits.get(time)
    stats = state.history.commit(commit).stats if commit else ()
    named = {path for stat in stats for path in (stat.path, *stat.change_logs)}
    unnamed = sorted(set(list_marked_files(state.storage, time)) - named)
    return any(map(state.storage.modified, unnamed))


def _has_replaced_files(state: TableState, commit: Instant) -> bool:
    for partition, file_ids in (state.history.commit(commit).replaced or {}).items():
        names = filter(None, map(parse_file_name, state.storage.names(partition)))
        if not {name.file_id for name in names}.isdisjoint(file_ids):
            return True
    return False


def _cut_by_completion(commits: Sequence[Instant], count: int) -> int:
    """Readers rely on every archived commit having completed before every active one."""
    times = [commit.effective for commit in commits]
    latest = list(accumulate(times, max))
    while count and latest[count - 1] > min(times[count:]):
        count -= 1
    return count


def _delete_stale_files(storage: Storage, config: TableConfig) -> None:
    timeline = list_timeline(storage, config)
    names = Archive(storage, config).stale_files(timeline)
    storage.delete(join_path(timeline.folder, name) for name in sorted(names))


def _delete_left_behind(context: TableContext, config: TableConfig) -> int:
    timeline = list_timeline(context.storage, config)
    commits = Archive(context.storage, config).left_behind(timeline)
    _delete_completed(context, context.storage, timeline, commits)
    return len(commits)


def _old_cleans(timeline: ActiveTimeline, before: str) -> list[Instant]:
    """The newest stays, since it says how far back the table can be read."""
    cleans = [one for one in timeline.of_action(CLEAN) if one.state is InstantState.COMPLETED]
    return [one for one in cleans[:-1] if one.requested < before]


def _saved_schemas(state: TableState) -> dict[str, str]:
    """The instant time of each file."""
    parsed = {name: parse_instant(name) for name in state.storage.names(SCHEMA_FOLDER)}
    return {name: instant.requested for name, instant in parsed.items() if instant}


def _delete_old_schemas(state: TableState) -> None:
    """Each holds every earlier version. Those of the last batch stay, for reads under way."""
    saved = _saved_schemas(state)
    if any(time in state.timeline.commits for time in saved.values()):
        old = [name for name, time in saved.items() if state.timeline.is_archived(time)]
        state.storage.delete(join_path(SCHEMA_FOLDER, name) for name in old)


def _metadata_view(state: TableState) -> MetadataView | None:
    in_use = FILES in state.config.metadata_partitions
    return open_view(MetadataFolder(state.storage), None) if in_use else None


def _archive_metadata_table(context: TableContext, view: MetadataView) -> None:
    _delete_stale_files(view.folder, view.config)
    compaction.delete_old_slices(view, supported_indexes(context.current().config))
    if commits := compaction.metadata_commits_to_archive(view, context.current().timeline):
        _move(context, Archive(view.folder, view.config), view.timeline, commits)


def is_archival_due(snapshot: Snapshot) -> bool:
    policy, timeline = ServicePolicy.of(snapshot.config), snapshot.state.timeline
    unsaved = timeline.commits.keys() - timeline.savepoints
    return policy.archives and len(unsaved) > policy.max_commits
