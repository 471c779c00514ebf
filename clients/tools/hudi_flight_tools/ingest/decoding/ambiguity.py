"""Spellings that can be read in two ways, such as 01/02/2024 and 1.234."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow.compute as pc

from hudi_flight_engine.spi import Array
from hudi_flight_tools.ingest.errors import first_true, refuse_lost
from hudi_flight_tools.ingest.options import FileOptions


class Doubt(NamedTuple):
    place: str
    value: str


@dataclass
class Fork:
    """The ways that fit every value of one column of one file so far. The first is in use."""

    ways: list[str]
    doubt: Doubt | None = None
    """The first value on which the ways differ."""
    proof: Doubt | None = None
    """The value that ruled a way out."""
    has_turned: bool = False
    """Earlier values were read in a way that has been given up."""

    @property
    def is_open(self) -> bool:
        return len(self.ways) > 1 and self.doubt is not None

    def read(
        self, text: Array, respell: Callable[[str], Array], place: Callable[[int], str], reason: str
    ) -> Array:
        """`respell` gives a null for each value that cannot be read in that way."""
        results = {way: respell(way) for way in self.ways}
        best = min(self.ways, key=lambda way: results[way].null_count)
        if self.proof:
            reason += f' in the style of "{self.proof.value}" ({self.proof.place})'
        refuse_lost(text, results[best], reason)
        for other in (result for way, result in results.items() if way != best):
            if (row := first_true(pc.and_(text.is_valid(), other.is_null()))) is not None:
                self.proof = Doubt(place(row), text[row].as_py())
                self.choose(best)
            elif (
                not self.doubt
                and (row := first_true(pc.not_equal(other, results[best]))) is not None
            ):
                self.doubt = Doubt(place(row), text[row].as_py())
        return results[best]

    def choose(self, way: str) -> None:
        self.has_turned |= self.doubt is not None and way != self.ways[0]
        self.ways = [way]


class Forks(NamedTuple):
    decimal: Fork
    date_order: Fork

    @classmethod
    def of(cls, decimal: str | None, date_order: str | None) -> "Forks":
        return cls(
            Fork([decimal] if decimal else [".", ","]),
            Fork([date_order] if date_order else ["dmy", "mdy"]),
        )


@dataclass(frozen=True)
class Context:
    """What a conversion may know beside the text."""

    reading: FileOptions
    forks: Forks
    place: Callable[[int], str]
    is_stated: bool
    """The table or the user gave the type, so looser spellings are safe."""
    is_key: bool
    may_round: bool
    """The user gave the type, so a fraction may become the nearest float."""
    notes: dict[str, tuple[int, str]] = field(default_factory=dict)
    """By topic, a row and what was made of its value."""

    def note(self, topic: str, mask: Array, text: str) -> None:
        if (row := first_true(mask)) is not None:
            self.notes[topic] = row, text
