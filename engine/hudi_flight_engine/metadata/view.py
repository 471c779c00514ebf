"""A view of the metadata table: its timeline and its files, as one listing showed them.

Everything that reads or writes the metadata table starts from a `MetadataView`. This module also
finds the latest slice of each file group, and merges that of the `files` partition.

The metadata table commits an instant just before the data table does. So what an instant wrote
*counts* only once both timelines have completed it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import lru_cache, partial
from typing import NamedTuple

import pyarrow as pa

from hudi_flight_engine.config.properties_file import parse_properties
from hudi_flight_engine.config.table_config import PROPERTIES_FILE, VERSIONS, TableConfig
from hudi_flight_engine.errors import CorruptError, NotFoundError, UnsupportedError
from hudi_flight_engine.format.file_names import BaseName, LogName, parse_listed_name
from hudi_flight_engine.format.timeline_records import decode_record
from hudi_flight_engine.metadata.files_partition import (
    FilesBase,
    FilesLogBlock,
    decode_files_base,
    decode_files_log,
    merge_listings,
)
from hudi_flight_engine.metadata.partitions import FILES
from hudi_flight_engine.metadata.payload import new_payload_schema
from hudi_flight_engine.runtime.cache import cached_property
from hudi_flight_engine.runtime.threads import concurrent_map
from hudi_flight_engine.storage.base import (
    ByteRange,
    FolderListing,
    Storage,
    TaggedBytes,
    join_path,
)
from hudi_flight_engine.timeline.file_system_view import AnyFile, BaseFile, DataFile, LogFile
from hudi_flight_engine.timeline.instants import (
    COMPACTION,
    DELTA_COMMIT,
    ActiveTimeline,
    Instant,
    InstantState,
    list_timeline,
    load_config_and_timeline,
)
from hudi_flight_engine.timeline.table_properties import read_properties

METADATA_FOLDER = ".hoodie/metadata"
FILES_FILE_ID = "files-0000-0"
BUILD_SUFFIX = "010"
"""What version 6 appends to the time of an instant that builds a partition."""

_TIME_DIGITS = 17
_UNFINISHED = InstantState.REQUESTED, InstantState.INFLIGHT
_parse_name = lru_cache(maxsize=1 << 14)(parse_listed_name)


@dataclass(frozen=True)
class MetadataView:
    """The metadata table at one moment. Call `reload` to see later commits."""

    folder: Storage
    config: TableConfig
    """The metadata table's own properties. `timeline` is its own too, not the data table's."""
    timeline: ActiveTimeline
    cache: _DecodedFiles
    stale_plans: tuple[Instant, ...] = ()
    """Compaction plans that were stored too late to count, and are left out of the timeline."""
    prefetched: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    """The size of each file, for the partitions that `prefetch_listings` listed."""

    def prefetch_listings(self, partitions: Sequence[str]) -> MetadataView:
        """Return a view that has listed these partitions, all at once in an object store."""
        if self.folder.is_local:
            return self
        found = concurrent_map(self.folder, self.sizes, partitions)
        return replace(self, prefetched=dict(zip(partitions, found, strict=True)))

    def sizes(self, partition: str) -> Mapping[str, int]:
        """Return the size of each file in a partition, by name."""
        return self.prefetched.get(partition) or self.folder.listing(partition).files

    @cached_property
    def names(self) -> list[BaseName | LogName]:
        """The files of the `files` partition."""
        listed = self.prefetched.get(FILES) or self.folder.names(FILES)
        names = list(filter(None, (_parse_name(metadata_path(FILES), name) for name in listed)))
        if len({name.file_id for name in names}) > 1:
            raise UnsupportedError(
                "a metadata table with several file groups of files is not supported; use Spark to "
                "delete it and build it again"
            )
        return names

    @property
    def file_id(self) -> str:
        """The id of the one file group of the `files` partition."""
        return self.names[0].file_id if self.names else FILES_FILE_ID

    @cached_property
    def latest(self) -> FilesSlice:
        """The newest complete slice of `files`, with the logs of any compaction pending on it."""
        bases = [
            name
            for name in self.names
            if isinstance(name, BaseName) and self.timeline.is_committed(name.instant)
        ]
        base = max(bases, key=lambda name: (name.instant, name.token), default=None)
        start = base.instant if base else ""
        logs = [
            name
            for name in self.names
            if isinstance(name, LogName) and self.slice_time(name.instant) >= start
        ]
        return FilesSlice(base, sorted(logs, key=lambda name: name.order))

    @property
    def schema(self) -> str:
        """The table's payload schema, which is that of the base file of `files`."""
        base = self.latest.base
        return self.read_base(base).schema if base else new_payload_schema(self.config.version)

    def slice_time(self, instant: str) -> str:
        """Return the time that decides which slice an instant's files belong to.

        They belong to the newest slice that starts at or before it. From version 8 on, that is a
        deltacommit's completion time.
        """
        commit = self.timeline.commits.get(instant)
        # A compaction starts a slice, and may complete after the time that the next one takes.
        if commit is None or commit.action != DELTA_COMMIT:
            return instant
        return instant if instant <= self._last_version_6_instant else commit.effective

    def log_writer(self, log: LogName) -> str:
        """Return the instant that wrote a log, or "" if the log is named after its base file."""
        is_version_6 = self.config.version == 6 or log.instant == self.latest.base_instant
        return "" if is_version_6 else log.instant

    def read_base(self, name: BaseName) -> FilesBase:
        """Decode a base file of the `files` partition, or take it from the cache."""
        base = self.cache.bases.get(name)
        if base is None:
            base = decode_files_base(self._read(name), metadata_path(path_in_files(name)))
            # A new base file ends the use of everything before it.
            self.cache.bases, self.cache.logs = {name: base}, {}
        return base

    def read_log(self, name: LogName) -> list[FilesLogBlock]:
        """Decode a log of the `files` partition, or take it from the cache."""
        blocks = self.cache.logs.get(name)
        if blocks is None:
            writer, path = self.log_writer(name), metadata_path(path_in_files(name))
            blocks = list(decode_files_log(self._read(name), path, writer))
            if blocks and all(map(self._is_final, blocks)):
                self.cache.logs[name] = blocks
        return blocks

    def reload(self) -> MetadataView:
        """List the timeline again, and return a view of what it shows now."""
        try:
            timeline = list_timeline(self.folder, self.config, self.timeline)
        except NotFoundError:  # which would say that the table itself is gone
            raise CorruptError("the metadata table has been removed") from None
        return _make_view(self.folder, self.config, timeline, self)

    @cached_property
    def _last_version_6_instant(self) -> str:
        """The last instant with a suffix, as only version 6 has them.

        An upgrade gives such instants and those before them completion times that mean nothing.
        """
        return max((time for time in self.timeline.commits if len(time) > _TIME_DIGITS), default="")

    def _is_final(self, block: FilesLogBlock) -> bool:
        """Whether a block may be cached. A file may be half written until its instant completes."""
        return not block.damage and self.timeline.is_committed(block.instant)

    def _read(self, name: BaseName | LogName) -> bytes:
        try:
            return self.folder.read(path_in_files(name))
        except FileNotFoundError:
            raise CorruptError(f"{metadata_path(path_in_files(name))} is missing") from None


