"""Turning Arrow columns into CSV and JSON text, with kernels rather than Python per value.

The command line prints with this too, so importing it does not load the engine.
"""

from __future__ import annotations

import base64
import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute

Values: TypeAlias = Any
"""An Arrow array. The stubs cannot follow a dispatch on its type."""

pc: Any = pyarrow.compute
_types = pa.types

# What JSON must escape, and what would drive a terminal or turn its text around.
_UNPRINTABLE = [*range(0x20), *range(0x7F, 0xA0), *range(0x2028, 0x202F), *range(0x2066, 0x206A)]
_ANY_UNPRINTABLE = "[" + "".join(f"\\x{{{point:x}}}" for point in _UNPRINTABLE) + "]"
_DATETIME_EXTREMES = [datetime.min, datetime.max]
_NOT_FINITE = {"nan": "NaN", "-nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}

# What a spreadsheet would run, after any apostrophes; and signed numbers, which are harmless.
_FORMULA = r"^'*(\s*[=+\-@\x{ff1d}\x{ff0b}\x{ff0d}\x{ff20}]|[\t\r\n])"
_NUMBER = r"^'* *[-+](\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)? *$"


@dataclass
class CsvWriter:
    """Encodes rows as CSV. Text is always quoted, and a null is an empty cell.

    If formulas are escaped, the last heading that is a plain name has no quotes. That means nothing
    to other readers, and tells `load` to undo the escapes.
    """

    escape_formulas: bool = True
    num_escaped: int = 0

    def header(self, names: Sequence[str]) -> pa.Buffer:
        cells = self._cells(pa.array(names, pa.string()), is_alone=False).to_pylist()
        plain = [place for place, name in enumerate(names) if name.isidentifier()]
        if plain and self.escape_formulas:
            cells[plain[-1]] = names[plain[-1]]
        return pa.py_buffer(f"{','.join(cells)}\n".encode())

    def lines(self, columns: Sequence[Values]) -> pa.Buffer:
        is_alone = len(columns) == 1
        null = '""' if is_alone else ""  # readers skip an empty line
        cells = [self._cells(column, is_alone).fill_null(null) for column in columns]
        return _concat_bytes(concat_text(pc.binary_join_element_wise(*cells, ","), "\n"))

    def _cells(self, values: Values, is_alone: bool) -> Values:
        text = to_text(values)
        if is_number(values.type) or _types.is_boolean(values.type):
            return text
        if self.escape_formulas:
            text, count = escape_formulas(text, is_alone=is_alone)
            self.num_escaped += count
        return concat_text('"', pc.replace_substring(text, '"', '""'), '"')


def json_lines(rows: pa.RecordBatch) -> pa.Buffer:
    """Encode rows as strict JSON, one object to a line.

    NaN and the infinities become strings. So do decimals, to stay exact.
    """
    objects = _json_objects(rows.schema.names, rows.columns, rows.num_rows)
    return _concat_bytes(concat_text(objects, "\n"))


def to_text(values: Values) -> Values:
    """Convert values to text. Times are ISO 8601, bytes are base64, and nested values are JSON.

    Nulls stay null.
    """
    type = values.type
    if _types.is_dictionary(type):
        return to_text(values.dictionary_decode())
    if _is_nested(type):
        return _nested_json(values)
    if _types.is_floating(type):
        return _float_text(values)
    if _types.is_decimal(type):
        return _decimal_text(values)
    if _types.is_timestamp(type) or _types.is_date(type) or _types.is_time(type):
        return _time_text(values)
    if _is_bytes(type):
        return _base64(values.cast(pa.binary()))
    if _types.is_interval(type) or _types.is_union(type):  # only SQL makes these
        return pa.array([None if one is None else str(one) for one in values.to_pylist()], "string")
    return values.cast(pa.string())


def to_json(values: Values) -> Values:
    """Convert each value to JSON text. Nulls become the text `null`."""
    type = values.type
    if _types.is_dictionary(type):
        return to_json(values.dictionary_decode())
    if _is_nested(type):
        return _nested_json(values).fill_null("null")
    text = to_text(values)
    if _types.is_floating(type):
        text = pc.if_else(pc.is_finite(values), text, concat_text('"', text, '"'))
    elif not (_types.is_integer(type) or _types.is_boolean(type)):
        text = _json_strings(text)
    return text.fill_null("null")


def concat_text(*parts: Values) -> Values:
    """Concatenate arrays and constants value by value. Parts that are None are skipped."""
    return pc.binary_join_element_wise(*(part for part in parts if part is not None), "")


def is_number(type: pa.DataType) -> bool:
    return _types.is_integer(type) or _types.is_floating(type) or _types.is_decimal(type)


def is_string_type(type: pa.DataType) -> bool:
    return type in (pa.string(), pa.large_string(), pa.string_view())


def escape_formulas(text: Any, *, is_alone: bool = False) -> tuple[Any, int]:
    """Put an apostrophe before text that a spreadsheet would run as a formula.

    Returns the text, and how many values changed. Text that already has apostrophes before a
    formula gets one more, so that the escape can be undone. `is_alone` means that the file has only
    this column: there a null is `""`, so an empty text is escaped too.
    """
    is_formula = _needs_escape(text, is_alone)
    if not is_formula.true_count:
        return text, 0
    return pc.if_else(
        is_formula, pc.utf8_replace_slice(text, 0, 0, "'"), text
    ), is_formula.true_count


def looks_escaped(text: Any, *, is_alone: bool = False) -> Any:
    """Return a mask of the values that `escape_formulas` could have made."""
    is_marked = pc.starts_with(text, "'")
    return pc.and_(is_marked, _needs_escape(text, is_alone)) if is_marked.true_count else is_marked


def unescape_formulas(text: Any, *, is_alone: bool = False) -> Any:
    """Undo `escape_formulas`."""
    is_escaped = looks_escaped(text, is_alone=is_alone)
    if not is_escaped.true_count:
        return text
    return pc.if_else(is_escaped, pc.utf8_slice_codeunits(text, 1), text)


def _needs_escape(text: Any, is_alone: bool) -> Any:
    is_formula = pc.match_substring_regex(text, _FORMULA + "|^'*$" * is_alone)
    if not is_formula.true_count:
        return is_formula
    return pc.and_not(is_formula, pc.match_substring_regex(text, _NUMBER))


def _time_text(values: Values) -> Values:
    """Format times, including what Arrow cannot: the infinities, years past 32767, and 24:00."""
    type = values.type
    text = _iso_text(values)
    if _types.is_timestamp(type) and type.unit == "ns":  # its infinities pass for times
        ends = pc.index_in(values.cast(pa.int64()), pa.array([1 - 2**63, 2**63 - 1]))
        return pc.coalesce(
            _iso_text(pa.array(_DATETIME_EXTREMES, pa.timestamp("us", type.tz))).take(ends), text
        )
    is_out_of_range = pc.starts_with(text, "<").fill_null(False)
    if not is_out_of_range.true_count:
        return text
    if _types.is_time(type):
        return pc.if_else(is_out_of_range, "24:00:00", text)
    from hudi_flight_engine.spi import replace_infinities

    out_of_range = replace_infinities(values.filter(is_out_of_range)).to_numpy(zero_copy_only=False)
    spelled = pa.array(np.datetime_as_string(out_of_range, "D" if _types.is_date(type) else None))
    zone = "Z" if _types.is_timestamp(type) and type.tz else None
    return pc.replace_with_mask(text, is_out_of_range, concat_text(spelled, zone))


def _iso_text(values: Values) -> Values:
    type = values.type
    if not _types.is_timestamp(type):
        return values.cast(pa.string())
    plain = values.cast(pa.timestamp(type.unit)).cast(pa.string())
    return concat_text(pc.replace_substring(plain, " ", "T", max_replacements=1), type.tz and "Z")


def _nested_json(values: Values) -> Values:
    type = values.type
    if _types.is_struct(type):
        names = [field.name for field in type]
        objects = _json_objects(names, values.flatten(), len(values))
        return pc.if_else(values.is_valid(), objects, None)
    if _types.is_map(type):
        values = values.cast(pa.list_(pa.struct([type.key_field, type.item_field])))
        keys, items = values.flatten().flatten()
        members, ends = concat_text(_json_strings(to_text(keys)), ":", to_json(items)), "{}"
    else:
        members, ends = to_json(values.flatten()), "[]"
    lengths = pc.list_value_length(values).fill_null(0).to_numpy()
    offsets = pa.array(np.concatenate([[0], np.cumsum(lengths)]), pa.int32())
    lists = pa.ListArray.from_arrays(offsets, members, mask=values.is_null())
    return concat_text(ends[0], pc.binary_join(lists, ","), ends[1])


def _json_objects(names: Sequence[str], columns: Sequence[Values], count: int) -> Values:
    if not names:
        return pa.repeat("{}", count)
    labels = _json_strings(pa.array(names)).to_pylist()
    parts: list[Values] = []
    for label, column in zip(labels, columns, strict=True):
        parts += [f"{',' if parts else '{'}{label}:", to_json(column)]
    return concat_text(*parts, "}")


def _json_strings(text: Values) -> Values:
    text = pc.replace_substring(pc.replace_substring(text, "\\", "\\\\"), '"', '\\"')
    has_unprintable = pc.match_substring_regex(text, _ANY_UNPRINTABLE).fill_null(False)
    if has_unprintable.true_count:
        escaped = text.filter(has_unprintable)
        whole = _concat_bytes(escaped).to_pybytes()
        for character in map(chr, _UNPRINTABLE):
            if character.encode() in whole:
                escape = "\\u007f" if character == "\x7f" else json.dumps(character)[1:-1]
                escaped = pc.replace_substring(escaped, character, escape)
        text = pc.replace_with_mask(text, has_unprintable, escaped)
    return concat_text('"', text, '"')


def _float_text(values: Values) -> Values:
    """Format floats. A whole one keeps its point, or readers would take it for an integer."""
    text = values.cast(pa.string())
    text = pc.if_else(pc.ascii_is_decimal(pc.ascii_ltrim(text, "-")), concat_text(text, ".0"), text)
    if pc.is_finite(values).false_count:
        which = pc.index_in(text, pa.array(_NOT_FINITE))
        text = pc.coalesce(pa.array(_NOT_FINITE.values()).take(which), text)
    return text


def _decimal_text(values: Values) -> Values:
    """Format decimals without the exponent that Arrow gives the smallest, as in `0E-8`."""
    text = values.cast(pa.string())
    is_tiny = pc.match_substring(text, "E-").fill_null(False)
    if not is_tiny.true_count:
        return text
    tiny = text.filter(is_tiny)
    digits = pc.replace_substring_regex(tiny, r"^-|\.|E.*", "")
    units = pc.if_else(pc.starts_with(tiny, "-"), "-0.", "0.")
    fractions = pc.ascii_lpad(digits, values.type.scale, "0")
    return pc.replace_with_mask(text, is_tiny, concat_text(units, fractions))


def _base64(values: Values) -> Values:
    """Encode all the values in one call, after padding each to whole groups of three bytes."""
    filled = values.fill_null(b"")
    lengths = pc.binary_length(filled).to_numpy()
    missing = -lengths % 3
    padded = pc.binary_join_element_wise(filled, pa.array([b"", b"\0", b"\0\0"]).take(missing), b"")
    letters = np.frombuffer(bytearray(base64.b64encode(_concat_bytes(padded))), np.uint8)
    offsets = np.concatenate([[0], np.cumsum((lengths + missing) // 3 * 4)]).astype(np.int32)
    for place in (1, 2):
        letters[offsets[1:][missing >= place] - place] = ord("=")
    buffers = [None, pa.py_buffer(offsets.data), pa.py_buffer(letters.data)]
    text = pa.Array.from_buffers(pa.string(), len(values), buffers)
    return pc.if_else(values.is_valid(), text, None)


def _concat_bytes(text: Values) -> pa.Buffer:
    """Return the bytes of all the values, end to end."""
    _, offsets, data = text.buffers()
    if not len(text) or data is None:
        return pa.py_buffer(b"")
    ends = np.frombuffer(offsets, np.int32, len(text) + 1, text.offset * 4)
    whole: pa.Buffer = data[int(ends[0]) : int(ends[-1])]
    return whole


def _is_nested(type: pa.DataType) -> bool:
    return _types.is_nested(type) and not _types.is_union(type)


def _is_bytes(type: pa.DataType) -> bool:
    is_variable = type in (pa.binary(), pa.large_binary(), pa.binary_view())
    return is_variable or _types.is_fixed_size_binary(type)
