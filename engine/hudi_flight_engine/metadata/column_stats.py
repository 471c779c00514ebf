"""The `column_stats` and `partition_stats` indexes: the range of each column's values.

`column_stats` has the ranges of each data file, so a scan can skip files without opening them. A
record's key is the hashes of the column, the partition and the file name, one after the other, so
one prefix finds all of a column's records.

`partition_stats` has the ranges of each partition of the data, so a scan can rule out whole
partitions before it looks at their files. Its records are the same, with a partition's name in
place of a file's. Unlike a file's range, a partition's changes with every write, so a reader must
check it with `indexes.find_coverage`. The range only grows, until the partition is overwritten or
the index is rebuilt.
"""

from __future__ import annotations

import hashlib
from base64 import b64encode
from collections.abc import Collection, Iterable, Mapping, Sequence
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
from hudi_flight_engine.metadata.partitions import (
    COLUMN_STATS,
    PARTITION_STATS,
    ROOT_PARTITION,
    IndexDefinitions,
)
from hudi_flight_engine.metadata.payload import (
    AVRO_NAMESPACE,
    EncodedRecords,
    decode_payload,
    encode_payload,
)
from hudi_flight_engine.metadata.value_ranges import (
    DATE_ORDINAL,
    DECIMAL_ORDINAL,
    PLAIN_WRAPPERS,
    TIMESTAMP_ORDINALS,
    BoundEncoding,
    ValueRange,
    ValueRanges,
    bound_encoding,
    measure_range,
    merge_ranges,
)
from hudi_flight_engine.schema.columns import (
    COMMIT_TIME,
    META_FIELDS,
    PARTITION_PATH,
    RECORD_KEY,
    SchemaNode,
    dotted,
    nulls,
)
from hudi_flight_engine.schema.table_schema import TableSchema

StatsColumns = dict[str, BoundEncoding]
"""The columns that have statistics, by dotted name, and how each one's bounds are stored."""
PartitionAndName = tuple[str, str]
"""A data file: its partition path and its name."""

STATS_COLUMN_LIST = "hoodie.metadata.index.column.stats.column.list"
MAX_STATS_COLUMNS = "hoodie.metadata.index.column.stats.max.columns.to.index"

LOW, HIGH, HAS_NULL, HAS_VALUE = "low", "high", "has_null", "has_value"
"""The columns of decoded bounds. A null bound is unknown; the flags mean "may have"."""
COUNT, IS_TIGHT = "count", "is_tight"
"""The number of values, and whether the record is *tight*: complete without earlier ones."""

_ALWAYS_INDEXED = COMMIT_TIME, PARTITION_PATH, RECORD_KEY
_HASH_SEED = 0xFFFFFFFFDABADABA
_COLUMN_STATS_TYPE = 3
_STATS_FIELD = "ColumnStatsMetadata"
_COUNT_FIELDS = "valueCount", "nullCount", "totalSize", "totalUncompressedSize"
_UNTYPED = 0
"""Stands for the type ordinal of a version 1 record, which has none."""
_ZERO = pa.scalar(0)
_FIRST_GREGORIAN_DAY = pa.scalar(-141_427)
_SORTED_DIFFERENTLY = r"[\x{E000}-\x{10FFFF}]"
"""Java and Arrow agree on how any string compares with one that has none of these."""
_ARROW_WRITE_TOKEN = "_0-0-0_"
"""Marks the name of a base file that Arrow's Parquet writer may have written."""

_PARTITION_STATS_TYPE = 6


# Which columns have statistics


def choose_stats_columns(
    config: TableConfig, definitions: IndexDefinitions, before: TableSchema, after: TableSchema
) -> StatsColumns:
    """Choose the columns for a commit that takes the table from one schema to another.

    Spark takes a column that it expects in the index, but does not find for a file, to be null
    there. So we write those that it expects now, and those that its next write would add. Raises
    `UnsupportedError` if we could not keep the statistics true.
    """
    version = definitions.format_version(COLUMN_STATS)
    if definitions.format_version(PARTITION_STATS) != version:
        raise UnsupportedError(
            "statistics of files and of partitions cannot be kept in different versions; drop both "
            "indexes, and build them again"
        )
    if config.merge_on_read and config.merge_rules.partial_update_mode:
        raise UnsupportedError(
            "statistics cannot be kept of logs whose rows are filled in from older ones; use this "
            "table without statistics"
        )
    names = list(definitions.columns or _default_columns(config, before, version))
    if after != before:
        names += config.names(STATS_COLUMN_LIST)
        names += _new_names(names, before, after)
        earlier = set(_default_columns(config, before, version))
        names += [name for name in _default_columns(config, after, version) if name not in earlier]
    return _encodings(after, tuple(names), version)


