"""A warehouse on a disk, where a table moves by one atomic rename of its folder."""

import ctypes
import errno
import fcntl
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from threading import Lock
from typing import BinaryIO

from hudi_flight_engine import Runtime, Scan, Table
from hudi_flight_engine.errors import (
    ConflictError,
    InvalidRequestError,
    NotFoundError,
    StorageError,
    UnsupportedError,
)
from hudi_flight_engine.spi import (
    TableStorage,
    locked_for_move,
    log_failures,
    open_storage,
    remove_locks,
)
from hudi_flight_server.core.warehouse import (
    LAST_MOVE_FILE,
    SCRATCH_PREFIX,
    TRASH,
    Move,
    Result,
    Warehouse,
    check_table_name,
    folder_of,
    last_part,
    local_folder,
    name_of,
)
from hudi_flight_server.settings import Settings

_DELETED_PREFIX = f"{TRASH}/.deleted-"
"""A folder gets such a name before its files are deleted, so nobody finds half a table."""
_SCRATCH_LOCK = ".lock"
"""The system's lock on this file shows that the process which writes a new table is alive."""
_NAMES_LOCK = ".names.lock"
"""A process has the system's lock on this file while it gives a name to a table or a view."""
_LOCK_ATTEMPTS = 3000
_LOCK_PAUSE_SECONDS = 0.01
_RENAME_ATTEMPTS = 5
_CURRENT_FOLDER, _EXCHANGE = -100, 2
"""Linux's `AT_FDCWD` and `RENAME_EXCHANGE`. The second is also `RENAME_SWAP` on macOS."""


class DiskWarehouse(Warehouse):
    """See `Warehouse` for what the methods do. Dropping and deleting work on a full disk."""

    def __init__(self, settings: Settings, runtime: Runtime) -> None:
        super().__init__(settings, runtime)
        self._root = local_folder(settings.warehouse)
        self._layout_lock = Lock()  # `a` and `a.b` must not both find their folders vacant
        with _reporting_os_errors("make the warehouse folder"):
            self._root.mkdir(parents=True, exist_ok=True)

    def location(self, name: str) -> str:
        check_table_name(name)
        location = str(self._root).rstrip("/")  # its own links were resolved at the start
        for part in folder_of(name).split("/"):
            if os.path.islink(location := f"{location}/{part}"):
                raise InvalidRequestError(f'"{name}" is a link; mount its target with --table')
        return location

    def folder_location(self, folder: str) -> str:
        return str(self._root / folder)

    def storage(self, folder: str) -> TableStorage:
        return open_storage(self._root / folder)

    def subfolders(self, folder: str) -> list[str]:
        # Only those that the server may enter, so that a stray `lost+found` hides no table.
        with (
            _reporting_os_errors("list the warehouse"),
            suppress(FileNotFoundError, PermissionError),
            os.scandir(self._root / folder) as entries,
        ):
            folders = [entry for entry in entries if entry.is_dir(follow_symlinks=False)]
            return [one.name for one in folders if os.access(one, os.X_OK)]
        return []

    def is_table(self, folder: str) -> bool:
        return Table.exists(self._root / folder)

    @contextmanager
    def reserving(self, folder: str) -> Iterator[None]:
        with self._locking_names(), self._layout_lock:
            yield

    def move(self, move: Move) -> None:
        source = self.storage(move.source)
        with _reporting_move_errors(), locked_for_move(source, self._runtime) as table:
            self._check_target(move)
            try:
                source.replace(LAST_MOVE_FILE, move.encode())
            except StorageError:
                if move.operation != "drop":  # whose entry is dated when there is room again
                    raise
            with table.renaming(move.table_name):
                self._move_folder(move.source, move)
            table.forget_lock()
        with log_failures("releasing the lock of a table that has moved"):
            if move.operation == "drop":
                remove_locks(self.storage(move.target))
            else:
                table.release_lock_in(self.storage(move.target))

    def build(self, move: Move, write: Callable[[str], Result]) -> Result:
        self._check_target(move)
        with self._scratch_folder() as scratch:
            folder = f"{scratch}/{last_part(name_of(move.target))}"
            result = write(self.folder_location(folder))
            with _reporting_move_errors():
                self.storage(folder).replace(LAST_MOVE_FILE, move.encode())
                self._move_folder(folder, move)
        return result

    def swap(self, drop: Move, write: Callable[[str], Result], read: Scan | None) -> Result:
        folder, entry = drop.source, drop.target
        with self._scratch_folder() as scratch:
            new = f"{scratch}/{last_part(name_of(folder))}"
            result = write(self.folder_location(new))
            old = self.storage(folder)
            with _reporting_move_errors(), locked_for_move(old, self._runtime) as table:
                if read:
                    table.check_unchanged_since(read)
                self.storage(new).replace(LAST_MOVE_FILE, self._swap_move(entry, folder).encode())
                old.replace(LAST_MOVE_FILE, drop.encode())
                # By way of the entry, or a crash could leave the old table for `tidy` to delete.
                with self._layout_lock:
                    self._rename(new, entry)
                    try:
                        _exchange(self._root / entry, self._root / folder)
                    except (OSError, UnsupportedError):
                        self._rename(entry, new)
                        raise
                table.forget_lock()
        with log_failures("releasing the lock of a table that has moved"):
            remove_locks(self.storage(entry))
        return result

    def delete(self, folder: str) -> None:
        with _reporting_move_errors():
            with locked_for_move(self.storage(folder), self._runtime) as table, self._layout_lock:
                deleted = self._mark_as_deleted(folder)
                table.forget_lock()
            _remove_tree(self._root / deleted)

    def tidy(self) -> None:
        for folder in (f"{TRASH}/{name}" for name in self.subfolders(TRASH)):
            with log_failures("tidying the trash"), suppress(FileNotFoundError, BlockingIOError):
                if folder.startswith(_DELETED_PREFIX):
                    _remove_tree(self._root / folder)
                elif folder.startswith(SCRATCH_PREFIX):
                    with open(self._root / folder / _SCRATCH_LOCK, "r+b") as lock:
                        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        deleted = self._mark_as_deleted(folder)
                    _remove_tree(self._root / deleted)

    def _move_folder(self, source: str, move: Move) -> None:
        takes_name = move.operation != "drop"
        with self._locking_names() if takes_name else nullcontext(), self._layout_lock:
            self._check_target(move)
            _remove_empty_folders(self._root / move.target)  # as an interrupted create leaves
            try:
                self._rename(source, move.target)
            except OSError as error:
                if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
                    self._check_target(move)  # another server may have been quicker
                    raise InvalidRequestError(
                        f'the folder of "{name_of(move.target)}" holds the remains of a table'
                    ) from None
                raise

    def _mark_as_deleted(self, folder: str) -> str:
        deleted = f"{_DELETED_PREFIX}{self._runtime.new_uuid()}"
        self._rename(folder, deleted)
        return deleted

    def _rename(self, source: str, target: str) -> None:
        """Rename a folder, with the parents that it needs, and remove those left empty."""
        for attempts_left in reversed(range(_RENAME_ATTEMPTS)):
            try:
                (self._root / target).parent.mkdir(parents=True, exist_ok=True)
                (self._root / source).rename(self._root / target)
                break
            except FileNotFoundError:  # another server may have removed the empty parent
                if not attempts_left:
                    raise
        with suppress(OSError):  # raised by the first parent that is not empty
            for parent in Path(source).parents[:-1] if not source.startswith(TRASH) else ():
                (self._root / parent).rmdir()

    @contextmanager
    def _locking_names(self) -> Iterator[None]:
        path = self._root / _NAMES_LOCK
        for _ in range(_LOCK_ATTEMPTS):
            with _reporting_os_errors("lock the warehouse"):
                self._root.mkdir(parents=True, exist_ok=True)
                lock = path.open("ab")
            with lock:
                if _try_lock(lock, path):
                    try:
                        yield
                    finally:  # which frees the lock even if a forked process has the file open
                        path.unlink(missing_ok=True)
                    return
            self._runtime.sleep(_LOCK_PAUSE_SECONDS)
        raise ConflictError("another request is still creating a table or a view; try again")

    @contextmanager
    def _scratch_folder(self) -> Iterator[str]:
        """Make a folder that `tidy` leaves alone during the block, and delete it afterwards."""
        folder = self._new_scratch_folder()
        path = self._root / folder
        with _reporting_os_errors("make a folder for the new table"):
            path.mkdir(parents=True)
            lock = (path / _SCRATCH_LOCK).open("wb")
        try:
            with lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                yield folder
        finally:
            with log_failures("removing the folder in which a table was written"):
                _remove_tree(path)

    def _tables_among(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self.is_table(folder_of(name))]

    def _is_occupied(self, name: str) -> bool:
        with _reporting_os_errors(f'look at the folder of "{name}"'):
            try:
                return bool(set(os.listdir(self._root / folder_of(name))) - {".hoodie"})
            except FileNotFoundError:
                return False
            except NotADirectoryError:
                return True


