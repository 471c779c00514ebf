"""Waiting for the requests that no call waits for, which would race with what a test does next.

After a write's reply on an object store, they release the lock, delete the markers and look for
waiting writers. `Proxy` and `StoreLocation.storage` wait for those unasked. A new server looks for
interrupted transactions, and `serving` waits for that.
"""

import time

from hudi_flight_engine.runtime.threads import stop_idle_threads


def finish_deferred_work():
    """Return once the tables and servers of this process have made all such requests."""
    stop_idle_threads()


def finish_due_jobs(scheduler):
    """Return once the scheduler runs no job, and has none that is due."""

    def is_idle():
        now = time.monotonic()
        return not scheduler._running and all(due > now for due in scheduler._due.values())

    with scheduler._changed:
        assert scheduler._changed.wait_for(is_idle, 60)
