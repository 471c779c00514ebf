"""Storage on a local disk."""

from __future__ import annotations

import errno
import os
import shutil
import threading
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import wait
from contextlib import contextmanager, nullcontext, suppress
from datetime import UTC, datetime
from os.path import dirname
from pathlib import Path

import pyarrow as pa

from hudi_flight_engine.errors import StorageError, describe_os_error
from hudi_flight_engine.runtime.threads import start_task
from hudi_flight_engine.storage.base import (
    AccessDeniedError,
    ByteRange,
    FolderListing,
    TaggedBytes,
    check_inside_table,
    is_checksum_file,
)

_MISSING = (FileNotFoundError, NotADirectoryError)
_DENIED = (errno.EACCES, errno.EPERM, errno.EROFS)
_SYNC_SECONDS = 0.05
_SMALL_FILE_BYTES = 1 << 20
_CURRENT_PREFIX = "current-"
_MAX_LISTINGS = 1000


class LocalStorage:
    """The files under a local folder. See `Storage` for what the methods do."""

    is_local = True
    rewrite_seconds = 0.0

    def __init__(self, root: str | os.PathLike[str]) -> None:
        # Paths are plain strings from here on: `Path` took a tenth of a small write's time.
        self._root = str(Path(root).absolute())
        self.uri = f"file:{self._root}"
        self._has_existed = os.path.isdir(self._root)
        self._small_files_until = 0.0

    def check_safe_to_write(self) -> None:
        """A disk is always safe: hard links and renames are atomic."""

    def names(self, folder: str) -> list[str]:
        with _reporting_failures("list", folder), suppress(*_MISSING):
            names = os.listdir(self._path(folder))
            # The first test spares most names a call: each request lists the whole timeline.
            return [name for name in names if name[0] != "." or not is_checksum_file(name)]
        return []

    def listing(self, folder: str) -> FolderListing:
        found = FolderListing({}, [])
        with (
            _reporting_failures("list", folder),
            suppress(*_MISSING),
            os.scandir(self._path(folder)) as scan,
        ):
            for entry in scan:
                if entry.is_dir():
                    found.folders.append(entry.name)
                elif not is_checksum_file(entry.name):
                    with suppress(FileNotFoundError):  # a cleaner may be at work
                        found.files[entry.name] = entry.stat().st_size
        return found

    def read(self, path: str) -> bytes:
        with _reporting_failures("read", path):
            try:
                with open(self._path(path), "rb", buffering=0) as file:
                    return file.readall()
            except NotADirectoryError:
                raise FileNotFoundError(path) from None

    def read_ranges(self, path: str, ranges: Sequence[ByteRange]) -> list[bytes]:
        parts = []
        with _reporting_failures("read", path), open(self._path(path), "rb") as file:
            for byte_range in ranges:
                file.seek(byte_range.start)
                parts.append(file.read(byte_range.end - byte_range.start))
        return parts

    def open(self, path: str) -> pa.NativeFile:
        with _reporting_failures("read", path):
            return pa.OSFile(self._path(path), "rb")

    def modified(self, path: str) -> datetime | None:
        target = self._path(path)
        for place in (target, _cas_folder(target)):
            with _reporting_failures("read", path), suppress(*_MISSING):
                return datetime.fromtimestamp(os.stat(place).st_mtime, UTC)
        return None

    def create(self, path: str, data: bytes, *, durable: bool = True) -> None:
        if data or durable:
            with self._staged(path, data, durable) as (staged, target):
                os.link(staged, target)
        else:  # an empty file is never half written
            with _reporting_failures("write", path):
                os.close(self._open_new(self._path(path), os.O_EXCL))

    def create_copies(self, paths: Sequence[str], data: bytes) -> None:
        """The copies are hard links, so that their content is synced only once."""
        if not paths:
            return
        folders = [dirname(self._path(path)) for path in paths]
        parents = {dirname(folder) for folder in folders if len(folder) > len(self._root)}
        with self._staged(paths[0], data) as (staged, _):
            for parent in parents:
                self._make_folder(parent)
            for path, folder in zip(paths, folders, strict=True):
                with _reporting_failures("write", path), suppress(FileExistsError):
                    self._make_folder(folder, durable=False)
                    if not _link_on_same_disk(staged, self._path(path)):
                        self.create(path, data)
            for changed in (staged, *parents):  # the file has a new count of links
                _sync(changed)

    def replace(self, path: str, data: bytes | memoryview) -> None:
        with self._staged(path, data) as (staged, target):
            # Hadoop refuses a file whose checksum is stale.
            _remove(_checksum_path(target))
            os.replace(staged, target)

    def touch(self, path: str) -> None:
        with _reporting_failures("write", path):
            descriptor = self._open_new(self._path(path), durable=False)
            try:
                os.utime(descriptor)
            finally:
                os.close(descriptor)

    @contextmanager
    def output(self, path: str, *, durable: bool = True) -> Iterator[pa.NativeFile]:
        target = self._path(path)
        with _reporting_failures("write", path):
            self._make_folder(dirname(target))
            # Most logs are too small to gain from a thread, as is a file amid other small ones.
            may_be_large = path.endswith(".parquet") and time.monotonic() > self._small_files_until
            syncing = _syncing_in_background(target) if may_be_large else nullcontext()
            with pa.OSFile(target, "wb") as file, syncing:
                yield file
                if not file.closed and file.tell() < _SMALL_FILE_BYTES:
                    self._small_files_until = time.monotonic() + _SYNC_SECONDS
        if durable:
            self.sync([path])

    def sync(self, paths: Iterable[str]) -> None:
        folders: dict[str, str] = {}
        for path in paths:
            target = self._path(path)
            folders[dirname(target)] = path
            with _reporting_failures("write", path):
                if os.path.getsize(target):
                    _sync(target)
        for folder, path in folders.items():
            with _reporting_failures("write", path):
                _sync(folder)

    def delete(self, paths: Iterable[str]) -> None:
        for path in paths:
            target = self._path(path)
            with _reporting_failures("delete", path):
                _remove(_checksum_path(target))
                _remove(target)

    def move(self, targets: Mapping[str, str]) -> None:
        for path, new_path in targets.items():
            source, target = self._path(path), self._path(new_path)
            with _reporting_failures("move", path):
                self._make_folder(dirname(target))
                _remove(_checksum_path(source))
                with suppress(FileNotFoundError):
                    os.rename(source, target)

    def delete_folder(self, folder: str) -> None:
        with _reporting_failures("delete", folder), suppress(FileNotFoundError):
            shutil.rmtree(self._path(folder))

    def load(self, path: str) -> TaggedBytes | None:
        with _reporting_failures("read", path):
            return LocalCasFile(self._path(path)).load()

    def swap(self, path: str, data: bytes, tag: str | None, *, durable: bool = False) -> str | None:
        with _reporting_failures("write", path):
            return LocalCasFile(self._path(path), durable=durable).swap(data, tag)

    def ancestor(self, levels: int) -> LocalStorage | None:
        parents = Path(self._root).resolve().parents
        return LocalStorage(parents[levels - 1]) if levels <= len(parents) else None

    def _path(self, path: str) -> str:
        check_inside_table(path)
        return f"{self._root}/{path}"

    def _open_new(self, target: str, flags: int = 0, *, durable: bool = True) -> int:
        """Open a file for writing, and make it if need be. `durable` is about a new folder."""
        flags |= os.O_WRONLY | os.O_CREAT
        try:
            descriptor = os.open(target, flags, 0o666)
        except FileNotFoundError:
            self._make_folder(dirname(target), durable=durable)
            return os.open(target, flags, 0o666)
        self._has_existed = True
        return descriptor

    def _make_folder(self, folder: str, *, durable: bool = True) -> None:
        """Make a folder and its parents.

        The root is made only once, or a late writer would bring back the folder of a dropped table.
        """
        if not os.path.isdir(folder):
            if folder == self._root and self._has_existed:
                raise FileNotFoundError("the table's folder")
            self._make_folder(dirname(folder), durable=durable)
            with suppress(FileExistsError):
                os.mkdir(folder)
            if durable:
                _sync(dirname(folder))
        if folder.startswith(self._root):
            self._has_existed = True

    @contextmanager
    def _staged(
        self, path: str, data: bytes | memoryview, durable: bool = True
    ) -> Iterator[tuple[str, str]]:
        """Write the data beside the target, under a name that Hudi ignores. Yields both paths."""
        target = self._path(path)
        folder = dirname(target)
        staged = f"{folder}/.{uuid.uuid4().hex}.tmp"
        with _reporting_failures("write", path):
            try:
                with open(self._open_new(staged), "wb") as file:
                    file.write(data)
                    if data and durable:
                        file.flush()
                        os.fsync(file.fileno())
                yield staged, target
            finally:
                _remove(staged)
            if durable:
                _sync(folder)


