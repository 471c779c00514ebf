"""Going back to an earlier state of a table: restores, and the savepoints that keep one possible.

A restore is one new commit that makes the rows what they were, so history stays. The past and the
present are compared by row identity, which is a row's key and commit sequence number. Rows that
came since are deleted, rows that have gone are written again, and rows that are in both stay as
they are, with their commit time.

A savepoint marks a snapshot that the cleaner spares, whatever its age.
"""

from __future__ import annotations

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
from hudi_flight_engine.cdc.replaced_columns import find_replaced_columns
from hudi_flight_engine.commit.context import TableContext, new_instant_time
from hudi_flight_engine.commit.idempotency import WriteResult
from hudi_flight_engine.errors import InvalidRequestError, SchemaMismatchError, UnsupportedError
from hudi_flight_engine.format import timeline_records
from hudi_flight_engine.keygen.buckets import Buckets, bucket_file_id, bucket_of_file
from hudi_flight_engine.read.file_group_reader import count_live_rows, open_slice, read_slice
from hudi_flight_engine.read.snapshot_reader import SnapshotReader
from hudi_flight_engine.runtime.spill import RowSet, SpillFile
from hudi_flight_engine.schema.columns import RECORD_KEY
from hudi_flight_engine.services.archive import move_to_archive
from hudi_flight_engine.timeline.commit_metadata import RowCounts
from hudi_flight_engine.timeline.file_system_view import FileGroupId, FileSlice
from hudi_flight_engine.timeline.instants import (
    SAVEPOINT,
    Instant,
    InstantState,
    completed_instant,
    write_instant,
)
from hudi_flight_engine.timeline.snapshot import InstantRange, Snapshot, TimeTravel
from hudi_flight_engine.timeline.state import TableState
from hudi_flight_engine.timeline.times import TimeLike, epoch_ms
from hudi_flight_engine.write.column_rules import check_not_null
from hudi_flight_engine.write.coordinator import WriteCoordinator
from hudi_flight_engine.write.partitioner import verified_buckets
from hudi_flight_engine.write.plan import FileGroupEdit, WritePlan, WriteTarget, combine_plans
from hudi_flight_engine.write.recovery import with_retries
from hudi_flight_engine.write.request import Author, CommitOptions, ServiceChange, WriteRequest

_SOURCE = "source"
"""The column that says which of the compared file slices a row is from."""

_SliceSource = tuple[SnapshotReader, FileSlice]

_ReturningRows = tuple[FileSlice, RowSet]
"""A slice of the past, and the identities of those of its rows that come back."""


def restore(
    context: TableContext,
    coordinator: WriteCoordinator,
    as_of: TimeLike,
    dry_run: bool,
    options: CommitOptions,
    author: Author,
) -> WriteResult:
    """Restore the table to `as_of`, through the queue of writes. A dry run only counts rows."""

    def count(snapshot: Snapshot) -> WriteResult:
        target = WriteTarget(context, snapshot)
        counts = _RestorePlanner(target, as_of).difference.counts
        return WriteResult(None, None, *counts)

    request = WriteRequest.create(_RestoreChange(as_of), author, options, "restore", as_of)
    return (
        with_retries(context, count, may_hold_lock=False) if dry_run else coordinator.write(request)
    )


@dataclass(frozen=True)
class _RestoreChange(ServiceChange):
    """A restore as the write coordinator sees it. Each attempt plans it anew."""

    as_of: TimeLike

    def plan(self, target: WriteTarget) -> WritePlan:
        return _RestorePlanner(target, self.as_of).plan()


class _RestorePlanner:
    """Compares the present with the past, and plans the edits that undo the difference."""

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
        returning: dict[FileGroupId, list[_ReturningRows]] = defaultdict(list)
        for one, group_id in self._assign_file_groups(sorted(lost)):
            returning[group_id].append((one, lost[one.group]))
        # Spark's index sees a base row that a log has deleted, and would double its key elsewhere.
        # So changed groups that have logs are rewritten wherever rows come back.
        receiving = {partition for partition, _ in returning}
        with_logs = (one for one in now.select(self._changed) if one.logs)
        with_deletes_in_logs = [one.group for one in with_logs if one.partition in receiving]

        for group in sorted({*added, *returning, *with_deletes_in_logs}):
            blank = FileGroupEdit(*group, now.slices.get(group))
            yield from _restore_file_group(blank, added[group], returning[group], self._then.reader)

    def _assign_file_groups(
        self, groups: list[FileGroupId]
    ) -> Iterator[tuple[FileSlice, FileGroupId]]:
        """Choose where the rows of past file groups go: back, or to a group in their place."""
        target, present = self._target, self._now.slices
        is_any_gone = any(group not in present for group in groups)
        buckets = verified_buckets(target) if is_any_gone else None
        by_bucket = {(partition, bucket_of_file(name)): name for partition, name in present}
        for group in groups:
            one = self._then.slices[group]
            if group in present:
                yield one, group
            elif buckets:
                bucket = _find_bucket(self._then.reader, one, buckets)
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
    if replaced := find_replaced_columns(past, target.snapshot):
        raise SchemaMismatchError(
            f'the table has been replaced since then, and the column "{replaced[0]}" with it; a '
            "restore brings back no columns, so use CREATE OR REPLACE TABLE with TIMESTAMP AS OF"
        )
    return past


