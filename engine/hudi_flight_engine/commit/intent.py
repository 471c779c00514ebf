"""The commit intent: a redo log of one commit, kept in the lock file.

A commit changes several files: the completed instant, the metadata table, perhaps the properties.
They are first written to a `BufferedStorage`, and its operations become a `CommitIntent`. Once
that is in the lock file, any server can apply it.

A holder may stall at any point and go on much later, when another has long finished its work. So
an intent spells out every name and byte, and applying it again, however late, changes nothing.
"""

from __future__ import annotations

import base64
import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from io import BytesIO
from itertools import groupby
from typing import NamedTuple

import pyarrow as pa

from hudi_flight_engine.config.table_config import PROPERTIES_FILE
from hudi_flight_engine.runtime.threads import concurrent_map
from hudi_flight_engine.storage.base import (
    ByteRange,
    FolderListing,
    Storage,
    TaggedBytes,
    join_path,
)
from hudi_flight_engine.timeline.instants import (
    RESTORE,
    ROLLBACK,
    ActiveTimeline,
    Instant,
    InstantState,
)


class FileAction(StrEnum):
    """What a `FileOperation` does. The values are stored in the lock file."""

    CREATE = "create"
    REPLACE = "replace"
    SWAP = "swap"
    TOUCH = "touch"
    DELETE = "delete"
    DELETE_FOLDER = "delete_folder"


class FileOperation(NamedTuple):
    """One change to one file or folder."""

    action: FileAction
    path: str
    data: bytes = b""
    tag: str | None = None
    """For a swap: the tag of the file that it replaces."""


@dataclass(frozen=True)
class CommitIntent:
    """The file operations that make up one atomic change of a table, in order."""

    basis: Sequence[str]
    """The names of the timeline's `_milestones` when the intent was made."""
    operations: Sequence[FileOperation]

    @classmethod
    def based_on(
        cls, timeline: ActiveTimeline, operations: Sequence[FileOperation]
    ) -> CommitIntent:
        return cls([instant.file_name for instant in _milestones(timeline)], operations)

    @classmethod
    def parse(cls, text: str) -> CommitIntent:
        """The reverse of `encode`. Raises `ValueError` if the text is damaged."""
        try:
            content = BytesIO(zlib.decompress(base64.b64decode(text)))
            basis, headers = json.loads(content.readline())
            operations = [
                FileOperation(FileAction(action), path, content.read(size), tag)
                for action, path, size, tag in headers
            ]
            return cls(list(map(str, basis)), operations)
        except (TypeError, zlib.error) as error:
            raise ValueError("not a commit intent") from error

    def encode(self) -> str:
        """Encode it as a line of JSON followed by the files' bytes, compressed, in base64."""
        headers = [(one.action, one.path, len(one.data), one.tag) for one in self.operations]
        first_line = json.dumps([self.basis, headers]).encode() + b"\n"
        content = b"".join([first_line, *(one.data for one in self.operations)])
        return base64.b64encode(zlib.compress(content, 1)).decode()

    def is_applicable(self, timeline: ActiveTimeline) -> bool:
        """Whether the timeline is still the one that the intent was made for.

        If it has moved on, the intent was applied, or else it is void: a writer that takes no
        lock has committed or begun a rollback. Archival does not count as a move, since a stalled
        server may remove an old instant, or put it back, at any time.
        """
        active = (one for one in _milestones(timeline) if one.requested >= timeline.start)
        return {instant.file_name for instant in active} <= set(self.basis)

    def apply(self, storage: Storage, check_lease: Callable[[], None]) -> None:
        """Perform the operations in order. Runs of deletes and of touches go out together."""
        for action, operations in groupby(self.operations, key=lambda one: one.action):
            if action is FileAction.DELETE:
                check_lease()
                storage.delete([one.path for one in operations])
            elif action is FileAction.TOUCH:
                check_lease()
                concurrent_map(storage, storage.touch, [one.path for one in operations])
            else:
                for operation in operations:
                    check_lease()
                    _perform(operation, storage)


def _milestones(timeline: ActiveTimeline) -> list[Instant]:
    """The instants that show a timeline to have moved on.

    Every commit adds one. So does Spark, which may take no lock, when it begins to undo something.
    """
    return [
        instant
        for instant in timeline.instants
        if instant.state is InstantState.COMPLETED or instant.action in (ROLLBACK, RESTORE)
    ]


def _perform(operation: FileOperation, storage: Storage) -> None:
    action, path, data, tag = operation
    if action is FileAction.CREATE:
        with suppress(FileExistsError):
            storage.create(path, data)
    elif action is FileAction.REPLACE:
        storage.replace(path, data)
    elif action is FileAction.SWAP:
        storage.swap(path, data, tag)
    else:
        storage.delete_folder(path)


