"""JSON objects to one struct array, by Arrow's reader, less the ways in which it would misread."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from hudi_flight_engine.arrow.arrays import Mask, to_mask
from hudi_flight_engine.schema.columns import VALUE
from hudi_flight_engine.schema.nested import Array, child_arrays, child_types
from hudi_flight_tools.ingest.decoding.large import ARROW_MOST_BYTES, read_large
from hudi_flight_tools.ingest.decoding.maps import check_few_keys, with_null_entries
from hudi_flight_tools.ingest.errors import BadMessageError

EXACT_NUMBER = pa.decimal256(76, 38)
"""Holds a value of any decimal column."""

_EXACT_IN_A_DOUBLE = pa.scalar(2.0**53)
_SAMPLE = 64
_BLOCK_BYTES = 1 << 20
_LONG_INTEGER = r"[:,\[]\s*-?\d{16,}\s*[,\]}]"
_ARROW_NOISE = re.compile(r"^JSON parse error: | in row \d+$")


def parse(texts: Array, wanted: pa.DataType) -> Array:
    """One row for each text. Strings stay strings; numbers not `wanted` as floats, exact."""
    as_found = partial(_parse, wanted=pa.null())
    check_few_keys(texts, wanted, as_found)
    return with_null_entries(_parse(texts, wanted), texts, wanted, as_found)


def _parse(texts: Array, wanted: pa.DataType) -> pa.StructArray:
    lines = _lines(texts)
    if _has_long_line(lines):
        if len(lines) > 1:
            raise BadMessageError("a long message must be read alone")
        return read_large(lines[0].as_py(), lambda found: _settled(found, wanted))
    try:
        rows = _read_settled(lines, wanted)
    except MemoryError:  # Arrow's is an `ArrowException` too
        raise
    except pa.ArrowException as error:
        raise BadMessageError(f"it is not valid JSON: {_ARROW_NOISE.sub('', str(error))}") from None
    _refuse_rounded_integers(rows, texts)
    return rows


def has_null_at(texts: Array, path: Sequence[str]) -> Mask:
    """Which objects spell out a `null` at this path."""
    return spelled_nulls(texts, path[-1:], path[:-1])[path[-1]]


def spelled_nulls(
    texts: Array, names: Sequence[str], within: Sequence[str] = ()
) -> dict[str, Mask]:
    """By member, which objects spell out a `null` for it. Once parsed, it looks like no member."""
    member = rf'"({"|".join(map(re.escape, names))})"\s*:\s*null'
    lines = _lines(pc.replace_substring_regex(texts, member, r'"\1 is null":true'))
    kind: Any = pa.struct([(f"{name} is null", pa.bool_()) for name in names])
    for name in reversed(within):
        kind = pa.struct({name: kind})
    found: Array
    if _has_long_line(lines):
        found = pa.array([json.loads(line or b"") for line in lines.to_pylist()], kind)
    else:
        found = _read(lines, kind, others="ignore")
    for name in within:
        found = child_arrays(found)[name]
    return dict(zip(names, map(to_mask, child_arrays(found).values()), strict=True))


def trimmed(texts: Array) -> Array:
    """Without a byte order mark, or white space at either end."""
    if _are_objects(texts):
        return texts
    return pc.replace_substring_regex(texts, r"^(\xEF\xBB\xBF)?\s*|\s+$", "")


def _may_be_rounded(doubles: Array) -> Mask:
    """Those too large for a double to hold every integer."""
    return to_mask(pc.greater_equal(pc.abs(doubles), _EXACT_IN_A_DOUBLE))


def _has_long_line(lines: Array) -> bool:
    return bool(np.asarray(pc.call_function("binary_length", [lines])).max() > ARROW_MOST_BYTES)


def _are_objects(texts: Array) -> bool:
    return not (pc.starts_with(texts, "{").false_count or pc.ends_with(texts, "}").false_count)


def _lines(texts: Array) -> Array:
    """No JSON value can hold `}`, a newline and `{`, so none can span two of these lines."""
    texts = trimmed(texts)
    if not _are_objects(texts):
        raise BadMessageError("it is not a JSON object")
    empty, newline = pa.scalar(b"", texts.type), pa.scalar(b"\n", texts.type)
    lines: Array = pc.call_function("binary_join_element_wise", [texts, empty, newline])
    return lines


def _read_settled(lines: Array, wanted: pa.DataType) -> pa.StructArray:
    """Types must be corrected before they are read. Those of a sample mostly save a pass."""
    rows = None
    if len(lines) > _SAMPLE:
        guess = _settled(_read(lines.slice(0, _SAMPLE)).type, wanted)
        with suppress(pa.ArrowInvalid):
            rows = _read(lines, guess)
    if rows is None:
        rows = _read(lines)
    settled = _settled(rows.type, wanted)
    return rows if settled == _settled(rows.type, None) else _read(lines, settled)


def _read(lines: Array, kind: Any = None, others: Any = "infer") -> pa.StructArray:
    buffers: list[Any] = lines.buffers()
    size = int(np.frombuffer(buffers[1], np.int64)[len(lines)])
    data = buffers[2].slice(0, size)
    block_bytes = _block_bytes(lines, data) if kind else size + 1
    source: Any = pa.BufferReader(data)
    table = pyarrow.json.read_json(
        source,
        pyarrow.json.ReadOptions(use_threads=block_bytes < size, block_size=block_bytes),
        pyarrow.json.ParseOptions(
            explicit_schema=pa.schema(list(kind)) if kind else None,
            unexpected_field_behavior=others,
        ),
    )
    if table.num_rows != len(lines):
        raise BadMessageError("it is not exactly one JSON value")
    if not table.num_columns:
        return pa.repeat(pa.scalar({}, pa.struct([])), len(lines))
    columns: list[Any] = [column.chunk(0) for column in table.combine_chunks().columns]
    return pa.StructArray.from_arrays(columns, table.column_names)


def _block_bytes(lines: Array, data: Any) -> int:
    """Arrow reads blocks side by side, but cuts them at any newline, even one in a message."""
    blocks = np.array_split(np.frombuffer(data, np.uint8), len(data) // _BLOCK_BYTES + 1)
    newlines = sum(np.count_nonzero(block == ord("\n")) for block in blocks)
    return _BLOCK_BYTES if newlines == len(lines) else len(data) + 1


def _settled(found: pa.DataType, wanted: pa.DataType | None) -> pa.DataType | None:
    """The type to read as, less the parts that have shown only nulls.

    With nothing `wanted`, not even a null type, no part is corrected.
    """
    if isinstance(found, pa.StructType | pa.ListType):
        parts = {
            name: part
            for name, child in child_types(found)
            if (part := _settled(child, _part(wanted, name))) is not None
        }
        if not parts:
            return None
        return pa.struct(parts.items()) if pa.types.is_struct(found) else pa.list_(*parts.values())
    if pa.types.is_null(found):
        return None
    if wanted is None:
        return found
    if pa.types.is_timestamp(found):
        return pa.string()
    is_exact = pa.types.is_decimal(wanted) or pa.types.is_integer(wanted)
    return EXACT_NUMBER if found == pa.float64() and is_exact else found


def _part(wanted: pa.DataType | None, name: str) -> pa.DataType | None:
    if wanted is None:
        return None
    parts = dict(child_types(wanted))
    return parts.get(VALUE if pa.types.is_map(wanted) else name, pa.null())


def _refuse_rounded_integers(rows: Array, texts: Array) -> None:
    """Arrow reads an integer as a double if it is past 64 bits, or beside a fraction."""
    suspects = np.unique(np.concatenate([np.empty(0, np.int64), *_with_large_doubles(rows)]))
    if not len(suspects):
        return
    texts = texts.take(suspects)
    for text in texts.filter(pc.match_substring_regex(texts, _LONG_INTEGER)).to_pylist():
        _check_integers(json.loads(text or b""), rows.type)


def _with_large_doubles(values: Array) -> Iterator[Any]:
    if values.type == pa.float64():
        yield np.flatnonzero(_may_be_rounded(values))
    elif isinstance(values, pa.StructArray):
        for child in child_arrays(values).values():
            yield from _with_large_doubles(child)
    elif isinstance(values, pa.ListArray):
        for items in _with_large_doubles(values.flatten()):
            yield np.asarray(pc.list_parent_indices(values))[items]


def _check_integers(value: Any, kind: Any) -> None:
    if isinstance(value, dict):
        for name, member in value.items():
            _check_integers(member, kind.field(name).type)
    elif isinstance(value, list):
        for item in value:
            _check_integers(item, kind.value_type)
    elif isinstance(value, int) and kind == pa.float64() and float(value) != value:
        raise BadMessageError(f"the integer {value} fits neither a bigint nor a double")
