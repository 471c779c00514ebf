"""Looking up the keys of incoming rows, which Hudi calls tagging their locations.

The result tells a write, before it makes any file, which rows are inserts, which file group each
update belongs to, and which rows are late: older than the stored row, and so to be dropped.
"""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.arrays import Indices, Mask, take, to_mask
from hudi_flight_engine.metadata.partitions import COLUMN_STATS, RECORD_INDEX
from hudi_flight_engine.read.index_access import LogCounts
from hudi_flight_engine.read.key_index import (
    KeyRun,
    KeySelection,
    PositionPairs,
    find_equal_hashes,
    get_base_runs,
    get_log_runs,
    hash_keys,
    is_cheap_look_up,
)
from hudi_flight_engine.read.merger import (
    KEY,
    KIND,
    LOWEST_RANK,
    NONE,
    RecordMerger,
    VersionKind,
    rank_versions,
)
from hudi_flight_engine.read.pruning import find_groups_with_keys, find_groups_without_keys
from hudi_flight_engine.read.small_logs import index_small_logs
from hudi_flight_engine.read.snapshot_reader import SnapshotReader
from hudi_flight_engine.runtime.runtime import Runtime
from hudi_flight_engine.timeline.file_system_view import FileGroupId, FileSlice

_KEY_INDEXES = frozenset([COLUMN_STATS, RECORD_INDEX])
"""The partitions of the metadata table that can rule out file slices for a key."""


def tag_location(
    reader: SnapshotReader, runtime: Runtime, batch: pa.Table, searches: list[KeySearch]
) -> KeyLocations:
    """Find where the keys of a batch are stored, and compare its rows with the stored ones.

    `batch` has the version of each incoming row.
    """
    searches = _narrow_searches(reader, batch, searches)
    return KeyLocations(find_versions(reader, runtime, batch, searches), batch)


@dataclass(frozen=True)
class KeySearch:
    """Some rows of a batch, and the file slices in which to look for their keys."""

    rows: Indices
    slices: Sequence[FileSlice]
    live_in: Set[FileGroupId] | None = None
    """The only file groups in which the keys can be live, if the record index has said so."""


@dataclass(frozen=True)
class StoredVersions:
    """Every stored version of a batch's keys, the deleted and the outdated ones too."""

    slices: list[FileSlice]
    versions: pa.Table
    """Those of one slice are in the order written."""
    rows: Indices
    """For each version, the row of the batch that has its key."""
    slice_numbers: Indices
    """For each version, its slice among `slices`."""
    positions: Indices
    """For each version of a base file, its row in that file."""


class KeyLocations:
    """Where the keys of a batch are stored, and how its rows compare with what is there.

    A *location* is a key of the batch together with a file slice that holds it or once did. Arrays
    named `row_...` have an entry for each row of the batch, and the others, unless they say
    otherwise, for each location. Rows that are marked `never_late` win in any case.
    """

    def __init__(
        self, found: StoredVersions, batch: pa.Table, never_late: Mask | None = None
    ) -> None:
        self.found = found
        num_rows, num_stored = batch.num_rows, found.versions.num_rows
        ranks = rank_versions(pa.concat_tables([found.versions, batch]))
        self.row_ranks = ranks[num_stored:]

        # Each slice merges on its own, so the merger takes each location for a key.
        pairs, codes = np.unique(found.slice_numbers * num_rows + found.rows, return_inverse=True)
        self.slice_numbers, self.rows = np.divmod(pairs, max(1, num_rows))
        kinds = np.asarray(found.versions[KIND])
        merger = RecordMerger(codes, len(pairs), ranks[:num_stored], kinds).settled()

        self.version_is_live: Mask = merger.live
        """For each of the versions that were found."""
        self.live_counts: Indices = merger.count(merger.live)
        self.live_versions: Indices = merger.max_per_key(np.arange(num_stored), merger.live, NONE)
        """The position of the last live version among those found, or `NONE`."""
        self.is_duplicated: Mask = merger.count(merger.in_base) > 1
        """Whether the base file has the key twice. A log entry cannot say which row it means."""
        in_base = merger.max_per_key(found.positions, merger.in_base, NONE)
        self.positions: Indices = np.where(self.is_duplicated, NONE, in_base)
        """The one row of the base file that has the key, or `NONE`."""
        self.version_positions: Indices = self.positions[codes]
        """The same for each of the versions that were found."""

        highest = merger.max_per_key(merger.ranks, np.ones(num_stored, np.bool_), LOWEST_RANK)
        ends_in_unordered_delete = (merger.winners != NONE) & (
            merger.kinds[merger.winners] == VersionKind.UNORDERED_DELETE
        )
        has_ordering = batch.num_columns > 2
        self.log_would_lose: Mask = (self.row_ranks[self.rows] < highest) | (
            ends_in_unordered_delete & has_ordering
        )
        """Whether some reader would prefer an old version, deleted or not, to the row in a log."""

        live_rows = found.rows[merger.live]
        self.row_live_counts: Indices = np.bincount(live_rows, minlength=num_rows)
        stored_ranks = np.full(num_rows, LOWEST_RANK)
        np.maximum.at(stored_ranks, live_rows, merger.ranks[merger.live])
        always_wins = np.asarray(batch[KIND]) == VersionKind.UNORDERED_DELETE
        if never_late is not None:
            always_wins |= never_late
        self.row_is_late: Mask = (self.row_ranks < stored_ranks) & ~always_wins
        """Whether a live stored row has a higher ordering value. A write drops such a row."""

    def row_positions(self, chosen: Mask | slice = slice(None)) -> Indices:
        """For each row, the position of its `chosen` location, or `NONE` if it has none."""
        positions = np.full(len(self.row_ranks), NONE)
        positions[self.rows[chosen]] = self.positions[chosen]
        return positions


