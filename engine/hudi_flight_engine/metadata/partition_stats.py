"""The `partition_stats` partition: the range of each column in each partition of the data.

A scan uses it to rule out whole partitions before it looks at their files. The records are those of
`column_stats`, with a partition's name in place of a file's. Unlike a file's range, a partition's
changes with every write, so a reader must check the index's `coverage`. It only grows, until the
partition is overwritten or the index is rebuilt.
"""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from hudi_flight_engine.format.avro_fields import Fields
from hudi_flight_engine.metadata.column_stats import (
    COUNT,
    PartitionAndName,
    StatsColumns,
    decode_bounds,
    encode_range,
    partition_stats_key,
    unknown_bounds,
)
from hudi_flight_engine.metadata.partitions import ROOT_PARTITION
from hudi_flight_engine.metadata.payload import EncodedRecords
from hudi_flight_engine.metadata.value_ranges import ValueRange, ValueRanges, merge_ranges

_PARTITION_STATS_TYPE = 6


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
    """Decode `count` records as `decode_bounds` does.

    The bounds of floats and strings are always unknown. Hudi can get those of a file wrong, and a
    merged range no longer shows whether one of its files was suspect.
    """
    bounds = decode_bounds(data_type, fields, is_from_values=np.zeros(count, np.bool_))
    if pa.types.is_floating(data_type) or data_type == pa.string():
        return unknown_bounds(data_type, count).append_column(COUNT, bounds[COUNT])
    return bounds
