"""What surrounds every Flight call: its session, its login, and its errors on the wire.

gRPC's middleware begins and ends the request, and not the handler. A DoGet outlives its handler,
and its stream may be dropped before it ever runs.
"""

import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar, cast

from pyarrow import flight

from hudi_flight.protocol.connections import CONNECTION_COOKIE, KEEPALIVE_HEADER
from hudi_flight_server.core.auth import parse_authorization
from hudi_flight_server.core.connections import AUTHORIZATION_SCHEME, Client
from hudi_flight_server.core.manager import SessionManager
from hudi_flight_server.core.session import RequestContext, Session

MIDDLEWARE_KEY = "calls"
_ERROR_TRAILER = "x-hudi-flight-error"
_KEEPS_COOKIES_HEADER = "hudi-keeps-cookies"

_Item = TypeVar("_Item")


class FlightCall(RequestContext, flight.ServerMiddleware):
    """The context of a request that came by Flight."""

    def __init__(self, manager: SessionManager, headers: Mapping[str, Sequence[str]]) -> None:
        super().__init__()
        self.headers = headers
        self.client = Client.from_headers(headers)
        self._manager = manager
        self._authorization = [
            value
            for value in headers.get("authorization", ())
            if not value.startswith(f"{AUTHORIZATION_SCHEME} ")
        ]
        self._response_headers: dict[str, Any] = {"x-request-id": self.id}
        self._grpc: flight.ServerCallContext | None = None
        self._has_ended = False

    @contextmanager
    def serving(
        self, grpc: flight.ServerCallContext, kind: str, request_size: int = 0
    ) -> Iterator[Session]:
        """Wrap the whole of a handler: open its session, and send its errors as coded ones."""
        self._grpc, self.kind = grpc, kind
        with self._sending_errors():
            session = self._manager.open_session(self, self._authorization, request_size)
            with session.detecting_drops():
                yield session

    def stream(self, session: Session, items: Iterable[_Item]) -> Iterator[_Item]:
        """Wrap results that gRPC pulls after the handler has returned, as `serving` wraps that."""
        with self._sending_errors(), session.detecting_drops():
            yield from items

    def is_cancelled(self) -> bool:
        # gRPC frees its context when the call ends, so it must not be asked after that.
        return self._has_ended or (self._grpc is not None and self._grpc.is_cancelled())

    def log_in(self) -> None:
        """Answer a handshake. The password becomes the bearer token, so it works on any server."""
        self.authenticate_early("login")
        has_token = self._manager.requires_token
        token = parse_authorization(self._authorization).token if has_token else "anonymous"
        self._response_headers["authorization"] = f"Bearer {token}"

    def offer_id_as_cookie(self) -> None:
        """Give a connection that has no id one, which it may or may not send back."""
        if self.client.connection_id is None:
            self._response_headers["set-cookie"] = f"{CONNECTION_COOKIE}={uuid.uuid4().hex}"

    def offer_id_to_adbc(self) -> None:
        """Give an id to ADBC, which by default keeps no cookie, in the one header that it keeps.

        The values that it gets replace its own, so its credentials go back to it. They come last,
        where a server that knows nothing of ids looks for them.
        """
        client, keeps_cookies = self.client, _KEEPS_COOKIES_HEADER in self.headers
        if client.driver == "adbc" and client.connection_id is None and not keeps_cookies:
            id = f"{AUTHORIZATION_SCHEME} {uuid.uuid4().hex}"
            self._response_headers["authorization"] = [id, *self._authorization[-1:]]

    def authenticate_early(self, kind: str) -> None:
        """Refuse an unknown user before any handler runs, and so with no trailer."""
        self.kind = kind
        try:
            self._manager.authenticate(self, self._authorization)
        except Exception as error:
            self.record_failure(error)
            self._manager.end_request(self)  # gRPC completes no call that it did not start
            raise self._wire_error() from None

    def sending_headers(self) -> dict[str, Any]:
        return self._response_headers

    def call_completed(self, exception: Any) -> None:
        if exception is not None and self.code == "ok":  # Arrow refused the call by itself
            self.code = "invalid_request"
        self._manager.end_request(self)
        self._has_ended = True

    @contextmanager
    def _sending_errors(self) -> Iterator[None]:
        """Let a failure out only as a code, a short message and the gRPC status of that code."""
        try:
            yield
        except Exception as error:
            self.record_failure(error)
        else:
            return
        if self._grpc is not None and not self._has_ended:
            self._grpc.add_trailer(_ERROR_TRAILER, self.code)
        raise self._wire_error()

    def _wire_error(self) -> Exception:
        return _ERRORS_BY_CODE.get(self.code, flight.FlightInternalError)(self.error)


