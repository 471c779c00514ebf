"""The records of `record_index`: the partition and file id of a key."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.binary import binary_from_lengths
from hudi_flight_engine.format.avro_fields import Fields, get_field

PARTITION, FILE_ID = "partition", "file_id"

_RECORD = "recordIndexMetadata"
_HEX = np.frombuffer(b"0123456789abcdef", np.uint8)
_DASHES = [8, 12, 16, 20]
_AS_UUID = 0


def locations(fields: Fields, count: int) -> pa.Table:
    def field(name: str, kind: pa.DataType) -> Any:
        return get_field(fields, f"{_RECORD}.{name}", kind, count)

    high, low, index = (
        field(name, pa.int64()).fill_null(-1)
        for name in ("fileIdHighBits", "fileIdLowBits", "fileIndex")
    )
    suffixes = pc.if_else(pc.less(index, pa.scalar(0)), None, index.cast(pa.string()))
    parts: Any = _uuids(high, low), suffixes, "-"
    spelled = pc.binary_join_element_wise(*parts, null_handling="skip")
    is_uuid = pc.equal(field("fileIdEncoding", pa.int64()), pa.scalar(_AS_UUID))
    file_ids = pc.if_else(is_uuid, spelled, field("fileId", pa.string()))
    partitions = field("partitionName", pa.string())
    if file_ids.null_count or partitions.null_count:
        raise ValueError("a record that names no file group")
    return pa.table({PARTITION: partitions, FILE_ID: file_ids})


def _uuids(high: Any, low: Any) -> Any:
    data = np.column_stack([high, low]).astype(">i8").view(np.uint8)
    digits = _HEX[np.stack([data >> 4, data & 15], axis=2).reshape(-1, 32)]
    text = np.insert(digits, _DASHES, ord("-"), axis=1)
    return binary_from_lengths(text.ravel(), np.full(len(text), text.shape[1])).cast(pa.string())
