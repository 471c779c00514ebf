"""Reads all the input into batches of one schema."""

from collections import deque
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import chain
from typing import TypeVar

import numpy as np
import pyarrow as pa

from hudi_flight_engine.spi import IS_DELETED, Array, nulls, to_mask
from hudi_flight_tools.ingest.errors import LoadError, first_true
from hudi_flight_tools.ingest.options import FileOptions
from hudi_flight_tools.ingest.sources.files.columns import Column, settle
from hudi_flight_tools.ingest.sources.files.csv_reader import Sums
from hudi_flight_tools.ingest.sources.files.formats import find_format, read_chunks
from hudi_flight_tools.ingest.sources.files.input_files import Cells, Chunk, InputFile, ahead
from hudi_flight_tools.ingest.sources.files.names import Headings, match


@dataclass(frozen=True)
class TableRules:
    types: Mapping[str, pa.DataType]
    """Empty for a new table."""
    key: Sequence[str] = ()
    ordering: Sequence[str] = ()
    partition_by: Sequence[str] = ()
    merges: bool = False
    drops_unknown: bool = False
    replaces_by_partition: bool = False
    """A row's partition decides which stored rows it replaces."""
    keeps_partition: bool = False
    """An upsert that has no partition column leaves each row where it is."""
    keeps_missing: bool = False
    """An upsert leaves the columns that its input lacks as they are."""

    def keeps(self, name: str) -> bool:
        """Whether stored rows keep their values, if the input lacks the column."""
        is_place = self.keeps_partition and name in self.partition_by
        return is_place or (self.keeps_missing and name in self.types and name != IS_DELETED)

    def check(self, values: Mapping[str, Array], chunk: Chunk) -> None:
        roles = {
            "key": self.key,
            "ordering": () if IS_DELETED in values else self.ordering,
            "partition": ()
            if chunk.format == "json" or self.keeps_partition
            else self.partition_by,
        }
        for role, labels in roles.items():
            for label in labels:
                name = match(label, values) or match(label.partition(".")[0], values)
                if name is None:
                    place = chunk.place(0) if chunk.format == "json" else chunk.source.name
                    raise LoadError(
                        f'{place}: it has no {role} column "{label}", only {", ".join(values)}; '
                        "--rename gives a column another name"
                    )
                if values[name].null_count and role != "partition":
                    place = chunk.place(first_true(values[name].is_null()) or 0)
                    raise LoadError(f'{place}: the {role} column "{name}" has no value')

    def find_unplaced(self, named: Mapping[str, Cells], chunk: Chunk) -> dict[str, str]:
        """The partition columns that some row lacks, each with the place of that row."""
        places = {}
        for label in self.partition_by if self.replaces_by_partition and chunk.num_rows else ():
            name = label.partition(".")[0]
            cells = named.get(name)
            if cells is None:
                places[name] = chunk.place(0)
                continue
            all_rows = np.full(chunk.num_rows, True)
            if cells.first_absent and (row := cells.first_absent(all_rows)) is not None:
                places[name] = chunk.place(row)
        return places

    def check_unplaced(self, places: Mapping[str, str], sent: Collection[str]) -> None:
        """A null in place of an absent value would send the row to the null partition."""
        for name, place in places.items():
            if name in sent or not self.keeps_partition:
                raise LoadError(
                    f'{place}: the row lacks the partition column "{name}"; give it a value, '
                    "or a null if it belongs in the null partition"
                )

    def find_missing(
        self, named: Mapping[str, Cells], values: Mapping[str, Array], chunk: Chunk
    ) -> dict[str, str]:
        """The columns to keep that some row lacks, each with its place. A delete needs none."""
        is_row = np.full(chunk.num_rows, True)
        if IS_DELETED in values:
            is_row = ~to_mask(values[IS_DELETED])
        places = {}
        for name in filter(self.keeps, self.types if is_row.any() else ()):
            if (cells := named.get(name)) is None:
                is_json = chunk.format == "json"
                places[name] = chunk.place(int(is_row.argmax())) if is_json else chunk.source.name
            elif cells.first_absent and (row := cells.first_absent(is_row)) is not None:
                places[name] = chunk.place(row)
        return places

    def check_missing(self, places: Mapping[str, str], sent: Collection[str]) -> None:
        """One write sets a column in all its rows, or in none."""
        for name, place in places.items():
            if name in sent:
                raise LoadError(
                    f'{place}: it lacks the column "{name}", which other rows have; load it apart '
                    "to keep the stored values, or pass --missing-columns null"
                )


