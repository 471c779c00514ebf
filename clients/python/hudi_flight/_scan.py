"""Reading a table: a `Scan` of one snapshot, and following its commits as they come."""

from __future__ import annotations

import json
import time
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from threading import Lock
from typing import TYPE_CHECKING, Any, Literal, overload

import pyarrow as pa

from hudi_flight._data import ArrowStream
from hudi_flight._display import html_table
from hudi_flight._download import download_all, stream_batches
from hudi_flight._engines.pushdown import PinnedScan
from hudi_flight._frames import FrameSource, import_optional
from hudi_flight._parts import ScanPart
from hudi_flight._results import Increment
from hudi_flight._transport import ReadEndpoints, Transport, WarehouseAddress
from hudi_flight.errors import (
    HistoryExpiredError,
    HudiFlightError,
    SchemaMismatchError,
    TransportError,
    UnsupportedError,
)
from hudi_flight.protocol.ipc import read_checkpoint, remove_plan
from hudi_flight.protocol.requests import ReadRequest
from hudi_flight.retries import backoff_delays, is_retryable

if TYPE_CHECKING:
    import datafusion
    import duckdb
    import polars

_PREVIEW_ROWS = 10
_SILENCE_SECONDS = 30.0
"""A follower that gets no heartbeat for this long takes its connection to be dead."""


