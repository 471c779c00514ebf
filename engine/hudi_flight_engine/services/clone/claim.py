"""A clone's claim on its folder, and the step that turns the folder into a table.

The claim is a lease in the file `.cloning`, changed by compare-and-swap as the table's lock is. To
any other creator it is a file in the way. A clone goes through these steps:

1. It takes the claim, and deletes what a dead clone left.
2. It writes its base files. The folder has no properties, so it is no table.
3. It reserves `hoodie.properties` with a comment. This settles a race with a creator that found the
   folder empty just before the claim.
4. It swaps a `CommitIntent` with all its other files into the claim. That fails if another clone
   has taken over. From here on the copy is finished, by whoever comes next, and never replaced.
5. It writes those files, the real properties last, and deletes the claim.

A clone may stall at any point and go on much later. So before step 4 it writes only files whose
names are its own, and it deletes only what it had listed while the claim was still its own.
"""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import partial
from os.path import dirname

from hudi_flight_engine.commit.clock_check import CLOCK_PROBE_FILE
from hudi_flight_engine.commit.intent import CommitIntent, FileAction, FileOperation
from hudi_flight_engine.commit.lock import (
    LEASE_SECONDS,
    LOCK_FILE,
    RENEW_SECONDS,
    swap_and_confirm,
)
from hudi_flight_engine.config.table_config import PROPERTIES_FILE
from hudi_flight_engine.errors import AlreadyExistsError, ConflictError, CorruptError, StorageError
from hudi_flight_engine.format.file_names import PARTITION_MARKER, RESERVED_PROPERTIES
from hudi_flight_engine.runtime.runtime import Runtime
from hudi_flight_engine.runtime.threads import concurrent_map, log_failures, run_periodically
from hudi_flight_engine.services.clone.draft import DraftStorage, is_stored_early
from hudi_flight_engine.storage.base import (
    FolderListing,
    Storage,
    TableStorage,
    TaggedBytes,
    join_path,
)
from hudi_flight_engine.timeline.table_properties import read_properties
from hudi_flight_engine.timeline.times import epoch_ms

CLAIM_FILE = ".cloning"

_POLL_SECONDS = 0.5
_HARMLESS_PREFIXES = (CLAIM_FILE, f"{dirname(LOCK_FILE)}/", CLOCK_PROBE_FILE, ".hoodie/.probe-")
"""What a clone, a drop or an interrupted create may leave in a folder that is vacant."""


def discard_unfinished_clone(storage: TableStorage, runtime: Runtime) -> bool:
    """Free a folder of what a dead clone left. Returns False if no clone left anything.

    Raises `ConflictError` if the clone is alive, and `AlreadyExistsError` if it had got so far that
    it could be finished.
    """
    if not _is_being_cloned(storage):
        return False
    claim = FolderClaim(storage, runtime)
    claim.acquire()
    claim.remove_leftovers()
    if _is_reserved(storage):
        claim.confirm()
        storage.delete([PROPERTIES_FILE])
    _remove_empty_folders(storage)
    _delete_claim(storage)
    return True


