"""Waiting for the requests that follow a write's reply on an object store.

They release the lock, delete the markers and look for waiting writers, and so would race with what
a test does next. `Proxy` and `StoreLocation.storage` wait for them unasked.
"""

from hudi_flight_engine.runtime.threads import stop_idle_threads


def finish_deferred_work():
    """Return once the tables and servers of this process have made all such requests."""
    stop_idle_threads()
