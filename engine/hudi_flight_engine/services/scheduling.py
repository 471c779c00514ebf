"""Running a table's services in the background, from the first time that this process writes it.

The services run in rounds: one soon after a commit, and one every five minutes on an idle table. A
round runs whatever is due, under a lease that keeps other servers from doing the same work, and is
followed by a rest. A table that another engine made gets no services until it is adopted.

A stopping server gives a running service three seconds. A compaction that it leaves unfinished is
taken up by any writer once its heartbeat has run out, two minutes later.
"""

from __future__ import annotations

import json
import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from math import inf

from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.commit.metadata_maintenance import compact_metadata
from hudi_flight_engine.commit.rollback import has_live_heartbeat
from hudi_flight_engine.config.table_config import (
    INLINE_COMPACTION,
    MIB,
    Retention,
    ServicePolicy,
    TableConfig,
)
from hudi_flight_engine.errors import (
    ConflictError,
    HudiError,
    NotFoundError,
    StorageError,
    is_disk_full,
    to_resource_error,
)
from hudi_flight_engine.runtime.runtime import Runtime
from hudi_flight_engine.runtime.threads import log_failures, run_periodically
from hudi_flight_engine.services.archive import archive, is_archival_due
from hudi_flight_engine.services.clean import clean, pending_cleans
from hudi_flight_engine.services.cluster import (
    MAX_SMALL_GROUPS,
    cluster,
    find_busy_groups,
    is_clustering_due,
    join_busy_groups,
)
from hudi_flight_engine.services.compact import (
    CompactionBacklog,
    compact,
    compact_due_slices,
    compact_step,
    is_compaction_due,
    pending_compactions,
)
from hudi_flight_engine.storage.base import Storage
from hudi_flight_engine.timeline.retention import earliest_to_retain, history_horizon
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.timeline.times import epoch_ms
from hudi_flight_engine.write.compactor import CompactionResult
from hudi_flight_engine.write.coordinator import WriteQueue
from hudi_flight_engine.write.recovery import FailedWriteCleaner, run_service, with_retries

_IDLE_SECONDS = 300
"""The longest time between rounds. History expires, and servers die, with no write to say so."""
_RETRY_SECONDS = 10
_LOCAL_REST_SECONDS, _REMOTE_REST_SECONDS = 0.25, 1.0
"""The least rest. A round that archives costs as much as several small commits."""
_REST_PER_WORK = 2
"""A rest is this many times as long as the work, which leaves writers two thirds of the time."""
_COMPACTION_BYTES_PER_WORKER = 128 * MIB
"""How much one round compacts, which takes a second or two."""
_CLEANING_SHARE = 0.02
"""The share of the time that cleaning may take, since a clean lists the whole table."""
_MOVING_INTERVAL = timedelta(minutes=5)
"""The least time between cleans into an extended history, since each writes its index anew."""
_NEEDS_COMPACTING = (
    "the table needs compacting, and no server does that by itself until the table is adopted: "
    "compact it, here or in the engine that maintains it, or hand it over with `hudi-flight adopt`"
)

_log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2

_LEASE_FILE = ".hoodie/.flight/maintenance.json"
MAINTENANCE_LEASE_SECONDS = 30
_RENEW_SECONDS = 10