class FolderClaim:
    """One clone's handle on the claim of a folder."""

    def __init__(self, storage: TableStorage, runtime: Runtime) -> None:
        self.draft = DraftStorage(storage)
        """Where to write the new table."""
        self._storage = storage
        self._runtime = runtime
        self._swap_mutex = threading.Lock()
        self._tag: str | None = None
        """The tag of our last swap, until the lease is lost or over."""
        self._until = 0
        self._has_leftovers = False
        """Whether the folder may still hold files of the clone that we took over from."""
        self._may_be_logged = False

    @contextmanager
    def held(self) -> Iterator[None]:
        """Hold the claim on a vacant folder. Unless the block publishes, its files are deleted."""
        self.acquire()
        try:
            with run_periodically(RENEW_SECONDS, self._renew, "renewing a clone's claim"):
                if self._has_leftovers:
                    self.remove_leftovers()
                yield
        finally:
            if not self._may_be_logged:
                with log_failures("tidying up after a clone"):
                    self._abort()

    def acquire(self) -> None:
        """Take the claim, from a dead clone if need be. Raises if the folder is not to be had."""
        storage = self._storage
        storage.check_safe_to_write()
        found = storage.load(CLAIM_FILE)
        if found and (intent := _ClaimRecord.parse(found.data).intent):
            was_unfinished = _is_reserved(storage)
            _finish(storage, intent)
            if was_unfinished:
                raise AlreadyExistsError("an earlier clone to that location has just been finished")
            found = None
        _check_no_table(storage)
        if found:
            self._await_expiry(found)
        elif other := next(_find_other_files(storage), None):
            raise _busy_error() if _is_being_cloned(storage) else _occupied_error(other)
        elif storage.is_local:  # where a swap needs the folder to be there
            storage.replace(CLOCK_PROBE_FILE, b"")
            storage.delete([CLOCK_PROBE_FILE])
        if not self._swap(found.tag if found else None, self._new_deadline()):
            raise _busy_error()
        self._has_leftovers = found is not None

    def check_lease(self) -> None:
        """Stop early if another clone has taken over. It asks storage only after a long pause."""
        if self._tag is None or self._now_ms() >= self._until:
            self.confirm()

    def confirm(self) -> None:
        """Raise unless the folder has been ours until now."""
        is_ours = self._renew()
        _check_no_table(self._storage)
        if not is_ours:
            raise _takeover_error()

    def remove_leftovers(self, keep: Set[str] = frozenset()) -> None:
        """Delete the files of clones, but for those to `keep`. Raises if there are any others."""
        storage = self._storage
        was_reserved, paths = _is_reserved(storage), set(_list_paths(storage))
        self.confirm()  # or the listing may show the files of our successor
        if keep - paths:
            raise ConflictError(f"{min(keep - paths)} was deleted from the copy; clone again")
        unwanted = sorted(path for path in paths - keep if not _is_harmless(path))
        for path in unwanted:
            # A power cut may empty the claim of an intent whose files were being written.
            is_metadata = path.startswith(".hoodie/") or path.endswith(PARTITION_MARKER)
            if not (is_stored_early(path) or (was_reserved and is_metadata)):
                raise _occupied_error(path)
        storage.delete(unwanted)
        self._has_leftovers = False

    def publish(self) -> None:
        """Make the draft a table."""
        storage, files = self._storage, self.draft.held_files()
        # The comment tells our table from any other that may come to be there.
        signature = f"{self._runtime.new_uuid()}\n".encode()
        files[PROPERTIES_FILE] = b"#" + signature + files[PROPERTIES_FILE]
        operations = [FileOperation(FileAction.CREATE, *file) for file in files.items()]
        intent = CommitIntent((), operations).encode()

        self.remove_leftovers(keep=self.draft.needed_paths())
        with suppress(FileExistsError):
            storage.create(PROPERTIES_FILE, RESERVED_PROPERTIES + signature)
        self.confirm()
        try:
            with self._swap_mutex:
                tag, self._tag = self._tag, None  # a renewal would take the intent out again
            self._may_be_logged = True
            record = _ClaimRecord(self._runtime.new_uuid(), 0, intent)
            if tag and swap_and_confirm(storage, CLAIM_FILE, record.encode(), tag):
                _finish(storage, intent)
        except StorageError as error:
            raise StorageError(f"{error}; repeat the clone to finish it") from error
        if read_properties(storage) != files[PROPERTIES_FILE]:
            _check_no_table(storage)
            raise _takeover_error()

    def _abort(self) -> None:
        """Delete our files, and give the claim up unless another clone has it by now."""
        storage = self._storage
        storage.delete(self.draft.stored_paths)
        if not self._renew():
            return
        # Reserved properties stay, since a delete that came late could hit real ones.
        if self._has_leftovers or _is_reserved(storage):
            self._swap(self._tag, until=0)
        else:
            _remove_empty_folders(storage)
            _delete_claim(storage)

    def _await_expiry(self, found: TaggedBytes) -> None:
        """Wait for a lease to end. Its holder's clock may be ahead, but a live one renews it."""
        until = min(_ClaimRecord.parse(found.data).until, self._new_deadline())
        for _ in range(int(LEASE_SECONDS / _POLL_SECONDS)):
            if until < self._now_ms():
                return
            self._runtime.sleep(_POLL_SECONDS)
            if self._storage.load(CLAIM_FILE) != found:
                _check_no_table(self._storage)
                raise _busy_error()

    def _renew(self) -> bool:
        with self._swap_mutex:
            return self._tag is not None and self._swap(self._tag, self._new_deadline())

    def _swap(self, tag: str | None, until: int) -> bool:
        record = _ClaimRecord(self._runtime.new_uuid(), until)
        self._tag = swap_and_confirm(self._storage, CLAIM_FILE, record.encode(), tag)
        self._until = until
        return self._tag is not None

    def _new_deadline(self) -> int:
        return self._now_ms() + 1000 * LEASE_SECONDS

    def _now_ms(self) -> int:
        return epoch_ms(self._runtime.clock())


