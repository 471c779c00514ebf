"""Kafka Connect's envelope and encodings."""

import binascii
import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.spi import (
    Array,
    Indices,
    cast_leaf,
    cast_times,
    child_arrays,
    group_positions,
    nulls,
    parse_infinities,
    to_mask,
    type_name,
    types,
)
from hudi_flight_tools.ingest.decoding.json_parser import trimmed
from hudi_flight_tools.ingest.errors import BadMessageError, IngestError

# TODO fold into a docstring (ingest.decoding.wrapper):
# Takes off Kafka Connect's `{"schema": ..., "payload": ...}`.
#
# The schema is most of a message, and the same in nearly all. So it is parsed once, and the
# payloads are cut out of the messages that have the same bytes around them.


ConnectSchema = dict[str, Any]

_MAY_BE_WRAPPED = r'^\{\s*"(schema|payload)"\s*:'
_MEMBER = re.compile(r'\s*[{,]\s*"(schema|payload)"\s*:\s*')


class Payloads(NamedTuple):
    """Those that share a schema, which is empty if they came with none."""

    places: Indices
    texts: Array
    schema: ConnectSchema


class _Wrapper(NamedTuple):
    before: bytes
    after: bytes
    schema: ConnectSchema


def unwrap(texts: Array) -> Iterator[Payloads]:
    """Each text is in one of the groups. A payload of `null` comes out as a null."""
    as_sent, texts = texts, trimmed(texts)
    is_bare = ~to_mask(pc.match_substring_regex(texts, _MAY_BE_WRAPPED))
    waiting = np.flatnonzero(~is_bare)
    while len(waiting):
        wrapper = _wrapper_of(texts[int(waiting[0])].as_py())
        if wrapper is None:
            is_bare[waiting[0]] = True
            waiting = waiting[1:]
            continue
        matches, payloads = _cut(texts, wrapper)
        is_same = matches[waiting]
        yield Payloads(waiting[is_same], payloads.take(waiting[is_same]), wrapper.schema)
        waiting = waiting[~is_same]
    if is_bare.any():
        bare = as_sent if is_bare.all() else as_sent.filter(pa.array(is_bare))
        yield Payloads(np.flatnonzero(is_bare), bare, {})


def _cut(texts: Array, wrapper: _Wrapper) -> tuple[Any, Array]:
    before: Any = wrapper.before
    after: Any = wrapper.after
    matches = to_mask(pc.starts_with(texts, before)) & to_mask(pc.ends_with(texts, after))
    payloads = pc.binary_slice(texts, len(before), -len(after))
    is_null = pc.equal(payloads, pa.scalar(b"null", texts.type))
    if is_null.true_count:
        payloads = pc.if_else(is_null, pa.scalar(None, texts.type), payloads)
    return matches, payloads


def _wrapper_of(message: bytes) -> _Wrapper | None:
    """None for what only starts like a wrapper. If it is not JSON, parsing it will say so."""
    members: dict[str, tuple[Any, int, int]] = {}
    end = 0
    try:
        text = message.decode()
        while (member := _MEMBER.match(text, end)) and member[1] not in members:
            value, end = json.JSONDecoder().raw_decode(text, member.end())
            members[member[1]] = value, member.end(), end
    except ValueError:
        return None
    if len(members) < 2 or text[end:].strip() != "}":
        return None
    schema, (_, start, end) = members["schema"][0], members["payload"]
    if not isinstance(schema, dict | None):
        raise BadMessageError('its "schema" is not a Kafka Connect schema')
    return _Wrapper(text[:start].encode(), text[end:].encode(), schema or {})


BASE64 = r"^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"

_DECIMAL_BYTES = 32
_MOST_DIGITS = 76