class BufferedStorage:
    """A `Storage` that only records what is written to it, and reads as if that had been stored.

    It is for the one thread that holds the table's lock.
    """

    def __init__(self, storage: Storage) -> None:
        self.is_local = storage.is_local
        self.uri = storage.uri
        self._storage = storage
        self._operations: list[FileOperation] = []
        self._files: dict[str, bytes | None] = {}
        """The new contents of each changed path; None for a file that was deleted."""

    def clear(self) -> None:
        self._operations, self._files = [], {}

    def operations(self) -> list[FileOperation]:
        """The last operation on each path, so that none that is applied late undoes a later one."""
        last = {one.path: one for one in self._operations}
        return [
            one
            for one in self._operations
            if last[one.path] is one
            and not (one.action is FileAction.DELETE_FOLDER and any(self._written_under(one.path)))
        ]

    def names(self, folder: str) -> list[str]:
        if not any(path.startswith(join_path(folder, "")) for path in self._files):
            return self._storage.names(folder)
        found = self.listing(folder)
        return [*found.files, *found.folders]

    def listing(self, folder: str) -> FolderListing:
        stored = self._storage.listing(folder)
        files = {
            name: n
            for name, n in stored.files.items()
            if join_path(folder, name) not in self._files
        }
        folders = set(stored.folders)
        for path, data in self._written_under(folder):
            name, is_deeper, _ = path.partition("/")
            if is_deeper:
                folders.add(name)
            else:
                files[name] = len(data)
        return FolderListing(files, sorted(folders))

    def read(self, path: str) -> bytes:
        data = self._files[path] if path in self._files else self._storage.read(path)
        if data is None:
            raise FileNotFoundError(path)
        return data

    def read_ranges(self, path: str, spans: Sequence[ByteRange]) -> list[bytes]:
        data = self.read(path)
        return [data[span.start : span.end] for span in spans]

    def open(self, path: str) -> pa.NativeFile:
        return pa.BufferReader(self.read(path))

    def create(self, path: str, data: bytes, *, durable: bool = True) -> None:
        """Record a creation. If the file turns out to exist, it is taken to be this one."""
        self._write(FileAction.CREATE, path, data)

    def replace(self, path: str, data: bytes | memoryview) -> None:
        if path == PROPERTIES_FILE and not self.is_local:
            self._swap_properties(bytes(data))
        else:
            self._write(FileAction.REPLACE, path, bytes(data))

    def touch(self, path: str) -> None:
        self._write(FileAction.TOUCH, path, b"")

    @contextmanager
    def output(self, path: str) -> Iterator[pa.NativeFile]:
        file = pa.BufferOutputStream()
        yield file
        self.replace(path, file.getvalue().to_pybytes())

    def delete(self, paths: Iterable[str]) -> None:
        for path in paths:
            self._files[path] = None
            self._operations.append(FileOperation(FileAction.DELETE, path))

    def delete_folder(self, folder: str) -> None:
        found = self.listing(folder)
        self.delete(join_path(folder, name) for name in found.files)
        for name in found.folders:
            self.delete_folder(join_path(folder, name))
        if found.files or found.folders or self.is_local:
            self._operations.append(FileOperation(FileAction.DELETE_FOLDER, folder))

    # These four are about the store itself rather than the table's contents, and go straight to it.

    def check_safe_to_write(self) -> None:
        self._storage.check_safe_to_write()

    def modified(self, path: str) -> datetime | None:
        return self._storage.modified(path)

    def load(self, path: str) -> TaggedBytes | None:
        return self._storage.load(path)

    def swap(self, path: str, data: bytes, tag: str | None) -> str | None:
        return self._storage.swap(path, data, tag)

    def _write(self, action: FileAction, path: str, data: bytes) -> None:
        # An earlier operation on this path is left out, so the stored file may still be there.
        self._operations.append(
            FileOperation(FileAction.REPLACE if path in self._files else action, path, data)
        )
        self._files[path] = data

    def _swap_properties(self, data: bytes) -> None:
        """Change the properties by compare-and-swap, which an object store can and a disk cannot.

        They are the one file that changes, so a plain write that came late could undo a newer one.
        """
        found = self._storage.load(PROPERTIES_FILE)
        tag = found.tag if found else None
        # Where tags follow from contents, the comment keeps an old tag from coming back.
        data = f"#follows {tag}\n".encode() + data
        self._operations.append(FileOperation(FileAction.SWAP, PROPERTIES_FILE, data, tag))
        self._files[PROPERTIES_FILE] = data

    def _written_under(self, folder: str) -> Iterator[tuple[str, bytes]]:
        """Yield the buffered files below a folder, with their paths relative to it."""
        prefix = join_path(folder, "")
        for path, data in self._files.items():
            if data is not None and path.startswith(prefix):
                yield path.removeprefix(prefix), data
