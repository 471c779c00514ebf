"""Restore: one new commit that makes the rows what they were at an earlier time."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.arrays import (
    Mask,
    dictionary_encode,
    filter_rows,
    group_positions,
    take,
    to_mask,
)
from hudi_flight_engine.cdc.matching import (
    IDENTITY,
    ROW_BYTES,
    RowMatcher,
    SnapshotSlices,
    group_by_key_scope,
    has_changed,
    index_identities,
    join_identities,
    partition_by_key,
)
from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.commit.idempotency import WriteResult
from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError
from hudi_flight_engine.keygen import Buckets, bucket_file_id, bucket_of_file
from hudi_flight_engine.read.file_group_reader import count_live_rows, open_slice, read_slice
from hudi_flight_engine.read.reader import SnapshotReader
from hudi_flight_engine.runtime.spill import RowSet, SpillFile
from hudi_flight_engine.schema.columns import RECORD_KEY
from hudi_flight_engine.services.retry import with_retries
from hudi_flight_engine.timeline.commit_metadata import RowCounts
from hudi_flight_engine.timeline.file_system_view import FileGroupId, FileSlice
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.timeline.time_travel import TimeTravel
from hudi_flight_engine.timeline.times import TimeLike
from hudi_flight_engine.write.coordinator import WriteCoordinator
from hudi_flight_engine.write.partitioner import verified_buckets
from hudi_flight_engine.write.plan import FileGroupEdit, WritePlan, combine_plans
from hudi_flight_engine.write.request import Author, CommitOptions, ServiceChange, WriteRequest
from hudi_flight_engine.write.target import WriteTarget

_PLACE = "place"

_SliceSource = tuple[SnapshotReader, FileSlice]


class _RowDifference:
    def __init__(self, target: WriteTarget) -> None:
        self.lost: dict[FileGroupId, RowSet] = defaultdict(RowSet)
        """The identities of the past's rows that are gone, by the file group that they had."""
        self.added: dict[FileGroupId, RowSet] = defaultdict(RowSet)
        self.counts = RowCounts()
        """Of the way back to the past."""
        self._step = target.runtime.memory.step_bytes
        # With a fill mode, a late row changes values and leaves the sequence number alone.
        self._trusts_numbers = not target.config.merging.fill
        self._file = SpillFile()

    def compare(
        self, then: SnapshotSlices, now: SnapshotSlices, groups: Sequence[FileGroupId]
    ) -> None:
        """Take in some file groups, among which a key means one row."""
        past = [(then.reader, one) for one in then.select(groups)]
        sources = [*past, *((now.reader, one) for one in now.select(groups))]

        def total_bytes() -> int:
            return ROW_BYTES * sum(count_live_rows(*one) for one in sources)

        for rows in partition_by_key(_identities(sources), total_bytes, self._step):
            places = np.asarray(rows[_PLACE])
            differing = np.flatnonzero(self._differs(rows, places < len(past)))
            for place, members in group_positions(places[differing]):
                side = self.lost if place < len(past) else self.added
                identities = take(rows.select(IDENTITY.names), differing[members])
                side[sources[place][1].group] += self._file.spill(RowSet.from_table(identities))

    def _differs(self, rows: pa.Table, is_past: Mask) -> Mask:
        """Also counts them."""
        unknown = pa.chunked_array([pa.nulls(len(rows), pa.string())])
        matching = RowMatcher(
            rows, is_past, join_identities(rows) if self._trusts_numbers else unknown
        )
        differs = matching.differs
        lost, added = (
            matching.count_per_key(differs & is_past),
            matching.count_per_key(differs & ~is_past),
        )
        both = np.minimum(lost, added)
        more = (lost - both).sum(), both.sum(), (added - both).sum()
        self.counts = RowCounts(
            *(old + int(new) for old, new in zip(self.counts, more, strict=True))
        )
        return differs


def _identities(sources: list[_SliceSource]) -> Iterator[pa.Table]:
    for place, (reader, one) in enumerate(sources):
        for piece in open_slice(reader, one, IDENTITY.names):
            for rows in piece:
                yield rows.append_column(_PLACE, pa.array(np.full(len(rows), place, np.int32)))


Arrival = tuple[FileSlice, RowSet]
"""A slice of the past, and the identities of those of its rows that come back."""


def restoring_edits(
    blank: FileGroupEdit, leaving: RowSet, arrivals: Sequence[Arrival], past: SnapshotReader
) -> Iterator[FileGroupEdit]:
    """The pieces of one edit, each with a batch of rows at most."""
    yield replace(blank, outdated=_test_for(leaving, past))
    is_update = _test_for(_updates(leaving, arrivals), past)
    columns = [*past.schema.arrow.names, RECORD_KEY]
    for one, identities in arrivals:
        is_wanted = _test_for(identities, past)
        for stored in read_slice(past, one):
            rows = filter_rows(stored, is_wanted(stored))
            updates, own = is_update(rows), rows.select(columns)
            inserted, updated = filter_rows(own, ~updates), filter_rows(own, updates)
            yield replace(
                blank, inserts=RowSet.from_table(inserted), updates=RowSet.from_table(updated)
            )


