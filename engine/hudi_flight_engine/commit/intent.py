"""Changes to files, recorded in the lock file so that any server can carry them out.

A holder may stop at any point and go on much later, when another has long finished its work.
So a decision spells out every name and byte, and carrying it out again changes nothing.
"""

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
from hudi_flight_engine.errors import CorruptError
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
    CREATE = "create"
    REPLACE = "replace"
    SWAP = "swap"
    TOUCH = "touch"
    DELETE = "delete"
    DELETE_FOLDER = "delete_folder"


class FileOperation(NamedTuple):
    verb: FileAction
    path: str
    data: bytes = b""
    tag: str | None = None
    """For a swap: that of the file which it replaces."""


@dataclass(frozen=True)
class CommitIntent:
    basis: Sequence[str]
    """What the timeline had when it was made."""
    steps: Sequence[FileOperation]

    @classmethod
    def on(cls, timeline: ActiveTimeline, steps: Sequence[FileOperation]) -> "CommitIntent":
        return cls([instant.file_name for instant in _milestones(timeline)], steps)

    @classmethod
    def parse(cls, text: str) -> "CommitIntent":
        try:
            content = BytesIO(zlib.decompress(base64.b64decode(text)))
            basis, heads = json.loads(content.readline())
            steps = [
                FileOperation(FileAction(verb), path, content.read(n), tag)
                for verb, path, n, tag in heads
            ]
            return cls(list(map(str, basis)), steps)
        except (TypeError, ValueError, zlib.error) as error:
            raise damaged_lock_file() from error

    def encode(self) -> str:
        heads = [(step.verb, step.path, len(step.data), step.tag) for step in self.steps]
        first_line = json.dumps([self.basis, heads]).encode() + b"\n"
        content = b"".join([first_line, *(step.data for step in self.steps)])
        return base64.b64encode(zlib.compress(content, 1)).decode()

    def is_due(self, timeline: ActiveTimeline) -> bool:
        """Once the timeline has moved on, it is done or void.

        Archival is no move: a stalled server may remove an old instant, or put it back, any time.
        """
        active = (one for one in _milestones(timeline) if one.requested >= timeline.start)
        return {instant.file_name for instant in active} <= set(self.basis)

    def apply(self, storage: Storage, check_lease: Callable[[], None]) -> None:
        for verb, steps in groupby(self.steps, key=lambda step: step.verb):
            if verb is FileAction.DELETE:
                check_lease()
                storage.delete([step.path for step in steps])
            elif verb is FileAction.TOUCH:
                check_lease()
                concurrent_map(storage, storage.touch, [step.path for step in steps])
            else:
                for step in steps:
                    check_lease()
                    _take(step, storage)


def _milestones(timeline: ActiveTimeline) -> list[Instant]:
    """Any commit adds one, and so does Spark, which may not lock, when it undoes something."""
    return [
        instant
        for instant in timeline.instants
        if instant.state is InstantState.COMPLETED or instant.action in (ROLLBACK, RESTORE)
    ]


def _take(step: FileOperation, storage: Storage) -> None:
    if step.verb is FileAction.CREATE:
        with suppress(FileExistsError):
            storage.create(step.path, step.data)
    elif step.verb is FileAction.REPLACE:
        storage.replace(step.path, step.data)
    elif step.verb is FileAction.SWAP:
        storage.swap(step.path, step.data, step.tag)
    else:
        storage.delete_folder(step.path)


LOCK_FILE = ".hoodie/.locks/table_lock.json"


def damaged_lock_file() -> CorruptError:
    return CorruptError(f"{LOCK_FILE} is damaged; delete it when no writer runs")


class BufferedStorage:
    """A `Storage`, for the one thread that holds the table's lock."""

    def __init__(self, storage: Storage) -> None:
        self.is_local = storage.is_local
        self.uri = storage.uri
        self._storage = storage
        self._steps: list[FileOperation] = []
        self._files: dict[str, bytes | None] = {}
        """None for a file that was deleted."""

    def clear(self) -> None:
        self._steps, self._files = [], {}

    def operations(self) -> list[FileOperation]:
        """Only what lasts, so that no step taken late can undo one that follows it."""
        last = {step.path: step for step in self._steps}
        return [
            step
            for step in self._steps
            if last[step.path] is step
            and not (step.verb is FileAction.DELETE_FOLDER and any(self._written_in(step.path)))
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
        for path, data in self._written_in(folder):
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
        """A file that turns out to be there already is taken to be this one."""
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
            self._steps.append(FileOperation(FileAction.DELETE, path))

    def delete_folder(self, folder: str) -> None:
        found = self.listing(folder)
        self.delete(join_path(folder, name) for name in found.files)
        for name in found.folders:
            self.delete_folder(join_path(folder, name))
        if found.files or found.folders or self.is_local:
            self._steps.append(FileOperation(FileAction.DELETE_FOLDER, folder))

    # The rest is about the store itself rather than the table's contents.

    def check_safe_to_write(self) -> None:
        self._storage.check_safe_to_write()

    def modified(self, path: str) -> datetime | None:
        return self._storage.modified(path)

    def load(self, path: str) -> TaggedBytes | None:
        return self._storage.load(path)

    def swap(self, path: str, data: bytes, tag: str | None) -> str | None:
        return self._storage.swap(path, data, tag)

    def _write(self, verb: FileAction, path: str, data: bytes) -> None:
        # An earlier step for this path is left out, so the stored file may still be there.
        self._steps.append(
            FileOperation(FileAction.REPLACE if path in self._files else verb, path, data)
        )
        self._files[path] = data

    def _swap_properties(self, data: bytes) -> None:
        """The one file that changes, so a late step could undo a change. A disk cannot swap it."""
        found = self._storage.load(PROPERTIES_FILE)
        tag = found.tag if found else None
        # Where tags follow from contents, the comment keeps an old tag from coming back.
        data = f"#follows {tag}\n".encode() + data
        self._steps.append(FileOperation(FileAction.SWAP, PROPERTIES_FILE, data, tag))
        self._files[PROPERTIES_FILE] = data

    def _written_in(self, folder: str) -> Iterator[tuple[str, bytes]]:
        """With paths relative to the folder."""
        prefix = join_path(folder, "")
        for path, data in self._files.items():
            if data is not None and path.startswith(prefix):
                yield path.removeprefix(prefix), data
