"""Finding every stored version of some keys."""

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import pyarrow as pa

from hudi_flight_engine.arrow.arrays import Indices, Mask, take
from hudi_flight_engine.metadata.partitions import COLUMN_STATS, RECORD_INDEX
from hudi_flight_engine.read.decoder import LogCounts
from hudi_flight_engine.read.key_index import KeyRun, base_runs, is_light, log_runs
from hudi_flight_engine.read.merger import (
    KEY,
    KIND,
    LOWEST_RANK,
    NONE,
    RecordMerger,
    VersionKind,
    rank_versions,
)
from hudi_flight_engine.read.pruning import groups_holding, groups_without
from hudi_flight_engine.read.reader import SnapshotReader
from hudi_flight_engine.runtime.cache import cached_property
from hudi_flight_engine.runtime.runtime import Runtime
from hudi_flight_engine.timeline.file_system_view import FileSlice


@dataclass(frozen=True)
class KeySearch:
    """Some rows of a batch, and the slices that may hold their keys."""

    batch: pa.Table
    """The versions of the whole batch."""
    rows: Indices
    slices: Sequence[FileSlice]
    live_in: Set[tuple[str, str]] | None = None
    """If it is known: the only file groups that have the keys without a log having deleted them."""

    @cached_property
    def run(self) -> KeyRun:
        return KeyRun.from_keys(take(self.batch.select([KEY]), self.rows)[KEY])


@dataclass(frozen=True)
class StoredVersions:
    """Stored versions, deleted and outdated ones too. Those of a slice are in written order."""

    slices: list[FileSlice]
    versions: pa.Table
    rows: Indices
    """For each version, the row of the batch that has its key."""
    slice_numbers: Indices
    """For each version, its slice among `slices`."""


def find_versions(
    reader: SnapshotReader, runtime: Runtime, batch: pa.Table, searches: list[KeySearch]
) -> StoredVersions:
    tasks = [(search, one) for search in searches for one in search.slices]
    versions, rows, places = [batch.slice(0, 0)], [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    storage = reader.snapshot.state.storage
    slices = [one for _, one in tasks]
    found = runtime.map(
        lambda task: list(_hits(reader, *task)),
        tasks,
        storage,
        lambda task: task[1].size,
        inline=is_light(reader, batch.num_rows, slices),
    )
    for place, hits in enumerate(found):
        for stored, batch_rows in hits:
            versions.append(stored)
            rows.append(batch_rows)
            places.append(np.full(len(batch_rows), place))
    return StoredVersions(
        slices, pa.concat_tables(versions), np.concatenate(rows), np.concatenate(places)
    )


def _hits(
    reader: SnapshotReader, search: KeySearch, one: FileSlice
) -> Iterator[tuple[pa.Table, Indices]]:
    if search.live_in is not None and one.group not in search.live_in:
        logged = log_runs(reader, reader.log_blocks(one))
        if not any(len(run.matches(search.run)[0]) for _, run in logged):
            return
    in_base = (run for _, run in base_runs(reader, one.base, search.run)) if one.base else ()
    in_logs = (run for _, run in log_runs(reader, reader.log_blocks(one)))
    for run in chain(in_base, in_logs):
        stored, wanted = run.matches(search.run)
        if len(stored):
            yield take(run.versions, stored), search.rows[wanted]


_INDEXES = frozenset([COLUMN_STATS, RECORD_INDEX])


def narrow_searches(
    reader: SnapshotReader, batch: pa.Table, searches: list[KeySearch]
) -> list[KeySearch]:
    """They still find every live version of the keys, and every slice that one was deleted from."""
    if not searches or _INDEXES.isdisjoint(reader.config.metadata_partitions):
        return searches
    slices = [one for search in searches for one in search.slices]
    holding = groups_holding(reader, batch[KEY], slices)
    if holding is None:
        without = groups_without(reader, batch[KEY], slices)
        return [
            replace(search, slices=[one for one in search.slices if one.group not in without])
            for search in searches
        ]

    # The record index forgets a deleted key, which has to return to the file group that it left.
    logs = LogCounts(reader.snapshot.state.history)

    def may_have_left(one: FileSlice) -> bool:
        return one.group not in holding and any(map(logs.may_delete, one.logs))

    return [
        replace(
            search,
            slices=[one for one in search.slices if one.group in holding or may_have_left(one)],
            live_in=holding,
        )
        for search in searches
    ]


class KeyLocations:
    """Unless their names say `row`, the arrays have an entry for each such key and slice."""

    def __init__(
        self, found: StoredVersions, batch: pa.Table, never_late: Mask | None = None
    ) -> None:
        self.found = found
        num_rows, num_stored = batch.num_rows, found.versions.num_rows
        ranks = rank_versions(pa.concat_tables([found.versions, batch]))
        self.row_ranks = ranks[num_stored:]

        pairs, codes = np.unique(found.slice_numbers * num_rows + found.rows, return_inverse=True)
        self.slice_numbers, self.rows = np.divmod(pairs, max(1, num_rows))
        contest = RecordMerger(
            codes, len(pairs), ranks[:num_stored], np.asarray(found.versions[KIND])
        )

        self.version_is_live: Mask = contest.live
        """For each of the versions that were found."""
        self.live_counts: Indices = contest.count(contest.live)
        self.live_versions: Indices = contest.greatest(np.arange(num_stored), contest.live, NONE)
        self.is_duplicated: Mask = contest.count(contest.in_base) > 1
        """The base file has the key twice, and a log entry cannot say which row it means."""

        highest = contest.greatest(contest.ranks, np.ones(num_stored, np.bool_), LOWEST_RANK)
        wiped = (contest.winners != NONE) & (
            contest.kinds[contest.winners] == VersionKind.UNORDERED_DELETE
        )
        has_ordering = batch.num_columns > 2
        self.log_would_lose: Mask = (self.row_ranks[self.rows] < highest) | (wiped & has_ordering)
        """Some reader would prefer an old version, deleted or not, to the row in a log."""

        live_rows = found.rows[contest.live]
        self.row_live_counts: Indices = np.bincount(live_rows, minlength=num_rows)
        to_beat = np.full(num_rows, LOWEST_RANK)
        np.maximum.at(to_beat, live_rows, contest.ranks[contest.live])
        always = np.asarray(batch[KIND]) == VersionKind.UNORDERED_DELETE
        if never_late is not None:
            always |= never_late
        self.row_is_late: Mask = (self.row_ranks < to_beat) & ~always
