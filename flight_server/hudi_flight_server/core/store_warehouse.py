"""A warehouse in an object store, which cannot rename a folder. A table moves in five steps:

1. Claim both folders, and check that the source is a table and the target is vacant.
2. Under the table's lock, record the transfer in the claim, and hide the table by taking its
   properties away. **From here on the move will happen,** and neither folder is a table.
3. Copy every file, and then delete it from the source.
4. Write the properties in the target. **The table is visible again.**
5. Release the claim.

Steps 3 and 4 can be repeated, by any server that takes the claim over. Step 4 comes after the
deletes, so that a copy which arrives late finds nothing to put into a table that is in use.

A swap is two such moves under one claim: the old table to the trash, and the new one to its folder.
Both will happen once the old table is hidden, and whoever looks for it meanwhile waits for them.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import cast

from hudi_flight_engine import Runtime, Scan, Table
from hudi_flight_engine.errors import InvalidRequestError, NotFoundError
from hudi_flight_engine.spi import (
    PROPERTIES_FILE,
    RemoteStorage,
    TableStorage,
    concurrent_map,
    is_lock_file,
    locked_for_move,
    log_failures,
    open_storage,
    remove_locks,
    reveal_table,
    split_by_deletion_order,
)
from hudi_flight_server.core.claims import Claim, Claims, HeldClaim
from hudi_flight_server.core.warehouse import (
    LAST_MOVE_FILE,
    SCRATCH_PREFIX,
    TRASH,
    Move,
    Result,
    Transfer,
    Warehouse,
    ancestors,
    folder_of,
    is_temporary,
    last_part,
    name_of,
)
from hudi_flight_server.settings import Settings

_DELETES_PER_REQUEST = 1000
_FIND_ATTEMPTS = 3
_DROP_MARKER = ".dropping"
"""Before there were claims, a drop kept this file in the table's folder. It names the target."""


