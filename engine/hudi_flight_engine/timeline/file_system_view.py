"""A table's committed files, sorted into file groups and file slices.

A file group is all the files that share a file id in a partition. A file slice is the part of a
group that makes up its rows at one time: a base file, and the logs that were written after it.

Commits say which files belong to the table. So an orphan file is never read, and a lost one is an
error rather than missing rows. Only in a table that another engine made do the files of archived
commits come from a listing.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Generic, TypeVar

from hudi_flight_engine.errors import UnsupportedError
from hudi_flight_engine.format.file_names import (
    MARKER_FOLDER,
    BaseName,
    LogName,
    looks_like_data,
    parse_file_name,
    parse_listed_name,
)
from hudi_flight_engine.runtime.cache import cached_property
from hudi_flight_engine.runtime.threads import concurrent_map
from hudi_flight_engine.storage.base import Storage, join_path
from hudi_flight_engine.timeline.commit_metadata import CommitMetadata
from hudi_flight_engine.timeline.history import TableHistory
from hudi_flight_engine.timeline.table_properties import check_not_dropped

FileName = TypeVar("FileName", BaseName, LogName)
FileListing = Mapping[str, Mapping[str, int]]
"""File names and sizes, by partition."""

FileGroupId = tuple[str, str]
"""A partition path and a file id."""


@dataclass(frozen=True)
class DataFile(Generic[FileName]):
    """A base file or a log file."""

    partition: str
    name: FileName
    size: int
    writers: tuple[str, ...] = ()
    """The known commits that wrote to it; archived ones may be missing."""
    previous: str = ""
    """For a base file: the base instant of the slice that it follows."""

    @cached_property
    def path(self) -> str:
        return join_path(self.partition, str(self.name))


BaseFile = DataFile[BaseName]
LogFile = DataFile[LogName]
AnyFile = BaseFile | LogFile


@dataclass
class FileGroup:
    """Every known version of one set of rows: the base files and logs that share a file id."""

    partition: str
    file_id: str
    bases: dict[BaseName, BaseFile] = field(default_factory=dict)
    logs: dict[LogName, LogFile] = field(default_factory=dict)
    replaced_by: tuple[str, ...] = ()
    """The times of the replace commits that ended it."""

    @property
    def files(self) -> list[AnyFile]:
        return [*self.bases.values(), *self.logs.values()]

    def without(self, files: Iterable[AnyFile]) -> FileGroup:
        names = {file.name for file in files}
        bases = {name: file for name, file in self.bases.items() if name not in names}
        logs = {name: file for name, file in self.logs.items() if name not in names}
        return replace(self, bases=bases, logs=logs)

    def add(
        self, name: BaseName | LogName, size: int, writer: str = "", previous: str = ""
    ) -> None:
        """Add a file that the commit at the time `writer` wrote, or that a listing showed."""
        writers: tuple[str, ...] = (writer,) if writer else ()
        if isinstance(name, BaseName):
            self.bases[name] = DataFile(self.partition, name, size, writers, previous)
            return
        if known := self.logs.get(name):  # on HDFS, commits append to a log
            size, writers = max(size, known.size), known.writers + writers
        self.logs[name] = DataFile(self.partition, name, size, writers)


@dataclass(frozen=True)
class FileSlice:
    """The files that hold a file group's rows at one time. The logs are in the order to apply."""

    partition: str
    file_id: str
    base: BaseFile | None
    logs: tuple[LogFile, ...]

    @property
    def group(self) -> tuple[str, str]:
        return self.partition, self.file_id

    @property
    def base_instant(self) -> str:
        return self.files[0].name.instant

    @property
    def files(self) -> tuple[AnyFile, ...]:
        return (self.base, *self.logs) if self.base else self.logs

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


