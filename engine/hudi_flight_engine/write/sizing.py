"""Choosing file groups for rows that have none yet."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from hudi_flight_engine.arrays import Indices, consolidate, group_by, take
from hudi_flight_engine.commit.pending import Group
from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.keygen import bucket_file_id, bucket_of_file
from hudi_flight_engine.memory.rowset import Picker, RowSet
from hudi_flight_engine.schema.meta import RECORD_KEY
from hudi_flight_engine.timeline.slices import FileSlice
from hudi_flight_engine.write.batch import Batch
from hudi_flight_engine.write.buckets import buckets_of
from hudi_flight_engine.write.edits import Edit, Place, WritePlan
from hudi_flight_engine.write.target import Target

SMALL_GROUPS_WITH_LOGS = 4
"""How many a partition may collect before new rows join one, which merges its logs early."""


def new_rows(target: Target, batch: Batch, rows: Indices | None = None) -> dict[Place, RowSet]:
    """These rows of the batch, or all, by where they must go."""
    codes = batch.path_codes if rows is None else batch.path_codes[rows]
    if len(codes) == 0:
        return {}
    source = consolidate(batch.rows, ways=len(batch.paths))
    pick, buckets = Picker(source, target.config.max_file_bytes // 8), buckets_of(target)
    placed: dict[Place, RowSet] = {}
    for code, members in group_by(codes):
        own, partition = members if rows is None else rows[members], batch.paths[code]
        if buckets is None:
            placed[partition, None] = pick(own)
            continue
        keys = take(batch.rows.select([RECORD_KEY]), own)[RECORD_KEY]
        placed |= {(partition, n): pick(own[same]) for n, same in group_by(buckets.of(keys))}
    return placed


def with_new_rows_placed(target: Target, plan: WritePlan) -> WritePlan:
    if not plan.new_rows:
        return plan
    _check_not_nested({partition for partition, _ in plan.new_rows}, target.snapshot.partitions())
    placer = _Placer(target, {edit.group: edit for edit in plan.edits}, plan.replaced is not None)
    for (partition, bucket), rows in plan.new_rows.items():
        if bucket is None:
            placer.by_size(partition, rows)
        else:
            # An append may repeat a stored key, which a log would replace.
            placer.by_bucket(partition, bucket, rows, may_log=plan.operation == "UPSERT")
    return replace(plan, edits=list(placer.edits.values()), new_rows={})


@dataclass
class _Placer:
    target: Target
    edits: dict[Group, Edit]
    afresh: bool
    """Whether to leave all existing file groups alone."""

    def by_size(self, partition: str, rows: RowSet) -> None:
        """New keys go to base files, the only place where Spark's index looks."""
        config = self.target.config
        size = rows.nbytes  # it stands in for the size on disk, which is nearly always less
        small = self._small_group(partition) if size < config.small_file_bytes else None
        if small and small.size + size <= config.max_file_bytes:
            self._add(Edit(*small.group, small, rows))
            return
        for share in rows.split(config.max_file_bytes):
            self._add(Edit(partition, self.target.new_file_id(), None, share))

    def by_bucket(self, partition: str, bucket: int, rows: RowSet, may_log: bool) -> None:
        for current in self._slices(partition):
            if bucket_of_file(current.file_id) == bucket:
                logs = may_log and self.target.config.merge_on_read
                self._add(Edit(*current.group, current, rows, rewrite=not logs))
                return
        self._add(Edit(partition, bucket_file_id(bucket, self.target.new_file_id()), None, rows))

    def _small_group(self, partition: str) -> FileSlice | None:
        config = self.target.config
        small = [one for one in self._slices(partition) if one.size < config.small_file_bytes]
        free = [one for one in small if not self.target.pending.claims(one.group)]

        def stays_in_logs(one: FileSlice) -> bool:
            edit = self.edits.get(one.group)
            return not edit.rewrite if edit else bool(one.logs)

        choices = [one for one in free if not stays_in_logs(one)]
        may_merge = not config.captures_changes and not config.merging.needs_java
        if not choices and may_merge and len(small) >= SMALL_GROUPS_WITH_LOGS:
            choices = free
        return min(choices, key=lambda one: (one.group not in self.edits, one.size), default=None)

    def _slices(self, partition: str) -> list[FileSlice]:
        return [] if self.afresh else self.target.snapshot.slices(partition)

    def _add(self, edit: Edit) -> None:
        known = self.edits.get(edit.group)
        self.edits[edit.group] = known + edit if known else edit


def _check_not_nested(new: Iterable[str], existing: Iterable[str]) -> None:
    """Hudi stops descending at the first folder that is a partition."""
    new = set(new)
    known = new.union(existing)
    for path in known:
        parent = path.rpartition("/")[0]
        while parent:
            if parent in known and (parent in new or path in new):
                raise InvalidRequestError(
                    f'the partition "{path}" would lie inside the partition "{parent}"; '
                    "values with a slash need a table with URL-encoded paths"
                )
            parent = parent.rpartition("/")[0]
