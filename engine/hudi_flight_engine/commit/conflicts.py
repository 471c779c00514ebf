"""What another writer may have done that a commit must not pass over."""

from collections.abc import Set
from dataclasses import dataclass, field

from hudi_flight_engine.commit.pending import Group, PendingServices
from hudi_flight_engine.errors import ConflictError
from hudi_flight_engine.format.file_names import LogName, parse_file_name
from hudi_flight_engine.timeline.commits import Commit
from hudi_flight_engine.timeline.instants import COMPACTION, INDEXING, LOG_COMPACTION
from hudi_flight_engine.timeline.sequences import Sequences
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.timeline.state import TableState


class OvertakenError(ConflictError):
    """The table changed under the work, which can simply be done again."""


@dataclass(frozen=True)
class Footprint:
    """What some work rests on."""

    groups: Set[Group] = frozenset()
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


def check_conflicts(planned: TableState, now: TableState, footprint: Footprint) -> None:
    if now.config != planned.config:
        raise OvertakenError("another writer changed the table's properties")
    before, after = planned.timeline, now.timeline
    if after is before:
        return
    if any(not after.is_committed(time) for time in before.commits):
        raise OvertakenError("another writer rolled a commit back")
    if any(map(after.is_archived, [max(before.commits, default=after.start), *before.pending])):
        raise OvertakenError("the timeline was archived past the start of this write")

    for writer in footprint.sequences:
        if now.sequences.get(writer) != planned.sequences.get(writer):
            raise OvertakenError(f'another call moved the sequence of "{writer}"')

    new = [commit for time, commit in after.commits.items() if time not in before.commits]
    for instant in new:
        foreseen = before.pending.get(instant.requested)
        if foreseen and foreseen.action == COMPACTION:
            continue  # the work was planned around it
        if _overlaps(footprint, now.history.commit(instant)):
            raise OvertakenError(f"another writer changed the same rows at {instant.requested}")
    if new and not footprint.is_compaction and Snapshot(now).schema != Snapshot(planned).schema:
        raise OvertakenError("another writer changed the schema")
    _check_new_services(planned, now, footprint)


def _overlaps(ours: Footprint, theirs: Commit) -> bool:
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


def _check_new_services(planned: TableState, now: TableState, footprint: Footprint) -> None:
    begun = [
        instant
        for time, instant in now.timeline.pending.items()
        if time not in planned.timeline.pending
    ]
    for instant in begun:
        if instant.action in (INDEXING, LOG_COMPACTION):
            raise OvertakenError(f"another writer began the {instant.action} {instant.requested}")
    if footprint.is_compaction:
        return
    claims = PendingServices(now, begun).claims
    if any(map(claims, footprint.groups)):
        raise OvertakenError("another writer began to compact or cluster the same rows")
