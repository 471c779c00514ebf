"""The calls that a client can make to a server, whichever way they travel.

`Channel` has two implementations: the client's `_flight`, and the server's `embedded`, which runs
each call in the client's own process.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

from hudi_flight.errors import HudiFlightError, UnsupportedError
from hudi_flight.protocol.requests import PutMetadata

_ERROR_CLASSES = {error.code: error for error in HudiFlightError.__subclasses__()}
_CODED_MESSAGE = re.compile(r"\[([a-z_]+)\] (.*)", re.DOTALL)


class ReadEndpoints(NamedTuple):
    """The server's plan for a read: its schema, and a ticket to download each part with."""

    schema: pa.Schema
    tickets: list[bytes]


class Channel(Protocol):
    """One connection to a server. Threads may share it.

    Each method makes one attempt, and fails with a `HudiFlightError`. Requests are encoded as on
    the wire, and a `timeout` is the most seconds for the whole call.
    """

    name: str
    """What messages call the server: its URL, or its warehouse."""

    def with_headers(self, headers: Mapping[str, str]) -> Channel:
        """Return a view of the channel whose calls also have these headers. Do not close it."""

    def list_tables(self, timeout: float | None) -> list[str]:
        """Return the names of the tables, sorted."""

    def run_action(self, action: str, request: bytes, timeout: float | None) -> dict[str, Any]:
        """Run an action that has one result."""

    def stream_action(self, action: str, request: bytes) -> Iterator[dict[str, Any]]:
        """Yield the results of an action that goes on for as long as they are read."""

    def plan_read(self, request: bytes, timeout: float | None) -> ReadEndpoints:
        """Have the server pin a snapshot for a read, and divide it into endpoints."""

    def run_sql(
        self, text: str, parameters: pa.Table | None, timeout: float | None
    ) -> ReadEndpoints:
        """Plan a query, or run a statement that changes a table, with its rows of parameters."""

    def read(self, ticket: bytes, timeout: float | None) -> pa.Table:
        """Fetch all the rows of a ticket. A read request that was not planned is a ticket too."""

    def open_read(self, ticket: bytes) -> ReadCall:
        """Start to fetch a ticket batch by batch. The caller must cancel the call in the end."""

    def write(
        self,
        request: bytes,
        rows: pa.RecordBatchReader,
        timeout: float | None,
        on_sent: Callable[[pa.RecordBatch], None],
    ) -> dict[str, Any]:
        """Upload rows as one write. An error of `rows` is raised as it is, and commits nothing.

        Nothing uses the memory of a batch once the next is asked for, or the method has ended.
        """

    def open_stream(self, request: bytes, schema: pa.Schema) -> StreamCall:
        """Start an upload that stays open for many commits."""

    def close(self) -> None:
        """Cancel the open reads, and refuse further calls."""


class ReadCall(Protocol):
    """An open read: an iterator over batches, each with its metadata."""

    def __iter__(self) -> Iterator[tuple[pa.RecordBatch, bytes]]: ...

    def __next__(self) -> tuple[pa.RecordBatch, bytes]: ...

    def cancel(self) -> None:
        """End the call from any thread. Whoever reads on gets a `TransportError`."""


class StreamCall(Protocol):
    """An upload that stays open. One thread may send while another reads the replies."""

    def send(self, batch: pa.RecordBatch | None, metadata: PutMetadata) -> None:
        """Send a message, after waiting while the server is behind. It may keep the batch."""

    def read_reply(self) -> dict[str, Any] | None:
        """Wait for the result of the next commit. Returns None at the end of the call."""

    def done_writing(self) -> None:
        """Tell the server that no more messages will come."""

    def close(self) -> None:
        """Wait for the call to end, and raise its error if it has one."""


def create_error(code: str, message: str) -> HudiFlightError:
    """Return an error of the class that stands for one of the protocol's codes."""
    return _ERROR_CLASSES.get(code, HudiFlightError)(message)


def parse_coded_error(text: str) -> HudiFlightError | None:
    """Return the error that a server has written as `[code] message`, if the text is one."""
    coded = _CODED_MESSAGE.match(text)
    return create_error(coded[1], coded[2]) if coded else None


def check_stream_reply(reply: dict[str, Any]) -> dict[str, Any]:
    """Return the result of a stream's commit, or raise the error that came in its place."""
    if "error" in reply:
        raise parse_coded_error(reply["error"]) or HudiFlightError(reply["error"])
    return reply


def forked_error() -> UnsupportedError:
    return UnsupportedError(
        "this process was forked from one that had a connection, which does not survive that; "
        'use multiprocessing.get_context("spawn"), or connect only after the fork'
    )
