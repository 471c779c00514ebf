"""Every action by name, with the request that it takes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from typing import Any, Generic, TypeVar

from hudi_flight.protocol import requests
from hudi_flight_engine.errors import InvalidRequestError, did_you_mean
from hudi_flight_server.access import Role
from hudi_flight_server.actions import export, history, rows, services, tables, transactions
from hudi_flight_server.catalog import Catalog
from hudi_flight_server.limits import check_expressions

Request = TypeVar("Request", bound=requests.TableRequest)


@dataclass(frozen=True)
class _Action(Generic[Request]):
    request: type[Request]
    handler: Callable[[Catalog, Request], dict[str, Any]]
    summary: str


_ACTIONS: dict[str, _Action[Any]] = {
    "create_table": _Action(requests.CreateTable, tables.create, "Make an empty table"),
    "describe": _Action(requests.TableRequest, tables.describe, "Show settings and schema"),
    "alter_table": _Action(requests.AlterTable, tables.alter, "Change columns or properties"),
    "drop_table": _Action(requests.DropTable, tables.drop, "Remove a table"),
    "append": _Action(requests.WriteRecords, rows.append, "Add JSON rows, with no key look-up"),
    "upsert": _Action(requests.WriteRecords, rows.upsert, "Insert or replace JSON rows by key"),
    "delete": _Action(requests.Delete, rows.delete, "Delete rows by filter or by key"),
    "update": _Action(requests.Update, rows.update, "Set columns to SQL expressions"),
    "restore": _Action(requests.Restore, rows.restore, "Make the rows what they were at a time"),
    "erase": _Action(requests.Erase, rows.erase, "Delete rows and every stored version of them"),
    "begin": _Action(requests.Begin, transactions.begin, "Open a staged transaction"),
    "commit": _Action(requests.Commit, transactions.commit, "Write staged parts as one commit"),
    "abort": _Action(requests.Abort, transactions.abort, "Throw a transaction's parts away"),
    "adopt": _Action(requests.Adopt, tables.adopt, "Hand a table over to background maintenance"),
    "compact": _Action(requests.Compact, services.compact, "Merge log files into base files"),
    "cluster": _Action(requests.Cluster, services.cluster, "Join small files, sorted if asked"),
    "index": _Action(requests.Index, services.index, "Build or drop the metadata table's indexes"),
    "await_compaction": _Action(
        requests.TableRequest, services.await_compaction, "Wait until no compaction is running"
    ),
    "clean": _Action(requests.Clean, services.clean, "Delete the files of old history"),
    "archive": _Action(requests.Administration, services.archive, "Shorten the active timeline"),
    "savepoint": _Action(requests.Savepoint, services.savepoint, "Keep a snapshot from cleaning"),
    "verify": _Action(requests.TableRequest, services.verify, "Look for damage and duplicates"),
    "export": _Action(requests.Export, export.export, "Write a read as files"),
    "timeline": _Action(requests.Timeline, history.timeline, "List instants, oldest first"),
    "file_slices": _Action(requests.ListFiles, history.file_slices, "List a snapshot's files"),
    "partitions": _Action(requests.ListFiles, history.partitions, "List a snapshot's partitions"),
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


def run(catalog: Catalog, name: str, body: bytes) -> dict[str, Any]:
    request = _admitted(catalog, name, body)
    return _ACTIONS[name].handler(catalog, request)


def results(
    catalog: Catalog, name: str, body: bytes, is_closing: Callable[[], bool]
) -> Iterable[dict[str, Any]]:
    """One, except for an export that follows its table."""
    request = _admitted(catalog, name, body)
    if isinstance(request, requests.Export) and request.follow:
        return export.follow(catalog, request, is_closing)
    return [_ACTIONS[name].handler(catalog, request)]


def _admitted(catalog: Catalog, name: str, body: bytes) -> requests.TableRequest:
    if name not in _ACTIONS:
        advice = did_you_mean(name, _ACTIONS) or "; ListActions lists them"
        raise InvalidRequestError(f'unknown action "{name}"{advice}')
    request: requests.TableRequest = _ACTIONS[name].request.decode(body)
    catalog.require(_ROLES.get(name, Role.ADMIN), request.table)
    check_expressions(request, catalog.settings)
    return request


def _field_names(request: type[requests.TableRequest]) -> str:
    return ", ".join(field.name for field in fields(request))