# TODO fold into a docstring (load.passes):
# Reads all the input into batches of one schema.
#
# The first rows give a guess of the types and spellings, which mostly holds. Where later rows prove
# it wrong, the pass goes on to learn from the rest, and then another one starts.


_Result = TypeVar("_Result")


class _WrongGuessError(Exception):
    """The batches of this pass must be thrown away."""


class InputReader:
    def __init__(
        self, sources: Sequence[InputFile], reading: FileOptions, rules: TableRules
    ) -> None:
        self.columns: dict[str, Column] = {}
        self.num_rows = 0
        self._formats = {source: find_format(source, reading) for source in sources}
        self._reading, self._rules = reading, rules
        takes_new = rules.merges or not rules.types
        shared = set.intersection(*(set(source.partition.items()) for source in sources))
        self._headings = Headings(
            rules.types, reading.renames, takes_new, rules.drops_unknown, dict(shared)
        )
        self._unplaced: dict[str, str] = {}
        """For each partition column, the first place with a row that lacks it."""
        self._missing: dict[str, str] = {}
        """For each column whose stored values are to be kept, the first place that lacks it."""
        self._held: LoadError | None = None
        if len({format in ("csv", "json") for format in self._formats.values()}) > 1:
            raise LoadError("load Parquet and Arrow files apart from CSV and JSON files")

    @property
    def schema(self) -> pa.Schema:
        return pa.schema([(name, column.type) for name, column in self.columns.items()])

    @property
    def notes(self) -> list[str]:
        reasons = [
            f"{column.why_text}, so the column is text"
            for column in self.columns.values()
            if column.why_text and column.type == pa.string()
        ]
        notes = (note for source in self._formats for note in source.notes.values())
        return [*dict.fromkeys(notes), *reasons]

    def feed(
        self, consume: Callable[[pa.RecordBatchReader], _Result], advance: Callable[[int], None]
    ) -> _Result:
        """Calls `consume` until it has had a whole pass. The readers of the others fail."""
        while True:
            with suppress(_WrongGuessError), closing(ahead(self._pass(advance))) as steps:
                with suppress(_WrongGuessError):
                    batches = (_checked(*step) for step in steps)
                    first = next(batches)
                    whole = chain([first], batches)
                    return consume(pa.RecordBatchReader.from_batches(first.schema, whole))
                deque(steps, maxlen=0)

    def _pass(
        self, advance: Callable[[int], None]
    ) -> Generator[tuple[pa.RecordBatch, bool], None, None]:
        """At least one batch, each with whether the first one's guess still holds."""
        self._begin()
        guess = None
        with ThreadPoolExecutor(pa.cpu_count(), "load") as pool:
            for source in self._formats:
                for batch in self._read(source, pool):
                    guess = guess or batch.schema
                    self.num_rows += batch.num_rows
                    advance(self.num_rows)
                    yield batch, batch.schema == guess and not self._held
        if self._has_turned():
            raise _WrongGuessError
        if self._held:
            raise self._held
        self._check_flags()
        self._rules.check_unplaced(self._unplaced, self.columns)
        self._rules.check_missing(self._missing, self.columns)
        for column in self.columns.values():
            column.check_key()
        if guess is None:
            yield pa.RecordBatch.from_pylist([], pa.schema(self._rules.types.items())), True

    def _begin(self) -> None:
        self.num_rows, self._held = 0, None
        for source, format in self._formats.items():
            source.position, source.found["format"] = 0, format
            source.notes.clear()
        for column in self.columns.values():
            column.held = None

    def _read(self, source: InputFile, pool: ThreadPoolExecutor) -> Iterator[pa.RecordBatch]:
        known = {**self._rules.types, **self._reading.types}
        sums, delimiter, present = Sums(), "", set[str]()
        with closing(
            ahead(read_chunks(source, self._formats[source], self._reading, known))
        ) as chunks:
            for chunk in chunks:
                named = self._headings.name(chunk)
                if chunk.is_total:
                    self._held = self._held or sums.judge(chunk, named)
                    continue
                named |= self._headings.of_folders(chunk, named)
                self._unplaced = self._rules.find_unplaced(named, chunk) | self._unplaced
                values = self._convert(named, chunk, pool)
                self._missing = self._rules.find_missing(named, values, chunk) | self._missing
                if delimiter := chunk.delimiter:
                    sums.add(values, chunk.num_rows)
                present.update(named if chunk.num_rows else ())
                yield self._batch(values, chunk)
        source.position = source.size
        settle(self.columns.values(), source, delimiter)
        if present:
            self._note_missing(source, present)

    def _note_missing(self, source: InputFile, present: set[str]) -> None:
        rules = self._rules
        missing = [name for name in {**rules.types, **self.columns} if name not in present]
        kept = [name for name in missing if rules.keeps(name)]
        if kept:
            source.notes["kept"] = f"{source.name}: stored rows keep their {', '.join(kept)}"
        if nulled := [name for name in missing if name not in kept]:
            source.notes["missing"] = f"{source.name}: its rows get nulls for {', '.join(nulled)}"

    def _convert(
        self, named: dict[str, Cells], chunk: Chunk, pool: ThreadPoolExecutor
    ) -> dict[str, Array]:
        if not named:
            raise LoadError(f"{chunk.source.name}: none of its columns is in the table")
        for name, cells in named.items():
            if name not in self.columns:
                types = chunk.source.partition_types if cells.is_folder else {}
                self.columns[name] = self._new_column(name, types.get(cells.label))
        columns = [self.columns[name] for name in named]
        values = pool.map(lambda column: column.read(named[column.name], chunk), columns)
        converted = dict(zip(named, values, strict=True))
        self._held = self._held or next((column.held for column in columns if column.held), None)
        return converted

    def _new_column(self, name: str, of_folder: pa.DataType | None) -> Column:
        rules, given = self._rules, self._reading.types
        flagged = next((label for label in given if match(label, [name])), None)
        stated = given[flagged] if flagged else rules.types.get(name, of_folder)
        if name == IS_DELETED:
            stated = pa.bool_()
        is_key = any(match(label, [name]) for label in rules.key)
        may_widen = rules.merges and not (flagged or is_key or name in rules.partition_by)
        return Column(
            name, stated, self._reading, is_key=is_key, may_widen=may_widen, may_round=bool(flagged)
        )

    def _batch(self, values: dict[str, Array], chunk: Chunk) -> pa.RecordBatch:
        if not self._held:
            self._rules.check(values, chunk)
        schema = self.schema
        arrays = [
            values[field.name] if field.name in values else nulls(chunk.num_rows, field.type)
            for field in schema
        ]
        return pa.RecordBatch.from_arrays(arrays, schema=schema)

    def _has_turned(self) -> bool:
        """Types that came from the wrong spelling are found anew."""
        turned = False
        for column in self.columns.values():
            for fork in (fork for forks in column.forks.values() for fork in forks):
                if fork.has_turned:
                    fork.has_turned, turned = False, True
                    column.start_again()
        return turned

    def _check_flags(self) -> None:
        """A flag that names no column is a mistake, and would leave the one meant as it is."""
        unused = [
            ("--rename", each)
            for each in self._reading.renames
            if each not in self._headings.used_renames
        ]
        unused += [
            ("--column-type", each) for each in self._reading.types if not match(each, self.columns)
        ]
        if unused and self.columns:
            flag, label = unused[0]
            raise LoadError(
                f'{flag} names "{label}", but the columns are {", ".join(self.columns)}'
            )


def _checked(batch: pa.RecordBatch, holds: bool) -> pa.RecordBatch:
    if not holds:
        raise _WrongGuessError
    return batch
