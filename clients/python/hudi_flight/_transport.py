"""The client's calls to one server, with their retries.

`Transport` takes the protocol's requests, and repeats those that are safe to repeat. A `Channel`
carries each attempt: over Arrow Flight, or to a server in this process.
"""

from __future__ import annotations

import copy
import importlib
import os
import re
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import pyarrow as pa

from hudi_flight._connection_state import ConnectionState
from hudi_flight._data import Rows
from hudi_flight._display import ProgressBar
from hudi_flight.errors import (
    ConflictError,
    HudiFlightError,
    InvalidRequestError,
    TransportError,
    UnsupportedError,
)
from hudi_flight.protocol.channel import Channel, ReadCall, ReadEndpoints, StreamCall, forked_error
from hudi_flight.protocol.codec import JsonMessage
from hudi_flight.protocol.connections import (
    TRANSACTION_HEADER,
    ConnectionRequest,
    EndTransactionRequest,
)
from hudi_flight.protocol.requests import (
    PutRequest,
    ReadRequest,
    RowChangeRequest,
    is_read_only,
    with_request_id,
)
from hudi_flight.retries import RetryPolicy

__all__ = ["Address", "Pem", "ReadEndpoints", "ServerAddress", "Transport", "WarehouseAddress"]

Pem = str | os.PathLike[str] | bytes
"""The path of a PEM file, or its contents."""

# The client's only link to the server's package. It is loaded by name, and only for a warehouse,
# since the client is also installed alone.
_EMBEDDED_SERVER_MODULE = "hudi_flight_server.embedded.channel"
_SECRETS_IN_URI = re.compile(r"(?<=://)[^/@]*:[^@]*@|\?.*")
_TLS_SCHEME = "grpc+tls://"
_CLOSING_SECONDS = 5.0
_HEADER_VALUE = re.compile(r"[ -~]+")


@dataclass(frozen=True)
class ServerAddress:
    """A server's URL, with the credentials that it asks for."""

    url: str
    token: str | None = field(default=None, repr=False)
    tls_ca: Pem | None = field(default=None, repr=False)
    tls_cert: Pem | None = field(default=None, repr=False)
    tls_key: Pem | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if re.search("[@?]", self.url):  # not echoed, since it may hold a secret
            raise InvalidRequestError("a server's URL is grpc://HOST:PORT; pass a token as `token`")
        if self.token is not None and not _HEADER_VALUE.fullmatch(self.token):
            raise InvalidRequestError("a token is printable ASCII: not empty, with no line break")
        if (self.tls_cert is None) != (self.tls_key is None):
            raise InvalidRequestError("give both `tls_cert` and `tls_key`, or neither")
        if (self.tls_ca, self.tls_cert) != (None, None) and not self.url.startswith(_TLS_SCHEME):
            raise InvalidRequestError(f"certificates need a {_TLS_SCHEME} URL, not {self.url}")

    def open_channel(self) -> Channel:
        from hudi_flight._flight import FlightChannel  # a warehouse needs no gRPC

        return FlightChannel(self)

    def find_secret_besides_token(self) -> str | None:
        """Say which other secret the address holds, if any. The path of a key is none."""
        key = self.tls_key
        is_contents = isinstance(key, bytes) or (isinstance(key, str) and "-----BEGIN" in key)
        return "the contents of `tls_key`" if is_contents else None


@dataclass(frozen=True, repr=False)
class WarehouseAddress:
    """A warehouse's folder or URI, with the settings of the server that a process starts for it."""

    location: str
    settings: Mapping[str, Any]

    def open_channel(self) -> Channel:
        """Start a server inside this process, and return the channel that owns it."""
        try:
            module = importlib.import_module(_EMBEDDED_SERVER_MODULE)
        except ModuleNotFoundError as error:
            if error.name != _EMBEDDED_SERVER_MODULE.partition(".")[0]:
                raise
            raise UnsupportedError(
                "opening a folder or a store needs the server, and only the client is installed; "
                "install hudi-flight in its place, or connect to a server's grpc:// URL"
            ) from None
        name, location = _SECRETS_IN_URI.sub("", self.location), os.path.expanduser(self.location)
        channel: Channel = module.EmbeddedChannel(name, location, self.settings)
        return channel

    def for_readers(self) -> WarehouseAddress:
        """Return the address for a process that only reads, and may have another working folder."""
        is_uri, location = "://" in self.location, os.path.expanduser(self.location)
        settings = {**self.settings, "maintenance": False}
        return WarehouseAddress(location if is_uri else os.path.abspath(location), settings)

    def find_secret_besides_token(self) -> str | None:
        """Say which secret the address may hold, if any."""
        if self.settings["storage_options"]:
            return "the `storage_options`"
        has_secret = "://" in self.location and _SECRETS_IN_URI.search(self.location)
        return "the credentials in the warehouse's URI" if has_secret else None


