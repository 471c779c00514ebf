"""Evaluating an UPDATE, DELETE or MERGE as one query, whose result is row actions for the engine.

Each of those statements is first described as a `RowChange`: sets of rows, and clauses that say
what becomes of them. The query's one column is a struct with a field for each clause, which is
null unless the row takes that clause. So a condition is evaluated once, and a value only for the
rows that need it.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from sqlglot import exp

from hudi_flight_engine.errors import InvalidRequestError, SchemaMismatchError, UnsupportedError
from hudi_flight_engine.spi import (
    ACTION,
    ROW_IDENTITY,
    Mask,
    RowAction,
    Spool,
    coerce_rows,
    column_at,
    hash_strings,
    require_columns,
    row_ids,
    to_mask,
    top_level_columns,
)
from hudi_flight_server.sql.dml.target import (
    FieldPath,
    TargetTable,
    ValueType,
    cast_for_column,
    type_at_path,
)
from hudi_flight_server.sql.resolver import ExtraTables
from hudi_flight_server.sql.syntax import (
    SERVER_ADDED,
    aliased,
    column,
    is_default,
    select,
    struct,
    union_all,
)

_OLD_VALUE_PREFIX = "the old "
_ACTIONS_WITH_VALUES = (RowAction.UPDATE, RowAction.INSERT)


@dataclass(frozen=True)
class SetItem:
    """A value for one column or field, from a SET or from the VALUES of a MERGE."""

    path: FieldPath
    value: exp.Expr
    may_widen: bool = False


@dataclass(frozen=True)
class WhenClause:
    """What becomes of the rows that meet a condition. UPDATE and DELETE have just one."""

    action: RowAction | None
    """None for rows that are passed over."""
    set_items: Sequence[SetItem] = ()
    condition: exp.Expr | None = None

    def __post_init__(self) -> None:
        paths = sorted(one.path for one in self.set_items)
        for path, following in pairwise(paths):
            if following[: len(path)] == path:
                raise InvalidRequestError(f'the column "{".".join(path)}" is set twice')


@dataclass(frozen=True)
class ClauseBranch:
    """A set of rows, each of which takes the first clause whose condition holds, if any does."""

    rows: exp.Select
    """The query that finds them, with nothing selected yet."""
    clauses: Sequence[WhenClause]
    may_repeat: bool = False
    """Whether a stored row comes once for each row of a source that matches it."""


@dataclass(frozen=True)
class RowChange:
    """An UPDATE, DELETE or MERGE, in the one form from which its query is built."""

    alias: str
    """What the branches call the changed table."""
    branches: Sequence[ClauseBranch]
    with_clause: exp.With | None = None
    extra_tables: ExtraTables = field(default_factory=dict[str, pa.Table])
    extra_columns: Mapping[str, exp.Expr] = field(default_factory=dict)
    """Integer columns to add to the row actions."""


class RowActionQuery:
    """The query for a `RowChange`. `schema` is that of the row actions that it gives."""

    def __init__(self, target: TargetTable, change: RowChange) -> None:
        self._target = target
        self._change = change
        self._clauses = [clause for branch in change.branches for clause in branch.clauses]
        self._value_types = [
            value_types
            for branch in change.branches
            for value_types in self._infer_value_types(branch)
        ]
        self._write_schema = target.reconcile(
            value_type for value_types in self._value_types for value_type in value_types
        )
        identity = [pa.field(name, pa.string()) for name in ROW_IDENTITY]
        extra_columns = [pa.field(name, pa.int64()) for name in change.extra_columns]
        self.schema = pa.schema(
            [*self._write_schema.arrow, *identity, *extra_columns, pa.field(ACTION, pa.int8())]
        )

    def spool(self, spools: ExitStack) -> Spool:
        """Run the query into a spool, which is closed with the stack."""
        spool = self._fill_spool(spools, self.row_actions(distinct=False))
        # Matches seldom repeat, and DISTINCT would slow every statement down.
        if any(branch.may_repeat for branch in self._change.branches) and _may_name_twice(spool):
            spool.close()
            spool = self._fill_spool(spools, self.row_actions(distinct=True))
        return spool

    def row_actions(self, *, distinct: bool) -> Iterator[pa.Table]:
        """Run the query, and yield its result as row actions.

        If `distinct`, the matches of a row that agree on what becomes of it give one action. The
        engine refuses a row that is still named twice.
        """
        query = self._add_with_clause(union_all(list(self._build_selects(distinct))))
        with closing(self._target.execution.batches(query, self._change.extra_tables)) as batches:
            for batch in batches:
                outcomes: Any = batch.column(0)
                for clause, values in zip(self._clauses, outcomes.flatten(), strict=True):
                    if values.null_count < len(values):
                        rows = pa.Table.from_struct_array(values.drop_null())
                        yield self._to_row_actions(clause, rows)

    def _fill_spool(self, spools: ExitStack, row_actions: Iterable[pa.Table]) -> Spool:
        memory = self._target.execution.tables.session.runtime.memory
        spool = spools.enter_context(Spool(self.schema, memory))
        for rows in row_actions:
            spool.add(rows)
        return spool

    def _infer_value_types(self, branch: ClauseBranch) -> list[list[ValueType]]:
        """Ask DuckDB for the types of the values that each clause sets."""
        values = [one.value.copy() for clause in branch.clauses for one in clause.set_items]
        types: list[pa.DataType] = []
        if values:
            query = branch.rows.copy()
            query.set("expressions", values)
            execution = self._target.execution
            types = execution.result_schema(
                self._add_with_clause(query), self._change.extra_tables
            ).types
        if len(types) != len(values):
            raise InvalidRequestError("a column must be set to a single value")
        remaining = iter(types)
        return [
            [ValueType(one.path, next(remaining), one.may_widen) for one in clause.set_items]
            for clause in branch.clauses
        ]

    def _add_with_clause(self, query: exp.Expr) -> exp.Expr:
        if isinstance(query, exp.Union):
            query = select([exp.Star()], exp.Subquery(this=query))
        query.set("with_", self._change.with_clause and self._change.with_clause.copy())
        return query

    def _build_selects(self, distinct: bool) -> Iterator[exp.Select]:
        numbers = iter(range(len(self._clauses)))
        for branch in self._change.branches:
            is_distinct = distinct and branch.may_repeat
            cases = [
                exp.If(
                    this=clause.condition.copy() if clause.condition else exp.true(),
                    true=self._build_outcome(next(numbers), is_distinct),
                )
                for clause in branch.clauses
            ]
            query = branch.rows.copy()
            query.set("expressions", [aliased(exp.Case(ifs=cases), "hudi#outcome")])
            query.set("distinct", exp.Distinct() if is_distinct else None)
            yield query

    def _build_outcome(self, number: int, is_distinct: bool) -> exp.Expr:
        """Build the struct for a row that takes this clause."""
        fields: dict[str, exp.Expr] = {f"clause{n}": exp.null() for n in range(len(self._clauses))}
        if (clause := self._clauses[number]).action is None:
            return struct(fields)
        row = self._build_row(number)
        if clause.action not in _ACTIONS_WITH_VALUES:  # two clauses that delete do the same
            number = [one.action for one in self._clauses].index(clause.action)
        if is_distinct and _reads_what_it_sets(self._target, self._change.alias, clause):
            row["hudi#never equal"] = exp.Anonymous(this="uuid")
        return struct(fields | {f"clause{number}": struct(row)})

    def _build_row(self, number: int) -> dict[str, exp.Expr]:
        """Build the fields of one clause: the stored row's identity, and the new values."""
        clause, schema = self._clauses[number], self._write_schema.arrow
        values = {}
        for one, value_type in zip(clause.set_items, self._value_types[number], strict=True):
            if type_at_path(schema, one.path) is None:
                raise SchemaMismatchError(f'the table has no column "{".".join(one.path)}"')
            values[one.path] = cast_for_column(one.value.copy(), value_type.type, schema, one.path)
        row: dict[str, exp.Expr] = {ACTION: exp.true()}  # a struct cannot be empty
        row |= {name: value.copy() for name, value in self._change.extra_columns.items()}
        if clause.action is not RowAction.INSERT:
            row |= {name: self._stored_value((name,)) for name in ROW_IDENTITY}
        if clause.action is RowAction.UPDATE:
            row |= {
                _OLD_VALUE_PREFIX + name: self._stored_value((name,))
                for name in self._identity_columns_set(clause)
            }
        if clause.action in _ACTIONS_WITH_VALUES:
            row |= self._build_fields((), values, keeps=clause.action is RowAction.UPDATE)
        if clause.action is RowAction.INSERT:
            row |= self._target.defaults_beside(row)
        return row

    def _build_fields(
        self, parent: FieldPath, values: dict[FieldPath, exp.Expr], *, keeps: bool
    ) -> dict[str, exp.Expr]:
        """Build the fields of the row or a struct. One neither set nor kept becomes null."""
        children: Any = type_at_path(self._write_schema.arrow, parent)
        below: dict[FieldPath, dict[FieldPath, exp.Expr]] = defaultdict(dict)
        for path, value in values.items():
            below[path[: len(parent) + 1]][path] = value
        fields = {}
        for child in children:
            path = (*parent, child.name)
            if path in values:
                fields[child.name] = values[path]
            elif path in below:
                fields[child.name] = struct(self._build_fields(path, below[path], keeps=keeps))
            elif keeps and type_at_path(self._target.schema, path) is not None:
                fields[child.name] = self._stored_value(path)
        return fields

    def _stored_value(self, path: FieldPath) -> exp.Expr:
        value = stored_column(path[0], self._change.alias)
        for name in path[1:]:
            arguments = [value, exp.Literal.string(name)]
            value = exp.Anonymous(this="struct_extract", expressions=arguments)
        return value

    def _identity_columns_set(self, clause: WhenClause) -> list[str]:
        """The columns that the clause sets, and that a row's key or partition depends on."""
        config = self._target.config
        names = top_level_columns(*config.key, *config.partition_by)
        return [name for name in names if any(one.path[0] == name for one in clause.set_items)]

    def _to_row_actions(self, clause: WhenClause, sent: pa.Table) -> pa.Table:
        """Check the rows that took one clause, and give them the schema of the row actions."""
        actions = np.full(len(sent), clause.action, np.int8)
        config = self._target.config
        if clause.action is RowAction.INSERT and config.key:
            # It upserts, so a null in place of the column would double or move a stored key.
            require_columns(sent.schema, config.partition_by, "partition")
        assigned = {one.path[0] for one in clause.set_items}
        rows = coerce_rows(
            sent,
            self._write_schema,
            None if clause.action in _ACTIONS_WITH_VALUES else (),
            stored=set(sent.column_names) - assigned,
        )
        if clause.action is RowAction.UPDATE and (names := self._identity_columns_set(clause)):
            old = sent.select([_OLD_VALUE_PREFIX + name for name in names]).rename_columns(names)
            old = coerce_rows(old, self._write_schema, names, stored=names)
            actions[self._has_moved(old, rows)] = RowAction.MOVE
        passed = (*ROW_IDENTITY, *self._change.extra_columns)
        known = dict(zip(rows.column_names, rows.columns, strict=True))
        known |= {name: sent[name] for name in passed if name in sent.column_names}
        columns: list[Any] = [
            known[field.name] if field.name in known else pa.nulls(len(sent), field.type)
            for field in self.schema
        ]
        return pa.table([*columns[:-1], pa.array(actions)], schema=self.schema)

    def _has_moved(self, old: pa.Table, new: pa.Table) -> Mask:
        """Mark the rows whose key or partition values have changed."""
        config, moved = self._target.config, np.zeros(len(new), np.bool_)
        for name in (*config.key, *config.partition_by):
            if top_level_columns(name)[0] in old.column_names:
                before, after = column_at(old, name), column_at(new, name)
                are_null = to_mask(before.is_null()) & to_mask(after.is_null())
                moved |= ~(are_null | to_mask(pc.equal(before, after)))
        return moved


