"""Writing the metadata table's own timeline."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from hudi_flight_engine.config.table import TableConfig
from hudi_flight_engine.metadata.schema import without_meta_fields
from hudi_flight_engine.metadata.view import View
from hudi_flight_engine.storage.base import Storage
from hudi_flight_engine.timeline.commit_metadata import CommitMetadata, WriteStat, encode_commit
from hudi_flight_engine.timeline.instants import (
    DELTA_COMMIT,
    Instant,
    InstantState,
    completed_instant,
    instant_path,
    write_instant,
)
from hudi_flight_engine.timeline.times import Clock, next_time


def begin_delta_commit(folder: Storage, config: TableConfig, time: str) -> Instant:
    """These files need not be durable: a log whose instant is unknown does not count either."""
    requested = Instant(time, DELTA_COMMIT, InstantState.REQUESTED)
    inflight = requested.in_state(InstantState.INFLIGHT)
    folder.touch(instant_path(config, requested))
    folder.touch(instant_path(config, inflight))
    return inflight


def complete(
    folder: Storage,
    config: TableConfig,
    pending: Instant,
    completion_time: str,
    commit: CommitMetadata,
    schema: str,
) -> None:
    commit = replace(commit, extra={**commit.extra, "schema": without_meta_fields(schema)})
    completed = completed_instant(pending, completion_time, config)
    write_instant(folder, config, completed, encode_commit(commit, config.version))


def commit_delta(
    view: View,
    time: str,
    completion_time: str,
    stats: Sequence[WriteStat],
    operation: str = "UPSERT_PREPPED",
    extra: Mapping[str, str] | None = None,
) -> None:
    """For files that are written already."""
    pending = begin_delta_commit(view.folder, view.config, time)
    commit = CommitMetadata(operation, stats, extra or {})
    complete(view.folder, view.config, pending, completion_time, commit, view.schema)


def completion_after(time: str, view: View, now: Clock) -> str:
    if view.config.version == 6:
        return ""
    return next_time(max(time, view.timeline.greatest_time), now)
