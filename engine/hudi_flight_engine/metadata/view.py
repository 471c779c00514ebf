"""The metadata table as one listing showed it."""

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


def metadata_path(path: str) -> str:
    """A path in the metadata table, relative to the data table."""
    return f"{METADATA_FOLDER}/{path}" if path else METADATA_FOLDER


class MetadataFolder:
    def __init__(self, data_table: Storage) -> None:
        self._outer = data_table
        self.is_local = data_table.is_local
        self.uri = f"{data_table.uri}/{METADATA_FOLDER}"

    def check_safe_to_write(self) -> None:
        self._outer.check_safe_to_write()

    def names(self, folder: str) -> list[str]:
        return self._outer.names(metadata_path(folder))

    def listing(self, folder: str) -> FolderListing:
        return self._outer.listing(metadata_path(folder))

    def read(self, path: str) -> bytes:
        return self._outer.read(metadata_path(path))

    def read_ranges(self, path: str, spans: Sequence[ByteRange]) -> list[bytes]:
        return self._outer.read_ranges(metadata_path(path), spans)

    def open(self, path: str) -> pa.NativeFile:
        return self._outer.open(metadata_path(path))

    def modified(self, path: str) -> datetime | None:
        return self._outer.modified(metadata_path(path))

    def create(self, path: str, data: bytes, *, durable: bool = True) -> None:
        self._outer.create(metadata_path(path), data, durable=durable)

    def replace(self, path: str, data: bytes | memoryview) -> None:
        self._outer.replace(metadata_path(path), data)

    def touch(self, path: str) -> None:
        self._outer.touch(metadata_path(path))

    def output(self, path: str) -> AbstractContextManager[pa.NativeFile]:
        return self._outer.output(metadata_path(path))

    def delete(self, paths: Iterable[str]) -> None:
        self._outer.delete(map(metadata_path, paths))

    def delete_folder(self, folder: str) -> None:
        self._outer.delete_folder(metadata_path(folder))

    def load(self, path: str) -> TaggedBytes | None:
        return self._outer.load(metadata_path(path))

    def swap(self, path: str, data: bytes, tag: str | None) -> str | None:
        return self._outer.swap(metadata_path(path), data, tag)


FILES_FILE_ID = "files-0000-0"
_TIME_DIGITS = 17
BUILD_SUFFIX = "010"
"""After the digits of a time, version 6 says what kind of instant it is."""

_UNFINISHED = InstantState.REQUESTED, InstantState.INFLIGHT
_parse_name = lru_cache(maxsize=1 << 14)(parse_listed_name)


class FilesSlice(NamedTuple):
    """A base file and the logs that apply to it, in order."""

    base: BaseName | None
    logs: list[LogName]

    @property
    def base_instant(self) -> str:
        return self.base.instant if self.base else ""


@dataclass
class _DecodedFiles:
    """Files that were read before. Threads share it; at worst two decode the same file."""

    bases: dict[BaseName, FilesBase] = field(default_factory=dict)
    logs: dict[LogName, list[FilesLogBlock]] = field(default_factory=dict)
    elsewhere: set[str] = field(default_factory=set)
    """Instants that are known to have written only to other partitions."""


