"""The traffic that keeps a connection to a server open, and ends it if it has frozen.

gRPC does the ending. After 7 seconds with nothing from the server it sends a ping, and if 14 more
pass, it fails the connection's calls as unavailable and opens a new one for the next. Nothing else
could stop an upload or an action that waits inside Arrow.

Pings alone would not do. Arrow's server throws a client off at the fourth ping in a row, and gRPC
sends none between calls, so calls with a short timeout could fail for ever. `Keepalive` therefore
makes a small call of its own every 5 seconds while the connection is in use. Its answer spares the
pings and shows a proxy that the connection is not idle. If none comes, it is the call during which
gRPC pings.
"""

from __future__ import annotations

import atexit
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Event, Thread
from weakref import WeakSet, ref

_CALL_INTERVAL_SECONDS = 5.0
_SILENCE_BEFORE_PING_SECONDS = 7.0
_PING_TIMEOUT_SECONDS = 14.0


def grpc_keepalive_options() -> list[tuple[str, int | str]]:
    silence_ms = int(_SILENCE_BEFORE_PING_SECONDS * 1000)
    timeout_ms = int(_PING_TIMEOUT_SECONDS * 1000)
    return [
        ("grpc.keepalive_time_ms", silence_ms),
        ("grpc.keepalive_timeout_ms", timeout_ms),
        # The option above ends an upload that is stuck. A lost ping is waited for as long as this.
        ("grpc.http2.ping_timeout_ms", timeout_ms),
    ]


class Keepalive:
    """A thread that calls the server while a connection has open calls, or after one has failed.

    `call_server` takes a timeout, and returns False if that ran out. The thread ends at `stop`, or
    once nobody else holds this object.
    """

    def __init__(self, call_server: Callable[[float], bool]) -> None:
        self.open_calls: set[object] = set()
        """Each call is in here from its start to its end."""
        self.is_in_doubt = False
        """Whether a call has ended with no answer, which a frozen connection would explain."""
        self._call_server = call_server
        self._stopped = Event()
        self._thread = Thread(
            target=_run, args=(ref(self), self._stopped), name="hudi-keepalive", daemon=True
        )
        self._thread.start()
        _running.add(self)

    @contextmanager
    def during_call(self) -> Iterator[None]:
        self.open_calls.add(call := object())
        try:
            yield
        finally:
            self.open_calls.discard(call)

    def stop(self) -> None:
        self._stopped.set()

    def _call_if_needed(self) -> None:
        if self.open_calls or self.is_in_doubt:
            self.is_in_doubt = False
            # With no pause, so that gRPC finds a call open whenever it might ping.
            while not (self._stopped.is_set() or self._call_server(_CALL_INTERVAL_SECONDS)):
                pass


def _run(find_keepalive: ref[Keepalive], stopped: Event) -> None:
    while not stopped.wait(_CALL_INTERVAL_SECONDS) and (keepalive := find_keepalive()):
        keepalive._call_if_needed()
        del keepalive


_running: WeakSet[Keepalive] = WeakSet()


@atexit.register
def _stop_all() -> None:
    """Wait for the calls in flight: a thread that returns from Arrow as Python exits aborts it."""
    running = [one for one in _running if one._thread.is_alive()]  # none is, after a fork
    for keepalive in running:
        keepalive.stop()
    for keepalive in running:
        keepalive._thread.join()
