"""One side's rows of a file group: first listed by identity, then fetched if they changed."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from typing import Protocol

import numpy as np
import pyarrow as pa

from hudi_flight_engine.arrays import Indices, take
from hudi_flight_engine.cdc.matching import IDENTITY, run_of
from hudi_flight_engine.expr import Predicate
from hudi_flight_engine.read.files.rows import RowReader
from hudi_flight_engine.read.merging.merge import count_rows, slice_pieces
from hudi_flight_engine.read.scan import Piece
from hudi_flight_engine.runtime import Runtime
from hudi_flight_engine.timeline.slices import FileSlice

DECODED_GROWTH = 8
"""Decoding and comparing rows takes at most about this many times their stored size."""

Picked = Iterator[tuple[pa.Table, Indices]]
"""Rows, and for each its position among the identities that were asked for."""


class Source(Protocol):
    @property
    def file_slice(self) -> FileSlice: ...

    def count(self) -> int:
        """The most rows that `pieces` gives."""

    def pieces(self, columns: Sequence[str]) -> list[Iterator[pa.Table]]:
        """The rows that match the filter."""

    def pick(self, identities: pa.Table, columns: Sequence[str]) -> list[Picked]:
        """Some of those rows, in pieces that can be read in parallel."""


Task = tuple[Source, Callable[[], list[Iterator[pa.Table]]]]
"""A source, and what opens some pieces of it."""


@dataclass(frozen=True)
class WholeSlice:
    reader: RowReader
    file_slice: FileSlice
    predicate: Predicate | None

    def count(self) -> int:
        return count_rows(self.reader, self.file_slice)

    def pieces(self, columns: Sequence[str]) -> list[Iterator[pa.Table]]:
        predicate = self.predicate

        def matching(rows: pa.Table) -> pa.Table:
            return rows.filter(predicate.evaluate(rows)).select(columns) if predicate else rows

        needed = distinct(*columns, *sorted(predicate.columns if predicate else ()))
        pieces = slice_pieces(self.reader, self.file_slice, needed, predicate)
        return [map(matching, piece) for piece in pieces]

    def pick(self, identities: pa.Table, columns: Sequence[str]) -> list[Picked]:
        wanted = run_of(identities)

        def picked(rows: pa.Table) -> tuple[pa.Table, Indices]:
            ours, theirs = run_of(rows).matches(wanted)
            ours, firsts = np.unique(ours, return_index=True)  # rows may share an identity
            return take(rows.select(columns), ours), theirs[firsts]

        pieces = self.pieces(distinct(*columns, *IDENTITY.names))
        return [map(picked, filter(len, piece)) for piece in pieces]


def read_all(
    runtime: Runtime, reader: RowReader, tasks: Iterable[Task]
) -> Generator[pa.Table, None, None]:
    """The tables of all the pieces, in no set order, read on the shared threads."""

    def opened(task: Task) -> list[Piece]:
        pieces = task[1]()
        return [Piece(piece, task[0].file_slice.size // len(pieces)) for piece in pieces]

    storage = reader.snapshot.state.storage
    pieces = runtime.map(opened, tasks, storage, lambda task: task[0].file_slice.size)
    tables = runtime.interleave(chain.from_iterable(pieces), storage, attrgetter("size"))
    with closing(pieces), closing(tables):
        yield from tables


def distinct(*names: str) -> list[str]:
    return list(dict.fromkeys(names))
