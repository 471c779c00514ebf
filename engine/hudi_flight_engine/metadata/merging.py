"""Merging a file group of an index into a new base file, in bounded memory.

The blocks of the old one that no log touches are copied as they are, so a few new keys cost
little more than the copying.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from hudi_flight_engine.arrow.arrays import Indices
from hudi_flight_engine.format.hfile.writer import MOVABLE_BLOCKS, HFileWriter
from hudi_flight_engine.metadata.index_files import add_entries, write_base
from hudi_flight_engine.metadata.lookup.groups import Group
from hudi_flight_engine.metadata.lookup.partition import IndexPartition
from hudi_flight_engine.metadata.lookup.runs import Removal, Run
from hudi_flight_engine.metadata.standing import Parts, standing, widest_schema
from hudi_flight_engine.metadata.values import layout_of
from hudi_flight_engine.metadata.view import View
from hudi_flight_engine.runtime.sorting import count_keys_before
from hudi_flight_engine.timeline.commit_metadata import WriteStat
from hudi_flight_engine.timeline.instants import ActiveTimeline
from hudi_flight_engine.timeline.plans import CompactionOperation

_FEW_CHANGES = 20_000
_COPIED_AT_ONCE = 256


class Compacted(NamedTuple):
    step: CompactionOperation
    stat: WriteStat


@dataclass(frozen=True)
class Merge:
    index: IndexPartition
    group: Group
    """With only the logs to merge."""
    time: str

    @property
    def size(self) -> int:
        return sum(file.size for file in self.group.files)

    def run(self) -> Compacted:
        index, group = self.index, self.group
        (parts,) = index.parts([group])
        schema = widest_schema(parts, index.view.schema)
        place = index.name, group.file_id
        stat = write_base(
            index.view.folder, place, self.time, schema, lambda to: self._fill(parts, schema, to)
        )
        step = CompactionOperation(
            *place,
            group.files[0].name.instant,
            str(group.base.name) if group.base else None,
            tuple(str(log.name) for log in group.logs),
            sum(log.size for log in group.logs),
        )
        return Compacted(step, replace(stat, previous=step.base_instant))

    def _fill(self, parts: Parts, schema: str, writer: HFileWriter) -> None:
        base = parts[0] if self.group.base else None
        touched = _touched_blocks(base, parts[1:], schema) if isinstance(base, Run) else None
        if touched is None or not isinstance(base, Run):
            add_entries(standing(self.index.name, parts, schema), writer)
            return
        untouched = deque(_stretches(np.setdiff1d(np.arange(len(base.index.blocks)), touched)))
        for entries in standing(self.index.name, parts, schema, {0: touched}):
            rest = entries
            while untouched:
                cut = count_keys_before(rest, base.index.first_keys[untouched[0][0]])
                if cut == rest.num_rows:
                    break
                add_entries([rest.slice(0, cut)], writer)
                _copy(base, untouched.popleft(), writer)
                rest = rest.slice(cut)
            add_entries([rest], writer)
        decoded = sum(len(cells.keys) for cells in base.batches(touched))
        writer.num_entries += base.index.num_entries - decoded


def plan_merges(view: View, data: ActiveTimeline, indexes: Iterable[str], time: str) -> list[Merge]:
    """One for each file group that has logs from before the time, even if none of them counts."""
    merges = []
    for index in (IndexPartition(view, data, name) for name in indexes):
        for group in index.groups:
            logs = tuple(log for log in group.logs if view.joins_at(log.name.instant) < time)
            if logs:
                merges.append(Merge(index, replace(group, logs=logs), time))
    return merges


def _touched_blocks(base: Run, logs: Parts, schema: str) -> list[int] | None:
    """None for all. The writer learns the first and last key from entries, so those count too."""
    index = base.index
    if MOVABLE_BLOCKS not in index.info or layout_of(base.schema) != layout_of(schema):
        return None
    if not index.blocks:
        return None
    ends = {0, len(index.blocks) - 1}
    touched, room = set(ends), _FEW_CHANGES
    for part in logs:
        batches: Any = (
            [part.keys()] if isinstance(part, Removal) else (c.keys for c in part.batches())
        )
        for keys in batches:
            if (room := room - len(keys)) < 0:
                return None
            blocks = index.blocks_with(keys.to_pylist())
            if isinstance(part, Removal) and not ends.isdisjoint(blocks):
                return None  # that block might be left with no entry
            touched.update(blocks)
    return sorted(touched)


def _stretches(numbers: Indices) -> Iterator[list[int]]:
    for stretch in np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1):
        if len(stretch):
            yield stretch.tolist()


def _copy(base: Run, numbers: Sequence[int], writer: HFileWriter) -> None:
    for start in range(0, len(numbers), _COPIED_AT_ONCE):
        some = numbers[start : start + _COPIED_AT_ONCE]
        for number, block in zip(some, base.stored(some), strict=True):
            writer.copy(base.index.blocks[number].first_key, block)
