"""Decodes the messages of a stream into rows to write and keys to delete.

A message is a row, a Debezium event, or a tombstone, which has a key and no value. Its key and its
value are each JSON or Avro. A whole batch is decoded at once. If that fails, the batch is bisected
to find the bad messages.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.spi import (
    Array,
    Indices,
    Mask,
    child_arrays,
    child_types,
    group_positions,
    nulls,
    to_mask,
    to_storable_name,
    top_level_columns,
)
from hudi_flight_tools.ingest.decoding.avro_reader import NOT_AVRO, read_avro, read_schema_ids
from hudi_flight_tools.ingest.decoding.avro_schema import AvroType
from hudi_flight_tools.ingest.decoding.changes import (
    ChangeRows,
    DecodedMessages,
    TargetLayout,
    concat_changes,
)
from hudi_flight_tools.ingest.decoding.connect import (
    ConnectSchema,
    declared_type,
    field_schemas,
    override_encoding,
    parse_encoding,
    unwrap_payloads,
)
from hudi_flight_tools.ingest.decoding.debezium import (
    IMAGES,
    MEMBERS_USED,
    DebeziumEvents,
    UnchangedPlaceholder,
)
from hudi_flight_tools.ingest.decoding.json_parser import find_lacking, get_member
from hudi_flight_tools.ingest.decoding.json_types import (
    FieldSpec,
    common_json_type,
    convert_json,
    convert_json_fields,
    parse_json,
)
from hudi_flight_tools.ingest.decoding.schema_registry import SchemaRegistry
from hudi_flight_tools.ingest.decoding.storable import LossPolicy
from hudi_flight_tools.ingest.errors import BadMessageError
from hudi_flight_tools.ingest.options import SinkOptions

_ONLY_IF_SENT = "only if sent"
"""Our own key in a column's schema, if only `--encoding` gives it one."""


def decode_prefix(
    decoder: MessageDecoder, messages: pa.RecordBatch, layout: TargetLayout, *, skip_bad: bool
) -> DecodedMessages:
    """Decode as many leading messages as agree on their types, which is nearly always all.

    Unless `skip_bad` is set, the result ends with the first bad message.
    """
    parts: list[ChangeRows] = []
    errors: dict[int, str] = {}
    kind: pa.DataType = pa.null()
    count = 0
    for rows_or_error in _decode_bisecting(decoder, messages, layout, 0):
        if isinstance(rows_or_error, str):
            errors[count] = rows_or_error
            count += 1
            if not skip_bad:
                break
            continue
        try:
            kind = common_json_type(kind, rows_or_error.type)
        except BadMessageError:
            break  # once the earlier messages are in the table, the table's type decides
        parts.append(rows_or_error)
        count += len(rows_or_error)
    try:
        return DecodedMessages(count, concat_changes(parts), errors)
    except BadMessageError:
        return DecodedMessages(count, parts[0], errors).slice(0, int(parts[1].positions[0]))


def _decode_bisecting(
    decoder: MessageDecoder, messages: pa.RecordBatch, layout: TargetLayout, start: int
) -> Iterator[ChangeRows | str]:
    """Yield, in order, the rows of several good messages or the error of one bad message."""
    try:
        changes = decoder.decode(messages, layout)
    except BadMessageError as error:
        if len(messages) == 1:
            yield str(error)
            return
    else:
        yield replace(changes, positions=changes.positions + start)
        return
    half = len(messages) // 2
    yield from _decode_bisecting(decoder, messages.slice(0, half), layout, start)
    yield from _decode_bisecting(decoder, messages.slice(half), layout, start + half)


class _Group(NamedTuple):
    """Keys or values that share a schema, which is empty for JSON that came with none."""

    positions: Indices
    """The position of each one's message in its batch."""
    payloads: Array
    schema: ConnectSchema
    avro: AvroType | None = None

    def filter(self, rows: Mask) -> _Group:
        if rows.all():
            return self
        return self._replace(positions=self.positions[rows], payloads=self.payloads.filter(rows))

    def parse(self, spec: FieldSpec, *, are_events: bool = False) -> Array:
        """Parse the payloads as objects. `spec` describes the rows that they are or carry."""
        if self.avro is None:
            return parse_json(self.payloads, spec, IMAGES if are_events else ())
        objects = read_avro(self.payloads, self.avro, MEMBERS_USED if are_events else None)
        if objects.null_count or not isinstance(objects, pa.StructArray):
            raise BadMessageError("it is not an Avro record")
        return objects