def _find_bucket(reader: SnapshotReader, one: FileSlice, buckets: Buckets) -> int:
    """Find the bucket that a past slice's keys belong in now. They must all share one."""
    found: set[int] = set()
    for piece in open_slice(reader, one, [RECORD_KEY]):
        for rows in piece:
            found.update(np.unique(buckets.assign(rows[RECORD_KEY])).tolist())
    if len(found) > 1:
        raise UnsupportedError(
            "the table cannot be restored to a time when it had other buckets; read it as of that "
            "time, and overwrite it with those rows"
        )
    return found.pop()


class _RowDifference:
    """The rows that a restore must bring back and take away. Large sets spill to a file."""

    def __init__(self, target: WriteTarget) -> None:
        self.lost: dict[FileGroupId, RowSet] = defaultdict(RowSet)
        """The identities of the past's rows that are gone, by the file group that they had."""
        self.added: dict[FileGroupId, RowSet] = defaultdict(RowSet)
        """The identities of the rows that have come since, by their file group."""
        self.counts = RowCounts()
        """What the restore inserts, updates and deletes."""
        self._step_bytes = target.runtime.memory.step_bytes
        # With a partial update mode, a late row changes values and keeps the sequence number.
        self._trusts_sequence_numbers = not target.config.merge_rules.partial_update_mode
        self._spill_file = SpillFile()

    def compare(
        self, then: SnapshotSlices, now: SnapshotSlices, groups: Sequence[FileGroupId]
    ) -> None:
        """Add the difference in some file groups, among which a key means one row."""
        past = [(then.reader, one) for one in then.select(groups)]
        sources = [*past, *((now.reader, one) for one in now.select(groups))]

        def total_bytes() -> int:
            return ROW_BYTES * sum(count_live_rows(*one) for one in sources)

        for rows in partition_by_key(_read_identities(sources), total_bytes, self._step_bytes):
            source_numbers = np.asarray(rows[_SOURCE])
            differing = np.flatnonzero(self._mark_and_count(rows, source_numbers < len(past)))
            for source, members in group_positions(source_numbers[differing]):
                side = self.lost if source < len(past) else self.added
                identities = take(rows.select(IDENTITY.names), differing[members])
                _, file_slice = sources[source]
                side[file_slice.group] += self._spill_file.spill(RowSet.from_table(identities))

    def _mark_and_count(self, rows: pa.Table, is_past: Mask) -> Mask:
        """Mark the rows that are on only one side, and add them to `counts`."""
        unknown = pa.chunked_array([pa.nulls(len(rows), pa.string())])
        matcher = RowMatcher(
            rows, is_past, join_identities(rows) if self._trusts_sequence_numbers else unknown
        )
        differs = matcher.differs
        lost = matcher.count_per_key(differs & is_past)
        added = matcher.count_per_key(differs & ~is_past)
        updated = np.minimum(lost, added)
        more = (lost - updated).sum(), updated.sum(), (added - updated).sum()
        self.counts = RowCounts(
            *(old + int(new) for old, new in zip(self.counts, more, strict=True))
        )
        return differs


def _read_identities(sources: list[_SliceSource]) -> Iterator[pa.Table]:
    for source, (reader, one) in enumerate(sources):
        for piece in open_slice(reader, one, IDENTITY.names):
            for rows in piece:
                yield rows.append_column(_SOURCE, pa.array(np.full(len(rows), source, np.int32)))


def _restore_file_group(
    blank: FileGroupEdit, leaving: RowSet, returning: Sequence[_ReturningRows], past: SnapshotReader
) -> Iterator[FileGroupEdit]:
    """Yield the pieces of one file group's edit, each with at most a batch of rows."""
    yield replace(blank, outdated=_build_matcher(leaving, past))
    is_update = _build_matcher(_choose_updates(leaving, returning), past)
    columns = [*past.schema.arrow.names, RECORD_KEY]
    for one, identities in returning:
        is_wanted = _build_matcher(identities, past)
        for stored in read_slice(past, one):
            rows = filter_rows(stored, is_wanted(stored))
            updates, own = is_update(rows), rows.select(columns)
            check_not_null(past.schema, own)
            inserted, updated = filter_rows(own, ~updates), filter_rows(own, updates)
            yield replace(
                blank, inserts=RowSet.from_table(inserted), updates=RowSet.from_table(updated)
            )


