"""Scans."""

from __future__ import annotations

import importlib
import json
import time
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from threading import Lock
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, overload

import pyarrow as pa
from pyarrow import flight

from hudi_flight import _display
from hudi_flight._data import ArrowStream
from hudi_flight._engines.pushdown import PinnedScan
from hudi_flight._results import Increment
from hudi_flight._transport import Transport
from hudi_flight.errors import HudiFlightError, SchemaMismatchError, TransportError
from hudi_flight.protocol.requests import ReadRequest
from hudi_flight.retries import backoff_delays, is_retryable

if TYPE_CHECKING:
    import datafusion
    import duckdb
    import pandas  # type: ignore[import-untyped]
    import polars

_PREVIEW_ROWS = 10


class Scan:
    """Some rows of a table. Its first use pins a snapshot, which every later use sees too."""

    def __init__(self, transport: Transport, request: ReadRequest) -> None:
        self._transport = transport
        self._request = request
        self._pinned: flight.FlightInfo | None = None
        self._pinning = Lock()

    def __repr__(self) -> str:
        given = {
            name: value
            for name, value in vars(self._request).items()
            if name != "table" and value != getattr(ReadRequest, name, None)
        }
        arguments = "".join(f", {name}={value!r}" for name, value in given.items())
        return f"Scan({self._request.table!r}{arguments})"

    def _repr_html_(self) -> str | None:
        """A few rows. Looking at a scan does not pin it."""
        limit = self._request.limit
        limit = _PREVIEW_ROWS if limit is None else min(limit, _PREVIEW_ROWS)
        pinned = (
            self if self._pinned else Scan(self._transport, replace(self._request, limit=limit))
        )
        try:
            batches = list(pinned._source().batches(limit=limit))
            rows = [row.values() for batch in batches for row in batch.to_pylist()]
        except (HudiFlightError, OverflowError):  # the latter for a date beyond Python's
            return None
        title = f"{self!r}: {'the first ' if len(rows) == _PREVIEW_ROWS else ''}{len(rows)} rows"
        return _display.html_table(
            title, [f"{one.name}: {one.type}" for one in pinned.schema], rows
        )

    @property
    def schema(self) -> pa.Schema:
        return self._plan.schema

    @property
    def checkpoint(self) -> str:
        """Pass this as the next incremental scan's `start` to miss no commit and repeat none."""
        return (self.schema.metadata or {})[b"hudi.checkpoint"].decode()

    def to_arrow(self) -> pa.Table:
        """All the rows, in memory."""
        batches = self._transport.read_all(self._tickets(), f"Reading {self._request.table}")
        return pa.Table.from_batches(batches, self.schema)

    def to_pandas(self, **options: Any) -> pandas.DataFrame:
        """All the rows, as a pandas frame. The options are those of `pyarrow.Table.to_pandas`.

        Integers with nulls become floats, or Python objects if a float would round one.
        """
        _library("pandas")
        from hudi_flight._engines import for_pandas

        return for_pandas.to_frame(self.to_arrow(), options)

    @overload
    def to_polars(self, *, lazy: Literal[False] = False) -> polars.DataFrame: ...
    @overload
    def to_polars(self, *, lazy: Literal[True]) -> polars.LazyFrame: ...
    def to_polars(self, *, lazy: bool = False) -> polars.DataFrame | polars.LazyFrame:
        """A Polars frame. A lazy one fetches only the columns and rows that its query needs."""
        _library("polars")
        from hudi_flight._engines import for_polars

        return for_polars.lazy(self._source()) if lazy else for_polars.eager(self.to_arrow())

    def to_duckdb(
        self, name: str, connection: duckdb.DuckDBPyConnection | None = None
    ) -> duckdb.DuckDBPyConnection:
        """Register the scan in a DuckDB connection, by default a new one, and return that.

        Each query fetches only the columns and rows that it needs.
        """
        library = _library("duckdb")
        from hudi_flight._engines import for_duckdb

        connection = library.connect() if connection is None else connection
        connection.register(name, for_duckdb.registrable(self._source(), connection))
        return connection

    def to_datafusion(
        self,
        name: str,
        context: datafusion.SessionContext | None = None,
        *,
        partitions: int | None = None,
    ) -> datafusion.SessionContext:
        """Register the scan in a DataFusion context, by default a new one, and return that.

        Each query fetches only the columns and rows that it needs. The scan's endpoints are dealt
        out to the `partitions`: by default one for each, up to the number of processors.
        """
        library = _library("datafusion")
        from hudi_flight._engines import for_datafusion

        context = library.SessionContext() if context is None else context
        table = for_datafusion.registrable(self._source(), partitions, context)
        context.register_table(name, table)
        return context

    def to_batches(self) -> Generator[pa.RecordBatch, None, None]:
        """The rows as they arrive. Closing the generator cancels the read."""
        yield from self._transport.read(*self._tickets())

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        reader: ArrowStream = pa.RecordBatchReader.from_batches(self.schema, self.to_batches())
        return reader.__arrow_c_stream__(requested_schema)

    @property
    def _plan(self) -> flight.FlightInfo:
        with self._pinning:
            if self._pinned is None:
                self._pinned = self._transport.plan(self._request)
            return self._pinned

    def _tickets(self) -> list[flight.Ticket]:
        return [endpoint.ticket for endpoint in self._plan.endpoints]

    def _source(self) -> PinnedScan:
        parts = [ReadRequest.decode(ticket.ticket) for ticket in self._tickets()]
        return PinnedScan(self._transport, self.schema.remove_metadata(), parts)


