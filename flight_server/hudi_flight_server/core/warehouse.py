"""The warehouse: the folder, on a disk or in an object store, that holds a server's tables.

Clients name tables and never paths. The table `sales.trips` lies in the folder `sales/trips`, and
dropped tables go to `.trash`. A drop, a restore from the trash, a rename and the last step of a
clone are all one operation, a `Move` of a folder. `disk_warehouse` and `store_warehouse` do it.
A swap is a drop together with the move of a new table into the folder that it leaves.
"""

from __future__ import annotations

import hashlib
import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Literal, TypeVar
from urllib.parse import unquote, urlsplit

from hudi_flight_engine import Runtime, Scan
from hudi_flight_engine.errors import AlreadyExistsError, InvalidRequestError, UnsupportedError
from hudi_flight_engine.spi import TableStorage
from hudi_flight_server.core.catalog_file import CatalogFile
from hudi_flight_server.settings import Settings

Result = TypeVar("Result")

DEFAULT_SCHEMA = "default"
"""The schema of the tables and views whose names have no dot. It always exists."""
TRASH = ".trash"
LAST_MOVE_FILE = ".hoodie/.flight/last-move.json"
SCRATCH_PREFIX = f"{TRASH}/.clone-"
"""Begins the folders in which new tables are written, before they get their names."""
CONNECTIONS = ".connections"
"""The folder of what connections remember, with their temporary tables."""
TEMPORARY_SCHEMA_NAME = re.compile(r"temp-[0-9a-f]{32}(?![\w-])")

_MAX_NAME_PARTS = 8
_MAX_NAME_BYTES = 200
_NAME_PART = re.compile(r"\w[\w-]*")


def check_table_name(name: str) -> None:
    """Refuse a name that could not safely become a path in the warehouse."""
    if not is_table_name(name):
        raise InvalidRequestError(
            f"{name!r} is not a table name; use letters, digits, _ and -, in up to "
            f"{_MAX_NAME_PARTS} parts joined by dots, and at most {_MAX_NAME_BYTES} bytes"
        )


def is_object_store(location: object) -> bool:
    return isinstance(location, str) and "://" in location and not location.startswith("file://")


def local_folder(location: str | Path) -> Path:
    """Resolve a path or a `file://` URI to an absolute folder."""
    if isinstance(location, str) and location.startswith("file://"):
        uri = urlsplit(location)
        if uri.netloc not in ("", "localhost"):
            raise UnsupportedError(
                "file:// locations on another host are not supported; use a local folder"
            )
        location = unquote(uri.path)
    return Path(location).expanduser().resolve()


@dataclass(frozen=True, kw_only=True)
class Move:
    """How a table gets to a folder. Folders are given relative to the warehouse.

    A table keeps its last move in `LAST_MOVE_FILE`. That dates an entry of the trash, and tells a
    repeated request that it has taken effect.
    """

    operation: Literal["drop", "restore", "rename", "clone", "swap"]
    source: str
    """For a swap: the entry in the trash that has the table which was here before."""
    target: str
    time: str
    """In ISO 8601."""
    table_name: str | None = None
    """The new `hoodie.table.name`, if it changes."""
    request: str | None = None
    """A hash of the request's id."""
    as_of: str | None = None
    """For a clone: the time that was asked for."""
    trash_days: float | None = None
    """For a drop: how long the server that made it keeps its trash. None is for ever."""

    def __post_init__(self) -> None:
        """Raise `ValueError` for a record whose expiry could not be worked out."""
        is_dated = datetime.fromisoformat(self.time).tzinfo is not None
        if not is_dated or (self.trash_days is not None and self.trash_days <= 0):
            raise ValueError("not a move")

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode()


@dataclass(frozen=True)
class Transfer:
    """Files on their way from one folder to another, in a warehouse where that takes time."""

    source: str
    move: Move | None
    """None if the files are being deleted."""


