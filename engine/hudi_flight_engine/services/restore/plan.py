"""Planning a restore. Rows that were there then stay as they are, with their commit time."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from hudi_flight_engine.cdc.matching import SnapshotSlices, group_by_key_scope, has_changed
from hudi_flight_engine.commit.pending import Group
from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError
from hudi_flight_engine.keygen import Buckets, bucket_file_id, bucket_of_file
from hudi_flight_engine.read.file_group_reader import open_slice
from hudi_flight_engine.read.reader import SnapshotReader
from hudi_flight_engine.schema.meta import RECORD_KEY
from hudi_flight_engine.services.restore.difference import Difference
from hudi_flight_engine.services.restore.edits import Arrival, restoring_edits
from hudi_flight_engine.timeline.commits import Counts
from hudi_flight_engine.timeline.slices import FileSlice
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.timeline.times import Moment
from hudi_flight_engine.timeline.travel import TimeTravel
from hudi_flight_engine.write.partitioner import verified_buckets
from hudi_flight_engine.write.plan import FileGroupEdit, WritePlan, combine_plans
from hudi_flight_engine.write.target import WriteTarget


def plan_restore(target: WriteTarget, as_of: Moment) -> WritePlan:
    return _Restore(target, as_of).plan()


def count_restore(target: WriteTarget, as_of: Moment) -> Counts:
    return _Restore(target, as_of).difference.counts


class _Restore:
    def __init__(self, target: WriteTarget, as_of: Moment) -> None:
        past = _snapshot_to_restore(target, as_of)
        self._target = target
        self._then = then = SnapshotSlices.from_slices(
            SnapshotReader(past, target.runtime.memory, target.schema), past.all_slices()
        )
        self._now = now = SnapshotSlices.from_slices(target.reader, target.snapshot.all_slices())
        groups = sorted(then.slices | now.slices)
        self._changed = [group for group in groups if has_changed(then, now, group)]
        self.difference = Difference(target)
        for scope in group_by_key_scope(target.config, self._changed).values():
            self.difference.compare(then, now, scope)

    def plan(self) -> WritePlan:
        pieces = (WritePlan("UPSERT", [edit], Counts()) for edit in self._edits())
        plan = combine_plans("UPSERT", pieces, self._target.runtime)
        return replace(plan, counts=self.difference.counts, reads=None, by_row=True)

    def _edits(self) -> Iterator[FileGroupEdit]:
        lost, added, now = self.difference.lost, self.difference.added, self._now
        arrivals: dict[Group, list[Arrival]] = defaultdict(list)
        for one, home in self._homes(sorted(lost)):
            arrivals[home].append((one, lost[one.group]))
        # Spark's index sees a base row that a log has deleted, and would double its key elsewhere.
        receiving = {partition for partition, _ in arrivals}
        with_logs = (one for one in now.select(self._changed) if one.logs)
        hiding = [one.group for one in with_logs if one.partition in receiving]

        for group in sorted({*added, *arrivals, *hiding}):
            blank = FileGroupEdit(*group, now.slices.get(group))
            yield from restoring_edits(blank, added[group], arrivals[group], self._then.reader)

    def _homes(self, groups: list[Group]) -> Iterator[tuple[FileSlice, Group]]:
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


def _snapshot_to_restore(target: WriteTarget, as_of: Moment) -> Snapshot:
    state = target.snapshot.state
    past = Snapshot(state, TimeTravel(state, target.runtime.clock()).horizon(as_of))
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
