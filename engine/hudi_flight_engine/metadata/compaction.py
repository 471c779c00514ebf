"""Compacting and cleaning the metadata table, so that a reader opens few files.

Hudi assumes that one compaction covers every partition. The file groups of the indexes are merged
first, each by an `IndexCompaction`. Then `commit_metadata_compaction` merges the small `files`
partition, and commits the whole. `commit.metadata_maintenance` decides when all that is due.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hudi_flight_engine.arrow.arrays import Indices
from hudi_flight_engine.format.file_names import BaseName, LogName, parse_file_name
from hudi_flight_engine.format.hfile import MOVABLE_BLOCKS, HFileWriter
from hudi_flight_engine.metadata.files_partition import encode_files_base
from hudi_flight_engine.metadata.partitions import FILES
from hudi_flight_engine.metadata.payload import binary_layout
from hudi_flight_engine.metadata.reader import (
    DeletedKeys,
    IndexParts,
    IndexReader,
    RecordRun,
    live_entries,
    widest_schema,
)
from hudi_flight_engine.metadata.view import (
    FilesSlice,
    MetadataFileGroup,
    MetadataView,
    path_in_files,
    read_files_slice,
)
from hudi_flight_engine.metadata.writer import (
    add_entries,
    complete_instant,
    remove_delta_commit,
    write_index_base,
)
from hudi_flight_engine.runtime.sorting import count_keys_before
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
_MAX_SPARSE_CHANGES = 20_000
"""With more keys than this in its logs, a file group is merged whole and no block is copied."""
_COPY_BATCH_BLOCKS = 256


def compact_files_partition(
    view: MetadataView, data_timeline: ActiveTimeline, interval: int, completion_time: str
) -> None:
    """Compact a table with no indexes, if a time that Hudi allows covers `interval` commits."""
    time = (
        compaction_time_in_version_6(view, data_timeline)
        if view.config.version == 6
        else _compaction_time(view, data_timeline)
    )
    if time is None or time <= view.latest.base_instant:
        return
    covered = sum(view.slice_time(delta) < time for delta in deltas_since_compaction(view))
    if covered >= interval and _files_slice_before(view, time).logs:
        commit_metadata_compaction(view, data_timeline, time, completion_time)


def deltas_since_compaction(view: MetadataView) -> list[str]:
    """Return the times of the deltacommits that no compaction covers."""
    start = last_compaction(view)
    return [
        time for time in view.timeline.commits if time != start and view.slice_time(time) >= start
    ]


def last_compaction(view: MetadataView) -> str:
    """Return the time of the last compaction, or "".

    The data table must not archive past it: Hudi 0.15 loses the files of instants that are archived
    before a compaction covers them.
    """
    commits = view.timeline.commits
    return max((time for time in commits if commits[time].action != DELTA_COMMIT), default="")


def _compaction_time(view: MetadataView, data_timeline: ActiveTimeline) -> str | None:
    """Return the time for a compaction from version 8 on, or None if it is taken.

    It is the data table's last completion time, at which no later instant of either table can
    start. But a pending instant that the metadata table has completed may yet be rolled back, and
    so must stay outside the base file.
    """
    last_completion = max((one.completed for one in data_timeline.instants), default="")
    limits = [_just_before(time) for time in data_timeline.pending if time in view.timeline.commits]
    time = min([last_completion, *limits])
    taken = any(one.requested == time for one in (*data_timeline.instants, *view.timeline.instants))
    return None if taken else time


def _just_before(time: str) -> str:
    moment = datetime.strptime(time[:17].ljust(17, "0"), "%Y%m%d%H%M%S%f")
    return format_time(moment - timedelta(milliseconds=1))


def compaction_time_in_version_6(view: MetadataView, data_timeline: ActiveTimeline) -> str | None:
    """Return the time for a compaction in version 6, or None if there can be none yet.

    A compaction there stands for every data instant before it, so none may be pending. Hudi 0.15
    derives the same time, and fails if it finds a compaction with a later one.
    """
    last = max(deltas_since_compaction(view), default=None)
    if last is None or any(time <= last for time in data_timeline.pending):
        return None
    return last + _VERSION_6_SUFFIX


def commit_metadata_compaction(
    view: MetadataView,
    data_timeline: ActiveTimeline,
    time: str,
    completion_time: str,
    indexes: Sequence[CompactedGroup] = (),
    extra: Mapping[str, str] | None = None,
) -> None:
    """Compact the `files` partition, and commit that with the already compacted `indexes`."""
    files = _files_slice_before(view, time)
    # Merge before planning, so that damage leaves no plan behind that nobody can finish.
    records = read_files_slice(view, data_timeline, files, before=time)
    operation = _files_operation(view, files)
    requested = Instant(time, COMPACTION, InstantState.REQUESTED)
    if time not in view.timeline.pending:
        plan = encode_compaction_plan([operation, *(one.operation for one in indexes)])
        write_instant(view.folder, view.config, requested, plan)

    name = BaseName(operation.file_id, time, extension="hfile")
    content = encode_files_base(records, view.schema)
    view.folder.touch(instant_path(view.config, requested.in_state(InstantState.INFLIGHT)))
    view.folder.replace(path_in_files(name), content)
    stat = WriteStat(
        FILES, operation.file_id, str(name), len(content), operation.base_instant, len(records)
    )
    commit = CommitMetadata("COMPACT", [stat, *(one.stat for one in indexes)], extra or {})
    complete_instant(view.folder, view.config, requested, completion_time, commit, view.schema)


def _files_slice_before(view: MetadataView, time: str) -> FilesSlice:
    base, logs = view.latest
    return FilesSlice(base, [log for log in logs if _completed_before(view, log, time)])


def _completed_before(view: MetadataView, log: LogName, time: str) -> bool:
    writer = view.log_writer(log)
    if not writer:
        return log.instant < time
    return view.timeline.is_committed(writer) and view.slice_time(writer) < time


def _files_operation(view: MetadataView, files: FilesSlice) -> CompactionOperation:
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


def resolve_pending_compactions(
    view: MetadataView,
    data_timeline: ActiveTimeline,
    indexes: Sequence[str],
    direct_folder: Storage,
) -> MetadataView:
    """Finish or remove every pending compaction, and return the view after that.

    None may stay, since its plan may name partitions that are about to be dropped. `direct_folder`
    is unbuffered, and takes the base files of indexes.
    """
    for stale in view.stale_plans:  # which Spark would carry out again
        delete_pending_instant(view.folder, view.config, stale.in_state(InstantState.REQUESTED))
    for time, pending in view.timeline.pending.items():
        if pending.action == COMPACTION:
            _resolve_compaction(
                view,
                data_timeline,
                pending.in_state(InstantState.REQUESTED),
                indexes,
                direct_folder,
            )
        elif Instant(time, LOG_COMPACTION, InstantState.REQUESTED).file_name in view.timeline.names:
            remove_delta_commit(view, time, indexes)
        else:
            continue
        view = view.reload()
    return view


def _resolve_compaction(
    view: MetadataView,
    data_timeline: ActiveTimeline,
    requested: Instant,
    indexes: Sequence[str],
    direct_folder: Storage,
) -> None:
    """Remove a compaction, or finish it if later logs are named after it, as in version 6."""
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
        stored = replace(view, folder=direct_folder)
        merged = [one.run() for one in plan_index_compactions(stored, data_timeline, indexes, time)]
    ours = {one.stat.path for one in merged}
    bases = (path for path, name in named_after_it.items() if isinstance(name, BaseName))
    view.folder.delete(path for path in bases if path not in ours)
    view.folder.delete_folder(f".hoodie/.temp/{time}")
    if has_logs:
        commit_metadata_compaction(view, data_timeline, time, "", merged)
    else:
        delete_pending_instant(view.folder, view.config, requested)


# The file groups of indexes


def plan_index_compactions(
    view: MetadataView, data_timeline: ActiveTimeline, indexes: Iterable[str], time: str
) -> list[IndexCompaction]:
    """Plan one for each file group that has logs from before `time`, even if none counts."""
    compactions = []
    for index in (IndexReader(view, data_timeline, name) for name in indexes):
        for group in index.groups:
            logs = tuple(log for log in group.logs if view.slice_time(log.name.instant) < time)
            if logs:
                compactions.append(IndexCompaction(index, replace(group, logs=logs), time))
    return compactions


class CompactedGroup(NamedTuple):
    """The result of an `IndexCompaction`, for the compaction's plan and for its commit."""

    operation: CompactionOperation
    stat: WriteStat


