"""Actions: the named operations that take one request and give one JSON-like result.

To add an action:

1. Declare its fields as a dataclass in `hudi_flight.protocol.requests`.
2. Write its function in this module, under `@_action` with its name and the role that it needs.
   Every transport can then run it, and ListActions lists it.
3. Give the Python client a method for it, in `hudi_flight._table`.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from datetime import datetime
from functools import partial
from typing import Any, Generic, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight.protocol import requests
from hudi_flight.protocol.codec import JsonMessage
from hudi_flight.protocol.connections import ConnectionRequest, EndTransactionRequest
from hudi_flight.protocol.ipc import encode_schema
from hudi_flight_engine import Description, Table, TableSize, Verification
from hudi_flight_engine.errors import (
    CorruptError,
    HudiError,
    InvalidRequestError,
    NotFoundError,
    did_you_mean,
)
from hudi_flight_engine.spi import (
    compute_fingerprint,
    evaluate_default,
    lacks_member,
    parse_type,
    records_to_table,
    type_name,
)
from hudi_flight_server.core.auth import Role
from hudi_flight_server.core.backup import clone_to_export_root
from hudi_flight_server.core.export.job import export_continuously, export_once
from hudi_flight_server.core.iceberg import export_table
from hudi_flight_server.core.limits import CancelledError, check_expressions
from hudi_flight_server.core.read import read_despite_swap
from hudi_flight_server.core.session import Session
from hudi_flight_server.core.trash import TrashEntry
from hudi_flight_server.core.write import (
    commit_options,
    create_table_once,
    requested_schema,
    sequence_moves,
    write_rows,
)

ActionResult = dict[str, Any]
_Request = TypeVar("_Request", bound=JsonMessage)
_Handler = Callable[[Session, _Request], ActionResult]


@dataclass(frozen=True)
class _Action(Generic[_Request]):
    """What `_action` has registered under a name."""

    request_type: type[_Request]
    role: Role | None
    summary: str
    handler: _Handler[_Request]


_ACTIONS: dict[str, _Action[Any]] = {}


def run_action(session: Session, name: str, request: JsonMessage) -> ActionResult:
    """Run an action, if the user has its role. The request is of the action's own type."""
    return _authorize(session, name, request).handler(session, request)


def stream_action(session: Session, name: str, request: JsonMessage) -> Iterable[ActionResult]:
    """Run an action for a client that can take many results, as an export that follows gives."""
    if isinstance(request, requests.ExportRequest) and request.follow:
        _authorize(session, name, request)
        return export_continuously(session, request)
    return [run_action(session, name, request)]


def find_request_type(name: str) -> type[JsonMessage]:
    """Return the class of an action's request, which decodes and checks it."""
    return _find_action(name).request_type


def is_action(name: str) -> bool:
    return name in _ACTIONS


def describe_actions() -> dict[str, str]:
    """Return a line of help for each action, by its name."""
    descriptions = {}
    for name, action in _ACTIONS.items():
        field_names = ", ".join(field.name for field in fields(action.request_type)) or "none"
        descriptions[name] = f"{action.summary}. JSON fields: {field_names}."
    return descriptions


def _authorize(session: Session, name: str, request: JsonMessage) -> _Action[Any]:
    action = _find_action(name)
    if action.role is not None:
        assert isinstance(request, requests.TableRequest)
        session.require(action.role, request.table)
        check_expressions(request, session.settings)
    return action


def _find_action(name: str) -> _Action[Any]:
    if name not in _ACTIONS:
        advice = did_you_mean(name, _ACTIONS) or "; ListActions lists them"
        raise InvalidRequestError(f'unknown action "{name}"{advice}')
    return _ACTIONS[name]


def _action(
    name: str, request_type: type[_Request], role: Role | None, summary: str
) -> Callable[[_Handler[_Request]], _Handler[_Request]]:
    """Register a function as an action. It runs only for users with `role` on the table.

    An action that is not about one table has no role. The session then checks each that it reaches.
    """

    def register(handler: _Handler[_Request]) -> _Handler[_Request]:
        _ACTIONS[name] = _Action(request_type, role, summary, handler)
        return handler

    return register


# A table as a whole


@_action("create_table", requests.CreateTableRequest, Role.ADMIN, "Make an empty table")
def _create_table(session: Session, request: requests.CreateTableRequest) -> ActionResult:
    schema = requested_schema(request, session.runtime)
    is_repeat = create_table_once(session, request, schema, settings=request)
    description = _describe_table(request.table, session.table(request.table))
    return description | ({"duplicate": True} if is_repeat else {})


