"""UPDATE and DELETE."""

from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np
import pyarrow as pa
from sqlglot import exp

from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError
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

LAST_RUN = "hudi#last run"
"""The column of row actions that says which run has changed the row last."""
_UPDATED = "hudi#updated"


class UpdateStatement:
    """An UPDATE with its parameters bound."""

    def __init__(self, execution: Execution, tree: exp.Update, parameters: pa.Table) -> None:
        allow_only(tree, "UPDATE", "this", "expressions", "from_", "where", "with_")
        if not tree.expressions:
            raise InvalidRequestError("syntax error: UPDATE needs SET")
        self._tree, self._runs = bind_runs(tree, parameters)
        self.table = resolve_row_target(execution, self._tree.this)
        self.num_repeated_updates = 0
        """How often, in the last evaluation, a later run updated a row again."""

    def evaluate(self, target: TargetTable, spools: ExitStack) -> MergeInto:
        """Work out the row actions on the target's snapshot."""
        rounds = UpdateRounds(target, self._tree, self._runs)
        first = rounds.build_first().spool(spools)
        if not self._runs:
            return MergeInto(first)
        memory = target.execution.tables.session.runtime.memory
        schema = first.schema.remove(first.schema.get_field_index(LAST_RUN))
        final = spools.enter_context(Spool(schema, memory))
        for rows in read_in_steps(first, memory.step_bytes // 2):
            for finished in rounds.finish(rows):
                final.add(finished)
        self.num_repeated_updates = rounds.num_repeated_updates
        return MergeInto(final)


class UpdateRounds:
    """The queries of an UPDATE.

    With many rows of parameters, each run sees in a row what the earlier runs left there. So the
    statement is evaluated in rounds, in each of which a row takes the next run that matches it.
    """

    def __init__(self, target: TargetTable, tree: exp.Update, runs: ParameterRows) -> None:
        self._target = target
        self._tree = tree
        self._runs = runs
        self._alias = table_alias_name(tree.this)
        self.num_repeated_updates = 0

    def build_first(self) -> RowActionQuery:
        """Build the query over the stored rows, which is the only one if there is one run."""
        return self._build_round(self._tree.this, {})

    def finish(self, rows: pa.Table) -> Iterator[pa.Table]:
        """Give each row action to the next run that matches it, and yield it once none does."""
        source = relation(_UPDATED, self._alias)
        while rows.num_rows:
            query = self._build_round(source, {_UPDATED: rows})
            if query.schema != rows.schema:
                raise UnsupportedError(
                    "rows of parameters that repeat a key cannot add or widen columns; "
                    "run ALTER TABLE first"
                )
            again = pa.concat_tables(
                [query.schema.empty_table(), *query.row_actions(distinct=True)]
            )
            ids, ids_again = row_ids(rows), row_ids(again)
            yield filter_rows(rows, positions_in(ids, ids_again) < 0).drop_columns(LAST_RUN)
            self.num_repeated_updates += len(again)
            # A row that is new, or has moved, stays so.
            earlier = rows[ACTION].to_numpy()[positions_in(ids_again, ids)]
            actions = np.maximum(earlier, again[ACTION].to_numpy())
            rows = with_column(again, ACTION, pa.array(actions, pa.int8()))

    def _build_round(self, table: exp.Expr, updated: ExtraTables) -> RowActionQuery:
        """Build one round's query, over the stored rows or over those `updated` so far."""
        tree = self._tree.copy()
        if updated:
            _drop_schema_qualifiers(tree)
        sources = [self._runs.table] if self._runs else []
        sources += [tree.args["from_"].this] if tree.args.get("from_") else []
        rows = select([], table.copy(), *(exp.Join(this=source) for source in sources))
        rows.set("where", tree.args.get("where"))
        if updated:
            rows.where(exp.GT(this=column(RUN), expression=column(LAST_RUN)), copy=False)
        if self._runs:
            identity = [stored_column(name, self._alias) for name in ROW_IDENTITY]
            rows.set("qualify", is_first_run(identity))
        values = bind_set_items(self._target, self._alias, tree.expressions, may_add=False)
        clauses = [WhenClause(RowAction.UPDATE, values)]
        change = RowChange(
            self._alias,
            [ClauseBranch(rows, clauses, may_repeat=bool(tree.args.get("from_")))],
            tree.args.get("with_"),
            {**self._runs.extra_tables, **updated},
            {LAST_RUN: column(RUN)} if self._runs else {},
        )
        return RowActionQuery(self._target, change)


def _drop_schema_qualifiers(tree: exp.Update) -> None:
    """Turn `sales.trips.id` into `trips.id`, since the updated rows go by that name alone."""
    name = tree.this.db.lower(), tree.this.name.lower()
    for reference in tree.find_all(exp.Column):
        if reference.db and (reference.db.lower(), reference.table.lower()) == name:
            reference.set("db", None)
            reference.set("catalog", None)


def is_first_run(identity: list[exp.Expr]) -> exp.Qualify:
    """Build the clause that leaves each row only with the earliest run that matches it."""
    earliest = exp.Window(
        this=exp.Anonymous(this="min", expressions=[column(RUN)]), partition_by=identity
    )
    return exp.Qualify(this=exp.EQ(this=column(RUN), expression=earliest))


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
