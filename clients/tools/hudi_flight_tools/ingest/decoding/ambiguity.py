"""Decides how to read values that have two readings, such as `01/02/2026` and `1.234`.

Each column of each file starts with every decimal mark and date order as candidates. A value such
as `13/02/2026` rules one out. What a column leaves open, the other columns of its file may settle.
If they do not, the load is refused, and the message names the flag to pass.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow.compute as pc

from hudi_flight_engine.spi import Array
from hudi_flight_tools.ingest.errors import (
    LoadError,
    RowLocator,
    find_first_true,
    quote_value,
    reject_unparsed,
)


class LocatedValue(NamedTuple):
    """A value to quote in a message, and where it is."""

    place: str
    value: str


@dataclass
class FormatCandidates:
    """The formats that fit every value of one column of one file so far. The first is in use."""

    formats: list[str]
    ambiguous_value: LocatedValue | None = None
    """The first value that the formats read differently."""
    deciding_value: LocatedValue | None = None
    """The value that ruled a format out."""
    has_switched: bool = False
    """Earlier values were read in a format that has since been ruled out."""

    @property
    def is_ambiguous(self) -> bool:
        return len(self.formats) > 1 and self.ambiguous_value is not None

    def pick_reading(
        self, text: Array, readings: Mapping[str, Array], locator: RowLocator, reason: str
    ) -> Array:
        """Return the reading of `text` that fits all of it, and rule out the formats that do not.

        `readings` has one for each format, with a null for each value that it cannot read. If none
        fits, this raises `ValueMismatchError` with the reason.
        """
        best = min(self.formats, key=lambda format: readings[format].null_count)
        if self.deciding_value:
            place, value = self.deciding_value
            reason += f' in the style of "{value}" ({place})'
        reject_unparsed(text, readings[best], reason)
        for other in (reading for format, reading in readings.items() if format != best):
            if (row := find_first_true(pc.and_(text.is_valid(), other.is_null()))) is not None:
                self.deciding_value = LocatedValue(locator.locate(row), text[row].as_py())
                self.choose(best)
            elif not self.ambiguous_value:
                row = find_first_true(pc.not_equal(other, readings[best]))
                if row is not None:
                    self.ambiguous_value = LocatedValue(locator.locate(row), text[row].as_py())
        return readings[best]

    def choose(self, format: str) -> None:
        self.has_switched |= self.ambiguous_value is not None and format != self.formats[0]
        self.formats = [format]


class ColumnFormats(NamedTuple):
    """The candidate decimal marks and date orders of one column of one file."""

    decimal: FormatCandidates
    date_order: FormatCandidates

    @classmethod
    def from_flags(cls, decimal: str | None, date_order: str | None) -> ColumnFormats:
        return cls(
            FormatCandidates([decimal] if decimal else [".", ","]),
            FormatCandidates([date_order] if date_order else ["dmy", "mdy"]),
        )


def resolve_decimal_marks(
    columns: Mapping[str, FormatCandidates], inferred: Collection[str], delimiter: str
) -> None:
    """Choose the mark of each numeric column of a file that is still ambiguous, or refuse.

    `inferred` are the columns whose type nobody has stated, so that they might also be text.
    """
    proven = _find_proven(columns.values())
    for name, marks in columns.items():
        if marks.is_ambiguous and marks.ambiguous_value:
            marks.choose(_choose_decimal_mark(name, marks.ambiguous_value, proven, delimiter))
        if (
            marks.formats == [","]
            and marks.deciding_value
            and delimiter == ","
            and name in inferred
        ):
            meanings = "a number with a decimal comma, or text"
            flags = f"--decimal , or --column-type {name}=string"
            raise _ambiguity_error(name, marks.deciding_value, meanings, flags)


def resolve_date_orders(columns: Mapping[str, FormatCandidates]) -> None:
    """Choose the order of each date column of a file that is still ambiguous, or refuse."""
    proven = _find_proven(columns.values())
    for name, orders in columns.items():
        if orders.is_ambiguous and orders.ambiguous_value:
            if len(proven) != 1:
                meanings, flags = "day first or month first", "--date-order dmy or --date-order mdy"
                raise _ambiguity_error(name, orders.ambiguous_value, meanings, flags)
            orders.choose(*proven)


def describe_choices(columns: Iterable[FormatCandidates]) -> str:
    """Name the formats of the columns in which the choice made a difference."""
    chosen = {one.formats[0] for one in columns if one.deciding_value or one.ambiguous_value}
    return " and ".join(sorted(chosen))


def _find_proven(columns: Iterable[FormatCandidates]) -> set[str]:
    return {candidates.formats[0] for candidates in columns if candidates.deciding_value}


def _choose_decimal_mark(name: str, example: LocatedValue, proven: set[str], delimiter: str) -> str:
    """Semicolons go with decimal commas. Without them, a point is taken as programs write it."""
    if proven == {"."} or (not proven and "." in example.value and delimiter != ";"):
        return "."
    if proven == {","} and ("," in example.value or delimiter == ";"):
        return ","
    raise _ambiguity_error(name, example, "thousands or a fraction", "--decimal . or --decimal ,")


def _ambiguity_error(name: str, example: LocatedValue, meanings: str, flags: str) -> LoadError:
    return LoadError(
        f'{example.place}: in column "{name}", {quote_value(example.value)} may be {meanings}; '
        f"pass {flags}"
    )