def _default_columns(config: TableConfig, schema: TableSchema, version: str) -> Sequence[str]:
    """Return the columns that Spark indexes if the definitions name none."""
    if listed := config.names(STATS_COLUMN_LIST):
        return [*_ALWAYS_INDEXED, *listed]
    fields = [field for field in schema.storage_schema if not pa.types.is_nested(field.type)]
    if config.version == 6:  # Hudi 0.15 expects every column
        return [field.name for field in (*META_FIELDS, *fields)]
    names = [field.name for field in fields if bound_encoding(field.type, version)]
    return [*_ALWAYS_INDEXED, *names[: config.number(MAX_STATS_COLUMNS, 32)]]


def _new_names(names: Sequence[str], before: TableSchema, after: TableSchema) -> list[str]:
    """Return the names that these columns have after a change of schema."""
    if not after.on_read:
        return []
    wanted = set(names)
    ids = {one.id for path, one in before.with_ids().row.walk() if dotted(path) in wanted}
    return [dotted(path) for path, one in after.row.walk() if one.id in ids]


@lru_cache(maxsize=64)
def _encodings(schema: TableSchema, names: tuple[str, ...], version: str) -> StatsColumns:
    stored = pa.schema([*META_FIELDS, *schema.storage_schema])
    columns = {}
    for name in names:
        data_type = type_at(stored, name)
        if data_type is None or pa.types.is_nested(data_type):
            continue
        if (encoding := bound_encoding(data_type, version)) is None:
            raise UnsupportedError(
                f"statistics of version {version} cannot be kept for the {data_type} column "
                f'"{name}"; leave it out of the indexed columns'
            )
        columns[name] = encoding
    return columns


def changed_columns(columns: Iterable[str], before: TableSchema, after: TableSchema) -> list[str]:
    """Return the columns whose stored statistics no longer hold after a change of schema."""
    before = before.with_ids() if after.on_read else before

    def identity(schema: TableSchema, name: str) -> object:
        column = _find_node(schema, name)  # a name may pass from one column to another
        return column and (after.on_read and column.id, column.leaf)

    return [name for name in columns if identity(before, name) != identity(after, name)]


def has_column(schema: TableSchema, name: str) -> bool:
    return _find_node(schema, name) is not None


def _find_node(schema: TableSchema, name: str) -> SchemaNode | None:
    column: SchemaNode | None = schema.row
    for part in name.split("."):
        column = column and column.by_name.get(part)
    return column


# Keys


def column_prefix(column: str) -> str:
    """Return what the keys of all statistics of a column begin with."""
    return _short_hash(column)


def partition_stats_key(column: str, partition: str) -> str:
    """Return a key of `partition_stats`, which is also a prefix of keys in `column_stats`."""
    return _short_hash(column) + _short_hash(partition or ROOT_PARTITION)


def column_stats_keys(column: str, files: Iterable[PartitionAndName]) -> pa.StringArray:
    """Return the key of a column's record for each of these files."""
    return pa.array(_list_keys(column, files), pa.string())


def _list_keys(column: str, files: Iterable[PartitionAndName]) -> list[str]:
    return [partition_stats_key(column, partition) + _long_hash(name) for partition, name in files]


@lru_cache(maxsize=1 << 14)
def _short_hash(text: str) -> str:
    return b64encode(xxhash.xxh64_digest(text.encode(), _HASH_SEED)).decode()


@lru_cache(maxsize=1 << 14)
def _long_hash(text: str) -> str:
    return b64encode(hashlib.md5(text.encode(), usedforsecurity=False).digest()).decode()


# Single records


def measure_rows(
    rows: pa.Table, columns: Iterable[str], constants: Mapping[str, str]
) -> ValueRanges:
    """Measure columns of some rows. `constants` gives those that are the same in every row."""
    count = rows.num_rows
    if not count:
        return {}
    return {
        name: ValueRange(constants[name], constants[name], count)
        if name in constants
        else measure_range(column_at(rows, name))
        for name in columns
    }


