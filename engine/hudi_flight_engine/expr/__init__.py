"""Filters and update expressions, checked against a schema and run on Arrow tables."""

from hudi_flight_engine.expr.clauses import Assignments, Predicate, parse_assignments, parse_filter
from hudi_flight_engine.expr.ranges import ColumnRange

__all__ = ["Assignments", "ColumnRange", "Predicate", "parse_assignments", "parse_filter"]
