"""Field ids: the numbers by which our Parquet files, and Iceberg's readers, know the columns.

Hudi's own column ids exist only with schema-on-read, and are assigned when that is turned on. A
field id must hold from a table's first file. So it is a hash of the name that the column had when
it was added, and any server can work it out from the schema alone. A rename keeps it, and a new
column that takes a former name gets another.
"""

from dataclasses import replace
from typing import Any

import pyarrow as pa
import xxhash

from hudi_flight_engine.schema.columns import (
    META_NODES,
    NodeKind,
    SchemaNode,
    child_fields,
    with_child_fields,
)
from hudi_flight_engine.schema.internal_schema import InternalSchemaHistory

FIELD_ID = b"PARQUET:field_id"
"""The key in an Arrow field's metadata that pyarrow stores as the field id."""

_FIRST_ID, _NUM_IDS = 1 << 16, 1 << 30
"""Iceberg uses the lowest and the highest numbers itself."""


def number_versions(row: SchemaNode, history: InternalSchemaHistory | None) -> list[SchemaNode]:
    """Return each earlier version of a root node and then the node, with field ids as their `id`.

    All of them begin with the meta columns.
    """
    earlier = (
        [one.row for one in history.versions if one.id < history.current.id] if history else []
    )
    by_column: dict[object, int] = {}
    taken: set[int] = set()

    def number(node: SchemaNode, field_id: int) -> SchemaNode:
        children = []
        for child in node.children:
            column = (field_id, child.name) if child.id is None else child.id
            if column not in by_column:
                by_column[column] = _choose_id(field_id, child.name, taken)
            children.append(number(child, by_column[column]))
        return replace(node, id=field_id, children=tuple(children))

    versions = [*reversed(earlier), row]
    return [number(one.with_children([*META_NODES.values(), *one.children]), 0) for one in versions]


def with_field_id(field: "pa.Field[Any]", numbered: SchemaNode) -> "pa.Field[Any]":
    """Put the ids of a node and of all below it in the metadata of a field of the same shape."""
    if numbered.kind is not NodeKind.LEAF:
        children = map(with_field_id, child_fields(field.type), numbered.children)
        field = field.with_type(with_child_fields(field.type, list(children)))
    return field.with_metadata({FIELD_ID: str(numbered.id)})


def field_id_of(field: "pa.Field[Any]") -> int | None:
    """Return the id that a Parquet file gives a field, if any."""
    text = (field.metadata or {}).get(FIELD_ID)
    return int(text) if text else None


def _choose_id(parent_id: int, name: str, taken: set[int]) -> int:
    attempt = 0
    while True:
        text = f"{parent_id} {attempt} {name}"
        chosen = _FIRST_ID + xxhash.xxh3_64_intdigest(text.encode()) % _NUM_IDS
        if chosen not in taken:
            taken.add(chosen)
            return chosen
        attempt += 1
