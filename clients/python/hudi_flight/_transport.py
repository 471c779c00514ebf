"""The Flight calls."""

import json
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import pyarrow as pa
from pyarrow import flight

from hudi_flight._address import Address
from hudi_flight._data import Rows
from hudi_flight._display import ProgressBar
from hudi_flight._download import Batches, Download
from hudi_flight._failures import FAILURES, coded_error, typed_errors
from hudi_flight._forks import check_not_inherited
from hudi_flight._incoming import Incoming
from hudi_flight._parallel import merged
from hudi_flight.errors import ConflictError, HudiFlightError, TransportError
from hudi_flight.protocol.flight_sql import is_read_only, statement_command, with_request_id
from hudi_flight.protocol.ipc import split_batch
from hudi_flight.protocol.requests import (
    IdempotentRequest,
    PutMetadata,
    PutRequest,
    ReadRequest,
    RowChangeRequest,
    TableRequest,
)
from hudi_flight.retries import RetryPolicy


class Transport:
    def __init__(
        self, address: Address, retries: RetryPolicy, progress: bool | None = None
    ) -> None:
        self.url = address.warehouse or address.url
        self.timeout = retries.timeout
        self.stream_retries = replace(retries, timeout=None)
        """A stream lasts, so the timeout is for each wait on it."""
        self._retries = retries
        self._progress = progress
        self._options = address.call_options
        self._flight_client = address.open()
        self._readers: set[Incoming] = set()
        self._is_closed = False

    @property
    def _client(self) -> flight.FlightClient:
        check_not_inherited()
        return self._flight_client

    def close(self) -> None:
        self._is_closed = True
        for reader in self._readers.copy():  # or a server that is closing would wait for them
            reader.cancel()
        self._client.close()

    def table_names(self) -> list[str]:
        @typed_errors(self.url)
        def attempt(timeout: float | None) -> list[flight.FlightInfo]:
            return list(self._client.list_flights(options=self._options(timeout)))

        flights = self._retries.run(attempt)
        return [b".".join(info.descriptor.path or ()).decode() for info in flights]

    def act(self, action: str, request: TableRequest, *, repeatable: bool = True) -> dict[str, Any]:
        call = flight.Action(action, request.encode())

        @typed_errors(self.url)
        def attempt(timeout: float | None) -> dict[str, Any]:
            (result,) = self._client.do_action(call, self._options(timeout))
            return _reply(result.body)

        with _naming(request):
            return self._retries_of(request).run(attempt, repeatable=repeatable)

    def act_lastingly(self, action: str, request: TableRequest) -> Iterator[dict[str, Any]]:
        """For an action that goes on until its results are no longer read."""
        call = flight.Action(action, request.encode())
        with typed_errors(self.url):
            for result in self._client.do_action(call, self._options(None)):
                yield _reply(result.body)

    def plan(self, request: ReadRequest) -> flight.FlightInfo:
        descriptor = flight.FlightDescriptor.for_command(request.encode())

        @typed_errors(self.url)
        def attempt(timeout: float | None) -> flight.FlightInfo:
            return self._client.get_flight_info(descriptor, self._options(timeout))

        return self._retries.run(attempt)

    def sql(self, text: str, request_id: str | None) -> flight.FlightInfo:
        """A statement that changes a table runs in this call, so only an id lets it be repeated."""
        repeatable = request_id is not None or is_read_only(text)
        text = text if request_id is None else with_request_id(text, request_id)
        descriptor = flight.FlightDescriptor.for_command(statement_command(text))

        @typed_errors(self.url)
        def attempt(timeout: float | None) -> flight.FlightInfo:
            return self._client.get_flight_info(descriptor, self._options(timeout))

        try:
            return self._retries.run(attempt, repeatable=repeatable)
        except HudiFlightError as error:
            error.request_id = request_id
            raise

    def read(self, *tickets: flight.Ticket) -> Batches:
        """The batches of all the tickets, as they come."""
        return merged(self._downloads_of(tickets), Download.once_each, self.timeout)

    def read_all(self, tickets: Sequence[flight.Ticket], label: str) -> list[pa.RecordBatch]:
        """The batches in the order of their tickets. A ticket whose call breaks starts over."""
        parts: dict[Download, list[pa.RecordBatch]] = {
            one: [] for one in self._downloads_of(tickets)
        }
        finished: list[Download] = []

        def arrivals(download: Download) -> Batches:
            with closing(download.with_restarts()) as batches:
                for batch in batches:
                    if batch is None:
                        parts[download].clear()
                    else:
                        parts[download].append(batch)
                        yield batch
            finished.append(download)

        all_arrivals = merged(list(parts), arrivals, self.timeout)
        with ProgressBar(label, self._progress) as progress, closing(all_arrivals):
            for batch in all_arrivals:
                progress.add(batch, len(finished) / len(parts) if len(parts) > 1 else None)
        return [batch for part in parts.values() for batch in part]

    def listen(
        self, request: ReadRequest, silence: float
    ) -> Generator[tuple[pa.RecordBatch, bytes], None, None]:
        """Batches with their metadata, for as long as one comes every `silence` seconds."""
        # Arrow's own wait has no timeout, and is deaf to Ctrl-C.
        ticket = flight.Ticket(request.encode())
        with ThreadPoolExecutor(1) as waiter, self._reader(ticket) as reader:
            while chunk := waiter.submit(next, reader, None).result(silence):
                if chunk.data is not None:
                    yield chunk.data, bytes(chunk.app_metadata or b"")

    def write(self, request: PutRequest, rows: Rows) -> dict[str, Any]:
        def attempt(timeout: float | None) -> dict[str, Any]:
            with ProgressBar(f"Writing {request.table}", self._progress) as progress:
                return self._upload(request, rows, timeout, progress)

        with _naming(request):
            return self._retries_of(request).run(attempt, repeatable=isinstance(rows, pa.Table))

    def open_put(self, request: PutRequest, schema: pa.Schema) -> "OpenPut":
        descriptor = flight.FlightDescriptor.for_command(request.encode())
        with self._typed_errors():
            writer, replies = self._client.do_put(descriptor, schema, self._options())
        return OpenPut(writer, cast(flight.FlightMetadataReader, replies), self._typed_errors)

    def _retries_of(self, request: TableRequest) -> RetryPolicy:
        """Sequences never go back, so an `advance` that came too late stays too late."""
        is_conditional = isinstance(request, RowChangeRequest) and request.advance
        return (
            replace(self._retries, never_retry=(ConflictError,))
            if is_conditional
            else self._retries
        )

    def _downloads_of(self, tickets: Sequence[flight.Ticket]) -> list[Download]:
        return [Download(partial(self._reader, one), self.stream_retries) for one in tickets]

    @contextmanager
    def _reader(self, ticket: flight.Ticket) -> Iterator[Incoming]:
        with self._typed_errors():
            reader = Incoming(self._client.do_get(ticket, self._options()))
            self._readers.add(reader)
            if self._is_closed:  # by another thread, just now
                reader.cancel()
            try:
                yield reader
            finally:
                self._readers.discard(reader)
                reader.cancel()  # stops the server's scan if the caller gave up early

    def _upload(
        self, request: PutRequest, rows: Rows, timeout: float | None, progress: ProgressBar
    ) -> dict[str, Any]:
        source, total = (rows.to_reader(), len(rows)) if isinstance(rows, pa.Table) else (rows, 0)
        descriptor = flight.FlightDescriptor.for_command(request.encode())
        with self._typed_errors():
            writer, replies = self._client.do_put(descriptor, source.schema, self._options(timeout))
        try:
            for batch in source:  # the source's own errors reach the caller as they are
                with self._typed_errors():
                    for piece in split_batch(batch):
                        writer.write_batch(piece)
                        progress.add(piece, (progress.rows + len(piece)) / total if total else None)
        except BaseException:
            with suppress(*FAILURES):  # the server objects that the end never came
                writer.close()
            raise
        with self._typed_errors(), writer:
            writer.write_metadata(pa.py_buffer(PutMetadata(commit=True).encode()))
            writer.done_writing()
            reply = cast(flight.FlightMetadataReader, replies).read()
        if reply is None:
            raise TransportError(f"{self.url} ended the write with no result")
        return _reply(reply)

    def _typed_errors(self) -> AbstractContextManager[None]:
        return typed_errors(self.url)


