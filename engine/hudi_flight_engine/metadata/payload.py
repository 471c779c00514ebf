"""The records of the metadata table: their Avro schema, and how one record is encoded.

All partitions share one record type, which Hudi calls the metadata payload. It has a field for each
kind of partition. We fill few of them, but Spark's writes fail on a table whose schema lacks the
others.

An HFile stores a record as an *entry*: the key, and a value that is bare Avro.
"""

from __future__ import annotations

import io
import json
from functools import lru_cache
from typing import Any

import fastavro
import pyarrow as pa
from fastavro.schema import to_parsing_canonical_form
from fastavro.types import Schema

from hudi_flight_engine.errors import as_corrupt
from hudi_flight_engine.format.timeline_records import Record
from hudi_flight_engine.schema.avro import compact_json
from hudi_flight_engine.schema.columns import META_COLUMNS

AVRO_NAMESPACE = "org.apache.hudi.avro.model"
"""The namespace of the payload's record types."""

# Spark may be set to consult a base file's Bloom filter, so there must be one.
BASE_META_BLOCKS = {"bloomFilter": b"/////wAAAAEBAAAACP8="}
"""What a base file holds beside its entries: a Bloom filter that says "maybe" to every key."""

EncodedRecords = dict[str, bytes | None]
"""Encoded payloads by key. None deletes the key."""

_STRING = {"type": "string", "avro.java.string": "String"}
_BOOLEAN_FIELD: Record = {"type": "boolean"}


def encode_payload(record: Record, schema: str) -> bytes:
    """Encode a record as the value of an entry.

    The key is left blank, since the HFile holds it. Give a branch of a union as a pair of its name
    and its value.
    """
    output = io.BytesIO()
    blank = {"key": "", "filesystemMetadata": None}
    fastavro.schemaless_writer(output, parse_payload_schema(schema), blank | record)
    return output.getvalue()


def decode_payload(value: bytes, schema: str) -> Record:
    """Decode the value of an entry. A branch of a union comes as a pair of name and value."""
    # fastavro has no error type of its own for damage.
    with as_corrupt("an index of the metadata table holds a damaged record", Exception):
        record: Any = fastavro.schemaless_reader(
            io.BytesIO(value),
            parse_payload_schema(schema),
            return_record_name=True,
            return_record_name_override=True,
        )
    return dict(record)


@lru_cache(maxsize=16)
def parse_payload_schema(schema: str) -> Schema:
    """Parse a schema without its logical types, so that bounds pass through unconverted."""

    def plain(node: Record) -> Record:
        return {name: value for name, value in node.items() if name != "logicalType"}

    return fastavro.parse_schema(json.loads(schema, object_hook=plain))


@lru_cache(maxsize=16)
def binary_layout(schema: str) -> str:
    """Return a text that is equal for schemas that encode a record as the same bytes.

    Hudi's releases only ever added fields, so a later release's layout is the longer one.
    """
    return to_parsing_canonical_form(parse_payload_schema(schema))


def make_entries(keys: Any, values: Any) -> pa.Table:
    """Make a table of entries: the columns `key` and `value`. A null value deletes its key."""
    return pa.table({"key": keys.cast(pa.large_binary()), "value": values})


def base_file_info(schema: str, first_key: bytes, last_key: bytes) -> dict[str, bytes]:
    """Return the file info block that Hudi expects in a base file."""
    return {
        "schema": schema.encode(),
        "minRecordKey": first_key,
        "maxRecordKey": last_key,
        "bloomFilterTypeCode": b"SIMPLE",
    }


