"""The errors of loads and ingests, and helpers that find which value of a column caused one."""

import json
import re
from bisect import bisect_left
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight.errors import InvalidRequestError
from hudi_flight_engine.errors import SchemaMismatchError
from hudi_flight_engine.spi import Array

_Result = TypeVar("_Result")

_ENGINE_ROW_NUMBER = re.compile(r"^row \d+: |, row \d+(?=:)")
"""The engine counts rows from the start of the array that it is given, which would mislead."""


class LoadError(InvalidRequestError):
    """A load is refused. The message names the file, the line, the cause and any flag to pass."""


class IngestError(Exception):
    """A streaming ingest cannot go on. The message says why, and what to do."""


class BadMessageError(Exception):
    """At least one of a batch of messages cannot be stored. The caller bisects to find which."""


class OffsetsMovedError(Exception):
    """Another consumer has moved the table's offsets, so what was polled must be dropped."""


class ValueMismatchError(Exception):
    """The value in `row` does not fit a type. The caller adds the file, the line and the column."""

    def __init__(self, row: int, reason: str, *, is_near_miss: bool = False) -> None:
        super().__init__(reason)
        self.row = row
        self.reason = reason
        self.is_near_miss = is_near_miss
        """The column looks as if it was meant to have the type, so the user should be told."""


class LossyValueError(ValueError):
    """A column cannot hold a value exactly. The `reason` says so, and what would accept it."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"it {reason}")
        self.reason = reason


class RowLocator(Protocol):
    """Tells the user where a row is in the input."""

    def locate(self, row: int) -> str:
        """Return a place such as `orders.csv, line 7`. It may be slow."""


_CONVERSION_ERRORS = (ValueError, pa.ArrowException, SchemaMismatchError, BadMessageError)


def quote_value(value: object) -> str:
    """Put a value in quotes for a message, and shorten it if it is long."""
    text = str(value)
    return json.dumps(text if len(text) <= 60 else f"{text[:60]}...", ensure_ascii=False)


def find_first_true(mask: Any) -> int | None:
    """Return the first row in which an Arrow mask is true, or None."""
    row: int = pc.index(mask, pa.scalar(True)).as_py()
    return None if row < 0 else row


def reject_where(mask: Any, reason: str) -> None:
    """Raise a near miss for the first row in which the mask is true, if there is one."""
    if (row := find_first_true(mask)) is not None:
        raise ValueMismatchError(row, reason, is_near_miss=True)


def reject_unparsed(text: Array, parsed: Array, reason: str) -> None:
    """Raise for the first value that parsing turned into a null, if there is one."""
    if (row := find_first_true(pc.and_(text.is_valid(), parsed.is_null()))) is not None:
        num_parsed = len(parsed) - parsed.null_count
        num_failed = parsed.null_count - text.null_count
        raise ValueMismatchError(row, reason, is_near_miss=num_parsed >= num_failed)


def convert_or_locate(convert: Callable[[Any], _Result], values: Any, reason: str = "") -> _Result:
    """Return `convert(values)`, or raise `ValueMismatchError` for the first value that fails.

    Arrow does not say which value it refused, so this searches for the shortest failing prefix.
    """

    def try_prefix(count: int) -> Exception | None:
        try:
            convert(values[:count])
        except _CONVERSION_ERRORS as error:
            return error
        return None

    try:
        return convert(values)
    except MemoryError:  # Arrow's is an `ArrowException` too
        raise
    except _CONVERSION_ERRORS:
        row = bisect_left(range(1, len(values)), True, key=lambda count: bool(try_prefix(count)))
    error = try_prefix(row + 1)
    if isinstance(error, LossyValueError):
        reason = error.reason
    cause = _ENGINE_ROW_NUMBER.sub("", str(error))
    raise ValueMismatchError(row, reason or f"does not fit: {cause}", is_near_miss=True)
