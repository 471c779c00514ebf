"""Every committed file of a table, by file group."""

from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass, field, replace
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

Name = TypeVar("Name", BaseName, LogName)
FileListing = Mapping[str, Mapping[str, int]]
"""File names and sizes, by partition."""


@dataclass(frozen=True)
class DataFile(Generic[Name]):
    partition: str
    name: Name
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
    partition: str
    file_id: str
    bases: dict[BaseName, BaseFile] = field(default_factory=dict)
    logs: dict[LogName, LogFile] = field(default_factory=dict)
    replaced_by: tuple[str, ...] = ()

    @property
    def files(self) -> list[AnyFile]:
        return [*self.bases.values(), *self.logs.values()]

    def without(self, files: Iterable[AnyFile]) -> "FileGroup":
        names = {file.name for file in files}
        bases = {name: file for name, file in self.bases.items() if name not in names}
        logs = {name: file for name, file in self.logs.items() if name not in names}
        return replace(self, bases=bases, logs=logs)

    def add(
        self, name: BaseName | LogName, size: int, writer: str = "", previous: str = ""
    ) -> None:
        writers: tuple[str, ...] = (writer,) if writer else ()
        if isinstance(name, BaseName):
            self.bases[name] = DataFile(self.partition, name, size, writers, previous)
            return
        if known := self.logs.get(name):  # on HDFS, commits append to a log
            size, writers = max(size, known.size), known.writers + writers
        self.logs[name] = DataFile(self.partition, name, size, writers)


class FileSystemView:
    """Immutable: new commits give a new index, which shares the groups that they left alone.

    Commits say which files belong to the table, so a stray file is never read and a lost one is
    never overlooked. The listing adds only the files of archived commits.
    """

    def __init__(self, partitions: Mapping[str, Mapping[str, FileGroup]], since: str = "") -> None:
        self.partitions = partitions
        self.since = since
        """Files that were superseded by this completion time may have been left out."""

    @classmethod
    def of_archived_files(cls, listed: FileListing, before: str) -> "FileSystemView":
        partitions: dict[str, dict[str, FileGroup]] = {}
        for partition, files in listed.items():
            for text, size in files.items():
                name = parse_listed_name(partition, text)
                if name and name.written_at < before:
                    groups = partitions.setdefault(partition, {})
                    groups.setdefault(name.file_id, FileGroup(partition, name.file_id))
                    groups[name.file_id].add(name, size)
        return cls(partitions)

    def in_partition(self, partition: str) -> list[AnyFile]:
        return [file for one in self.partitions.get(partition, {}).values() for file in one.files]

    def with_commits(self, commits: Iterable[tuple[str, CommitMetadata]]) -> "FileSystemView":
        changed: dict[str, dict[str, FileGroup]] = {}

        def own(partition: str, file_id: str) -> FileGroup:
            groups = changed.setdefault(partition, {})
            if file_id not in groups:
                old = self.partitions.get(partition, {}).get(file_id, FileGroup(partition, file_id))
                groups[file_id] = replace(old, bases=dict(old.bases), logs=dict(old.logs))
            return groups[file_id]

        for time, commit in commits:
            for stat in commit.stats:
                if name := parse_file_name(stat.name):
                    own(stat.partition, name.file_id).add(name, stat.size, time, stat.previous)
                elif not stat.name.endswith(".cdc"):
                    raise UnsupportedError(f"the kind of data file of {stat.path}")
            for partition, file_ids in (commit.replaced or {}).items():
                for file_id in file_ids:
                    own(partition, file_id).replaced_by += (time,)

        partitions = dict(self.partitions)
        for partition, groups in changed.items():
            partitions[partition] = {**partitions.get(partition, {}), **groups}
        return FileSystemView(partitions, self.since)


def list_folders(storage: Storage) -> dict[str, dict[str, int]]:
    """The files of every folder that holds data."""
    found = {}
    level = [""]
    while level:
        listings = dict(zip(level, concurrent_map(storage, storage.listing, level), strict=True))
        level = []
        for folder, listing in listings.items():
            if any(map(looks_like_data, listing.files)):
                found[folder] = listing.files
            level += [join_path(folder, name) for name in listing.folders if name != ".hoodie"]
    return found


@dataclass(frozen=True)
class FileSlice:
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


def build_slice(
    group: FileGroup, sees: Callable[[str], bool], until: str, history: TableHistory
) -> FileSlice | None:
    """The newest base file that is seen, and the logs that its rows do not yet hold.

    No instant after `until` is seen.
    """
    if any(map(sees, group.replaced_by)):
        return None
    newest_first = sorted(group.bases.values(), key=lambda base: base.name.order, reverse=True)
    base = next((base for base in newest_first if sees(base.name.instant)), None)
    since = base.name.instant if base else ""
    base_instants = {name.instant for name in group.bases}

    def belongs(log: LogFile) -> bool:
        time = log.name.instant
        if _joins_by_completion(log, base_instants, history):
            # A write may start before a compaction is planned and complete after it.
            return sees(time) and (time >= since or history.completion(time) >= since)
        may_see_archived_writers = time < history.timeline.start and time <= until
        return time >= since and (may_see_archived_writers or any(map(sees, log.writers)))

    logs = sorted(filter(belongs, group.logs.values()), key=lambda log: log.name.order)
    if not base and not logs:
        return None
    return FileSlice(group.partition, group.file_id, base, tuple(logs))


def superseded_files(group: FileGroup, base: BaseFile, history: TableHistory) -> list[AnyFile]:
    """The files that no snapshot needs if it sees this base file."""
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


def lost_its_past(group: FileGroup, sees: Callable[[str], bool]) -> bool:
    """Whether a later commit proves that files which should be seen are no longer known."""
    known = {file.name.instant for file in group.files}
    if group.replaced_by and not known:
        return not any(map(sees, group.replaced_by))
    return any(
        base.previous and base.previous not in known and sees(base.previous)
        for base in group.bases.values()
        if not sees(base.name.instant)
    )


def _joins_by_completion(log: LogFile, base_instants: Set[str], history: TableHistory) -> bool:
    """Otherwise it is named after its base file, as in version 6."""
    time = log.name.instant
    named_after_base = time in base_instants or any(one != time for one in log.writers)
    return history.has_completion_times and not named_after_base


# TODO fold into a docstring (timeline.strays):
# Telling the files of archived commits from those that a failed write made too late.
#
# A writer that stalls may be rolled back, be passed by archival, and then go on writing. By their
# names, its files look committed. Its markers, which come first, show that they are not.


def list_without_orphans(
    storage: Storage, history: TableHistory, list_files: Callable[[], FileListing]
) -> FileListing:
    marked = set(storage.names(MARKER_FOLDER))  # also before, as the writer may tidy up meanwhile
    listed = list_files()
    marked.update(storage.names(MARKER_FOLDER))
    failed = {time for time in marked if time.isdigit() and has_failed(time, history)}
    check_not_dropped(storage)  # or the listing may lack what the drop has reached
    if not failed:
        return listed

    def is_stray(text: str) -> bool:
        name = parse_file_name(text)
        return name is not None and (name.instant in failed or name.written_at in failed)

    return {
        partition: {name: size for name, size in files.items() if not is_stray(name)}
        for partition, files in listed.items()
    }


def has_failed(time: str, history: TableHistory) -> bool:
    """For a time that archival has passed. Only an archive that reaches further back proves it."""
    if not history.timeline.is_archived(time) or history.archive.find(time):
        return False
    return any(instant.requested < time for instant in history.archive.newest_first())


FileGroupId = tuple[str, str]
"""A partition and a file id."""
