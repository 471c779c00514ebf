"""The parameters of prepared statements: putting their values in a tree, and inferring their types.

Values come as a table, with a column for each parameter and a row for each run of the statement.
They become typed literals in the syntax tree, and are never pasted into SQL text.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeVar, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from sqlglot import exp

from hudi_flight_engine.errors import InvalidRequestError, NotFoundError, UnsupportedError
from hudi_flight_engine.spi import META_COLUMNS, TableSchema, cast_losslessly, replace_infinities
from hudi_flight_server.sql.execution import Execution
from hudi_flight_server.sql.resolver import is_cte_reference
from hudi_flight_server.sql.syntax import (
    PARAMETER_COLUMN,
    column,
    relation,
    replace_node,
    to_literal,
    to_sql_type,
)
from hudi_flight_server.sql.tables import TableRead, to_table_name

NO_PARAMETERS = pa.table({})
RUN = "hudi#run"
"""The column that numbers the rows of parameters."""
_PARAMETER_TABLE = "hudi#parameters"

_Tree = TypeVar("_Tree", bound=exp.Expr)

# What a parameter's parent in the tree says about its type.
_TAKE_COUNTS = (exp.Limit, exp.Offset, exp.Fetch, exp.Interval)
_FUNCTIONS_OF_COUNTS = frozenset({"range", "generate_series"})
_TAKE_TEXT = (exp.Like, exp.ILike, exp.DPipe)
_PASS_TYPE_THROUGH = (exp.Paren, exp.Neg, exp.Alias)
_RESULT_BRANCHES = ("true", "false", "ifs", "default")
"""Where IF and CASE keep their results, which have the type of the whole."""
_FUNCTIONS_OF_ONE_TYPE = frozenset({"coalesce", "ifnull", "nullif", "greatest", "least"})

_MAX_TYPE_QUERIES = 64
_INFERENCE_ERRORS = (InvalidRequestError, NotFoundError, UnsupportedError)


def bind_parameters(tree: exp.Expr, parameters: pa.Table) -> exp.Expr:
    """Return a copy of the tree with the values of the only row of `parameters` in it."""
    if parameters.num_columns and parameters.num_rows != 1:
        raise InvalidRequestError(
            f"this statement takes one row of parameters, not {parameters.num_rows}"
        )

    bound = tree.copy()
    for parameter in list(bound.find_all(exp.Placeholder)):
        value = parameters.column(parameter_index(parameter))[0]
        comparison = _find_equals_any(parameter)
        if comparison and isinstance(value, pa.ListScalar) and value.values:
            # DuckDB offers IN to a scan, but makes a join of ANY.
            members = list(map(_to_list_member, value.values))
            comparison.replace(exp.Paren(this=exp.In(this=comparison.this, expressions=members)))
        elif isinstance(parameter.parent, exp.In) and parameter.arg_key == "expressions":
            replace_node(parameter, _to_list_member(value))
        else:
            replace_node(parameter, to_literal(value))
    return bound


def parameter_index(parameter: exp.Placeholder) -> int:
    """The number of a parameter's column, from 0."""
    return int(parameter.name) - 1


def check_parameter_count(tree: exp.Expr, parameters: pa.Table) -> None:
    wanted, given = _count_parameters(tree), parameters.num_columns
    if wanted != given:
        raise InvalidRequestError(f"the statement has {wanted} parameters, but {given} were bound")


def normalize_parameters(parameters: pa.Table) -> pa.Table:
    """Take values out of unions, and give infinities the form that tables store.

    Nanoseconds are refused, since DuckDB cuts them off.
    """
    columns = []
    for number, values in enumerate(parameters.columns, 1):
        values = _unwrap_union(values, f"${number}")
        if "[ns" in str(values.type):
            stored = TableSchema.from_arrow(pa.schema({"value": values.type}), "parameters")
            columns.append(cast_losslessly(values, stored.arrow.types[0], f"${number}"))
        else:
            chunks = list(map(replace_infinities, values.chunks))
            columns.append(pa.chunked_array(chunks, values.type))
    return pa.table(columns, parameters.column_names) if columns else parameters


def _unwrap_union(values: Any, name: str) -> Any:
    """Give a union's values the one type that holds them all. Any other column stays as it is."""
    if not pa.types.is_union(values.type):
        return values
    try:
        members = (pc.struct_field(values, [index]) for index in range(values.type.num_fields))
        used = [_unwrap_union(one, name) for one in members if one.null_count < len(one)]
        if len(used) < 2:
            return used[0] if used else pa.chunked_array([pa.nulls(len(values))])
        schemas = [pa.schema({name: one.type}) for one in used]
        (common,) = pa.unify_schemas(schemas, promote_options="permissive").types
        return pc.coalesce(*(one.cast(common) for one in used))
    except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError):
        raise InvalidRequestError(
            f"no one type holds all the values of the parameter {name}; send them with one type"
        ) from None