class Scan(FrameSource):
    """A read of a table, which `Table.scan` and `Table.changes` return.

    Nothing is sent until it is used. The first use pins a snapshot, and every later use sees the
    same rows, in no set order. Get them with one of the `to_*` methods, or pass the scan to any
    library that takes an Arrow stream.

    It reads in the transaction that it was made in, if that is still open at its first use, and
    otherwise in the one that is open then.
    """

    def __init__(self, transport: Transport, request: ReadRequest) -> None:
        self._transport = transport
        self._request = request
        self._made_in = transport.transaction_id
        self._endpoints: ReadEndpoints | None = None
        self._pin_lock = Lock()

    def __repr__(self) -> str:
        given = {
            name: value
            for name, value in vars(self._request).items()
            if name != "table" and value != getattr(ReadRequest, name, None)
        }
        arguments = "".join(f", {name}={value!r}" for name, value in given.items())
        return f"Scan({self._request.table!r}{arguments})"

    def _repr_html_(self) -> str | None:
        """Show the first few rows in a notebook. Looking at a scan does not pin it."""
        limit = self._request.limit
        limit = _PREVIEW_ROWS if limit is None else min(limit, _PREVIEW_ROWS)
        is_pinned = self._endpoints is not None
        shown = self if is_pinned else Scan(self._transport, replace(self._request, limit=limit))
        try:
            batches = list(shown._for_pushdown().batches(limit=limit))
            rows = [row.values() for batch in batches for row in batch.to_pylist()]
        except (HudiFlightError, OverflowError):  # the latter for a date beyond Python's
            return None
        title = f"{self!r}: {'the first ' if len(rows) == _PREVIEW_ROWS else ''}{len(rows)} rows"
        return html_table(title, [f"{one.name}: {one.type}" for one in shown.schema], rows)

    @property
    def schema(self) -> pa.Schema:
        """The Arrow schema of the rows. Asking for it pins the snapshot."""
        return self._pin().schema

    @property
    def checkpoint(self) -> str:
        """Where this scan ends. As the next incremental scan's `start`, it misses no commit."""
        return read_checkpoint(self.schema)

    def to_arrow(self) -> pa.Table:
        """Read all the rows into a `pyarrow.Table`."""
        if (rows := self._pin_and_look_up()) is not None:
            return rows
        schema, tickets = self._pin()
        batches = download_all(self._transport, tickets, f"Reading {self._request.table}")
        return pa.Table.from_batches(batches, schema)

    def to_batches(self) -> Generator[pa.RecordBatch, None, None]:
        """Yield record batches as they arrive. Closing the generator cancels the read."""
        yield from stream_batches(self._transport, self._pin().tickets)

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        """Give the batches to another library, through Arrow's stream interface."""
        reader: ArrowStream = pa.RecordBatchReader.from_batches(self.schema, self.to_batches())
        return reader.__arrow_c_stream__(requested_schema)

    @overload
    def to_polars(self, *, lazy: Literal[False] = False) -> polars.DataFrame: ...
    @overload
    def to_polars(self, *, lazy: Literal[True]) -> polars.LazyFrame: ...
    def to_polars(self, *, lazy: bool = False) -> polars.DataFrame | polars.LazyFrame:
        """Return the rows as a Polars frame.

        A `lazy` frame fetches only the columns and rows that its query needs.
        """
        if not lazy:
            return super().to_polars()
        import_optional("polars")
        from hudi_flight._engines.for_polars import to_lazy_frame

        return to_lazy_frame(self._for_pushdown())

    def to_duckdb(
        self, name: str, connection: duckdb.DuckDBPyConnection | None = None
    ) -> duckdb.DuckDBPyConnection:
        """Register the scan as a table of a DuckDB connection, and return the connection.

        By default the connection is a new one. Each query fetches only the columns and rows that
        it needs.
        """
        library = import_optional("duckdb")
        from hudi_flight._engines.for_duckdb import to_duckdb_table

        connection = library.connect() if connection is None else connection
        connection.register(name, to_duckdb_table(self._for_pushdown(), connection))
        return connection

    def to_datafusion(
        self,
        name: str,
        context: datafusion.SessionContext | None = None,
        *,
        partitions: int | None = None,
    ) -> datafusion.SessionContext:
        """Register the scan as a table of a DataFusion context, and return the context.

        By default the context is a new one. Each query fetches only the columns and rows that it
        needs. The scan's endpoints are divided among `partitions` parallel readers: by default one
        for each endpoint, up to the number of processors.
        """
        library = import_optional("datafusion")
        from hudi_flight._engines.for_datafusion import to_datafusion_table

        context = library.SessionContext() if context is None else context
        context.register_table(name, to_datafusion_table(self._for_pushdown(), partitions, context))
        return context

    def split(self, *, with_credentials: bool = False) -> list[ScanPart]:
        """Divide the scan into parts that can be pickled, and read in other processes.

        Together they have each row of the scan's snapshot once. There is always at least one.
        A pickle holds the connection's token or storage options only `with_credentials`.
        """
        transport, (schema, tickets) = self._transport, self._pin()
        if (address := transport.address) is None:
            raise UnsupportedError("this connection has no address; open one with `connect`")
        if isinstance(address, WarehouseAddress):  # its own parts are large, as one process reads
            finer = (transport.plan_read(ReadRequest.decode(ticket)) for ticket in tickets)
            tickets = [ticket for endpoints in finer for ticket in endpoints.tickets]
        return [
            ScanPart(schema, one, address, transport.retries, with_credentials) for one in tickets
        ]

    def _pin(self) -> ReadEndpoints:
        """Plan the read on first use. Its tickets name the snapshot from then on."""
        with self._pin_lock:
            if self._endpoints is None:
                self._endpoints = self._transport.plan_read(self._request_to_pin())
            return self._endpoints

    def _pin_and_look_up(self) -> pa.Table | None:
        """Plan a filtered read on first use. If it is a look-up, its rows come with the plan."""
        request = self._request_to_pin()
        with self._pin_lock:
            if self._endpoints is not None or not request.filter or request.query != "snapshot":
                return None
            rows, plan = remove_plan(self._transport.read(replace(request, plan=True)))
            tickets = [replace(request, part=part).encode() for part in plan.parts]
            self._endpoints = ReadEndpoints(rows.schema, tickets)
            return rows if plan.has_rows else None

    def _request_to_pin(self) -> ReadRequest:
        is_open = self._made_in in self._transport.state.open_transactions
        id = self._made_in if is_open else self._transport.transaction_id
        return replace(self._request, transaction=id) if id else self._request

    def _for_pushdown(self) -> PinnedScan:
        schema, tickets = self._pin()
        parts = [ReadRequest.decode(ticket) for ticket in tickets]
        return PinnedScan(self._transport, schema.remove_metadata(), parts)


