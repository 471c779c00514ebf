"""The result of a write, and the log that gives that result again when the write is retried.

A request that has an id is carried out once, whichever servers it is sent to. Each commit lists
the ids that it served. A request that changed nothing, and so made no commit, leaves a marker
file instead.
"""

import hashlib
import json
import threading
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import takewhile
from typing import NamedTuple

from hudi_flight_engine.commit.conflicts import ReadWriteSet, check_conflicts
from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.runtime.threads import concurrent_map
from hudi_flight_engine.storage.base import Storage, join_path
from hudi_flight_engine.timeline.commit_metadata import RequestOutcome, RequestRecord
from hudi_flight_engine.timeline.instants import Instant
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.timeline.state import TableState
from hudi_flight_engine.timeline.times import UNKNOWN_ZONE

_REMEMBERED_FOR = timedelta(hours=2)
"""An hour is promised; the rest allows for clocks that disagree."""
_NO_OP_FOLDER = ".hoodie/.flight/requests"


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


def build_write_result(
    commit: Instant | None, outcome: RequestOutcome, *, duplicate: bool = False
) -> WriteResult:
    return WriteResult(
        commit.requested if commit else None,
        commit.effective if commit else None,
        *outcome.counts,
        outcome.dropped_columns,
        outcome.warnings,
        duplicate,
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
    """Finds a table's recent requests by their ids. Threads share it."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._commits: OrderedDict[int, Instant] = OrderedDict()
        """The commit of each request, by the hash of its id. The ids are too many to hold."""
        self._state: TableState | None = None
        self._checkpoint = ""
        """Every commit up to this time has been read."""
        self._marker_times: dict[str, datetime | None] = {}
        """When each marker was written, as of the last sweep, so that storage is asked once."""
        self._lock = threading.Lock()

    def find(self, request_id: str, state: TableState, now: datetime) -> EarlierRequest | None:
        """Find the request that had this id, whether or not it made a commit."""
        return self.committed(request_id, state, now) or self.changed_nothing(request_id)

    def committed(self, request_id: str, state: TableState, now: datetime) -> EarlierRequest | None:
        """Find the request that had this id among the recent commits."""
        with self._lock:
            if state is not self._state:
                # What is known of a local timeline's zone may have changed since a commit.
                zone = state.zone if state.config.utc_timeline else UNKNOWN_ZONE
                since = zone.safe_time(now - _REMEMBERED_FOR)
                self._read_new_commits(state, since)
                self._forget_commits_before(since)
            known = self._commits.get(hash(request_id))
        instant = state.history.find_commit(known.requested) if known else None
        commit = state.history.commit(instant) if instant else None
        if commit is None or request_id not in commit.requests:
            return None
        result = build_write_result(instant, commit.requests[request_id], duplicate=True)
        return EarlierRequest(request_id, commit.fingerprint(request_id), result)

    def changed_nothing(self, request_id: str) -> EarlierRequest | None:
        """Find the request that had this id among those that made no commit."""
        with suppress(FileNotFoundError):
            fingerprint = self._storage.read(_no_op_path(request_id)).decode(errors="replace")
            return EarlierRequest(request_id, fingerprint, WriteResult(duplicate=True))
        return None

    def delete_expired_markers(self, now: datetime) -> None:
        """Delete the marker of every request that need not be remembered any more."""
        storage, known = self._storage, self._marker_times

        def is_expired(time: datetime | None) -> bool:
            return time is not None and time < now - _REMEMBERED_FOR

        def read_time(path: str) -> datetime | None:
            # An old one is looked at again, since its id may have been forgotten and used anew.
            time = known.get(path)
            return storage.modified(path) if time is None or is_expired(time) else time

        paths = [join_path(_NO_OP_FOLDER, name) for name in storage.names(_NO_OP_FOLDER)]
        times = concurrent_map(storage, read_time, paths)
        self._marker_times = dict(zip(paths, times, strict=True))
        storage.delete([path for path, time in self._marker_times.items() if is_expired(time)])

    def _read_new_commits(self, state: TableState, since: str) -> None:
        if not self._state or self._state.incarnation is not state.incarnation:
            self._commits, self._checkpoint = OrderedDict(), ""
        after = max(since, self._checkpoint)
        new = takewhile(lambda commit: commit.effective > after, state.history.newest_first())
        for instant in reversed(list(new)):
            for request_id in state.history.commit(instant).requests:
                self._commits[hash(request_id)] = instant
        self._state, self._checkpoint = state, Snapshot(state).checkpoint

    def _forget_commits_before(self, since: str) -> None:
        while self._commits and next(iter(self._commits.values())).effective < since:
            self._commits.popitem(last=False)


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
                buffer.create(_no_op_path(request_id), request.fingerprint.encode())
            context.commit_buffered(now)


def _no_op_path(request_id: str) -> str:
    name = hashlib.sha256(json.dumps(request_id).encode()).hexdigest()[:32]
    return join_path(_NO_OP_FOLDER, name)
