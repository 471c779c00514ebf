"""Evaluating UPDATE, DELETE and MERGE to row actions."""

from collections.abc import Callable, Iterator, Mapping, Sequence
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
    IDENTITY,
    CardinalityViolationError,
    Mask,
    MergeInto,
    RowAction,
    Spool,
    coerce_rows,
    column_at,
    require_columns,
    to_mask,
    top_level_columns,
)
from hudi_flight_server.sql.dml.target import (
    Offer,
    Path,
    TargetTable,
    assigned,
    spelling,
    table_name,
    type_at_path,
    write_derived,
)
from hudi_flight_server.sql.dml.trees import column, is_default, named, select, struct, union_all
from hudi_flight_server.sql.execution import Execution, ExtraTables, RowsChanged
from hudi_flight_server.sql.resolver import SERVER_ADDED, is_cte_reference


@dataclass(frozen=True)
class SetItem:
    path: Path
    value: exp.Expr
    may_widen: bool = False


@dataclass(frozen=True)
class Clause:
    action: RowAction | None
    """None for rows of the source that are passed over."""
    assignments: Sequence[SetItem] = ()
    condition: exp.Expr | None = None

    def __post_init__(self) -> None:
        paths = sorted(one.path for one in self.assignments)
        for path, following in pairwise(paths):
            if following[: len(path)] == path:
                raise InvalidRequestError(f'the column "{".".join(path)}" is set twice')


@dataclass(frozen=True)
class Branch:
    """Each of the rows takes the first clause whose condition holds, if any does."""

    rows: exp.Select
    """With nothing selected yet."""
    clauses: Sequence[Clause]


@dataclass(frozen=True)
class RowChange:
    alias: str
    """What the branches call the changed table."""
    branches: Sequence[Branch]
    common: exp.With | None = None
    given: ExtraTables = field(default_factory=dict[str, pa.Table])
    numbers: Mapping[str, exp.Expr] = field(default_factory=dict)
    """More columns for the verdicts."""


def changed_table(execution: Execution, reference: exp.Expr) -> str:
    """Its name. The reference is marked as one whose meta columns are needed."""
    reference.meta[SERVER_ADDED] = True
    if isinstance(reference, exp.Table) and is_cte_reference(reference):
        raise InvalidRequestError(f'"{reference.name}" is a query of WITH, and cannot be changed')
    return table_name(execution, reference)


def alias_of(reference: exp.Table) -> str:
    return reference.alias or reference.parts[-1].name


def assignments(
    destination: TargetTable, alias: str, items: Sequence[exp.Expr], *, may_add: bool
) -> list[SetItem]:
    """Those of a SET."""
    return [
        assignment(destination, alias, name, value, may_add=may_add)
        for item in items
        for name, value in _pairs(item)
    ]


def assignment(
    destination: TargetTable, alias: str, name: exp.Expr, value: exp.Expr, *, may_add: bool
) -> SetItem:
    if not isinstance(name, exp.Column | exp.Dot) or name.is_star:
        raise InvalidRequestError("only a column, or a field of a struct, can be set")
    parts = [part.name for part in name.parts]
    if len(parts) > 1 and parts[0].lower() == alias.lower():
        is_column = spelling(parts[0], destination.schema.names) is not None
        if not is_column or spelling(parts[1], destination.schema.names) is not None:
            parts = parts[1:]
    path = destination.path_of(parts, may_be_new=may_add)
    return SetItem(path, exp.null() if is_default(value) else value)


def _pairs(item: exp.Expr) -> Iterator[tuple[exp.Expr, exp.Expr]]:
    if not isinstance(item, exp.EQ):
        raise InvalidRequestError("syntax error: SET takes column = value")
    names, values = item.this, item.expression
    if not isinstance(names, exp.Tuple):
        yield names.unnest(), values
    elif not isinstance(values, exp.Tuple):
        raise UnsupportedError("SET of several columns from one value; set each by itself")
    elif len(names.expressions) != len(values.expressions):
        raise InvalidRequestError("SET needs as many values as columns")
    else:
        yield from zip(names.expressions, values.expressions, strict=True)