class FlightCallFactory(flight.ServerMiddlewareFactory):
    """Makes a `FlightCall` for each call that arrives."""

    def __init__(self, manager: SessionManager) -> None:
        self._manager = manager

    def start_call(self, info: flight.CallInfo, headers: Mapping[str, Any]) -> FlightCall | None:
        if info.method == flight.FlightMethod.LIST_ACTIONS and KEEPALIVE_HEADER in headers:
            return None  # it is no request, so it has no session, log line or metric
        call = FlightCall(self._manager, headers)
        if info.method != flight.FlightMethod.DO_GET:  # which is never a driver's first call
            call.offer_id_as_cookie()
        if info.method == flight.FlightMethod.HANDSHAKE:
            call.log_in()
        elif info.method == flight.FlightMethod.GET_FLIGHT_INFO:
            call.offer_id_to_adbc()  # it begins with one, and sees the headers of streams too late
        elif info.method == flight.FlightMethod.GET_SCHEMA:
            call.authenticate_early("schema")  # its handler cannot give UNAUTHENTICATED
        return call


def current_call(grpc: flight.ServerCallContext) -> FlightCall:
    """Return the call that the middleware made for a handler."""
    return cast(FlightCall, grpc.get_middleware(MIDDLEWARE_KEY))


class EmptyHandshake(flight.ServerAuthHandler):
    """Accepts any handshake. A login is all in the headers, but Arrow demands a handler."""

    def authenticate(self, outgoing: Any, incoming: Any) -> None:
        pass

    def is_valid(self, token: Any) -> Any:
        return b""


# From error codes to gRPC statuses


class _WithoutTraceback:
    """A mixin that keeps Arrow from sending an exception's traceback to the client.

    Some statuses come only from built-in exceptions, whose traceback Arrow sends along. It sends
    just the class name when formatting fails, as this property makes it. The alternative,
    `sys.tracebacklimit`, would blind every log in the process.
    """

    args: tuple[object, ...]

    @property
    def __suppress_context__(self) -> bool:
        raise NotImplementedError("this exception is for the wire and has no traceback")

    def __str__(self) -> str:
        return str(self.args[0])  # a KeyError would quote it


def _status_error(name: str, builtin: type[Exception]) -> type[Exception]:
    """Make an exception class that Arrow sends with the status of a built-in one."""
    return type(name, (_WithoutTraceback, builtin), {})


_INVALID_ARGUMENT = _status_error("InvalidArgument", ValueError)
_UNKNOWN = _status_error("Unknown", Exception)
_ERRORS_BY_CODE: dict[str, type[Exception]] = {
    "invalid_request": _INVALID_ARGUMENT,
    "schema_mismatch": _INVALID_ARGUMENT,
    "already_exists": _INVALID_ARGUMENT,
    "too_large": _INVALID_ARGUMENT,
    "history_expired": _INVALID_ARGUMENT,
    "not_found": _status_error("NotFound", KeyError),
    "unsupported": _status_error("Unimplemented", NotImplementedError),
    "conflict": flight.FlightUnavailableError,
    "busy": flight.FlightUnavailableError,
    "storage": flight.FlightUnavailableError,
    "unauthenticated": flight.FlightUnauthenticatedError,
    "denied": flight.FlightUnauthorizedError,
}
"""Any other code is sent as INTERNAL."""


@contextmanager
def hiding_flight_tracebacks() -> Iterator[None]:
    """Wrap GetSchema, where pyarrow sends a `FlightError` as UNKNOWN and with its traceback."""
    try:
        yield
    except flight.FlightError as error:
        raise _UNKNOWN(error.args[0]) from None