class FilesSlice(NamedTuple):
    """A slice of the `files` partition: a base file and the logs that apply to it, in order."""

    base: BaseName | None
    logs: list[LogName]

    @property
    def base_instant(self) -> str:
        return self.base.instant if self.base else ""


@dataclass
class _DecodedFiles:
    """A cache of the `files` partition, which each view passes on to the next.

    Threads share it without a lock; at worst two decode the same file.
    """

    bases: dict[BaseName, FilesBase] = field(default_factory=dict)
    logs: dict[LogName, list[FilesLogBlock]] = field(default_factory=dict)
    without_listings: set[str] = field(default_factory=set)
    """Instants that are known to have written only to other partitions."""


def open_view(folder: Storage, previous: MetadataView | None) -> MetadataView | None:
    """List the metadata table. The `previous` view spares reading what has not changed.

    Returns None if the table is gone or was never finished; Spark then lists folders too.
    """
    expected, known = (previous.config, previous.timeline) if previous else (None, None)
    try:
        found = load_config_and_timeline(folder, partial(_read_config, folder), expected, known)
    except NotFoundError:
        return None
    view = _make_view(folder, *found, previous)
    return view if view.timeline.commits else None


def _make_view(
    folder: Storage, config: TableConfig, timeline: ActiveTimeline, previous: MetadataView | None
) -> MetadataView:
    if stale := _find_stale_plans(timeline):
        names = {one.in_state(state).file_name for one in stale for state in _UNFINISHED}
        timeline = ActiveTimeline(timeline.folder, timeline.names - names)
    # Once an instant has been taken back, a file's name may be used again for other contents.
    if previous and previous.timeline.names <= timeline.names:
        return MetadataView(folder, config, timeline, previous.cache, stale)
    return MetadataView(folder, config, timeline, _DecodedFiles(), stale)