# TODO fold into a docstring (sql.change.revising):
# Runs a change as one query, whose result is the engine's verdicts on rows.
#
# Its one column is a struct with a field for each clause, which is null unless the row takes that
# clause. So a condition is evaluated once, and a value only for the rows that need it.


_BEFORE = "the old "
_WITH_VALUES = (RowAction.UPDATE, RowAction.INSERT)


def revise(
    execution: Execution, name: str, evaluate: Callable[[TargetTable, ExitStack], Spool]
) -> RowsChanged:
    """Commits the verdicts."""

    def derive(destination: TargetTable, resources: ExitStack) -> MergeInto:
        return MergeInto(evaluate(destination, resources))

    try:
        return RowsChanged.from_result(write_derived(execution, name, derive))
    except CardinalityViolationError as error:
        raise InvalidRequestError(
            f'more than one source row matches the row of "{name}" '
            f'with the record key "{error.record_key}"'
        ) from None


def stored_column(name: str, alias: str) -> exp.Expr:
    """Of the changed table."""
    found = column(name, alias)
    found.this.meta[SERVER_ADDED] = True
    return found


class Evaluation:
    def __init__(self, destination: TargetTable, change: RowChange) -> None:
        self._destination = destination
        self._change = change
        self._clauses = [clause for branch in change.branches for clause in branch.clauses]
        self._offers = [offers for branch in change.branches for offers in self._offered(branch)]
        self._fitted = destination.fitted(offer for offers in self._offers for offer in offers)
        identity = [pa.field(name, pa.string()) for name in IDENTITY]
        numbers = [pa.field(name, pa.int64()) for name in change.numbers]
        self.schema = pa.schema(
            [*self._fitted.arrow, *identity, *numbers, pa.field(ACTION, pa.int8())]
        )

    def spool(self, resources: ExitStack) -> Spool:
        memory = self._destination.execution.tables.session.runtime.memory
        spool = resources.enter_context(Spool(self.schema, memory))
        for verdicts in self.verdicts():
            spool.add(verdicts)
        return spool

    def verdicts(self) -> Iterator[pa.Table]:
        query = self._complete(union_all(list(self._selects())))
        with closing(self._destination.execution.batches(query, self._change.given)) as batches:
            for batch in batches:
                outcomes: Any = batch.column(0)
                for clause, values in zip(self._clauses, outcomes.flatten(), strict=True):
                    if values.null_count < len(values):
                        yield self._verdicts(clause, pa.Table.from_struct_array(values.drop_null()))

    def _offered(self, branch: Branch) -> list[list[Offer]]:
        """For each clause."""
        values = [one.value.copy() for clause in branch.clauses for one in clause.assignments]
        types: list[pa.DataType] = []
        if values:
            query = branch.rows.copy()
            query.set("expressions", values)
            execution = self._destination.execution
            types = execution.result_schema(self._complete(query), self._change.given).types
        if len(types) != len(values):
            raise InvalidRequestError("a column must be set to a single value")
        remaining = iter(types)
        return [
            [Offer(one.path, next(remaining), one.may_widen) for one in clause.assignments]
            for clause in branch.clauses
        ]

    def _complete(self, query: exp.Expr) -> exp.Expr:
        if isinstance(query, exp.Union):
            query = select([exp.Star()], exp.Subquery(this=query))
        query.set("with_", self._change.common and self._change.common.copy())
        return query

    def _selects(self) -> Iterator[exp.Select]:
        numbers = iter(range(len(self._clauses)))
        for branch in self._change.branches:
            cases = [
                exp.If(
                    this=clause.condition.copy() if clause.condition else exp.true(),
                    true=self._outcome(next(numbers)),
                )
                for clause in branch.clauses
            ]
            query = branch.rows.copy()
            query.set("expressions", [named(exp.Case(ifs=cases), "hudi#outcome")])
            yield query

    def _outcome(self, number: int) -> exp.Expr:
        fields: dict[str, exp.Expr] = {f"clause{n}": exp.null() for n in range(len(self._clauses))}
        if self._clauses[number].action is not None:
            fields[f"clause{number}"] = struct(self._row(number))
        return struct(fields)

    def _row(self, number: int) -> dict[str, exp.Expr]:
        clause, schema = self._clauses[number], self._fitted.arrow
        values = {}
        for one, offer in zip(clause.assignments, self._offers[number], strict=True):
            if type_at_path(schema, one.path) is None:
                raise SchemaMismatchError(f'the table has no column "{".".join(one.path)}"')
            values[one.path] = assigned(one.value.copy(), offer.type, schema, one.path)
        row: dict[str, exp.Expr] = {ACTION: exp.true()}  # a struct cannot be empty
        row |= {name: value.copy() for name, value in self._change.numbers.items()}
        if clause.action is not RowAction.INSERT:
            row |= {name: self._stored((name,)) for name in IDENTITY}
        if clause.action is RowAction.UPDATE:
            row |= {_BEFORE + name: self._stored((name,)) for name in self._placing(clause)}
        if clause.action in _WITH_VALUES:
            row |= self._fields((), values, keeps=clause.action is RowAction.UPDATE)
        return row

    def _fields(
        self, parent: Path, values: dict[Path, exp.Expr], *, keeps: bool
    ) -> dict[str, exp.Expr]:
        """Those that are neither set nor kept are left out, and become null."""
        children: Any = type_at_path(self._fitted.arrow, parent)
        fields = {}
        for child in children:
            path = (*parent, child.name)
            if path in values:
                fields[child.name] = values[path]
            elif any(other[: len(path)] == path for other in values):
                fields[child.name] = struct(self._fields(path, values, keeps=keeps))
            elif keeps and type_at_path(self._destination.schema, path) is not None:
                fields[child.name] = self._stored(path)
        return fields

    def _stored(self, path: Path) -> exp.Expr:
        value = stored_column(path[0], self._change.alias)
        for name in path[1:]:
            arguments = [value, exp.Literal.string(name)]
            value = exp.Anonymous(this="struct_extract", expressions=arguments)
        return value

    def _placing(self, clause: Clause) -> list[str]:
        """The columns that the clause sets, and on which a row's key or partition rests."""
        config = self._destination.config
        placing = top_level_columns(*config.key, *config.partition_by)
        return [name for name in placing if any(one.path[0] == name for one in clause.assignments)]

    def _verdicts(self, clause: Clause, sent: pa.Table) -> pa.Table:
        actions = np.full(len(sent), clause.action, np.int8)
        config = self._destination.config
        if clause.action is RowAction.INSERT and config.key:
            # It upserts, so a null in place of the column would double or move a stored key.
            require_columns(sent.schema, config.partition_by, "partition")
        kept = set(sent.column_names) - {one.path[0] for one in clause.assignments}
        rows = coerce_rows(
            sent, self._fitted, None if clause.action in _WITH_VALUES else (), stored=kept
        )
        if clause.action is RowAction.UPDATE and (placing := self._placing(clause)):
            old = sent.select([_BEFORE + name for name in placing]).rename_columns(placing)
            old = coerce_rows(old, self._fitted, placing, stored=placing)
            actions[self._moved(old, rows)] = RowAction.MOVE
        passed = (*IDENTITY, *self._change.numbers)
        known = {name: rows[name] for name in rows.column_names}
        known |= {name: sent[name] for name in passed if name in sent.column_names}
        columns: list[Any] = [
            known.get(field.name, pa.nulls(len(sent), field.type)) for field in self.schema
        ]
        return pa.table([*columns[:-1], pa.array(actions)], schema=self.schema)

    def _moved(self, old: pa.Table, new: pa.Table) -> Mask:
        config, moved = self._destination.config, np.zeros(len(new), np.bool_)
        for name in (*config.key, *config.partition_by):
            if top_level_columns(name)[0] in old.column_names:
                before, after = column_at(old, name), column_at(new, name)
                are_null = to_mask(before.is_null()) & to_mask(after.is_null())
                moved |= ~(are_null | to_mask(pc.equal(before, after)))
        return moved
