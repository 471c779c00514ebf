"""How a writer recovers from what other writers do: from their commits, and from their deaths.

Concurrency control is optimistic: a change is planned with no lock, and checked for conflicts when
it commits. After a conflict, `Attempts` has it planned anew under the table's lock, so it cannot
starve.

A writer that dies leaves a pending instant and files behind. The next writer removes them with
`FailedWriteCleaner` before it writes. Reads never do.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import datetime, timedelta
from functools import partial
from typing import TypeVar

from hudi_flight_engine.commit.conflicts import RetryableConflictError
from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.commit.idempotency import IdempotencyLog
from hudi_flight_engine.commit.rollback import is_dead, remove_leftovers, roll_back_dead_writes
from hudi_flight_engine.errors import ConflictError
from hudi_flight_engine.read.decoder import MissingFileError
from hudi_flight_engine.runtime.counters import CONFLICTS
from hudi_flight_engine.runtime.threads import concurrent_pair, log_failures
from hudi_flight_engine.timeline.instants import COMPACTION, Instant, MissingInstantError
from hudi_flight_engine.timeline.plans import is_our_plan
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.timeline.state import TableState
from hudi_flight_engine.timeline.table_properties import is_settings_copy_stale
from hudi_flight_engine.write.committer import CompactionPendingError
from hudi_flight_engine.write.compactor import finish_pending_compactions
from hudi_flight_engine.write.definition import repair_settings
from hudi_flight_engine.write.partitioner import check_not_non_blocking
from hudi_flight_engine.write.staged_files import StagedFiles

MAX_ATTEMPTS = 6
POSSIBLE_CONFLICTS = (
    RetryableConflictError,
    MissingInstantError,
    MissingFileError,
    FileNotFoundError,
)
"""The errors that another writer can cause. `explain_conflict` tells whether one did."""
_PENDING_INTERVAL = timedelta(seconds=10)
_SWEEP_INTERVAL = timedelta(minutes=5)

Result = TypeVar("Result")


class Attempts:
    """The attempts at one change. `with_retries` shows how they are used."""

    def __init__(
        self, context: TableContext, *, may_hold_lock: bool = True, is_one_commit: bool = False
    ) -> None:
        self._context = context
        self._choose_time = context.choose_commit_time if is_one_commit else None
        self._may_hold_lock = may_hold_lock
        self._count = 0
        self._state: TableState | None = None
        self._conflict: Exception | None = None

    @property
    def is_first(self) -> bool:
        return self._conflict is None

    @contextmanager
    def begin(self, prefetch: Callable[[], None] = lambda: None) -> Iterator[Snapshot]:
        """Begin an attempt on the latest snapshot. After a conflict, the block holds the lock.

        `prefetch` runs while the first attempt's snapshot is loaded.
        """

        def meanwhile() -> None:
            storage.check_safe_to_write()  # on a new server, this takes as long as the load
            prefetch()

        context, storage = self._context, self._context.storage
        self._state = None
        if self.is_first:
            load = partial(load_writable_state, context)
            _, self._state = concurrent_pair(storage, meanwhile, load)
            yield Snapshot(self._state)
            return
        if isinstance(self._conflict, CompactionPendingError):
            finish_pending_compactions(context)
        holding = context.lock.held(choose_time=self._choose_time)
        with holding if self._may_hold_lock else nullcontext():
            self._state = load_writable_state(context)
            yield Snapshot(self._state)

    def note_failure(self, error: Exception) -> None:
        """Return if another attempt should follow this error. Otherwise, raise."""
        self._conflict = explain_conflict(self._context, self._state, error)
        if self._conflict is None:
            raise error
        self._count += 1
        count_conflict(self._conflict, self._count)


def with_retries(
    context: TableContext, change: Callable[[Snapshot], Result], *, may_hold_lock: bool = True
) -> Result:
    """Run `change` on the latest snapshot, and again after each conflict."""
    attempts = Attempts(context, may_hold_lock=may_hold_lock)
    while True:
        try:
            with attempts.begin() as snapshot:
                return change(snapshot)
        except POSSIBLE_CONFLICTS as error:
            attempts.note_failure(error)


def run_service(context: TableContext, service: Callable[[TableContext], Result]) -> Result:
    """Run a table service with retries. It takes the lock itself, and only briefly."""
    return with_retries(context, lambda _: service(context), may_hold_lock=False)


def load_writable_state(context: TableContext) -> TableState:
    """Load the table's latest state, or raise if this engine cannot write to such a table."""
    state = context.current()
    state.config.check_writable()
    check_not_non_blocking(state)
    return state


def explain_conflict(
    context: TableContext, state: TableState | None, error: Exception
) -> Exception | None:
    """Return the conflict behind an error in work on `state`, or None if no writer caused it."""
    if isinstance(error, RetryableConflictError | MissingInstantError):
        return error
    if isinstance(error, FileNotFoundError):
        now = context.current()  # raises `NotFoundError` if the table was dropped for good
        if state is None or now.incarnation is state.incarnation:
            return None
        return RetryableConflictError("the table was dropped and made again")
    # A file of the snapshot is gone. That is damage, unless newer commits let a clean take it.
    if state and context.current().timeline.commits == state.timeline.commits:
        return None
    return error


def count_conflict(conflict: Exception, num_attempts: int) -> None:
    """Count a conflict in the metrics, and raise if it ended the last attempt that is allowed."""
    if num_attempts < MAX_ATTEMPTS:
        CONFLICTS.add("retried")
        return
    CONFLICTS.add("given_up")
    message = f"{conflict}; nothing was written in {MAX_ATTEMPTS} attempts, so try again"
    raise ConflictError(message) from None


# Writers that died


class FailedWriteCleaner:
    """Recovers a table from dead writers, often enough to need no manual step.

    It rolls back their writes and finishes their compactions. Less often, it deletes the markers
    and staged transactions that have expired, sweeps the request ids, and repairs the settings.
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
        with log_failures("indexing request ids"):
            self._requests.follow(state)
        with log_failures("repairing the table's settings"):
            lacks_copy = False
            if self._is_due(_SWEEP_INTERVAL, now):
                compare = partial(is_settings_copy_stale, context.storage, state.config.properties)
                sweep = partial(self._sweep, state, now)
                _, lacks_copy = concurrent_pair(context.storage, sweep, compare)
            if lacks_copy or context.loader.configs.relies_on_copy:
                repair_settings(context)
        return state

    def _sweep(self, state: TableState, now: datetime) -> None:
        context = self._context
        with log_failures("removing leftovers"):
            concurrent_pair(
                context.storage,
                partial(remove_leftovers, context),
                partial(self._delete_expired, state, now),
            )

    def _delete_expired(self, state: TableState, now: datetime) -> None:
        self._context.lock.check_clock()  # a clock that is ahead would expire what is not old
        storage = self._context.storage
        staged = partial(StagedFiles(storage).remove_expired, now)
        concurrent_pair(storage, partial(self._requests.sweep, state), staged)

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
