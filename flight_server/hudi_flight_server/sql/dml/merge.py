"""MERGE INTO.

Its WHEN clauses apply to up to three sets of rows: the join of the target with the source, the
source rows that match nothing, and the target rows that nothing matches.
"""

from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property

import pyarrow as pa
from sqlglot import exp

from hudi_flight_engine.errors import InvalidRequestError, SchemaMismatchError, UnsupportedError
from hudi_flight_engine.spi import IS_DELETED, META_COLUMNS, MergeInto, RowAction
from hudi_flight_server.sql.dml.evaluation import (
    ClauseBranch,
    RowActionQuery,
    RowChange,
    SetItem,
    WhenClause,
    bind_set_item,
    bind_set_items,
)
from hudi_flight_server.sql.dml.target import (
    TargetTable,
    resolve_row_target,
    table_alias_name,
)
from hudi_flight_server.sql.execution import Execution
from hudi_flight_server.sql.parameters import ParameterRows, bind_runs
from hudi_flight_server.sql.syntax import allow_only, column, relation, select, table_alias

_SOURCE = "hudi#source"


class MergeStatement:
    """A MERGE with its parameters bound."""

    def __init__(self, execution: Execution, tree: exp.Merge, parameters: pa.Table) -> None:
        allow_only(tree, "MERGE", "this", "using", "on", "using_cond", "whens", "with_")
        if not (tree.args.get("on") or tree.args.get("using_cond")):
            raise InvalidRequestError("syntax error: MERGE needs ON and a condition")
        self._tree, self._runs = bind_runs(tree, parameters)
        self.table = resolve_row_target(execution, self._tree.this)

    def evaluate(self, target: TargetTable, spools: ExitStack) -> MergeInto:
        """Work out the row actions on the target's snapshot."""
        change = _MergeTranslator(target, self._tree.copy(), self._runs).translate()
        return MergeInto(RowActionQuery(target, change).spool(spools))


