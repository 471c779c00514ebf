"""INSERT and INSERT OVERWRITE."""

from contextlib import ExitStack
from dataclasses import replace

import pyarrow as pa
from sqlglot import exp

from hudi_flight_engine.errors import InvalidRequestError, SchemaMismatchError, UnsupportedError
from hudi_flight_engine.spi import (
    IS_DELETED,
    META_COLUMNS,
    Spool,
    StaticOverwrite,
    Write,
    WriteRows,
)
from hudi_flight_server.sql.dml.target import (
    Offer,
    TargetTable,
    assigned,
    spelling,
    table_name,
    type_at_path,
    write_derived,
)
from hudi_flight_server.sql.dml.trees import (
    RUN,
    ParameterRows,
    allow_only,
    column,
    is_default,
    named,
    select,
    table_alias,
    union_all,
    with_parameters,
)
from hudi_flight_server.sql.execution import Execution, RowsChanged
from hudi_flight_server.sql.syntax import to_literal
from hudi_flight_server.sql.tables import StatementTables

_ROWS, _TUPLE = "hudi#rows", "hudi#tuple"
_CLAUSES = ("this", "expression", "overwrite", "by_name", "partition", "alternative", "with_")


def insert(execution: Execution, tree: exp.Insert, parameters: pa.Table) -> RowsChanged:
    allow_only(tree, "INSERT", *_CLAUSES)
    if (alternative := tree.text("alternative").upper()) not in ("", "REPLACE"):
        raise UnsupportedError(f"INSERT OR {alternative}; use MERGE INTO")
    if not isinstance(tree.expression, exp.Query | exp.Values):
        raise InvalidRequestError("syntax error: INSERT needs VALUES or a query")
    if parameters.num_rows > 1 and any(i.find(exp.Placeholder) for i in _partition_items(tree)):
        raise UnsupportedError("a parameter in PARTITION with several rows of parameters")
    tree, runs = with_parameters(tree, parameters)
    name = table_name(execution, _reference(tree), "partition")

    def derive(destination: TargetTable, resources: ExitStack) -> Write:
        return _Insert(destination, tree.copy(), runs).write(resources)

    if _is_static_overwrite(tree) or _reads_table(execution, tree, runs, name):
        result = write_derived(execution, name, derive)
    else:  # it need not hold other writes up, and may share their commit
        destination = TargetTable(execution, name)
        with _Insert(destination, tree.copy(), runs).rows() as rows:
            execution.cancellation.check()
            with execution.tables.changing(name) as table:
                write, request = getattr(table, _operation(destination, tree)), execution.request
                result = write(rows, request_id=request.id, fingerprint=request.fingerprint)
    return RowsChanged.from_result(
        result, result.num_inserts if tree.args.get("overwrite") else None
    )


def _reference(tree: exp.Insert) -> exp.Expr:
    reference: exp.Expr = tree.this.this if isinstance(tree.this, exp.Schema) else tree.this
    return reference


def _partition_items(tree: exp.Insert) -> list[exp.Expr]:
    clause = tree.args.get("partition") or _reference(tree).args.get("partition")
    return clause.expressions if clause else []


def _is_static_overwrite(tree: exp.Insert) -> bool:
    """Whether the statement names the partitions to replace, and does not leave it to the rows."""
    items = _partition_items(tree)
    return bool(tree.args.get("overwrite") and items) and all(isinstance(i, exp.EQ) for i in items)


def _operation(destination: TargetTable, tree: exp.Insert) -> str:
    if tree.args.get("overwrite"):
        return "overwrite" if destination.config.partition_by else "overwrite_table"
    return "upsert" if destination.config.key else "append"


def _reads_table(execution: Execution, tree: exp.Insert, runs: ParameterRows, name: str) -> bool:
    if all(one is _reference(tree) for one in tree.find_all(exp.Table)):
        return False
    fresh = replace(execution, tables=StatementTables(execution.tables.session))
    rows = _Insert(TargetTable(execution, name), tree.copy(), runs)
    fresh.result_schema(rows.query(), runs.given)
    return fresh.tables.has_read(name)


