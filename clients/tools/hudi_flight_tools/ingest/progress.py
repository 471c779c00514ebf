"""The lines that show rate and lag."""

import logging
import time
from collections.abc import Callable

from hudi_flight_tools.ingest.sink import Sink

_EVERY_SECONDS = 10
_log = logging.getLogger(__name__)


class Progress:
    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._started = self._shown_at = time.monotonic()
        self._shown_count = 0

    def show(self, lag: Callable[[], int]) -> None:
        """If it is time. The rate is that since the last line."""
        now, count = time.monotonic(), self._sink.num_messages
        if now - self._shown_at >= _EVERY_SECONDS:
            _log.info("%s", self._line((count - self._shown_count) / (now - self._shown_at), lag()))
            self._shown_at, self._shown_count = now, count

    def finish(self, lag: int) -> None:
        seconds = time.monotonic() - self._started
        _log.info("done in %.2f s: %s", seconds, self._line(self._sink.num_messages / seconds, lag))

    def _line(self, rate: float, lag: int) -> str:
        count, dead = self._sink.num_messages, self._sink.num_dead_letters
        line = f"{count:,} messages, {rate:,.0f} a second, lag {lag:,}"
        return f"{line}, dead letters {dead:,}" if dead else line
