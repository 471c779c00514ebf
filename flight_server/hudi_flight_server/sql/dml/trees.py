"""Building the syntax trees of the queries behind a statement, and binding its parameters.

A statement may come with many rows of parameters, each of which is one "run" of it. The rows then
become a table to join, so that one query serves all the runs.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar, cast

import numpy as np
import pyarrow as pa
from sqlglot import exp

from hudi_flight_engine.errors import UnsupportedError
from hudi_flight_server.sql.parameters import bind_parameters, parameter_index
from hudi_flight_server.sql.resolver import SERVER_ADDED
from hudi_flight_server.sql.syntax import PARAMETER_COLUMN, quoted

RUN = "hudi#run"
"""The column that numbers the rows of parameters."""
_PARAMETER_TABLE = "hudi#parameters"
_CLAUSE_NAMES = {"conflict": "ON CONFLICT", "order": "ORDER BY", "alternative": "OR"}

Tree = TypeVar("Tree", bound=exp.Expr)


@dataclass(frozen=True)
class ParameterRows:
    """The rows of parameters of a statement. It is false if the statement runs only once."""

    rows: pa.Table | None = None

    def __bool__(self) -> bool:
        return self.rows is not None

    @property
    def given(self) -> dict[str, pa.Table]:
        """The tables to hand to a query that joins `table`."""
        return {} if self.rows is None else {_PARAMETER_TABLE: self.rows}

    @property
    def table(self) -> exp.Table:
        return relation(_PARAMETER_TABLE)


def bind_runs(tree: Tree, parameters: pa.Table) -> tuple[Tree, ParameterRows]:
    """Copy a tree, with each parameter as its value or, if it has several, as a column of them."""
    if not parameters.num_columns or parameters.num_rows == 1:
        return cast(Tree, bind_parameters(tree, parameters)), ParameterRows()
    names = [f"{PARAMETER_COLUMN}{number + 1}" for number in range(parameters.num_columns)]
    tree = tree.copy()
    for parameter in list(tree.find_all(exp.Placeholder)):
        parameter.replace(column(names[parameter_index(parameter)]))
    numbers = pa.array(np.arange(parameters.num_rows))
    return tree, ParameterRows(parameters.rename_columns(names).append_column(RUN, numbers))


def allow_only(node: exp.Expr, statement: str, *clauses: str) -> None:
    """Refuse any clause but these, since it would otherwise be ignored."""
    for clause, value in node.args.items():
        if value and clause not in clauses:
            name = _CLAUSE_NAMES.get(clause, clause.strip("_").upper())
            raise UnsupportedError(f"{statement} with {name}")


def column(name: str, table: str | None = None) -> exp.Column:
    return exp.Column(this=quoted(name), table=None if table is None else quoted(table))


def aliased(value: exp.Expr, name: str) -> exp.Alias:
    return exp.Alias(this=value, alias=quoted(name))


def relation(name: str, alias: str | None = None) -> exp.Table:
    return exp.Table(this=quoted(name), alias=None if alias is None else table_alias(alias))


def table_alias(name: str, columns: Iterable[str] = ()) -> exp.TableAlias:
    return exp.TableAlias(this=quoted(name), columns=list(map(quoted, columns)))


def select(values: Iterable[exp.Expr], source: exp.Expr, *joins: exp.Join) -> exp.Select:
    return exp.Select(expressions=list(values), from_=exp.From(this=source), joins=list(joins))


def struct(fields: Mapping[str, exp.Expr]) -> exp.Expr:
    pairs = [exp.PropertyEQ(this=quoted(name), expression=one) for name, one in fields.items()]
    for pair in pairs:
        pair.this.meta[SERVER_ADDED] = True
    return exp.Anonymous(this="struct_pack", expressions=pairs)


def union_all(queries: list[exp.Select]) -> exp.Expr:
    joined: exp.Expr = queries[0]
    for query in queries[1:]:
        joined = exp.Union(this=joined, expression=query, distinct=False)
    return joined


def is_default(value: exp.Expr) -> bool:
    """Whether a value is the word DEFAULT. That means null, as no column has another default."""
    if isinstance(value, exp.Column):
        return not value.table and not value.this.args.get("quoted") and _says_default(value)
    return isinstance(value, exp.Var) and _says_default(value)


def _says_default(value: exp.Expr) -> bool:
    return value.name.upper() == "DEFAULT"
