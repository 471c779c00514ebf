"""The engine's threads, and the ways to run work on them: at once, later, or periodically.

One pool owns the threads of the process. It never makes a task wait: a task gets an idle thread, or
else a new one. So tasks may wait for each other without a deadlock, and a slow task, such as the
renewal of one table's lease, delays no other. Work that must be limited goes through a
`BoundedExecutor`, which is a queue in front of that pool and has no threads of its own.

Each task names its kind of work, and an idle thread is reused only for the same kind. The allocator
keeps freed memory for each thread, so the work that needs much should stay on a few.

Only the watcher of a followed table has a thread of its own, which ends with its last follower.
"""

from __future__ import annotations

import atexit
import logging
import os
import queue
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from math import inf
from multiprocessing.util import Finalize, register_after_fork
from typing import Any, NamedTuple, Protocol, TypeVar

from hudi_flight_engine.errors import HudiError
from hudi_flight_engine.runtime.forking import init_per_process

Item = TypeVar("Item")
Result = TypeVar("Result")
Other = TypeVar("Other")

_MAX_CONCURRENT_REQUESTS = 32
_IDLE_SECONDS = 60
"""A thread ends when it has had no task for this long."""

_STOP_SECONDS = 0.1
"""How long to wait for the timer's thread to become idle. New tasks may keep it busy."""
_START_AGAIN_SECONDS = 1
"""How long a timed task waits if no thread could be started for it."""

Job = Callable[[], None]
_MAX_RUNNING_JOBS = 4
_log = logging.getLogger(__name__)


class LocalOrRemote(Protocol):
    """All that this package needs to know of a `Storage`."""

    @property
    def is_local(self) -> bool: ...


def start_task(work: Callable[[], Result], kind: str) -> Future[Result]:
    """Run `work` at once on a thread named `hudi-KIND`. It does not keep the process alive."""
    return _pool.start(work, kind)


def concurrent_map(
    storage: LocalOrRemote, request: Callable[[Item], Result], items: Iterable[Item]
) -> list[Result]:
    """Make a small storage request for each item, and return the results in order.

    On an object store the requests overlap. A disk serves them in turn. Any thread may call this,
    also from within another such call.
    """
    waiting = list(items)
    if storage.is_local or len(waiting) < 2:
        return list(map(request, waiting))
    with BoundedExecutor(_MAX_CONCURRENT_REQUESTS, "request") as executor:
        return list(executor.map(request, waiting))


def concurrent_pair(
    storage: LocalOrRemote, first: Callable[[], Result], second: Callable[[], Other]
) -> tuple[Result, Other]:
    """Call two functions that make storage requests, at the same time on an object store.

    `first` runs on the calling thread, and so has the locks that this thread holds.
    """
    if storage.is_local:
        return first(), second()
    with BoundedExecutor(1, "request") as executor:
        other = executor.submit(second)
        return first(), other.result()


