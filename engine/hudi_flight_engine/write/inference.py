"""Fitting a table and its rows together where the rows leave a name or a type to be inferred.

Labels that Avro does not allow become the names of their columns (see `schema/labels.py`).

A column that came with only nulls is *untyped*: a string, until values of another type come. Hudi
cannot read a file's strings as another type, even if all are null. So the commit that gives the
column its type rewrites the files, and Spark needs no setting to read the result.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import pyarrow as pa

from hudi_flight_engine.config.table_config import MIB
from hudi_flight_engine.errors import SchemaMismatchError
from hudi_flight_engine.read.file_group_reader import open_slice
from hudi_flight_engine.runtime.spill import CHUNK_BYTES
from hudi_flight_engine.runtime.spool import RowData, Spool, read_in_steps
from hudi_flight_engine.schema.coercion import coerce_rows
from hudi_flight_engine.schema.column_types import new_column, stored_type
from hudi_flight_engine.schema.columns import (
    Array,
    ColumnPath,
    NodeKind,
    SchemaNode,
    child_arrays,
    child_types,
    decoded,
    decoded_type,
    dotted,
    node_kind,
)
from hudi_flight_engine.schema.evolution import evolve_schema
from hudi_flight_engine.schema.labels import name_columns, record_labels, rename_rows
from hudi_flight_engine.schema.table_schema import TableSchema
from hudi_flight_engine.timeline.commit_metadata import RowCounts
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.write.plan import FileGroupEdit, WritePlan, WriteTarget
from hudi_flight_engine.write.request import WriteRows

_MAX_INFERRED_REWRITE_BYTES = 1024 * MIB
"""A write does not rewrite a larger table unasked."""

NewTypes = dict[ColumnPath, pa.DataType]


# Names


def name_rows(snapshot: Snapshot, rows: WriteRows) -> WriteRows:
    """Give the labels in a write's rows the names of the table's columns, or of those it adds."""
    schema = name_columns(rows.data.schema, snapshot.schema.row, adds=_merges(snapshot, rows))
    return replace(rows, data=with_names(rows.data, schema))


def with_names(data: RowData, schema: pa.Schema) -> RowData:
    """Return the same rows under a schema from `name_columns`."""
    if schema == data.schema:
        return data
    return _RenamedSpool(data, schema) if isinstance(data, Spool) else rename_rows(data, schema)


class _RenamedSpool(Spool):
    """A view of a finished spool's rows under other names. It holds none of its own."""

    def __init__(self, source: Spool, schema: pa.Schema) -> None:
        super().__init__(schema, source._memory)
        self.num_rows, self.nbytes = source.num_rows, source.nbytes
        self._source = source

    def tables(self) -> Iterator[pa.Table]:
        for rows in self._source.tables():
            # A spool that prepares an append gives dictionaries back as their values.
            yield rename_rows(rows.cast(self._source.schema), self.schema)


def _merges(snapshot: Snapshot, rows: WriteRows) -> bool:
    strategy = rows.schema_strategy or snapshot.config.schema_strategy
    return strategy == "merge" and rows.operation != "delete" and not rows.drop_unknown_columns


# Types


def infer_types(target: WriteTarget, rows: WriteRows) -> dict[str, pa.DataType]:
    """Return the types that untyped columns need for these rows, as a `retype` for `alter_table`.

    Raises if the rows would not fit even then, so that a bad write changes nothing.
    """
    sent = rows.data.schema
    wanted = {
        path: kind
        for path, kind in find_untyped(target.schema.row, pa.struct(list(sent))).items()
        if node_kind(kind) is not NodeKind.LEAF or _has_values(_steps(rows.data), path)
    }
    if rows.operation == "delete" or not (types := _keep_inferable(target, wanted)):
        return {}
    schema = evolve_schema(
        with_types(target.schema, types),
        sent,
        merge=_merges(target.snapshot, rows),
        drop_unknown=rows.drop_unknown_columns,
        protected=target.config.protected_columns,
        allow_on_read=target.config.allows_schema_on_read,
    ).schema
    for step in _steps(rows.data):
        coerce_rows(step, schema, [name for name in sent.names if name in schema.row.by_name])
    return {dotted(path): kind for path, kind in types.items()}


