"""From a request for changes to the two snapshots, and the file groups that may differ."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial
from itertools import accumulate, chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.arrays import (
    Indices,
    Mask,
    filter_rows,
    group_positions,
    take,
    to_mask,
)
from hudi_flight_engine.cdc.matching import (
    IDENTITY,
    ROW_BYTES,
    FileGroupId,
    RowMatcher,
    SnapshotSlices,
    group_by_key_scope,
    has_changed,
    join_identities,
    partition_by_key,
    serialize_rows,
    worth_matching,
)
from hudi_flight_engine.cdc.row_sources import (
    DECODED_GROWTH,
    GrownSlice,
    Growth,
    Source,
    Task,
    WholeSlice,
    look_up,
    read_all,
)
from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.read.file_group_reader import check_mergeable
from hudi_flight_engine.read.merger import KEY, RecordMerger
from hudi_flight_engine.read.plan import (
    ReadRequest,
    ScanPlan,
    list_matching_slices,
    pin_whole,
    plan_read,
    plan_scan,
)
from hudi_flight_engine.read.reader import SnapshotReader
from hudi_flight_engine.read.scan import Scan
from hudi_flight_engine.runtime.runtime import Runtime
from hudi_flight_engine.runtime.spill import RowSet, SpillFile
from hudi_flight_engine.schema.columns import RECORD_KEY
from hudi_flight_engine.timeline.commit_metadata import CommitMetadata
from hudi_flight_engine.timeline.instants import RESTORE, InstantState
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.timeline.state import TableState
from hudi_flight_engine.timeline.times import BEGINNING

CHANGE_COLUMN = "_change"


@dataclass(frozen=True)
class ChangesPlan:
    read: ScanPlan
    """Of the snapshot at the window's end."""
    then: SnapshotSlices
    now: SnapshotSlices
    groups: list[FileGroupId]
    """Those that the window may have changed."""
    may_split_keys: bool
    """Whether a row may have changed while a duplicate of its key, elsewhere, stayed."""


def plan_changes(state: TableState, request: ReadRequest, runtime: Runtime) -> ChangesPlan:
    read = _plan_end(state, request, runtime)
    now = SnapshotSlices.from_slices(read.reader, read.slices)
    if read.window is None or read.window.start == BEGINNING:
        return ChangesPlan(read, SnapshotSlices(read.reader, {}), now, sorted(now.slices), False)

    start, present = read.window.start, read.reader.snapshot
    instant_range = present.instant_range
    past = Snapshot(state, replace(instant_range, completed=min(start, instant_range.completed)))
    _check_not_undone(past, start)
    reader = SnapshotReader(past, runtime.memory, read.reader.schema)
    commits, partitions = read.window.commits(present), read.window.partitions(present)
    by_key = commits is not None and _all_by_key(commits, state.config.global_keys)
    if state.config.global_keys and not by_key:  # a duplicate may be in any partition
        now, partitions = (
            SnapshotSlices.from_slices(
                read.reader, list_matching_slices(read.reader, read.predicate)
            ),
            None,
        )
    then = SnapshotSlices.from_slices(
        reader, list_matching_slices(reader, read.predicate, partitions=partitions)
    )

    groups = then.slices.keys() | now.slices.keys()
    if commits is not None:
        groups &= {group for one in commits for group in one.groups}
        if all(one.is_service for one in commits) and not state.config.merging.fill:
            groups = {group for group in groups if _may_revive(now, group)}
    past.check_retained(then.select(groups))
    if any(one.logs for one in then.select(groups)):
        check_mergeable(reader)
    return ChangesPlan(read, then, now, sorted(groups), bool(state.config.key) and not by_key)


def _plan_end(state: TableState, request: ReadRequest, runtime: Runtime) -> ScanPlan:
    columns = request.columns
    if columns and not isinstance(columns, str):
        columns = [name for name in columns if name != CHANGE_COLUMN]
    read = plan_read(state, replace(request, columns=columns), runtime)
    if CHANGE_COLUMN in read.columns:
        raise InvalidRequestError(
            f'the table has a column "{CHANGE_COLUMN}" of its own; give columns, and leave it out'
        )
    if read.predicate and read.predicate.reads_clock:
        raise InvalidRequestError(
            "a filter on changes cannot use the current time, since rows would then leave it "
            "with no commit; give a fixed time"
        )
    return read


def _check_not_undone(past: Snapshot, start: str) -> None:
    """Spark's restore deletes commits, and with them all trace of the rows that they wrote."""
    history = past.state.history
    for restore in history.timeline.of_action(RESTORE):
        if restore.requested > start and restore.state is InstantState.COMPLETED:
            undone = history.record(restore).get("instantsToRollback") or ()
            if any(time <= start for time in undone):
                raise past.expired()


