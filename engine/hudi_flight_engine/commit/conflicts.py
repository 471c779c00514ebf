"""What another writer may have done that a commit must not pass over."""

from collections.abc import Iterable, Set
from dataclasses import dataclass, field

from hudi_flight_engine.errors import ConflictError
from hudi_flight_engine.format.file_names import LogName, parse_file_name
from hudi_flight_engine.timeline.commit_metadata import CommitMetadata
from hudi_flight_engine.timeline.file_system_view import FileGroupId
from hudi_flight_engine.timeline.history import Sequences
from hudi_flight_engine.timeline.instants import (
    CLUSTERING,
    COMPACTION,
    INDEXING,
    LOG_COMPACTION,
    REPLACE_COMMIT,
    RESTORE,
    Instant,
)
from hudi_flight_engine.timeline.plans import clustered_groups, compaction_operations, is_our_plan
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.timeline.state import TableState


class RetryableConflictError(ConflictError):
    """The table changed under the work, which can simply be done again."""


@dataclass(frozen=True)
class ReadWriteSet:
    """What some work rests on."""

    groups: Set[FileGroupId] = frozenset()
    """The file groups that it writes or ends."""
    partitions: Set[str] | None = frozenset()
    """Those whose rows it looked at, or in which it found a key to be new. None is all."""
    requests: Set[str] = frozenset()
    changes_schema: bool = False
    is_compaction: bool = False
    sequences: Sequences = field(default_factory=dict)
    """The writers whose sequences it rests on, with those that it gives them."""

    def read(self, partition: str) -> bool:
        return self.partitions is None or partition in self.partitions


def check_conflicts(planned: TableState, now: TableState, read_write_set: ReadWriteSet) -> None:
    if now.config != planned.config:
        raise RetryableConflictError("another writer changed the table's properties")
    before, after = planned.timeline, now.timeline
    if after is before:
        return
    if any(not after.is_committed(time) for time in before.commits):
        raise RetryableConflictError("another writer rolled a commit back")
    if any(map(after.is_archived, [max(before.commits, default=after.start), *before.pending])):
        raise RetryableConflictError("the timeline was archived past the start of this write")

    for writer in read_write_set.sequences:
        if now.sequences.get(writer) != planned.sequences.get(writer):
            raise RetryableConflictError(f'another call moved the sequence of "{writer}"')

    new = [commit for time, commit in after.commits.items() if time not in before.commits]
    for instant in new:
        foreseen = before.pending.get(instant.requested)
        if foreseen and foreseen.action == COMPACTION:
            continue  # the work was planned around it
        if _overlaps(read_write_set, now.history.commit(instant)):
            raise RetryableConflictError(
                f"another writer changed the same rows at {instant.requested}"
            )
    if (
        new
        and not read_write_set.is_compaction
        and Snapshot(now).schema != Snapshot(planned).schema
    ):
        raise RetryableConflictError("another writer changed the schema")
    _check_new_services(planned, now, read_write_set)


def _overlaps(ours: ReadWriteSet, theirs: CommitMetadata) -> bool:
    if ours.changes_schema or not ours.requests.isdisjoint(theirs.requests):
        return True
    touched = [
        (stat.partition, stat.file_id)
        for stat in theirs.stats
        # Logs that come after a compaction's plan are applied to its result.
        if not (ours.is_compaction and isinstance(parse_file_name(stat.name), LogName))
    ]
    touched += [
        (partition, one) for partition, ids in (theirs.replaced or {}).items() for one in ids
    ]
    if not ours.groups.isdisjoint(touched):
        return True
    return not theirs.is_service and any(ours.read(partition) for partition, _ in touched)


def _check_new_services(planned: TableState, now: TableState, read_write_set: ReadWriteSet) -> None:
    begun = [
        instant
        for time, instant in now.timeline.pending.items()
        if time not in planned.timeline.pending
    ]
    for instant in begun:
        if instant.action in (INDEXING, LOG_COMPACTION):
            raise RetryableConflictError(
                f"another writer began the {instant.action} {instant.requested}"
            )
    if read_write_set.is_compaction:
        return
    claims = PendingServices(now, begun).claims
    if any(map(claims, read_write_set.groups)):
        raise RetryableConflictError("another writer began to compact or cluster the same rows")


class PendingServices:
    """The file groups that unfinished services have claimed."""

    def __init__(self, state: TableState, among: Iterable[Instant] | None = None) -> None:
        self.compactions: dict[FileGroupId, str] = {}
        self.clusterings: dict[FileGroupId, str] = {}
        for instant in state.timeline.pending.values() if among is None else among:
            time = instant.requested
            if instant.action == COMPACTION:
                steps = compaction_operations(state.history.request(instant))
                self.compactions |= {(step.partition, step.file_id): time for step in steps}
            elif instant.action in (CLUSTERING, REPLACE_COMMIT):
                request = state.history.request(instant)
                if not is_our_plan(request):  # ours gives way to any write
                    self.clusterings |= dict.fromkeys(clustered_groups(request), time)
            elif instant.action == RESTORE:
                raise ConflictError(f"the restore {time} is pending; finish it in Spark first")

    def claims(self, group: FileGroupId) -> bool:
        return group in self.compactions or group in self.clusterings

    def check_not_clustering(self, group: FileGroupId) -> None:
        if time := self.clusterings.get(group):
            raise ConflictError(
                f"the clustering {time} is pending on rows that this write changes; "
                "let it finish, or cancel it in Spark"
            )
