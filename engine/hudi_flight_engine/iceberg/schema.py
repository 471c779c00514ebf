"""A table's columns in Iceberg's terms: its schema, its partition spec and its name mapping."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import pyarrow as pa

from hudi_flight_engine.errors import UnsupportedError
from hudi_flight_engine.iceberg.derived_files import digest
from hudi_flight_engine.runtime.cache import cached_property
from hudi_flight_engine.schema.attributes import ColumnAttributes
from hudi_flight_engine.schema.avro import compact_json
from hudi_flight_engine.schema.column_types import type_name
from hudi_flight_engine.schema.columns import META_COLUMNS, ColumnPath, NodeKind, SchemaNode
from hudi_flight_engine.schema.field_ids import with_field_id
from hudi_flight_engine.schema.table_schema import TableSchema

Json = dict[str, Any]

UNPARTITIONED, PARTITIONED = 0, 1
"""The ids of the partition specs. A file with two values in a partition column has the first."""
FIRST_PARTITION_FIELD_ID = 1000

_TYPE_NAMES: dict[pa.DataType, str] = {
    pa.bool_(): "boolean",
    pa.int32(): "int",
    pa.int64(): "long",
    pa.float32(): "float",
    pa.float64(): "double",
    pa.string(): "string",
    pa.binary(): "binary",
    pa.date32(): "date",
    pa.time64("us"): "time",
    pa.timestamp("us"): "timestamp",
    pa.timestamp("us", "UTC"): "timestamptz",
}
_MAX_BOUNDED_COLUMNS = 100
_PARTITION_TYPES = (pa.string(), pa.int32(), pa.int64(), pa.date32())


@dataclass(frozen=True, eq=False)
class IcebergSchema:
    """One version of a table's schema. The `id` of each of its nodes is the field id."""

    id: int
    """A hash of the rest, since readers keep schemas by their ids."""
    json: Json
    columns: dict[ColumnPath, SchemaNode]
    """The columns and fields at any depth."""
    columns_hash: str
    """Names all that a derived data file depends on, which a comment does not change."""
    arrow: pa.Schema
    """The columns of a derived data file."""
    partition_columns: tuple[SchemaNode, ...]

    @cached_property
    def bounded_columns(self) -> dict[ColumnPath, SchemaNode]:
        """Those that get statistics: the first ones, and the partition columns.

        Floats are left out. Bounds ignore NaN, so a reader would skip rows that have it.
        """
        eligible = [
            (path, column)
            for path, column in self.columns.items()
            if not (column.children or pa.types.is_floating(column.type) or path[0] in META_COLUMNS)
        ]
        partitions = [((column.name,), column) for column in self.partition_columns]
        return dict(eligible[:_MAX_BOUNDED_COLUMNS] + partitions)

    def can_follow(self, earlier: IcebergSchema) -> bool:
        """Whether Iceberg allows the changes since an earlier schema.

        If not, a reader would decode the bounds in an earlier snapshot as the present type, and
        skip files that have rows for it. Nor may a name have passed to another column, since
        PyIceberg, Daft and Spark look up a filter's names in the present schema.
        """
        if any(earlier.columns.get(path, one).id != one.id for path, one in self.columns.items()):
            return False
        types = {column.id: column.type for column in earlier.columns.values()}
        return earlier.spec_fields(PARTITIONED) == self.spec_fields(PARTITIONED) and all(
            is_promotable(types.get(column.id, column.type), column.type)
            for column in self.columns.values()
            if column.kind is NodeKind.LEAF
        )

    def spec_fields(self, spec_id: int) -> list[Json]:
        """Return the fields of a partition spec. Each has the very values of its column."""
        columns = self.partition_columns if spec_id == PARTITIONED else ()
        return [
            {"name": column.name, "transform": "identity", "source-id": column.id, "field-id": id}
            for id, column in enumerate(columns, FIRST_PARTITION_FIELD_ID)
        ]


