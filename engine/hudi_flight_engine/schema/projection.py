"""Reading a file, written under any earlier schema, as rows of the table's present schema.

`plan_projection` matches the file's columns to the table's, by name or, with schema-on-read, by id.
The `Projection` that it returns renames them, promotes their types, and fills in nulls for those
that the file lacks.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import pyarrow as pa

from hudi_flight_engine.errors import InvalidRequestError, SchemaMismatchError, did_you_mean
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
    decoded_type,
    dotted,
    is_text,
    node_kind,
    nulls,
    reassemble,
)
from hudi_flight_engine.schema.infinity import replace_infinities
from hudi_flight_engine.schema.internal_schema import InternalSchema, InternalSchemaHistory
from hudi_flight_engine.schema.promotion import is_mislabelled, preserves_order, promote
from hudi_flight_engine.schema.table_schema import TableSchema


@dataclass(frozen=True, eq=False)
class Projection:
    """How to get some of the table's columns from the files that share one schema."""

    schema: pa.Schema
    """The schema of what `apply` returns."""
    file_columns: tuple[str, ...]
    """The file's top-level columns to read."""
    present: frozenset[str]
    """The wanted columns that the file has."""
    _sources: Mapping[str, _ColumnSource]

    def apply(self, rows: pa.Table) -> pa.Table:
        """Return the wanted columns, from rows that have at least `file_columns`."""
        if not self.schema:
            return rows.select([])
        columns = [
            source.read(rows.column(source.file_name))
            if (source := self._sources.get(field.name))
            else nulls(rows.num_rows, field.type)
            for field in self.schema
        ]
        return pa.Table.from_arrays(columns, schema=self.schema)

    def file_paths(self) -> dict[ColumnPath, ColumnPath]:
        """Return the file's path for each wanted column or field that the file has."""
        found: dict[ColumnPath, ColumnPath] = {(): ()}
        waiting = list(self._sources.values())
        while waiting:
            source = waiting.pop()
            found[source.path] = (*found[source.path[:-1]], source.file_name)
            waiting += source.children.values()
        del found[()]
        return found

    def statistics_path(self, path: ColumnPath) -> ColumnPath | None:
        """Return the file's path for a wanted column or field, if its bounds can be used."""
        sources, file_path = self._sources, []
        for depth, name in enumerate(path, start=1):
            source = sources.get(name)
            kind = NodeKind.LEAF if depth == len(path) else NodeKind.STRUCT
            if source is None or source.column.kind is not kind:
                return None
            file_path.append(source.file_name)
            if kind is NodeKind.LEAF and preserves_order(source.file_type, source.column):
                return tuple(file_path)
            sources = source.children
        return None


def plan_projection(
    schema: TableSchema, file_schema: pa.Schema, written_at: str, columns: Sequence[str]
) -> Projection:
    """Plan how to get `columns`, meta columns included, from a file that an instant wrote."""
    version = schema.history.at(written_at) if schema.history else None
    # Bytes hash faster than a schema, and footer metadata would make every file's key unique.
    file_key = file_schema.remove_metadata().serialize().to_pybytes()
    return _plan_cached(schema, file_key, version, tuple(columns))


@lru_cache(maxsize=1024)
def _plan_cached(
    schema: TableSchema, file_key: bytes, version: InternalSchema | None, names: tuple[str, ...]
) -> Projection:
    known = META_NODES | schema.row.by_name
    for name in names:
        if name not in known:
            raise InvalidRequestError(f'no column "{name}"{did_you_mean(name, known)}')
    wanted = schema.row.with_children(known[name] for name in names)
    file_row = pa.struct(list(pa.ipc.read_schema(pa.py_buffer(file_key))))
    written = None
    if schema.history and version:
        written = _version_of_file(schema.history, version, file_row).row
    sources = _match_children(wanted, (), file_row, written)
    return Projection(
        pa.schema([column.field for column in wanted.children]),
        tuple(dict.fromkeys(source.file_name for source in sources.values())),
        frozenset(sources),
        sources,
    )


