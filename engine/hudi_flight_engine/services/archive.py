"""Archival: moving old instants off the active timeline, which every request lists.

Hudi takes any file that is older than the timeline's first commit to be committed and in use.
Most of the rules here follow from that.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate

from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.commit.markers import read_markers
from hudi_flight_engine.commit.rollback import remove_leftovers
from hudi_flight_engine.config.table_config import Retention, ServicePolicy, TableConfig
from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError
from hudi_flight_engine.format.file_names import MARKER_FOLDER, parse_file_name
from hudi_flight_engine.metadata import compaction
from hudi_flight_engine.metadata.partitions import FILES, supported_indexes
from hudi_flight_engine.metadata.view import MetadataFolder, MetadataView, open_view
from hudi_flight_engine.services.clean import check_no_restore
from hudi_flight_engine.storage.base import Storage, join_path
from hudi_flight_engine.timeline.archive import Archive, copy_to_archive, pending_state_files
from hudi_flight_engine.timeline.extended_history import Span
from hudi_flight_engine.timeline.file_manifests import write_manifest
from hudi_flight_engine.timeline.instants import (
    CLEAN,
    SAVEPOINT,
    ActiveTimeline,
    Instant,
    InstantState,
    list_timeline,
    parse_instant,
)
from hudi_flight_engine.timeline.retention import span_of_last_hours
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.timeline.state import SCHEMA_FOLDER, TableState

_MAX_COMMITS_PER_BATCH = 500
_DELETIONS_PER_TURN = 16
"""How many instants are deleted at a time under the lock. Writers get it in between."""


@dataclass(frozen=True)
class ArchiveResult:
    """How many instants an archival moved."""

    num_instants: int
    blocked_by: str | None = None
    """Why more commits than the table asks for are still active."""


def archive(context: TableContext) -> ArchiveResult:
    """Archive the commits that the table's policy lets go, and the metadata table's with them.

    May raise `MissingInstantError` if another archiver gets in first.
    """
    remove_leftovers(context)
    count = 0
    while True:
        state = context.current()
        check_no_restore(state)
        _delete_stale_files(context.storage, state.config)
        count += _delete_left_behind(context, state.config)
        view = _open_metadata_view(state)
        commits, blocked_by = _choose_commits(state, view)
        if commits:
            instants = [*commits, *_old_cleans(state.timeline, before=commits[-1].requested)]
            move_to_archive(context, state, instants)
            _delete_old_schemas(state)
            count += len(instants)
        if view:
            _archive_metadata_table(context, view)
        if len(commits) < _MAX_COMMITS_PER_BATCH // 2:
            _write_manifest(context)
            return ArchiveResult(count, blocked_by)


def is_archival_due(snapshot: Snapshot) -> bool:
    """Whether the table's policy finds too many commits on the active timeline."""
    policy, timeline = ServicePolicy.from_config(snapshot.config), snapshot.state.timeline
    unsaved = timeline.commits.keys() - timeline.savepoints
    return policy.archives and len(unsaved) > policy.max_commits


def move_to_archive(context: TableContext, state: TableState, instants: Sequence[Instant]) -> None:
    """Copy completed instants to the archive, and delete them from the active timeline."""
    target = Archive(context.storage, state.config, state.history.archive)
    _move_instants(context, target, state.timeline, instants)


def _write_manifest(context: TableContext) -> None:
    state = context.current()
    if state.is_from_commits:
        retained = Span()
        with suppress(InvalidRequestError, UnsupportedError):  # Spark may be the one that cleans
            hours = Retention.from_config(state.config).total_hours
            retained = span_of_last_hours(state, hours, context.runtime.clock())
        write_manifest(context.storage, state.history, state.files, retained)


def _choose_commits(
    state: TableState, view: MetadataView | None
) -> tuple[list[Instant], str | None]:
    """Choose the oldest commits to archive. Also returns what keeps more from being archived."""
    timeline, policy = state.timeline, ServicePolicy.from_config(state.config)
    commits = [one for time, one in timeline.commits.items() if time not in timeline.savepoints]
    wanted = max(0, len(commits) - policy.min_commits)
    count, blocked_by = min(wanted, _MAX_COMMITS_PER_BATCH), None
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
    """Yield each time that must stay on the active timeline, with the reason."""
    timeline = state.timeline
    for time, instant in timeline.pending.items():
        yield time, f"the {instant.action} {time} is pending"
    for time in state.storage.names(MARKER_FOLDER):
        if (
            time > timeline.start
            and time not in timeline.pending
            and _has_orphan_files(state, time)
        ):
            yield time, f"the write {time} has left files behind"
    if not policy.archives_beyond_savepoint:
        yield from ((time, f"the savepoint {time}") for time in timeline.savepoints)
    if view:
        yield compaction.last_compaction(view), "the metadata table awaits a compaction"
    if schemas := [time for time in _list_schema_files(state).values() if time in timeline.commits]:
        yield max(schemas), f"Spark finds the column ids through the commit {max(schemas)}"
    for commit in candidates:
        if _has_replaced_files(state, commit):
            yield commit.requested, f"the files that {commit.requested} replaced are not cleaned"
            break


