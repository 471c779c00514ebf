"""Prometheus metrics."""

import logging
import socket
import threading
import time
from collections import Counter as Counts
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

import pyarrow as pa
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import choose_encoder

from hudi_flight_engine.errors import HudiError
from hudi_flight_engine.runtime import counters
from hudi_flight_server.core.session import Session
from hudi_flight_server.flight.middleware import TRAFFIC, Call

_PREFIX = "hudi_flight_"
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60, 600)
_BACKLOG = {
    "log_files": "Log files that await compaction",
    "active_instants": "Instants on the active timeline",
    "pending_instants": "Instants that have not completed",
    "failing_tables": "Tables on which a background service last failed",
}

Numbers = float | Mapping[str, float]


class Metrics:
    """Observes calls. All else is read when it is scraped, and costs nothing until then."""

    def __init__(self, dropped_lines: Callable[[], int]) -> None:
        self.catalog: Session | None = None
        """Set once the server has started."""
        self.registry = registry = CollectorRegistry()
        self._calls = Counter(
            f"{_PREFIX}calls", "Calls that have ended", ["kind", "code"], registry=registry
        )
        self._seconds = Histogram(
            f"{_PREFIX}call_seconds", "Their length", ["kind"], buckets=_SECONDS, registry=registry
        )
        self._dropped_lines = dropped_lines
        self._running: set[Call] = set()
        self._ended_traffic = Counts(dict.fromkeys(TRAFFIC, 0))
        self._lock = threading.Lock()
        ProcessCollector(registry=registry)
        registry.register(self)

    def began(self, call: Call) -> None:
        with self._lock:
            self._running.add(call)

    def ended(self, call: Call) -> None:
        self._calls.labels(call.kind, call.code).inc()
        self._seconds.labels(call.kind).observe(time.monotonic() - call.started)
        with self._lock:
            self._running.discard(call)
            self._ended_traffic.update(call.traffic)

    def collect(self) -> Iterator[Metric]:
        yield from self._of_calls()
        yield from _of_engine()
        yield _counter(
            "dropped_log_lines", "Lines that stderr had no room for", self._dropped_lines()
        )
        if self.catalog:
            yield from _of_memory(self.catalog)
            yield from _of_tables(self.catalog)

    def _of_calls(self) -> Iterator[Metric]:
        """Running calls count too, since a stream may never end."""
        with self._lock:
            kinds, traffic = Counts(call.kind for call in self._running), self._ended_traffic.copy()
            for call in self._running:
                traffic.update(call.traffic)
        yield _gauge("running_calls", "Calls under way", kinds, "kind")
        for unit in ("rows", "bytes"):
            totals = {way: traffic[f"{unit}_{way}"] for way in ("sent", "received")}
            yield _counter(unit, f"The {unit} of Arrow data, uncompressed", totals, "direction")


def _of_engine() -> Iterator[Metric]:
    for name, help, tally, label in (
        ("commits", "Commits by this server", counters.COMMITS, "kind"),
        ("changed_rows", "Rows that they changed", counters.CHANGED_ROWS, "change"),
        ("conflicts", "Attempts that another writer overtook", counters.CONFLICTS, "outcome"),
        ("storage_requests", "Requests to object stores", counters.STORE_REQUESTS, "outcome"),
    ):
        yield _counter(name, help, tally.read(), label)


def _of_memory(catalog: Session) -> Iterator[Metric]:
    memory = catalog.runtime.memory
    lookups = {"hit": memory.cache.num_hits, "miss": memory.cache.num_misses}
    yield _counter("cache_lookups", "Look-ups in the cache", lookups, "outcome")
    yield _gauge("cache_bytes", "What the cache holds", memory.cache.nbytes)
    yield _gauge("memory_limit_bytes", "The memory budget", memory.limit)
    yield _gauge("memory_reserved_bytes", "What calls have reserved", memory.reserved_bytes)
    yield _gauge("memory_arrow_bytes", "What Arrow has allocated", pa.total_allocated_bytes())


def _of_tables(catalog: Session) -> Iterator[Metric]:
    backlogs = []
    for table in catalog.open_tables():
        with suppress(HudiError):  # a damaged table must not hide the others
            backlogs.append(table.backlog())
    yield _gauge("open_tables", "Tables that this server has used", len(backlogs))
    for name, help in _BACKLOG.items():
        counts = [backlog.get(name, 0) for backlog in backlogs]
        summary = {"all": sum(counts), "worst": max(counts, default=0)}
        yield _gauge(f"backlog_{name}", help, summary, "tables")


def _counter(name: str, help: str, numbers: Numbers, label: str = "") -> Metric:
    return _family(CounterMetricFamily, name, help, numbers, label)


def _gauge(name: str, help: str, numbers: Numbers, label: str = "") -> Metric:
    return _family(GaugeMetricFamily, name, help, numbers, label)


def _family(
    kind: type[CounterMetricFamily | GaugeMetricFamily],
    name: str,
    help: str,
    numbers: Numbers,
    label: str,
) -> Metric:
    if not isinstance(numbers, Mapping):
        return kind(_PREFIX + name, help, numbers)
    family = kind(_PREFIX + name, help, labels=[label])
    for value, number in numbers.items():
        family.add_metric([value], number)
    return family


_POLL_SECONDS = 0.1
_log = logging.getLogger(__name__)


class WebPort(ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, host: str, port: int, registry: CollectorRegistry) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]  # they would double the series
        self.registry = registry
        self.is_ready = False
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host.strip("[]"), port), _Handler)
        self.port = self.server_address[1]
        threading.Thread(
            target=self.serve_forever, args=[_POLL_SECONDS], name="hudi-http", daemon=True
        ).start()

    def set_ready(self, is_ready: bool) -> None:
        self.is_ready = is_ready

    def close(self) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        _log.warning("an HTTP request failed", exc_info=True)


class _Handler(BaseHTTPRequestHandler):
    server: WebPort
    timeout = 10

    def do_GET(self) -> None:
        match self.path.partition("?")[0]:
            case "/metrics":
                encode, content_type = choose_encoder(self.headers.get("Accept", ""))
                self._reply(HTTPStatus.OK, encode(self.server.registry), content_type)
            case "/readyz" if not self.server.is_ready:
                self._reply(HTTPStatus.SERVICE_UNAVAILABLE, b"starting or stopping\n")
            case "/readyz" | "/healthz":
                self._reply(HTTPStatus.OK, b"ok\n")
            case _:
                self._reply(HTTPStatus.NOT_FOUND, b"there are /metrics, /readyz and /healthz\n")

    def log_message(self, format: str, *args: Any) -> None:
        """Probes and scrapes would drown the log."""

    def _reply(self, status: HTTPStatus, body: bytes, content_type: str = "text/plain") -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
