"""Decodes messages into changes."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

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
from hudi_flight_tools.ingest.decoding.changes import Changes, common_type, joined
from hudi_flight_tools.ingest.decoding.connect import (
    ConnectSchema,
    Payloads,
    fields_of,
    schema_of_encoding,
    unwrap,
    with_encoding,
)
from hudi_flight_tools.ingest.decoding.debezium import Placeholder, lacks_placeholder
from hudi_flight_tools.ingest.decoding.json_parser import has_null_at, parse_objects
from hudi_flight_tools.ingest.decoding.json_types import Slot, typed, typed_fields
from hudi_flight_tools.ingest.errors import BadMessageError
from hudi_flight_tools.ingest.options import SinkOptions

TRUNCATE = (
    "it is a truncate, which is applied only if the topic has one partition and is the only "
    "writer of a table that takes upserts; snapshot the source into a new topic and table, or "
    "keep the rows and pass over the message with --dead-letters"
)
"""The reason against a truncate, which has no row. The sink may apply it instead."""


@dataclass(frozen=True)
class TargetLayout:
    """What decoding needs to know about the table, which may be yet to be made."""

    schema: pa.Schema
    key: tuple[str, ...]
    ordering: tuple[str, ...]
    upserts: bool
    partition_by: tuple[str, ...] = ()
    global_keys: bool = False


class MessageDecoder:
    def __init__(self, target: SinkOptions) -> None:
        self._is_debezium = target.format == "debezium"
        self._placeholder = Placeholder(target.unavailable_value)
        self._encodings = {
            name: schema_of_encoding(encoding) | {"field": name}
            for name, encoding in target.encodings.items()
        }

    def decode(self, messages: pa.RecordBatch, layout: TargetLayout) -> Changes:
        try:
            changes = joined(list(self._parts(messages, layout)))
        except RecursionError:
            raise BadMessageError("it is nested too deeply") from None
        _require(changes, layout.key, np.ones(len(changes), bool), "key")
        _require(changes, layout.ordering, ~changes.is_delete, "ordering")
        return changes

    def _parts(self, messages: pa.RecordBatch, layout: TargetLayout) -> Iterator[Changes]:
        values = messages["value"]
        everything = Payloads(np.arange(len(values)), values, {})
        for places, texts, schema in unwrap(values) if self._is_debezium else [everything]:
            is_tombstone = to_mask(texts.is_null())
            if is_tombstone.any():
                yield from self._deletes(messages, places[is_tombstone], layout)
                places, texts = places[~is_tombstone], texts.drop_null()
            if not len(places):
                continue
            if self._is_debezium:
                yield from self._events(messages, Payloads(places, texts, schema), layout)
            else:
                slot = self._slot(layout, {})
                columns = typed_fields(parse_objects(texts, slot.whole), slot)
                rows = Changes(columns, places, np.zeros(len(places), bool))
                yield _with_partitions(rows, texts, (), layout)

    def _events(
        self, messages: pa.RecordBatch, payloads: Payloads, layout: TargetLayout
    ) -> Iterator[Changes]:
        slot = self._slot(layout, payloads.schema, within="after")
        envelope = pa.struct([(image, slot.whole) for image in ("before", "after")])
        events = child_arrays(parse_objects(payloads.texts, envelope))
        is_delete = _operations(events, layout)
        lsns = _lsns(events)
        if not is_delete.all():
            after = _image(events, "after", ~is_delete)
            rows = self._rows(after, payloads.places[~is_delete], slot, layout)
            unsent = _unproven_nulls(rows, events, ~is_delete, slot, layout)
            rows = replace(rows, unsent=unsent, lsns=lsns[~is_delete])
            texts = (
                payloads.texts.filter(pa.array(~is_delete)) if is_delete.any() else payloads.texts
            )
            yield _with_partitions(rows, texts, ("after",), layout)
        # `before` is the second choice, since it may hold zeros for what the source left out.
        has_key = to_mask(messages["key"].is_valid())[payloads.places]
        if (by_key := is_delete & has_key).any():
            for keys in self._deletes(messages, payloads.places[by_key], layout):
                yield replace(keys, lsns=lsns[np.searchsorted(payloads.places, keys.places)])
        if (by_image := is_delete & ~has_key).any():
            before = child_arrays(_image(events, "before", by_image))
            keys = _keys(before, payloads.places[by_image], slot, layout)
            yield replace(keys, lsns=lsns[by_image])

    def _rows(self, after: Array, places: Indices, slot: Slot, layout: TargetLayout) -> Changes:
        sent, unchanged = {}, {}
        for name, values in child_arrays(after).items():
            sent[name], found = self._placeholder.remove(values)
            if found.any():
                unchanged[name] = found
        if unchanged and not layout.upserts:
            raise BadMessageError("it leaves a column unchanged, which needs upserts")
        rows = pa.StructArray.from_arrays(list(sent.values()), list(sent)) if sent else after
        return Changes(typed_fields(rows, slot), places, np.zeros(len(places), bool), unchanged)

    def _deletes(
        self, messages: pa.RecordBatch, places: Indices, layout: TargetLayout
    ) -> Iterator[Changes]:
        keys = messages["key"].take(places)
        if not layout.upserts:
            raise BadMessageError("it is a tombstone, which needs upserts to a table with a key")
        if keys.null_count:
            raise BadMessageError("it is a tombstone with no key")
        for group, texts, schema in unwrap(keys):
            slot = self._slot(layout, schema)
            try:
                fields = _key_fields(texts, slot, layout)
            except BadMessageError as error:
                raise BadMessageError(f"it deletes a key that cannot be read: {error}") from None
            yield _keys(fields, places[group], slot, layout)

    def _slot(self, layout: TargetLayout, schema: ConnectSchema, within: str | None = None) -> Slot:
        try:
            fields = fields_of(fields_of(schema).get(within, {}) if within else schema)
            for name, encoding in self._encodings.items():
                fields[name] = with_encoding(fields[name], encoding) if name in fields else encoding
            declared = {"type": "struct", "fields": list(fields.values())}
            _ = Slot("", pa.null(), declared, self._is_debezium).wanted
        except (LookupError, TypeError, AttributeError, ValueError):
            raise BadMessageError('its "schema" is not a Kafka Connect schema') from None
        return Slot("", pa.struct(list(layout.schema)), declared, self._is_debezium)


def key_of(messages: pa.RecordBatch) -> tuple[str, ...] | None:
    """The columns of the first message key that has any. None if no key can be read."""
    keys = messages["key"].drop_null()
    for place in range(len(keys)):
        with suppress(BadMessageError, ValueError, RecursionError):
            (payloads,) = unwrap(keys.slice(place, 1))
            key = json.loads(payloads.texts[0].as_py() or b"")
            if key and isinstance(key, dict):
                return tuple(key)
    return None


def _operations(events: dict[str, Array], layout: TargetLayout) -> Mask:
    """Which events are deletes."""
    operations = events.get("op")
    if operations is None or operations.type != pa.string() or operations.null_count:
        raise BadMessageError('it is not a Debezium event, since it has no "op"')
    for operation in operations.unique().to_pylist():
        if operation == "t":
            raise BadMessageError(TRUNCATE)
        if operation not in ("c", "r", "u", "d"):
            raise BadMessageError(f'its "op" is "{operation}", not one of c, r, u and d')
        if operation in ("u", "d") and not layout.upserts:
            raise BadMessageError("it changes a row, which needs upserts to a table with a key")
    return to_mask(pc.equal(operations, pa.scalar("d")))


def _lsns(events: dict[str, Array]) -> Indices:
    """Of the inserts and deletes that may be the halves of an update that left values out."""
    count, before = len(events["op"]), events.get("before")
    lsns, transactions = (_member(events.get("source"), name, count) for name in ("lsn", "txId"))
    if lsns.type != pa.int64():
        return np.full(count, -1)
    is_half = to_mask(pc.is_in(events["op"], pa.array(["c", "d"])))
    is_half = is_half & to_mask(transactions.is_valid())
    for values in child_arrays(before).values() if isinstance(before, pa.StructArray) else ():
        if pa.types.is_nested(values.type):  # such an old value shows that rows are sent whole
            is_half = is_half & to_mask(values.is_null())
    return np.where(is_half, np.asarray(pc.fill_null(lsns, pa.scalar(-1))), -1)


def _unproven_nulls(
    changes: Changes, events: dict[str, Array], rows: Mask, slot: Slot, layout: TargetLayout
) -> dict[str, Mask]:
    """By column, the nulls from PostgreSQL that may stand for a value that was left out.

    An event that has the old value comes from a source that sends whole rows.
    """
    connector = _member(events.get("source"), "connector", len(rows))
    may_lack = to_mask(pc.equal(events["op"], pa.scalar("u"))) | (_lsns(events) >= 0)
    if connector.type == pa.string():
        may_lack &= ~to_mask(pc.not_equal(connector, pa.scalar("postgresql")))
    known, unproven = slot.children(), {}
    for name, column in changes.columns.items() if layout.upserts else ():
        is_candidate = column.null_count and name not in layout.partition_by
        if is_candidate and lacks_placeholder(known.get(name) or slot.child(name)):
            lacks_old = to_mask(_member(events.get("before"), name, len(rows)).is_null())
            unproven[name] = to_mask(column.is_null()) & (may_lack & lacks_old)[rows]
    return unproven


def _member(objects: "Array | None", name: str, count: int) -> Array:
    if isinstance(objects, pa.StructArray) and name in objects.type.names:
        member: Array = pc.struct_field(objects, [name])
        return member
    return pa.nulls(count)


def _with_partitions(
    changes: Changes, texts: Array, within: tuple[str, ...], layout: TargetLayout
) -> Changes:
    """An upsert that lacks a partition column must not be taken for one in the null partition."""
    for name in layout.partition_by if layout.upserts else ():
        top, *inner = path = name.split(".")
        values = changes.columns.get(top, pa.nulls(len(changes)))
        for part in inner:
            values = _member(values, part, len(changes))
        is_lacking = to_mask(values.is_null()) & ~changes.unchanged.get(top, np.False_)
        for depth in range(len(path)):
            if len(rows := np.flatnonzero(is_lacking)):
                is_lacking[rows] = ~has_null_at(texts.take(rows), [*within, *path[: depth + 1]])
        if not is_lacking.any() or name in layout.key:
            continue
        if inner or not layout.global_keys:
            raise BadMessageError(f'it lacks the partition column "{name}"')
        if name in changes.columns:
            changes = replace(changes, unsent={**changes.unsent, name: is_lacking})
    return changes


def _image(events: dict[str, Array], name: str, rows: Mask) -> Array:
    image = events.get(name, pa.nulls(len(rows)))
    image = image if rows.all() else image.filter(pa.array(rows))
    if image.null_count or not isinstance(image, pa.StructArray):
        raise BadMessageError(f'its "{name}" is not an object')
    return image


def _key_fields(texts: Array, slot: Slot, layout: TargetLayout) -> dict[str, Array]:
    """A message key is an object of columns, or the only key column: JSON, or bare text."""
    if texts.null_count:
        raise BadMessageError("it is null")
    if pc.match_substring_regex(texts, r"^(\xEF\xBB\xBF)?\s*\{").true_count or len(layout.key) > 1:
        return child_arrays(parse_objects(texts, slot.wanted))
    (name,) = layout.key
    column = slot.children().get(name) or slot.child(name)
    is_bare = not pc.starts_with(texts, '"').true_count
    # With no table yet, a wrong guess only ends the run, and the next knows the type.
    if is_bare and column.wanted in (pa.string(), pa.null()):
        try:
            return {name: texts.cast(pa.large_string()).cast(pa.string())}
        except pa.ArrowInvalid:
            raise BadMessageError("it is not UTF-8") from None
    opening, closing, nothing = (
        pa.scalar(part.encode(), texts.type) for part in (f"{{{json.dumps(name)}:", "}", "")
    )
    objects = pc.call_function("binary_join_element_wise", [opening, texts, closing, nothing])
    return child_arrays(parse_objects(objects, slot.wanted))


def _keys(fields: dict[str, Array], places: Indices, slot: Slot, layout: TargetLayout) -> Changes:
    known = slot.children()
    columns = {
        name: typed(fields[name], known.get(name) or slot.child(name))
        for name in top_level_columns(*layout.key)
        if name in fields
    }
    for name in top_level_columns(*layout.partition_by) if layout.global_keys else ():
        if name in known:  # the table asks for the column, though the key alone finds the row
            columns.setdefault(name, nulls(len(places), known[name].wanted))
    return Changes(columns, places, np.ones(len(places), bool))


def _require(changes: Changes, names: tuple[str, ...], rows: Mask, role: str) -> None:
    """The server would refuse these too, but finding the message that way takes many calls."""
    for name in top_level_columns(*names) if rows.any() else ():
        column = changes.columns.get(name)
        if column is None or (column.null_count and to_mask(column.is_null())[rows].any()):
            raise BadMessageError(f'it has no value for the {role} column "{name}"')


@dataclass(frozen=True)
class Run:
    """The first `count` of some messages. Each has either a row or a reason."""

    count: int
    changes: Changes
    reasons: dict[int, str]

    def refusing(self, reasons: Mapping[int, str]) -> "Run":
        """With more bad messages, less their rows."""
        rows = np.flatnonzero(~np.isin(self.changes.places, list(reasons)))
        return Run(self.count, self.changes.take(rows), self.reasons | dict(reasons))

    def part(self, start: int, end: int) -> "Run":
        """Its messages count from 0 again."""
        first, last = np.searchsorted(self.changes.places, (start, end))
        changes = self.changes.take(np.arange(first, last))
        reasons = {at - start: why for at, why in self.reasons.items() if start <= at < end}
        return Run(end - start, replace(changes, places=changes.places - start), reasons)


def decode_prefix(
    decoder: MessageDecoder, messages: pa.RecordBatch, layout: TargetLayout, *, past_bad: bool
) -> Run:
    """As many messages as agree on their types: nearly always all.

    Unless `past_bad`, the first bad message is the last of the run.
    """
    parts: list[Changes] = []
    reasons: dict[int, str] = {}
    kind: pa.DataType = pa.null()
    count = 0
    for outcome in _outcomes(decoder, messages, layout, 0):
        if isinstance(outcome, str):
            reasons[count] = outcome
            count += 1
            if not past_bad:
                break
            continue
        try:
            kind = common_type(kind, outcome.type)
        except BadMessageError:
            break  # once the run is in the table, the table's type decides
        parts.append(outcome)
        count += len(outcome)
    try:
        return Run(count, joined(parts), reasons)
    except BadMessageError:
        return Run(count, parts[0], reasons).part(0, int(parts[1].places[0]))


def _outcomes(
    decoder: MessageDecoder, messages: pa.RecordBatch, layout: TargetLayout, start: int
) -> Iterator[Changes | str]:
    """In order, the rows of several messages or the reason against one."""
    try:
        changes = decoder.decode(messages, layout)
    except BadMessageError as error:
        if len(messages) == 1:
            yield str(error)
            return
    else:
        yield replace(changes, places=changes.places + start)
        return
    half = len(messages) // 2
    yield from _outcomes(decoder, messages.slice(0, half), layout, start)
    yield from _outcomes(decoder, messages.slice(half), layout, start + half)
