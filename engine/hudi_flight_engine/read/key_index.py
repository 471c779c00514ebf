"""Keys in the order of their hashes, so that a look-up costs by the batch, not the table."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from math import prod

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.arrays import (
    AnyArray,
    Indices,
    Mask,
    min_max,
    take,
    to_mask,
    top_level_columns,
    type_at,
)
from hudi_flight_engine.arrow.hashing import Hashes, hash_strings
from hudi_flight_engine.errors import HudiError
from hudi_flight_engine.expr import Predicate
from hudi_flight_engine.format.bloom import KeyHashes
from hudi_flight_engine.keygen.record_keys import KeyFormat, possible_key_formats
from hudi_flight_engine.read.decoder import SMALL_FILE_BYTES, LogFileBlock
from hudi_flight_engine.read.merger import KEY
from hudi_flight_engine.read.reader import SnapshotReader
from hudi_flight_engine.runtime.cache import cached_property
from hudi_flight_engine.schema.columns import RECORD_KEY
from hudi_flight_engine.timeline.file_system_view import AnyFile, BaseFile, FileSlice

Pairs = tuple[Indices, Indices]

FEW_KEYS = 2000

_HASH, _ORDER = "hash", "order"
_NO_PAIRS: Pairs = np.empty(0, np.int64), np.empty(0, np.int64)
_SIEVE_SPARSENESS = 16
_MOST_SIEVE_BITS = 24


def sorted_by_hash(versions: pa.Table) -> pa.Table:
    """The versions as they were, beside their sorted hashes and where each came from."""
    versions = versions.combine_chunks()
    hashes = hash_strings(versions[KEY])
    order = np.argsort(hashes)
    with_hashes = versions.append_column(_HASH, pa.array(hashes[order]))
    return with_hashes.append_column(_ORDER, pa.array(order.astype(np.uint32)))


class KeyRun:
    """The versions in part of a base file or in a log block, or the keys that are looked for."""

    def __init__(self, table: pa.Table) -> None:
        """The table is from `sorted_by_hash`."""
        self.versions = table.drop_columns([_HASH, _ORDER])
        self.nbytes = table.get_total_buffer_size()
        self._hashes: Hashes = np.asarray(table[_HASH])
        self._order = np.asarray(table[_ORDER])

    @classmethod
    def from_keys(cls, keys: AnyArray) -> "KeyRun":
        return cls(sorted_by_hash(pa.table({KEY: keys})))

    def __len__(self) -> int:
        return len(self._hashes)

    def matches(self, other: "KeyRun") -> Pairs:
        """All pairs of positions with equal keys: ours, ascending, and theirs."""
        if len(other) == 1 and not self._has_hash(other._hashes[0]):
            return _NO_PAIRS
        if len(self) <= len(other):
            ours, theirs = _equal_hashes(self._hashes, other._hashes)
        else:
            theirs, ours = _equal_hashes(other._hashes, self._hashes)
        if len(ours) == 0:
            return _NO_PAIRS
        return _confirmed(
            self.versions[KEY], self._order[ours], other.versions[KEY], other._order[theirs]
        )

    def matches_in(self, keys: AnyArray) -> Pairs:
        """Likewise for keys that pass only once: their positions, ascending, and ours."""
        hashes = hash_strings(keys)
        candidates = np.flatnonzero(self._sieve[self._slots(hashes)])
        candidates = candidates[np.argsort(hashes[candidates])]
        theirs, ours = _equal_hashes(hashes[candidates], self._hashes)
        return _confirmed(keys, candidates[theirs], self.versions[KEY], self._order[ours])

    def _has_hash(self, one: np.uint64) -> bool:
        """A single key is absent from nearly all runs, which this finds in a fifth of the time."""
        place = self._hashes.searchsorted(one)
        return bool(place < len(self._hashes) and self._hashes[place] == one)

    def has_any_within(self, low: str, high: str) -> bool:
        if len(self) > FEW_KEYS:
            least, greatest = self._bounds
            return bool(low <= greatest and least <= high)
        return bisect_left(self._sorted, low) < bisect_right(self._sorted, high)

    @cached_property
    def bloom_hashes(self) -> KeyHashes:
        return KeyHashes(self.versions[KEY])

    @cached_property
    def _bounds(self) -> tuple[str, str]:
        return min_max(self.versions[KEY])

    @cached_property
    def _sorted(self) -> list[str]:
        return sorted(map(str, self.versions[KEY].drop_null().to_pylist()))

    @cached_property
    def _sieve(self) -> Mask:
        """Spares most of the keys that are not here a search."""
        sieve = np.zeros(1 << self._sieve_bits, np.bool_)
        sieve[self._slots(self._hashes)] = True
        return sieve

    @property
    def _sieve_bits(self) -> int:
        return min(_MOST_SIEVE_BITS, (len(self) * _SIEVE_SPARSENESS + 1).bit_length())

    def _slots(self, hashes: Hashes) -> Indices:
        return (hashes >> np.uint64(64 - self._sieve_bits)).view(np.int64)


def _equal_hashes(few: Hashes, many: Hashes) -> Pairs:
    if len(few) == 0 or len(many) == 0:
        return _NO_PAIRS
    firsts = many.searchsorted(few)
    (hits,) = (many.take(firsts, mode="clip") == few).nonzero()
    if len(hits) == 0:
        return _NO_PAIRS
    firsts, sought = firsts[hits], few[hits]
    seconds = firsts + 1
    if not ((many.take(seconds, mode="clip") == sought) & (seconds < len(many))).any():
        return hits, firsts
    counts = many.searchsorted(sought, side="right") - firsts
    within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    return np.repeat(hits, counts), np.repeat(firsts, counts) + within


def _confirmed(left: AnyArray, in_left: np.ndarray, right: AnyArray, in_right: np.ndarray) -> Pairs:
    """The pairs whose keys are equal, and not only their hashes, in the order of the left."""
    ascending = np.argsort(in_left)
    in_left, in_right = in_left[ascending].astype(np.int64), in_right[ascending].astype(np.int64)
    same = to_mask(pc.equal(_keys_at(left, in_left), _keys_at(right, in_right)))
    return in_left[same], in_right[same]


def _keys_at(keys: AnyArray, positions: Indices) -> AnyArray:
    if isinstance(keys, pa.ChunkedArray) and keys.num_chunks != 1:
        return take(pa.table({KEY: keys}), positions)[KEY]
    return keys.take(positions)


_ENTRY_BYTES = 64
_BLOCKS_IN_A_RUN = 8
_MOST_PROBES = 16
"""A filter spares reading the keys, but once they are read, they answer faster."""


@dataclass(frozen=True)
class _Stretch:
    """Neighbouring chunks whose keys fit in a step."""

    chunks: list[range]
    first_row: int
    num_rows: int
    key_range: tuple[str, str] | None
    probes: Iterator[int] = field(default_factory=count)
    """Counts the look-ups that the file's Bloom filter was asked about."""


