"""What every call passes through: it gets an id, a user, a place and a view of the catalog.

gRPC's middleware makes the call and ends it, since a DoGet outlives its handler, and its stream
may be dropped before it ever runs.
"""

import logging
import os
import random
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, Protocol

import pyarrow as pa
from pyarrow import flight

from hudi_flight.protocol.flight_sql import INGEST_ID_HEADER
from hudi_flight_engine.errors import BusyError, CorruptError, TooLargeError
from hudi_flight_server.core.auth import ANONYMOUS, Caller, Identify, parse_authorization
from hudi_flight_server.core.session import Session
from hudi_flight_server.flight.status import coded_errors, explain, wire_error

MIDDLEWARE = "calls"
TRAFFIC = ("rows_sent", "bytes_sent", "rows_received", "bytes_received")
_log = logging.getLogger(__name__)


class Observer(Protocol):
    """Both run on the call's own thread."""

    def began(self, call: "Call") -> None:
        """The user is known. Raising a coded error refuses the call."""

    def ended(self, call: "Call") -> None:
        """Once for every call, also for one that was refused before `began`."""


class Call(flight.ServerMiddleware):
    context: flight.ServerCallContext
    catalog: Session
    """As this call's user may see it. Handlers get no other."""

    def __init__(self, calls: "Calls", id: str, received: Mapping[str, Any]) -> None:
        self.id = id
        self.started = time.monotonic()
        self.kind = "other"
        """One of a fixed few, never a client's text: `read`, `sql`, an action's name and so on."""
        self.user: str | None = None
        self.tables: list[str] = []
        """The valid names that it asked for, whether or not it got the tables."""
        self.code = "ok"
        """Or `cancelled`, or the code of the error."""
        self.error: str | None = None
        """As the client was told."""
        self.traffic = dict.fromkeys(TRAFFIC, 0)
        self.authorization: Sequence[str] = received.get("authorization", ())
        self.ingest_ids: Sequence[str] = received.get(INGEST_ID_HEADER, ())
        self.headers = {"x-request-id": id}
        self._calls = calls

    @contextmanager
    def coded_errors(self) -> Iterator[None]:
        """For a stream, which fails after its handler has returned."""
        with coded_errors(self.context, self.id, self.fail):
            try:
                yield
            except (CorruptError, FileNotFoundError):
                self.catalog.check_not_dropped()
                raise

    def count(self, way: Literal["sent", "received"], batch: pa.RecordBatch) -> None:
        self.traffic[f"rows_{way}"] += batch.num_rows
        self.traffic[f"bytes_{way}"] += pa.ipc.get_record_batch_size(batch)

    def fail(self, code: str, message: str) -> None:
        self.code, self.error = code, message

    def sending_headers(self) -> dict[str, Any]:
        return self.headers

    def call_completed(self, exception: Any) -> None:
        is_cancelled = hasattr(self, "context") and self.context.is_cancelled()
        if is_cancelled and self.code in ("ok", "invalid_request"):
            self.code = "cancelled"
        elif exception is not None and self.code == "ok":  # Arrow refused it by itself
            self.code = "invalid_request"
        self._calls.end(self)


class Calls(flight.ServerMiddlewareFactory):
    def __init__(
        self, catalog: Session, identify: Identify | None, observers: Sequence[Observer]
    ) -> None:
        self._catalog = catalog
        self._identify = identify
        self._observers = observers
        self._running: set[Call] = set()
        self._is_refusing = False
        self._lock = threading.Lock()
        self._ids = random.Random(os.urandom(16))

    @property
    def num_running(self) -> int:
        return len(self._running)

    def refuse_more(self) -> None:
        with self._lock:
            self._is_refusing = True

    def start_call(self, info: flight.CallInfo, headers: Mapping[str, Any]) -> Call:
        call = Call(self, f"{self._ids.getrandbits(64):016x}", headers)
        if info.method == flight.FlightMethod.HANDSHAKE:
            self._log_in(call)
        elif info.method == flight.FlightMethod.GET_SCHEMA:  # its handler cannot give the status
            self._turn_strangers_away(call, "schema")
        return call

    @contextmanager
    def serving(
        self, context: flight.ServerCallContext, kind: str, request_size: int = 0
    ) -> Iterator[Call]:
        """Wraps the whole of a handler."""
        call: Any = context.get_middleware(MIDDLEWARE)
        call.context, call.kind = context, kind
        with call.coded_errors():
            caller = self._caller_of(call)
            call.catalog = self._catalog.seen_by(caller, call.tables, context.is_cancelled)
            self._admit(call, request_size)
            for observer in self._observers:
                observer.began(call)
            yield call

    def end(self, call: Call) -> None:
        self._running.discard(call)
        for observer in self._observers:
            try:
                observer.ended(call)
            except Exception:
                _log.exception("an observer failed at the end of the request %s", call.id)

    def _caller_of(self, call: Call) -> Caller:
        if self._identify is None:
            return ANONYMOUS
        caller = self._identify(parse_authorization(call.authorization))
        call.user = caller.name
        return caller

    def _log_in(self, call: Call) -> None:
        """The password comes back as the bearer token, so a login holds on every server."""
        self._turn_strangers_away(call, "login")
        token = parse_authorization(call.authorization).token if self._identify else "anonymous"
        call.headers["authorization"] = f"Bearer {token}"

    def _turn_strangers_away(self, call: Call, kind: str) -> None:
        """Before any handler, where there is no context to put a trailer in."""
        call.kind = kind
        try:
            self._caller_of(call)
        except Exception as error:
            code, message = explain(error, call.id)
            call.fail(code, message)
            self.end(call)
            raise wire_error(code, message) from None

    def _admit(self, call: Call, request_size: int) -> None:
        settings = self._catalog.settings
        if request_size > settings.max_request_size:
            raise TooLargeError(
                f"the request has {request_size:,} bytes, over the server's --max-request-size "
                f"of {settings.max_request_size:,}; send many rows or keys by DoPut"
            )
        with self._lock:
            if self._is_refusing:
                raise BusyError("the server is shutting down; connect again")
            if len(self._running) >= settings.max_calls:
                raise BusyError(
                    f"{settings.max_calls} calls are running, the server's --max-calls; try again"
                )
            self._running.add(call)


class NoHandshake(flight.ServerAuthHandler):
    """A login is all in the headers, but without a handler Arrow refuses the handshake."""

    def authenticate(self, outgoing: Any, incoming: Any) -> None:
        pass

    def is_valid(self, token: Any) -> Any:
        return b""
