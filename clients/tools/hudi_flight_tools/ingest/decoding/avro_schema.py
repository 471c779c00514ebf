"""Parses an Avro schema, and restates it as the Kafka Connect schema that the other decoders read.

So a topic gives the same table whether Connect wrote it as Avro or as JSON.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from hudi_flight_tools.ingest.decoding.connect import ConnectSchema, decimal_schema

_CONNECT_TYPES = {
    "null": "null",
    "boolean": "boolean",
    "int": "int32",
    "long": "int64",
    "float": "float",
    "double": "double",
    "bytes": "bytes",
    "fixed": "bytes",
    "string": "string",
    "enum": "string",
}
_ENCODINGS = {
    ("int", "date"): "Date",
    ("int", "time-millis"): "Time",
    ("long", "time-micros"): "MicroTime",
    ("long", "timestamp-millis"): "Instant",
    ("long", "timestamp-micros"): "MicroInstant",
    ("long", "timestamp-nanos"): "NanoInstant",
    ("long", "local-timestamp-millis"): "Timestamp",
    ("long", "local-timestamp-micros"): "MicroTimestamp",
    ("long", "local-timestamp-nanos"): "NanoTimestamp",
}
_UUID_BYTES = 16


@dataclass(frozen=True)
class AvroType:
    """A type with all its names resolved."""

    kind: str
    """A name of Avro's, `union`, or `uuid` for a fixed that holds one."""
    connect: ConnectSchema
    children: dict[str, AvroType] = field(default_factory=dict)
    """The fields of a record or the branches of a union. An array or a map has one, `item`."""
    size: int = 0
    """The bytes of a fixed."""
    symbols: tuple[str, ...] = ()
    name: str = ""
    """Of a named type, without its namespace."""
    full_name: str = ""


def parse_avro_schema(schema: Any, references: Sequence[Any] = ()) -> AvroType:
    """Parse a schema's JSON, which may use the types of others, or raise `ValueError`."""
    parser = _Parser()
    try:
        for reference in references:
            parser.parse(reference, "")
        return parser.parse(schema, "")
    except (LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"it is malformed ({error!r})") from None


class _Parser:
    """Parses types, and remembers the named ones. Defaults do not matter to a writer's schema."""

    def __init__(self) -> None:
        self._named: dict[str, AvroType | None] = {}
        """By full name. A record is None until its last field has been parsed."""

    def parse(self, schema: Any, namespace: str) -> AvroType:
        if isinstance(schema, list):
            return _build_union([self.parse(branch, namespace) for branch in schema])
        schema = {"type": schema} if isinstance(schema, str) else schema
        kind = schema["type"]
        if not isinstance(kind, str):
            return self.parse(kind, namespace)
        if kind in ("record", "enum", "fixed"):
            return self._define(schema, namespace)
        if kind in ("array", "map"):
            member = "items" if kind == "array" else "values"
            item = self.parse(schema[member], namespace)
            connect = _describe(schema) | {"type": kind, member: item.connect}
            if kind == "map":
                item = AvroType("record", {}, {"key": self.parse("string", ""), "value": item})
            return AvroType(kind, connect, {"item": item})
        if kind in _CONNECT_TYPES:
            return AvroType(kind, _describe(schema))
        return self._look_up(kind, namespace)

    def _define(self, schema: dict[str, Any], namespace: str) -> AvroType:
        own, _, name = schema["name"].rpartition(".")
        namespace = own or schema.get("namespace", namespace) or ""
        full_name = f"{namespace}.{name}".lstrip(".")
        self._named[full_name] = None
        kind, connect = schema["type"], _describe(schema)
        if kind == "record":
            fields = [(one["name"], self.parse(one["type"], namespace)) for one in schema["fields"]]
            defined = AvroType(kind, connect | _describe_struct(fields), dict(fields), name=name)
        elif kind == "enum":
            defined = AvroType(kind, connect, symbols=tuple(map(str, schema["symbols"])), name=name)
        elif not isinstance(size := schema["size"], int) or not 0 <= size < 2**31:
            raise ValueError(f'the fixed "{name}" has no valid size')
        elif schema.get("logicalType") == "uuid" and size == _UUID_BYTES:
            defined = AvroType("uuid", {"type": "string"}, size=size, name=name)
        else:
            defined = AvroType(kind, connect, size=size, name=name)
        self._named[full_name] = defined = replace(defined, full_name=full_name)
        return defined

    def _look_up(self, name: str, namespace: str) -> AvroType:
        for full_name in (f"{namespace}.{name}", name):
            if full_name in self._named:
                if (found := self._named[full_name]) is None:
                    raise ValueError(f'the record "{name}" contains itself, which no column can')
                return found
        raise ValueError(f'it uses the unknown type "{name}"')


def _build_union(branches: list[AvroType]) -> AvroType:
    """A union of several types is a struct with a field for each, as in Kafka Connect."""
    names = [branch.name or branch.kind for branch in branches]
    named = [
        (name if names.count(name) == 1 else branch.full_name.replace(".", "_") or name, branch)
        for name, branch in zip(names, branches, strict=True)
    ]
    typed = [(name, branch) for name, branch in named if branch.kind != "null"]
    if not named or len(dict(named)) < len(named):
        raise ValueError("a union needs branches with distinct names")
    connect = _describe_struct(typed) if len(typed) > 1 else (typed or named)[0][1].connect
    return AvroType("union", connect, dict(named))


def _describe_struct(fields: list[tuple[str, AvroType]]) -> ConnectSchema:
    if len(dict(fields)) < len(fields) or not all(isinstance(name, str) for name, _ in fields):
        raise ValueError("a record needs fields with distinct names")
    return {"type": "struct", "fields": [one.connect | {"field": name} for name, one in fields]}


def _describe(schema: dict[str, Any]) -> ConnectSchema:
    """Connect's own name for an encoding comes before Avro's logical type, which says less."""
    kind, logical = schema["type"], schema.get("logicalType")
    connect: ConnectSchema = {"type": _CONNECT_TYPES.get(kind)}
    if isinstance(parameters := schema.get("connect.parameters"), dict):
        connect["parameters"] = parameters
    if logical == "decimal" and kind in ("bytes", "fixed"):
        # Connect makes up a precision for a decimal that has none, so its parameters come first.
        if "scale" in connect.get("parameters", ()):
            return connect | {"name": "Decimal"}
        return connect | decimal_schema(schema.get("precision", 38), schema.get("scale", 0))
    name = schema.get("connect.name") or _ENCODINGS.get((kind, str(logical)))
    return connect | {"name": name} if name else connect