@dataclass(frozen=True)
class _Stretches:
    stretches: list[_Stretch]
    nbytes = 0


@dataclass(frozen=True)
class _Count:
    count: int
    nbytes = 0


def base_runs(
    reader: SnapshotReader, base: BaseFile, wanted: KeyRun
) -> Iterator[tuple[int, KeyRun]]:
    """The runs that may hold any of the keys, each with the number of its first row."""
    for stretch in _stretches(reader, base):
        source = base.path, stretch.first_row
        if _is_kept(reader, source) or _may_hold(reader, base, stretch, wanted):
            load = partial(_versions, reader, base, stretch)
            size = stretch.num_rows * _ENTRY_BYTES
            yield stretch.first_row, _kept(reader, base, source, size, load)


def log_runs(
    reader: SnapshotReader, blocks: Sequence[LogFileBlock]
) -> Iterator[tuple[Sequence[LogFileBlock], KeyRun]]:
    """In written order, each with its blocks. Older ones share a run, so that runs stay few."""
    for start in range(0, len(blocks), _BLOCKS_IN_A_RUN):
        members = blocks[start : start + _BLOCKS_IN_A_RUN]
        size = sum(block.size for block in members)
        if len(members) == _BLOCKS_IN_A_RUN and size <= reader.memory.step_bytes:
            source = tuple(block.identity for block in members)
            load = partial(_joined_versions, reader, members)
            yield members, _kept(reader, members[0].file, source, size, load)
        else:
            yield from (([block], _block_run(reader, block)) for block in members)


