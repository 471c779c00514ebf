"""The decision of a commit over several tables: one file in their warehouse.

This is two-phase commit. Each table's lock first gets a prepared intent, which names the decision.
The committer then creates that file, with the list of the tables. From then on, every intent will
be applied. A server that takes a lock over earlier creates the same file empty, which voids them
all. Only one of the two can succeed, so nobody has to wait for a committer that has died.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from hudi_flight_engine.errors import CorruptError
from hudi_flight_engine.storage.base import Storage, TableStorage, join_path

TRANSACTIONS_FOLDER = ".transactions"
_FOLDER = join_path(TRANSACTIONS_FOLDER, "decisions")
_MARKER = join_path(TRANSACTIONS_FOLDER, "has_decisions")
"""An empty file, which tells a missing decision from a warehouse that is out of reach."""
_NAME = re.compile(r"[0-9a-f-]{36}")
_REFERENCE = re.compile(rf"((?:\.\./)+){re.escape(_FOLDER)}/({_NAME.pattern})")


@dataclass(frozen=True)
class Decision:
    """The file that says whether one attempt at a commit over several tables takes effect."""

    warehouse: TableStorage
    name: str

    @classmethod
    def new(cls, warehouse: TableStorage, uuid: str) -> Decision:
        """Name a decision that is yet to be made."""
        if warehouse.modified(_MARKER) is None:
            with suppress(FileExistsError):
                warehouse.create(_MARKER, b"")
        return cls(warehouse, uuid)

    @classmethod
    def list_all(cls, warehouse: TableStorage) -> list[Decision]:
        return [cls(warehouse, name) for name in filter(_NAME.fullmatch, warehouse.names(_FOLDER))]

    @classmethod
    def from_reference(cls, table: TableStorage, reference: str) -> Decision:
        """Find the decision that a table's lock names."""
        match = _REFERENCE.fullmatch(reference)
        warehouse = table.ancestor(match[1].count("/")) if match else None
        if not (match and warehouse and warehouse.modified(_MARKER)):
            raise CorruptError(
                "a commit over several tables was cut short, and its warehouse is not above this "
                "table's folder; write to the table once through a server of that warehouse"
            )
        return cls(warehouse, match[2])

    @property
    def path(self) -> str:
        return join_path(_FOLDER, self.name)

    def reference_from(self, table: Storage) -> str:
        """Return its path from a table's folder, which holds wherever the warehouse is mounted."""
        return "../" * depth_in(self.warehouse, table) + self.path

    def commit(self, tables: Sequence[str]) -> bool:
        """Decide that these tables commit. Returns False if the attempt was voided before."""
        with suppress(FileExistsError):  # which may be ours, if the request was sent twice
            self.warehouse.create(self.path, json.dumps(tables).encode())
            return True
        return bool(self.committed_tables())

    def settle(self) -> bool:
        """Void the attempt unless it has been decided, and return whether it commits."""
        with suppress(FileExistsError):
            self.warehouse.create(self.path, b"")
        with suppress(FileNotFoundError):  # its maker may have died before it synced the folder
            self.warehouse.sync([self.path])
        return bool(self.committed_tables())

    def committed_tables(self) -> list[str]:
        """Read the names of the tables that commit. There are none if it is void or deleted."""
        try:
            return list(map(str, json.loads(self.warehouse.read(self.path) or b"[]")))
        except FileNotFoundError:
            return []
        except (TypeError, ValueError) as error:
            raise CorruptError(f"the warehouse's {self.path} is damaged") from error

    def delete(self) -> None:
        """Delete it, once no table has its intent left to apply."""
        self.warehouse.delete([self.path])


def depth_in(warehouse: Storage, table: Storage) -> int:
    """Count the levels from a warehouse down to a table's folder; 0 if that lies elsewhere."""
    root = warehouse.uri.rstrip("/")
    return table.uri[len(root) :].count("/") if table.uri.startswith(f"{root}/") else 0