def _version_of_file(
    history: InternalSchemaHistory, in_force: InternalSchema, file_row: pa.DataType
) -> InternalSchema:
    """Return the version in force at the file's instant, unless its column names rule that out.

    A compaction keeps the instant of its plan, but Spark runs it under the newest schema.
    """
    paths = {path for path in _paths(file_row, ()) if path[0] not in META_NODES}
    later = [version for version in reversed(history.versions) if version.id > in_force.id]
    earlier = [version for version in history.versions if version.id < in_force.id]
    return next((v for v in (in_force, *later, *earlier) if paths <= v.paths), in_force)


def _paths(data_type: pa.DataType, parent: ColumnPath) -> list[ColumnPath]:
    return [
        path
        for name, child in child_types(data_type)
        for path in ((*parent, name), *_paths(child, (*parent, name)))
    ]


def _match_children(
    parent: SchemaNode, path: ColumnPath, file_type: pa.DataType, written: SchemaNode | None
) -> dict[str, _ColumnSource]:
    """Find where a file holds each child of `parent`.

    If columns match by id, `written` is `parent` as it was when the file was written.
    """
    in_file = dict(child_types(file_type))
    by_id = {column.id: column for column in written.children} if written else {}
    sources = {}
    for column in parent.children:
        as_written, name = None, column.name
        if written and column.id is not None:
            as_written = by_id.get(column.id)
            if as_written is None:
                continue
            name = as_written.name
        if name in in_file:
            sources[column.name] = _match(
                column, (*path, column.name), name, in_file[name], as_written
            )
    return sources


def _match(
    column: SchemaNode,
    path: ColumnPath,
    file_name: str,
    file_type: pa.DataType,
    written: SchemaNode | None,
) -> _ColumnSource:
    file_type = decoded_type(file_type)
    if node_kind(file_type) is not column.kind and not _may_lack_type(file_type):
        raise _unreadable(path, file_type, column)
    children = _match_children(column, path, file_type, written)
    equal_types_suffice = (
        not is_mislabelled(file_type, column)
        and len(children) == len(column.children)
        and all(c.equal_types_suffice and c.file_name == name for name, c in children.items())
    )
    return _ColumnSource(column, path, file_name, file_type, children, equal_types_suffice)


@dataclass(frozen=True)
class _ColumnSource:
    """Where a file holds one of the table's columns, and how to convert it."""

    column: SchemaNode
    path: ColumnPath
    file_name: str
    file_type: pa.DataType
    children: Mapping[str, _ColumnSource]
    """By their names in the table, without the fields that the file lacks."""
    equal_types_suffice: bool
    """False if equal types can hide a difference, as when a field was dropped and added again."""

    def read(self, values: Chunked) -> Chunked:
        to = self.column.type
        if not (self.equal_types_suffice and values.type.equals(to, check_metadata=True)):
            values = chunked([self.convert(chunk) for chunk in values.chunks], to)
        if self.column.has_times:  # a file may hold another system's code for infinity
            values = chunked([replace_infinities(chunk) for chunk in values.chunks], to)
        return values

    def convert(self, values: Array) -> Array:
        values, column = decoded(values), self.column
        if _may_lack_type(values.type) and values.null_count == len(values):
            return nulls(len(values), column.type)
        if node_kind(values.type) is not column.kind:
            raise _unreadable(self.path, values.type, column)
        if column.kind is NodeKind.LEAF:
            return self._promote(values)
        parts = child_arrays(values)
        children = [
            source.convert(parts[source.file_name])
            if (source := self.children.get(child.name))
            else nulls(len(values), child.type)
            for child in column.children
        ]
        return reassemble(values, children, column.type)

    def _promote(self, values: Array) -> Array:
        try:
            return promote(values, self.column)
        except pa.ArrowNotImplementedError:
            raise _unreadable(self.path, values.type, self.column) from None
        except pa.ArrowInvalid as error:
            raise _unreadable(self.path, values.type, self.column, f": {error}") from error


def _may_lack_type(file_type: pa.DataType) -> bool:
    """Whether a file may be from before its column had a type, and hold only nulls in it."""
    return pa.types.is_null(file_type) or is_text(file_type)


def _unreadable(
    path: ColumnPath, file_type: pa.DataType, column: SchemaNode, detail: str = ""
) -> SchemaMismatchError:
    return SchemaMismatchError(
        f'column "{dotted(path)}" is stored as {type_name(file_type)}, '
        f"which cannot be read as {type_name(column.type)}{detail}"
    )
