"""Assigning rows to file groups.

- An update or a delete goes to the file group that stores its key. Copy-on-write rewrites that
  group, and merge-on-read adds a log file to it.
- A new key goes to a base file on both table types, since Spark's index looks nowhere else. Few new
  rows join a small file group, by rewriting it. Many start new groups.
- A deleted key that returns goes back to the file group that it left, if that still has a trace of
  it. In another group, Spark would show it twice.

Merge-on-read rewrites a group after all when a log could not express the change: when the new row
has a lower ordering value than a deleted one, or when the base file holds its key twice.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from hudi_flight_engine.arrow.arrays import Indices, Mask, consolidate, group_positions, take
from hudi_flight_engine.config.table_config import TableConfig
from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError
from hudi_flight_engine.index.lookup import KeyLocations
from hudi_flight_engine.keygen.buckets import Buckets, bucket_file_id, bucket_of_file
from hudi_flight_engine.read.merger import NONE
from hudi_flight_engine.read.record_positions import with_positions
from hudi_flight_engine.runtime.spill import CHUNK_BYTES, RowPicker, RowSet
from hudi_flight_engine.schema.columns import FILE_NAME, RECORD_KEY
from hudi_flight_engine.timeline.file_system_view import FileGroupId, FileSlice
from hudi_flight_engine.timeline.state import TableState
from hudi_flight_engine.write.batch import KeyedBatch, TaggedBatch
from hudi_flight_engine.write.plan import (
    FileGroupEdit,
    InsertLocation,
    WritePlan,
    WriteTarget,
    sum_row_counts,
)

SMALL_GROUPS_WITH_LOGS = 4
"""How many a partition may collect before new rows join one, which merges its logs early."""
_BULK_SHARE = 1 / 8
"""New rows of this share of the small file limit join one at once, as few rewrites fill it."""

_BUCKET_SETTINGS = "hoodie.bucket.index.num.buckets and hoodie.bucket.index.hash.field"
BUCKET_INDEX_FOLDER = ".hoodie/.bucket_index"
_NON_BLOCKING_FILE_ID = "-0000-0000-0000-000000000000-0"


def assign_file_groups(target: WriteTarget, tagged: TaggedBatch) -> WritePlan:
    """Plan the edits of the file groups that know a batch's keys, and set the new rows aside."""
    batch, locations, applies = tagged.batch, tagged.locations, tagged.applies
    is_row = batch.is_row
    is_written = is_row & applies

    # These masks have an entry for each pair of a row and a file slice that has held its key.
    receives_row = _choose_file_slices(batch, locations) & is_written[locations.rows]
    is_live = locations.live_counts > 0
    loses_row = is_live & applies[locations.rows] & ~receives_row
    # Spark's index sees deleted base rows too, so a duplicate must really go.
    needs_rewrite = locations.is_duplicated | (
        loses_row & (locations.row_live_counts[locations.rows] > 1)
    )
    needs_rewrite |= receives_row & locations.log_would_lose
    if target.config.merge_rules.partial_update_mode:
        needs_rewrite |= receives_row & ~is_live  # a reader would fill in from the deleted row

    edits = []
    pick = RowPicker(with_positions(batch.rows, locations.row_positions(receives_row)))
    pick_stored = RowPicker(with_positions(locations.found.versions, locations.version_positions))
    touched = np.flatnonzero(receives_row | loses_row)
    for number, members in group_positions(locations.slice_numbers[touched]):
        pairs = touched[members]
        rewrite = not target.config.merge_on_read or bool(needs_rewrite[pairs].any())
        if not rewrite:  # a log block has this order, so its rows are copied only once
            pairs = pairs[locations.positions[pairs].argsort(kind="stable")]
        current = locations.found.slices[number]
        edit = FileGroupEdit(
            *current.group,
            current,
            inserts=pick(locations.rows[pairs[receives_row[pairs] & ~is_live[pairs]]]),
            updates=pick(locations.rows[pairs[receives_row[pairs] & is_live[pairs]]]),
            removals=pick_stored(locations.live_versions[pairs[loses_row[pairs]]]),
            rewrite=rewrite,
        )
        edits.append(edit)

    is_unassigned = is_written.copy()
    is_unassigned[locations.rows[receives_row]] = False
    exists = locations.row_live_counts > 0
    deletes = locations.row_live_counts * (applies & ~is_row)
    counts_by_row = np.column_stack([is_written & ~exists, is_written & exists, deletes])
    return WritePlan(
        "UPSERT",
        edits,
        sum_row_counts(counts_by_row),
        reads=batch.partitions_read,
        new_rows=group_new_rows(target, batch, np.flatnonzero(is_unassigned)),
        counts_by_row=counts_by_row,
        num_repeats=batch.num_repeats,
    )


