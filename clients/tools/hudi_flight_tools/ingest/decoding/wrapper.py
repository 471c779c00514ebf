"""Takes off Kafka Connect's `{"schema": ..., "payload": ...}`.

The schema is most of a message, and the same in nearly all. So it is parsed once, and the
payloads are cut out of the messages that have the same bytes around them.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.arrays import Indices, to_mask
from hudi_flight_engine.schema.nested import Array
from hudi_flight_tools.ingest.decoding.parsing import trimmed
from hudi_flight_tools.ingest.errors import BadMessageError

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