class LocalCasFile:
    """A file with compare-and-swap, and no lock that a stopped process could keep.

    It is stored as a folder, which holds each content as `TAG`, and one empty file `current-TAG`.
    Renaming that file is the swap: of all who know its name, exactly one succeeds.
    """

    def __init__(self, path: str, *, durable: bool = False) -> None:
        """With `durable`, a content that replaces another survives a power cut."""
        self._folder = Path(_cas_folder(path))
        self._durable = durable

    def load(self) -> TaggedBytes | None:
        for _ in range(_MAX_LISTINGS):  # a listing may miss a file that is being renamed
            try:
                names = os.listdir(self._folder)
            except FileNotFoundError:
                return None
            for tag in (
                name.removeprefix(_CURRENT_PREFIX)
                for name in names
                if name.startswith(_CURRENT_PREFIX)
            ):
                with suppress(FileNotFoundError):
                    return TaggedBytes((self._folder / tag).read_bytes(), tag)
                if (self._folder / f"{_CURRENT_PREFIX}{tag}").exists():
                    return TaggedBytes(b"", tag)  # the content was lost in a power cut
        # There is no current file, as after a copy of the table that left out empty files.
        shutil.rmtree(self._folder, ignore_errors=True)
        return None

    def swap(self, data: bytes, tag: str | None) -> str | None:
        new = uuid.uuid4().hex
        swapped = self._create(data, new) if tag is None else self._replace(data, tag, new)
        return new if swapped else None

    def _create(self, data: bytes, new: str) -> bool:
        self._folder.parent.mkdir(exist_ok=True)
        staged = self._folder.with_name(f".{new}.tmp")
        staged.mkdir()
        try:
            (staged / new).write_bytes(data)
            (staged / f"{_CURRENT_PREFIX}{new}").touch()
            staged.rename(self._folder)
        except OSError as error:
            shutil.rmtree(staged)
            if error.errno in (errno.EEXIST, errno.ENOTEMPTY):
                return False
            raise
        return True

    def _replace(self, data: bytes, old: str, new: str) -> bool:
        folder, unused = str(self._folder), new
        try:
            with open(f"{folder}/{new}", "wb") as file:
                file.write(data)
            if self._durable:
                _sync(f"{folder}/{new}")
            os.rename(f"{folder}/{_CURRENT_PREFIX}{old}", f"{folder}/{_CURRENT_PREFIX}{new}")
            unused = old
            # No earlier swap has synced the folders above.
            for changed in (self._folder, *self._folder.parents[:2]) if self._durable else ():
                _sync(str(changed))
        except FileNotFoundError:
            return False
        finally:
            with suppress(FileNotFoundError):
                os.unlink(f"{folder}/{unused}")
        return True


