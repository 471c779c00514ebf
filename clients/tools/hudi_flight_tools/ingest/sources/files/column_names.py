"""Maps what a file calls a column, its label, to the column's name in the table.

A label matches a name whatever its case, spaces and punctuation. A new column gets a name that
Hudi can store, so `Order Date` becomes `order_date`.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from itertools import count
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.errors import did_you_mean
from hudi_flight_engine.spi import (
    IS_DELETED,
    META_COLUMNS,
    VALUE,
    Array,
    child_types,
    to_storable_name,
    with_child_fields,
)
from hudi_flight_tools.ingest.errors import LoadError, quote_value
from hudi_flight_tools.ingest.sources.files.input_files import Chunk, RawColumn

_CAMEL_CASE = re.compile(r"[a-z][A-Z]")


class ColumnNamer:
    """Names the columns of a load's chunks, alike in all its files, and applies `--rename`."""

    def __init__(
        self,
        table_columns: Collection[str],
        renames: Mapping[str, str],
        *,
        adds_unknown: bool,
        drops_unknown: bool,
        shared_folders: Collection[str],
    ) -> None:
        """`shared_folders` have one value in all the paths, and may just say where it lies."""
        self._table_columns, self._renames = table_columns, renames
        self._adds_unknown, self._drops_unknown = adds_unknown, drops_unknown
        self._shared_folders = shared_folders
        self._known, self._renamed = LabelMatcher(table_columns), LabelMatcher(renames)
        self._own_names: set[str] = set()
        """What the labels of the current chunk would be called with no match, in lower case."""
        self._names: dict[tuple[str, bool], str] = {}
        self.used_renames: set[str] = set()

    def name_columns(self, chunk: Chunk) -> dict[str, RawColumn]:
        """Return a chunk's columns by name, without those that are left out of the load."""
        named: dict[str, RawColumn] = {}
        is_header, taken = chunk.format == "csv", set[str]()
        self._own_names = {to_storable_name(column.label).lower() for column in chunk.columns}
        for number, column in enumerate(chunk.columns, 1):
            name = self._name_label(column.label, is_header)
            if not name and _is_blank(column.values):
                continue
            name = name or self._name_label(f"column_{number}", is_header)
            if name.lower() in taken:
                name = self._number_repeated_name(name, named, column, chunk)
            if self._admit(name, column.label, chunk):
                named[name] = column
                taken.add(name.lower())
        return named

    def name_folder_columns(self, chunk: Chunk, named: Collection[str]) -> dict[str, RawColumn]:
        """Return the columns that the file's path gives, except those that are `named` already."""
        found = {}
        for label, text in chunk.file.partition.items():
            name = self._name_label(label, is_header=False)
            if not name or name.lower() in map(str.lower, named):
                continue
            is_unknown = not (name in self._table_columns or self._adds_unknown)
            if is_unknown and label in self._shared_folders:
                folder = quote_value(f"{label}={text}")
                note = f"the table has no column for the folder {folder}, so it is left out"
                chunk.file.notes[f"name {name}"] = note
            elif self._admit(name, label, chunk):
                found[name] = RawColumn(label, pa.array([text], pa.string()), is_from_folder=True)
        return found

    def _name_label(self, label: str, is_header: bool) -> str:
        """Return the name for a label, or "" if nothing of the label can be stored."""
        key = label, is_header
        if key not in self._names:
            if renamed := self._renamed.find(label):
                self.used_renames.add(renamed)
                self._names[key] = self._renames[renamed]
            else:
                name = to_storable_name(label)
                if is_header and not _CAMEL_CASE.search(name):  # other capitals are for show
                    name = name.lower()
                self._names[key] = name and self._prefer_known_name(label, name)
        return self._names[key]

    def _prefer_known_name(self, label: str, own_name: str) -> str:
        """A loose match must not take the column of another label, as `ab` might that of `a_b`."""
        known = self._known.find(label)
        if known and known.lower() != own_name.lower():
            return own_name if known.lower() in self._own_names else known
        return known or own_name

    def _number_repeated_name(
        self, name: str, named: Collection[str], column: RawColumn, chunk: Chunk
    ) -> str:
        if chunk.format == "json":  # members have no order to tell them apart by
            raise LoadError(
                f"{chunk.locate(0)}: {quote_value(column.label)} and another member would both "
                f'be the column "{name}"; pass --rename for one of them'
            )
        is_header = chunk.format == "csv"
        taken = {*named, *(self._name_label(one.label, is_header) for one in chunk.columns)}
        return next(other for number in count(2) if (other := f"{name}_{number}") not in taken)

    def _admit(self, name: str, label: str, chunk: Chunk) -> bool:
        """Add a column to the load and return True, or leave it out, or refuse it."""
        notes, file = chunk.file.notes, chunk.file.name
        if name in META_COLUMNS:
            return False
        if name in self._table_columns:
            return True
        if name != IS_DELETED and not self._adds_unknown:
            if self._drops_unknown:
                notes[f"name {name}"] = f"{file}: column {quote_value(label or name)} is left out"
                return False
            raise LoadError(
                f"{file}: the table has no column {quote_value(label or name)}"
                f"{did_you_mean(name, self._table_columns) or '.'} Pass --rename OLD=NEW if it has "
                "another name there, --schema-strategy merge to add it, --drop-unknown-columns to "
                "leave it out, or --names if the file has no header"
            )
        self._known.add(name)
        if name.lower() != label.lower():
            notes[f"name {name}"] = f'{file}: column {quote_value(label)} is named "{name}"'
        return True


