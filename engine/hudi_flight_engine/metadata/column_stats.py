"""The `column_stats` partition: the range of each column in each data file."""

import hashlib
from base64 import b64encode
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from hudi_flight_engine.arrow.arrays import Mask, column_at, to_mask, type_at
from hudi_flight_engine.arrow.binary import value_offsets
from hudi_flight_engine.config.table_config import TableConfig
from hudi_flight_engine.errors import UnsupportedError
from hudi_flight_engine.format.avro_fields import Fields, get_field
from hudi_flight_engine.format.timeline_records import Record
from hudi_flight_engine.metadata.partitions import COLUMN_STATS, PARTITION_STATS, IndexDefinitions
from hudi_flight_engine.metadata.payload import (
    AVRO_NAMESPACE,
    EncodedRecords,
    decode_payload,
    encode_payload,
)
from hudi_flight_engine.metadata.value_ranges import (
    BoundEncoding,
    ValueRange,
    ValueRanges,
    bound_encoding,
    measure_range,
)
from hudi_flight_engine.schema.columns import (
    COMMIT_TIME,
    META_FIELDS,
    PARTITION_PATH,
    RECORD_KEY,
    SchemaNode,
    dotted,
)
from hudi_flight_engine.schema.columns import nulls as all_null
from hudi_flight_engine.schema.table_schema import TableSchema

# TODO fold into a docstring (metadata.statistics.columns):
# Which columns have statistics.
#
# Spark takes a column that it expects in the index, but does not find for a file, to be null there.
# So we write those that it expects now, and those that its next write would add.


StatsColumns = dict[str, BoundEncoding]
"""Dots reach into structs."""

STATS_COLUMN_LIST = "hoodie.metadata.index.column.stats.column.list"
MAX_STATS_COLUMNS = "hoodie.metadata.index.column.stats.max.columns.to.index"
_ALWAYS = COMMIT_TIME, PARTITION_PATH, RECORD_KEY


def choose_stats_columns(
    config: TableConfig, definitions: IndexDefinitions, before: TableSchema, after: TableSchema
) -> StatsColumns:
    """For a commit that takes the table from one schema to another, or to the same."""
    version = definitions.version_of(COLUMN_STATS)
    if definitions.version_of(PARTITION_STATS) != version:
        raise UnsupportedError("statistics of files and of partitions in different versions")
    if config.merge_on_read and config.merging.fill:
        raise UnsupportedError("statistics of logs whose rows are filled in from older ones")
    names = list(definitions.columns or _usual(config, before, version))
    names += config.names(STATS_COLUMN_LIST) if after != before else ()
    if after != before:
        names += _renamed(names, before, after)
        earlier = set(_usual(config, before, version))
        names += [name for name in _usual(config, after, version) if name not in earlier]
    return _forms(after, tuple(names), version)


def changed_columns(columns: Iterable[str], before: TableSchema, after: TableSchema) -> list[str]:
    """Those whose stored statistics, if there are any, no longer hold."""
    before = before.with_ids() if after.on_read else before

    def identity(schema: TableSchema, name: str) -> object:
        column = _column(schema, name)  # a name may pass from one column to another
        return column and (after.on_read and column.id, column.leaf)

    return [name for name in columns if identity(before, name) != identity(after, name)]


def has_column(schema: TableSchema, name: str) -> bool:
    return _column(schema, name) is not None


def _usual(config: TableConfig, schema: TableSchema, version: str) -> Sequence[str]:
    if listed := config.names(STATS_COLUMN_LIST):
        return [*_ALWAYS, *listed]
    fields = [field for field in schema.storage_schema if not pa.types.is_nested(field.type)]
    if config.version == 6:  # Hudi 0.15 expects every column
        return [*(field.name for field in (*META_FIELDS, *fields))]
    names = [field.name for field in fields if bound_encoding(field.type, version)]
    return [*_ALWAYS, *names[: config.number(MAX_STATS_COLUMNS, 32)]]


def _renamed(names: Sequence[str], before: TableSchema, after: TableSchema) -> list[str]:
    if not after.on_read:
        return []
    ids = {one.id for path, one in before.with_ids().row.walk() if dotted(path) in names}
    return [dotted(path) for path, one in after.row.walk() if one.id in ids]


@lru_cache(maxsize=64)
def _forms(schema: TableSchema, names: tuple[str, ...], version: str) -> StatsColumns:
    stored = pa.schema([*META_FIELDS, *schema.storage_schema])
    columns = {}
    for name in names:
        kind = type_at(stored, name)
        if kind is None or pa.types.is_nested(kind):
            continue
        if (form := bound_encoding(kind, version)) is None:
            raise UnsupportedError(
                f'statistics of version {version} for the {kind} column "{name}"'
            )
        columns[name] = form
    return columns


