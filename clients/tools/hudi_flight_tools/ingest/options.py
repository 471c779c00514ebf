"""The options of a load and of a streaming ingest. Their fields mirror the command line's flags."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import pyarrow as pa

from hudi_flight.protocol.requests import SchemaStrategy, TableType

FileFormat = Literal["csv", "json", "parquet", "arrow"]
LoadOperation = Literal["append", "upsert", "overwrite", "overwrite_table"]
MessageFormat = Literal["json", "avro", "debezium"]
SinkOperation = Literal["append", "upsert"]

SCHEMA_STRATEGY_PROPERTY = "hoodie.schema.evolution.strategy"
"""The table property that applies when the user names no schema strategy."""


@dataclass(frozen=True, kw_only=True)
class FileOptions:
    """How to read the files of a load. Whatever is left as None is detected."""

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
    allow_lossy: bool = False
    block_bytes: int = 4 << 20


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """Which table a load writes to, how it writes, and how to create the table."""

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


@dataclass(frozen=True, kw_only=True)
class KafkaOptions:
    """Which Kafka topics to read, and when to commit and to stop."""

    topics: tuple[str, ...]
    """Each is a name, or a pattern with `*`, `?` or `[...]`."""
    brokers: str
    options: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Options for librdkafka. Some are secrets, so they are not shown."""
    schema_registry: str | None = field(default=None, repr=False)
    """The URL, which may have a password."""
    group: str | None = None
    skip_lost: bool = False
    stop_at_end: bool = False
    commit_seconds: float = 1.0

    @property
    def has_one_topic(self) -> bool:
        return len(self.topics) == 1 and not is_pattern(self.topics[0])


def is_pattern(topic: str) -> bool:
    """Tell a pattern from the name of a topic, which cannot have these signs."""
    return any(sign in topic for sign in "*?[")


@dataclass(frozen=True, kw_only=True)
class SinkOptions:
    """How to decode a stream's messages, which table to write them to, and how to create it."""

    table: str
    format: MessageFormat = "json"
    encodings: Mapping[str, str] = field(default_factory=dict)
    unavailable_value: str = "__debezium_unavailable_value"
    allow_lossy: bool = False
    operation: SinkOperation | None = None
    schema_strategy: SchemaStrategy | None = None
    dead_letters: str | None = None
    create: bool = False
    key: tuple[str, ...] = ()
    partition_by: tuple[str, ...] = ()
    ordering: tuple[str, ...] = ()
    global_keys: bool = False
    type: TableType | None = None
