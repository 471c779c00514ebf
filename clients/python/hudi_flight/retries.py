"""Trying a call again, a bounded number of times and with growing pauses."""

import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

from pyarrow import flight

from hudi_flight.errors import HudiFlightError, TransportError

Result = TypeVar("Result")

_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 5.0
_BROKEN = (flight.FlightUnavailableError, flight.FlightCancelledError, flight.FlightInternalError)


@dataclass(frozen=True)
class RetryPolicy:
    count: int
    timeout: float | None
    """For all the attempts together."""
    final: tuple[type[HudiFlightError], ...] = ()
    """Errors that may pass for other calls, but not for this one."""

    def run(self, attempt: Callable[[float | None], Result], *, repeatable: bool = True) -> Result:
        """Each attempt is told how many seconds it may take."""
        started, seconds_left = time.monotonic(), self.timeout
        for pause in islice(backoff_delays(), self.count if repeatable else 0):
            try:
                return attempt(seconds_left)
            except HudiFlightError as error:
                if isinstance(error, self.final):
                    raise
                if self.timeout is not None:
                    seconds_left = self.timeout - (time.monotonic() - started) - pause
                if not is_retryable(error) or (seconds_left is not None and seconds_left <= 0):
                    raise
            time.sleep(pause)
        return attempt(seconds_left)


def backoff_delays() -> Iterator[float]:
    longest = _FIRST_PAUSE_SECONDS
    while True:
        yield random.uniform(longest / 2, longest)  # or those who collided would again
        longest = min(2 * longest, _LONGEST_PAUSE_SECONDS)


def is_retryable(error: HudiFlightError) -> bool:
    """Waiting does not help a connection that the caller has closed, for one."""
    if isinstance(error, TransportError) and error.__cause__:
        return isinstance(error.__cause__, _BROKEN)
    return error.retryable
