"""A read that has not happened yet."""

from __future__ import annotations

import importlib
from collections.abc import Generator
from dataclasses import replace
from threading import Lock
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, overload

import pyarrow as pa
from pyarrow import flight

from hudi_flight import _html
from hudi_flight._data import ArrowStream
from hudi_flight._engines.source import Source
from hudi_flight._transport import Transport
from hudi_flight.errors import HudiFlightError
from hudi_flight.protocol.requests import Read

if TYPE_CHECKING:
    import datafusion
    import duckdb
    import pandas  # type: ignore[import-untyped]
    import polars

_PREVIEW_ROWS = 10


class Scan:
    """Some rows of a table. Its first use pins a snapshot, which every later use sees too."""

    def __init__(self, transport: Transport, request: Read) -> None:
        self._transport = transport
        self._request = request
        self._pinned: flight.FlightInfo | None = None
        self._pinning = Lock()

    def __repr__(self) -> str:
        given = {
            name: value
            for name, value in vars(self._request).items()
            if name != "table" and value != getattr(Read, name, None)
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
        return _html.grid(title, [f"{one.name}: {one.type}" for one in pinned.schema], rows)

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

    def _source(self) -> Source:
        parts = [Read.decode(ticket.ticket) for ticket in self._tickets()]
        return Source(self._transport, self.schema.remove_metadata(), parts)


def _library(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        error.add_note(f"The client does not install {name}; run: pip install {name}")
        raise
