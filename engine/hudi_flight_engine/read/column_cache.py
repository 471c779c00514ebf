"""Reading rows through the cache of decoded columns, which all scans and look-ups share.

An entry holds one chunk of a base file, or one log block: the columns that have been asked for,
and only the rows that were live then. So a warm scan hands the entry out as it is, and a look-up
takes its rows from it. Logs only ever hide more rows, so an entry also serves later snapshots.

Any reader uses the entries that are there, but only one with `cache_columns` adds to them. Rows
come in the same batches whether or not they are cached, which lets a client resume a broken read
on another server.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, pairwise

import numpy as np
import pyarrow as pa

from hudi_flight_engine.arrow.arrays import Indices, Mask, consolidate, filter_rows, take
from hudi_flight_engine.errors import CorruptError
from hudi_flight_engine.expr.clauses import Predicate
from hudi_flight_engine.read.decoder import LogFileBlock
from hudi_flight_engine.read.snapshot_reader import SnapshotReader
from hudi_flight_engine.timeline.file_system_view import AnyFile, BaseFile

_MIN_SLICED_ROWS = 1024
"""Fewer rows are copied out of an entry, so that a result does not keep all of it in memory."""


def open_base_file(
    reader: SnapshotReader,
    base: BaseFile,
    columns: Sequence[str],
    predicate: Predicate | None,
    live: Mask | None,
) -> list[Iterator[pa.Table]]:
    """Return the `live` rows of a base file, as a lazy piece for each chunk. None means all.

    Row groups whose statistics rule out `predicate` are left out.
    """
    footer = reader.decoder.footer(base)
    pieces: list[Iterator[pa.Table]] = []
    groups = range(len(footer.group_rows))
    matching = set(reader.prune_row_groups(base, predicate, groups) if predicate else groups)
    for chunk in footer.chunks(reader.batch_bytes):
        rows = footer.rows_of(chunk)
        keep = None if live is None else live[rows.start : rows.stop]
        if matching.isdisjoint(chunk) or (keep is not None and not keep.any()):
            continue
        source = _BaseChunk(reader, base, chunk)
        if matching.issuperset(chunk):
            pieces.append(_LiveRows(source, columns, keep))
        else:
            sizes = footer.group_rows[chunk.start : chunk.stop]
            wanted = np.repeat([group in matching for group in chunk], sizes)
            positions = np.flatnonzero(wanted if keep is None else wanted & keep)
            pieces.append(source.read_positions(columns, positions))
    return pieces


def open_base_rows(
    reader: SnapshotReader, base: BaseFile, positions: Indices, columns: Sequence[str]
) -> list[Iterator[pa.Table]]:
    """Return the rows at these ascending positions, as a lazy piece for each chunk that has any."""
    footer = reader.decoder.footer(base)
    chunks = footer.chunks(reader.batch_bytes)
    starts = [footer.rows_of(chunk).start for chunk in chunks]
    edges = pairwise(positions.searchsorted([*starts, footer.num_rows]).tolist())
    return [
        _BaseChunk(reader, base, chunk).read_positions(columns, positions[first:last] - start)
        for chunk, start, (first, last) in zip(chunks, starts, edges, strict=True)
        if last > first
    ]


def read_live_block_rows(
    reader: SnapshotReader, block: LogFileBlock, live: Mask, columns: Sequence[str]
) -> Iterator[pa.Table]:
    """Read all the rows of a log block that are live in the reader's snapshot."""
    return _LiveRows(_Block(reader, block), columns, live)


def read_block_positions(
    reader: SnapshotReader, block: LogFileBlock, positions: Indices, columns: Sequence[str]
) -> Iterator[pa.Table]:
    """Read the rows at these ascending positions of a log block."""
    return _Block(reader, block).read_positions(columns, positions)


def join_pieces(pieces: list[Iterator[pa.Table]]) -> Iterator[pa.Table]:
    """Make one lazy piece of several small ones, which must have some rows."""
    return _JoinedRows(pieces)


