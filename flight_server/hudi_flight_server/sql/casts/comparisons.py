"""Moving the cast in a comparison from the column to the constant, so that a scan can prune by it.

For `day >= now() - INTERVAL 7 DAY`, DuckDB casts every day to a timestamp, and it offers a scan no
condition on a cast. Let `near` be the constant, cast to the column's type. No value of that type
lies between the two, so the comparison is the same as

    CASE WHEN near >= constant THEN day >= near ELSE day > near END

DuckDB works the constants out while it plans, which leaves a plain comparison to offer.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import duckdb
from sqlglot import exp

from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError
from hudi_flight_server.sql.casts.bound_plan import SqlType, find_casts
from hudi_flight_server.sql.casts.exactness import TIMESTAMPTZ
from hudi_flight_server.sql.syntax import render, replace_node

_OPERATORS: dict[type, str] = {
    exp.EQ: "=",
    exp.LT: "<",
    exp.LTE: "<=",
    exp.GT: ">",
    exp.GTE: ">=",
}
_MIRRORED = str.maketrans("<>", "><")
_MAX_LIST_LENGTH = 100

_VARYING_NODES = (exp.Column, exp.Star, exp.PositionalColumn, exp.Query, exp.Window)
VOLATILE_FUNCTIONS = frozenset(
    {"random", "uuid", "uuidv4", "uuidv7", "gen_random_uuid", "nextval", "currval", "setval"}
    | {"current_connection_id", "current_query", "current_query_id", "current_transaction_id"}
    | {"error", "setseed", "sleep_ms", "stats", "vector_type", "write_log"}
)
"""Those of DuckDB's functions that are no constants, whatever their arguments."""

_INTEGERS = ("INTEGER", "BIGINT")
_WIDER_TYPES = {
    "DATE": ("TIMESTAMP", TIMESTAMPTZ.id),
    "TIMESTAMP": (TIMESTAMPTZ.id,),
    **dict.fromkeys(_INTEGERS, ("BIGINT", "HUGEINT", "DECIMAL", "DOUBLE")),
    "DECIMAL": ("DECIMAL",),
}
"""For a column's type, those to which a cast keeps its values and their order."""
_EXACT_DOUBLES = 2**53
"""From here on, several integers become one double."""


def move_casts_to_constants(
    connection: duckdb.DuckDBPyConnection, query: exp.Expr, tables: Collection[str]
) -> bool:
    """Rewrite the conditions in which DuckDB would cast a column. Return whether there were any."""
    comparisons = {id(one.column): one for one in _find_comparisons(query)}
    if not comparisons:
        return False
    try:
        casts = list(find_casts(connection, query, tables))
    except (InvalidRequestError, UnsupportedError):  # the query is right as it stands
        return False
    is_changed = False
    for cast in casts:
        if cast.is_explicit or not cast.is_compared or not _keeps_values(cast.source, cast.target):
            continue
        if cast.operand is not None and (comparison := comparisons.pop(id(cast.operand), None)):
            replace_node(comparison.node, exp.Var(this=comparison.write(cast.source, cast.target)))
            is_changed = True
    return is_changed


@dataclass(frozen=True)
class _Comparison:
    """A comparison, BETWEEN or IN of a column with constants."""

    node: exp.Expr
    column: exp.Expr
    tests: list[tuple[str, exp.Expr]]
    """Each is an operator and a constant, with the column on the left."""

    def write(self, own: SqlType, wider: SqlType) -> str:
        """Write it with no cast of the column, unless a constant is beyond the column's type."""
        column, guards, tests = render(self.column), [], []
        for operator, value in self.tests:
            constant = f"CAST({render(value)} AS {wider})"
            near = f"TRY_CAST({constant} AS {own})"
            guards.append(f"{near} IS NOT NULL")
            if wider.id == "DOUBLE":
                guards.append(f"abs({constant}) < {_EXACT_DOUBLES}")
            if operator == "=":  # the second holds for no value, but is null for a null
                passes, fails = f"{column} = {near}", f"{column} < {near} AND {column} > {near}"
            else:
                passes, fails = f"{column} {operator[0]}= {near}", f"{column} {operator[0]} {near}"
            test = f"CAST({near} AS {wider}) {operator} {constant}"
            tests.append(f"CASE WHEN {test} THEN {passes} ELSE {fails} END")
        moved = (" OR " if isinstance(self.node, exp.In) else " AND ").join(tests)
        return f"CASE WHEN {' AND '.join(guards)} THEN {moved} ELSE {render(self.node)} END"


def _keeps_values(own: SqlType, wider: SqlType) -> bool:
    return wider.id in _WIDER_TYPES.get(own.id, ()) and wider.scale >= own.scale


def _find_comparisons(query: exp.Expr) -> Iterator[_Comparison]:
    """Find those in a WHERE or an ON that may need it. Most queries have none, and save a plan."""
    waiting = [join.args["on"] for join in query.find_all(exp.Join) if join.args.get("on")]
    waiting += [one.this for one in query.find_all(exp.Where) if isinstance(one.parent, exp.Select)]
    while waiting:
        node = waiting.pop()
        if isinstance(node, exp.And | exp.Or | exp.Not | exp.Paren):
            waiting += node.iter_expressions()
        elif (found := _read_comparison(node)) and isinstance(found.column, exp.Column):
            values = [value for _, value in found.tests]
            if not all(map(_takes_any_type, values)) and all(map(_is_constant, values)):
                yield found


def _read_comparison(node: exp.Expr) -> _Comparison | None:
    if isinstance(node, exp.Between) and not node.args.get("symmetric"):
        return _Comparison(node, node.this, [(">=", node.args["low"]), ("<=", node.args["high"])])
    if isinstance(node, exp.In) and 0 < len(node.expressions) <= _MAX_LIST_LENGTH:
        return _Comparison(node, node.this, [("=", value) for value in node.expressions])
    if not (operator := _OPERATORS.get(type(node))):
        return None
    if isinstance(node.this, exp.Column):
        return _Comparison(node, node.this, [(operator, node.expression)])
    return _Comparison(node, node.expression, [(operator.translate(_MIRRORED), node.this)])


def _takes_any_type(value: exp.Expr) -> bool:
    """Whether DuckDB gives a constant the column's type by itself."""
    if isinstance(value, exp.Cast) and type(value.parent) in _OPERATORS:  # as a parameter is
        return value.to.is_type(*exp.DataType.INTEGER_TYPES, exp.DType.DATE)
    return value.is_string or value.is_int or isinstance(value, exp.Null | exp.Boolean)


def _is_constant(value: exp.Expr) -> bool:
    calls = {call.name.lower() for call in value.find_all(exp.Anonymous)}
    is_quantified = isinstance(value, exp.Any | exp.All)
    return not (
        is_quantified or value.find(*_VARYING_NODES) or calls & {*VOLATILE_FUNCTIONS, "columns"}
    )
