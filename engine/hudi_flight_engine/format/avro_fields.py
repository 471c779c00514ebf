"""Decoding Avro with numpy, one field of all the records at a time.

This needs to know where each record starts, as the metadata table's HFiles tell. It is for data
that is too small to be worth starting the native decoder of `avro_blocks`.
"""

import json
from collections import defaultdict
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hudi_flight_engine.arrow.arrays import Indices
from hudi_flight_engine.arrow.binary import binary_from_ranges, value_offsets
from hudi_flight_engine.schema.columns import nulls

Bytes = NDArray[np.uint8]
Fields = dict[str, "pa.Array[Any]"]
"""Columns by the dotted path of their field."""

_FIXED_WIDTH = {"boolean": np.dtype("?"), "float": np.dtype("<f4"), "double": np.dtype("<f8")}


def decode_fields(records: "pa.Array[Any]", schema: str) -> Fields:
    """Decode an array of Avro records into a column for each primitive field that any of them has.

    A union of several records adds the record's name to the field's path. Numbers are 64 bits wide
    and text is large binary. Raises `ValueError` for damage, and for lists and maps.
    """
    if len(records) == 0:
        return {}
    try:
        return _Decoder(records).decode(_simplify_schema(schema))
    except (IndexError, KeyError, TypeError) as error:
        raise ValueError("the Avro records do not follow their schema") from error


def get_field(fields: Fields, path: str, kind: pa.DataType, count: int) -> "pa.Array[Any]":
    """Return one decoded field as this type, or nulls if none of the `count` records has it."""
    return fields[path].cast(kind) if path in fields else nulls(count, kind)


def read_values(data: Bytes, kind: str, at: Indices) -> tuple[Any, Indices]:
    """Decode a value of a primitive Avro type at each of these ascending positions.

    Returns the values as an Arrow array, and where each of them ends.
    """
    if kind in ("int", "long"):
        numbers, at = read_varints(data, at)
        return pa.array(numbers), at
    if kind in ("string", "bytes"):
        lengths, at = read_varints(data, at)
        return binary_from_ranges(data, at, at + lengths), at + lengths
    width = _FIXED_WIDTH[kind].itemsize
    stored = data[at[:, None] + np.arange(width)]
    return pa.array(stored.view(_FIXED_WIDTH[kind]).ravel()), at + width


def skip_values(data: Bytes, kind: str, at: Indices) -> Indices:
    """Return where each value of `read_values` ends, or for a broken one, a place past the data."""
    if kind in _FIXED_WIDTH:
        return at + _FIXED_WIDTH[kind].itemsize
    numbers, ends = read_varints(data, at)
    if kind in ("string", "bytes"):
        ends += np.where((numbers >= 0) & (numbers <= len(data)), numbers, len(data))
    return ends


def read_varints(data: Bytes, at: Indices) -> tuple[Indices, Indices]:
    """Decode the zigzag integer at each position, and return the numbers and where they end.

    A broken number raises nothing. It ends past the data, which the caller must check for.
    """
    digits = data.take(at, mode="clip")
    zigzag, ends = (digits & 0x7F).astype(np.uint64), at + 1
    unfinished = np.flatnonzero(digits > 0x7F)
    for shift in range(7, 70, 7):
        if len(unfinished) == 0:
            break
        chosen = slice(None) if len(unfinished) == len(at) else unfinished  # a slice is quicker
        digits = data.take(ends[chosen], mode="clip")
        zigzag[chosen] |= (digits & 0x7F).astype(np.uint64) << np.uint64(shift)
        ends[chosen] += 1
        unfinished = unfinished[digits > 0x7F]
    ends[unfinished] = len(data) + 1
    return (zigzag >> np.uint64(1)).view(np.int64) ^ -(zigzag.view(np.int64) & 1), ends


class _Decoder:
    """Walks a schema once, with a position in each record."""

    def __init__(self, records: Any) -> None:
        offsets = value_offsets(records)
        self._data = np.frombuffer(records.buffers()[2] or b"", np.uint8)
        self._starts, self._ends = offsets[:-1], offsets[1:]
        self._found: dict[str, list[tuple[Indices, Any]]] = defaultdict(list)

    def decode(self, schema: Any) -> Fields:
        ends = self._read(schema, "", np.arange(len(self._starts)), self._starts)
        if not np.array_equal(ends, self._ends):
            raise ValueError("the Avro records are not as long as their places")
        return {
            path.lstrip("."): self._fill_with_nulls(parts) for path, parts in self._found.items()
        }

    def _read(self, kind: Any, path: str, rows: Indices, at: Indices) -> Indices:
        """Read a value of this type from each of these rows, and return where each ends."""
        if isinstance(kind, list):
            return self._read_union(kind, path, rows, at)
        if isinstance(kind, dict):
            for field in kind["fields"]:
                at = self._read(field["type"], f"{path}.{field['name']}", rows, at)
            return at
        if kind == "null":
            return at
        values, at = read_values(self._data, kind, at)
        self._found[path].append((rows, values))
        return at

    def _read_union(self, kinds: list[Any], path: str, rows: Indices, at: Indices) -> Indices:
        branches, at = read_varints(self._data, at)
        least, greatest = int(branches.min()), int(branches.max())
        if least < 0 or greatest >= len(kinds):
            raise ValueError("a union has no such branch")
        for branch in [least] if least == greatest else np.unique(branches).tolist():
            kind = kinds[branch]
            name = f"{path}.{kind['name']}" if len(kinds) > 2 and isinstance(kind, dict) else path
            chosen = slice(None) if least == greatest else branches == branch
            at[chosen] = self._read(kind, name, rows[chosen], at[chosen])
        return at

    def _fill_with_nulls(self, parts: list[tuple[Indices, Any]]) -> "pa.Array[Any]":
        """Join the values of a field into one column, with nulls for the rows that lack it."""
        rows = np.concatenate([rows for rows, _ in parts])
        values: pa.Array[Any] = pa.concat_arrays([values for _, values in parts])
        if len(parts) == 1 and len(rows) == len(self._starts):
            return values
        sources = np.full(len(self._starts), -1)
        sources[rows] = np.arange(len(rows))
        return values.take(pa.array(sources, mask=sources < 0))


@lru_cache(maxsize=16)
def _simplify_schema(schema: str) -> Any:
    """Return the schema with records as dicts, unions as lists, and other types as their names."""
    named: dict[str, Any] = {}

    def resolve(kind: Any) -> Any:
        if isinstance(kind, list):
            return list(map(resolve, kind))
        if isinstance(kind, str):
            return named.get(kind.rpartition(".")[2], kind)
        if kind["type"] != "record":
            return resolve(kind["type"])
        name = kind["name"].rpartition(".")[2]
        fields = [{"name": one["name"], "type": resolve(one["type"])} for one in kind["fields"]]
        named[name] = {"name": name, "fields": fields}
        return named[name]

    return resolve(json.loads(schema))