def is_cached(piece: Iterator[pa.Table]) -> bool:
    """Whether a piece would now come from the cache, and so is not worth a thread."""
    if isinstance(piece, _LiveRows | _JoinedRows):
        return piece.is_cached()
    return isinstance(piece, CachedRows)


class _Entry:
    """Some decoded columns of a source. `held` marks the rows that it has, and None means all."""

    def __init__(self, rows: pa.Table, held: Mask | None) -> None:
        self.rows = rows
        self._held_bytes = b"" if held is None else held.tobytes()  # a view would keep the file's
        self.held = None if held is None else np.frombuffer(self._held_bytes, np.bool_)
        self._order = rows.column_names
        self.names = frozenset(self._order)
        self._left_out = np.empty(0, np.int64) if held is None else np.flatnonzero(~held)
        mask_bytes = 0 if held is None else held.nbytes + self._left_out.nbytes
        self.nbytes = rows.get_total_buffer_size() + mask_bytes

    def holds_live(self, live: Mask | None) -> bool:
        return self.held is None or (live is not None and not live[self._left_out].any())

    def holds_only(self, live: Mask | None) -> bool:
        """Whether it has these rows and no others."""
        return self._held_bytes == (b"" if live is None else live.tobytes())

    def holds_positions(self, positions: Indices) -> bool:
        return self.held is None or bool(self.held[positions].all())

    def read(self, columns: Sequence[str], live: Mask | None) -> Iterable[pa.Table]:
        """Return the live rows, which it must hold. Others are dropped a batch at a time."""
        batches = _split_into_batches(self._select(columns))
        if live is None or self.holds_only(live):
            return batches
        return _keep_rows(batches, live if self.held is None else live[self.held])

    def take(self, columns: Sequence[str], positions: Indices) -> pa.Table:
        if self.held is not None:
            positions = positions - self._left_out.searchsorted(positions)
        return _take(self._select(columns), positions)

    def _select(self, columns: Sequence[str]) -> pa.Table:
        return self.rows if columns == self._order else self.rows.select(columns)


class CachedRows(Iterator[pa.Table]):
    """Rows that are decoded already, and so not worth a thread. They are copied when asked for."""

    def __init__(self, entry: _Entry, columns: Sequence[str], positions: Indices) -> None:
        self._tables = self._take(entry, columns, positions)

    def __next__(self) -> pa.Table:
        return next(self._tables)

    @staticmethod
    def _take(entry: _Entry, columns: Sequence[str], positions: Indices) -> Iterator[pa.Table]:
        yield from _split_into_batches(entry.take(columns, positions))


class _LiveRows(Iterator[pa.Table]):
    """The live rows of a source. It holds on to no cache entry before its rows are asked for."""

    def __init__(self, source: _Source, columns: Sequence[str], live: Mask | None) -> None:
        self._source = source
        self._columns = columns
        self._live = None if live is None or live.all() else live
        self._tables = source.read_live(columns, self._live)

    def __next__(self) -> pa.Table:
        return next(self._tables)

    def is_cached(self) -> bool:
        return self._source.is_cached(self._columns, self._live)


class _JoinedRows(Iterator[pa.Table]):
    """The rows of several pieces, as one table."""

    def __init__(self, pieces: list[Iterator[pa.Table]]) -> None:
        self._pieces = pieces

    def __next__(self) -> pa.Table:
        pieces, self._pieces = self._pieces, []
        if not pieces:
            raise StopIteration
        return consolidate(pa.concat_tables(chain.from_iterable(pieces)))

    def is_cached(self) -> bool:
        return all(map(is_cached, self._pieces))