def widen_file_ranges(
    exact: Mapping[PartitionAndName, ValueRanges], columns: StatsColumns
) -> dict[PartitionAndName, ValueRanges]:
    """Give each file a range for every column, widened so that it is safe to store."""
    return {
        file: {
            name: encoding.widen(ranges.get(name, ValueRange()))
            for name, encoding in columns.items()
        }
        for file, ranges in exact.items()
    }


def column_stats_records(
    files: Mapping[PartitionAndName, ValueRanges], columns: StatsColumns, schema: str
) -> EncodedRecords:
    """Encode the widened ranges of these files, a record for each file and column."""
    records: EncodedRecords = {}
    for column, encoding in columns.items():
        keys = _list_keys(column, files)
        for key, ((_, name), ranges) in zip(keys, files.items(), strict=True):
            records[key] = encode_range(
                schema, _COLUMN_STATS_TYPE, name, column, encoding, ranges[column]
            )
    return records


def column_stats_deletes(
    files: Collection[PartitionAndName], columns: Iterable[str]
) -> EncodedRecords:
    """Return the deletes that remove these files' records for these columns."""
    return {key: None for column in columns for key in _list_keys(column, files)}


def encode_range(
    schema: str,
    record_type: int,
    name: str,
    column: str,
    encoding: BoundEncoding,
    value_range: ValueRange,
) -> bytes:
    """Encode one column's range in the file or partition called `name`.

    The record is marked as tight, so it replaces any earlier one instead of being merged with it.
    """

    def wrapped(bound: Any) -> Any:
        if bound is None:
            return None
        return _wrapper_branch(encoding.wrapper), {"value": encoding.encode_bound(bound)}

    stats = {
        "fileName": name,
        "columnName": column,
        "minValue": wrapped(value_range.low),
        "maxValue": wrapped(value_range.high),
        "valueCount": value_range.rows,
        "nullCount": value_range.nulls,
        "totalSize": 0,
        "totalUncompressedSize": 0,
        "isDeleted": False,
        "isTightBound": True,
        "valueType": _value_type(encoding),
    }
    return encode_payload({"type": record_type, _STATS_FIELD: stats}, schema)


def decode_range(
    value: bytes, schema: str, encoding: BoundEncoding, *, is_merged: bool
) -> ValueRange | None:
    """Decode one record, or return None if it cannot be relied on.

    It must have this encoding and be complete: either tight, or already merged with the earlier
    records of its key (`is_merged`).
    """
    stats = decode_payload(value, schema)[_STATS_FIELD]
    if not stats or stats["isDeleted"] or not (is_merged or stats.get("isTightBound")):
        return None
    count, null_count = stats["valueCount"], stats["nullCount"]
    if count is None or null_count is None or min(count, null_count) < 0:
        return None
    bounds = stats["minValue"], stats["maxValue"]
    if None in bounds:
        return ValueRange(None, None, count, null_count) if count == null_count else None
    branches = {branch.replace("LocalDate", "Date") for branch, _ in bounds}
    if branches != {_wrapper_branch(encoding.wrapper)}:
        return None
    if stats.get("valueType") != _value_type(encoding):
        return None
    low, high = (encoding.decode_bound(wrapper["value"]) for _, wrapper in bounds)
    return ValueRange(low, high, count, null_count)


def merge_stats_records(older: bytes, newer: bytes, schema: str) -> bytes | None:
    """Merge two records of one key as Hudi does. None if the result is deleted or uncertain."""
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
    is_decimal |= any(branch == _wrapper_branch("Decimal") for branch, _ in bounds)
    ranked = sorted(bounds, key=lambda bound: _sort_key(bound[1]["value"], is_decimal)) or [None]
    merged = {name: (old[name] or 0) + (new[name] or 0) for name in _COUNT_FIELDS}
    merged |= {"minValue": ranked[0], "maxValue": ranked[-1]}
    return encode_payload(record | {_STATS_FIELD: new | merged}, schema)


def _sort_key(value: Any, is_decimal: bool) -> tuple[bool, Any]:
    is_nan = value != value
    return is_nan, int.from_bytes(value, signed=True) if is_decimal else value


def _value_type(encoding: BoundEncoding) -> Record | None:
    if encoding.ordinal is None:
        return None
    return {"typeOrdinal": encoding.ordinal, "additionalInfo": encoding.type_info}


def _wrapper_branch(wrapper: str) -> str:
    return f"{AVRO_NAMESPACE}.{wrapper}Wrapper"


# Many records at once