class LabelMatcher:
    """Finds which of some names a label spells."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names: set[str] = set()
        self._by_spelling: dict[tuple[int, str], list[str]] = defaultdict(list)
        for name in names:
            self.add(name)

    def add(self, name: str) -> None:
        if name not in self._names:
            self._names.add(name)
            for spelling in _list_spellings(name):
                self._by_spelling[spelling].append(name)

    def find(self, label: str) -> str | None:
        """Return the name that a label most closely spells, unless there is none or a tie."""
        if label in self._names:
            return label
        found = (self._by_spelling.get(spelling, ()) for spelling in _list_spellings(label))
        return next((names[0] for names in found if len(names) == 1), None)


def match_label(label: str, names: Collection[str]) -> str | None:
    """Match a single label, as `LabelMatcher` does."""
    return label if label in names else LabelMatcher(names).find(label)


def _list_spellings(label: str) -> list[tuple[int, str]]:
    """List the forms by which a label matches, the closest first, each with its rank."""
    forms = to_storable_name(label).lower(), fold_name(label)
    return [(rank, form) for rank, form in enumerate(forms) if form]


def fold_name(label: str) -> str:
    """Drop case, spaces and punctuation, so that all the spellings of a name are equal."""
    return to_storable_name(label).lower().replace("_", "")


def rename_struct_fields(kind: pa.DataType, stored: pa.DataType) -> pa.DataType:
    """Give nested fields storable names: those of the `stored` type, where they match."""
    known = dict(child_types(stored))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        item = rename_struct_fields(kind.value_type, next(iter(known.values()), pa.null()))
        make_list: Any = pa.list_ if pa.types.is_list(kind) else pa.large_list
        renamed: pa.DataType = make_list(kind.value_field.with_type(item))
        return renamed
    if isinstance(kind, pa.MapType):
        item = rename_struct_fields(kind.item_type, known.get(VALUE, pa.null()))
        return with_child_fields(kind, [kind.key_field, kind.item_field.with_type(item)])
    if not isinstance(kind, pa.StructType) or pa.types.is_map(stored):
        return kind
    fields, names = [], LabelMatcher(known)
    for field in kind:
        name = names.find(field.name) or to_storable_name(field.name)
        child = rename_struct_fields(field.type, known.get(name, pa.null()))
        fields.append(field.with_name(name).with_type(child))
    return pa.struct(fields)


def _is_blank(values: Array) -> bool:
    if values.type == pa.string():
        return not pc.ascii_is_space(values).false_count
    return values.null_count == len(values)
