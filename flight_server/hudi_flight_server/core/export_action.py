"""The action that writes a read as files, under one of the server's export roots."""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from typing import Any

from hudi_flight.protocol.requests import ExportRequest
from hudi_flight_engine import Scan
from hudi_flight_engine.errors import InvalidRequestError, SchemaMismatchError, did_you_mean
from hudi_flight_server.core.auth import Role
from hudi_flight_server.core.export.destination import ExportDestination
from hudi_flight_server.core.export.job import BUFFER_BYTES, ExportJob, ExportReport, ExportStep
from hudi_flight_server.core.read import Batches, Follower, open_scan
from hudi_flight_server.core.session import Session

_HEARTBEAT_SECONDS = 1.0
_LEAST_BUFFER_BYTES = 1 << 20
_BUFFER_COPIES = 3
"""Rows are joined, sorted and encoded while the buffer still holds them."""


def export(catalog: Session, request: ExportRequest) -> dict[str, Any]:
    with _job(catalog, request) as job:
        scan = open_scan(catalog, request)
        job.expect(scan.schema)
        with closing(_while_wanted(catalog, request, scan)) as batches:
            for batch in batches:
                job.add(batch)
        return asdict(job.commit((scan.schema.metadata or {})[b"hudi.checkpoint"].decode()))


def follow(
    catalog: Session, request: ExportRequest, is_closing: Callable[[], bool]
) -> Iterator[dict[str, Any]]:
    """A result whenever files are settled, until the client leaves.

    Results with no files come at the start and as heartbeats: a client that is waiting for one
    can neither cancel nor be interrupted.
    """
    with _job(catalog, request) as job:
        follower = Follower(catalog, request)
        job.expect(follower.feed.schema)
        checkpoint, next_beat = follower.feed.checkpoint, 0.0
        with closing(_steps(catalog, request, follower, job.timeout, is_closing)) as steps:
            for step in steps:
                catalog.caller.require(Role.ADMIN, request.table)  # a follower needs only `read`
                if report := job.follow(step):
                    checkpoint = report.checkpoint
                if report or time.monotonic() >= next_beat:
                    yield asdict(report or ExportReport([], 0, 0, checkpoint))
                    next_beat = time.monotonic() + _HEARTBEAT_SECONDS


def _steps(
    catalog: Session,
    request: ExportRequest,
    follower: Follower,
    timeout: float,
    is_closing: Callable[[], bool],
) -> Generator[ExportStep, None, None]:
    """A feed has one schema, so a change of it calls for a new feed."""
    heartbeat = min(_HEARTBEAT_SECONDS, timeout / 4)
    while True:
        feed = follower.feed
        try:
            yield from follower.steps(
                is_closing, lambda scan: _while_wanted(catalog, request, scan), heartbeat
            )
            return
        except SchemaMismatchError:
            follower = Follower(catalog, replace(request, start=feed.checkpoint))
            if follower.feed.schema.equals(feed.schema):
                raise


def _while_wanted(catalog: Session, request: ExportRequest, scan: Scan) -> Batches:
    with closing(scan.batches()) as batches:
        for batch in batches:
            catalog.caller.require(Role.ADMIN, request.table)
            if catalog.is_cancelled():
                raise InvalidRequestError("the export was cancelled")
            yield batch


@contextmanager
def _job(catalog: Session, request: ExportRequest) -> Iterator[ExportJob]:
    """Like an upload, it makes do with little memory rather than wait for more."""
    root, folder = _place_of(catalog, request.to)
    settings = catalog.settings
    reserved = list(filter(None, [settings.warehouse, *settings.tables.values()]))
    destination = ExportDestination(root, folder, settings.storage_options, reserved)
    memory = catalog.runtime.memory
    wanted = min(_BUFFER_COPIES * BUFFER_BYTES, memory.step_bytes)
    held = wanted if memory.try_hold(wanted) else 0
    try:
        with ExportJob(
            request, destination, max(held // _BUFFER_COPIES, _LEAST_BUFFER_BYTES)
        ) as job:
            yield job
    finally:
        memory.release(held)


def _place_of(catalog: Session, to: str) -> tuple[str, str]:
    roots = catalog.settings.export_roots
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
