"""Which rows are the changes of a window, judged by their identities."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrays import Mask, filtered, group_by, take, to_mask
from hudi_flight_engine.cdc.grown import GrownSlice, Growth, look_up
from hudi_flight_engine.cdc.matching import (
    IDENTITY,
    ROW_BYTES,
    Matching,
    shares_by_key,
    versions_of,
    worth_matching,
)
from hudi_flight_engine.cdc.plan import CHANGE, ChangesPlan
from hudi_flight_engine.cdc.sides import Group, by_scope, has_changed
from hudi_flight_engine.cdc.sources import DECODED_GROWTH, Source, WholeSlice, read_all
from hudi_flight_engine.cdc.spelling import spelled
from hudi_flight_engine.memory.rowset import RowSet
from hudi_flight_engine.memory.scratch import ScratchFile
from hudi_flight_engine.read.versions import KEY, Contest
from hudi_flight_engine.runtime import Runtime
from hudi_flight_engine.schema.meta import RECORD_KEY

_PLACE, _VALUES = "place", "values"

_Grown = dict[Group, tuple[GrownSlice, GrownSlice]]
"""Before and after."""


class Change(IntEnum):
    INSERT = 0
    UPDATE = 1
    DELETE = 2


@dataclass(frozen=True)
class Selection:
    source: Source
    is_past: bool
    wanted: RowSet | None
    """The identities of the rows to send, each with its change. None is all, as inserts."""


class Comparer:
    def __init__(self, plan: ChangesPlan, runtime: Runtime) -> None:
        self._plan, self._then, self._now = plan, plan.then, plan.now
        self._runtime = runtime
        self._step = runtime.memory.step
        self._config = plan.now.reader.config
        self._file: ScratchFile | None = None
        self._held = 0

    def selections(self) -> Iterator[Selection]:
        storage = self._now.reader.snapshot.state.storage
        surveys = self._runtime.map(self._survey, self._plan.groups, storage)
        changed = dict(filter(None, surveys))
        present = by_scope(self._config, self._now.slices)
        for scope, groups in by_scope(self._config, changed).items():
            if not self._then.among(groups):
                yield from (Selection(one, False, None) for one in self._whole(groups)[1])
                continue
            growths = self._grown_slices(changed[group] for group in groups)
            selections = self._compare(groups, growths)
            if self._plan.may_split_keys:
                unread = {*present[scope]}.difference(groups).union(growths)
                if twins := self._groups_with_twins(selections, unread, growths):
                    selections = self._compare(sorted({*groups, *twins}), {})
            yield from selections

    def _survey(self, group: Group) -> tuple[Group, Growth | None] | None:
        """None if the group is as it was."""
        if not has_changed(self._then, self._now, group):
            return None
        return group, Growth.of(self._then, self._now, group)

    def _grown_slices(self, growths: Iterable[Growth | None]) -> _Grown:
        found = {}
        for growth in filter(None, growths):
            if live := growth.live_rows(self._runtime):
                grown = partial(GrownSlice, growth, predicate=self._plan.read.predicate)
                before, after = map(self._kept, live)
                found[growth.file_slice.group] = grown(before), grown(after)
        return found

    def _whole(self, groups: Sequence[Group]) -> tuple[list[Source], list[Source]]:
        past, present = (
            [WholeSlice(side.reader, one, self._plan.read.predicate) for one in side.among(groups)]
            for side in (self._then, self._now)
        )
        return [*past], [*present]

    def _compare(self, groups: list[Group], growths: _Grown) -> list[Selection]:
        whole = [group for group in groups if group not in growths]
        past, present = self._whole(whole)
        past += [before for before, _ in growths.values()]
        sources = [*past, *present, *(after for _, after in growths.values())]
        by_value = self._blends(whole)

        def total_bytes() -> int:
            values = DECODED_GROWTH * sum(one.file_slice.size for one in sources) if by_value else 0
            return ROW_BYTES * sum(one.count() for one in sources) + values

        wanted: dict[int, RowSet] = defaultdict(RowSet)
        tasks = [(one, partial(self._entries, n, one, by_value)) for n, one in enumerate(sources)]
        with closing(read_all(self._runtime, self._now.reader, tasks)) as entries:
            for share in shares_by_key(entries, total_bytes, self._step):
                is_past = np.asarray(share[_PLACE]) < len(past)
                rows = share if by_value else filtered(share, worth_matching(share, is_past))
                places = np.asarray(rows[_PLACE])
                sent, changes = _judge(rows, places < len(past))
                identities = rows.select(IDENTITY.names).append_column(CHANGE, pa.array(changes))
                positions = np.flatnonzero(sent)
                for place, members in group_by(places[positions]):
                    wanted[place] += self._kept(take(identities, positions[members]))
        return [Selection(sources[n], n < len(past), wanted[n]) for n in sorted(wanted)]

    def _blends(self, groups: list[Group]) -> bool:
        """Merged column by column, a late row changes values and leaves the identity alone."""
        sides = self._then, self._now
        blocks = (side.reader.blocks(one) for side in sides for one in side.among(groups))
        is_partial = (block.is_partial for block in chain.from_iterable(blocks))
        return bool(self._config.merging.fill) or any(is_partial)

    def _entries(self, place: int, source: Source, by_value: bool) -> list[Iterator[pa.Table]]:
        own = self._now.reader.schema.arrow.names
        has_values = by_value and isinstance(source, WholeSlice)

        def entries(rows: pa.Table) -> pa.Table:
            found = rows.select(IDENTITY.names)
            if by_value:
                values = rows.select(own) if has_values else found
                found = found.append_column(_VALUES, spelled(values))
            return found.append_column(_PLACE, pa.array(np.full(len(rows), place, np.int32)))

        pieces = source.pieces([*IDENTITY.names, *(own if has_values else ())])
        return [map(entries, piece) for piece in pieces]

    def _groups_with_twins(
        self,
        selections: list[Selection],
        unread: Iterable[Group],
        growths: _Grown,
    ) -> set[Group]:
        """Those with a row that was not compared, though its key is updated or deleted."""
        twins: set[Group] = set()
        slices = self._now.among(sorted(unread))
        sent = RowSet.joined(one.wanted for one in selections if one.wanted)
        for share in sent.split(self._step // DECODED_GROWTH + 1) if slices else ():
            rows = pa.concat_tables(share)
            keys = pc.unique(filtered(rows, np.asarray(rows[CHANGE]) != Change.INSERT)[RECORD_KEY])
            found = look_up(self._now.reader, self._runtime, keys, *slices)
            pairs, codes = np.unique(found.places * len(keys) + found.rows, return_inverse=True)
            live = np.flatnonzero(Contest.of(found.versions, codes, len(pairs)).live)
            for place, members in group_by(found.places[live]):
                group, held = found.slices[place].group, keys.take(found.rows[live[members]])
                seen = growths[group][0].growth.new_versions()[KEY] if group in growths else None
                if seen is None or not to_mask(pc.is_in(held, value_set=seen)).all():
                    twins.add(group)
        return twins

    def _kept(self, rows: pa.Table) -> RowSet:
        """In memory while there are few."""
        self._held += rows.nbytes
        if self._held <= self._step // 4:
            return RowSet.of(rows)
        self._file = self._file or ScratchFile()
        return self._file.spill(RowSet.of(rows))


def _judge(rows: pa.Table, is_past: Mask) -> tuple[Mask, Any]:
    """Which rows are sent, and the number of each one's change.

    A key that lost a row is sent whole, so that a change never has to say which duplicate it means.
    """
    versions = versions_of(rows)
    if _VALUES in rows.column_names:
        kind = rows[_VALUES].type
        parts: Any = rows[_VALUES], versions.cast(kind), pa.scalar(b"", kind)
        versions = pc.binary_join_element_wise(*parts)
    matching = Matching(rows, is_past, versions)
    has_lost = matching.per_row(matching.differs & is_past) > 0
    is_update = has_lost & (matching.per_row(is_past) == 1) & (matching.per_row(~is_past) == 1)
    sent = np.where(is_past, has_lost & ~is_update, has_lost | matching.differs)
    changes = np.select([is_past, is_update], [Change.DELETE, Change.UPDATE], Change.INSERT)
    return sent, changes.astype(np.int8)
