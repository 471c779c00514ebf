"""The folder that an export writes to. A file shows there whole, or not at all."""

import mmap
import os
import secrets
import time
import uuid
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import IO

from hudi_flight_engine import Table
from hudi_flight_engine.errors import HudiError, InvalidRequestError, StorageError
from hudi_flight_engine.storage.base import join_path
from hudi_flight_engine.storage.clouds.address import parse_uri
from hudi_flight_engine.storage.locations import open_storage
from hudi_flight_server.core.warehouse import is_object_store, local_folder

_AT_ONCE = 8
_LONGEST_PATH_BYTES = 900
"""Object stores allow 1,024 for the root and this."""


class ExportDestination:
    """A folder under `root`, which no file may leave. None is put in a `reserved` folder."""

    def __init__(
        self,
        root: str,
        folder: str,
        storage_options: Mapping[str, str],
        reserved: Sequence[str] = (),
    ) -> None:
        _check_length(folder)
        self._bounds = DestinationGuard(root, storage_options, reserved)
        self._bounds.check(folder)
        self._bounds.forget()
        self._storage = open_storage(self._bounds.root, storage_options)
        self._folder = folder
        self._pool = ThreadPoolExecutor(_AT_ONCE, thread_name_prefix="export")
        self._sending: deque[Future[None]] = deque()
        self._unsettled: list[str] = []
        self._last_tick = 0

    def publish(self, file: IO[bytes], partition: str, extension: str) -> None:
        """Takes the finished file over, and sends it in the background."""
        try:
            while self._sending and (self._sending[0].done() or len(self._sending) >= _AT_ONCE):
                self._sending[0].result()
                self._sending.popleft()
            name = f"{partition}{self._next_id()}{extension}"
            _check_length(join_path(self._folder, name))
        except BaseException:
            file.close()
            raise
        self._unsettled.append(name)
        self._sending.append(self._pool.submit(self._send, file, join_path(self._folder, name)))

    def settle(self) -> list[str]:
        """The files published since the last time. From now on they stay."""
        for sending in self._sending:
            sending.result()
        self._sending.clear()
        self._bounds.forget()
        names, self._unsettled = self._unsettled, []
        return sorted(names)

    def close(self) -> None:
        """Takes back what was not settled, since part of the rows would pass for all of them."""
        wait(self._sending)
        self._pool.shutdown()
        with suppress(HudiError, OSError):  # the failure that led here is the one to report
            self._storage.delete(join_path(self._folder, name) for name in self._unsettled)

    def _send(self, file: IO[bytes], path: str) -> None:
        with file:
            data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        self._bounds.check(path.rpartition("/")[0])
        try:
            self._storage.replace(path, data)
        except OSError as error:  # its text would show where the root is
            raise StorageError(f"cannot write {path}: {error.strerror}") from error

    def _next_id(self) -> uuid.UUID:
        """A UUIDv7 whose time has 4,096 ticks a millisecond, and never repeats or goes back."""
        self._last_tick = max(self._last_tick + 1, time.time_ns() * 4096 // 1_000_000)
        milliseconds, fraction = divmod(self._last_tick, 4096)
        bits = milliseconds << 80 | 7 << 76 | fraction << 64 | 2 << 62 | secrets.randbits(62)
        return uuid.UUID(int=bits)


def _check_length(path: str) -> None:
    if len(path.encode()) > _LONGEST_PATH_BYTES:
        raise InvalidRequestError(f"a path is longer than {_LONGEST_PATH_BYTES} bytes")


_HUDI_NAMES = (".hoodie", ".hoodie_partition_metadata", ".hoodie_partition_metadata.parquet")
"""One of these is in a table's folder, and in a partition that a link has put elsewhere."""


class DestinationGuard:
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
