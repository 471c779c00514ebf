"""Gives parsed JSON the types of the table, or of the message's schema, and changes no value.

A column that the table's type cannot hold keeps a wider type, and the schema strategy decides
whether the table may follow. A member with a name that Hudi forbids, a label, goes to its column.
If it has none yet, it keeps the label, for the server to name it.

Avro comes here too, in the same shape. The last functions reconcile the types of separate batches.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.errors import SchemaMismatchError
from hudi_flight_engine.spi import (
    Array,
    cast_leaf,
    child_arrays,
    child_types,
    find_label,
    is_castable,
    is_date_or_timestamp,
    match_labels,
    narrow_if_lossless,
    nulls,
    reassemble,
    to_mask,
    type_name,
)
from hudi_flight_tools.ingest.decoding import connect
from hudi_flight_tools.ingest.decoding.connect import ConnectSchema
from hudi_flight_tools.ingest.decoding.json_parser import (
    EXACT_NUMBER,
    NULL_ENTRY_PREFIX,
    parse_objects,
    parses_alike,
)
from hudi_flight_tools.ingest.decoding.storable import (
    LossPolicy,
    can_widen,
    parse_decimals,
    parse_iso_times,
    to_storable,
    to_text,
)
from hudi_flight_tools.ingest.errors import BadMessageError, LossyValueError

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
    is_debezium: bool = False
    policy: LossPolicy = field(default_factory=LossPolicy)
    key: Collection[str] = ()
    """The paths of the table's key columns."""
    labels: Mapping[str, str] = field(default_factory=dict)
    """The labels of the stored fields below it, by their paths from here."""

    @property
    def wanted(self) -> pa.DataType:
        """The table's type, or else the schema's, or else the null type."""
        if not pa.types.is_null(self.stored):
            return self.stored
        declared = connect.declared_type(self.schema)
        return pa.string() if declared == pa.binary() and self.policy.is_key else declared

    def wanted_as_sent(self, found: pa.DataType) -> pa.DataType:
        """The wanted type with the schema's new fields, under the names that the messages use.

        `found` is what parsing has shown of those names, or the null type.
        """
        wanted, members = self.wanted, dict(child_types(found))
        if pa.types.is_struct(wanted):
            known = self.children()
            sent = [*(members or connect.field_schemas(self.schema))]
            labels = {label: name for name, label in self.labels.items() if name in known}
            names = {name: name for name in known} | labels | self.match_members(sent)
            return pa.struct(
                (label, known[name].wanted_as_sent(members.get(label, pa.null())))
                for label, name in names.items()
            )
        if pa.types.is_map(wanted):  # which is found as a struct, with a field for each key
            item = next((kind for kind in members.values() if kind != pa.null()), pa.null())
            return pa.map_(pa.string(), self.item().wanted_as_sent(item))
        if pa.types.is_list(wanted):
            return pa.list_(self.item().wanted_as_sent(next(iter(members.values()), pa.null())))
        return wanted

    def match_members(self, sent: Collection[str]) -> dict[str, str]:
        """Return the stored field of each label among the members of a struct that has one."""
        if not pa.types.is_struct(self.stored) or all(map(_is_plain_name, sent)):
            return {}
        columns = {name: self.labels.get(name) for name, _ in child_types(self.stored)}
        try:
            return match_labels(list(sent), columns)
        except SchemaMismatchError as error:
            raise BadMessageError(str(error)) from None

    def members_of(self, objects: Array) -> dict[str, Array]:
        """Return the members of parsed objects, under the names of their stored fields."""
        sent = child_arrays(objects)
        names = self.match_members(sent)
        return {names.get(label, label): values for label, values in sent.items()}

    def find_sent_path(self, found: pa.DataType, path: str) -> Iterator[str]:
        """Yield the names on the dotted path of a stored field, as parsed objects spell them."""
        name, _, rest = path.partition(".")
        members = dict(child_types(found))
        label = next((one for one, to in self.match_members(members).items() if to == name), name)
        yield label
        if rest:
            child = self.children().get(name) or self.child(name)
            yield from child.find_sent_path(members.get(label, pa.null()), rest)

    def children(self) -> dict[str, FieldSpec]:
        """Describe the fields of a struct that the table or the schema knows."""
        schemas = connect.field_schemas(self.schema)
        names = self.match_members(schemas)
        schemas = {names.get(label, label): schema for label, schema in schemas.items()}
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
        policy = self.policy.for_column(path, is_key=path in self.key)
        labels = self._labels_below(name)
        return FieldSpec(path, stored, schema or {}, self.is_debezium, policy, self.key, labels)

    def item(self) -> FieldSpec:
        """Describe the items of a list, or the values of a map."""
        is_container = isinstance(self.stored, pa.ListType | pa.MapType)
        name, stored = child_types(self.stored)[-1] if is_container else ("", pa.null())
        schema = self.schema.get("items") or self.schema.get("values") or {}
        return replace(self, stored=stored, schema=schema, labels=self._labels_below(name))

    def _labels_below(self, name: str) -> dict[str, str]:
        return {
            path.removeprefix(f"{name}."): label
            for path, label in self.labels.items()
            if path.startswith(f"{name}.")
        }


def _is_plain_name(name: str) -> bool:
    return name.isascii() and name.isidentifier()


