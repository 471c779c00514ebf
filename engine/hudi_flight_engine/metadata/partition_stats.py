"""The `partition_stats` partition: the range of each column in each partition of the data."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import pyarrow as pa

from hudi_flight_engine.format.avro_fields import Fields
from hudi_flight_engine.metadata.column_stats import (
    COUNT,
    PARTITION_TYPE,
    PartitionAndName,
    StatsColumns,
    _field,
    decode_bounds,
    encode_range,
    partition_stats_key,
    unknown_bounds,
)
from hudi_flight_engine.metadata.payload import EncodedRecords
from hudi_flight_engine.metadata.value_ranges import ValueRange, ValueRanges, merge_ranges


def partition_stats_records(
    partitions: Mapping[str, ValueRanges], columns: StatsColumns, schema: str
) -> EncodedRecords:
    """Spark compares one column's nulls with another's count, so all get the same count."""
    records: EncodedRecords = {}
    for partition, ranges in partitions.items():
        count = max((one.rows for one in ranges.values()), default=0)
        for column, form in columns.items():
            own = ranges.get(column, ValueRange())
            own = own._replace(rows=count, nulls=own.nulls + count - own.rows)
            value = encode_range(schema, PARTITION_TYPE, partition or ".", column, form, own)
            records[partition_stats_key(column, partition)] = value if ranges else None
    return records


def ranges_by_partition(files: Mapping[PartitionAndName, ValueRanges]) -> dict[str, ValueRanges]:
    totals: dict[str, ValueRanges] = {}
    for (partition, _), ranges in files.items():
        totals[partition] = merge_ranges([totals.get(partition, {}), ranges])
    return totals


def decode_partition_bounds(kind: pa.DataType, fields: Fields, count: int) -> pa.Table:
    """As `file_bounds`. A sum of ranges does not show whether one of them was doubtful."""
    bounds = decode_bounds(kind, partial(_field, fields, count), np.zeros(count, np.bool_))
    if pa.types.is_floating(kind) or kind == pa.string():
        return unknown_bounds(kind, count).append_column(COUNT, bounds[COUNT])
    return bounds
