"""Where a table keeps its schema."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace

import pyarrow as pa

from hudi_flight_engine.errors import CorruptError
from hudi_flight_engine.schema.table_schema import TableSchema
from hudi_flight_engine.storage.base import Storage, join_path
from hudi_flight_engine.timeline.commits import SCHEMA_WITH_IDS, Commit
from hudi_flight_engine.timeline.instants import SCHEMA_COMMIT, Instant, State, parse_instant
from hudi_flight_engine.timeline.properties import load_config, store_config
from hudi_flight_engine.timeline.state import SCHEMA_FOLDER, TableState

CREATE_SCHEMA = "hoodie.table.create.schema"

_ON_READ = "hoodie.schema.on.read.enable"
_NO_COLUMNS = json.dumps({"type": "record", "name": "empty", "fields": []})


def schema_at(state: TableState, admits: Callable[[Instant], bool]) -> TableSchema:
    created = state.config.text(CREATE_SCHEMA)
    if recorded := _recorded_schema(state, admits):
        schema = recorded
    elif created:
        schema = TableSchema.from_avro(created)
    elif later := list(_commits_with_schema(state, lambda _: True)):
        schema = TableSchema.from_avro(later[-1][1].extra["schema"])
    elif state.files.partitions:
        raise CorruptError("the table has data files, but no commit records their schema")
    else:
        schema = TableSchema.from_avro(_NO_COLUMNS)

    if not state.config.drops_partition_columns:
        return schema
    declared = TableSchema.from_avro(created or _NO_COLUMNS).arrow
    return schema.with_columns(
        [
            declared.field(name) if name in declared.names else pa.field(name, pa.string())
            for name in state.config.partition_by
            if name not in schema.arrow.names
        ]
    )


def save_schema_history(storage: Storage, commit: Instant, history: str) -> None:
    """Every commit of a table with column ids needs this beside it."""
    saved = replace(commit, action=SCHEMA_COMMIT)
    contents = {
        saved.in_state(State.REQUESTED): b"",
        saved.in_state(State.INFLIGHT): b"",
        saved: history.encode(),
    }
    for instant, content in contents.items():
        storage.replace(join_path(SCHEMA_FOLDER, instant.file_name), content)
    # Spark's writer takes settings from the table. Without this one it would null renamed columns.
    config = load_config(storage)
    if not config.text(_ON_READ):
        store_config(storage, {**config.properties, _ON_READ: "true"})


def past_schemas(state: TableState) -> list[tuple[str, TableSchema]]:
    """The schema of each commit, oldest first."""
    commits = _commits_with_schema(state, lambda _: True)
    texts = sorted((time, one.extra["schema"]) for time, one in commits if not one.is_service)
    return [(time, TableSchema.from_avro(text)) for time, text in texts]


def _recorded_schema(state: TableState, admits: Callable[[Instant], bool]) -> TableSchema | None:
    history = _schema_history(state)
    without_ids: list[tuple[str, TableSchema]] = []
    for time, commit in _commits_with_schema(state, admits):
        ids = commit.extra.get(SCHEMA_WITH_IDS)
        schema = TableSchema.from_avro(commit.extra["schema"], latest_schema=ids, history=history)
        if ids or not history:
            # Spark leaves the ids out unless told otherwise. Older files still need them.
            for later_time, later in reversed(without_ids):
                schema = schema.followed_by(later, later_time)
            return schema
        without_ids.append((time, schema))
    return without_ids[0][1] if without_ids else None


def _commits_with_schema(
    state: TableState, admits: Callable[[Instant], bool]
) -> Iterator[tuple[str, Commit]]:
    """Newest first, and services last: they may record the schema of when they began."""
    services = []
    for instant in filter(admits, state.history.newest_first()):
        commit = state.history.commit(instant)
        if not commit.extra.get("schema", "").lstrip().startswith("{"):
            continue
        if commit.is_service:
            services.append((instant.requested, commit))
        else:
            yield instant.requested, commit
    yield from services


def _schema_history(state: TableState) -> str | None:
    """All versions of a schema with column ids, if the table ever had one."""
    saved = [
        instant
        for instant in map(parse_instant, state.schema_files())
        if instant
        and instant.state is State.COMPLETED
        and state.timeline.is_committed(instant.requested)
    ]
    if not saved:
        return None
    path = join_path(SCHEMA_FOLDER, max(saved, key=lambda instant: instant.effective).file_name)
    try:
        return state.storage.read(path).decode()
    except (FileNotFoundError, UnicodeDecodeError) as error:
        raise CorruptError(f"{path} is missing or damaged") from error
