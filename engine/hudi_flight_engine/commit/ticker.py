"""A sign of life, given at intervals while some work goes on."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from hudi_flight_engine.errors import HudiError

_log = logging.getLogger(__name__)


@contextmanager
def ticking(seconds: float, tick: Callable[[], object], purpose: str) -> Iterator[None]:
    stopped = threading.Event()

    def run() -> None:
        while not stopped.wait(seconds):
            with logging_failure(purpose):
                tick()

    thread = threading.Thread(target=run, name="hudi-ticker", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()


@contextmanager
def logging_failure(work: str) -> Iterator[None]:
    """For work whose failure must not hide the outcome of a write."""
    try:
        yield
    except (HudiError, OSError) as error:
        _log.warning("%s failed: %s", work, error)
    except Exception:
        _log.exception("%s failed", work)