class MessageDecoder:
    """Decodes batches of messages, which have the columns `key` and `value`, in one format."""

    def __init__(self, options: SinkOptions, registry: SchemaRegistry | None = None) -> None:
        self.policy = LossPolicy(options.allow_lossy)
        self._registry = registry
        self._is_debezium = options.format == "debezium"
        self._placeholder = UnchangedPlaceholder(options.unavailable_value)
        self._encodings = {name: parse_encoding(one) for name, one in options.encodings.items()}

    def infer_key_columns(self, messages: pa.RecordBatch) -> tuple[str, ...]:
        """Return the columns of the first message key that is an object, if there is one."""
        keys = messages["key"].drop_null()
        for position in range(len(keys)):
            with suppress(BadMessageError, ValueError, RecursionError):
                (group,) = self._group_by_schema(keys.slice(position, 1), has_envelopes=True)
                if group.avro:
                    key = field_schemas(group.schema)
                else:
                    key = json.loads(group.payloads[0].as_py() or b"")
                if key and isinstance(key, dict):
                    return tuple(key)
        return ()

    def decode(self, messages: pa.RecordBatch, layout: TargetLayout) -> ChangeRows:
        """Return a row for every message, or raise `BadMessageError` if any of them is bad."""
        try:
            changes = concat_changes(list(self._decode_groups(messages, layout)))
        except RecursionError:
            raise BadMessageError("it is nested too deeply") from None
        _require_values(changes, layout.key, np.ones(len(changes), bool), "key")
        _require_values(changes, layout.ordering, ~changes.is_delete, "ordering")
        return changes

    def _decode_groups(
        self, messages: pa.RecordBatch, layout: TargetLayout
    ) -> Iterator[ChangeRows]:
        """Decode the messages in groups of one kind and one schema, in no particular order."""
        for whole in self._group_by_schema(messages["value"], has_envelopes=self._is_debezium):
            is_tombstone = to_mask(whole.payloads.is_null())
            if is_tombstone.any():
                yield from self._decode_deletes(messages, whole.positions[is_tombstone], layout)
            if is_tombstone.all():
                continue
            group = whole.filter(~is_tombstone)
            if self._is_debezium:
                yield from self._decode_events(messages, group, layout)
            else:
                spec = self._describe_row(layout, group.schema)
                objects = group.parse(spec)
                is_delete = np.zeros(len(objects), bool)
                rows = ChangeRows(_convert_rows(objects, spec), group.positions, is_delete)
                yield _resolve_lacking_partitions(rows, group, objects.type, spec, layout)

    def _group_by_schema(self, sent: Array, *, has_envelopes: bool) -> Iterator[_Group]:
        """Group keys or values. Those in JSON may be in Kafka Connect's envelope."""
        for schema_id, positions in group_positions(read_schema_ids(sent)):
            payloads = sent if len(positions) == len(sent) else sent.take(positions)
            if schema_id != NOT_AVRO:
                if self._registry is None:
                    raise BadMessageError("it is not JSON; if it is Avro, pass --schema-registry")
                avro = self._registry.get_schema(schema_id)
                yield _Group(positions, payloads, avro.connect, avro)
            elif has_envelopes:
                for rows, texts, schema in unwrap_payloads(payloads):
                    yield _Group(positions[rows], texts, schema)
            else:
                yield _Group(positions, payloads, {})

    def _decode_events(
        self, messages: pa.RecordBatch, group: _Group, layout: TargetLayout
    ) -> Iterator[ChangeRows]:
        positions = group.positions
        spec = self._describe_row(layout, group.schema, within="after")
        events = DebeziumEvents(group.parse(spec, are_events=True), spec, layout)
        is_row = ~events.is_delete
        if is_row.any():
            after = events.image("after", is_row)
            rows = self._decode_images(after, positions[is_row], spec, layout)
            maybe_unchanged = events.find_maybe_unchanged(rows)
            rows = replace(rows, maybe_unchanged=maybe_unchanged, lsns=events.lsns[is_row])
            yield _resolve_lacking_partitions(
                rows, group.filter(is_row), after.type, spec, layout, within=("after",)
            )
        # The message key is preferred, since `before` may hold zeros for what the source left out.
        has_key = to_mask(messages["key"].is_valid())[positions]
        if (by_key := events.is_delete & has_key).any():
            for keys in self._decode_deletes(messages, positions[by_key], layout):
                yield replace(keys, lsns=events.lsns[np.searchsorted(positions, keys.positions)])
        if (by_image := events.is_delete & ~has_key).any():
            before = spec.members_of(events.image("before", by_image))
            keys = _build_deletes(before, positions[by_image], spec, layout)
            yield replace(keys, lsns=events.lsns[by_image])

    def _decode_images(
        self, after: Array, positions: Indices, spec: FieldSpec, layout: TargetLayout
    ) -> ChangeRows:
        """Convert the `after` objects of events, and note where they have placeholders."""
        sent, unchanged = {}, {}
        for name, values in spec.members_of(after).items():
            sent[name], is_placeholder = self._placeholder.remove(values)
            if is_placeholder.any():
                unchanged[name] = is_placeholder
        if unchanged and not layout.upserts:
            raise BadMessageError("it leaves a column unchanged, which needs upserts")
        objects = pa.StructArray.from_arrays(list(sent.values()), list(sent)) if sent else after
        is_delete = np.zeros(len(positions), bool)
        return ChangeRows(_convert_rows(objects, spec), positions, is_delete, unchanged)

    def _decode_deletes(
        self, messages: pa.RecordBatch, positions: Indices, layout: TargetLayout
    ) -> Iterator[ChangeRows]:
        """Decode the keys of the messages at these positions as deletes."""
        keys = messages["key"].take(positions)
        if not layout.upserts:
            raise BadMessageError("it is a tombstone, which needs upserts to a table with a key")
        if keys.null_count:
            raise BadMessageError("it is a tombstone with no key")
        try:
            groups = [
                (group, self._describe_row(layout, _describe_key(group, layout)))
                for group in self._group_by_schema(keys, has_envelopes=True)
            ]
            parsed = [_parse_message_keys(group, spec, layout) for group, spec in groups]
        except BadMessageError as error:
            raise BadMessageError(f"it deletes a key that cannot be read: {error}") from None
        for (group, spec), fields in zip(groups, parsed, strict=True):
            yield _build_deletes(fields, positions[group.positions], spec, layout)

    def _describe_row(
        self, layout: TargetLayout, schema: ConnectSchema, within: str | None = None
    ) -> FieldSpec:
        """Combine the table's schema, the message's schema and the user's encodings."""
        # A column that a flag names counts as stored, with no type yet, so that its label finds it.
        named = [*top_level_columns(*layout.key, *layout.ordering, *layout.partition_by)]
        named += self._encodings
        stored = dict(zip(layout.schema.names, layout.schema.types, strict=True))
        stored |= {
            name: pa.null()
            for name in named
            if name not in stored and to_storable_name(name) == name
        }
        spec = FieldSpec(
            "",
            pa.struct(stored.items()),
            {},
            self._is_debezium,
            self.policy,
            layout.key,
            layout.labels,
        )
        try:
            fields = field_schemas(field_schemas(schema).get(within, {}) if within else schema)
            labels = {name: label for label, name in spec.match_members(fields).items()}
            for name, encoding in self._encodings.items():
                label = labels.get(name, name)
                if label in fields:
                    fields[label] = override_encoding(fields[label], encoding) | {"field": label}
                else:
                    fields[label] = encoding | {"field": label, _ONLY_IF_SENT: True}
            declared = {"type": "struct", "fields": list(fields.values())}
            declared_type(declared)  # raises if any part is malformed
        except (LookupError, TypeError, AttributeError, ValueError):
            raise BadMessageError('its "schema" is not a Kafka Connect schema') from None
        return replace(spec, schema=declared)


