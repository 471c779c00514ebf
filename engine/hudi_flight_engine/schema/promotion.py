"""Type promotion: which changes of a column's type Hudi allows, and what they do to stored values.

No file is rewritten when a type changes. Each read converts the old values instead, so `promote`
must give exactly what Hudi's own readers give.
"""

import json
from dataclasses import replace
from enum import Enum

import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.schema.avro import compact_json, decimal_size, fixed_size
from hudi_flight_engine.schema.column_types import MAX_PRECISION, stored_type
from hudi_flight_engine.schema.columns import Array, SchemaNode, is_bytes, is_text, nulls
from hudi_flight_engine.schema.leaf_casts import (
    cast_leaf,
    float_text,
    float_to_double,
    text_to_decimal,
)

_NUMBERS = (pa.int32(), pa.int64(), pa.float32(), pa.float64())
"""Each of these may be promoted to any later one."""
_PRINTABLE = (pa.types.is_integer, pa.types.is_decimal, pa.types.is_date, is_text, is_bytes)


class TypeChange(Enum):
    """What it takes to change a leaf's type."""

    BY_NAME = "any table can make it"
    ON_READ = "it needs schema-on-read"
    REFUSED = "Hudi cannot make it"


def classify_change(column: SchemaNode, to: pa.DataType) -> TypeChange:
    """Say whether a leaf can change to this type, and whether that needs schema-on-read."""
    old = column.leaf
    if pa.types.is_decimal(old) and pa.types.is_decimal(to):
        if not _keeps_digits(old, to) or safe_decimal(column, to.precision, to.scale) != to:
            return TypeChange.REFUSED
        same_size = fixed_size(column) == decimal_size(to.precision)
        return TypeChange.BY_NAME if same_size else TypeChange.ON_READ
    if old in _NUMBERS and to in (*_NUMBERS[_NUMBERS.index(old) :], pa.string()):
        return TypeChange.BY_NAME
    if {old, to} == {pa.string(), pa.binary()}:
        return TypeChange.BY_NAME
    if pa.types.is_decimal(to):
        allowed = old in (*_NUMBERS, pa.string())
    elif to == pa.string():
        allowed = old == pa.date32() or pa.types.is_decimal(old)
    else:
        allowed = (old, to) == (pa.string(), pa.date32())
    return TypeChange.ON_READ if allowed else TypeChange.REFUSED


def safe_decimal(column: SchemaNode, precision: int, scale: int) -> pa.DataType | None:
    """Return the narrowest decimal of this scale, from `precision` up, that a column can become.

    Hudi rescales stored values only when their size changes: given one more digit of scale in the
    same number of bytes, Spark's next rewrite would turn 1.50 into 0.150.
    """
    rescales = pa.types.is_decimal(column.leaf) and column.leaf.scale != scale
    min_size = (fixed_size(column) or 0) + rescales
    wide_enough = (p for p in range(precision, MAX_PRECISION + 1) if decimal_size(p) >= min_size)
    return next((pa.decimal128(digits, scale) for digits in wide_enough), None)


def retyped_leaf(column: SchemaNode, to: pa.DataType) -> SchemaNode:
    """Return the column with a new type. It loses its default, unless that suits the new type."""
    attributes = json.loads(column.avro_attributes or "{}")
    if not (column.leaf in _NUMBERS and to in _NUMBERS and "default" in attributes):
        attributes.pop("default", None)
        attributes |= {"default": None} if column.optional else {}
    return replace(
        column, leaf=to, avro_type=None, symbols=(), avro_attributes=compact_json(attributes)
    )


def can_fail(old: pa.DataType, to: pa.DataType) -> bool:
    """Whether an allowed change may meet a stored value that the new type cannot hold."""
    if pa.types.is_decimal(to):
        return not pa.types.is_decimal(old)
    return old != to and (old == pa.binary() or to == pa.date32())


def can_round(old: pa.DataType, to: pa.DataType) -> bool:
    """Whether an allowed change may give a stored value as another number."""
    if pa.types.is_decimal(to):
        return pa.types.is_floating(old) or old == pa.string()
    is_exact = (old, to) == (pa.int32(), pa.float64())
    return pa.types.is_integer(old) and pa.types.is_floating(to) and not is_exact


