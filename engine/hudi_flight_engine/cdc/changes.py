"""The `changes` query: the net inserts, updates and deletes between two snapshots.

Changes come from comparing the snapshots, and not from change logs, which most tables lack.

1. The window's commits name the file groups that may differ (`_plan_changes`). No other is opened,
   except to look for the duplicates of a changed key. A window of only compactions and clusterings
   reads nothing, unless Spark logged to those groups meanwhile.
2. The identities of their rows are matched by key (`_Comparison`). A new group needs no comparing,
   and for one that only gained small logs the key index gives the rows that matter.
3. The rows that differ are fetched, the deleted ones first (`_ChangeScan`).

A comparison stays within the memory budget, and goes to disk beyond it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.arrays import (
    Indices,
    Mask,
    dictionary_encode,
    filter_rows,
    group_positions,
    positions_in,
    take,
    to_mask,
    with_column,
)
from hudi_flight_engine.cdc.matching import (
    IDENTITY,
    ROW_BYTES,
    RowMatcher,
    SnapshotSlices,
    find_rows_to_match,
    group_by_key_scope,
    has_changed,
    join_identities,
    partition_by_key,
    serialize_rows,
)
from hudi_flight_engine.cdc.replaced_columns import find_replaced_columns
from hudi_flight_engine.cdc.row_sources import (
    COMPARISON_EXPANSION,
    AppendedSlice,
    ComparedSlice,
    LogAppend,
    WholeSlice,
    find_key_versions,
    read_in_parallel,
)
from hudi_flight_engine.errors import HistoryExpiredError, InvalidRequestError
from hudi_flight_engine.expr.clauses import Predicate
from hudi_flight_engine.read.file_group_reader import check_mergeable
from hudi_flight_engine.read.merger import KEY, RecordMerger
from hudi_flight_engine.read.plan import ScanPlan, ScanRequest, plan_read
from hudi_flight_engine.read.pruning import list_matching_slices
from hudi_flight_engine.read.scan import Scan, hold_back_checkpoint
from hudi_flight_engine.read.snapshot_reader import SnapshotReader
from hudi_flight_engine.runtime.runtime import Runtime
from hudi_flight_engine.runtime.spill import RowSet, SpillFile
from hudi_flight_engine.schema.columns import RECORD_KEY
from hudi_flight_engine.timeline.commit_metadata import CommitMetadata
from hudi_flight_engine.timeline.file_system_view import FileGroupId
from hudi_flight_engine.timeline.instants import RESTORE, InstantState
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.timeline.state import TableState
from hudi_flight_engine.timeline.times import BEGINNING

CHANGE_COLUMN = "_change"

# Columns added to identities while they are compared.
_SOURCE, _VALUES = "source", "values"

_Appends = dict[FileGroupId, tuple[AppendedSlice, AppendedSlice]]
"""The file groups that only gained logs, each before and after."""


class _ChangeType(IntEnum):
    """What happened to a row. Its name, in lower case, is the value of `CHANGE_COLUMN`."""

    INSERT = 0
    UPDATE = 1
    DELETE = 2
    OLD = 3
    """An updated row as it was before. Only `filter_changes` is given these."""


_CHANGE_NAMES = pa.array([change.name.lower() for change in _ChangeType])


def open_changes(
    state: TableState,
    request: ScanRequest,
    runtime: Runtime,
    refresh: Callable[[], TableState],
    *,
    with_old_rows: bool = False,
) -> Scan:
    """Plan a `changes` read, as `open_scan` plans the others. No row is read.

    `with_old_rows` adds each updated row as it was before, which `filter_changes` needs.
    """
    plan = _plan_end_of_window(state, request, runtime)
    changes = replace(_plan_changes(plan, runtime), with_old_rows=with_old_rows)
    if plan.limits_window:
        unlimited = open_changes(state, replace(request, columns=[], limit=None), runtime, refresh)
        plan = hold_back_checkpoint(plan, unlimited)
    return _ChangeScan(plan, changes, runtime, refresh)


def filter_changes(rows: pa.Table, predicate: Predicate | None) -> pa.Table | None:
    """Turn a window's changes, with their keys and old rows, into those that a filter gives.

    Returns None if old rows are missing, or if a key changed more than once: only a comparison
    can tell what the filter makes of duplicates.
    """
    changes = positions_in(rows[CHANGE_COLUMN], _CHANGE_NAMES)
    is_old, is_update = changes == _ChangeType.OLD, changes == _ChangeType.UPDATE
    if predicate is None:
        return filter_rows(rows, ~is_old)
    keys, _ = dictionary_encode(rows[RECORD_KEY])
    if is_old.sum() != is_update.sum() or (np.bincount(keys[~is_old]) > 1).any():
        return None
    matches = to_mask(predicate.evaluate(rows))
    both_match = np.bincount(keys[matches], minlength=len(keys))[keys] == 2
    changes = np.select(
        [is_old, is_update & ~both_match], [_ChangeType.DELETE, _ChangeType.INSERT], changes
    )
    labelled = with_column(rows, CHANGE_COLUMN, _CHANGE_NAMES.take(changes))
    return filter_rows(labelled, matches & ~(is_old & both_match))


class _ChangeScan(Scan):
    """The changed rows, with a last column that names each one's change.

    All the deletes come first, so that the rows can be applied in their order.
    """

    def __init__(
        self,
        plan: ScanPlan,
        changes: _ChangesPlan,
        runtime: Runtime,
        refresh: Callable[[], TableState],
    ) -> None:
        super().__init__(plan, runtime, refresh)
        self._changes = changes
        self._columns = plan.columns or [RECORD_KEY]
        self.schema = self.schema.append(pa.field(CHANGE_COLUMN, pa.string()))

    def split(self) -> list[str]:
        """Return a single part, since several would lose the order."""
        return [str(self.plan.whole_split())]

    def _reopen(self, request: ScanRequest) -> Scan:
        return open_changes(self.plan.snapshot.state, request, self._runtime, self._refresh)

    def _read_tables(self) -> Generator[pa.Table, None, None]:
        changes, runtime, memory = self._changes, self._runtime, self._runtime.memory
        if not changes.groups:
            return
        slices = [*changes.then.select(changes.groups), *changes.now.select(changes.groups)]
        needed = COMPARISON_EXPANSION * sum(one.size for one in slices)
        with memory.reserve(min(memory.working_bytes + memory.step_bytes, needed)):
            changed = list(_Comparison(changes, self.plan, runtime).run())
            for is_past in (True, False):
                tasks = self._list_tasks(one for one in changed if one.is_past == is_past)
                yield from read_in_parallel(runtime, self.plan.reader.storage, self._fetch, tasks)

    def _list_tasks(
        self, changed: Iterable[_ChangedRows]
    ) -> Iterator[tuple[ComparedSlice, RowSet | None]]:
        for one in changed:
            if one.identities is None:
                yield one.source, None
            else:
                for part in one.identities.split(self._runtime.memory.step_bytes // 2 + 1):
                    yield one.source, part

    def _fetch(self, source: ComparedSlice, wanted: RowSet | None) -> list[Iterator[pa.Table]]:
        if wanted is None:
            return [
                (self._label(rows, np.full(len(rows), _ChangeType.INSERT)) for rows in piece)
                for piece in source.open_pieces(self._columns)
            ]
        identities = pa.concat_tables(wanted)
        changes = np.asarray(identities[CHANGE_COLUMN])
        return [
            (self._label(rows, changes[positions]) for rows, positions in piece)
            for piece in source.fetch(identities, self._columns)
        ]

    def _label(self, rows: pa.Table, changes: Indices) -> pa.Table:
        columns = [*(rows[name] for name in self.plan.columns), _CHANGE_NAMES.take(changes)]
        return pa.table(columns, schema=self.schema.remove_metadata())


# Which file groups may differ


@dataclass(frozen=True)
class _ChangesPlan:
    """The snapshots at the two ends of a window, and the file groups that may differ."""

    then: SnapshotSlices
    now: SnapshotSlices
    groups: list[FileGroupId]
    may_miss_duplicates: bool
    """Whether a row may have changed while a duplicate of its key, in another group, stayed.

    An update or delete by filter and a restore can do that, and record `hudi.flight.by.row`.
    """
    with_old_rows: bool = False


def _plan_end_of_window(state: TableState, request: ScanRequest, runtime: Runtime) -> ScanPlan:
    columns = request.columns
    if columns and not isinstance(columns, str):
        columns = [name for name in columns if name != CHANGE_COLUMN]
    plan = plan_read(state, replace(request, columns=columns), runtime)
    if CHANGE_COLUMN in plan.columns:
        raise InvalidRequestError(
            f'the table has a column "{CHANGE_COLUMN}" of its own; give columns, and leave it out'
        )
    if plan.predicate and plan.predicate.reads_clock:
        raise InvalidRequestError(
            "a filter on changes cannot use the current time, since rows would then leave it "
            "with no commit; give a fixed time"
        )
    return plan


def _plan_changes(end: ScanPlan, runtime: Runtime) -> _ChangesPlan:
    present, window, config = end.snapshot, end.window, end.reader.config
    now = SnapshotSlices.from_slices(end.reader, end.slices)
    if window is None or window.start == BEGINNING:
        return _ChangesPlan(SnapshotSlices(end.reader, {}), now, sorted(now.slices), False)

    instants = present.instant_range
    until_start = replace(instants, completed=min(window.start, instants.completed))
    past = Snapshot(present.state, until_start)
    _check_not_rolled_back(past, window.start)
    _check_start_is_kept(past)
    # A filter needs the real values, to tell which rows it matched then.
    filtered = end.predicate.columns if end.predicate else ()
    ignored = [name for name in find_replaced_columns(past, present) if name not in filtered]
    reader = SnapshotReader(
        past, runtime.memory, end.reader.schema, cache_columns=not ignored, ignored=ignored
    )

    commits, partitions = window.list_commits(present), window.list_partitions(present)
    by_key = commits is not None and _are_all_by_key(commits, config.global_keys)
    if config.global_keys and not by_key:  # a duplicate may be in any partition
        partitions = None
        all_slices = list_matching_slices(end.reader, end.predicate)
        now = SnapshotSlices.from_slices(end.reader, all_slices)
    past_slices = list_matching_slices(reader, end.predicate, partitions)
    then = SnapshotSlices.from_slices(reader, past_slices)

    groups = then.slices.keys() | now.slices.keys()
    if commits is not None:
        groups &= {group for one in commits for group in one.groups}
        if all(one.is_service for one in commits) and not config.merge_rules.partial_update_mode:
            groups = {group for group in groups if _may_revive_rows(now, group)}
    past.check_retained(then.select(groups))
    if any(one.logs for one in then.select(groups)):
        check_mergeable(reader)
    return _ChangesPlan(then, now, sorted(groups), bool(config.key) and not by_key)


def _check_start_is_kept(past: Snapshot) -> None:
    """Refuse a start whose rows are gone, and say how a copy of the table can still catch up."""
    try:
        past.check_retained(())
    except HistoryExpiredError as error:
        # Changes from an earlier time would not do: they omit a row that came and went since.
        raise HistoryExpiredError(
            f"{error}. Changes since this start cannot be worked out. To bring a copy up to date, "
            "empty it and read changes from the beginning; or read `incremental` from this start, "
            "and delete the rows whose keys the table no longer has"
        ) from None


def _check_not_rolled_back(past: Snapshot, start: str) -> None:
    """Refuse a start that Spark's restore has undone. The rows of that time are gone."""
    history = past.state.history
    for restore in history.timeline.of_action(RESTORE):
        if restore.requested > start and restore.state is InstantState.COMPLETED:
            undone = history.record(restore).get("instantsToRollback") or ()
            if any(time <= start for time in undone):
                raise past.expired()


