"""Hudi's internal schema, which gives every column an id that it keeps through any change.

An ordinary table matches a file's columns to its own by name, so it cannot rename or drop one. With
*schema-on-read*, columns match by id instead. The table keeps every version of its internal schema,
and a file belongs to the newest version at or before its instant.

Hudi stores the current version as `latest_schema` in each commit's extra metadata, and all versions
in `.hoodie/.schema/`.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import pyarrow as pa

from hudi_flight_engine.errors import UnsupportedError
from hudi_flight_engine.runtime.cache import cached_property
from hudi_flight_engine.schema.attributes import ColumnAttributes
from hudi_flight_engine.schema.avro import compact_json, decimal_size, fixed_size
from hudi_flight_engine.schema.columns import META_COLUMNS, ColumnPath, NodeKind, SchemaNode

UNSTAMPED = 2**63 - 1
"""The id of a version that is not committed yet. No file can have been written under it."""

_LEAVES: dict[str, pa.DataType] = {
    "boolean": pa.bool_(),
    "int": pa.int32(),
    "long": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "string": pa.string(),
    "binary": pa.binary(),
    "date": pa.date32(),
    "time": pa.time64("us"),
    "time-millis": pa.time32("ms"),
    "timestamp": pa.timestamp("us", "UTC"),
    "timestamp-millis": pa.timestamp("ms", "UTC"),
    "local-timestamp-micros": pa.timestamp("us"),
    "local-timestamp-millis": pa.timestamp("ms"),
}
_LEAF_NAMES = {leaf: name for name, leaf in _LEAVES.items()}
_COLLECTIONS = {"array": (NodeKind.LIST, ("element",)), "map": (NodeKind.MAP, ("key", "value"))}


@dataclass(frozen=True)
class InternalSchema:
    """One version of the internal schema. It keeps its JSON, so writing it back loses nothing."""

    id: int
    """The time of the instant that committed it, as a number."""
    max_column_id: int
    text: str

    @classmethod
    def parse(cls, document: dict[str, Any]) -> "InternalSchema":
        return cls(document["version_id"], document["max_column_id"], compact_json(document))

    @classmethod
    def from_row(cls, row: SchemaNode, version_id: int, max_column_id: int) -> "InternalSchema":
        """Make the version for a root node whose columns all have ids."""
        meta = [SchemaNode(name, leaf=pa.string(), id=i) for i, name in enumerate(META_COLUMNS)]
        record = _format_type(row.with_children([*meta, *row.children]))
        return cls.parse({"max_column_id": max_column_id, "version_id": version_id, **record})

    @cached_property
    def row(self) -> SchemaNode:
        """The root node, without the meta columns."""
        row = _parse_type(SchemaNode("", optional=False), json.loads(self.text))
        return row.with_children(c for c in row.children if c.name not in META_COLUMNS)

    @cached_property
    def by_id(self) -> dict[int | None, SchemaNode]:
        """The columns and fields at any depth."""
        return {column.id: column for _, column in self.row.walk()}

    @cached_property
    def paths(self) -> frozenset[ColumnPath]:
        return frozenset(path for path, _ in self.row.walk())


@dataclass(frozen=True)
class InternalSchemaHistory:
    """Every version of a table's internal schema, and the one that is current."""

    versions: tuple[InternalSchema, ...]
    """Newest first. A read of the past may have some that are newer than `current`."""
    current: InternalSchema

    @classmethod
    def parse(cls, latest_schema: str, history: str | None) -> "InternalSchemaHistory":
        """Parse a commit's `latest_schema`, and the contents of a `.schemacommit` file."""
        current = InternalSchema.parse(json.loads(latest_schema))
        known = map(InternalSchema.parse, json.loads(history)["schemas"] if history else ())
        versions = {version.id: version for version in (*known, current)}
        return cls(tuple(versions[key] for key in sorted(versions, reverse=True)), current)

    @classmethod
    def begin(
        cls, row: SchemaNode, past: Sequence[tuple[str, SchemaNode]]
    ) -> "InternalSchemaHistory":
        """Start a history for a table whose columns have so far matched by name.

        `past` has the instant and root node of each commit, oldest first, and each change of type
        in it becomes a version. Spark trusts a version for the types in its files, so it could not
        read one written before a widening that the versions omit.
        """
        ids = count(len(META_COLUMNS))
        numbered = _assign_ids(row, ids)
        max_column_id = next(ids) - 1
        changes: list[tuple[int, SchemaNode]] = []
        for instant, written in past:
            earlier_row = _copy_ids_by_name(written, numbered)
            if not changes or changes[-1][1].type != earlier_row.type:
                changes.append((int(instant) if changes else 0, earlier_row))
        if not changes or changes[-1][1].type != numbered.type:
            changes.append((int(past[-1][0]) + 1 if past else 0, numbered))
        versions = [
            InternalSchema.from_row(earlier_row, number, max_column_id)
            for number, earlier_row in reversed(changes)
        ]
        return cls(tuple(versions), versions[0])

    @cached_property
    def text(self) -> str:
        return '{"schemas":[' + ",".join(version.text for version in self.versions) + "]}"

    def extended(self, row: SchemaNode) -> "InternalSchemaHistory":
        """Add `row` as an unstamped version. New columns get ids that were never used."""
        ids = count(max(version.max_column_id for version in self.versions) + 1)
        numbered = _assign_ids(row, ids)
        return self._with_newest(
            InternalSchema.from_row(numbered, UNSTAMPED, max_column_id=next(ids) - 1)
        )

    def stamped(self, version_id: int) -> "InternalSchemaHistory":
        """Give the current version the id of the instant that commits it."""
        document = json.loads(self.current.text) | {"version_id": version_id}
        return self._with_newest(InternalSchema.parse(document))

    def at(self, instant: str) -> InternalSchema:
        """Return the version that was in force at an instant."""
        number = int(instant)
        return next((v for v in self.versions if v.id <= number), self.versions[-1])

    def _with_newest(self, newest: InternalSchema) -> "InternalSchemaHistory":
        return InternalSchemaHistory(
            (newest, *(v for v in self.versions if v.id != UNSTAMPED)), newest
        )