class ChangeFollower:
    """Follows a table's commits, and reconnects after a lost connection or a change of schema."""

    def __init__(
        self, transport: Transport, request: ReadRequest, reconnect_timeout: float, reload: bool
    ) -> None:
        self._transport = transport
        self._request = request
        self._reconnect_timeout = reconnect_timeout
        self._may_reload = reload
        self._expired: ReadRequest | None = None
        """During a reload: the request whose start had expired."""
        self._max_silence = _SILENCE_SECONDS
        self._schema: pa.Schema | None = None
        self._call_got_checkpoint = False

    def increments(self) -> Generator[Increment, None, None]:
        """Yield each commit's rows exactly once, for as long as the caller reads."""
        while True:
            try:
                yield from self._follow_with_reconnects()
            except HistoryExpiredError as error:
                if self._request.start is None:
                    raise
                if not self._may_reload:
                    error.add_note("To reload when a checkpoint expires, use follow(reload=True).")
                    raise
            self._check_same_table(self._request)
            self._expired = self._request
            self._request = replace(self._request, start=None, resume=False)

    def _check_same_table(self, expired: ReadRequest) -> None:
        """Raise unless only the files of a request's start are gone, and its commit is still there.

        Another table of that name, or one that was rolled back, must not replace a copy unasked.
        Its checkpoints could also be lower than those that the caller has stored.
        """
        self._transport.plan_read(replace(expired, query="incremental", columns=None, filter=None))

    def _follow_with_reconnects(self) -> Generator[Increment, None, None]:
        self._transport.plan_read(self._request)  # a wrong address or request fails at once
        delays, lost_at = backoff_delays(), None
        while True:
            schema = self._schema
            try:
                yield from self._follow_one_call()
            except SchemaMismatchError:
                # The server ends the call when the schema changes, and a new call has the new one.
                if not self._call_got_checkpoint and self._schema == schema:
                    raise  # a new call did not help, so a file cannot be read
            except HudiFlightError as error:
                if self._call_got_checkpoint or lost_at is None:
                    delays, lost_at = backoff_delays(), time.monotonic()
                is_out_of_time = time.monotonic() >= lost_at + self._reconnect_timeout
                if isinstance(error.__cause__, TimeoutError):
                    self._max_silence *= 2  # or the server could never prepare a large window
                elif is_out_of_time or not is_retryable(error):
                    raise
                time.sleep(next(delays))

    def _follow_one_call(self) -> Generator[Increment, None, None]:
        """Hold rows back until their checkpoint, so that part of a commit is never yielded."""
        self._call_got_checkpoint = False
        batches = []
        with closing(self._transport.follow(self._request, self._max_silence)) as messages:
            for batch, metadata in messages:
                self._schema = batch.schema
                if not metadata:
                    batches.append(batch)
                    continue
                self._call_got_checkpoint = True
                checkpoint = json.loads(metadata)["checkpoint"]
                # A heartbeat repeats the last checkpoint, or else the one in the schema.
                if checkpoint not in (self._request.start, read_checkpoint(batch.schema)):
                    if expired := self._expired:  # the table may have been replaced meanwhile
                        self._check_same_table(expired)
                    self._expired = None
                    self._request = replace(self._request, start=checkpoint, resume=True)
                    rows = pa.Table.from_batches(batches, batch.schema).replace_schema_metadata()
                    batches = []
                    yield Increment(rows, checkpoint, is_reload=expired is not None)
        raise TransportError(f"{self._transport.url} ended the stream")
