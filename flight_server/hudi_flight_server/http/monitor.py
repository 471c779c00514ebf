"""The observers and the ports that the settings ask for."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Protocol

from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_server.core.logs import RequestLog
from hudi_flight_server.core.session import Session
from hudi_flight_server.flight.middleware import Observer
from hudi_flight_server.server import host_in_url
from hudi_flight_server.settings import Settings

if TYPE_CHECKING:
    from hudi_flight_server.http.metrics import Metrics


class _Port(Protocol):
    port: int

    def set_ready(self, is_ready: bool) -> None: ...

    def close(self) -> None: ...


class Monitor:
    """It is up before its server and after it, and says "not ready" then."""

    def __init__(self, settings: Settings, dropped_lines: Callable[[], int]) -> None:
        self.observers: list[Observer] = [RequestLog()]
        self.urls: dict[str, str] = {}
        self._host = host_in_url(settings.host)
        self._ports: list[_Port] = []
        self._metrics: Metrics | None = None
        if settings.metrics_port is not None:
            from hudi_flight_server.http import metrics
            from hudi_flight_server.http import metrics as web

            self._metrics = metrics.Metrics(dropped_lines)
            self.observers.append(self._metrics)
            listen = partial(web.WebPort, registry=self._metrics.registry)
            self._open("metrics", "http", listen, settings.metrics_port)
        if settings.health_port is not None:
            from hudi_flight_server.http.health import HealthPort

            self._open("health", "grpc", HealthPort, settings.health_port)

    def started(self, catalog: Session) -> None:
        if self._metrics:
            self._metrics.catalog = catalog
        for port in self._ports:
            port.set_ready(True)

    def stopping(self) -> None:
        for port in self._ports:
            port.set_ready(False)

    def close(self) -> None:
        while self._ports:
            self._ports.pop().close()

    def _open(self, name: str, scheme: str, listen: Callable[[str, int], _Port], port: int) -> None:
        try:
            opened = listen(self._host, port)
        except OSError as error:
            self.close()
            raise InvalidRequestError(
                f"cannot listen on {self._host}:{port} for --{name}-port; "
                "is the port in use, or the host not this machine?"
            ) from error
        self._ports.append(opened)
        self.urls[name] = f"{scheme}://{self._host}:{opened.port}"
