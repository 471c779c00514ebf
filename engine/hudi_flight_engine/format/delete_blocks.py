"""The content of a delete block: record keys, each with an ordering value or none.

After a version and a length, the content is one Avro array of entries. An entry is three unions:
the key, the partition path, and the ordering value, whose branch tells its type. Before Hudi
0.14 it was a Java array, which `kryo_deletes` reads.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.arrays import AnyArray, Indices, Mask, group_positions
from hudi_flight_engine.arrow.binary import concat_values, join_binary
from hudi_flight_engine.format.avro_blocks import encode_values
from hudi_flight_engine.format.avro_fields import Bytes, read_values, read_varints, skip_values
from hudi_flight_engine.format.kryo_deletes import KryoDelete, read_kryo_deletes
from hudi_flight_engine.schema.columns import nulls

_HEAD = struct.Struct(">ii")
_VERSION = 3
_KRYO_KEYS, _KRYO_ORDERED = 1, 2
"""The earlier versions: keys alone, and from Hudi 0.11 on with ordering values."""
_NOT_NULL = b"\x02"
"""The second branch of a union of null and another type."""
_MAX_ORDERING_FIELDS = 64
_DECIMAL = pa.decimal128(30, 15)


class _Branch(IntEnum):
    """The union of types that an ordering value may have."""

    NULL = 0
    BOOLEAN = 1
    INT = 2
    LONG = 3
    FLOAT = 4
    DOUBLE = 5
    BYTES = 6
    STRING = 7
    DATE = 8
    DECIMAL = 9
    TIME = 10
    TIMESTAMP = 11
    LIST = 12
    """A value for each of several ordering fields. Within a list, this branch is a date."""


_AVRO_TYPES: dict[int, str] = {
    _Branch.BOOLEAN: "boolean",
    _Branch.INT: "int",
    _Branch.LONG: "long",
    _Branch.FLOAT: "float",
    _Branch.DOUBLE: "double",
    _Branch.BYTES: "bytes",
    _Branch.STRING: "string",
    _Branch.DATE: "int",
    _Branch.DECIMAL: "bytes",
    _Branch.TIME: "long",
    _Branch.TIMESTAMP: "long",
}
# Spark reads dates and timestamps only as plain numbers.
_WRITTEN_AS = {
    "int32": _Branch.INT,
    "date32[day]": _Branch.INT,
    "int64": _Branch.LONG,
    "float": _Branch.FLOAT,
    "double": _Branch.DOUBLE,
    "string": _Branch.STRING,
}
_UNORDERED = bytes([2 * _Branch.INT, 0])
"""Hudi takes the `int` 0 to mean that a delete has no ordering value."""


@dataclass(frozen=True)
class DeleteBlock:
    """The decoded entries of a delete block."""

    keys: pa.Array[Any]
    _values: list[_OrderingValues]
    is_old: bool = False
    """Whether a release before Hudi 0.14 wrote it."""

    @property
    def nbytes(self) -> int:
        sizes = (one.rows.nbytes + one.values.get_total_buffer_size() for one in self._values)
        return self.keys.get_total_buffer_size() + sum(sizes)

    def ordering(self, types: Sequence[pa.DataType]) -> tuple[list[pa.Array[Any]], Mask]:
        """Return a column for each ordering field, and which deletes apply whatever the ordering.

        Those are the deletes that lack a value which can be compared with the field's.
        """
        items = [None] if len(types) == 1 else list(range(len(types)))
        columns = [self._column(item, kind) for item, kind in zip(items, types, strict=True)]
        is_unordered = np.zeros(len(self.keys), np.bool_)
        for column in columns:
            is_unordered |= np.asarray(column.is_null())
        return columns, is_unordered

    def _column(self, item: int | None, kind: pa.DataType) -> pa.Array[Any]:
        column = nulls(len(self.keys), kind)
        for one in self._values:
            if one.item == item and len(one.rows) == len(self.keys):
                return _cast_if_comparable(one.values, kind)
            if one.item == item:
                sources = np.full(len(self.keys), -1)
                sources[one.rows] = np.arange(len(one.rows))
                values = _cast_if_comparable(one.values, kind)
                column = pc.coalesce(column, values.take(pa.array(sources, mask=sources < 0)))
        return column


class _OrderingValues(NamedTuple):
    """The ordering values of one type, which the entries in `rows` have."""

    rows: Indices
    item: int | None
    """Their index in the entries' lists, or None if the entries have a single value."""
    values: pa.Array[Any]


def encode_deletes(keys: AnyArray, partition: str, ordering: AnyArray | None) -> bytes:
    """Encode the content of a delete block.

    Without `ordering`, or with a type that not every Hudi release reads, the deletes always apply.
    """
    partition_bytes = encode_values(pa.array([partition]))[0].as_py()
    parts = [_NOT_NULL, encode_values(keys), _NOT_NULL + partition_bytes]
    if ordering is not None and pa.types.is_timestamp(ordering.type):
        ordering = ordering.cast(pa.int64())
    if ordering is None or ordering.null_count or str(ordering.type) not in _WRITTEN_AS:
        parts.append(_UNORDERED)
    else:
        parts += [bytes([2 * _WRITTEN_AS[str(ordering.type)]]), encode_values(ordering)]
    count = encode_values(pa.array([len(keys)]))[0].as_py()
    body = b"".join([count, concat_values(join_binary(parts)), b"\x00"])
    return _HEAD.pack(_VERSION, len(body)) + body


