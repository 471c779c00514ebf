"""Assigning rows to file groups."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from hudi_flight_engine.arrow.arrays import Indices, Mask, consolidate, group_positions, take
from hudi_flight_engine.config.table_config import TableConfig
from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError
from hudi_flight_engine.index.lookup import KeyLocations
from hudi_flight_engine.keygen import Buckets, bucket_file_id, bucket_of_file
from hudi_flight_engine.read.merger import NONE
from hudi_flight_engine.runtime.spill import RowPicker, RowSet
from hudi_flight_engine.schema.columns import FILE_NAME, RECORD_KEY
from hudi_flight_engine.timeline.file_system_view import FileGroupId, FileSlice
from hudi_flight_engine.timeline.state import TableState
from hudi_flight_engine.write.batch import KeyedBatch
from hudi_flight_engine.write.plan import FileGroupEdit, Place, WritePlan, counts_of
from hudi_flight_engine.write.target import WriteTarget

_SETTINGS = "hoodie.bucket.index.num.buckets and hoodie.bucket.index.hash.field"
_INDEX_FOLDER = ".hoodie/.bucket_index"
_NON_BLOCKING_FILE_ID = "-0000-0000-0000-000000000000-0"


def verified_buckets(target: WriteTarget) -> Buckets | None:
    """How new keys must be spread, if the table prescribes that."""
    state = target.snapshot.state
    if state.storage.names(_INDEX_FOLDER):
        raise UnsupportedError("new keys with consistent hashing or per-partition bucket counts")
    buckets = Buckets.for_table(target.config)
    numbers = {bucket_of_file(file_id) for file_id in _file_ids(state)}
    if buckets is None:
        if _looks_bucketed(target.config, numbers):
            raise UnsupportedError(f"new keys in a bucketed table, until it is given {_SETTINGS}")
        return None

    fits = all(number is not None and number < buckets.count for number in numbers)
    if sample := target.sample():
        stored_in = bucket_of_file(sample[FILE_NAME][0].as_py())
        fits &= bool((buckets.of(sample[RECORD_KEY]) == stored_in).all())
    if not fits:
        raise InvalidRequestError(f"{_SETTINGS} do not match the table's files")
    return buckets


def is_bucketed(state: TableState) -> bool:
    numbers = {bucket_of_file(file_id) for file_id in _file_ids(state)}
    return (
        Buckets.for_table(state.config) is not None
        or _looks_bucketed(state.config, numbers)
        or bool(state.storage.names(_INDEX_FOLDER))
    )


def check_not_non_blocking(state: TableState) -> None:
    """Such writers check no conflicts, so what we decide from the stored rows might not hold."""
    if any(file_id.endswith(_NON_BLOCKING_FILE_ID) for file_id in _file_ids(state)):
        raise UnsupportedError("writing to a table that uses non-blocking concurrency control")


def _looks_bucketed(config: TableConfig, numbers: set[int | None]) -> bool:
    declared = config.text("hoodie.index.type").upper() == "BUCKET"
    return declared or bool(numbers and None not in numbers)


def _file_ids(state: TableState) -> list[str]:
    return [
        file_id
        for groups in state.files.partitions.values()
        for file_id, group in groups.items()
        if not group.replaced_by
    ]


SMALL_GROUPS_WITH_LOGS = 4
"""How many a partition may collect before new rows join one, which merges its logs early."""


def new_rows(
    target: WriteTarget, batch: KeyedBatch, rows: Indices | None = None
) -> dict[Place, RowSet]:
    """These rows of the batch, or all, by where they must go."""
    codes = batch.path_codes if rows is None else batch.path_codes[rows]
    if len(codes) == 0:
        return {}
    source = consolidate(batch.rows, num_partitions=len(batch.paths))
    pick, buckets = RowPicker(source, target.config.max_file_bytes // 8), verified_buckets(target)
    placed: dict[Place, RowSet] = {}
    for code, members in group_positions(codes):
        own, partition = members if rows is None else rows[members], batch.paths[code]
        if buckets is None:
            placed[partition, None] = pick(own)
            continue
        keys = take(batch.rows.select([RECORD_KEY]), own)[RECORD_KEY]
        placed |= {(partition, n): pick(own[same]) for n, same in group_positions(buckets.of(keys))}
    return placed


def with_new_rows_placed(target: WriteTarget, plan: WritePlan) -> WritePlan:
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
    target: WriteTarget
    edits: dict[FileGroupId, FileGroupEdit]
    afresh: bool
    """Whether to leave all existing file groups alone."""

    def by_size(self, partition: str, rows: RowSet) -> None:
        """New keys go to base files, the only place where Spark's index looks."""
        config = self.target.config
        size = rows.nbytes  # it stands in for the size on disk, which is nearly always less
        small = self._small_group(partition) if size < config.small_file_bytes else None
        if small and small.size + size <= config.max_file_bytes:
            self._add(FileGroupEdit(*small.group, small, rows))
            return
        for share in rows.split(config.max_file_bytes):
            self._add(FileGroupEdit(partition, self.target.new_file_id(), None, share))

    def by_bucket(self, partition: str, bucket: int, rows: RowSet, may_log: bool) -> None:
        for current in self._slices(partition):
            if bucket_of_file(current.file_id) == bucket:
                logs = may_log and self.target.config.merge_on_read
                self._add(FileGroupEdit(*current.group, current, rows, rewrite=not logs))
                return
        self._add(
            FileGroupEdit(partition, bucket_file_id(bucket, self.target.new_file_id()), None, rows)
        )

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

    def _add(self, edit: FileGroupEdit) -> None:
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


