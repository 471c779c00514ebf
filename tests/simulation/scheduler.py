"""Virtual time, in which threads take turns: the one that is due first runs, and only that one."""

import heapq
import itertools
import threading
from concurrent.futures import Future
from datetime import UTC, datetime, timedelta

_START = datetime(2030, 1, 1, tzinfo=UTC)
_STUCK_AFTER_SECONDS = 300


class Scheduler:
    def __init__(self, elapsed=0.0):
        self.elapsed = elapsed
        self._waiting = []
        self._order = itertools.count()

    def now(self):
        return _START + timedelta(seconds=self.elapsed)

    def sleep(self, seconds):
        due = self.elapsed + seconds
        if not self._waiting or due < self._waiting[0][0]:
            self.elapsed = due
            return
        turn = self._queue(due)
        self._wake_next()
        turn.acquire()

    def run(self, *actors):
        """Until all have returned. Raises the first error of any."""
        errors, left, finished = [], list(actors), threading.Event()

        def act(actor, turn):
            turn.acquire()
            try:
                actor()
            except BaseException as error:
                errors.append(error)
            left.remove(actor)
            self._wake_next() if left else finished.set()

        for actor in actors:
            turn = self._queue(self.elapsed)
            threading.Thread(target=act, args=(actor, turn), daemon=True).start()
        self._wake_next()
        assert finished.wait(_STUCK_AFTER_SECONDS), "the schedule is stuck"
        if errors:
            raise errors[0]

    def _queue(self, due):
        turn = threading.Lock()
        turn.acquire()
        heapq.heappush(self._waiting, (due, next(self._order), turn))
        return turn

    def _wake_next(self):
        self.elapsed, _, turn = heapq.heappop(self._waiting)
        turn.release()


def submit_inline(_executor, work, /, *arguments):
    """Run a task on the calling thread, since no seed decides the order of an executor's."""
    future = Future()
    try:
        future.set_result(work(*arguments))
    except BaseException as error:
        future.set_exception(error)
    return future
