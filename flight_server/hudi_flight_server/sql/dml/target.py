"""The table that a statement changes, and how values become those of its columns."""

from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import pyarrow as pa
from sqlglot import exp

from hudi_flight_engine.errors import InvalidRequestError, SchemaMismatchError, did_you_mean
from hudi_flight_engine.spi import (
    META_COLUMNS,
    LabelIndex,
    SchemaNode,
    TableSchema,
    evaluate_default,
    find_untyped,
    reconcile_columns,
)
from hudi_flight_server.core.auth import Role
from hudi_flight_server.sql.execution import Execution
from hudi_flight_server.sql.resolver import is_cte_reference
from hudi_flight_server.sql.syntax import (
    ASSIGNED_TO,
    SERVER_ADDED,
    allow_only,
    to_literal,
    to_sql_type,
)
from hudi_flight_server.sql.tables import TableRead, to_table_name

FieldPath = tuple[str, ...]
"""A column, or a field in a struct, by the names that lead to it."""


@dataclass(frozen=True)
class ValueType:
    """The type of the values that a statement has for a column, or for a field in it."""

    path: FieldPath
    type: pa.DataType
    may_widen: bool
    """Whether it may widen the column. A source's column may, but not a literal or a sum."""


class TypesNeededError(Exception):
    """A statement has the first values for untyped columns, which must get these types first."""

    def __init__(self, table: str, types: dict[str, pa.DataType]) -> None:
        self.table, self.types = table, types


class TargetTable:
    """The table that a statement changes, as of the snapshot that its execution has pinned."""

    def __init__(self, execution: Execution, name: str) -> None:
        self.execution = execution
        self.name = name
        self._snapshot = execution.tables.snapshot(TableRead(name)).scan.plan.snapshot
        self.config = self._snapshot.config
        self.schema = self._snapshot.schema.arrow
        self.adds_columns = self.config.schema_strategy == "merge"
        self._now = execution.tables.session.runtime.clock()
        self._names: dict[FieldPath, NameMatcher] = {}

    def default(self, path: FieldPath) -> exp.Expr:
        """Return what DEFAULT stands for in a column or a field. That is null if it has none."""
        value = self._defaults.get(path)
        return exp.null() if value is None else value.copy()

    def defaults_beside(self, given: Container[str]) -> dict[str, exp.Expr]:
        """Return the defaults of the columns that a new row is not given."""
        return {name: self.default((name,)) for (name,) in self._defaults if name not in given}

    @cached_property
    def _defaults(self) -> dict[FieldPath, exp.Expr]:
        return {
            (name,): to_literal(evaluate_default(self.schema.field(name), sql, self._now))
            for name, sql in self._snapshot.schema.defaults.items()
        }

    def names_in(self, parent: FieldPath = ()) -> "NameMatcher":
        """Return the names of the columns, or of a struct's fields. Any other type has none."""
        if parent not in self._names:
            type = type_at_path(self.schema, parent)
            is_struct = isinstance(type, pa.StructType)
            labels = LabelIndex(self._node_at(parent)) if is_struct else None
            self._names[parent] = NameMatcher(
                type.names if isinstance(type, pa.StructType) else [], labels
            )
        return self._names[parent]

    def spellings(self, columns: Collection[str]) -> set[str]:
        """Return all that a query may call these columns, in lower case: names and labels."""
        labels = [label for label, name in self._snapshot.schema.labels if name in columns]
        return {text.lower() for text in (*columns, *labels)}

    def is_untyped(self, name: str) -> bool:
        """Whether a column was made from only nulls, so that values may give it another type."""
        column = self._snapshot.schema.row.by_name.get(name)
        return column is not None and column.is_untyped

    def resolve_path(self, parts: Sequence[str], *, may_be_new: bool) -> FieldPath:
        """Return a path in the table's own spelling, or raise if it cannot be set."""
        if parts[0].lower() in META_COLUMNS:
            raise InvalidRequestError(f'the meta column "{parts[0]}" cannot be set')
        path: FieldPath = ()
        for part in parts:
            names, known = self.names_in(path).names, self.names_in(path).find(part)
            if known is None and not (names and may_be_new and self.adds_columns):
                advice = did_you_mean(part, names) or "; ALTER TABLE adds columns"
                dotted = ".".join([*path, part])
                raise SchemaMismatchError(f'"{self.name}" has no column "{dotted}"{advice}')
            path = (*path, known or part)
        return path

    def resolve_partition_column(self, given: str) -> str:
        """Return the partition column that PARTITION (...) means by a name or a label."""
        name = NameMatcher(self.config.partition_by).find(self.names_in().find(given) or given)
        if name is None:
            raise InvalidRequestError(f'"{given}" is not a partition column')
        return name

    def reconcile(self, value_types: Iterable[ValueType]) -> TableSchema:
        """Return the schema to write such values under, by the table's schema strategy."""
        value_types = list(value_types)
        self._check_typed(value_types)
        sent: dict[FieldPath, pa.DataType] = {}
        for value_type in value_types:
            own = type_at_path(self.schema, value_type.path)
            if value_type.may_widen:
                sent[value_type.path] = value_type.type
            elif own is None or pa.types.is_nested(own):
                sent.setdefault(value_type.path, value_type.type)
        return reconcile_columns(self._snapshot, pa.schema(_fields(sent))).schema

    def _check_typed(self, value_types: Sequence[ValueType]) -> None:
        """Raise `TypesNeededError` rather than let the first values of a column be cast to text."""
        wanted: dict[FieldPath, pa.DataType] = {}
        for one in value_types:
            if type_at_path(self.schema, one.path) is not None:
                type = one.type if one.may_widen else _widen_literal(one.type)
                wanted = find_untyped(self._node_at(one.path), type, one.path) | wanted
        if wanted and (types := self.execution.tables.open(self.name).choose_first_types(wanted)):
            raise TypesNeededError(self.name, types)

    def _node_at(self, path: FieldPath) -> SchemaNode:
        return reduce(lambda node, name: node.by_name[name], path, self._snapshot.schema.row)


