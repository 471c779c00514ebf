"""The session manager, which owns a server's shared state and admits every request.

Each transport passes its requests through here, so that all of them share the same users, the
same limit on concurrent requests, and the same logs and metrics.
"""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress

from hudi_flight_engine import Runtime
from hudi_flight_engine.errors import BusyError, HudiError, TooLargeError
from hudi_flight_engine.spi import ICEBERG_CLEAN_SECONDS, Limits
from hudi_flight_server.core.auth import (
    ANONYMOUS,
    Principal,
    TokenFile,
    parse_authorization,
)
from hudi_flight_server.core.catalog import Catalog
from hudi_flight_server.core.limits import Watchdog
from hudi_flight_server.core.session import RequestContext, RequestObserver, Session
from hudi_flight_server.core.stream import OpenStreams
from hudi_flight_server.settings import Settings

_DRAIN_POLL_SECONDS = 0.02
_STREAM_GRACE_FRACTION = 0.2
"""The part of the time to drain during which streams that keep sending are still read."""
_SERVICES_STOP_SECONDS = 2

_log = logging.getLogger(__name__)


class SessionManager:
    """Opens a `Session` for each request, and owns the runtime and catalog that sessions share."""

    def __init__(self, settings: Settings, *, observers: Sequence[RequestObserver] = ()) -> None:
        self.settings = settings
        self.streams = OpenStreams()
        self._observers = observers
        self._running: set[RequestContext] = set()
        self._is_draining = False
        self._admission_lock = threading.Lock()
        self._stopping = threading.Event()
        self._authenticator: TokenFile | None = None
        with ExitStack() as resources:
            self.runtime = resources.enter_context(_create_runtime(settings))
            self._watchdog = resources.enter_context(closing(Watchdog(settings.idle_timeout)))
            if settings.token_file:
                tokens = TokenFile(settings.token_file, on_change=self.streams.check_access)
                self._authenticator = resources.enter_context(closing(tokens))
            self._catalog = Catalog(settings, self.runtime)
            self.runtime.disk_cache.scheduler.schedule(self._catalog.keep_trimming_caches)
            self.runtime.scheduler.schedule(self._catalog.keep_tidying_transactions)
            self.runtime.scheduler.schedule(
                self._catalog.keep_cleaning_iceberg_files, ICEBERG_CLEAN_SECONDS
            )
            self._resources = resources.pop_all()

    @contextmanager
    def session(
        self, context: RequestContext, authorization: Sequence[str] = (), request_size: int = 0
    ) -> Iterator[Session]:
        """Run a whole request in the block: open its session, record its outcome, and end it.

        A transport whose requests outlive their handlers, as Flight's do, takes these same steps
        one by one.
        """
        try:
            session = self.open_session(context, authorization, request_size)
            with session.detecting_drops():
                yield session
        except Exception as error:
            context.record_failure(error)
            raise
        finally:
            self.end_request(context)

    def open_session(
        self, context: RequestContext, authorization: Sequence[str], request_size: int
    ) -> Session:
        """Authenticate and admit a request. Call `end_request` later, even if this raises."""
        principal = self.authenticate(context, authorization)
        self._admit(context, request_size)
        for observer in self._observers:
            observer.began(context)
        session = Session(context, principal, self._catalog, self._watchdog, self._stopping)
        if id := context.client.transaction_id:
            session.join_transaction(id)
        return session

    def end_request(self, context: RequestContext) -> None:
        """Free the request's place among those running, and tell the observers its outcome."""
        # A client that leaves midway makes its request look malformed.
        if context.code in ("ok", "invalid_request") and context.is_cancelled():
            context.code = "cancelled"
        self._running.discard(context)
        for observer in self._observers:
            try:
                observer.ended(context)
            except Exception:
                _log.exception("an observer failed at the end of the request %s", context.id)

    @property
    def requires_token(self) -> bool:
        return self._authenticator is not None

    def authenticate(self, context: RequestContext, authorization: Sequence[str]) -> Principal:
        """Find a request's user from the values of its `authorization` header."""
        if self._authenticator is None:
            return ANONYMOUS
        principal = self._authenticator.authenticate(parse_authorization(authorization))
        context.user = principal.name
        return principal

    def table_backlogs(self) -> list[dict[str, int]]:
        """Return the maintenance backlog of each open table, without its name, for metrics."""
        backlogs = []
        for table in self._catalog.open_tables():
            with suppress(HudiError):  # a damaged table must not hide the others
                backlogs.append(table.backlog())
        return backlogs

    def drain(self, seconds: float) -> int:
        """Refuse new requests as `busy`, and wait for the others. Return how many did not end.

        A stream that has acknowledged everything counts as ended, even if its client stays.
        """
        started = time.monotonic()
        with self._admission_lock:
            self._is_draining = True
        self._stopping.set()
        while True:
            elapsed = time.monotonic() - started
            if elapsed < _STREAM_GRACE_FRACTION * seconds:
                self.streams.stop_idle(since=started)
            else:
                self.streams.stop_all()
            num_left = len(self._running) - self.streams.num_finished
            if num_left <= 0 or elapsed >= seconds:
                break
            time.sleep(_DRAIN_POLL_SECONDS)
        self.runtime.scheduler.close(_SERVICES_STOP_SECONDS)
        return max(0, num_left)

    def stop_endless_requests(self) -> None:
        """Tell streams and followers to end, as they never would by themselves. Does not wait."""
        self.streams.stop_all()
        self._stopping.set()

    def close(self) -> None:
        """Stop the background threads. Call it once every request has ended."""
        self._resources.close()

    def _admit(self, context: RequestContext, request_size: int) -> None:
        settings = self.settings
        if request_size > settings.max_request_size:
            raise TooLargeError(
                f"the request has {request_size:,} bytes, over the server's --max-request-size "
                f"of {settings.max_request_size:,}; send many rows or keys by DoPut"
            )
        with self._admission_lock:
            if self._is_draining:
                raise BusyError("the server is shutting down; connect again")
            if len(self._running) >= settings.max_calls:
                raise BusyError(
                    f"{settings.max_calls} calls are running, the server's --max-calls; try again"
                )
            self._running.add(context)


def _create_runtime(settings: Settings) -> Runtime:
    return Runtime(
        single_writer=settings.single_writer,
        memory_limit=settings.memory_limit,
        cache_dir=settings.cache_dir,
        cache_size=settings.cache_size,
        maintenance=settings.maintenance,
        limits=Limits(settings.max_columns, settings.max_nesting, settings.max_new_partitions),
    )