def decode_deletes(content: bytes, path: str) -> DeleteBlock:
    """Decode the content of a delete block, with no Python per entry unless it is Kryo's.

    Raises `ValueError` for damage.
    """
    version, length = _HEAD.unpack_from(content)
    if length != len(content) - _HEAD.size or not length:
        raise ValueError("not a delete block")
    if version in (_KRYO_KEYS, _KRYO_ORDERED):
        body, has_ordering = content[_HEAD.size :], version == _KRYO_ORDERED
        return _from_kryo(read_kryo_deletes(body, path, has_ordering=has_ordering))
    if version != _VERSION:
        raise ValueError("not a delete block")
    data = np.frombuffer(content, np.uint8, offset=_HEAD.size)
    if len(data) == 2 and not data.any():  # `encode_deletes` writes a count even for no keys
        data = data[:1]
    try:
        starts, locations = _find_entries(data, np.flatnonzero(data == _NOT_NULL[0]))
    except ValueError:  # null keys are rare, and looking for them doubles the work
        starts, locations = _find_entries(data, np.flatnonzero(_is_text_branch(data)))
    values = [_read_ordering_values(data, location) for location in locations]
    return DeleteBlock(_read_keys(data, starts), values)


def _from_kryo(deletes: list[KryoDelete]) -> DeleteBlock:
    rows_by_type: dict[type, list[int]] = {}
    for row, delete in enumerate(deletes):
        if delete.ordering is not None:
            rows_by_type.setdefault(type(delete.ordering), []).append(row)
    values = [
        _OrderingValues(np.array(rows), None, pa.array([deletes[row].ordering for row in rows]))
        for rows in rows_by_type.values()
    ]
    keys = pa.array([delete.key for delete in deletes], pa.string())
    return DeleteBlock(keys, values, is_old=True)


def _find_entries(data: Bytes, starts: Indices) -> tuple[Indices, list[_Location]]:
    """Return which of these positions start an entry, and where the ordering values are.

    Entries do not state their lengths, so each start follows from the entry before it. To avoid a
    loop over them, every byte that could begin an entry is walked as if it did, all at once. That
    links each candidate to the next, and the real entries are the chain from the first one.
    """
    key_ends = _skip_optional_text(data, starts)
    is_candidate = _is_text_branch(data.take(key_ends, mode="clip"))  # that of the partition
    starts, key_ends = starts[is_candidate], key_ends[is_candidate]
    ends, locations = _walk_entries(data, key_ends)
    entries = _follow_runs(data, starts, ends)
    if len(entries) < len(starts):
        _, locations = _walk_entries(data, key_ends[entries])
    return starts[entries], locations


def _follow_runs(data: Bytes, starts: Indices, ends: Indices) -> Indices:
    """Return the candidates that make up the array, which Hudi writes as a single run."""
    runs = [np.empty(0, np.int64)]
    counts, at = _read_run_counts(data, np.zeros(1, np.int64))
    while count := int(counts[0]):
        first = int(starts.searchsorted(at[0]))
        if not 0 < count <= len(starts) - first:
            raise ValueError("the deletes are not as many as declared")
        run = first + _follow_chain(starts[first:], ends[first:], count)
        if not np.array_equal(starts[run], np.append(at, ends[run[:-1]])):
            raise ValueError("the deletes do not lie end to end")
        runs.append(run)
        counts, at = _read_run_counts(data, ends[run[-1:]])
        if at[0] > len(data):
            break
    if at[0] != len(data):
        raise ValueError("the deletes do not end with the block")
    return np.concatenate(runs)


def _follow_chain(starts: Indices, ends: Indices, count: int) -> Indices:
    """Return `count` candidates, from the first on, that each start where the last ends."""
    if count == len(starts):
        return np.arange(count)
    window = 4 * count  # so that a short run does not cost as much as the whole block
    while True:
        last = min(window, len(starts)) - 1
        links = np.searchsorted(starts[:window], ends[:window]).clip(max=last)
        chain = np.zeros(1, np.int64)
        while len(chain) < count:  # each round doubles both the chain and how far a link reaches
            chain = np.concatenate([chain, links[chain[: count - len(chain)]]])
            links = links[links]
        if chain[-1] < last or window >= len(starts):
            return chain
        window *= 4


def _read_run_counts(data: Bytes, at: Indices) -> tuple[Indices, Indices]:
    """Read how many items the next run of an Avro array has, and return where they start.

    Zero ends the array. A negative count is followed by the run's size in bytes.
    """
    counts, at = read_varints(data, at)
    if (has_size := counts < 0).any():
        at[has_size] = skip_values(data, "long", at[has_size])
    return np.abs(counts), at


def _is_text_branch(values: Bytes) -> Mask:
    """Return which bytes are a branch of the union of null and text."""
    is_branch: Mask = (values | _NOT_NULL[0]) == _NOT_NULL[0]
    return is_branch


