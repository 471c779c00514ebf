"""The values of a prepared statement: a column for each parameter, and a row for each run."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa
from sqlglot import exp

from hudi_flight_engine.errors import InvalidRequestError, NotFoundError, UnsupportedError
from hudi_flight_engine.spi import META_COLUMNS, TableSchema, cast_losslessly, replace_infinities
from hudi_flight_server.sql.execution import Execution
from hudi_flight_server.sql.resolver import is_cte_reference
from hudi_flight_server.sql.syntax import to_literal, to_sql_type
from hudi_flight_server.sql.tables import TableRead, to_table_name

NO_PARAMETERS = pa.table({})


def count_parameters(tree: exp.Expr) -> int:
    return len({one.name for one in tree.find_all(exp.Placeholder)})


def parameter_index(parameter: exp.Placeholder) -> int:
    return int(parameter.name) - 1


def check_parameters(tree: exp.Expr, parameters: pa.Table) -> None:
    wanted, given = count_parameters(tree), parameters.num_columns
    if wanted != given:
        raise InvalidRequestError(f"the statement has {wanted} parameters, but {given} were bound")


def normalize_parameters(parameters: pa.Table) -> pa.Table:
    """With infinities as a table stores them, and no nanoseconds, which DuckDB would cut off."""
    columns = []
    for number, values in enumerate(parameters.columns, 1):
        if "[ns" in str(values.type):
            stored = TableSchema.from_arrow(pa.schema({"value": values.type}), "parameters")
            columns.append(cast_losslessly(values, stored.arrow.types[0], f"${number}"))
        else:
            columns.append(
                pa.chunked_array(list(map(replace_infinities, values.chunks)), values.type)
            )
    return pa.table(columns, parameters.column_names) if columns else parameters


def bind_parameters(tree: exp.Expr, parameters: pa.Table) -> exp.Expr:
    """A copy with the values of the only row in it. `parameters.slice(n, 1)` picks a row."""
    if parameters.num_columns and parameters.num_rows != 1:
        raise InvalidRequestError(
            f"this statement takes one row of parameters, not {parameters.num_rows}"
        )

    bound = tree.copy()
    for parameter in list(bound.find_all(exp.Placeholder)):
        value = parameters.column(parameter_index(parameter))[0]
        comparison = _equals_any(parameter)
        if comparison and isinstance(value, pa.ListScalar) and value.values:
            # DuckDB offers IN to a scan, but makes a join of ANY.
            members = list(map(_member, value.values))
            comparison.replace(exp.Paren(this=exp.In(this=comparison.this, expressions=members)))
        elif isinstance(parameter.parent, exp.In) and parameter.arg_key == "expressions":
            parameter.replace(_member(value))
        else:
            parameter.replace(to_literal(value))
    return bound


def _equals_any(parameter: exp.Placeholder) -> exp.EQ | None:
    """The `column = ANY(?)` that it stands in."""
    node = parameter.parent
    while isinstance(node, exp.Paren):
        node = node.parent
    if isinstance(node, exp.Any) and isinstance(node.parent, exp.EQ):
        return node.parent if isinstance(node.parent.this, exp.Column) else None
    return None


def _member(value: "pa.Scalar[Any]") -> exp.Expr:
    """A BIGINT in an IN list would have an INT column cast, which keeps it from the scan."""
    if pa.types.is_integer(value.type) and value.is_valid:
        return exp.Literal.number(value.as_py())
    return to_literal(value)


_COUNTS = (exp.Limit, exp.Offset, exp.Fetch, exp.Interval)
_TRANSPARENT = (exp.Paren, exp.Neg, exp.Alias)
_BRANCHES = ("true", "false", "ifs", "default")
"""Where IF and CASE keep their results."""
_TEXT_OPERATORS = (exp.Like, exp.ILike, exp.DPipe)
_ALIKE_ARGUMENTS = frozenset({"coalesce", "ifnull", "nullif", "greatest", "least"})
_COUNTING_FUNCTIONS = frozenset({"range", "generate_series"})
_UNKNOWABLE = (InvalidRequestError, NotFoundError, UnsupportedError)
_MOST_QUESTIONS = 64


def parameter_schema(execution: Execution, tree: exp.Expr) -> pa.Schema:
    """Text where the place says nothing. Values of any type are taken all the same."""
    types: list[pa.DataType | None] = [None] * count_parameters(tree)
    places = _Places(execution, tree)
    for parameter in tree.find_all(exp.Placeholder):
        position = parameter_index(parameter)
        types[position] = types[position] or places.type_at(parameter)
    return pa.schema([(f"${n}", _for_jdbc(type)) for n, type in enumerate(types, 1)])


def with_samples(tree: exp.Expr, parameters: pa.Schema) -> exp.Expr:
    """A copy with a null for each parameter. Times are left out, so tables are as they are now."""
    tree = tree.copy()
    for clause in list(tree.find_all(exp.Version, exp.HistoricalData)):
        if clause.find(exp.Placeholder):
            clause.pop()
    for parameter in list(tree.find_all(exp.Placeholder)):
        type = parameters.field(parameter_index(parameter)).type
        is_text = type == pa.string()
        parameter.replace(
            exp.null() if is_text else exp.Cast(this=exp.null(), to=to_sql_type(type))
        )
    return tree


class _Places:
    def __init__(self, execution: Execution, tree: exp.Expr) -> None:
        self._execution = execution
        self._tree = tree
        self._siblings: dict[int, pa.DataType | None] = {}
        self._answers: dict[exp.Expr, pa.DataType | None] = {}

    def type_at(self, node: exp.Expr) -> pa.DataType | None:
        """The type that the node's parent expects of it."""
        parent = node.parent
        if parent is None or isinstance(parent, _TEXT_OPERATORS):
            return None
        if isinstance(parent, _COUNTS) or _is_call(parent, _COUNTING_FUNCTIONS):
            return pa.int64()
        if isinstance(parent, _TRANSPARENT) or node.arg_key in _BRANCHES:
            return self.type_at(parent)
        if isinstance(parent, exp.Cast):
            return self._type_of(exp.Cast(this=exp.null(), to=parent.to.copy()))
        if isinstance(parent, exp.Where | exp.And | exp.Or | exp.Not):
            return pa.bool_()
        if isinstance(parent, exp.Tuple | exp.Select):
            return self._inserted_type(parent, node.index or 0)
        return self._sibling_type(parent)

    def _sibling_type(self, parent: exp.Expr) -> pa.DataType | None:
        is_call = _is_call(parent, _ALIKE_ARGUMENTS)
        if not (is_call or isinstance(parent, exp.Binary | exp.In | exp.Between)):
            return None
        if id(parent) not in self._siblings:  # an IN may have thousands of parameters
            known = (one for one in parent.iter_expressions() if not one.find(exp.Placeholder))
            self._siblings[id(parent)] = next(map(self._type_of, known), None)
        type = self._siblings[id(parent)]
        if type and isinstance(parent, exp.Add | exp.Sub) and pa.types.is_temporal(type):
            return pa.int32() if pa.types.is_date(type) else None
        return None if type and pa.types.is_interval(type) else type

    def _inserted_type(self, row: exp.Expr, position: int) -> pa.DataType | None:
        """For a value in the row of an INSERT, alone or in a MERGE."""
        insert = row.parent.parent if isinstance(row.parent, exp.Values) else row.parent
        if not isinstance(insert, exp.Insert):
            return None
        schema = next(self._schemas(self._targets()), pa.schema([]))
        listed = insert.this.expressions if isinstance(insert.this, exp.Schema | exp.Tuple) else []
        names = [one.name for one in listed] or [n for n in schema.names if n not in META_COLUMNS]
        return _field_type(schema, names[position]) if position < len(names) else None

    def _type_of(self, expression: exp.Expr) -> pa.DataType | None:
        """Asks DuckDB, with the tables around the expression."""
        scope = expression.find_ancestor(exp.Select)
        query = exp.Select(expressions=[expression.copy()])
        if scope is not None:
            for clause in ("from_", "joins"):
                query.set(clause, scope.copy().args.get(clause))
            holder = scope if scope.args.get("with_") else self._tree
            query.set("with_", holder.copy().args.get("with_"))
        elif expression.find(exp.Column) and (target := next(self._targets(), None)):
            query.set("from_", exp.From(this=target.copy()))
        if query not in self._answers and len(self._answers) < _MOST_QUESTIONS:
            self._answers[query] = self._ask(query)
        return self._answers.get(query) or self._column_type(expression)

    def _targets(self) -> Iterator[exp.Table]:
        """The table that the statement changes, if any."""
        target = self._tree.this
        return target.find_all(exp.Table) if isinstance(target, exp.Expr) else iter(())

    def _ask(self, query: exp.Expr) -> pa.DataType | None:
        texts = pa.schema([("", pa.string())] * count_parameters(self._tree))
        with suppress(*_UNKNOWABLE):
            return self._execution.result_schema(with_samples(query, texts)).types[0]
        return None

    def _column_type(self, expression: exp.Expr) -> pa.DataType | None:
        """Going by the name alone, as for a column of an outer query."""
        if not isinstance(expression, exp.Column):
            return None
        schemas = self._schemas(self._tree.find_all(exp.Table))
        return next(filter(None, (_field_type(one, expression.name) for one in schemas)), None)

    def _schemas(self, references: Iterator[exp.Table]) -> Iterator[pa.Schema]:
        tables = self._execution.tables
        for reference in references:
            if not is_cte_reference(reference):
                with suppress(*_UNKNOWABLE):
                    yield tables.snapshot(TableRead(tables.find(to_table_name(reference)))).schema


def _is_call(node: exp.Expr, names: frozenset[str]) -> bool:
    return isinstance(node, exp.Anonymous) and node.name.lower() in names


def _field_type(schema: pa.Schema, name: str) -> pa.DataType | None:
    return next((field.type for field in schema if field.name.lower() == name.lower()), None)


def _for_jdbc(type: pa.DataType | None) -> pa.DataType:
    if type is None or type == pa.null() or pa.types.is_interval(type):
        return pa.string()
    # The driver sends milliseconds, whatever unit it is told.
    if pa.types.is_timestamp(type):
        return pa.timestamp("ms", type.tz)
    return pa.time32("ms") if pa.types.is_time(type) else type