def _find_stale_plans(timeline: ActiveTimeline) -> tuple[Instant, ...]:
    """Find plans that a paused server stored after others finished and archived the compaction.

    Such a compaction only looks pending, and its base files must go on counting. Archival never
    passes one that is really pending.
    """
    done = (time for time, one in timeline.commits.items() if one.action != DELTA_COMMIT)
    limit = min(timeline.start, max(done, default=""))
    pending = timeline.pending.values()
    return tuple(one for one in pending if one.action == COMPACTION and one.requested < limit)


def _read_config(folder: Storage) -> TableConfig:
    properties = read_properties(folder)
    if properties is None:
        raise NotFoundError(f"{metadata_path(PROPERTIES_FILE)} is missing")
    return _parse_config(properties)


@lru_cache(maxsize=256)
def _parse_config(properties: bytes) -> TableConfig:
    config = TableConfig(parse_properties(properties))
    version = config.text("hoodie.table.version")
    if not version:
        raise CorruptError(f"{metadata_path(PROPERTIES_FILE)} lacks hoodie.table.version")
    if version not in map(str, VERSIONS):
        raise UnsupportedError(
            f"a metadata table of version {version} is not supported; use Spark to bring the table "
            "to version 6, 8 or 9"
        )
    return config


# The file groups of an index


@dataclass(frozen=True)
class MetadataFileGroup:
    """The latest slice of one file group of the metadata table."""

    file_id: str
    base: BaseFile | None
    logs: tuple[LogFile, ...]
    """In the order in which they apply. Some may be of instants that do not count."""

    @property
    def base_instant(self) -> str:
        return self.base.name.instant if self.base else ""

    @property
    def files(self) -> tuple[AnyFile, ...]:
        return (self.base, *self.logs) if self.base else self.logs


def list_file_groups(view: MetadataView, partition: str) -> list[MetadataFileGroup]:
    """List the file groups of an index, in the order in which a key's hash numbers them."""
    bases: dict[str, list[BaseFile]] = defaultdict(list)
    logs: dict[str, list[LogFile]] = defaultdict(list)
    for file_name, size in view.sizes(partition).items():
        name = parse_listed_name(metadata_path(partition), file_name)
        if isinstance(name, LogName):
            logs[name.file_id].append(DataFile(partition, name, size))
        elif isinstance(name, BaseName) and view.timeline.is_committed(name.instant):
            bases[name.file_id].append(DataFile(partition, name, size))

    file_ids = sorted(bases.keys() | logs.keys())
    _check_numbered(partition, file_ids)
    return [
        _latest_file_group(view, file_id, bases[file_id], logs[file_id]) for file_id in file_ids
    ]


def _latest_file_group(
    view: MetadataView, file_id: str, bases: list[BaseFile], logs: list[LogFile]
) -> MetadataFileGroup:
    base = max(bases, key=lambda file: (file.name.instant, file.name.token), default=None)
    start = base.name.instant if base else ""
    later = [log for log in logs if view.slice_time(log.name.instant) >= start]
    return MetadataFileGroup(file_id, base, tuple(sorted(later, key=lambda log: log.name.order)))


def _check_numbered(partition: str, file_ids: list[str]) -> None:
    """Check that file ids such as `record-index-0003-0` are numbered from 0 with no gap."""
    parts = [file_id.split("-") for file_id in file_ids]
    if any(len(one) > 4 for one in parts):
        raise UnsupportedError(
            f"a {partition} with file groups for each partition of the table is not supported; use "
            "Spark to drop that index"
        )
    if not parts or any(one[2:3] != [f"{number:04}"] for number, one in enumerate(parts)):
        raise CorruptError(f"{metadata_path(partition)} lacks a file group")


# The `files` partition


def read_files_slice(
    view: MetadataView, data_timeline: ActiveTimeline, files: FilesSlice, before: str | None = None
) -> dict[str, dict[str, int]]:
    """Merge a slice of the `files` partition, and return its listings.

    The slice must hold every commit since its base file, or every one that completed `before` a
    time. Raises `CorruptError` if one is missing.
    """
    base = view.read_base(files.base).records if files.base else {}
    blocks = _counted_blocks(view, data_timeline, files)
    for block in blocks:
        if block.damage:
            raise CorruptError(block.damage)

    found = {files.base_instant, *(block.instant for block in blocks)}
    for time, commit in view.timeline.commits.items():
        slice_time = view.slice_time(time)
        expected = files.base_instant <= slice_time and (before is None or slice_time < before)
        if expected and time not in found and _counts(view, data_timeline, time):
            _check_wrote_no_listing(view, commit)
    return merge_listings([base, *(block.changes for block in blocks)])


