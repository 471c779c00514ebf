"""Iceberg's manifests, which list content files, and the manifest list of a snapshot.

Snapshots share the manifests of the slices that did not change between them. That works since a
manifest names no snapshot, and since every file has the same sequence number: a position delete
applies to data files of its own number.
"""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import fastavro
import pyarrow as pa

from hudi_flight_engine.iceberg.content_files import Content, ContentFile, encode_bound
from hudi_flight_engine.iceberg.derived_files import DerivedFolder, digest
from hudi_flight_engine.iceberg.schema import (
    FIRST_PARTITION_FIELD_ID,
    PARTITIONED,
    UNPARTITIONED,
    IcebergSchema,
    Json,
)
from hudi_flight_engine.iceberg.slices import SliceContent
from hudi_flight_engine.schema.avro import compact_json
from hudi_flight_engine.schema.columns import SchemaNode
from hudi_flight_engine.timeline.file_system_view import FileGroupId

_SEQUENCE_NUMBER = 1
_ADDED = 1
_SLICES_PER_MANIFEST = 64
_PARTITION_TYPES: dict[pa.DataType, object] = {
    pa.string(): "string",
    pa.int32(): "int",
    pa.int64(): "long",
    pa.date32(): {"type": "int", "logicalType": "date"},
}


@dataclass(frozen=True)
class Manifest:
    """A stored manifest. Its files have one kind of content, and one partition spec."""

    size: int
    files: Sequence[ContentFile]
    spec_id: int
    summaries: Sequence[Json]
    """The range of each partition column, by which a reader can skip the manifest."""


def write_manifests(
    folder: DerivedFolder,
    schema: IcebergSchema,
    slices: Mapping[FileGroupId, SliceContent],
    known: Mapping[str, Manifest],
) -> dict[str, Manifest]:
    """List the slices' files in manifests, by name. Those that are `known` are stored already."""
    manifests = {}
    for files in _group_files(slices):
        name = f"manifest-{digest(schema.id, [(file.uri, file.size) for file in files])}.avro"
        manifests[name] = known.get(name) or _write_manifest(folder, name, schema, files)
    return manifests


def write_manifest_list(
    folder: DerivedFolder, snapshot_id: int, manifests: Mapping[str, Manifest]
) -> str:
    """Store the manifest list of a snapshot, and return its name."""
    records = (
        {
            "manifest_path": folder.uri(name),
            "manifest_length": manifest.size,
            "partition_spec_id": manifest.spec_id,
            "content": manifest.files[0].content.value,
            "sequence_number": _SEQUENCE_NUMBER,
            "min_sequence_number": _SEQUENCE_NUMBER,
            "added_snapshot_id": snapshot_id,
            "added_files_count": len(manifest.files),
            "existing_files_count": 0,
            "deleted_files_count": 0,
            "added_rows_count": sum(file.num_rows for file in manifest.files),
            "existing_rows_count": 0,
            "deleted_rows_count": 0,
            "partitions": manifest.summaries,
        }
        for name, manifest in manifests.items()
    )
    name = (
        f"snap-{snapshot_id}-{digest([(name, one.size) for name, one in manifests.items()])}.avro"
    )
    header = {"snapshot-id": str(snapshot_id)}
    folder.ensure(name, partial(_encode_avro, _manifest_list_schema(), records, header))
    return name


def _group_files(slices: Mapping[FileGroupId, SliceContent]) -> Iterator[list[ContentFile]]:
    """Divide the files among manifests, in the order of their partitions.

    A hash says after which slices a manifest ends, so a new slice changes only its own.
    """
    groups: dict[tuple[Content, bool], list[ContentFile]] = {}
    for group, content in slices.items():
        for file in content.files.values():
            groups.setdefault((file.content, bool(file.partition)), []).append(file)
        if int(digest(group), 16) % _SLICES_PER_MANIFEST == 0:
            yield from groups.values()
            groups = {}
    yield from groups.values()


def _write_manifest(
    folder: DerivedFolder, name: str, schema: IcebergSchema, files: Sequence[ContentFile]
) -> Manifest:
    spec_id = PARTITIONED if files[0].partition else UNPARTITIONED
    columns = schema.partition_columns if files[0].partition else ()
    header = {
        "schema": compact_json(schema.json),
        "schema-id": str(schema.id),
        "partition-spec": compact_json(schema.spec_fields(spec_id)),
        "partition-spec-id": str(spec_id),
        "content": files[0].content.name.lower(),
    }
    entries = (_build_entry(file, columns) for file in files)
    size = folder.ensure(name, partial(_encode_avro, _manifest_schema(columns), entries, header))
    summaries = [_summarize(files, number, column) for number, column in enumerate(columns)]
    return Manifest(size, files, spec_id, summaries)