def from_base64(text: Array) -> Array:
    if pc.match_substring_regex(text, BASE64).false_count:
        raise ValueError("it is not base64")
    offsets, characters = _parts(text.fill_null(""))
    # With zeros for the padding, all values decode as one. A pad then stands for a spare byte.
    is_pad = characters == ord("=")
    decoded = binascii.a2b_base64(np.where(is_pad, np.uint8(ord("A")), characters).tobytes())
    data = np.frombuffer(decoded, np.uint8)[~is_pad.reshape(-1, 4)[:, 1:].ravel()]
    ends = offsets // 4 * 3 - np.searchsorted(np.flatnonzero(is_pad), offsets)
    buffers = [_validity(text), pa.py_buffer(ends.astype(np.int32).data), pa.py_buffer(data.data)]
    return pa.Array.from_buffers(pa.binary(), len(text), buffers)


def to_decimal(unscaled: Array, scale: int, to: pa.DataType) -> Array:
    """From big-endian two's complement bytes, to numbers or their text. Never rounds."""
    offsets, data = _parts(unscaled)
    lengths = np.diff(offsets)
    if lengths.max(initial=0) > _DECIMAL_BYTES or abs(scale) > _MOST_DIGITS:
        raise ValueError(f"a decimal has at most {_MOST_DIGITS} digits")
    if (to_mask(unscaled.is_valid()) & (lengths == 0)).any():
        raise ValueError("a decimal cannot be empty")
    words = np.zeros((len(unscaled), _DECIMAL_BYTES), np.uint8)
    present = np.flatnonzero(lengths)
    words[present[data[offsets[present]] >= 0x80]] = 0xFF
    for place in range(lengths.max(initial=0)):
        rows = np.flatnonzero(lengths > place)
        words[rows, place] = data[offsets[rows + 1] - 1 - place]
    buffers = [_validity(unscaled), pa.py_buffer(words.data)]
    numbers = pa.Array.from_buffers(pa.decimal256(_MOST_DIGITS, scale), len(unscaled), buffers)
    numbers.validate(full=True)
    try:
        return types.decimals_to_text(numbers) if to == pa.string() else cast_leaf(numbers, to)
    except pa.ArrowInvalid:
        raise ValueError(f"{type_name(to)} cannot hold it exactly") from None


def to_decimal_by_row(unscaled: Array, scales: Array, to: pa.DataType) -> Array:
    """As `to_decimal`, with a scale for each value."""
    if not unscaled.is_valid().equals(scales.is_valid()):
        raise ValueError("a decimal needs both a scale and a value")
    groups = list(group_positions(np.asarray(pc.fill_null(scales, pa.scalar(0)))))
    parts = [to_decimal(unscaled.take(rows), scale, to) for scale, rows in groups]
    order = np.argsort(np.concatenate([np.empty(0, np.int64), *(rows for _, rows in groups)]))
    return pa.concat_arrays([nulls(0, to), *parts]).take(order)


def _parts(values: Array) -> tuple[Indices, Any]:
    """The offsets of strings or bytes, from 0, and what they point into."""
    buffers: list[Any] = values.buffers()
    offsets = np.frombuffer(buffers[1], np.int32)[values.offset :][: len(values) + 1]
    data = np.frombuffer(buffers[2] or b"", np.uint8)[offsets[0] : offsets[-1]]
    return offsets.astype(np.int64) - offsets[0], data


def _validity(values: Array) -> Any:
    return values.is_valid().buffers()[1] if values.null_count else None


_INSTANT = pa.timestamp("us", "UTC")
_LOCAL = pa.timestamp("us")
_ANY_SCALE = pa.decimal128(38, 18)
_PRECISION = "connect.decimal.precision"
_DECIMALS = ("Decimal", "VariableScaleDecimal")
_STORED_AS = "stored as"
"""In a column's schema, an encoding that chooses its type, but not how it is read."""
_PREFIX = re.compile(r"^(io\.debezium\.(time|data)|org\.apache\.kafka\.connect\.data)\.")
_PER_SECOND = {"ms": 10**3, "us": 10**6, "ns": 10**9}

