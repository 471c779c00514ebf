"""Telling from a partition's path whether it can hold the rows of a filter."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from hudi_flight_engine.arrays import top_level
from hudi_flight_engine.expr import ColumnRange, Predicate
from hudi_flight_engine.expr.ranges import Ranges
from hudi_flight_engine.keygen import partition_ranges
from hudi_flight_engine.read.files.rows import RowReader
from hudi_flight_engine.schema.meta import PARTITION_PATH


@dataclass(frozen=True)
class _Known:
    ranges: Ranges
    nbytes = 0


def partition_test(reader: RowReader, predicate: Predicate | None) -> Callable[[str], bool]:
    config = reader.config
    if predicate is None:
        return lambda _: True
    if predicate.columns.isdisjoint(top_level(PARTITION_PATH, *config.partition_by)):
        always = predicate.may_match({})
        return lambda _: always
    form = repr(config.properties), reader.schema

    def may_match(partition: str) -> bool:
        known = reader.cache.get(("path", form, partition), partial(_parse, reader, partition))
        return predicate.may_match(known.ranges)

    return may_match


def _parse(reader: RowReader, partition: str) -> _Known:
    ranges = partition_ranges(reader.config, reader.schema.arrow, partition)
    if reader.config.has_meta_fields:
        path = pa.scalar(partition, pa.string())
        ranges[PARTITION_PATH,] = ColumnRange(path, path, False, True)
    return _Known(ranges)
