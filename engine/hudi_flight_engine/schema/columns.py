"""The columns of a table: Hudi's meta columns, and the table's own as a tree.

The tree is the one form that Arrow types, Avro schemas and Hudi's internal schemas convert to and
from. The functions at the end take nested Arrow types and arrays apart into the same shape,
whatever their layout, and put arrays together again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, TypeAlias, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.runtime.cache import cached_property

COMMIT_TIME = "_hoodie_commit_time"
SEQUENCE_NUMBER = "_hoodie_commit_seqno"
RECORD_KEY = "_hoodie_record_key"
PARTITION_PATH = "_hoodie_partition_path"
FILE_NAME = "_hoodie_file_name"
META_COLUMNS = (COMMIT_TIME, SEQUENCE_NUMBER, RECORD_KEY, PARTITION_PATH, FILE_NAME)
"""The columns that Hudi stores with every row, before the table's own."""
META_FIELDS = tuple(pa.field(name, pa.string()) for name in META_COLUMNS)

IS_DELETED = "_hoodie_is_deleted"
"""An ordinary boolean column; where it is true, the row is a delete."""

ELEMENT = "element"
"""The name of a list's child. A map's children are `KEY` and `VALUE`."""
KEY = "key"
VALUE = "value"

UNTYPED_AVRO = '{"type":"string","hudi.flight.untyped":true}'
"""The Avro type of a leaf that was made from only nulls."""

ColumnPath = tuple[str, ...]
"""The names that lead from the row to a column, such as `("address", "city")`."""
Array: TypeAlias = "pa.Array[Any]"
Chunked: TypeAlias = "pa.ChunkedArray[Any]"

LIST_TYPES = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)
_NO_TYPE = pa.null()
_TYPE_FACTORIES: dict[type, Callable[..., pa.DataType]] = {
    pa.MapType: pa.map_,
    pa.ListType: pa.list_,
    pa.LargeListType: pa.large_list,
    pa.ListViewType: pa.list_view,
    pa.LargeListViewType: pa.large_list_view,
}


class NodeKind(Enum):
    """The shape of a `SchemaNode`. A leaf is any type that is not nested."""

    LEAF = "leaf"
    STRUCT = "struct"
    LIST = "list"
    MAP = "map"


@dataclass(frozen=True)
class SchemaNode:
    """A column, a struct field, a list's element, a map's key or value, or the whole row."""

    name: str
    kind: NodeKind = NodeKind.LEAF
    children: tuple[SchemaNode, ...] = ()
    leaf: pa.DataType = _NO_TYPE
    """A leaf's type as files hold it."""
    optional: bool = True
    id: int | None = None
    """The column's id in the internal schema. Set only with schema-on-read."""
    avro_type: str | None = None
    """Avro JSON that we would not generate: another writer's leaf type, or a record's header."""
    avro_attributes: str | None = None
    """JSON of a parsed Avro field's default, doc and other attributes."""
    symbols: tuple[str, ...] = ()
    """The values that an Avro enum allows."""

    @cached_property
    def type(self) -> pa.DataType:
        """The canonical type. It is nullable throughout, since an old file may lack any field."""
        if self.kind is NodeKind.LEAF:
            return _canonical_type(self.leaf)
        return self._nest([child.field for child in self.children])

    @cached_property
    def field(self) -> pa.Field[pa.DataType]:
        return pa.field(self.name, self.type)

    @cached_property
    def storage_field(self) -> pa.Field[pa.DataType]:
        """The field that makes a Parquet file agree with the Avro schema."""
        children = [child.storage_field for child in self.children]
        stored = self.leaf if self.kind is NodeKind.LEAF else self._nest(children)
        return pa.field(self.name, stored, nullable=self.optional)

    @cached_property
    def is_restricted(self) -> bool:
        """Whether the Avro schema allows fewer values than the canonical type does."""
        if self.kind is NodeKind.LEAF:
            return not self.optional or bool(self.symbols) or self.leaf != self.type
        inner = self.children[1:] if self.kind is NodeKind.MAP else self.children
        return not self.optional or any(child.is_restricted for child in inner)

    @cached_property
    def has_times(self) -> bool:
        """Whether it holds a date or a timestamp, at any depth."""
        is_time = pa.types.is_date(self.leaf) or pa.types.is_timestamp(self.leaf)
        return is_time or any(child.has_times for child in self.children)

    @property
    def is_untyped(self) -> bool:
        """Whether it is a string only for want of a type, and may yet get another."""
        return self.avro_type == UNTYPED_AVRO

    @cached_property
    def by_name(self) -> dict[str, SchemaNode]:
        return {child.name: child for child in self.children}

    def with_children(self, children: Iterable[SchemaNode]) -> SchemaNode:
        return replace(self, children=tuple(children))

    def walk(self, path: ColumnPath = ()) -> Iterator[tuple[ColumnPath, SchemaNode]]:
        """Yield every node below this one with its path, parents first."""
        for child in self.children:
            yield (*path, child.name), child
            yield from child.walk((*path, child.name))

    def _nest(self, fields: list[pa.Field[pa.DataType]]) -> pa.DataType:
        if self.kind is NodeKind.STRUCT:
            return pa.struct(fields)
        if self.kind is NodeKind.LIST:
            return pa.list_(fields[0])
        map_type: pa.DataType = pa.map_(pa.string(), fields[1])  # type: ignore[call-overload]
        return map_type


