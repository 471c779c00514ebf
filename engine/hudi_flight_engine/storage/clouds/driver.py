"""The `Driver` protocol, which each cloud implements, and the errors that drivers report.

s3fs, gcsfs and adlfs interpret the storage options and find the credentials, through their public
interfaces. Their file methods are not used: those cache listings, expand globs, add requests, retry
for minutes, and drop the conditions of some writes.
"""

from __future__ import annotations

import inspect
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

from hudi_flight_engine.errors import InvalidRequestError, did_you_mean
from hudi_flight_engine.storage.base import ByteRange, TaggedBytes

CONNECT_TIMEOUT_SECONDS = 3
READ_TIMEOUT_SECONDS = 10
MAX_REQUESTS = 64
"""How many may be in flight to one bucket."""
WRITE_ID_KEY = "hudiflightwrite"
"""The metadata key by which a conditional write knows its own object after a lost reply."""


class Driver(Protocol):
    """Single requests to one bucket, with no retries.

    A driver is constructed from the bucket's name and options, off the event loop.
    """

    max_deletes: int
    """How many objects one request can delete."""
    needs_parts_in_order: bool
    """Whether each part of an upload must wait for the one before it."""

    async def open(self) -> None: ...

    async def close(self) -> None: ...

    def translate_error(self, error: Exception) -> RequestError | None:
        """Return what an error of the cloud's library means, or None if it is not a known one."""

    async def get(self, key: str, byte_range: ByteRange | None) -> TaggedBytes:
        """Fetch an object, or a range of it."""

    async def head(self, key: str) -> ObjectInfo: ...

    async def list_page(self, prefix: str, token: str | None, *, deep: bool) -> ListingPage:
        """Fetch one page of a listing. `token` comes from the page before."""

    async def put(self, key: str, data: bytes, condition: WriteCondition | None) -> str:
        """Write an object, and return its new tag."""

    async def copy(self, source: str, target: str) -> None: ...

    async def delete(self, keys: Sequence[str]) -> None:
        """Delete objects. Missing ones are fine."""

    async def delete_directory(self, key: str) -> None:
        """Delete a directory, if the store has real ones and this one is empty."""

    async def begin_upload(self, key: str) -> str:
        """Start an upload in parts, and return its id."""

    async def put_part(self, upload: MultipartUpload, number: int, byte_range: ByteRange) -> str:
        """Upload one part, and return a receipt for `finish_upload`. Parts count from 1."""

    async def finish_upload(self, upload: MultipartUpload, receipts: list[str]) -> None: ...

    async def abort_upload(self, upload: MultipartUpload) -> None: ...


class WriteCondition(NamedTuple):
    """The condition of a write, and a unique id that is stored with the object."""

    tag: str | None
    """The tag that the object must have. With None, the object must be missing."""
    write_id: str


class ObjectInfo(NamedTuple):
    """What a store tells of an object without sending it."""

    modified: datetime
    tag: str
    write_id: str | None


class ListingPage(NamedTuple):
    """Some or all of a listing."""

    sizes: dict[str, int]
    """The size of each object, by its whole key."""
    prefixes: list[str]
    next_token: str | None
    directories: Sequence[str] = ()
    """Real directories, which only a deep listing of a store that has them shows."""


class MultipartUpload(NamedTuple):
    """An upload in parts that has begun."""

    key: str
    id: str
    data: memoryview

    def part(self, byte_range: ByteRange) -> bytes:
        return bytes(self.data[byte_range.start : byte_range.end])


class FailureKind(Enum):
    """Why a request failed, which decides whether it is tried again."""

    MISSING = auto()
    CONDITION = auto()
    RANGE = auto()
    CREDENTIALS = auto()
    BUSY = auto()
    UNREACHABLE = auto()
    NOT_IMPLEMENTED = auto()
    OTHER = auto()


_BY_STATUS = {
    401: FailureKind.CREDENTIALS,
    403: FailureKind.CREDENTIALS,
    404: FailureKind.MISSING,
    408: FailureKind.BUSY,
    412: FailureKind.CONDITION,
    416: FailureKind.RANGE,
    429: FailureKind.BUSY,
    501: FailureKind.NOT_IMPLEMENTED,
}


class RequestError(Exception):
    """A failed request. The text is ours: a library's may hold the bucket, a URL or a secret."""

    def __init__(self, kind: FailureKind, reason: str) -> None:
        super().__init__(reason)
        self.kind = kind
        self.retry_seconds = 0.0
        """If set, the pause before each retry, in place of one that grows."""


def status_error(status: int, code: str = "", kind: FailureKind | None = None) -> RequestError:
    """Make the error for an HTTP status and the store's error code. `kind` overrides the status."""
    kind = kind or _BY_STATUS.get(status, FailureKind.BUSY if status >= 500 else FailureKind.OTHER)
    name = f" ({code})" if code.isalpha() else ""
    return RequestError(kind, f"the store answered {status}{name}")


def unreachable_error() -> RequestError:
    return RequestError(FailureKind.UNREACHABLE, "the store cannot be reached")


def no_credentials_error() -> RequestError:
    return RequestError(FailureKind.CREDENTIALS, "no usable credentials were found")


def no_bucket_error() -> RequestError:
    return RequestError(FailureKind.OTHER, "the bucket does not exist")


def check_options(options: Mapping[str, Any], system: type, more: Collection[str] = ()) -> None:
    """Refuse unknown options. A file system would ignore one, and then reach the wrong store."""
    parameters = inspect.signature(system.__init__).parameters  # type: ignore[misc]
    known = {*parameters, *more} - {"self", "kwargs", "loop", "asynchronous"}
    for name in options.keys() - known:
        raise InvalidRequestError(
            f'{system.__name__} has no storage option "{name}"{did_you_mean(name, known)}'
        )
