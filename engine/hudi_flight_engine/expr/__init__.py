"""Filters and update expressions, checked against a schema and evaluated on Arrow tables.

One tree serves both to test rows and to prune files by their statistics, so the two always agree
about nulls and NaN. Its functions and casts follow Spark SQL.

Start with `clauses`, which has the entry points. `binder` turns SQL text into the typed `tree`,
whose nodes `conditions`, `functions` and `casts` build. `ranges` and `types` lie below those.
"""

from hudi_flight_engine.expr.clauses import (
    Assignments,
    Predicate,
    bind_filter,
    parse_assignments,
    parse_filter,
)
from hudi_flight_engine.expr.ranges import ColumnRange

__all__ = [
    "Assignments",
    "ColumnRange",
    "Predicate",
    "bind_filter",
    "parse_assignments",
    "parse_filter",
]
