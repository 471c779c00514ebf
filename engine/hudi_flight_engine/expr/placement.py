"""Where a constant lies among the values of a type, so that columns are compared uncast."""

from __future__ import annotations

import math
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from hudi_flight_engine.expr import kinds
from hudi_flight_engine.expr.casts import cast, is_text_literal, time_type
from hudi_flight_engine.expr.literals import Number
from hudi_flight_engine.expr.tree import Constant, fold

_MAX_FLOAT32 = float(np.finfo(np.float32).max)


class Placement(NamedTuple):
    """A value of the type with no other between it and the constant."""

    neighbour: pa.Scalar[Any]
    #: The constant is below (-1), equal to (0) or above (1) its neighbour.
    side: int = 0


def place(constant: Constant, type: pa.DataType) -> Placement:
    """Place a constant that is not null, or refuse it as not comparable."""
    if is_text_literal(constant):
        constant = _read_as(constant, type)
    kinds.common_type([type, constant.type])
    if pa.types.is_floating(type):
        return _among_floats(constant, type)
    if kinds.is_exact(type):
        return _among_steps(_exact(constant) * 10 ** kinds.digits(type)[1], type)
    if kinds.is_time(type):
        micros = kinds.steps_since_epoch(constant.value) * _micros_per_step(constant.type)
        return _among_steps(Fraction(micros, _micros_per_step(type)), type)
    return Placement(constant.value)


def _read_as(text: Constant, type: pa.DataType) -> Constant:
    if type == pa.string():
        return text
    written = text.value.as_py().strip()
    if kinds.is_exact(type) or (kinds.is_number(type) and written.lstrip("+-").isdigit()):
        return Number(written)
    return fold(cast(text, time_type(text, type) if kinds.is_time(type) else type))


def _among_floats(constant: Constant, type: pa.DataType) -> Placement:
    """A whole number stands only for the float that is printed like it, as it may be a key."""
    nearest, side = _as_float(constant, type), 0
    if isinstance(constant, Number) and constant.exact.denominator == 1:
        is_same = constant.exact == nearest or constant.spells_float(type)
        side = 0 if is_same else (constant.exact > nearest) - (constant.exact < nearest)
    return Placement(pa.scalar(nearest), side)


def _as_float(constant: Constant, type: pa.DataType) -> float:
    value = float(constant.value.as_py())
    if type == pa.float32() and kinds.is_exact(constant.type) and abs(value) <= _MAX_FLOAT32:
        # As in DuckDB, so that `= 0.1` finds the rows that were written as 0.1.
        return float(np.float32(value))
    return value


def _exact(constant: Constant) -> Fraction | float:
    if isinstance(constant, Number):
        return constant.exact
    value = constant.value.as_py()
    if math.isfinite(value):
        return Fraction(value)
    return -math.inf if value < 0 else math.inf


def _micros_per_step(type: pa.DataType) -> int:
    return kinds.MICROS_PER_DAY if type == pa.date32() else 1


def _among_steps(steps: Fraction | float, type: pa.DataType) -> Placement:
    """Place a number that is counted in the type's smallest steps."""
    neighbour: pa.Scalar[Any]
    if isinstance(type, pa.Decimal128Type | pa.Decimal256Type):
        whole, scale = kinds.digits(type)
        largest = 10 ** (whole + scale) - 1
        nearest = math.floor(min(max(steps, -largest), largest))
        neighbour = pa.scalar(Decimal(f"{nearest}e-{scale}"), type)
    else:
        limit = 2 ** (type.bit_width - 1)
        nearest = math.floor(min(max(steps, -limit), limit - 1))
        neighbour = pa.scalar(nearest, type)
    return Placement(neighbour, (steps > nearest) - (steps < nearest))