def decode_file_bounds(data_type: pa.DataType, fields: Fields, count: int) -> pa.Table:
    """Decode `count` records of `column_stats` as `_decode_bounds` does, and add `IS_TIGHT`."""
    field = partial(_stats_field, fields, count)
    is_tight = to_mask(field("isTightBound", pa.bool_()))
    is_from_values = is_tight | to_mask(pc.equal(field("totalSize", pa.int64()), _ZERO))
    bounds = _decode_bounds(data_type, fields, is_from_values)
    return bounds.append_column(IS_TIGHT, pa.array(is_tight))


def _decode_bounds(data_type: pa.DataType, fields: Fields, is_from_values: Mask) -> pa.Table:
    """Return `LOW`, `HIGH`, `HAS_NULL`, `HAS_VALUE` and `COUNT`, as far as each can be trusted.

    Hudi copies most statistics from Parquet footers, and does not notice where a footer has none:
    it then takes the bounds for zero or leaves them out, and the values for nulls.
    `is_from_values` marks the records that were measured from the values instead.
    """
    count = len(is_from_values)
    field = partial(_stats_field, fields, count)
    value_counts = np.asarray(field("valueCount", pa.int64()).fill_null(0))
    null_counts = np.asarray(field("nullCount", pa.int64()).fill_null(-1))
    value_counts = np.where(to_mask(field("isDeleted", pa.bool_())), 0, value_counts)
    low = _decode_min_or_max(data_type, fields, count, "minValue")
    high = _decode_min_or_max(data_type, fields, count, "maxValue")

    has_values = (null_counts >= 0) & (null_counts < value_counts)
    is_bounded = has_values & to_mask(pc.less_equal(low, high))  # which NaN is not
    is_bounded &= is_from_values | ~_may_omit_row_groups(fields, low, high, null_counts)
    is_all_null = is_from_values & (value_counts > 0) & (null_counts == value_counts)
    return pa.table(
        {
            LOW: pc.if_else(is_bounded, low, None),
            HIGH: pc.if_else(is_bounded, high, None),
            HAS_NULL: ~has_values | (null_counts > 0),
            HAS_VALUE: ~is_all_null,
            COUNT: value_counts,
        }
    )


def unknown_bounds(data_type: pa.DataType, count: int) -> pa.Table:
    """Return `count` rows of bounds that rule nothing out."""
    nothing, maybe = nulls(count, data_type), np.ones(count, np.bool_)
    return pa.table({LOW: nothing, HIGH: nothing, HAS_NULL: maybe, HAS_VALUE: maybe})


def _stats_field(fields: Fields, count: int, name: str, data_type: pa.DataType) -> Any:
    return get_field(fields, f"{_STATS_FIELD}.{name}", data_type, count)


def _may_omit_row_groups(fields: Fields, low: Any, high: Any, null_counts: Any) -> Mask:
    """Whether a row group may have had no bounds in the footer, for a NaN or a very long string."""
    if pa.types.is_floating(low.type):
        return to_mask(pc.less_equal(low, _ZERO)) & to_mask(pc.greater_equal(high, _ZERO))
    if low.type == pa.string():
        # Arrow still counts the nulls of such a group, so that nothing gives it away.
        file_names = _stats_field(fields, len(low), "fileName", pa.string())
        by_arrow: Any = pc.match_substring(file_names, _ARROW_WRITE_TOKEN)
        may_omit: Mask = (null_counts > 0) | to_mask(by_arrow)
        return may_omit
    return np.zeros(len(low), np.bool_)