def _count_parameters(tree: exp.Expr) -> int:
    return len({one.name for one in tree.find_all(exp.Placeholder)})


def _find_equals_any(parameter: exp.Placeholder) -> exp.EQ | None:
    """Find the `column = ANY(?)` that the parameter stands in, if it does."""
    node = parameter.parent
    while isinstance(node, exp.Paren):
        node = node.parent
    if isinstance(node, exp.Any) and isinstance(node.parent, exp.EQ):
        return node.parent if isinstance(node.parent.this, exp.Column) else None
    return None


def _to_list_member(value: pa.Scalar[Any]) -> exp.Expr:
    # A BIGINT in an IN list would have an INT column cast, which keeps the condition from the scan.
    if pa.types.is_integer(value.type) and value.is_valid:
        return exp.Literal.number(value.as_py())
    return to_literal(value)


# Many rows of parameters. They become a table to join, so that one query serves all the runs.


@dataclass(frozen=True)
class ParameterRows:
    """The rows of parameters of a statement. It is false if the statement runs only once."""

    rows: pa.Table | None = None

    def __bool__(self) -> bool:
        return self.rows is not None

    @property
    def extra_tables(self) -> dict[str, pa.Table]:
        """The tables to hand to a query that joins `table`."""
        return {} if self.rows is None else {_PARAMETER_TABLE: self.rows}

    @property
    def table(self) -> exp.Table:
        return relation(_PARAMETER_TABLE)


def bind_runs(tree: _Tree, parameters: pa.Table) -> tuple[_Tree, ParameterRows]:
    """Copy a tree, with each parameter as its value or, if it has several, as a column of them."""
    if not parameters.num_columns or parameters.num_rows == 1:
        return cast(_Tree, bind_parameters(tree, parameters)), ParameterRows()
    names = [f"{PARAMETER_COLUMN}{number + 1}" for number in range(parameters.num_columns)]
    tree = tree.copy()
    for parameter in list(tree.find_all(exp.Placeholder)):
        replace_node(parameter, column(names[parameter_index(parameter)]))
    numbers = pa.array(np.arange(parameters.num_rows))
    return tree, ParameterRows(parameters.rename_columns(names).append_column(RUN, numbers))


# Inferring types


def infer_parameter_schema(execution: Execution, tree: exp.Expr) -> pa.Schema:
    """Infer each parameter's type from where it stands, since JDBC converts values to that type.

    It is text where the context says nothing. Values of any type are accepted all the same.
    """
    types: list[pa.DataType | None] = [None] * _count_parameters(tree)
    inference = _TypeInference(execution, tree)
    for parameter in tree.find_all(exp.Placeholder):
        index = parameter_index(parameter)
        types[index] = types[index] or inference.expected_type(parameter)
    return pa.schema([(f"${n}", _to_jdbc_type(type)) for n, type in enumerate(types, 1)])


def bind_nulls(tree: exp.Expr, parameters: pa.Schema) -> exp.Expr:
    """Return a copy with a typed null for each parameter, so that it can be described.

    A time travel clause with a parameter is left out, so its table is described as it is now.
    """
    tree = tree.copy()
    for clause in list(tree.find_all(exp.Version, exp.HistoricalData)):
        if clause.find(exp.Placeholder):
            clause.pop()
    for parameter in list(tree.find_all(exp.Placeholder)):
        type = parameters.field(parameter_index(parameter)).type
        if type == pa.string():
            replace_node(parameter, exp.null())
        else:
            replace_node(parameter, exp.Cast(this=exp.null(), to=to_sql_type(type)))
    return tree


