"""The disk cache: a bounded folder of checksummed entries, which outlives the process.

    FOLDER/
        hudi-flight.usage     the bytes in use, and when they were last counted
        table-HASH/
            location          the table's endpoint, bucket and folder
            FILE/ENTRY        what is kept of one data file

The processes of one user may share the folder. Nothing in it is needed, so a damaged entry is a
miss, and a failure of the disk is logged and otherwise ignored. `storage.cached` names the entries.
"""

from __future__ import annotations

import errno
import fcntl
import hashlib
import logging
import os
import re
import secrets
import shutil
import struct
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import pyarrow as pa
import xxhash

from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.runtime.forking import init_per_process
from hudi_flight_engine.runtime.threads import Scheduler

FOLDER_VARIABLE = "HUDI_FLIGHT_CACHE_DIR"
AUTO, OFF = "auto", "off"
"""In place of a folder, and in any letter case, these choose the default or turn the cache off."""
DEFAULT_CAPACITY = 10 << 30
MAX_AGE_SECONDS = 7 * 24 * 3600
"""An entry goes this long after it was written, however often it is read."""

_BLOCK_BYTES = 256 << 10
"""An entry ends with a checksum for each such block, so that a part can be read on its own."""
_CHECKSUM_BYTES = 8
_ENTRY_OVERHEAD_BYTES = 64 << 10
"""Counted for each entry, which covers its folder and bounds the number of files."""
_SPARE_BYTES = 1 << 30
_DISK_SHARE = 0.25
"""The cache takes at most this share of the space that would be free without it, less the spare."""
_FILL_AFTER_EVICTION = 0.9
_SAME_CALL_SECONDS = 60
_REUSE_BONUS_SECONDS = 24 * 3600
_WATCH_SECONDS = 2
_TIDY_SECONDS = 600
_LOCK_ATTEMPTS, _LOCK_PAUSE_SECONDS = 20, 0.001

_USAGE_FILE, _TIDY_LOCK_FILE, _LOCATION_FILE = "hudi-flight.usage", "hudi-flight.lock", "location"
_USAGE = struct.Struct("<qd")
_TABLE_FOLDER = re.compile(r"table-[0-9a-f]{32}")
"""Only these are ever deleted, since the folder may hold a user's own files too."""
_BACKUP_TAG = "CACHEDIR.TAG", b"Signature: 8a477f597d28d172789f06886806bc55\n"
"""The convention by which backup programs know to leave a folder out."""

_log = logging.getLogger(__name__)


class Entry(NamedTuple):
    """Where an entry lies: under its table, and in that under the file that it comes from."""

    location: str
    file: str
    name: str

    @property
    def path(self) -> str:
        return f"{_table_folder(self.location)}/{self.file}/{self.name}"