def place(
    target: WriteTarget, batch: KeyedBatch, standing: KeyLocations, operation: str
) -> WritePlan:
    """The batch has one row for each key."""
    is_row = batch.is_row
    applies = ~standing.row_is_late
    exists = standing.row_live_counts > 0
    puts = is_row & applies

    is_home = _homes(batch, standing) & puts[standing.rows]
    is_live = standing.live_counts > 0
    is_removed = is_live & applies[standing.rows] & ~is_home
    # Spark's index sees deleted base rows too, so a duplicate must really go.
    needs_rewrite = standing.is_duplicated | (
        is_removed & (standing.row_live_counts[standing.rows] > 1)
    )
    needs_rewrite |= is_home & standing.log_would_lose
    if target.config.merging.fill:
        needs_rewrite |= is_home & ~is_live  # a reader would fill in from the deleted row

    edits = []
    pick, pick_stored = RowPicker(batch.rows), RowPicker(standing.found.versions)
    touched = np.flatnonzero(is_home | is_removed)
    for number, members in group_positions(standing.slice_numbers[touched]):
        pairs = touched[members]
        current = standing.found.slices[number]
        edit = FileGroupEdit(
            *current.group,
            current,
            inserts=pick(standing.rows[pairs[is_home[pairs] & ~is_live[pairs]]]),
            updates=pick(standing.rows[pairs[is_home[pairs] & is_live[pairs]]]),
            removals=pick_stored(standing.live_versions[pairs[is_removed[pairs]]]),
            rewrite=not target.config.merge_on_read or bool(needs_rewrite[pairs].any()),
        )
        edits.append(edit)

    homeless = puts.copy()
    homeless[standing.rows[is_home]] = False
    deletes = standing.row_live_counts * (applies & ~is_row)
    effects = np.column_stack([puts & ~exists, puts & exists, deletes])
    return WritePlan(
        operation,
        edits,
        counts_of(effects),
        reads=batch.partitions_read,
        new_rows=new_rows(target, batch, np.flatnonzero(homeless)),
        effects=effects,
    )


def _homes(batch: KeyedBatch, standing: KeyLocations) -> Mask:
    """The one slice for each row: where its key lives, or else the one that it left.

    Spark doubles a key that comes back in another file group.
    """
    codes = {path: code for code, path in enumerate(batch.paths)}
    slice_paths = np.array([codes.get(one.partition, NONE) for one in standing.found.slices], int)
    fitting = np.flatnonzero(slice_paths[standing.slice_numbers] == batch.path_codes[standing.rows])
    merits: Indices = fitting + len(standing.rows) * (standing.live_counts[fitting] > 0)
    best = np.full(len(batch.path_codes), NONE)
    np.maximum.at(best, standing.rows[fitting], merits)
    is_home = np.zeros(len(standing.rows), np.bool_)
    is_home[fitting] = merits == best[standing.rows[fitting]]
    return is_home