def _convert_rows(objects: Array, spec: FieldSpec) -> dict[str, Array]:
    """Convert rows. A flag adds no column to them, since it may be meant for another topic."""
    absent = {
        name
        for name, child in spec.children().items()
        if pa.types.is_null(child.stored) and (not child.schema or _ONLY_IF_SENT in child.schema)
    } - spec.members_of(objects).keys()
    columns = convert_json_fields(objects, spec)
    return {name: values for name, values in columns.items() if name not in absent}


def _describe_key(keys: _Group, layout: TargetLayout) -> ConnectSchema:
    """An Avro key that is no record is the only key column."""
    if keys.avro is None or keys.schema.get("type") == "struct":
        return keys.schema
    if len(layout.key) > 1:
        raise BadMessageError("it is one value, but the table's key has several columns")
    return {"fields": [keys.schema | {"field": layout.key[0]}]}


def _parse_message_keys(keys: _Group, spec: FieldSpec, layout: TargetLayout) -> dict[str, Array]:
    """Parse keys that are objects of columns, or the only key column as a value or bare text."""
    texts = keys.payloads
    if keys.avro and keys.schema.get("type") != "struct":
        return {layout.key[0]: read_avro(texts, keys.avro)}
    if keys.avro:
        return spec.members_of(keys.parse(spec))
    if texts.null_count:
        raise BadMessageError("it is null")
    if pc.match_substring_regex(texts, r"^(\xEF\xBB\xBF)?\s*\{").true_count or len(layout.key) > 1:
        return spec.members_of(keys.parse(spec))
    (name,) = layout.key
    column = spec.children().get(name) or spec.child(name)
    is_bare = not pc.starts_with(texts, '"').true_count
    # With no table yet, a wrong guess only ends this commit early, and the next knows the type.
    if is_bare and column.wanted in (pa.string(), pa.null()):
        try:
            return {name: texts.cast(pa.large_string()).cast(pa.string())}
        except pa.ArrowInvalid:
            raise BadMessageError("it is not UTF-8") from None
    opening, closing, separator = (
        pa.scalar(part.encode(), texts.type) for part in (f"{{{json.dumps(name)}:", "}", "")
    )
    objects = pc.call_function("binary_join_element_wise", [opening, texts, closing, separator])
    return child_arrays(parse_json(objects, spec))


