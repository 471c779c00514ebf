"""Clustering: putting the rows of small file groups together in new ones."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from hudi_flight_engine.commit.conflicts import ReadWriteSet
from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.commit.inflight import InflightCommit, begin_commit
from hudi_flight_engine.config.service_policy import ServicePolicy
from hudi_flight_engine.config.table_config import MIB
from hudi_flight_engine.errors import UnsupportedError
from hudi_flight_engine.format.file_names import BaseName
from hudi_flight_engine.metadata.record_index import KeyEvent
from hudi_flight_engine.read.file_group_reader import check_mergeable, read_slice
from hudi_flight_engine.runtime.sorting import check_sortable, external_sort
from hudi_flight_engine.services.retry import with_retries
from hudi_flight_engine.timeline.commit_metadata import CommitMetadata, WriteStat
from hudi_flight_engine.timeline.file_system_view import FileGroupId, FileSlice
from hudi_flight_engine.timeline.instants import CLUSTERING, REPLACE_COMMIT
from hudi_flight_engine.timeline.plans import SORT_COLUMNS, encode_clustering_plan
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.write.handles import location_columns, write_parquet_rows
from hudi_flight_engine.write.partitioner import is_bucketed
from hudi_flight_engine.write.target import WriteTarget

_TARGET_BYTES = "hoodie.clustering.plan.strategy.target.file.max.bytes"
_SMALL_BYTES = "hoodie.clustering.plan.strategy.small.file.limit"
_STEP_BYTES = 2048 * MIB
_LOCKED_STEP_BYTES = 32 * MIB
"""Writers wait for such a step. Any step takes at least one bin."""
_BUSY_STEP_BYTES = 256 * MIB

Bin = list[FileSlice]


@dataclass(frozen=True)
class ClusteringResult:
    requested_time: str | None = None
    """Of the last commit; None if there was nothing to do."""
    num_file_groups: int = 0
    """Those that were replaced."""
    num_files_written: int = 0


class Clustering:
    """One run over the file groups that a table had when it began, a commit at each step."""

    def __init__(
        self, context: TableContext, sort_by: Sequence[str] = (), *, least_groups: int = 1
    ) -> None:
        """Partitions with fewer than `least_groups` small file groups are left alone."""
        self.result = ClusteringResult()
        self._context = context
        self._sort_by = sort_by
        self._least_groups = least_groups
        self._waiting: set[FileGroupId] | None = None
        self._was_overtaken = False

    def step(self, snapshot: Snapshot) -> bool:
        """Returns whether work remains. A step that failed is taken again under the lock."""
        most_bytes = _LOCKED_STEP_BYTES if self._was_overtaken else _STEP_BYTES
        self._was_overtaken = True
        target = WriteTarget(self._context, snapshot, snapshot.schema)
        if is_bucketed(snapshot.state):
            raise UnsupportedError("clustering a bucketed table, whose file groups are fixed")
        sort_by = self._sort_by or target.config.names(SORT_COLUMNS)
        check_sortable(target.schema.arrow, sort_by)

        if self._waiting is None:
            self._waiting = self._candidates(target)
        # A sort that was asked for is worth rewriting a file group on its own.
        all_bins = [one for one in _bins(target, self._waiting) if len(one) > 1 or self._sort_by]
        bins = next(_runs(all_bins, most_bytes), [])
        if bins:
            time = _replace(target, bins, sort_by)
            groups = {one.group for slices in bins for one in slices}
            self._waiting -= groups
            self.result = ClusteringResult(
                time,
                self.result.num_file_groups + len(groups),
                self.result.num_files_written + len(bins),
            )
        self._was_overtaken = False
        return len(bins) < len(all_bins)

    def _candidates(self, target: WriteTarget) -> set[FileGroupId]:
        # Above half the target, a group would be rewritten again and again for little gain.
        usual = _target_bytes(target) if self._sort_by else _target_bytes(target) // 2
        limit = target.config.number(_SMALL_BYTES, usual)
        groups = set()
        for partition in target.snapshot.partitions():
            small = {one.group for one in target.snapshot.slices(partition) if one.size <= limit}
            if len(small) >= self._least_groups:
                groups |= small
        return groups


def join_busy_groups(context: TableContext) -> None:
    """Under the lock, since the writes that make them busy would always get in first."""
    memory = context.runtime.memory
    with context.clustering_mutex, memory.reserve_once(memory.working_bytes), context.lock.held():
        snapshot = Snapshot(context.current())
        target = WriteTarget(context, snapshot, snapshot.schema)
        tiers = ({one.group for one in slices} for slices in busy_groups(snapshot))
        bins = [one for tier in tiers for one in _bins(target, tier) if len(one) > 1]
        if bins:
            _replace(target, next(_runs(bins, _BUSY_STEP_BYTES)), sort_by=())


def _target_bytes(target: WriteTarget) -> int:
    return target.config.number(_TARGET_BYTES, target.config.max_file_bytes)


def _bins(target: WriteTarget, among: Collection[FileGroupId]) -> Iterator[Bin]:
    """Oldest first, so that rows that were written together stay together."""
    for partition in target.snapshot.partitions():
        slices = [one for one in target.snapshot.slices(partition) if one.group in among]
        free = [one for one in slices if not target.pending.claims(one.group)]
        free.sort(key=lambda one: one.base_instant)
        for run in _runs([[one] for one in free], _target_bytes(target)):
            yield [one for (one,) in run]


def _runs(bins: list[Bin], most_bytes: int) -> Iterator[list[Bin]]:
    run: list[Bin] = []
    total = 0
    for slices in bins:
        size = sum(one.size for one in slices)
        if run and total + size > most_bytes:
            yield run
            run, total = [], 0
        run.append(slices)
        total += size
    if run:
        yield run


def _replace(target: WriteTarget, bins: list[Bin], sort_by: Sequence[str]) -> str:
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
        begin_commit(target.context, state, action, read_write_set, target.schema, plan) as opened,
    ):
        alone = bool(sort_by) or len(bins) == 1  # a sort takes all the memory that was reserved
        written = target.runtime.map(
            lambda one: _write(target, opened, one, sort_by), bins, inline=alone
        )
        stats = list(written)
        opened.commit(CommitMetadata("CLUSTER", stats, replaced=replaced), target.schema)
    return opened.time


def _write(
    target: WriteTarget, opened: InflightCommit, slices: Bin, sort_by: Sequence[str]
) -> WriteStat:
    """The rows keep their commit time, so incremental reads do not see them again."""
    partition = slices[0].partition
    name = BaseName(target.new_file_id(), opened.time, opened.token)
    constants = location_columns(partition, str(name))
    tables: Iterable[pa.Table] = (rows for one in slices for rows in read_slice(target.reader, one))
    if sort_by:
        tables = external_sort(tables, sort_by, target.runtime.memory.step_bytes)
    if indexes := opened.indexes:
        tables = indexes.measured((partition, str(name)), constants, tables)
        tables = indexes.noted(tables, KeyEvent.CAME, (partition, name.file_id))
    with opened.output(partition, name) as file:
        count = write_parquet_rows(target, file, constants, tables)
        size = file.tell()
    return WriteStat(partition, name.file_id, str(name), size, num_writes=count, num_inserts=count)


MOST_SMALL_GROUPS = 32

_TIER_RATIO = 4

_MOST_IN_A_TIER = 5


def busy_groups(snapshot: Snapshot) -> list[list[FileSlice]]:
    """Sets of file groups of like size that updates keep hitting, at the cost of a log for each.

    A stream of inserts and updates makes ever more of them. Joining only those of like size
    rewrites a row just a few times.
    """
    config = snapshot.config
    if not (ServicePolicy.of(config).clusters and config.small_file_bytes):
        return []
    tiers: dict[tuple[str, int], list[FileSlice]] = {}
    for one in snapshot.all_slices():
        if one.logs and config.small_file_bytes <= one.size <= config.max_file_bytes // 2:
            tier = int(math.log(one.size / config.small_file_bytes, _TIER_RATIO))
            tiers.setdefault((one.partition, tier), []).append(one)
    full = [slices for slices in tiers.values() if len(slices) >= _MOST_IN_A_TIER]
    return full if full and not is_bucketed(snapshot.state) else []


def is_clustering_due(snapshot: Snapshot) -> bool:
    """Our own writes join small groups, so this is for what other writers leave."""
    config = snapshot.config
    counts = (
        sum(one.size < config.small_file_bytes for one in snapshot.slices(partition))
        for partition in snapshot.partitions()
    )
    is_crowded = ServicePolicy.of(config).clusters and max(counts, default=0) >= MOST_SMALL_GROUPS
    return is_crowded and not is_bucketed(snapshot.state)


def cluster(
    context: TableContext, sort_by: Sequence[str] = (), *, least_groups: int = 1
) -> ClusteringResult:
    clustering = Clustering(context, sort_by, least_groups=least_groups)
    with context.clustering_mutex:
        while with_retries(context, clustering.step):
            pass
    return clustering.result
