"""The content of delete blocks: record keys, each with an ordering value or none."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.arrays import AnyArray, Mask
from hudi_flight_engine.arrow.binary import concat_values, join_binary
from hudi_flight_engine.errors import UnsupportedError
from hudi_flight_engine.format import avro_writer
from hudi_flight_engine.format.avro_reader import decode_records
from hudi_flight_engine.schema.columns import nulls

_VERSION = 3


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
    SEVERAL = 12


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


@dataclass(frozen=True)
class DeleteBlock:
    keys: "pa.Array[Any]"
    _ordering: pa.UnionArray

    @property
    def nbytes(self) -> int:
        return self.keys.get_total_buffer_size() + self._ordering.get_total_buffer_size()

    def ordering(self, types: Sequence[pa.DataType]) -> tuple[list["pa.Array[Any]"], Mask]:
        """A column for each ordering field, and which deletes apply whatever the ordering."""
        if len(types) == 1:
            columns = [_values_as(self._ordering, types[0], zero_is_none=True)]
        else:
            columns = [_nth_value_as(self._ordering, n, kind) for n, kind in enumerate(types)]
        unordered = np.zeros(len(self.keys), np.bool_)
        for column in columns:
            unordered |= np.asarray(column.is_null())
        return columns, unordered


def decode_deletes(content: bytes, path: str) -> DeleteBlock:
    """Raises `ValueError` for damage."""
    version, length = struct.unpack_from(">ii", content)
    if version in (1, 2):
        raise UnsupportedError(f"delete blocks in Kryo form, from before Hudi 0.14, in {path}")
    if version != _VERSION or length != len(content) - 8:
        raise ValueError("not a delete block")
    rows = decode_records(memoryview(content)[8:], 1, _schema(), _with_tags)
    entries: Any = rows.column(0).chunk(0)
    keys, _, ordering = entries.flatten().flatten()
    return DeleteBlock(keys, ordering)


def encode_deletes(keys: AnyArray, partition: str, ordering: "AnyArray | None") -> bytes:
    """Without `ordering`, or with a type that not every release reads, the deletes always apply."""
    present = b"\x02"
    partition_bytes = avro_writer.encode_values(pa.array([partition]))[0].as_py()
    parts = [present, avro_writer.encode_values(keys), present + partition_bytes]
    if ordering is not None and pa.types.is_timestamp(ordering.type):
        ordering = ordering.cast(pa.int64())
    if ordering is None or ordering.null_count or str(ordering.type) not in _WRITTEN_AS:
        parts.append(_UNORDERED)
    else:
        parts += [bytes([2 * _WRITTEN_AS[str(ordering.type)]]), avro_writer.encode_values(ordering)]
    count = avro_writer.encode_values(pa.array([len(keys)]))[0].as_py()
    body = b"".join([count, concat_values(join_binary(parts)), b"\x00"])
    return struct.pack(">ii", _VERSION, len(body)) + body


def _values_as(union: pa.UnionArray, kind: pa.DataType, *, zero_is_none: bool) -> "pa.Array[Any]":
    """Null where a value cannot be compared with the column's."""
    branches, offsets = np.asarray(union.type_codes), np.asarray(union.offsets)
    found = nulls(len(union), kind)
    for branch in np.unique(branches[branches != _Branch.NULL]).tolist():
        chosen = branches == branch
        child: Any = union.field(branch)
        values = child.field(0).take(pa.array(offsets, mask=~chosen))
        if branch == _Branch.INT and zero_is_none:
            values = pc.if_else(pc.equal(values, pa.scalar(0)), None, values)
        found = pc.coalesce(found, _comparable(values, kind))
    return found


def _nth_value_as(union: pa.UnionArray, n: int, kind: pa.DataType) -> "pa.Array[Any]":
    child: Any = union.field(_Branch.SEVERAL)
    lists = child.field(0)
    starts = np.asarray(lists.offsets)
    has_value = np.diff(starts) > n
    values = _values_as(lists.values, kind, zero_is_none=False)
    per_list = values.take(pa.array(starts[:-1] + n, mask=~has_value))
    is_list = np.asarray(union.type_codes) == _Branch.SEVERAL
    return per_list.take(pa.array(np.asarray(union.offsets), mask=~is_list))


def _comparable(values: "pa.Array[Any]", kind: pa.DataType) -> "pa.Array[Any]":
    types = pa.types
    if types.is_integer(values.type) and types.is_temporal(kind):
        return values.cast(pa.int32() if types.is_date(kind) else pa.int64(), safe=False).cast(kind)
    families = types.is_integer, types.is_floating, types.is_decimal
    if values.type == kind or any(family(values.type) and family(kind) for family in families):
        return values.cast(kind)
    return nulls(len(values), kind)


def _schema() -> dict[str, Any]:
    def wrapper(name: str, kind: Any) -> dict[str, Any]:
        return {"type": "record", "name": name, "fields": [{"name": "value", "type": kind}]}

    decimal = {"type": "bytes", "logicalType": "decimal", "precision": 30, "scale": 15}
    kinds = ["boolean", "int", "long", "float", "double", "bytes", "string"]
    wrappers = [
        wrapper(f"branch{number}", kind)
        for number, kind in enumerate([*kinds, "int", decimal, "long", "long"], start=1)
    ]
    items = ["null", *(one["name"] for one in wrappers), wrapper("local_date", "int")]
    several = wrapper("several", ["null", {"type": "array", "items": items}])
    entry = {
        "type": "record",
        "name": "entry",
        "fields": [
            {"name": "key", "type": ["null", "string"]},
            {"name": "partition", "type": ["null", "string"]},
            {"name": "ordering", "type": ["null", *wrappers, several]},
        ],
    }
    return wrapper("deletes", {"type": "array", "items": entry})


def _with_tags(schema: pa.Schema) -> pa.Schema:
    """The decoder tags some types, and then fails unless the inferred schema has the tags too."""

    def tagged(field: "pa.Field[Any]", name: str | None = None) -> "pa.Field[Any]":
        kind = field.type
        if isinstance(kind, pa.UnionType):
            kind = pa.dense_union(
                [one if pa.types.is_null(one.type) else tagged(one, one.name) for one in kind]
            )
        elif isinstance(kind, pa.StructType):
            kind = pa.struct([tagged(one) for one in kind])
        elif isinstance(kind, pa.ListType):
            kind = pa.list_(tagged(kind.value_field))
        elif isinstance(kind, pa.Decimal128Type):
            return field.with_metadata({"precision": str(kind.precision), "scale": str(kind.scale)})
        field = field.with_type(kind)
        return field.with_metadata({"avro.name": name}) if name else field

    return pa.schema([tagged(field) for field in schema])
