"""Gives parsed JSON the types of the table, or of the message's schema, and changes no value.

A column that the table's type cannot hold keeps a wider type, and the schema strategy decides
whether the table may follow. The last functions here reconcile the types of separate batches.
"""

from __future__ import annotations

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
    is_date_or_timestamp,
    narrow_if_lossless,
    nulls,
    reassemble,
    to_mask,
    type_name,
)
from hudi_flight_tools.ingest.decoding import connect
from hudi_flight_tools.ingest.decoding.connect import ConnectSchema
from hudi_flight_tools.ingest.decoding.json_parser import EXACT_NUMBER, NULL_ENTRY_PREFIX
from hudi_flight_tools.ingest.errors import BadMessageError

_DECIMAL_TEXT = r"^[+-]?(\d{1,38}(\.\d{0,38})?|\.\d{1,38})$"
_NON_FINITE = pa.array(["NaN", "Infinity", "-Infinity"])
_NARROW_TO_WIDE: tuple[pa.DataType, ...] = (pa.int32(), pa.int64(), pa.float64())


@dataclass(frozen=True)
class FieldSpec:
    """What the table and the message's schema say about one column or nested field."""

    path: str
    stored: pa.DataType
    """Its type in the table, or the null type if the table lacks it."""
    schema: ConnectSchema
    """Its Kafka Connect schema, which is empty if the message has none."""
    is_debezium: bool

    @property
    def wanted(self) -> pa.DataType:
        """The table's type, or else the schema's, or else the null type."""
        if pa.types.is_null(self.stored):
            return connect.declared_type(self.schema)
        return self.stored

    @property
    def wanted_with_new_fields(self) -> pa.DataType:
        """The wanted type, with the nested fields that only the schema has."""
        wanted = self.wanted
        if pa.types.is_struct(wanted):
            children = self.children().items()
            return pa.struct([(name, child.wanted_with_new_fields) for name, child in children])
        if pa.types.is_map(wanted):
            return pa.map_(pa.string(), self.item().wanted_with_new_fields)
        return pa.list_(self.item().wanted_with_new_fields) if pa.types.is_list(wanted) else wanted

    def children(self) -> dict[str, FieldSpec]:
        """Describe the fields of a struct that the table or the schema knows."""
        schemas = connect.field_schemas(self.schema)
        stored = dict(child_types(self.stored)) if pa.types.is_struct(self.stored) else {}
        return {
            name: self.child(name, stored.get(name), schemas.get(name)) for name in stored | schemas
        }

    def child(
        self, name: str, stored: pa.DataType | None = None, schema: ConnectSchema | None = None
    ) -> FieldSpec:
        """Describe one field of a struct. By default, nothing is known about it."""
        path = f"{self.path}.{name}" if self.path else name
        stored = pa.null() if stored is None else stored
        return FieldSpec(path, stored, schema or {}, self.is_debezium)

    def item(self) -> FieldSpec:
        """Describe the items of a list, or the values of a map."""
        is_container = isinstance(self.stored, pa.ListType | pa.MapType)
        stored = child_types(self.stored)[-1][1] if is_container else pa.null()
        schema = self.schema.get("items") or self.schema.get("values") or {}
        return FieldSpec(self.path, stored, schema, self.is_debezium)


def convert_json(values: Array, spec: FieldSpec) -> Array:
    """Convert one parsed column to its wanted type, or raise `BadMessageError`."""
    if values.null_count == len(values):
        return nulls(len(values), spec.wanted)
    try:
        return _convert(connect.decode_values(values, spec.schema, spec.stored), spec)
    except MemoryError:  # Arrow's is an `ArrowException` too
        raise
    except (ValueError, pa.ArrowException) as error:
        example = values.drop_null().slice(0, 1).to_pylist()[0]
        raise BadMessageError(
            f'column "{spec.path}" cannot take {str(example)[:80]!r}: {error}'
        ) from None


def convert_json_fields(objects: Array, spec: FieldSpec) -> dict[str, Array]:
    """Convert each field of parsed objects: those of the table and the schema, then any others."""
    sent, known = child_arrays(objects), spec.children()
    absent = pa.nulls(len(objects))
    return {
        name: convert_json(sent.get(name, absent), known.get(name) or spec.child(name))
        for name in known | sent
    }


def _convert(values: Array, spec: FieldSpec) -> Array:
    wanted = spec.wanted
    is_new = pa.types.is_null(wanted)
    if isinstance(values, pa.StructArray):
        if pa.types.is_map(wanted):
            return _struct_to_map(values, spec.item())
        if is_new or pa.types.is_struct(wanted):
            fields = convert_json_fields(values, spec)
            kind = pa.struct({name: field.type for name, field in fields.items()})
            return reassemble(values, list(fields.values()), kind)
    if isinstance(values, pa.ListArray) and (is_new or pa.types.is_list(wanted)):
        items = convert_json(values.flatten(), spec.item())
        return reassemble(values, [items], pa.list_(items.type))
    return values if is_new or values.type == wanted else _convert_scalars(values, wanted, spec)


