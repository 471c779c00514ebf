"""What the engine needs from storage."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from datetime import datetime
from typing import NamedTuple, Protocol

import pyarrow as pa

from hudi_flight_engine.errors import CorruptError


class FolderListing(NamedTuple):
    files: dict[str, int]
    """Names and sizes."""
    folders: list[str]


class ByteRange(NamedTuple):
    """The bytes from `start` up to, but not including, `end`."""

    start: int
    end: int


class TaggedBytes(NamedTuple):
    data: bytes
    tag: str
    """Changes when the bytes do. On S3, the same bytes written again get the same tag."""


class Storage(Protocol):
    """One table's folder. Paths are relative to it, with `/` between names.

    A missing file is `FileNotFoundError`, since only the caller knows what that means.
    Other failures are `StorageError`.
    """

    is_local: bool
    """Whether it is a disk, where Spark locks by a plain file and requests cost nothing."""
    uri: str
    """How Spark names the folder. It must not reach a client."""

    def check_safe_to_write(self) -> None:
        """Refuse a store that ignores the conditions of `create` and `swap`."""

    def names(self, folder: str) -> list[str]:
        """What is directly in a folder; nothing if it is missing."""

    def listing(self, folder: str) -> FolderListing:
        """As `names`, with kinds and sizes."""

    def read(self, path: str) -> bytes: ...

    def read_ranges(self, path: str, spans: Sequence[ByteRange]) -> list[bytes]:
        """Parts of a file, fetched together. Those that pass its end come back short."""

    def open(self, path: str) -> pa.NativeFile:
        """A file to seek in. An object store fetches all of it."""

    def modified(self, path: str) -> datetime | None:
        """When a file was last written, by the store's clock; None if it is missing."""

    def create(self, path: str, data: bytes, *, durable: bool = True) -> None:
        """Publish a whole file, or raise `FileExistsError`.

        When a reply is lost, the file that is in the way may be the caller's own.
        """

    def replace(self, path: str, data: bytes | memoryview) -> None:
        """Publish a whole file durably, over any that is there."""

    def touch(self, path: str) -> None:
        """Write an empty file that need not survive a power cut."""

    def output(self, path: str) -> AbstractContextManager[pa.NativeFile]:
        """Stream a new file, durable once the block ends. It may be seen half written."""

    def delete(self, paths: Iterable[str]) -> None:
        """Remove files, in any order. Missing ones are fine."""

    def delete_folder(self, folder: str) -> None: ...

    def load(self, path: str) -> TaggedBytes | None:
        """A file that is written only by `swap`; None if there is none yet."""

    def swap(self, path: str, data: bytes, tag: str | None) -> str | None:
        """Replace a small file if it still has this tag, or with None, if it is missing.

        Returns the new tag, or None if the condition failed. As with `create`, the write that
        made it fail may be the caller's own. The file need not survive a power cut.
        """


def join_path(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def check_inside_table(path: str) -> None:
    """Paths also come from a table's own metadata, which anyone may have written."""
    if path.startswith("/") or ".." in path.split("/") or "\0" in path:
        raise CorruptError(f"the path {path!r} leaves the table's folder")


def is_checksum_file(name: str) -> bool:
    """Hadoop keeps one beside each file on a disk, and copies of a table bring them along."""
    return name.startswith(".") and name.endswith(".crc")
