"""How long to wait for a server or a broker that does not answer."""

import time
from collections.abc import Iterator

_BRIEF_SECONDS = 10
_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 3.0


class Patience:
    """Endless once the ingest runs. Before, an address may be wrong; after, someone is waiting."""

    def __init__(self) -> None:
        self.has_started = False
        self.is_stopping = False

    def stop(self) -> None:
        """Safe in a signal handler."""
        self.is_stopping = True

    def pauses(self) -> Iterator[float]:
        started, pause = time.monotonic(), _FIRST_PAUSE_SECONDS
        while (
            self.has_started and not self.is_stopping
        ) or time.monotonic() - started < _BRIEF_SECONDS:
            yield pause
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
