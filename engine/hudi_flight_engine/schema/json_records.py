"""Converts JSON records that are already parsed into Arrow columns, without changing any value.

A column takes the table's type if every value fits it, and otherwise the type that the values
need. The schema strategy then decides, as it does for an upload.

This runs Python for each value. It serves the records of a JSON request, and the rare input of a
load or an ingest that Arrow's own JSON reader cannot read.

A fraction may be a subclass of `float` with a `digits` attribute, which holds the number as it was
written. A decimal column then gets all of its digits.
"""

from __future__ import annotations

import base64
import json
import math
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, time
from decimal import Decimal
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.errors import SchemaMismatchError
from hudi_flight_engine.schema.columns import Array
from hudi_flight_engine.schema.leaf_casts import cast_decimal

_BELOW_A_MICROSECOND = re.compile(r"[.,]\d{6}0*[1-9]")
_NON_FINITE = ("NaN", "Infinity", "-Infinity")
_INFINITIES = {"-infinity": datetime.min, "infinity": datetime.max, "+infinity": datetime.max}


def records_to_table(records: Sequence[dict[str, Any]], schema: pa.Schema) -> pa.Table:
    """Convert records, guided by the table's schema. A column that no record has is left out."""
    columns = _build_fields(_JsonValues("", records, range(len(records))), schema)
    if records and not columns:
        raise SchemaMismatchError("the records have no fields")
    return pa.table(columns)


def lacks_member(record: Any, path: Sequence[str]) -> bool:
    """Tell whether a record leaves out the member at a path, as opposed to sending a null.

    Both become a null in Arrow, but only an explicit null may name the null partition or erase a
    stored value. A null in place of a parent object counts as a null for its members.
    """
    for name in path:
        if not isinstance(record, dict):
            return False
        if name not in record:
            return True
        record = record[name]
    return False


def narrow_if_lossless(array: Array, target: pa.DataType) -> Array:
    """Cast to `target` if that changes no value, and otherwise return the array as it is."""
    with suppress(pa.ArrowInvalid):
        is_decimal = pa.types.is_decimal(array.type)
        narrow = cast_decimal(array, target) if is_decimal else array.cast(target)
        if not pa.types.is_float32(target) or _prints_the_same(narrow, array):
            return narrow
    return array


def _prints_the_same(single: Array, double: Array) -> bool:
    """Whether floats print as these doubles do, as the nearest float to 0.1 prints as 0.1."""
    printed = single.cast(pa.string()).cast(pa.float64())
    exact = single.cast(pa.float64())
    same = pc.or_(pc.or_(pc.equal(printed, double), pc.equal(exact, double)), pc.is_nan(double))
    return bool(pc.all(same).as_py())


class _JsonValues(NamedTuple):
    """The values of one column or nested field, and the record that each came from."""

    path: str
    items: Sequence[Any]
    rows: Sequence[int]

    def mismatch(self, index: int, expected: str) -> SchemaMismatchError:
        found = json.dumps(self.items[index])[:80]
        return SchemaMismatchError(
            f'column "{self.path}", row {self.rows[index]}: expected {expected}, not {found}'
        )

    def require(self, kind: type, expected: str) -> None:
        for index, item in enumerate(self.items):
            if item is not None and not isinstance(item, kind):
                raise self.mismatch(index, expected)

    def null_mask(self) -> pa.BooleanArray:
        return pa.array([item is None for item in self.items], pa.bool_())

    def offsets(self) -> pa.Int32Array:
        return pa.array(accumulate((len(item or ()) for item in self.items), initial=0), pa.int32())

    def flatten(self, parts: Iterable[Iterable[Any]]) -> _JsonValues:
        """Join the elements of each value, which `parts` lists, and remember their records."""
        pairs = [(each, row) for part, row in zip(parts, self.rows, strict=True) for each in part]
        return _JsonValues(self.path, [each for each, _ in pairs], [row for _, row in pairs])


def _build_fields(values: _JsonValues, known: Iterable[pa.Field[Any]]) -> dict[str, Array]:
    types = {field.name: field.type for field in known}
    objects = [item or {} for item in values.items]
    columns = {}
    for name in dict.fromkeys(name for item in objects for name in item):
        path = f"{values.path}.{name}" if values.path else name
        child = _JsonValues(path, [item.get(name) for item in objects], values.rows)
        columns[name] = _build_array(child, types.get(name, pa.null()))
    return columns


def _build_array(values: _JsonValues, target: pa.DataType) -> Array:
    if all(item is None for item in values.items):
        return pa.array(values.items, target)
    if pa.types.is_null(target):
        target = _infer_type(values.items)
    if isinstance(target, pa.StructType):
        return _build_struct(values, target)
    if isinstance(target, pa.MapType):
        return _build_map(values, target.key_type, target.item_type)
    if isinstance(target, pa.ListType):
        return _build_list(values, target.value_type)
    return _build_scalars(values, target)


def _infer_type(items: Sequence[Any]) -> pa.DataType:
    """Choose the type of a column that the table lacks. Nested types are filled in later."""
    first = next(item for item in items if item is not None)
    if isinstance(first, dict):
        return pa.struct([])
    if isinstance(first, list):
        return pa.list_(pa.null())
    if isinstance(first, str):
        return pa.string()
    if isinstance(first, bool):
        return pa.bool_()
    return pa.float64() if any(isinstance(item, float) for item in items) else pa.int64()


