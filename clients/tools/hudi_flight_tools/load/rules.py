"""What the table asks of the rows, checked where the file and line are still known."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from hudi_flight_engine.arrow.arrays import to_mask
from hudi_flight_engine.schema.meta import IS_DELETED
from hudi_flight_engine.schema.nested import Array
from hudi_flight_tools.load.chunks import Cells, Chunk
from hudi_flight_tools.load.errors import LoadError, first_true
from hudi_flight_tools.load.names import match


@dataclass(frozen=True)
class Rules:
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