class FileSystemView:
    """Every committed file of a table, by partition and file id.

    It is immutable: new commits give a new view, which shares the groups that they left alone.
    """

    def __init__(self, partitions: Mapping[str, Mapping[str, FileGroup]], since: str = "") -> None:
        self.partitions = partitions
        self.since = since
        """Files that were superseded by this completion time may have been left out."""

    @classmethod
    def from_listing(cls, listed: FileListing, before: str) -> FileSystemView:
        """Build a view of the listed files that were written before the active timeline starts."""
        partitions: dict[str, dict[str, FileGroup]] = {}
        for partition, files in listed.items():
            for text, size in files.items():
                name = parse_listed_name(partition, text)
                if name and name.written_at < before:
                    groups = partitions.setdefault(partition, {})
                    groups.setdefault(name.file_id, FileGroup(partition, name.file_id))
                    groups[name.file_id].add(name, size)
        return cls(partitions)

    @classmethod
    def from_slices(cls, partitions: Iterable[str], slices: Iterable[FileSlice]) -> FileSystemView:
        """Build a view that has only the files of these slices."""
        groups: dict[str, dict[str, FileGroup]] = {partition: {} for partition in partitions}
        for one in slices:
            bases = {one.base.name: one.base} if one.base else {}
            logs = {log.name: log for log in one.logs}
            groups[one.partition][one.file_id] = FileGroup(*one.group, bases, logs)
        return cls(groups)

    def in_partition(self, partition: str) -> list[AnyFile]:
        """All files of a partition, of every version."""
        return [file for one in self.partitions.get(partition, {}).values() for file in one.files]

    def all_files(self) -> list[AnyFile]:
        return [file for partition in self.partitions for file in self.in_partition(partition)]

    def with_commits(self, commits: Iterable[tuple[str, CommitMetadata]]) -> FileSystemView:
        """Return a view that also has the files of these commits, each given with its time."""
        changed: dict[str, dict[str, FileGroup]] = {}

        def copy_group(partition: str, file_id: str) -> FileGroup:
            groups = changed.setdefault(partition, {})
            if file_id not in groups:
                old = self.partitions.get(partition, {}).get(file_id, FileGroup(partition, file_id))
                groups[file_id] = replace(old, bases=dict(old.bases), logs=dict(old.logs))
            return groups[file_id]

        for time, commit in commits:
            for stat in commit.stats:
                if name := parse_file_name(stat.name):
                    copy_group(stat.partition, name.file_id).add(
                        name, stat.size, time, stat.previous
                    )
                elif not stat.name.endswith(".cdc"):
                    raise UnsupportedError(
                        f"a commit names {stat.path}, which is a kind of data file that is not "
                        "known here; read this table with Spark"
                    )
            for partition, file_ids in (commit.replaced or {}).items():
                for file_id in file_ids:
                    copy_group(partition, file_id).replaced_by += (time,)

        partitions = dict(self.partitions)
        for partition, groups in changed.items():
            partitions[partition] = {**partitions.get(partition, {}), **groups}
        return FileSystemView(partitions, self.since)

    def without_superseded(self, history: TableHistory) -> FileSystemView:
        """Leave out the files that archived commits superseded."""
        timeline, since = history.timeline, self.since
        partitions: dict[str, dict[str, FileGroup]] = {name: {} for name in self.partitions}
        for partition, groups in self.partitions.items():
            for file_id, group in groups.items():
                if replaced := list(filter(timeline.is_archived, group.replaced_by)):
                    since = max(since, history.completion(replaced[0]))
                    continue
                archived = (name for name in group.bases if timeline.is_archived(name.instant))
                base = max(archived, key=lambda name: name.instant, default=None)
                if base and (old := superseded_files(group, group.bases[base], history)):
                    since = max(since, history.completion(base.instant))
                    group = group.without(old)
                partitions[partition][file_id] = group
        return FileSystemView(partitions, since)


def build_slice(
    group: FileGroup, sees: Callable[[str], bool], until: str, history: TableHistory
) -> FileSlice | None:
    """Choose a group's newest base file that a snapshot sees, and the logs to merge into it.

    `sees` says whether an instant time is in the snapshot, and none after `until` is. Returns None
    if the group has no rows then.
    """
    if any(map(sees, group.replaced_by)):
        return None
    newest_first = sorted(group.bases.values(), key=lambda base: base.name.order, reverse=True)
    base = next((base for base in newest_first if sees(base.name.instant)), None)
    since = base.name.instant if base else ""
    base_instants = {name.instant for name in group.bases}
    active = history.timeline.commits

    def belongs(log: LogFile) -> bool:
        time = log.name.instant
        if (commit := active.get(time)) and commit.effective < since:
            return False  # the common case, since a busy group has many logs that are merged
        if _joins_by_completion(log, base_instants, history):
            # A write may start before a compaction is planned and complete after it.
            return sees(time) and (time >= since or history.completion(time) >= since)
        may_see_archived_writers = time < history.timeline.start and time <= until
        return time >= since and (may_see_archived_writers or any(map(sees, log.writers)))

    logs = sorted(filter(belongs, group.logs.values()), key=lambda log: log.name.order)
    if not base and not logs:
        return None
    return FileSlice(group.partition, group.file_id, base, tuple(logs))