def parse_json(texts: Array, spec: FieldSpec, within: Collection[str] = ()) -> Array:
    """Parse objects that are rows, or that hold rows in the members `within`.

    A label that only the parsed rows show may have a column that needs it parsed another way.
    """

    def describe(found: pa.DataType) -> pa.DataType:
        members = dict(child_types(found))
        rows = {name: spec.wanted_as_sent(members.get(name, pa.null())) for name in within}
        return pa.struct(rows.items()) if within else spec.wanted_as_sent(found)

    objects = parse_objects(texts, wanted := describe(pa.null()))
    if find_label([pa.field("row", objects.type)]) is None:
        return objects
    better = describe(objects.type)
    return objects if parses_alike(objects.type, wanted, better) else parse_objects(texts, better)


def convert_json(values: Array, spec: FieldSpec) -> Array:
    """Convert one parsed column to its wanted type, or raise `BadMessageError`."""
    if values.null_count == len(values):
        return nulls(len(values), spec.wanted)
    try:
        return _convert(connect.decode_values(values, spec.schema, spec.stored, spec.policy), spec)
    except MemoryError:  # Arrow's is an `ArrowException` too
        raise
    except (ValueError, pa.ArrowException) as error:
        first = values.drop_null().slice(0, 1)
        if isinstance(error, LossyValueError):  # a number says more than its base64 does
            with suppress(ValueError):
                first = connect.decode_values(first, spec.schema, pa.string(), spec.policy)
        example = first.to_pylist()[0]
        raise BadMessageError(
            f'column "{spec.path}" cannot take {str(example)[:80]!r}: {error}'
        ) from None


def convert_json_fields(objects: Array, spec: FieldSpec) -> dict[str, Array]:
    """Convert each field of parsed objects: those of the table and the schema, then any others."""
    sent, known = spec.members_of(objects), spec.children()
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
            kind = pa.struct({name: one.type for name, one in fields.items()})
            return reassemble(values, list(fields.values()), kind)
    if isinstance(values, pa.MapArray):
        if not pa.types.is_map(wanted):
            raise ValueError(f"it is a map, not of type {type_name(wanted)}")
        keys, items = child_arrays(values).values()
        items = convert_json(items, spec.item())
        return reassemble(values, [keys, items], pa.map_(pa.string(), items.type))
    if isinstance(values, pa.ListArray) and (is_new or pa.types.is_list(wanted)):
        items = convert_json(values.flatten(), spec.item())
        return reassemble(values, [items], pa.list_(items.type))
    return values if is_new or values.type == wanted else _convert_scalars(values, wanted, spec)


def _struct_to_map(values: pa.StructArray, value_spec: FieldSpec) -> Array:
    """Build a map from objects in which Arrow has read each key as a field."""
    keys, rows_by_key, parts = [], [], []
    for name, member in child_arrays(values).items():
        keys.append(name.removeprefix(NULL_ENTRY_PREFIX))
        rows_by_key.append(np.flatnonzero(to_mask(member.is_valid())))
        is_null = name.startswith(NULL_ENTRY_PREFIX)
        entries = pa.nulls(len(rows_by_key[-1])) if is_null else member.drop_null()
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
    if found == pa.binary() and wanted == pa.string() and spec.policy.is_key:
        return to_text(values)
    if pa.types.is_struct(found) and pa.types.is_decimal(wanted):
        return connect.decode_variable_scale(values, wanted, spec.policy)
    if found == pa.int64() and wanted == pa.date32() and spec.is_debezium and not spec.schema:
        return connect.decode_days(values, spec.policy)
    if found == pa.int64() and pa.types.is_temporal(wanted):
        raise _needs_encoding(spec, "its unit", "Timestamp, MicroTimestamp, Date or the like")
    if not is_castable(found, wanted):
        raise ValueError(f"it is not of type {type_name(wanted)}")
    if found == EXACT_NUMBER and wanted == pa.int32():
        return narrow_if_lossless(_cast_exactly(values, pa.float64(), spec.policy), wanted)
    if wanted in (pa.int32(), pa.float32()) and found in (pa.int64(), pa.float64()):
        return narrow_if_lossless(values, wanted)
    return _cast_exactly(values, wanted, spec.policy)


def _convert_strings(text: Array, wanted: pa.DataType, spec: FieldSpec) -> Array:
    if is_date_or_timestamp(wanted):
        return parse_iso_times(text, wanted, spec.policy)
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
    return parse_decimals(text, wanted, spec.policy)


def _cast_exactly(values: Array, wanted: pa.DataType, policy: LossPolicy) -> Array:
    try:
        return cast_leaf(values, wanted)
    except pa.ArrowInvalid:
        is_declared = pa.types.is_decimal(values.type) and values.type != EXACT_NUMBER
    if is_declared and pa.types.is_decimal(wanted) and can_widen(wanted, values.type):
        return values  # the source's column has grown, and the table's may grow too
    if (fitted := to_storable(values, wanted, policy)).type != wanted:
        raise ValueError(f"it cannot be held exactly by {type_name(wanted)}")
    return fitted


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
    if isinstance(one, pa.MapType) and isinstance(other, pa.MapType):
        return pa.map_(pa.string(), common_json_type(one.item_type, other.item_type))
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
    if isinstance(to, pa.StructType | pa.ListType | pa.MapType):
        parts, absent = child_arrays(values), pa.nulls(len(values))
        children = [widen_json(parts.get(name, absent), kind) for name, kind in child_types(to)]
        return reassemble(values, children, to)
    try:
        return values.cast(to)
    except pa.ArrowInvalid as error:
        raise BadMessageError(f"a column has both fractions and large integers: {error}") from None