class TableServiceScheduler:
    """Decides when compaction, clustering, cleaning and archival run on one table."""

    def __init__(
        self, context: TableContext, queue: WriteQueue, cleaner: FailedWriteCleaner
    ) -> None:
        self._context = context
        self._queue = queue
        self._cleaner = cleaner
        self._scheduler = context.runtime.scheduler
        self._lease = MaintenanceLease(context.storage, context.runtime)
        self._round_mutex = threading.Lock()
        self._is_started = False
        self._is_stopped = False
        self._errors: dict[str, str] = {}
        self._next_round = self._work_began = 0.0
        self._not_before: dict[str, float] = {}
        """When each service may run again, by the monotonic clock."""
        self._deferred: list[str] = []
        """The services that were due in the last round, but could not run yet."""
        self._backlog = CompactionBacklog()
        self._cleaned_to: object = None
        """The earliest retained commit, the savepoints and the policy, as of the last clean."""
        self._moved_at = datetime.min.replace(tzinfo=UTC)
        """When files were last due to join the extended history, by the runtime's clock."""
        self._logged_warnings: tuple[str, ...] = ()

    @property
    def last_error(self) -> str | None:
        """The last failure of a service that has not succeeded since."""
        return next(reversed(list(self._errors.values())), None)

    def after_commit(self, config: TableConfig) -> tuple[str, ...]:
        """Start what a write may have made due. Returns warnings for the write's result.

        They are logged too, once, since a SQL statement or a stream has no result to hold them.
        """
        if self.start() and config.flag(INLINE_COMPACTION):
            self.attempt("compaction", self._compact)
        state = None if config.is_adopted else self._context.loader.last_seen
        warnings = self.warnings(Snapshot(state)) if state else ()
        for warning in set(warnings) - set(self._logged_warnings):
            _log.warning("%s: %s", config.name, warning)
        self._logged_warnings = warnings
        return warnings

    def warnings(self, snapshot: Snapshot) -> tuple[str, ...]:
        """Say what is due for a table that is not adopted, and so is left to its owner."""
        with log_failures("looking for logs to compact"):
            if not snapshot.config.is_adopted and is_compaction_due(snapshot):
                return (_NEEDS_COMPACTING,)
        return ()

    def start(self) -> bool:
        """Schedule a round. False if this process runs no background services."""
        if self._is_stopped or not self._context.runtime.maintenance:
            return False
        self._is_started = True
        self._scheduler.schedule(self._job, max(0.0, self._next_round - time.monotonic()))
        return True

    def catch_up(self) -> None:
        """Run a round now, on this thread, even for the services that would still be paused."""
        if self._is_started:
            self._job(immediately=True)

    def stop(self) -> None:
        """Wait for a round that is running, and start no more."""
        self._is_stopped = True
        with self._round_mutex:  # after which no round schedules another
            self._is_started = False
        self._scheduler.cancel(self._job)

    def attempt(self, service: str, work: Callable[[], object]) -> None:
        """Run a service's work. A failure is kept for `describe`, and holds up no other service."""
        try:
            work()
        except Exception as error:
            if self._scheduler.is_closed:
                return  # its threads were taken away
            known = error if isinstance(error, HudiError) else to_resource_error(error)
            _log.warning("%s failed: %s", service, known or error, exc_info=not known)
            self._errors.pop(service, None)
            self._errors[service] = f"{service} failed: {known or 'internal error'}"
            self._not_before[service] = time.monotonic() + _RETRY_SECONDS
        else:
            self._errors.pop(service, None)

    def _job(self, immediately: bool = False) -> None:
        """Run one round, and schedule the next."""
        with self._round_mutex:
            if self._is_stopped:
                return
            if immediately:
                self._not_before.clear()
            self._work_began, self._deferred = time.monotonic(), []
            self.attempt("maintenance", partial(self._run_round, immediately))
            now = time.monotonic()
            min_rest = (
                _LOCAL_REST_SECONDS if self._context.storage.is_local else _REMOTE_REST_SECONDS
            )
            rest = max(min_rest, _REST_PER_WORK * (now - self._work_began))
            self._next_round = now + min(rest, _RETRY_SECONDS)
            if self._is_started:
                waits = [self._not_before.get(service, now) - now for service in self._deferred]
                self._scheduler.schedule(self._job, min([_IDLE_SECONDS, *waits]))

    def _run_round(self, is_awaited: bool) -> None:
        try:
            due = self._find_due_services(Snapshot(self._context.current()), is_awaited)
        except NotFoundError:
            self._is_started = False  # it was dropped
            return
        now = time.monotonic()
        self._deferred = [service for service in due if self._not_before.get(service, now) > now]
        ready = [service for service in due if service not in self._deferred]
        if not ready:
            return
        with self._lease.attempt() as is_ours:
            for service in ready:
                if not is_ours:
                    self._not_before[service] = now + _RETRY_SECONDS
                    self._deferred.append(service)
                elif not (self._is_stopped or self._scheduler.is_closed):
                    self.attempt(service, due[service])

    def _find_due_services(
        self, snapshot: Snapshot, is_awaited: bool
    ) -> dict[str, Callable[[], object]]:
        """The services that may have work, by name, in the order in which they help each other."""
        context = self._context
        due: dict[str, Callable[[], object]] = {}
        if not snapshot.config.is_adopted:
            return due
        if snapshot.state.timeline.pending:
            due["recovery"] = self._recover
        if find_busy_groups(snapshot):
            join = partial(join_busy_groups, between_writes=self._between_writes)
            due["joining file groups"] = partial(self._run_if_adopted, join)
        if self._backlog or is_compaction_due(snapshot):
            step_bytes = context.runtime.workers * _COMPACTION_BYTES_PER_WORKER
            due["compaction"] = partial(self._compact_step, inf if is_awaited else step_bytes)
        if is_clustering_due(snapshot):
            due["clustering"] = partial(cluster, context, min_groups=MAX_SMALL_GROUPS)
        if context.metadata.awaits_compaction:
            due["compacting the indexes"] = partial(self._run_if_adopted, compact_metadata)
        is_rested = abs(context.runtime.clock() - self._moved_at) >= _MOVING_INTERVAL
        if ServicePolicy.from_config(snapshot.config).cleans and is_rested:
            due["cleaning"] = self._clean
        if is_archival_due(snapshot):
            due["archival"] = partial(self._run_if_adopted, archive)
        return due

    def _run_if_adopted(self, service: Callable[[TableContext], object]) -> None:
        """Run a service with retries. The table's owner may take it back between attempts."""

        def attempt(snapshot: Snapshot) -> None:
            if snapshot.config.is_adopted:
                service(self._context)

        with_retries(self._context, attempt, may_hold_lock=False)

    @contextmanager
    def _between_writes(self) -> Iterator[None]:
        """Take a turn among the writes.

        The wait earns no rest, or slow commits would get fewer file groups joined, and so grow
        slower still.
        """
        asked = time.monotonic()
        with self._queue.between_writes():
            self._work_began += time.monotonic() - asked
            yield

    def _recover(self) -> None:
        self._not_before["recovery"] = time.monotonic() + _RETRY_SECONDS
        self._cleaner.run(self._context.current())

    def _compact(self) -> None:
        if is_compaction_due(Snapshot(self._context.current())):
            self._run_if_adopted(compact_due_slices)

    def _compact_step(self, max_bytes: float) -> None:
        """Compact, and then pause only compaction. The other services cannot wait that long."""
        started = time.monotonic()
        step = self._backlog.take_step(Snapshot(self._context.current()), max_bytes)
        if self._backlog:
            self._deferred.append("compaction")
        if step:
            self._run_if_adopted(partial(compact_step, step=step, queue=self._queue))
        now = time.monotonic()
        self._not_before["compaction"] = now + min(_REST_PER_WORK * (now - started), _IDLE_SECONDS)
        self._work_began += now - started

    def _clean(self) -> None:
        """Clean, unless nothing has expired or changed since the last time."""
        context, started = self._context, time.monotonic()
        state, now = context.current(), context.runtime.clock()
        retention = Retention.from_config(state.config)
        earliest = earliest_to_retain(state, retention, now)
        extent = earliest, state.timeline.savepoints, retention
        is_due = pending_cleans(state) or (earliest and extent != self._cleaned_to)
        if earliest and retention.extended_days and not is_due:
            horizon = history_horizon(state, retention, earliest, now)
            is_due = state.extended_history().first_superseded <= horizon.requested
        if is_due:
            self._run_if_adopted(clean)
            self._cleaned_to = extent
        if earliest and retention.extended_days:
            self._moved_at = now
        rest = (time.monotonic() - started) / _CLEANING_SHARE
        self._not_before["cleaning"] = time.monotonic() + min(max(1.0, rest), _IDLE_SECONDS)