def _library(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        error.add_note(f"The client does not install {name}; run: pip install {name}")
        raise


_SILENCE_SECONDS = 30.0
"""With no heartbeat for this long, the connection is taken to be dead."""


class Follower:
    def __init__(
        self, transport: Transport, request: ReadRequest, reconnect_timeout: float
    ) -> None:
        self._transport = transport
        self._request = request
        self._reconnect_timeout = reconnect_timeout
        self._silence = _SILENCE_SECONDS
        self._schema: pa.Schema | None = None
        self._has_spoken = False
        """Whether a checkpoint came over the latest connection."""

    def increments(self) -> Generator[Increment, None, None]:
        self._transport.plan(self._request)  # a wrong address or request fails as any call does
        waits, lost_at = backoff_delays(), None
        while True:
            schema = self._schema
            try:
                yield from self._stream()
            except SchemaMismatchError:
                if not self._has_spoken and self._schema == schema:
                    raise  # following again did not help, so a file cannot be read
            except HudiFlightError as error:
                if self._has_spoken or lost_at is None:
                    waits, lost_at = backoff_delays(), time.monotonic()
                if isinstance(error.__cause__, TimeoutError):
                    self._silence *= 2  # or a large window could never be worked out in time
                elif (
                    not is_retryable(error) or time.monotonic() >= lost_at + self._reconnect_timeout
                ):
                    raise
                time.sleep(next(waits))

    def _stream(self) -> Generator[Increment, None, None]:
        """Rows are held back until their checkpoint, so those of a broken commit never show."""
        self._has_spoken = False
        batches = []
        with closing(self._transport.listen(self._request, self._silence)) as messages:
            for batch, metadata in messages:
                self._schema = batch.schema
                if not metadata:
                    batches.append(batch)
                    continue
                self._has_spoken = True
                checkpoint = json.loads(metadata)["checkpoint"]
                # A heartbeat repeats the last checkpoint, or the start that the schema spells.
                if checkpoint not in (self._request.start, _start_of(batch.schema)):
                    self._request = replace(self._request, start=checkpoint, resume=True)
                    rows = pa.Table.from_batches(batches, batch.schema).replace_schema_metadata()
                    batches = []
                    yield Increment(rows, checkpoint)
        raise TransportError(f"{self._transport.url} ended the stream")


def _start_of(schema: pa.Schema) -> str:
    return (schema.metadata or {})[b"hudi.checkpoint"].decode()
