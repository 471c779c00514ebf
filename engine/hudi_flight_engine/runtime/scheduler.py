"""Background jobs."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from hudi_flight_engine.errors import HudiError
from hudi_flight_engine.runtime.forking import init_per_process

Job = Callable[[], None]

_THREADS = 4

_log = logging.getLogger(__name__)


class Scheduler:
    """A job never runs twice at once. No thread is started before there is a job for it."""

    def __init__(self) -> None:
        self.is_closed = False
        init_per_process(self._start)

    def _start(self) -> None:
        self._changed = threading.Condition()
        self._due: dict[Job, float] = {}
        self._running: set[Job] = set()
        self._threads: list[threading.Thread] = []

    def schedule(self, job: Job, seconds: float = 0) -> None:
        """Run it after this long, or earlier if it is due earlier already."""
        due = time.monotonic() + seconds
        with self._changed:
            if self.is_closed or self._due.get(job, due + 1) <= due:
                return
            if len(self._threads) < min(_THREADS, len({job, *self._running, *self._due})):
                thread = threading.Thread(target=self._work, name="hudi-service", daemon=True)
                thread.start()
                self._threads.append(thread)
            self._due[job] = due
            self._changed.notify_all()

    def cancel(self, job: Job) -> None:
        """When it returns, the job is neither running nor due."""
        with self._changed:
            self._due.pop(job, None)
            while job in self._running:
                self._changed.wait()
                self._due.pop(job, None)

    def close(self, patience_seconds: float | None = None) -> None:
        """Start no more jobs, and wait for those that are running."""
        with self._changed:
            self.is_closed = True
            self._due.clear()
            self._changed.notify_all()
            has_ended = self._changed.wait_for(lambda: not self._running, patience_seconds)
        for thread in self._threads if has_ended else ():
            thread.join()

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
def run_periodically(seconds: float, tick: Callable[[], object], purpose: str) -> Iterator[None]:
    stopped = threading.Event()

    def run() -> None:
        while not stopped.wait(seconds):
            with log_failures(purpose):
                tick()

    thread = threading.Thread(target=run, name="hudi-ticker", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()


@contextmanager
def log_failures(work: str) -> Iterator[None]:
    """For work whose failure must not hide the outcome of a write."""
    try:
        yield
    except (HudiError, OSError) as error:
        _log.warning("%s failed: %s", work, error)
    except Exception:
        _log.exception("%s failed", work)
