"""The options of a load and of a streaming ingest."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import pyarrow as pa

from hudi_flight.protocol.requests import SchemaStrategy, TableType

FileFormat = Literal["csv", "json", "parquet", "arrow"]
LoadOperation = Literal["append", "upsert", "overwrite", "overwrite_table"]


@dataclass(frozen=True, kw_only=True)
class FileOptions:
    """How the files are spelled."""

    format: FileFormat | None = None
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
class LoadOptions:
    """Where the rows go."""

    table: str
    operation: LoadOperation | None = None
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


MessageFormat = Literal["json", "debezium"]
SinkOperation = Literal["append", "upsert"]

UNAVAILABLE_VALUE = "__debezium_unavailable_value"


@dataclass(frozen=True, kw_only=True)
class KafkaOptions:
    topic: str
    brokers: str
    options: Mapping[str, str] = field(default_factory=dict, repr=False)
    """librdkafka's. Some are secrets."""
    group: str | None = None
    skip_lost: bool = False
    stop_at_end: bool = False
    commit_seconds: float = 1.0


@dataclass(frozen=True, kw_only=True)
class SinkOptions:
    table: str
    format: MessageFormat = "json"
    encodings: Mapping[str, str] = field(default_factory=dict)
    unavailable_value: str = UNAVAILABLE_VALUE
    operation: SinkOperation | None = None
    schema_strategy: SchemaStrategy | None = None
    dead_letters: str | None = None
    create: bool = False
    key: tuple[str, ...] = ()
    partition_by: tuple[str, ...] = ()
    ordering: tuple[str, ...] = ()
    global_keys: bool = False
    type: TableType | None = None
