"""Converts parsed JSON records to Arrow columns."""

import base64
import json
import math
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, time
from decimal import Decimal
from itertools import accumulate
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight.protocol.codec import JsonNumber
from hudi_flight_engine.errors import SchemaMismatchError
from hudi_flight_engine.spi import Array, cast_decimal

# TODO fold into a docstring (records.columns):
# Builds columns from JSON values.
#
# A column takes the table's type if every value fits it, and else the type that the values
# need. The schema strategy then decides, as it does for an upload.


class _Values(NamedTuple):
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

    def nulls(self) -> pa.BooleanArray:
        return pa.array([item is None for item in self.items], pa.bool_())

    def offsets(self) -> pa.Int32Array:
        return pa.array(accumulate((len(item or ()) for item in self.items), initial=0), pa.int32())

    def flattened(self, parts: Iterable[Iterable[Any]]) -> "_Values":
        pairs = [(each, row) for part, row in zip(parts, self.rows, strict=True) for each in part]
        return _Values(self.path, [each for each, _ in pairs], [row for _, row in pairs])


def records_to_table(records: Sequence[dict[str, Any]], schema: pa.Schema) -> pa.Table:
    """Only the columns that some record has are in the result."""
    columns = _fields(_Values("", records, range(len(records))), schema)
    if records and not columns:
        raise SchemaMismatchError("the records have no fields")
    return pa.table(columns)


def _fields(values: _Values, known: "Iterable[pa.Field[Any]]") -> dict[str, Array]:
    types = {field.name: field.type for field in known}
    objects = [item or {} for item in values.items]
    columns = {}
    for name in dict.fromkeys(name for item in objects for name in item):
        path = f"{values.path}.{name}" if values.path else name
        child = _Values(path, [item.get(name) for item in objects], values.rows)
        columns[name] = _array(child, types.get(name, pa.null()))
    return columns


def _array(values: _Values, target: pa.DataType) -> Array:
    if all(item is None for item in values.items):
        return pa.array(values.items, target)
    if pa.types.is_null(target):
        target = _guess(values.items)
    if isinstance(target, pa.StructType):
        return _struct(values, target)
    if isinstance(target, pa.MapType):
        return _map(values, target.key_type, target.item_type)
    if isinstance(target, pa.ListType):
        return _list(values, target.value_type)
    return _flat(values, target)


def _guess(items: Sequence[Any]) -> pa.DataType:
    """The type of a column that the table lacks."""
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


def _struct(values: _Values, target: pa.StructType) -> Array:
    values.require(dict, "an object")
    absent = {field.name: pa.nulls(len(values.items), field.type) for field in target}
    fields = absent | _fields(values, target)
    return pa.StructArray.from_arrays(list(fields.values()), list(fields), mask=values.nulls())


def _list(values: _Values, item_type: pa.DataType) -> Array:
    values.require(list, "a list")
    items = _array(values.flattened(item or () for item in values.items), item_type)
    return pa.ListArray.from_arrays(values.offsets(), items, mask=values.nulls())


def _map(values: _Values, key_type: pa.DataType, item_type: pa.DataType) -> Array:
    values.require(dict, "an object")
    objects = [item or {} for item in values.items]
    keys = _array(values.flattened(objects), key_type)
    items = _array(values.flattened(each.values() for each in objects), item_type)
    build: Callable[..., Array] = pa.MapArray.from_arrays  # the stubs lack this signature
    return build(values.offsets(), keys, items, mask=values.nulls())


def _flat(values: _Values, target: pa.DataType) -> Array:
    spelling = spelling_of(target)
    parsed = []
    for index, item in enumerate(values.items):
        try:
            parsed.append(None if item is None else spelling.parse(item))
        except (TypeError, ValueError, ArithmeticError):
            raise values.mismatch(index, spelling.expected) from None
    try:
        return narrow_if_lossless(pa.array(parsed), target)
    except MemoryError:  # Arrow's is an `ArrowException` too
        raise
    except (OverflowError, pa.ArrowException) as error:
        reason = f'column "{values.path}" has a value out of range: {error}'
        raise SchemaMismatchError(reason) from None


def narrow_if_lossless(array: Array, target: pa.DataType) -> Array:
    with suppress(pa.ArrowInvalid):
        is_decimal = pa.types.is_decimal(array.type)
        narrow = cast_decimal(array, target) if is_decimal else array.cast(target)
        if not pa.types.is_float32(target) or _reads_the_same(narrow, array):
            return narrow
    return array


