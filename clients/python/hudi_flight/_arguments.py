"""Arguments."""

import uuid
from collections.abc import Iterable, Mapping, Sequence
from datetime import date, datetime
from typing import Any, TypedDict

from hudi_flight._results import Instant, WriteResult
from hudi_flight.errors import InvalidRequestError
from hudi_flight.protocol import requests
from hudi_flight.protocol.requests import ExportFormat, ExportRequest, Query

Names = str | Sequence[str]
Time = str | int | datetime | date | Instant | WriteResult
"""A time, or the commit of a history entry or of a write."""
Filter = str | Sequence[Sequence[Any]]
Advance = Mapping[str, tuple[int | None, int]]
"""For each writer, the sequence that it must have now, or None for none, and its new one."""


class RequestOptions(TypedDict, total=False):
    message: str | None
    """Free text for the table's history."""
    request_id: str | None
    """For at least an hour, a repeat changes nothing. By default each call gets a new one."""


class CommitOptions(RequestOptions, total=False):
    writer_id: str | None
    sequence: int | None
    """A write at or below its writer's last committed sequence is skipped, however late."""
    advance: Advance | None
    """Moves several writers' sequences with the rows, or is a conflict and writes nothing."""


class WriteOptions(CommitOptions, total=False):
    schema_strategy: requests.SchemaStrategy | None
    drop_unknown_columns: bool


def to_id(given: str | None) -> str:
    return str(uuid.uuid4()) if given is None else given


def to_keys(keys: Iterable[tuple[str, str | None]]) -> list[requests.RecordKeySpec]:
    return [requests.RecordKeySpec(record_key=key, partition_path=path) for key, path in keys]


def to_moves(advance: Advance | None) -> dict[str, requests.SequenceAdvance] | None:
    if not advance:
        return None
    return {
        writer: requests.SequenceAdvance(from_=old, to=new)
        for writer, (old, new) in advance.items()
    }


def to_names(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def to_time(time: Time | None) -> requests.Time | None:
    if isinstance(time, Instant | WriteResult):
        if time.completion_time is None:
            raise InvalidRequestError(f"there is no completed commit to go to in {time}")
        return time.requested_time
    if isinstance(time, datetime):
        return time.isoformat("T" if time.tzinfo else " ", "milliseconds")
    return time.isoformat() if isinstance(time, date) else time


def to_filter(filter: Filter | None) -> requests.Filter | None:
    if filter is None or isinstance(filter, str):
        return filter
    if not all(isinstance(term, list | tuple) for term in filter):
        raise InvalidRequestError("a filter is SQL text or a list of (column, operator, value)")
    return [list(term) for term in filter]


class ExportOptions(TypedDict, total=False):
    format: ExportFormat
    partition_by: Names
    compression: str | None
    max_size: int | str
    escape_formulas: bool
    query: Query
    start: Time | None
    columns: Names | None
    filter: Filter | None
    meta_fields: bool


def export_request(options: ExportOptions, **fields: Any) -> ExportRequest:
    for name in options.keys() - ExportOptions.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {name!r}")
    columns = options.get("columns")
    converted = {
        "partition_by": to_names(options.get("partition_by", ())),
        "start": to_time(options.get("start")),
        "columns": None if columns is None else to_names(columns),
        "filter": to_filter(options.get("filter")),
    }
    return ExportRequest(**{**fields, **options, **converted})
