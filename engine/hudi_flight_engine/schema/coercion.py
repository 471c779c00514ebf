"""Casting incoming rows to the table's types, and then to the types that files hold.

No cast here changes a value. A value that would change is refused, with its column and its row.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, overload

import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.errors import SchemaMismatchError, did_you_mean
from hudi_flight_engine.schema.column_types import type_name
from hudi_flight_engine.schema.columns import (
    META_NODES,
    Array,
    Chunked,
    ColumnPath,
    NodeKind,
    SchemaNode,
    child_arrays,
    child_types,
    chunked,
    decoded,
    dotted,
    node_kind,
    nulls,
    reassemble,
)
from hudi_flight_engine.schema.infinity import OutOfYearsError, cast_times, is_date_or_timestamp
from hudi_flight_engine.schema.leaf_casts import cast_leaf, is_castable
from hudi_flight_engine.schema.table_schema import TableSchema


def coerce_rows(
    rows: pa.Table,
    schema: TableSchema,
    columns: Sequence[str] | None = None,
    *,
    stored: Iterable[str] = (),
) -> pa.Table:
    """Return exactly `columns` of the rows, by default all of the table's, in canonical types.

    Missing columns are null. Unknown columns and struct fields are left out: `evolve_schema` has
    decided whether they may be. The `stored` columns hold values that the table has already, so
    their dates may lie in any year, as other writers' do.
    """
    known = META_NODES | schema.row.by_name
    names = schema.arrow.names if columns is None else columns
    for name in names:
        if name not in known:
            raise SchemaMismatchError(f'no column "{name}"{did_you_mean(name, known)}')
    if not names:
        return rows.select([])
    sent, any_year = rows.schema, set(stored)
    arrays = []
    for name in names:
        positions = sent.get_all_field_indices(name)
        arrays.append(_coerce_column(rows, positions, known[name], name in any_year))
    result = schema.arrow if columns is None else pa.schema([known[name].field for name in names])
    return pa.Table.from_arrays(arrays, schema=result)


@overload
def cast_losslessly(values: Chunked, to: pa.DataType, name: str) -> Chunked: ...
@overload
def cast_losslessly(values: Array, to: pa.DataType, name: str) -> Array: ...
def cast_losslessly(values: "Array | Chunked", to: pa.DataType, name: str) -> "Array | Chunked":
    """Cast one column to a canonical type. A struct field that `to` lacks is refused."""
    caster = _Caster(_node_for_type(name, to), drops_fields=False)
    if isinstance(values, pa.ChunkedArray):
        return caster.cast(values)
    chunks = caster.cast(pa.chunked_array([values])).chunks
    if len(chunks) > 1:
        raise SchemaMismatchError(f'column "{name}" has more than 2 GB in one array')
    return chunks[0]


def _coerce_column(
    rows: pa.Table, positions: list[int], column: SchemaNode, any_year: bool
) -> Chunked:
    if len(positions) > 1:
        raise SchemaMismatchError(f'column "{column.name}" is sent twice')
    if positions:
        return _Caster(column, drops_fields=True, any_year=any_year).cast(rows.column(positions[0]))
    if not column.optional and rows.num_rows:
        raise SchemaMismatchError(f'column "{column.name}" is required, but is not sent')
    return pa.chunked_array([nulls(rows.num_rows, column.type)])


def _node_for_type(name: str, data_type: pa.DataType) -> SchemaNode:
    children = tuple(_node_for_type(*child) for child in child_types(data_type))
    return SchemaNode(name, node_kind(data_type), children, pa.null() if children else data_type)


class _BadValueError(Exception):
    """Some value is refused. Its row is looked for afterwards, so that success pays nothing."""


@dataclass(frozen=True)
class _Caster:
    """Casts the values of one top-level column."""

    column: SchemaNode
    drops_fields: bool
    any_year: bool = False

    def cast(self, values: Chunked) -> Chunked:
        column = self.column
        needs_checks = column.is_restricted or column.has_times
        if not needs_checks and values.type.equals(column.type, check_metadata=True):
            return values
        chunks: list[Array] = []
        first_row = 0
        for chunk in values.chunks:
            chunks += self._cast_chunk(chunk, first_row)
            first_row += len(chunk)
        return chunked(chunks, column.type)

    def _cast_chunk(self, chunk: Array, first_row: int) -> Iterator[Array]:
        """Cast a chunk. One that fails is halved, until the pieces fit or one bad row is left."""
        try:
            yield self._cast(chunk, self.column, (self.column.name,), parent_nulls=0)
            return
        except _BadValueError as error:
            if len(chunk) <= 1:
                raise SchemaMismatchError(f"row {first_row}: {error}") from None
        except pa.ArrowCapacityError:
            if len(chunk) <= 1:
                problem = f'column "{self.column.name}" has a value of more than 2 GB'
                raise SchemaMismatchError(f"row {first_row}: {problem}") from None
        half = len(chunk) // 2
        yield from self._cast_chunk(chunk.slice(0, half), first_row)
        yield from self._cast_chunk(chunk.slice(half), first_row + half)

    def _cast(
        self, values: Array, column: SchemaNode, path: ColumnPath, parent_nulls: int
    ) -> Array:
        """Cast one node. `parent_nulls` counts the nulls that only stand in for a null parent."""
        values = decoded(values)
        if not column.optional and values.null_count > parent_nulls:
            raise _BadValueError(f'column "{dotted(path)}" is required, but has a null')
        if values.null_count == len(values):
            return nulls(len(values), column.type)
        if column.kind is NodeKind.LEAF and is_castable(values.type, column.type):
            return _cast_leaf(values, column, path, self.any_year)
        if column.kind is NodeKind.LEAF or column.kind is not node_kind(values.type):
            raise type_mismatch(path, values.type, column)
        return self._cast_nested(values, column, path)

    def _cast_nested(self, values: Array, column: SchemaNode, path: ColumnPath) -> Array:
        parts = child_arrays(values)
        if len(parts) < len(child_types(values.type)):
            raise SchemaMismatchError(f'column "{dotted(path)}" has a field name twice')
        for name in () if self.drops_fields else parts:
            if name not in column.by_name:
                hint = did_you_mean(name, column.by_name)
                raise SchemaMismatchError(f'no column "{dotted((*path, name))}"{hint}')
        parent_nulls = values.null_count if column.kind is NodeKind.STRUCT else 0
        children = [
            self._cast(
                parts[child.name] if child.name in parts else nulls(len(values), child.type),
                child,
                (*path, child.name),
                parent_nulls,
            )
            for child in column.children
        ]
        return reassemble(values, children, column.type)


class UntypedColumnError(SchemaMismatchError):
    """Values other than text were sent for a column that was made from only nulls."""


def type_mismatch(path: ColumnPath, sent: pa.DataType, column: SchemaNode) -> SchemaMismatchError:
    if column.is_untyped:
        return UntypedColumnError(
            f'column "{dotted(path)}" is string in the table, but {type_name(sent)} was sent; '
            "if it holds only nulls, alter the table to change its type"
        )
    return SchemaMismatchError(
        f'column "{dotted(path)}" is {type_name(column.type)} in the table, '
        f"but {type_name(sent)} was sent"
    )


def _cast_leaf(values: Array, column: SchemaNode, path: ColumnPath, any_year: bool) -> Array:
    cast = (
        partial(cast_times, any_year=True)
        if any_year and is_date_or_timestamp(column.type)
        else cast_leaf
    )
    try:
        # The stored type may be the narrower one, as with a timestamp in milliseconds.
        result = cast(values, column.leaf)
        if column.leaf != column.type:
            result = cast(result, column.type)
    except OutOfYearsError:
        raise _BadValueError(
            f'column "{dotted(path)}" takes only the years 1 to 9999, infinity and -infinity'
        ) from None
    except pa.ArrowInvalid:
        raise _BadValueError(
            f'column "{dotted(path)}" is {type_name(column.leaf)} in the table, '
            f"which would change a value that was sent as {type_name(values.type)}"
        ) from None
    if column.symbols:
        is_known = pc.is_in(result.drop_null(), value_set=pa.array(column.symbols))
        if is_known.false_count:
            allowed = ", ".join(column.symbols)
            raise _BadValueError(f'column "{dotted(path)}" takes only one of {allowed}')
    return result


def select_fields(rows: pa.Table, schema: pa.Schema) -> pa.Table:
    """Return the columns that `schema` names, in its order and with exactly its fields."""
    rows = rows.select(schema.names)
    return rows if rows.schema.equals(schema) else pa.Table.from_arrays(rows.columns, schema=schema)


def to_storage_types(rows: pa.Table, schema: TableSchema) -> pa.Table:
    """Cast canonical rows to the types of `schema.storage_schema`. Meta columns pass through.

    A plain cast would not do: it refuses a null struct that has a required field.
    """
    if not rows.num_columns or not schema.is_restricted:
        return rows
    fields, columns = list(rows.schema), rows.columns
    for position, name in enumerate(rows.column_names):
        column = schema.row.by_name.get(name)
        if column is not None and column.is_restricted:
            chunks = [_to_storage_type(one, column, (name,), 0) for one in columns[position].chunks]
            fields[position] = column.storage_field
            columns[position] = chunked(chunks, column.storage_field.type)
    return pa.Table.from_arrays(columns, schema=pa.schema(fields))


def _to_storage_type(
    values: Array, column: SchemaNode, path: ColumnPath, parent_nulls: int
) -> Array:
    """Cast one node. `parent_nulls` counts the nulls that only stand in for a null parent."""
    if not column.optional and values.null_count > parent_nulls:
        raise SchemaMismatchError(f'column "{dotted(path)}" is required, but has a null')
    to = column.storage_field.type
    if column.kind is NodeKind.LEAF:
        stored, children = values.cast(to), []
    else:
        parts = child_arrays(values)
        inherited = values.null_count if column.kind is NodeKind.STRUCT else 0
        children = [
            _to_storage_type(parts[c.name], c, (*path, c.name), inherited) for c in column.children
        ]
        stored = reassemble(values, children, to)
    if column.optional or not stored.null_count:
        return stored
    return _without_validity(stored, children)


def _without_validity(values: Array, children: list[Array]) -> Array:
    """Drop an array's null bitmap.

    The Parquet writer refuses nulls in a required field, even those that a parent hides.
    """
    buffers: list[Any] = [None, *values.buffers()[1 : values.type.num_buffers]]
    if isinstance(values, pa.MapArray):
        children = [values.values]
    return pa.Array.from_buffers(values.type, len(values), buffers, 0, values.offset, children)