def _column(schema: TableSchema, name: str) -> SchemaNode | None:
    column: SchemaNode | None = schema.row
    for part in name.split("."):
        column = column and column.by_name.get(part)
    return column


_SEED = 0xFFFFFFFFDABADABA

_ROOT_PARTITION = "."


def column_prefix(column: str) -> str:
    """What the keys of all statistics of a column begin with. Dots reach into structs."""
    return _short_hash(column)


def partition_stats_key(column: str, partition: str) -> str:
    """Also what the keys of that column and partition begin with in `column_stats`."""
    return _short_hash(column) + _short_hash(partition or _ROOT_PARTITION)


def column_stats_keys(column: str, files: Iterable[tuple[str, str]]) -> pa.StringArray:
    """For files given as partition and name."""
    keys = [partition_stats_key(column, partition) + _long_hash(name) for partition, name in files]
    return pa.array(keys, pa.string())


@lru_cache(maxsize=1 << 14)
def _short_hash(text: str) -> str:
    return b64encode(xxhash.xxh64_digest(text.encode(), _SEED)).decode()


@lru_cache(maxsize=1 << 14)
def _long_hash(text: str) -> str:
    return b64encode(hashlib.md5(text.encode(), usedforsecurity=False).digest()).decode()


PartitionAndName = tuple[str, str]
"""A partition and a name."""


def measure_rows(
    rows: pa.Table, columns: Iterable[str], constants: Mapping[str, str]
) -> ValueRanges:
    count = rows.num_rows
    return {
        name: ValueRange(constants[name], constants[name], count)
        if name in constants and count
        else measure_range(column_at(rows, name))
        for name in (columns if count else ())
    }


def widen_file_ranges(
    exact: Mapping[PartitionAndName, ValueRanges], columns: StatsColumns
) -> dict[PartitionAndName, ValueRanges]:
    return {
        file: {name: form.safe(ranges.get(name, ValueRange())) for name, form in columns.items()}
        for file, ranges in exact.items()
    }


FILE_TYPE, PARTITION_TYPE = 3, 6

_STATS_FIELD = "ColumnStatsMetadata"
_SUMMED = "valueCount", "nullCount", "totalSize", "totalUncompressedSize"


def encode_range(
    schema: str, kind: int, name: str, column: str, form: BoundEncoding, found: ValueRange
) -> bytes:
    """`name` is that of the file or the partition. The record replaces any before it."""

    def wrapped(bound: Any) -> Any:
        return None if bound is None else (_branch(form.wrapper), {"value": form.stored(bound)})

    stats = {
        "fileName": name,
        "columnName": column,
        "minValue": wrapped(found.low),
        "maxValue": wrapped(found.high),
        "valueCount": found.rows,
        "nullCount": found.nulls,
        "totalSize": 0,
        "totalUncompressedSize": 0,
        "isDeleted": False,
        "isTightBound": True,
        "valueType": _value_type(form),
    }
    return encode_payload({"type": kind, _STATS_FIELD: stats}, schema)


def decode_range(
    value: bytes, schema: str, form: BoundEncoding, *, is_merged: bool
) -> ValueRange | None:
    """None unless it is in this form, and says all: being tight, or merged with earlier ones."""
    stats = decode_payload(value, schema)[_STATS_FIELD]
    if not stats or stats["isDeleted"] or not (is_merged or stats.get("isTightBound")):
        return None
    low, high, count, nulls = (stats[name] for name in ("minValue", "maxValue", *_SUMMED[:2]))
    if count is None or nulls is None or min(count, nulls) < 0:
        return None
    if low is None or high is None:
        return ValueRange(None, None, count, nulls) if count == nulls else None
    branches = {one.replace("LocalDate", "Date") for one, _ in (low, high)}
    if branches != {_branch(form.wrapper)} or stats.get("valueType") != _value_type(form):
        return None
    return ValueRange(form.loaded(low[1]["value"]), form.loaded(high[1]["value"]), count, nulls)


