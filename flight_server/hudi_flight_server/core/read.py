"""Reads."""

import json
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
from pyarrow import flight

from hudi_flight.protocol.ipc import split_batch
from hudi_flight.protocol.requests import ReadRequest
from hudi_flight_engine import Feed, Scan, Table
from hudi_flight_engine.errors import (
    BusyError,
    HistoryExpiredError,
    HudiError,
    NotFoundError,
)
from hudi_flight_server.core.auth import AccessError, Role
from hudi_flight_server.core.limits import check_expressions
from hudi_flight_server.core.session import Session
from hudi_flight_server.core.watchdog import Watchdog
from hudi_flight_server.flight.middleware import Call

HEARTBEAT_SECONDS = 5.0

Batches = Generator[pa.RecordBatch, None, None]
Message = pa.RecordBatch | tuple[pa.RecordBatch, pa.Buffer]


class Follower:
    def __init__(self, catalog: Session, request: ReadRequest) -> None:
        self._catalog, self._name = catalog, request.table
        check_expressions(request, catalog.settings)
        try:
            self._table = catalog.table(request.table)
            self.feed = open_feed(self._table, request)
        except NotFoundError:
            if request.resume:
                raise self._dropped() from None
            raise

    def messages(
        self,
        call: Call,
        is_closing: Callable[[], bool],
        rows_of: Callable[[Scan], Batches],
    ) -> Iterator[Message]:
        # Some clients cannot read a message that has metadata alone.
        no_rows = pa.RecordBatch.from_pylist([], self.feed.schema)
        steps = self.steps(is_closing, rows_of, HEARTBEAT_SECONDS)
        with call.coded_errors(), closing(steps):
            for step in steps:
                if isinstance(step, str):
                    yield no_rows, pa.py_buffer(json.dumps({"checkpoint": step}).encode())
                else:
                    yield step

    def steps(
        self, is_closing: Callable[[], bool], rows_of: Callable[[Scan], Batches], heartbeat: float
    ) -> Generator[pa.RecordBatch | str, None, None]:
        """Rows and checkpoints. Between commits it holds no memory, so it may idle for any time."""
        catalog = self._catalog

        def is_over() -> bool:
            is_served = catalog.holds(self._table)
            return catalog.is_cancelled() or is_closing() or not (is_served and self._may_read())

        with closing(self.feed.scans(heartbeat=heartbeat, until=is_over)) as scans:
            for scan in scans:
                yield from self._while_allowed(rows_of(scan)) if scan else ()
                yield self.feed.checkpoint
        catalog.require(Role.READ, self._name)
        if is_closing():
            raise BusyError("the server is stopping; follow again from the last checkpoint")
        if not catalog.is_cancelled():
            raise self._dropped()

    def _while_allowed(self, batches: Batches) -> Iterator[pa.RecordBatch]:
        """A follower outlives its user's rights, and one scan may be the whole table."""
        with closing(batches):
            for batch in batches:
                self._catalog.caller.require(Role.READ, self._name)
                yield batch

    def _may_read(self) -> bool:
        try:
            return self._catalog.caller.has(Role.READ, self._name)
        except AccessError:
            return False

    def _dropped(self) -> HistoryExpiredError:
        return HistoryExpiredError(f'the table "{self._name}" was dropped')


def open_feed(table: Table, request: ReadRequest) -> Feed:
    return table.follow(
        query=request.query,
        start=request.start,
        resume=request.resume,
        columns=request.columns,
        filter=request.filter,
        meta_fields=request.meta_fields,
    )


_UNKNOWN_SIZE = -1


def open_scan(catalog: Session, request: ReadRequest) -> Scan:
    check_expressions(request, catalog.settings)
    try:
        return _scan(catalog.table(request.table), request)
    except NotFoundError:
        if request.part is None:
            raise
        raise HistoryExpiredError(
            f'the table "{request.table}" of this ticket was dropped'
        ) from None


def _scan(table: Table, request: ReadRequest) -> Scan:
    return table.scan(
        query=request.query,
        as_of=request.as_of,
        start=request.start,
        end=request.end,
        columns=request.columns,
        filter=request.filter,
        limit=request.limit,
        meta_fields=request.meta_fields,
        part=request.part,
    )


def schema_of(catalog: Session, request: ReadRequest) -> pa.Schema:
    read = Follower(catalog, request).feed if request.follow else open_scan(catalog, request)
    return read.schema


def stream(
    call: Call, request: ReadRequest, watchdog: Watchdog, is_closing: Callable[[], bool]
) -> flight.GeneratorStream:
    options = pa.ipc.IpcWriteOptions(compression=request.compression)
    if request.follow:
        follower = Follower(call.catalog, request)
        rows_of = partial(_batches, request=request, call=call, watchdog=watchdog)
        messages: Any = follower.messages(call, is_closing, rows_of)  # the stubs lack metadata
        return flight.GeneratorStream(follower.feed.schema, messages, options)
    scan = open_scan(call.catalog, request)
    return flight.GeneratorStream(scan.schema, _messages(scan, request, call, watchdog), options)


def plan(
    catalog: Session, request: ReadRequest, descriptor: flight.FlightDescriptor
) -> flight.FlightInfo:
    if request.follow:
        return _info(schema_of(catalog, request), descriptor, [request.encode()])
    scan = open_scan(catalog, request)
    tickets = [replace(request, part=part).encode() for part in scan.split()]
    return _info(scan.schema, descriptor, tickets)


def list_tables(catalog: Session) -> Iterator[flight.FlightInfo]:
    for name in catalog.names():
        try:
            schema = catalog.table(name).describe().schema
        except NotFoundError:  # dropped since the listing
            continue
        except HudiError:  # it must not hide the others, and reading it says what is wrong
            schema = pa.schema([])
        yield _info(schema, flight.FlightDescriptor.for_path(name), [name.encode()])


def _messages(
    scan: Scan, request: ReadRequest, call: Call, watchdog: Watchdog
) -> Iterator[pa.RecordBatch]:
    with call.coded_errors():
        yield from _batches(scan, request, call, watchdog)


def _batches(scan: Scan, request: ReadRequest, call: Call, watchdog: Watchdog) -> Batches:
    """gRPC pulls from this as fast as the client reads, and closes it if the client leaves."""
    with closing(scan.batches()) as batches:
        for batch in batches:
            call.count("sent", batch)
            for message in split_batch(batch, request.batch_size):
                with watchdog.waiting_for_client(batches.close):
                    yield message


def _info(
    schema: pa.Schema, descriptor: flight.FlightDescriptor, tickets: list[bytes]
) -> flight.FlightInfo:
    # No location means "where you asked", which stays right behind a proxy.
    endpoints = [flight.FlightEndpoint(ticket, []) for ticket in tickets]
    return flight.FlightInfo(schema, descriptor, endpoints, _UNKNOWN_SIZE, _UNKNOWN_SIZE)