def _decode_min_or_max(data_type: pa.DataType, fields: Fields, count: int, name: str) -> Any:
    """Decode the minima or the maxima. Null where a record is of another type than the column."""
    field = partial(_stats_field, fields, count)
    ordinals = np.asarray(field("valueType.typeOrdinal", pa.int64()).fill_null(_UNTYPED))

    def unwrap(wrapper: str, stored_as: pa.DataType, *accepted: int) -> Any:
        values = field(f"{name}.{wrapper}Wrapper.value", stored_as)
        return pc.if_else(np.isin(ordinals, accepted), values, None)

    if data_type == pa.string():
        wrapper, ordinal = PLAIN_WRAPPERS[data_type]
        return _comparable_text(unwrap(wrapper, pa.large_binary(), _UNTYPED, ordinal))
    if data_type in PLAIN_WRAPPERS and data_type != pa.binary():  # Java's bytes have signs
        # A bigint column may have been an int when the record was written.
        written = [pa.int32(), data_type] if data_type == pa.int64() else [data_type]
        wrappers = (PLAIN_WRAPPERS[one] for one in written)
        return pc.coalesce(*(unwrap(one, data_type, _UNTYPED, code) for one, code in wrappers))
    if data_type == pa.date32():
        old = pc.coalesce(*(unwrap(one, pa.int32(), _UNTYPED) for one in ("Date", "LocalDate")))
        old = pc.if_else(pc.greater(old, _FIRST_GREGORIAN_DAY), old, None)
        return pc.coalesce(unwrap("Int", pa.int32(), DATE_ORDINAL), old).cast(data_type)
    # Before table version 9, records do not say their unit or scale, and Hudi has mixed them up.
    if isinstance(data_type, pa.TimestampType) and (
        code := TIMESTAMP_ORDINALS.get((data_type.unit, bool(data_type.tz)))
    ):
        return unwrap("Long", pa.int64(), code).cast(data_type)
    if isinstance(data_type, pa.Decimal128Type):
        precision_and_scale = field("valueType.additionalInfo", pa.string())
        same_scale: Any = pc.ends_with(precision_and_scale, f",{data_type.scale}")
        stored = pc.if_else(same_scale, unwrap("Bytes", pa.large_binary(), DECIMAL_ORDINAL), None)
        return _decode_decimals(stored, data_type)
    return nulls(count, data_type)


def _comparable_text(stored: Any) -> Any:
    """Cast bounds to text, with null for those that Java and Arrow would sort differently."""
    text = stored.cast(pa.string())
    return pc.if_else(pc.match_substring_regex(text, _SORTED_DIFFERENTLY), None, text)


def _decode_decimals(stored: Any, data_type: pa.DataType) -> Any:
    """Decode decimals from big-endian bytes of any length."""
    offsets = value_offsets(stored)
    lengths = np.diff(offsets)
    is_valid = to_mask(stored.is_valid()) & (lengths > 0) & (lengths <= data_type.byte_width)
    data = np.append(np.frombuffer(stored.buffers()[2] or b"", np.uint8), np.uint8(0))
    back = np.arange(data_type.byte_width)
    signs = np.where(data[offsets[:-1]] > 0x7F, 0xFF, 0).astype(np.uint8)
    digits = data.take(offsets[1:, None] - 1 - back, mode="clip")
    digits = np.where(back < lengths[:, None], digits, signs[:, None])
    buffers: Any = [None, pa.py_buffer(digits.tobytes())]
    return pc.if_else(is_valid, pa.Array.from_buffers(data_type, len(stored), buffers), None)


# The ranges of partitions


def ranges_by_partition(files: Mapping[PartitionAndName, ValueRanges]) -> dict[str, ValueRanges]:
    """Merge the ranges of files into those of their partitions."""
    totals: dict[str, ValueRanges] = {}
    for (partition, _), ranges in files.items():
        totals[partition] = merge_ranges([totals.get(partition, {}), ranges])
    return totals


def partition_stats_records(
    partitions: Mapping[str, ValueRanges], columns: StatsColumns, schema: str
) -> EncodedRecords:
    """Encode a record for each partition and column. A partition with no ranges is deleted."""
    records: EncodedRecords = {}
    for partition, ranges in partitions.items():
        name = partition or ROOT_PARTITION
        # Spark compares one column's nulls with another's count, so all get the same count.
        count = max((one.rows for one in ranges.values()), default=0)
        for column, encoding in columns.items():
            own = ranges.get(column, ValueRange())
            own = own._replace(rows=count, nulls=own.nulls + count - own.rows)
            value = encode_range(schema, _PARTITION_STATS_TYPE, name, column, encoding, own)
            records[partition_stats_key(column, partition)] = value if ranges else None
    return records


def decode_partition_bounds(data_type: pa.DataType, fields: Fields, count: int) -> pa.Table:
    """Decode `count` records as `_decode_bounds` does.

    The bounds of floats and strings are always unknown. Hudi can get those of a file wrong, and a
    merged range no longer shows whether one of its files was suspect.
    """
    bounds = _decode_bounds(data_type, fields, is_from_values=np.zeros(count, np.bool_))
    if pa.types.is_floating(data_type) or data_type == pa.string():
        return unknown_bounds(data_type, count).append_column(COUNT, bounds[COUNT])
    return bounds
