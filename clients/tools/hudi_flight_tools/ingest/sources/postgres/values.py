"""The column type for each PostgreSQL type, and the parsing of whole columns from its text.

Both `COPY` and the log give values as text, in the formats that `source.SESSION_SETTINGS` fixes.
A type that has no entry here stays that text, which is always exact.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.spi import MAX_PRECISION, Array, nulls
from hudi_flight_tools.ingest.decoding.storable import (
    LossPolicy,
    decimal_type,
    parse_decimals,
    parse_iso_times,
    string_buffers,
    validity_buffer,
)

_ARROW_TYPES: dict[str, pa.DataType] = {
    "bool": pa.bool_(),
    "int2": pa.int32(),
    "int4": pa.int32(),
    "int8": pa.int64(),
    "oid": pa.int64(),
    "float4": pa.float32(),
    "float8": pa.float64(),
    "bytea": pa.binary(),
    "date": pa.date32(),
    "timestamp": pa.timestamp("us"),
    "timestamptz": pa.timestamp("us", "UTC"),
}
_NOT_IN_KEYS = ("float4", "float8")
_QUOTE, _BACKSLASH, _COMMA, _OPEN, _CLOSE = b'"\\,{}'


class ArrayShapeError(ValueError):
    """An array has several dimensions, or does not start at 1, so no list can stand for it."""


@dataclass(frozen=True)
class ColumnType:
    """How the text of a source column is stored."""

    name: str = "text"
    """A built-in type, such as `int4`, or `hex` for bytes that are stored as their digits."""
    modifier: int = -1
    """The `atttypmod` of a `numeric`, which holds its precision and scale."""
    is_array: bool = False

    @property
    def arrow(self) -> pa.DataType:
        return pa.list_(self._element) if self.is_array else self._element

    @property
    def exceeds_decimal(self) -> bool:
        """Whether it is a `numeric` that allows more digits than any decimal column holds."""
        if self.name != "numeric":
            return False
        precision, scale = self._digits
        return (
            precision is None
            or scale is None
            or max(precision - min(scale, 0), scale) > (MAX_PRECISION)
        )

    def for_key(self) -> "ColumnType":
        """Return the type in a key, where Hudi allows no floats, bytes or lists."""
        if self.is_array or self.name in _NOT_IN_KEYS:
            return ColumnType()
        return ColumnType("hex") if self.name == "bytea" else self

    def parse(self, text: Array, policy: LossPolicy) -> Array:
        """Convert a column of text, or raise `ValueError`."""
        if text.null_count == len(text):
            return nulls(len(text), self.arrow)
        if not self.is_array:
            return self._parse_elements(text, policy)
        offsets, elements = split_arrays(text)
        values = self._parse_elements(elements, policy)
        lists: Array = pa.ListArray.from_arrays(offsets, values, mask=text.is_null())
        return lists

    @property
    def _element(self) -> pa.DataType:
        if self.name == "numeric":
            return decimal_type(*self._digits)
        return _ARROW_TYPES.get(self.name, pa.string())

    @property
    def _digits(self) -> tuple[int | None, int | None]:
        if self.modifier < 0:
            return None, None
        packed = self.modifier - 4
        return packed >> 16, ((packed & 0x7FF) ^ 1024) - 1024  # the scale has 11 bits and a sign

    def _parse_elements(self, text: Any, policy: LossPolicy) -> Array:
        parsed: Array
        match self.name:
            case "bool":
                parsed = pc.equal(text, pa.scalar("t"))
            case "numeric":
                parsed = parse_decimals(text, self._element, policy)
            case "date" | "timestamp" | "timestamptz":
                parsed = parse_iso_times(text, self._element, policy)
            case "time":  # with six digits after the point, as from every other source
                parsed = pc.binary_replace_slice(pc.ascii_rpad(text, 15, "0"), 8, 9, ".")
            case "hex":
                parsed = pc.binary_replace_slice(text, 0, 2, "")
            case "bytea":
                parsed = _from_hex(pc.binary_replace_slice(text, 0, 2, ""))
            case _:
                parsed = text.cast(self._element)
        return parsed


def choose_type(name: str, modifier: int, *, is_array: bool) -> ColumnType:
    """Return the type for a built-in type's name. Those that stay text are all the same."""
    if name == "numeric":
        return ColumnType(name, modifier, is_array)
    return ColumnType(name if name in _ARROW_TYPES or name == "time" else "text", -1, is_array)


def is_widening(old: Any, new: Any) -> bool:
    """Whether a column of the type `new` holds every number that one of the type `old` does."""
    if pa.types.is_list(old) and pa.types.is_list(new):
        return is_widening(old.value_type, new.value_type)
    if not pa.types.is_decimal(new):
        wider = {pa.int32(): (pa.int64(), pa.float64()), pa.float32(): (pa.float64(),)}
        return new in wider.get(old, ())
    whole = new.precision - new.scale
    if pa.types.is_decimal(old):
        return bool(new.scale >= old.scale and whole >= old.precision - old.scale)
    return pa.types.is_integer(old) and whole >= len(str(2 ** (old.bit_width - 1)))


def split_arrays(text: Array) -> tuple[Any, Array]:
    """Split arrays like `{1,NULL,"a \\"b\\""}` into the offsets of lists, and their elements."""
    offsets, data = string_buffers(text.fill_null("{}"))
    firsts, lasts = offsets[:-1], offsets[1:] - 1
    if (data[firsts] != _OPEN).any() or (data[firsts + 1] == _OPEN).any():
        raise ArrayShapeError("it has several dimensions, or does not start at 1")

    is_escape = _find_escapes(data)
    is_quote = data == _QUOTE
    is_quote[1:] &= ~is_escape[:-1]
    is_quoted = np.logical_xor.accumulate(is_quote)
    ends_element = (data == _COMMA) & ~is_quoted
    ends_element[lasts[lasts > firsts + 1]] = True
    is_content = ~(is_escape | is_quote | ends_element)
    is_content[firsts] = is_content[lasts] = False

    ends = np.flatnonzero(ends_element)
    bounds = np.zeros(len(ends) + 1, np.int32)
    bounds[1:] = np.cumsum(is_content, dtype=np.int32)[ends]
    buffers: list[Any] = [None, pa.py_buffer(bounds.data), pa.py_buffer(data[is_content].data)]
    elements: Any = pa.Array.from_buffers(pa.string(), len(ends), buffers)
    is_null = pc.and_(pc.equal(elements, pa.scalar("NULL")), pa.array(~is_quote[ends - 1]))
    list_offsets = pa.array(np.searchsorted(ends, offsets).astype(np.int32))
    return list_offsets, pc.if_else(is_null, None, elements)


def _find_escapes(data: Any) -> Any:
    """Mark the backslashes that escape the next byte: the first, third and so on of each run."""
    places = np.flatnonzero(data == _BACKSLASH)
    run_starts = np.maximum.accumulate(np.where(np.diff(places, prepend=-2) > 1, places, 0))
    is_escape = np.zeros(len(data), np.bool_)
    is_escape[places[(places - run_starts) % 2 == 0]] = True
    return is_escape


def _from_hex(digits: Array) -> Array:
    offsets, data = string_buffers(digits)
    content = pa.py_buffer(bytes.fromhex(data.tobytes().decode()))
    buffers = [validity_buffer(digits), pa.py_buffer((offsets // 2).data), content]
    return pa.Array.from_buffers(pa.binary(), len(digits), buffers)