@dataclass(frozen=True)
class _ClaimRecord:
    """The contents of the claim file."""

    nonce: str = ""
    """It gives each write a new tag, and lets its writer spot it."""
    until: int = 0
    """When the lease ends, in epoch milliseconds."""
    intent: str = ""
    """An encoded `CommitIntent` with the files that remain to be written."""

    @classmethod
    def parse(cls, data: bytes) -> _ClaimRecord:
        try:
            return cls(**json.loads(data or "{}"))
        except (TypeError, ValueError) as error:
            raise _damage_error() from error

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode()


def _finish(storage: Storage, intent: str) -> None:
    """Write the files of a logged intent, and delete the claim. Several may do so at once."""
    try:
        files = {one.path: one.data for one in CommitIntent.parse(intent).operations}
    except ValueError as error:
        raise _damage_error() from error
    properties = files.pop(PROPERTIES_FILE)
    concurrent_map(storage, partial(_create_while_reserved, storage, files), files)
    if storage.is_local:  # where a plain file has no compare-and-swap
        if _is_reserved(storage):
            storage.replace(PROPERTIES_FILE, properties)
    elif (found := storage.load(PROPERTIES_FILE)) and found.data.startswith(RESERVED_PROPERTIES):
        storage.swap(PROPERTIES_FILE, properties, found.tag)
    with log_failures("deleting a clone's claim"):
        _delete_claim(storage)


def _create_while_reserved(storage: Storage, files: Mapping[str, bytes], path: str) -> None:
    if _is_reserved(storage):  # or another has finished, and the table may have moved on
        with suppress(FileExistsError):
            storage.create(path, files[path])


def _delete_claim(storage: Storage) -> None:
    if storage.is_local:
        storage.delete_folder(f"{CLAIM_FILE}.d")
    storage.delete([CLAIM_FILE])


# What is in the folder


def _is_being_cloned(storage: Storage) -> bool:
    """Whether a clone to this folder has begun and not finished. It may have died."""
    has_begun = storage.load(CLAIM_FILE) is not None or _is_reserved(storage)
    return has_begun and not _is_table(storage)


def _is_reserved(storage: Storage) -> bool:
    with suppress(FileNotFoundError):
        return storage.read(PROPERTIES_FILE).startswith(RESERVED_PROPERTIES)
    return False


def _is_table(storage: Storage) -> bool:
    return read_properties(storage) is not None


def _check_no_table(storage: Storage) -> None:
    if _is_table(storage):
        raise AlreadyExistsError("there is a table at the location for the copy")


def _walk(storage: Storage) -> Iterator[tuple[str, FolderListing]]:
    """Yield every folder with its listing, a level at a time."""
    level = [""]
    while level:
        listings = list(zip(level, concurrent_map(storage, storage.listing, level), strict=True))
        yield from listings
        level = [join_path(folder, name) for folder, one in listings for name in one.folders]


def _remove_empty_folders(storage: Storage) -> None:
    """On a disk they would keep a create out. `rmdir` cannot take a file with it, however late."""
    if storage.uri.startswith("file:") and not _is_table(storage):
        root = storage.uri.removeprefix("file:")
        for folder, _ in reversed(list(_walk(storage))[1:]):
            with suppress(OSError):
                os.rmdir(f"{root}/{folder}")


def _list_paths(storage: Storage) -> Iterator[str]:
    return (join_path(folder, name) for folder, one in _walk(storage) for name in one.files)


def _find_other_files(storage: Storage) -> Iterator[str]:
    return (path for path in _list_paths(storage) if not _is_harmless(path))


def _is_harmless(path: str) -> bool:
    """Whether a vacant folder may hold this file. A crash on a disk leaves hidden `.tmp` ones."""
    is_temporary = any(name[0] == "." and name.endswith(".tmp") for name in path.split("/"))
    return is_temporary or path == PROPERTIES_FILE or path.startswith(_HARMLESS_PREFIXES)


def _occupied_error(path: str) -> AlreadyExistsError:
    return AlreadyExistsError(f"the folder for the copy already holds other files, such as {path}")


def _busy_error() -> ConflictError:
    return ConflictError("a clone to that location is under way")


def _takeover_error() -> ConflictError:
    return ConflictError("the clone stalled for so long that another took its location over")


def _damage_error() -> CorruptError:
    return CorruptError(f"{CLAIM_FILE} is damaged; empty the folder for the copy")
