"""The folder that an export writes to. A file shows there whole, or not at all."""

import mmap
import secrets
import time
import uuid
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import IO

from hudi_flight_engine.errors import HudiError, InvalidRequestError, StorageError
from hudi_flight_engine.storage.base import join
from hudi_flight_engine.storage.locations import storage_at
from hudi_flight_server.export.bounds import Bounds

_AT_ONCE = 8
_LONGEST_PATH_BYTES = 900
"""Object stores allow 1,024 for the root and this."""


class Destination:
    """A folder under `root`, which no file may leave. None is put in a `reserved` folder."""

    def __init__(
        self,
        root: str,
        folder: str,
        storage_options: Mapping[str, str],
        reserved: Sequence[str] = (),
    ) -> None:
        _check_length(folder)
        self._bounds = Bounds(root, storage_options, reserved)
        self._bounds.check(folder)
        self._bounds.forget()
        self._storage = storage_at(self._bounds.root, storage_options)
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
            _check_length(join(self._folder, name))
        except BaseException:
            file.close()
            raise
        self._unsettled.append(name)
        self._sending.append(self._pool.submit(self._send, file, join(self._folder, name)))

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
            self._storage.delete(join(self._folder, name) for name in self._unsettled)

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
