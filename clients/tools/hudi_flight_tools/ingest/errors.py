"""The errors of loading and ingesting."""

import json
import re
from bisect import bisect_left
from collections.abc import Callable
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight.errors import InvalidRequestError
from hudi_flight_engine.errors import SchemaMismatchError
from hudi_flight_engine.spi import Array


class IngestError(Exception):
    """The ingest cannot go on. The message says why, and what to do."""


class BadMessageError(Exception):
    """Some message of those at hand cannot be stored. Halving them finds which."""


class OffsetsMovedError(Exception):
    """Another consumer has moved the table's offsets, so what was polled must be dropped."""


_Result = TypeVar("_Result")
_REFUSALS = (ValueError, pa.ArrowException, SchemaMismatchError, BadMessageError)
_OWN_ROW = re.compile(r"^row \d+: |, row \d+(?=:)")
"""The engine counts rows from the start of what it is given."""


class LoadError(InvalidRequestError):
    """Names the file, the place in it, the cause and, if there is one, the flag that settles it."""


class MisfitError(Exception):
    """A value does not fit a type. Whoever knows its file and column says the rest."""

    def __init__(self, row: int, reason: str, *, is_near: bool = False) -> None:
        super().__init__(reason)
        self.row = row
        self.reason = reason
        self.is_near = is_near
        """The column looks as if it was meant to have the type."""


def shown(value: object) -> str:
    text = str(value)
    return json.dumps(text if len(text) <= 60 else f"{text[:60]}...", ensure_ascii=False)


def first_true(mask: Any) -> int | None:
    row: int = pc.index(mask, pa.scalar(True)).as_py()
    return None if row < 0 else row


def refuse(mask: Any, reason: str) -> None:
    """For values that have the look of the type."""
    if (row := first_true(mask)) is not None:
        raise MisfitError(row, reason, is_near=True)


def refuse_lost(before: Array, after: Array, reason: str) -> None:
    """`after` has a null for each value that could not be read."""
    if (row := first_true(pc.and_(before.is_valid(), after.is_null()))) is not None:
        kept, lost = len(after) - after.null_count, after.null_count - before.null_count
        raise MisfitError(row, reason, is_near=kept >= lost)


def located(convert: Callable[[Any], _Result], values: Any, reason: str = "") -> _Result:
    """Arrow does not say which value it refused, so the shortest start that fails is sought."""

    def failure(count: int) -> Exception | None:
        try:
            convert(values[:count])
        except _REFUSALS as error:
            return error
        return None

    try:
        return convert(values)
    except MemoryError:  # Arrow's is an `ArrowException` too
        raise
    except _REFUSALS:
        row = bisect_left(range(1, len(values)), True, key=lambda count: bool(failure(count)))
    cause = _OWN_ROW.sub("", str(failure(row + 1)))
    raise MisfitError(row, reason or f"does not fit: {cause}", is_near=True)
