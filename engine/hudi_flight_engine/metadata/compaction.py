"""Compacting the metadata table, so that a reader opens few files."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from hudi_flight_engine.format.file_names import BaseName, LogName, parse_file_name
from hudi_flight_engine.metadata.contents import encode_base
from hudi_flight_engine.metadata.deltas import remove_delta
from hudi_flight_engine.metadata.instants import complete
from hudi_flight_engine.metadata.merging import Compacted, plan_merges
from hudi_flight_engine.metadata.reading import read_slice
from hudi_flight_engine.metadata.view import FILES, Slice, View, path_of
from hudi_flight_engine.storage.base import Storage, join_path
from hudi_flight_engine.timeline.commit_metadata import CommitMetadata, WriteStat
from hudi_flight_engine.timeline.instants import (
    COMPACTION,
    DELTA_COMMIT,
    LOG_COMPACTION,
    ActiveTimeline,
    Instant,
    InstantState,
    delete_pending_instant,
    instant_path,
    write_instant,
)
from hudi_flight_engine.timeline.plans import CompactionOperation, encode_compaction_plan
from hudi_flight_engine.timeline.times import format_time

_VERSION_6_SUFFIX = "001"


def deltas_since_compaction(view: View) -> list[str]:
    commits = view.timeline.commits
    start = max((time for time in commits if commits[time].action != DELTA_COMMIT), default="")
    return [time for time in commits if time != start and view.joins_at(time) >= start]


def compact(view: View, data: ActiveTimeline, due_after: int, completion_time: str) -> None:
    """Compact a table with no indexes, if Hudi's rules leave a time that covers enough."""
    time = time_in_version_6(view, data) if view.config.version == 6 else _time(view, data)
    if time is None or time <= view.latest.base_instant:
        return
    covered = sum(view.joins_at(delta) < time for delta in deltas_since_compaction(view))
    if covered >= due_after and _files_before(view, time).logs:
        commit_compaction(view, data, time, completion_time)


def time_in_version_6(view: View, data: ActiveTimeline) -> str | None:
    """A compaction there stands for every data instant before it, so none may be pending.

    Hudi 0.15 derives the same time, and fails if it finds a compaction with a later one.
    """
    last = max(deltas_since_compaction(view), default=None)
    if last is None or any(time <= last for time in data.pending):
        return None
    return last + _VERSION_6_SUFFIX


def commit_compaction(
    view: View,
    data: ActiveTimeline,
    time: str,
    completion_time: str,
    indexes: Sequence[Compacted] = (),
    extra: Mapping[str, str] | None = None,
) -> None:
    """Hudi takes a compaction to cover every partition, so the indexes must be merged already."""
    files = _files_before(view, time)
    # Merge before planning, so that damage leaves no plan behind that nobody can finish.
    records = read_slice(view, data, files, before=time)
    step = _step(view, files)
    requested = Instant(time, COMPACTION, InstantState.REQUESTED)
    if time not in view.timeline.pending:
        plan = encode_compaction_plan([step, *(one.step for one in indexes)])
        write_instant(view.folder, view.config, requested, plan)

    name = BaseName(step.file_id, time, extension="hfile")
    content = encode_base(records, view.schema)
    view.folder.touch(instant_path(view.config, requested.in_state(InstantState.INFLIGHT)))
    view.folder.replace(path_of(name), content)
    stat = WriteStat(FILES, step.file_id, str(name), len(content), step.base_instant, len(records))
    commit = CommitMetadata("COMPACT", [stat, *(one.stat for one in indexes)], extra or {})
    complete(view.folder, view.config, requested, completion_time, commit, view.schema)


def settle(view: View, data: ActiveTimeline, indexes: Sequence[str], direct: Storage) -> View:
    """Leave no compaction pending. Their plans may name partitions that are about to go."""
    for late in view.late_plans:  # which Spark would carry out again
        delete_pending_instant(view.folder, view.config, late.in_state(InstantState.REQUESTED))
    for time, pending in view.timeline.pending.items():
        if pending.action == COMPACTION:
            _settle_compaction(
                view, data, pending.in_state(InstantState.REQUESTED), indexes, direct
            )
        elif Instant(time, LOG_COMPACTION, InstantState.REQUESTED).file_name in view.timeline.names:
            remove_delta(view, time, indexes)
        else:
            continue
        view = view.relisted()
    return view


def _settle_compaction(
    view: View, data: ActiveTimeline, requested: Instant, indexes: Sequence[str], direct: Storage
) -> None:
    """Drop it, unless later logs are named after it, as they may be in version 6."""
    time = requested.requested
    named_after_it = {
        join_path(partition, str(name)): name
        for partition in (FILES, *indexes)
        for name in map(parse_file_name, view.folder.names(partition))
        if name and name.instant == time
    }
    merged = []
    has_logs = any(isinstance(name, LogName) for name in named_after_it.values())
    if has_logs:
        stored = replace(view, folder=direct)
        merged = [one.run() for one in plan_merges(stored, data, indexes, time)]
    ours = {one.stat.path for one in merged}
    bases = (path for path, name in named_after_it.items() if isinstance(name, BaseName))
    view.folder.delete(path for path in bases if path not in ours)
    view.folder.delete_folder(f".hoodie/.temp/{time}")
    if has_logs:
        commit_compaction(view, data, time, "", merged)
    else:
        delete_pending_instant(view.folder, view.config, requested)


def _files_before(view: View, time: str) -> Slice:
    base, logs = view.latest
    return Slice(base, [log for log in logs if _ended_before(view, log, time)])


def _step(view: View, files: Slice) -> CompactionOperation:
    sizes = view.folder.listing(FILES).files
    logs = tuple(map(str, files.logs))
    return CompactionOperation(
        partition=FILES,
        file_id=view.file_id,
        base_instant=files.base_instant or files.logs[0].instant,
        base_file=str(files.base) if files.base else None,
        log_files=logs,
        log_bytes=sum(sizes.get(log, 0) for log in logs),
    )


def _ended_before(view: View, log: LogName, time: str) -> bool:
    writer = view.writer_of(log)
    if not writer:
        return log.instant < time
    return view.timeline.is_committed(writer) and view.joins_at(writer) < time


def _time(view: View, data: ActiveTimeline) -> str | None:
    """The data table's last completion time: no later instant of either table can start at it.

    A pending instant that the metadata table has completed may yet be rolled back, and so must
    stay outside the base file.
    """
    last_completion = max((one.completed for one in data.instants), default="")
    unsure = [_just_before(time) for time in data.pending if time in view.timeline.commits]
    time = min([last_completion, *unsure])
    taken = any(one.requested == time for one in (*data.instants, *view.timeline.instants))
    return None if taken else time


def _just_before(time: str) -> str:
    moment = datetime.strptime(time[:17].ljust(17, "0"), "%Y%m%d%H%M%S%f")
    return format_time(moment - timedelta(milliseconds=1))
