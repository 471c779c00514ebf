"""Which work a table is due for."""

import math
from collections.abc import Iterator
from itertools import islice

from hudi_flight_engine.commit.pending import PendingServices
from hudi_flight_engine.config.maintenance import Policy
from hudi_flight_engine.timeline.instants import COMMIT, DELTA_COMMIT
from hudi_flight_engine.timeline.slices import FileSlice
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.write.partitioner import SMALL_GROUPS_WITH_LOGS, is_bucketed

_BYTES_PER_OPEN = 256 << 10
"""Opening a log costs a read about as much as this many of its bytes."""
_TOLERABLE_SHARE = 0.2
"""What merging its logs may add to the cost of reading a base file."""
_MOST_LOGS = 32
MOST_SMALL_GROUPS = 32
_TIER_RATIO = 4
_MOST_IN_A_TIER = 5


def slices_to_compact(snapshot: Snapshot) -> list[FileSlice]:
    return list(_due_slices(snapshot))


def is_compaction_due(snapshot: Snapshot) -> bool:
    return any(_due_slices(snapshot))


def _due_slices(snapshot: Snapshot) -> Iterator[FileSlice]:
    policy = Policy.of(snapshot.config)
    if not policy.compacts or _delta_commits(snapshot, policy) < policy.delta_commits:
        return
    pending = PendingServices(snapshot.state)
    for partition, groups in sorted(snapshot.state.files.partitions.items()):
        if not any(group.logs for group in groups.values()):
            continue  # far cheaper than working out its slices
        free = [one for one in snapshot.slices(partition) if not pending.claims(one.group)]
        due = [one for one in free if one.logs and (policy.compacts_all or _is_costly(one))]
        yield from _sparing_one(due, free, snapshot.config.small_file_bytes)


def busy_groups(snapshot: Snapshot) -> list[list[FileSlice]]:
    """Sets of file groups of like size that updates keep hitting, at the cost of a log for each.

    A stream of inserts and updates makes ever more of them. Joining only those of like size
    rewrites a row just a few times.
    """
    config = snapshot.config
    if not (Policy.of(config).clusters and config.small_file_bytes):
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
    is_crowded = Policy.of(config).clusters and max(counts, default=0) >= MOST_SMALL_GROUPS
    return is_crowded and not is_bucketed(snapshot.state)


def is_archival_due(snapshot: Snapshot) -> bool:
    policy, timeline = Policy.of(snapshot.config), snapshot.state.timeline
    unsaved = timeline.commits.keys() - timeline.savepoints
    return policy.archives and len(unsaved) > policy.max_commits


def _delta_commits(snapshot: Snapshot, policy: Policy) -> int:
    """Since the last compaction was planned, counted only as far as it matters."""
    commits = snapshot.state.history.newest_first()
    recent = list(islice(commits, 2 * policy.delta_commits))
    since = max((one.requested for one in recent if one.action == COMMIT), default="")
    return sum(one.action == DELTA_COMMIT and one.effective > since for one in recent)


def _is_costly(one: FileSlice) -> bool:
    cost = sum(log.size + _BYTES_PER_OPEN for log in one.logs)
    tolerable = _TOLERABLE_SHARE * one.base.size if one.base else 0
    return cost >= tolerable or len(one.logs) >= _MOST_LOGS


def _sparing_one(due: list[FileSlice], free: list[FileSlice], limit: int) -> Iterator[FileSlice]:
    """New rows need a small group that is not being compacted, or they start yet another."""
    small = [one for one in free if one.size < limit]
    spared, taken = None, {one.group for one in due}
    if len(small) > SMALL_GROUPS_WITH_LOGS and all(one.group in taken for one in small):
        spared = min(small, key=lambda one: len(one.logs))
    return (one for one in due if one is not spared or len(one.logs) >= _MOST_LOGS)
