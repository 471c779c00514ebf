"""Decodes the messages of a stream into rows to write and keys to delete.

A message is a JSON object, a Debezium event, or a tombstone, which has a key and no value. A whole
batch is decoded at once. If that fails, the batch is bisected to find the bad messages.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.spi import (
    Array,
    Indices,
    Mask,
    child_arrays,
    nulls,
    to_mask,
    top_level_columns,
)
from hudi_flight_tools.ingest.decoding.changes import (
    ChangeRows,
    DecodedMessages,
    TargetLayout,
    concat_changes,
)
from hudi_flight_tools.ingest.decoding.connect import (
    ConnectSchema,
    Payloads,
    declared_type,
    field_schemas,
    override_encoding,
    parse_encoding,
    unwrap_payloads,
)
from hudi_flight_tools.ingest.decoding.debezium import DebeziumEvents, UnchangedPlaceholder
from hudi_flight_tools.ingest.decoding.json_parser import find_lacking, get_member, parse_objects
from hudi_flight_tools.ingest.decoding.json_types import (
    FieldSpec,
    common_json_type,
    convert_json,
    convert_json_fields,
)
from hudi_flight_tools.ingest.errors import BadMessageError
from hudi_flight_tools.ingest.options import SinkOptions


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


class MessageDecoder:
    """Decodes batches of messages, which have the columns `key` and `value`, in one format."""

    def __init__(self, options: SinkOptions) -> None:
        self._is_debezium = options.format == "debezium"
        self._placeholder = UnchangedPlaceholder(options.unavailable_value)
        self._encodings = {
            name: parse_encoding(encoding) | {"field": name}
            for name, encoding in options.encodings.items()
        }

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
        values = messages["value"]
        as_sent = Payloads(np.arange(len(values)), values, {})
        for positions, texts, schema in unwrap_payloads(values) if self._is_debezium else [as_sent]:
            is_tombstone = to_mask(texts.is_null())
            if is_tombstone.any():
                yield from self._decode_deletes(messages, positions[is_tombstone], layout)
                positions, texts = positions[~is_tombstone], texts.drop_null()
            if not len(positions):
                continue
            if self._is_debezium:
                yield from self._decode_events(messages, Payloads(positions, texts, schema), layout)
            else:
                spec = self._describe_row(layout, {})
                objects = parse_objects(texts, spec.wanted_with_new_fields)
                is_delete = np.zeros(len(positions), bool)
                rows = ChangeRows(convert_json_fields(objects, spec), positions, is_delete)
                yield _resolve_lacking_partitions(rows, texts, (), layout)

    def _decode_events(
        self, messages: pa.RecordBatch, payloads: Payloads, layout: TargetLayout
    ) -> Iterator[ChangeRows]:
        positions, texts, schema = payloads
        spec = self._describe_row(layout, schema, within="after")
        events = DebeziumEvents(texts, spec, layout)
        is_row = ~events.is_delete
        if is_row.any():
            rows = self._decode_images(
                events.image("after", is_row), positions[is_row], spec, layout
            )
            maybe_unchanged = events.find_maybe_unchanged(rows)
            rows = replace(rows, maybe_unchanged=maybe_unchanged, lsns=events.lsns[is_row])
            row_texts = texts if is_row.all() else texts.filter(pa.array(is_row))
            yield _resolve_lacking_partitions(rows, row_texts, ("after",), layout)
        # The message key is preferred, since `before` may hold zeros for what the source left out.
        has_key = to_mask(messages["key"].is_valid())[positions]
        if (by_key := events.is_delete & has_key).any():
            for keys in self._decode_deletes(messages, positions[by_key], layout):
                yield replace(keys, lsns=events.lsns[np.searchsorted(positions, keys.positions)])
        if (by_image := events.is_delete & ~has_key).any():
            before = child_arrays(events.image("before", by_image))
            keys = _build_deletes(before, positions[by_image], spec, layout)
            yield replace(keys, lsns=events.lsns[by_image])

    def _decode_images(
        self, after: Array, positions: Indices, spec: FieldSpec, layout: TargetLayout
    ) -> ChangeRows:
        """Convert the `after` objects of events, and note where they have placeholders."""
        sent, unchanged = {}, {}
        for name, values in child_arrays(after).items():
            sent[name], is_placeholder = self._placeholder.remove(values)
            if is_placeholder.any():
                unchanged[name] = is_placeholder
        if unchanged and not layout.upserts:
            raise BadMessageError("it leaves a column unchanged, which needs upserts")
        objects = pa.StructArray.from_arrays(list(sent.values()), list(sent)) if sent else after
        is_delete = np.zeros(len(positions), bool)
        return ChangeRows(convert_json_fields(objects, spec), positions, is_delete, unchanged)

    def _decode_deletes(
        self, messages: pa.RecordBatch, positions: Indices, layout: TargetLayout
    ) -> Iterator[ChangeRows]:
        """Decode the keys of the messages at these positions as deletes."""
        keys = messages["key"].take(positions)
        if not layout.upserts:
            raise BadMessageError("it is a tombstone, which needs upserts to a table with a key")
        if keys.null_count:
            raise BadMessageError("it is a tombstone with no key")
        for group, texts, schema in unwrap_payloads(keys):
            spec = self._describe_row(layout, schema)
            try:
                fields = _parse_message_keys(texts, spec, layout)
            except BadMessageError as error:
                raise BadMessageError(f"it deletes a key that cannot be read: {error}") from None
            yield _build_deletes(fields, positions[group], spec, layout)

    def _describe_row(
        self, layout: TargetLayout, schema: ConnectSchema, within: str | None = None
    ) -> FieldSpec:
        """Combine the table's schema, the message's schema and the user's encodings."""
        try:
            fields = field_schemas(field_schemas(schema).get(within, {}) if within else schema)
            for name, encoding in self._encodings.items():
                is_stated = name in fields
                fields[name] = override_encoding(fields[name], encoding) if is_stated else encoding
            declared = {"type": "struct", "fields": list(fields.values())}
            declared_type(declared)  # raises if any part is malformed
        except (LookupError, TypeError, AttributeError, ValueError):
            raise BadMessageError('its "schema" is not a Kafka Connect schema') from None
        return FieldSpec("", pa.struct(list(layout.schema)), declared, self._is_debezium)


