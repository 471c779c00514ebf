"""UPDATE and DELETE."""

from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np
import pyarrow as pa
from sqlglot import exp

from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.spi import (
    ACTION,
    ROW_IDENTITY,
    MergeInto,
    RowAction,
    Spool,
    filter_rows,
    positions_in,
    read_in_steps,
    row_ids,
    with_column,
)
from hudi_flight_server.sql.dml.evaluation import (
    ClauseBranch,
    RowActionQuery,
    RowChange,
    WhenClause,
    bind_set_items,
    stored_column,
)
from hudi_flight_server.sql.dml.target import TargetTable, resolve_row_target, table_alias_name
from hudi_flight_server.sql.execution import Execution
from hudi_flight_server.sql.parameters import RUN, ParameterRows, bind_runs
from hudi_flight_server.sql.resolver import ExtraTables
from hudi_flight_server.sql.syntax import allow_only, column, relation, select

_UPDATED, _LAST_RUN = "hudi#updated", "hudi#last run"


class UpdateStatement:
    """An UPDATE with its parameters bound.

    With many rows of parameters, each run sees in a row what the earlier runs left there. So the
    statement is evaluated in rounds, in each of which a row takes the next run that matches it.
    """

    def __init__(self, execution: Execution, tree: exp.Update, parameters: pa.Table) -> None:
        allow_only(tree, "UPDATE", "this", "expressions", "from_", "where", "with_")
        if not tree.expressions:
            raise InvalidRequestError("syntax error: UPDATE needs SET")
        self._tree, self._runs = bind_runs(tree, parameters)
        self.table = resolve_row_target(execution, self._tree.this)
        self._alias = table_alias_name(self._tree.this)
        self.num_repeated_updates = 0
        """How often, in the last evaluation, a later run updated a row again."""

    def evaluate(self, target: TargetTable, spools: ExitStack) -> MergeInto:
        """Work out the row actions on the target's snapshot."""
        self.num_repeated_updates = 0
        first = self._build_round(target, self._tree.this, {}).spool(spools)
        if not self._runs:
            return MergeInto(first)
        memory = target.execution.tables.session.runtime.memory
        schema = first.schema.remove(first.schema.get_field_index(_LAST_RUN))
        final = spools.enter_context(Spool(schema, memory))
        for rows in read_in_steps(first, memory.step_bytes // 2):
            for finished in self._apply_later_runs(target, rows):
                final.add(finished.drop_columns(_LAST_RUN))
        return MergeInto(final)

    def _apply_later_runs(self, target: TargetTable, rows: pa.Table) -> Iterator[pa.Table]:
        """Give each row to the next run that matches it, and yield it once none does."""
        source = relation(_UPDATED, self._alias)
        while rows.num_rows:
            query = self._build_round(target, source, {_UPDATED: rows})
            again = pa.concat_tables([query.schema.empty_table(), *query.row_actions()])
            yield filter_rows(rows, positions_in(row_ids(rows), row_ids(again)) < 0)
            self.num_repeated_updates += len(again)
            moved = rows.filter(pa.array(rows[ACTION].to_numpy() == RowAction.MOVE))
            has_moved = positions_in(row_ids(again), row_ids(moved)) >= 0
            actions = np.where(has_moved, RowAction.MOVE, again[ACTION].to_numpy())
            rows = with_column(again, ACTION, pa.array(actions, pa.int8()))

    def _build_round(
        self, target: TargetTable, table: exp.Expr, updated: ExtraTables
    ) -> RowActionQuery:
        """Build one round's query, over the stored rows or over those `updated` so far."""
        tree = self._tree.copy()
        sources = [self._runs.table] if self._runs else []
        sources += [tree.args["from_"].this] if tree.args.get("from_") else []
        rows = select([], table.copy(), *(exp.Join(this=source) for source in sources))
        rows.set("where", tree.args.get("where"))
        if updated:
            rows.where(exp.GT(this=column(RUN), expression=column(_LAST_RUN)), copy=False)
        if self._runs:
            rows.set("qualify", exp.Qualify(this=self._is_first_run()))
        values = bind_set_items(target, self._alias, tree.expressions, may_add=False)
        change = RowChange(
            self._alias,
            [ClauseBranch(rows, [WhenClause(RowAction.UPDATE, values)])],
            tree.args.get("with_"),
            {**self._runs.extra_tables, **updated},
            {_LAST_RUN: column(RUN)} if self._runs else {},
        )
        return RowActionQuery(target, change)

    def _is_first_run(self) -> exp.Expr:
        earliest = exp.Window(
            this=exp.Anonymous(this="min", expressions=[column(RUN)]),
            partition_by=[stored_column(name, self._alias) for name in ROW_IDENTITY],
        )
        return exp.EQ(this=column(RUN), expression=earliest)


class DeleteStatement:
    """A DELETE with its parameters bound."""

    def __init__(self, execution: Execution, tree: exp.Delete, parameters: pa.Table) -> None:
        allow_only(tree, "DELETE", "this", "using", "where", "with_")
        tree, runs = bind_runs(tree, parameters)
        self.table = resolve_row_target(execution, tree.this)
        where = tree.args.get("where")
        if tree.args.get("using"):
            _check_unambiguous(execution, tree, runs)
        # With EXISTS and not a join, a row is deleted once however many source rows match it.
        if sources := [*([runs.table] if runs else []), *(tree.args.get("using") or [])]:
            joins = [exp.Join(this=source) for source in sources[1:]]
            matches = select([exp.Literal.number(1)], sources[0], *joins)
            matches.set("where", where)
            where = exp.Where(this=exp.Exists(this=matches))
        rows = select([], tree.this)
        rows.set("where", where)
        branch = ClauseBranch(rows, [WhenClause(RowAction.DELETE)])
        self._change = RowChange(
            table_alias_name(tree.this), [branch], tree.args.get("with_"), runs.extra_tables
        )

    def evaluate(self, target: TargetTable, spools: ExitStack) -> MergeInto:
        """Work out the row actions on the target's snapshot."""
        return MergeInto(RowActionQuery(target, self._change).spool(spools))


def _check_unambiguous(execution: Execution, tree: exp.Delete, runs: ParameterRows) -> None:
    """Bind the condition as a join, which refuses an ambiguous name, as in `id = s.id`.

    In EXISTS both sides would be the source's column, and every row would match.
    """
    tree = tree.copy()
    sources = [*([runs.table] if runs else []), *tree.args["using"]]
    joined = select([exp.Literal.number(1)], tree.this, *(exp.Join(this=one) for one in sources))
    joined.set("where", tree.args.get("where"))
    joined.set("with_", tree.args.get("with_"))
    execution.result_schema(joined, runs.extra_tables)