class _Source(ABC):
    """A chunk of a base file or a log block: what one cache entry is decoded from."""

    def __init__(self, reader: SnapshotReader, file: AnyFile, identity: Hashable) -> None:
        self._reader = reader
        self._file = file
        self._key = "decoded", identity, reader.schema

    @abstractmethod
    def _decode(self, columns: Sequence[str]) -> Iterable[pa.Table]:
        """Decode all rows, in batches that do not depend on the columns."""

    @abstractmethod
    def _decode_positions(self, columns: Sequence[str], positions: Indices) -> Iterable[pa.Table]:
        """Decode little more than the rows at these positions, and yield those."""

    @abstractmethod
    def _estimate_bytes(self) -> int:
        """Estimate the decoded size of all columns."""

    def is_cached(self, columns: Sequence[str], live: Mask | None) -> bool:
        """Whether `read_live` has nothing to decode or copy. This does not count as a use."""
        entry = self._reader.cache.peek_decoded(self._key)
        return bool(entry and entry.names.issuperset(columns) and entry.holds_only(live))

    def read_live(self, columns: Sequence[str], live: Mask | None) -> Iterator[pa.Table]:
        """Yield the live rows, and cache just those."""
        entry, last_use = self._reader.cache.find_decoded(self._key)
        if not (entry and (entry.holds_only(live) or entry.holds_live(live))):
            entry = None
        if missing := _find_missing(entry, columns):
            is_admitted = self._is_admitted(missing, last_use)
            if is_admitted or (entry and self._size_of(missing) <= self._reader.batch_bytes):
                entry = self._add_columns(entry, missing, entry.held if entry else live)
            else:
                entry = None
            if entry and is_admitted:
                self._offer(entry, last_use)
        if entry is None:
            yield from _keep_rows(self._decode(columns), live)
            return
        # A reader of a few columns should not pay for bringing all the others up to date.
        if not entry.holds_only(live) and 2 * len(columns) >= len(entry.names):
            entry = self._drop_hidden_rows(entry, live, last_use)
        yield from entry.read(columns, live)

    def read_positions(self, columns: Sequence[str], positions: Indices) -> Iterator[pa.Table]:
        """Return the rows at these positions, as `CachedRows` if none needs to be decoded."""
        entry, last_use = self._reader.cache.find_decoded(self._key)
        if not (entry and entry.holds_positions(positions)):
            entry = None
        if entry and entry.names.issuperset(columns):
            return CachedRows(entry, columns, positions)
        return self._read_missing(entry, last_use, columns, positions)

    def _read_missing(
        self, entry: _Entry | None, last_use: int, columns: Sequence[str], positions: Indices
    ) -> Iterator[pa.Table]:
        """Decode the rows at these positions, or cache the whole source if it was used before."""
        missing, filled = _find_missing(entry, columns), None
        if missing and last_use and self._is_admitted(missing, last_use):
            with suppress(CorruptError):  # the damage may lie in rows that are not asked for
                filled = self._add_columns(entry, missing, entry.held if entry else None)
        if filled is None:
            yield from filter(len, self._decode_positions(columns, positions))
        else:
            self._offer(filled, last_use)
            yield from _split_into_batches(filled.take(columns, positions))

    def _size_of(self, columns: Sequence[str]) -> int:
        return self._estimate_bytes() * len(columns) // len(self._reader.full_schema)

    def _is_admitted(self, columns: Sequence[str], last_use: int) -> bool:
        reader, size = self._reader, self._size_of(columns)
        fits = size <= reader.memory.step_bytes
        return reader.cache_columns and fits and reader.cache.admits_decoded(size, last_use)

    def _offer(self, entry: _Entry, last_use: int) -> None:
        self._reader.cache.offer_decoded(self._key, entry, self._file, last_use)

    def _add_columns(
        self, entry: _Entry | None, columns: Sequence[str], held: Mask | None
    ) -> _Entry | None:
        """Make an entry with these columns too. None if memory is short, or it exceeds one step."""
        tables, size = [], entry.nbytes if entry else 0
        with self._holding(self._size_of(columns)) as has_room:
            if not has_room:
                return None
            for rows in _keep_rows(self._decode(columns), held):
                tables.append(rows)
                size += rows.get_total_buffer_size()
                if size > self._reader.memory.step_bytes:
                    return None
        rows = pa.concat_tables(tables)
        if entry:
            schema = pa.schema([*entry.rows.schema, *rows.schema])
            rows = pa.Table.from_arrays([*entry.rows.columns, *rows.columns], schema=schema)
        return _Entry(rows, held)

    def _drop_hidden_rows(self, entry: _Entry, live: Mask | None, last_use: int) -> _Entry:
        """Replace an entry by a copy with only the live rows, if there is memory for the copy."""
        if self._reader.cache_columns:
            with self._holding(entry.nbytes) as has_room:
                if has_room:
                    rows = pa.concat_tables(entry.read(entry.rows.column_names, live))
                    entry = _Entry(rows, live)
                    self._offer(entry, last_use)
        return entry

    @contextmanager
    def _holding(self, size: int) -> Iterator[bool]:
        """Hold memory for a new entry if it is free. A read has reserved only a batch for it."""
        memory, excess = self._reader.memory, size - self._reader.batch_bytes
        if excess <= 0 or not memory.try_hold(excess):
            yield excess <= 0
            return
        try:
            yield True
        finally:
            memory.release(excess)


