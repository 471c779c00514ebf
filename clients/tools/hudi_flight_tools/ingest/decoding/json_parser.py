"""Parses many JSON objects into one struct array, for files and messages alike.

Arrow's JSON reader does the work. This module corrects the ways in which that would misread: it
takes some strings for timestamps, rounds long numbers, has no maps, and cannot tell a null from an
absent member. An object that is too long for Arrow is converted as a request's records are.

The values keep JSON's own types. `json_types` gives them those of the table.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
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
    records_to_table,
    to_mask,
)
from hudi_flight_tools.ingest.errors import BadMessageError

EXACT_NUMBER = pa.decimal256(76, 38)
"""A type that holds a value of any decimal column."""
NULL_ENTRY_PREFIX = "\0"
"""Before a map's key, it names a field that is valid in the rows that have a null for that key."""

_SAMPLE_ROWS = 64
_BLOCK_BYTES = 1 << 20
_MAX_ARROW_LINE_BYTES = 999_000
_MAX_MAP_CELLS = 4_000_000
_EXACT_IN_A_DOUBLE = pa.scalar(2.0**53)
_LONG_INTEGER = r"[:,\[]\s*-?\d{16,}\s*[,\]}]"
_ARROW_ERROR_NOISE = re.compile(r"^JSON parse error: | in row \d+$")

# Rewrites `"a":null` as `":.a":""`, and any other `"a"` as `".a"`.
# Every string is matched, so that no match starts inside one.
_STRING_TAIL = r'((?:[^"\\]|\\.)*)"'
_NULL_MEMBER_OR_STRING = rf'("){_STRING_TAIL}\s*(:)\s*null|"{_STRING_TAIL}'
_RENAMED_MEMBER = r'"\3.\2\4"\3\1\1'


def parse_objects(texts: Array, wanted: pa.DataType) -> Array:
    """Parse one JSON object from each text, or raise `BadMessageError`.

    `wanted` is the struct type that the rows will be given later, as far as it is known. Strings
    stay strings, and numbers stay exact where an integer or a decimal is wanted.
    """
    _check_few_map_keys(texts, wanted)
    rows = _parse(texts, wanted)

    @cache
    def parse_renamed() -> Array:
        renamed = pc.replace_substring_regex(texts, _NULL_MEMBER_OR_STRING, _RENAMED_MEMBER)
        return _parse(renamed, pa.null())

    return _mark_null_entries(rows, wanted, parse_renamed)


def parses_alike(found: pa.DataType, wanted: pa.DataType, other: pa.DataType) -> bool:
    """Tell whether objects that were parsed for one wanted type would be the same for another."""
    if _has_map(other):
        return wanted == other
    return _correct_type(found, wanted) == _correct_type(found, other)


def parse_record(text: bytes, *, allow_nan: bool = False) -> dict[str, Any]:
    """Parse one object in Python, where Arrow's reader cannot. Fractions keep their digits."""
    try:
        record = (_LENIENT_DECODER if allow_nan else _DECODER).decode(text.decode("utf-8-sig"))
    except ValueError as error:
        raise BadMessageError(f"it is not valid JSON: {getattr(error, 'msg', error)}") from None
    except RecursionError:
        raise BadMessageError("it is nested too deeply") from None
    if not isinstance(record, dict):
        raise BadMessageError("each row must be a JSON object")
    return record


def get_member(objects: "Array | None", name: str, num_rows: int) -> Array:
    """Return a member of parsed objects, or nulls if none of them has it."""
    if isinstance(objects, pa.StructArray) and name in objects.type.names:
        member: Array = pc.struct_field(objects, [name])
        return member
    return pa.nulls(num_rows)


def find_lacking(
    texts: Array, is_null: Mask, path: Sequence[str], within: Sequence[str] = ()
) -> Mask:
    """Find which of the nulls at a path stand for a member that the object leaves out.

    This is the engine's `lacks_member` in bulk. `path` starts from the object at `within`.
    """
    is_lacking = is_null.copy()
    for depth, name in enumerate(path):
        if len(rows := np.flatnonzero(is_lacking)):
            explicit = find_explicit_nulls(texts.take(rows), [name], [*within, *path[:depth]])
            is_lacking[rows] = ~explicit[name]
    return is_lacking


def find_explicit_nulls(
    texts: Array, names: Sequence[str], within: Sequence[str] = ()
) -> dict[str, Mask]:
    """For each named member, find the objects that write `null` for it.

    Once parsed, that looks like no member, so the texts are parsed again with such nulls replaced.
    A name that is written with escapes is not recognised.
    """
    member = rf'"({"|".join(map(re.escape, names))})"\s*:\s*null'
    lines = _to_lines(pc.replace_substring_regex(texts, member, r'"\1 is null":true'))
    kind: Any = pa.struct([(f"{name} is null", pa.bool_()) for name in names])
    for name in reversed(within):
        kind = pa.struct({name: kind})
    found: Array
    if _has_long_line(lines):
        found = pa.array([json.loads(line or b"") for line in lines.to_pylist()], kind)
    else:
        found = _read_with_arrow(lines, kind, other_fields="ignore")
    for name in within:
        found = child_arrays(found)[name]
    return dict(zip(names, map(to_mask, child_arrays(found).values()), strict=True))


