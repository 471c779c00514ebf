"""What a write reports."""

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


@dataclass(frozen=True)
class WriteResult:
    """The times are None if nothing changed, so that no commit was made."""

    requested_time: str | None = None
    completion_time: str | None = None
    """Table version 6 records none, and orders commits by the requested time, given again here."""
    num_inserts: int = 0
    num_updates: int = 0
    num_deletes: int = 0
    dropped_columns: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    duplicate: bool = False
    """The request was carried out before, and this is its result of then."""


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


_REMEMBERED_FOR = timedelta(hours=2)
"""An hour is promised; the rest allows for clocks that disagree."""
_MARKER_FOLDER = ".hoodie/.flight/requests"


class EarlierRequest(NamedTuple):
    """A request that was carried out under some id."""

    request_id: str
    fingerprint: str
    """Empty if its record has none."""
    result: WriteResult

    def repeated_by(self, fingerprint: str) -> WriteResult:
        """The answer to a request with the same id, which is refused unless it asks the same."""
        if self.fingerprint in ("", fingerprint):
            return self.result
        time = self.result.requested_time
        raise InvalidRequestError(
            f"the request id {json.dumps(self.request_id)} was used by a different request, which "
            f"{f'was committed at {time}' if time else 'changed nothing'}; nothing was written "
            "now, so give this request an id of its own"
        )


class RequestLog:
    """A commit lists its requests. One that made no commit leaves a marker file instead."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._commits: OrderedDict[int, Instant] = OrderedDict()
        """By the hash of a request's id. Ids and results are too many to hold."""
        self._state: TableState | None = None
        self._checkpoint = ""
        """Every commit up to this time has been read."""
        self._marker_times: dict[str, datetime | None] = {}
        """As of the last sweep, so that storage is asked about each marker only once."""
        self._lock = threading.Lock()

    def find(self, request_id: str, state: TableState, now: datetime) -> EarlierRequest | None:
        return self.committed(request_id, state, now) or self.changed_nothing(request_id)

    def committed(self, request_id: str, state: TableState, now: datetime) -> EarlierRequest | None:
        with self._lock:
            if state is not self._state:
                # What is known of a local timeline's zone may have changed since a commit.
                zone = state.zone if state.config.utc_timeline else UNKNOWN_ZONE
                since = zone.safe_time(now - _REMEMBERED_FOR)
                self._catch_up(state, since)
                self._forget_before(since)
            known = self._commits.get(hash(request_id))
        instant = state.history.find_commit(known.requested) if known else None
        commit = state.history.commit(instant) if instant else None
        if commit is None or request_id not in commit.requests:
            return None
        result = build_write_result(instant, commit.requests[request_id], duplicate=True)
        return EarlierRequest(request_id, commit.fingerprint(request_id), result)

    def changed_nothing(self, request_id: str) -> EarlierRequest | None:
        with suppress(FileNotFoundError):
            fingerprint = self._storage.read(_marker_path(request_id)).decode(errors="replace")
            return EarlierRequest(request_id, fingerprint, WriteResult(duplicate=True))
        return None

    def forget_old(self, now: datetime) -> None:
        """Delete every marker whose request need not be remembered any more."""
        storage, known = self._storage, self._marker_times

        def is_old(time: datetime | None) -> bool:
            return time is not None and time < now - _REMEMBERED_FOR

        def time_of(path: str) -> datetime | None:
            # An old one is looked at again, since its id may have been forgotten and used anew.
            time = known.get(path)
            return storage.modified(path) if time is None or is_old(time) else time

        paths = [join_path(_MARKER_FOLDER, name) for name in storage.names(_MARKER_FOLDER)]
        self._marker_times = dict(zip(paths, concurrent_map(storage, time_of, paths), strict=True))
        storage.delete([path for path, time in self._marker_times.items() if is_old(time)])

    def _catch_up(self, state: TableState, since: str) -> None:
        if not self._state or self._state.incarnation is not state.incarnation:
            self._commits, self._checkpoint = OrderedDict(), ""
        after = max(since, self._checkpoint)
        new = takewhile(lambda commit: commit.effective > after, state.history.newest_first())
        for instant in reversed(list(new)):
            for request_id in state.history.commit(instant).requests:
                self._commits[hash(request_id)] = instant
        self._state, self._checkpoint = state, Snapshot(state).checkpoint

    def _forget_before(self, since: str) -> None:
        while self._commits and next(iter(self._commits.values())).effective < since:
            self._commits.popitem(last=False)


def record_no_op_requests(
    context: TableContext,
    planned: TableState,
    read_write_set: ReadWriteSet,
    requests: Mapping[str, RequestRecord],
) -> None:
    """Like a commit, so that a repeat which is running at the same time cannot change rows."""
    with context.lock.held():
        now = context.current()
        check_conflicts(planned, now, read_write_set)
        with context.buffering() as buffer:
            for request_id, request in requests.items():
                buffer.create(_marker_path(request_id), request.fingerprint.encode())
            context.commit_buffered(now)


def _marker_path(request_id: str) -> str:
    return join_path(
        _MARKER_FOLDER, hashlib.sha256(json.dumps(request_id).encode()).hexdigest()[:32]
    )
