"""The engine's part in moving or deleting a table's folder, for a drop, a rename or a restore.

Whoever owns the folder moves the files. This module keeps other writers out meanwhile, so that a
commit is either in the moved table or refused.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

from hudi_flight_engine.commit.conflicts import (
    ReadWriteSet,
    RetryableConflictError,
    check_conflicts,
)
from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.commit.lock import LOCK_FILE, SPARK_LOCK_FILE, LockRecord, load_lock
from hudi_flight_engine.config.properties_file import parse_properties, render_properties
from hudi_flight_engine.config.table_config import PROPERTIES_FILE, TableConfig
from hudi_flight_engine.errors import CorruptError, NotFoundError, StorageError, UnsupportedError
from hudi_flight_engine.read.scan import Scan
from hudi_flight_engine.runtime.runtime import Runtime
from hudi_flight_engine.storage.base import Storage, TableStorage
from hudi_flight_engine.timeline.instants import InstantState, parse_instant
from hudi_flight_engine.timeline.table_properties import read_properties
from hudi_flight_engine.write.coordinator import TransactionConflictError
from hudi_flight_engine.write.replacement import latest_snapshot_of

_HIDDEN_PROPERTIES = ".hoodie/.flight/hidden.properties"
"""Holds the properties while the other files move, so that neither folder is a table."""
_PROPERTIES_BACKUP = f"{PROPERTIES_FILE}.backup"


@contextmanager
def locked_for_move(storage: TableStorage, runtime: Runtime) -> Iterator["LockedTable"]:
    """Hold a table's lock for a block, or raise `NotFoundError` if there is no table.

    A table that nobody can lock must still be droppable: one that is damaged, or on a full disk.
    Then the block runs without the lock.
    """
    storage.check_safe_to_write()
    context, is_locked = TableContext(storage, runtime), False
    with ExitStack() as stack:
        try:
            stack.enter_context(context.lock.held())
            is_locked = True
        except (CorruptError, UnsupportedError):
            pass
        except StorageError:
            if not storage.is_local:  # where no atomic rename protects the other writers
                raise
        yield LockedTable(context, is_locked=is_locked)


class LockedTable:
    """A table that is about to leave its folder. `locked_for_move` makes it."""

    def __init__(self, context: TableContext, *, is_locked: bool) -> None:
        self._context = context
        self._is_locked = is_locked
        if (properties := read_properties(context.storage)) is None:
            raise NotFoundError("the table was dropped or renamed")
        self._properties = properties
        self._lock_owner = load_lock(context.storage)[0].owner if is_locked else None

    def check_unchanged_since(self, read: Scan) -> None:
        """Raise `TransactionConflictError` if a write has changed the rows that a scan saw."""
        everything = ReadWriteSet(partitions=None)
        try:
            check_conflicts(latest_snapshot_of(read).state, self._context.current(), everything)
        except RetryableConflictError as conflict:
            raise TransactionConflictError(str(conflict)) from None

    def hide(self) -> None:
        """End the table for every reader and writer, until `reveal_table` in its new folder."""
        self._store(
            {_HIDDEN_PROPERTIES: self._properties}, deleting=[_PROPERTIES_BACKUP, PROPERTIES_FILE]
        )

    @contextmanager
    def renaming(self, name: str | None) -> Iterator[None]:
        """Change `hoodie.table.name`, if a name is given, and put it back if the block fails."""
        renamed = _with_name(self._properties, name)
        if renamed != self._properties:
            self._store({PROPERTIES_FILE: renamed})
        try:
            yield
        except Exception:
            if renamed != self._properties:
                self._store({PROPERTIES_FILE: self._properties})
            raise

    def forget_lock(self) -> None:
        """Let go of a lock that left with its folder. Its old path may soon be a new table's."""
        self._context.lock.abandon()

    def release_lock_in(self, moved: Storage) -> None:
        """Release the lock in the folder that a rename on a disk has taken it to."""
        record, tag = load_lock(moved) if self._is_locked else (LockRecord(), None)
        if record.owner == self._lock_owner:
            runtime = self._context.runtime
            moved.delete([SPARK_LOCK_FILE])
            released = replace(record, until=0).encode(runtime.clock(), runtime.new_uuid())
            moved.swap(LOCK_FILE, released, tag)

    def _store(self, files: Mapping[str, bytes], deleting: Iterable[str] = ()) -> None:
        """Change files through a commit intent, which fails if another writer has had the lock."""

        def change(storage: Storage) -> None:
            for path, data in files.items():
                storage.replace(path, data)
            storage.delete(deleting)

        context, state = self._context, None
        with suppress(CorruptError, UnsupportedError):
            state = context.current() if self._is_locked else None
        if state is None:  # nobody can commit to it either
            change(context.storage)
            return
        with context.buffering() as buffer:
            change(buffer)
            context.commit_buffered(state)
        context.lock.log_intent(None)  # takes the applied one out of the file, which may move next


def reveal_table(storage: Storage, name: str | None) -> None:
    """Make a table of the files of a hidden one, with a new name if given. It can be repeated."""
    with suppress(FileNotFoundError, FileExistsError):
        storage.create(PROPERTIES_FILE, _with_name(storage.read(_HIDDEN_PROPERTIES), name))
    storage.delete([_HIDDEN_PROPERTIES])


def remove_locks(storage: Storage) -> None:
    """Delete a dropped table's locks, so that it can be written at once if it is brought back."""
    storage.delete([LOCK_FILE, SPARK_LOCK_FILE])
    if storage.is_local:
        storage.delete_folder(f"{LOCK_FILE}.d")


def is_lock_file(path: str) -> bool:
    """Whether a file of a table belongs to its locks, which a copy must leave out."""
    return path == SPARK_LOCK_FILE or path.startswith(LOCK_FILE.rpartition("/")[0] + "/")


def split_by_deletion_order(paths: Iterable[str]) -> tuple[list[str], list[str]]:
    """Split the files of a dropped table into those to delete first and the rest.

    A reader may have seen the properties just before they went. It recognises a timeline that is
    being taken apart by its lack of requested and inflight files, so those go before any file that
    holds rows.
    """
    first: list[str] = []
    rest: list[str] = []
    for path in paths:
        instant = parse_instant(path.rpartition("/")[2])
        (first if instant and instant.state is not InstantState.COMPLETED else rest).append(path)
    return first, rest


def _with_name(content: bytes, name: str | None) -> bytes:
    """Give `hoodie.properties` another table name, as Hudi's own ALTER TABLE does.

    Spark refuses to write under any other name. The names of the Avro records stay, since log
    blocks were written with them. A damaged file is left as it is, and keeps showing its damage.
    """
    if name is None:
        return content
    try:
        properties = parse_properties(content)
        TableConfig(properties).check_readable()
    except (CorruptError, UnsupportedError):
        return content
    if properties["hoodie.table.name"] == name:
        return content
    properties["hoodie.table.name"] = name
    properties["hoodie.table.checksum"] = TableConfig(properties).checksum
    return render_properties(properties)
