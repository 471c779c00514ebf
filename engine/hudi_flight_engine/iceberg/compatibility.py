"""Whether Iceberg's readers get the same rows from a base file as we do.

Readers differ in how they find a column and convert its type, and several go wrong in silence. So
a file passes only in the forms that all tested readers get right. Any other is copied.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import pyarrow as pa

from hudi_flight_engine.arrow.arrays import has_nan
from hudi_flight_engine.format.base_files import ParquetFooter
from hudi_flight_engine.format.parquet_writer import HAS_NAN
from hudi_flight_engine.iceberg.content_files import read_statistics
from hudi_flight_engine.iceberg.schema import IcebergSchema, NameMapping, is_promotable
from hudi_flight_engine.read.snapshot_reader import SnapshotReader
from hudi_flight_engine.schema.columns import (
    ColumnPath,
    NodeKind,
    SchemaNode,
    child_fields,
    node_kind,
)
from hudi_flight_engine.schema.field_ids import field_id_of
from hudi_flight_engine.schema.infinity import is_date_or_timestamp, tick_range
from hudi_flight_engine.schema.promotion import is_mislabelled
from hudi_flight_engine.timeline.file_system_view import BaseFile

_Fields = dict[ColumnPath, "pa.Field[Any]"]

_REPEATED_GROUPS = {NodeKind.LIST: ".list", NodeKind.MAP: ".key_value"}
"""The level that standard Parquet puts between a list or a map and its children."""


def is_readable_in_place(
    reader: SnapshotReader,
    base: BaseFile,
    footer: ParquetFooter,
    schema: IcebergSchema,
    mapping: NameMapping,
) -> bool:
    """Whether a manifest may name the file itself."""
    if any(map(reader.comes_from_path, reader.config.partition_by)):
        return False
    fields = dict(_walk(footer.schema, ()))
    projection = reader.projection(footer.schema, base.name.instant, schema.arrow.names)
    columns = {stored: schema.columns[path] for path, stored in projection.file_paths().items()}
    return (
        _has_standard_layout(footer, fields)
        and _has_right_ids(fields, columns, schema, mapping)
        and all(_has_right_type(fields[path].type, column) for path, column in columns.items())
        and _has_plain_leaves(footer, fields)
        and not _bounds_hide_nan(reader, base, footer, fields)
    )


def _walk(
    fields: Iterable["pa.Field[Any]"], parent: ColumnPath
) -> Iterator[tuple[ColumnPath, "pa.Field[Any]"]]:
    for field in fields:
        yield (*parent, field.name), field
        yield from _walk(child_fields(field.type), (*parent, field.name))


def _has_standard_layout(footer: ParquetFooter, fields: _Fields) -> bool:
    """Lists of two levels, which old writers made, are nulls to DuckDB."""
    stored_paths: dict[ColumnPath, str] = {(): ""}
    leaves = []
    for path, field in fields.items():
        stored, kind = f"{stored_paths[path[:-1]]}.{field.name}", node_kind(field.type)
        stored_paths[path] = stored + _REPEATED_GROUPS.get(kind, "")
        if kind is NodeKind.LEAF:
            leaves.append(stored[1:])
    metadata = footer.metadata
    return leaves == [metadata.schema.column(n).path for n in range(metadata.num_columns)]


def _has_right_ids(
    fields: _Fields,
    columns: dict[ColumnPath, SchemaNode],
    schema: IcebergSchema,
    mapping: NameMapping,
) -> bool:
    """Whether readers take each field for the column that we take it for, and for no other."""
    if any(map(field_id_of, fields.values())):
        # Given a field that the table has dropped, Daft reads the wrong bytes for those after it.
        return all(
            path in columns and field_id_of(field) == columns[path].id
            for path, field in fields.items()
        )
    # ClickHouse goes by the names in the schema, and the others by the mapping. Daft refuses.
    if any(schema.columns.get(path) is not columns.get(path) for path in fields):
        return False
    in_use = {column.id for column in schema.columns.values()}
    dropped = (mapping.ids.get(path) for path in fields if path not in columns)
    return all(id and id not in in_use for id in dropped) and all(
        mapping.ids.get(path) == column.id for path, column in columns.items()
    )


def _has_right_type(stored: pa.DataType, column: SchemaNode) -> bool:
    if column.kind is not NodeKind.LEAF:
        return node_kind(stored) is column.kind
    return is_promotable(stored, column.type) and not is_mislabelled(stored, column)


def _has_plain_leaves(footer: ParquetFooter, fields: _Fields) -> bool:
    """Whether no leaf is stored in a way that its Arrow type hides, or has values that we replace.

    Those are other systems' codes for infinity, which lie outside the years 1 to 9999.
    """
    leaves = (field.type for field in fields.values() if node_kind(field.type) is NodeKind.LEAF)
    for number, kind in enumerate(leaves):
        physical = footer.metadata.schema.column(number).physical_type
        if physical == "INT96" or (physical == "BYTE_ARRAY" and pa.types.is_decimal(kind)):
            return False
        if is_date_or_timestamp(kind):
            found, (first, last) = read_statistics(footer.metadata, number, kind), tick_range(kind)
            if not found or not all(first <= int(bound) <= last for bound in found.bounds):
                return False
    return True


def _bounds_hide_nan(
    reader: SnapshotReader, base: BaseFile, footer: ParquetFooter, fields: _Fields
) -> bool:
    """Whether a float is NaN although its bounds are numbers, by which readers would skip it."""
    if stated := (footer.metadata.metadata or {}).get(HAS_NAN.encode()):
        return stated == b"true"
    if footer.metadata.created_by.startswith("parquet-mr"):  # its bounds show NaN
        return False
    columns = sorted({path[0] for path, one in fields.items() if pa.types.is_floating(one.type)})
    chunks = reader.chunks(base) if columns else []
    read = partial(reader.decoder.read_chunk, base, columns=columns, batch_bytes=reader.batch_bytes)
    return any(has_nan(rows) for chunk in chunks for rows in read(chunk))
