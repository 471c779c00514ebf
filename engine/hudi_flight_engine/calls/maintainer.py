"""Background maintenance of a table, from the first time that this process writes to it.

A table that another engine made gets none until it is adopted.
"""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial

from hudi_flight_engine.calls.clustering import cluster
from hudi_flight_engine.calls.upkeep import Upkeep
from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.commit.indexing.compaction import compact_metadata
from hudi_flight_engine.config.maintenance import INLINE, Policy, Retention
from hudi_flight_engine.config.table import TableConfig
from hudi_flight_engine.errors import HudiError, NotFoundError, to_resource_error
from hudi_flight_engine.runtime.scheduler import log_failures
from hudi_flight_engine.services.archive import archive
from hudi_flight_engine.services.backlog import (
    MOST_SMALL_GROUPS,
    busy_groups,
    is_archival_due,
    is_clustering_due,
    is_compaction_due,
    slices_to_compact,
)
from hudi_flight_engine.services.clean import clean, pending_cleans
from hudi_flight_engine.services.cluster import join_busy_groups
from hudi_flight_engine.services.compact import compact_chosen
from hudi_flight_engine.services.lease import MaintenanceLease
from hudi_flight_engine.services.retention import earliest_to_retain
from hudi_flight_engine.services.retry import with_retries
from hudi_flight_engine.timeline.snapshot import Snapshot

_IDLE_SECONDS = 300
"""History expires by the clock, and other servers die, without any write to say so."""
_RETRY_SECONDS = 10
_LOCAL_REST_SECONDS, _REMOTE_REST_SECONDS = 0.05, 1.0
_REST_PER_WORK = 2
"""Which leaves two thirds of the time to writers alone."""
_CLEANING_SHARE = 0.02
"""Of the time, since a clean lists the whole table."""
_NEEDS_COMPACTING = (
    "the table needs compacting, and no server does that by itself until the table is adopted: "
    "compact it, here or in the engine that maintains it, or hand it over with `hudi-flight adopt`"
)

_log = logging.getLogger(__name__)