def infer_key_columns(messages: pa.RecordBatch) -> tuple[str, ...]:
    """Return the columns of the first message key that is a JSON object, if there is one."""
    keys = messages["key"].drop_null()
    for position in range(len(keys)):
        with suppress(BadMessageError, ValueError, RecursionError):
            (payloads,) = unwrap_payloads(keys.slice(position, 1))
            key = json.loads(payloads.texts[0].as_py() or b"")
            if key and isinstance(key, dict):
                return tuple(key)
    return ()


def _parse_message_keys(texts: Array, spec: FieldSpec, layout: TargetLayout) -> dict[str, Array]:
    """Parse keys that are objects of columns, or the only key column as JSON or bare text."""
    if texts.null_count:
        raise BadMessageError("it is null")
    if pc.match_substring_regex(texts, r"^(\xEF\xBB\xBF)?\s*\{").true_count or len(layout.key) > 1:
        return child_arrays(parse_objects(texts, spec.wanted))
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
    return child_arrays(parse_objects(objects, spec.wanted))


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
    changes: ChangeRows, texts: Array, within: tuple[str, ...], layout: TargetLayout
) -> ChangeRows:
    """Keep an upsert that lacks a partition column from going to the null partition.

    With global keys, such a row keeps its stored value. Otherwise its message is bad.
    """
    for name in layout.partition_by if layout.upserts else ():
        top, *inner = path = name.split(".")
        values = changes.columns.get(top, pa.nulls(len(changes)))
        for part in inner:
            values = get_member(values, part, len(changes))
        is_null = to_mask(values.is_null()) & ~changes.unchanged.get(top, np.False_)
        is_lacking = find_lacking(texts, is_null, path, within)
        if not is_lacking.any() or name in layout.key:
            continue
        if inner or not layout.global_keys:
            raise BadMessageError(f'it lacks the partition column "{name}"')
        if name in changes.columns:
            maybe_unchanged = {**changes.maybe_unchanged, name: is_lacking}
            changes = replace(changes, maybe_unchanged=maybe_unchanged)
    return changes


def _require_values(changes: ChangeRows, names: tuple[str, ...], rows: Mask, role: str) -> None:
    """Refuse nulls in some columns. The server would too, but then bisecting takes many calls."""
    for name in top_level_columns(*names) if rows.any() else ():
        column = changes.columns.get(name)
        if column is None or (column.null_count and to_mask(column.is_null())[rows].any()):
            raise BadMessageError(f'it has no value for the {role} column "{name}"')
