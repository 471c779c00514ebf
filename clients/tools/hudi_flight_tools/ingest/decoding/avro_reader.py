"""Decodes Avro messages in Confluent's framing: a zero, four bytes of schema id, and one value.

It keeps a position in each message, and reads one field of all the messages at a time with numpy.
The result has the shape of parsed JSON, so logical types are still to be decoded. It differs only
in that bytes are bytes, and maps are maps.

The engine's native decoder of log blocks would not do. It knows no ends of records, so one damaged
message could be read on into the next.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from hudi_flight_engine.spi import (
    Array,
    Indices,
    binary_from_ranges,
    read_values,
    read_varints,
    skip_values,
    to_mask,
    value_offsets,
)
from hudi_flight_tools.ingest.decoding.avro_schema import AvroType
from hudi_flight_tools.ingest.decoding.storable import to_text
from hudi_flight_tools.ingest.errors import BadMessageError

NOT_AVRO = -1
Projection = Mapping[str, "Projection | None"]
"""The fields of a record to read. A field that maps to None is read whole."""

_HEADER_BYTES = 5
_STEP_MESSAGES = 16_384
"""So many are read at a time, or each field would fetch them into the processor's cache again."""
_FIXED_WIDTHS = {"boolean": 1, "float": 4, "double": 8}
_TOO_SHORT = "it ends too soon"


def read_schema_ids(messages: Any) -> Indices:
    """Return the schema id of each message, or `NOT_AVRO`. No JSON starts with a zero."""
    offsets, data = value_offsets(messages), _data_of(messages)
    ids = np.full(len(messages), NOT_AVRO)
    rows = np.flatnonzero((np.diff(offsets) >= _HEADER_BYTES) & to_mask(messages.is_valid()))
    rows = rows[data[offsets[rows]] == 0]
    ids[rows] = data[offsets[rows, None] + np.arange(1, _HEADER_BYTES)].view(">u4").ravel()
    return ids


def read_avro(messages: Any, schema: AvroType, projection: Projection | None = None) -> Array:
    """Decode messages that were written with this schema, or raise `BadMessageError`."""
    offsets, reader = value_offsets(messages), _Reader(_data_of(messages))
    parts = []
    try:
        for first in range(0, len(messages), _STEP_MESSAGES):
            bounds = offsets[first : first + _STEP_MESSAGES + 1]
            values, at = reader.read(schema, bounds[:-1] + _HEADER_BYTES, bounds[1:], projection)
            if not np.array_equal(at, bounds[1:]):
                raise ValueError(_TOO_SHORT if (at > bounds[1:]).any() else "it has bytes to spare")
            parts.append(values)
    except (IndexError, ValueError) as error:
        cause = _TOO_SHORT if isinstance(error, IndexError) else error
        raise BadMessageError(f"it does not follow its Avro schema: {cause}") from None
    return parts[0] if len(parts) == 1 else pa.concat_arrays(parts)


def _data_of(messages: Any) -> Any:
    return np.frombuffer(messages.buffers()[2] or b"", np.uint8)