def _cas_folder(path: str) -> str:
    return f"{path}.d"


@contextmanager
def _reporting_failures(verb: str, path: str) -> Iterator[None]:
    """Turn an `OSError` into a `StorageError` without the absolute path that it carries."""
    try:
        yield
    except (FileNotFoundError, FileExistsError):
        raise
    except OSError as error:
        reason = describe_os_error(error)
        kind = AccessDeniedError if error.errno in _DENIED else StorageError
        raise kind(f"cannot {verb} {path or 'the table folder'}: {reason}") from error


@contextmanager
def _syncing_in_background(path: str) -> Iterator[None]:
    """Keep syncing a file while it is written, so that little is left for the last `fsync`."""
    written = threading.Event()

    def keep_syncing() -> None:
        while not written.wait(_SYNC_SECONDS):
            _sync(path)

    syncing = start_task(keep_syncing, "sync")
    try:
        yield
    finally:
        written.set()
        wait([syncing])
    syncing.result()  # the system reports a failure only once, so the last `fsync` would pass


def _sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _link_on_same_disk(source: str, target: str) -> bool:
    """Make a hard link. Returns False if the target lies on another file system."""
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        return False
    return True


def _remove(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


def _checksum_path(path: str) -> str:
    folder, name = os.path.split(path)
    return f"{folder}/.{name}.crc"