def _choose_updates(leaving: RowSet, returning: Sequence[_ReturningRows]) -> RowSet:
    """Choose the returning rows that count as updates: one for each key that also leaves."""
    arriving = RowSet.concat(identities for _, identities in returning).to_table(IDENTITY)
    gone = leaving.to_table(IDENTITY)[RECORD_KEY]
    replacing = filter_rows(arriving, to_mask(pc.is_in(arriving[RECORD_KEY], value_set=gone)))
    _, firsts = np.unique(dictionary_encode(replacing[RECORD_KEY])[0], return_index=True)
    return RowSet.from_table(take(replacing, firsts))


def _build_matcher(identities: RowSet, reader: SnapshotReader) -> Callable[[pa.Table], Mask]:
    """Build a function that marks the rows that have one of these identities.

    Such functions are kept until the commit, so their hash indexes are left to the cache.
    """
    name = object()

    def matches(rows: pa.Table) -> Mask:
        found = np.zeros(rows.num_rows, np.bool_)
        if identities and rows.num_rows:
            wanted = reader.cache.get(name, lambda: index_identities(identities.to_table(IDENTITY)))
            found[index_identities(rows).matches(wanted)[0]] = True
        return found

    return matches


# Savepoints


@dataclass(frozen=True)
class SavepointResult:
    """The savepoint that was made or removed."""

    requested_time: str
    """The time of the commit that is saved; pass it as `as_of`."""
    savepoints: tuple[str, ...]
    """The times of all savepoints that the table has now."""


def savepoint(
    context: TableContext, as_of: TimeLike | None, message: str | None
) -> SavepointResult:
    """Save the snapshot of the commit at `as_of`, or of the latest, unless it is saved already."""
    with context.lock.held():
        state = context.current()
        time = _commit_to_save(context, state, as_of)
        inflight = Instant(time, SAVEPOINT, InstantState.INFLIGHT)
        saved = state.timeline.of_action(SAVEPOINT)
        if not any(one.requested == time and one.state is InstantState.COMPLETED for one in saved):
            content = _encode_savepoint(context, state, time, message)
            completion = completed_instant(inflight, new_instant_time(context, state), state.config)
            with context.buffering() as buffer:
                write_instant(buffer, state.config, inflight)
                write_instant(buffer, state.config, completion, content)
                context.commit_buffered(state)
    return SavepointResult(time, tuple(sorted(state.timeline.savepoints | {time})))


def remove_savepoint(context: TableContext, as_of: TimeLike) -> SavepointResult:
    """Remove the savepoint at `as_of`, so that the cleaner may delete its files."""
    with context.lock.held():
        state = context.current()
        timeline = state.timeline
        time = TimeTravel(state, context.runtime.clock()).requested_time(as_of)
        if time not in timeline.savepoints:
            known = ", ".join(sorted(timeline.savepoints)) or "none"
            raise InvalidRequestError(f"there is no savepoint at {time}; the table has {known}")
        # Left alone, its commit would start the timeline, and later archived ones count as failed.
        last_archived = next(state.history.archived_commits(), None)
        if time in timeline.commits and last_archived and last_archived.requested > time:
            move_to_archive(context, state, [timeline.commits[time]])
            state = context.current()
        own = [one for one in timeline.of_action(SAVEPOINT) if one.requested == time]
        with context.buffering() as buffer:
            buffer.delete(map(timeline.path, [own[0].in_state(InstantState.INFLIGHT), *own]))
            context.commit_buffered(state)
    return SavepointResult(time, tuple(sorted(timeline.savepoints - {time})))


def _commit_to_save(context: TableContext, state: TableState, as_of: TimeLike | None) -> str:
    """Find the last commit that was requested by `as_of`. It must be on the active timeline."""
    commits = state.timeline.commits
    limit = max(commits, default="")
    if as_of is not None:
        limit = TimeTravel(state, context.runtime.clock()).requested_time(as_of)
    time = max((time for time in commits if time <= limit), default="")
    if not time or (limit < state.timeline.start and limit != time):
        raise InvalidRequestError(
            f"only an active commit can be saved; the earliest is {state.timeline.start or 'none'}"
        )
    return time


def _encode_savepoint(
    context: TableContext, state: TableState, time: str, message: str | None
) -> bytes:
    """Encode the savepoint's file, which names every data file of the snapshot."""
    snapshot = Snapshot(state, InstantRange(requested=time))
    slices = snapshot.all_slices()
    snapshot.check_retained(slices)
    if not snapshot.is_in_place:
        raise InvalidRequestError(
            f"the files of {time} have moved to the extended history, where a savepoint cannot "
            f"keep them; save a time from {state.history.earliest_retained} on, or clone the table "
            "as of this one"
        )
    names: dict[str, list[str]] = {}
    for one in slices:
        names.setdefault(one.partition, []).extend(str(file.name) for file in one.files)
    record = {
        "savepointedBy": "hudi-flight",
        "savepointedAt": epoch_ms(context.runtime.clock()),
        "comments": message or "",
        "partitionMetadata": {
            partition: {"partitionPath": partition, "savepointDataFile": files}
            for partition, files in names.items()
        },
        "version": 1,
    }
    return timeline_records.encode_avro(timeline_records.SAVEPOINT, record)