def _narrow_searches(
    reader: SnapshotReader, batch: pa.Table, searches: list[KeySearch]
) -> list[KeySearch]:
    """Leave out the slices that the metadata table rules out, which a cold look-up would open.

    The searches still find every live version, and every slice that a key was deleted from.
    """
    if not searches or _KEY_INDEXES.isdisjoint(reader.config.metadata_partitions):
        return searches
    slices = [one for search in searches for one in search.slices]
    live_in = find_groups_with_keys(reader, batch[KEY], slices)
    if live_in is None:
        ruled_out = find_groups_without_keys(reader, batch[KEY], slices)
        return [
            replace(search, slices=[one for one in search.slices if one.group not in ruled_out])
            for search in searches
        ]

    # The record index forgets a deleted key, which has to return to the file group that it left.
    logs = LogCounts(reader.snapshot.state.history)

    def is_needed(file_slice: FileSlice) -> bool:
        return file_slice.group in live_in or any(map(logs.may_delete, file_slice.logs))

    return [
        replace(search, slices=list(filter(is_needed, search.slices)), live_in=live_in)
        for search in searches
    ]


def find_versions(
    reader: SnapshotReader, runtime: Runtime, batch: pa.Table, searches: list[KeySearch]
) -> StoredVersions:
    """Run the searches in the key index, with a task for each slice."""
    hashes, tasks = hash_keys(batch), []
    for search in searches:
        keys = KeySelection(batch, hashes, search.rows)
        tasks += [_SliceSearch(search, keys, file_slice) for file_slice in search.slices]
    slices = [task.file_slice for task in tasks]
    results = runtime.map(
        partial(_search_slice, reader),
        tasks,
        reader.storage,
        lambda task: task.file_slice.size,
        inline=is_cheap_look_up(reader, batch.num_rows, slices),
    )
    nothing = np.empty(0, np.int64)
    found, numbers = [_Matches(batch.slice(0, 0), nothing, nothing)], [0]
    for number, matches in enumerate(results):
        found += matches
        numbers += [number] * len(matches)
    versions, rows, positions = zip(*found, strict=True)
    candidates = StoredVersions(
        slices,
        pa.concat_tables(versions),
        np.concatenate(rows),
        np.repeat(numbers, list(map(len, rows))),
        np.concatenate(positions),
    )
    return _drop_other_keys(candidates, batch)


class _SliceSearch(NamedTuple):
    """The part of a search that looks in one slice."""

    search: KeySearch
    keys: KeyRun
    file_slice: FileSlice


class _Matches(NamedTuple):
    """The versions in one run of the key index that have the keys' hashes."""

    versions: pa.Table
    rows: Indices
    positions: Indices


def _search_slice(reader: SnapshotReader, task: _SliceSearch) -> list[_Matches]:
    """Return the slice's versions that have the keys' hashes, in written order."""
    search, keys, file_slice = task

    def gather(versions: pa.Table, pairs: PositionPairs, first_row: int = 0) -> list[_Matches]:
        stored, sought = pairs
        if len(stored) == 0:
            return []
        ascending = stored.argsort()
        stored, rows = stored[ascending].astype(np.int64), search.rows[sought[ascending]]
        return [_Matches(take(versions, stored), rows, first_row + stored)]

    matches, small = [], index_small_logs(reader, file_slice)
    if earlier := file_slice.logs[: small.start if small else None]:
        for _, run in get_log_runs(reader, reader.log_blocks(replace(file_slice, logs=earlier))):
            matches += gather(run.versions, run.match_hashes(keys))
    if small:
        stored, sought = find_equal_hashes(small.hashes, keys.hashes)
        matches += gather(small.versions, (stored, keys.order[sought]))
    # Where the keys are not live, the base file can have them only if a log has deleted them.
    may_be_live = search.live_in is None or file_slice.group in search.live_in
    if not file_slice.base or not (may_be_live or matches):
        return matches
    base_matches = []
    for first_row, run in get_base_runs(reader, file_slice.base, keys):
        base_matches += gather(run.versions, run.match_hashes(keys), first_row)
    return base_matches + matches


def _drop_other_keys(found: StoredVersions, batch: pa.Table) -> StoredVersions:
    """Drop the versions that have only the hash of their row's key."""
    stored, sought = found.versions[KEY], batch[KEY].take(found.rows)
    if stored.equals(sought) and not stored.null_count:
        return found
    same = np.flatnonzero(to_mask(pc.equal(stored, sought)))
    numbers = found.rows[same], found.slice_numbers[same], found.positions[same]
    return StoredVersions(found.slices, take(found.versions, same), *numbers)
