"""The operations that read a table once. `follow` has the read that stays open."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import TypeVar

import pyarrow as pa

from hudi_flight.protocol.ipc import ReadPlan, add_plan
from hudi_flight.protocol.requests import ReadRequest
from hudi_flight_engine import Scan, Table
from hudi_flight_engine.errors import HistoryExpiredError, HudiError, NotFoundError
from hudi_flight_server.core.follow import Follower
from hudi_flight_server.core.limits import check_expressions, check_keys
from hudi_flight_server.core.session import Session

Batches = Generator[pa.RecordBatch, None, None]
Result = TypeVar("Result")


def open_read(session: Session, request: ReadRequest) -> tuple[pa.Schema, Batches]:
    """Begin the read of a ticket, and return its schema and the batches to send."""
    scan = prepare_scan(session, request)
    schema = scan.schema
    if request.plan:
        schema = add_plan(schema, ReadPlan(_split_scan(session, scan), has_rows=scan.is_look_up))
        if not scan.is_look_up:
            session.context.kind = "plan"
            return schema, _send_nothing()
    return schema, _send_despite_swap(session, request, scan)


def _send_despite_swap(session: Session, request: ReadRequest, scan: Scan) -> Batches:
    """Send a scan's rows. If its table is swapped out before the first, read them in the trash."""
    try:
        yield from send_batches(session, scan, request.batch_size)
    except HistoryExpiredError:
        if session.context.traffic["rows_sent"]:
            raise
        pinned = replace(request, part=request.part or str(scan.plan.whole_split()))
        yield from send_batches(session, prepare_scan(session, pinned), request.batch_size)


def _send_nothing() -> Batches:
    yield from ()


def prepare_scan(session: Session, request: ReadRequest) -> Scan:
    """Plan a read. No row is read yet."""
    check_expressions(request, session.settings)
    if request.keys:
        check_keys(request.keys, session.settings)
    if request.transaction is not None:
        session.join_transaction(request.transaction)
    try:
        plan = partial(scan_table, request=request)
        scan = read_despite_swap(session, request.table, plan, is_pinned=bool(request.part))
        if request.resume and request.part is None:  # it makes the check that a follower makes
            table = session.table(request.table)
            table.follow(query="incremental", start=request.start, resume=True)
        return scan
    except NotFoundError:
        if request.part is None:
            raise
        raise HistoryExpiredError(
            f'the table "{request.table}" of this ticket was dropped or renamed'
        ) from None


def read_despite_swap(
    session: Session,
    name: str,
    read: Callable[[Table], Result],
    table: Table | None = None,
    *,
    is_pinned: bool = False,
) -> Result:
    """Call `read` on the table of this name, even while another is being swapped in for it.

    A read that `is_pinned` to a snapshot of the old table gets that one. `table` is the name's
    table, if the caller has it open.
    """
    table = table or session.table(name)
    try:
        try:
            return read(table)
        except NotFoundError:
            if not session.table_exists(name):  # in an object store, this waits for the swap
                raise
            return read(session.table(name))
    except HistoryExpiredError:
        if not (is_pinned and (earlier := session.swapped_out_table(name))):
            raise
        return read(earlier)


def scan_table(table: Table, request: ReadRequest) -> Scan:
    """Plan a scan with the options of a request, on a table that is open already."""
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
        keys=request.keys,
        keep_missing=request.keep_missing,
    )


def send_batches(
    session: Session, scan: Scan, max_rows: int | None = None
) -> Generator[pa.RecordBatch, None, None]:
    """Yield a scan's rows for a client, in batches that fit one message each.

    The scan advances only as fast as the client reads. Close the generator if the client leaves.
    """
    with closing(scan.batches()) as batches:
        for batch in batches:
            session.context.count("sent", batch)
            for piece in session.context.split_batch(batch, max_rows):
                with session.watchdog.waiting_for_client(batches.close):
                    yield piece


def split_read(session: Session, request: ReadRequest) -> tuple[pa.Schema, list[ReadRequest]]:
    """Return a read's schema, and requests that give its rows in parts, on any server."""
    if request.follow:
        return Follower(session, request).schema, [request]
    scan = prepare_scan(session, request)
    parts = _split_scan(session, scan)
    ticket = replace(request, plan=False, transaction=session.transaction_id)
    return scan.schema, [replace(ticket, part=part) for part in parts]


def _split_scan(session: Session, scan: Scan) -> list[str]:
    """Divide a scan into parts. In a store they stay small, since each reads ahead on its own.

    So do those of a part that is divided again, which are meant for several processes.
    """
    parts, plan = scan.split(), scan.plan
    may_join = len(parts) > 1 and plan.reader.storage.is_local and plan.request.split is None
    if may_join and (size := session.context.part_bytes):
        return list(map(str, plan.splits(max(1, plan.stored_bytes // size))))
    return parts


def read_result_schema(session: Session, request: ReadRequest) -> pa.Schema:
    """Return the schema that a read would give, without reading."""
    return (Follower(session, request) if request.follow else prepare_scan(session, request)).schema


def list_tables(session: Session) -> Iterator[tuple[str, pa.Schema]]:
    """Yield the name and the schema of each table that the user may read."""
    for name in session.table_names():
        try:
            schema = session.table(name).describe().schema
        except NotFoundError:  # dropped since the listing
            continue
        except HudiError:  # a damaged table must not hide the others; reading it says what is wrong
            schema = pa.schema([])
        yield name, schema
