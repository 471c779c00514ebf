"""Cleaning up after writers that failed, which a writer does before it writes. Reads never do."""

from datetime import datetime, timedelta
from functools import partial

from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.commit.idempotency import IdempotencyLog
from hudi_flight_engine.commit.rollback import is_dead, remove_leftovers, roll_back_dead_writes
from hudi_flight_engine.runtime.threads import concurrent_pair, log_failures
from hudi_flight_engine.timeline.instants import COMPACTION, Instant
from hudi_flight_engine.timeline.plans import is_our_plan
from hudi_flight_engine.timeline.state import TableState
from hudi_flight_engine.timeline.table_properties import is_settings_copy_stale
from hudi_flight_engine.write.compactor import finish_pending_compactions
from hudi_flight_engine.write.definition import repair_settings
from hudi_flight_engine.write.staged_files import StagedFiles

_PENDING_INTERVAL = timedelta(seconds=10)
_SWEEP_INTERVAL = timedelta(minutes=5)


class FailedWriteCleaner:
    """Recovers a table from dead writers, often enough to need no manual step.

    It rolls back their writes and finishes their compactions. Less often, it deletes the markers,
    request ids and staged transactions that have expired, and repairs the table's settings.
    """

    def __init__(self, context: TableContext, requests: IdempotencyLog) -> None:
        self._context = context
        self._requests = requests
        self._last_run: dict[timedelta, datetime] = {}

    def run(self, state: TableState) -> TableState:
        """Do what is due, and return the state afterwards. A failure here is only logged."""
        context, now = self._context, self._context.runtime.clock()
        if state.timeline.pending and (
            context.abandoned_instants or self._is_due(_PENDING_INTERVAL, now)
        ):
            with log_failures("recovering from a failed write"):
                roll_back_dead_writes(context, state)
                pending = state.timeline.pending.values()
                if interrupted := [one for one in pending if self._was_interrupted(one, state)]:
                    finish_pending_compactions(context, among=interrupted)
            state = context.current()
            context.abandoned_instants.intersection_update(state.timeline.pending)
        with log_failures("repairing the table's settings"):
            lacks_copy = False
            if self._is_due(_SWEEP_INTERVAL, now):
                compare = partial(is_settings_copy_stale, context.storage, state.config.properties)
                _, lacks_copy = concurrent_pair(context.storage, partial(self._sweep, now), compare)
            if lacks_copy or context.loader.configs.relies_on_copy:
                repair_settings(context)
        return state

    def _sweep(self, now: datetime) -> None:
        context = self._context
        with log_failures("removing leftovers"):
            concurrent_pair(
                context.storage,
                partial(remove_leftovers, context),
                partial(self._delete_expired, now),
            )

    def _delete_expired(self, now: datetime) -> None:
        self._context.lock.check_clock()  # a clock that is ahead would expire what is not old
        storage = self._context.storage
        staged = partial(StagedFiles(storage).remove_expired, now)
        concurrent_pair(storage, partial(self._requests.delete_expired_markers, now), staged)

    def _was_interrupted(self, instant: Instant, state: TableState) -> bool:
        """Whether it is a compaction of ours whose server died. Spark's are left to Spark."""
        return (
            instant.action == COMPACTION
            and is_dead(self._context, state, instant)
            and is_our_plan(state.history.request(instant))
        )

    def _is_due(self, interval: timedelta, now: datetime) -> bool:
        """Whether the work that runs at this interval is due. If so, it counts as done now."""
        if interval in self._last_run and abs(now - self._last_run[interval]) < interval:
            return False
        self._last_run[interval] = now
        return True
