"""UPDATE, DELETE and TRUNCATE."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pyarrow as pa
from sqlglot import exp

from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError
from hudi_flight_engine.spi import (
    ACTION,
    IDENTITY,
    RowAction,
    Spool,
    filter_rows,
    positions_in,
    read_in_steps,
    row_ids,
    with_column,
)
from hudi_flight_server.sql.dml.evaluation import (
    Branch,
    Clause,
    Evaluation,
    RowChange,
    alias_of,
    assignments,
    changed_table,
    revise,
    stored_column,
)
from hudi_flight_server.sql.dml.target import TargetTable, table_name
from hudi_flight_server.sql.dml.trees import (
    RUN,
    ParameterRows,
    allow_only,
    column,
    relation,
    select,
    with_parameters,
)
from hudi_flight_server.sql.execution import Execution, ExtraTables, RowsChanged

_UPDATED, _LAST_RUN = "hudi#updated", "hudi#last run"


def update(execution: Execution, tree: exp.Update, parameters: pa.Table) -> RowsChanged:
    allow_only(tree, "UPDATE", "this", "expressions", "from_", "where", "with_")
    if not tree.expressions:
        raise InvalidRequestError("syntax error: UPDATE needs SET")
    tree, runs = with_parameters(tree, parameters)
    statement = _Update(tree, runs)
    changed = revise(execution, changed_table(execution, tree.this), statement.evaluate)
    return replace(changed, count=changed.count + statement.repeats)


class _Update:
    def __init__(self, tree: exp.Update, runs: ParameterRows) -> None:
        self._tree = tree
        self._runs = runs
        self._alias = alias_of(tree.this)
        self.repeats = 0
        """How often the last evaluation updated a row again."""

    def evaluate(self, destination: TargetTable, resources: ExitStack) -> Spool:
        self.repeats = 0
        first = self._round(destination, self._tree.this, {}).spool(resources)
        if not self._runs:
            return first
        memory = destination.execution.tables.session.runtime.memory
        schema = first.schema.remove(first.schema.get_field_index(_LAST_RUN))
        final = resources.enter_context(Spool(schema, memory))
        for rows in read_in_steps(first, memory.step_bytes // 2):
            for settled in self._settle(destination, rows):
                final.add(settled.drop_columns(_LAST_RUN))
        return final

    def _settle(self, destination: TargetTable, rows: pa.Table) -> Iterator[pa.Table]:
        """Gives each row to the next run that matches it, until none does."""
        source = relation(_UPDATED, self._alias)
        while rows.num_rows:
            evaluation = self._round(destination, source, {_UPDATED: rows})
            again = pa.concat_tables([evaluation.schema.empty_table(), *evaluation.verdicts()])
            yield filter_rows(rows, positions_in(row_ids(rows), row_ids(again)) < 0)
            self.repeats += len(again)
            moved = rows.filter(pa.array(rows[ACTION].to_numpy() == RowAction.MOVE))
            has_moved = positions_in(row_ids(again), row_ids(moved)) >= 0
            actions = np.where(has_moved, RowAction.MOVE, again[ACTION].to_numpy())
            rows = with_column(again, ACTION, pa.array(actions, pa.int8()))

    def _round(
        self, destination: TargetTable, target: exp.Expr, updated: ExtraTables
    ) -> Evaluation:
        tree = self._tree.copy()
        sources = [self._runs.table] if self._runs else []
        sources += [tree.args["from_"].this] if tree.args.get("from_") else []
        rows = select([], target.copy(), *(exp.Join(this=source) for source in sources))
        rows.set("where", tree.args.get("where"))
        if updated:
            rows.where(exp.GT(this=column(RUN), expression=column(_LAST_RUN)), copy=False)
        if self._runs:
            rows.set("qualify", exp.Qualify(this=self._is_first_run()))
        values = assignments(destination, self._alias, tree.expressions, may_add=False)
        change = RowChange(
            self._alias,
            [Branch(rows, [Clause(RowAction.UPDATE, values)])],
            tree.args.get("with_"),
            {**self._runs.given, **updated},
            {_LAST_RUN: column(RUN)} if self._runs else {},
        )
        return Evaluation(destination, change)

    def _is_first_run(self) -> exp.Expr:
        earliest = exp.Window(
            this=exp.Anonymous(this="min", expressions=[column(RUN)]),
            partition_by=[stored_column(name, self._alias) for name in IDENTITY],
        )
        return exp.EQ(this=column(RUN), expression=earliest)


def delete(execution: Execution, tree: exp.Delete, parameters: pa.Table) -> RowsChanged:
    allow_only(tree, "DELETE", "this", "using", "where", "with_")
    tree, runs = with_parameters(tree, parameters)
    name = changed_table(execution, tree.this)
    where = tree.args.get("where")
    if tree.args.get("using"):
        _check_names(execution, tree, runs)
    if sources := [*([runs.table] if runs else []), *(tree.args.get("using") or [])]:
        joins = [exp.Join(this=source) for source in sources[1:]]
        matches = select([exp.Literal.number(1)], sources[0], *joins)
        matches.set("where", where)
        where = exp.Where(this=exp.Exists(this=matches))
    rows = select([], tree.this)
    rows.set("where", where)
    branch = Branch(rows, [Clause(RowAction.DELETE)])
    change = RowChange(alias_of(tree.this), [branch], tree.args.get("with_"), runs.given)

    def evaluate(destination: TargetTable, resources: ExitStack) -> Spool:
        return Evaluation(destination, change).spool(resources)

    return revise(execution, name, evaluate)


def _check_names(execution: Execution, tree: exp.Delete, runs: ParameterRows) -> None:
    """As a join, which refuses `id = s.id`. In EXISTS both would be the source's, and match all."""
    tree = tree.copy()
    sources = [*([runs.table] if runs else []), *tree.args["using"]]
    joined = select([exp.Literal.number(1)], tree.this, *(exp.Join(this=one) for one in sources))
    joined.set("where", tree.args.get("where"))
    joined.set("with_", tree.args.get("with_"))
    execution.result_schema(joined, runs.given)


def truncate(execution: Execution, tree: exp.TruncateTable, parameters: pa.Table) -> RowsChanged:
    allow_only(tree, "TRUNCATE", "expressions")
    if len(tree.expressions) != 1:
        raise UnsupportedError("TRUNCATE of several tables; each statement is one commit")
    with execution.tables.changing(table_name(execution, tree.expressions[0])) as table:
        nothing, request = table.describe().schema.empty_table(), execution.request
        return RowsChanged.from_result(
            table.overwrite_table(nothing, request_id=request.id, fingerprint=request.fingerprint)
        )
