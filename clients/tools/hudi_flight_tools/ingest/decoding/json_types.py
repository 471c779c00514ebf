"""Gives parsed JSON the types of the table, or of the message's schema. No value is changed.

A column that the table's type cannot hold keeps a wider one, for the schema strategy to judge.
"""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.spi import (
    Array,
    cast_leaf,
    child_arrays,
    child_types,
    is_castable,
    is_time,
    nulls,
    reassemble,
    to_mask,
    type_name,
)
from hudi_flight_server.records import narrow_if_lossless
from hudi_flight_tools.ingest.decoding import connect
from hudi_flight_tools.ingest.decoding.changes import common_type, widened
from hudi_flight_tools.ingest.decoding.connect import BASE64, ConnectSchema, from_base64
from hudi_flight_tools.ingest.decoding.json_parser import EXACT_NUMBER, NULL_ENTRY
from hudi_flight_tools.ingest.errors import BadMessageError

_DECIMAL_TEXT = r"^[+-]?(\d{1,38}(\.\d{0,38})?|\.\d{1,38})$"
_NON_FINITE = pa.array(["NaN", "Infinity", "-Infinity"])


@dataclass(frozen=True)
class Slot:
    """A column or a nested field, and what is known about it."""

    path: str
    stored: pa.DataType
    """The null type if the table lacks it."""
    schema: ConnectSchema
    is_debezium: bool

    @property
    def wanted(self) -> pa.DataType:
        if pa.types.is_null(self.stored):
            return connect.declared_type(self.schema)
        return self.stored

    @property
    def whole(self) -> pa.DataType:
        """As `wanted`, with the nested fields that only the schema has."""
        wanted = self.wanted
        if pa.types.is_struct(wanted):
            return pa.struct([(name, child.whole) for name, child in self.children().items()])
        if pa.types.is_map(wanted):
            return pa.map_(pa.string(), self.item().whole)
        return pa.list_(self.item().whole) if pa.types.is_list(wanted) else wanted

    def children(self) -> dict[str, "Slot"]:
        schemas = connect.fields_of(self.schema)
        stored = dict(child_types(self.stored)) if pa.types.is_struct(self.stored) else {}
        return {
            name: self.child(name, stored.get(name), schemas.get(name)) for name in stored | schemas
        }

    def child(
        self, name: str, stored: pa.DataType | None = None, schema: ConnectSchema | None = None
    ) -> "Slot":
        path = f"{self.path}.{name}" if self.path else name
        return Slot(path, pa.null() if stored is None else stored, schema or {}, self.is_debezium)

    def item(self) -> "Slot":
        """Of a list, or the value of a map."""
        is_container = isinstance(self.stored, pa.ListType | pa.MapType)
        stored = child_types(self.stored)[-1][1] if is_container else pa.null()
        schema = self.schema.get("items") or self.schema.get("values") or {}
        return Slot(self.path, stored, schema, self.is_debezium)


def typed(values: Array, slot: Slot) -> Array:
    if values.null_count == len(values):
        return nulls(len(values), slot.wanted)
    try:
        return _typed(connect.decode(values, slot.schema, slot.stored), slot)
    except MemoryError:  # Arrow's is an `ArrowException` too
        raise
    except (ValueError, pa.ArrowException) as error:
        example = values.drop_null().slice(0, 1).to_pylist()[0]
        raise BadMessageError(
            f'column "{slot.path}" cannot take {str(example)[:80]!r}: {error}'
        ) from None


def typed_fields(values: Array, slot: Slot) -> dict[str, Array]:
    """Those of the table and of the schema, and then any others."""
    sent, known = child_arrays(values), slot.children()
    absent = pa.nulls(len(values))
    return {
        name: typed(sent.get(name, absent), known.get(name) or slot.child(name))
        for name in known | sent
    }


def _typed(values: Array, slot: Slot) -> Array:
    wanted = slot.wanted
    is_new = pa.types.is_null(wanted)
    if isinstance(values, pa.StructArray):
        if pa.types.is_map(wanted):
            return _map(values, slot.item())
        if is_new or pa.types.is_struct(wanted):
            fields = typed_fields(values, slot)
            kind = pa.struct({name: field.type for name, field in fields.items()})
            return reassemble(values, list(fields.values()), kind)
    if isinstance(values, pa.ListArray) and (is_new or pa.types.is_list(wanted)):
        items = typed(values.flatten(), slot.item())
        return reassemble(values, [items], pa.list_(items.type))
    return values if is_new or values.type == wanted else _leaf(values, wanted, slot)


