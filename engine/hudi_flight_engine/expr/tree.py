"""The typed expression tree, which answers both for rows and for ranges of them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.expr import compute as pc
from hudi_flight_engine.expr.kinds import Values, is_ordered, nulls, repeat
from hudi_flight_engine.expr.ranges import ColumnPath, Ranges
from hudi_flight_engine.schema.infinity import replace_infinities

# BETWEEN, NULLIF and others repeat an operand, so a short text can mean a huge tree.
MAX_NODES = 500_000


class Outcomes(NamedTuple):
    """What a condition may be for some row. If neither, it is null for all of them."""

    true: bool
    false: bool


UNKNOWN = Outcomes(true=True, false=True)


class Expression(ABC):
    def __init__(self, type: pa.DataType, operands: Sequence[Expression] = ()) -> None:
        self.type = type
        self.reads: dict[ColumnPath, pa.DataType] = {
            path: read for operand in operands for path, read in operand.reads.items()
        }
        self.may_fail: bool = any(operand.may_fail for operand in operands)
        self.num_nodes: int = 1 + sum(operand.num_nodes for operand in operands)
        if self.num_nodes > MAX_NODES:
            raise InvalidRequestError("the expression is too large; use IN for lists of values")

    @abstractmethod
    def evaluate(self, rows: pa.RecordBatch) -> Values:
        """One value of `self.type` for each row."""

    def outcomes(self, ranges: Ranges) -> Outcomes:
        """What this condition may be within the ranges.

        With no better rule, a condition is tried on a column that has a single value. That lets
        any function of a partition column prune.
        """
        rows = self._possible_rows(ranges)
        if rows is None:
            return UNKNOWN
        try:
            results = self.evaluate(rows).to_pylist()
        except InvalidRequestError:
            return UNKNOWN
        return Outcomes(true=True in results, false=False in results)

    def only_values(self, path: ColumnPath, outcome: bool) -> Values | None:
        """The only values of a column that can give this outcome, if the condition lists them."""
        return None

    def _possible_rows(self, ranges: Ranges) -> pa.RecordBatch | None:
        if not self.reads:
            return _ONE_ROW
        (path, type), *others = self.reads.items()
        known = ranges.get(path)
        if known is None or others or len(path) > 1 or not is_ordered(type):
            return None
        values: list[pa.Scalar[Any] | None] = [None] if known.has_null else []
        if known.has_value:
            if known.low is None or known.low != known.high or pa.types.is_floating(type):
                return None
            values.append(known.low)
        return pa.record_batch({path[0]: replace_infinities(pa.array(values, type))})


class Column(Expression):
    """A column or a struct field, which is null where a struct above it is."""

    def __init__(self, path: ColumnPath, type: pa.DataType) -> None:
        super().__init__(pa.binary() if pa.types.is_fixed_size_binary(type) else type)
        self.path = path
        self.reads = {path: type}

    def evaluate(self, rows: pa.RecordBatch) -> Values:
        values: Values = rows.column(self.path[0])
        for name in self.path[1:]:
            values = pc.struct_field(values, [name])
        return values if values.type == self.type else values.cast(self.type)


class Constant(Expression):
    def __init__(self, value: pa.Scalar[Any]) -> None:
        super().__init__(value.type)
        self.value = value

    def evaluate(self, rows: pa.RecordBatch) -> Values:
        return repeat(self.value, rows.num_rows)


class Call(Expression):
    """A kernel over the values of its operands. Its type is what it makes of nulls."""

    def __init__(
        self, name: str, kernel: Callable[..., Values], operands: Sequence[Expression]
    ) -> None:
        self._name = name
        self._kernel = kernel
        self._operands = operands
        trial = self._run([nulls(1, operand.type) for operand in operands])
        super().__init__(trial.type, operands)
        self.may_fail = True

    def evaluate(self, rows: pa.RecordBatch) -> Values:
        return self._run([operand.evaluate(rows) for operand in self._operands])

    def _run(self, arguments: Sequence[Values]) -> Values:
        try:
            return self._kernel(*arguments)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowCapacityError) as error:
            raise InvalidRequestError(f"{self._name} failed: {error}") from error


_ONE_ROW = pa.record_batch({"": pa.nulls(1)})


def call(name: str, kernel: Callable[..., Values], *operands: Expression) -> Expression:
    """Apply a kernel, at once if the operands are constant, so that the result can prune."""
    node = Call(name, kernel, operands)
    if node.reads:
        return node
    try:
        return fold(node)
    except InvalidRequestError:
        # It may lie in a branch that no row takes.
        return node


def fold(expression: Expression) -> Constant:
    """The value of an expression that reads no column."""
    return Constant(expression.evaluate(_ONE_ROW)[0])


def evaluate_where(expression: Expression, rows: pa.RecordBatch, wanted: Values) -> Values:
    """Values for all rows, of which only the wanted ones mean anything or can raise an error."""
    if not expression.may_fail:
        return expression.evaluate(rows)
    values = expression.evaluate(rows.filter(wanted))
    positions = pc.subtract(pc.cumulative_sum(wanted.cast(pa.int64())), 1)
    return values.take(pc.if_else(wanted, positions, None))


def batches(rows: pa.Table, columns: frozenset[str]) -> list[pa.RecordBatch]:
    """The rows with only these columns, so that branches copy no more than they read."""
    narrow = rows.select(sorted(columns)) if columns else pa.table({"": pa.nulls(rows.num_rows)})
    return narrow.to_batches()