def merge_stats_records(older: bytes, newer: bytes, schema: str) -> bytes | None:
    """As Hudi merges two records with one key. None if nothing is left, or nothing certain."""
    record = decode_payload(newer, schema)
    old, new = decode_payload(older, schema)[_STATS_FIELD], record[_STATS_FIELD]
    if new["isDeleted"]:
        return None
    if old["isDeleted"] or new.get("isTightBound"):
        return newer
    bounds = [one[name] for one in (old, new) for name in ("minValue", "maxValue") if one[name]]
    if len({branch for branch, _ in bounds}) > 1:
        return None
    is_decimal = (new.get("valueType") or {}).get("additionalInfo") is not None
    is_decimal |= any(branch == _branch("Decimal") for branch, _ in bounds)
    ranked = sorted(bounds, key=lambda bound: _rank(bound[1]["value"], is_decimal)) or [None]
    merged = {name: (old[name] or 0) + (new[name] or 0) for name in _SUMMED}
    merged |= {"minValue": ranked[0], "maxValue": ranked[-1]}
    return encode_payload(record | {_STATS_FIELD: new | merged}, schema)


def _rank(value: Any, is_decimal: bool) -> tuple[bool, Any]:
    is_nan = value != value
    return is_nan, int.from_bytes(value, signed=True) if is_decimal else value


def _value_type(form: BoundEncoding) -> Record | None:
    if form.ordinal is None:
        return None
    return {"typeOrdinal": form.ordinal, "additionalInfo": form.detail}


def _branch(wrapper: str) -> str:
    return f"{AVRO_NAMESPACE}.{wrapper}Wrapper"


def column_stats_records(
    files: Mapping[PartitionAndName, ValueRanges], columns: StatsColumns, schema: str
) -> EncodedRecords:
    records: EncodedRecords = {}
    for column, form in columns.items():
        keys = column_stats_keys(column, files).to_pylist()
        for key, ((_, name), ranges) in zip(keys, files.items(), strict=True):
            records[str(key)] = encode_range(schema, FILE_TYPE, name, column, form, ranges[column])
    return records


def column_stats_deletes(
    files: Collection[PartitionAndName], columns: Iterable[str]
) -> EncodedRecords:
    return {
        str(key): None for column in columns for key in column_stats_keys(column, files).to_pylist()
    }


# TODO fold into a docstring (metadata.lookup.statistics):
# The records of `column_stats` and `partition_stats`, as far as they can be believed.
#
# Hudi copies most of them from Parquet footers, and does not notice where a footer has none: it
# then takes the bounds for zero or leaves them out, and the values for nulls.


LOW, HIGH, HAS_NULL, HAS_VALUE = "low", "high", "has_null", "has_value"
COUNT, IS_TIGHT = "count", "is_tight"

_Field = Callable[[str, pa.DataType], Any]

_RECORD = "ColumnStatsMetadata"
_UNTYPED, _DECIMAL, _DATE = 0, 10, 12
_TIMESTAMPS = {("ms", True): 15, ("us", True): 16, ("ms", False): 18, ("us", False): 19}
_READABLE_AS: dict[pa.DataType, list[tuple[int, str]]] = {
    pa.bool_(): [(2, "Boolean")],
    pa.int32(): [(3, "Int")],
    pa.int64(): [(3, "Int"), (4, "Long")],
    pa.float32(): [(5, "Float")],
    pa.float64(): [(6, "Double")],
    pa.string(): [(7, "String")],
}
"""By the column's type: Hudi's numbers for the types that can stand for it, and their wrappers."""
_ZERO = pa.scalar(0)
_FIRST_GREGORIAN_DAY = pa.scalar(-141_427)
_ORDERED_OTHERWISE = r"[\x{E000}-\x{10FFFF}]"
"""Java and Arrow agree on how any string compares with one that has none of these."""
_ARROW_WRITTEN = "_0-0-0_"


def decode_file_bounds(kind: pa.DataType, fields: Fields, count: int) -> pa.Table:
    """A range for each record, in which a null bound is unknown, and how many values it covers."""
    field = partial(_field, fields, count)
    is_tight = to_mask(field("isTightBound", pa.bool_()))
    is_from_values = is_tight | to_mask(pc.equal(field("totalSize", pa.int64()), _ZERO))
    return decode_bounds(kind, field, is_from_values).append_column(IS_TIGHT, pa.array(is_tight))


def unknown_bounds(kind: pa.DataType, count: int) -> pa.Table:
    nothing, maybe = all_null(count, kind), np.ones(count, np.bool_)
    return pa.table({LOW: nothing, HIGH: nothing, HAS_NULL: maybe, HAS_VALUE: maybe})


def _field(fields: Fields, count: int, name: str, kind: pa.DataType) -> Any:
    return get_field(fields, f"{_RECORD}.{name}", kind, count)