Address = ServerAddress | WarehouseAddress


class Transport:
    """The calls of one connection. Threads may share it, but a forked process cannot use it."""

    def __init__(
        self,
        channel: Channel,
        retries: RetryPolicy,
        show_progress: bool | None = None,
        address: Address | None = None,
    ) -> None:
        self.address = address
        """How another process reaches the same tables, to read the parts of a scan."""
        self.retries = retries
        self.url = channel.name
        self.show_progress = show_progress
        self.timeout = retries.timeout
        self.stream_retries = replace(retries, timeout=None)
        """For downloads and streams, which may last. Their timeout applies to each wait."""
        self.state = ConnectionState()
        self._own_transaction: str | None = None
        self._own_channel = channel
        self._process_id = os.getpid()

    def close(self) -> None:
        """Cancel the open reads and disconnect, unless the connection is a parent process's."""
        if self.is_forked or self._own_transaction:
            return
        try:
            # The blocks of other threads fail at their next call, and their transactions expire.
            if id := self.state.transaction_id:
                self._clean_up("rollback_transaction", EndTransactionRequest(transaction=id))
            if self.state.cookie:
                self._clean_up("close_connection", ConnectionRequest())
                self.state.cookie = {}
        finally:
            self._channel.close()

    @property
    def is_forked(self) -> bool:
        """Whether this process inherited the connection, and so has none of its threads."""
        return self._process_id != os.getpid()

    def check_not_forked(self) -> None:
        if self.is_forked:
            raise forked_error()

    @property
    def transaction_id(self) -> str | None:
        """The transaction that a call from this thread takes part in."""
        if self._own_transaction is None:
            return self.state.transaction_id
        if self._own_transaction not in self.state.open_transactions:
            raise InvalidRequestError("the transaction has ended; use the connection that began it")
        return self._own_transaction

    @property
    def is_in_transaction(self) -> bool:
        return (self._own_transaction or self.state.transaction_id) in self.state.open_transactions

    def for_transaction(self, id: str) -> Transport:
        """Return a view whose calls take part in this transaction, from any thread."""
        view = copy.copy(self)
        view._own_transaction = id
        return view

    def begin_transaction(self) -> str:
        if self.transaction_id is not None:
            raise InvalidRequestError("a transaction is open already; transactions do not nest")
        id: str = self.run_action("begin_transaction", ConnectionRequest())["transaction"]
        self.state.open_transactions.add(id)
        return id

    def end_transaction(self, id: str, *, commit: bool) -> None:
        """Commit or roll back. After a failure, the transaction stays open."""
        action = "commit_transaction" if commit else "rollback_transaction"
        attempt = partial(
            self._channel.run_action, action, EndTransactionRequest(transaction=id).encode()
        )
        replace(self.retries, never_retry=(ConflictError,)).run(attempt)
        self.state.open_transactions.discard(id)

    def abandon_transaction(self, id: str) -> None:
        """Roll back if that is quickly done. Either way, we never commit it."""
        self.state.open_transactions.discard(id)
        self._clean_up("rollback_transaction", EndTransactionRequest(transaction=id))

    def list_tables(self) -> list[str]:
        return self.retries.run(self._channel.list_tables)

    def run_action(
        self, action: str, request: JsonMessage, *, repeatable: bool = True
    ) -> dict[str, Any]:
        """Run an action that has one result. If it is not `repeatable`, it is never retried."""
        attempt = partial(self._join().run_action, action, request.encode())
        with _errors_tagged_with(_find_request_id(request)):
            return self._choose_retries(request).run(attempt, repeatable=repeatable)

    def stream_action(self, action: str, request: JsonMessage) -> Iterator[dict[str, Any]]:
        """Yield the results of an action that goes on for as long as they are read."""
        for result in self._channel.stream_action(action, request.encode()):
            yield result
            self.check_not_forked()

    def plan_read(self, request: ReadRequest) -> ReadEndpoints:
        """Have the server pin a snapshot for the read, and divide it into endpoints."""
        return self.retries.run(partial(self._channel.plan_read, request.encode()))

    def read(self, request: JsonMessage) -> pa.Table:
        """Fetch all the rows of a read in one call, with no plan. It suits a small read."""
        return self.retries.run(partial(self._channel.read, request.encode()))

    def run_sql(
        self, text: str, request_id: str | None, parameters: pa.Table | None = None
    ) -> ReadEndpoints:
        """Plan a query, or run a statement that changes a table.

        A change takes effect within this call, so it is retried only if it has a request id.
        """
        repeatable = request_id is not None or is_read_only(text)
        self.state.note_statement(text)
        channel = self._join().with_headers(self.state.cookie)
        text = text if request_id is None else with_request_id(text, request_id)
        attempt = partial(channel.run_sql, text, parameters)
        with _errors_tagged_with(request_id):
            return self._choose_retries().run(attempt, repeatable=repeatable)

    @contextmanager
    def open_read(self, ticket: bytes) -> Iterator[ReadCall]:
        """Start to download one ticket, with no retries. Leaving the block cancels the call."""
        call = self._channel.open_read(ticket)
        try:
            yield call
        finally:
            call.cancel()  # stops the server's scan if the caller gave up early

    def follow(
        self, request: ReadRequest, max_silence: float
    ) -> Generator[tuple[pa.RecordBatch, bytes], None, None]:
        """Yield the batches of an endless read, each with its metadata.

        If none comes for `max_silence` seconds, a `TransportError` is raised, whose cause is a
        `TimeoutError`.
        """
        # Arrow's own wait has no timeout and ignores Ctrl-C, so another thread does the waiting.
        with ThreadPoolExecutor(1) as waiter, self.open_read(request.encode()) as call:
            try:
                while message := waiter.submit(next, call, None).result(max_silence):
                    yield message
                    self.check_not_forked()
            except TimeoutError as error:
                silent = TransportError(f"{self.url} sent nothing for {max_silence:g} s")
                silent._is_transient = False
                raise silent from error

    def write(self, request: PutRequest, rows: Rows) -> dict[str, Any]:
        """Upload rows and return the result. A reader cannot be rewound, so it is never retried."""
        channel, command = self._join(), request.encode()
        total = rows.num_rows if isinstance(rows, pa.Table) else 0

        def attempt(timeout: float | None) -> dict[str, Any]:
            def show_progress(sent: pa.RecordBatch) -> None:
                progress.add(sent, (progress.rows + sent.num_rows) / total if total else None)

            source = rows.to_reader() if isinstance(rows, pa.Table) else rows
            with ProgressBar(f"Writing {request.table}", self.show_progress) as progress:
                return channel.write(command, source, timeout, show_progress)

        with _errors_tagged_with(request.request_id):
            return self._choose_retries(request).run(attempt, repeatable=isinstance(rows, pa.Table))

    def open_stream(self, request: PutRequest, schema: pa.Schema) -> StreamCall:
        """Start an upload that stays open for many commits, with no retries."""
        return self._channel.open_stream(request.encode(), schema)

    @property
    def _channel(self) -> Channel:
        self.check_not_forked()
        return self._own_channel

    def _join(self) -> Channel:
        """Return the channel for a call that takes part in the transaction, if there is one.

        A read names its transaction in its request instead, so that its tickets do too.
        """
        id = self.transaction_id
        return self._channel.with_headers({TRANSACTION_HEADER: id}) if id else self._channel

    def _clean_up(self, action: str, request: JsonMessage) -> None:
        """Make one short attempt to end what would otherwise expire."""
        with suppress(HudiFlightError):
            channel = self._channel.with_headers(self.state.cookie)
            channel.run_action(action, request.encode(), _CLOSING_SECONDS)

    def _choose_retries(self, request: JsonMessage | None = None) -> RetryPolicy:
        # Neither a transaction's snapshot nor a sequence goes back, so a conflict would stay.
        if self.transaction_id or (isinstance(request, RowChangeRequest) and request.advance):
            return replace(self.retries, never_retry=(ConflictError,))
        return self.retries


def _find_request_id(request: JsonMessage) -> str | None:
    return getattr(request, "request_id", None)


@contextmanager
def _errors_tagged_with(request_id: str | None) -> Iterator[None]:
    """Put a write's request id on its error, so that the caller can repeat the write safely."""
    try:
        yield
    except HudiFlightError as error:
        error.request_id = request_id
        raise
