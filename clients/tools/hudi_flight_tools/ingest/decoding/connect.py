"""Kafka Connect's JSON format, which Debezium uses: its envelope, its schemas and its encodings.

A message may be wrapped as `{"schema": ..., "payload": ...}`. The schema names the encoding of each
column, such as days since 1970 for a date or base64 for a decimal. The decoders here raise
`ValueError` for a value that does not follow its encoding.
"""

from __future__ import annotations

import binascii
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.spi import (
    Array,
    Indices,
    Mask,
    cast_leaf,
    child_arrays,
    group_positions,
    nulls,
    replace_infinities,
    to_mask,
    type_name,
)
from hudi_flight_tools.ingest.decoding.json_parser import trim_json
from hudi_flight_tools.ingest.decoding.storable import (
    MAX_DECIMAL_DIGITS,
    LossPolicy,
    can_widen,
    decimal_type,
    fit_decimals,
    fit_times,
    format_times,
    parse_iso_times,
    string_buffers,
    to_storable,
    to_text,
    validity_buffer,
)
from hudi_flight_tools.ingest.errors import BadMessageError, IngestError, LossyValueError

ConnectSchema = dict[str, Any]

BASE64_PATTERN = r"^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"

_ENVELOPE_START = r'^\{\s*"(schema|payload)"\s*:'
_ENVELOPE_MEMBER = re.compile(r'\s*[{,]\s*"(schema|payload)"\s*:\s*')
_ENCODING_PREFIX = re.compile(r"^(io\.debezium\.(time|data)|org\.apache\.kafka\.connect\.data)\.")
_PRECISION = "connect.decimal.precision"
_STORED_AS = "stored as"
"""Our own key in a column's schema. Its value chooses the column's type, but not how it is read."""

_INSTANT = pa.timestamp("us", "UTC")
_LOCAL = pa.timestamp("us")
_DECIMAL_ENCODINGS = ("Decimal", "VariableScaleDecimal")
_TIME_ENCODINGS: dict[str, pa.DataType] = {
    "Date": pa.date32(),
    **dict.fromkeys(("Time", "MicroTime", "NanoTime"), pa.string()),
    **dict.fromkeys(("Timestamp", "MicroTimestamp", "NanoTimestamp"), _LOCAL),
    **dict.fromkeys(("ZonedTimestamp", "Instant", "MicroInstant", "NanoInstant"), _INSTANT),
}
_PRIMITIVE_TYPES: dict[str, pa.DataType] = {
    **dict.fromkeys(("int8", "int16", "int32"), pa.int32()),
    **dict.fromkeys(("float", "float32"), pa.float32()),
    **dict.fromkeys(("double", "float64"), pa.float64()),
    "int64": pa.int64(),
    "boolean": pa.bool_(),
    "string": pa.string(),
    "bytes": pa.binary(),
}
_DECIMAL_BYTES = 32


# The envelope


class Payloads(NamedTuple):
    """The payloads of messages that share a schema, which is empty if they came with none."""

    positions: Indices
    """The position of each payload's message in its batch."""
    texts: Array
    schema: ConnectSchema


class _Envelope(NamedTuple):
    """The bytes before and after a message's payload, and the schema that they hold."""

    before: bytes
    after: bytes
    schema: ConnectSchema


def unwrap_payloads(messages: Array) -> Iterator[Payloads]:
    """Take off the envelopes, and group the payloads by schema. A `null` payload becomes a null.

    The schema is most of a message, and the same in nearly all. So it is parsed once, and the
    payloads are cut out of all the messages that have the same bytes around them.
    """
    texts = trim_json(messages)
    is_bare = ~to_mask(pc.match_substring_regex(texts, _ENVELOPE_START))
    remaining = np.flatnonzero(~is_bare)
    while len(remaining):
        envelope = _parse_envelope(texts[int(remaining[0])].as_py())
        if envelope is None:
            is_bare[remaining[0]] = True
            remaining = remaining[1:]
            continue
        matches, payloads = _cut_payloads(texts, envelope)
        is_same = matches[remaining]
        yield Payloads(remaining[is_same], payloads.take(remaining[is_same]), envelope.schema)
        remaining = remaining[~is_same]
    if is_bare.any():
        bare = messages if is_bare.all() else messages.filter(pa.array(is_bare))
        yield Payloads(np.flatnonzero(is_bare), bare, {})