_PLAIN: dict[str, pa.DataType] = {
    **dict.fromkeys(("int8", "int16", "int32"), pa.int32()),
    **dict.fromkeys(("float", "float32"), pa.float32()),
    **dict.fromkeys(("double", "float64"), pa.float64()),
    "int64": pa.int64(),
    "boolean": pa.bool_(),
    "string": pa.string(),
    "bytes": pa.binary(),
}


def _whole(values: Array) -> Array:
    if values.type != pa.int64():
        raise ValueError("it is not a whole number")
    return values


def _text(values: Array) -> Array:
    if values.type != pa.string():
        raise ValueError("it is not a string")
    return values


def from_days(values: Array) -> Array:
    return cast_times(_whole(values).cast(pa.int32()).cast(pa.date32()), pa.date32())


def _timestamp(unit: Any, values: Array) -> Array:
    return cast_times(_whole(values).cast(pa.timestamp(unit)), _LOCAL)


def _time_of_day(unit: Any, values: Array) -> Array:
    """As text, since Hudi has no such type. PostgreSQL's day ends with 24:00:00."""
    day = 86_400 * _PER_SECOND[unit]
    is_midnight = pc.equal(_whole(values), pa.scalar(day))
    within: Any = pc.if_else(is_midnight, 0, values)
    times = within.cast(pa.int32()).cast(pa.time32(unit)) if unit == "ms" else within
    times = times.cast(pa.time64("ns" if unit == "ns" else "us"))
    times.validate(full=True)
    text = times.cast(pa.string())
    result: Array = pc.if_else(is_midnight, pc.utf8_replace_slice(text, 0, 2, "24"), text)
    return result


def parse_times(text: Array, to: pa.DataType) -> Array:
    """Dates or timestamps, from ISO 8601 or the words for infinity."""
    ends = parse_infinities(_text(text), to)
    if ends.null_count == len(ends):
        return cast_times(_from_iso(text, to), to)
    finite = pc.if_else(ends.is_null(), text, pa.scalar(None, pa.string()))
    result: Array = pc.coalesce(ends, _from_iso(finite, to))
    return cast_times(result, to)


def _from_iso(text: Array, to: pa.DataType) -> Array:
    """In a column of instants, a time with no offset is in UTC."""
    text = pc.replace_substring_regex(text, r"(\.\d{6})0+(\D|$)", r"\1\2")
    if to != _INSTANT:
        return text.cast(to)
    has_offset = pc.match_substring_regex(text, r"[T ].*[Z+-]")
    if not has_offset.false_count:
        return text.cast(to)
    nothing = pa.scalar(None, pa.string())
    zoned, local = pc.if_else(has_offset, text, nothing), pc.if_else(has_offset, nothing, text)
    result: Array = pc.coalesce(zoned.cast(to), local.cast(_LOCAL).cast(to))
    return result


def from_variable_scale(values: Array, to: pa.DataType) -> Array:
    parts = child_arrays(values) if isinstance(values, pa.StructArray) else {}
    if parts.keys() != {"scale", "value"}:
        raise ValueError('it is not an object of "scale" and "value"')
    return to_decimal_by_row(from_base64(_text(parts["value"])), _whole(parts["scale"]), to)


_TIMES: dict[str, tuple[pa.DataType, Callable[[Array], Array]]] = {
    "Date": (pa.date32(), from_days),
    "Time": (pa.string(), partial(_time_of_day, "ms")),
    "MicroTime": (pa.string(), partial(_time_of_day, "us")),
    "NanoTime": (pa.string(), partial(_time_of_day, "ns")),
    "Timestamp": (_LOCAL, partial(_timestamp, "ms")),
    "MicroTimestamp": (_LOCAL, partial(_timestamp, "us")),
    "NanoTimestamp": (_LOCAL, partial(_timestamp, "ns")),
    "ZonedTimestamp": (_INSTANT, partial(parse_times, to=_INSTANT)),
}


