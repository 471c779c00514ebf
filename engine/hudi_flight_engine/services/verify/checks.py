"""Verifying a table: its timeline against its files, its metadata table, and all its rows."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from itertools import groupby

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.arrays import top_level_columns
from hudi_flight_engine.arrow.binary import Hashes, hash_strings
from hudi_flight_engine.errors import CorruptError, SchemaMismatchError, UnsupportedError
from hudi_flight_engine.format.file_names import (
    PARTITION_MARKER,
    BaseName,
    LogName,
    looks_like_data,
    parse_file_name,
)
from hudi_flight_engine.format.log_blocks import BlockType, scan_blocks
from hudi_flight_engine.metadata.metadata_table import MetadataTable
from hudi_flight_engine.metadata.partitions import FILES
from hudi_flight_engine.metadata.view import MetadataFolder, open_view
from hudi_flight_engine.read.decoder import MissingFileError
from hudi_flight_engine.read.file_group_reader import check_mergeable, open_slice, read_slice
from hudi_flight_engine.read.snapshot_reader import SnapshotReader
from hudi_flight_engine.runtime.cache import cached_property
from hudi_flight_engine.runtime.memory import MemoryBudget
from hudi_flight_engine.runtime.runtime import Runtime
from hudi_flight_engine.schema.columns import RECORD_KEY
from hudi_flight_engine.services.verify.indexes import check_indexes
from hudi_flight_engine.services.verify.positions import check_positions
from hudi_flight_engine.services.verify.report import (
    MAX_FINDINGS_PER_KIND,
    Finding,
    ReportBuilder,
    Verification,
)
from hudi_flight_engine.storage.base import Storage, join_path
from hudi_flight_engine.timeline.extended_history import MOVED_FOLDER, moved_path
from hudi_flight_engine.timeline.file_system_view import (
    AnyFile,
    FileListing,
    FileSlice,
    list_folders,
)
from hudi_flight_engine.timeline.instants import (
    CLEAN,
    RESTORE,
    ROLLBACK,
    InstantState,
    MissingInstantError,
)
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.timeline.state import StateLoader, TableState
from hudi_flight_engine.timeline.table_properties import check_not_dropped
from hudi_flight_engine.timeline.times import MAX_CLOCK_SKEW, format_time

_DELETING_ACTIONS = CLEAN, RESTORE, ROLLBACK

_BASE_EXTENSIONS = (".parquet", ".orc")

_CACHE_BYTES = 128 << 20
_DAMAGE_ERRORS = (CorruptError, SchemaMismatchError, pa.ArrowInvalid)
_NO_HASHES: Hashes = np.empty(0, np.uint64)


def verify(storage: Storage, runtime: Runtime) -> Verification:
    """Read the whole table, and report damage and duplicate keys. Writers may go on meanwhile."""
    report = ReportBuilder()
    try:
        _run_checks(_TableListing(storage), runtime, report)
    except CorruptError as error:  # in the properties or the timeline, on which all else rests
        report.add([Finding("unreadable", str(error))])
    check_not_dropped(storage)
    return report.result()


def _run_checks(listing: _TableListing, runtime: Runtime, report: ReportBuilder) -> None:
    lost = list(_find_lost_files(listing))
    report.add(lost)
    report.add(_find_orphan_files(listing))
    report.add(_find_missing_partition_markers(listing))
    report.add(_find_future_commits(listing.before, runtime.clock()))
    _check_metadata_table(listing, report)

    reported = {finding.path for finding in lost}
    slices = listing.snapshot.all_slices()
    intact = [one for one in slices if reported.isdisjoint(file.path for file in one.files)]
    if intact or not lost:  # even with no rows, a read needs the schema
        _RowCheck(listing.snapshot, runtime, report).run(intact)
    # Indexes can be compared only with files that are whole.
    if report.result().totals.keys() <= {"duplicate_key", "stray_file", "future_commit"}:
        check_indexes(listing.storage, runtime, report)
    report.add(_find_lost_history(listing.after))


class _TableListing:
    """One look at a table's timeline, metadata table and folders, while writers go on.

    The listings lie between two readings of the timeline, `before` and `after`, and only what both
    bear out counts. Nothing comes from a cache, which would hide what has happened to a file since.
    """

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        loader = StateLoader(storage, list_files=lambda config, timeline: None)
        self.before = _with_archive(loader.current())
        self.indexed = _list_from_metadata_table(self.before)
        """None if there is no metadata table."""
        self.folders = list_folders(storage)
        self.after = _with_archive(loader.current())
        self.snapshot = Snapshot(self.before)
        self.sizes = _sizes_by_path(self.folders)

    @cached_property
    def committed(self) -> dict[str, AnyFile]:
        """Every file that a commit wrote, cleaned or not."""
        return _files_by_path(self.before)

    @cached_property
    def in_use(self) -> dict[str, AnyFile]:
        """The files of the latest snapshot."""
        still = {file.path for one in Snapshot(self.after).all_slices() for file in one.files}
        files = (file for one in self.snapshot.all_slices() for file in one.files)
        return {file.path: file for file in files if file.path in still}

    @cached_property
    def known(self) -> dict[str, AnyFile]:
        """The committed files, with those of the commits that were made meanwhile."""
        return self.committed | _files_by_path(self.after)

    @cached_property
    def was_cleaned(self) -> bool:
        instants = [*self.after.timeline.instants, *self.after.history.archive.instants]
        return any(instant.action in _DELETING_ACTIONS for instant in instants)

    @cached_property
    def is_being_cleaned(self) -> bool:
        removals = self.after.timeline.of_action(*_DELETING_ACTIONS)
        is_pending = any(instant.state is not InstantState.COMPLETED for instant in removals)
        return is_pending or removals != self.before.timeline.of_action(*_DELETING_ACTIONS)

    def was_pending(self, time: str) -> bool:
        return time in self.before.timeline.pending or time in self.after.timeline.pending


def _sizes_by_path(listed: FileListing) -> dict[str, int]:
    return {
        join_path(folder, name): size
        for folder, sizes in listed.items()
        for name, size in sizes.items()
    }


def _with_archive(state: TableState) -> TableState:
    return replace(state, files=state.files_with_archive)


def _files_by_path(state: TableState) -> dict[str, AnyFile]:
    return {file.path: file for file in state.files.all_files()}


def _list_from_metadata_table(
    state: TableState,
) -> FileListing | CorruptError | UnsupportedError | None:
    """The files that the metadata table lists, or why it cannot be read; None if there is none."""
    if FILES not in state.config.metadata_partitions:
        return None
    try:
        if open_view(MetadataFolder(state.storage), None) is None:
            return None  # Spark lists the folders then
        listed = MetadataTable(state.storage).list_files(state.config, state.timeline)
    except (CorruptError, UnsupportedError) as error:
        return error
    if listed is None:
        return CorruptError("the metadata table lacks a commit, whose rows Spark will miss")
    return listed


def _find_lost_files(listing: _TableListing) -> Iterator[Finding]:
    """Find the committed files that are missing, or have the wrong size."""
    for path, file in listing.committed.items():
        size = listing.sizes.get(path)
        if size is None and _is_needed(listing, file):
            message = f"{path} is missing, though a completed commit wrote it"
            yield Finding("missing_file", message, path)
        elif size is not None and not _is_right_size(listing, file, size):
            message = f"{path} has {size} bytes, but its commit wrote {file.size}"
            yield Finding("wrong_size", message, path)


def _find_lost_history(state: TableState) -> Iterator[Finding]:
    """Find the files of the extended history that are missing, or have the wrong size."""
    storage = state.storage
    extended = state.extended_history()
    if not extended.num_files:
        return
    try:
        index = extended.read_index(storage).to_pydict()
    except MissingInstantError:
        if state.extended_history().time == extended.time:
            raise
        return
    # In this order, since a clean may be moving them.
    sizes = _sizes_by_path(list_folders(storage))
    sizes |= _sizes_by_path(list_folders(storage, MOVED_FOLDER))
    if replace(state, history=state.history_now()).extended_history() != extended:
        return  # a clean has given files up meanwhile
    for path, size in zip(index["path"], index["size"], strict=True):
        moved = moved_path(path)
        if path not in sizes:
            yield Finding("missing_file", f"{moved} is missing, though the history keeps it", moved)
        elif sizes[path] < size:
            yield Finding("wrong_size", f"{moved} has {sizes[path]} of its {size} bytes", moved)


def _is_needed(listing: _TableListing, file: AnyFile) -> bool:
    """Whether a file must exist. Until a cleaner has run, those of every active commit must."""
    is_active = any(time in listing.after.timeline.commits for time in file.writers)
    return file.path in listing.in_use or (is_active and not listing.was_cleaned)


def _is_right_size(listing: _TableListing, file: AnyFile, size: int) -> bool:
    may_grow = isinstance(file.name, LogName) and listing.before.config.version <= 6
    return not file.size or size == file.size or (may_grow and size > file.size)


def _find_orphan_files(listing: _TableListing) -> Iterator[Finding]:
    """Find the files that no commit wrote, and that Spark could take for data."""
    for path in listing.sizes:
        # A write that failed meanwhile took its files away before its instant.
        if _is_orphan(listing, path) and listing.storage.modified(path):
            message = f"no commit wrote {path}, but Spark could take it for data"
            yield Finding("stray_file", message, path)


def _is_orphan(listing: _TableListing, path: str) -> bool:
    known, name = listing.known.get(path), _parse_path(path)
    if known and known.writers:
        return False
    if isinstance(name, LogName):
        return _holds_committed_rows(listing, path)
    if name is None:
        text = path.rpartition("/")[2]
        is_base_file = text.endswith(_BASE_EXTENSIONS) and not text.startswith(".")
        return is_base_file or looks_like_data(text)
    # Even with an instant that never completed, it will pass for committed after archival.
    return not listing.was_pending(name.instant) and not _predates_archive(listing, name.instant)


def _holds_committed_rows(listing: _TableListing, path: str) -> bool:
    """Whether a log that no commit names has a block that readers would apply.

    Readers go by the times in a log's blocks, and rollbacks leave logs that no commit names.
    """
    try:
        blocks = scan_blocks(listing.storage.read(path))
    except FileNotFoundError:
        return False
    history = listing.before.history
    return any(
        block.type != BlockType.COMMAND and history.find_commit(block.instant) for block in blocks
    )


def _predates_archive(listing: _TableListing, time: str) -> bool:
    """Whether a time is before the oldest commit that the archive still has."""
    history = listing.after.history
    archived = (commit.requested for commit in history.archived_commits())
    first = history.find_commit(min(archived, default=history.timeline.start))
    return first is not None and time < first.requested and not history.commit(first).is_first


def _parse_path(path: str) -> BaseName | LogName | None:
    return parse_file_name(path.rpartition("/")[2])


def _find_missing_partition_markers(listing: _TableListing) -> Iterator[Finding]:
    for partition in sorted({file.partition for file in listing.in_use.values()}):
        names = listing.folders.get(partition)
        if names and not any(name.startswith(PARTITION_MARKER) for name in names):
            path = join_path(partition, PARTITION_MARKER)
            message = f"{path} is missing, so Spark may pass over the partition"
            yield Finding("missing_partition_marker", message, path)


def _find_future_commits(state: TableState, now: datetime) -> Iterator[Finding]:
    """Find the commits whose dates put them out of order with those that Spark will make."""
    latest = format_time(state.zone.latest_wall_time(now + MAX_CLOCK_SKEW))
    for commit in state.timeline.commits.values():
        if commit.effective > latest:
            yield Finding(
                "future_commit",
                f"the commit {commit.requested} is dated in the future, by a wrong clock or time "
                "zone; it can hide what Spark writes to the table before that time",
                state.timeline.path(commit),
            )


def _check_metadata_table(listing: _TableListing, report: ReportBuilder) -> None:
    if isinstance(listing.indexed, UnsupportedError):
        report.warn(f"the metadata table was not read: {listing.indexed}")
    elif isinstance(listing.indexed, CorruptError):
        report.add([Finding("metadata_table", str(listing.indexed))])
    elif listing.indexed is not None:
        report.add(_find_metadata_differences(listing, listing.indexed))


def _find_metadata_differences(listing: _TableListing, listed: FileListing) -> Iterator[Finding]:
    """Find where the metadata table's list of files differs from the commits and the folders."""
    indexed = _sizes_by_path(listed)
    for path, file in listing.in_use.items():
        if path not in indexed and file.size:
            yield Finding("metadata_table", f"the metadata table does not list {path}", path)
        elif path in indexed and not _is_right_size(listing, file, indexed[path]):
            message = f"the metadata table gives {path} {indexed[path]} bytes, not {file.size}"
            yield Finding("metadata_table", message, path)
    if listing.is_being_cleaned:
        return  # files go before the metadata table hears of it
    for path in sorted(indexed.keys() - listing.sizes.keys() - listing.in_use.keys()):
        name = _parse_path(path)
        if name and listing.before.timeline.is_committed(name.instant):
            yield Finding("metadata_table", f"the metadata table lists {path}, which is gone", path)


