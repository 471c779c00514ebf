"""Actions."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Generic, TypeVar

import pyarrow as pa

from hudi_flight.protocol import requests
from hudi_flight.protocol.ipc import decode_schema, encode_schema
from hudi_flight.protocol.requests import (
    AbortRequest,
    AdminRequest,
    AdoptRequest,
    AlterTableRequest,
    BeginRequest,
    CleanRequest,
    ClusterRequest,
    ColumnSpec,
    CommitRequest,
    CompactRequest,
    CreateTableRequest,
    DeleteRequest,
    DropTableRequest,
    EraseRequest,
    IndexRequest,
    ListFilesRequest,
    Operation,
    RecordsRequest,
    RestoreRequest,
    SavepointRequest,
    TableRequest,
    TimelineRequest,
    UpdateRequest,
)
from hudi_flight_engine import Table, Verification
from hudi_flight_engine.errors import CorruptError, InvalidRequestError, did_you_mean
from hudi_flight_engine.schema.column_types import parse_type, type_name
from hudi_flight_engine.write.fingerprint import compute_fingerprint
from hudi_flight_engine.write.request import RequestOptions
from hudi_flight_server.core import export_action
from hudi_flight_server.core.auth import Role
from hudi_flight_server.core.limits import check_expressions
from hudi_flight_server.core.session import Session
from hudi_flight_server.core.write import advance_of, commit_options, create_table, write_rows
from hudi_flight_server.records import records_to_table


def create(catalog: Session, request: CreateTableRequest) -> dict[str, Any]:
    if isinstance(request.schema, list):
        catalog.runtime.limits.check_columns(len(request.schema))
    is_repeat = create_table(catalog, request, _schema(request.schema), request)
    return describe(catalog, request) | ({"duplicate": True} if is_repeat else {})


def describe(catalog: Session, request: TableRequest) -> dict[str, Any]:
    return _description(request.table, catalog.table(request.table))


def alter(catalog: Session, request: AlterTableRequest) -> dict[str, Any]:
    catalog.runtime.limits.check_columns(len(request.add))
    added = _added_types(request.add)
    retyped = {name: parse_type(text) for name, text in request.retype.items()}
    with catalog.changing(request.table) as table:
        warnings = table.alter(
            add=added,
            drop=request.drop,
            rename=request.rename,
            retype=retyped,
            move=request.move,
            properties=request.properties,
        )
        return _description(request.table, table, warnings)


def adopt(catalog: Session, request: AdoptRequest) -> dict[str, Any]:
    with catalog.changing(request.table) as table:
        table.adopt(undo=request.undo)
        return _description(request.table, table)


def drop(catalog: Session, request: DropTableRequest) -> dict[str, Any]:
    catalog.drop(request.table, purge=request.purge)
    return {"table": request.table}


def _schema(given: list[ColumnSpec] | str) -> pa.Schema:
    if isinstance(given, str):
        return decode_schema(given)
    return pa.schema(pa.field(column.name, parse_type(column.type)) for column in given)


def _added_types(columns: list[ColumnSpec]) -> dict[str, pa.DataType]:
    types = {}
    for column in columns:
        if column.name in types:
            raise InvalidRequestError(f'the column "{column.name}" is added twice')
        types[column.name] = parse_type(column.type)
    return types


def _description(name: str, table: Table, warnings: tuple[str, ...] = ()) -> dict[str, Any]:
    found = table.describe()
    return {
        "table": name,
        "type": found.type,
        "table_version": found.table_version,
        "key": found.key,
        "partition_by": found.partition_by,
        "ordering": found.ordering,
        "global_keys": found.global_keys,
        "key_scope": found.key_scope,
        "schema": [{"name": field.name, "type": type_name(field.type)} for field in found.schema],
        "arrow_schema": encode_schema(found.schema),
        "properties": dict(found.properties),
        "checkpoint": found.checkpoint,
        "earliest_retained": found.earliest_retained,
        "savepoints": found.savepoints,
        "backlog": dict(found.backlog),
        "last_error": found.last_error,
        "writers": found.writers,
        "adopted": found.adopted,
        "warnings": (*warnings, *found.warnings),
    }


def append(catalog: Session, request: RecordsRequest) -> dict[str, Any]:
    return _write_records(catalog, "append", request)


def upsert(catalog: Session, request: RecordsRequest) -> dict[str, Any]:
    return _write_records(catalog, "upsert", request)


def delete(catalog: Session, request: DeleteRequest) -> dict[str, Any]:
    with catalog.changing(request.table) as table:
        if request.filter is not None:
            return asdict(table.delete_where(request.filter, **commit_options(request)))
        return asdict(table.delete_keys(_keys(request), **commit_options(request)))


def update(catalog: Session, request: UpdateRequest) -> dict[str, Any]:
    with catalog.changing(request.table) as table:
        return asdict(table.update(request.set, request.filter, **commit_options(request)))


def restore(catalog: Session, request: RestoreRequest) -> dict[str, Any]:
    with catalog.changing(request.table) as table:
        options = commit_options(request)
        return asdict(table.restore(request.as_of, dry_run=request.dry_run, **options))


def erase(catalog: Session, request: EraseRequest) -> dict[str, Any]:
    keys = None if request.keys is None else _keys(request)
    with catalog.changing(request.table) as table:
        options = RequestOptions(message=request.message, request_id=request.request_id)
        return asdict(table.erase(request.filter, keys=keys, dry_run=request.dry_run, **options))


def _keys(request: DeleteRequest) -> list[tuple[str, str | None]]:
    return [(key.record_key, key.partition_path) for key in request.keys or ()]


def _write_records(
    catalog: Session, operation: Operation, request: RecordsRequest
) -> dict[str, Any]:
    with catalog.changing(request.table) as table:
        catalog.runtime.limits.check_columns(len(set().union(*request.records)))
        described = table.describe()
        for name in described.partition_by if operation == "upsert" else ():
            _check_all_or_none_have(request.records, name)
        schema = described.schema
        if operation == "upsert" and request.partial:
            schema = pa.schema(_sent_fields(dict(enumerate(request.records)), schema))
        data = records_to_table(request.records, schema)
        # The table's schema gives the records their types, and it may change before a repeat.
        fingerprint = compute_fingerprint(request.records) if request.request_id else None
        return asdict(write_rows(table, operation, data, request, fingerprint))


def _check_all_or_none_have(records: list[dict[str, Any]], partition_column: str) -> None:
    """A gap would be filled with a null, and so name the null partition."""
    parents: list[Any] = records
    for name in partition_column.split("."):
        parents = [one for one in parents if isinstance(one, dict)]
        having = [one[name] for one in parents if name in one]
        # A struct gets all its fields, so the engine could not tell that one was not sent.
        if len(having) < len(parents) and (having or name != partition_column):
            raise InvalidRequestError(
                f'some records lack the partition column "{partition_column}"'
            )
        parents = having


def _sent_fields(objects: Mapping[int, dict[str, Any]], known: Any) -> "list[pa.Field[Any]]":
    """The columns or struct fields that a partial upsert sets. `objects` are by their record.

    Each is sent or not for a whole write; filling the gaps with nulls would erase data.
    """
    first, sent = next(iter(objects.items()), (0, {}))
    for row, other in objects.items():
        if differing := sorted(other.keys() ^ sent.keys()):
            raise InvalidRequestError(
                "the records of a partial upsert must all have the same fields, "
                f'but records {first} and {row} differ in "{differing[0]}"'
            )
    fields = [field for field in known if field.name in sent]
    for place, field in enumerate(fields):
        if pa.types.is_struct(field.type):
            values = {row: one[field.name] for row, one in objects.items()}
            if inner := {row: one for row, one in values.items() if isinstance(one, dict)}:
                fields[place] = field.with_type(pa.struct(_sent_fields(inner, field.type)))
    return fields


def begin(catalog: Session, request: BeginRequest) -> dict[str, Any]:
    with catalog.changing(request.table) as table:
        return {"transaction": table.begin(request.transaction)}


def commit(catalog: Session, request: CommitRequest) -> dict[str, Any]:
    with catalog.changing(request.table) as table:
        result = table.commit(
            request.transaction,
            request.parts,
            message=request.message,
            writer_id=request.writer_id,
            sequence=request.sequence,
            advance=advance_of(request),
        )
        return asdict(result)


def abort(catalog: Session, request: AbortRequest) -> dict[str, Any]:
    with catalog.changing(request.table) as table:
        table.abort(request.transaction)
    return {"transaction": request.transaction}


def compact(catalog: Session, request: CompactRequest) -> dict[str, Any]:
    with catalog.changing(request.table) as table:
        return asdict(table.compact(wait=request.wait))


def await_compaction(catalog: Session, request: TableRequest) -> dict[str, Any]:
    catalog.table(request.table).await_compaction()
    return {"table": request.table}


def clean(catalog: Session, request: CleanRequest) -> dict[str, Any]:
    with catalog.changing(request.table) as table:
        result = table.clean(
            retain_commits=request.retain_commits,
            retain_hours=request.retain_hours,
            dry_run=request.dry_run,
        )
    return asdict(result)


def archive(catalog: Session, request: AdminRequest) -> dict[str, Any]:
    with catalog.changing(request.table) as table:
        return asdict(table.archive())


def savepoint(catalog: Session, request: SavepointRequest) -> dict[str, Any]:
    with catalog.changing(request.table) as table:
        if request.remove and request.as_of is not None:
            return asdict(table.remove_savepoint(request.as_of))
        return asdict(table.savepoint(request.as_of, message=request.message))


def cluster(catalog: Session, request: ClusterRequest) -> dict[str, Any]:
    with catalog.changing(request.table) as table:
        return asdict(table.cluster(sort_by=request.sort_by))


def index(catalog: Session, request: IndexRequest) -> dict[str, Any]:
    with catalog.changing(request.table) as table:
        return asdict(table.index(request.build, drop=request.drop))


def verify(catalog: Session, request: TableRequest) -> dict[str, Any]:
    try:
        table = catalog.table(request.table)
    except CorruptError as error:
        return asdict(Verification.of_unreadable_table(error))
    return asdict(table.verify())


def timeline(catalog: Session, request: TimelineRequest) -> dict[str, Any]:
    table = catalog.table(request.table)
    found = table.timeline(archived=request.archived, pending=request.pending, limit=request.limit)
    return {"instants": [asdict(instant) for instant in found]}


def file_slices(catalog: Session, request: ListFilesRequest) -> dict[str, Any]:
    found = catalog.table(request.table).file_slices(as_of=request.as_of, filter=request.filter)
    return {"file_slices": [asdict(file_slice) for file_slice in found]}


def partitions(catalog: Session, request: ListFilesRequest) -> dict[str, Any]:
    table = catalog.table(request.table)
    return {"partitions": table.partitions(as_of=request.as_of, filter=request.filter)}


Request = TypeVar("Request", bound=requests.TableRequest)


@dataclass(frozen=True)
class _Action(Generic[Request]):
    request: type[Request]
    handler: Callable[[Session, Request], dict[str, Any]]
    summary: str


_ACTIONS: dict[str, _Action[Any]] = {
    "create_table": _Action(requests.CreateTableRequest, create, "Make an empty table"),
    "describe": _Action(requests.TableRequest, describe, "Show settings and schema"),
    "alter_table": _Action(requests.AlterTableRequest, alter, "Change columns or properties"),
    "drop_table": _Action(requests.DropTableRequest, drop, "Remove a table"),
    "append": _Action(requests.RecordsRequest, append, "Add JSON rows, with no key look-up"),
    "upsert": _Action(requests.RecordsRequest, upsert, "Insert or replace JSON rows by key"),
    "delete": _Action(requests.DeleteRequest, delete, "Delete rows by filter or by key"),
    "update": _Action(requests.UpdateRequest, update, "Set columns to SQL expressions"),
    "restore": _Action(requests.RestoreRequest, restore, "Make the rows what they were at a time"),
    "erase": _Action(requests.EraseRequest, erase, "Delete rows and every stored version of them"),
    "begin": _Action(requests.BeginRequest, begin, "Open a staged transaction"),
    "commit": _Action(requests.CommitRequest, commit, "Write staged parts as one commit"),
    "abort": _Action(requests.AbortRequest, abort, "Throw a transaction's parts away"),
    "adopt": _Action(requests.AdoptRequest, adopt, "Hand a table over to background maintenance"),
    "compact": _Action(requests.CompactRequest, compact, "Merge log files into base files"),
    "cluster": _Action(requests.ClusterRequest, cluster, "Join small files, sorted if asked"),
    "index": _Action(requests.IndexRequest, index, "Build or drop the metadata table's indexes"),
    "await_compaction": _Action(
        requests.TableRequest, await_compaction, "Wait until no compaction is running"
    ),
    "clean": _Action(requests.CleanRequest, clean, "Delete the files of old history"),
    "archive": _Action(requests.AdminRequest, archive, "Shorten the active timeline"),
    "savepoint": _Action(requests.SavepointRequest, savepoint, "Keep a snapshot from cleaning"),
    "verify": _Action(requests.TableRequest, verify, "Look for damage and duplicates"),
    "export": _Action(requests.ExportRequest, export_action.export, "Write a read as files"),
    "timeline": _Action(requests.TimelineRequest, timeline, "List instants, oldest first"),
    "file_slices": _Action(requests.ListFilesRequest, file_slices, "List a snapshot's files"),
    "partitions": _Action(requests.ListFilesRequest, partitions, "List a snapshot's partitions"),
}

_ROLES = {
    **dict.fromkeys(("describe", "timeline", "file_slices", "partitions"), Role.READ),
    **dict.fromkeys(("append", "upsert", "delete", "update"), Role.WRITE),
    **dict.fromkeys(("begin", "commit", "abort"), Role.WRITE),
}
"""Every other action is for admins."""


def descriptions() -> dict[str, str]:
    return {
        name: f"{action.summary}. JSON fields: {_field_names(action.request)}."
        for name, action in _ACTIONS.items()
    }


def is_known(name: str) -> bool:
    return name in _ACTIONS


def run_action(catalog: Session, name: str, body: bytes) -> dict[str, Any]:
    request = _admitted(catalog, name, body)
    return _ACTIONS[name].handler(catalog, request)


def results(
    catalog: Session, name: str, body: bytes, is_closing: Callable[[], bool]
) -> Iterable[dict[str, Any]]:
    """One, except for an export that follows its table."""
    request = _admitted(catalog, name, body)
    if isinstance(request, requests.ExportRequest) and request.follow:
        return export_action.follow(catalog, request, is_closing)
    return [_ACTIONS[name].handler(catalog, request)]


def _admitted(catalog: Session, name: str, body: bytes) -> requests.TableRequest:
    if name not in _ACTIONS:
        advice = did_you_mean(name, _ACTIONS) or "; ListActions lists them"
        raise InvalidRequestError(f'unknown action "{name}"{advice}')
    request: requests.TableRequest = _ACTIONS[name].request.decode(body)
    catalog.require(_ROLES.get(name, Role.ADMIN), request.table)
    check_expressions(request, catalog.settings)
    return request


def _field_names(request: type[requests.TableRequest]) -> str:
    return ", ".join(field.name for field in fields(request))
