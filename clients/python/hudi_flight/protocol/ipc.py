"""Arrow data on the wire: batches that fit in a gRPC message, and schemas inside JSON."""

import base64
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import pyarrow as pa

from hudi_flight.errors import InvalidRequestError

# Go and Node receive at most 4 MiB. The margin is for Flight's framing and for compression
# that does not pay.
_MAX_MESSAGE_BYTES = 2 * 1024 * 1024 - 64 * 1024
_TARGET_BYTES = _MAX_MESSAGE_BYTES * 9 // 10
_PLAN = b"hudi.plan"
_VIEW_TESTS = (
    pa.types.is_string_view,
    pa.types.is_binary_view,
    pa.types.is_list_view,
    pa.types.is_large_list_view,
)


def split_batch(batch: pa.RecordBatch, max_rows: int | None = None) -> Iterator[pa.RecordBatch]:
    """Yield non-empty slices of a batch, each under 2 MiB unless a single row is larger."""
    for piece in _slice_by_rows(batch, max_rows or batch.num_rows or 1):
        yield from _split_by_bytes(piece)


def _split_by_bytes(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    size = pa.ipc.get_record_batch_size(batch)
    if size <= _MAX_MESSAGE_BYTES or batch.num_rows == 1 or _is_mostly_view_data(batch):
        yield batch
        return
    count = -(-size // _TARGET_BYTES)
    for piece in _slice_by_rows(batch, -(-batch.num_rows // count)):
        yield from _split_by_bytes(piece)  # rows differ in size, so a piece may still be too large


def _is_mostly_view_data(batch: pa.RecordBatch) -> bool:
    """Whether slicing would not help: a view array sends all its text with every slice."""
    if not (columns := [n for n, kind in enumerate(batch.schema.types) if _has_views(kind)]):
        return False
    views = batch.select(columns)
    ends = views.slice(0, 1), views.slice(batch.num_rows - 1)
    return min(map(pa.ipc.get_record_batch_size, ends)) > _TARGET_BYTES // 2


def _has_views(kind: pa.DataType) -> bool:
    if any(is_view(kind) for is_view in _VIEW_TESTS):
        return True
    return any(_has_views(kind.field(n).type) for n in range(kind.num_fields))


def _slice_by_rows(batch: pa.RecordBatch, rows: int) -> Iterator[pa.RecordBatch]:
    return (batch.slice(offset, rows) for offset in range(0, batch.num_rows, rows))


def empty_batch(schema: pa.Schema) -> pa.RecordBatch:
    """Make a batch with no rows. `from_pylist` and `empty_table` fail for a union column."""
    kinds: list[Any] = schema.types
    return pa.RecordBatch.from_arrays([pa.nulls(0, kind) for kind in kinds], schema=schema)


def copy_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Copy a batch into one aligned buffer, as a wire would: with its dictionaries and views."""

    def write_to(sink: pa.NativeFile) -> None:
        with pa.ipc.new_stream(sink, batch.schema) as writer:
            writer.write_batch(batch)

    counter = pa.MockOutputStream()
    write_to(counter)
    copy = pa.allocate_buffer(counter.size())
    write_to(pa.FixedSizeBufferWriter(copy))
    return pa.ipc.open_stream(copy).read_next_batch()


@contextmanager
def refusing_invalid_rows() -> Iterator[None]:
    """Refuse rows that Arrow cannot write out, such as those that nest too deeply."""
    try:
        yield
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, OSError) as error:
        raise InvalidRequestError(f"the upload is not valid Arrow data: {error}") from error


def encode_schema(schema: pa.Schema) -> str:
    """Encode a schema for a JSON message, as base64 of its IPC form."""
    return base64.b64encode(schema.serialize().to_pybytes()).decode()


def decode_schema(text: str) -> pa.Schema:
    try:
        schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text, validate=True)))
    except (ValueError, OSError, pa.ArrowException) as error:
        raise InvalidRequestError(f"the schema is not base64 of Arrow IPC: {error}") from None
    check_utf8_names(schema)
    return schema


def check_utf8_names(fields: "Iterable[pa.Field[Any]]") -> None:
    """Refuse a field name that is not UTF-8, which Arrow's own validation lets through."""
    for field in fields:
        try:
            _ = field.name
        except UnicodeDecodeError as error:
            raise InvalidRequestError(f"the column name {error.object!r} is not UTF-8") from None
        check_utf8_names(field.type.field(index) for index in range(field.type.num_fields))


def read_checkpoint(schema: pa.Schema) -> str:
    """Return the checkpoint that the server puts in the metadata of a read's schema."""
    return (schema.metadata or {})[b"hudi.checkpoint"].decode()


class ReadPlan(NamedTuple):
    """The answer to a read with `plan`, which travels in the metadata of its schema."""

    parts: list[str]
    """The `part` of each ticket that reads the pinned snapshot."""
    has_rows: bool
    """Whether all the rows follow in the same call. If not, none do."""


def add_plan(schema: pa.Schema, plan: ReadPlan) -> pa.Schema:
    return schema.with_metadata({**(schema.metadata or {}), _PLAN: json.dumps(plan._asdict())})


def remove_plan(rows: pa.Table) -> tuple[pa.Table, ReadPlan]:
    metadata = rows.schema.metadata or {}
    plan = json.loads(metadata.pop(_PLAN))
    # `replace_schema_metadata` would lose the count of rows that have no columns.
    rows = pa.Table.from_batches(rows.to_batches(), rows.schema.with_metadata(metadata))
    return rows, ReadPlan(plan["parts"], plan["has_rows"])