def _skip_optional_text(data: Bytes, at: Indices) -> Indices:
    has_text = data.take(at, mode="clip") != 0
    return np.where(has_text, skip_values(data, "string", at + 1), at + 1)


def _read_keys(data: Bytes, starts: Indices) -> pa.Array[Any]:
    has_key = data[starts] != 0
    keys: pa.Array[Any] = read_values(data, "string", starts[has_key] + 1)[0].cast(pa.string())
    return keys if has_key.all() else keys.take(pa.array(has_key.cumsum() - 1, mask=~has_key))


class _Location(NamedTuple):
    """Where the `_OrderingValues` of one branch start in the data."""

    rows: Indices
    item: int | None
    branch: int
    at: Indices


def _walk_entries(data: Bytes, key_ends: Indices) -> tuple[Indices, list[_Location]]:
    """Walk on from the ends of keys. Return where the entries end, and where their values are.

    A candidate that is not an entry ends past the data.
    """
    branches, at = read_varints(data, _skip_optional_text(data, key_ends))
    is_list = branches == _Branch.LIST
    rows = np.flatnonzero(~is_list & (at < len(data)))
    locations = _walk_values(data, at, rows, branches[rows], None)
    if (rows := np.flatnonzero(is_list & (at < len(data)))).size:
        locations += _walk_lists(data, at, rows)
    return at, locations


def _walk_lists(data: Bytes, at: Indices, rows: Indices) -> list[_Location]:
    """Move `at` past the list of each of these rows. The list may be null or empty."""
    is_present, at[rows] = read_varints(data, at[rows])
    at[rows[(is_present < 0) | (is_present > 1)]] = len(data)
    rows = rows[is_present == 1]

    locations = []
    left_in_run = np.zeros(len(rows), np.int64)
    for item in range(_MAX_ORDERING_FIELDS + 1):
        is_due = left_in_run == 0
        left_in_run[is_due], at[rows[is_due]] = _read_run_counts(data, at[rows[is_due]])
        has_item = (left_in_run != 0) & (at[rows] < len(data))
        rows, left_in_run = rows[has_item], left_in_run[has_item] - 1
        if len(rows) == 0:
            break
        branches, at[rows] = read_varints(data, at[rows])
        branches[branches == _Branch.LIST] = _Branch.DATE
        locations += _walk_values(data, at, rows, branches, item)
    at[rows] = len(data)  # these lists are too long
    return locations


def _walk_values(
    data: Bytes, at: Indices, rows: Indices, branches: Indices, item: int | None
) -> list[_Location]:
    """Move `at` past one value of each of these rows, whose branches have been read."""
    locations = []
    for branch, positions in group_positions(branches.clip(-1, _Branch.LIST)):
        own = rows[positions]
        if branch in _AVRO_TYPES:
            locations.append(_Location(own, item, branch, at[own]))
            at[own] = skip_values(data, _AVRO_TYPES[branch], at[own])
        elif branch != _Branch.NULL:
            at[own] = len(data)
    return locations


def _read_ordering_values(data: Bytes, location: _Location) -> _OrderingValues:
    rows, item, branch, at = location
    if branch == _Branch.DECIMAL:
        return _OrderingValues(rows, item, _read_decimals(data, at))
    values, _ = read_values(data, _AVRO_TYPES[branch], at)
    if branch in (_Branch.STRING, _Branch.BYTES):
        values = values.cast(pa.string() if branch == _Branch.STRING else pa.binary())
    elif branch == _Branch.INT and item is None:  # see `_UNORDERED`
        is_ordered = np.asarray(values) != 0
        rows, values = rows[is_ordered], values.filter(is_ordered)
    return _OrderingValues(rows, item, values)


def _read_decimals(data: Bytes, at: Indices) -> pa.Array[Any]:
    """Avro has as few big-endian bytes as a number needs, and Arrow has 16 little-endian ones."""
    lengths, starts = read_varints(data, at)
    if lengths.min() < 1 or lengths.max() > _DECIMAL.byte_width:
        raise ValueError("a decimal has an impossible length")
    signs = (data[starts] >> 7) * np.uint8(0xFF)
    offsets = lengths[:, None] - 1 - np.arange(_DECIMAL.byte_width)
    digits = np.where(offsets >= 0, data[starts[:, None] + offsets.clip(min=0)], signs[:, None])
    buffers: Any = [None, pa.py_buffer(digits.tobytes())]
    return pa.Array.from_buffers(_DECIMAL, len(at), buffers)


def _cast_if_comparable(values: pa.Array[Any], kind: pa.DataType) -> pa.Array[Any]:
    """Cast ordering values to the type of their field, or return nulls if they are unlike it."""
    types = pa.types
    if types.is_integer(values.type) and types.is_temporal(kind):
        return values.cast(pa.int32() if types.is_date(kind) else pa.int64(), safe=False).cast(kind)
    families = types.is_integer, types.is_floating, types.is_decimal
    if values.type == kind or any(family(values.type) and family(kind) for family in families):
        return values.cast(kind)
    return nulls(len(values), kind)