MAP_KEY = SchemaNode(KEY, leaf=pa.string(), optional=False)
META_NODES = {name: SchemaNode(name, leaf=pa.string()) for name in META_COLUMNS}


def dotted(path: ColumnPath) -> str:
    return ".".join(path)


def _canonical_type(stored: pa.DataType) -> pa.DataType:
    if isinstance(stored, pa.TimestampType):
        return pa.timestamp("us", stored.tz)
    if pa.types.is_time(stored):
        return pa.time64("us")
    if pa.types.is_fixed_size_binary(stored):
        return pa.binary()
    return stored


# Nested Arrow types and arrays


def node_kind(data_type: pa.DataType) -> NodeKind:
    data_type = decoded_type(data_type)
    if isinstance(data_type, pa.StructType):
        return NodeKind.STRUCT
    if isinstance(data_type, pa.MapType):
        return NodeKind.MAP
    return NodeKind.LIST if isinstance(data_type, LIST_TYPES) else NodeKind.LEAF


def child_types(data_type: pa.DataType) -> list[tuple[str, pa.DataType]]:
    """Return a type's children, with those of lists and maps under their canonical names."""
    data_type = decoded_type(data_type)
    if isinstance(data_type, pa.StructType):
        return [(field.name, field.type) for field in data_type]
    if isinstance(data_type, pa.MapType):
        return [(KEY, data_type.key_type), (VALUE, data_type.item_type)]
    return [(ELEMENT, data_type.value_type)] if isinstance(data_type, LIST_TYPES) else []


def child_fields(data_type: pa.DataType) -> list[pa.Field[Any]]:
    """Like `child_types`, but return whole fields, and none from inside an encoding."""
    if isinstance(data_type, pa.StructType):
        return list(data_type)
    if isinstance(data_type, pa.MapType):
        return [data_type.key_field.with_name(KEY), data_type.item_field.with_name(VALUE)]
    return [data_type.value_field.with_name(ELEMENT)] if isinstance(data_type, LIST_TYPES) else []


def with_child_fields(data_type: pa.DataType, fields: Sequence[pa.Field[Any]]) -> pa.DataType:
    """Return a nested type of the same layout, with new versions of its `child_fields`."""
    if isinstance(data_type, pa.StructType):
        return pa.struct(fields)
    if isinstance(data_type, pa.FixedSizeListType):
        return pa.list_(fields[0], data_type.list_size)
    return _TYPE_FACTORIES[type(data_type)](*fields)