def copy_ids(column: SchemaNode, versioned: SchemaNode) -> SchemaNode:
    """Return the `versioned` tree, with the Avro details of `column` wherever the two agree."""
    if column.kind is not versioned.kind:
        return versioned
    if column.kind is NodeKind.LEAF:
        return replace(column, id=versioned.id) if column.type == versioned.type else versioned
    children = (copy_ids(column.by_name.get(c.name, c), c) for c in versioned.children)
    return replace(column, id=versioned.id, children=tuple(children))


def copy_known_ids(column: SchemaNode, earlier: SchemaNode) -> SchemaNode:
    """Give each field the id of its namesake in `earlier`. New fields get none yet."""
    children = (
        copy_known_ids(child, earlier.by_name[child.name])
        if child.name in earlier.by_name
        else child
        for child in column.children
    )
    return replace(column, id=earlier.id, children=tuple(children))


def _copy_ids_by_name(column: SchemaNode, numbered: SchemaNode) -> SchemaNode:
    """Give an earlier form of `numbered` its ids, leaving out the fields that have gone since."""
    children = [
        _copy_ids_by_name(child, numbered.by_name[child.name])
        for child in column.children
        if child.name in numbered.by_name
    ]
    if column.kind is not numbered.kind or (numbered.children and not children):
        return numbered
    return replace(column, id=numbered.id, children=tuple(children))


def _assign_ids(parent: SchemaNode, ids: Iterator[int]) -> SchemaNode:
    """Give an id to each node that has none: siblings before their children, as Hudi does."""
    siblings = [c if c.id is not None else replace(c, id=next(ids)) for c in parent.children]
    return parent.with_children([_assign_ids(child, ids) for child in siblings])


def _parse_type(column: SchemaNode, node: Any) -> SchemaNode:
    if isinstance(node, str):
        return replace(column, leaf=_parse_leaf(column.name, node.lower()))
    if node["type"] == "record":
        kind = NodeKind.STRUCT
        children = [
            _parse_type(SchemaNode(f["name"], optional=f["optional"], id=f["id"]), f["type"])
            for f in node["fields"]
        ]
    else:
        kind, names = _COLLECTIONS[node["type"]]
        children = [
            _parse_type(
                SchemaNode(n, optional=node.get(f"{n}_optional", False), id=node[f"{n}_id"]),
                node[n],
            )
            for n in names
        ]
    return replace(column, kind=kind, children=tuple(children))


def _parse_leaf(name: str, text: str) -> pa.DataType:
    if decimal := re.match(r"decimal\w*\((\d+),\s*(\d+)\)", text):
        return pa.decimal128(int(decimal[1]), int(decimal[2]))
    if fixed := re.fullmatch(r"fixed\[(\d+)]", text):
        return pa.binary(int(fixed[1]))
    if text not in _LEAVES:
        raise UnsupportedError(
            f'column "{name}" has the type {text}, which is not supported; use Spark to copy the '
            "rows to a table without that type"
        )
    return _LEAVES[text]


def _format_type(column: SchemaNode) -> Any:
    if column.kind is NodeKind.LEAF:
        return _format_leaf(column)
    if column.kind is NodeKind.STRUCT:
        return {"type": "record", "fields": list(map(_format_field, column.children))}
    node: dict[str, Any] = {"type": "array" if column.kind is NodeKind.LIST else "map"}
    for child in column.children:
        node |= {f"{child.name}_id": child.id, child.name: _format_type(child)}
    return node | {f"{column.children[-1].name}_optional": column.children[-1].optional}


def _format_field(column: SchemaNode) -> dict[str, Any]:
    field = {"id": column.id, "name": column.name, "optional": column.optional}
    comment = ColumnAttributes.from_node(column).comment
    return field | {"type": _format_type(column)} | ({"doc": comment} if comment else {})


def _format_leaf(column: SchemaNode) -> str:
    leaf = column.leaf
    if pa.types.is_decimal(leaf):
        return _format_decimal(leaf.precision, leaf.scale, fixed_size(column))
    if pa.types.is_fixed_size_binary(leaf):
        return f"fixed[{leaf.byte_width}]"
    if leaf not in _LEAF_NAMES:
        raise UnsupportedError(
            f'schema-on-read has no type for column "{column.name}" ({leaf}); copy the rows to a '
            "new table that has the columns you want"
        )
    return _LEAF_NAMES[leaf]


def _format_decimal(precision: int, scale: int, size: int | None) -> str:
    digits = f"({precision}, {scale})"
    if size is None:
        return f"decimal_bytes{digits}"
    # Every release reads the plain form, which implies the smallest size; old ones know no other.
    return (
        f"decimal{digits}" if size == decimal_size(precision) else f"decimal_fixed{digits}[{size}]"
    )
