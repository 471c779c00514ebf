"""How long an ingest retries."""

from itertools import islice
from types import SimpleNamespace

import pytest

from hudi_flight_tools.ingest import connection
from hudi_flight_tools.ingest.connection import IngestLifecycle


@pytest.fixture
def seconds_waited(monkeypatch):
    """Sits through at most 100 delays on a clock of its own, and returns their sum."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(connection, "time", clock)

    def wait(lifecycle):
        started = clock.now
        for delay in islice(lifecycle.retry_delays(), 100):
            clock.now += delay
        return clock.now - started

    return wait


def test_it_gives_up_after_ten_seconds_only_at_the_start_and_the_stop(seconds_waited):
    lifecycle = IngestLifecycle()
    assert seconds_waited(lifecycle) == pytest.approx(10)
    lifecycle.has_started = True
    assert seconds_waited(lifecycle) > 100
    lifecycle.stop()
    assert seconds_waited(lifecycle) == pytest.approx(10)
