"""Maps a file's column labels to column names."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.errors import did_you_mean
from hudi_flight_engine.spi import IS_DELETED, META_COLUMNS, Array, child_types
from hudi_flight_tools.ingest.errors import LoadError, shown
from hudi_flight_tools.ingest.sources.files.input_files import Cells, Chunk

_VALID = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_CAMEL_CASE = re.compile(r"[a-z][A-Z]")
_SPELLED = str.maketrans(
    {"ß": "ss", "æ": "ae", "œ": "oe", "ø": "o", "ł": "l", "đ": "d", "þ": "th", "%": " pct "}
)


def storable(label: str) -> str:
    """A valid name as it is, and `Order Date` as `order_date`. Empty if nothing is left."""
    if _VALID.fullmatch(label):
        return label
    letters = unicodedata.normalize("NFKD", label).lower().translate(_SPELLED)
    words = re.findall(r"[^\W_]+", re.sub(r"[\u0300-\u036f]", "", letters))
    name = re.sub(r"[^\x00-\x7f]", lambda letter: f"u{ord(letter[0]):04x}", "_".join(words))
    return f"_{name}" if name[:1].isdigit() else name


def from_header(label: str) -> str:
    """Capitals in a header are for show, except in camelCase."""
    name = storable(label)
    return name if _CAMEL_CASE.search(name) else name.lower()


def folded(label: str) -> str:
    """The same for all spellings of a name."""
    return storable(label).lower().replace("_", "")


def match(label: str, names: Iterable[str]) -> str | None:
    """The one name that the label most closely spells."""
    names = list(names)
    if label in names:
        return label
    for fold in (lambda name: storable(name).lower(), folded):
        wanted = fold(label)
        found = [name for name in names if fold(name) == wanted]
        if wanted and len(found) == 1:
            return found[0]
    return None


def with_storable_fields(kind: pa.DataType, stored: pa.DataType) -> pa.DataType:
    """Renames the fields of structs, after those of `stored` where they match."""
    known = dict(child_types(stored))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        item = with_storable_fields(kind.value_type, next(iter(known.values()), pa.null()))
        make: Any = pa.list_ if pa.types.is_list(kind) else pa.large_list
        renamed: pa.DataType = make(kind.value_field.with_type(item))
        return renamed
    if not isinstance(kind, pa.StructType) or pa.types.is_map(stored):
        return kind
    fields = []
    for field in kind:
        name = match(field.name, known) or storable(field.name)
        child = with_storable_fields(field.type, known.get(name, pa.null()))
        fields.append(field.with_name(name).with_type(child))
    return pa.struct(fields)


@dataclass
class Headings:
    table: Mapping[str, pa.DataType]
    """Empty for a new table."""
    renames: Mapping[str, str]
    takes_new: bool
    drops_new: bool
    shared_folders: Collection[str]
    """Columns with one value in all the paths. They may only say where the input lies."""
    added: list[str] = field(default_factory=list)
    used_renames: set[str] = field(default_factory=set)
    _names: dict[tuple[str, bool], str] = field(default_factory=dict)

    def name(self, chunk: Chunk) -> dict[str, Cells]:
        named: dict[str, Cells] = {}
        for number, cells in enumerate(chunk.columns, 1):
            name = self._name_of(cells.label, chunk)
            if not name and _is_empty(cells.values):
                continue
            name = name or self._name_of(f"column_{number}", chunk)
            if name.lower() in map(str.lower, named):
                name = self._repeated(name, named, cells, chunk)
            if self._admits(name, cells.label, chunk):
                named[name] = cells
        return named

    def of_folders(self, chunk: Chunk, named: Mapping[str, Cells]) -> dict[str, Cells]:
        """The columns that the file's path gives, and that the file itself lacks."""
        source, found = chunk.source, {}
        for label, text in source.partition.items():
            name = self._name_of(label, replace(chunk, format="parquet"))
            if not name or name.lower() in map(str.lower, named):
                continue
            if label in self.shared_folders and not (name in self.table or self.takes_new):
                text = f"the table has no column for the folder {shown(f'{label}={text}')}"
                source.notes[f"name {name}"] = f"{text}, so it is left out"
            elif self._admits(name, label, chunk):
                found[name] = Cells(label, pa.array([text], pa.string()), is_folder=True)
        return found

    def _name_of(self, label: str, chunk: Chunk) -> str:
        key = label, chunk.format == "csv"
        if key not in self._names:
            if renamed := match(label, self.renames):
                self.used_renames.add(renamed)
                self._names[key] = self.renames[renamed]
            else:
                own = from_header(label) if chunk.format == "csv" else storable(label)
                self._names[key] = own and self._known_as(label, own, chunk)
        return self._names[key]

    def _known_as(self, label: str, own: str, chunk: Chunk) -> str:
        """A loose match must not take the column of another label, as `ab` might of `a_b`."""
        found = match(label, [*self.table, *self.added])
        if found and found.lower() != own.lower():
            rivals = (storable(cells.label).lower() for cells in chunk.columns)
            return own if found.lower() in rivals else found
        return found or own

    def _repeated(self, name: str, named: Mapping[str, Cells], cells: Cells, chunk: Chunk) -> str:
        if chunk.format == "json":  # members have no order to tell them apart by
            raise LoadError(
                f"{chunk.place(0)}: {shown(cells.label)} and another member would both "
                f'be the column "{name}"; pass --rename for one of them'
            )
        taken = {*named, *(self._name_of(each.label, chunk) for each in chunk.columns)}
        return next(other for number in count(2) if (other := f"{name}_{number}") not in taken)

    def _admits(self, name: str, label: str, chunk: Chunk) -> bool:
        notes, file = chunk.source.notes, chunk.source.name
        if name in META_COLUMNS:
            return False
        if name not in self.table and name != IS_DELETED and not self.takes_new:
            if self.drops_new:
                notes[f"name {name}"] = f"{file}: column {shown(label or name)} is left out"
                return False
            raise LoadError(
                f"{file}: the table has no column {shown(label or name)}"
                f"{did_you_mean(name, self.table) or '.'} Pass --rename OLD=NEW if it has another "
                "name there, --schema-strategy merge to add it, --drop-unknown-columns to leave it "
                "out, or --names if the file has no header"
            )
        if name not in self.table and name not in self.added:
            self.added.append(name)
        if name.lower() != label.lower() and name not in self.table:
            notes[f"name {name}"] = f'{file}: column {shown(label)} is named "{name}"'
        return True


def _is_empty(values: Array) -> bool:
    if values.type == pa.string():
        return not pc.ascii_is_space(values).false_count
    return values.null_count == len(values)
