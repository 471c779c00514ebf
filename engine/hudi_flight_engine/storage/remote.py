"""Storage in an object store: maps the paths of a table to the keys of a bucket.

Every request costs tens of milliseconds, so callers fetch small files whole, read large ones by
byte ranges, and let `Runtime.map` run up to 32 files or 32 MiB ahead.
"""

import uuid
from collections.abc import Coroutine, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any, TypeVar

import pyarrow as pa

from hudi_flight_engine.errors import StorageError, UnsupportedError
from hudi_flight_engine.runtime.threads import concurrent_map
from hudi_flight_engine.storage.base import (
    AccessDeniedError,
    ByteRange,
    FolderListing,
    TaggedBytes,
    check_inside_table,
    is_checksum_file,
    join_path,
)
from hudi_flight_engine.storage.clouds.bucket import shared_bucket
from hudi_flight_engine.storage.clouds.connection import parse_uri
from hudi_flight_engine.storage.clouds.driver import FailureKind, RequestError

Result = TypeVar("Result")


class RemoteStorage:
    """The files under an `s3://`, `gs://`, `az://` or `abfs://` URI.

    See `Storage` for what the methods do.
    """

    is_local = False

    def __init__(
        self, uri: str, options: Mapping[str, str] | None = None, *, single_writer: bool = False
    ) -> None:
        store, self._root = parse_uri(uri, options or {})
        self._bucket = shared_bucket(store)
        self._options = options
        self._single_writer = single_writer
        self.uri = uri.rstrip("/")
        self.rewrite_seconds = store.rewrite_seconds

    def check_safe_to_write(self) -> None:
        if not self._honours_conditions() and not self._single_writer:
            raise UnsupportedError(
                "this store ignores conditional writes, so two writers could lose each other's "
                "commits; if this process is the only writer, declare it with --single-writer, or "
                "Runtime(single_writer=True)"
            )

    def names(self, folder: str) -> list[str]:
        found = self.listing(folder)
        return [*found.files, *found.folders]

    def listing(self, folder: str) -> FolderListing:
        prefix = self._prefix(folder)
        page = self._run("list", folder, self._bucket.list_keys(prefix, deep=False))
        folders = {key[len(prefix) :].rstrip("/") for key in page.prefixes} - {""}
        sizes = {key[len(prefix) :]: size for key, size in page.sizes.items()}
        # Hadoop and the web consoles mark a folder with an empty object, which is no file.
        files = {
            name: size
            for name, size in sizes.items()
            if name and "/" not in name and name not in folders and not is_checksum_file(name)
        }
        return FolderListing(files, sorted(folders))

    def paths_under(self, folder: str) -> list[str]:
        """Return the path of every object in a folder, at any depth."""
        page = self._run("list", folder, self._bucket.list_keys(self._prefix(folder), deep=True))
        return [key[len(self._prefix("")) :] for key in page.sizes]

    def read(self, path: str) -> bytes:
        return self._run("read", path, self._bucket.get(self._key(path))).data

    def read_ranges(self, path: str, ranges: Sequence[ByteRange]) -> list[bytes]:
        return self._run("read", path, self._bucket.get_ranges(self._key(path), ranges))

    def open(self, path: str) -> pa.NativeFile:
        return pa.BufferReader(self.read(path))

    def modified(self, path: str) -> datetime | None:
        found = self._run("read", path, self._bucket.head(self._key(path)))
        return found.modified if found else None

    def create(self, path: str, data: bytes, *, durable: bool = True) -> None:
        if self.swap(path, data, None) is None:
            raise FileExistsError(path)

    def create_copies(self, paths: Sequence[str], data: bytes) -> None:
        concurrent_map(self, lambda path: self.swap(path, data, None), paths)

    def replace(self, path: str, data: bytes | memoryview) -> None:
        self._run("write", path, self._bucket.put(self._key(path), data))

    def touch(self, path: str) -> None:
        self.replace(path, b"")

    @contextmanager
    def output(self, path: str, *, durable: bool = True) -> Iterator[pa.NativeFile]:
        """Build the file in memory first, so that Arrow never calls back into Python."""
        key, file = self._key(path), pa.BufferOutputStream()
        yield file
        self._run("write", path, self._bucket.put(key, memoryview(file.getvalue())))

    def sync(self, paths: Iterable[str]) -> None:
        """An object is durable as soon as it is written."""

    def copy(self, source: str, target: str) -> None:
        """Copy a file within the store, over any that is there."""
        self._run("copy", source, self._bucket.copy(self._key(source), self._key(target)))

    def move(self, targets: Mapping[str, str]) -> None:
        def copy(path: str) -> str | None:
            with suppress(FileNotFoundError):
                self.copy(path, targets[path])
                return path
            return None

        self.delete(filter(None, concurrent_map(self, copy, targets)))

    def delete(self, paths: Iterable[str]) -> None:
        if unique := list(dict.fromkeys(paths)):
            self._run("delete", unique[0], self._bucket.delete(list(map(self._key, unique))))

    def delete_folder(self, folder: str) -> None:
        self._run("delete", folder, self._bucket.delete_folder(self._prefix(folder)))

    def load(self, path: str) -> TaggedBytes | None:
        with suppress(FileNotFoundError):
            return self._run("read", path, self._bucket.get(self._key(path)))
        return None

    def swap(self, path: str, data: bytes, tag: str | None, *, durable: bool = False) -> str | None:
        must_emulate = self._single_writer and not self._honours_conditions()
        put = self._bucket.check_and_put if must_emulate else self._bucket.put_if
        return self._run("write", path, put(self._key(path), data, tag))

    def ancestor(self, levels: int) -> "RemoteStorage | None":
        if levels > len(self._root.split("/") if self._root else ()):
            return None
        uri = self.uri.rsplit("/", levels)[0]
        return RemoteStorage(uri, self._options, single_writer=self._single_writer)

    def _honours_conditions(self) -> bool:
        # The probe lies inside the table, since the credentials may reach no further.
        scratch = self._key(f".hoodie/.probe-{uuid.uuid4().hex}")
        return self._run("write", "", self._bucket.honours_conditions(scratch))

    def _key(self, path: str) -> str:
        check_inside_table(path)
        return join_path(self._root, path)

    def _prefix(self, folder: str) -> str:
        key = self._key(folder).rstrip("/")
        return f"{key}/" if key else ""

    def _run(self, verb: str, path: str, work: Coroutine[Any, Any, Result]) -> Result:
        """Run an operation of the bucket, and raise its failure as `Storage` specifies."""
        try:
            return self._bucket.run(work)
        except RequestError as error:
            if error.kind is FailureKind.MISSING and verb in ("read", "copy"):
                raise FileNotFoundError(path) from None
            kind = AccessDeniedError if error.kind is FailureKind.CREDENTIALS else StorageError
            raise kind(f"cannot {verb} {path or 'the folder'}: {error}") from None