def block_versions(reader: SnapshotReader, block: LogFileBlock) -> pa.Table:
    """From the index if they are there. They are not put there."""
    if _is_kept(reader, block.identity):
        return _block_run(reader, block).versions
    return reader.block_versions(block)


def count_versions(reader: SnapshotReader, block: LogFileBlock) -> int:
    def load() -> _Count:
        return _Count(block_versions(reader, block).num_rows)

    return reader.cache.get(("count", block.identity), load, block.file).count


def is_indexed(reader: SnapshotReader, base: BaseFile) -> bool:
    """Whether a look-up has had to index the file, or at least its start."""
    return _is_kept(reader, (base.path, 0))


def is_light(reader: SnapshotReader, num_keys: int, slices: Sequence[FileSlice]) -> bool:
    """Whether a look-up is mostly Python, for which threads would only take turns."""
    if num_keys > FEW_KEYS or not reader.snapshot.state.storage.is_local:
        return False
    large = (one.base for one in slices if one.base and one.base.size > SMALL_FILE_BYTES)
    return all(is_indexed(reader, base) for base in large)


def _block_run(reader: SnapshotReader, block: LogFileBlock) -> KeyRun:
    load = partial(reader.block_versions, block)
    return _kept(reader, block.file, block.identity, block.size, load)


def _joined_versions(reader: SnapshotReader, blocks: Sequence[LogFileBlock]) -> pa.Table:
    return pa.concat_tables(block_versions(reader, block) for block in blocks)


def _kept(
    reader: SnapshotReader, file: AnyFile, source: Hashable, size: int, load: Callable[[], pa.Table]
) -> KeyRun:
    key = _key(reader, source)
    return reader.cache.kept(file, key, size, lambda: sorted_by_hash(load()), KeyRun)


def _is_kept(reader: SnapshotReader, source: Hashable) -> bool:
    return reader.cache.has(_key(reader, source))


def _key(reader: SnapshotReader, source: Hashable) -> Hashable:
    return "keys", source, reader.versions_form


def _versions(reader: SnapshotReader, base: BaseFile, stretch: _Stretch) -> pa.Table:
    return pa.concat_tables(reader.base_versions(base, stretch.chunks))


def _may_hold(reader: SnapshotReader, base: BaseFile, stretch: _Stretch, wanted: KeyRun) -> bool:
    if len(wanted) == 0 or (stretch.key_range and not wanted.has_any_within(*stretch.key_range)):
        return False
    if len(wanted) > FEW_KEYS or not reader.config.has_meta_fields:
        return True
    if next(stretch.probes) >= _MOST_PROBES:
        return True
    bloom_filter = reader.decoder.footer(base).bloom_filter
    return bloom_filter is None or bool(bloom_filter.may_hold(wanted.bloom_hashes).any())


def _stretches(reader: SnapshotReader, base: BaseFile) -> list[_Stretch]:
    def load() -> _Stretches:
        footer = reader.decoder.footer(base)
        runs: list[list[range]] = []
        for chunk in reader.chunks(base):
            joined = range(runs[-1][0].start, chunk.stop) if runs else None
            if joined and len(footer.rows_of(joined)) * _ENTRY_BYTES <= reader.memory.step_bytes:
                runs[-1].append(chunk)
            else:
                runs.append([chunk])
        return _Stretches([_stretch(reader, base, chunks) for chunks in runs])

    return reader.cache.get(("stretches", base.path), load, base).stretches


def _stretch(reader: SnapshotReader, base: BaseFile, chunks: list[range]) -> _Stretch:
    footer = reader.decoder.footer(base)
    groups = range(chunks[0].start, chunks[-1].stop)
    rows = footer.rows_of(groups)
    ends = []
    for group in groups:
        keys = footer.range_of(group, (RECORD_KEY,), pa.string())
        if keys is None or keys.low is None or keys.high is None:
            return _Stretch(chunks, rows.start, len(rows), None)
        ends += [keys.low.as_py(), keys.high.as_py()]
    return _Stretch(chunks, rows.start, len(rows), (min(ends), max(ends)))


