"""Markers and heartbeats: the files by which others can undo a write whose writer has died.

As in Hudi, a write touches its heartbeat while it is alive, and marks each data file before it
makes it. Spark's rollback deletes only marked files, and any that it leaves become rows once
archival has passed their instant. So not even the smallest write goes without markers. We list them
in one file, as Hudi's timeline server does.
"""

from collections.abc import Iterable
from contextlib import suppress
from itertools import count

from hudi_flight_engine.config.table_config import TableConfig
from hudi_flight_engine.format.file_names import MARKER_FOLDER, BaseName, LogName
from hudi_flight_engine.storage.base import Storage, join_path

HEARTBEAT_FOLDER = ".hoodie/.heartbeat"
HEARTBEAT_SECONDS = 30

NewFile = tuple[str, BaseName | LogName | str]
"""The partition and the name of a data file that a write is about to make."""

_LIST_PREFIX = "MARKERS"
_TYPE_FILE = f"{_LIST_PREFIX}.type"
_LISTS_TYPE = b"TIMELINE_SERVER_BASED"


def heartbeat_path(time: str) -> str:
    return join_path(HEARTBEAT_FOLDER, time)


def own_write_path(time: str) -> str:
    """The path of an empty file among a write's markers that shows the write to be this engine's.

    A write needs it only in a table that is not adopted, where no other engine's are rolled back,
    or if it died before its first heartbeat.
    """
    return f"{MARKER_FOLDER}/{time}/hudi-flight"


def intent_file_path(time: str) -> str:
    """The path of a commit's intent, where that is not in the lock file."""
    return f"{MARKER_FOLDER}/{time}/hudi-flight-intent"


def heartbeat_files(time: str, config: TableConfig) -> list[str]:
    """The files that a live write keeps touching, in that order."""
    return [*([] if config.is_adopted else [own_write_path(time)]), heartbeat_path(time)]


def send_heartbeat(storage: Storage, time: str, config: TableConfig) -> None:
    for path in heartbeat_files(time, config):
        storage.touch(path)


class Markers:
    """The markers of one attempt at an instant. Several threads may add to them at once."""

    def __init__(self, storage: Storage, time: str, version: int, attempt: int) -> None:
        """Attempts at the same instant need numbers that lie far apart."""
        self._storage = storage
        self._folder = join_path(MARKER_FOLDER, time)
        self._version = version
        self._numbers = count(attempt)
        self._marked: set[NewFile] = set()
        self._contents: dict[str, bytes] = {}

    @property
    def paths(self) -> list[str]:
        return list(self._contents)

    def add(self, files: Iterable[NewFile]) -> list[str]:
        """List the files that are not marked yet. Returns the paths to `write`, the list last."""
        new = [file for file in files if file not in self._marked]
        if not new:
            return []
        self._marked.update(new)
        paths = [] if self._contents else [f"{self._folder}/{_TYPE_FILE}"]
        self._contents |= dict.fromkeys(paths, _LISTS_TYPE)
        paths.append(f"{self._folder}/{_LIST_PREFIX}{next(self._numbers)}")
        self._contents[paths[-1]] = "".join(map(self._line, new)).encode()
        return paths

    def write(self, path: str) -> None:
        with suppress(FileExistsError):
            self._storage.create(path, self._contents[path], durable=False)

    def restore(self) -> None:
        """Write them again if a rollback has deleted them while this writer goes on."""
        if (paths := self.paths) and not self._storage.modified(paths[0]):
            for path in paths:
                self.write(path)

    def _line(self, file: NewFile) -> str:
        partition, name = file
        kind = "APPEND" if self._version == 6 and isinstance(name, LogName) else "CREATE"
        return f"{join_path(partition, str(name))}.marker.{kind}\n"


def read_markers(storage: Storage, time: str) -> dict[str, str]:
    """Return the data files that an instant has marked, each with the file that marks it.

    Hudi's other kind of marker is an empty file for each data file, and is read too.
    """
    root = join_path(MARKER_FOLDER, time)
    found: dict[str, str] = {}
    folders = [""]
    while folders:
        folder = folders.pop()
        listing = storage.listing(join_path(root, folder).rstrip("/"))
        folders += [join_path(folder, name) for name in listing.folders]
        for name in listing.files:
            markers = [join_path(folder, name)]
            path = join_path(root, markers[0])
            if not folder and name.removeprefix(_LIST_PREFIX).isdigit():
                with suppress(FileNotFoundError):  # its writer may be tidying up
                    markers = storage.read(path).decode(errors="replace").split("\n")
            found |= {one.rpartition(".marker.")[0]: path for one in markers if ".marker." in one}
    return found