@dataclass(frozen=True)
class MetadataView:
    folder: Storage
    config: TableConfig
    """The metadata table's own, as is the timeline."""
    timeline: ActiveTimeline
    decoded: _DecodedFiles
    late_plans: tuple[Instant, ...] = ()
    """Left out of the timeline."""
    listed: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    """The files of the partitions that were listed ahead."""

    def listed_ahead(self, partitions: Sequence[str]) -> "MetadataView":
        """For a step that will list each of these once, and would wait for them in turn."""
        if self.folder.is_local:
            return self
        found = concurrent_map(self.folder, self.sizes, partitions)
        return replace(self, listed=dict(zip(partitions, found, strict=True)))

    def sizes(self, partition: str) -> Mapping[str, int]:
        return self.listed.get(partition) or self.folder.listing(partition).files

    @cached_property
    def names(self) -> list[BaseName | LogName]:
        texts = self.listed.get(FILES) or self.folder.names(FILES)
        names = list(filter(None, (_parse_name(metadata_path(FILES), text) for text in texts)))
        if len({name.file_id for name in names}) > 1:
            raise UnsupportedError("a metadata table with several file groups of files")
        return names

    @property
    def file_id(self) -> str:
        return self.names[0].file_id if self.names else FILES_FILE_ID

    @cached_property
    def latest(self) -> FilesSlice:
        """The newest complete slice, with the logs of any compaction that is pending on it."""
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
            if isinstance(name, LogName) and self.joins_at(name.instant) >= start
        ]
        return FilesSlice(base, sorted(logs, key=lambda name: name.order))

    @property
    def schema(self) -> str:
        base = self.latest.base
        return self.base(base).schema if base else new_payload_schema(self.config.version)

    def joins_at(self, instant: str) -> str:
        """What an instant wrote belongs to the newest slice that starts at or before this time."""
        commit = self.timeline.commits.get(instant)
        # A compaction starts a slice, and may complete after the time that the next one takes.
        if commit is None or commit.action != DELTA_COMMIT or instant <= self._version_6_until:
            return instant
        return commit.effective

    def writer_of(self, log: LogName) -> str:
        """The instant that wrote a log; empty if it is named after its base file instead."""
        is_version_6 = self.config.version == 6 or log.instant == self.latest.base_instant
        return "" if is_version_6 else log.instant

    def base(self, name: BaseName) -> FilesBase:
        base = self.decoded.bases.get(name)
        if base is None:
            base = decode_files_base(self._read(name), metadata_path(path_in_files(name)))
            # A new base file ends the use of everything before it.
            self.decoded.bases, self.decoded.logs = {name: base}, {}
        return base

    def deltas(self, name: LogName) -> list[FilesLogBlock]:
        deltas = self.decoded.logs.get(name)
        if deltas is None:
            writer = self.writer_of(name)
            deltas = list(
                decode_files_log(self._read(name), metadata_path(path_in_files(name)), writer)
            )
            if deltas and all(map(self._is_final, deltas)):
                self.decoded.logs[name] = deltas
        return deltas

    def delete(self, names: Iterable[BaseName | LogName]) -> None:
        self.folder.delete(map(path_in_files, names))

    def relisted(self) -> "MetadataView":
        try:
            timeline = list_timeline(self.folder, self.config, self.timeline)
        except NotFoundError:  # which would say that the table itself is gone
            raise CorruptError("the metadata table has been removed") from None
        return _view(self.folder, self.config, timeline, self)

    @cached_property
    def _version_6_until(self) -> str:
        """The last instant with a suffix, as only version 6 has them.

        An upgrade gives such instants and those before them completion times that mean nothing.
        """
        return max((time for time in self.timeline.commits if len(time) > _TIME_DIGITS), default="")

    def _is_final(self, delta: FilesLogBlock) -> bool:
        """A file may be half written until its instant completes."""
        return not delta.damage and self.timeline.is_committed(delta.instant)

    def _read(self, name: BaseName | LogName) -> bytes:
        try:
            return self.folder.read(path_in_files(name))
        except FileNotFoundError:
            raise CorruptError(f"{metadata_path(path_in_files(name))} is missing") from None


def open_view(folder: Storage, previous: MetadataView | None) -> MetadataView | None:
    """None if the table is gone or was never finished; Spark then lists folders too."""
    expected, known = (previous.config, previous.timeline) if previous else (None, None)
    try:
        found = load_config_and_timeline(folder, partial(_read_config, folder), expected, known)
    except NotFoundError:
        return None
    view = _view(folder, *found, previous)
    return view if view.timeline.commits else None


def path_in_files(name: BaseName | LogName) -> str:
    return join_path(FILES, str(name))


def _view(
    folder: Storage, config: TableConfig, timeline: ActiveTimeline, previous: MetadataView | None
) -> MetadataView:
    if late := _late_plans(timeline):
        names = {one.in_state(state).file_name for one in late for state in _UNFINISHED}
        timeline = ActiveTimeline(timeline.folder, timeline.names - names)
    # Once an instant has been taken back, a file's name may be used again for other contents.
    if previous and previous.timeline.names <= timeline.names:
        return MetadataView(folder, config, timeline, previous.decoded, late)
    return MetadataView(folder, config, timeline, _DecodedFiles(), late)


def _late_plans(timeline: ActiveTimeline) -> tuple[Instant, ...]:
    """A paused server may publish a compaction's plan after others finished and archived it.

    Its base files must go on counting. Archival never passes one that is really pending.
    """
    done = (time for time, one in timeline.commits.items() if one.action != DELTA_COMMIT)
    limit = min(timeline.start, max(done, default=""))
    pending = timeline.pending.values()
    return tuple(one for one in pending if one.action == COMPACTION and one.requested < limit)


def _read_config(folder: Storage) -> TableConfig:
    properties = read_properties(folder)
    if properties is None:
        raise NotFoundError(f"{metadata_path(PROPERTIES_FILE)} is missing")
    return _config(properties)


@lru_cache(maxsize=256)
def _config(properties: bytes) -> TableConfig:
    config = TableConfig(parse_properties(properties))
    version = config.text("hoodie.table.version")
    if not version:
        raise CorruptError(f"{metadata_path(PROPERTIES_FILE)} lacks hoodie.table.version")
    if version not in map(str, VERSIONS):
        raise UnsupportedError(f"a metadata table of version {version}")
    return config


@dataclass(frozen=True)
class MetadataFileGroup:
    file_id: str
    base: BaseFile | None
    logs: tuple[LogFile, ...]
    """In order. Not all of them need count."""

    @property
    def base_instant(self) -> str:
        return self.base.name.instant if self.base else ""

    @property
    def files(self) -> tuple[AnyFile, ...]:
        return (self.base, *self.logs) if self.base else self.logs


