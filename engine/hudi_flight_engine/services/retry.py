"""Running a table service again when another writer gets in first."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import TypeVar

from hudi_flight_engine.commit.conflicts import RetryableConflictError
from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.errors import ConflictError
from hudi_flight_engine.read.decoder import MissingFileError
from hudi_flight_engine.runtime.counters import CONFLICTS
from hudi_flight_engine.runtime.threads import concurrent_pair
from hudi_flight_engine.timeline.instants import MissingInstantError
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.timeline.state import TableState
from hudi_flight_engine.write.committer import CompactionPendingError
from hudi_flight_engine.write.compactor import finish_pending_compactions
from hudi_flight_engine.write.partitioner import check_not_non_blocking

Result = TypeVar("Result")

_ATTEMPTS = 6


def with_retries(
    context: TableContext,
    change: Callable[[Snapshot], Result],
    prepare: Callable[[TableState], TableState] = lambda state: state,
    *,
    may_hold_lock: bool = True,
) -> Result:
    """Each attempt plans anew. After a conflict it holds the lock, so it cannot starve."""
    storage = context.storage
    failure: Exception | None = None
    for _ in range(_ATTEMPTS):
        if failure:
            CONFLICTS.add("retried")
        state = None
        try:
            if isinstance(failure, CompactionPendingError):
                finish_pending_compactions(context)
            if failure is None:
                # A new server has to try the store's conditions out, which takes as long.
                _, state = concurrent_pair(
                    storage, storage.check_safe_to_write, partial(_writable, context)
                )
                state = prepare(state)
            with context.lock.held() if failure and may_hold_lock else nullcontext():
                state = state or _writable(context)
                return change(Snapshot(state))
        except (RetryableConflictError, MissingInstantError) as error:
            failure = error
        except MissingFileError as error:
            if state and context.current().timeline.commits == state.timeline.commits:
                raise
            failure = error
        except FileNotFoundError:
            # Looking raises `NotFoundError` if the table was dropped and there is no new one.
            now = context.current()
            if state is None or now.incarnation is state.incarnation:
                raise
            failure = RetryableConflictError("the table was dropped and made again")
    CONFLICTS.add("given_up")
    raise ConflictError(f"{failure}; nothing was written in {_ATTEMPTS} attempts, so try again")


def run_service(context: TableContext, service: Callable[[TableContext], Result]) -> Result:
    """A service takes the lock itself, and only briefly."""
    return with_retries(context, lambda _: service(context), may_hold_lock=False)


def _writable(context: TableContext) -> TableState:
    state = context.current()
    state.config.check_writable()
    check_not_non_blocking(state)
    return state
