"""Finding the rows to erase, and the files that hold any version of them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial

import pyarrow as pa

from hudi_flight_engine.arrow.arrays import (
    AnyArray,
    group_positions,
    min_max,
    take,
    to_mask,
    top_level_columns,
)
from hudi_flight_engine.errors import (
    CorruptError,
    InvalidRequestError,
    SchemaMismatchError,
    UnsupportedError,
)
from hudi_flight_engine.expr import Predicate, parse_filter
from hudi_flight_engine.read.decoder import MissingFileError
from hudi_flight_engine.read.file_group_reader import open_slice
from hudi_flight_engine.read.plan import Filter, list_matching_slices
from hudi_flight_engine.schema.meta import RECORD_KEY
from hudi_flight_engine.schema.table_schema import TableSchema
from hudi_flight_engine.services.erase.keys import KeySet
from hudi_flight_engine.services.erase.stored import StoredFile, keys_of, rows_of
from hudi_flight_engine.timeline.slices import FileSlice
from hudi_flight_engine.write.batch import parse_keys
from hudi_flight_engine.write.target import WriteTarget

Keys = Sequence[tuple[str, str | None]]

UNREADABLE = (CorruptError, SchemaMismatchError, UnsupportedError)
"""What cannot be searched is taken to hold the rows."""


@dataclass(frozen=True)
class Findings:
    predicate: Predicate | None
    doomed: KeySet
    """The keys whose present rows go."""
    traced: KeySet
    """Those whose old versions go. A row that no longer matches stays, without its past."""
    holders: list[StoredFile]

    def occur_in(self, target: WriteTarget, rows: pa.Table) -> bool:
        """For rows that are not in a partition yet."""
        if self.predicate and to_mask(self.predicate.evaluate(rows)).any():
            return True
        if not target.config.key:
            return False
        paths, codes = target.keys.partition_paths(rows)
        return any(
            self.traced.has(paths[code], take(rows.select([RECORD_KEY]), own)[RECORD_KEY]).any()
            for code, own in group_positions(codes)
        )


class Search:
    """Files never change, so a second search reads only the new ones."""

    def __init__(self, filter: Filter | None, keys: Keys | None, now: datetime) -> None:
        if (filter is None) == (keys is None):
            raise InvalidRequestError("an erasure takes exactly one of a filter and keys")
        if filter is not None and not filter:
            raise InvalidRequestError('the filter is empty; to match every row, say "true"')
        self._filter = filter
        self._keys = keys or ()
        self._now = now
        self._schema: TableSchema | None = None
        self._matches: dict[StoredFile | FileSlice, AnyArray | None] = {}
        """The keys of the matching rows; None for a file that cannot be read."""
        self._holds: dict[StoredFile, tuple[AnyArray, bool]] = {}
        """The keys that were looked for, and whether any was there."""

    def run(self, target: WriteTarget, files: list[StoredFile]) -> Findings:
        if target.schema != self._schema:
            self._schema, self._matches = target.schema, {}
        predicate = None
        if self._filter is None:
            doomed = traced = KeySet(target.config, _given(target, self._keys))
        else:
            predicate = parse_filter(self._filter, target.reader.full_schema, now=self._now)
            doomed, traced = self._matching_keys(target, predicate, files)

        holds = target.runtime.map(partial(self._is_holder, target, traced), files)
        holders = [file for file, it_does in zip(files, holds, strict=True) if it_does]
        if not target.config.key:  # then a change log does not tell which rows it is about
            groups = {file.group for file in holders}
            logs = [file for file in files if file.is_change_log and file.group in groups]
            holders = list(dict.fromkeys([*holders, *logs]))
        return Findings(predicate, doomed, traced, holders)

    def _matching_keys(
        self, target: WriteTarget, predicate: Predicate, files: list[StoredFile]
    ) -> tuple[KeySet, KeySet]:
        """Those that match now, and those that match in any version."""
        columns = top_level_columns(RECORD_KEY, *sorted(predicate.columns))

        def read(source: StoredFile | FileSlice) -> "AnyArray | None":
            if isinstance(source, FileSlice):
                pieces = open_slice(target.reader, source, columns, predicate)
                return _keys_where(predicate, (rows for piece in pieces for rows in piece))
            try:
                return _keys_where(predicate, rows_of(target, source, columns, predicate))
            except (MissingFileError, FileNotFoundError):
                return _keys_where(predicate, ())
            except UNREADABLE:
                return None

        def matches(sources: Sequence[StoredFile | FileSlice]) -> list[tuple[str, AnyArray]]:
            new = [source for source in sources if source not in self._matches]
            self._matches.update(zip(new, target.runtime.map(read, new), strict=True))
            found = ((source.partition, self._matches[source]) for source in sources)
            return [(partition, keys) for partition, keys in found if keys is not None]

        present = matches(list_matching_slices(target.reader, predicate))
        return KeySet(target.config, present), KeySet(target.config, present + matches(files))

    def _is_holder(self, target: WriteTarget, traced: KeySet, file: StoredFile) -> bool:
        if file in self._matches and ((matches := self._matches[file]) is None or len(matches)):
            return True
        wanted = traced.of(file.partition)
        if len(wanted) == 0:
            return False
        if file not in self._holds or self._holds[file][0] != wanted:
            self._holds[file] = wanted, _holds_any(target, file, traced)
        return self._holds[file][1]


def _given(target: WriteTarget, keys: Keys) -> Iterator[tuple[str, AnyArray]]:
    record_keys, paths, codes = parse_keys(target.config, keys)
    return ((paths[code], record_keys.take(own)) for code, own in group_positions(codes))


def _keys_where(predicate: Predicate, tables: Iterable[pa.Table]) -> AnyArray:
    matching = (rows[RECORD_KEY].filter(predicate.evaluate(rows)) for rows in tables)
    return pa.chunked_array([chunk for keys in matching for chunk in keys.chunks], pa.string())


def _holds_any(target: WriteTarget, file: StoredFile, traced: KeySet) -> bool:
    least, greatest = min_max(traced.of(file.partition))
    between = [[RECORD_KEY, ">=", least], [RECORD_KEY, "<=", greatest]]
    among = parse_filter(between, target.reader.full_schema)
    try:
        return any(traced.has(file.partition, keys).any() for keys in keys_of(target, file, among))
    except (MissingFileError, FileNotFoundError):
        return False
    except UNREADABLE:
        return True
