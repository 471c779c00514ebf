"""The result of a write, and the log that gives that result again when the write is repeated.

A request that has an id is carried out once, whichever servers it is sent to, for as long as the
table keeps history. `request_history` says where the ids are kept.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from hudi_flight_engine.commit.conflicts import ReadWriteSet, check_conflicts
from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.commit.request_history import CommittedRequests, NoOpRequests, marker_path
from hudi_flight_engine.commit.request_index import Digest, IndexEntry
from hudi_flight_engine.errors import HudiError, InvalidRequestError
from hudi_flight_engine.runtime.threads import concurrent_pair
from hudi_flight_engine.timeline.commit_metadata import RequestOutcome, RequestRecord
from hudi_flight_engine.timeline.instants import Instant
from hudi_flight_engine.timeline.state import TableState


@dataclass(frozen=True)
class WriteResult:
    """What a write did. The times are None if nothing changed, so that no commit was made."""

    requested_time: str | None = None
    completion_time: str | None = None
    """Table version 6 records none, and orders commits by the requested time, given again here."""
    num_inserts: int = 0
    num_updates: int = 0
    num_deletes: int = 0
    dropped_columns: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    duplicate: bool = False
    """Whether the request had been carried out before, so that this is its earlier result."""


def build_write_result(commit: Instant | None, outcome: RequestOutcome) -> WriteResult:
    return WriteResult(
        commit.requested if commit else None,
        commit.effective if commit else None,
        *outcome.counts,
        outcome.dropped_columns,
        outcome.warnings,
    )


class EarlierRequest(NamedTuple):
    """A request that has already been carried out."""

    request_id: str
    fingerprint: str
    """A hash of what it asked for; empty if none was recorded."""
    result: WriteResult

    def repeated_by(self, fingerprint: str) -> WriteResult:
        """Answer a new request with the same id. It is refused unless it asks for the same."""
        if self.fingerprint in ("", fingerprint):
            return self.result
        time = self.result.requested_time
        raise InvalidRequestError(
            f"the request id {json.dumps(self.request_id)} was used by a different request, which "
            f"{f'was committed at {time}' if time else 'changed nothing'}; nothing was written "
            "now, so give this request an id of its own"
        )


class IdempotencyLog:
    """Finds a table's earlier requests by their ids. Threads share it."""

    def __init__(self, context: TableContext) -> None:
        self._storage = context.storage
        self._committed = CommittedRequests(context)
        self._no_ops = NoOpRequests(context)
        self._loader = context.loader
        self._prefetched: dict[tuple[str, TableState], EarlierRequest | None] = {}

    def prefetch(self, request_id: str | None) -> None:
        """Ask an object store for an id now, on the guess that the table has not changed."""
        self._prefetched, state = {}, self._loader.last_seen
        if request_id and state and not self._storage.is_local:
            with suppress(HudiError):  # `find` will meet it again
                self._prefetched = {(request_id, state): self.changed_nothing(request_id, state)}

    def find(self, request_id: str, state: TableState) -> EarlierRequest | None:
        """Find the request that had this id, whether or not it made a commit."""
        return self.committed(request_id, state) or self.changed_nothing(request_id, state)

    def committed(self, request_id: str, state: TableState) -> EarlierRequest | None:
        """Find the request that had this id among those that made a commit."""
        entry = self._committed.find(Digest.of(request_id), state)
        return _to_earlier_request(request_id, entry) if entry else None

    def changed_nothing(self, request_id: str, state: TableState) -> EarlierRequest | None:
        """Find the request that had this id among those that made no commit."""
        with suppress(KeyError):
            return self._prefetched.pop((request_id, state))
        entry = self._no_ops.find(Digest.of(request_id), state)
        return _to_earlier_request(request_id, entry) if entry else None

    def follow(self, state: TableState) -> None:
        """Take note of new commits while they are cached. Every write calls it, id or no id."""
        self._committed.follow(state)

    def sweep(self, state: TableState) -> None:
        """Index the requests of the last minutes, and delete those that have expired."""
        sweeps = partial(self._committed.sweep, state), partial(self._no_ops.sweep, state)
        concurrent_pair(self._storage, *sweeps)


def _to_earlier_request(request_id: str, entry: IndexEntry) -> EarlierRequest:
    (counts, dropped_columns, warnings), completed = entry.outcome, entry.requested and entry.time
    result = WriteResult(
        entry.requested, completed, *counts, dropped_columns, warnings, duplicate=True
    )
    return EarlierRequest(request_id, entry.fingerprint, result)


def record_no_op_requests(
    context: TableContext,
    planned: TableState,
    read_write_set: ReadWriteSet,
    requests: Mapping[str, RequestRecord],
) -> None:
    """Write the markers of requests that changed nothing.

    They are validated and fenced like a commit, so that a retry which is running at the same time
    cannot go on to change rows.
    """
    with context.lock.held():
        now = context.current()
        check_conflicts(planned, now, read_write_set)
        with context.buffering() as buffer:
            for request_id, request in requests.items():
                buffer.create(marker_path(Digest.of(request_id)), request.fingerprint.encode())
            context.commit_buffered(now)
