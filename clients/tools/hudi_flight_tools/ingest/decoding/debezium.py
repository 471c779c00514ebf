"""Reads Debezium's change events: their operations, their row images, and what they leave out.

When an update does not touch a large (TOAST) value, PostgreSQL leaves the value out of its log.
Debezium then sends a placeholder for most types, and a null for the others. This module finds
both, and `ordering.fill_unchanged` later puts the earlier values in their place.
"""

import base64
import hashlib
import json
import uuid

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.spi import Array, Indices, Mask, child_arrays, reassemble, to_mask
from hudi_flight_tools.ingest.decoding.changes import ChangeRows, TargetLayout
from hudi_flight_tools.ingest.decoding.json_parser import get_member
from hudi_flight_tools.ingest.decoding.json_types import FieldSpec
from hudi_flight_tools.ingest.errors import BadMessageError

TRUNCATE_ERROR = (
    "it is a truncate, which is applied only if the topic has one partition and is the only "
    "writer of a table that takes upserts; snapshot the source into a new topic and table, or "
    "keep the rows and pass over the message with --dead-letters"
)
"""The error of a truncate event, which has no row. The sink may apply the truncate instead."""

IMAGES = ("before", "after")
MEMBERS_USED = {
    **dict.fromkeys((*IMAGES, "op")),
    "source": dict.fromkeys(("connector", "lsn", "txId")),
}
"""The members of an event that `DebeziumEvents` reads."""

_ITEMS_WITH_PLACEHOLDER = (
    *("string", "bytes", "int32", "int64"),
    *("io.debezium.data.Json", "io.debezium.data.Uuid", "io.debezium.time.Date"),
)
_SOURCE_TYPE = "__debezium.source.column.type"
_SOURCE_ARRAYS_WITH_PLACEHOLDER = (
    *("_TEXT", "_VARCHAR", "_BYTEA", "_INT4", "_INT8"),
    *("_JSON", "_JSONB", "_UUID", "_DATE"),
)
_GEOMETRY_PLACEHOLDERS = (
    "AQEAACDmEAAAAAAA/IPXl8EAAAD8g9eXwQ==",
    "AQEAACDmEAAADCHn/f9/ZkAYQs77/39WQA==",
)
"""The placeholders of a geometry and a geography: two fixed points, as WKB in base64."""
_MAX_INLINE_BITS = 128
"""A bit string of at most this length is never left out."""


class DebeziumEvents:
    """A batch of parsed change events. `row_spec` describes the rows that they carry."""

    def __init__(self, events: Array, row_spec: FieldSpec, layout: TargetLayout) -> None:
        self._members = child_arrays(events)
        self._row_spec, self._layout, self._count = row_spec, layout, len(events)
        self._operations = self._check_operations()
        self.is_delete = to_mask(pc.equal(self._operations, pa.scalar("d")))
        self.lsns = self._find_lsns()

    def image(self, name: str, rows: Mask) -> Array:
        """Return the `before` or `after` objects of some events, which must all have one."""
        image = self._members.get(name, pa.nulls(self._count))
        image = image if rows.all() else image.filter(pa.array(rows))
        if image.null_count or not isinstance(image, pa.StructArray):
            raise BadMessageError(f'its "{name}" is not an object')
        return image

    def find_maybe_unchanged(self, rows: ChangeRows) -> dict[str, Mask]:
        """By column, find the nulls that may stand for a value that PostgreSQL left out.

        `rows` are those of the events other than deletes. If an event has the old value, its source
        sends whole rows, and so the null is real.
        """
        layout, spec = self._layout, self._row_spec
        may_leave_out = to_mask(pc.equal(self._operations, pa.scalar("u"))) | (self.lsns >= 0)
        connector = self._get("source", "connector")
        if connector.type == pa.string():
            may_leave_out &= ~to_mask(pc.not_equal(connector, pa.scalar("postgresql")))
        known, found = spec.children(), {}
        before = self._members.get("before")
        old = spec.members_of(before) if isinstance(before, pa.StructArray) else {}
        for name, column in rows.columns.items() if layout.upserts else ():
            is_candidate = column.null_count and name not in layout.partition_by
            if is_candidate and _lacks_placeholder(known.get(name) or spec.child(name)):
                lacks_old = to_mask(old.get(name, pa.nulls(self._count)).is_null())
                is_possible = (may_leave_out & lacks_old)[~self.is_delete]
                found[name] = to_mask(column.is_null()) & is_possible
        return found

    def _check_operations(self) -> Array:
        operations = self._members.get("op")
        if operations is None or operations.type != pa.string() or operations.null_count:
            raise BadMessageError('it is not a Debezium event, since it has no "op"')
        for operation in operations.unique().to_pylist():
            if operation == "t":
                raise BadMessageError(TRUNCATE_ERROR)
            if operation not in ("c", "r", "u", "d"):
                raise BadMessageError(f'its "op" is "{operation}", not one of c, r, u and d')
            if operation in ("u", "d") and not self._layout.upserts:
                raise BadMessageError("it changes a row, which needs upserts to a table with a key")
        return operations

    def _find_lsns(self) -> Indices:
        """Return the log positions of the events that may be half of a key update, else -1.

        An update of the primary key comes as a delete and an insert, and can leave values out too.
        """
        lsns = self._get("source", "lsn")
        if lsns.type != pa.int64():
            return np.full(self._count, -1)
        is_half = to_mask(pc.is_in(self._operations, pa.array(["c", "d"])))
        is_half = is_half & to_mask(self._get("source", "txId").is_valid())
        before = self._members.get("before")
        for values in child_arrays(before).values() if isinstance(before, pa.StructArray) else ():
            if pa.types.is_nested(values.type):  # such an old value shows that rows are sent whole
                is_half = is_half & to_mask(values.is_null())
        return np.where(is_half, np.asarray(pc.fill_null(lsns, pa.scalar(-1))), -1)

    def _get(self, parent: str, name: str) -> Array:
        return get_member(self._members.get(parent), name, self._count)


