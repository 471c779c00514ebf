"""The folder that holds the tables: `sales.trips` lies in `sales/trips`."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable
from datetime import UTC, datetime

from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_server.catalog.names import is_name


class Warehouse(ABC):
    """The rules of the layout. Subclasses know the storage, and take table names for folders."""

    def names(self) -> list[str]:
        found: list[str] = []
        level = [""]
        while level:
            names = [
                name
                for parent in level
                for child in self._subfolders(parent)
                if "." not in child and is_name(name := f"{parent}.{child}".removeprefix("."))
            ]
            tables = self._tables_among(names)
            found += tables
            level = sorted(set(names) - set(tables))
        return found

    def find(self, name: str) -> str | None:
        """The table's location, if there is a table of that name."""
        location = self.location(name)
        return location if self._tables_among([*_parents(name), name]) == [name] else None

    def vacant_folder(self, name: str) -> str:
        """A place for a new table, which must own its folder since a drop takes all of it."""
        location = self.location(name)
        for outer in self._tables_among(_parents(name)):
            raise InvalidRequestError(f'"{name}" would lie inside the table "{outer}"')
        for outer in filter(self.is_half_removed, _parents(name)):
            raise InvalidRequestError(
                f'"{name}" would lie inside "{outer}", which is being dropped'
            )
        if self._is_occupied(name):
            raise InvalidRequestError(f'the folder of "{name}" holds other tables or files')
        return location

    def is_half_removed(self, name: str) -> bool:
        """Whether a drop was interrupted, and should be run again."""
        return False

    @abstractmethod
    def location(self, name: str) -> str:
        """Where a table of that name would be."""

    @abstractmethod
    def end(self, name: str, *, purge: bool) -> str:
        """The quick step of a drop, after which nobody finds the table or its lock.

        Returns its place in the trash.
        """

    @abstractmethod
    def clear(self, name: str, trash: str, *, purge: bool) -> None:
        """The rest of a drop, which takes time in proportion to the table."""

    @abstractmethod
    def _subfolders(self, name: str) -> list[str]:
        """With an empty name, those of the warehouse itself."""

    @abstractmethod
    def _tables_among(self, names: Iterable[str]) -> list[str]: ...

    @abstractmethod
    def _is_occupied(self, name: str) -> bool:
        """`.hoodie` alone does not count, since an interrupted create leaves it."""


def trash_folder(name: str) -> str:
    """A new place for a dropped table, relative to the warehouse."""
    return f".trash/{name}-{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{uuid.uuid4().hex[:8]}"


def _parents(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts))]
