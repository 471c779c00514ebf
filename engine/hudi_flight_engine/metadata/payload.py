"""The records of the metadata table: their Avro schema, and how one is encoded."""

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
from hudi_flight_engine.schema.columns import META_COLUMNS

# TODO fold into a docstring (metadata.schema):
# The Avro schema of the metadata table's records.
#
# We fill few of its fields, but Spark's writes fail on a table whose schema lacks the others.


_STRING = {"type": "string", "avro.java.string": "String"}
_FLAG: Record = {"type": "boolean"}


def new_payload_schema(table_version: int) -> str:
    """For a new metadata table. One that exists keeps the schema of its own base file."""
    file_info = _record("HoodieMetadataFileInfo", size=_always("long"), isDeleted=_FLAG)
    bloom_filter = _record(
        "HoodieMetadataBloomFilter",
        type=_always(_STRING),
        timestamp=_always(_STRING),
        bloomFilter=_always("bytes"),
        isDeleted=_FLAG,
    )
    fields = {name: _optional("string") for name in META_COLUMNS} | {
        "key": _always(_STRING),
        "type": _always("int"),
        "filesystemMetadata": _always(
            ["null", {"type": "map", "values": file_info, "avro.java.string": "String"}]
        ),
        "BloomFilterMetadata": _optional(bloom_filter),
        "ColumnStatsMetadata": _optional(_column_stats(table_version)),
        "recordIndexMetadata": _optional(_record_location(table_version)),
    }
    if table_version >= 8:
        secondary = _record("HoodieSecondaryIndexInfo", isDeleted=_FLAG)
        fields["SecondaryIndexMetadata"] = _optional(secondary)
    schema = _record("HoodieMetadataRecord", **fields)
    return _text(schema | {"namespace": "org.apache.hudi.avro.model"})


@lru_cache(maxsize=8)
def without_meta_fields(schema: str) -> str:
    """The form that commit metadata holds."""
    parsed = json.loads(schema)
    fields = [field for field in parsed["fields"] if field["name"] not in META_COLUMNS]
    return _text(parsed | {"fields": fields})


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
        "isDeleted": _FLAG,
    }
    if table_version >= 8:
        fields["isTightBound"] = {"type": "boolean", "default": False}
    if table_version >= 9:
        value_type = _record(
            "HoodieValueTypeInfo", typeOrdinal=_always("int"), additionalInfo=_optional(_STRING)
        )
        fields["valueType"] = _optional(value_type)
    return _record("HoodieMetadataColumnStats", **fields)


def _bound_types(table_version: int) -> list[Record]:
    """What a column's minimum or maximum may be, in the order of the union."""
    kinds: dict[str, Any] = {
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
        kinds["LocalDate"] = "int"
    wrappers = [_record(f"{name}Wrapper", value=_always(kind)) for name, kind in kinds.items()]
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


def _always(kind: Any) -> Record:
    return {"type": kind}


def _optional(*kinds: Any) -> Record:
    return {"type": ["null", *kinds], "default": None}


def _text(schema: Record) -> str:
    return json.dumps(schema, separators=(",", ":"))


AVRO_NAMESPACE = "org.apache.hudi.avro.model"


def encode_payload(record: Record, schema: str) -> bytes:
    """The key is left to the HFile. A branch of a union is given as its name and its value."""
    output = io.BytesIO()
    blank = {"key": "", "filesystemMetadata": None}
    fastavro.schemaless_writer(output, _parsed(schema), blank | record)
    return output.getvalue()


def decode_payload(value: bytes, schema: str) -> Record:
    # fastavro has no error type of its own for damage.
    with as_corrupt("an index of the metadata table holds a damaged record", Exception):
        record: Any = fastavro.schemaless_reader(
            io.BytesIO(value),
            _parsed(schema),
            return_record_name=True,
            return_record_name_override=True,
        )
    return dict(record)


@lru_cache(maxsize=16)
def binary_layout(schema: str) -> str:
    """Equal for schemas that give a record the same bytes. Later releases' are longer."""
    return to_parsing_canonical_form(_parsed(schema))


@lru_cache(maxsize=16)
def _parsed(schema: str) -> Schema:
    """Without logical types, so that bounds pass through unconverted."""

    def plain(node: Record) -> Record:
        return {name: value for name, value in node.items() if name != "logicalType"}

    return fastavro.parse_schema(json.loads(schema, object_hook=plain))


# Spark may be set to consult a base file's Bloom filter. This one says "maybe" to every key.
BASE_META_BLOCKS = {"bloomFilter": b"/////wAAAAEBAAAACP8="}


def base_file_info(schema: str, first_key: bytes, last_key: bytes) -> dict[str, bytes]:
    return {
        "schema": schema.encode(),
        "minRecordKey": first_key,
        "maxRecordKey": last_key,
        "bloomFilterTypeCode": b"SIMPLE",
    }


def make_entries(keys: Any, values: Any) -> pa.Table:
    return pa.table({"key": keys.cast(pa.large_binary()), "value": values})


EncodedRecords = dict[str, bytes | None]
"""By key. None removes it."""
