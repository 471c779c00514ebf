"""Arrow's reader has no maps: it makes each key a field of every row."""

from collections.abc import Callable
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.schema.columns import VALUE
from hudi_flight_engine.schema.nested import Array, child_arrays, child_types, reassemble
from hudi_flight_tools.ingest.errors import BadMessageError

NULL_ENTRY = "\0"
"""Before a key, it names a field that is valid in the rows that have a null for that key."""

_SAMPLE = 64
_MOST_CELLS = 4_000_000

# Every string is matched, so no match starts inside one.
# `"a":null` becomes `":.a":""`, and any other `"a"` becomes `".a"`.
_STRING = r'((?:[^"\\]|\\.)*)"'
_MEMBER = rf'("){_STRING}\s*(:)\s*null|"{_STRING}'
_RENAMED = r'"\3.\2\4"\3\1\1'


Read = Callable[[Array], Array]


def check_few_keys(texts: Array, wanted: pa.DataType, read: Read) -> None:
    """Where each message brings new keys, memory would grow with the square of their number."""
    if len(texts) <= _SAMPLE or not _has_map(wanted):
        return
    sample = texts.take(np.linspace(0, len(texts) - 1, _SAMPLE).astype(np.int64))
    half = _SAMPLE // 2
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