def _lacks_placeholder(spec: FieldSpec) -> bool:
    """Tell whether a column's values can be large, and come as a null when they are left out."""
    schema, name = spec.schema, str(spec.schema.get("name"))
    parameters = schema.get("parameters")
    parameters = parameters if isinstance(parameters, dict) else {}
    if not schema:  # a column of no type yet may turn out to be an array
        return pa.types.is_null(spec.stored) or pa.types.is_nested(spec.stored)
    if schema.get("type") == "array":
        if _SOURCE_TYPE in parameters:
            return parameters[_SOURCE_TYPE] not in _SOURCE_ARRAYS_WITH_PLACEHOLDER
        items = spec.item().schema
        return (items.get("name") or items.get("type")) not in _ITEMS_WITH_PLACEHOLDER
    if name.endswith(".Bits"):
        length = str(parameters.get("length"))
        return not length.isdecimal() or float(length) > _MAX_INLINE_BITS
    return schema.get("type") == "struct" and not name.endswith((".Point", ".VariableScaleDecimal"))


class UnchangedPlaceholder:
    """The value that Debezium sends in place of one that an update left unchanged.

    Its form depends on the column: text, bytes, a UUID, an array, an hstore or a point.
    """

    def __init__(self, text: str) -> None:
        data = text.encode()
        digest = hashlib.md5(data, usedforsecurity=False).digest()
        self._text = text
        self._as_numbers = np.frombuffer(data, np.int8)
        self._as_strings = pa.array(
            [
                text,
                base64.b64encode(data).decode(),
                data.hex(),
                str(uuid.UUID(bytes=digest, version=3)),
                json.dumps({text: text}, separators=(",", ":")),
            ]
        )
        self._lengths = pc.binary_length(self._as_strings)

    def remove(self, values: Array) -> tuple[Array, Mask]:
        """Replace each placeholder in a parsed column with a null, and say where they were."""
        found = self._find(values)
        if not found.any():
            return values, found
        if isinstance(values, pa.StructArray):
            fields = child_arrays(values)
            fields.pop(self._text, None)
            kind = pa.struct({name: field.type for name, field in fields.items()})
            values = reassemble(values, list(fields.values()), kind)
        rows: Array = pa.array(np.arange(len(values)), mask=found)
        return values.take(rows), found

    def _find(self, values: Array) -> Mask:
        found = np.zeros(len(values), bool)
        if values.type == pa.string():
            lengths: Array = pc.call_function("binary_length", [values])  # quicker than hashing
            rows = np.flatnonzero(to_mask(pc.is_in(lengths, self._lengths)))
            found[rows] = to_mask(pc.is_in(values.take(rows), self._as_strings))
        elif values.type == pa.binary():
            found = to_mask(pc.equal(values, pa.scalar(self._text.encode())))
        elif isinstance(values, pa.MapArray):
            found = to_mask(pc.map_lookup(values, pa.scalar(self._text), "first").is_valid())
        elif isinstance(values, pa.StructArray) and self._text in values.type.names:
            found = to_mask(child_arrays(values)[self._text].is_valid())
        elif isinstance(values, pa.StructArray):
            wkb = child_arrays(values).get("wkb")
            if wkb is not None and wkb.type in (pa.string(), pa.binary()):
                points = [*_GEOMETRY_PLACEHOLDERS, *map(base64.b64decode, _GEOMETRY_PLACEHOLDERS)]
                found = to_mask(pc.is_in(wkb.cast(pa.binary()), pa.array(points, pa.binary())))
        elif isinstance(values, pa.ListArray):
            kind = values.type.value_type
            if kind in (pa.string(), pa.binary()):
                rows, items = _select_lists(values, 1)
                found[rows] = self._find(items)
            elif kind in (pa.int64(), pa.float64()):
                rows, items = _select_lists(values, len(self._as_numbers))
                numbers = items.to_numpy(zero_copy_only=False).reshape(-1, len(self._as_numbers))
                found[rows] = (numbers == self._as_numbers).all(axis=1)
        return found


def _select_lists(lists: Array, length: int) -> tuple[Indices, Array]:
    """Return the rows whose list has this length, and the items of those lists."""
    lengths = pc.call_function("list_value_length", [lists])
    rows = np.flatnonzero(to_mask(pc.equal(lengths, pa.scalar(length))))
    return rows, pc.call_function("list_flatten", [lists.take(rows)])
