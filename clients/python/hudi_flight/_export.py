"""Having the server write a read as files."""

from dataclasses import dataclass
from typing import Any, TypedDict

from hudi_flight._arguments import Filter, Names, Time, to_filter, to_names, to_time
from hudi_flight._results import _Result
from hudi_flight.protocol.requests import Export, ExportFormat, Query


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


@dataclass(frozen=True, kw_only=True)
class ExportResult(_Result):
    """The files are relative to the export's folder. Their rows end at `checkpoint`."""

    files: tuple[str, ...]
    num_rows: int
    num_bytes: int
    checkpoint: str
    num_escaped: int = 0
    """The cells of CSV that got an apostrophe, so that no spreadsheet runs them."""


def export_request(options: ExportOptions, **fields: Any) -> Export:
    for name in options.keys() - ExportOptions.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {name!r}")
    columns = options.get("columns")
    converted = {
        "partition_by": to_names(options.get("partition_by", ())),
        "start": to_time(options.get("start")),
        "columns": None if columns is None else to_names(columns),
        "filter": to_filter(options.get("filter")),
    }
    return Export(**{**fields, **options, **converted})