@_action("describe", requests.DescribeRequest, Role.READ, "Show settings, schema and sizes")
def _describe(session: Session, request: requests.DescribeRequest) -> ActionResult:
    if not request.sizes:
        return read_despite_swap(session, request.table, partial(_describe_table, request.table))
    table = session.table(request.table)
    size = table.measure()
    return asdict(size) | _describe_table(request.table, table, size.warnings)


@_action("tables", requests.ListTablesRequest, None, "List the tables with their sizes")
def _tables(session: Session, request: requests.ListTablesRequest) -> ActionResult:
    summaries = []
    for name in session.table_names():
        if session.is_cancelled():
            raise CancelledError("the listing was cancelled")
        try:
            table = session.table(name)
            summaries.append(_summarize_table(name, table.describe(), table.measure()))
        except NotFoundError:  # dropped since the listing
            continue
        except (HudiError, OSError) as error:  # a damaged table must not hide the others
            _, message = session.context.explain(error)
            summaries.append({"table": name, "warnings": [message]})
    return {"tables": summaries}


@_action("alter_table", requests.AlterTableRequest, Role.ADMIN, "Change columns or properties")
def _alter_table(session: Session, request: requests.AlterTableRequest) -> ActionResult:
    session.runtime.limits.check_columns(len(request.add))
    added = {}
    for column in request.add:
        if column.name in added:
            raise InvalidRequestError(f'the column "{column.name}" is added twice')
        added[column.name] = parse_type(column.type)
    retyped = {name: parse_type(text) for name, text in request.retype.items()}
    with session.writing(request.table) as table:
        warnings = table.alter(
            add=added,
            drop=request.drop,
            rename=request.rename,
            retype=retyped,
            move=request.move,
            comment=request.comment,
            comments={one.name: one.comment for one in request.add if one.comment}
            | request.comments,
            not_null={one.name: True for one in request.add if one.not_null} | request.not_null,
            defaults={one.name: one.default for one in request.add if one.default}
            | request.defaults,
            properties=request.properties,
        )
        return _describe_table(request.table, table, warnings)


@_action("drop_table", requests.DropTableRequest, Role.ADMIN, "Remove a table")
def _drop_table(session: Session, request: requests.DropTableRequest) -> ActionResult:
    dropped = session.drop_table(request.table, purge=request.purge)
    return {"table": request.table, "trash": dropped and _describe_trash_entry(dropped)}


@_action("rename_table", requests.RenameTableRequest, Role.ADMIN, "Give a table another name")
def _rename_table(session: Session, request: requests.RenameTableRequest) -> ActionResult:
    is_repeat = session.rename_table(request.table, request.to, request_id=request.request_id)
    return {"table": request.to, "duplicate": is_repeat}


@_action("clone", requests.CloneRequest, Role.READ, "Copy a table, as it is or as it was")
def _clone(session: Session, request: requests.CloneRequest) -> ActionResult:
    name, to = request.table, request.to
    as_of = None if request.as_of is None else str(request.as_of)
    if request.is_to_export_root:
        result = clone_to_export_root(session, name, to, as_of=as_of)
        return {"to": to, **asdict(result), "duplicate": False}
    cloned = session.clone_table(name, to, as_of=as_of, request_id=request.request_id)
    copied = asdict(cloned.result) if cloned.result else {}
    return {"to": to, **copied, "duplicate": cloned.duplicate}


def _describe_table(name: str, table: Table, warnings: tuple[str, ...] = ()) -> ActionResult:
    description = table.describe()
    schema = description.schema
    return {
        "table": name,
        "type": description.type,
        "table_version": description.table_version,
        "key": description.key,
        "partition_by": description.partition_by,
        "ordering": description.ordering,
        "global_keys": description.global_keys,
        "key_scope": description.key_scope,
        "comment": description.comment,
        "schema": [_describe_column(description, field) for field in schema],
        "arrow_schema": encode_schema(schema),
        "labels": dict(description.labels),
        "properties": dict(description.properties),
        "checkpoint": description.checkpoint,
        "earliest_retained": description.earliest_retained,
        "usable_times": _describe_usable_times(description),
        "savepoints": description.savepoints,
        "backlog": dict(description.backlog),
        "last_error": description.last_error,
        "writers": description.writers,
        "adopted": description.adopted,
        "warnings": (*warnings, *description.warnings),
    }


def _describe_column(description: Description, field: "pa.Field[Any]") -> ActionResult:
    attributes = asdict(description.column_attributes[field.name])
    declared = {name: value for name, value in attributes.items() if value}
    return {"name": field.name, "type": type_name(field.type), **declared}