def trim_json(texts: Array) -> Array:
    """Remove a byte order mark, and white space at either end."""
    if _are_objects(texts):
        return texts
    return pc.replace_substring_regex(texts, r"^(\xEF\xBB\xBF)?\s*|\s+$", "")


# Reading


def _parse(texts: Array, wanted: pa.DataType) -> pa.StructArray:
    lines = _to_lines(texts)
    if _has_long_line(lines):
        if len(lines) > 1:
            raise BadMessageError("a long message must be read alone")
        return _read_long_line(lines[0].as_py(), wanted)
    try:
        rows = _read_with_corrected_types(lines, wanted)
    except MemoryError:  # Arrow's is an `ArrowException` too
        raise
    except pa.ArrowException as error:
        cause = _ARROW_ERROR_NOISE.sub("", str(error))
        raise BadMessageError(f"it is not valid JSON: {cause}") from None
    _reject_rounded_integers(rows, texts)
    return rows


def _to_lines(texts: Array) -> Array:
    """End each text with a newline. No value holds `}`, a newline and `{`, so none spans two."""
    if not (_are_objects(texts) or _are_objects(texts := trim_json(texts))):
        raise BadMessageError("it is not a JSON object")
    empty, newline = pa.scalar(b"", texts.type), pa.scalar(b"\n", texts.type)
    lines: Array = pc.call_function("binary_join_element_wise", [texts, empty, newline])
    return lines


def _are_objects(texts: Array) -> bool:
    return not (pc.starts_with(texts, "{").false_count or pc.ends_with(texts, "}").false_count)


def _has_long_line(lines: Array) -> bool:
    lengths = np.asarray(pc.call_function("binary_length", [lines]))
    return bool(lengths.max() > _MAX_ARROW_LINE_BYTES)


def _read_long_line(line: bytes, wanted: pa.DataType) -> pa.StructArray:
    records = [parse_record(line)]
    try:
        inferred = records_to_table(records, pa.schema([])).schema
        corrected: Any = _correct_type(pa.struct(list(inferred)), wanted)
        rows = records_to_table(records, pa.schema(list(corrected or ())))
    except ValueError as error:
        raise BadMessageError(f"it is not valid JSON: {error}") from None
    except SchemaMismatchError as error:
        raise BadMessageError(str(error)) from None
    return _to_struct(rows)


def _read_with_corrected_types(lines: Array, wanted: pa.DataType) -> pa.StructArray:
    """Read again if Arrow inferred a wrong type. The types of a sample mostly save that pass."""
    rows = None
    if len(lines) > _SAMPLE_ROWS:
        guess = _correct_type(_read_with_arrow(lines.slice(0, _SAMPLE_ROWS)).type, wanted)
        with suppress(pa.ArrowInvalid):
            rows = _read_with_arrow(lines, guess)
    if rows is None:
        rows = _read_with_arrow(lines)
    corrected = _correct_type(rows.type, wanted)
    needs_no_correction = corrected == _correct_type(rows.type, None)
    return rows if needs_no_correction else _read_with_arrow(lines, corrected)


def _read_with_arrow(lines: Array, kind: Any = None, other_fields: Any = "infer") -> pa.StructArray:
    buffers: list[Any] = lines.buffers()
    size = int(np.frombuffer(buffers[1], np.int64)[len(lines)])
    data = buffers[2].slice(0, size)
    block_bytes = _choose_block_bytes(lines, data) if kind else size + 1
    source: Any = pa.BufferReader(data)
    table = pyarrow.json.read_json(
        source,
        pyarrow.json.ReadOptions(use_threads=block_bytes < size, block_size=block_bytes),
        pyarrow.json.ParseOptions(
            explicit_schema=pa.schema(list(kind)) if kind else None,
            unexpected_field_behavior=other_fields,
        ),
    )
    if table.num_rows != len(lines):
        raise BadMessageError("it is not exactly one JSON value")
    if not table.num_columns:
        return pa.repeat(pa.scalar({}, pa.struct([])), len(lines))
    return _to_struct(table)


