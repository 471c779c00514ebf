"""The one place where the failures of Flight calls become typed errors."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa
from pyarrow import flight

from hudi_flight.errors import HudiFlightError, TransportError

FAILURES = (pa.ArrowException, flight.FlightError, OSError)

_BROKEN = (flight.FlightUnavailableError, flight.FlightCancelledError, flight.FlightInternalError)
_ERRORS = {error.code: error for error in HudiFlightError.__subclasses__()}
_CODED = re.compile(r"(?:Flight [\w ]+, with message: )?\[([a-z_]+)\] (.*)", re.DOTALL)
_LIBRARY_SUFFIX = re.compile(r"\. (?:Detail|gRPC client debug context|Client context): ")


@contextmanager
def typed_errors(url: str) -> Iterator[None]:
    try:
        yield
    except FAILURES as error:
        text = _LIBRARY_SUFFIX.split(str(error.args[0] if error.args else error))[0]
        if coded := coded_error(text):
            raise coded from None
        failure = TransportError(f"the call to {url} failed: {text}")
        failure._is_transient = isinstance(error, _BROKEN)
        raise failure from error


def coded_error(text: str) -> HudiFlightError | None:
    coded = _CODED.match(text)
    return error_of(coded[1], coded[2]) if coded else None


def error_of(code: str, message: str) -> HudiFlightError:
    return _ERRORS.get(code, HudiFlightError)(message)
