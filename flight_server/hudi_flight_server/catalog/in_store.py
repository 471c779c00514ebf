"""A warehouse in an object store."""

from collections.abc import Iterable, Mapping
from contextlib import suppress

from hudi_flight_engine import Table
from hudi_flight_engine.calls.dropping import in_order_of_removal, remove_locks
from hudi_flight_engine.config.table import PROPERTIES_FILE
from hudi_flight_engine.errors import InvalidRequestError, NotFoundError
from hudi_flight_engine.storage.overlap import at_once
from hudi_flight_engine.storage.remote import RemoteStorage
from hudi_flight_server.catalog.names import check_name
from hudi_flight_server.catalog.warehouse import Warehouse, trash_folder

_REMOVING = ".dropping"
"""Keeps a new table out of a folder until all of the old one is gone."""


def is_in_store(location: object) -> bool:
    return isinstance(location, str) and "://" in location and not location.startswith("file://")


class StoreWarehouse(Warehouse):
    def __init__(self, uri: str, options: Mapping[str, str], *, single_writer: bool) -> None:
        self._uri = uri.rstrip("/")
        self._options = options
        self._storage = RemoteStorage(uri, options, single_writer=single_writer)
        self._storage.names("")  # a wrong bucket or key shows at the start, not at the first call

    def location(self, name: str) -> str:
        check_name(name)
        return f"{self._uri}/{_folder(name)}"

    def is_half_removed(self, name: str) -> bool:
        check_name(name)
        return self._storage.modified(f"{_folder(name)}/{_REMOVING}") is not None

    def end(self, name: str, *, purge: bool) -> str:
        """A store cannot rename a folder. The table ends when its properties go."""
        storage, folder = self._storage, _folder(name)
        storage.check_safe_to_write()
        marker, properties = f"{folder}/{_REMOVING}", f"{folder}/{PROPERTIES_FILE}"
        trash = trash_folder(name)
        if not storage.swap(marker, trash.encode(), None):
            if (earlier := storage.load(marker)) is None:
                raise NotFoundError(f'"{name}" has just been dropped by another server')
            trash = earlier.data.decode()
        self._discard(name, [properties, f"{properties}.backup"], None if purge else trash)
        remove_locks(RemoteStorage(self.location(name), self._options))
        return trash

    def clear(self, name: str, trash: str, *, purge: bool) -> None:
        storage, folder = self._storage, _folder(name)
        marker = f"{folder}/{_REMOVING}"

        def is_unfinished() -> bool:
            """Once another server has finished this drop, a listing may show a new table."""
            found = storage.load(marker)
            return found is not None and found.data.decode() == trash

        files = set(storage.paths_under(folder)) - {marker}
        if not is_unfinished():
            return
        for paths in in_order_of_removal(files):
            self._discard(name, paths, None if purge else trash)
        folders = storage.listing(folder).folders  # real directories outlast their files
        if not is_unfinished():
            return
        for left in folders:
            storage.delete_folder(f"{folder}/{left}")
        storage.delete([marker])

    def _discard(self, name: str, paths: list[str], trash: str | None) -> None:
        def keep(path: str) -> None:
            with suppress(FileNotFoundError):
                self._storage.copy(path, f"{trash}{path.removeprefix(_folder(name))}")

        if trash:
            at_once(self._storage, keep, paths)
        self._storage.delete(paths)

    def _subfolders(self, name: str) -> list[str]:
        return self._storage.listing(_folder(name)).folders

    def _tables_among(self, names: Iterable[str]) -> list[str]:
        def if_table(name: str) -> str | None:
            return (
                name if Table.exists(self.location(name), storage_options=self._options) else None
            )

        return list(filter(None, at_once(self._storage, if_table, names)))

    def _is_occupied(self, name: str) -> bool:
        found = set(self._storage.names(_folder(name)))
        if _REMOVING in found:
            raise InvalidRequestError(
                f'"{name}" is still being dropped; if that was interrupted, drop it again'
            )
        return bool(found - {".hoodie"})


def _folder(name: str) -> str:
    return name.replace(".", "/")