def _choose_block_bytes(lines: Array, data: Any) -> int:
    """Arrow reads blocks in parallel, but cuts them at any newline, even one inside an object."""
    blocks = np.array_split(np.frombuffer(data, np.uint8), len(data) // _BLOCK_BYTES + 1)
    newlines = sum(np.count_nonzero(block == ord("\n")) for block in blocks)
    return _BLOCK_BYTES if newlines == len(lines) else len(data) + 1


def _to_struct(table: pa.Table) -> pa.StructArray:
    columns: list[Any] = [column.chunk(0) for column in table.combine_chunks().columns]
    return pa.StructArray.from_arrays(columns, table.column_names)


def _correct_type(found: pa.DataType, wanted: pa.DataType | None) -> pa.DataType | None:
    """Return the type to read as, without the parts that have shown only nulls.

    If `wanted` is None, as opposed to the null type, those parts are dropped but none is corrected.
    """
    if isinstance(found, pa.StructType | pa.ListType):
        parts = {
            name: part
            for name, child in child_types(found)
            if (part := _correct_type(child, _wanted_child(wanted, name))) is not None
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


def _wanted_child(wanted: pa.DataType | None, name: str) -> pa.DataType | None:
    if wanted is None:
        return None
    children = dict(child_types(wanted))
    return children.get(VALUE if pa.types.is_map(wanted) else name, pa.null())


def _reject_constant(word: str) -> None:
    raise ValueError(f"{word} is not a number")


def _reject_repeated_names(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError("an object has a name twice")
    return members


_DECODER = json.JSONDecoder(
    parse_float=JsonNumber,
    parse_constant=_reject_constant,
    object_pairs_hook=_reject_repeated_names,
)
_LENIENT_DECODER = json.JSONDecoder(
    parse_float=JsonNumber, parse_constant=JsonNumber, object_pairs_hook=_reject_repeated_names
)


# Integers that Arrow rounds


def _reject_rounded_integers(rows: Array, texts: Array) -> None:
    """Arrow reads an integer as a double if it is past 64 bits, or in a column with fractions."""
    suspects = np.unique(np.concatenate([np.empty(0, np.int64), *_find_large_doubles(rows)]))
    if not len(suspects):
        return
    texts = texts.take(suspects)
    for text in texts.filter(pc.match_substring_regex(texts, _LONG_INTEGER)).to_pylist():
        _check_integers(json.loads(text or b""), rows.type)


def _find_large_doubles(values: Array) -> Iterator[Any]:
    """Yield the rows that have a double, at any depth, too large to hold every integer."""
    if values.type == pa.float64():
        yield np.flatnonzero(to_mask(pc.greater_equal(pc.abs(values), _EXACT_IN_A_DOUBLE)))
    elif isinstance(values, pa.StructArray):
        for child in child_arrays(values).values():
            yield from _find_large_doubles(child)
    elif isinstance(values, pa.ListArray):
        for items in _find_large_doubles(values.flatten()):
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


# Maps, which Arrow reads as structs with a field for each key of any row


def _check_few_map_keys(texts: Array, wanted: pa.DataType) -> None:
    """Refuse a batch whose objects keep bringing new keys, since memory would grow as a square."""
    if len(texts) <= _SAMPLE_ROWS or not _has_map(wanted):
        return
    sample = texts.take(np.linspace(0, len(texts) - 1, _SAMPLE_ROWS).astype(np.int64))
    half = _SAMPLE_ROWS // 2
    in_sample = _count_fields(_parse(sample, pa.null()).type)
    in_half = _count_fields(_parse(sample.slice(half), pa.null()).type)
    if (in_sample - in_half) / half * len(texts) ** 2 > _MAX_MAP_CELLS:
        raise BadMessageError("messages with so many keys must be read a few at a time")


def _mark_null_entries(
    values: Array, wanted: pa.DataType, parse_renamed: Callable[[], Array]
) -> Array:
    """Add `NULL_ENTRY_PREFIX` fields to the objects that are wanted as maps.

    An entry whose value is null looks like no entry. `parse_renamed` gives the same values from
    texts in which such members are renamed. It is slow, and is called only if some key has nulls.
    """
    if not (isinstance(values, pa.StructArray | pa.ListArray) and _has_map(wanted)):
        return values
    is_list = isinstance(values, pa.ListArray)
    is_map = not is_list and pa.types.is_map(wanted)
    kinds, fields = dict(child_types(wanted)), child_arrays(values)
    renamed_fields = cache(lambda: child_arrays(parse_renamed()))

    def defer_child(name: str) -> Callable[[], Array]:
        return lambda: renamed_fields()[name if is_list else f".{name}"]

    for name, field in list(fields.items()):
        kind = kinds.get(VALUE if is_map else name, pa.null())
        fields[name] = _mark_null_entries(field, kind, defer_child(name))
        if is_map and name.startswith(NULL_ENTRY_PREFIX):
            raise BadMessageError("a map has a key that starts with the character U+0000")
        if is_map and field.null_count > values.null_count and f":.{name}" in renamed_fields():
            fields[NULL_ENTRY_PREFIX + name] = renamed_fields()[f":.{name}"]
    types = {name: field.type for name, field in fields.items()}
    to = pa.list_(*types.values()) if is_list else pa.struct(types.items())
    return reassemble(values, list(fields.values()), to)


def _count_fields(kind: pa.DataType) -> int:
    return sum(1 + _count_fields(child) for _, child in child_types(kind))


def _has_map(kind: pa.DataType) -> bool:
    return pa.types.is_map(kind) or any(_has_map(child) for _, child in child_types(kind))
