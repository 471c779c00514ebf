"""Uploads."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import flight

from hudi_flight.protocol.ipc import check_utf8_names
from hudi_flight.protocol.requests import PutMetadata
from hudi_flight_engine.errors import InvalidRequestError, TooLargeError
from hudi_flight_engine.runtime.memory import MemoryBudget
from hudi_flight_engine.runtime.spool import Spool
from hudi_flight_engine.schema.columns import is_text
from hudi_flight_server.core.watchdog import Watchdog
from hudi_flight_server.flight.middleware import Call
from hudi_flight_server.process import release_free_memory


def repeating_columns(schema: pa.Schema) -> list[int]:
    """Those in which one stored value may stand for many."""
    return [number for number, kind in enumerate(schema.types) if _may_repeat(kind)]


def repeated_bytes(array: Any) -> int:
    """Of the dictionaries and views in a valid array, with each value as often as it is used."""
    kind = array.type
    if pa.types.is_dictionary(kind):
        lengths = _lengths(array.dictionary)
        return int(pc.sum(lengths.take(array.indices)).as_py() or 0)
    if _is_view(kind):
        return int(pc.sum(_lengths(array)).as_py() or 0)
    if pa.types.is_struct(kind):
        return sum(repeated_bytes(array.field(index)) for index in range(kind.num_fields))
    return repeated_bytes(array.values) if kind.num_fields == 1 else 0


def _lengths(values: Any) -> Any:
    kind, count = values.type, len(values)
    if _is_view(kind) and count:
        # A view is 16 bytes, and starts with the length. That of a null means nothing.
        views = np.frombuffer(values.buffers()[1], np.int32, 4 * count, 16 * values.offset)
        return pa.array(views[::4], mask=np.asarray(values.is_null()))
    if count and (is_text(kind) or kind in (pa.binary(), pa.large_binary())):
        return pc.binary_length(values)
    return pa.repeat(values.nbytes // max(count, 1), count)


def _may_repeat(kind: pa.DataType) -> bool:
    inner = (kind.field(index).type for index in range(kind.num_fields))
    return pa.types.is_dictionary(kind) or _is_view(kind) or any(map(_may_repeat, inner))


def _is_view(kind: pa.DataType) -> bool:
    return kind in (pa.string_view(), pa.binary_view())


class UploadMessage(NamedTuple):
    rows: pa.Table | None
    metadata: bytes


class Messages:
    """For the call's own thread only: Arrow aborts the process if a read outlives the call."""

    def __init__(self, reader: flight.MetadataRecordBatchReader, call: Call) -> None:
        self._reader = reader
        self._call = call
        self._repeating: list[int] | None = None

    def next(self) -> UploadMessage | None:
        """None once the client has closed its side."""
        with _well_formed(), suppress(StopIteration):
            chunk = self._reader.read_chunk()
            metadata = chunk.app_metadata.to_pybytes() if chunk.app_metadata else b""
            self._check_size("app metadata", len(metadata), "max_request_size")
            if (batch := chunk.data) is None:
                return UploadMessage(None, metadata)
            self._check(batch)
            self._call.count("received", batch)
            return UploadMessage(pa.Table.from_batches([batch]), metadata)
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
            check_utf8_names(schema)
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


# TODO fold into a docstring (uploads.upload):
# Receives the rows of a DoPut, and tells a finished upload from a broken one.
#
# A client that fails midway often closes its stream just as one that finished does, so a
# command has to state its end: by a count of rows, or by a last message.


_LARGE_BYTES = 64 << 20


class Upload:
    """Close it to let go of the rows."""

    def __init__(self, messages: Messages, memory: MemoryBudget, watchdog: Watchdog) -> None:
        self._messages = messages
        self._watchdog = watchdog
        self._rows = Spool(pa.schema([]), memory)

    def close(self) -> None:
        self._rows.close()
        if self._rows.nbytes > _LARGE_BYTES:
            release_free_memory()

    def until_close(self) -> Spool:
        """The rows of a generic tool, whose only sign of success is a clean close."""
        for _ in self._receive():
            pass
        return self._rows

    def until_end(self, expected_rows: int | None) -> Spool:
        """The rows of a command, once its stated end has come and the stream has closed."""
        ended = False
        for metadata in self._receive():
            if ended:
                raise _refusal('a message came after {"commit": true}')
            if expected_rows is not None and self._rows.num_rows > expected_rows:
                raise _refusal(f'"rows" is {expected_rows}, but more rows came')
            ended = bool(metadata) and _is_end(PutMetadata.decode(metadata))
        if expected_rows is None and not ended:
            raise _refusal(
                'the upload has no explicit end: give "rows" in the command, or send a last '
                'message with the app metadata {"commit": true}'
            )
        if expected_rows not in (None, self._rows.num_rows):
            raise _refusal(f'"rows" is {expected_rows}, but {self._rows.num_rows} rows came')
        return self._rows

    def _receive(self) -> Iterator[bytes]:
        """Keeps each message's rows, and yields its app metadata."""
        with _as_refusal():
            while True:
                with self._watchdog.waiting_for_client(self.close):
                    message = self._messages.next()
                if message is None:
                    break
                if message.rows is not None:
                    self._rows.add(message.rows)
                yield message.metadata
            self._rows.schema = self._messages.schema()


def _is_end(metadata: PutMetadata) -> bool:
    if metadata.sequence is not None or metadata.more:
        raise _refusal('"sequence" and "more" on a batch need "stream" in the command')
    return metadata.commit


@contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        raise _refusal(str(error)) from error


def _refusal(reason: str) -> InvalidRequestError:
    return InvalidRequestError(f"{reason}; nothing was committed")
