"""A running server: a `SessionManager`, and the ports that bring it requests."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from hudi_flight_server.core.manager import SessionManager
from hudi_flight_server.core.session import RequestObserver
from hudi_flight_server.flight.service import FlightService
from hudi_flight_server.settings import Settings


class Server:
    """Serves a warehouse from when it is made until it is closed.

    Give it `Settings`, or a warehouse and other settings by name, in which case it picks a free
    port by default. `url` is that of Flight, and `http_url` that of the HTTP port, if one is set.
    """

    def __init__(
        self,
        settings: Settings | str | Path,
        *,
        observers: Sequence[RequestObserver] = (),
        **options: Any,
    ) -> None:
        if isinstance(settings, Settings):
            self.settings = replace(settings, **options)
        else:
            self.settings = Settings(warehouse=str(settings), **{"port": 0, **options})
        self.http_url: str | None = None
        with ExitStack() as parts:
            self.manager = SessionManager(self.settings, observers=observers)
            parts.callback(self.manager.close)
            self._flight = FlightService(self.manager)
            parts.callback(self._flight.close)
            if self.settings.http_port is not None:
                from hudi_flight_server.http import iceberg, port  # aiohttp is slow to import

                http = port.HttpPort(self.manager, {"/iceberg": iceberg.ROUTES})
                parts.callback(http.close)
                self.http_url = http.url
            self._parts = parts.pop_all()
        self.url = self._flight.url

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def drain(self, seconds: float) -> int:
        """Refuse new calls as `busy`, and wait for the others. Return how many did not end."""
        return self.manager.drain(seconds)

    def close(self) -> None:
        """Stop listening, and wait for the calls in flight, however long their clients take."""
        self.manager.stop_endless_requests()
        self._parts.close()
