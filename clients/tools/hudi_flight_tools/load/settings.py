"""What the user says about a load. Whatever is left out is detected."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import pyarrow as pa

from hudi_flight.protocol.requests import SchemaStrategy, TableType

Format = Literal["csv", "json", "parquet", "arrow"]
Operation = Literal["append", "upsert", "overwrite", "overwrite_table"]


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How the files are spelled."""

    format: Format | None = None
    encoding: str | None = None
    delimiter: str | None = None
    quote: str = '"'
    escape: str = ""
    header_line: int | None = None
    data_line: int | None = None
    names: tuple[str, ...] = ()
    skip_footer: int | None = None
    ragged: bool = False
    trim_spaces: bool = False
    unescape_formulas: bool | None = None
    nulls: tuple[str, ...] = ()
    decimal: str | None = None
    date_order: str | None = None
    first_year: int | None = None
    timezone: str | None = None
    renames: Mapping[str, str] = field(default_factory=dict)
    types: Mapping[str, pa.DataType] = field(default_factory=dict)
    block_bytes: int = 4 << 20


@dataclass(frozen=True, kw_only=True)
class Target:
    """Where the rows go."""

    table: str
    operation: Operation | None = None
    schema_strategy: SchemaStrategy | None = None
    drop_unknown_columns: bool = False
    missing_columns: Literal["keep", "null"] = "keep"
    message: str | None = None
    create: bool = False
    key: tuple[str, ...] = ()
    partition_by: tuple[str, ...] = ()
    ordering: tuple[str, ...] = ()
    global_keys: bool = False
    type: TableType = "mor"