def _choose_file_slices(batch: KeyedBatch, locations: KeyLocations) -> Mask:
    """Mark one slice in each row's partition: where its key lives, or else the one that it left."""
    codes = {path: code for code, path in enumerate(batch.paths)}
    slice_paths = np.array([codes.get(one.partition, NONE) for one in locations.found.slices], int)
    rows = locations.rows
    candidates = np.flatnonzero(slice_paths[locations.slice_numbers] == batch.path_codes[rows])
    scores: Indices = candidates + len(rows) * (locations.live_counts[candidates] > 0)
    best = np.full(batch.num_rows, NONE)
    np.maximum.at(best, rows[candidates], scores)
    is_chosen = np.zeros(len(rows), np.bool_)
    is_chosen[candidates] = scores == best[rows[candidates]]
    return is_chosen


# New keys


def group_new_rows(
    target: WriteTarget, batch: KeyedBatch, rows: Indices | None = None
) -> dict[InsertLocation, RowSet]:
    """Group these rows of the batch, or all of them, by partition and bucket."""
    codes = batch.path_codes if rows is None else batch.path_codes[rows]
    if len(codes) == 0:
        return {}
    source = consolidate(batch.rows, num_partitions=len(batch.paths))
    pick, buckets = RowPicker(source, new_chunk_bytes(target)), verified_buckets(target)
    grouped: dict[InsertLocation, RowSet] = {}
    for code, members in group_positions(codes):
        own, partition = members if rows is None else rows[members], batch.paths[code]
        if buckets is None:
            grouped[partition, None] = pick(own)
            continue
        keys = take(batch.rows.select([RECORD_KEY]), own)[RECORD_KEY]
        grouped |= {
            (partition, n): pick(own[same]) for n, same in group_positions(buckets.assign(keys))
        }
    return grouped