def _has_orphan_files(state: TableState, time: str) -> bool:
    """Whether files exist that have a marker of this time, and that no commit names."""
    commit = state.timeline.commits.get(time)
    named = state.history.commit(commit).paths if commit else set()
    unnamed = sorted(read_markers(state.storage, time).keys() - named)
    return any(map(state.storage.modified, unnamed))


def _has_replaced_files(state: TableState, commit: Instant) -> bool:
    """Whether files still exist of a file group that this commit replaced."""
    for partition, file_ids in (state.history.commit(commit).replaced or {}).items():
        names = filter(None, map(parse_file_name, state.storage.names(partition)))
        if not {name.file_id for name in names}.isdisjoint(file_ids):
            return True
    return False


def _cut_by_completion(commits: Sequence[Instant], count: int) -> int:
    """Reduce `count` until the first `count` commits all completed before the others.

    Readers rely on every archived commit having completed before every active one.
    """
    times = [commit.effective for commit in commits]
    latest = list(accumulate(times, max))
    while count and latest[count - 1] > min(times[count:]):
        count -= 1
    return count


def _old_cleans(timeline: ActiveTimeline, before: str) -> list[Instant]:
    """The cleans to archive. The newest stays, since it says how far back the table can be read."""
    cleans = [one for one in timeline.of_action(CLEAN) if one.state is InstantState.COMPLETED]
    return [one for one in cleans[:-1] if one.requested < before]


def _move_instants(
    context: TableContext, target: Archive, timeline: ActiveTimeline, instants: Sequence[Instant]
) -> None:
    copy_to_archive(target, timeline, instants)
    # Without its completed file an instant would look pending, so that goes last.
    pending_files = [
        one for one in pending_state_files(timeline, instants) if one.action != SAVEPOINT
    ]
    target.storage.delete(map(timeline.path, pending_files))
    _delete_completed(context, target.storage, timeline, instants)


def _delete_completed(
    context: TableContext, storage: Storage, timeline: ActiveTimeline, instants: Sequence[Instant]
) -> None:
    ordered = sorted(instants, key=lambda instant: instant.requested)
    for first in range(0, len(ordered), _DELETIONS_PER_TURN):
        with context.lock.held():  # so that the timeline stands still for other holders
            for instant in ordered[first : first + _DELETIONS_PER_TURN]:
                storage.delete([timeline.path(instant)])  # one by one, to leave no gap


def _delete_stale_files(storage: Storage, config: TableConfig) -> None:
    timeline = list_timeline(storage, config)
    names = Archive(storage, config).stale_files(timeline)
    storage.delete(join_path(timeline.folder, name) for name in sorted(names))


def _delete_left_behind(context: TableContext, config: TableConfig) -> int:
    """Delete the commits that are archived but still on the active timeline, and count them."""
    timeline = list_timeline(context.storage, config)
    commits = Archive(context.storage, config).left_behind(timeline)
    _delete_completed(context, context.storage, timeline, commits)
    return len(commits)


def _list_schema_files(state: TableState) -> dict[str, str]:
    """List the files of the schema history, each with its instant time."""
    parsed = {name: parse_instant(name) for name in state.storage.names(SCHEMA_FOLDER)}
    return {name: instant.requested for name, instant in parsed.items() if instant}


def _delete_old_schemas(state: TableState) -> None:
    """Delete the schema histories of archived commits, since each holds all earlier versions.

    Those of the batch that was just archived stay, for reads that are under way.
    """
    saved = _list_schema_files(state)
    if any(time in state.timeline.commits for time in saved.values()):
        old = [name for name, time in saved.items() if state.timeline.is_archived(time)]
        state.storage.delete(join_path(SCHEMA_FOLDER, name) for name in old)


def _open_metadata_view(state: TableState) -> MetadataView | None:
    in_use = FILES in state.config.metadata_partitions
    return open_view(MetadataFolder(state.storage), None) if in_use else None


def _archive_metadata_table(context: TableContext, view: MetadataView) -> None:
    _delete_stale_files(view.folder, view.config)
    compaction.delete_old_slices(view, supported_indexes(context.current().config))
    if commits := compaction.metadata_commits_to_archive(view, context.current().timeline):
        _move_instants(context, Archive(view.folder, view.config), view.timeline, commits)