def _are_all_by_key(commits: Sequence[CommitMetadata], global_keys: bool) -> bool:
    """Whether each write changed either all the rows of a key or none."""
    writes = (one for one in commits if not one.is_service)
    # With table-wide keys, an overwrite ends the rows of a key in some partitions only.
    return all(one.is_by_key and not (global_keys and one.replaced) for one in writes)


def _may_revive_rows(now: SnapshotSlices, group: FileGroupId) -> bool:
    """Whether a compaction of the group may have changed what a reader sees.

    Compaction forgets deletes, so a late row in a later log may come to light. Our own writes log
    no late rows.
    """
    history = now.reader.snapshot.state.history
    logs = (log for one in now.select([group]) for log in one.logs)
    writers = (history.find_commit(time) for log in logs for time in log.writers or ("",))
    return not all(writer and history.commit(writer).is_ours for writer in writers)


# Which rows differ


@dataclass(frozen=True)
class _ChangedRows:
    """The rows to send from one slice."""

    source: ComparedSlice
    is_past: bool
    identities: RowSet | None
    """Each with the number of its change. None means all the rows, as inserts."""


class _Comparison:
    """Finds the changed rows of a window, reading only identities as far as it can."""

    def __init__(self, changes: _ChangesPlan, plan: ScanPlan, runtime: Runtime) -> None:
        self._changes, self._then, self._now = changes, changes.then, changes.now
        self._reader, self._predicate = plan.reader, plan.predicate
        self._runtime = runtime
        self._step = runtime.memory.step_bytes
        self._spill_file: SpillFile | None = None
        self._held_bytes = 0

    def run(self) -> Iterator[_ChangedRows]:
        """Compare the changed file groups, taking together those among which a key can move."""
        config = self._reader.config
        inspected = self._runtime.map(self._inspect, self._changes.groups, self._reader.storage)
        changed_groups = dict(filter(None, inspected))
        all_groups = group_by_key_scope(config, self._now.slices)
        for scope, groups in group_by_key_scope(config, changed_groups).items():
            if not self._then.select(groups):
                for source in self._open_whole(self._now, groups):
                    yield _ChangedRows(source, False, None)
                continue
            appends = self._open_appends(changed_groups[group] for group in groups)
            changed = self._compare(groups, appends)
            if self._changes.may_miss_duplicates:
                unread = {*all_groups[scope]}.difference(groups).union(appends)
                if more := self._find_groups_with_duplicates(changed, unread, appends):
                    changed = self._compare(sorted({*groups, *more}), {})
            yield from changed

    def _inspect(self, group: FileGroupId) -> tuple[FileGroupId, LogAppend | None] | None:
        """Return the group, with its `LogAppend` if it has one, or None if it is unchanged."""
        if not has_changed(self._then, self._now, group):
            return None
        return group, LogAppend.find(self._then, self._now, group)

    def _open_whole(self, side: SnapshotSlices, groups: list[FileGroupId]) -> list[ComparedSlice]:
        return [WholeSlice(side.reader, one, self._predicate) for one in side.select(groups)]

    def _open_appends(self, appends: Iterable[LogAppend | None]) -> _Appends:
        opened = {}
        for append in filter(None, appends):
            if live := append.list_live_rows(self._runtime):
                before, after = (
                    AppendedSlice(append, self._hold(rows), self._predicate) for rows in live
                )
                opened[append.file_slice.group] = before, after
        return opened

    def _compare(self, groups: list[FileGroupId], appends: _Appends) -> list[_ChangedRows]:
        whole = [group for group in groups if group not in appends]
        past = [*self._open_whole(self._then, whole), *(before for before, _ in appends.values())]
        present = [*self._open_whole(self._now, whole), *(after for _, after in appends.values())]
        sources = [*past, *present]
        by_value, with_old_rows = self._merges_by_column(whole), self._changes.with_old_rows

        def count_bytes() -> int:
            stored = sum(one.file_slice.size for one in sources) if by_value else 0
            return (
                ROW_BYTES * sum(one.count_rows() for one in sources) + COMPARISON_EXPANSION * stored
            )

        changed: dict[int, RowSet] = defaultdict(RowSet)
        list_rows = partial(self._list_identities, by_value=by_value)
        tasks = [(source, number) for number, source in enumerate(sources)]
        with closing(
            read_in_parallel(self._runtime, self._reader.storage, list_rows, tasks)
        ) as read:
            for rows in partition_by_key(read, count_bytes, self._step):
                for number, identities in _find_changes(rows, len(past), with_old_rows):
                    changed[number] += self._hold(identities)
        return [_ChangedRows(sources[n], n < len(past), changed[n]) for n in sorted(changed)]

    def _merges_by_column(self, groups: list[FileGroupId]) -> bool:
        """Whether values must be compared too: a late row can then change them, but no identity."""
        sides = self._then, self._now
        blocks = (side.reader.log_blocks(one) for side in sides for one in side.select(groups))
        is_partial = (block.is_partial for block in chain.from_iterable(blocks))
        return bool(self._reader.config.merge_rules.partial_update_mode) or any(is_partial)

    def _list_identities(
        self, source: ComparedSlice, number: int, by_value: bool
    ) -> list[Iterator[pa.Table]]:
        """List a source's rows by identity, with its number and perhaps their values."""
        own = self._reader.schema.arrow.names
        has_values = by_value and isinstance(source, WholeSlice)

        def summarize(rows: pa.Table) -> pa.Table:
            listed = rows.select(IDENTITY.names)
            if by_value:
                values = rows.select(own) if has_values else listed
                listed = listed.append_column(_VALUES, serialize_rows(values))
            return listed.append_column(_SOURCE, pa.array(np.full(len(rows), number, np.int32)))

        pieces = source.open_pieces([*IDENTITY.names, *(own if has_values else ())])
        return [map(summarize, piece) for piece in pieces]

    def _find_groups_with_duplicates(
        self, changed: list[_ChangedRows], unread: Iterable[FileGroupId], appends: _Appends
    ) -> set[FileGroupId]:
        """Find groups with a row that was not compared, though its key is updated or deleted."""
        groups: set[FileGroupId] = set()
        slices = self._now.select(sorted(unread))
        sent = RowSet.concat(one.identities for one in changed if one.identities)
        for part in sent.split(self._step // COMPARISON_EXPANSION + 1) if slices else ():
            rows = pa.concat_tables(part)
            is_insert = np.asarray(rows[CHANGE_COLUMN]) == _ChangeType.INSERT
            keys = pc.unique(filter_rows(rows, ~is_insert)[RECORD_KEY])
            found = find_key_versions(self._now.reader, self._runtime, keys, slices)
            # Each slice merges on its own, so a key counts separately in each.
            pairs, codes = np.unique(
                found.slice_numbers * len(keys) + found.rows, return_inverse=True
            )
            live = np.flatnonzero(
                RecordMerger.from_versions(found.versions, codes, len(pairs)).live
            )
            for number, members in group_positions(found.slice_numbers[live]):
                group, live_keys = found.slices[number].group, keys.take(found.rows[live[members]])
                if group in appends:
                    compared = appends[group][0].append.read_new_versions()[KEY]
                    if to_mask(pc.is_in(live_keys, value_set=compared)).all():
                        continue
                groups.add(group)
        return groups

    def _hold(self, rows: pa.Table) -> RowSet:
        """Hold rows for later: in memory while there are few, and then on disk."""
        self._held_bytes += rows.nbytes
        if self._held_bytes <= self._step // 4:
            return RowSet.from_table(rows)
        self._spill_file = self._spill_file or SpillFile()
        return self._spill_file.spill(RowSet.from_table(rows))


def _find_changes(
    rows: pa.Table, num_past_sources: int, with_old_rows: bool
) -> Iterator[tuple[int, pa.Table]]:
    """Yield each source's number with the identities to send from it, and their changes.

    `rows` come from `_list_identities`, and include all the rows of their keys.
    """
    if _VALUES not in rows.column_names:
        is_past = np.asarray(rows[_SOURCE]) < num_past_sources
        rows = filter_rows(rows, find_rows_to_match(rows, is_past))
    sources = np.asarray(rows[_SOURCE])
    is_sent, changes = _classify_rows(rows, sources < num_past_sources)
    if with_old_rows:
        is_sent |= changes == _ChangeType.OLD
    identities = rows.select(IDENTITY.names).append_column(CHANGE_COLUMN, pa.array(changes))
    sent = np.flatnonzero(is_sent)
    for number, members in group_positions(sources[sent]):
        yield number, take(identities, sent[members])


def _classify_rows(rows: pa.Table, is_past: Mask) -> tuple[Mask, Any]:
    """Decide which rows are sent, and as which change.

    A key with one row on each side is an update. Any other key that lost a row is sent whole, as
    deletes and inserts, so that a change never has to say which duplicate it means.
    """
    identities = join_identities(rows)
    if _VALUES in rows.column_names:
        kind = rows[_VALUES].type
        parts: Any = rows[_VALUES], identities.cast(kind), pa.scalar(b"", kind)
        identities = pc.binary_join_element_wise(*parts)
    matcher = RowMatcher(rows, is_past, identities)
    has_lost_row = matcher.count_per_row(matcher.differs & is_past) > 0
    is_single = (matcher.count_per_row(is_past) == 1) & (matcher.count_per_row(~is_past) == 1)
    is_update = has_lost_row & is_single
    is_sent = np.where(is_past, has_lost_row & ~is_update, has_lost_row | matcher.differs)
    cases = [is_past & is_update, is_past, is_update]
    types = [_ChangeType.OLD, _ChangeType.DELETE, _ChangeType.UPDATE]
    return is_sent, np.select(cases, types, _ChangeType.INSERT).astype(np.int8)
