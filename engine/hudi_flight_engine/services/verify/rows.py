"""Reading every row of the latest snapshot, and looking for keys that are there twice.

Only a hash of each key is kept. Slices with a hash that repeats are read again for their keys.
"""

from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.arrays import top_level_columns
from hudi_flight_engine.arrow.hashing import Hashes, hash_strings
from hudi_flight_engine.errors import CorruptError, SchemaMismatchError, UnsupportedError
from hudi_flight_engine.read.decoder import MissingFileError
from hudi_flight_engine.read.file_group_reader import open_slice, read_slice
from hudi_flight_engine.read.reader import SnapshotReader
from hudi_flight_engine.runtime.memory import MemoryBudget
from hudi_flight_engine.runtime.runtime import Runtime
from hudi_flight_engine.schema.meta import RECORD_KEY
from hudi_flight_engine.services.verify.findings import MOST_OF_A_KIND, Finding, Report
from hudi_flight_engine.timeline.slices import FileSlice
from hudi_flight_engine.timeline.snapshot import Snapshot

_CACHE_BYTES = 128 << 20
_DAMAGE = (CorruptError, SchemaMismatchError, pa.ArrowInvalid)
_NO_HASHES: Hashes = np.empty(0, np.uint64)


@dataclass(frozen=True)
class _Reading:
    slice: FileSlice
    num_rows: int = 0
    hashes: Hashes = field(default_factory=_NO_HASHES.copy)
    damage: tuple[Finding, ...] = ()
    warning: str = ""


class RowCheck:
    def __init__(self, snapshot: Snapshot, runtime: Runtime, report: Report) -> None:
        self._reader = SnapshotReader(
            snapshot, MemoryBudget(min(runtime.memory.working_bytes, 2 * _CACHE_BYTES))
        )
        self._config = snapshot.config
        self._runtime = runtime
        self._report = report

    def run(self, slices: Iterable[FileSlice]) -> None:
        """The slices come partition by partition."""
        memory, readings = self._runtime.memory, self._runtime.map(self._read, slices)
        with memory.reserve(2 * memory.working_bytes), closing(readings):
            for partition, group in groupby(readings, self._scope):
                together = list(group)
                for reading in together:
                    self._note(reading)
                self._find_duplicates(partition, together)

    def _scope(self, reading: _Reading) -> str | None:
        return None if self._config.global_keys else reading.slice.partition

    def _note(self, reading: _Reading) -> None:
        self._report.add(reading.damage)
        if reading.warning:
            self._report.warn(reading.warning)
        elif not reading.damage:
            self._report.num_files += len(reading.slice.files)
            self._report.num_rows += reading.num_rows

    def _read(self, one: FileSlice) -> _Reading:
        num_rows, hashes = 0, [_NO_HASHES]
        try:
            for rows in read_slice(self._reader, one):
                num_rows += rows.num_rows
                if self._config.key:
                    hashes.append(hash_strings(self._reader.record_keys(rows)))
        except MissingFileError as error:
            return _Reading(one, warning=f"{error.path} was removed before it could be read")
        except UnsupportedError as error:
            return _Reading(one, warning=f"rows were not read, for lack of support: {error}")
        except _DAMAGE as error:
            damage = tuple(self._damaged_files(one)) or (_unreadable(one, error),)
            return _Reading(one, damage=damage)
        return _Reading(one, num_rows, np.concatenate(hashes))

    def _damaged_files(self, one: FileSlice) -> Iterator[Finding]:
        """Reading a slice stops at the first fault, so each file is tried alone."""
        bases = [replace(one, logs=())] if one.base else []
        for alone in bases + [replace(one, base=None, logs=(log,)) for log in one.logs]:
            try:
                with suppress(UnsupportedError):
                    sum(rows.num_rows for rows in read_slice(self._reader, alone))
            except _DAMAGE as error:
                yield _unreadable(alone, error)

    def _find_duplicates(self, partition: str | None, readings: list[_Reading]) -> None:
        hashes = np.concatenate([reading.hashes for reading in readings])
        hashes.sort()
        repeated = np.unique(hashes[1:][hashes[1:] == hashes[:-1]])
        if not len(repeated):
            return
        suspects = [one.slice for one in readings if np.isin(one.hashes, repeated).any()]
        found = self._runtime.map(partial(self._keys_among, repeated), suspects)
        counts = pa.concat_tables(found).group_by("key").aggregate([([], "count_all")])
        duplicates = counts.filter(pc.field("count_all") > 1).sort_by("key")
        listed = duplicates.slice(0, MOST_OF_A_KIND).to_pylist()
        self._report.add(_duplicate(row["key"], row["count_all"], partition) for row in listed)
        self._report.count_unlisted("duplicate_key", duplicates.num_rows - len(listed))

    def _keys_among(self, hashes: Hashes, one: FileSlice) -> pa.Table:
        columns = (
            [RECORD_KEY] if self._config.has_meta_fields else top_level_columns(*self._config.key)
        )
        found = [pa.table({"key": pa.array([], pa.string())})]
        with suppress(MissingFileError):  # a cleaner has been since the first reading
            for piece in open_slice(self._reader, one, columns):
                for keys in map(self._reader.record_keys, piece):
                    is_wanted = pa.array(np.isin(hash_strings(keys), hashes))
                    found.append(pa.table({"key": keys}).filter(is_wanted))
        return pa.concat_tables(found)


def _unreadable(one: FileSlice, error: Exception) -> Finding:
    path = one.files[0].path
    message = str(error) if isinstance(error, CorruptError) else f"cannot read {path}: {error}"
    return Finding("unreadable", message, path)


def _duplicate(key: str, count: int, partition: str | None) -> Finding:
    place = partition or "the table"
    message = f'the key "{key}" has {count} rows in {place}; an upsert of it leaves one'
    return Finding("duplicate_key", message, partition, key)
