"""The draft of a new table, which the engine can read and index before anyone else sees it."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from os.path import dirname

import pyarrow as pa

from hudi_flight_engine.commit.intent import BufferedStorage, FileAction
from hudi_flight_engine.commit.lock import LOCK_FILE
from hudi_flight_engine.format.file_names import BaseName, parse_file_name
from hudi_flight_engine.metadata.partitions import FILES
from hudi_flight_engine.metadata.view import metadata_path
from hudi_flight_engine.storage.base import ByteRange, Storage, TaggedBytes


class DraftStorage(BufferedStorage):
    """A `Storage` that stores only the base files of data and indexes, and holds back the rest.

    Those are large, and have an instant time in their names, so no two attempts write the same one.
    The lock is held back too, since nobody else can reach a draft.
    """

    rewrite_seconds = 0.0

    def __init__(self, storage: Storage) -> None:
        super().__init__(storage)
        self.stored_paths: set[str] = set()
        """The files that it has begun to store."""

    def held_files(self) -> dict[str, bytes]:
        """The files that are yet to be stored, by path."""
        held = self._written_under("")
        return {path: data for path, data in held if dirname(path) != dirname(LOCK_FILE)}

    def needed_paths(self) -> set[str]:
        """The stored files, less those that were deleted again."""
        return self.stored_paths - self._files.keys()

    @contextmanager
    def output(self, path: str, *, durable: bool = True) -> Iterator[pa.NativeFile]:
        if is_stored_early(path):
            self.stored_paths.add(path)
        with self._storage.output(path) if is_stored_early(path) else super().output(path) as file:
            yield file

    def create_copies(self, paths: Sequence[str], data: bytes) -> None:
        for path in paths:
            with suppress(FileExistsError):
                self.create(path, data)

    def sync(self, paths: Iterable[str]) -> None:
        """What a draft stores is durable at once."""

    def read_ranges(self, path: str, spans: Sequence[ByteRange]) -> list[bytes]:
        if path in self._files:
            return super().read_ranges(path, spans)
        return self._storage.read_ranges(path, spans)

    def open(self, path: str) -> pa.NativeFile:
        return super().open(path) if path in self._files else self._storage.open(path)

    def replace(self, path: str, data: bytes | memoryview) -> None:
        self._write(FileAction.REPLACE, path, bytes(data))

    def move(self, targets: Mapping[str, str]) -> None:
        for path, new_path in targets.items():
            with suppress(FileNotFoundError):
                self.replace(new_path, self.read(path))
                self.delete([path])

    def load(self, path: str) -> TaggedBytes | None:
        data = self._files.get(path)
        return None if data is None else TaggedBytes(data, _tag(data))

    def ancestor(self, levels: int) -> None:
        """A draft is part of no warehouse yet."""

    def swap(self, path: str, data: bytes, tag: str | None, *, durable: bool = False) -> str | None:
        found = self.load(path)
        if (found.tag if found else None) != tag:
            return None
        self.replace(path, data)
        return _tag(data)


def is_stored_early(path: str) -> bool:
    """Whether a draft stores this file at once. The first listing of files has a fixed name."""
    folder, _, name = path.rpartition("/")
    return isinstance(parse_file_name(name), BaseName) and folder != metadata_path(FILES)


def _tag(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