class BoundedExecutor(Executor):
    """A queue of tasks, of which at most `max_workers` run at a time on the shared threads.

    A task must not wait for another task of the same executor, which may be queued behind it.
    """

    def __init__(self, max_workers: int, kind: str) -> None:
        self._kind = kind
        self._max_workers = max_workers
        init_per_process(self._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._queue: deque[_Task] = deque()
        self._num_workers = 0
        self._workers: list[Future[None]] = []
        self._is_shut_down = False

    def submit(self, work: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Future[Result]:
        task = _Task(partial(work, *args, **kwargs), Future())
        with self._lock:
            if self._is_shut_down:
                raise RuntimeError("cannot schedule new futures after shutdown")
            if self._num_workers < self._max_workers:
                # First, so that nothing is left queued if no thread can be started.
                started = start_task(self._work, self._kind)
                self._workers = [started, *(one for one in self._workers if not one.done())]
                self._num_workers += 1
                _busy_executors.add(self)
            self._queue.append(task)
        return task.future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            self._is_shut_down = True
            for task in self._queue if cancel_futures else ():
                task.future.cancel()
        for worker in self._workers if wait else ():
            worker.result()

    def _work(self) -> None:
        while task := self._take():
            if task.future.set_running_or_notify_cancel():
                try:
                    task.future.set_result(task.work())
                except BaseException as error:
                    task.future.set_exception(error)

    def _take(self) -> _Task | None:
        """Return the next task, or else count the calling worker as ended."""
        with self._lock:
            if self._queue:
                return self._queue.popleft()
            self._num_workers -= 1
            if not self._num_workers:
                _busy_executors.discard(self)
            return None


def stop_idle_threads() -> None:
    """Finish what `run_later` was given, and end the threads that have no task.

    The pool starts new ones when it needs them.
    """
    _timer.finish()
    _pool.stop_idle()


@atexit.register
def finish_queued_work() -> None:
    """Finish what `run_later` was given. Wait for the executors at work, and shut them down.

    This runs at exit, when the read-ahead of an abandoned scan may still be decoding. A thread
    that Python stops inside Arrow aborts the process.
    """
    _timer.finish()
    for executor in list(_busy_executors):
        executor.shutdown()


class _Task(NamedTuple):
    work: Callable[[], Any]
    future: Future[Any]


_Inbox = queue.SimpleQueue[_Task | None]
"""Where one thread gets its tasks."""


class _ThreadPool:
    """As many threads as there are tasks. A thread whose task has ended is kept for the next."""

    def __init__(self) -> None:
        init_per_process(self._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._idle: dict[str, dict[_Inbox, threading.Thread]] = defaultdict(dict)

    def start(self, work: Callable[[], Result], kind: str) -> Future[Result]:
        with self._lock:
            # The thread that worked last goes first, so that surplus ones stay idle and end.
            inbox = self._idle[kind].popitem()[0] if self._idle[kind] else None
        if inbox is None:
            inbox = queue.SimpleQueue()
            threading.Thread(
                target=self._serve, args=[inbox, kind], name=f"hudi-{kind}", daemon=True
            ).start()
        future: Future[Result] = Future()
        future.set_running_or_notify_cancel()
        inbox.put(_Task(work, future))
        return future

    def stop_idle(self) -> None:
        with self._lock:
            idle = [pair for threads in self._idle.values() for pair in threads.items()]
            self._idle.clear()
        for inbox, thread in idle:
            inbox.put(None)
            thread.join()

    def _serve(self, inbox: _Inbox, kind: str) -> None:
        while task := self._receive(inbox, kind):
            try:
                report = partial(task.future.set_result, task.work())
            except BaseException as error:
                report = partial(task.future.set_exception, error)
            # Idle first, so that whoever waits for the task can reuse or stop this thread.
            with self._lock:
                self._idle[kind][inbox] = threading.current_thread()
            report()
            del task, report  # an idle thread must keep no rows alive

    def _receive(self, inbox: _Inbox, kind: str) -> _Task | None:
        """Wait for the next task. None means that the thread is to end."""
        try:
            return inbox.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            with self._lock:
                is_unclaimed = self._idle[kind].pop(inbox, None) is not None
            return None if is_unclaimed else inbox.get()


_pool = _ThreadPool()
_busy_executors: set[BoundedExecutor] = set()


# Work in the background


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


def run_later(seconds: float, task: Callable[[], object], purpose: str) -> TimedTask:
    """Call `task` on another thread after a delay, or sooner if the process or a runtime ends.

    It is for what may follow the reply to a call, such as releasing a lock. A failure is logged
    under `purpose`.
    """
    return _timer.add(TimedTask(seconds, task, purpose, repeats=False))


def run_soon(storage: LocalOrRemote, requests: Callable[[], object], purpose: str) -> None:
    """Make storage requests whose outcome no caller needs. On an object store, do not wait."""
    if storage.is_local:
        with log_failures(purpose):
            requests()
    else:
        run_later(0, requests, purpose)


@contextmanager
def run_periodically(seconds: float, task: Callable[[], object], purpose: str) -> Iterator[None]:
    """Call `task` at this interval while the block runs, for example to renew a lease.

    It does not go through a `Scheduler`, where it could wait behind a compaction or a slow store
    until the lease expires. A failure is logged under `purpose`, and the calls go on. No call is
    running once the block has ended.
    """
    process_id = os.getpid()
    repeating = _timer.add(TimedTask(seconds, task, purpose, repeats=True))
    try:
        yield
    finally:
        # The thread does not run in a forked child, nor once the interpreter is exiting.
        if process_id == os.getpid() and not sys.is_finalizing():
            repeating.cancel()


@dataclass(eq=False)
class TimedTask:
    """A call that is made after a delay, once or again and again."""

    seconds: float
    work: Callable[[], object]
    purpose: str
    repeats: bool

    def cancel(self) -> None:
        """Let no further call start, and wait for one that has."""
        _timer.remove(self)


class _Timer:
    """Starts each `TimedTask` when it is due, on a thread of the pool.

    Most are cancelled long before that, as a small commit's heartbeat is, and so wake no thread.
    """

    def __init__(self) -> None:
        init_per_process(self._reset)

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._due: dict[TimedTask, float] = {}
        self._running: set[TimedTask] = set()
        self._waiter: Future[None] | None = None
        self._wakes_at = inf

    def add(self, task: TimedTask) -> TimedTask:
        with self._changed:
            self._waiter = self._waiter or start_task(self._start_due_tasks, "timer")
            self._due[task] = due = time.monotonic() + task.seconds
            if due < self._wakes_at:
                self._changed.notify_all()
        return task

    def remove(self, task: TimedTask) -> None:
        with self._changed:
            task.repeats = False
            self._due.pop(task, None)
            self._changed.wait_for(lambda: task not in self._running)

    def finish(self) -> None:
        """Run the waiting tasks now, other than periodic ones, and wait for the running ones."""
        with self._changed:
            waiting = [task for task in self._due if not task.repeats]
            for task in waiting:
                del self._due[task]
            self._running.update(waiting)
        for task in waiting:
            self._run(task)
        with self._changed:
            running = {task for task in self._running if not task.repeats}
            self._changed.wait_for(lambda: running.isdisjoint(self._running))
            waiter = None if self._due else self._waiter
            self._changed.notify_all()  # with nothing left to wait for, its thread becomes idle
        if waiter:
            wait([waiter], _STOP_SECONDS)

    def _start_due_tasks(self) -> None:
        with self._changed:
            while self._due:
                task = min(self._due, key=self._due.__getitem__)
                self._wakes_at = self._due[task]
                if self._wakes_at > time.monotonic():
                    self._changed.wait(self._wakes_at - time.monotonic())
                    continue
                self._due[task] += _START_AGAIN_SECONDS
                with log_failures(task.purpose):
                    start_task(partial(self._run, task), "timed")
                    del self._due[task]
                    self._running.add(task)
            self._waiter, self._wakes_at = None, inf

    def _run(self, task: TimedTask) -> None:
        try:
            with log_failures(task.purpose):
                task.work()
        finally:
            with self._changed:
                self._running.remove(task)
                self._changed.notify_all()
                if task.repeats:
                    self.add(task)


def _finish_when_worker_ends(timer: _Timer) -> None:
    """A worker that `multiprocessing` has forked skips `atexit`, and would keep a table's lock."""
    Finalize(None, timer.finish, exitpriority=0)


_timer = _Timer()
_finish_when_worker_ends(_timer)  # this process may be such a worker already
register_after_fork(_timer, _finish_when_worker_ends)


@contextmanager
def log_failures(purpose: str) -> Iterator[None]:
    """Log and swallow errors, for side work whose failure must not hide the outcome of a write."""
    try:
        yield
    except (HudiError, OSError) as error:
        _log.warning("%s failed: %s", purpose, error)
    except Exception:
        _log.exception("%s failed", purpose)