class StoreWarehouse(Warehouse):
    """See `Warehouse` for what the methods do."""

    def __init__(self, settings: Settings, runtime: Runtime) -> None:
        super().__init__(settings, runtime)
        self._uri = settings.warehouse.rstrip("/")
        self._options = settings.storage_options
        self._storage = cast(RemoteStorage, self.storage(""))
        self._storage.names("")  # a wrong bucket or key shows at start-up, not at the first request
        self._claims = Claims(self._storage, runtime, self._resume)

    def names(self, under: str = "") -> list[str]:
        listed = super().names(under)
        for name in map(name_of, filter(None, map(_swapped_folder, self._claims.current()))):
            if name.startswith(f"{under}.") if under else not is_temporary(name):
                listed.append(name)
        return list(dict.fromkeys(listed))

    def find(self, name: str) -> str | None:
        folder = folder_of(name)

        def hides_it(claim: Claim) -> bool:
            return _swapped_folder(claim) == folder and not self.is_table(folder)

        for _ in range(_FIND_ATTEMPTS):
            if location := super().find(name):
                return location
            # A swap may also have ended just now, and released its claim.
            has_waited = bool(self._claims.settle(hides_it))
            if not (has_waited or self._storage.modified(f"{folder}/{PROPERTIES_FILE}")):
                break
        return None

    def folder_location(self, folder: str) -> str:
        return f"{self._uri}/{folder}".rstrip("/")

    def storage(self, folder: str) -> TableStorage:
        location = self.folder_location(folder)
        return open_storage(location, self._options, single_writer=self._runtime.single_writer)

    def subfolders(self, folder: str) -> list[str]:
        return self._storage.listing(folder).folders

    def is_table(self, folder: str) -> bool:
        return Table.exists(self.folder_location(folder), storage_options=self._options)

    def reserving(self, folder: str) -> AbstractContextManager[object]:
        return self._claims.holding([folder])

    def move(self, move: Move) -> None:
        with self._claims.holding([move.source, move.target]) as claim:
            self._transfer(claim, Transfer(move.source, move))

    def build(self, move: Move, write: Callable[[str], Result]) -> Result:
        scratch = self._scratch_folder_for(move.target)
        with self._claims.holding([scratch, move.target]) as claim:
            self._check_target(move)
            result = self._write_in(claim, scratch, write)
            self._transfer(claim, Transfer(scratch, move))
        return result

    def swap(self, drop: Move, write: Callable[[str], Result], read: Scan | None) -> Result:
        scratch = self._scratch_folder_for(drop.source)
        with self._claims.holding([scratch, drop.source, drop.target]) as claim:
            result = self._write_in(claim, scratch, write)
            self._transfer(claim, Transfer(drop.source, drop), read)
            self._finish_swap(claim)
        return result

    def delete(self, folder: str) -> None:
        with self._claims.holding([folder]) as claim:
            self._transfer(claim, Transfer(folder, None))

    def tidy(self) -> None:
        self._claims.finish_dead()

    def settle(self, name: str, *, in_trash: bool = False) -> list[Transfer]:
        def matters(claim: Claim) -> bool:
            # An entry's folder is the table's name, a time and a number, with hyphens between.
            entries = (folder.rsplit("-", 2)[0] for folder in claim.folders)
            return claim.overlaps(folder_of(name)) or (in_trash and f"{TRASH}/{name}" in entries)

        return [*self._claims.settle(matters), *self._finish_marked_drop(folder_of(name))]

    def transfers(self) -> list[Transfer]:
        return [claim.transfer for claim in self._claims.current() if claim.transfer]

    # Writing a new table out of sight

    def _scratch_folder_for(self, target: str) -> str:
        """Not the target itself, where a writer that had lost its claim could not be stopped."""
        return f"{self._new_scratch_folder()}/{last_part(name_of(target))}"

    def _write_in(self, claim: HeldClaim, scratch: str, write: Callable[[str], Result]) -> Result:
        claim.record(Transfer(scratch, None))
        try:
            result = write(self.folder_location(scratch))
            claim.renew()
        except Exception:
            with log_failures("removing the folder in which a table was written"):
                self._storage.delete_folder(scratch)
                claim.record(None)
            raise
        return result

    def _finish_swap(self, claim: HeldClaim) -> None:
        """Move the new table in if the old one is in the trash, and otherwise delete it."""
        scratch, folder, entry = claim.folders
        if self.is_table(scratch):
            move = self._swap_move(entry, folder) if self.is_table(entry) else None
            self._transfer(claim, Transfer(scratch, move))

    # Moving files

    def _transfer(self, claim: HeldClaim, transfer: Transfer, read: Scan | None = None) -> None:
        if not self.is_table(transfer.source):  # or its lock would be made anew
            raise NotFoundError("another request has moved or deleted the table")
        if transfer.move:
            self._check_target(transfer.move)
            # An interrupted create, or a late writer of an earlier table, may have left files.
            self._delete(claim, self._storage.paths_under(f"{transfer.move.target}/.hoodie"))
        with locked_for_move(self.storage(transfer.source), self._runtime) as table:
            if read:
                table.check_unchanged_since(read)
            # Whoever takes the claim over takes this lock next, so we cannot hide a table unseen.
            claim.record(transfer)
            table.hide()
        self._complete(claim, transfer)

    def _resume(self, claim: HeldClaim, transfer: Transfer) -> None:
        """Finish another request's transfer, or call it off if its table was never hidden."""
        source = transfer.source
        if self.is_table(source):
            # Taking the lock applies the intent to hide the table, if that was logged.
            with suppress(NotFoundError), locked_for_move(self.storage(source), self._runtime):
                pass
        if not self.is_table(source):
            self._complete(claim, transfer)
        if _swapped_folder(claim):
            self._finish_swap(claim)
        elif source.startswith(SCRATCH_PREFIX) and self.is_table(source):  # a clone, never seen
            self._transfer(claim, Transfer(source, None))

    def _complete(self, claim: HeldClaim, transfer: Transfer) -> None:
        source, move = transfer.source, transfer.move
        self._clear_drop_marker(claim, transfer)
        if move is None:
            self._empty_folder(claim, source, None)
            return
        target = self.storage(move.target)
        if not self.is_table(move.target):
            self._empty_folder(claim, source, move.target)
            claim.check()
            target.replace(LAST_MOVE_FILE, move.encode())
        claim.check()
        reveal_table(target, move.table_name)

    def _empty_folder(self, claim: HeldClaim, source: str, target: str | None) -> None:
        """Delete all the files of a hidden table, after copying them to `target` if it is given.

        A large write on another server adds files until it tries to commit, so this takes rounds.
        """
        storage, timeline = self._storage, f"{source}/.hoodie"
        while True:
            folders = storage.listing(source).folders
            if not (listed := storage.paths_under(source)):
                break
            # Listed last and copied first, so that no file of such a write arrives without the
            # marker by which it is rolled back.
            metadata = storage.paths_under(timeline)
            data = [path for path in listed if not path.startswith(f"{timeline}/")]
            for paths in (metadata, data) if target else ():
                concurrent_map(storage, partial(self._copy, claim, source, str(target)), paths)
            for paths in split_by_deletion_order([*metadata, *data]):
                self._delete(claim, paths)
        for folder in folders:  # they hold no file, so this store has real directories
            claim.check()
            storage.delete_folder(f"{source}/{folder}")

    def _delete(self, claim: HeldClaim, paths: list[str]) -> None:
        for start in range(0, len(paths), _DELETES_PER_REQUEST):
            claim.check()
            self._storage.delete(paths[start : start + _DELETES_PER_REQUEST])

    def _copy(self, claim: HeldClaim, source: str, target: str, path: str) -> None:
        relative = path.removeprefix(f"{source}/")
        if relative != LAST_MOVE_FILE and not is_lock_file(relative):
            claim.check()
            with suppress(FileNotFoundError):  # a failed write has taken it back
                self._storage.copy(path, f"{target}/{relative}")

    # Drops that an earlier release left unfinished. It put the properties into the trash first.

    def is_half_dropped(self, name: str, entry: str) -> bool:
        return self._marked_target(folder_of(name)) == entry

    def _finish_marked_drop(self, folder: str) -> list[Transfer]:
        if (target := self._marked_target(folder)) is None:
            return []
        with self._claims.holding([folder, target]) as claim:
            if self._marked_target(folder) != target or self.is_table(folder):
                return []
            is_purge = not self.is_table(target)
            transfer = Transfer(folder, None if is_purge else self.drop_to(folder, target))
            claim.record(transfer)
            self._complete(claim, transfer)
        return [transfer]

    def _clear_drop_marker(self, claim: HeldClaim, transfer: Transfer) -> None:
        """Turn what such a drop left into the state that a transfer has after its second step."""
        if (target := self._marked_target(transfer.source)) is None:
            return
        claim.check()
        if not transfer.move or transfer.move.target != target:
            self._storage.delete_folder(target)  # it got no further than the properties
        else:
            entry = self.storage(target)
            with suppress(NotFoundError), locked_for_move(entry, self._runtime) as table:
                table.hide()
            remove_locks(entry)
        self._storage.delete([f"{transfer.source}/{_DROP_MARKER}"])

    def _marked_target(self, folder: str) -> str | None:
        found = self._storage.load(f"{folder}/{_DROP_MARKER}")
        target = found.data.decode(errors="replace") if found else ""
        return target if target.startswith(f"{TRASH}/{name_of(folder)}-") else None

    def _tables_among(self, names: Iterable[str]) -> list[str]:
        def name_if_table(name: str) -> str | None:
            return name if self.is_table(folder_of(name)) else None

        return list(filter(None, concurrent_map(self._storage, name_if_table, names)))

    def _is_occupied(self, name: str) -> bool:
        for one in (*ancestors(name), name):
            if self._marked_target(folder_of(one)) and not self.is_table(folder_of(one)):
                raise InvalidRequestError(
                    f'"{one}" is still being dropped; if that was interrupted, drop it again'
                )
        return bool(set(self._storage.names(folder_of(name))) - {".hoodie"})


def _swapped_folder(claim: Claim | HeldClaim) -> str | None:
    """Return the folder whose table a claim swaps. Only a swap claims three folders.

    No field says so, since a server of an earlier release would refuse the claim.
    """
    return claim.folders[1] if len(claim.folders) == 3 else None