class _TypeInference:
    """Finds the types that the contexts in one statement expect. None means unknown."""

    def __init__(self, execution: Execution, tree: exp.Expr) -> None:
        self._execution = execution
        self._tree = tree
        self._sibling_types: dict[int, pa.DataType | None] = {}
        self._inserted_types: dict[int, list[pa.DataType | None]] = {}
        self._column_types: dict[str, pa.DataType] | None = None
        self._query_types: dict[exp.Expr, pa.DataType | None] = {}

    def expected_type(self, node: exp.Expr) -> pa.DataType | None:
        """The type that the node's parent expects of it."""
        parent = node.parent
        if parent is None or isinstance(parent, _TAKE_TEXT):
            return None
        if isinstance(parent, _TAKE_COUNTS) or _is_call(parent, _FUNCTIONS_OF_COUNTS):
            return pa.int64()
        if isinstance(parent, _PASS_TYPE_THROUGH) or node.arg_key in _RESULT_BRANCHES:
            return self.expected_type(parent)
        if isinstance(parent, exp.Cast):
            return self._expression_type(exp.Cast(this=exp.null(), to=parent.to.copy()))
        if isinstance(parent, exp.Where | exp.And | exp.Or | exp.Not):
            return pa.bool_()
        if isinstance(parent, exp.Tuple | exp.Select):
            return self._inserted_type(parent, node.index or 0)
        return self._sibling_type(parent)

    def _sibling_type(self, parent: exp.Expr) -> pa.DataType | None:
        """The type of what a parameter is compared or combined with."""
        is_call = _is_call(parent, _FUNCTIONS_OF_ONE_TYPE)
        if not (is_call or isinstance(parent, exp.Binary | exp.In | exp.Between)):
            return None
        if id(parent) not in self._sibling_types:  # an IN may have thousands of parameters
            known = (one for one in parent.iter_expressions() if not one.find(exp.Placeholder))
            self._sibling_types[id(parent)] = next(map(self._expression_type, known), None)
        type = self._sibling_types[id(parent)]
        if type and isinstance(parent, exp.Add | exp.Sub) and pa.types.is_temporal(type):
            return pa.int32() if pa.types.is_date(type) else None
        return None if type and pa.types.is_interval(type) else type

    def _inserted_type(self, row: exp.Expr, position: int) -> pa.DataType | None:
        """The type of the column that takes a value in the row of an INSERT, also in a MERGE."""
        insert = row.parent.parent if isinstance(row.parent, exp.Values) else row.parent
        if not isinstance(insert, exp.Insert):
            return None
        if id(insert) not in self._inserted_types:  # a row may have thousands of parameters
            self._inserted_types[id(insert)] = self._list_inserted_types(insert)
        types = self._inserted_types[id(insert)]
        return types[position] if position < len(types) else None

    def _list_inserted_types(self, insert: exp.Insert) -> list[pa.DataType | None]:
        schema = next(self._read_schemas(self._find_targets()), pa.schema([]))
        listed = insert.this.expressions if isinstance(insert.this, exp.Schema | exp.Tuple) else []
        names = [one.name for one in listed] or [n for n in schema.names if n not in META_COLUMNS]
        types = _types_by_lower_case(schema)
        return [types.get(name.lower()) for name in names]

    def _expression_type(self, expression: exp.Expr) -> pa.DataType | None:
        """Ask DuckDB, by selecting the expression from the tables that are in its scope."""
        scope = expression.find_ancestor(exp.Select)
        query = exp.Select(expressions=[expression.copy()])
        if scope is not None:
            for clause in ("from_", "joins"):
                query.set(clause, _copy_clause(scope, clause))
            with_owner = scope if scope.args.get("with_") else self._tree
            query.set("with_", _copy_clause(with_owner, "with_"))
        elif expression.find(exp.Column) and (target := next(self._find_targets(), None)):
            query.set("from_", exp.From(this=target.copy()))
        if query not in self._query_types and len(self._query_types) < _MAX_TYPE_QUERIES:
            self._query_types[query] = self._ask_duckdb(query)
        return self._query_types.get(query) or self._guess_column_type(expression)

    def _ask_duckdb(self, query: exp.Expr) -> pa.DataType | None:
        untyped = pa.schema([("", pa.string())] * _count_parameters(self._tree))
        with suppress(*_INFERENCE_ERRORS):
            return self._execution.result_schema(bind_nulls(query, untyped)).types[0]
        return None

    def _guess_column_type(self, expression: exp.Expr) -> pa.DataType | None:
        """Go by a column's name alone, as for a column of an outer query."""
        if not isinstance(expression, exp.Column):
            return None
        if self._column_types is None:
            schemas = self._read_schemas(self._tree.find_all(exp.Table))
            self._column_types = _types_by_lower_case(chain.from_iterable(schemas))
        return self._column_types.get(expression.name.lower())

    def _find_targets(self) -> Iterator[exp.Table]:
        """Find the table that the statement changes, if any."""
        target = self._tree.this
        return target.find_all(exp.Table) if isinstance(target, exp.Expr) else iter(())

    def _read_schemas(self, references: Iterator[exp.Table]) -> Iterator[pa.Schema]:
        tables = self._execution.tables
        for reference in references:
            if not is_cte_reference(reference):
                with suppress(*_INFERENCE_ERRORS):
                    yield tables.snapshot(TableRead(tables.find(to_table_name(reference)))).schema


def _copy_clause(node: exp.Expr, name: str) -> exp.Expr | list[exp.Expr] | None:
    clause = node.args.get(name)
    return [one.copy() for one in clause] if isinstance(clause, list) else clause and clause.copy()


def _is_call(node: exp.Expr, names: frozenset[str]) -> bool:
    return isinstance(node, exp.Anonymous) and node.name.lower() in names


def _types_by_lower_case(fields: Iterable[pa.Field[Any]]) -> dict[str, pa.DataType]:
    """Of fields with the same name, the first counts."""
    return {field.name.lower(): field.type for field in reversed(list(fields))}


def _to_jdbc_type(type: pa.DataType | None) -> pa.DataType:
    if type is None or type == pa.null() or pa.types.is_interval(type):
        return pa.string()
    # The driver sends milliseconds, whatever unit it is told.
    if pa.types.is_timestamp(type):
        return pa.timestamp("ms", type.tz)
    return pa.time32("ms") if pa.types.is_time(type) else type
