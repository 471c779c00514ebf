"""What an ingest was asked to do."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from hudi_flight.protocol.requests import SchemaStrategy, TableType

Format = Literal["json", "debezium"]
Operation = Literal["append", "upsert"]

UNAVAILABLE_VALUE = "__debezium_unavailable_value"


@dataclass(frozen=True, kw_only=True)
class Source:
    topic: str
    brokers: str
    options: Mapping[str, str] = field(default_factory=dict, repr=False)
    """librdkafka's. Some are secrets."""
    group: str | None = None
    skip_lost: bool = False
    stop_at_end: bool = False
    commit_seconds: float = 1.0


@dataclass(frozen=True, kw_only=True)
class Target:
    table: str
    format: Format = "json"
    encodings: Mapping[str, str] = field(default_factory=dict)
    unavailable_value: str = UNAVAILABLE_VALUE
    operation: Operation | None = None
    schema_strategy: SchemaStrategy | None = None
    dead_letters: str | None = None
    create: bool = False
    key: tuple[str, ...] = ()
    partition_by: tuple[str, ...] = ()
    ordering: tuple[str, ...] = ()
    global_keys: bool = False
    type: TableType | None = None
