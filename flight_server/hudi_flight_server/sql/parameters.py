"""The values of a prepared statement: a column for each parameter, and a row for each run."""

from typing import Any

import pyarrow as pa
from sqlglot import exp

from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.schema.conform import cast_losslessly
from hudi_flight_engine.schema.infinity import replace_infinities
from hudi_flight_engine.schema.table_schema import TableSchema
from hudi_flight_server.sql.literals import literal

NO_PARAMETERS = pa.table({})


def count_parameters(tree: exp.Expr) -> int:
    return len({one.name for one in tree.find_all(exp.Placeholder)})


def position_of(parameter: exp.Placeholder) -> int:
    return int(parameter.name) - 1


def check_parameters(tree: exp.Expr, parameters: pa.Table) -> None:
    wanted, given = count_parameters(tree), parameters.num_columns
    if wanted != given:
        raise InvalidRequestError(f"the statement has {wanted} parameters, but {given} were bound")


def normalized(parameters: pa.Table) -> pa.Table:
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


def bind(tree: exp.Expr, parameters: pa.Table) -> exp.Expr:
    """A copy with the values of the only row in it. `parameters.slice(n, 1)` picks a row."""
    if parameters.num_columns and parameters.num_rows != 1:
        raise InvalidRequestError(
            f"this statement takes one row of parameters, not {parameters.num_rows}"
        )

    bound = tree.copy()
    for parameter in list(bound.find_all(exp.Placeholder)):
        value = parameters.column(position_of(parameter))[0]
        comparison = _equals_any(parameter)
        if comparison and isinstance(value, pa.ListScalar) and value.values:
            # DuckDB offers IN to a scan, but makes a join of ANY.
            members = list(map(_member, value.values))
            comparison.replace(exp.Paren(this=exp.In(this=comparison.this, expressions=members)))
        elif isinstance(parameter.parent, exp.In) and parameter.arg_key == "expressions":
            parameter.replace(_member(value))
        else:
            parameter.replace(literal(value))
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
    return literal(value)