class Warehouse(ABC):
    """The rules of the layout. A subclass supplies the storage, and moves folders in it.

    Where a method takes a name, that is a folder's name with dots, whether or not it is a table.
    """

    def __init__(self, settings: Settings, runtime: Runtime) -> None:
        self._runtime = runtime
        self._trash_days = None if math.isinf(settings.trash_days) else settings.trash_days

    @cached_property
    def catalog_file(self) -> CatalogFile:
        return CatalogFile(self.storage(""), self._runtime)

    def names(self, under: str = "") -> list[str]:
        """List the tables, one level of folders at a time. No table is searched for others."""
        tables: list[str] = []
        parents = [under]
        while parents:
            folders = [
                name
                for parent in parents
                for child in self.subfolders(folder_of(parent))
                if "." not in child and is_table_name(name := f"{parent}.{child}".removeprefix("."))
            ]
            found = self._tables_among(folders)
            tables += found
            parents = sorted(set(folders) - set(found))
        return tables

    def find(self, name: str) -> str | None:
        """Return the table's location, if there is a table of that name."""
        location = self.location(name)
        return location if self._tables_among([*ancestors(name), name]) == [name] else None

    def vacant_location(self, name: str) -> str:
        """Return the location for a new table. It must own its folder, as a drop takes it all."""
        location = self.location(name)
        # Before tables are looked for, since another server may be making this one just now.
        is_occupied = self._is_occupied(name)
        for found in self._tables_among([*ancestors(name), name]):
            if found == name:
                raise AlreadyExistsError(f'there is a table "{name}" already')
            raise InvalidRequestError(f'"{name}" would lie inside the table "{found}"')
        if is_occupied:
            raise InvalidRequestError(f'the folder of "{name}" holds other tables or files')
        contents = self.catalog_file.read()
        if name in contents.views:
            raise AlreadyExistsError(f'there is a view "{name}" already')
        if any(name in (schema, *ancestors(schema)) for schema in contents.schemas):
            raise InvalidRequestError(f'"{name}" is a schema; give the table another name')
        return location

    def location(self, name: str) -> str:
        """Return where a table of that name is, or would be."""
        check_table_name(name)
        return self.folder_location(folder_of(name))

    def drop_to(self, source: str, target: str) -> Move:
        """Describe a drop that this server makes now."""
        now, days = self._runtime.clock().isoformat(), self._trash_days
        return Move(operation="drop", source=source, target=target, time=now, trash_days=days)

    def last_move(self, folder: str) -> Move | None:
        """Return the move that brought a table to this folder, or that failed to take it away."""
        with suppress(FileNotFoundError, TypeError, ValueError):
            move = Move(**json.loads(self.storage(folder).read(LAST_MOVE_FILE)))
            return move if folder in (move.source, move.target) else None
        return None

    @abstractmethod
    def folder_location(self, folder: str) -> str:
        """Return the path or the URI of a folder."""

    @abstractmethod
    def storage(self, folder: str) -> TableStorage:
        """Open a folder."""

    @abstractmethod
    def subfolders(self, folder: str) -> list[str]:
        """List the folders in a folder. The empty one stands for the warehouse itself."""

    @abstractmethod
    def is_table(self, folder: str) -> bool:
        """Whether a folder holds a table."""

    @abstractmethod
    def reserving(self, folder: str) -> AbstractContextManager[object]:
        """Keep every server's moves, new tables and new views from a folder, for a short block."""

    @abstractmethod
    def move(self, move: Move) -> None:
        """Move a table, which is at no time visible in part or in both folders.

        Raises `NotFoundError` if the source is no table, and refuses a target that is not vacant.
        """

    @abstractmethod
    def build(self, move: Move, write: Callable[[str], Result]) -> Result:
        """Let `write` make a table at a location that no client sees, and then move it in."""

    @abstractmethod
    def swap(self, drop: Move, write: Callable[[str], Result], read: Scan | None) -> Result:
        """Like `build`, but the new table takes the place of one that goes to the trash.

        `find` finds one of the two at every moment. If the old one has been written to since the
        `read`, this raises `TransactionConflictError` and changes nothing.
        """

    @abstractmethod
    def delete(self, folder: str) -> None:
        """Delete a table for good, or raise `NotFoundError`."""

    @abstractmethod
    def tidy(self) -> None:
        """Finish or clear away what servers left when they died. It waits for nobody."""

    def settle(self, name: str, *, in_trash: bool = False) -> list[Transfer]:
        """Wait for the transfers to and from a name, finish interrupted ones, and return them all.

        With `in_trash`, those of its entries in the trash count too.
        """
        return []

    def transfers(self) -> list[Transfer]:
        """Return the transfers that are running or were interrupted."""
        return []

    def is_half_dropped(self, name: str, entry: str) -> bool:
        """Whether a folder in the trash that has no move on record still lacks files."""
        return False

    def _check_target(self, move: Move) -> None:
        if move.operation not in ("drop", "swap"):
            self.vacant_location(name_of(move.target))

    def _swap_move(self, entry: str, folder: str) -> Move:
        """Describe how a new table gets the folder of the one that is now in the trash."""
        now = self._runtime.clock().isoformat()
        return Move(operation="swap", source=entry, target=folder, time=now)

    def _new_scratch_folder(self) -> str:
        return f"{SCRATCH_PREFIX}{self._runtime.new_uuid()}"

    @abstractmethod
    def _tables_among(self, names: Iterable[str]) -> list[str]:
        """Return those of the names that are tables."""

    @abstractmethod
    def _is_occupied(self, name: str) -> bool:
        """Whether a folder holds anything but `.hoodie`, which an interrupted create leaves."""


def is_table_name(name: str) -> bool:
    parts = name.split(".")
    return (
        all(_NAME_PART.fullmatch(part) for part in parts)
        and len(parts) <= _MAX_NAME_PARTS
        and len(name.encode()) <= _MAX_NAME_BYTES
    )


def folder_of(name: str) -> str:
    folder = name.replace(".", "/")
    return f"{CONNECTIONS}/{folder}" if is_temporary(name) else folder


def name_of(folder: str) -> str:
    return folder.removeprefix(f"{CONNECTIONS}/").replace("/", ".")


def is_temporary(name: str) -> bool:
    """Whether this is the hidden schema of a connection, or a table in one."""
    return TEMPORARY_SCHEMA_NAME.match(name) is not None


def temporary_schema(user: str | None, connection_id: str) -> str:
    """Return the hidden schema of a connection. Its name shows whose it is."""
    return f"temp-{_short_hash(user or '')}{_short_hash(connection_id)}"


def is_temporary_of(user: str | None, name: str) -> bool:
    return name.startswith(f"temp-{_short_hash(user or '')}")


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def last_part(name: str) -> str:
    """For `sales.trips` it is `trips`, which is what Hudi calls the table."""
    return name.rpartition(".")[2]


def ancestors(name: str) -> list[str]:
    """For `a.b.c`, they are `a` and `a.b`."""
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts))]