def list_file_groups(view: MetadataView, partition: str) -> list[MetadataFileGroup]:
    """In the order by which a key's hash picks one."""
    bases: dict[str, list[BaseFile]] = defaultdict(list)
    logs: dict[str, list[LogFile]] = defaultdict(list)
    for text, size in view.sizes(partition).items():
        name = parse_listed_name(metadata_path(partition), text)
        if isinstance(name, LogName):
            logs[name.file_id].append(DataFile(partition, name, size))
        elif isinstance(name, BaseName) and view.timeline.is_committed(name.instant):
            bases[name.file_id].append(DataFile(partition, name, size))

    file_ids = sorted(bases.keys() | logs.keys())
    _check_numbered(partition, file_ids)
    return [_latest(view, file_id, bases[file_id], logs[file_id]) for file_id in file_ids]


def _latest(
    view: MetadataView, file_id: str, bases: list[BaseFile], logs: list[LogFile]
) -> MetadataFileGroup:
    base = max(bases, key=lambda file: (file.name.instant, file.name.token), default=None)
    start = base.name.instant if base else ""
    later = [log for log in logs if view.joins_at(log.name.instant) >= start]
    return MetadataFileGroup(file_id, base, tuple(sorted(later, key=lambda log: log.name.order)))


def _check_numbered(partition: str, file_ids: list[str]) -> None:
    parts = [file_id.split("-") for file_id in file_ids]
    if any(len(one) > 4 for one in parts):
        raise UnsupportedError(f"a {partition} with file groups for each partition of the table")
    if not parts or any(one[2:3] != [f"{number:04}"] for number, one in enumerate(parts)):
        raise CorruptError(f"{metadata_path(partition)} lacks a file group")


def read_files_slice(
    view: MetadataView, data: ActiveTimeline, files: FilesSlice, before: str | None = None
) -> dict[str, dict[str, int]]:
    """The merged records of a slice that should hold every commit (completed `before` a time)."""
    base = view.base(files.base).records if files.base else {}
    deltas = _counted_deltas(view, data, files)
    for delta in deltas:
        if delta.damage:
            raise CorruptError(delta.damage)

    found = {files.base_instant, *(delta.instant for delta in deltas)}
    for time, commit in view.timeline.commits.items():
        joins_at = view.joins_at(time)
        expected = files.base_instant <= joins_at and (before is None or joins_at < before)
        if expected and time not in found and _counts(view, data, time):
            _check_wrote_elsewhere(view, commit)
    return merge_listings([base, *(delta.changes for delta in deltas)])


def lags_behind(view: MetadataView, data: ActiveTimeline) -> bool:
    """Whether some writer committed to the data table and ignored the metadata table."""
    ours = view.timeline.commits
    # Earlier commits were listed when it was built, or have been archived from it.
    since = min(commit.effective for commit in ours.values())
    lacking = max((time for time in data.commits if time > since and time not in ours), default="")
    # In version 6, a write that was pending when it was built has the earlier time.
    later = (commit for time, commit in ours.items() if time > lacking)
    return bool(lacking) and not any(_is_build(view, commit) for commit in later)


def _is_build(view: MetadataView, commit: Instant) -> bool:
    """Hudi gives the same suffix to the build of an index."""
    return commit.requested[_TIME_DIGITS:] == BUILD_SUFFIX and _wrote_files(view, commit)


def _counts(view: MetadataView, data: ActiveTimeline, instant: str) -> bool:
    """The metadata table commits first, so an instant counts once the data table has followed."""
    return bool(instant) and instant not in data.pending and view.timeline.is_committed(instant)


def _counted_deltas(
    view: MetadataView, data: ActiveTimeline, files: FilesSlice
) -> list[FilesLogBlock]:
    deltas: list[FilesLogBlock] = []
    for log in files.logs:
        writer = view.writer_of(log)
        if writer and not _counts(view, data, writer):
            continue
        for delta in view.deltas(log):
            if delta.rolls_back:
                deltas = [earlier for earlier in deltas if earlier.instant != delta.rolls_back]
            elif _counts(view, data, delta.instant):
                deltas.append(delta)
    return deltas


def _check_wrote_elsewhere(view: MetadataView, commit: Instant) -> None:
    """A lost file would otherwise drop a commit's rows without a word."""
    if commit.requested in view.decoded.elsewhere:
        return
    if _wrote_files(view, commit):
        raise CorruptError(f"{metadata_path(FILES)} lacks what the commit {commit.requested} wrote")
    view.decoded.elsewhere.add(commit.requested)


def _wrote_files(view: MetadataView, commit: Instant) -> bool:
    path = view.timeline.path(commit)
    try:
        record = decode_record(view.folder.read(path), metadata_path(path))
    except FileNotFoundError:
        raise CorruptError(f"{metadata_path(path)} is missing") from None
    return bool((record.get("partitionToWriteStats") or {}).get(FILES))