def _updates(leaving: RowSet, arrivals: Sequence[Arrival]) -> RowSet:
    """For each key that both goes and comes, one of the rows that come."""
    arriving = RowSet.concat(identities for _, identities in arrivals).to_table(IDENTITY)
    gone = leaving.to_table(IDENTITY)[RECORD_KEY]
    replacing = filter_rows(arriving, to_mask(pc.is_in(arriving[RECORD_KEY], value_set=gone)))
    _, firsts = np.unique(dictionary_encode(replacing[RECORD_KEY])[0], return_index=True)
    return RowSet.from_table(take(replacing, firsts))


def _test_for(identities: RowSet, reader: SnapshotReader) -> Callable[[pa.Table], Mask]:
    """Tests are kept until the commit, so only the cache holds what makes them fast."""
    name = object()

    def test(rows: pa.Table) -> Mask:
        found = np.zeros(rows.num_rows, np.bool_)
        if identities and rows.num_rows:
            wanted = reader.cache.get(name, lambda: index_identities(identities.to_table(IDENTITY)))
            found[index_identities(rows).matches(wanted)[0]] = True
        return found

    return test


def plan_restore(target: WriteTarget, as_of: TimeLike) -> WritePlan:
    return _Restore(target, as_of).plan()


def count_restore(target: WriteTarget, as_of: TimeLike) -> RowCounts:
    return _Restore(target, as_of).difference.counts


class _Restore:
    def __init__(self, target: WriteTarget, as_of: TimeLike) -> None:
        past = _snapshot_to_restore(target, as_of)
        self._target = target
        self._then = then = SnapshotSlices.from_slices(
            SnapshotReader(past, target.runtime.memory, target.schema), past.all_slices()
        )
        self._now = now = SnapshotSlices.from_slices(target.reader, target.snapshot.all_slices())
        groups = sorted(then.slices | now.slices)
        self._changed = [group for group in groups if has_changed(then, now, group)]
        self.difference = _RowDifference(target)
        for scope in group_by_key_scope(target.config, self._changed).values():
            self.difference.compare(then, now, scope)

    def plan(self) -> WritePlan:
        pieces = (WritePlan("UPSERT", [edit], RowCounts()) for edit in self._edits())
        plan = combine_plans("UPSERT", pieces, self._target.runtime)
        return replace(plan, counts=self.difference.counts, reads=None, by_row=True)

    def _edits(self) -> Iterator[FileGroupEdit]:
        lost, added, now = self.difference.lost, self.difference.added, self._now
        arrivals: dict[FileGroupId, list[Arrival]] = defaultdict(list)
        for one, home in self._homes(sorted(lost)):
            arrivals[home].append((one, lost[one.group]))
        # Spark's index sees a base row that a log has deleted, and would double its key elsewhere.
        receiving = {partition for partition, _ in arrivals}
        with_logs = (one for one in now.select(self._changed) if one.logs)
        hiding = [one.group for one in with_logs if one.partition in receiving]

        for group in sorted({*added, *arrivals, *hiding}):
            blank = FileGroupEdit(*group, now.slices.get(group))
            yield from restoring_edits(blank, added[group], arrivals[group], self._then.reader)

    def _homes(self, groups: list[FileGroupId]) -> Iterator[tuple[FileSlice, FileGroupId]]:
        """Where the rows of past file groups go: back, or else to one that takes their place."""
        target, present = self._target, self._now.slices
        buckets = (
            verified_buckets(target) if any(group not in present for group in groups) else None
        )
        by_bucket = {(partition, bucket_of_file(name)): name for partition, name in present}
        for group in groups:
            one = self._then.slices[group]
            if group in present:
                yield one, group
            elif buckets:
                bucket = _bucket_of(self._then.reader, one, buckets)
                new = bucket_file_id(bucket, target.new_file_id())
                yield one, (one.partition, by_bucket.setdefault((one.partition, bucket), new))
            else:
                yield one, (one.partition, target.new_file_id())


def _snapshot_to_restore(target: WriteTarget, as_of: TimeLike) -> Snapshot:
    state = target.snapshot.state
    past = Snapshot(state, TimeTravel(state, target.runtime.clock()).instant_range(as_of))
    past.check_retained(past.all_slices())
    if past.last_commit is None:
        first = min((commit.requested for commit in state.history.newest_first()), default="none")
        raise InvalidRequestError(
            f'cannot restore to "{as_of}", which is before the table\'s first commit ({first}); '
            "that would delete every row"
        )
    return past


def _bucket_of(reader: SnapshotReader, one: FileSlice, buckets: Buckets) -> int:
    found: set[int] = set()
    for piece in open_slice(reader, one, [RECORD_KEY]):
        for rows in piece:
            found.update(np.unique(buckets.of(rows[RECORD_KEY])).tolist())
    if len(found) > 1:
        raise UnsupportedError("restoring to a time when the table had other buckets")
    return found.pop()


@dataclass(frozen=True)
class _RestoreChange(ServiceChange):
    as_of: TimeLike

    def plan(self, target: WriteTarget) -> WritePlan:
        return plan_restore(target, self.as_of)


def restore(
    context: TableContext,
    writer: WriteCoordinator,
    as_of: TimeLike,
    dry_run: bool,
    options: CommitOptions,
    author: Author,
) -> WriteResult:
    def count(snapshot: Snapshot) -> WriteResult:
        counts = count_restore(WriteTarget(context, snapshot, snapshot.schema), as_of)
        return WriteResult(None, None, *counts)

    call = WriteRequest.of(_RestoreChange(as_of), author, options, "restore", as_of)
    return with_retries(context, count, may_hold_lock=False) if dry_run else writer.write(call)
