"""UPDATE. With many rows of parameters, each sees in a row what the earlier ones left there."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pyarrow as pa
from sqlglot import exp

from hudi_flight_engine.arrays import filtered, positions_in, with_column
from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.memory.spool import Spool, in_steps
from hudi_flight_engine.write.revision.verdicts import ACTION, IDENTITY, Action, row_names
from hudi_flight_server.sql.change.clauses import (
    Branch,
    Change,
    Clause,
    alias_of,
    assignments,
    changed_table,
)
from hudi_flight_server.sql.change.destination import Destination
from hudi_flight_server.sql.change.revising import Evaluation, revise, stored_column
from hudi_flight_server.sql.change.runs import RUN, Runs, with_parameters
from hudi_flight_server.sql.change.trees import allow_only, column, relation, select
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
    def __init__(self, tree: exp.Update, runs: Runs) -> None:
        self._tree = tree
        self._runs = runs
        self._alias = alias_of(tree.this)
        self.repeats = 0
        """How often the last evaluation updated a row again."""

    def evaluate(self, destination: Destination, resources: ExitStack) -> Spool:
        self.repeats = 0
        first = self._round(destination, self._tree.this, {}).spool(resources)
        if not self._runs:
            return first
        memory = destination.execution.tables.catalog.runtime.memory
        schema = first.schema.remove(first.schema.get_field_index(_LAST_RUN))
        final = resources.enter_context(Spool(schema, memory))
        for rows in in_steps(first, memory.step // 2):
            for settled in self._settle(destination, rows):
                final.add(settled.drop_columns(_LAST_RUN))
        return final

    def _settle(self, destination: Destination, rows: pa.Table) -> Iterator[pa.Table]:
        """Gives each row to the next run that matches it, until none does."""
        source = relation(_UPDATED, self._alias)
        while rows.num_rows:
            evaluation = self._round(destination, source, {_UPDATED: rows})
            again = pa.concat_tables([evaluation.schema.empty_table(), *evaluation.verdicts()])
            yield filtered(rows, positions_in(row_names(rows), row_names(again)) < 0)
            self.repeats += len(again)
            moved = rows.filter(pa.array(rows[ACTION].to_numpy() == Action.MOVE))
            has_moved = positions_in(row_names(again), row_names(moved)) >= 0
            actions = np.where(has_moved, Action.MOVE, again[ACTION].to_numpy())
            rows = with_column(again, ACTION, pa.array(actions, pa.int8()))

    def _round(
        self, destination: Destination, target: exp.Expr, updated: ExtraTables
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
        change = Change(
            self._alias,
            [Branch(rows, [Clause(Action.UPDATE, values)])],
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