class DiskCache:
    """Holds up to `capacity` bytes in a `folder`, which is made when it is first written to."""

    def __init__(
        self, folder: str | os.PathLike[str] | None = None, capacity: int | None = None
    ) -> None:
        if capacity is not None and (not isinstance(capacity, int) or capacity < 0):
            raise InvalidRequestError(f"the cache size is a number of bytes, not {capacity!r}")
        self.capacity = DEFAULT_CAPACITY if capacity is None else capacity
        self.folder = _choose_folder(folder)
        """None if the cache is off."""
        self.scheduler = Scheduler()
        """For the cache's own jobs, which must not wait behind a compaction."""
        self._wanted_bytes = 0
        """The size of the last entry for which there was no room."""
        self._logged_failures: set[str | None] = set()
        init_per_process(self._init_lock)

    def _init_lock(self) -> None:
        self._usage_lock = threading.Lock()

    def start(self) -> None:
        """Begin to keep the folder within its bounds, in the background."""
        if self.folder:
            self.scheduler.schedule(self._watch)

    # Reading

    def locations(self) -> list[str]:
        """List the tables that have entries."""
        with self._ignoring_failures(), self._open() as root:
            return [one for table in _tables(root) if (one := _read_location(root, table))]
        return []

    def names(self, location: str, file: str = "") -> list[str]:
        """List a file's entries, or with no `file`, the table's files."""
        with self._ignoring_failures(), self._open() as root:
            names = _list(root, f"{_table_folder(location)}/{file}")
            return [name for name in names if name != _LOCATION_FILE]
        return []

    def read(self, entry: Entry, start: int = 0, end: int | None = None) -> memoryview | None:
        """Read an entry or a part of it. Returns None if it is missing, damaged or too old."""
        with self._ignoring_failures(), self._open() as root:
            with _opened(root, entry.path, os.O_RDONLY) as file:
                status = os.fstat(file)
                if status.st_uid == os.geteuid() and not _is_expired(status):
                    data = _read_checked(file, status.st_size, entry.path, start, end)
                    if data is not None:
                        with suppress(OSError):  # eviction goes by the time of the last access
                            os.utime(file, ns=(time.time_ns(), status.st_mtime_ns))
                        return data
            os.unlink(entry.path, dir_fd=root)
        return None

    # Writing

    def write(self, entry: Entry, data: bytes | memoryview) -> None:
        """Store an entry, if there is room."""
        if draft := self.write_draft(entry, data):
            self.publish(draft, entry)

    def write_draft(self, entry: Entry, data: bytes | memoryview) -> Entry | None:
        """Store an entry under a name that no reader asks for. Returns None if that failed.

        Nothing is synced: after a power cut, the checksums tell what was lost.
        """
        draft, view = entry._replace(name=f"draft-{secrets.token_hex(8)}"), memoryview(data)
        size = len(view) + _CHECKSUM_BYTES * _count_blocks(len(view))
        with self._ignoring_failures(), self._open(create=True) as root:
            if not self._allocate(root, draft, size):
                return None
            try:
                with _opened(root, draft.path, os.O_WRONLY) as file:
                    _write_all(file, view.cast("B"))
                    _write_all(file, memoryview(_checksums(view, entry.path, len(view), 0)))
            except OSError:
                os.unlink(draft.path, dir_fd=root)
                raise
            return draft
        return None

    def publish(self, draft: Entry, entry: Entry) -> None:
        """Give a draft the name that it was written for."""
        with self._ignoring_failures(), self._open() as root:
            os.rename(draft.path, entry.path, src_dir_fd=root, dst_dir_fd=root)

    def remove(self, location: str, files: Iterable[str] | None = None) -> bool:
        """Delete a table's entries, or those of some of its files. Returns whether all are gone."""
        table = _table_folder(location)
        with self._ignoring_failures():
            with suppress(FileNotFoundError, NotADirectoryError), self._open() as root:
                for path in [table] if files is None else [f"{table}/{one}" for one in files]:
                    _remove_folder(root, path)
            return True
        return False

    # Staying within the bounds

    def tidy(self) -> None:
        """Delete what is too old, evict until there is room again, and count what is left."""
        with (
            self._ignoring_failures(),
            self._open() as root,
            _locked(root, _TIDY_LOCK_FILE),
        ):
            with self._usage(root) as usage:
                before, _ = _read_usage(usage)
            entries = sorted(_scan(root), key=lambda one: _eviction_rank(one[1]))
            used = sum(_charge(status.st_size) for _, status in entries)
            target = self._limit(root, used) * _FILL_AFTER_EVICTION - self._wanted_bytes
            self._wanted_bytes = 0
            for path, status in entries:
                if used > target or _is_expired(status):
                    with suppress(FileNotFoundError):
                        os.unlink(path, dir_fd=root)
                    used -= _charge(status.st_size)
            _remove_empty_folders(root)
            with self._usage(root) as usage:
                added_meanwhile = max(0, _read_usage(usage)[0] - before)
                os.pwrite(usage, _USAGE.pack(used + added_meanwhile, time.time()), 0)

    def _watch(self) -> None:
        """Tidy when it is due. This runs often, so that the cache gives way as the disk fills."""
        self.scheduler.schedule(self._watch, _WATCH_SECONDS)
        with self._ignoring_failures(), self._open() as root:
            with self._usage(root) as usage:
                used, counted_at = _read_usage(usage)
            is_full = used + self._wanted_bytes > self._limit(root, used)
            if is_full or abs(time.time() - counted_at) > _TIDY_SECONDS:
                self.tidy()

    def _allocate(self, root: int, draft: Entry, size: int) -> bool:
        """Count and create the file for a draft, if there is room. No call waits for eviction."""
        with self._usage(root) as usage:
            used, counted_at = _read_usage(usage)
            limit = self._limit(root, used)
            if used + _charge(size) > limit:
                if 2 * _charge(size) <= limit:
                    self._wanted_bytes = _charge(size)
                    self.start()
                return False
            os.pwrite(usage, _USAGE.pack(used + _charge(size), counted_at), 0)
            _make_folders(root, draft)
            with _opened(root, draft.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as file:
                os.ftruncate(file, size)  # so that a count which runs meanwhile finds its full size
        self.scheduler.schedule(self._watch, _WATCH_SECONDS)
        return True

    def _limit(self, root: int, used: int) -> int:
        disk = os.fstatvfs(root)
        available = disk.f_bavail * disk.f_frsize + used - _SPARE_BYTES
        return max(0, min(self.capacity, int(available * _DISK_SHARE)))

    @contextmanager
    def _usage(self, root: int) -> Iterator[int]:
        with self._usage_lock, _locked(root, _USAGE_FILE) as file:
            yield file

    # The folder

    @contextmanager
    def _open(self, *, create: bool = False) -> Iterator[int]:
        """Open and check the folder. Paths start at the descriptor, so it cannot be swapped."""
        if self.folder is None:
            raise FileNotFoundError
        if is_new := create and not os.path.isdir(self.folder):
            os.makedirs(self.folder, 0o700, exist_ok=True)
        with _opened(None, self.folder, os.O_RDONLY | os.O_DIRECTORY) as root:
            status = os.fstat(root)
            if status.st_uid != os.geteuid() or status.st_mode & 0o022:
                raise PermissionError(errno.EPERM, "another user owns it or can write to it")
            if is_new:
                _write_file(root, *_BACKUP_TAG)
            yield root

    @contextmanager
    def _ignoring_failures(self) -> Iterator[None]:
        """End the block at a failure of the disk, and log each kind of failure once."""
        try:
            yield
        except (FileNotFoundError, BlockingIOError):
            pass  # a miss, or another process is at work
        except OSError as error:
            if error.strerror not in self._logged_failures:
                self._logged_failures.add(error.strerror)
                _log.warning("the disk cache %s is not used: %s", self.folder, error.strerror)


def digest(*parts: object) -> str:
    """Make a name for a file or a folder from values, by their `repr`."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _choose_folder(given: str | os.PathLike[str] | None) -> str | None:
    for choice in (given, os.environ.get(FOLDER_VARIABLE)):
        word = choice.lower() if isinstance(choice, str) else None
        if word in ("", OFF):
            return None
        if choice is not None and word != AUTO:
            return os.path.abspath(os.path.expanduser(choice))
    for parent in (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")):
        if os.path.isabs(parent):
            return os.path.join(parent, "hudi-flight")
    return None  # the user has no home


# Entries and their checksums


def _read_checked(
    file: int, file_size: int, path: str, start: int, end: int | None
) -> memoryview | None:
    """Read the blocks that hold a range, and return the range if their checksums match."""
    length = file_size - _CHECKSUM_BYTES * -(-file_size // (_BLOCK_BYTES + _CHECKSUM_BYTES))
    end = length if end is None else end
    if not start < end <= length:
        return None
    first, last = start // _BLOCK_BYTES, _count_blocks(end)
    offset = first * _BLOCK_BYTES
    # Not mapped, since a failing disk would then end the process.
    data = memoryview(pa.allocate_buffer(min(length, last * _BLOCK_BYTES) - offset)).cast("B")
    num_read = os.preadv(file, [data], offset)
    stored = os.pread(file, _CHECKSUM_BYTES * (last - first), length + _CHECKSUM_BYTES * first)
    if num_read < len(data) or stored != _checksums(data, path, length, first):
        return None
    return data[start - offset : end - offset]


def _checksums(blocks: memoryview, path: str, length: int, first: int) -> bytes:
    """They also cover the entry's path and length, and each block's position."""
    seed = xxhash.xxh32_intdigest(f"{path} {length}".encode()) << 32
    return b"".join(
        xxhash.xxh3_64_digest(blocks[start : start + _BLOCK_BYTES], seed + number)
        for number, start in enumerate(range(0, len(blocks), _BLOCK_BYTES), first)
    )


def _count_blocks(length: int) -> int:
    return -(-length // _BLOCK_BYTES)


def _charge(size: int) -> int:
    return size + _ENTRY_OVERHEAD_BYTES


def _is_expired(status: os.stat_result) -> bool:
    return abs(time.time() - status.st_mtime) > MAX_AGE_SECONDS


def _eviction_rank(status: os.stat_result) -> float:
    """The least recently used goes first, but what one scan read goes before what was reused."""
    was_reused = status.st_atime - status.st_mtime > _SAME_CALL_SECONDS
    return status.st_atime + _REUSE_BONUS_SECONDS if was_reused else status.st_mtime


# Folders and files. Their paths start at `root`, the descriptor of the cache's folder.


def _table_folder(location: str) -> str:
    return f"table-{digest(location)}"


def _tables(root: int) -> list[str]:
    return list(filter(_TABLE_FOLDER.fullmatch, os.listdir(root)))


def _read_location(root: int, table: str) -> str | None:
    """Returns None if the record is lost or damaged, or the folder was being removed."""
    with suppress(FileNotFoundError), _opened(root, f"{table}/{_LOCATION_FILE}", 0) as file:
        location = os.read(file, 1 << 16).decode(errors="replace")
        return location if _table_folder(location) == table else None
    return None


def _make_folders(root: int, entry: Entry) -> None:
    table = _table_folder(entry.location)
    with suppress(FileExistsError):
        os.mkdir(table, 0o700, dir_fd=root)
        _write_file(root, f"{table}/{_LOCATION_FILE}", entry.location.encode())
    with suppress(FileExistsError):
        os.mkdir(f"{table}/{entry.file}", 0o700, dir_fd=root)


def _scan(root: int) -> Iterator[tuple[str, os.stat_result]]:
    """Yield the path and the status of every entry and draft."""
    for table in _tables(root):
        with suppress(FileNotFoundError):
            for folder, _, names, descriptor in os.fwalk(table, dir_fd=root):
                for name in names if folder != table else ():
                    with suppress(FileNotFoundError):
                        yield f"{folder}/{name}", os.lstat(name, dir_fd=descriptor)


def _remove_empty_folders(root: int) -> None:
    """Also remove the folders that name no table, since no erasure could find them."""
    for table in _tables(root):
        with suppress(FileNotFoundError):
            for name in _list(root, table):
                with suppress(OSError):  # it is not empty
                    os.rmdir(f"{table}/{name}", dir_fd=root)
            if _list(root, table) == [_LOCATION_FILE] or not _read_location(root, table):
                _remove_folder(root, table)


def _remove_folder(root: int, path: str) -> None:
    """Move it aside first, so that others do not add to it meanwhile."""
    aside = _table_folder(secrets.token_hex())
    with suppress(FileNotFoundError):
        os.rename(path, aside, src_dir_fd=root, dst_dir_fd=root)
        shutil.rmtree(aside, ignore_errors=True, dir_fd=root)  # a tidy may be deleting it too
        shutil.rmtree(aside, dir_fd=root)


def _list(root: int, path: str) -> list[str]:
    with _opened(root, path, os.O_RDONLY | os.O_DIRECTORY) as folder:
        return os.listdir(folder)


def _read_usage(file: int) -> tuple[int, float]:
    """A record that is lost or damaged reads as one that is due to be counted again."""
    with suppress(struct.error):
        used, counted_at = _USAGE.unpack(os.pread(file, _USAGE.size, 0))
        if used >= 0 and counted_at > 0:
            return used, counted_at
        return max(0, used), 0
    return 0, 0


def _write_file(root: int, path: str, data: bytes) -> None:
    with _opened(root, path, os.O_WRONLY | os.O_CREAT) as file:
        _write_all(file, memoryview(data))


def _write_all(file: int, data: memoryview) -> None:
    while data:
        data = data[os.write(file, data) :]


@contextmanager
def _opened(root: int | None, path: str, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o600, dir_fd=root)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _locked(root: int, path: str) -> Iterator[int]:
    """Lock a file, or soon raise `BlockingIOError`: a stopped process must hold up no other."""
    with _opened(root, path, os.O_RDWR | os.O_CREAT) as file:
        for attempts_left in reversed(range(_LOCK_ATTEMPTS)):
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if not attempts_left:
                    raise
                time.sleep(_LOCK_PAUSE_SECONDS)
        try:
            yield file
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough, if the process has forked
