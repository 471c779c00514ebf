"""Uploads: receiving the rows that a client sends, and checking them before anything uses them.

A transport supplies an `UploadSource`. An `UploadReader` checks each of its messages, and an
`Upload` collects all of them for one write.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight.protocol.ipc import check_utf8_names
from hudi_flight.protocol.requests import PutMetadata
from hudi_flight_engine.errors import InvalidRequestError, TooLargeError
from hudi_flight_engine.spi import Spool
from hudi_flight_server.core.session import Session
from hudi_flight_server.process import release_free_memory

_LARGE_UPLOAD_BYTES = 64 << 20
_PREPARED_UPLOAD_BYTES = 8 << 20
"""Preparing less would gain nothing, and such a write may share a commit."""
_VIEW_TYPES = (pa.string_view(), pa.binary_view())
_VARIABLE_LENGTH_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


class UploadMessage(NamedTuple):
    """One message of an upload. Its metadata is empty, or a `PutMetadata` as JSON."""

    rows: pa.RecordBatch | None
    metadata: bytes = b""


class UploadSource(Protocol):
    """The messages of an upload as a transport delivers them, unchecked."""

    def read_message(self) -> UploadMessage | None:
        """Wait for the next message. Return None once the client has closed its side."""

    def read_schema(self) -> pa.Schema:
        """Return the schema of the rows, which is empty if the client sent none."""


class UploadReader:
    """Reads an upload's messages, and refuses any that is malformed or past the server's limits.

    Use it only on the request's own thread: Arrow aborts the process if a read outlives its call.
    """

    def __init__(self, session: Session, source: UploadSource) -> None:
        self._session = session
        self._source = source
        self._schema = pa.schema([])
        self._expanding_columns: list[int] | None = None
        """Those with dictionaries, views or unions, where one value sent may stand for many."""

    def next_message(self) -> UploadMessage | None:
        """Wait for the next message. Return None once the client has closed its side."""
        with _refusing_invalid_arrow():
            if (message := self._source.read_message()) is not None:
                self._check_size("app metadata", len(message.metadata), "max_request_size")
                if message.rows is not None:
                    self._check_batch(message.rows)
                    self._session.context.count("received", message.rows)
                return message
        if self._session.is_cancelled():
            raise InvalidRequestError("the upload was cancelled")
        return None

    def schema(self) -> pa.Schema:
        """Return the schema of the rows. Ask after the first rows have come, or at the end."""
        if not self._schema:
            with _refusing_invalid_arrow():
                schema = self._source.read_schema()
                self._session.runtime.limits.check_schema(schema)
                check_utf8_names(schema)
            self._schema = schema
        return self._schema

    def _check_batch(self, batch: pa.RecordBatch) -> None:
        if self._expanding_columns is None:
            types = enumerate(self.schema().types)
            self._expanding_columns = [index for index, type in types if _may_expand(type)]
        # A column of nulls has no buffers, so each row counts as a byte at least.
        size = max(batch.get_total_buffer_size(), batch.num_rows)
        self._check_size("batch", size, "max_batch_size")
        batch.validate(full=True)  # only this finds bad UTF-8, offsets and dictionary indices
        expanded = sum(expanded_bytes(batch.column(index)) for index in self._expanding_columns)
        self._check_size("decoded batch", expanded, "max_batch_size")

    def _check_size(self, what: str, size: int, setting: str) -> None:
        if size > (limit := getattr(self._session.settings, setting)):
            flag = setting.replace("_", "-")
            raise TooLargeError(
                f"the {what} has {size:,} bytes, over the server's --{flag} of {limit:,}"
            )


class Upload:
    """Collects the rows of one write, spilling them to disk if they are many. Close it after."""

    def __init__(self, session: Session, source: UploadSource) -> None:
        self._reader = UploadReader(session, source)
        self._watchdog = session.watchdog
        self._rows = Spool(pa.schema([]), session.runtime.memory)
        self._small_bytes = min(_PREPARED_UPLOAD_BYTES, session.runtime.memory.step_bytes)
        self._open_large_spool: Callable[[pa.Schema], Spool] | None = None

    def if_large(self, open_spool: Callable[[pa.Schema], Spool]) -> None:
        """Say which spool is to take over the rows, should they turn out to be many."""
        self._open_large_spool = open_spool

    def close(self) -> None:
        self._rows.close()
        if self._rows.nbytes > _LARGE_UPLOAD_BYTES:
            release_free_memory()

    def receive_until_end(self, expected_rows: int | None) -> Spool:
        """Receive an upload that states its own end, by a count of rows or by a last message.

        A client that fails midway often closes its stream just as one that has finished does, so
        a close alone does not prove that all the rows have come.
        """
        has_ended = False
        for metadata in self._receive():
            if has_ended:
                raise _not_committed('a message came after {"commit": true}')
            if expected_rows is not None and self._rows.num_rows > expected_rows:
                raise _not_committed(f'"rows" is {expected_rows}, but more rows came')
            has_ended = bool(metadata) and _marks_the_end(PutMetadata.decode(metadata))
        if expected_rows is None and not has_ended:
            raise _not_committed(
                'the upload has no explicit end: give "rows" in the command, or send a last '
                'message with the app metadata {"commit": true}'
            )
        if expected_rows not in (None, self._rows.num_rows):
            raise _not_committed(f'"rows" is {expected_rows}, but {self._rows.num_rows} rows came')
        return self._rows

    def receive_until_close(self) -> Spool:
        """Receive the upload of a generic tool, whose only sign of success is a clean close."""
        for _ in self._receive():
            pass
        return self._rows

    def _receive(self) -> Iterator[bytes]:
        """Store the rows of each message, and yield its metadata."""
        try:
            while True:
                with self._watchdog.waiting_for_client(self.close):
                    message = self._reader.next_message()
                if message is None:
                    break
                if message.rows is not None:
                    self._add(pa.Table.from_batches([message.rows]))
                yield message.metadata
            self._rows.schema = self._reader.schema()
            self._rows.finish()
        except InvalidRequestError as error:
            raise _not_committed(str(error)) from error

    def _add(self, rows: pa.Table) -> None:
        self._rows.add(rows)
        if self._open_large_spool and self._rows.nbytes > self._small_bytes:
            with self._rows as first:
                self._rows, self._open_large_spool = self._open_large_spool(rows.schema), None
                for earlier in first.tables():
                    self._rows.add(earlier)


def _marks_the_end(metadata: PutMetadata) -> bool:
    if metadata.sequence is not None or metadata.more:
        raise _not_committed('"sequence" and "more" on a batch need "stream" in the command')
    return metadata.commit


def _not_committed(reason: str) -> InvalidRequestError:
    return InvalidRequestError(f"{reason}; nothing was committed")


@contextmanager
def _refusing_invalid_arrow() -> Iterator[None]:
    try:
        yield
    except MemoryError:  # Arrow's is an `ArrowException` too
        raise
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InvalidRequestError(f"the upload is not valid Arrow data: {error}") from error


def expanded_bytes(array: Any) -> int:
    """Measure a valid array's dictionaries, views and unions, counting each use of a value.

    That is what they take once they are decoded, which may be far more than was sent.
    """
    type = array.type
    if pa.types.is_dictionary(type):
        return int(pc.sum(_value_lengths(array.dictionary).take(array.indices)).as_py() or 0)
    if type in _VIEW_TYPES:
        return int(pc.sum(_value_lengths(array)).as_py() or 0)
    if isinstance(type, pa.DenseUnionType):
        codes, offsets = np.asarray(array.type_codes), np.asarray(array.offsets)
        used = (offsets[codes == code] for code in type.type_codes)
        lengths = (_value_lengths(array.field(index)).take(at) for index, at in enumerate(used))
        members = sum(expanded_bytes(array.field(index)) for index in range(type.num_fields))
        return members + sum(int(pc.sum(some).as_py() or 0) for some in lengths)
    if pa.types.is_struct(type) or pa.types.is_union(type):
        return sum(expanded_bytes(array.field(index)) for index in range(type.num_fields))
    return expanded_bytes(array.values) if type.num_fields == 1 else 0


def _value_lengths(values: Any) -> Any:
    count = len(values)
    if count and values.type in _VIEW_TYPES:
        # A view is 16 bytes, and starts with the length. That of a null means nothing.
        views = np.frombuffer(values.buffers()[1], np.int32, 4 * count, 16 * values.offset)
        return pa.array(views[::4], mask=np.asarray(values.is_null()))
    if count and values.type in _VARIABLE_LENGTH_TYPES:
        return pc.binary_length(values)
    return pa.repeat(values.nbytes // max(count, 1), count)


def _may_expand(type: pa.DataType) -> bool:
    children = (type.field(index).type for index in range(type.num_fields))
    shares_values = isinstance(type, pa.DictionaryType | pa.DenseUnionType) or type in _VIEW_TYPES
    return shares_values or any(map(_may_expand, children))
