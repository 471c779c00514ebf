"""The messages of a DoPut, checked."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import pyarrow as pa
from pyarrow import flight

from hudi_flight.protocol.schemas import check_names
from hudi_flight_engine.errors import InvalidRequestError, TooLargeError
from hudi_flight_server.calls import Call
from hudi_flight_server.uploads.batch_sizes import repeated_bytes, repeating_columns


class Message(NamedTuple):
    rows: pa.Table | None
    metadata: bytes


class Messages:
    """For the call's own thread only: Arrow aborts the process if a read outlives the call."""

    def __init__(self, reader: flight.MetadataRecordBatchReader, call: Call) -> None:
        self._reader = reader
        self._call = call
        self._repeating: list[int] | None = None

    def next(self) -> Message | None:
        """None once the client has closed its side."""
        with _well_formed(), suppress(StopIteration):
            chunk = self._reader.read_chunk()
            metadata = chunk.app_metadata.to_pybytes() if chunk.app_metadata else b""
            self._check_size("app metadata", len(metadata), "max_request_size")
            if (batch := chunk.data) is None:
                return Message(None, metadata)
            self._check(batch)
            self._call.count("received", batch)
            return Message(pa.Table.from_batches([batch]), metadata)
        if self._call.context.is_cancelled():
            raise InvalidRequestError("the upload was cancelled")
        return None

    def schema(self) -> pa.Schema:
        """Ask after the first rows, or at the end."""
        schema = pa.schema([])
        with _well_formed():
            with suppress(OSError):  # some clients send no schema when they have no rows
                schema = self._reader.schema
            self._call.catalog.runtime.limits.check_schema(schema)
            check_names(schema)
        return schema

    def _check(self, batch: pa.RecordBatch) -> None:
        if self._repeating is None:
            self._repeating = repeating_columns(self.schema())
        # A column of nulls has no buffers, so rows count as a byte each at least.
        size = max(batch.get_total_buffer_size(), batch.num_rows)
        self._check_size("batch", size, "max_batch_size")
        batch.validate(full=True)  # only that finds bad UTF-8, offsets and dictionary indices
        decoded = sum(repeated_bytes(batch.column(number)) for number in self._repeating)
        self._check_size("decoded batch", decoded, "max_batch_size")

    def _check_size(self, what: str, size: int, setting: str) -> None:
        if size > (most := getattr(self._call.catalog.settings, setting)):
            flag = setting.replace("_", "-")
            raise TooLargeError(
                f"the {what} has {size:,} bytes, over the server's --{flag} of {most:,}"
            )


@contextmanager
def _well_formed() -> Iterator[None]:
    try:
        yield
    except MemoryError:  # Arrow's is an `ArrowException` too
        raise
    except (pa.ArrowException, flight.FlightError, OSError, UnicodeDecodeError) as error:
        raise InvalidRequestError(f"the upload is not valid Arrow data: {error}") from error
