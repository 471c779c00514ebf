"""Many Avro records, each with bytes of its own, decoded field by field with numpy.

Starting the native decoder costs more than a block of the metadata table does.
"""

import json
from collections import defaultdict
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from hudi_flight_engine.arrow.arrays import Indices
from hudi_flight_engine.arrow.binary import binary_from_ranges, value_offsets
from hudi_flight_engine.schema.columns import nulls

Fields = dict[str, "pa.Array[Any]"]

_FIXED_WIDTH = {"boolean": np.dtype("?"), "float": np.dtype("<f4"), "double": np.dtype("<f8")}


def decode_fields(records: "pa.Array[Any]", schema: str) -> Fields:
    """A column for each plain field that any record has, under its dotted path.

    A choice among several records adds the record's name to the path. Numbers are 64 bits wide
    and text is large binary. Raises `ValueError` for damage, and for lists and maps.
    """
    if len(records) == 0:
        return {}
    try:
        return _Decoder(records).decode(_resolved(schema))
    except (IndexError, KeyError, TypeError) as error:
        raise ValueError("the Avro records do not follow their schema") from error


def get_field(fields: Fields, path: str, kind: pa.DataType, count: int) -> "pa.Array[Any]":
    """All nulls if none of the `count` records has it."""
    return fields[path].cast(kind) if path in fields else nulls(count, kind)


class _Decoder:
    def __init__(self, records: Any) -> None:
        offsets = value_offsets(records)
        self._data = np.frombuffer(records.buffers()[2] or b"", np.uint8)
        self._starts, self._ends = offsets[:-1], offsets[1:]
        self._found: dict[str, list[tuple[Indices, Any]]] = defaultdict(list)

    def decode(self, schema: Any) -> Fields:
        ends = self._read(schema, "", np.arange(len(self._starts)), self._starts)
        if not np.array_equal(ends, self._ends):
            raise ValueError("the Avro records are not as long as their places")
        return {path.lstrip("."): self._spread(parts) for path, parts in self._found.items()}

    def _read(self, kind: Any, path: str, rows: Indices, at: Indices) -> Indices:
        """Takes a value from each of these rows, and returns where each ends."""
        if isinstance(kind, list):
            return self._read_union(kind, path, rows, at)
        if isinstance(kind, dict):
            for field in kind["fields"]:
                at = self._read(field["type"], f"{path}.{field['name']}", rows, at)
            return at
        if kind == "null":
            return at
        values, at = self._plain(kind, at)
        self._found[path].append((rows, values))
        return at

    def _read_union(self, kinds: list[Any], path: str, rows: Indices, at: Indices) -> Indices:
        branches, at = self._varints(at)
        least, greatest = int(branches.min()), int(branches.max())
        if least < 0 or greatest >= len(kinds):
            raise ValueError("a union has no such branch")
        for branch in [least] if least == greatest else np.unique(branches).tolist():
            kind = kinds[branch]
            name = f"{path}.{kind['name']}" if len(kinds) > 2 and isinstance(kind, dict) else path
            chosen = slice(None) if least == greatest else branches == branch
            at[chosen] = self._read(kind, name, rows[chosen], at[chosen])
        return at

    def _plain(self, kind: str, at: Indices) -> tuple[Any, Indices]:
        if kind in ("int", "long"):
            numbers, at = self._varints(at)
            return pa.array(numbers), at
        if kind in ("string", "bytes"):
            lengths, at = self._varints(at)
            return binary_from_ranges(self._data, at, at + lengths), at + lengths
        width = _FIXED_WIDTH[kind].itemsize
        stored = self._data[at[:, None] + np.arange(width)]
        return pa.array(stored.view(_FIXED_WIDTH[kind]).ravel()), at + width

    def _varints(self, at: Indices) -> tuple[Indices, Indices]:
        digits = self._data[at]
        zigzag, ends = (digits & 0x7F).astype(np.uint64), at + 1
        unfinished = np.flatnonzero(digits > 0x7F)
        for shift in range(7, 70, 7):
            if len(unfinished) == 0:
                break
            digits = self._data[ends[unfinished]]
            zigzag[unfinished] |= (digits & 0x7F).astype(np.uint64) << np.uint64(shift)
            ends[unfinished] += 1
            unfinished = unfinished[digits > 0x7F]
        if len(unfinished):
            raise ValueError("a number never ends")
        return (zigzag >> np.uint64(1)).view(np.int64) ^ -(zigzag.view(np.int64) & 1), ends

    def _spread(self, parts: list[tuple[Indices, Any]]) -> "pa.Array[Any]":
        """With nulls for the rows that lack the field."""
        rows = np.concatenate([rows for rows, _ in parts])
        values: pa.Array[Any] = pa.concat_arrays([values for _, values in parts])
        if len(parts) == 1 and len(rows) == len(self._starts):
            return values
        places = np.full(len(self._starts), -1)
        places[rows] = np.arange(len(rows))
        return values.take(pa.array(places, mask=places < 0))


@lru_cache(maxsize=16)
def _resolved(schema: str) -> Any:
    """Records as dicts with short names, unions as lists, and every other type as its name."""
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
