"""One index of the metadata table: which of its blocks count, and the records in them."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from itertools import chain, groupby
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.arrays import AnyArray, dictionary_encode, group_positions, take
from hudi_flight_engine.errors import CorruptError
from hudi_flight_engine.format.avro_fields import Fields, decode_fields
from hudi_flight_engine.format.file_names import LogName
from hudi_flight_engine.format.hfile.reader import HFileCells
from hudi_flight_engine.metadata.folder import full_path
from hudi_flight_engine.metadata.keys import group_numbers
from hudi_flight_engine.metadata.lookup.groups import Group, file_groups
from hudi_flight_engine.metadata.lookup.runs import (
    Contents,
    Damage,
    Removal,
    Rollback,
    Run,
    read_contents,
)
from hudi_flight_engine.metadata.view import View
from hudi_flight_engine.runtime.threads import concurrent_map
from hudi_flight_engine.timeline.file_system_view import AnyFile
from hudi_flight_engine.timeline.instants import ActiveTimeline

KEY = "key"

Keep = Callable[[Hashable, Callable[[], Contents]], Contents]
"""A cache."""
Shape = Callable[[Fields, int], pa.Table]
"""Makes the columns of so many records from their decoded fields."""

_CHECKED_KEYS = 16


class IndexPartition:
    """Records come as tables with their `KEY`. Damage raises `CorruptError`.

    `with_keys` and `under` give every version that the files hold, oldest first for each key,
    and pay no heed to removals.
    """

    def __init__(
        self, view: View, data: ActiveTimeline, name: str, keep: Keep = lambda _, load: load()
    ) -> None:
        self.view = view
        self.name = name
        self.groups = file_groups(view, name)
        self._data = data
        self._keep = keep

    def counts(self, instant: str) -> bool:
        """The metadata table commits first, so an instant counts once the data table follows."""
        return instant in self.view.timeline.commits and instant not in self._data.pending

    def parts(self, groups: Sequence[Group]) -> list[list[Run | Removal]]:
        """What counts in each of these groups, oldest first."""
        files = [file for group in groups for file in group.files if self._may_count(group, file)]
        contents = dict(
            zip(files, concurrent_map(self.view.folder, self._contents, files), strict=True)
        )
        return [
            self._counted(
                group, [(file, contents[file]) for file in group.files if file in contents]
            )
            for group in groups
        ]

    def with_keys(self, keys: AnyArray, shape: Shape) -> pa.Table:
        wanted = pc.unique(keys.cast(pa.large_binary()))
        numbers = group_numbers(wanted, len(self.groups))
        shares: dict[int, Any] = {
            number: wanted.take(at) for number, at in group_positions(numbers)
        }
        listed = {number: share.to_pylist() for number, share in shares.items()}

        def pick(number: int, run: Run) -> Iterator[HFileCells]:
            for cells in run.batches(run.index.blocks_with(listed[number])):
                self._check_placed(number, cells)
                yield _chosen(cells, pc.is_in(cells.keys, shares[number]))

        return self._gather(list(shares), pick, shape)

    def under(self, prefixes: Sequence[str], shape: Shape) -> pa.Table:
        """The prefixes are all of one length."""
        encoded = [prefix.encode() for prefix in prefixes]
        wanted = pa.array(encoded, pa.large_binary())

        def pick(_: int, run: Run) -> Iterator[HFileCells]:
            for cells in run.batches(run.index.blocks_under(encoded)):
                starts = pc.binary_slice(cells.keys, 0, len(encoded[0]))
                yield _chosen(cells, pc.is_in(starts, wanted))

        return self._gather(range(len(self.groups)), pick, shape)

    def merged(self, group: Group, shape: Shape) -> pa.Table:
        """The newest version of each key in a group, unless it was removed since."""
        tables, keys, is_record = [self._shaped([], "", shape)], [], [np.zeros(0, np.bool_)]
        for part in self.parts([group])[0]:
            if isinstance(part, Run):
                tables.append(self._shaped(list(part.batches()), part.schema, shape))
            keys.append(tables[-1][KEY].combine_chunks() if isinstance(part, Run) else part.keys())
            is_record.append(np.full(len(keys[-1]), isinstance(part, Run)))
        codes, distinct = dictionary_encode(pa.chunked_array(keys, pa.large_binary()))
        newest = np.zeros(len(distinct), np.int64)
        np.maximum.at(newest, codes, np.arange(len(codes)))
        stands = np.zeros(len(codes), np.bool_)
        stands[newest] = True
        return take(pa.concat_tables(tables), np.flatnonzero(stands[np.concatenate(is_record)]))

    def _gather(
        self, numbers: Sequence[int], pick: Callable[[int, Run], Iterator[HFileCells]], shape: Shape
    ) -> pa.Table:
        parts = zip(numbers, self.parts([self.groups[number] for number in numbers]), strict=True)
        runs = [(number, one) for number, some in parts for one in some if isinstance(one, Run)]
        picked = concurrent_map(self.view.folder, lambda task: list(pick(*task)), runs)
        tables = [self._shaped([], "", shape)]
        for schema, alike in groupby(zip(runs, picked, strict=True), lambda one: one[0][1].schema):
            cells = list(chain.from_iterable(some for _, some in alike))
            tables.append(self._shaped(cells, schema, shape))
        return pa.concat_tables(tables)

    def _shaped(self, cells: list[HFileCells], schema: str, shape: Shape) -> pa.Table:
        nothing = pa.array([], pa.large_binary())
        keys = pa.concat_arrays([nothing, *(one.keys for one in cells)])
        values = pa.concat_arrays([nothing, *(one.values for one in cells)])
        try:
            return shape(decode_fields(values, schema), len(keys)).append_column(KEY, keys)
        except ValueError as error:
            raise CorruptError(f"{full_path(self.name)} holds a damaged record") from error

    def _check_placed(self, number: int, cells: HFileCells) -> None:
        """Had the last file group been lost, every key would be sought in the wrong one."""
        if (group_numbers(cells.keys[:_CHECKED_KEYS], len(self.groups)) != number).any():
            raise CorruptError(f"{full_path(self.name)} holds keys in the wrong file group")

    def _may_count(self, group: Group, file: AnyFile) -> bool:
        writer = self._writer_of(group, file)
        return not writer or self.counts(writer)

    def _writer_of(self, group: Group, file: AnyFile) -> str:
        """Empty for a base file, and for a log that is named after one."""
        is_own = self.view.config.version > 6 and file.name.instant != group.base_instant
        return file.name.instant if is_own and isinstance(file.name, LogName) else ""

    def _contents(self, file: AnyFile) -> Contents:
        # An instant that is taken back and done again may use a name twice.
        key = "index file", file.path, file.size, self.view.joins_at(file.name.instant)
        return self._keep(key, partial(read_contents, self.view.folder, file))

    def _counted(self, group: Group, files: list[tuple[AnyFile, Contents]]) -> list[Run | Removal]:
        counted: list[Run | Removal | Damage] = []
        for file, contents in files:
            all_count = file is group.base or bool(self._writer_of(group, file))
            for part in contents.parts:
                if isinstance(part, Rollback):
                    counted = [one for one in counted if one.instant != part.instant]
                elif all_count or not part.instant or self.counts(part.instant):
                    counted.append(part)
        for one in counted:
            if isinstance(one, Damage):
                raise CorruptError(one.message)
        return [one for one in counted if not isinstance(one, Damage)]


def _chosen(cells: HFileCells, wanted: Any) -> HFileCells:
    return HFileCells(cells.keys.filter(wanted), cells.values.filter(wanted))
