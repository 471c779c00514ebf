"""The monitor, which opens the metrics and health ports that the settings ask for.

Their modules are loaded only when their port is set, since prometheus_client and grpcio would
slow every start.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_server.core.logs import RequestLog
from hudi_flight_server.core.manager import SessionManager
from hudi_flight_server.core.session import RequestObserver
from hudi_flight_server.settings import Settings

if TYPE_CHECKING:
    from hudi_flight_server.http.health import HealthPort
    from hudi_flight_server.http.metrics import Metrics, MetricsPort


class Monitor:
    """What an operator sees of a server: its request log, its metrics and its health.

    The monitor starts before its server and ends after it, and answers "not ready" at those times.
    """

    def __init__(self, settings: Settings, count_dropped_log_lines: Callable[[], int]) -> None:
        self.observers: list[RequestObserver] = [RequestLog()]
        """Give these to the server."""
        self.urls: dict[str, str] = {}
        self._ports: list[MetricsPort | HealthPort] = []
        self._metrics: Metrics | None = None
        host = settings.url_host
        if settings.metrics_port is not None:
            from hudi_flight_server.http import metrics

            self._metrics = metrics.Metrics(count_dropped_log_lines)
            self.observers.append(self._metrics)
            with self._listening("--metrics-port", host, settings.metrics_port):
                self._ports.append(metrics.MetricsPort(host, settings.metrics_port, self._metrics))
            self.urls["metrics"] = f"http://{host}:{self._ports[-1].port}"
        if settings.health_port is not None:
            from hudi_flight_server.http import health

            with self._listening("--health-port", host, settings.health_port):
                self._ports.append(health.HealthPort(host, settings.health_port))
            self.urls["health"] = f"grpc://{host}:{self._ports[-1].port}"

    def started(self, manager: SessionManager) -> None:
        """Report the server as ready, and begin to show its memory and its tables."""
        if self._metrics:
            self._metrics.manager = manager
        for port in self._ports:
            port.set_ready(True)

    def stopping(self) -> None:
        """Report the server as not ready, so that load balancers send it nothing new."""
        for port in self._ports:
            port.set_ready(False)

    def close(self) -> None:
        while self._ports:
            self._ports.pop().close()

    @contextmanager
    def _listening(self, flag: str, host: str, port: int) -> Iterator[None]:
        """If a port cannot be opened, close the others and name the flag."""
        try:
            yield
        except OSError as error:
            self.close()
            raise InvalidRequestError(
                f"cannot listen on {host}:{port} for {flag}; "
                "is the port in use, or the host not this machine?"
            ) from error