@dataclass(frozen=True)
class NameMapping:
    """The field ids that readers give to the names in files that have no ids, such as Spark's.

    A table has one for all its snapshots.
    """

    ids: dict[ColumnPath, int]
    text: str


@lru_cache(maxsize=256)
def convert_schema(schema: TableSchema, partition_by: tuple[str, ...]) -> IcebergSchema:
    """Describe a schema to Iceberg. The meta columns show, as Daft needs all of a file's to."""
    row = _with_iceberg_types(schema.numbered_versions[-1])
    struct = _format_type(row)
    id = int(digest(struct), 16) % 2**31
    partitions = filter(None, map(row.by_name.get, dict.fromkeys(partition_by)))
    return IcebergSchema(
        id,
        {**struct, "schema-id": id},
        dict(row.walk()),
        digest([(path, column.id, str(column.type)) for path, column in row.walk()]),
        pa.schema(with_field_id(column.field, column) for column in row.children),
        tuple(column for column in partitions if column.type in _PARTITION_TYPES),
    )


@lru_cache(maxsize=256)
def map_names(schema: TableSchema) -> NameMapping:
    """Map the names of the columns, and of dropped ones, without which readers give nulls."""
    ids: dict[ColumnPath, int] = {}

    def merge(path: ColumnPath, versions: Sequence[SchemaNode]) -> list[Json]:
        by_id: dict[int, list[SchemaNode]] = {}
        for child in (child for version in versions for child in version.children):
            by_id.setdefault(child.id or 0, []).append(child)
        entries = []
        for id, same in by_id.items():
            child_path = (*path, same[0].name)
            if ids.setdefault(child_path, id) == id:
                fields = {"fields": merge(child_path, same)} if same[0].children else {}
                entries.append({"field-id": id, "names": [same[0].name], **fields})
        return entries

    return NameMapping(ids, compact_json(merge((), schema.numbered_versions[::-1])))


def is_promotable(stored: pa.DataType, to: pa.DataType) -> bool:
    """Whether Iceberg's readers convert the values of one type to another as Hudi does.

    They also widen a float, but by its bits, whereas Hudi goes by its decimal digits.
    """
    if isinstance(stored, pa.Decimal128Type) and isinstance(to, pa.Decimal128Type):
        return bool(stored.scale == to.scale and stored.precision <= to.precision)
    return bool(stored == to or (stored, to) == (pa.int32(), pa.int64()))


def _with_iceberg_types(node: SchemaNode) -> SchemaNode:
    """Make a column of Avro's type `null` a string, since Iceberg has no such type."""
    if node.kind is NodeKind.LEAF and pa.types.is_null(node.leaf):
        return SchemaNode(node.name, leaf=pa.string(), id=node.id)
    return node.with_children(map(_with_iceberg_types, node.children))


def _format_type(node: SchemaNode) -> Any:
    """Every field is optional, since an old file may lack any."""
    if node.kind is NodeKind.STRUCT:
        return {"type": "struct", "fields": list(map(_format_field, node.children))}
    if node.kind is not NodeKind.LEAF:
        formatted: Json = {"type": node.kind.value, f"{node.children[-1].name}-required": False}
        for child in node.children:
            formatted |= {f"{child.name}-id": child.id, child.name: _format_type(child)}
        return formatted
    if isinstance(node.type, pa.Decimal128Type):
        return f"decimal({node.type.precision}, {node.type.scale})"
    if node.type not in _TYPE_NAMES:
        raise UnsupportedError(
            f'Iceberg has no type for column "{node.name}" ({type_name(node.type)}); copy the rows '
            "to a table without that type"
        )
    return _TYPE_NAMES[node.type]


def _format_field(node: SchemaNode) -> Json:
    field = {"id": node.id, "name": node.name, "required": False, "type": _format_type(node)}
    comment = ColumnAttributes.from_node(node).comment
    return field | ({"doc": comment} if comment else {})