@dataclass(frozen=True)
class IndexCompaction:
    """The merging of one file group of an index into a new base file, in bounded memory.

    The blocks of the old base file that no log touches are copied as they are, so a few new keys
    cost little more than the copying.
    """

    index: IndexReader
    group: MetadataFileGroup
    """The file group, with only the logs to merge."""
    time: str

    @property
    def size(self) -> int:
        return sum(file.size for file in self.group.files)

    def run(self) -> CompactedGroup:
        """Write the new base file. It needs no lock, and counts once the compaction commits."""
        index, group = self.index, self.group
        (parts,) = index.parts([group])
        schema = widest_schema(parts, index.view.schema)
        fill = partial(self._fill, parts, schema)
        stat = write_index_base(
            index.view.folder, index.name, group.file_id, self.time, schema, fill
        )
        operation = CompactionOperation(
            partition=index.name,
            file_id=group.file_id,
            base_instant=group.files[0].name.instant,
            base_file=str(group.base.name) if group.base else None,
            log_files=tuple(str(log.name) for log in group.logs),
            log_bytes=sum(log.size for log in group.logs),
        )
        return CompactedGroup(operation, replace(stat, previous=operation.base_instant))

    def _fill(self, parts: IndexParts, schema: str, writer: HFileWriter) -> None:
        base = parts[0] if self.group.base else None
        touched = _touched_blocks(base, parts[1:], schema) if isinstance(base, RecordRun) else None
        if touched is None or not isinstance(base, RecordRun):
            add_entries(live_entries(self.index.name, parts, schema), writer)
            return
        # Merge the touched blocks, and copy each run of untouched ones in at its place.
        untouched = deque(
            _consecutive_runs(np.setdiff1d(np.arange(len(base.index.blocks)), touched))
        )
        for entries in live_entries(self.index.name, parts, schema, {0: touched}):
            rest = entries
            while untouched:
                cut = count_keys_before(rest, base.index.first_keys[untouched[0][0]])
                if cut == rest.num_rows:
                    break
                add_entries([rest.slice(0, cut)], writer)
                _copy_blocks(base, untouched.popleft(), writer)
                rest = rest.slice(cut)
            add_entries([rest], writer)
        decoded = sum(len(cells.keys) for cells in base.batches(touched))
        writer.num_entries += base.index.num_entries - decoded


