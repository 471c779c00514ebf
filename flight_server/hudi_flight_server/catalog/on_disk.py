"""A warehouse on a local disk."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

from hudi_flight_engine import Table
from hudi_flight_engine.calls.dropping import remove_locks
from hudi_flight_engine.errors import InvalidRequestError, StorageError, UnsupportedError
from hudi_flight_engine.storage.local import LocalStorage
from hudi_flight_server.catalog.names import check_name
from hudi_flight_server.catalog.warehouse import Warehouse, trash_folder


def local_folder(location: str | Path) -> Path:
    """The folder that a path or a `file://` URI names."""
    if isinstance(location, str) and location.startswith("file://"):
        uri = urlsplit(location)
        if uri.netloc not in ("", "localhost"):
            raise UnsupportedError("file:// locations on another host; use a local folder")
        location = unquote(uri.path)
    return Path(location).expanduser().resolve()


class DiskWarehouse(Warehouse):
    def __init__(self, location: str | Path) -> None:
        self._root = local_folder(location)
        with _failures("make the warehouse folder"):
            self._root.mkdir(parents=True, exist_ok=True)

    def location(self, name: str) -> str:
        check_name(name)
        folder = str(self._folder(name))
        if os.path.realpath(folder) != folder:
            raise InvalidRequestError(f'"{name}" is a link; mount its target with --table')
        return folder

    def end(self, name: str, *, purge: bool) -> str:
        """Even a purge moves the folder first."""
        folder, trash = Path(self.location(name)), trash_folder(name)
        trashed = self._root / trash
        with _failures(f'remove "{name}"'):
            trashed.parent.mkdir(exist_ok=True)
            folder.rename(trashed)
        with suppress(OSError):  # the first that is not empty ends it
            for parent in folder.relative_to(self._root).parents[:-1]:
                (self._root / parent).rmdir()
        return trash

    def clear(self, name: str, trash: str, *, purge: bool) -> None:
        if purge:
            with _failures(f'remove "{name}"'):
                shutil.rmtree(self._root / trash)
        else:
            remove_locks(LocalStorage(self._root / trash))

    def _subfolders(self, name: str) -> list[str]:
        """Those that the server may enter, so that a stray `lost+found` hides no other table."""
        with (
            _failures("list the warehouse"),
            suppress(FileNotFoundError, PermissionError),
            os.scandir(self._folder(name)) as entries,
        ):
            found = [entry for entry in entries if entry.is_dir(follow_symlinks=False)]
            return [child.name for child in found if os.access(child, os.X_OK)]
        return []

    def _tables_among(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if Table.exists(self._folder(name))]

    def _is_occupied(self, name: str) -> bool:
        with _failures(f'look at the folder of "{name}"'):
            try:
                return bool(set(os.listdir(self._folder(name))) - {".hoodie"})
            except FileNotFoundError:
                return False
            except NotADirectoryError:
                return True

    def _folder(self, name: str) -> Path:
        return self._root.joinpath(*name.split("."))


@contextmanager
def _failures(task: str) -> Iterator[None]:
    """Report what the disk refused, without the path that `OSError` carries."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot {task}: {error.strerror or 'input/output error'}") from error