_MOST_KEYS = 10_000


@dataclass(frozen=True)
class _Finding:
    holds: bool
    nbytes = 0


@dataclass(frozen=True)
class KeyFilter:
    """The only record keys that the rows which match a filter can have."""

    predicate: Predicate
    keys: KeyRun
    forms: tuple[KeyFormat, ...] = ()
    """How they were spelled from the key columns, unless the filter names the record key."""

    @classmethod
    def by(cls, predicate: Predicate, reader: SnapshotReader) -> "KeyFilter | None":
        if not reader.config.has_meta_fields:
            return None
        if (keys := predicate.only_values((RECORD_KEY,))) is not None:
            return cls(predicate, KeyRun.from_keys(keys.unique()))
        if (rows := _named_rows(predicate, reader)) is not None:
            with suppress(HudiError):  # a generator or a type that we cannot spell
                forms = tuple(possible_key_formats(reader.config, reader.schema.arrow))
                spelled = [chunk for form in forms for chunk in form.spell(rows, False).chunks]
                distinct = pa.chunked_array(spelled, pa.string()).unique()
                return cls(predicate, KeyRun.from_keys(distinct), forms)
        return None

    def within(self, reader: SnapshotReader, file_slice: FileSlice) -> KeyRun | None:
        """None if the slice is better read without the index, or has to be."""
        blocks = reader.log_blocks(file_slice)
        if file_slice.base and not blocks and self._statistics_suffice(reader, file_slice.base):
            return None
        if not self.forms:
            return self.keys
        files = file_slice.base and file_slice.base.path, *(one.identity for one in blocks)
        subject = "spelled", reader.schema, self.forms, files
        check = partial(self._check_slice, reader, file_slice)
        return self.keys if reader.cache.of_slice(subject, check, file_slice).holds else None

    def _statistics_suffice(self, reader: SnapshotReader, base: BaseFile) -> bool:
        """As they do where rows lie in the order of their keys."""
        if is_indexed(reader, base):
            return False
        left = sum(map(len, reader.chunks(base, self.predicate)))
        return 2 * left <= len(reader.decoder.footer(base).group_rows)

    def _check_slice(self, reader: SnapshotReader, file_slice: FileSlice) -> _Finding:
        """Spark can update a key column and leave the record key as it was."""
        columns = top_level_columns(RECORD_KEY, *reader.config.key)

        def holds(file: AnyFile, source: Hashable, tables: Iterable[pa.Table]) -> bool:
            subject = "spelled", reader.schema, self.forms, source
            return reader.cache.get(subject, lambda: self._check(tables), file).holds

        if (base := file_slice.base) and not holds(base, base.path, _rows(reader, base, columns)):
            return _Finding(False)
        blocks = [block for block in reader.log_blocks(file_slice) if not block.holds_deletes]
        read = partial(reader.read_block_rows, columns=columns)
        return _Finding(all(holds(one.file, one.identity, map(read, [one])) for one in blocks))

    def _check(self, tables: Iterable[pa.Table]) -> _Finding:
        def follows(rows: pa.Table) -> bool:
            return any(form.spell(rows, False).equals(rows[RECORD_KEY]) for form in self.forms)

        return _Finding(all(map(follows, tables)))


def _named_rows(predicate: Predicate, reader: SnapshotReader) -> pa.Table | None:
    """Each combination of the values that the filter allows the key columns."""
    columns = {}
    for name in reader.config.key:
        values = predicate.only_values((name,))
        if values is None or values.type != type_at(reader.schema.arrow, name):
            return None
        if pa.types.is_floating(values.type):  # 0.0 equals -0.0, which is spelled otherwise
            return None
        columns[name] = values
    lengths = [len(values) for values in columns.values()]
    if not columns or prod(lengths) > _MOST_KEYS:
        return None
    places = np.indices(lengths).reshape(len(lengths), prod(lengths))
    pairs = zip(columns.items(), places, strict=True)
    return pa.table({name: values.take(at) for (name, values), at in pairs})


def _rows(reader: SnapshotReader, base: BaseFile, columns: list[str]) -> Iterable[pa.Table]:
    for chunk in reader.chunks(base):
        yield from reader.read_base_rows(base, chunk, columns)
