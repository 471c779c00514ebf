"""One look at a table's timeline, metadata table and folders, while writers go on."""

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
from hudi_flight_engine.arrow.hashing import Hashes, hash_strings
from hudi_flight_engine.errors import CorruptError, SchemaMismatchError, UnsupportedError
from hudi_flight_engine.format.file_names import (
    PARTITION_MARKER,
    BaseName,
    LogName,
    looks_like_data,
    parse_file_name,
)
from hudi_flight_engine.format.log_blocks import BlockType, scan_blocks
from hudi_flight_engine.metadata import MetadataTable
from hudi_flight_engine.metadata.partitions import FILES
from hudi_flight_engine.metadata.view import MetadataFolder, open_view
from hudi_flight_engine.read.decoder import MissingFileError
from hudi_flight_engine.read.file_group_reader import open_slice, read_slice
from hudi_flight_engine.read.reader import SnapshotReader
from hudi_flight_engine.runtime.cache import cached_property
from hudi_flight_engine.runtime.memory import MemoryBudget
from hudi_flight_engine.runtime.runtime import Runtime
from hudi_flight_engine.schema.columns import RECORD_KEY
from hudi_flight_engine.services.verify.indexes import check_indexes
from hudi_flight_engine.services.verify.report import (
    MOST_OF_A_KIND,
    Finding,
    ReportBuilder,
    Verification,
)
from hudi_flight_engine.storage.base import Storage, join_path
from hudi_flight_engine.timeline.file_system_view import (
    AnyFile,
    FileListing,
    FileSlice,
    list_folders,
)
from hudi_flight_engine.timeline.instants import CLEAN, RESTORE, ROLLBACK, InstantState
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.timeline.state import StateLoader, TableState
from hudi_flight_engine.timeline.table_properties import check_not_dropped
from hudi_flight_engine.timeline.times import MAX_CLOCK_SKEW, format_time

_REMOVERS = CLEAN, RESTORE, ROLLBACK


class TableListing:
    """The listings lie between two readings of the timeline, and only what both bear out counts.

    Nothing comes from a cache, which would hide what has happened to a file since.
    """

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        loader = StateLoader(storage, list_files=lambda config, timeline: None)
        self.before = _with_archive(loader.current())
        self.indexed = _metadata_listing(self.before)
        """None if there is no metadata table."""
        self.folders = list_folders(storage)
        self.after = _with_archive(loader.current())
        self.snapshot = Snapshot(self.before)
        self.sizes = sizes_by_path(self.folders)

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
        """Also has the files of commits that were made meanwhile."""
        return self.committed | _files_by_path(self.after)

    @cached_property
    def was_cleaned(self) -> bool:
        instants = [*self.after.timeline.instants, *self.after.history.archive.instants]
        return any(instant.action in _REMOVERS for instant in instants)

    @cached_property
    def is_being_cleaned(self) -> bool:
        removals = self.after.timeline.of_action(*_REMOVERS)
        is_pending = any(instant.state is not InstantState.COMPLETED for instant in removals)
        return is_pending or removals != self.before.timeline.of_action(*_REMOVERS)

    def was_pending(self, time: str) -> bool:
        return time in self.before.timeline.pending or time in self.after.timeline.pending


def sizes_by_path(listed: FileListing) -> dict[str, int]:
    return {
        join_path(folder, name): size
        for folder, sizes in listed.items()
        for name, size in sizes.items()
    }


def _with_archive(state: TableState) -> TableState:
    return replace(state, files=state.files_with_archive)


def _files_by_path(state: TableState) -> dict[str, AnyFile]:
    return {
        file.path: file
        for name in state.files.partitions
        for file in state.files.in_partition(name)
    }


def _metadata_listing(state: TableState) -> FileListing | CorruptError | UnsupportedError | None:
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


def verify(storage: Storage, runtime: Runtime) -> Verification:
    report = ReportBuilder()
    try:
        _check(TableListing(storage), runtime, report)
    except CorruptError as error:  # in the properties or the timeline, on which all else rests
        report.add([Finding("unreadable", str(error))])
    check_not_dropped(storage)
    return report.result()


def _check(survey: TableListing, runtime: Runtime, report: ReportBuilder) -> None:
    lost = list(lost_files(survey))
    report.add(lost)
    report.add(stray_files(survey))
    report.add(missing_markers(survey))
    report.add(future_commits(survey.before, runtime.clock()))
    _check_metadata_table(survey, report)

    reported = {finding.path for finding in lost}
    slices = survey.snapshot.all_slices()
    whole = [one for one in slices if reported.isdisjoint(file.path for file in one.files)]
    if whole:  # a table with no rows may have no schema either
        RowCheck(survey.snapshot, runtime, report).run(whole)
    if report.result().totals.keys() <= {"duplicate_key", "stray_file", "future_commit"}:
        check_indexes(survey.storage, runtime, report)


