"""Content files, which are Iceberg's data files and position delete files, as manifests list them.

A data file's column bounds and its partition come from its footer, and so from the rows themselves.
Hudi's folder would not do: null and the empty string share one.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hudi_flight_engine.arrow.arrays import Indices
from hudi_flight_engine.format.base_files import ParquetFooter
from hudi_flight_engine.iceberg.schema import IcebergSchema
from hudi_flight_engine.schema.columns import ColumnPath, dotted
from hudi_flight_engine.schema.field_ids import FIELD_ID

Value = int | bytes
"""A value in a form that sorts as its column does: text in UTF-8, and all else as a number."""

_PATH_ID, _POSITION_ID = 2147483546, 2147483545
_DELETES_SCHEMA = pa.schema(
    [
        pa.field(
            "file_path", pa.dictionary(pa.int32(), pa.string()), False, {FIELD_ID: str(_PATH_ID)}
        ),
        pa.field("pos", pa.int64(), False, {FIELD_ID: str(_POSITION_ID)}),
    ]
)
_MAX_BOUND_BYTES = 256


class Content(IntEnum):
    """What a file or a manifest holds."""

    DATA = 0
    DELETES = 1


@dataclass(frozen=True)
class ContentFile:
    """A file with what a manifest says of it. The mappings are by field id."""

    content: Content
    uri: str
    size: int
    num_rows: int
    partition: tuple[Value | None, ...]
    """Empty unless each of the partition columns has one value throughout."""
    null_counts: Mapping[int, int] = field(default_factory=dict)
    lower_bounds: Mapping[int, bytes] = field(default_factory=dict)
    upper_bounds: Mapping[int, bytes] = field(default_factory=dict)
    data_file: str | None = None
    """For deletes: the URI of the one file whose rows they are."""


class Statistics(NamedTuple):
    """What a footer says of one column in all row groups."""

    num_nulls: int
    bounds: tuple[Value, ...]
    """The least and the greatest value; empty if there are only nulls."""


def describe_data_file(
    uri: str,
    size: int,
    footer: ParquetFooter,
    schema: IcebergSchema,
    file_paths: Mapping[ColumnPath, ColumnPath],
) -> ContentFile:
    """Describe a data file. `file_paths` has its name for each of the schema's fields in it."""
    statistics: dict[int, Statistics] = {}
    lower, upper = {}, {}
    for path, column in schema.bounded_columns.items():
        leaf, id = footer.leaves.get(dotted(file_paths.get(path, ()))), column.id or 0
        if leaf is not None and (found := read_statistics(footer.metadata, leaf, column.type)):
            statistics[id] = found
            bounds = [encode_bound(one, column.type) for one in found.bounds]
            if bounds and max(map(len, bounds)) <= _MAX_BOUND_BYTES:
                lower[id], upper[id] = bounds
    partition = _find_partition(schema, statistics)
    nulls = {id: found.num_nulls for id, found in statistics.items()}
    return ContentFile(Content.DATA, uri, size, footer.num_rows, partition, nulls, lower, upper)


def describe_deletes(uri: str, size: int, count: int, data: ContentFile) -> ContentFile:
    """Describe a file of position deletes. Readers match it to its data file in several ways."""
    bounds = {_PATH_ID: data.uri.encode()}
    return ContentFile(
        Content.DELETES, uri, size, count, data.partition, {}, bounds, bounds, data.uri
    )


def encode_deletes(data: ContentFile, positions: Indices) -> bytes:
    """Encode the file that deletes the rows at these ascending positions."""
    paths = pa.DictionaryArray.from_arrays(
        np.zeros(len(positions), np.int32), [data.uri], safe=False
    )
    sink = pa.BufferOutputStream()
    pq.write_table(
        pa.table([paths, pa.array(positions)], schema=_DELETES_SCHEMA),
        sink,
        data_page_version="1.0",
        store_schema=False,
        compression="none",
        use_dictionary=["file_path"],  # type: ignore[arg-type]
        column_encoding={"pos": "DELTA_BINARY_PACKED"},
        write_page_checksum=True,
        write_batch_size=1 << 16,
    )
    return sink.getvalue().to_pybytes()


def read_statistics(metadata: pq.FileMetaData, leaf: int, kind: pa.DataType) -> Statistics | None:
    """Combine the statistics of a Parquet column's row groups. None if any group lacks them."""
    num_nulls = 0
    ends: list[Any] = []
    for group in range(metadata.num_row_groups):
        chunk = metadata.row_group(group).column(leaf)
        stored: Any = chunk.statistics
        if stored is None or not stored.has_null_count:
            return None
        num_nulls += stored.null_count
        if stored.has_min_max:
            ends += stored.min_raw, stored.max_raw
        elif stored.null_count != chunk.num_values:
            return None
    if pa.types.is_decimal(kind):
        ends = [int.from_bytes(one, signed=True) if isinstance(one, bytes) else one for one in ends]
    if not ends:
        return Statistics(num_nulls, ())
    bounds: tuple[Any, ...] = min(ends), max(ends)
    with suppress(UnicodeDecodeError):  # a writer may have cut a bound within a character
        for bound in bounds if kind == pa.string() else ():
            bound.decode()
        return Statistics(num_nulls, bounds)
    return None


def encode_bound(value: Value, kind: pa.DataType) -> bytes:
    """Encode a value as Iceberg's single-value serialization has it."""
    if isinstance(value, bytes):
        return value
    if pa.types.is_decimal(kind):
        return value.to_bytes(max(value, ~value).bit_length() // 8 + 1, signed=True)
    return value.to_bytes(max(1, kind.bit_width // 8), "little", signed=True)


def _find_partition(
    schema: IcebergSchema, statistics: Mapping[int, Statistics]
) -> tuple[Value | None, ...]:
    values: list[Value | None] = []
    for column in schema.partition_columns:
        match statistics.get(column.id or 0):
            case Statistics(_, ()):
                values.append(None)
            case Statistics(0, (low, high)) if low == high:
                values.append(low)
            case _:
                return ()
    return tuple(values)