class _Reader:
    """Reads a value of one type at each of some ascending positions in the messages' bytes.

    `at` are those positions, and `ends` the ends of their messages. A position only ever grows, so
    one that has passed its end is still past it when `read_avro` checks.
    """

    def __init__(self, data: Any) -> None:
        self._data = data

    def read(
        self, kind: AvroType, at: Indices, ends: Indices, projection: Projection | None = None
    ) -> tuple[Array, Indices]:
        """Return the values, and where each of them ends."""
        match kind.kind:
            case "null":
                return pa.nulls(len(at)), at
            case "record":
                return self._read_record(kind, at, ends, projection)
            case "union":
                return self._read_union(kind, at, ends, projection)
            case "array" | "map":
                return self._read_collection(kind, at, ends)
            case "enum":
                numbers, at = self._read_choices(at, len(kind.symbols))
                return pa.array(kind.symbols, pa.string()).take(numbers), at
            case "fixed" | "uuid":
                values = binary_from_ranges(self._data, at, at + kind.size).cast(pa.binary())
                if kind.kind == "uuid":
                    values = to_text(values.cast(pa.binary(kind.size)).cast(pa.uuid()))
                return values, at + kind.size
            case "boolean" if self._data[at].max(initial=0) > 1:
                raise ValueError("a boolean is neither 0 nor 1")
        values, at = read_values(self._data, kind.kind, at)
        if kind.kind == "string":
            return values.cast(pa.large_string()).cast(pa.string()), at
        return values.cast(pa.binary()) if kind.kind == "bytes" else values, at

    def _read_record(
        self, record: AvroType, at: Indices, ends: Indices, projection: Projection | None
    ) -> tuple[Array, Indices]:
        fields = {}
        for name, kind in record.children.items():
            if projection is None or name in projection:
                fields[name], at = self.read(kind, at, ends, projection and projection[name])
            else:
                at = self._skip(kind, at, ends)
        if not fields:
            return pa.repeat(pa.scalar({}, pa.struct([])), len(at)), at
        return pa.StructArray.from_arrays(list(fields.values()), list(fields)), at

    def _read_union(
        self, union: AvroType, at: Indices, ends: Indices, projection: Projection | None
    ) -> tuple[Array, Indices]:
        branches, at = self._read_choices(at, len(union.children))
        fields, is_null = {}, np.zeros(len(at), bool)
        for number, (name, kind) in enumerate(union.children.items()):
            is_chosen = branches == number
            if kind.kind == "null":
                is_null = is_chosen
            elif is_chosen.all():
                fields[name], at = self.read(kind, at, ends, projection)
            else:
                values, at[is_chosen] = self.read(kind, at[is_chosen], ends[is_chosen], projection)
                fields[name] = values.take(pa.array(np.cumsum(is_chosen) - 1, mask=~is_chosen))
        if len(fields) <= 1:
            return next(iter(fields.values()), pa.nulls(len(at))), at
        columns = list(fields.values())
        return pa.StructArray.from_arrays(columns, list(fields), mask=pa.array(is_null)), at

    def _read_collection(self, kind: AvroType, at: Indices, ends: Indices) -> tuple[Array, Indices]:
        item = kind.children["item"]
        starts, after = self._find_items(item, at, ends)
        bounds = np.append(np.searchsorted(starts, at), len(starts))
        items: Any = self.read(item, starts, np.repeat(ends, np.diff(bounds)))[0]
        offsets: Any = pa.array(bounds, pa.int32())
        if kind.kind == "map":
            return pa.MapArray.from_arrays(offsets, *items.flatten()), after
        return pa.ListArray.from_arrays(offsets, items), after

    def _find_items(self, item: AvroType, at: Indices, ends: Indices) -> tuple[Indices, Indices]:
        """Return where all the items of some arrays or maps start, and where each of those ends.

        Items come in blocks, each after its count. A step passes one item in every collection that
        has any left, or a whole block if items have a fixed width.
        """
        at, left = at.copy(), np.zeros(len(at), np.int64)
        width = _FIXED_WIDTHS.get(item.kind, item.size)
        starts, rows = [np.empty(0, np.int64)], np.arange(len(at))
        while len(rows):
            if len(between := rows[left[rows] == 0]):
                left[between], at[between] = self._read_counts(at[between], ends[between])
                rows = rows[left[rows] > 0]
            here = at[rows]
            if width:
                counts = left[rows]
                firsts = here - width * (np.cumsum(counts) - counts)
                starts.append(np.repeat(firsts, counts) + width * np.arange(counts.sum()))
                at[rows], left[rows] = here + width * counts, 0
            else:
                starts.append(here)
                at[rows] = after = self._skip(item, here, ends[rows])
                if ((after == here) | (after > ends[rows])).any():
                    raise ValueError("an item has no bytes, or ends too soon")
                left[rows] -= 1
        return np.sort(np.concatenate(starts)), at

    def _read_counts(self, at: Indices, ends: Indices) -> tuple[Indices, Indices]:
        """Read the headers of blocks. A negative count is followed by the block's size."""
        counts, at = read_varints(self._data, at)
        if (has_size := counts < 0).any():
            at[has_size] = read_varints(self._data, at[has_size])[1]
        if ((counts > ends - at) | (counts < at - ends)).any():
            raise ValueError(_TOO_SHORT)
        return np.abs(counts), at

    def _read_choices(self, at: Indices, count: int) -> tuple[Indices, Indices]:
        numbers, at = read_varints(self._data, at)
        if len(numbers) and not 0 <= numbers.min() <= numbers.max() < count:
            raise ValueError("a union or an enum has no such choice")
        return numbers, at

    def _skip(self, kind: AvroType, at: Indices, ends: Indices) -> Indices:
        """Return where each value ends, without building it."""
        match kind.kind:
            case "record":
                for child in kind.children.values():
                    at = self._skip(child, at, ends)
                return at
            case "union":
                branches, at = self._read_choices(at, len(kind.children))
                for number, child in enumerate(kind.children.values()):
                    if child.kind != "null" and (is_chosen := branches == number).any():
                        rows = slice(None) if is_chosen.all() else is_chosen
                        at[rows] = self._skip(child, at[rows], ends[rows])
                return at
            case "array" | "map":
                return self._find_items(kind.children["item"], at, ends)[1]
            case "null" | "fixed" | "uuid":
                return at + kind.size
        return skip_values(self._data, kind.kind, at)
