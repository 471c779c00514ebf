"""INSERT and INSERT OVERWRITE. In a table with a key, a plain INSERT is an upsert."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace

import pyarrow as pa
from sqlglot import exp

from hudi_flight_engine.errors import InvalidRequestError, SchemaMismatchError, UnsupportedError
from hudi_flight_engine.spi import (
    IS_DELETED,
    META_COLUMNS,
    MergeInto,
    Spool,
    StaticOverwrite,
    WriteRows,
)
from hudi_flight_server.sql.dml.on_conflict import (
    ConflictResolver,
    can_conflict,
    check_conflict_clause,
)
from hudi_flight_server.sql.dml.target import (
    TargetTable,
    ValueType,
    cast_for_column,
    resolve_target,
    type_at_path,
)
from hudi_flight_server.sql.execution import Execution
from hudi_flight_server.sql.parameters import RUN, ParameterRows, bind_runs
from hudi_flight_server.sql.syntax import (
    aliased,
    allow_only,
    column,
    is_default,
    select,
    table_alias,
    to_literal,
    union_all,
)
from hudi_flight_server.sql.tables import StatementTables

_ROWS, _TUPLE = "hudi#rows", "hudi#tuple"
_CLAUSES = ("this", "expression", "overwrite", "by_name", "partition", "default", "with_")


class InsertStatement:
    """An INSERT with its parameters bound."""

    def __init__(self, execution: Execution, tree: exp.Insert, parameters: pa.Table) -> None:
        allow_only(tree, "INSERT", *_CLAUSES, "alternative", "conflict")
        self._has_conflict_clause = check_conflict_clause(tree)
        if isinstance(tree.expression, exp.Query | exp.Values) == bool(tree.args.get("default")):
            raise InvalidRequestError("syntax error: INSERT needs VALUES or a query")
        if parameters.num_rows > 1 and any(i.find(exp.Placeholder) for i in _partition_items(tree)):
            raise UnsupportedError(
                "PARTITION cannot take a parameter with several rows of parameters; "
                "give the value among the columns"
            )
        self._tree, self._runs = bind_runs(tree, parameters)
        self.table = resolve_target(execution, _reference(self._tree), "partition")
        self.is_overwrite = bool(tree.args.get("overwrite"))

    def depends_on_table(self, execution: Execution) -> bool:
        """Whether it needs a transaction: it reads its table, or empties partitions by name."""
        if self._is_static_overwrite() or self._has_conflict_clause:
            return True
        if all(one is _reference(self._tree) for one in self._tree.find_all(exp.Table)):
            return False
        query = self._query(TargetTable(execution, self.table)).build()
        probe = replace(execution, tables=StatementTables(execution.tables.session))
        probe.result_schema(query, self._runs.extra_tables)
        return probe.tables.has_read(self.table)

    def evaluate(
        self, target: TargetTable, spools: ExitStack
    ) -> WriteRows | StaticOverwrite | MergeInto:
        """Work out the rows on the target's snapshot."""
        query = self._query(target)
        if self._has_conflict_clause and can_conflict(target, self._tree):
            with query.spool(with_runs=True) as proposed:
                resolver = ConflictResolver(target, self._tree.copy(), self._runs, query.given)
                return resolver.evaluate(proposed, spools)
        if not self._is_static_overwrite():
            return WriteRows(self.operation(target), spools.enter_context(query.spool()))
        partition = query.evaluate_partition()
        return StaticOverwrite(spools.enter_context(query.spool()), partition)

    def spool_rows(self, target: TargetTable) -> Spool:
        """Work out the rows of an INSERT that does not depend on its table."""
        return self._query(target).spool()

    def operation(self, target: TargetTable) -> str:
        """The name of the engine's operation, and of the `Table` method, that writes the rows."""
        if self.is_overwrite:
            return "overwrite" if target.config.partition_by else "overwrite_table"
        return "upsert" if target.config.key else "append"

    def _query(self, target: TargetTable) -> _InsertQuery:
        return _InsertQuery(target, self._tree.copy(), self._runs)

    def _is_static_overwrite(self) -> bool:
        """Whether it names the partitions to replace, and does not leave that to the rows."""
        items = _partition_items(self._tree)
        return bool(self.is_overwrite and items) and all(isinstance(i, exp.EQ) for i in items)


