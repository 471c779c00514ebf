"""The messages of one stretch of polling."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from hudi_flight_engine.arrow.arrays import group_positions

_COLUMNS: dict[str, pa.DataType] = {
    "partition": pa.int32(),
    "offset": pa.int64(),
    "key": pa.large_binary(),
    "value": pa.large_binary(),
}
MESSAGES = pa.schema(_COLUMNS)

Offsets = Mapping[int, int]
"""By partition, the offset to read next."""


@dataclass(frozen=True)
class Window:
    messages: pa.RecordBatch
    """Those of one partition are in order."""
    ends: Offsets
    """May lie past the last message: transaction markers and compaction leave gaps."""


def offsets_after(messages: pa.RecordBatch) -> dict[int, int]:
    offsets = np.asarray(messages["offset"])
    groups = group_positions(np.asarray(messages["partition"]))
    return {partition: int(offsets[rows[-1]]) + 1 for partition, rows in groups}
