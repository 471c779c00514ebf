"""Filters that name record keys, and so can be answered from the key index."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.arrays import AnyArray, Indices, top_level_columns
from hudi_flight_engine.errors import HudiError
from hudi_flight_engine.expr.clauses import Predicate
from hudi_flight_engine.keygen.generator import KeyFormat
from hudi_flight_engine.read.decoder import LogFileBlock
from hudi_flight_engine.read.key_index import KeyRun, get_base_runs, is_indexed
from hudi_flight_engine.read.key_list import KeyList
from hudi_flight_engine.read.merger import KEY
from hudi_flight_engine.read.snapshot_reader import SnapshotReader
from hudi_flight_engine.read.table_cache import CachedValue
from hudi_flight_engine.runtime.cache import cached_property
from hudi_flight_engine.schema.columns import RECORD_KEY, Chunked
from hudi_flight_engine.timeline.file_system_view import BaseFile, FileSlice

_MAX_FILTER_KEYS = 10_000


@dataclass(frozen=True)
class KeyFilter:
    """The only record keys that the rows which match a filter can have.

    A filter has one if it tests `_hoodie_record_key`, or every key column, with `=` or `IN`.
    """

    predicate: Predicate
    record_keys: AnyArray
    """They may repeat."""
    forms: tuple[KeyFormat, ...] = ()
    """The formats in which the keys were generated. Empty if the filter names record keys."""

    @classmethod
    def from_predicate(cls, predicate: Predicate, reader: SnapshotReader) -> KeyFilter | None:
        if not reader.config.has_meta_fields:
            return None
        if (keys := predicate.only_values((RECORD_KEY,))) is not None:
            return cls(predicate, keys)
        if (columns := _list_key_values(predicate, reader)) is not None:
            with suppress(HudiError):  # a key generator or a type that we do not support
                forms = reader.key_formats
                chunks = [
                    one for form in forms for one in form.format_columns(columns, False).chunks
                ]
                return cls(predicate, pa.chunked_array(chunks, pa.string()), forms)
        return None

    @cached_property
    def keys(self) -> KeyRun:
        """The distinct record keys."""
        return KeyRun.from_keys(self.record_keys.unique())

    @cached_property
    def columns(self) -> list[str]:
        """The columns in which the filter names its keys."""
        return top_level_columns(*self.forms[0].fields) if self.forms else [RECORD_KEY]

    def find(self, rows: pa.Table) -> Indices:
        """Return the positions of the rows that have the keys. They need only the `columns`."""
        stored = self.forms[0].format(rows, False) if self.forms else rows[RECORD_KEY]
        sought = self.keys.versions[KEY]
        # For one key, comparing takes a third of the time of hashing.
        matches = pc.equal(stored, sought[0]) if len(sought) == 1 else pc.is_in(stored, sought)
        return np.asarray(pc.indices_nonzero(matches), np.int64)

    def choose_keys(self, reader: SnapshotReader, file_slice: FileSlice) -> KeyRun | None:
        """Return the keys to look up in the key index, or None if it cannot help with a slice."""
        base = file_slice.base
        if base and not reader.log_blocks(file_slice) and self._statistics_suffice(reader, base):
            return None
        return self.keys if self.finds_all_rows(reader, file_slice) else None

    def finds_all_rows(self, reader: SnapshotReader, file_slice: FileSlice) -> bool:
        """Whether every row of the slice that matches the filter has one of the record keys."""
        if not self.forms:
            return True
        base, blocks = file_slice.base, reader.log_blocks(file_slice)
        files = base and base.path, *(block.identity for block in blocks)
        check = partial(self._check_slice, reader, base, blocks)
        return reader.cache.get_for_slice(self._check_key(reader, files), check, file_slice).value

    def _statistics_suffice(self, reader: SnapshotReader, base: BaseFile) -> bool:
        """Whether statistics rule out half of a file, as they do if it is sorted by key."""
        if is_indexed(reader, base):
            return False
        remaining = sum(map(len, reader.chunks(base, self.predicate)))
        return 2 * remaining <= len(reader.decoder.footer(base).group_rows)

    def _check_slice(
        self, reader: SnapshotReader, base: BaseFile | None, blocks: list[LogFileBlock]
    ) -> CachedValue[bool]:
        """Check that every stored record key is the one that its row's key columns give.

        Spark can update a key column and leave the record key as it was. A look-up would miss such
        a row. Each file is checked only once.
        """
        columns = [RECORD_KEY, *self.columns]

        def check_base(base: BaseFile) -> CachedValue[bool]:
            # A file that may hold a key gets indexed anyway, so its record keys are read once.
            if any(get_base_runs(reader, base, self.keys)):
                return self._check_rows(_read_with_indexed_keys(reader, base, self.columns))
            return self._check_rows(_read_base_file(reader, base, columns))

        def check_block(block: LogFileBlock) -> CachedValue[bool]:
            return self._check_rows([reader.read_block_rows(block, columns)])

        if base:
            key = self._check_key(reader, base.path)
            if not reader.cache.get(key, partial(check_base, base), base).value:
                return CachedValue(False)
        for block in (one for one in blocks if not one.holds_deletes):
            key = self._check_key(reader, block.identity)
            if not reader.cache.get(key, partial(check_block, block), block.file).value:
                return CachedValue(False)
        return CachedValue(True)

    def _check_rows(self, tables: Iterable[pa.Table]) -> CachedValue[bool]:
        for rows in tables:
            if not any(form.format(rows, False).equals(rows[RECORD_KEY]) for form in self.forms):
                return CachedValue(False)
        return CachedValue(True)

    def _check_key(self, reader: SnapshotReader, source: Hashable) -> Hashable:
        return "keys match columns", reader.schema, self.forms, source


def _read_base_file(
    reader: SnapshotReader, base: BaseFile, columns: list[str]
) -> Iterator[pa.Table]:
    for chunk in reader.chunks(base):
        yield from reader.read_base_rows(base, chunk, columns)


def _read_with_indexed_keys(
    reader: SnapshotReader, base: BaseFile, columns: list[str]
) -> Iterator[pa.Table]:
    """Read some columns of a file, and add the record keys from its runs in the key index."""
    runs, keys = get_base_runs(reader, base), pa.chunked_array([], pa.string())
    for rows in _read_base_file(reader, base, columns):
        if len(keys) == 0:  # a run covers whole chunks
            keys = next(runs)[1].versions[KEY]
        yield rows.append_column(RECORD_KEY, keys[: len(rows)])
        keys = keys[len(rows) :]


def _list_key_values(predicate: Predicate, reader: SnapshotReader) -> list[Chunked] | None:
    """List the keys that the filter allows, as a column of values for each key column."""
    columns = []
    for name in reader.config.key:
        path = tuple(name.split("."))
        if isinstance(predicate, KeyList):
            values = predicate.values.get(name)
        else:
            values = predicate.only_values(path)
        if values is None or values.type != predicate.types.get(path):
            return None
        if pa.types.is_floating(values.type):  # 0.0 equals -0.0, but gives another key
            return None
        columns.append(values)
    if not columns:
        return None
    if not isinstance(predicate, KeyList):  # then any value goes with any other
        lengths = list(map(len, columns))
        if prod(lengths) > _MAX_FILTER_KEYS:
            return None
        if len(columns) > 1:
            positions = np.indices(lengths).reshape(len(lengths), prod(lengths))
            columns = [values.take(at) for values, at in zip(columns, positions, strict=True)]
    return [pa.chunked_array([values]) for values in columns]