def _build_deletes(
    fields: dict[str, Array], positions: Indices, spec: FieldSpec, layout: TargetLayout
) -> ChangeRows:
    known = spec.children()
    columns = {
        name: convert_json(fields[name], known.get(name) or spec.child(name))
        for name in top_level_columns(*layout.key)
        if name in fields
    }
    for name in top_level_columns(*layout.partition_by) if layout.global_keys else ():
        if name in known:  # the table asks for the column, though the key alone finds the row
            columns.setdefault(name, nulls(len(positions), known[name].wanted))
    return ChangeRows(columns, positions, np.ones(len(positions), bool))


def _resolve_lacking_partitions(
    changes: ChangeRows,
    group: _Group,
    found: pa.DataType,
    spec: FieldSpec,
    layout: TargetLayout,
    within: tuple[str, ...] = (),
) -> ChangeRows:
    """Keep an upsert that lacks a partition column from going to the null partition.

    With global keys, such a row keeps its stored value. Otherwise its message is bad. `found` is
    the type of the rows as they were parsed.
    """
    for name in layout.partition_by if layout.upserts else ():
        top, *inner = name.split(".")
        values = changes.columns.get(top, pa.nulls(len(changes)))
        for part in inner:
            values = get_member(values, part, len(changes))
        is_null = to_mask(values.is_null()) & ~changes.unchanged.get(top, np.False_)
        if not is_null.any() or name in layout.key:
            continue
        path = list(spec.find_sent_path(found, name))
        if group.avro:
            is_lacking = is_null & (not _has_member(found, path))
        else:
            is_lacking = find_lacking(group.payloads, is_null, path, within)
        if not is_lacking.any():
            continue
        if inner or not layout.global_keys:
            raise BadMessageError(f'it lacks the partition column "{name}"')
        if name in changes.columns:
            maybe_unchanged = {**changes.maybe_unchanged, name: is_lacking}
            changes = replace(changes, maybe_unchanged=maybe_unchanged)
    return changes


def _has_member(kind: pa.DataType, path: list[str]) -> bool:
    members = dict(child_types(kind))
    return not path or (path[0] in members and _has_member(members[path[0]], path[1:]))


def _require_values(changes: ChangeRows, names: tuple[str, ...], rows: Mask, role: str) -> None:
    """Refuse nulls in some columns. The server would too, but then bisecting takes many calls."""
    for name in top_level_columns(*names) if rows.any() else ():
        column = changes.columns.get(name)
        if column is None or (column.null_count and to_mask(column.is_null())[rows].any()):
            raise BadMessageError(f'it has no value for the {role} column "{name}"')
