"""Awkward numbers of every type, and what it means that a cast left one as it was."""

import math
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pyarrow as pa

STORED_TYPES = [
    *(pa.int32(), pa.int64(), pa.float32(), pa.float64()),
    *(pa.decimal128(*digits) for digits in [(5, 2), (18, 0), (38, 0), (38, 30), (38, 38)]),
]
SENT_TYPES = [
    *STORED_TYPES,
    *(pa.int8(), pa.uint32(), pa.uint64(), pa.float16()),
    *(pa.decimal32(9, 4), pa.decimal64(18, 9), pa.decimal128(38, -3)),
    *(pa.decimal256(76, 0), pa.decimal256(76, 50)),
]
_EDGES = [2**bits + step for bits in (7, 24, 31, 53, 63) for step in (-1, 0, 1)]


def number_text(random):
    """A JSON number: at the edge of some type, or of any length and size."""
    sign = random.choice(["", "-"])
    if random.random() < 0.3:
        return f"{sign}{random.choice(_EDGES)}"
    digits = random.randrange(1, 10 ** random.choice([1, 3, 9, 18, 37, 45, 80]))
    exponent = random.choice([0, 0, -1, -3, -len(str(digits)), -45, 20, 60, 400, -400])
    number = Decimal(f"{sign}{digits}e{exponent}")
    return format(number, "e" if abs(exponent) > 45 or random.random() < 0.2 else "f")


def numbers(random, kind, count):
    """Python values that the type holds. The first is 0, which every type does."""
    found = [Decimal(0) if pa.types.is_decimal(kind) else 0]
    while len(found) < count:
        number = Decimal(number_text(random))
        if pa.types.is_floating(kind):
            with np.errstate(over="ignore"):
                found.append(float(np.dtype(f"f{kind.byte_width}").type(number)))
        elif pa.types.is_decimal(kind):
            steps = int(Fraction(number) * Fraction(10) ** kind.scale)
            whole = steps % 10**kind.precision if abs(steps) >= 10**kind.precision else steps
            found.append(Decimal(f"{whole}e{-kind.scale}"))
        elif np.iinfo(str(kind)).min <= number <= np.iinfo(str(kind)).max:
            found.append(int(number))
    return found


def make_array(values, kind):
    if pa.types.is_decimal(kind) and kind.scale < 0:  # which Arrow does not take from Python
        steps = [int(Fraction(value) / 10**-kind.scale) for value in values]
        return pa.array(steps, pa.decimal128(kind.precision, 0)).view(kind)
    return pa.array(values, kind)


def exact_values(value, kind):
    """A float stands both for its exact value and for the shortest text that gives it."""
    if not pa.types.is_floating(kind):
        return {Fraction(value)}
    if not math.isfinite(value):
        return {str(value)}
    return {
        Fraction(value),
        Fraction(str(np.float32(value)) if kind.bit_width < 64 else str(value)),
    }


def matches_text(text, value, kind):
    """Whether a stored value is the number that was written. A float's digits go on for ever."""
    if Fraction(text) in exact_values(value, kind):
        return True
    last_place = Fraction(10) ** Decimal(text).as_tuple().exponent
    is_float = pa.types.is_floating(kind) and math.isfinite(value)
    return is_float and 2 * abs(Fraction(value) - Fraction(text)) <= last_place