def new_chunk_bytes(target: WriteTarget) -> int:
    """The most new rows in one chunk, which is the unit in which they are shared among files."""
    return min(CHUNK_BYTES, target.config.max_file_bytes // 8)


def assign_new_rows(target: WriteTarget, plan: WritePlan) -> WritePlan:
    """Give the new rows of a finished plan their file groups, so that it has only edits."""
    if not plan.new_rows:
        return plan
    _check_not_nested({partition for partition, _ in plan.new_rows}, target.snapshot.partitions())
    assigner = _InsertAssigner(
        target, {edit.group: edit for edit in plan.edits}, plan.replaced is not None
    )
    for (partition, bucket), rows in plan.new_rows.items():
        if bucket is None:
            assigner.by_size(partition, rows)
        else:
            # An append may repeat a stored key, which a log would replace.
            assigner.by_bucket(partition, bucket, rows, may_log=plan.operation == "UPSERT")
    return replace(plan, edits=list(assigner.edits.values()), new_rows={})


@dataclass
class _InsertAssigner:
    """Adds new rows to a write's edits, in small existing file groups or in new ones."""

    target: WriteTarget
    edits: dict[FileGroupId, FileGroupEdit]
    is_overwrite: bool
    """An overwrite adds rows to no existing file group."""

    def by_size(self, partition: str, rows: RowSet) -> None:
        """Add few rows to a small file group, or split them into new groups of limited size."""
        config = self.target.config
        size = rows.nbytes  # it stands in for the size on disk, which is nearly always less
        small = self._small_group(partition, size) if size < config.small_file_bytes else None
        if small and small.size + size <= config.max_file_bytes:
            self._add(FileGroupEdit(*small.group, small, rows))
            return
        for part in rows.split(config.max_file_bytes):
            self._add(FileGroupEdit(partition, self.target.new_file_id(), None, part))

    def by_bucket(self, partition: str, bucket: int, rows: RowSet, may_log: bool) -> None:
        """Add the rows to their bucket's one file group, which is made if there is none."""
        for current in self._slices(partition):
            if bucket_of_file(current.file_id) == bucket:
                logs = may_log and self.target.config.merge_on_read
                self._add(FileGroupEdit(*current.group, current, rows, rewrite=not logs))
                return
        self._add(
            FileGroupEdit(partition, bucket_file_id(bucket, self.target.new_file_id()), None, rows)
        )

    def _small_group(self, partition: str, new_bytes: int) -> FileSlice | None:
        """Choose the file group that is cheapest to rewrite, if any is cheap."""
        config = self.target.config
        small = [one for one in self._slices(partition) if one.size < config.small_file_bytes]
        free = [one for one in small if not self.target.pending.claims(one.group)]

        def stays_in_logs(one: FileSlice) -> bool:
            edit = self.edits.get(one.group)
            return not edit.rewrite if edit else bool(one.logs)

        choices = [one for one in free if not stays_in_logs(one)]
        may_merge = not config.captures_changes and not config.merge_rules.java_merger
        if not choices and may_merge:
            is_crowded = len(small) >= SMALL_GROUPS_WITH_LOGS
            choices = (
                free if is_crowded or new_bytes >= config.small_file_bytes * _BULK_SHARE else []
            )
        return min(choices, key=lambda one: (one.group not in self.edits, one.size), default=None)

    def _slices(self, partition: str) -> list[FileSlice]:
        return [] if self.is_overwrite else self.target.snapshot.slices(partition)

    def _add(self, edit: FileGroupEdit) -> None:
        known = self.edits.get(edit.group)
        self.edits[edit.group] = known + edit if known else edit


def _check_not_nested(new: Iterable[str], existing: Iterable[str]) -> None:
    """Refuse a partition inside another: Hudi stops descending at the first that it finds."""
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


# Bucketed tables. Hudi records neither that a table is one, nor its number of buckets.


def verified_buckets(target: WriteTarget) -> Buckets | None:
    """Return the table's buckets, if it has any, after checking them against its files."""
    state = target.snapshot.state
    if state.storage.names(BUCKET_INDEX_FOLDER):
        raise UnsupportedError(
            "new keys cannot be added to a table with consistent hashing or per-partition bucket "
            "counts; insert them with Spark"
        )
    buckets = Buckets.for_table(target.config)
    numbers = {bucket_of_file(file_id) for file_id in _file_ids(state)}
    if buckets is None:
        if _looks_bucketed(target.config, numbers):
            raise UnsupportedError(
                "new keys cannot be added to a bucketed table whose buckets are not declared; give "
                f"it {_BUCKET_SETTINGS}"
            )
        return None

    fits = all(number is not None and number < buckets.count for number in numbers)
    if sample := target.sample():
        stored_in = bucket_of_file(sample[FILE_NAME][0].as_py())
        fits &= bool((buckets.assign(sample[RECORD_KEY]) == stored_in).all())
    if not fits:
        raise InvalidRequestError(f"{_BUCKET_SETTINGS} do not match the table's files")
    return buckets


def is_bucketed(state: TableState) -> bool:
    """Whether the properties or the file names show that the table has a bucket index."""
    numbers = {bucket_of_file(file_id) for file_id in _file_ids(state)}
    return (
        Buckets.for_table(state.config) is not None
        or _looks_bucketed(state.config, numbers)
        or bool(state.storage.names(BUCKET_INDEX_FOLDER))
    )


def check_not_non_blocking(state: TableState) -> None:
    """Refuse a table that has writers with non-blocking concurrency control.

    They check no conflicts, so what we decide from the stored rows might not hold.
    """
    if any(file_id.endswith(_NON_BLOCKING_FILE_ID) for file_id in _file_ids(state)):
        raise UnsupportedError(
            "writing to a table that uses non-blocking concurrency control is not supported; write "
            "it with Spark or Flink"
        )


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