def _widen_literal(type: pa.DataType) -> pa.DataType:
    """DuckDB gives `1` and `1.5` types that would hold little else."""
    if pa.types.is_integer(type):
        return pa.int64()
    return pa.float64() if pa.types.is_decimal(type) else type


def resolve_target(execution: Execution, reference: exp.Expr, *clauses: str) -> str:
    """Return the name of the table to change, after checking that the user may write to it."""
    if not isinstance(reference, exp.Table):
        raise InvalidRequestError("expected the name of the table to change")
    if reference.args.get("version") or reference.args.get("when"):
        raise InvalidRequestError("the past of a table cannot be changed; leave AS OF out")
    allow_only(reference, "a changed table", "this", "db", "catalog", "alias", *clauses)
    if reference.alias_column_names:
        raise InvalidRequestError("the columns of a changed table cannot have aliases")
    name = execution.tables.find(to_table_name(reference))
    execution.tables.session.require(Role.WRITE, name)  # before its query is run
    return name


def resolve_row_target(execution: Execution, reference: exp.Expr) -> str:
    """Like `resolve_target`, for a statement that needs the meta columns of the stored rows."""
    reference.meta[SERVER_ADDED] = True
    if isinstance(reference, exp.Table) and is_cte_reference(reference):
        raise InvalidRequestError(f'"{reference.name}" is a query of WITH, and cannot be changed')
    return resolve_target(execution, reference)


def table_alias_name(reference: exp.Table) -> str:
    """The name by which the rest of the statement refers to a table."""
    return reference.alias or reference.parts[-1].name


def cast_for_column(
    value: exp.Expr, type: pa.DataType | None, schema: pa.Schema, path: FieldPath
) -> exp.Expr:
    """Cast a value to the type of a column or field. The query fails if that would change it."""
    to = type_at_path(schema, path)
    if to is None or to in (type, pa.null()):
        return value
    cast = exp.Cast(this=value, to=to_sql_type(to))
    cast.meta[ASSIGNED_TO] = ".".join(path)
    return cast


class NameMatcher:
    """Finds names among some, also by their labels. Case is ignored unless it tells two apart."""

    def __init__(self, names: Sequence[str], labels: LabelIndex | None = None) -> None:
        self._labels = labels
        self.names = names
        self._exact = set(names)
        self._by_lower_case = {name.lower(): name for name in reversed(names)}

    def find(self, name: str) -> str | None:
        found = name if name in self._exact else self._by_lower_case.get(name.lower())
        return self._labels.find(name) if found is None and self._labels else found


def type_at_path(schema: pa.Schema, path: FieldPath) -> pa.DataType | None:
    """Return the type of a column or field, or None if the schema lacks it."""
    if not path:
        return pa.struct(list(schema))
    found: Any = schema
    for name in path:
        if not isinstance(found, pa.Schema | pa.StructType) or found.get_field_index(name) < 0:
            return None
        found = found.field(name).type
    type: pa.DataType = found
    return type


def _fields(types: dict[FieldPath, pa.DataType]) -> "list[pa.Field[pa.DataType]]":
    by_column: dict[str, dict[FieldPath, pa.DataType]] = defaultdict(dict)
    for path, type in types.items():
        by_column[path[0]][path[1:]] = type
    return [
        pa.field(name, inner[()] if () in inner else pa.struct(_fields(inner)))
        for name, inner in by_column.items()
    ]