def _may_name_twice(row_actions: Spool) -> bool:
    """Whether two actions may be on one stored row, going by the hashes of their identities."""
    hashes = [
        hash_strings(row_ids(rows))[np.asarray(rows[ACTION]) != RowAction.INSERT]
        for rows in row_actions.tables()
    ]
    return bool(hashes) and not np.diff(np.sort(np.concatenate(hashes))).all()


def _reads_what_it_sets(target: TargetTable, alias: str, clause: WhenClause) -> bool:
    """Whether it is like `SET n = n + 1`, for which one match and two equal ones may differ."""
    assigned, alias = target.spellings({one.path[0] for one in clause.set_items}), alias.lower()
    for item in clause.set_items:
        for reference in item.value.find_all(exp.Column):
            parts = [part.name.lower() for part in reference.parts]
            rest = parts[parts.index(alias) + 1 :] if alias in parts else parts
            if rest in ([], ["*"]) or assigned & {parts[0], rest[0]}:
                return True
    return False


def bind_set_items(
    target: TargetTable, alias: str, items: Sequence[exp.Expr], *, may_add: bool
) -> list[SetItem]:
    """Resolve the items of a SET against the table's columns."""
    return [
        bind_set_item(target, alias, name, value, may_add=may_add)
        for item in items
        for name, value in _pairs(item)
    ]


