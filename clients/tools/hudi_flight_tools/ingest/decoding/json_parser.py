"""Parses JSON objects in bulk."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from hudi_flight.protocol.codec import JsonNumber
from hudi_flight_engine.errors import SchemaMismatchError
from hudi_flight_engine.spi import (
    VALUE,
    Array,
    Mask,
    child_arrays,
    child_types,
    reassemble,
    to_mask,
)
from hudi_flight_server.records import records_to_table
from hudi_flight_tools.ingest.errors import BadMessageError

ARROW_MOST_BYTES = 999_000


def read_large(text: bytes, corrected: Callable[[pa.DataType], Any]) -> pa.StructArray:
    """`corrected` gives the type to read it as, from the one that its values suggest."""
    try:
        record = json.loads(
            text.decode(),
            parse_float=JsonNumber,
            parse_constant=_refuse,
            object_pairs_hook=unique_members,
        )
        rows = records_to_table([record], pa.schema([]))
        rows = records_to_table(
            [record], pa.schema(list(corrected(pa.struct(list(rows.schema))) or ()))
        )
    except ValueError as error:
        raise BadMessageError(f"it is not valid JSON: {error}") from None
    except SchemaMismatchError as error:
        raise BadMessageError(str(error)) from None
    columns: list[Any] = [column.chunk(0) for column in rows.columns]
    return pa.StructArray.from_arrays(columns, rows.column_names)


def _refuse(word: str) -> None:
    raise ValueError(f"{word} is not a number")


def unique_members(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError("an object has a name twice")
    return members


NULL_ENTRY = "\0"
"""Before a key, it names a field that is valid in the rows that have a null for that key."""

_MAP_SAMPLE = 64
_MOST_CELLS = 4_000_000

# Every string is matched, so no match starts inside one.
# `"a":null` becomes `":.a":""`, and any other `"a"` becomes `".a"`.
_STRING = r'((?:[^"\\]|\\.)*)"'
_MEMBER = rf'("){_STRING}\s*(:)\s*null|"{_STRING}'
_RENAMED = r'"\3.\2\4"\3\1\1'


Read = Callable[[Array], Array]


def check_few_keys(texts: Array, wanted: pa.DataType, read: Read) -> None:
    """Where each message brings new keys, memory would grow with the square of their number."""
    if len(texts) <= _MAP_SAMPLE or not _has_map(wanted):
        return
    sample = texts.take(np.linspace(0, len(texts) - 1, _MAP_SAMPLE).astype(np.int64))
    half = _MAP_SAMPLE // 2
    new = _count_fields(read(sample).type) - _count_fields(read(sample.slice(half)).type)
    if new / half * len(texts) ** 2 > _MOST_CELLS:
        raise BadMessageError("messages with so many keys must be read a few at a time")


def with_null_entries(rows: Array, texts: Array, wanted: pa.DataType, read: Read) -> Array:
    """Adds `NULL_ENTRY` fields to the objects that are `wanted` as maps.

    An entry of null looks like no entry, until the texts are read again with such members renamed.
    """
    renamed = cache(lambda: read(pc.replace_substring_regex(texts, _MEMBER, _RENAMED)))
    return _marked(rows, wanted, renamed)


def _marked(values: Array, wanted: pa.DataType, renamed: Callable[[], Array]) -> Array:
    if not (isinstance(values, pa.StructArray | pa.ListArray) and _has_map(wanted)):
        return values
    is_list = isinstance(values, pa.ListArray)
    is_map = not is_list and pa.types.is_map(wanted)
    kinds, fields = dict(child_types(wanted)), child_arrays(values)
    twins = cache(lambda: child_arrays(renamed()))

    def twin_of(name: str) -> Callable[[], Array]:
        return lambda: twins()[name if is_list else f".{name}"]

    for name, field in list(fields.items()):
        kind = kinds.get(VALUE if is_map else name, pa.null())
        fields[name] = _marked(field, kind, twin_of(name))
        if is_map and name.startswith(NULL_ENTRY):
            raise BadMessageError("a map has a key that starts with the character U+0000")
        if is_map and field.null_count > values.null_count and f":.{name}" in twins():
            fields[NULL_ENTRY + name] = twins()[f":.{name}"]
    types = {name: field.type for name, field in fields.items()}
    to = pa.list_(*types.values()) if is_list else pa.struct(types.items())
    return reassemble(values, list(fields.values()), to)


def _count_fields(kind: pa.DataType) -> int:
    return sum(1 + _count_fields(child) for _, child in child_types(kind))


def _has_map(kind: pa.DataType) -> bool:
    return pa.types.is_map(kind) or any(_has_map(child) for _, child in child_types(kind))


EXACT_NUMBER = pa.decimal256(76, 38)
"""Holds a value of any decimal column."""

_EXACT_IN_A_DOUBLE = pa.scalar(2.0**53)
_SAMPLE = 64
_BLOCK_BYTES = 1 << 20
_LONG_INTEGER = r"[:,\[]\s*-?\d{16,}\s*[,\]}]"
_ARROW_NOISE = re.compile(r"^JSON parse error: | in row \d+$")


def parse_objects(texts: Array, wanted: pa.DataType) -> Array:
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