def _parse_envelope(message: bytes) -> _Envelope | None:
    """Return None for a message that only starts like an envelope, or is not JSON at all."""
    members: dict[str, tuple[Any, int, int]] = {}
    end = 0
    try:
        text = message.decode()
        while (member := _ENVELOPE_MEMBER.match(text, end)) and member[1] not in members:
            value, end = json.JSONDecoder().raw_decode(text, member.end())
            members[member[1]] = value, member.end(), end
    except ValueError:
        return None
    if len(members) < 2 or text[end:].strip() != "}":
        return None
    schema, (_, start, end) = members["schema"][0], members["payload"]
    if not isinstance(schema, dict | None):
        raise BadMessageError('its "schema" is not a Kafka Connect schema')
    return _Envelope(text[:start].encode(), text[end:].encode(), schema or {})


def _cut_payloads(texts: Array, envelope: _Envelope) -> tuple[Mask, Array]:
    """Return which texts have this envelope, and for those, the payloads."""
    before: Any = envelope.before
    after: Any = envelope.after
    matches = to_mask(pc.starts_with(texts, before)) & to_mask(pc.ends_with(texts, after))
    payloads = pc.binary_slice(texts, len(before), -len(after))
    is_null = pc.equal(payloads, pa.scalar(b"null", texts.type))
    if is_null.true_count:
        payloads = pc.if_else(is_null, pa.scalar(None, texts.type), payloads)
    return matches, payloads


# Schemas


def field_schemas(schema: ConnectSchema) -> dict[str, ConnectSchema]:
    """Return the schemas of a struct's fields, by name."""
    return {field["field"]: field for field in schema.get("fields", ())}


def declared_type(schema: ConnectSchema) -> pa.DataType:
    """Return the type that a new column gets, or the null type if the schema does not say."""
    schema = schema.get(_STORED_AS, schema)
    name, kind = _encoding_name(schema), schema.get("type")
    if name in _TIME_ENCODINGS:
        return _TIME_ENCODINGS[name]
    if name == "VariableScaleDecimal":
        return decimal_type()
    if name == "Decimal":
        return decimal_type(int(schema["parameters"].get(_PRECISION, 0)), _scale(schema))
    if kind == "struct":
        fields = field_schemas(schema).items()
        return pa.struct([(name, declared_type(field)) for name, field in fields])
    if kind == "array":
        return pa.list_(declared_type(schema["items"]))
    if kind == "map":
        return pa.map_(pa.string(), declared_type(schema["values"]))
    return _PRIMITIVE_TYPES.get(str(kind), pa.null())


def decimal_schema(precision: int, scale: int) -> ConnectSchema:
    """Return the schema of a decimal that is sent as the bytes of its digits."""
    return {"name": "Decimal", "parameters": {_PRECISION: precision, "scale": scale}}


def parse_encoding(encoding: str) -> ConnectSchema:
    """Turn the name that the user gave to `--encoding` into a schema."""
    if encoding in _TIME_ENCODINGS or encoding == "VariableScaleDecimal":
        return {"name": encoding}
    if encoding in _PRIMITIVE_TYPES:
        return {"type": encoding}
    decimal = re.fullmatch(r"Decimal\((\d+), *(\d+)\)", encoding)
    if decimal and int(decimal[2]) <= int(decimal[1]) and 1 <= int(decimal[1]) <= 38:
        return decimal_schema(int(decimal[1]), int(decimal[2]))
    known = [*_TIME_ENCODINGS, "Decimal(PRECISION,SCALE)", "VariableScaleDecimal"]
    known += _PRIMITIVE_TYPES
    raise IngestError(f'there is no encoding "{encoding}"; there are {", ".join(known)}')


