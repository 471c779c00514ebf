"""The engine's part in dropping a table. The folder is moved or deleted by whoever owns it."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.commit.lock import LOCK_FILE, SPARK_LOCK_FILE
from hudi_flight_engine.errors import CorruptError, StorageError, UnsupportedError
from hudi_flight_engine.runtime.runtime import Runtime
from hudi_flight_engine.storage.base import Storage
from hudi_flight_engine.timeline.instants import InstantState, parse_instant


@contextmanager
def locked_for_drop(storage: Storage, runtime: Runtime) -> Iterator[None]:
    """Hold a table's lock while the block removes the table's properties and the lock itself.

    A table that nobody can lock must still be droppable: one that is damaged, or on a full disk.
    Then the block runs without the lock.
    """
    storage.check_safe_to_write()
    lock = TableContext(storage, runtime).lock
    with ExitStack() as stack:
        try:
            stack.enter_context(lock.held())
        except (CorruptError, UnsupportedError):
            pass
        except StorageError:
            if not storage.is_local:  # where no atomic rename protects the other writers
                raise
        yield
        lock.abandon()


def remove_locks(storage: Storage) -> None:
    """Delete a dropped table's locks, so that it can be written at once if it is brought back."""
    storage.delete([LOCK_FILE, SPARK_LOCK_FILE])
    if storage.is_local:
        storage.delete_folder(f"{LOCK_FILE}.d")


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