def _summarize_table(name: str, description: Description, size: TableSize) -> ActionResult:
    times = _describe_usable_times(description)
    return {"table": name, "type": description.type, **asdict(size), "usable_times": times}


def _describe_usable_times(description: Description) -> list[dict[str, str | None]]:
    return [{"first": first, "last": last} for first, last in description.usable_times]


# The trash


@_action("list_trash", requests.ListTrashRequest, None, "List dropped tables, newest first")
def _list_trash(session: Session, request: requests.ListTrashRequest) -> ActionResult:
    return {"entries": list(map(_describe_trash_entry, session.list_trash(request.table)))}


@_action("restore_from_trash", requests.RestoreFromTrashRequest, None, "Bring a dropped table back")
def _restore_from_trash(
    session: Session, request: requests.RestoreFromTrashRequest
) -> ActionResult:
    restored = session.restore_table(
        request.table, id=request.id, new_name=request.to, request_id=request.request_id
    )
    return {"table": restored.table, "id": restored.id, "duplicate": restored.duplicate}


@_action("empty_trash", requests.EmptyTrashRequest, None, "Delete dropped tables for good")
def _empty_trash(session: Session, request: requests.EmptyTrashRequest) -> ActionResult:
    deleted = session.empty_trash(request.table, id=request.id)
    return {"entries": list(map(_describe_trash_entry, deleted))}


def _describe_trash_entry(entry: TrashEntry) -> ActionResult:
    def to_text(moment: datetime | None) -> str | None:
        return f"{moment:%Y-%m-%dT%H:%M:%SZ}" if moment else None

    times = {"dropped_at": to_text(entry.dropped_at), "expires_at": to_text(entry.expires_at)}
    return asdict(entry) | times


# Changing rows


@_action("append", requests.RecordsRequest, Role.WRITE, "Add JSON rows, with no key look-up")
def _append(session: Session, request: requests.RecordsRequest) -> ActionResult:
    return _write_records(session, "append", request)


@_action("upsert", requests.RecordsRequest, Role.WRITE, "Insert or replace JSON rows by key")
def _upsert(session: Session, request: requests.RecordsRequest) -> ActionResult:
    return _write_records(session, "upsert", request)


@_action("delete", requests.DeleteRequest, Role.WRITE, "Delete rows by filter or by key")
def _delete(session: Session, request: requests.DeleteRequest) -> ActionResult:
    with session.writing(request.table) as table:
        if request.filter is not None:
            return asdict(table.delete_where(request.filter, **commit_options(request)))
        return asdict(table.delete_keys(_record_keys(request), **commit_options(request)))


@_action("update", requests.UpdateRequest, Role.WRITE, "Set columns to SQL expressions")
def _update(session: Session, request: requests.UpdateRequest) -> ActionResult:
    with session.writing(request.table) as table:
        return asdict(table.update(request.set, request.filter, **commit_options(request)))


@_action("restore", requests.RestoreRequest, Role.ADMIN, "Make the rows what they were at a time")
def _restore(session: Session, request: requests.RestoreRequest) -> ActionResult:
    with session.writing(request.table) as table:
        options = commit_options(request)
        return asdict(table.restore(request.as_of, dry_run=request.dry_run, **options))


@_action("erase", requests.EraseRequest, Role.ADMIN, "Delete rows and every stored version of them")
def _erase(session: Session, request: requests.EraseRequest) -> ActionResult:
    with session.writing(request.table) as table:
        result = table.erase(
            request.filter,
            keys=None if request.keys is None else _record_keys(request),
            dry_run=request.dry_run,
            message=request.message,
            request_id=request.request_id,
        )
    return asdict(result)


def _record_keys(request: requests.DeleteRequest) -> list[tuple[str, str | None]]:
    return [(key.record_key, key.partition_path) for key in request.keys or ()]


def _write_records(
    session: Session, operation: requests.Operation, request: requests.RecordsRequest
) -> ActionResult:
    """Convert JSON records to the table's types, and write them."""
    records = request.records
    with session.writing(request.table) as table:
        session.runtime.limits.check_columns(len(set().union(*records)))
        description = table.describe()
        schema = description.schema
        if operation == "upsert":
            for partition_column in description.partition_by:
                _check_in_all_records_or_none(records, partition_column)
            if request.partial:
                schema = pa.schema(_select_sent_fields(dict(enumerate(records)), schema))
        rows = records_to_table(records, schema)
        rows = _fill_in_defaults(rows, records, description, session.runtime.clock())
        # A repeat is compared by its records, since the schema that types them may have changed.
        fingerprint = compute_fingerprint(records) if request.request_id else None
        return asdict(write_rows(table, operation, rows, request, fingerprint))


