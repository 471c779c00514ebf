"""Passing batches between a program and its server, which share their memory."""

from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from hudi_flight.protocol.ipc import copy_batch


def share_batch(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Return a read-only view of a batch, so that nothing done with it changes a later read."""
    if not batch.schema.equals(schema):
        raise TypeError(f"a batch has the columns {batch.schema}, and its result {schema}")
    exported: Any = _ExportedBatch(trim_buffers(batch), schema)
    return pa.record_batch(exported)


def trim_buffers(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Copy a batch that is a small part of its buffers, which it would keep alive and count as."""
    is_small_part = 2 * pa.ipc.get_record_batch_size(batch) < batch.get_total_buffer_size()
    return copy_batch(batch) if is_small_part else batch


@dataclass
class _ExportedBatch:
    """A batch behind Arrow's C data interface, whose buffers are read-only once imported."""

    batch: Any
    schema: Any

    def __arrow_c_array__(self, requested_schema: object = None) -> tuple[object, object]:
        return self.schema.__arrow_c_schema__(), self.batch.__arrow_c_array__()[1]