def _may_revive(now: SnapshotSlices, group: FileGroupId) -> bool:
    """Compaction forgets deletes, so a late row in a later log may come to light.

    Our own writes log no late rows.
    """
    history = now.reader.snapshot.state.history
    logs = (log for one in now.select([group]) for log in one.logs)
    writers = (history.find_commit(time) for log in logs for time in log.writers or ("",))
    return not all(writer and history.commit(writer).is_ours for writer in writers)


def _all_by_key(commits: Sequence[CommitMetadata], global_keys: bool) -> bool:
    # With table-wide keys, an overwrite ends the rows of a key in some partitions only.
    writes = (one for one in commits if not one.is_service)
    return all(one.is_by_key and not (global_keys and one.replaced) for one in writes)


_PLACE, _VALUES = "place", "values"

_Grown = dict[FileGroupId, tuple[GrownSlice, GrownSlice]]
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
        self._step = runtime.memory.step_bytes
        self._config = plan.now.reader.config
        self._file: SpillFile | None = None
        self._held = 0

    def selections(self) -> Iterator[Selection]:
        storage = self._now.reader.snapshot.state.storage
        surveys = self._runtime.map(self._survey, self._plan.groups, storage)
        changed = dict(filter(None, surveys))
        present = group_by_key_scope(self._config, self._now.slices)
        for scope, groups in group_by_key_scope(self._config, changed).items():
            if not self._then.select(groups):
                yield from (Selection(one, False, None) for one in self._whole(groups)[1])
                continue
            growths = self._grown_slices(changed[group] for group in groups)
            selections = self._compare(groups, growths)
            if self._plan.may_split_keys:
                unread = {*present[scope]}.difference(groups).union(growths)
                if twins := self._groups_with_twins(selections, unread, growths):
                    selections = self._compare(sorted({*groups, *twins}), {})
            yield from selections

    def _survey(self, group: FileGroupId) -> tuple[FileGroupId, Growth | None] | None:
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

    def _whole(self, groups: Sequence[FileGroupId]) -> tuple[list[Source], list[Source]]:
        past, present = (
            [WholeSlice(side.reader, one, self._plan.read.predicate) for one in side.select(groups)]
            for side in (self._then, self._now)
        )
        return [*past], [*present]

    def _compare(self, groups: list[FileGroupId], growths: _Grown) -> list[Selection]:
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
            for share in partition_by_key(entries, total_bytes, self._step):
                is_past = np.asarray(share[_PLACE]) < len(past)
                rows = share if by_value else filter_rows(share, worth_matching(share, is_past))
                places = np.asarray(rows[_PLACE])
                sent, changes = _judge(rows, places < len(past))
                identities = rows.select(IDENTITY.names).append_column(
                    CHANGE_COLUMN, pa.array(changes)
                )
                positions = np.flatnonzero(sent)
                for place, members in group_positions(places[positions]):
                    wanted[place] += self._kept(take(identities, positions[members]))
        return [Selection(sources[n], n < len(past), wanted[n]) for n in sorted(wanted)]

    def _blends(self, groups: list[FileGroupId]) -> bool:
        """Merged column by column, a late row changes values and leaves the identity alone."""
        sides = self._then, self._now
        blocks = (side.reader.log_blocks(one) for side in sides for one in side.select(groups))
        is_partial = (block.is_partial for block in chain.from_iterable(blocks))
        return bool(self._config.merging.fill) or any(is_partial)

    def _entries(self, place: int, source: Source, by_value: bool) -> list[Iterator[pa.Table]]:
        own = self._now.reader.schema.arrow.names
        has_values = by_value and isinstance(source, WholeSlice)

        def entries(rows: pa.Table) -> pa.Table:
            found = rows.select(IDENTITY.names)
            if by_value:
                values = rows.select(own) if has_values else found
                found = found.append_column(_VALUES, serialize_rows(values))
            return found.append_column(_PLACE, pa.array(np.full(len(rows), place, np.int32)))

        pieces = source.pieces([*IDENTITY.names, *(own if has_values else ())])
        return [map(entries, piece) for piece in pieces]

    def _groups_with_twins(
        self,
        selections: list[Selection],
        unread: Iterable[FileGroupId],
        growths: _Grown,
    ) -> set[FileGroupId]:
        """Those with a row that was not compared, though its key is updated or deleted."""
        twins: set[FileGroupId] = set()
        slices = self._now.select(sorted(unread))
        sent = RowSet.concat(one.wanted for one in selections if one.wanted)
        for share in sent.split(self._step // DECODED_GROWTH + 1) if slices else ():
            rows = pa.concat_tables(share)
            keys = pc.unique(
                filter_rows(rows, np.asarray(rows[CHANGE_COLUMN]) != Change.INSERT)[RECORD_KEY]
            )
            found = look_up(self._now.reader, self._runtime, keys, *slices)
            pairs, codes = np.unique(
                found.slice_numbers * len(keys) + found.rows, return_inverse=True
            )
            live = np.flatnonzero(
                RecordMerger.from_versions(found.versions, codes, len(pairs)).live
            )
            for place, members in group_positions(found.slice_numbers[live]):
                group, held = found.slices[place].group, keys.take(found.rows[live[members]])
                seen = growths[group][0].growth.new_versions()[KEY] if group in growths else None
                if seen is None or not to_mask(pc.is_in(held, value_set=seen)).all():
                    twins.add(group)
        return twins

    def _kept(self, rows: pa.Table) -> RowSet:
        """In memory while there are few."""
        self._held += rows.nbytes
        if self._held <= self._step // 4:
            return RowSet.from_table(rows)
        self._file = self._file or SpillFile()
        return self._file.spill(RowSet.from_table(rows))


def _judge(rows: pa.Table, is_past: Mask) -> tuple[Mask, Any]:
    """Which rows are sent, and the number of each one's change.

    A key that lost a row is sent whole, so that a change never has to say which duplicate it means.
    """
    versions = join_identities(rows)
    if _VALUES in rows.column_names:
        kind = rows[_VALUES].type
        parts: Any = rows[_VALUES], versions.cast(kind), pa.scalar(b"", kind)
        versions = pc.binary_join_element_wise(*parts)
    matching = RowMatcher(rows, is_past, versions)
    has_lost = matching.per_row(matching.differs & is_past) > 0
    is_update = has_lost & (matching.per_row(is_past) == 1) & (matching.per_row(~is_past) == 1)
    sent = np.where(is_past, has_lost & ~is_update, has_lost | matching.differs)
    changes = np.select([is_past, is_update], [Change.DELETE, Change.UPDATE], Change.INSERT)
    return sent, changes.astype(np.int8)


_NAMES = pa.array([change.name.lower() for change in Change])


def open_scan(
    state: TableState, request: ReadRequest, runtime: Runtime, refresh: Callable[[], TableState]
) -> Scan:
    """For any query."""

    def settled(plan: ScanPlan) -> ScanPlan:
        """Where a limit cuts a window short, going on from its end would miss the other rows."""
        if plan.window is None or plan.limit is None or request.part is not None:
            return plan
        whole = replace(request, columns=[], limit=None)
        with closing(open_scan(state, whole, runtime, refresh).batches()) as batches:
            is_cut = any(count > plan.limit for count in accumulate(map(len, batches)))
        return replace(plan, checkpoint=plan.window.start) if is_cut else plan

    if request.query == "changes":
        changes = plan_changes(state, request, runtime)
        return _ChangeScan(replace(changes, read=settled(changes.read)), runtime, refresh)
    return Scan(settled(plan_scan(state, request, runtime)), runtime, refresh)


class _ChangeScan(Scan):
    """All the deletes come first, so that the rows can be applied in their order."""

    def __init__(
        self, plan: ChangesPlan, runtime: Runtime, refresh: Callable[[], TableState]
    ) -> None:
        super().__init__(plan.read, runtime, refresh)
        self._changes = plan
        self._columns = plan.read.columns or [RECORD_KEY]
        self.schema = self.schema.append(pa.field(CHANGE_COLUMN, pa.string()))

    def split(self) -> list[str]:
        """One part, since several would lose the order."""
        plan = self._plan
        return [str(pin_whole(plan.reader.snapshot, plan.checkpoint, plan.now))]

    def _tables(self) -> Generator[pa.Table, None, None]:
        plan, memory = self._changes, self._runtime.memory
        if not plan.groups:
            return
        size = sum(one.size for side in (plan.then, plan.now) for one in side.select(plan.groups))
        with self._running(min(memory.working_bytes + memory.step_bytes, DECODED_GROWTH * size)):
            selections = list(Comparer(plan, self._runtime).selections())
            for is_past in (True, False):
                chosen = (one for one in selections if one.is_past == is_past)
                tasks = (task for one in chosen for task in self._tasks(one))
                yield from read_all(self._runtime, plan.now.reader, tasks)

    def _tasks(self, selection: Selection) -> list[Task]:
        source = selection.source
        if selection.wanted is None:
            return [(source, partial(self._inserts, source))]
        shares = selection.wanted.split(self._runtime.memory.step_bytes // 2 + 1)
        return [(source, partial(self._picked, source, share)) for share in shares]

    def _inserts(self, source: Source) -> list[Iterator[pa.Table]]:
        return [
            (self._marked(rows, np.full(len(rows), Change.INSERT)) for rows in piece)
            for piece in source.pieces(self._columns)
        ]

    def _picked(self, source: Source, wanted: RowSet) -> list[Iterator[pa.Table]]:
        identities = pa.concat_tables(wanted)
        changes = np.asarray(identities[CHANGE_COLUMN])
        return [
            (self._marked(rows, changes[positions]) for rows, positions in piece)
            for piece in source.pick(identities, self._columns)
        ]

    def _marked(self, rows: pa.Table, changes: Indices) -> pa.Table:
        columns = [rows[name] for name in self._plan.columns]
        return pa.table([*columns, _NAMES.take(changes)], schema=self.schema.remove_metadata())
