"""What a cloud must supply: single requests to one bucket.

The fsspec file systems give us their options, credential chains and sessions. Their file methods
are not used: those cache listings, expand globs, add requests, retry for minutes, and drop the
conditions of some writes.
"""

import inspect
import weakref
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

from hudi_flight_engine.errors import InvalidRequestError, did_you_mean
from hudi_flight_engine.storage.base import ByteRange, TaggedBytes

CONNECT_SECONDS = 3
SILENCE_SECONDS = 10
MOST_REQUESTS = 64
"""In flight to one bucket."""
WRITER = "hudiflightwrite"
"""The metadata key by which a conditional write knows its own object after a lost reply."""


class Fault(Enum):
    MISSING = auto()
    CONDITION = auto()
    RANGE = auto()
    CREDENTIALS = auto()
    BUSY = auto()
    UNREACHABLE = auto()
    NOT_IMPLEMENTED = auto()
    OTHER = auto()


_BY_STATUS = {
    401: Fault.CREDENTIALS,
    403: Fault.CREDENTIALS,
    404: Fault.MISSING,
    408: Fault.BUSY,
    412: Fault.CONDITION,
    416: Fault.RANGE,
    429: Fault.BUSY,
    501: Fault.NOT_IMPLEMENTED,
}


class RequestError(Exception):
    """Its text is ours, since a library's may hold the bucket, a signed URL or a secret."""

    def __init__(self, fault: Fault, reason: str) -> None:
        super().__init__(reason)
        self.fault = fault


def answered(status: int, code: str = "", fault: Fault | None = None) -> RequestError:
    fault = fault or _BY_STATUS.get(status, Fault.BUSY if status >= 500 else Fault.OTHER)
    name = f" ({code})" if code.isalpha() else ""
    return RequestError(fault, f"the store answered {status}{name}")


def unreachable() -> RequestError:
    return RequestError(Fault.UNREACHABLE, "the store cannot be reached")


def no_credentials() -> RequestError:
    return RequestError(Fault.CREDENTIALS, "no usable credentials were found")


def no_bucket() -> RequestError:
    return RequestError(Fault.OTHER, "the bucket does not exist")


class Condition(NamedTuple):
    tag: str | None
    """What the object must have; with None, it must be missing."""
    writer: str


class Head(NamedTuple):
    modified: datetime
    tag: str
    writer: str | None


class Page(NamedTuple):
    sizes: dict[str, int]
    """By whole key."""
    prefixes: list[str]
    next_token: str | None
    directories: Sequence[str] = ()
    """In a deep listing of a store that has real ones."""


class Driver(Protocol):
    """Made from a bucket's name and options, off the event loop. It never retries."""

    most_deletes: int
    """In one request."""
    parts_in_order: bool
    """Whether each part of an upload must wait for the one before it."""

    async def open(self) -> None: ...

    async def close(self) -> None: ...

    def explain(self, error: Exception) -> RequestError | None:
        """What an error of the cloud's library means, if it is a known one."""

    async def get(self, key: str, span: ByteRange | None) -> TaggedBytes: ...

    async def head(self, key: str) -> Head: ...

    async def page(self, prefix: str, token: str | None, *, deep: bool) -> Page: ...

    async def put(self, key: str, data: bytes, condition: Condition | None) -> str:
        """Returns the new tag."""

    async def copy(self, source: str, target: str) -> None: ...

    async def delete(self, keys: Sequence[str]) -> None:
        """Missing ones are fine."""

    async def delete_directory(self, key: str) -> None:
        """If the store has real ones, and this one is there and empty."""

    async def begin_upload(self, key: str) -> str: ...

    async def put_part(self, upload: "MultipartUpload", number: int, span: ByteRange) -> str:
        """Parts count from 1. Returns a receipt."""

    async def finish_upload(self, upload: "MultipartUpload", receipts: list[str]) -> None: ...

    async def abort_upload(self, upload: "MultipartUpload") -> None: ...


class MultipartUpload(NamedTuple):
    key: str
    id: str
    data: memoryview

    def part(self, span: ByteRange) -> bytes:
        return bytes(self.data[span.start : span.end])


def detach_finalizers(system: object) -> None:
    """A driver closes its own sessions. At the exit of a forked child, these would hang."""
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        if (found := finalizer.peek()) and found[0] is system:
            finalizer.detach()


def check_options(options: Mapping[str, Any], system: type, more: Collection[str] = ()) -> None:
    """The file systems ignore a misspelled option, and would then reach the wrong store."""
    parameters = inspect.signature(system.__init__).parameters  # type: ignore[misc]
    known = {*parameters, *more} - {"self", "kwargs", "loop", "asynchronous"}
    for name in options.keys() - known:
        raise InvalidRequestError(
            f'{system.__name__} has no storage option "{name}"{did_you_mean(name, known)}'
        )
