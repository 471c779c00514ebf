"""Retries with exponential backoff, for the client and for the tools that are built on it.

This module is not part of the public API. Users set `retries` and `timeout` in `connect`.
"""

import random
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import TypeVar

from hudi_flight.errors import HudiFlightError, TransportError

Result = TypeVar("Result")

_FIRST_DELAY_SECONDS = 0.1
_LONGEST_DELAY_SECONDS = 5.0
_SHORTEST_ATTEMPT_SECONDS = 0.001  # Arrow would take a negative timeout for none at all


@dataclass(frozen=True)
class RetryPolicy:
    """How often, and for how long, a failed call is tried again."""

    max_retries: int
    timeout: float | None
    """The most seconds that all the attempts may take together."""
    never_retry: tuple[type[HudiFlightError], ...] = ()
    """Errors that a retry may cure for other calls, but not for this one."""

    def run(self, attempt: Callable[[float | None], Result], *, repeatable: bool = True) -> Result:
        """Call `attempt` with the seconds that it may take, until it succeeds or we give up.

        An attempt that is not `repeatable` is made only once.
        """
        started = time.monotonic()

        def seconds_left() -> float | None:
            if self.timeout is None:
                return None
            return max(self.timeout - (time.monotonic() - started), _SHORTEST_ATTEMPT_SECONDS)

        def ends_in_time(delay: float) -> bool:
            left = seconds_left()
            return left is None or delay < left

        delays = islice(backoff_delays(), self.max_retries if repeatable else 0)
        return retry_call(
            lambda: attempt(seconds_left()),
            takewhile(ends_in_time, delays),
            lambda error: is_retryable(error) and not isinstance(error, self.never_retry),
        )


def backoff_delays() -> Iterator[float]:
    """Yield the seconds to wait before each retry, without end. They double from 0.1 to 5.

    Each is shortened at random, or clients that collided once would collide again.
    """
    longest = _FIRST_DELAY_SECONDS
    while True:
        yield random.uniform(longest / 2, longest)
        longest = min(2 * longest, _LONGEST_DELAY_SECONDS)


def is_retryable(error: HudiFlightError) -> bool:
    """Whether the same call, over the same connection, may succeed after a wait.

    That is narrower than `error.retryable`. Waiting does not help a call whose time is up, or a
    connection that its owner has closed.
    """
    return error._is_transient if isinstance(error, TransportError) else error.retryable


def retry_call(
    attempt: Callable[[], Result],
    delays: Iterable[float],
    should_retry: Callable[[HudiFlightError], bool] = is_retryable,
) -> Result:
    """Call `attempt` until it succeeds, sleeping for the next of `delays` after each failure.

    The error is raised if `should_retry` rejects it, or when the delays run out. A delay is drawn
    only after a failure, so a generator can decide at that moment whether to go on.
    """
    remaining = iter(delays)
    while True:
        try:
            return attempt()
        except HudiFlightError as error:
            if not should_retry(error) or (delay := next(remaining, None)) is None:
                raise
        time.sleep(delay)