def _struct_to_map(values: pa.StructArray, value_spec: FieldSpec) -> Array:
    """Build a map from objects in which Arrow has read each key as a field."""
    keys, rows_by_key, parts = [], [], []
    for name, field in child_arrays(values).items():
        keys.append(name.removeprefix(NULL_ENTRY_PREFIX))
        rows_by_key.append(np.flatnonzero(to_mask(field.is_valid())))
        is_null = name.startswith(NULL_ENTRY_PREFIX)
        entries = pa.nulls(len(rows_by_key[-1])) if is_null else field.drop_null()
        parts.append(convert_json(entries, value_spec))
    rows = np.concatenate([np.empty(0, np.int64), *rows_by_key])
    order = np.argsort(rows, kind="stable")
    key_indices = np.repeat(np.arange(len(keys)), [len(each) for each in rows_by_key])
    kind = reduce(common_json_type, [part.type for part in parts] or [value_spec.wanted])
    items = pa.concat_arrays([nulls(0, kind), *(widen_json(part, kind) for part in parts)])
    build: Any = pa.MapArray.from_arrays  # the stubs lack this signature
    result: Array = build(
        np.searchsorted(rows[order], np.arange(len(values) + 1)).astype(np.int32),
        pa.array(keys, pa.string()).take(key_indices[order]),
        items.take(order),
        mask=values.is_null(),
    )
    return result


def _convert_scalars(values: Array, wanted: pa.DataType, spec: FieldSpec) -> Array:
    found = values.type
    if found == pa.string():
        return _convert_strings(values, wanted, spec)
    if pa.types.is_struct(found) and pa.types.is_decimal(wanted):
        return connect.decode_variable_scale(values, wanted)
    if found == pa.int64() and wanted == pa.date32() and spec.is_debezium and not spec.schema:
        return connect.decode_days(values)
    if found == pa.int64() and pa.types.is_temporal(wanted):
        raise _needs_encoding(spec, "its unit", "Timestamp, MicroTimestamp, Date or the like")
    if not is_castable(found, wanted):
        raise ValueError(f"it is not of type {type_name(wanted)}")
    if found == EXACT_NUMBER and wanted == pa.int32():
        return narrow_if_lossless(_cast_exactly(values, pa.float64()), wanted)
    if wanted in (pa.int32(), pa.float32()) and found in (pa.int64(), pa.float64()):
        return narrow_if_lossless(values, wanted)
    return _cast_exactly(values, wanted)


def _convert_strings(text: Array, wanted: pa.DataType, spec: FieldSpec) -> Array:
    if is_date_or_timestamp(wanted):
        return connect.parse_iso_times(text, wanted)
    if wanted == pa.binary():
        if spec.schema:  # which calls it a string, and Debezium may send hex in one
            raise _needs_encoding(spec, "that it is base64", "bytes")
        return connect.decode_base64(text)
    if pa.types.is_floating(wanted) and not pc.is_in(text.drop_null(), _NON_FINITE).false_count:
        return text.cast(wanted)
    if not pa.types.is_decimal(wanted):
        raise ValueError(f"it is a string, not of type {type_name(wanted)}")
    may_be_encoded = spec.is_debezium and not spec.schema
    if may_be_encoded and pc.match_substring_regex(text, connect.BASE64_PATTERN).true_count:
        raise _needs_encoding(spec, "whether it is base64", "'Decimal(P,S)' or string")
    if pc.match_substring_regex(text, _DECIMAL_TEXT).false_count:
        raise ValueError("it is not a decimal number")
    return _cast_exactly(text.cast(EXACT_NUMBER), wanted)


def _cast_exactly(values: Array, wanted: pa.DataType) -> Array:
    try:
        return cast_leaf(values, wanted)
    except pa.ArrowInvalid:
        if pa.types.is_decimal(values.type) and values.type != EXACT_NUMBER:
            return values  # the source's column has grown, and the table's may grow too
        raise ValueError(f"{type_name(wanted)} cannot hold it exactly") from None


def _needs_encoding(spec: FieldSpec, unknown: str, choices: str) -> ValueError:
    return ValueError(
        f"the message does not say {unknown}; pass --encoding {spec.path}=NAME, with {choices}"
    )


def common_json_type(one: pa.DataType, other: pa.DataType) -> pa.DataType:
    """Return the type that holds the values of both types, or raise `BadMessageError`."""
    if one == other or pa.types.is_null(other):
        return one
    if pa.types.is_null(one):
        return other
    if pa.types.is_struct(one) and pa.types.is_struct(other):
        fields = dict(child_types(one))
        for name, kind in child_types(other):
            fields[name] = common_json_type(fields.get(name, kind), kind)
        return pa.struct(fields.items())
    if isinstance(one, pa.ListType) and isinstance(other, pa.ListType):
        return pa.list_(common_json_type(one.value_type, other.value_type))
    if one in _NARROW_TO_WIDE and other in _NARROW_TO_WIDE:
        return max(one, other, key=_NARROW_TO_WIDE.index)
    raise BadMessageError(f"a column is both {one} and {other}")


def drop_untyped(kind: pa.DataType) -> pa.DataType | None:
    """Remove the parts that have shown only `null`, `[]` or `{}`. Return None if none is left."""
    if isinstance(kind, pa.StructType):
        fields = {name: drop_untyped(child) for name, child in child_types(kind)}
        typed = {name: child for name, child in fields.items() if child is not None}
        return pa.struct(typed.items()) if typed else None
    if isinstance(kind, pa.ListType):
        item = drop_untyped(kind.value_type)
        return None if item is None else pa.list_(item)
    return None if pa.types.is_null(kind) else kind


def widen_json(values: Array, to: pa.DataType) -> Array:
    """Cast to a type that `common_json_type` or `drop_untyped` gave for these values."""
    if values.type == to:
        return values
    if values.null_count == len(values):
        return nulls(len(values), to)
    if isinstance(to, pa.StructType | pa.ListType):
        parts, absent = child_arrays(values), pa.nulls(len(values))
        children = [widen_json(parts.get(name, absent), kind) for name, kind in child_types(to)]
        return reassemble(values, children, to)
    try:
        return values.cast(to)
    except pa.ArrowInvalid as error:
        raise BadMessageError(f"a column has both fractions and large integers: {error}") from None