def child_arrays(values: Array) -> dict[str, Array]:
    """Return an array's children by canonical name, without what a null or a slice hides."""
    if isinstance(values, pa.StructArray):
        return dict(zip(values.type.names, values.flatten(), strict=True))
    items = cast("pa.ListArray[Any]", _as_list(values)).flatten()
    if isinstance(values, pa.MapArray):
        return dict(zip((KEY, VALUE), cast("pa.StructArray", items).flatten(), strict=True))
    return {ELEMENT: items}


def _as_list(values: Array) -> Array:
    """View a map as a list of entries, since list kernels do not take maps."""
    if isinstance(values, pa.MapArray):
        entries = pa.list_(values.type.field(0))
        buffers: list[Any] = values.buffers()[:2]
        return pa.Array.from_buffers(
            entries, len(values), buffers, offset=values.offset, children=[values.values]
        )
    return values


def reassemble(original: Array, children: Sequence[Array], to: pa.DataType) -> Array:
    """Build an array shaped like `original` from new versions of its `child_arrays`."""
    validity = original.is_valid().buffers()[1] if original.null_count else None
    buffers: list[Any] = [validity]
    if not isinstance(to, pa.StructType):
        lengths = pc.call_function("list_value_length", [_as_list(original)]).fill_null(0)
        offsets = np.zeros(len(original) + 1, np.int32)
        np.cumsum(lengths.to_numpy(), out=offsets[1:])
        buffers.append(pa.py_buffer(offsets.data))
    if isinstance(to, pa.MapType):
        children = [pa.StructArray.from_arrays(children, fields=[to.key_field, to.item_field])]
    return pa.Array.from_buffers(to, len(original), buffers, children=list(children))


def decoded_type(data_type: pa.DataType) -> pa.DataType:
    """Return the type of the values behind a dictionary, a run-end encoding or an extension."""
    if isinstance(data_type, pa.DictionaryType | pa.RunEndEncodedType):
        return decoded_type(data_type.value_type)
    if isinstance(data_type, pa.Bool8Type):
        return pa.bool_()
    if isinstance(data_type, pa.BaseExtensionType):
        return decoded_type(data_type.storage_type)
    return data_type


def decoded(values: Array) -> Array:
    """Return the values behind an encoding. Text gets large offsets, since it may pass 2 GB."""
    if isinstance(values, pa.DictionaryArray):
        return _with_large_offsets(decoded(values.dictionary)).take(values.indices)
    if isinstance(values, pa.RunEndEncodedArray):
        rows = np.arange(values.offset, values.offset + len(values))
        runs = np.searchsorted(values.run_ends.to_numpy(), rows, side="right")
        return _with_large_offsets(decoded(values.values)).take(runs)
    if isinstance(values, pa.ExtensionArray):
        storage = decoded(values.storage)
        return storage.cast(pa.bool_()) if isinstance(values.type, pa.Bool8Type) else storage
    return values


def _with_large_offsets(values: Array) -> Array:
    if is_text(values.type):
        return values.cast(pa.large_string())
    return values.cast(pa.large_binary()) if is_bytes(values.type) else values


def is_text(data_type: pa.DataType) -> bool:
    return data_type in (pa.string(), pa.large_string(), pa.string_view())


def is_bytes(data_type: pa.DataType) -> bool:
    variable = (pa.binary(), pa.large_binary(), pa.binary_view())
    return data_type in variable or pa.types.is_fixed_size_binary(data_type)


def nulls(count: int, data_type: pa.DataType) -> Array:
    """Call `pa.nulls`, whose stubs reject a type that is known only at run time."""
    result: Array = pa.nulls(count, cast(Any, data_type))
    return result


def chunked(chunks: Sequence[Array], data_type: pa.DataType) -> Chunked:
    """Call `pa.chunked_array`, whose stubs reject a type that is known only at run time."""
    result: Chunked = pa.chunked_array(chunks, cast(Any, data_type))
    return result
