"""Every committed file of a table, by file group."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

from hudi_flight_engine.errors import UnsupportedError
from hudi_flight_engine.format.file_names import (
    BaseName,
    LogName,
    looks_like_data,
    parse_file_name,
    parse_listed_name,
)
from hudi_flight_engine.runtime.cache import cached_property
from hudi_flight_engine.runtime.threads import concurrent_map
from hudi_flight_engine.storage.base import Storage, join_path
from hudi_flight_engine.timeline.commits import Commit

Name = TypeVar("Name", BaseName, LogName)
Listed = Mapping[str, Mapping[str, int]]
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


class FileIndex:
    """Immutable: new commits give a new index, which shares the groups that they left alone.

    Commits say which files belong to the table, so a stray file is never read and a lost one is
    never overlooked. The listing adds only the files of archived commits.
    """

    def __init__(self, partitions: Mapping[str, Mapping[str, FileGroup]], since: str = "") -> None:
        self.partitions = partitions
        self.since = since
        """Files that were superseded by this completion time may have been left out."""

    @classmethod
    def of_archived_files(cls, listed: Listed, before: str) -> "FileIndex":
        partitions: dict[str, dict[str, FileGroup]] = {}
        for partition, files in listed.items():
            for text, size in files.items():
                name = parse_listed_name(partition, text)
                if name and name.written_at < before:
                    groups = partitions.setdefault(partition, {})
                    groups.setdefault(name.file_id, FileGroup(partition, name.file_id))
                    groups[name.file_id].add(name, size)
        return cls(partitions)

    def of(self, partition: str) -> list[AnyFile]:
        return [file for one in self.partitions.get(partition, {}).values() for file in one.files]

    def with_commits(self, commits: Iterable[tuple[str, Commit]]) -> "FileIndex":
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
        return FileIndex(partitions, self.since)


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