def override_encoding(schema: ConnectSchema, encoding: ConnectSchema) -> ConnectSchema:
    """Combine the schema that a message gives a column with the encoding that the user named.

    The scale or unit that a message states always holds, as another would change its values.
    """
    stated, named = _encoding_name(schema), _encoding_name(encoding)
    if stated in _DECIMAL_ENCODINGS and encoding.get("type") != "bytes":
        if named not in _TIME_ENCODINGS and encoding.get("type") != "boolean":
            return schema | {_STORED_AS: encoding}
    elif stated in _TIME_ENCODINGS and named:
        if declared_type(schema) == declared_type(encoding):
            return schema
    elif named in ("", "ZonedTimestamp"):  # as it was sent, or text that explains itself
        return encoding
    elif not _ENCODING_PREFIX.match(schema.get("name") or ""):
        is_digits = named in _DECIMAL_ENCODINGS and schema.get("type") == "string"
        return schema | {_STORED_AS: encoding} if is_digits else encoding
    raise BadMessageError(
        f'its schema says that column "{schema["field"]}" is a {stated}, '
        f"but --encoding says {named or encoding['type']}"
    )


def _encoding_name(schema: ConnectSchema) -> str:
    return _ENCODING_PREFIX.sub("", schema.get("name") or "")


def _scale(schema: ConnectSchema) -> int:
    return int(schema["parameters"]["scale"])


# Values


def decode_values(
    values: Array, schema: ConnectSchema, stored: pa.DataType, policy: LossPolicy
) -> Array:
    """Decode a column if its schema names an encoding. `stored` is the table's type for it."""
    name = _encoding_name(schema)
    if name in _TIME_ENCODINGS:
        return _decode_times(values, name, stored, policy)
    if name == "VariableScaleDecimal":
        keeps_type = pa.types.is_decimal(stored) or stored == pa.string()
        return decode_variable_scale(
            values, stored if keeps_type else declared_type(schema), policy
        )
    if name == "Decimal" and values.type in (pa.string(), pa.binary()):  # or it came as a number
        numbers = _bytes_to_decimals(_require_bytes(values), _scale(schema))
        return _fit_to_column(numbers, declared_type(schema), stored, policy)
    if schema.get("type") == "bytes" and values.type == pa.string():
        return decode_base64(values)
    return values


def _require_integers(values: Array) -> Array:
    if values.type != pa.int64():
        raise ValueError("it is not a whole number")
    return values


def _require_strings(values: Array) -> Array:
    if values.type != pa.string():
        raise ValueError("it is not a string")
    return values


def _require_bytes(values: Array) -> Array:
    """JSON has bytes as base64."""
    return values if values.type == pa.binary() else decode_base64(_require_strings(values))


def _decode_times(values: Array, name: str, stored: pa.DataType, policy: LossPolicy) -> Array:
    to, is_text = _TIME_ENCODINGS[name], stored == pa.string()
    if name == "ZonedTimestamp":
        text = _require_strings(values)
        return text if is_text else parse_iso_times(text, to, policy)
    unit: Any = "us" if name.startswith("Micro") else "ns" if name.startswith("Nano") else "ms"
    ticks = _require_integers(values)
    if to == pa.string():
        return format_times(ticks, unit)
    if name == "Date":
        times = ticks.cast(pa.int32()).cast(to)
    else:
        times = ticks.cast(pa.timestamp(unit, "UTC" if to == _INSTANT else None))
    return to_text(replace_infinities(times)) if is_text else fit_times(times, to, policy)


def decode_days(values: Array, policy: LossPolicy) -> Array:
    """Decode days since 1970 as dates."""
    return _decode_times(values, "Date", pa.date32(), policy)


