"""Compactions that were asked for, whether or not the caller waits."""

import threading
from collections.abc import Callable

from hudi_flight_engine.calls.maintainer import Maintainer
from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.commit.recovery import has_live_heartbeat
from hudi_flight_engine.errors import ConflictError
from hudi_flight_engine.services.compact import CompactionResult, compact, pending_compactions
from hudi_flight_engine.services.retry import run_service

_POLL_SECONDS = 0.2


class Compactions:
    def __init__(self, context: TableContext, maintainer: Maintainer) -> None:
        self._context = context
        self._maintainer = maintainer
        self._changed = threading.Condition()
        self._asked = 0
        self._served = 0
        self._planned: tuple[int, CompactionResult] = 0, CompactionResult()
        """The last plan, and how many requests it answers."""
        self._failure: Exception | None = None

    def run(self, planned: Callable[[CompactionResult], None] = lambda _: None) -> CompactionResult:
        finished: list[CompactionResult] = []
        return run_service(self._context, lambda context: compact(context, finished, planned))

    def start(self) -> CompactionResult:
        """Returns the plan as soon as there is one."""
        pending = pending_compactions(self._context.current())
        with self._changed:
            self._asked += 1
            number = self._asked
            self._context.runtime.scheduler.schedule(self._job)
            if pending:
                return pending[0]
            self._wait_until(lambda: max(self._planned[0], self._served) >= number)
            if self._planned[0] >= number:
                return self._planned[1]
            self._raise_failure()
        return CompactionResult()

    def wait(self) -> None:
        """Until none is running or due here, nor running on another server."""
        context = self._context
        with self._changed:
            number = self._asked
            self._wait_until(lambda: self._served >= number)
            self._raise_failure()
        self._maintainer.catch_up()
        for running in pending_compactions(context.current()):
            time = running.requested_time or ""
            while time in context.current().timeline.pending and has_live_heartbeat(context, time):
                self._check_open()
                context.runtime.sleep(_POLL_SECONDS)

    def stop(self) -> None:
        self._context.runtime.scheduler.cancel(self._job)
        with self._changed:
            self._served = self._asked
            self._changed.notify_all()

    def _job(self) -> None:
        with self._changed:
            number, self._failure = self._asked, None

        def planned(plan: CompactionResult) -> None:
            with self._changed:
                self._planned = number, plan
                self._changed.notify_all()

        def work() -> None:
            try:
                self.run(planned)
            except Exception as error:
                self._failure = error
                raise

        self._maintainer.attempt("compaction", work)
        with self._changed:
            self._served = number
            self._changed.notify_all()

    def _wait_until(self, has_happened: Callable[[], bool]) -> None:
        while not self._changed.wait_for(has_happened, _POLL_SECONDS):
            self._check_open()

    def _check_open(self) -> None:
        if self._context.runtime.scheduler.is_closed:
            raise ConflictError("background work has been stopped; try again elsewhere")

    def _raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure:
            raise failure
