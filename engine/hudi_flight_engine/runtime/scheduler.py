"""Work that runs in the background: jobs that are due at some time, and periodic tasks."""

import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager

from hudi_flight_engine.errors import HudiError
from hudi_flight_engine.runtime.forking import init_per_process
from hudi_flight_engine.runtime.threads import start_task

Job = Callable[[], None]

_MAX_RUNNING_JOBS = 4

_log = logging.getLogger(__name__)


class Scheduler:
    """Runs background jobs, such as a table's maintenance, when they are due.

    Only a few jobs run at a time, and no job runs twice at once. The scheduler takes no thread
    before it has a job for it.
    """

    def __init__(self) -> None:
        self.is_closed = False
        init_per_process(self._reset)

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._due: dict[Job, float] = {}
        self._running: set[Job] = set()
        self._workers: list[Future[None]] = []

    def schedule(self, job: Job, seconds: float = 0) -> None:
        """Run the job after this long, unless it is already due earlier."""
        due = time.monotonic() + seconds
        with self._changed:
            if self.is_closed or self._due.get(job, due + 1) <= due:
                return
            if len(self._workers) < min(_MAX_RUNNING_JOBS, len({job, *self._running, *self._due})):
                self._workers.append(start_task(self._work, "service"))
            self._due[job] = due
            self._changed.notify_all()

    def cancel(self, job: Job) -> None:
        """Take the job off the schedule, and wait for it if it is running."""
        with self._changed:
            self._due.pop(job, None)
            while job in self._running:
                self._changed.wait()
                self._due.pop(job, None)  # it may have scheduled itself again

    def close(self, timeout_seconds: float | None = None) -> None:
        """Start no more jobs, and wait for those that are running."""
        with self._changed:
            self.is_closed = True
            self._due.clear()
            self._changed.notify_all()
        wait(self._workers, timeout_seconds)

    def _work(self) -> None:
        while job := self._take():
            try:
                job()
            except Exception:
                _log.exception("a background job failed")
            finally:
                with self._changed:
                    self._running.remove(job)
                    self._changed.notify_all()

    def _take(self) -> Job | None:
        """Wait until a job is due, and mark it as running. None means that we are closed."""
        with self._changed:
            while not self.is_closed:
                waiting = self._due.keys() - self._running
                job = min(waiting, key=self._due.__getitem__, default=None)
                seconds = self._due[job] - time.monotonic() if job else None
                if job and seconds is not None and seconds <= 0:
                    del self._due[job]
                    self._running.add(job)
                    return job
                self._changed.wait(seconds)
        return None


@contextmanager
def run_periodically(seconds: float, task: Callable[[], object], purpose: str) -> Iterator[None]:
    """Call `task` at this interval while the block runs, for example to renew a lease.

    It does not go through a `Scheduler`, where it could wait behind a compaction or a slow store
    until the lease expires. A failure is logged under `purpose`, and the calls go on. No call is
    running once the block has ended.
    """
    stopped = threading.Event()

    def repeat() -> None:
        while not stopped.wait(seconds):
            with log_failures(purpose):
                task()

    process_id, repeating = os.getpid(), start_task(repeat, "periodic")
    try:
        yield
    finally:
        stopped.set()
        # The thread does not run in a forked child, nor once the interpreter is exiting.
        if process_id == os.getpid() and not sys.is_finalizing():
            wait([repeating])


@contextmanager
def log_failures(purpose: str) -> Iterator[None]:
    """Log and swallow errors, for side work whose failure must not hide the outcome of a write."""
    try:
        yield
    except (HudiError, OSError) as error:
        _log.warning("%s failed: %s", purpose, error)
    except Exception:
        _log.exception("%s failed", purpose)