def _fill_in_defaults(
    rows: pa.Table, records: list[dict[str, Any]], table: Description, now: datetime
) -> pa.Table:
    """Give the default to the records that lack a member. The engine sees only whole columns."""
    for position, name in enumerate(rows.column_names):
        if (attributes := table.column_attributes.get(name)) and attributes.default:
            is_lacking = pa.array([name not in record for record in records])
            if is_lacking.true_count:
                default = evaluate_default(table.schema.field(name), attributes.default, now)
                filled = pc.call_function("if_else", [is_lacking, default, rows[name]])
                rows = rows.set_column(position, name, filled)
    return rows


def _check_in_all_records_or_none(records: list[dict[str, Any]], partition_column: str) -> None:
    """Refuse records of which only some have the column: the rest would name the null partition."""
    path = partition_column.split(".")
    is_lacking = [lacks_member(record, path) for record in records]
    # A nested field must always be sent. A struct gets all its fields when it is converted, so the
    # engine could not tell that one was left out.
    if any(is_lacking) and (len(path) > 1 or not all(is_lacking)):
        raise InvalidRequestError(f'some records lack the partition column "{partition_column}"')


def _select_sent_fields(
    objects: Mapping[int, dict[str, Any]], table_fields: Any
) -> "list[pa.Field[Any]]":
    """Return the columns, or struct fields, that a partial upsert sets.

    `objects` are JSON objects by the number of their record. They must all have the same fields,
    since filling the gaps with nulls would erase data.
    """
    first_row, first = next(iter(objects.items()), (0, {}))
    for row, other in objects.items():
        if differing := sorted(other.keys() ^ first.keys()):
            raise InvalidRequestError(
                "the records of a partial upsert must all have the same fields, "
                f'but records {first_row} and {row} differ in "{differing[0]}"'
            )
    sent = [field for field in table_fields if field.name in first]
    for index, field in enumerate(sent):
        if pa.types.is_struct(field.type):
            values = {row: one[field.name] for row, one in objects.items()}
            if nested := {row: value for row, value in values.items() if isinstance(value, dict)}:
                sent[index] = field.with_type(pa.struct(_select_sent_fields(nested, field.type)))
    return sent


# Staged transactions. Their parts are uploaded through `write.put`.


@_action("begin", requests.BeginRequest, Role.WRITE, "Open a staged transaction")
def _begin(session: Session, request: requests.BeginRequest) -> ActionResult:
    with session.writing(request.table) as table:
        return {"transaction": table.begin(request.transaction)}


@_action("commit", requests.CommitRequest, Role.WRITE, "Write staged parts as one commit")
def _commit(session: Session, request: requests.CommitRequest) -> ActionResult:
    with session.writing(request.table) as table:
        result = table.commit(
            request.transaction,
            request.parts,
            message=request.message,
            writer_id=request.writer_id,
            sequence=request.sequence,
            advance=sequence_moves(request),
        )
    return asdict(result)


@_action("abort", requests.AbortRequest, Role.WRITE, "Throw a transaction's parts away")
def _abort(session: Session, request: requests.AbortRequest) -> ActionResult:
    with session.writing(request.table) as table:
        table.abort(request.transaction)
    return {"transaction": request.transaction}


# Transactions, which other calls join by a header, and the connection


@_action("begin_transaction", ConnectionRequest, None, "Open a transaction over any tables")
def _begin_transaction(session: Session, request: ConnectionRequest) -> ActionResult:
    return {"transaction": session.begin_transaction()}


@_action("commit_transaction", EndTransactionRequest, None, "Publish a transaction's writes")
def _commit_transaction(session: Session, request: EndTransactionRequest) -> ActionResult:
    session.connection.allows_temporary_tables = True  # its statements may have written some
    session.commit_transaction(request.transaction)
    return {"transaction": request.transaction}


@_action("rollback_transaction", EndTransactionRequest, None, "Discard a transaction's writes")
def _rollback_transaction(session: Session, request: EndTransactionRequest) -> ActionResult:
    session.connection.allows_temporary_tables = True
    session.rollback_transaction(request.transaction)
    return {"transaction": request.transaction}


@_action("close_connection", ConnectionRequest, None, "Drop what the connection has left open")
def _close_connection(session: Session, request: ConnectionRequest) -> ActionResult:
    with suppress(HudiError):  # the transaction has been committed, or else it expires
        if id := session.connection.state.transaction_id:
            _rollback_transaction(session, EndTransactionRequest(transaction=id))
    session.connection.close()
    return {}