def _touched_blocks(base: RecordRun, logs: IndexParts, schema: str) -> list[int] | None:
    """Return the blocks of the base file that must be decoded, or None for all of them.

    The first and the last always must, since the writer learns the file's first and last key from
    entries.
    """
    index = base.index
    if MOVABLE_BLOCKS not in index.info or binary_layout(base.schema) != binary_layout(schema):
        return None
    if not index.blocks:
        return None
    ends = {0, len(index.blocks) - 1}
    touched, keys_left = set(ends), _MAX_SPARSE_CHANGES
    for part in logs:
        batches: Any = (
            [part.keys()] if isinstance(part, DeletedKeys) else (c.keys for c in part.batches())
        )
        for keys in batches:
            if (keys_left := keys_left - len(keys)) < 0:
                return None
            blocks = index.blocks_with(keys.to_pylist())
            if isinstance(part, DeletedKeys) and not ends.isdisjoint(blocks):
                return None  # that block might be left with no entry
            touched.update(blocks)
    return sorted(touched)


def _consecutive_runs(numbers: Indices) -> Iterator[list[int]]:
    for run in np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1):
        if len(run):
            yield run.tolist()


def _copy_blocks(base: RecordRun, numbers: Sequence[int], writer: HFileWriter) -> None:
    for start in range(0, len(numbers), _COPY_BATCH_BLOCKS):
        some = numbers[start : start + _COPY_BATCH_BLOCKS]
        for number, block in zip(some, base.raw_blocks(some), strict=True):
            writer.copy(base.index.blocks[number].first_key, block)


# Archival and cleaning


def metadata_commits_to_archive(view: MetadataView, data_timeline: ActiveTimeline) -> list[Instant]:
    """Return the commits that the data table has archived too, and that a compaction covers."""
    timeline = view.timeline
    limit = min(data_timeline.start, last_compaction(view), *data_timeline.pending)
    limit = min([limit, *(time for time in timeline.pending if time > timeline.start)])
    commits = list(timeline.commits.values())
    count = next((n for n, one in enumerate(commits) if view.slice_time(one.requested) >= limit), 0)
    return commits[: max(0, count - 1)]


def delete_old_slices(view: MetadataView, indexes: Iterable[str]) -> None:
    """Delete all but each file group's last two slices. Running reads may need the older one."""
    for partition in (FILES, *indexes):
        groups: dict[str, list[BaseName | LogName]] = {}
        for name in filter(None, map(parse_file_name, view.folder.names(partition))):
            groups.setdefault(name.file_id, []).append(name)
        old = (name for names in groups.values() for name in _old_files(view, names))
        view.folder.delete(join_path(partition, str(name)) for name in old)


def _old_files(view: MetadataView, names: list[BaseName | LogName]) -> Iterator[BaseName | LogName]:
    bases = (name.instant for name in names if isinstance(name, BaseName))
    complete = sorted(set(filter(view.timeline.is_committed, bases)))
    for name in names if len(complete) > 1 else ():
        # A write that began long ago may have completed since the view was listed.
        if (
            view.timeline.is_committed(name.instant)
            and view.slice_time(name.instant) < complete[-2]
        ):
            yield name
