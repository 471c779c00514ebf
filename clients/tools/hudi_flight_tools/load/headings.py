"""Which column of the load each column of a file is."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from itertools import count

import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.errors import did_you_mean
from hudi_flight_engine.schema.meta import IS_DELETED, META_COLUMNS
from hudi_flight_engine.schema.nested import Array
from hudi_flight_tools.load.chunks import Cells, Chunk
from hudi_flight_tools.load.errors import LoadError, shown
from hudi_flight_tools.load.names import from_header, match, storable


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