def decode_bounds(kind: pa.DataType, field: _Field, is_from_values: Mask) -> pa.Table:
    values = np.asarray(field("valueCount", pa.int64()).fill_null(0))
    nulls = np.asarray(field("nullCount", pa.int64()).fill_null(-1))
    values = np.where(to_mask(field("isDeleted", pa.bool_())), 0, values)
    low, high = _bound(kind, field, "minValue"), _bound(kind, field, "maxValue")

    is_sound = (nulls >= 0) & (nulls < values)
    is_bounded = is_sound & to_mask(pc.less_equal(low, high))  # which NaN is not
    is_bounded &= is_from_values | ~_may_lack_rows(field, low, high, nulls)
    is_all_null = is_from_values & (values > 0) & (nulls == values)
    return pa.table(
        {
            LOW: pc.if_else(is_bounded, low, None),
            HIGH: pc.if_else(is_bounded, high, None),
            HAS_NULL: ~is_sound | (nulls > 0),
            HAS_VALUE: ~is_all_null,
            COUNT: values,
        }
    )


def _may_lack_rows(field: _Field, low: Any, high: Any, nulls: Any) -> Mask:
    """Whether a row group may have had no bounds, for a NaN or a very long string."""
    if pa.types.is_floating(low.type):
        return to_mask(pc.less_equal(low, _ZERO)) & to_mask(pc.greater_equal(high, _ZERO))
    if low.type == pa.string():
        # Arrow still counts the nulls of such a group, so that nothing gives it away.
        by_arrow: Any = pc.match_substring(field("fileName", pa.string()), _ARROW_WRITTEN)
        lacking: Mask = (nulls > 0) | to_mask(by_arrow)
        return lacking
    return np.zeros(len(low), np.bool_)


def _bound(kind: pa.DataType, field: _Field, end: str) -> Any:
    """Null where the record is of another type, as after a column's type has changed."""
    types = np.asarray(field("valueType.typeOrdinal", pa.int64()).fill_null(_UNTYPED))

    def wrapped(wrapper: str, stored: pa.DataType, *typed_as: int) -> Any:
        values = field(f"{end}.{wrapper}Wrapper.value", stored)
        return pc.if_else(np.isin(types, typed_as), values, None)

    if kind == pa.string():
        return _text(wrapped("String", pa.large_binary(), _UNTYPED, _READABLE_AS[kind][0][0]))
    if kind in _READABLE_AS:
        return pc.coalesce(
            *(wrapped(name, kind, _UNTYPED, code) for code, name in _READABLE_AS[kind])
        )
    if kind == pa.date32():
        old = pc.coalesce(*(wrapped(name, pa.int32(), _UNTYPED) for name in ("Date", "LocalDate")))
        old = pc.if_else(pc.greater(old, _FIRST_GREGORIAN_DAY), old, None)
        return pc.coalesce(wrapped("Int", pa.int32(), _DATE), old).cast(kind)
    # Before table version 9, records do not say their unit or scale, and Hudi has mixed them up.
    if isinstance(kind, pa.TimestampType) and (code := _TIMESTAMPS.get((kind.unit, bool(kind.tz)))):
        return wrapped("Long", pa.int64(), code).cast(kind)
    if isinstance(kind, pa.Decimal128Type):
        precision_and_scale = field("valueType.additionalInfo", pa.string())
        same_scale: Any = pc.ends_with(precision_and_scale, f",{kind.scale}")
        stored = pc.if_else(same_scale, wrapped("Bytes", pa.large_binary(), _DECIMAL), None)
        return _decimals(stored, kind)
    return all_null(len(types), kind)


def _text(stored: Any) -> Any:
    text = stored.cast(pa.string())
    return pc.if_else(pc.match_substring_regex(text, _ORDERED_OTHERWISE), None, text)


def _decimals(stored: Any, kind: pa.DataType) -> Any:
    """From big-endian bytes of any length."""
    offsets = value_offsets(stored)
    lengths = np.diff(offsets)
    is_valid = to_mask(stored.is_valid()) & (lengths > 0) & (lengths <= kind.byte_width)
    data = np.append(np.frombuffer(stored.buffers()[2] or b"", np.uint8), np.uint8(0))
    back = np.arange(kind.byte_width)
    signs = np.where(data[offsets[:-1]] > 0x7F, 0xFF, 0).astype(np.uint8)
    digits = data.take(offsets[1:, None] - 1 - back, mode="clip")
    digits = np.where(back < lengths[:, None], digits, signs[:, None])
    buffers: Any = [None, pa.py_buffer(digits.tobytes())]
    return pc.if_else(is_valid, pa.Array.from_buffers(kind, len(stored), buffers), None)
