"""The errors that a call can raise: one class for each error code of the protocol."""

from typing import ClassVar


class HudiFlightError(Exception):
    """The base class of every error that the client raises.

    `code` is the protocol's error code, and `retryable` says whether the same call may succeed if
    it is made again. After a failed write, `request_id` is that write's id. Repeat the write with
    it, and it takes effect at most once.
    """

    code: ClassVar[str] = "internal"
    retryable: ClassVar[bool] = False
    request_id: str | None = None


class InvalidRequestError(HudiFlightError):
    """The request is malformed, or makes no sense for this table."""

    code = "invalid_request"


class SchemaMismatchError(HudiFlightError):
    """The rows do not fit the table's schema."""

    code = "schema_mismatch"


class AlreadyExistsError(HudiFlightError):
    """There is a table of that name already."""

    code = "already_exists"


class TooLargeError(HudiFlightError):
    """The request is past one of the server's limits."""

    code = "too_large"


class HistoryExpiredError(HudiFlightError):
    """The read needs files that were cleaned, rolled back or dropped."""

    code = "history_expired"


class NotFoundError(HudiFlightError):
    """There is no such table, open transaction or staged part."""

    code = "not_found"


class UnsupportedError(HudiFlightError):
    """The table or the request uses a feature that the server lacks."""

    code = "unsupported"


class ConflictError(HudiFlightError):
    """Another writer got in the way."""

    code = "conflict"
    retryable = True


class BusyError(HudiFlightError):
    """The server has no room for the call just now."""

    code = "busy"
    retryable = True


class StorageError(HudiFlightError):
    """The table's storage failed or refused. A write may have committed."""

    code = "storage"
    retryable = True


class UnauthenticatedError(HudiFlightError):
    """The credentials are missing or wrong."""

    code = "unauthenticated"


class DeniedError(HudiFlightError):
    """The caller may not do this."""

    code = "denied"


class CorruptError(HudiFlightError):
    """A file of the table is missing or damaged."""

    code = "corrupt"


class InternalError(HudiFlightError):
    """A fault in the server. Its log has the details."""

    code = "internal"


class TransportError(HudiFlightError):
    """No answer came: no connection, a lost one, or a timeout. A write may have committed."""

    code = "transport"
    retryable = True
    _is_transient = True
    """False if the client's own retries cannot help, as after a timeout."""