def _build_entry(file: ContentFile, partition_columns: Sequence[SchemaNode]) -> Json:
    def pairs(by_id: Mapping[int, object]) -> tuple[str, list[Json]]:
        """Name the union's branch, or fastavro would check every pair to find it."""
        return "array", [{"key": id, "value": value} for id, value in by_id.items()]

    values = (one.decode() if isinstance(one, bytes) else one for one in file.partition)
    described = {
        "content": file.content.value,
        "file_path": file.uri,
        "file_format": "PARQUET",
        "partition": dict(zip((one.name for one in partition_columns), values, strict=True)),
        "record_count": file.num_rows,
        "file_size_in_bytes": file.size,
        "value_counts": pairs(dict.fromkeys(file.null_counts, file.num_rows)),
        "null_value_counts": pairs(file.null_counts),
        "lower_bounds": pairs(file.lower_bounds),
        "upper_bounds": pairs(file.upper_bounds),
        "referenced_data_file": file.data_file,
    }
    numbers = {"sequence_number": _SEQUENCE_NUMBER, "file_sequence_number": _SEQUENCE_NUMBER}
    return {"status": _ADDED, **numbers, "data_file": described}


def _summarize(files: Sequence[ContentFile], number: int, column: SchemaNode) -> Json:
    values = {file.partition[number] for file in files}
    present = sorted(value for value in values if value is not None)
    return {
        "contains_null": None in values,
        "contains_nan": False,
        "lower_bound": encode_bound(present[0], column.type) if present else None,
        "upper_bound": encode_bound(present[-1], column.type) if present else None,
    }


def _encode_avro(schema: Any, records: Iterable[Json], header: Mapping[str, str]) -> bytes:
    output = io.BytesIO()
    fastavro.writer(output, schema, records, "deflate", metadata={**header, "format-version": "2"})
    return output.getvalue()


# The Avro schemas. Readers find their fields by the ids, which Iceberg's specification gives.


@lru_cache(maxsize=64)
def _manifest_schema(partition_columns: tuple[SchemaNode, ...]) -> Any:
    partition = [
        _optional(id, column.name, _PARTITION_TYPES[column.type])
        for id, column in enumerate(partition_columns, FIRST_PARTITION_FIELD_ID)
    ]
    data_file = _record(
        "r2",
        _required(134, "content", "int"),
        _required(100, "file_path", "string"),
        _required(101, "file_format", "string"),
        _required(102, "partition", _record("r102", *partition)),
        _required(103, "record_count", "long"),
        _required(104, "file_size_in_bytes", "long"),
        _optional(109, "value_counts", _map_by_field_id(119, "long")),
        _optional(110, "null_value_counts", _map_by_field_id(121, "long")),
        _optional(125, "lower_bounds", _map_by_field_id(126, "bytes")),
        _optional(128, "upper_bounds", _map_by_field_id(129, "bytes")),
        _optional(143, "referenced_data_file", "string"),
    )
    entry = _record(
        "manifest_entry",
        _required(0, "status", "int"),
        _optional(1, "snapshot_id", "long"),
        _optional(3, "sequence_number", "long"),
        _optional(4, "file_sequence_number", "long"),
        _required(2, "data_file", data_file),
    )
    return fastavro.parse_schema(entry)


@lru_cache(maxsize=1)
def _manifest_list_schema() -> Any:
    summary = _record(
        "r508",
        _required(509, "contains_null", "boolean"),
        _optional(518, "contains_nan", "boolean"),
        _optional(510, "lower_bound", "bytes"),
        _optional(511, "upper_bound", "bytes"),
    )
    manifest = _record(
        "manifest_file",
        _required(500, "manifest_path", "string"),
        _required(501, "manifest_length", "long"),
        _required(502, "partition_spec_id", "int"),
        _required(517, "content", "int"),
        _required(515, "sequence_number", "long"),
        _required(516, "min_sequence_number", "long"),
        _required(503, "added_snapshot_id", "long"),
        _required(504, "added_files_count", "int"),
        _required(505, "existing_files_count", "int"),
        _required(506, "deleted_files_count", "int"),
        _required(512, "added_rows_count", "long"),
        _required(513, "existing_rows_count", "long"),
        _required(514, "deleted_rows_count", "long"),
        _optional(507, "partitions", {"type": "array", "items": summary, "element-id": 508}),
    )
    return fastavro.parse_schema(manifest)


def _record(name: str, *fields: Json) -> Json:
    return {"type": "record", "name": name, "fields": list(fields)}


def _required(id: int, name: str, kind: object) -> Json:
    return {"name": name, "type": kind, "field-id": id}


def _optional(id: int, name: str, kind: object) -> Json:
    return _required(id, name, ["null", kind]) | {"default": None}


def _map_by_field_id(key_id: int, value_type: str) -> Json:
    fields = _required(key_id, "key", "int"), _required(key_id + 1, "value", value_type)
    items = _record(f"k{key_id}_v{key_id + 1}", *fields)
    return {"type": "array", "logicalType": "map", "items": items}