class _InsertQuery:
    """The query for the rows of an INSERT. It alters the tree, so is given a copy."""

    def __init__(self, target: TargetTable, tree: exp.Insert, runs: ParameterRows) -> None:
        self._target = target
        self._tree = tree
        self._runs = runs
        self._constants = self._partition_values()
        if tree.args.get("default"):
            listed = tree.this.expressions if isinstance(tree.this, exp.Schema) else None
            width = len(listed or set(target.schema.names) - self._constants.keys())
            row = exp.Tuple(expressions=[exp.var("DEFAULT") for _ in range(width)])
            tree.set("expression", exp.Values(expressions=[row]))
        self.given: list[str] = []
        """The columns that the statement has values for, once the query is built."""

    def spool(self, *, with_runs: bool = False) -> Spool:
        """Run the query. `with_runs` adds the column RUN, if there are many rows of parameters."""
        query = self.build()
        if with_runs and self._runs:
            query.append("expressions", column(RUN))
        return self._target.execution.spool(query, self._runs.extra_tables)

    def evaluate_partition(self) -> pa.Table:
        """Evaluate the values of PARTITION once, so that the rows go to the one that is emptied."""
        values = exp.Select(expressions=[aliased(v, name) for name, v in self._constants.items()])
        partition = pa.Table.from_batches(list(self._target.execution.batches(values)))
        if partition.num_rows != 1:
            raise InvalidRequestError("PARTITION takes one value for each column")
        self._constants = {name: to_literal(partition[name][0]) for name in self._constants}
        return partition

    def build(self) -> exp.Expr:
        """Build the query, whose result has the table's names and types."""
        source = self._tree.expression
        is_literal = isinstance(source, exp.Values)
        sample = None
        if is_literal and self._cast_cells(source):  # then the first row shows the types of all
            first_row = exp.Values(expressions=[source.expressions[0].copy()])
            sample = self._select_in_order(first_row).copy()
        query = self._select_in_order(source)
        selected = self._target.execution.result_schema(sample or query, self._runs.extra_tables)
        if self._runs:
            selected = selected.remove(len(selected) - 1)
        names = self._target_columns(selected.names)
        self.given = [*names, *self._constants]
        value_types = [
            ValueType((name,), type, may_widen=not is_literal)
            for name, type in zip(names, selected.types, strict=True)
        ]
        schema = self._target.reconcile(value_types).arrow
        # By position, since a query may repeat a name.
        places = [f"hudi#{number}" for number in range(len(names))]
        values = {
            name: cast_for_column(column(place), value_type.type, schema, value_type.path)
            for name, place, value_type in zip(names, places, value_types, strict=True)
        }
        values |= self._target.defaults_beside(self.given)
        rows = exp.Subquery(this=query, alias=table_alias(_ROWS, places))
        return select(
            [aliased(one, name) for name, one in (values | self._constants).items()], rows
        )

    def _select_in_order(self, source: exp.Expr) -> exp.Select:
        """Select the rows of all the runs, in order, since the later of two with one key wins.

        If there are many runs, the last column is RUN.
        """
        everything = exp.Column(this=exp.Star(), table=table_alias(_ROWS).this)
        with_clause = self._tree.args.get("with_")
        if self._runs and isinstance(source, exp.Values) and not with_clause:
            return self._select_tuples_in_order(source)
        is_values = isinstance(source, exp.Values)
        query = select([exp.Star()], source if is_values else exp.Subquery(this=source))
        query.set("with_", with_clause)
        if not self._runs:
            return query
        each = exp.Lateral(this=exp.Subquery(this=query), alias=table_alias(_ROWS))
        rows = select([everything, column(RUN)], self._runs.table, exp.Join(this=each))
        return rows.order_by(column(RUN))

    def _select_tuples_in_order(self, values: exp.Values) -> exp.Select:
        names = [f"hudi#{number}" for number in range(len(values.expressions[0].expressions))]
        selects = []
        for number, row in enumerate(values.expressions):
            cells = map(aliased, row.expressions, names)
            order = [column(RUN), aliased(exp.Literal.number(number), _TUPLE)]
            selects.append(select([*cells, *order], self._runs.table))
        query = select(map(column, [*names, RUN]), exp.Subquery(this=union_all(selects)))
        return query.order_by(column(RUN), column(_TUPLE), copy=False)

    def _cast_cells(self, values: exp.Values) -> bool:
        """Cast each cell, or DuckDB would give its column one type that may not suit them all.

        Returns whether every cell has its column's type now.
        """
        if self._tree.args.get("by_name"):
            raise InvalidRequestError("BY NAME needs a query; give VALUES a list of columns")
        width = len(values.expressions[0].expressions)
        names = self._target_columns([""] * width)
        for row in values.expressions:
            if len(row.expressions) != width:
                raise InvalidRequestError("the rows of VALUES must all have the same length")
            cells = [
                self._target.default((name,)) if is_default(cell) else cell
                for cell, name in zip(row.expressions, names, strict=True)
            ]
            row.set("expressions", list(map(self._cast_cell, cells, names)))
        return all(map(self._is_flat, names))

    def _target_columns(self, selected: list[str]) -> list[str]:
        """Return the table's columns that the query's columns go to, in order."""
        target, tree = self._target, self._tree
        if isinstance(tree.this, exp.Schema):
            if tree.args.get("by_name"):
                raise InvalidRequestError("BY NAME does not go with a list of columns")
            names = [one.name for one in tree.this.expressions]
        elif tree.args.get("by_name"):
            names = selected
        else:
            names = [name for name in target.schema.names if name not in self._constants]
        if len(names) != len(selected):
            raise SchemaMismatchError(
                f'INSERT into "{target.name}" needs {len(names)} columns, '
                f"but {len(selected)} are given"
            )
        names = [
            name
            if name in (*META_COLUMNS, IS_DELETED)
            else target.resolve_path([name], may_be_new=True)[0]
            for name in names
        ]
        given = set(self._constants)
        for name in names:
            if name in given:
                raise InvalidRequestError(f'the column "{name}" is given twice')
            given.add(name)
        return names

    def _partition_values(self) -> dict[str, exp.Expr]:
        """Return the values that PARTITION (name = value, ...) fixes."""
        values = {}
        for item in _partition_items(self._tree):
            given = item.this.name if isinstance(item, exp.EQ) else item.name
            if (name := self._target.resolve_partition_column(given)) in values:
                raise InvalidRequestError(f'the column "{name}" is given twice')
            if isinstance(item, exp.EQ):
                values[name] = self._cast_cell(item.expression, name)
        return values

    def _cast_cell(self, value: exp.Expr, name: str) -> exp.Expr:
        """Cast a value for a column. A nested one waits until its fields have been checked."""
        if not self._is_flat(name):
            return value
        type = pa.string() if value.is_string else None
        return cast_for_column(value, type, self._target.schema, (name,))

    def _is_flat(self, name: str) -> bool:
        """Whether the table has the column, and it is neither nested nor untyped."""
        to = type_at_path(self._target.schema, (name,))
        return to is not None and not (pa.types.is_nested(to) or self._target.is_untyped(name))


def _reference(tree: exp.Insert) -> exp.Expr:
    reference: exp.Expr = tree.this.this if isinstance(tree.this, exp.Schema) else tree.this
    return reference


def _partition_items(tree: exp.Insert) -> list[exp.Expr]:
    clause = tree.args.get("partition") or _reference(tree).args.get("partition")
    return clause.expressions if clause else []
