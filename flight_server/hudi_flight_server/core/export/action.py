"""The `export` action, which writes a read as files under one of the server's export roots.

An export needs the admin role for as long as it runs, so the role is checked for every batch.
"""

import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from typing import Any

import pyarrow as pa

from hudi_flight.protocol.requests import ExportRequest
from hudi_flight_engine import Scan
from hudi_flight_engine.errors import InvalidRequestError, SchemaMismatchError, did_you_mean
from hudi_flight_server.core.auth import Role
from hudi_flight_server.core.export.destination import ExportDestination
from hudi_flight_server.core.export.job import BUFFER_BYTES, ExportJob, ExportReport, ExportStep
from hudi_flight_server.core.read import Follower, prepare_scan
from hudi_flight_server.core.session import Session
from hudi_flight_server.settings import Settings

_HEARTBEAT_SECONDS = 1.0
_MIN_BUFFER_BYTES = 1 << 20
_BUFFER_COPIES = 3
"""Rows are joined, sorted and encoded while the buffer still holds them."""


def export_once(session: Session, request: ExportRequest) -> dict[str, Any]:
    """Write the rows of one scan as files, and report them."""
    with _open_job(session, request) as job:
        scan = prepare_scan(session, request)
        job.expect(scan.schema)
        with closing(_read_batches(session, request, scan)) as batches:
            for batch in batches:
                job.add(batch)
        return asdict(job.commit((scan.schema.metadata or {})[b"hudi.checkpoint"].decode()))


def export_continuously(session: Session, request: ExportRequest) -> Iterator[dict[str, Any]]:
    """Follow a table until the client leaves, and yield a report whenever files are published.

    Reports with no files come at the start and as heartbeats, since a client that is waiting for
    a result can neither cancel nor be interrupted.
    """
    with _open_job(session, request) as job:
        follower = Follower(session, request)
        job.expect(follower.schema)
        checkpoint, next_heartbeat = follower.checkpoint, 0.0
        with closing(_follow(session, request, follower, job.timeout)) as steps:
            for step in steps:
                session.require(Role.ADMIN, request.table)  # the follower checks only `read`
                if report := job.follow(step):
                    checkpoint = report.checkpoint
                if report or time.monotonic() >= next_heartbeat:
                    yield asdict(report or ExportReport([], 0, 0, checkpoint))
                    next_heartbeat = time.monotonic() + _HEARTBEAT_SECONDS


def _follow(
    session: Session, request: ExportRequest, follower: Follower, file_timeout: float
) -> Generator[ExportStep, None, None]:
    """Yield batches and checkpoints. A follower has one schema, so a change takes a new one."""
    heartbeat_seconds = min(_HEARTBEAT_SECONDS, file_timeout / 4)
    while True:
        try:
            with closing(follower.scans(heartbeat_seconds)) as scans:
                for scan in scans:
                    if scan is not None:
                        yield from _read_batches(session, request, scan)
                    yield follower.checkpoint
            return
        except SchemaMismatchError:
            old_schema = follower.schema
            follower = Follower(session, replace(request, start=follower.checkpoint))
            if follower.schema.equals(old_schema):
                raise


def _read_batches(
    session: Session, request: ExportRequest, scan: Scan
) -> Generator[pa.RecordBatch, None, None]:
    """Yield a scan's batches for as long as the client stays and its user is an admin."""
    with closing(scan.batches()) as batches:
        for batch in batches:
            session.require(Role.ADMIN, request.table)
            if session.is_cancelled():
                raise InvalidRequestError("the export was cancelled")
            yield batch


@contextmanager
def _open_job(session: Session, request: ExportRequest) -> Iterator[ExportJob]:
    """Start an export. Like an upload, it makes do with little memory rather than wait for more."""
    settings, memory = session.settings, session.runtime.memory
    root, folder = _resolve_destination(settings, request.to)
    reserved = list(filter(None, [settings.warehouse, *settings.tables.values()]))
    destination = ExportDestination(root, folder, settings.storage_options, reserved)
    wanted = min(_BUFFER_COPIES * BUFFER_BYTES, memory.step_bytes)
    held = wanted if memory.try_hold(wanted) else 0
    try:
        with ExportJob(request, destination, max(held // _BUFFER_COPIES, _MIN_BUFFER_BYTES)) as job:
            yield job
    finally:
        memory.release(held)


def _resolve_destination(settings: Settings, to: str) -> tuple[str, str]:
    """Split `ROOT/folder` into the location of that export root, and a folder within it."""
    roots = settings.export_roots
    if not roots:
        raise InvalidRequestError("the server exports nothing, since it has no --export-root")
    name, *parts = to.removesuffix("/").split("/")
    if name not in roots:
        advice = did_you_mean(name, roots) or f"; the roots are {', '.join(sorted(roots))}"
        raise InvalidRequestError(f'"to" is ROOT/folder, and there is no root "{name}"{advice}')
    if any(part in ("", ".", "..") or "\\" in part or not part.isprintable() for part in parts):
        raise InvalidRequestError(
            'a folder in "to" cannot be empty, "." or "..", or hold a backslash or a control code'
        )
    return roots[name], "/".join(parts)
