"""Comparisons and IN. Those of a column with constants are what prunes files."""

from __future__ import annotations

from abc import abstractmethod
from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from typing import Any

import pyarrow as pa

from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.expr import compute as pc
from hudi_flight_engine.expr import ordering
from hudi_flight_engine.expr.casts import cast, is_text_literal, shared_type
from hudi_flight_engine.expr.kinds import Values, describe, is_ordered, repeat
from hudi_flight_engine.expr.literals import NULL
from hudi_flight_engine.expr.logic import And, IsNull, IsTrue, Not, any_of
from hudi_flight_engine.expr.ordering import Key
from hudi_flight_engine.expr.placement import place
from hudi_flight_engine.expr.ranges import ColumnPath, Ranges
from hudi_flight_engine.expr.tree import Column, Constant, Expression, Outcomes, call

_NEGATIONS = {"!=": "=", ">=": "<", "<=": ">"}
_MIRRORS = {"=": "=", "<": ">", ">": "<"}
_NULL_CONDITION = cast(NULL, pa.bool_())


class _AgainstConstants(Expression):
    """A test that is null exactly where its operand is."""

    def __init__(self, operand: Expression) -> None:
        super().__init__(pa.bool_(), [operand])
        self._operand = operand

    @abstractmethod
    def _between(self, low: Key, high: Key) -> Outcomes:
        """What the test may be for the values in a closed interval."""

    @abstractmethod
    def _passing(self) -> Values | None:
        """The values that pass the test, unless they form a range."""

    def only_values(self, path: ColumnPath, outcome: bool) -> Values | None:
        is_tested = isinstance(self._operand, Column) and self._operand.path == path
        return self._passing() if is_tested and outcome else None

    def outcomes(self, ranges: Ranges) -> Outcomes:
        column = self._operand
        if not isinstance(column, Column) or column.path not in ranges:
            return super().outcomes(ranges)
        intervals = ordering.intervals(ranges[column.path], column.type)
        parts = [self._between(low, high) for low, high in intervals]
        return Outcomes(true=any(p.true for p in parts), false=any(p.false for p in parts))


class _Comparison(_AgainstConstants):
    def __init__(self, operator: str, operand: Expression, value: pa.Scalar[Any]) -> None:
        super().__init__(operand)
        self._operator = operator
        self._value = value
        self._key = ordering.key(value)

    def evaluate(self, rows: pa.RecordBatch) -> Values:
        return ordering.compare_values(self._operator, self._operand.evaluate(rows), self._value)

    def _passing(self) -> Values | None:
        return repeat(self._value, 1) if self._operator == "=" else None

    def _between(self, low: Key, high: Key) -> Outcomes:
        if self._operator == "<":
            return Outcomes(true=low < self._key, false=high >= self._key)
        if self._operator == ">":
            return Outcomes(true=high > self._key, false=low <= self._key)
        return Outcomes(true=low <= self._key <= high, false=not low == self._key == high)


class _Membership(_AgainstConstants):
    def __init__(self, operand: Expression, members: Sequence[pa.Scalar[Any]]) -> None:
        super().__init__(operand)
        type = members[0].type if members else operand.type
        self._members = ordering.canonical(pa.array(members, type))
        self._keys = sorted(map(ordering.key, members))

    def evaluate(self, rows: pa.RecordBatch) -> Values:
        values = self._operand.evaluate(rows)
        found = pc.is_in(ordering.canonical(values), self._members)
        return pc.if_else(values.is_valid(), found, None)

    def _passing(self) -> Values:
        return self._members

    def _between(self, low: Key, high: Key) -> Outcomes:
        index = bisect_left(self._keys, low)
        found = index < len(self._keys) and self._keys[index] <= high
        return Outcomes(true=found, false=not (found and low == high))


def compare(operator: str, left: Expression, right: Expression) -> Expression:
    """One of `= != < <= > >=`."""
    if operator in _NEGATIONS:
        return Not(compare(_NEGATIONS[operator], left, right))
    if _is_null(left) or _is_null(right):
        return _NULL_CONDITION
    if isinstance(left, Constant) and (is_text_literal(left) or not isinstance(right, Constant)):
        operator, left, right = _MIRRORS[operator], right, left
    _require_ordered(left)
    if not isinstance(right, Constant):
        return _compare_computed(operator, left, right)
    neighbour, side = place(right, left.type)
    if side == 0:
        return _Comparison(operator, left, neighbour)
    if operator == "=":
        return _Membership(left, [])
    # No value equals the constant: `> 1.5` is `> 1`, and `< 1.5` is `NOT > 1`.
    beyond_neighbour = ">" if side > 0 else "<"
    test = _Comparison(beyond_neighbour, left, neighbour)
    return test if operator == beyond_neighbour else Not(test)


def _compare_computed(operator: str, left: Expression, right: Expression) -> Expression:
    """Doubles cannot tell large bigints apart, so those are compared as decimals where they tie."""
    name, kernel = f'"{operator}"', partial(ordering.compare_values, operator)
    to = shared_type([left, right])
    operands = [cast(left, to), cast(right, to)]
    if to != pa.float64() or pa.int64() not in (left.type, right.type):
        return call(name, kernel, *operands)

    def exactly(one: Values, other: Values, *as_sent: Values) -> Values:
        is_tie = pc.equal(one, other)
        whole = (pc.if_else(is_tie, each, None).cast(pa.decimal128(38, 0)) for each in as_sent)
        return pc.coalesce(kernel(*whole), kernel(one, other))

    return call(name, exactly, *operands, left, right)


def is_in(operand: Expression, candidates: Sequence[Expression]) -> Expression:
    if _is_null(operand):
        return _NULL_CONDITION
    _require_ordered(operand)
    members: list[pa.Scalar[Any]] = []
    others: list[Expression] = []
    for candidate in candidates:
        if not isinstance(candidate, Constant) or _is_null(candidate):
            others.append(compare("=", operand, candidate))
        elif (placed := place(candidate, operand.type)).side == 0:
            members.append(placed.neighbour)
    return any_of([_Membership(operand, members), *others])


def not_distinct(left: Expression, right: Expression) -> Expression:
    """Equality for which null is a value like any other."""
    return any_of([IsTrue(compare("=", left, right)), And([IsNull(left), IsNull(right)])])


def _is_null(expression: Expression) -> bool:
    if isinstance(expression, Constant):
        return not expression.value.is_valid
    return expression.type == pa.null()


def _require_ordered(expression: Expression) -> None:
    if not is_ordered(expression.type):
        raise InvalidRequestError(f"cannot compare values of type {describe(expression.type)}")