def declared_type(schema: ConnectSchema) -> pa.DataType:
    """The type of a new column. The null type if the schema does not say."""
    schema = schema.get(_STORED_AS, schema)
    name, kind = _name(schema), schema.get("type")
    if name in _TIMES:
        return _TIMES[name][0]
    if name == "VariableScaleDecimal":
        return _ANY_SCALE
    if name == "Decimal":
        scale = max(_scale(schema), 0)
        digits = int(schema["parameters"].get(_PRECISION, 38)) + scale - _scale(schema)
        return pa.decimal128(min(max(digits, scale), 38), min(scale, 38))
    if kind == "struct":
        return pa.struct([(name, declared_type(one)) for name, one in fields_of(schema).items()])
    if kind == "array":
        return pa.list_(declared_type(schema["items"]))
    if kind == "map":
        return pa.map_(pa.string(), declared_type(schema["values"]))
    return _PLAIN.get(str(kind), pa.null())


def decode(values: Array, schema: ConnectSchema, stored: pa.DataType) -> Array:
    """The values that an encoding stands for. Others are returned as they are."""
    name = _name(schema)
    if name in _TIMES:
        return _TIMES[name][1](values)
    if name == "VariableScaleDecimal":
        to = stored if pa.types.is_decimal(stored) else declared_type(schema)
        return from_variable_scale(values, to)
    if name == "Decimal" and values.type == pa.string():  # Connect can also send it as a number
        return _from_unscaled(from_base64(values), schema, stored)
    if schema.get("type") == "bytes" and values.type == pa.string():
        return from_base64(values)
    return values


def _from_unscaled(unscaled: Array, schema: ConnectSchema, stored: pa.DataType) -> Array:
    """A source's decimal may have more digits than any column, and the table's others of them."""
    try:
        return to_decimal(unscaled, _scale(schema), declared_type(schema))
    except ValueError:
        if not pa.types.is_decimal(stored):
            raise
    return to_decimal(unscaled, _scale(schema), stored)


def fields_of(schema: ConnectSchema) -> dict[str, ConnectSchema]:
    return {field["field"]: field for field in schema.get("fields", ())}


def schema_of_encoding(encoding: str) -> ConnectSchema:
    """For an encoding that the user names, since the messages do not."""
    if encoding in _TIMES or encoding == "VariableScaleDecimal":
        return {"name": encoding}
    if encoding in _PLAIN:
        return {"type": encoding}
    decimal = re.fullmatch(r"Decimal\((\d+), *(\d+)\)", encoding)
    if decimal and int(decimal[2]) <= int(decimal[1]) and 1 <= int(decimal[1]) <= 38:
        return {"name": "Decimal", "parameters": {_PRECISION: decimal[1], "scale": decimal[2]}}
    known = ", ".join([*_TIMES, "Decimal(PRECISION,SCALE)", "VariableScaleDecimal", *_PLAIN])
    raise IngestError(f'there is no encoding "{encoding}"; there are {known}')


def with_encoding(schema: ConnectSchema, encoding: ConnectSchema) -> ConnectSchema:
    """A column's schema, given an encoding that the user named for it.

    The scale or unit that a message states always holds, as another would change its values.
    """
    stated, named = _name(schema), _name(encoding)
    if stated in _DECIMALS and encoding.get("type") != "bytes":
        if named not in _TIMES and encoding.get("type") != "boolean":
            return schema | {_STORED_AS: encoding}
    elif stated in _TIMES and named:
        if declared_type(schema) == declared_type(encoding):
            return schema
    elif named in ("", "ZonedTimestamp"):  # as it was sent, or text that explains itself
        return encoding
    elif not _PREFIX.match(schema.get("name") or ""):
        is_digits = named in _DECIMALS and schema.get("type") == "string"
        return schema | {_STORED_AS: encoding} if is_digits else encoding
    raise BadMessageError(
        f'its schema says that column "{schema["field"]}" is a {stated}, '
        f"but --encoding says {named or encoding['type']}"
    )


def _name(schema: ConnectSchema) -> str:
    return _PREFIX.sub("", schema.get("name") or "")


def _scale(schema: ConnectSchema) -> int:
    return int(schema["parameters"]["scale"])
