"""A server: its parts, put together and taken apart."""

import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from hudi_flight_engine import Runtime
from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.runtime.limits import Limits
from hudi_flight_server.core.auth import Identify, TokenFile, owner_only
from hudi_flight_server.core.session import Session
from hudi_flight_server.core.stream import OpenStreams
from hudi_flight_server.core.watchdog import Watchdog
from hudi_flight_server.flight.middleware import Calls, Observer
from hudi_flight_server.flight.service import FlightService, tls_arguments
from hudi_flight_server.flight.sql_door import SqlDoor
from hudi_flight_server.settings import Settings

_POLL_SECONDS = 0.02
_STREAMS_SHARE = 0.2
"""Of the time to drain, for which streams that keep sending are still read."""
_SERVICES_SECONDS = 2


class Server:
    """Serves from when it is made until it is closed.

    It takes `Settings`, or a warehouse and settings by name, with a free port as the default.
    With no token file, an `owner_token` keeps out all who lack it.
    """

    def __init__(
        self,
        settings: Settings | str | Path,
        *,
        observers: Sequence[Observer] = (),
        owner_token: str | None = None,
        **options: Any,
    ) -> None:
        if isinstance(settings, Settings):
            self.settings = replace(settings, **options)
        else:
            self.settings = Settings(warehouse=str(settings), **{"port": 0, **options})
        with ExitStack() as parts:
            self._start(parts, observers, owner_only(owner_token) if owner_token else None)
            self._parts = parts.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def drain(self, seconds: float) -> int:
        """Refuse new calls as `busy`, and let the others end. Returns how many have not in time.

        Unlike `close`, it does not wait for the client of a stream that is fully acknowledged.
        """
        began = time.monotonic()
        self._calls.refuse_more()
        self._service.closing.set()
        while True:
            passed = time.monotonic() - began
            if passed < _STREAMS_SHARE * seconds:
                self._streams.stop_quiet(since=began)
            else:
                self._streams.stop()
            num_left = self._calls.num_running - self._streams.num_settled
            if num_left <= 0 or passed >= seconds:
                break
            time.sleep(_POLL_SECONDS)
        self._runtime.scheduler.close(_SERVICES_SECONDS)
        return max(0, num_left)

    def close(self) -> None:
        """Refuse new calls, and wait for those in flight."""
        self._streams.stop()
        self._service.closing.set()  # followers would never end by themselves
        self._service.shutdown()
        self._parts.close()

    def _start(
        self, parts: ExitStack, observers: Sequence[Observer], identify: Identify | None
    ) -> None:
        settings, tls = self.settings, tls_arguments(self.settings)
        self._runtime = parts.enter_context(
            Runtime(
                single_writer=settings.single_writer,
                memory_limit=settings.memory_limit,
                maintenance=settings.maintenance,
                limits=Limits(
                    settings.max_columns, settings.max_nesting, settings.max_new_partitions
                ),
            )
        )
        watchdog = parts.enter_context(closing(Watchdog(settings.idle_timeout)))
        self._streams = OpenStreams(watchdog)
        if settings.token_file:
            users = TokenFile(settings.token_file, on_change=self._streams.check_access)
            parts.callback(users.close)
            identify = users.identify
        self.catalog = Session(settings, self._runtime)
        self._calls = calls = Calls(self.catalog, identify, observers)
        sql = parts.enter_context(closing(SqlDoor(self._runtime, watchdog)))

        host = host_in_url(settings.host)
        # With the plain scheme, Arrow would ignore the certificates.
        address = f"{'grpc+tls' if tls else 'grpc'}://{host}"
        try:
            location = f"{address}:{settings.port}"
            self._service = FlightService(location, tls, calls, watchdog, sql, self._streams)
        except pa.ArrowException as error:
            raise InvalidRequestError(
                f"cannot listen on {host}:{settings.port}; "
                "is the port in use, or the host not this machine?"
            ) from error
        self.url = f"{address}:{self._service.port}"


def host_in_url(host: str) -> str:
    return f"[{host}]" if ":" in host and not host.startswith("[") else host
