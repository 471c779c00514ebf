"""Writing instants."""

from hudi_flight_engine.config.table import TableConfig
from hudi_flight_engine.storage.base import Storage, join_path
from hudi_flight_engine.timeline.instants import (
    CLUSTERING,
    COMMIT,
    COMPACTION,
    DELTA_COMMIT,
    LOG_COMPACTION,
    REPLACE_COMMIT,
    Instant,
    State,
)

_COMPLETES_AS = {COMPACTION: COMMIT, LOG_COMPACTION: DELTA_COMMIT, CLUSTERING: REPLACE_COMMIT}


def publish(storage: Storage, config: TableConfig, instant: Instant, content: bytes = b"") -> None:
    storage.create(instant_path(config, instant), content)


def completion_of(pending: Instant, time: str, config: TableConfig) -> Instant:
    action = _COMPLETES_AS.get(pending.action, pending.action)
    return Instant(pending.requested, action, State.COMPLETED, time if config.version > 6 else "")


def withdraw(storage: Storage, config: TableConfig, pending: Instant) -> None:
    """Remove an instant that never completed."""
    states = State.INFLIGHT, State.REQUESTED
    storage.delete(instant_path(config, pending.in_state(state)) for state in states)


def instant_path(config: TableConfig, instant: Instant) -> str:
    return join_path(config.timeline_folder, instant.file_name)