def _check_metadata_table(survey: TableListing, report: ReportBuilder) -> None:
    if isinstance(survey.indexed, UnsupportedError):
        report.warn(f"the metadata table was not read, for lack of support: {survey.indexed}")
    elif isinstance(survey.indexed, CorruptError):
        report.add([Finding("metadata_table", str(survey.indexed))])
    elif survey.indexed is not None:
        report.add(metadata_differences(survey, survey.indexed))


_BASE_EXTENSIONS = (".parquet", ".orc")


def lost_files(survey: TableListing) -> Iterator[Finding]:
    for path, file in survey.committed.items():
        size = survey.sizes.get(path)
        if size is None and _is_needed(survey, file):
            message = f"{path} is missing, though a completed commit wrote it"
            yield Finding("missing_file", message, path)
        elif size is not None and not _is_right_size(survey, file, size):
            message = f"{path} has {size} bytes, but its commit wrote {file.size}"
            yield Finding("wrong_size", message, path)


def stray_files(survey: TableListing) -> Iterator[Finding]:
    for path in survey.sizes:
        # A write that failed meanwhile took its files away before its instant.
        if _is_stray(survey, path) and survey.storage.modified(path):
            message = f"no commit wrote {path}, but Spark could take it for data"
            yield Finding("stray_file", message, path)


def missing_markers(survey: TableListing) -> Iterator[Finding]:
    for partition in sorted({file.partition for file in survey.in_use.values()}):
        names = survey.folders.get(partition)
        if names and not any(name.startswith(PARTITION_MARKER) for name in names):
            path = join_path(partition, PARTITION_MARKER)
            message = f"{path} is missing, so Spark may pass over the partition"
            yield Finding("missing_partition_marker", message, path)


def metadata_differences(survey: TableListing, listed: FileListing) -> Iterator[Finding]:
    indexed = sizes_by_path(listed)
    for path, file in survey.in_use.items():
        if path not in indexed and file.size:
            yield Finding("metadata_table", f"the metadata table does not list {path}", path)
        elif path in indexed and not _is_right_size(survey, file, indexed[path]):
            message = f"the metadata table gives {path} {indexed[path]} bytes, not {file.size}"
            yield Finding("metadata_table", message, path)
    if survey.is_being_cleaned:
        return  # files go before the metadata table hears of it
    for path in sorted(indexed.keys() - survey.sizes.keys() - survey.in_use.keys()):
        name = _name(path)
        if name and survey.before.timeline.is_committed(name.instant):
            yield Finding("metadata_table", f"the metadata table lists {path}, which is gone", path)


def _is_needed(survey: TableListing, file: AnyFile) -> bool:
    """Until a cleaner has run, time travel needs the files of every active commit."""
    is_active = any(time in survey.after.timeline.commits for time in file.writers)
    return file.path in survey.in_use or (is_active and not survey.was_cleaned)


def _is_right_size(survey: TableListing, file: AnyFile, size: int) -> bool:
    may_grow = isinstance(file.name, LogName) and survey.before.config.version == 6
    return not file.size or size == file.size or (may_grow and size > file.size)


def _is_stray(survey: TableListing, path: str) -> bool:
    known, name = survey.known.get(path), _name(path)
    if known and known.writers:
        return False
    if isinstance(name, LogName):
        return _holds_committed_rows(survey, path)
    if name is None:
        text = path.rpartition("/")[2]
        is_base_file = text.endswith(_BASE_EXTENSIONS) and not text.startswith(".")
        return is_base_file or looks_like_data(text)
    # Even with an instant that never completed, it will pass for committed after archival.
    return not survey.was_pending(name.instant) and not _is_forgotten(survey, name.instant)


def _holds_committed_rows(survey: TableListing, path: str) -> bool:
    """Readers go by the times in a log's blocks, and rollbacks leave logs that no commit names."""
    try:
        blocks = scan_blocks(survey.storage.read(path))
    except FileNotFoundError:
        return False
    history = survey.before.history
    return any(
        block.type != BlockType.COMMAND and history.find_commit(block.instant) for block in blocks
    )


def _is_forgotten(survey: TableListing, time: str) -> bool:
    """Whether the time is before all that the archive still tells."""
    history = survey.after.history
    archived = (commit.requested for commit in history.archived_commits())
    first = history.find_commit(min(archived, default=history.timeline.start))
    return first is not None and time < first.requested and not history.commit(first).is_first


def _name(path: str) -> BaseName | LogName | None:
    return parse_file_name(path.rpartition("/")[2])


def future_commits(state: TableState, now: datetime) -> Iterator[Finding]:
    latest = format_time(state.zone.latest_wall_time(now + MAX_CLOCK_SKEW))
    for commit in state.timeline.commits.values():
        if commit.effective > latest:
            yield Finding(
                "future_commit",
                f"the commit {commit.requested} is dated in the future, by a wrong clock or time "
                "zone; it can hide what Spark writes to the table before that time",
                state.timeline.path(commit),
            )