def _map(values: pa.StructArray, slot: Slot) -> Array:
    """Arrow has read each key as a field."""
    keys, owners, parts = [], [], []
    for name, field in child_arrays(values).items():
        keys.append(name.removeprefix(NULL_ENTRY))
        owners.append(np.flatnonzero(to_mask(field.is_valid())))
        is_null = name.startswith(NULL_ENTRY)
        parts.append(typed(pa.nulls(len(owners[-1])) if is_null else field.drop_null(), slot))
    rows = np.concatenate([np.empty(0, np.int64), *owners])
    order = np.argsort(rows, kind="stable")
    names = np.repeat(np.arange(len(keys)), [len(each) for each in owners])
    kind = reduce(common_type, [part.type for part in parts] or [slot.wanted])
    items = pa.concat_arrays([nulls(0, kind), *(widened(part, kind) for part in parts)])
    build: Any = pa.MapArray.from_arrays  # the stubs lack this signature
    result: Array = build(
        np.searchsorted(rows[order], np.arange(len(values) + 1)).astype(np.int32),
        pa.array(keys, pa.string()).take(names[order]),
        items.take(order),
        mask=values.is_null(),
    )
    return result


def _leaf(values: Array, wanted: pa.DataType, slot: Slot) -> Array:
    found = values.type
    if found == pa.string():
        return _from_text(values, wanted, slot)
    if pa.types.is_struct(found) and pa.types.is_decimal(wanted):
        return connect.from_variable_scale(values, wanted)
    if found == pa.int64() and wanted == pa.date32() and slot.is_debezium and not slot.schema:
        return connect.from_days(values)
    if found == pa.int64() and pa.types.is_temporal(wanted):
        raise ValueError(_name_it(slot, "its unit", "Timestamp, MicroTimestamp, Date or the like"))
    if not is_castable(found, wanted):
        raise ValueError(f"it is not of type {type_name(wanted)}")
    if found == EXACT_NUMBER and wanted == pa.int32():
        return narrow_if_lossless(_exactly(values, pa.float64()), wanted)
    if wanted in (pa.int32(), pa.float32()) and found in (pa.int64(), pa.float64()):
        return narrow_if_lossless(values, wanted)
    return _exactly(values, wanted)


def _exactly(values: Array, wanted: pa.DataType) -> Array:
    try:
        return cast_leaf(values, wanted)
    except pa.ArrowInvalid:
        if pa.types.is_decimal(values.type) and values.type != EXACT_NUMBER:
            return values  # the source's column has grown, and the table's may
        raise ValueError(f"{type_name(wanted)} cannot hold it exactly") from None


def _from_text(text: Array, wanted: pa.DataType, slot: Slot) -> Array:
    if is_time(wanted):
        return connect.parse_times(text, wanted)
    if wanted == pa.binary():
        if slot.schema:  # which calls it a string, and Debezium may send hex in one
            raise ValueError(_name_it(slot, "that it is base64", "bytes"))
        return from_base64(text)
    if pa.types.is_floating(wanted) and len(text.drop_null()) == _count_in(text, _NON_FINITE):
        return text.cast(wanted)
    if not pa.types.is_decimal(wanted):
        raise ValueError(f"it is a string, not of type {type_name(wanted)}")
    if slot.is_debezium and not slot.schema and pc.match_substring_regex(text, BASE64).true_count:
        raise ValueError(_name_it(slot, "whether it is base64", "'Decimal(P,S)' or string"))
    if pc.match_substring_regex(text, _DECIMAL_TEXT).false_count:
        raise ValueError("it is not a decimal number")
    return _exactly(text.cast(EXACT_NUMBER), wanted)


def _count_in(values: Array, choices: Array) -> int:
    return pc.is_in(values, value_set=choices).true_count


def _name_it(slot: Slot, unknown: str, choices: str) -> str:
    return f"the message does not say {unknown}; pass --encoding {slot.path}=NAME, with {choices}"