def bind_set_item(
    target: TargetTable, alias: str, name: exp.Expr, value: exp.Expr, *, may_add: bool
) -> SetItem:
    """Resolve the name that a value is for, which may begin with the table's alias."""
    if not isinstance(name, exp.Column | exp.Dot) or name.is_star:
        raise InvalidRequestError("only a column, or a field of a struct, can be set")
    parts = [part.name for part in name.parts]
    if len(parts) > 1 and parts[0].lower() == alias.lower():
        columns = target.names_in()
        if columns.find(parts[0]) is None or columns.find(parts[1]) is not None:
            parts = parts[1:]
    path = target.resolve_path(parts, may_be_new=may_add)
    return SetItem(path, target.default(path) if is_default(value) else value)


def stored_column(name: str, alias: str) -> exp.Expr:
    """Refer to a column of the stored row, in the table that is changed."""
    found = column(name, alias)
    found.this.meta[SERVER_ADDED] = True
    return found


def _pairs(item: exp.Expr) -> Iterator[tuple[exp.Expr, exp.Expr]]:
    if not isinstance(item, exp.EQ):
        raise InvalidRequestError("syntax error: SET takes column = value")
    names, values = item.this, item.expression
    if not isinstance(names, exp.Tuple):
        yield names.unnest(), values
    elif not isinstance(values, exp.Tuple):
        raise UnsupportedError("SET cannot take several columns from one value; set each by itself")
    elif len(names.expressions) != len(values.expressions):
        raise InvalidRequestError("SET needs as many values as columns")
    else:
        yield from zip(names.expressions, values.expressions, strict=True)