class _MergeTranslator:
    """Turns a MERGE into a `RowChange`. It alters the tree, so is given a copy."""

    def __init__(self, target: TargetTable, tree: exp.Merge, runs: ParameterRows) -> None:
        self._target = target
        self._tree = tree
        self._runs = runs
        self._alias = table_alias_name(tree.this)
        self._with_clause: exp.With | None = tree.args.get("with_")
        self._source: exp.Expr = tree.args["using"]
        is_table = isinstance(self._source, exp.Table) and self._source.name
        self._source_alias = (
            table_alias_name(tree.args["using"]) if is_table else self._source.alias
        ) or _SOURCE
        if runs or not is_table:
            self._materialize_source()

    def translate(self) -> RowChange:
        matched: list[WhenClause] = []
        unmatched: list[WhenClause] = []
        unmatched_by_source: list[WhenClause] = []
        for when in self._tree.args["whens"].expressions:
            if when.args["matched"]:
                matched.append(self._translate_when(when, inserts=False))
            elif when.args.get("source"):
                unmatched_by_source.append(self._translate_when(when, inserts=False))
            else:
                unmatched.append(self._translate_when(when, inserts=True))
        if unmatched_by_source and self._runs:
            raise UnsupportedError(
                "NOT MATCHED BY SOURCE cannot take several rows of parameters; "
                "write the rows as one source"
            )
        if matched and self._runs:
            # A match that takes no clause might have taken one after an earlier run, so it counts.
            matched = [replace(one, action=one.action or RowAction.KEEP) for one in matched]
            matched.append(WhenClause(RowAction.KEEP))
        source, target = self._source, self._tree.this
        branches = [
            ClauseBranch(self._join(target, source), matched, may_repeat=True),
            ClauseBranch(self._join(source, target, "ANTI"), unmatched),
            ClauseBranch(self._join(target, source, "ANTI"), unmatched_by_source),
        ]
        if not (branches := [branch for branch in branches if branch.clauses]):
            raise InvalidRequestError("syntax error: MERGE needs a WHEN clause")
        return RowChange(self._alias, branches, self._with_clause, self._runs.extra_tables)

    def _materialize_source(self) -> None:
        """Evaluate the source once, so that all branches see the same rows, even random ones."""
        rows = select([exp.Star()], self._source)
        if self._runs:
            each = exp.Lateral(this=exp.Subquery(this=rows))
            rows = select([exp.Star()], self._runs.table, exp.Join(this=each))
        self._with_clause = self._with_clause or exp.With(expressions=[])
        source = exp.CTE(this=rows, alias=table_alias(_SOURCE), materialized=True)
        self._with_clause.append("expressions", source)
        self._source = relation(_SOURCE, self._source_alias)

    def _join(self, left: exp.Expr, right: exp.Expr, kind: str | None = None) -> exp.Select:
        on, using = self._tree.args.get("on"), self._tree.args.get("using_cond") or []
        join = exp.Join(
            this=right.copy(), kind=kind, on=on and on.copy(), using=[one.copy() for one in using]
        )
        return select([], left.copy(), join)

    def _translate_when(self, when: exp.When, *, inserts: bool) -> WhenClause:
        then, condition = when.args.get("then"), when.args.get("condition")
        is_by_source = bool(when.args.get("source"))
        if isinstance(then, exp.Var) and then.name.upper() == "DO NOTHING":
            return WhenClause(None, (), condition)
        if inserts and isinstance(then, exp.Insert):
            allow_only(then, "MERGE's INSERT", "this", "expression")
            return WhenClause(RowAction.INSERT, self._bind_insert(then), condition)
        if not inserts and isinstance(then, exp.Var) and then.name.upper() == "DELETE":
            return WhenClause(RowAction.DELETE, (), condition)
        if not inserts and isinstance(then, exp.Update):
            allow_only(then, "MERGE's UPDATE", "expressions")
            items = then.args.get("expressions") or []
            if items and not (len(items) == 1 and isinstance(items[0], exp.Star)):
                values = bind_set_items(self._target, self._alias, items, may_add=True)
                return WhenClause(RowAction.UPDATE, values, condition)
            if not is_by_source:
                values = self._expand_star(items[0] if items else None)
                return WhenClause(RowAction.UPDATE, values, condition)
        raise InvalidRequestError(
            "WHEN MATCHED takes UPDATE or DELETE, WHEN NOT MATCHED takes INSERT, "
            "and WHEN NOT MATCHED BY SOURCE takes DELETE or an UPDATE that names its columns"
        )

    def _bind_insert(self, insert: exp.Insert) -> list[SetItem]:
        listed, row = insert.this, insert.args.get("expression")
        if not row and (not listed or isinstance(listed, exp.Star)):
            return self._expand_star(listed)
        if not row or isinstance(listed, exp.Star | exp.Var):
            raise InvalidRequestError("syntax error: MERGE's INSERT takes * or VALUES")
        names = _items(listed) if listed else list(map(column, self._target.schema.names))
        if len(names) != len(values := _items(row)):
            raise SchemaMismatchError(f"INSERT has {len(names)} columns, but {len(values)} values")
        return [
            bind_set_item(self._target, self._alias, name, value, may_add=True)
            for name, value in zip(names, values, strict=True)
        ]

    def _expand_star(self, star: exp.Expr | None) -> list[SetItem]:
        """Expand `*` to the source's columns, matched by name."""
        if star:
            allow_only(star, "* in MERGE")
        return [
            SetItem(
                self._target.resolve_path([name], may_be_new=True),
                column(name, self._source_alias),
                may_widen=True,
            )
            for name in self._source_columns
        ]

    @cached_property
    def _source_columns(self) -> list[str]:
        """The source's columns, less those that only steer the MERGE, such as a feed's `op`."""
        target = self._target
        query = select([exp.Star()], self._source.copy())
        query.set("with_", self._with_clause and self._with_clause.copy())
        names = target.execution.result_schema(query, self._runs.extra_tables).names
        clauses = filter(None, [self._tree.args.get("on"), self._tree.args["whens"]])
        used = {one.name.lower() for part in clauses for one in part.find_all(exp.Column)}

        def is_stored(name: str) -> bool:
            if target.names_in().find(name):
                return True
            may_be_added = target.adds_columns and name != IS_DELETED
            return may_be_added or name.lower() not in used

        return [
            n for n in names if n not in META_COLUMNS and not n.startswith("hudi#") and is_stored(n)
        ]


def _items(row: exp.Expr) -> list[exp.Expr]:
    return row.expressions if isinstance(row, exp.Tuple) else [row]