class Maintainer:
    def __init__(self, context: TableContext, upkeep: Upkeep) -> None:
        self._context = context
        self._upkeep = upkeep
        self._scheduler = context.runtime.scheduler
        self._lease = MaintenanceLease(context.storage, context.runtime)
        self._in_round = threading.Lock()
        self._is_started = False
        self._is_stopped = False
        self._errors: dict[str, str] = {}
        self._next_round = self._work_began = 0.0
        self._not_before: dict[str, float] = {}
        self._put_off: list[str] = []
        self._cleaned_to: object = None
        self._logged: tuple[str, ...] = ()

    @property
    def last_error(self) -> str | None:
        """Of a service that has not succeeded since."""
        return next(reversed(list(self._errors.values())), None)

    def after_commit(self, config: TableConfig) -> tuple[str, ...]:
        """Start what a write may have made due. Returns warnings for the write's result.

        They are logged too, once, since a SQL statement or a stream has no result to hold them.
        """
        if self.start() and config.flag(INLINE):
            self.attempt("compaction", self._compact)
        state = None if config.is_adopted else self._context.loader.last_seen
        warnings = self.warnings(Snapshot(state)) if state else ()
        for warning in set(warnings) - set(self._logged):
            _log.warning("%s: %s", config.name, warning)
        self._logged = warnings
        return warnings

    def warnings(self, snapshot: Snapshot) -> tuple[str, ...]:
        """What is due for a table that is not adopted, and so is left to its owner."""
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
        """Do now what would be done soon."""
        if self._is_started:
            self._job(at_once=True)

    def stop(self) -> None:
        self._is_stopped = True
        with self._in_round:  # after which no round schedules another
            self._is_started = False
        self._scheduler.cancel(self._job)

    def attempt(self, service: str, work: Callable[[], object]) -> None:
        """A failure is kept for `describe`, and holds up no other service."""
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

    def _job(self, at_once: bool = False) -> None:
        with self._in_round:
            if self._is_stopped:
                return
            if at_once:
                self._not_before.clear()
            self._work_began, self._put_off = time.monotonic(), []
            self.attempt("maintenance", self._round)
            now = time.monotonic()
            least = _LOCAL_REST_SECONDS if self._context.storage.is_local else _REMOTE_REST_SECONDS
            rest = max(least, _REST_PER_WORK * (now - self._work_began))
            self._next_round = now + min(rest, _RETRY_SECONDS)
            if self._is_started:
                waits = [self._not_before.get(service, now) - now for service in self._put_off]
                self._scheduler.schedule(self._job, min([_IDLE_SECONDS, *waits]))

    def _round(self) -> None:
        try:
            due = self._services(Snapshot(self._context.current()))
        except NotFoundError:
            self._is_started = False  # it was dropped
            return
        now = time.monotonic()
        self._put_off = [service for service in due if self._not_before.get(service, now) > now]
        ready = [service for service in due if service not in self._put_off]
        if not ready:
            return
        with self._lease.attempt() as is_ours:
            for service in ready:
                if not is_ours:
                    self._not_before[service] = now + _RETRY_SECONDS
                    self._put_off.append(service)
                elif not (self._is_stopped or self._scheduler.is_closed):
                    self.attempt(service, due[service])

    def _services(self, snapshot: Snapshot) -> dict[str, Callable[[], object]]:
        """Those that may have something to do, in the order in which they help each other."""
        context = self._context
        due: dict[str, Callable[[], object]] = {}
        if not snapshot.config.is_adopted:
            return due
        if snapshot.state.timeline.pending:
            due["recovery"] = self._recover
        if busy_groups(snapshot):
            due["joining file groups"] = partial(self._run, join_busy_groups)
        if is_compaction_due(snapshot):
            due["compaction"] = self._compact_in_background
        if is_clustering_due(snapshot):
            due["clustering"] = partial(cluster, context, least_groups=MOST_SMALL_GROUPS)
        if context.metadata.awaits_compaction:
            due["compacting the indexes"] = partial(self._run, compact_metadata)
        if Policy.of(snapshot.config).cleans:
            due["cleaning"] = self._clean
        if is_archival_due(snapshot):
            due["archival"] = partial(self._run, archive)
        return due

    def _run(self, service: Callable[[TableContext], object]) -> None:
        """Each attempt looks again, since the owner may take the table back during a round."""

        def attempt(snapshot: Snapshot) -> None:
            if snapshot.config.is_adopted:
                service(self._context)

        with_retries(self._context, attempt, may_hold_lock=False)

    def _recover(self) -> None:
        self._not_before["recovery"] = time.monotonic() + _RETRY_SECONDS
        self._upkeep.run(self._context.current())

    def _compact(self, *, background: bool = False) -> None:
        if is_compaction_due(Snapshot(self._context.current())):
            self._run(partial(compact_chosen, choose=slices_to_compact, background=background))

    def _compact_in_background(self) -> None:
        """It rests by itself, since the other services cannot wait as long."""
        started = time.monotonic()
        self._compact(background=True)
        now = time.monotonic()
        self._not_before["compaction"] = now + min(_REST_PER_WORK * (now - started), _IDLE_SECONDS)
        self._work_began += now - started

    def _clean(self) -> None:
        context, started = self._context, time.monotonic()
        state = context.current()
        earliest = earliest_to_retain(state, Retention.of(state.config), context.runtime.clock())
        extent = earliest, state.timeline.savepoints
        if pending_cleans(state) or (earliest and extent != self._cleaned_to):
            self._run(clean)
            self._cleaned_to = extent
        rest = (time.monotonic() - started) / _CLEANING_SHARE
        self._not_before["cleaning"] = time.monotonic() + min(max(1.0, rest), _IDLE_SECONDS)
