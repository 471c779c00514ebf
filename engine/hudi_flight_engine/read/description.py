"""What a table says about itself."""

from collections.abc import Mapping
from dataclasses import dataclass

import pyarrow as pa

from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.timeline.commit_metadata import MESSAGE, USER
from hudi_flight_engine.timeline.file_system_view import FileSlice
from hudi_flight_engine.timeline.history import TableHistory
from hudi_flight_engine.timeline.instants import Instant, InstantState
from hudi_flight_engine.timeline.snapshot import Snapshot


@dataclass(frozen=True)
class Description:
    type: str
    table_version: int
    key: tuple[str, ...]
    partition_by: tuple[str, ...]
    ordering: tuple[str, ...]
    global_keys: bool
    key_scope: str | None
    """Where a key is unique: `table` or `partition`. None if there is no key."""
    schema: pa.Schema
    properties: Mapping[str, str]
    checkpoint: str
    earliest_retained: str | None
    """The earliest usable time, savepoints apart; None if no history has expired."""
    savepoints: tuple[str, ...]
    backlog: Mapping[str, int]
    """How many `log_files`, `active_instants` and `pending_instants` there are."""
    last_error: str | None
    """Of a background service in this process that has not succeeded since."""
    writers: Mapping[str, int]
    """Each writer's last committed sequence."""
    adopted: bool
    """Whether background services work on it, as they do on a table that was made here."""
    warnings: tuple[str, ...]
    """That the table needs compacting, if it is not adopted."""


@dataclass(frozen=True)
class TimelineEntry:
    """Only completed commits have an operation and counts."""

    requested_time: str
    completion_time: str | None
    action: str
    state: str
    operation: str | None = None
    num_inserts: int | None = None
    num_updates: int | None = None
    num_deletes: int | None = None
    message: str | None = None
    user: str | None = None
    """Who wrote it through a server. The users of a shared commit are joined by commas."""


@dataclass(frozen=True)
class SliceFiles:
    """Paths are relative to the table."""

    partition_path: str
    file_id: str
    base_file: str | None
    log_files: tuple[str, ...]


def describe(snapshot: Snapshot, last_error: str | None, warnings: tuple[str, ...]) -> Description:
    config, timeline = snapshot.config, snapshot.state.timeline
    return Description(
        "mor" if config.merge_on_read else "cow",
        config.version,
        config.key,
        config.partition_by,
        config.ordering,
        config.global_keys,
        config.key_scope,
        snapshot.schema.arrow,
        dict(config.properties),
        snapshot.checkpoint,
        snapshot.state.history.earliest_retained or None,
        tuple(sorted(timeline.savepoints)),
        backlog(snapshot),
        last_error,
        dict(snapshot.state.sequences),
        config.is_adopted,
        warnings,
    )


def backlog(snapshot: Snapshot) -> dict[str, int]:
    timeline = snapshot.state.timeline
    return {
        "log_files": sum(len(one.logs) for one in snapshot.all_slices()),
        "active_instants": len(timeline.instants),
        "pending_instants": len(timeline.pending),
    }


def timeline_entries(
    history: TableHistory, *, archived: bool, pending: bool, limit: int | None
) -> list[TimelineEntry]:
    """Oldest first; with a limit, the newest ones."""
    if limit is not None and limit < 0:
        raise InvalidRequestError("limit cannot be negative")
    instants = [
        one for one in history.timeline.instants if pending or one.state is InstantState.COMPLETED
    ]
    if archived:
        instants = sorted({*history.archive.instants, *instants}, key=lambda one: one.requested)
    first = 0 if limit is None else max(0, len(instants) - limit)
    return [_entry(history, instant) for instant in instants[first:]]


def slice_files(one: FileSlice) -> SliceFiles:
    base = one.base.path if one.base else None
    return SliceFiles(one.partition, one.file_id, base, tuple(log.path for log in one.logs))


def _entry(history: TableHistory, instant: Instant) -> TimelineEntry:
    completed = instant.effective if instant.state is InstantState.COMPLETED else None
    basics = instant.requested, completed, instant.action, instant.state.name.lower()
    if not instant.is_commit:
        return TimelineEntry(*basics)
    commit = history.commit(instant)
    operation = "create" if commit.is_first and not commit.stats else commit.operation.lower()
    message, user = commit.extra.get(MESSAGE), commit.extra.get(USER)
    return TimelineEntry(*basics, operation, *commit.counts, message, user)