class _BaseChunk(_Source):
    """A chunk of a base file. Positions count from its first row."""

    def __init__(self, reader: SnapshotReader, base: BaseFile, chunk: range) -> None:
        super().__init__(reader, base, (base.path, base.size, chunk))
        self._base = base
        self._chunk = chunk

    def _decode(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        return self._reader.read_base_rows(self._base, self._chunk, columns)

    def _decode_positions(self, columns: Sequence[str], positions: Indices) -> Iterable[pa.Table]:
        footer = self._reader.decoder.footer(self._base)
        in_file = positions + footer.rows_of(self._chunk).start
        runs = [self._take_from(run, columns, in_file) for run in footer.groups_with(in_file)]
        if len(runs) > 1:  # a chunk of several row groups is one batch
            return [pa.concat_tables(chain(*runs)).combine_chunks()]
        return chain(*runs)

    def _take_from(
        self, groups: range, columns: Sequence[str], in_file: Indices
    ) -> Iterator[pa.Table]:
        start = self._reader.decoder.footer(self._base).rows_of(groups).start
        for rows in self._reader.read_base_rows(self._base, groups, columns):
            first, last = in_file.searchsorted([start, start + len(rows)])
            yield _take(rows, in_file[first:last] - start)
            start += len(rows)

    def _estimate_bytes(self) -> int:
        return self._reader.decoder.footer(self._base).estimate_bytes(self._chunk)


class _Block(_Source):
    """A log block of rows, which is always decoded whole."""

    def __init__(self, reader: SnapshotReader, block: LogFileBlock) -> None:
        super().__init__(reader, block.file, block.identity)
        self._block = block

    def _decode(self, columns: Sequence[str]) -> list[pa.Table]:
        return _split_into_batches(self._reader.read_block_rows(self._block, columns))

    def _decode_positions(self, columns: Sequence[str], positions: Indices) -> list[pa.Table]:
        rows = self._reader.read_block_rows(self._block, columns)
        return _split_into_batches(_take(rows, positions))

    def _estimate_bytes(self) -> int:
        return self._block.decoded_size


def _find_missing(entry: _Entry | None, columns: Sequence[str]) -> Sequence[str]:
    return [name for name in columns if name not in entry.names] if entry else columns


def _keep_rows(tables: Iterable[pa.Table], wanted: Mask | None) -> Iterator[pa.Table]:
    """Filter tables by one mask that spans them all, and leave out those that end up empty."""
    first = 0
    for rows in tables:
        kept = rows if wanted is None else filter_rows(rows, wanted[first : first + len(rows)])
        first += len(rows)
        del rows  # it would stay in memory for as long as the consumer waits
        if len(kept):
            yield kept


def _take(rows: pa.Table, positions: Indices) -> pa.Table:
    """Take the rows at distinct, ascending positions. A long run of them is not copied."""
    count = len(positions)
    if count >= _MIN_SLICED_ROWS and positions[-1] - positions[0] < count:
        return rows.slice(int(positions[0]), count)
    return take(rows, positions)


def _split_into_batches(rows: pa.Table) -> list[pa.Table]:
    if rows.num_rows and rows.num_columns and rows.column(0).num_chunks == 1:
        return [rows]
    return [pa.Table.from_batches([batch]) for batch in rows.to_batches() if batch.num_rows]