class _Insert:
    def __init__(self, destination: TargetTable, tree: exp.Insert, runs: ParameterRows) -> None:
        self._destination = destination
        self._tree = tree
        self._runs = runs
        self._constants = self._partition_values()

    def write(self, resources: ExitStack) -> Write:
        if not _is_static_overwrite(self._tree):
            operation = _operation(self._destination, self._tree)
            return WriteRows(operation, resources.enter_context(self.rows()))
        # Computed once, so that the rows go to the very partition that is emptied.
        values = exp.Select(expressions=[named(v, name) for name, v in self._constants.items()])
        partition = pa.Table.from_batches(list(self._destination.execution.batches(values)))
        if partition.num_rows != 1:
            raise InvalidRequestError("PARTITION takes one value for each column")
        self._constants = {name: to_literal(partition[name][0]) for name in self._constants}
        return StaticOverwrite(resources.enter_context(self.rows()), partition)

    def rows(self) -> Spool:
        return self._destination.execution.spool(self.query(), self._runs.given)

    def query(self) -> exp.Expr:
        """The rows, with the table's names and types."""
        source = self._tree.expression
        is_literal = isinstance(source, exp.Values)
        sample = None
        if is_literal and self._cast_cells(source):  # then the first row shows the types of all
            sample = self._in_order(exp.Values(expressions=[source.expressions[0].copy()])).copy()
        query = self._in_order(source)
        offered = self._destination.execution.result_schema(sample or query, self._runs.given)
        names = self._names(offered.names)
        offers = [
            Offer((name,), type, may_widen=not is_literal)
            for name, type in zip(names, offered.types, strict=True)
        ]
        schema = self._destination.fitted(offers).arrow
        # By position, since a query may repeat a name.
        places = [f"hudi#{number}" for number in range(len(names))]
        values = {
            name: assigned(column(place), offer.type, schema, offer.path)
            for name, place, offer in zip(names, places, offers, strict=True)
        }
        rows = exp.Subquery(this=query, alias=table_alias(_ROWS, places))
        return select([named(one, name) for name, one in (values | self._constants).items()], rows)

    def _in_order(self, source: exp.Expr) -> exp.Select:
        """For all the runs. Their order counts, since the later of two rows wins."""
        everything = exp.Column(this=exp.Star(), table=table_alias(_ROWS).this)
        common = self._tree.args.get("with_")
        if self._runs and isinstance(source, exp.Values) and not common:
            return self._tuples_in_order(source)
        is_values = isinstance(source, exp.Values)
        query = select([exp.Star()], source if is_values else exp.Subquery(this=source))
        query.set("with_", common)
        if not self._runs:
            return query
        each = exp.Lateral(this=exp.Subquery(this=query), alias=table_alias(_ROWS))
        return select([everything], self._runs.table, exp.Join(this=each)).order_by(column(RUN))

    def _tuples_in_order(self, values: exp.Values) -> exp.Select:
        names = [f"hudi#{number}" for number in range(len(values.expressions[0].expressions))]
        selects = []
        for number, row in enumerate(values.expressions):
            cells = map(named, row.expressions, names)
            order = [column(RUN), named(exp.Literal.number(number), _TUPLE)]
            selects.append(select([*cells, *order], self._runs.table))
        query = select(map(column, names), exp.Subquery(this=union_all(selects)))
        return query.order_by(column(RUN), column(_TUPLE), copy=False)

    def _cast_cells(self, values: exp.Values) -> bool:
        """Or DuckDB would give a column one type, which need not suit all its cells.

        Returns whether every cell has its column's type now.
        """
        if self._tree.args.get("by_name"):
            raise InvalidRequestError("BY NAME needs a query; give VALUES a list of columns")
        width = len(values.expressions[0].expressions)
        names = self._names([""] * width)
        for row in values.expressions:
            if len(row.expressions) != width:
                raise InvalidRequestError("the rows of VALUES must all have the same length")
            cells = [exp.null() if is_default(cell) else cell for cell in row.expressions]
            row.set("expressions", list(map(self._cell, cells, names)))
        return all(map(self._is_flat, names))

    def _names(self, offered: list[str]) -> list[str]:
        """The columns that the offered ones go to."""
        destination, tree = self._destination, self._tree
        if isinstance(tree.this, exp.Schema):
            if tree.args.get("by_name"):
                raise InvalidRequestError("BY NAME does not go with a list of columns")
            names = [one.name for one in tree.this.expressions]
        elif tree.args.get("by_name"):
            names = offered
        else:
            names = [name for name in destination.schema.names if name not in self._constants]
        if len(names) != len(offered):
            raise SchemaMismatchError(
                f'INSERT into "{destination.name}" needs {len(names)} columns, '
                f"but {len(offered)} are given"
            )
        names = [
            name
            if name in (*META_COLUMNS, IS_DELETED)
            else destination.path_of([name], may_be_new=True)[0]
            for name in names
        ]
        for number, name in enumerate(names):
            if name in names[:number] or name in self._constants:
                raise InvalidRequestError(f'the column "{name}" is given twice')
        return names

    def _partition_values(self) -> dict[str, exp.Expr]:
        """Those that PARTITION (name = value, ...) fixes."""
        values = {}
        for item in _partition_items(self._tree):
            given = item.this.name if isinstance(item, exp.EQ) else item.name
            if (name := spelling(given, self._destination.config.partition_by)) is None:
                raise InvalidRequestError(f'"{given}" is not a partition column')
            if name in values:
                raise InvalidRequestError(f'the column "{name}" is given twice')
            if isinstance(item, exp.EQ):
                values[name] = self._cell(item.expression, name)
        return values

    def _cell(self, value: exp.Expr, name: str) -> exp.Expr:
        """A nested value waits until its fields have been checked."""
        if not self._is_flat(name):
            return value
        type = pa.string() if value.is_string else None
        return assigned(value, type, self._destination.schema, (name,))

    def _is_flat(self, name: str) -> bool:
        """Whether the table has the column, and it is not nested."""
        to = type_at_path(self._destination.schema, (name,))
        return to is not None and not pa.types.is_nested(to)