def _fit_to_column(
    numbers: Array, declared: pa.DataType, stored: pa.DataType, policy: LossPolicy
) -> Array:
    """Cast decimals to the table's type or, if the table could follow it, to the schema's."""
    if stored == pa.string():
        return to_text(numbers)
    if pa.types.is_decimal(stored):
        if not (pa.types.is_decimal(declared) and can_widen(stored, declared)):
            return fit_decimals(numbers, stored, policy)
        with suppress(LossyValueError):
            return fit_decimals(numbers, stored, LossPolicy())
    return _cast_decimals(numbers, declared, policy)


def _cast_decimals(numbers: Array, to: pa.DataType, policy: LossPolicy) -> Array:
    if to == pa.string():
        return to_text(numbers)
    try:
        return cast_leaf(to_storable(numbers, to, policy), to)
    except pa.ArrowInvalid:
        raise ValueError(f"it cannot be held exactly by {type_name(to)}") from None


def decode_variable_scale(values: Array, to: pa.DataType, policy: LossPolicy) -> Array:
    """Decode Debezium's `{"scale": ..., "value": ...}`, in which each value has its own scale."""
    parts = child_arrays(values) if isinstance(values, pa.StructArray) else {}
    if parts.keys() != {"scale", "value"}:
        raise ValueError('it is not an object of "scale" and "value"')
    unscaled = _require_bytes(parts["value"])
    scales = _require_integers(parts["scale"])
    if not unscaled.is_valid().equals(scales.is_valid()):
        raise ValueError("a decimal needs both a scale and a value")
    groups = list(group_positions(np.asarray(pc.fill_null(scales, pa.scalar(0)))))
    decoded = [
        _cast_decimals(_bytes_to_decimals(unscaled.take(rows), scale), to, policy)
        for scale, rows in groups
    ]
    order = np.argsort(np.concatenate([np.empty(0, np.int64), *(rows for _, rows in groups)]))
    return pa.concat_arrays([nulls(0, to), *decoded]).take(order)


def _bytes_to_decimals(unscaled: Array, scale: int) -> Array:
    """Turn big-endian two's complement bytes into the widest decimals of this scale."""
    offsets, data = string_buffers(unscaled)
    lengths = np.diff(offsets)
    if lengths.max(initial=0) > _DECIMAL_BYTES or abs(scale) > MAX_DECIMAL_DIGITS:
        raise ValueError(f"a decimal has at most {MAX_DECIMAL_DIGITS} digits")
    if (to_mask(unscaled.is_valid()) & (lengths == 0)).any():
        raise ValueError("a decimal cannot be empty")
    words = np.zeros((len(unscaled), _DECIMAL_BYTES), np.uint8)
    present = np.flatnonzero(lengths)
    words[present[data[offsets[present]] >= 0x80]] = 0xFF  # extends the sign of negative numbers
    for byte in range(lengths.max(initial=0)):
        rows = np.flatnonzero(lengths > byte)
        words[rows, byte] = data[offsets[rows + 1] - 1 - byte]
    buffers = [validity_buffer(unscaled), pa.py_buffer(words.data)]
    kind = pa.decimal256(MAX_DECIMAL_DIGITS, scale)
    numbers = pa.Array.from_buffers(kind, len(unscaled), buffers)
    numbers.validate(full=True)
    return numbers


def decode_base64(text: Array) -> Array:
    """Decode a column of base64 text into bytes."""
    if pc.match_substring_regex(text, BASE64_PATTERN).false_count:
        raise ValueError("it is not base64")
    offsets, characters = string_buffers(text.fill_null(""))
    # With zeros for the padding, all values decode as one. A pad then stands for a spare byte.
    is_pad = characters == ord("=")
    decoded = binascii.a2b_base64(np.where(is_pad, np.uint8(ord("A")), characters).tobytes())
    data = np.frombuffer(decoded, np.uint8)[~is_pad.reshape(-1, 4)[:, 1:].ravel()]
    ends = (offsets // 4 * 3 - np.searchsorted(np.flatnonzero(is_pad), offsets)).astype(np.int32)
    buffers = [validity_buffer(text), pa.py_buffer(ends.data), pa.py_buffer(data.data)]
    return pa.Array.from_buffers(pa.binary(), len(text), buffers)