def find_untyped(column: SchemaNode, sent: pa.DataType, path: ColumnPath = ()) -> NewTypes:
    """Find the untyped leaves at or below a node for which `sent` has a type other than text."""
    if column.is_untyped:
        is_text_or_null = stored_type(sent) == pa.string() or decoded_type(sent) == pa.null()
        return {} if is_text_or_null else {path: sent}
    found: NewTypes = {}
    for name, kind in child_types(sent) if node_kind(sent) is column.kind else ():
        if name in column.by_name:
            found |= find_untyped(column.by_name[name], kind, (*path, name))
    return found


def choose_inferred(target: WriteTarget, wanted: NewTypes) -> dict[str, pa.DataType]:
    """Return the changes that a write may make unasked, as a `retype` for `alter_table`."""
    return {dotted(path): kind for path, kind in _keep_inferable(target, wanted).items()}


def choose_requested(target: WriteTarget, retype: Mapping[str, pa.DataType]) -> NewTypes:
    """Return the changes of a `retype` that give a first type. Hudi's rules decide the others."""
    return _keep_possible(target, _find_first_types(target.schema, retype))


def confirm_inferred(target: WriteTarget, retype: Mapping[str, pa.DataType]) -> NewTypes:
    """Return the inferred types that are still due. A column that has got another keeps that."""
    wanted = _find_first_types(target.schema, retype)
    for path in sorted(wanted.keys() - _keep_possible(target, wanted).keys())[:1]:
        raise SchemaMismatchError(
            f'column "{dotted(path)}" stays a string, since another writer has just put text in it'
        )
    return wanted


def with_types(schema: TableSchema, types: NewTypes) -> TableSchema:
    """Return the schema in which untyped leaves have these types, and new column ids."""

    def edit(column: SchemaNode, path: ColumnPath) -> SchemaNode:
        if path not in types:
            return column.with_children(edit(one, (*path, one.name)) for one in column.children)
        typed = record_labels(new_column(path, types[path]), None, types[path])
        return replace(typed, optional=column.optional, avro_attributes=column.avro_attributes)

    return schema.changed_to(edit(schema.row, ())) if types else schema


def plan_rewrite(snapshot: Snapshot) -> WritePlan:
    """Plan a new base file for each file group, with the same rows."""
    edits = [FileGroupEdit(*one.group, one) for one in snapshot.all_slices()]
    return WritePlan("ALTER_SCHEMA", edits, RowCounts())


def _find_first_types(schema: TableSchema, retype: Mapping[str, pa.DataType]) -> NewTypes:
    wanted: NewTypes = {}
    for path, column in schema.row.walk() if retype else ():
        if dotted(path) in retype:
            wanted |= find_untyped(column, retype[dotted(path)], path)
    return wanted


def _keep_inferable(target: WriteTarget, wanted: NewTypes) -> NewTypes:
    size = sum(one.size for one in target.snapshot.all_slices()) if wanted else 0
    return _keep_possible(target, wanted) if size <= _MAX_INFERRED_REWRITE_BYTES else {}


def _keep_possible(target: WriteTarget, wanted: NewTypes) -> NewTypes:
    """Keep the columns that hold only nulls, and on which no key, partition or ordering depends."""
    slices = target.snapshot.all_slices() if wanted else []
    if slices and target.config.captures_changes:  # Spark expects a change log with a rewrite
        return {}

    def holds_values(path: ColumnPath) -> bool:
        pieces = (piece for one in slices for piece in open_slice(target.reader, one, path[:1]))
        return any(_has_values(piece, path) for piece in pieces)

    free = [path for path in wanted if dotted(path) not in target.config.protected_columns]
    return {path: wanted[path] for path in free if not holds_values(path)}


def _has_values(tables: Iterable[pa.Table], path: ColumnPath) -> bool:
    """Whether some row has a value at this path."""

    def has_value(values: Array, rest: ColumnPath) -> bool:
        values = decoded(values)
        if values.null_count == len(values):
            return False
        return not rest or has_value(child_arrays(values)[rest[0]], rest[1:])

    return any(has_value(chunk, path[1:]) for rows in tables for chunk in rows[path[0]].chunks)


def _steps(data: RowData) -> Iterator[pa.Table]:
    return read_in_steps(data, CHUNK_BYTES)