def new_payload_schema(table_version: int) -> str:
    """Return the schema for a new metadata table. An existing one keeps that of its base file."""
    file_info = _record("HoodieMetadataFileInfo", size=_required("long"), isDeleted=_BOOLEAN_FIELD)
    bloom_filter = _record(
        "HoodieMetadataBloomFilter",
        type=_required(_STRING),
        timestamp=_required(_STRING),
        bloomFilter=_required("bytes"),
        isDeleted=_BOOLEAN_FIELD,
    )
    fields = {name: _optional("string") for name in META_COLUMNS} | {
        "key": _required(_STRING),
        "type": _required("int"),
        "filesystemMetadata": _required(
            ["null", {"type": "map", "values": file_info, "avro.java.string": "String"}]
        ),
        "BloomFilterMetadata": _optional(bloom_filter),
        "ColumnStatsMetadata": _optional(_column_stats(table_version)),
        "recordIndexMetadata": _optional(_record_location(table_version)),
    }
    if table_version >= 8:
        secondary = _record("HoodieSecondaryIndexInfo", isDeleted=_BOOLEAN_FIELD)
        fields["SecondaryIndexMetadata"] = _optional(secondary)
    schema = _record("HoodieMetadataRecord", **fields)
    return compact_json(schema | {"namespace": AVRO_NAMESPACE})


@lru_cache(maxsize=8)
def without_meta_fields(schema: str) -> str:
    """Return the schema as commit metadata holds it, without Hudi's meta columns."""
    parsed = json.loads(schema)
    fields = [field for field in parsed["fields"] if field["name"] not in META_COLUMNS]
    return compact_json(parsed | {"fields": fields})


def _column_stats(table_version: int) -> Record:
    bounds = _bound_types(table_version)
    fields = {
        "fileName": _optional(_STRING),
        "columnName": _optional(_STRING),
        "minValue": _optional(*bounds),
        "maxValue": _optional(*(bound["name"] for bound in bounds)),
        "valueCount": _optional("long"),
        "nullCount": _optional("long"),
        "totalSize": _optional("long"),
        "totalUncompressedSize": _optional("long"),
        "isDeleted": _BOOLEAN_FIELD,
    }
    if table_version >= 8:
        fields["isTightBound"] = {"type": "boolean", "default": False}
    if table_version >= 9:
        value_type = _record(
            "HoodieValueTypeInfo", typeOrdinal=_required("int"), additionalInfo=_optional(_STRING)
        )
        fields["valueType"] = _optional(value_type)
    return _record("HoodieMetadataColumnStats", **fields)


def _bound_types(table_version: int) -> list[Record]:
    """Return the wrapper records that can hold a minimum or maximum, in the union's order."""
    types: dict[str, Any] = {
        "Boolean": "boolean",
        "Int": "int",
        "Long": "long",
        "Float": "float",
        "Double": "double",
        "Bytes": "bytes",
        "String": _STRING,
        "Date": "int",
        "Decimal": {"type": "bytes", "logicalType": "decimal", "precision": 30, "scale": 15},
        "TimeMicros": {"type": "long", "logicalType": "time-micros"},
        "TimestampMicros": "long",
    }
    if table_version >= 8:
        types["LocalDate"] = "int"
    wrappers = [
        _record(f"{name}Wrapper", value=_required(avro_type)) for name, avro_type in types.items()
    ]
    if table_version >= 9:
        array = {"type": "array", "items": ["null", *(wrapper["name"] for wrapper in wrappers)]}
        wrappers.append(_record("ArrayWrapper", wrappedValues=_optional(array)))
    return wrappers


def _record_location(table_version: int) -> Record:
    fields = {
        "partitionName": _optional(_STRING),
        "fileIdHighBits": _optional("long"),
        "fileIdLowBits": _optional("long"),
        "fileIndex": _optional("int"),
        "fileId": _optional(_STRING),
        "instantTime": _optional("long"),
        "fileIdEncoding": {"type": "int", "default": 0},
    }
    if table_version >= 8:
        fields["position"] = _optional("long")
    return _record("HoodieRecordIndexInfo", **fields)


def _record(name: str, /, **fields: Record) -> Record:
    named = [{"name": field, **rest} for field, rest in fields.items()]
    return {"type": "record", "name": name, "fields": named}


def _required(avro_type: Any) -> Record:
    return {"type": avro_type}


def _optional(*types: Any) -> Record:
    return {"type": ["null", *types], "default": None}
