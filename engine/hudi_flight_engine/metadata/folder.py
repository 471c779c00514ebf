"""The metadata table's folder, as the storage of a table of its own."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from datetime import datetime

import pyarrow as pa

from hudi_flight_engine.storage.base import ByteRange, FolderListing, Storage, TaggedBytes

ROOT = ".hoodie/metadata"


def full_path(path: str) -> str:
    """A path in the metadata table, relative to the data table."""
    return f"{ROOT}/{path}" if path else ROOT


class MetadataFolder:
    def __init__(self, data_table: Storage) -> None:
        self._outer = data_table
        self.is_local = data_table.is_local
        self.uri = f"{data_table.uri}/{ROOT}"

    def check_safe_to_write(self) -> None:
        self._outer.check_safe_to_write()

    def names(self, folder: str) -> list[str]:
        return self._outer.names(full_path(folder))

    def listing(self, folder: str) -> FolderListing:
        return self._outer.listing(full_path(folder))

    def read(self, path: str) -> bytes:
        return self._outer.read(full_path(path))

    def read_ranges(self, path: str, spans: Sequence[ByteRange]) -> list[bytes]:
        return self._outer.read_ranges(full_path(path), spans)

    def open(self, path: str) -> pa.NativeFile:
        return self._outer.open(full_path(path))

    def modified(self, path: str) -> datetime | None:
        return self._outer.modified(full_path(path))

    def create(self, path: str, data: bytes, *, durable: bool = True) -> None:
        self._outer.create(full_path(path), data, durable=durable)

    def replace(self, path: str, data: bytes | memoryview) -> None:
        self._outer.replace(full_path(path), data)

    def touch(self, path: str) -> None:
        self._outer.touch(full_path(path))

    def output(self, path: str) -> AbstractContextManager[pa.NativeFile]:
        return self._outer.output(full_path(path))

    def delete(self, paths: Iterable[str]) -> None:
        self._outer.delete(map(full_path, paths))

    def delete_folder(self, folder: str) -> None:
        self._outer.delete_folder(full_path(folder))

    def load(self, path: str) -> TaggedBytes | None:
        return self._outer.load(full_path(path))

    def swap(self, path: str, data: bytes, tag: str | None) -> str | None:
        return self._outer.swap(full_path(path), data, tag)