class CompactionRequests:
    """The compactions that callers ask for, whether or not they wait for them.

    Requests that do not wait are numbered, and one background run serves all that came before it.
    """

    def __init__(self, context: TableContext, services: TableServiceScheduler) -> None:
        self._context = context
        self._service_scheduler = services
        self._condition = threading.Condition()
        self._num_requested = 0
        self._num_served = 0
        self._last_plan: tuple[int, CompactionResult] = 0, CompactionResult()
        """The last plan, and how many requests it answers."""
        self._failure: Exception | None = None

    def run(
        self, on_planned: Callable[[CompactionResult], None] = lambda _: None
    ) -> CompactionResult:
        """Compact on this thread, and return when that is done."""
        finished: list[CompactionResult] = []
        return run_service(self._context, lambda context: compact(context, finished, on_planned))

    def start(self) -> CompactionResult:
        """Start a compaction in the background, and return its plan as soon as there is one."""
        pending = pending_compactions(self._context.current())
        with self._condition:
            self._num_requested += 1
            number = self._num_requested
            self._context.runtime.scheduler.schedule(self._job)
            if pending:
                return pending[0]
            self._wait_until(lambda: max(self._last_plan[0], self._num_served) >= number)
            if self._last_plan[0] >= number:
                return self._last_plan[1]
            self._raise_failure()
        return CompactionResult()

    def wait(self) -> None:
        """Wait until no compaction is due or running here, or running on another server.

        Raises the error of one that was not waited for.
        """
        context = self._context
        with self._condition:
            number = self._num_requested
            self._wait_until(lambda: self._num_served >= number)
            self._raise_failure()
        self._service_scheduler.catch_up()
        for running in pending_compactions(context.current()):
            began = running.requested_time or ""
            while began in context.current().timeline.pending and has_live_heartbeat(
                context, began
            ):
                self._check_open()
                context.runtime.sleep(_POLL_SECONDS)

    def stop(self) -> None:
        """Cancel a run that has not begun, and release those that wait for it."""
        self._context.runtime.scheduler.cancel(self._job)
        with self._condition:
            self._num_served = self._num_requested
            self._condition.notify_all()

    def _job(self) -> None:
        with self._condition:
            number, self._failure = self._num_requested, None

        def on_planned(plan: CompactionResult) -> None:
            with self._condition:
                self._last_plan = number, plan
                self._condition.notify_all()

        def work() -> None:
            try:
                self.run(on_planned)
            except Exception as error:
                self._failure = error
                raise

        self._service_scheduler.attempt("compaction", work)
        with self._condition:
            self._num_served = number
            self._condition.notify_all()

    def _wait_until(self, has_happened: Callable[[], bool]) -> None:
        while not self._condition.wait_for(has_happened, _POLL_SECONDS):
            self._check_open()

    def _check_open(self) -> None:
        if self._context.runtime.scheduler.is_closed:
            raise ConflictError("background work has been stopped; try again elsewhere")

    def _raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure:
            raise failure


