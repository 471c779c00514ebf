"""Clustering: putting the rows of small file groups together in new ones, sorted if asked.

Our writers do not wait for a clustering. If one gets in first, the clustering takes a small step
while it holds the lock, and then goes on. Spark's writers treat it as any pending clustering.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass

import pyarrow as pa

from hudi_flight_engine.commit.conflicts import ReadWriteSet
from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.commit.inflight import InflightCommit, begin_commit
from hudi_flight_engine.config.table_config import MIB, ServicePolicy
from hudi_flight_engine.errors import UnsupportedError
from hudi_flight_engine.format.file_names import BaseName
from hudi_flight_engine.metadata.record_index import KeyEvent
from hudi_flight_engine.read.file_group_reader import check_mergeable, read_slice
from hudi_flight_engine.runtime.sorting import check_sortable, external_sort
from hudi_flight_engine.timeline.commit_metadata import CommitMetadata, WriteStat
from hudi_flight_engine.timeline.file_system_view import DataFile, FileGroupId, FileSlice
from hudi_flight_engine.timeline.instants import CLUSTERING, REPLACE_COMMIT
from hudi_flight_engine.timeline.plans import SORT_COLUMNS, encode_clustering_plan
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.write.handles import location_columns, write_parquet_rows
from hudi_flight_engine.write.partitioner import is_bucketed
from hudi_flight_engine.write.plan import WriteTarget
from hudi_flight_engine.write.recovery import with_retries

_TARGET_BYTES_PROPERTY = "hoodie.clustering.plan.strategy.target.file.max.bytes"
_SMALL_BYTES_PROPERTY = "hoodie.clustering.plan.strategy.small.file.limit"
_STEP_BYTES = 2048 * MIB
"""The most that one commit rewrites. Any step takes at least one bin."""
_LOCKED_STEP_BYTES = 32 * MIB
"""The limit after a conflict, when the step holds the lock and writers wait for it."""
_BUSY_STEP_BYTES = 256 * MIB
"""The limit for `join_busy_groups`, which always holds the lock."""

_Bin = list[FileSlice]
"""The file slices that become one new file group."""

MAX_SMALL_GROUPS = 32
"""A partition with this many small file groups is due for clustering."""

_TIER_RATIO = 4
"""Busy groups count as being of like size within this factor."""

_MAX_GROUPS_IN_TIER = 5


@dataclass(frozen=True)
class ClusteringResult:
    """What a clustering rewrote, over all its commits."""

    requested_time: str | None = None
    """The time of the last commit; None if there was nothing to do."""
    num_file_groups: int = 0
    """How many file groups were replaced."""
    num_files_written: int = 0


def cluster(
    context: TableContext, sort_by: Sequence[str] = (), *, min_groups: int = 1
) -> ClusteringResult:
    """Cluster each partition that has at least `min_groups` small file groups."""
    clustering = _Clustering(context, sort_by, min_groups=min_groups)
    with context.clustering_mutex:
        while with_retries(context, clustering.step):
            pass
    return clustering.result


def is_clustering_due(snapshot: Snapshot) -> bool:
    """Whether a partition has too many small file groups.

    Our own writes join small groups, so this is for what other engines leave.
    """
    config = snapshot.config
    counts = (
        sum(one.size < config.small_file_bytes for one in snapshot.slices(partition))
        for partition in snapshot.partitions()
    )
    is_crowded = (
        ServicePolicy.from_config(config).clusters and max(counts, default=0) >= MAX_SMALL_GROUPS
    )
    return is_crowded and not is_bucketed(snapshot.state)


def join_busy_groups(
    context: TableContext, between_writes: Callable[[], AbstractContextManager[None]]
) -> None:
    """Cluster some of the groups that `find_busy_groups` finds, the smallest first.

    Writers wait meanwhile, since those that make the groups busy would always get in first.
    """
    memory = context.runtime.memory
    with (
        context.clustering_mutex,
        between_writes(),
        memory.reserve_once(memory.working_bytes),
        context.lock.held(),
    ):
        snapshot = Snapshot(context.current())
        target = WriteTarget(context, snapshot)
        tiers = ({one.group for one in slices} for slices in find_busy_groups(snapshot))
        bins = [one for tier in tiers for one in _pack_bins(target, tier) if len(one) > 1]
        bins.sort(key=lambda slices: sum(one.size for one in slices))
        if bins:
            _rewrite_bins(target, next(_split_by_size(bins, _BUSY_STEP_BYTES)), sort_by=())


def find_busy_groups(snapshot: Snapshot) -> list[list[FileSlice]]:
    """Find sets of file groups of like size that updates keep hitting.

    Each group that an upsert touches costs it a log file, and a stream of inserts and updates makes
    ever more groups. Joining only those of like size rewrites a row just a few times.
    """
    config = snapshot.config
    if not (ServicePolicy.from_config(config).clusters and config.small_file_bytes):
        return []
    tiers: dict[tuple[str, int], list[FileSlice]] = {}
    for one in snapshot.all_slices():
        if one.logs and config.small_file_bytes <= one.size <= config.max_file_bytes // 2:
            tier = int(math.log(one.size / config.small_file_bytes, _TIER_RATIO))
            tiers.setdefault((one.partition, tier), []).append(one)
    full = [slices for slices in tiers.values() if len(slices) >= _MAX_GROUPS_IN_TIER]
    return full if full and not is_bucketed(snapshot.state) else []


class _Clustering:
    """One run over the file groups that a table had when it began, with a commit at each step."""

    def __init__(
        self, context: TableContext, sort_by: Sequence[str] = (), *, min_groups: int = 1
    ) -> None:
        self.result = ClusteringResult()
        self._context = context
        self._sort_by = sort_by
        self._min_groups = min_groups
        self._remaining: set[FileGroupId] | None = None
        self._last_step_failed = False

    def step(self, snapshot: Snapshot) -> bool:
        """Rewrite the next bins in one commit. Returns whether work remains.

        `with_retries` repeats a step that failed while it holds the lock, so that one is small.
        """
        max_bytes = _LOCKED_STEP_BYTES if self._last_step_failed else _STEP_BYTES
        self._last_step_failed = True  # until it is seen to succeed
        target = WriteTarget(self._context, snapshot)
        if is_bucketed(snapshot.state):
            raise UnsupportedError(
                "a bucketed table cannot be clustered, since its file groups are fixed; compact "
                "it, or copy its rows to a table without buckets"
            )
        sort_by = self._sort_by or target.config.names(SORT_COLUMNS)
        check_sortable(target.schema.arrow, sort_by)

        if self._remaining is None:
            self._remaining = self._find_small_groups(target)
        # A sort that was asked for is worth rewriting a file group on its own.
        all_bins = [
            one for one in _pack_bins(target, self._remaining) if len(one) > 1 or self._sort_by
        ]
        bins = next(_split_by_size(all_bins, max_bytes), [])
        if bins:
            time = _rewrite_bins(target, bins, sort_by)
            groups = {one.group for slices in bins for one in slices}
            self._remaining -= groups
            self.result = ClusteringResult(
                time,
                self.result.num_file_groups + len(groups),
                self.result.num_files_written + len(bins),
            )
        self._last_step_failed = False
        return len(bins) < len(all_bins)

    def _find_small_groups(self, target: WriteTarget) -> set[FileGroupId]:
        # Above half the target, a group would be rewritten again and again for little gain.
        default = _target_bytes(target) if self._sort_by else _target_bytes(target) // 2
        limit = target.config.number(_SMALL_BYTES_PROPERTY, default)
        groups = set()
        for partition in target.snapshot.partitions():
            small = {one.group for one in target.snapshot.slices(partition) if one.size <= limit}
            if len(small) >= self._min_groups:
                groups |= small
        return groups


def _target_bytes(target: WriteTarget) -> int:
    return target.config.number(_TARGET_BYTES_PROPERTY, target.config.max_file_bytes)


def _pack_bins(target: WriteTarget, among: Collection[FileGroupId]) -> Iterator[_Bin]:
    """Pack these file groups into bins of the target size, partition by partition.

    The oldest come first, so that rows that were written together stay together.
    """
    for partition in target.snapshot.partitions():
        slices = [one for one in target.snapshot.slices(partition) if one.group in among]
        unclaimed = [one for one in slices if not target.pending.claims(one.group)]
        unclaimed.sort(key=lambda one: one.base_instant)
        for run in _split_by_size([[one] for one in unclaimed], _target_bytes(target)):
            yield [one for (one,) in run]


def _split_by_size(bins: list[_Bin], max_bytes: int) -> Iterator[list[_Bin]]:
    """Split bins into consecutive runs of at most `max_bytes`, or of one bin if that is larger."""
    run: list[_Bin] = []
    total = 0
    for slices in bins:
        size = sum(one.size for one in slices)
        if run and total + size > max_bytes:
            yield run
            run, total = [], 0
        run.append(slices)
        total += size
    if run:
        yield run


def _rewrite_bins(target: WriteTarget, bins: list[_Bin], sort_by: Sequence[str]) -> str:
    """Replace the file groups of each bin with a new one, in one commit. Returns its time."""
    slices = [one for members in bins for one in members]
    if any(one.logs for one in slices):
        check_mergeable(target.reader)
    replaced: dict[str, list[str]] = {}
    for one in slices:
        replaced.setdefault(one.partition, []).append(one.file_id)
    action = CLUSTERING if target.config.version > 6 else REPLACE_COMMIT
    read_write_set = ReadWriteSet({one.group for one in slices})
    plan = encode_clustering_plan(bins, sort_by)
    memory, state = target.runtime.memory, target.snapshot.state
    with (
        memory.reserve_once(3 * memory.step_bytes if sort_by else memory.working_bytes),
        begin_commit(
            target.context, state, action, read_write_set, target.schema, plan
        ) as inflight,
        closing(target.written_keys),
    ):
        # A sort takes all the memory that was reserved.
        one_at_a_time = bool(sort_by) or len(bins) == 1
        written = target.runtime.map(
            lambda one: _write_bin(target, inflight, one, sort_by), bins, inline=one_at_a_time
        )
        stats = list(written)
        inflight.commit(CommitMetadata("CLUSTER", stats, replaced=replaced), target.schema)
        target.written_keys.add_to_index()
    return inflight.time


def _write_bin(
    target: WriteTarget, inflight: InflightCommit, slices: _Bin, sort_by: Sequence[str]
) -> WriteStat:
    """Write a bin's rows as one base file.

    They keep their commit time, so incremental reads do not see them again.
    """
    partition = slices[0].partition
    name = BaseName(target.new_file_id(), inflight.time, inflight.token)
    constants = location_columns(partition, str(name))
    tables: Iterable[pa.Table] = (rows for one in slices for rows in read_slice(target.reader, one))
    if sort_by:
        tables = external_sort(tables, sort_by, target.runtime.memory.step_bytes)
    if indexes := inflight.indexes:
        tables = indexes.track_ranges((partition, str(name)), constants, tables)
        tables = indexes.track_row_keys(tables, KeyEvent.ADDED, (partition, name.file_id))
    tables = target.written_keys.track_base_file(DataFile(partition, name, 0), tables)
    with inflight.output(partition, name) as file:
        count = write_parquet_rows(target, file, constants, tables)
        size = file.tell()
    return WriteStat(partition, name.file_id, str(name), size, num_writes=count, num_inserts=count)
