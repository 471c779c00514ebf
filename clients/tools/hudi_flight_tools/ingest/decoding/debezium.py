"""Finds what Debezium sends in place of a large value that an update did not touch.

PostgreSQL leaves such a value out of its log. Debezium has a placeholder for most types, and sends
a null for the others.
"""

import base64
import hashlib
import json
import uuid

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.spi import Array, Mask, child_arrays, reassemble, to_mask
from hudi_flight_tools.ingest.decoding.json_types import Slot

_ITEMS_WITH_PLACEHOLDER = (
    *("string", "bytes", "int32", "int64"),
    *("io.debezium.data.Json", "io.debezium.data.Uuid", "io.debezium.time.Date"),
)
_SOURCE_TYPE = "__debezium.source.column.type"
_SOURCE_ARRAYS_WITH_PLACEHOLDER = (
    *("_TEXT", "_VARCHAR", "_BYTEA", "_INT4", "_INT8"),
    *("_JSON", "_JSONB", "_UUID", "_DATE"),
)
_GEOMETRIES = pa.array(
    ["AQEAACDmEAAAAAAA/IPXl8EAAAD8g9eXwQ==", "AQEAACDmEAAADCHn/f9/ZkAYQs77/39WQA=="]
)
"""The placeholders of a geometry and a geography: two fixed points, as WKB in base64."""
_BITS_ALWAYS_IN_THE_ROW = 128


def lacks_placeholder(slot: Slot) -> bool:
    """Whether a column's values can be large, and may come as null when they are left out."""
    schema, name = slot.schema, str(slot.schema.get("name"))
    parameters = schema.get("parameters")
    parameters = parameters if isinstance(parameters, dict) else {}
    if not schema:  # a column of no type yet may turn out to be an array
        return pa.types.is_null(slot.stored) or pa.types.is_nested(slot.stored)
    if schema.get("type") == "array":
        if _SOURCE_TYPE in parameters:
            return parameters[_SOURCE_TYPE] not in _SOURCE_ARRAYS_WITH_PLACEHOLDER
        items = slot.item().schema
        return (items.get("name") or items.get("type")) not in _ITEMS_WITH_PLACEHOLDER
    if name.endswith(".Bits"):
        length = str(parameters.get("length"))
        return not length.isdecimal() or float(length) > _BITS_ALWAYS_IN_THE_ROW
    return schema.get("type") == "struct" and not name.endswith((".Point", ".VariableScaleDecimal"))


class Placeholder:
    """Its spelling depends on the column: text, bytes, a UUID, an array, an hstore or a point."""

    def __init__(self, text: str) -> None:
        data = text.encode()
        digest = hashlib.md5(data, usedforsecurity=False).digest()
        self._text = text
        self._numbers = np.frombuffer(data, np.int8)
        self._spellings = pa.array(
            [
                text,
                base64.b64encode(data).decode(),
                data.hex(),
                str(uuid.UUID(bytes=digest, version=3)),
                json.dumps({text: text}, separators=(",", ":")),
            ]
        )
        self._lengths = pc.binary_length(self._spellings)

    def remove(self, values: Array) -> tuple[Array, Mask]:
        """Parsed JSON with a null for each placeholder, and where those are."""
        found = self._find(values)
        if not found.any():
            return values, found
        if isinstance(values, pa.StructArray):
            fields = child_arrays(values)
            fields.pop(self._text, None)
            kind = pa.struct({name: field.type for name, field in fields.items()})
            values = reassemble(values, list(fields.values()), kind)
        kept: Array = pa.array(np.arange(len(values)), mask=found)
        return values.take(kept), found

    def _find(self, values: Array) -> Mask:
        found = np.zeros(len(values), bool)
        if values.type == pa.string():
            lengths: Array = pc.call_function("binary_length", [values])  # quicker than hashing
            rows = np.flatnonzero(to_mask(pc.is_in(lengths, self._lengths)))
            found[rows] = to_mask(pc.is_in(values.take(rows), self._spellings))
        elif isinstance(values, pa.StructArray) and self._text in values.type.names:
            found = to_mask(child_arrays(values)[self._text].is_valid())
        elif isinstance(values, pa.StructArray):
            wkb = child_arrays(values).get("wkb")
            if wkb is not None and wkb.type == pa.string():
                found = to_mask(pc.is_in(wkb, _GEOMETRIES))
        elif isinstance(values, pa.ListArray):
            kind = values.type.value_type
            if kind == pa.string():
                rows, items = _lists_of(values, 1)
                found[rows] = self._find(items)
            elif kind in (pa.int64(), pa.float64()):
                rows, items = _lists_of(values, len(self._numbers))
                numbers = items.to_numpy(zero_copy_only=False).reshape(-1, len(self._numbers))
                found[rows] = (numbers == self._numbers).all(axis=1)
        return found


def _lists_of(lists: Array, length: int) -> tuple[np.ndarray, Array]:
    """The rows whose list has this length, and their items."""
    lengths = pc.call_function("list_value_length", [lists])
    rows = np.flatnonzero(to_mask(pc.equal(lengths, pa.scalar(length))))
    return rows, pc.call_function("list_flatten", [lists.take(rows)])
