"""The HTTP port, which listens and runs each request in a session. Other modules give it routes.

aiohttp speaks HTTP on one thread, which never blocks. A route is an ordinary function of a session
and a request. It runs on a thread of its own, as a Flight handler does, so tokens, roles, limits,
logs and metrics are the same for both.
"""

import asyncio
import logging
import socket
import ssl
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from urllib.parse import urlsplit

from aiohttp import hdrs, web
from aiohttp.http import HttpProcessingError

from hudi_flight_engine.errors import NotFoundError
from hudi_flight_engine.spi import AccessDeniedError
from hudi_flight_server.core.auth import DeniedError
from hudi_flight_server.core.manager import SessionManager
from hudi_flight_server.core.session import RequestContext, Session
from hudi_flight_server.listener import Listener, listen, load_tls_context
from hudi_flight_server.settings import Settings, is_loopback_host

ANY_PATH = "{rest:(?s:.*)}"
"""Ends the path of a route that takes whatever the routes before it do not."""

_SPARE_THREADS = 8
"""Threads beyond `--max-calls`, so that a call past that limit is refused and does not wait."""
_RETRY_SECONDS = 1
_CLOSING_POLL_SECONDS = 0.005
_STATUSES_BY_CODE = {
    "invalid_request": HTTPStatus.BAD_REQUEST,
    "schema_mismatch": HTTPStatus.BAD_REQUEST,
    "unauthenticated": HTTPStatus.UNAUTHORIZED,
    "denied": HTTPStatus.FORBIDDEN,
    "not_found": HTTPStatus.NOT_FOUND,
    "unsupported": HTTPStatus.NOT_ACCEPTABLE,
    "already_exists": HTTPStatus.CONFLICT,
    "history_expired": HTTPStatus.GONE,
    "too_large": HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    "conflict": HTTPStatus.SERVICE_UNAVAILABLE,
    "busy": HTTPStatus.SERVICE_UNAVAILABLE,
    "storage": HTTPStatus.SERVICE_UNAVAILABLE,
}
"""Any other code is sent as 500."""
_COMMON_HEADERS = {
    "Server": "hudi-flight",
    "Cache-Control": "private, no-cache",
    # A browser takes no answer for a script or a page, and lends none to another site.
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
}

_log = logging.getLogger(__name__)
_protocol_log = _log.getChild("protocol")


@dataclass(frozen=True)
class Failure:
    """Why a request was refused, for its route to put in a response."""

    error: Exception
    status: HTTPStatus
    message: str
    """It is safe to show, and begins with the error's code."""


@dataclass(frozen=True)
class Route:
    """The requests of one method and path, and how they are answered."""

    method: str
    """`*` stands for any."""
    path: str
    """It is relative to where the route is mounted, and may have aiohttp's `{variables}`."""
    kind: str
    """What logs and metrics call such a request."""
    answer: Callable[[Session, web.Request], web.Response]
    """It may block."""
    refuse: Callable[[Failure], web.Response]
    """Is called if `answer` raises, or if the request gets no session."""


