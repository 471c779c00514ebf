"""Builds columns from JSON values.

A column takes the table's type if every value fits it, and else the type that the values
need. The schema strategy then decides, as it does for an upload.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.errors import SchemaMismatchError
from hudi_flight_engine.schema.lossless import cast_decimal
from hudi_flight_engine.schema.nested import Array
from hudi_flight_server.records.scalars import spelling_of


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


def to_table(records: Sequence[dict[str, Any]], schema: pa.Schema) -> pa.Table:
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
        return narrowed(pa.array(parsed), target)
    except MemoryError:  # Arrow's is an `ArrowException` too
        raise
    except (OverflowError, pa.ArrowException) as error:
        reason = f'column "{values.path}" has a value out of range: {error}'
        raise SchemaMismatchError(reason) from None


def narrowed(array: Array, target: pa.DataType) -> Array:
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