class MaintenanceLease:
    """The lease by which one server at a time runs a table's services.

    It only spares duplicate work: every service is safe beside another run of itself. It runs out
    soon after its holder dies, and any other server that has written the table then takes over.
    """

    def __init__(self, storage: Storage, runtime: Runtime) -> None:
        self._storage = storage
        self._runtime = runtime
        self._tag: str | None = None

    @contextmanager
    def attempt(self) -> Iterator[bool]:
        """Hold the lease for a block if it is free. The block is told whether it was."""
        found = self._storage.load(_LEASE_FILE)
        is_ours = found is not None and found.tag == self._tag
        if found and not is_ours and self._is_live(found.data):
            yield False
            return
        self._tag = found.tag if found else None
        try:
            is_taken = self._write(MAINTENANCE_LEASE_SECONDS)
            may_work = is_taken
        except StorageError as error:
            if not is_disk_full(error):
                raise
            is_taken, may_work = False, True  # only a clean can make room for the lease
        if not is_taken:
            self._tag = None
            yield may_work
            return
        try:
            with run_periodically(
                _RENEW_SECONDS, lambda: self._write(MAINTENANCE_LEASE_SECONDS), "renewing a lease"
            ):
                yield True
        finally:
            with log_failures("releasing the maintenance lease"):
                self._write(0)

    def _is_live(self, data: bytes) -> bool:
        with suppress(KeyError, TypeError, ValueError):
            return int(json.loads(data)["until"]) > epoch_ms(self._runtime.clock())
        return False

    def _write(self, seconds: int) -> bool:
        until = epoch_ms(self._runtime.clock()) + 1000 * seconds if seconds else 0
        data = json.dumps({"until": until, "nonce": self._runtime.new_uuid()}).encode()
        tag = self._storage.swap(_LEASE_FILE, data, self._tag)
        self._tag = tag or self._tag
        return tag is not None
