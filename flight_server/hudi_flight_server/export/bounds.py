"""Where an export may write: under its root, and never among the files of a table."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from hudi_flight_engine import Table
from hudi_flight_engine.errors import InvalidRequestError, StorageError
from hudi_flight_engine.storage.address import parse_uri
from hudi_flight_server.core.warehouse import is_object_store, local_folder

_HUDI_NAMES = (".hoodie", ".hoodie_partition_metadata", ".hoodie_partition_metadata.parquet")
"""One of these is in a table's folder, and in a partition that a link has put elsewhere."""


class Bounds:
    """The checks on the folders of one export. Their errors name no path of the server.

    Hudi finds a table's files by listing its folders, so a file put there could change its rows.
    """

    def __init__(self, root: str, options: Mapping[str, str], reserved: Sequence[str]) -> None:
        """`reserved` are the warehouse and the mounted tables. Other tables are looked for."""
        self.root = _resolved(root)
        self._options = options
        self._reserved = list(map(_resolved, reserved))
        self._free: set[str] = set()

    def check(self, folder: str) -> None:
        """`folder` is relative to the root."""
        target = f"{self.root}/{folder}".removesuffix("/") or "/"
        target = target if is_object_store(self.root) else os.path.realpath(target)
        if not self._contains(self.root, target):
            raise InvalidRequestError(f'a link leads "{folder}" out of the folder of the export')
        is_reserved = any(self._contains(place, target) for place in self._reserved)
        would_pass_for_table = any(name in _HUDI_NAMES for name in target.lower().split("/"))
        if is_reserved or would_pass_for_table or any(map(self._is_table, _lineage(target))):
            raise InvalidRequestError(
                f'"{folder or "."}" lies in a table or a warehouse; export to another folder'
            )

    def forget(self) -> None:
        """A folder that has no files of the export may yet become a table."""
        self._free.clear()

    def _is_table(self, location: str) -> bool:
        if not is_object_store(location):
            return any(os.path.lexists(f"{location}/{name}") for name in _HUDI_NAMES)
        if location in self._free:
            return False
        # Credentials may allow only writing, or only under the root. No table is served there.
        with suppress(StorageError):
            if Table.exists(location, storage_options=self._options):
                return True
        self._free.add(location)
        return False

    def _contains(self, outer: str, inner: str) -> bool:
        """Whether it is the same folder or one above, in whichever way each URI is spelled."""
        if not (is_object_store(outer) and is_object_store(inner)):
            return is_object_store(outer) == is_object_store(inner) and Path(inner).is_relative_to(
                outer
            )
        (one, above), (other, below) = (parse_uri(uri, self._options) for uri in (outer, inner))
        accounts = {dict(store.options).get("account_name") for store in (one, other)} - {None}
        is_same = (one.cloud, one.bucket) == (other.cloud, other.bucket) and len(accounts) < 2
        return is_same and PurePosixPath(below).is_relative_to(above)


def _resolved(location: str) -> str:
    return location.rstrip("/") if is_object_store(location) else str(local_folder(location))


def _lineage(location: str) -> list[str]:
    """A folder and those above it, the outermost first."""
    parts = location.split("/")
    first = 3 if is_object_store(location) else 1
    return ["/".join(parts[:count]) for count in range(first, len(parts) + 1)]