def _build_struct(values: _JsonValues, target: pa.StructType) -> Array:
    values.require(dict, "an object")
    absent = {field.name: pa.nulls(len(values.items), field.type) for field in target}
    fields = absent | _build_fields(values, target)
    return pa.StructArray.from_arrays(list(fields.values()), list(fields), mask=values.null_mask())


def _build_list(values: _JsonValues, item_type: pa.DataType) -> Array:
    values.require(list, "a list")
    items = _build_array(values.flatten(item or () for item in values.items), item_type)
    return pa.ListArray.from_arrays(values.offsets(), items, mask=values.null_mask())


def _build_map(values: _JsonValues, key_type: pa.DataType, item_type: pa.DataType) -> Array:
    values.require(dict, "an object")
    objects = [item or {} for item in values.items]
    keys = _build_array(values.flatten(objects), key_type)
    items = _build_array(values.flatten(each.values() for each in objects), item_type)
    build: Callable[..., Array] = pa.MapArray.from_arrays  # the stubs lack this signature
    return build(values.offsets(), keys, items, mask=values.null_mask())


def _build_scalars(values: _JsonValues, target: pa.DataType) -> Array:
    parse, expected = _choose_parser(target)
    parsed = []
    for index, item in enumerate(values.items):
        try:
            parsed.append(None if item is None else parse(item))
        except (TypeError, ValueError, ArithmeticError):
            raise values.mismatch(index, expected) from None
    try:
        return narrow_if_lossless(pa.array(parsed), target)
    except MemoryError:  # Arrow's is an `ArrowException` too
        raise
    except (OverflowError, pa.ArrowException) as error:
        reason = f'column "{values.path}" has a value out of range: {error}'
        raise SchemaMismatchError(reason) from None


def _choose_parser(target: pa.DataType) -> tuple[Callable[[Any], object], str]:
    """Return the function that parses one value of a scalar type, and what it expects, in words.

    The function raises `TypeError`, `ValueError` or `ArithmeticError` for anything else.
    """
    if isinstance(target, pa.TimestampType):
        if target.tz:
            return _parse_instant, "an ISO 8601 timestamp, to the microsecond"
        return _parse_local_time, "an ISO 8601 timestamp with no offset, to the microsecond"
    if pa.types.is_boolean(target):
        return partial(_require_type, bool), "true or false"
    if pa.types.is_integer(target):
        return _parse_integer, "a whole number"
    if pa.types.is_floating(target):
        return _parse_float, "a number that a double can hold"
    if pa.types.is_decimal(target):
        return _parse_decimal, "a decimal number"
    if pa.types.is_date(target):
        return _parse_date, "a date like 2026-03-15"
    if pa.types.is_time(target):
        return _parse_time_of_day, "a time like 14:25:30"
    if pa.types.is_binary(target) or pa.types.is_fixed_size_binary(target):
        return _parse_base64, "base64 text"
    return partial(_require_type, str), "a string"


def _require_type(kind: type, value: Any) -> Any:
    if type(value) is not kind:  # not isinstance, to which a bool is an int
        raise TypeError
    return value


def _parse_integer(value: Any) -> int | float:
    """Parse a whole number exactly, however it is written. A fraction may widen the column."""
    if hasattr(value, "digits"):
        exact = Decimal(value.digits)
        if -(2**63) <= exact < 2**63 and exact == exact.to_integral_value():
            return int(exact)
        if value.is_integer() and exact != int(value):  # only rounding made it whole
            raise ValueError
    return _parse_float(value) if isinstance(value, float) else int(_require_type(int, value))


def _parse_float(value: Any) -> float:
    if hasattr(value, "digits") and (math.isinf(value) or (not value and Decimal(value.digits))):
        raise OverflowError
    if isinstance(value, float) or value in _NON_FINITE:
        return float(value)
    if float(_require_type(int, value)) != value:
        raise ValueError
    return float(value)


def _parse_decimal(value: Any) -> Decimal:
    digits = getattr(value, "digits", value)
    number = Decimal(digits if isinstance(digits, str) else _require_type(int, digits))
    if not number.is_finite() or abs(number.adjusted()) > 76:
        raise ValueError
    return number


def _parse_base64(value: Any) -> bytes:
    return base64.b64decode(_require_type(str, value), validate=True)


def _parse_date(value: Any) -> date:
    infinity = _parse_infinity(value)
    return infinity.date() if infinity else date.fromisoformat(value)


def _parse_instant(value: Any) -> datetime:
    parsed = _parse_infinity(value) or datetime.fromisoformat(_require_microseconds(value))
    return parsed.astimezone(UTC) if parsed.tzinfo else parsed.replace(tzinfo=UTC)


def _parse_local_time(value: Any) -> datetime:
    parsed = _parse_infinity(value) or datetime.fromisoformat(_require_microseconds(value))
    if parsed.tzinfo:
        raise ValueError
    return parsed


def _parse_time_of_day(value: Any) -> time:
    parsed = time.fromisoformat(_require_microseconds(value))
    if parsed.tzinfo:
        raise ValueError
    return parsed


def _parse_infinity(value: Any) -> datetime | None:
    return _INFINITIES.get(_require_type(str, value).lower())


def _require_microseconds(value: Any) -> str:
    """Refuse digits below a microsecond, which Python would drop silently."""
    if _BELOW_A_MICROSECOND.search(value):
        raise ValueError
    return str(value)