def _try_lock(file: BinaryIO, path: Path) -> bool:
    """Lock an open file, unless it is locked or its last holder has deleted it."""
    with _reporting_os_errors("lock the warehouse"), suppress(BlockingIOError, FileNotFoundError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    return False


def _exchange(one: Path, other: Path) -> None:
    """Swap two folders in one atomic step. Python's `os` has no function for that."""
    system, first, second = ctypes.CDLL(None, use_errno=True), bytes(one), bytes(other)
    if hasattr(system, "renameat2"):
        has_failed = system.renameat2(_CURRENT_FOLDER, first, _CURRENT_FOLDER, second, _EXCHANGE)
        number = ctypes.get_errno() if has_failed else 0
    elif hasattr(system, "renamex_np"):
        number = ctypes.get_errno() if system.renamex_np(first, second, _EXCHANGE) else 0
    else:
        number = errno.ENOSYS
    if number in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
        raise UnsupportedError(
            "the warehouse's file system cannot swap two folders, as replacing a table with one "
            "of another key or partitioning needs; drop the table, and then create it"
        )
    if number:
        raise OSError(number, os.strerror(number))


def _remove_tree(folder: Path) -> None:
    """Delete a folder, which another server may be deleting too."""
    while folder.exists():
        with suppress(FileNotFoundError):
            shutil.rmtree(folder)


def _remove_empty_folders(top: Path) -> None:
    for folder, _, _ in os.walk(top, topdown=False):
        with suppress(OSError):
            os.rmdir(folder)


@contextmanager
def _reporting_move_errors() -> Iterator[None]:
    with _reporting_os_errors("move or delete the table's folder"):
        try:
            yield
        except FileNotFoundError:
            raise NotFoundError("another request has moved or deleted the table") from None


@contextmanager
def _reporting_os_errors(task: str) -> Iterator[None]:
    """Report what the disk refused, without the server's path that an `OSError` carries."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot {task}: {error.strerror or 'input/output error'}") from error