def would_round(values: Array, to: pa.DataType) -> bool:
    """Whether a change that `can_round` does round any of these values."""
    try:
        if values.type != pa.string():
            cast_leaf(values, to)
            return False
        promoted = _promote_through_text(values, to)
        # Doubles show up the tiny values, whose exponents Arrow's decimal parser cannot take.
        if not promoted.cast(pa.string()).cast(pa.float64()).equals(values.cast(pa.float64())):
            return True
        return not values.cast(pa.decimal256(76, promoted.type.scale)).cast(to).equals(promoted)
    except pa.ArrowInvalid:
        return True


def preserves_order(old: pa.DataType, column: SchemaNode) -> bool:
    """Whether a plain cast of a file's bounds still bounds its promoted values."""
    to, stored = column.type, stored_type(old)
    if pa.types.is_timestamp(old) and pa.types.is_timestamp(to):
        return old.unit != "ns" and not is_mislabelled(old, column)
    if pa.types.is_decimal(old) and pa.types.is_decimal(to):
        return _keeps_digits(old, to)
    if stored == pa.int32():
        return to in (pa.int32(), pa.int64(), pa.float64())
    return stored == to


def promote(values: Array, column: SchemaNode) -> Array:
    """Convert a file's values to the type that their column has now.

    Raises `ArrowNotImplementedError` if no promotion leads there, and `ArrowInvalid` for a bad
    value.
    """
    old, to = values.type, column.type
    if is_mislabelled(old, column):
        return values.view(column.leaf).cast(to)
    if old == to:
        return values
    if pa.types.is_null(old):
        return nulls(len(values), to)
    if pa.types.is_timestamp(old) and pa.types.is_timestamp(to):
        return values.cast(to, safe=old.unit != "ns")
    if old == pa.float32() and to == pa.float64():
        return float_to_double(values)
    if _is_number(old) and pa.types.is_floating(to):
        return values.cast(to, safe=False)
    if _casts_plainly(old, to):
        return values.cast(to)
    return _promote_through_text(values, to)


def _casts_plainly(old: pa.DataType, to: pa.DataType) -> bool:
    if pa.types.is_decimal(old) and pa.types.is_decimal(to):
        return _keeps_digits(old, to)
    families = (pa.types.is_integer, pa.types.is_date, pa.types.is_time, is_bytes)
    return any(is_member(old) and is_member(to) for is_member in families)


def _promote_through_text(values: Array, to: pa.DataType) -> Array:
    """Convert through text. That also serves files two changes behind: date, string, binary."""
    old = values.type
    if pa.types.is_floating(old):
        text = float_text(values)
    elif any(is_member(old) for is_member in _PRINTABLE):
        text = values.cast(pa.string())
    else:
        raise pa.ArrowNotImplementedError
    if pa.types.is_decimal(to):
        return text_to_decimal(text, to.precision, to.scale)
    if to == pa.date32():
        # Java takes a month or day of one digit.
        padded: Array = pc.replace_substring_regex(text, pattern=r"-(\d)\b", replacement=r"-0\1")
        return padded.cast(to)
    if to in (pa.string(), pa.binary()):
        return text.cast(to)
    raise pa.ArrowNotImplementedError


def is_mislabelled(old: pa.DataType, column: SchemaNode) -> bool:
    """Whether a file's timestamps are labelled with another type than the one they are in.

    Old Hudi releases wrote milliseconds under the label of microseconds, and local timestamps under
    no label. Hudi's readers trust the table's schema over the file's.
    """
    stored = column.leaf
    if not pa.types.is_timestamp(stored):
        return False
    if old == pa.int64():
        return stored.tz is None
    return stored.unit == "ms" and pa.types.is_timestamp(old) and old.unit == "us"


def _is_number(data_type: pa.DataType) -> bool:
    return pa.types.is_integer(data_type) or pa.types.is_floating(data_type)


def _keeps_digits(old: pa.DataType, to: pa.DataType) -> bool:
    if not (pa.types.is_decimal(old) and pa.types.is_decimal(to)):
        return False
    return bool(0 <= to.scale - old.scale <= to.precision - old.precision)
