"""Reads all the files of a load as batches of one schema, and checks them against the table.

The input is streamed, so the first rows have to give a guess of the types and formats. That mostly
holds. Where a later row proves it wrong, the pass goes on only to learn from the rest of the input,
and then the caller starts another.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import TypeVar

import numpy as np
import pyarrow as pa

from hudi_flight_engine.spi import IS_DELETED, Array, nulls, to_mask
from hudi_flight_tools.ingest.decoding.storable import storable_type
from hudi_flight_tools.ingest.errors import LoadError, find_first_true
from hudi_flight_tools.ingest.options import FileOptions
from hudi_flight_tools.ingest.sources.files.column_converter import ColumnConverter, resolve_formats
from hudi_flight_tools.ingest.sources.files.column_names import (
    ColumnNamer,
    LabelMatcher,
    match_label,
)
from hudi_flight_tools.ingest.sources.files.csv_reader import ColumnSums
from hudi_flight_tools.ingest.sources.files.formats import detect_format, read_chunks
from hudi_flight_tools.ingest.sources.files.input_files import Chunk, InputFile, RawColumn

_Item = TypeVar("_Item")

OnProgress = Callable[[int], None]
"""Is told how many rows the current pass has read."""


class WrongGuessError(Exception):
    """The batches of this pass must be thrown away, and the input read again."""


class InputReader:
    """Reads the input in passes, and keeps what each has learned about its columns."""

    def __init__(self, files: Sequence[InputFile], options: FileOptions, rules: TableRules) -> None:
        self.num_rows = 0
        self._formats = {file: detect_format(file, options) for file in files}
        if len({format in ("csv", "json") for format in self._formats.values()}) > 1:
            raise LoadError("load Parquet and Arrow files apart from CSV and JSON files")
        self._options, self._rules = options, rules
        shared_folders = set.intersection(*(set(file.partition.items()) for file in files))
        self._namer = ColumnNamer(
            rules.types,
            options.renames,
            adds_unknown=rules.merges_schema or not rules.types,
            drops_unknown=rules.drops_unknown,
            shared_folders=dict(shared_folders),
        )
        self._columns: dict[str, ColumnConverter] = {}
        self._lacking_partitions: dict[str, str] = {}
        """For each partition column, the first place with a row that lacks it."""
        self._lacking_columns: dict[str, str] = {}
        """For each column whose stored values are to be kept, the first place that lacks it."""
        self._deferred_error: LoadError | None = None
        """It is raised at the end of the pass, unless values turn out to have been misread."""

    @property
    def notes(self) -> list[str]:
        """What the last pass skipped, guessed or rewrote, for the user."""
        near_misses = [
            f"{column.near_miss}, so the column is text"
            for column in self._columns.values()
            if column.near_miss and column.type == pa.string()
        ]
        notes = (note for file in self._formats for note in file.notes.values())
        losses = (note for column in self._columns.values() for note in column.policy.notes)
        return [*dict.fromkeys(notes), *near_misses, *losses]

    @contextmanager
    def open_pass(self, on_progress: OnProgress | None = None) -> Iterator[pa.RecordBatchReader]:
        """Read the input from its start.

        The reader raises `WrongGuessError` if its schema or its values prove wrong. That error
        leaves the `with` block once the rest of the input has been read. Then open another pass.
        """
        with closing(_read_ahead(self._read_pass(on_progress))) as results:
            try:
                batches = (_require_right_guess(*result) for result in results)
                first = next(batches)
                yield pa.RecordBatchReader.from_batches(first.schema, chain([first], batches))
            except WrongGuessError:
                deque(results, maxlen=0)
                raise

    def _read_pass(
        self, on_progress: OnProgress | None
    ) -> Generator[tuple[pa.RecordBatch, bool], None, None]:
        """Yield at least one batch, each with whether the guess of the first still holds."""
        self._reset()
        guess = None
        with ThreadPoolExecutor(pa.cpu_count(), "load") as pool:
            for file in self._formats:
                for batch in self._read_file(file, pool):
                    guess = guess or batch.schema
                    self.num_rows += batch.num_rows
                    if on_progress:
                        on_progress(self.num_rows)
                    yield batch, batch.schema == guess and not self._deferred_error
        misread = [column for column in self._columns.values() if column.restart_if_misread()]
        if misread:
            raise WrongGuessError
        if self._deferred_error:
            raise self._deferred_error
        self._check_flags_were_used()
        self._rules.check_lacking_partitions(self._lacking_partitions, self._columns)
        self._rules.check_lacking_columns(self._lacking_columns, self._columns)
        for column in self._columns.values():
            column.check_key_is_unambiguous()
        if guess is None:
            yield pa.RecordBatch.from_pylist([], pa.schema(self._rules.types.items())), True

    def _reset(self) -> None:
        self.num_rows, self._deferred_error = 0, None
        for file, format in self._formats.items():
            file.position, file.detected["format"] = 0, format
            file.notes.clear()
        for column in self._columns.values():
            column.deferred_error = None

    def _read_file(self, file: InputFile, pool: ThreadPoolExecutor) -> Iterator[pa.RecordBatch]:
        rules = self._rules
        known = {**rules.types, **self._options.types}
        sums, delimiter, present = ColumnSums(), "", set[str]()
        chunks = read_chunks(file, self._formats[file], self._options, known)
        with closing(_read_ahead(chunks)) as chunks:
            for chunk in chunks:
                named = self._namer.name_columns(chunk)
                if chunk.is_total:
                    self._deferred_error = self._deferred_error or sums.check_total(chunk, named)
                    continue
                named |= self._namer.name_folder_columns(chunk, named)
                values = self._convert(named, chunk, pool)
                partitions = rules.find_lacking_partitions(named, chunk)
                self._lacking_partitions = partitions | self._lacking_partitions
                columns = rules.find_lacking_columns(named, values, chunk)
                self._lacking_columns = columns | self._lacking_columns
                if not self._deferred_error:
                    rules.check_required_columns(values, chunk)
                if delimiter := chunk.delimiter:
                    sums.add(values, chunk.num_rows)
                present.update(named if chunk.num_rows else ())
                yield self._build_batch(values, chunk.num_rows)
        file.position = file.size
        resolve_formats(self._columns.values(), file, delimiter)
        if present:
            self._note_absent_columns(file, present)

    def _convert(
        self, named: dict[str, RawColumn], chunk: Chunk, pool: ThreadPoolExecutor
    ) -> dict[str, Array]:
        """Convert the columns of a chunk in parallel."""
        if not named:
            raise LoadError(f"{chunk.file.name}: none of its columns is in the table")
        for name, raw in named.items():
            if name not in self._columns:
                types = chunk.file.partition_types if raw.is_from_folder else {}
                self._columns[name] = self._build_converter(name, types.get(raw.label))
        columns = [self._columns[name] for name in named]
        values = list(pool.map(lambda column: column.convert(named[column.name], chunk), columns))
        for column in columns:
            self._deferred_error = self._deferred_error or column.deferred_error
        return dict(zip(named, values, strict=True))

    def _build_converter(self, name: str, folder_type: pa.DataType | None) -> ColumnConverter:
        rules, flags = self._rules, self._options.types
        flag = next((label for label in flags if match_label(label, [name])), None)
        stated = storable_type(flags[flag]) if flag else rules.types.get(name, folder_type)
        if name == IS_DELETED:
            stated = pa.bool_()
        is_key = any(match_label(label, [name]) for label in rules.key)
        may_widen = rules.merges_schema and not (flag or is_key or name in rules.partition_by)
        return ColumnConverter(
            name, stated, self._options, is_key=is_key, may_widen=may_widen, is_named=bool(flag)
        )

    def _build_batch(self, values: dict[str, Array], num_rows: int) -> pa.RecordBatch:
        """Build a batch with every column so far, and nulls in those that the chunk lacks."""
        schema = pa.schema([(name, column.type) for name, column in self._columns.items()])
        arrays = [
            values[field.name] if field.name in values else nulls(num_rows, field.type)
            for field in schema
        ]
        return pa.RecordBatch.from_arrays(arrays, schema=schema)

    def _note_absent_columns(self, file: InputFile, present: set[str]) -> None:
        absent = [name for name in {**self._rules.types, **self._columns} if name not in present]
        kept = [name for name in absent if self._rules.keeps_stored_values(name)]
        if kept:
            file.notes["kept"] = f"{file.name}: stored rows keep their {', '.join(kept)}"
        if nulled := [name for name in absent if not self._rules.keeps_stored_values(name)]:
            file.notes["missing"] = f"{file.name}: its rows get nulls for {', '.join(nulled)}"

    def _check_flags_were_used(self) -> None:
        """A flag that names no column is a typo, and would leave the column that it meant as is."""
        options, columns = self._options, self._columns
        unused = [
            ("--rename", old) for old in options.renames if old not in self._namer.used_renames
        ]
        names = LabelMatcher(columns)
        unused += [("--column-type", one) for one in options.types if not names.find(one)]
        if unused and columns:
            flag, label = unused[0]
            raise LoadError(f'{flag} names "{label}", but the columns are {", ".join(columns)}')


def _require_right_guess(batch: pa.RecordBatch, is_right: bool) -> pa.RecordBatch:
    if not is_right:
        raise WrongGuessError
    return batch


def _read_ahead(items: Generator[_Item, None, None]) -> Generator[_Item, None, None]:
    """Produce the next item on another thread, while the caller works on this one."""
    with closing(items), ThreadPoolExecutor(1, "load") as worker:
        pending = worker.submit(next, items, None)
        while (item := pending.result()) is not None:
            pending = worker.submit(next, items, None)
            yield item


@dataclass(frozen=True)
class TableRules:
    """What the table and the operation require of the rows.

    The server would check most of it too, but only here are a row's file and line still known.
    """

    types: Mapping[str, pa.DataType]
    """The table's columns. A new table has none."""
    key: Sequence[str] = ()
    ordering: Sequence[str] = ()
    partition_by: Sequence[str] = ()
    merges_schema: bool = False
    drops_unknown: bool = False
    replaces_by_partition: bool = False
    """A row's partition decides which stored rows it replaces."""
    keeps_partition: bool = False
    """An upsert that has no partition column leaves each row where it is."""
    keeps_missing: bool = False
    """An upsert leaves the columns that its input lacks as they are."""

    def keeps_stored_values(self, name: str) -> bool:
        """Tell whether stored rows keep their values in a column that the input lacks."""
        if self.keeps_partition and name in self.partition_by:
            return True
        return self.keeps_missing and name in self.types and name != IS_DELETED

    def check_required_columns(self, values: Mapping[str, Array], chunk: Chunk) -> None:
        """Require the key, ordering and partition columns, and no nulls in the first two."""
        is_json = chunk.format == "json"
        required = {
            "key": self.key,
            "ordering": () if IS_DELETED in values else self.ordering,
            "partition": () if is_json or self.keeps_partition else self.partition_by,
        }
        for role, labels in required.items():
            for label in labels:
                name = match_label(label, values) or match_label(label.partition(".")[0], values)
                if name is None:
                    place = chunk.locate(0) if is_json else chunk.file.name
                    raise LoadError(
                        f'{place}: it has no {role} column "{label}", only {", ".join(values)}; '
                        "--rename gives a column another name"
                    )
                if values[name].null_count and role != "partition":
                    place = chunk.locate(find_first_true(values[name].is_null()) or 0)
                    raise LoadError(f'{place}: the {role} column "{name}" has no value')

    def find_lacking_partitions(
        self, named: Mapping[str, RawColumn], chunk: Chunk
    ) -> dict[str, str]:
        """Return the partition columns that some row lacks, each with the place of that row."""
        places = {}
        all_rows = np.full(chunk.num_rows, True)
        for path in self.partition_by if self.replaces_by_partition and chunk.num_rows else ():
            name, *fields = path.split(".")
            row = chunk.find_first_lacking(named[name], all_rows, fields) if name in named else 0
            if row is not None:
                places[path] = chunk.locate(row)
        return places

    def check_lacking_partitions(self, places: Mapping[str, str], sent: Collection[str]) -> None:
        """Refuse such rows, since a null for the absent value would mean the null partition."""
        for path, place in places.items():
            if path.partition(".")[0] in sent or not self.keeps_partition:
                raise LoadError(
                    f'{place}: the row lacks the partition column "{path}"; give it a value, '
                    "or a null if it belongs in the null partition"
                )

    def find_lacking_columns(
        self, named: Mapping[str, RawColumn], values: Mapping[str, Array], chunk: Chunk
    ) -> dict[str, str]:
        """Return the columns to keep that some row lacks, each with a place. Deletes need none."""
        is_upsert = np.full(chunk.num_rows, True)
        if IS_DELETED in values:
            is_upsert = ~to_mask(values[IS_DELETED])
        places = {}
        for name in filter(self.keeps_stored_values, self.types if is_upsert.any() else ()):
            if name not in named:
                is_json = chunk.format == "json"
                places[name] = chunk.locate(int(is_upsert.argmax())) if is_json else chunk.file.name
            elif (row := chunk.find_first_lacking(named[name], is_upsert)) is not None:
                places[name] = chunk.locate(row)
        return places

    def check_lacking_columns(self, places: Mapping[str, str], sent: Collection[str]) -> None:
        """Refuse a column that only some rows have. A write sets it in all its rows, or in none."""
        for name, place in places.items():
            if name in sent:
                raise LoadError(
                    f'{place}: it lacks the column "{name}", which other rows have; load it apart '
                    "to keep the stored values, or pass --missing-columns null"
                )