def _counted_blocks(
    view: MetadataView, data_timeline: ActiveTimeline, files: FilesSlice
) -> list[FilesLogBlock]:
    blocks: list[FilesLogBlock] = []
    for log in files.logs:
        writer = view.log_writer(log)
        if writer and not _counts(view, data_timeline, writer):
            continue
        for block in view.read_log(log):
            if block.rolls_back:
                blocks = [earlier for earlier in blocks if earlier.instant != block.rolls_back]
            elif _counts(view, data_timeline, block.instant):
                blocks.append(block)
    return blocks


def _counts(view: MetadataView, data_timeline: ActiveTimeline, instant: str) -> bool:
    """Whether both tables have completed an instant."""
    return (
        bool(instant)
        and instant not in data_timeline.pending
        and view.timeline.is_committed(instant)
    )


def _check_wrote_no_listing(view: MetadataView, commit: Instant) -> None:
    """Check that a commit with no block in the slice wrote none. A lost log would hide rows."""
    if commit.requested in view.cache.without_listings:
        return
    if _wrote_listings(view, commit):
        raise CorruptError(f"{metadata_path(FILES)} lacks what the commit {commit.requested} wrote")
    view.cache.without_listings.add(commit.requested)


def lags_behind(view: MetadataView, data_timeline: ActiveTimeline) -> bool:
    """Whether some writer committed to the data table and ignored the metadata table."""
    mirrored = view.timeline.commits
    # Earlier commits were listed when it was built, or have been archived from it.
    since = min(commit.effective for commit in mirrored.values())
    missing = max(
        (time for time in data_timeline.commits if time > since and time not in mirrored),
        default="",
    )
    # In version 6, a write that was pending when it was built has the earlier time.
    later = (commit for time, commit in mirrored.items() if time > missing)
    return bool(missing) and not any(_is_build(view, commit) for commit in later)


def _is_build(view: MetadataView, commit: Instant) -> bool:
    """Whether a commit built the `files` partition. An index's build has the same suffix."""
    return commit.requested[_TIME_DIGITS:] == BUILD_SUFFIX and _wrote_listings(view, commit)


def _wrote_listings(view: MetadataView, commit: Instant) -> bool:
    path = view.timeline.path(commit)
    try:
        record = decode_record(view.folder.read(path), metadata_path(path))
    except FileNotFoundError:
        raise CorruptError(f"{metadata_path(path)} is missing") from None
    return bool((record.get("partitionToWriteStats") or {}).get(FILES))


# The metadata table's folder


def metadata_path(path: str) -> str:
    """Turn a path in the metadata table into one relative to the data table."""
    return f"{METADATA_FOLDER}/{path}" if path else METADATA_FOLDER


def path_in_files(name: BaseName | LogName) -> str:
    """Return the path of a file of the `files` partition, relative to the metadata table."""
    return join_path(FILES, str(name))


class MetadataFolder:
    """The metadata table's folder, as the `Storage` of a table of its own."""

    def __init__(self, data_storage: Storage) -> None:
        self._data_storage = data_storage
        self.is_local = data_storage.is_local
        self.uri = f"{data_storage.uri}/{METADATA_FOLDER}"

    def check_safe_to_write(self) -> None:
        self._data_storage.check_safe_to_write()

    def names(self, folder: str) -> list[str]:
        return self._data_storage.names(metadata_path(folder))

    def listing(self, folder: str) -> FolderListing:
        return self._data_storage.listing(metadata_path(folder))

    def read(self, path: str) -> bytes:
        return self._data_storage.read(metadata_path(path))

    def read_ranges(self, path: str, ranges: Sequence[ByteRange]) -> list[bytes]:
        return self._data_storage.read_ranges(metadata_path(path), ranges)

    def open(self, path: str) -> pa.NativeFile:
        return self._data_storage.open(metadata_path(path))

    def modified(self, path: str) -> datetime | None:
        return self._data_storage.modified(metadata_path(path))

    def create(self, path: str, data: bytes, *, durable: bool = True) -> None:
        self._data_storage.create(metadata_path(path), data, durable=durable)

    def replace(self, path: str, data: bytes | memoryview) -> None:
        self._data_storage.replace(metadata_path(path), data)

    def touch(self, path: str) -> None:
        self._data_storage.touch(metadata_path(path))

    def output(self, path: str) -> AbstractContextManager[pa.NativeFile]:
        return self._data_storage.output(metadata_path(path))

    def delete(self, paths: Iterable[str]) -> None:
        self._data_storage.delete(map(metadata_path, paths))

    def delete_folder(self, folder: str) -> None:
        self._data_storage.delete_folder(metadata_path(folder))

    def load(self, path: str) -> TaggedBytes | None:
        return self._data_storage.load(metadata_path(path))

    def swap(self, path: str, data: bytes, tag: str | None) -> str | None:
        return self._data_storage.swap(metadata_path(path), data, tag)