def _reads_the_same(single: Array, double: Array) -> bool:
    """No float is exactly 0.1, but the nearest one prints as 0.1, so nothing is lost."""
    printed = single.cast(pa.string()).cast(pa.float64())
    exact = single.cast(pa.float64())
    same = pc.or_(pc.or_(pc.equal(printed, double), pc.equal(exact, double)), pc.is_nan(double))
    return bool(pc.all(same).as_py())


_BELOW_A_MICROSECOND = re.compile(r"[.,]\d{6}0*[1-9]")
_NON_FINITE = ("NaN", "Infinity", "-Infinity")
_INFINITIES = {"-infinity": datetime.min, "infinity": datetime.max, "+infinity": datetime.max}


class Spelling(NamedTuple):
    expected: str
    parse: Callable[[Any], object]
    """Raises `TypeError`, `ValueError` or `ArithmeticError` for anything else."""


def spelling_of(target: pa.DataType) -> Spelling:
    if isinstance(target, pa.TimestampType):
        if target.tz:
            return Spelling("an ISO 8601 timestamp, to the microsecond", _instant)
        return Spelling("an ISO 8601 timestamp with no offset, to the microsecond", _local_time)
    for matches, spelling in _SPELLINGS:
        if matches(target):
            return spelling
    return Spelling("a string", lambda value: _only(str, value))


def _only(kind: type, value: Any) -> Any:
    if type(value) is not kind:  # not isinstance, to which a bool is an int
        raise TypeError
    return value


def _number(value: Any) -> int | float:
    """A whole number stays exact, however it is written."""
    if isinstance(value, JsonNumber):
        exact = Decimal(value.digits)
        if -(2**63) <= exact < 2**63 and exact == exact.to_integral_value():
            return int(exact)
        if value.is_integer() and exact != int(value):  # only rounding made it whole
            raise ValueError
    return _float(value) if isinstance(value, float) else int(_only(int, value))


def _float(value: Any) -> float:
    if isinstance(value, JsonNumber) and (
        math.isinf(value) or (not value and Decimal(value.digits))
    ):
        raise OverflowError
    if isinstance(value, float) or value in _NON_FINITE:
        return float(value)
    if float(_only(int, value)) != value:
        raise ValueError
    return float(value)


def _decimal(value: Any) -> Decimal:
    digits = value.digits if isinstance(value, JsonNumber) else value
    number = Decimal(digits if isinstance(digits, str) else _only(int, digits))
    if not number.is_finite() or abs(number.adjusted()) > 76:
        raise ValueError
    return number


def _binary(value: Any) -> bytes:
    return base64.b64decode(_only(str, value), validate=True)


def _microseconds(value: Any) -> str:
    """Python would drop further digits without a word."""
    if _BELOW_A_MICROSECOND.search(value):
        raise ValueError
    return str(value)


def _infinity(value: Any) -> datetime | None:
    return _INFINITIES.get(_only(str, value).lower())


def _date(value: Any) -> date:
    end = _infinity(value)
    return end.date() if end else date.fromisoformat(value)


def _instant(value: Any) -> datetime:
    parsed = _infinity(value) or datetime.fromisoformat(_microseconds(value))
    return parsed.astimezone(UTC) if parsed.tzinfo else parsed.replace(tzinfo=UTC)


def _local_time(value: Any) -> datetime:
    parsed = _infinity(value) or datetime.fromisoformat(_microseconds(value))
    if parsed.tzinfo:
        raise ValueError
    return parsed


def _time_of_day(value: Any) -> time:
    parsed = time.fromisoformat(_microseconds(value))
    if parsed.tzinfo:
        raise ValueError
    return parsed


_SPELLINGS: tuple[tuple[Callable[[pa.DataType], bool], Spelling], ...] = (
    (pa.types.is_boolean, Spelling("true or false", lambda value: _only(bool, value))),
    (pa.types.is_integer, Spelling("a whole number", _number)),
    (pa.types.is_floating, Spelling("a number that a double can hold", _float)),
    (pa.types.is_decimal, Spelling("a decimal number", _decimal)),
    (pa.types.is_date, Spelling("a date like 2026-03-15", _date)),
    (pa.types.is_time, Spelling("a time like 14:25:30", _time_of_day)),
    (pa.types.is_binary, Spelling("base64 text", _binary)),
    (pa.types.is_fixed_size_binary, Spelling("base64 text", _binary)),
)
