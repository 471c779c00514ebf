"""The entry points: a `Predicate` for a filter, and `Assignments` for the SET of an update."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from itertools import pairwise
from typing import Any

import pyarrow as pa
from sqlglot import exp

from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.expr.binder import ExpressionBinder
from hudi_flight_engine.expr.casts import cast_implicitly, is_text_literal
from hudi_flight_engine.expr.conditions import And, IsTrue, Not, compare, is_in
from hudi_flight_engine.expr.functions import like
from hudi_flight_engine.expr.ranges import ColumnPath, Ranges
from hudi_flight_engine.expr.tree import (
    TRUE,
    ColumnReference,
    Expression,
    find_column,
    literal,
    select_batches,
    split_column_name,
)
from hudi_flight_engine.expr.types import Values, describe_type, is_ordered_type, promote_types

_TERM_OPERATORS: dict[str, Callable[[Expression, Expression], Expression]] = {
    **{operator: partial(compare, operator) for operator in ("=", "!=", "<", "<=", ">", ">=")},
    "==": partial(compare, "="),
    "<>": partial(compare, "!="),
    "like": like,
    "not like": lambda column, pattern: Not(like(column, pattern)),
}
_LIST_OPERATORS = ("in", "not in")


class Predicate:
    """A condition on rows. It holds no state, so threads can share it."""

    def __init__(self, condition: Expression, *, reads_clock: bool = False) -> None:
        self._condition = IsTrue(condition)
        #: Whether the same text would match other rows at another time.
        self.reads_clock = reads_clock
        #: The top-level columns that `evaluate` needs.
        self.columns: frozenset[str] = frozenset(path[0] for path in condition.reads)
        #: The columns and struct fields whose ranges `may_match` can use.
        self.paths: frozenset[ColumnPath] = frozenset(
            path for path, type in condition.reads.items() if is_ordered_type(type)
        )

    def evaluate(self, rows: pa.Table) -> pa.ChunkedArray[Any]:
        """Return, for each row, whether it matches. The result has no nulls."""
        masks = [self._condition.evaluate(batch) for batch in select_batches(rows, self.columns)]
        return pa.chunked_array(masks, pa.bool_())

    def may_match(self, ranges: Ranges) -> bool:
        """Return False only if no row within the ranges can match. A missing path is unknown."""
        return self._condition.possible_outcomes(ranges).true

    def only_values(self, path: ColumnPath) -> pa.Array[Any] | None:
        """Return the values that a matching row can have in a column, if the filter lists them."""
        return self._condition.only_values(path, True)


def parse_filter(
    filter: str | Sequence[Sequence[object]], schema: pa.Schema, *, now: datetime | None = None
) -> Predicate:
    """Parse and type-check a filter: SQL text, or a list of `[column, operator, value]`.

    `now` replaces the clock behind `current_timestamp`.
    """
    try:
        if isinstance(filter, str):
            binder = ExpressionBinder(schema, now)
            condition = binder.bind_sql(filter)
            return Predicate(condition, reads_clock=binder.reads_clock)
        return Predicate(And([_bind_term(term, schema) for term in filter] or [TRUE]))
    except InvalidRequestError as error:
        raise InvalidRequestError(f"bad filter: {error}") from error


def bind_filter(conditions: Sequence[exp.Expr], schema: pa.Schema) -> Predicate:
    """Type-check a filter that is parsed already: sqlglot conditions that must all hold."""
    binder = ExpressionBinder(schema, None)
    bound = [binder.bind_tree(condition) for condition in conditions]
    return Predicate(And(bound or [TRUE]), reads_clock=binder.reads_clock)


def _bind_term(term: Sequence[object], schema: pa.Schema) -> Expression:
    match term:
        case [str(name), str(operator), value]:
            column = find_column(split_column_name(name, schema), schema)
            return _bind_term_operator(column, operator.lower(), value)
    raise InvalidRequestError(f"each term must be [column, operator, value], not {term!r:.100}")


def _bind_term_operator(column: Expression, operator: str, value: object) -> Expression:
    if operator in _TERM_OPERATORS:
        if value is None:
            raise InvalidRequestError("no value compares with null; use IS NULL in a SQL filter")
        return _TERM_OPERATORS[operator](column, literal(value))
    if operator not in _LIST_OPERATORS:
        known = ", ".join([*_TERM_OPERATORS, *_LIST_OPERATORS])
        raise InvalidRequestError(f'no operator "{operator}"; use one of {known}')
    if not isinstance(value, list | tuple | set | frozenset):
        raise InvalidRequestError(f'"{operator}" takes a list of values')
    found = is_in(column, [literal(member) for member in value])
    return found if operator == "in" else Not(found)


class Assignments:
    """The new values that an update gives to columns and struct fields."""

    def __init__(self, values: Mapping[ColumnPath, Expression]) -> None:
        self._values = values
        #: What is assigned to, with dots before struct fields.
        self.targets: frozenset[str] = frozenset(".".join(path) for path in values)
        reads = [path for value in values.values() for path in value.reads]
        #: The top-level columns that `apply` needs.
        self.columns: frozenset[str] = frozenset(path[0] for path in [*values, *reads])

    def apply(self, rows: pa.Table) -> pa.Table:
        """Return the table with the targets replaced. Every expression sees the old row."""
        old = select_batches(rows, self.columns)
        for name in dict.fromkeys(path[0] for path in self._values):
            index = rows.schema.get_field_index(name)
            field = rows.schema.field(index)
            chunks = [self._new_values((name,), field, batch) for batch in old]
            rows = rows.set_column(index, field, pa.chunked_array(chunks, field.type))
        return rows

    def _new_values(
        self, path: ColumnPath, field: pa.Field[pa.DataType], rows: pa.RecordBatch
    ) -> Values:
        values: Values
        if path in self._values:
            with _naming_target(".".join(path)):
                values = self._values[path].evaluate(rows)
        elif isinstance(field.type, pa.StructType) and self._assigns_below(path):
            # As in Spark, setting a field of a null struct makes a struct.
            children = [self._new_values((*path, child.name), child, rows) for child in field.type]
            values = pa.StructArray.from_arrays(children, fields=list(field.type))
        else:
            values = ColumnReference(path, field.type).evaluate(rows)
        if values.null_count and not field.nullable:
            raise InvalidRequestError(f'"{".".join(path)}" cannot be null')
        return values if values.type == field.type else values.cast(field.type)

    def _assigns_below(self, path: ColumnPath) -> bool:
        return any(target[: len(path)] == path for target in self._values)


def parse_assignments(
    set: Mapping[str, str], schema: pa.Schema, *, now: datetime | None = None
) -> Assignments:
    """Parse and type-check an update. `now` replaces the clock behind `current_timestamp`."""
    if not set:
        raise InvalidRequestError("an update must set at least one column")
    binder = ExpressionBinder(schema, now)
    values: dict[ColumnPath, Expression] = {}
    for name, sql in set.items():
        with _naming_target(name):
            if not isinstance(sql, str):
                raise InvalidRequestError(f"give a SQL expression as a string, not {sql!r:.100}")
            # Callers match targets against key columns, so another case must not slip through.
            target = find_column(split_column_name(name, schema), schema, ignore_case=False)
            values[target.path] = _cast_for_column(binder.bind_sql(sql), target.reads[target.path])
    for outer, inner in pairwise(sorted(values)):
        if inner[: len(outer)] == outer:
            raise InvalidRequestError(f'cannot set both "{".".join(outer)}" and a field of it')
    return Assignments(values)


@contextmanager
def _naming_target(name: str) -> Iterator[None]:
    """Add the name of the column that is being set to any error."""
    try:
        yield
    except InvalidRequestError as error:
        raise InvalidRequestError(f'cannot set "{name}": {error}') from error


def _cast_for_column(value: Expression, to: pa.DataType) -> Expression:
    """Convert a value to its column's type. A literal may be parsed, and anything made text."""
    if not (is_text_literal(value) or to == pa.string()):
        try:
            promote_types([value.type, to])
        except InvalidRequestError:
            raise InvalidRequestError(
                f"it is {describe_type(to)} and the value is {describe_type(value.type)}; use CAST"
            ) from None
    return cast_implicitly(value, to)
