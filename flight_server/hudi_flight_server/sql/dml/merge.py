"""MERGE INTO."""

from contextlib import ExitStack
from functools import cached_property

import pyarrow as pa
from sqlglot import exp

from hudi_flight_engine.errors import InvalidRequestError, SchemaMismatchError, UnsupportedError
from hudi_flight_engine.spi import IS_DELETED, META_COLUMNS, RowAction, Spool
from hudi_flight_server.sql.dml.evaluation import (
    Branch,
    Clause,
    Evaluation,
    RowChange,
    SetItem,
    alias_of,
    assignment,
    assignments,
    changed_table,
    revise,
)
from hudi_flight_server.sql.dml.target import TargetTable, spelling
from hudi_flight_server.sql.dml.trees import (
    ParameterRows,
    allow_only,
    column,
    relation,
    select,
    table_alias,
    with_parameters,
)
from hudi_flight_server.sql.execution import Execution, RowsChanged

_SOURCE = "hudi#source"


def merge(execution: Execution, tree: exp.Merge, parameters: pa.Table) -> RowsChanged:
    allow_only(tree, "MERGE", "this", "using", "on", "using_cond", "whens", "with_")
    if not (tree.args.get("on") or tree.args.get("using_cond")):
        raise InvalidRequestError("syntax error: MERGE needs ON and a condition")
    tree, runs = with_parameters(tree, parameters)

    def evaluate(destination: TargetTable, resources: ExitStack) -> Spool:
        change = _Merge(destination, tree.copy(), runs).change()
        return Evaluation(destination, change).spool(resources)

    return revise(execution, changed_table(execution, tree.this), evaluate)


class _Merge:
    def __init__(self, destination: TargetTable, tree: exp.Merge, runs: ParameterRows) -> None:
        self._destination = destination
        self._tree = tree
        self._runs = runs
        self._alias = alias_of(tree.this)
        self._common: exp.With | None = tree.args.get("with_")
        self._source: exp.Expr = tree.args["using"]
        is_table = isinstance(self._source, exp.Table) and self._source.name
        self._source_alias = (
            alias_of(tree.args["using"]) if is_table else self._source.alias
        ) or _SOURCE
        if runs or not is_table:
            self._materialize_source()

    def change(self) -> RowChange:
        matched, new, left = list[Clause](), list[Clause](), list[Clause]()
        for when in self._tree.args["whens"].expressions:
            kind = matched if when.args["matched"] else left if when.args.get("source") else new
            kind.append(self._clause(when, inserts=kind is new))
        if left and self._runs:
            raise UnsupportedError("NOT MATCHED BY SOURCE with several rows of parameters")
        source, target = self._source, self._tree.this
        branches = [
            # A match that takes no clause still counts, if its row has another.
            Branch(self._join(target, source), matched and [*matched, Clause(RowAction.KEEP)]),
            Branch(self._join(source, target, "ANTI"), new),
            Branch(self._join(target, source, "ANTI"), left),
        ]
        if not (branches := [branch for branch in branches if branch.clauses]):
            raise InvalidRequestError("syntax error: MERGE needs a WHEN clause")
        return RowChange(self._alias, branches, self._common, self._runs.given)

    def _materialize_source(self) -> None:
        """Every branch must see the same rows, even if they are picked at random."""
        rows = select([exp.Star()], self._source)
        if self._runs:
            each = exp.Lateral(this=exp.Subquery(this=rows))
            rows = select([exp.Star()], self._runs.table, exp.Join(this=each))
        self._common = self._common or exp.With(expressions=[])
        common = exp.CTE(this=rows, alias=table_alias(_SOURCE), materialized=True)
        self._common.append("expressions", common)
        self._source = relation(_SOURCE, self._source_alias)

    def _join(self, left: exp.Expr, right: exp.Expr, kind: str | None = None) -> exp.Select:
        on, using = self._tree.args.get("on"), self._tree.args.get("using_cond") or []
        join = exp.Join(
            this=right.copy(), kind=kind, on=on and on.copy(), using=[one.copy() for one in using]
        )
        return select([], left.copy(), join)

    def _clause(self, when: exp.When, *, inserts: bool) -> Clause:
        then, condition = when.args.get("then"), when.args.get("condition")
        is_by_source = bool(when.args.get("source"))
        if isinstance(then, exp.Var) and then.name.upper() == "DO NOTHING":
            return Clause(None if inserts else RowAction.KEEP, (), condition)
        if inserts and isinstance(then, exp.Insert):
            allow_only(then, "MERGE's INSERT", "this", "expression")
            return Clause(RowAction.INSERT, self._inserted(then), condition)
        if not inserts and isinstance(then, exp.Var) and then.name.upper() == "DELETE":
            return Clause(RowAction.DELETE, (), condition)
        if not inserts and isinstance(then, exp.Update):
            allow_only(then, "MERGE's UPDATE", "expressions")
            items = then.args.get("expressions") or []
            if items and not (len(items) == 1 and isinstance(items[0], exp.Star)):
                values = assignments(self._destination, self._alias, items, may_add=True)
                return Clause(RowAction.UPDATE, values, condition)
            if not is_by_source:
                return Clause(RowAction.UPDATE, self._star(items[0] if items else None), condition)
        raise InvalidRequestError(
            "WHEN MATCHED takes UPDATE or DELETE, WHEN NOT MATCHED takes INSERT, "
            "and WHEN NOT MATCHED BY SOURCE takes DELETE or an UPDATE that names its columns"
        )

    def _inserted(self, insert: exp.Insert) -> list[SetItem]:
        listed, row = insert.this, insert.args.get("expression")
        if not row and (not listed or isinstance(listed, exp.Star)):
            return self._star(listed)
        if not row or isinstance(listed, exp.Star | exp.Var):
            raise InvalidRequestError("syntax error: MERGE's INSERT takes * or VALUES")
        names = _items(listed) if listed else list(map(column, self._destination.schema.names))
        if len(names) != len(values := _items(row)):
            raise SchemaMismatchError(f"INSERT has {len(names)} columns, but {len(values)} values")
        return [
            assignment(self._destination, self._alias, name, value, may_add=True)
            for name, value in zip(names, values, strict=True)
        ]

    def _star(self, star: exp.Expr | None) -> list[SetItem]:
        """The source's columns, by name."""
        if star:
            allow_only(star, "* in MERGE")
        return [
            SetItem(
                self._destination.path_of([name], may_be_new=True),
                column(name, self._source_alias),
                may_widen=True,
            )
            for name in self._source_columns
        ]

    @cached_property
    def _source_columns(self) -> list[str]:
        """Less those that only steer the statement, such as the `op` of a change feed."""
        destination = self._destination
        query = select([exp.Star()], self._source.copy())
        query.set("with_", self._common and self._common.copy())
        names = destination.execution.result_schema(query, self._runs.given).names
        clauses = filter(None, [self._tree.args.get("on"), self._tree.args["whens"]])
        used = {one.name.lower() for part in clauses for one in part.find_all(exp.Column)}

        def is_stored(name: str) -> bool:
            if spelling(name, destination.schema.names):
                return True
            may_be_added = destination.grows and name != IS_DELETED
            return may_be_added or name.lower() not in used

        return [
            n for n in names if n not in META_COLUMNS and not n.startswith("hudi#") and is_stored(n)
        ]


def _items(row: exp.Expr) -> list[exp.Expr]:
    return row.expressions if isinstance(row, exp.Tuple) else [row]
