"""Single records of the metadata table's indexes, as the bare Avro that an HFile holds."""

import io
import json
import re
import uuid
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

import fastavro
from fastavro.schema import to_parsing_canonical_form
from fastavro.types import Schema

from hudi_flight_engine.errors import as_corrupt
from hudi_flight_engine.format.timeline_records import Record

NAMESPACE = "org.apache.hudi.avro.model"

_LOCATION_TYPE = 5
_USUAL_FILE_ID = re.compile(r"([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})(?:-(0|[1-9]\d{0,8}))?")


def encode_value(record: Record, schema: str) -> bytes:
    """The key is left to the HFile. A branch of a union is given as its name and its value."""
    output = io.BytesIO()
    blank = {"key": "", "filesystemMetadata": None}
    fastavro.schemaless_writer(output, _parsed(schema), blank | record)
    return output.getvalue()


def decode_value(value: bytes, schema: str) -> Record:
    # fastavro has no error type of its own for damage.
    with as_corrupt("an index of the metadata table holds a damaged record", Exception):
        record: Any = fastavro.schemaless_reader(
            io.BytesIO(value),
            _parsed(schema),
            return_record_name=True,
            return_record_name_override=True,
        )
    return dict(record)


def encode_location(schema: str, partition: str, file_id: str, time: str, *, utc: bool) -> bytes:
    """What the record index says of every key that came to this file group at this time."""
    high, low, number, text = -1, -1, -1, file_id
    if usual := _USUAL_FILE_ID.fullmatch(file_id):
        bits = uuid.UUID(usual[1]).bytes
        high, low = (int.from_bytes(half, signed=True) for half in (bits[:8], bits[8:]))
        number, text = int(usual[2] or -1), ""
    location = {
        "partitionName": partition,
        "fileIdHighBits": high,
        "fileIdLowBits": low,
        "fileIndex": number,
        "fileId": text,
        "instantTime": _epoch_ms(time, utc),
        "fileIdEncoding": 0 if usual else 1,
    }
    return encode_value({"type": _LOCATION_TYPE, "recordIndexMetadata": location}, schema)


@lru_cache(maxsize=16)
def layout_of(schema: str) -> str:
    """Equal for schemas that give a record the same bytes. Later releases' are longer."""
    return to_parsing_canonical_form(_parsed(schema))


def _epoch_ms(time: str, utc: bool) -> int:
    moment = datetime.strptime(time[:17], "%Y%m%d%H%M%S%f")
    return round(moment.replace(tzinfo=UTC if utc else None).timestamp() * 1000)


@lru_cache(maxsize=16)
def _parsed(schema: str) -> Schema:
    """Without logical types, so that bounds pass through unconverted."""

    def plain(node: Record) -> Record:
        return {name: value for name, value in node.items() if name != "logicalType"}

    return fastavro.parse_schema(json.loads(schema, object_hook=plain))
