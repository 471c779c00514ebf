"""Which rows two snapshots have in common. A row is its record key and sequence number."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrays import Indices, Mask, consolidate, encode, filtered, regroup, to_mask
from hudi_flight_engine.memory.shuffle import Shuffle
from hudi_flight_engine.read.lookup.key_runs import KeyRun
from hudi_flight_engine.schema.meta import RECORD_KEY, SEQUENCE_NUMBER

IDENTITY = pa.schema({RECORD_KEY: pa.string(), SEQUENCE_NUMBER: pa.string()})

ROW_BYTES = 128
"""About what comparing one row takes."""

_FEW = 8
"""Setting rows aside pays while they are at most one in so many."""
_GROWTH = 3
"""Comparing rows takes this many times their size."""


class Matching:
    """Of rows from both snapshots, among them all the rows of their keys."""

    def __init__(self, rows: pa.Table, is_past: Mask, versions: "pa.ChunkedArray[Any]") -> None:
        """Rows with equal `versions` are the same row. A null equals nothing."""
        self._keys, _ = encode(rows[RECORD_KEY])
        codes, _ = encode(versions)
        is_on_both_sides = _count(codes, is_past) == _count(codes, ~is_past)
        self.differs: Mask = ~(to_mask(versions.is_valid()) & is_on_both_sides[codes])

    def per_key(self, among: Mask) -> Indices:
        """How many of the chosen rows each key has."""
        return _count(self._keys, among)

    def per_row(self, among: Mask) -> Indices:
        """For each row, how many of the chosen rows have its key."""
        return self.per_key(among)[self._keys]


def worth_matching(rows: pa.Table, is_past: Mask) -> Mask:
    """A rewrite keeps the order of the rows that it leaves alone, so most need no hashing.

    The keys of the newest rows are set aside. If the rest are equal in order, they are left out.
    """
    numbers, keys = rows[SEQUENCE_NUMBER], rows[RECORD_KEY]
    everything = np.ones(len(rows), np.bool_)
    if numbers.null_count or not is_past.any():
        return everything
    is_new = pc.greater(numbers, pc.max(numbers.filter(pa.array(is_past))))
    if _FEW * np.count_nonzero(to_mask(is_new)) > len(rows):
        return everything
    aside = to_mask(pc.is_in(keys, value_set=keys.filter(is_new)))
    identities = rows.select(IDENTITY.names)
    past, present = (filtered(identities, side & ~aside) for side in (is_past, ~is_past))
    return aside if past.equals(present) else everything


def run_of(rows: pa.Table) -> KeyRun:
    """For finding rows by their identities."""
    parts: Any = rows[SEQUENCE_NUMBER], rows[RECORD_KEY], " "
    return KeyRun.of(pc.binary_join_element_wise(*parts, null_handling="replace"))


def versions_of(rows: pa.Table) -> "pa.ChunkedArray[Any]":
    """Each identity as one string. Null with no sequence number, since then nothing is known."""
    parts: Any = rows[SEQUENCE_NUMBER], rows[RECORD_KEY], " "
    joined: pa.ChunkedArray[Any] = pc.binary_join_element_wise(*parts)
    return joined


def shares_by_key(
    tables: Iterable[pa.Table], total_bytes: Callable[[], int], step: int
) -> Iterator[pa.Table]:
    """Each share has all the rows of its keys. Several go by way of the disk."""
    rest = regroup(tables, max(1, step // _GROWTH))
    first = list(islice(rest, 2))
    if len(first) < 2:
        return map(consolidate, first)
    shuffle = Shuffle(total_bytes(), step)
    for rows in chain(first, rest):
        shuffle.add(rows, rows[RECORD_KEY])
    return iter(shuffle)


def _count(codes: Indices, among: Mask) -> Indices:
    return np.bincount(codes[among], minlength=len(codes))