def extend_slices(
    latest: Mapping[str, list[FileSlice]],
    commits: Iterable[tuple[str, CommitMetadata]],
    files: FileSystemView,
) -> dict[str, list[FileSlice]]:
    """Bring the `latest` slices of some partitions up to date with commits, which `files` has.

    That spares building a slice again from all its logs, each time that a commit adds one. Any
    partition that has changed in another way is left out.
    """
    extended = dict(latest)
    for time, commit in commits:
        for partition in commit.replaced or ():
            extended.pop(partition, None)
        for stat in commit.stats:
            slices, name = extended.pop(stat.partition, ()), parse_file_name(stat.name)
            if not (isinstance(name, LogName) and name.instant == time):
                continue
            at = bisect_left(slices, name.file_id, key=attrgetter("file_id"))
            for old in slices[at : at + 1]:
                is_last = max(old.base_instant, old.files[-1].name.instant) < time
                if old.file_id == name.file_id and is_last:
                    log = files.partitions[stat.partition][old.file_id].logs[name]
                    new = FileSlice(*old.group, old.base, (*old.logs, log))
                    extended[stat.partition] = [*slices[:at], new, *slices[at + 1 :]]
    return extended


def superseded_files(group: FileGroup, base: BaseFile, history: TableHistory) -> list[AnyFile]:
    """The files of a group that no snapshot needs if it sees this base file."""
    since = base.name.instant
    base_instants = {name.instant for name in group.bases}

    def is_merged(log: LogFile) -> bool:
        time = log.name.instant
        if time >= since or time in history.timeline.pending:
            return False
        by_completion = _joins_by_completion(log, base_instants, history)
        return not by_completion or history.completion(time) < since

    older = [one for one in group.bases.values() if one.name.instant < since]
    return [*older, *filter(is_merged, group.logs.values())]


def has_lost_past_files(group: FileGroup, sees: Callable[[str], bool]) -> bool:
    """Whether a later commit proves that files which a snapshot needs are no longer known."""
    known = {file.name.instant for file in group.files}
    if group.replaced_by and not known:
        return not any(map(sees, group.replaced_by))
    return any(
        base.previous and base.previous not in known and sees(base.previous)
        for base in group.bases.values()
        if not sees(base.name.instant)
    )


def _joins_by_completion(log: LogFile, base_instants: Set[str], history: TableHistory) -> bool:
    """Whether a log's completion time decides which slice it is in.

    If not, it is named after its base file, as in version 6.
    """
    time = log.name.instant
    named_after_base = time in base_instants or any(one != time for one in log.writers)
    return history.has_completion_times and not named_after_base


def list_folders(storage: Storage, root: str = "") -> dict[str, dict[str, int]]:
    """List every folder that holds data, by its path from `root`, with its files and sizes."""
    found = {}
    level = [root]
    while level:
        listings = dict(zip(level, concurrent_map(storage, storage.listing, level), strict=True))
        level = []
        for folder, listing in listings.items():
            if any(map(looks_like_data, listing.files)):
                found[folder.removeprefix(root).lstrip("/")] = listing.files
            level += [join_path(folder, name) for name in listing.folders if name != ".hoodie"]
    return found


def merge_file_listings(first: FileListing, second: FileListing) -> FileListing:
    return {name: {**first.get(name, {}), **second.get(name, {})} for name in {**first, **second}}


def list_without_orphans(
    storage: Storage, history: TableHistory, list_files: Callable[[], FileListing]
) -> FileListing:
    """List the table's files with `list_files`, leaving out those that a failed write made late.

    A writer that stalls may be rolled back, be passed by archival, and then go on writing. By their
    names, its files look committed. Its markers, which come first, show that they are not.
    """
    marked = set(storage.names(MARKER_FOLDER))  # also before, as the writer may tidy up meanwhile
    listed = list_files()
    marked.update(storage.names(MARKER_FOLDER))
    failed = {time for time in marked if time.isdigit() and has_failed(time, history)}
    check_not_dropped(storage)  # or the listing may lack what the drop has reached
    if not failed:
        return listed

    def is_orphan(text: str) -> bool:
        name = parse_file_name(text)
        return name is not None and (name.instant in failed or name.written_at in failed)

    return {
        partition: {name: size for name, size in files.items() if not is_orphan(name)}
        for partition, files in listed.items()
    }


def has_failed(time: str, history: TableHistory) -> bool:
    """Whether the write at a time that archival has passed is known never to have completed.

    Only an archive that lacks it, and reaches further back, proves that.
    """
    if not history.timeline.is_archived(time) or history.archive.find(time):
        return False
    return any(instant.requested < time for instant in history.archive.newest_first())
