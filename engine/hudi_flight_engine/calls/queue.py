"""The queue of a table's writes in one process. Whoever is at its head works for the others."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

from hudi_flight_engine.calls.call import Call
from hudi_flight_engine.commit.result import WriteResult

Answer = WriteResult | BaseException
Serve = Callable[[Sequence[Call]], Sequence[Answer]]
"""Answers the first call, and as many of those that follow as suits it."""

_LONGEST_WAIT_SECONDS = 0.05


class _Place:
    def __init__(self, call: Call) -> None:
        self.call = call
        self.answer: Answer | None = None
        self.woken = threading.Event()


class WriteQueue:
    def __init__(self, serve: Serve) -> None:
        self._serve = serve
        self._places: deque[_Place] = deque()
        self._lock = threading.Condition()
        self._num_expected = 0
        self._expected_until = 0.0

    def submit(self, call: Call) -> WriteResult:
        place = _Place(call)
        with self._lock:
            self._places.append(place)
            if len(self._places) == 1:
                place.woken.set()
            if len(self._places) >= self._num_expected:
                self._lock.notify()
        try:
            place.woken.wait()
            if place.answer is None:
                self._lead()
        finally:
            self._leave(place)
        if isinstance(place.answer, WriteResult):
            return place.answer
        raise place.answer or RuntimeError("a write was left unanswered")

    def _lead(self) -> None:
        with self._lock:
            patience = self._expected_until - time.monotonic()
            self._lock.wait_for(lambda: len(self._places) >= self._num_expected, patience)
            places = list(self._places)
        start = time.monotonic()
        answers = self._serve([place.call for place in places])
        with self._lock:
            self._expect_again(len(answers), start)
            for place, answer in zip(places, answers, strict=False):
                place.answer = answer
            for place in places[1 : len(answers)]:
                if place in self._places:
                    self._places.remove(place)
                place.woken.set()

    def _expect_again(self, num_answered: int, start: float) -> None:
        """Callers that shared a commit tend to come back at once.

        Without a short wait for them, they split into two groups that take turns.
        """
        now = time.monotonic()
        self._num_expected = len(self._places) if num_answered > 1 else 0
        self._expected_until = now + min(_LONGEST_WAIT_SECONDS, (now - start) / 2)

    def _leave(self, place: _Place) -> None:
        with self._lock:
            if place in self._places:
                self._places.remove(place)
                if self._places:
                    self._places[0].woken.set()