class HttpPort:
    """Serves routes from when it is made until `close`.

    `mounts` has the routes under each prefix, such as `/iceberg`. The first that matches is used.
    """

    def __init__(self, manager: SessionManager, mounts: Mapping[str, Sequence[Route]]) -> None:
        self._manager = manager
        self._settings = settings = manager.settings
        application = self._build_application(mounts)
        tls = load_tls_context(settings)
        listener = listen(settings, settings.http_port or 0, "--http-port")
        self.url = f"{'https' if tls else 'http'}://{settings.url_host}:{listener.getsockname()[1]}"

        # Threads are made only as they are needed, so slow calls never keep a quick one waiting.
        self._workers = ThreadPoolExecutor(settings.max_calls + _SPARE_THREADS, "hudi-http-call")
        self._num_calls = 0
        self._closing: Future[None] = Future()
        started: Future[None] = Future()
        serving = self._serve(application, listener, tls, started)
        self._thread = threading.Thread(
            target=asyncio.run, args=[serving], name="hudi-http-port", daemon=True
        )
        self._thread.start()
        started.result()

    def close(self) -> None:
        """Stop listening, and wait for the calls in flight."""
        if not self._closing.done():
            self._closing.set_result(None)
        self._thread.join()
        self._workers.shutdown()

    def _build_application(self, mounts: Mapping[str, Sequence[Route]]) -> web.Application:
        def not_found(session: Session, request: web.Request) -> web.Response:
            raise NotFoundError(f"no such path; this port serves {', '.join(mounts)}")

        application = web.Application()
        routes = [(prefix, route) for prefix, some in mounts.items() for route in some]
        routes.append(("/", Route("*", ANY_PATH, "other", not_found, _refuse_as_text)))
        for prefix, route in routes:
            handler = partial(self._handle, route)
            application.router.add_route(route.method, prefix + route.path, handler)
        return application

    async def _serve(
        self,
        application: web.Application,
        listener: Listener,
        tls: ssl.SSLContext | None,
        started: Future[None],
    ) -> None:
        runner = web.AppRunner(
            application,
            access_log=None,  # sessions are logged
            logger=_protocol_log,
            auto_decompress=False,
            keepalive_timeout=self._settings.idle_timeout,  # also for a request's headers
        )
        try:
            await runner.setup()
            site = web.SockSite(runner, listener, ssl_context=tls, backlog=socket.SOMAXCONN)
            await site.start()
        except Exception as error:
            listener.close()
            started.set_exception(error)
            return
        started.set_result(None)
        await asyncio.wrap_future(self._closing)

        await listener.stop_accepting()
        await site.stop()
        while self._num_calls:
            await asyncio.sleep(_CLOSING_POLL_SECONDS)
        await listener.end_connections()
        await runner.cleanup()

    async def _handle(self, route: Route, request: web.Request) -> web.Response:
        loop = asyncio.get_running_loop()
        self._num_calls += 1
        try:
            response = await loop.run_in_executor(self._workers, self._answer, route, request)
            await self._send(response, request)
        finally:
            self._num_calls -= 1
        return response

    async def _send(self, response: web.Response, request: web.Request) -> None:
        if self._closing.done():
            response.force_close()
        try:
            async with asyncio.timeout(self._settings.idle_timeout):
                await response.prepare(request)
                await response.write_eof()
        except (ConnectionError, TimeoutError):  # the client has left, or does not read
            if request.transport:
                request.transport.abort()

    def _answer(self, route: Route, request: web.Request) -> web.Response:
        """Run a whole request in a session. This is the part that may block."""
        call = _HttpCall(route.kind, request)
        size = request.content_length or 0
        try:
            with self._manager.session(call, _read_authorization(request), size) as session:
                if not self._manager.requires_token:
                    _check_site(request, self._settings)
                response = route.answer(session, request)
        except Exception as error:
            response = route.refuse(Failure(error, _status_of(error, call.code), call.error or ""))
            if response.status == HTTPStatus.UNAUTHORIZED:
                response.headers[hdrs.WWW_AUTHENTICATE] = "Bearer"
            elif response.status == HTTPStatus.SERVICE_UNAVAILABLE:
                response.headers[hdrs.RETRY_AFTER] = str(_RETRY_SECONDS)
                response.force_close()  # so that a balancer can send the retry to another server
        response.headers.update({**_COMMON_HEADERS, "X-Request-Id": call.id})
        return response


class _HttpCall(RequestContext):
    """The context of a request that came by HTTP."""

    def __init__(self, kind: str, request: web.Request) -> None:
        super().__init__(kind)
        self._request = request

    def is_cancelled(self) -> bool:
        return self._request.transport is None


def _read_authorization(request: web.Request) -> list[str]:
    """Return the values of the header. Bytes that are not ASCII become text that no token has."""
    values = request.headers.getall(hdrs.AUTHORIZATION, ())
    return [value.encode(errors="surrogateescape").decode("latin-1") for value in values]


def _check_site(request: web.Request, settings: Settings) -> None:
    """Refuse what a page of another site makes a browser send, where no token would stop it.

    Such a page can point its own name at 127.0.0.1, and then read the answers. Only `Host` shows
    that. A server that listens beyond loopback cannot know its names, and checks just `Origin`.
    """
    host = request.headers.get(hdrs.HOST, "").lower()
    if settings.is_loopback and not _names_loopback(host):
        raise DeniedError(
            "a server with no --token-file answers only to localhost and to loopback addresses, "
            f'and not to "{host}"'
        )
    origin = request.headers.get(hdrs.ORIGIN)
    if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
        raise DeniedError(
            f'a server with no --token-file answers no page of another site, such as "{origin}"'
        )


def _names_loopback(host_header: str) -> bool:
    with suppress(ValueError):
        return is_loopback_host(urlsplit(f"//{host_header}").hostname or "")
    return False


def _status_of(error: Exception, code: str) -> HTTPStatus:
    if isinstance(error, AccessDeniedError):  # the one failure of storage that no retry mends
        return HTTPStatus.INTERNAL_SERVER_ERROR
    return _STATUSES_BY_CODE.get(code, HTTPStatus.INTERNAL_SERVER_ERROR)


def _refuse_as_text(failure: Failure) -> web.Response:
    return web.Response(status=failure.status, text=f"{failure.message}\n")


def _hide_malformed_request(record: logging.LogRecord) -> bool:
    """Keep aiohttp from logging the line that it could not parse, which may hold a token."""
    if record.exc_info and isinstance(record.exc_info[1], HttpProcessingError):
        _log.info("refused a request that is not valid HTTP, or has too long a line")
        return False
    return True


_protocol_log.addFilter(_hide_malformed_request)
