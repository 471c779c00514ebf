"""A view of a table that only notes what is written to it, and reads as if it had been."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime

import pyarrow as pa

from hudi_flight_engine.commit.decision import Step, Verb
from hudi_flight_engine.config.table import PROPERTIES_FILE
from hudi_flight_engine.storage.base import (
    ByteRange,
    FolderListing,
    Storage,
    TaggedBytes,
    join_path,
)


class Draft:
    """A `Storage`, for the one thread that holds the table's lock."""

    def __init__(self, storage: Storage) -> None:
        self.is_local = storage.is_local
        self.uri = storage.uri
        self._storage = storage
        self._steps: list[Step] = []
        self._files: dict[str, bytes | None] = {}
        """None for a file that was deleted."""

    def clear(self) -> None:
        self._steps, self._files = [], {}

    def steps(self) -> list[Step]:
        """Only what lasts, so that no step taken late can undo one that follows it."""
        last = {step.path: step for step in self._steps}
        return [
            step
            for step in self._steps
            if last[step.path] is step
            and not (step.verb is Verb.DELETE_FOLDER and any(self._written_in(step.path)))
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
        self._write(Verb.CREATE, path, data)

    def replace(self, path: str, data: bytes | memoryview) -> None:
        if path == PROPERTIES_FILE and not self.is_local:
            self._swap_properties(bytes(data))
        else:
            self._write(Verb.REPLACE, path, bytes(data))

    def touch(self, path: str) -> None:
        self._write(Verb.TOUCH, path, b"")

    @contextmanager
    def output(self, path: str) -> Iterator[pa.NativeFile]:
        file = pa.BufferOutputStream()
        yield file
        self.replace(path, file.getvalue().to_pybytes())

    def delete(self, paths: Iterable[str]) -> None:
        for path in paths:
            self._files[path] = None
            self._steps.append(Step(Verb.DELETE, path))

    def delete_folder(self, folder: str) -> None:
        found = self.listing(folder)
        self.delete(join_path(folder, name) for name in found.files)
        for name in found.folders:
            self.delete_folder(join_path(folder, name))
        if found.files or found.folders or self.is_local:
            self._steps.append(Step(Verb.DELETE_FOLDER, folder))

    # The rest is about the store itself rather than the table's contents.

    def check_safe_to_write(self) -> None:
        self._storage.check_safe_to_write()

    def modified(self, path: str) -> datetime | None:
        return self._storage.modified(path)

    def load(self, path: str) -> TaggedBytes | None:
        return self._storage.load(path)

    def swap(self, path: str, data: bytes, tag: str | None) -> str | None:
        return self._storage.swap(path, data, tag)

    def _write(self, verb: Verb, path: str, data: bytes) -> None:
        # An earlier step for this path is left out, so the stored file may still be there.
        self._steps.append(Step(Verb.REPLACE if path in self._files else verb, path, data))
        self._files[path] = data

    def _swap_properties(self, data: bytes) -> None:
        """The one file that changes, so a late step could undo a change. A disk cannot swap it."""
        found = self._storage.load(PROPERTIES_FILE)
        tag = found.tag if found else None
        # Where tags follow from contents, the comment keeps an old tag from coming back.
        data = f"#follows {tag}\n".encode() + data
        self._steps.append(Step(Verb.SWAP, PROPERTIES_FILE, data, tag))
        self._files[PROPERTIES_FILE] = data

    def _written_in(self, folder: str) -> Iterator[tuple[str, bytes]]:
        """With paths relative to the folder."""
        prefix = join_path(folder, "")
        for path, data in self._files.items():
            if data is not None and path.startswith(prefix):
                yield path.removeprefix(prefix), data
