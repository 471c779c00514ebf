"""The one place where an exception becomes what a Flight client sees."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pyarrow import flight

from hudi_flight.errors import HudiFlightError
from hudi_flight_engine.errors import HudiError, to_resource_error

_TRAILER = "x-hudi-flight-error"
# gRPC carries the message twice, once percent-encoded, and clients refuse 8 KiB of trailers.
_MAX_MESSAGE_BYTES = 1400
_log = logging.getLogger(__name__)


class _WithoutTraceback:
    """Some statuses come only from built-in exceptions, whose traceback Arrow sends along.

    Arrow sends just the class name when formatting fails, as this property makes it. The
    alternative, `sys.tracebacklimit`, would blind every log in the process.
    """

    args: tuple[object, ...]

    @property
    def __suppress_context__(self) -> bool:
        raise NotImplementedError("this exception is for the wire and has no traceback")

    def __str__(self) -> str:
        return str(self.args[0])  # a KeyError would quote it


def _status(name: str, builtin: type[Exception]) -> type[Exception]:
    return type(name, (_WithoutTraceback, builtin), {})


_INVALID_ARGUMENT = _status("InvalidArgument", ValueError)
_UNKNOWN = _status("Unknown", Exception)
_STATUSES: dict[str, type[Exception]] = {
    "invalid_request": _INVALID_ARGUMENT,
    "schema_mismatch": _INVALID_ARGUMENT,
    "already_exists": _INVALID_ARGUMENT,
    "too_large": _INVALID_ARGUMENT,
    "history_expired": _INVALID_ARGUMENT,
    "not_found": _status("NotFound", KeyError),
    "unsupported": _status("Unimplemented", NotImplementedError),
    "conflict": flight.FlightUnavailableError,
    "busy": flight.FlightUnavailableError,
    "storage": flight.FlightUnavailableError,
    "unauthenticated": flight.FlightUnauthenticatedError,
    "denied": flight.FlightUnauthorizedError,
}


@contextmanager
def coded_errors(
    context: flight.ServerCallContext, request_id: str, note: Callable[[str, str], None]
) -> Iterator[None]:
    """Let a failure out only as a code, a short message and the gRPC status of that code."""
    try:
        yield
    except Exception as error:
        code, message = explain(error, request_id)
    else:
        return
    note(code, message)
    context.add_trailer(_TRAILER, code)
    raise wire_error(code, message)


@contextmanager
def without_flight_errors() -> Iterator[None]:
    """For GetSchema, where pyarrow sends them as UNKNOWN anyway, and with their traceback."""
    try:
        yield
    except flight.FlightError as error:
        raise _UNKNOWN(error.args[0]) from None


def wire_error(code: str, message: str) -> Exception:
    return _STATUSES.get(code, flight.FlightInternalError)(message)


def explain(error: Exception, request_id: str) -> tuple[str, str]:
    """The code, and the message for the client."""
    known = error if isinstance(error, HudiError | HudiFlightError) else to_resource_error(error)
    if known:
        return known.code, f"[{known.code}] {_shortened(str(known))}"
    # The text of an unexpected error may hold paths or data, so only the log gets it.
    _log.error("internal error %s", request_id, exc_info=error)
    return "internal", f"[internal] the server failed; its log has the details under {request_id}"


def _shortened(message: str) -> str:
    """Keeps both ends, since the cause tends to come first and the advice last."""
    raw = message.replace("\0", "\\0").encode(errors="replace")
    if len(raw) > _MAX_MESSAGE_BYTES:
        half = _MAX_MESSAGE_BYTES // 2
        raw = raw[:half] + b" ... " + raw[-half:]
    return raw.decode(errors="ignore")