# TODO fold into a docstring (services.verify.rows):
# Reading every row of the latest snapshot, and looking for keys that are there twice.
#
# Only a hash of each key is kept. Slices with a hash that repeats are read again for their keys.


_CACHE_BYTES = 128 << 20
_DAMAGE = (CorruptError, SchemaMismatchError, pa.ArrowInvalid)
_NO_HASHES: Hashes = np.empty(0, np.uint64)


@dataclass(frozen=True)
class _Reading:
    slice: FileSlice
    num_rows: int = 0
    hashes: Hashes = field(default_factory=_NO_HASHES.copy)
    damage: tuple[Finding, ...] = ()
    warning: str = ""


class RowCheck:
    def __init__(self, snapshot: Snapshot, runtime: Runtime, report: ReportBuilder) -> None:
        self._reader = SnapshotReader(
            snapshot, MemoryBudget(min(runtime.memory.working_bytes, 2 * _CACHE_BYTES))
        )
        self._config = snapshot.config
        self._runtime = runtime
        self._report = report

    def run(self, slices: Iterable[FileSlice]) -> None:
        """The slices come partition by partition."""
        memory, readings = self._runtime.memory, self._runtime.map(self._read, slices)
        with memory.reserve(2 * memory.working_bytes), closing(readings):
            for partition, group in groupby(readings, self._scope):
                together = list(group)
                for reading in together:
                    self._note(reading)
                self._find_duplicates(partition, together)

    def _scope(self, reading: _Reading) -> str | None:
        return None if self._config.global_keys else reading.slice.partition

    def _note(self, reading: _Reading) -> None:
        self._report.add(reading.damage)
        if reading.warning:
            self._report.warn(reading.warning)
        elif not reading.damage:
            self._report.num_files += len(reading.slice.files)
            self._report.num_rows += reading.num_rows

    def _read(self, one: FileSlice) -> _Reading:
        num_rows, hashes = 0, [_NO_HASHES]
        try:
            for rows in read_slice(self._reader, one):
                num_rows += rows.num_rows
                if self._config.key:
                    hashes.append(hash_strings(self._reader.record_keys(rows)))
        except MissingFileError as error:
            return _Reading(one, warning=f"{error.path} was removed before it could be read")
        except UnsupportedError as error:
            return _Reading(one, warning=f"rows were not read, for lack of support: {error}")
        except _DAMAGE as error:
            damage = tuple(self._damaged_files(one)) or (_unreadable(one, error),)
            return _Reading(one, damage=damage)
        return _Reading(one, num_rows, np.concatenate(hashes))

    def _damaged_files(self, one: FileSlice) -> Iterator[Finding]:
        """Reading a slice stops at the first fault, so each file is tried alone."""
        bases = [replace(one, logs=())] if one.base else []
        for alone in bases + [replace(one, base=None, logs=(log,)) for log in one.logs]:
            try:
                with suppress(UnsupportedError):
                    sum(rows.num_rows for rows in read_slice(self._reader, alone))
            except _DAMAGE as error:
                yield _unreadable(alone, error)

    def _find_duplicates(self, partition: str | None, readings: list[_Reading]) -> None:
        hashes = np.concatenate([reading.hashes for reading in readings])
        hashes.sort()
        repeated = np.unique(hashes[1:][hashes[1:] == hashes[:-1]])
        if not len(repeated):
            return
        suspects = [one.slice for one in readings if np.isin(one.hashes, repeated).any()]
        found = self._runtime.map(partial(self._keys_among, repeated), suspects)
        counts = pa.concat_tables(found).group_by("key").aggregate([([], "count_all")])
        duplicates = counts.filter(pc.field("count_all") > 1).sort_by("key")
        listed = duplicates.slice(0, MOST_OF_A_KIND).to_pylist()
        self._report.add(_duplicate(row["key"], row["count_all"], partition) for row in listed)
        self._report.count_unlisted("duplicate_key", duplicates.num_rows - len(listed))

    def _keys_among(self, hashes: Hashes, one: FileSlice) -> pa.Table:
        columns = (
            [RECORD_KEY] if self._config.has_meta_fields else top_level_columns(*self._config.key)
        )
        found = [pa.table({"key": pa.array([], pa.string())})]
        with suppress(MissingFileError):  # a cleaner has been since the first reading
            for piece in open_slice(self._reader, one, columns):
                for keys in map(self._reader.record_keys, piece):
                    is_wanted = pa.array(np.isin(hash_strings(keys), hashes))
                    found.append(pa.table({"key": keys}).filter(is_wanted))
        return pa.concat_tables(found)


def _unreadable(one: FileSlice, error: Exception) -> Finding:
    path = one.files[0].path
    message = str(error) if isinstance(error, CorruptError) else f"cannot read {path}: {error}"
    return Finding("unreadable", message, path)


def _duplicate(key: str, count: int, partition: str | None) -> Finding:
    place = partition or "the table"
    message = f'the key "{key}" has {count} rows in {place}; an upsert of it leaves one'
    return Finding("duplicate_key", message, partition, key)
