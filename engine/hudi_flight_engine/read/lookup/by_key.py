"""Reads that the key index can answer: a filter that names keys, or a window of a few logs."""

from collections.abc import Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np
import pyarrow as pa

from hudi_flight_engine.arrays import top_level, type_at
from hudi_flight_engine.errors import HudiError
from hudi_flight_engine.expr import Predicate
from hudi_flight_engine.keygen.record_keys import KeyForm, key_forms
from hudi_flight_engine.read.files.rows import RowReader
from hudi_flight_engine.read.lookup.key_index import block_versions, is_indexed
from hudi_flight_engine.read.lookup.key_runs import KeyRun
from hudi_flight_engine.read.versions import KEY
from hudi_flight_engine.read.window import Window
from hudi_flight_engine.schema.meta import RECORD_KEY
from hudi_flight_engine.timeline.files import AnyFile, BaseFile
from hudi_flight_engine.timeline.slices import FileSlice

_MOST_KEYS = 10_000


@dataclass(frozen=True)
class _Finding:
    holds: bool
    nbytes = 0


@dataclass(frozen=True)
class NamedKeys:
    """The only record keys that the rows which match a filter can have."""

    predicate: Predicate
    keys: KeyRun
    forms: tuple[KeyForm, ...] = ()
    """How they were spelled from the key columns, unless the filter names the record key."""

    @classmethod
    def by(cls, predicate: Predicate, reader: RowReader) -> "NamedKeys | None":
        if not reader.config.has_meta_fields:
            return None
        if (keys := predicate.only_values((RECORD_KEY,))) is not None:
            return cls(predicate, KeyRun.of(keys.unique()))
        if (rows := _named_rows(predicate, reader)) is not None:
            with suppress(HudiError):  # a generator or a type that we cannot spell
                forms = tuple(key_forms(reader.config, reader.schema.arrow))
                spelled = [chunk for form in forms for chunk in form.spell(rows, False).chunks]
                distinct = pa.chunked_array(spelled, pa.string()).unique()
                return cls(predicate, KeyRun.of(distinct), forms)
        return None

    def within(self, reader: RowReader, file_slice: FileSlice) -> KeyRun | None:
        """None if the slice is better read without the index, or has to be."""
        blocks = reader.blocks(file_slice)
        if file_slice.base and not blocks and self._statistics_suffice(reader, file_slice.base):
            return None
        if not self.forms:
            return self.keys
        files = file_slice.base and file_slice.base.path, *(one.identity for one in blocks)
        subject = "spelled", reader.schema, self.forms, files
        check = partial(self._check_slice, reader, file_slice)
        return self.keys if reader.cache.of_slice(subject, check, file_slice).holds else None

    def _statistics_suffice(self, reader: RowReader, base: BaseFile) -> bool:
        """As they do where rows lie in the order of their keys."""
        if is_indexed(reader, base):
            return False
        left = sum(map(len, reader.chunks(base, self.predicate)))
        return 2 * left <= len(reader.sources.footer(base).group_rows)

    def _check_slice(self, reader: RowReader, file_slice: FileSlice) -> _Finding:
        """Spark can update a key column and leave the record key as it was."""
        columns = top_level(RECORD_KEY, *reader.config.key)

        def holds(file: AnyFile, source: Hashable, tables: Iterable[pa.Table]) -> bool:
            subject = "spelled", reader.schema, self.forms, source
            return reader.cache.get(subject, lambda: self._check(tables), file).holds

        if (base := file_slice.base) and not holds(base, base.path, _rows(reader, base, columns)):
            return _Finding(False)
        blocks = [block for block in reader.blocks(file_slice) if not block.holds_deletes]
        read = partial(reader.block_rows, columns=columns)
        return _Finding(all(holds(one.file, one.identity, map(read, [one])) for one in blocks))

    def _check(self, tables: Iterable[pa.Table]) -> _Finding:
        def follows(rows: pa.Table) -> bool:
            return any(form.spell(rows, False).equals(rows[RECORD_KEY]) for form in self.forms)

        return _Finding(all(map(follows, tables)))


def keys_in_window(reader: RowReader, file_slice: FileSlice, window: Window) -> KeyRun | None:
    """The keys that the window wrote to the slice's logs, unless they are too many to hold."""
    blocks = [one for one in reader.blocks(file_slice) if window.holds(one.frame.instant)]
    if sum(block.decoded_size for block in blocks) > reader.merge_step:
        return None
    chunks = [chunk for block in blocks for chunk in block_versions(reader, block)[KEY].chunks]
    return KeyRun.of(pa.chunked_array(chunks, pa.string()).unique())


def _named_rows(predicate: Predicate, reader: RowReader) -> pa.Table | None:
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


def _rows(reader: RowReader, base: BaseFile, columns: list[str]) -> Iterable[pa.Table]:
    for chunk in reader.chunks(base):
        yield from reader.base_rows(base, chunk, columns)
