"""`hudi-flight serve`: a server's life as a process."""

import gc
import logging
import os
import signal
import sys
from contextlib import closing
from queue import SimpleQueue
from threading import Thread

from hudi_flight_engine.errors import HudiError
from hudi_flight_server.core.logs import start_logging
from hudi_flight_server.http.monitor import Monitor
from hudi_flight_server.server import Server
from hudi_flight_server.settings import Settings

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_CLOSING_SECONDS = 1.0
_LOGGING_SECONDS = 0.5
_log = logging.getLogger(__name__)


def serve_until_stopped(settings: Settings) -> None:
    writer = start_logging(settings)
    signals: SimpleQueue[int] = SimpleQueue()  # unlike an Event, safe in a signal handler
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda received, _: signals.put(received))
    try:
        with closing(Monitor(settings, lambda: writer.num_dropped)) as monitor:
            server = Server(settings, observers=monitor.observers)
            monitor.started(server.catalog)
            gc.freeze()  # or a call now and then waits while all the libraries are searched
            _announce(server, monitor)
            signals.get()
            monitor.stopping()
            has_closed = _stop(server)
    except HudiError as error:
        sys.exit(f"Error: {error}")
    finally:
        has_logged = writer.finish(_LOGGING_SECONDS)
    if not (has_closed and has_logged):
        os._exit(0)  # Python would wait for those threads. Commits are atomic, so this is safe


def _announce(server: Server, monitor: Monitor) -> None:
    settings = server.settings
    if not (settings.is_loopback or settings.token_file):
        _log.warning("there is no login: whoever reaches this port can change every table")
    elif not (settings.is_loopback or settings.tls_cert):
        _log.warning("there is no TLS: tokens and rows cross the network in the clear")
    urls = {"listening": server.url, **monitor.urls}
    # One write, since a reader may leave after the first line.
    sys.stdout.write("".join(f"{name} on {url}\n" for name, url in urls.items()))
    sys.stdout.flush()


def _stop(server: Server) -> bool:
    """False if gRPC is still waiting for a client, as it would for ever."""
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)  # a second signal ends the process at once
    _log.info("stopping")
    if num_left := server.drain(server.settings.shutdown_timeout):
        _log.warning("cut off %d calls at the --shutdown-timeout", num_left)
    closer = Thread(target=server.close, daemon=True)
    closer.start()
    closer.join(_CLOSING_SECONDS)
    _log.info("stopped")
    return not closer.is_alive()
