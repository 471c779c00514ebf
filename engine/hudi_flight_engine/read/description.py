"""Reports on a table itself: its settings, its timeline and its files."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa

from hudi_flight_engine.errors import CorruptError, InvalidRequestError
from hudi_flight_engine.read.table_cache import CachedValue, TableCache
from hudi_flight_engine.runtime.memory import MemoryBudget
from hudi_flight_engine.runtime.threads import concurrent_pair
from hudi_flight_engine.schema.attributes import ColumnAttributes
from hudi_flight_engine.schema.labels import list_labels
from hudi_flight_engine.schema.table_schema import TableSchema
from hudi_flight_engine.storage.base import Storage
from hudi_flight_engine.timeline.commit_metadata import USER
from hudi_flight_engine.timeline.extended_history import list_records
from hudi_flight_engine.timeline.file_system_view import FileSlice
from hudi_flight_engine.timeline.history import TableHistory
from hudi_flight_engine.timeline.instants import CLEAN, Instant, InstantState
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.timeline.state import TableState

_TIMES_KEY = "usable times"
_RANGE_BYTES = 256

TimeRanges = tuple[tuple[str | None, str | None], ...]
"""The first and last time of each range, oldest first. None is the beginning, or the present."""


@dataclass(frozen=True)
class Description:
    """A table's settings, schema and health, as `Table.describe` gives them."""

    type: str
    table_version: int
    key: tuple[str, ...]
    partition_by: tuple[str, ...]
    ordering: tuple[str, ...]
    global_keys: bool
    key_scope: str | None
    """Where a key is unique: `table` or `partition`. None if there is no key."""
    schema: pa.Schema
    """Every field is nullable, since another engine need not respect a NOT NULL."""
    comment: str | None
    column_attributes: Mapping[str, ColumnAttributes]
    """The comment, NOT NULL and default of every column."""
    labels: Mapping[str, str]
    """The label of each column and field that was made for one, by its dotted path."""
    properties: Mapping[str, str]
    checkpoint: str
    earliest_retained: str | None
    """The earliest time that can be read, savepoints apart. None if no history has expired."""
    usable_times: TimeRanges
    """The times that can be read, savepoints apart. Empty if the record of them is damaged."""
    savepoints: tuple[str, ...]
    backlog: Mapping[str, int]
    """How many `log_files`, `active_instants` and `pending_instants` there are."""
    last_error: str | None
    """The last error of a background service in this process, unless it has succeeded since."""
    writers: Mapping[str, int]
    """Each writer's last committed sequence."""
    adopted: bool
    """Whether background services work on it, as they do on a table that was made here."""
    warnings: tuple[str, ...]
    """Advice, such as that a table which is not adopted needs compacting."""


@dataclass(frozen=True)
class TimelineEntry:
    """One instant of the timeline. Only completed commits have an operation and counts."""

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
    """Who wrote it through a server. The users of a group commit are joined by commas."""


@dataclass(frozen=True)
class SliceFiles:
    """The files of one file slice. Paths are relative to the table."""

    partition_path: str
    file_id: str
    base_file: str | None
    log_files: tuple[str, ...]

    @classmethod
    def from_slice(cls, file_slice: FileSlice) -> SliceFiles:
        base = file_slice.base.path if file_slice.base else None
        logs = tuple(log.path for log in file_slice.logs)
        return cls(file_slice.partition, file_slice.file_id, base, logs)


def describe_table(
    storage: Storage,
    refresh: Callable[[], TableState],
    memory: MemoryBudget,
    last_error: str | None,
    find_warnings: Callable[[Snapshot], tuple[str, ...]],
) -> Description:
    """Describe the state that `refresh` gives.

    Writers and followers call this all the time, so it waits for no more than that state, and
    damage to the extended history is only a warning.
    """
    state, records = concurrent_pair(storage, refresh, partial(list_records, storage))
    snapshot, config = Snapshot(state), state.config
    warnings = find_warnings(snapshot)
    try:
        usable_times = _get_usable_times(state, records, memory)
    except CorruptError as error:
        usable_times, warnings = (), (*warnings, f"the usable times are not known: {error}")
    earliest = usable_times[0][0] if usable_times else state.history.earliest_retained
    return Description(
        type="mor" if config.merge_on_read else "cow",
        table_version=config.version,
        key=config.key,
        partition_by=config.partition_by,
        ordering=config.ordering,
        global_keys=config.global_keys,
        key_scope=config.key_scope,
        schema=snapshot.schema.arrow,
        comment=snapshot.schema.comment,
        column_attributes=describe_columns(snapshot.schema),
        labels=list_labels(snapshot.schema.row),
        properties=dict(config.properties),
        checkpoint=snapshot.checkpoint,
        earliest_retained=earliest or None,
        usable_times=usable_times,
        savepoints=tuple(sorted(state.timeline.savepoints)),
        backlog=count_backlog(snapshot),
        last_error=last_error,
        writers=dict(state.sequences),
        adopted=config.is_adopted,
        warnings=warnings,
    )


def describe_columns(schema: TableSchema) -> dict[str, ColumnAttributes]:
    """Return each column's attributes. Another writer's required field counts as NOT NULL."""
    columns = schema.row.by_name
    return {
        name: one if columns[name].optional else replace(one, not_null=True)
        for name, one in schema.attributes.items()
    }


def _get_usable_times(state: TableState, records: list[str], memory: MemoryBudget) -> TimeRanges:
    """Return the usable times, from the cache unless there is a new clean or a new record."""
    cache = TableCache(memory, state.incarnation)
    version = sorted(records), state.timeline.start, state.timeline.of_action(CLEAN)[-1:]

    def load() -> CachedValue[tuple[object, TimeRanges]]:
        times = tuple(state.extended_history().usable_times())
        return CachedValue((version, times), _RANGE_BYTES * len(times))

    cached = cache.get_replaceable(_TIMES_KEY, load)
    if cached.value[0] != version:
        cache.replace(_TIMES_KEY, cached := load())
    return cached.value[1]


def count_backlog(snapshot: Snapshot) -> dict[str, int]:
    """Count what waits for compaction, archival or rollback."""
    timeline = snapshot.state.timeline
    return {
        "log_files": sum(len(one.logs) for one in snapshot.all_slices()),
        "active_instants": len(timeline.instants),
        "pending_instants": len(timeline.pending),
    }


def list_timeline_entries(
    history: TableHistory, *, archived: bool, pending: bool, limit: int | None
) -> list[TimelineEntry]:
    """List the timeline, oldest first. With a limit, only the newest instants are listed."""
    if limit is not None and limit < 0:
        raise InvalidRequestError("limit cannot be negative")
    instants = [
        one for one in history.timeline.instants if pending or one.state is InstantState.COMPLETED
    ]
    if archived:
        instants = sorted({*history.archive.instants, *instants}, key=lambda one: one.requested)
    first = 0 if limit is None else max(0, len(instants) - limit)
    return [_describe_instant(history, instant) for instant in instants[first:]]


def _describe_instant(history: TableHistory, instant: Instant) -> TimelineEntry:
    completed = instant.effective if instant.state is InstantState.COMPLETED else None
    basics = instant.requested, completed, instant.action, instant.state.name.lower()
    if not instant.is_commit:
        return TimelineEntry(*basics)
    commit = history.commit(instant)
    operation = "create" if commit.is_first and not commit.stats else commit.operation.lower()
    message, user = commit.message, commit.extra.get(USER)
    return TimelineEntry(*basics, operation, *commit.counts, message, user)