class _RowCheck:
    """Reads every row of the latest snapshot, and looks for keys that are there twice.

    Only a hash of each key is kept. Slices with a hash that repeats are read again for their keys.
    """

    def __init__(self, snapshot: Snapshot, runtime: Runtime, report: ReportBuilder) -> None:
        own_memory = MemoryBudget(min(runtime.memory.working_bytes, 2 * _CACHE_BYTES))
        self._reader = SnapshotReader(snapshot, own_memory)  # whose cache starts empty
        self._config = snapshot.config
        self._runtime = runtime
        self._report = report

    def run(self, slices: Iterable[FileSlice]) -> None:
        """Check these slices, which must come partition by partition."""
        memory, results = self._runtime.memory, self._runtime.map(self._read, slices)
        with memory.reserve(2 * memory.working_bytes), closing(results):
            for partition, group in groupby(results, self._scope):
                together = list(group)
                for result in together:
                    self._record(result)
                self._find_duplicates(partition, together)

    def _scope(self, result: _SliceResult) -> str | None:
        """The partition within which a slice's keys must be unique; None for the whole table."""
        return None if self._config.global_keys else result.slice.partition

    def _record(self, result: _SliceResult) -> None:
        self._report.add(result.damage + result.misplaced)
        if result.warning:
            self._report.warn(result.warning)
        elif not result.damage:
            self._report.num_files += len(result.slice.files)
            self._report.num_rows += result.num_rows

    def _read(self, one: FileSlice) -> _SliceResult:
        num_rows, hashes = 0, [_NO_HASHES]
        try:
            if one.logs:  # as a scan does, whether or not any of their blocks count
                check_mergeable(self._reader)
            for rows in read_slice(self._reader, one):
                num_rows += rows.num_rows
                if self._config.key:
                    hashes.append(hash_strings(self._reader.record_keys(rows)))
            misplaced = tuple(check_positions(self._reader, one))
        except MissingFileError as error:
            return _SliceResult(one, warning=f"{error.path} was removed before it could be read")
        except UnsupportedError as error:
            return _SliceResult(
                one, damage=(Finding("unsupported", str(error), one.files[0].path),)
            )
        except _DAMAGE_ERRORS as error:
            damage = tuple(self._damaged_files(one)) or (_unreadable_finding(one, error),)
            return _SliceResult(one, damage=damage)
        return _SliceResult(one, num_rows, np.concatenate(hashes), misplaced=misplaced)

    def _damaged_files(self, one: FileSlice) -> Iterator[Finding]:
        """Find which files of a slice are damaged, by reading each of them alone."""
        bases = [replace(one, logs=())] if one.base else []
        for alone in bases + [replace(one, base=None, logs=(log,)) for log in one.logs]:
            try:
                with suppress(UnsupportedError):
                    sum(rows.num_rows for rows in read_slice(self._reader, alone))
            except _DAMAGE_ERRORS as error:
                yield _unreadable_finding(alone, error)

    def _find_duplicates(self, partition: str | None, results: list[_SliceResult]) -> None:
        hashes = np.concatenate([result.hashes for result in results])
        hashes.sort()
        repeated = np.unique(hashes[1:][hashes[1:] == hashes[:-1]])
        if not len(repeated):
            return
        suspects = [one.slice for one in results if np.isin(one.hashes, repeated).any()]
        found = self._runtime.map(partial(self._keys_among, repeated), suspects)
        counts = pa.concat_tables(found).group_by("key").aggregate([([], "count_all")])
        duplicates = counts.filter(pc.field("count_all") > 1).sort_by("key")
        listed = duplicates.slice(0, MAX_FINDINGS_PER_KIND).to_pylist()
        self._report.add(
            _duplicate_finding(row["key"], row["count_all"], partition) for row in listed
        )
        self._report.count_unlisted("duplicate_key", duplicates.num_rows - len(listed))

    def _keys_among(self, hashes: Hashes, one: FileSlice) -> pa.Table:
        columns = (
            [RECORD_KEY] if self._config.has_meta_fields else top_level_columns(*self._config.key)
        )
        found = [pa.table({"key": pa.array([], pa.string())})]
        with suppress(MissingFileError):  # a cleaner has run since the first reading
            for piece in open_slice(self._reader, one, columns):
                for keys in map(self._reader.record_keys, piece):
                    is_wanted = pa.array(np.isin(hash_strings(keys), hashes))
                    found.append(pa.table({"key": keys}).filter(is_wanted))
        return pa.concat_tables(found)


@dataclass(frozen=True)
class _SliceResult:
    """What reading one file slice showed: the hashes of its keys, or why it could not be read."""

    slice: FileSlice
    num_rows: int = 0
    hashes: Hashes = field(default_factory=_NO_HASHES.copy)
    damage: tuple[Finding, ...] = ()
    warning: str = ""
    misplaced: tuple[Finding, ...] = ()
    """Wrong record positions, which do not keep the rows from being read."""


def _unreadable_finding(one: FileSlice, error: Exception) -> Finding:
    path = one.files[0].path
    message = str(error) if isinstance(error, CorruptError) else f"cannot read {path}: {error}"
    return Finding("unreadable", message, path)


def _duplicate_finding(key: str, count: int, partition: str | None) -> Finding:
    place = partition or "the table"
    message = f'the key "{key}" has {count} rows in {place}; an upsert of it leaves one'
    return Finding("duplicate_key", message, partition, key)