# Table services, which leave the rows as they are


@_action("adopt", requests.AdoptRequest, Role.ADMIN, "Hand a table over to background maintenance")
def _adopt(session: Session, request: requests.AdoptRequest) -> ActionResult:
    with session.writing(request.table) as table:
        table.adopt(undo=request.undo)
        return _describe_table(request.table, table)


@_action("compact", requests.CompactRequest, Role.ADMIN, "Merge log files into base files")
def _compact(session: Session, request: requests.CompactRequest) -> ActionResult:
    with session.writing(request.table) as table:
        return asdict(table.compact(wait=request.wait))


@_action("cluster", requests.ClusterRequest, Role.ADMIN, "Join small files, sorted if asked")
def _cluster(session: Session, request: requests.ClusterRequest) -> ActionResult:
    with session.writing(request.table) as table:
        return asdict(table.cluster(sort_by=request.sort_by))


@_action("index", requests.IndexRequest, Role.ADMIN, "Build or drop the metadata table's indexes")
def _index(session: Session, request: requests.IndexRequest) -> ActionResult:
    with session.writing(request.table) as table:
        return asdict(table.index(request.build, drop=request.drop))


@_action(
    "await_compaction", requests.TableRequest, Role.ADMIN, "Wait until no compaction is running"
)
def _await_compaction(session: Session, request: requests.TableRequest) -> ActionResult:
    session.table(request.table).await_compaction()
    return {"table": request.table}


@_action("clean", requests.CleanRequest, Role.ADMIN, "Move or delete the files of old history")
def _clean(session: Session, request: requests.CleanRequest) -> ActionResult:
    with session.writing(request.table) as table:
        result = table.clean(
            retain_commits=request.retain_commits,
            retain_hours=request.retain_hours,
            dry_run=request.dry_run,
        )
    return asdict(result)


@_action("archive", requests.AdminRequest, Role.ADMIN, "Shorten the active timeline")
def _archive(session: Session, request: requests.AdminRequest) -> ActionResult:
    with session.writing(request.table) as table:
        return asdict(table.archive())


@_action("savepoint", requests.SavepointRequest, Role.ADMIN, "Keep a snapshot from cleaning")
def _savepoint(session: Session, request: requests.SavepointRequest) -> ActionResult:
    with session.writing(request.table) as table:
        if request.remove and request.as_of is not None:
            return asdict(table.remove_savepoint(request.as_of))
        return asdict(table.savepoint(request.as_of, message=request.message))


@_action("verify", requests.TableRequest, Role.ADMIN, "Look for damage and duplicates")
def _verify(session: Session, request: requests.TableRequest) -> ActionResult:
    try:
        table = session.table(request.table)
    except CorruptError as error:
        return asdict(Verification.of_unreadable_table(error))
    return asdict(table.verify())


# Exporting a table, and showing its history and its files


@_action("export", requests.ExportRequest, Role.ADMIN, "Write a read as files")
def _export(session: Session, request: requests.ExportRequest) -> ActionResult:
    return export_once(session, request)


@_action("export_iceberg", requests.TableRequest, Role.READ, "Write an Iceberg metadata file")
def _export_iceberg(session: Session, request: requests.TableRequest) -> ActionResult:
    with session.outside_transaction():  # other engines can read only what is committed
        metadata = export_table(session, request.table, static=True)
    return {"table": request.table, "metadata_location": metadata.location}


@_action("timeline", requests.TimelineRequest, Role.READ, "List instants, oldest first")
def _timeline(session: Session, request: requests.TimelineRequest) -> ActionResult:
    instants = session.table(request.table).timeline(
        archived=request.archived, pending=request.pending, limit=request.limit
    )
    return {"instants": [asdict(instant) for instant in instants]}


@_action("file_slices", requests.ListFilesRequest, Role.READ, "List a snapshot's files")
def _file_slices(session: Session, request: requests.ListFilesRequest) -> ActionResult:
    slices = session.table(request.table).file_slices(as_of=request.as_of, filter=request.filter)
    return {"file_slices": [asdict(file_slice) for file_slice in slices]}


@_action("partitions", requests.ListFilesRequest, Role.READ, "List a snapshot's partitions")
def _partitions(session: Session, request: requests.ListFilesRequest) -> ActionResult:
    table = session.table(request.table)
    return {"partitions": table.partitions(as_of=request.as_of, filter=request.filter)}