@dataclass(frozen=True)
class OpenPut:
    """The call of a stream. One thread may send while another reads replies."""

    _writer: flight.FlightStreamWriter
    _replies: flight.FlightMetadataReader
    _typed_errors: Callable[[], AbstractContextManager[None]]

    def send(self, batch: pa.RecordBatch | None, metadata: PutMetadata) -> None:
        with self._typed_errors():
            if batch is None:
                self._writer.write_metadata(pa.py_buffer(metadata.encode()))
            else:
                self._writer.write_with_metadata(batch, pa.py_buffer(metadata.encode()))

    def reply(self) -> dict[str, Any] | None:
        """None at the end of the call."""
        with self._typed_errors():
            body = self._replies.read()
        reply = None if body is None else _reply(body)
        if reply and "error" in reply:
            raise coded_error(reply["error"]) or HudiFlightError(reply["error"])
        return reply

    def done_writing(self) -> None:
        with self._typed_errors():
            self._writer.done_writing()

    def close(self) -> None:
        with self._typed_errors():
            self._writer.close()


@contextmanager
def _naming(request: TableRequest) -> Iterator[None]:
    try:
        yield
    except HudiFlightError as error:
        if isinstance(request, IdempotentRequest):
            error.request_id = request.request_id
        raise


def _reply(body: pa.Buffer) -> dict[str, Any]:
    reply: dict[str, Any] = json.loads(body.to_pybytes())
    return reply
