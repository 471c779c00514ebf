"""The lease by which one server at a time maintains a table.

It only spares duplicate work: every service is safe beside another run of itself.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from hudi_flight_engine.commit.lock_file import epoch_ms
from hudi_flight_engine.runtime.runtime import Runtime
from hudi_flight_engine.runtime.scheduler import log_failures, run_periodically
from hudi_flight_engine.storage.base import Storage

LEASE_FILE = ".hoodie/.flight/maintenance.json"
LEASE_SECONDS = 30
_RENEW_SECONDS = 10


class MaintenanceLease:
    def __init__(self, storage: Storage, runtime: Runtime) -> None:
        self._storage = storage
        self._runtime = runtime
        self._tag: str | None = None

    @contextmanager
    def attempt(self) -> Iterator[bool]:
        """Whether it was free. It runs out soon after its holder dies."""
        found = self._storage.load(LEASE_FILE)
        is_ours = found is not None and found.tag == self._tag
        if found and not is_ours and self._is_live(found.data):
            yield False
            return
        self._tag = found.tag if found else None
        if not self._write(LEASE_SECONDS):
            self._tag = None
            yield False
            return
        try:
            with run_periodically(
                _RENEW_SECONDS, lambda: self._write(LEASE_SECONDS), "renewing a lease"
            ):
                yield True
        finally:
            with log_failures("releasing the maintenance lease"):
                self._write(0)

    def _is_live(self, data: bytes) -> bool:
        with suppress(KeyError, TypeError, ValueError):
            return int(json.loads(data)["until"]) > epoch_ms(self._runtime.clock())
        return False

    def _write(self, seconds: int) -> bool:
        until = epoch_ms(self._runtime.clock()) + 1000 * seconds if seconds else 0
        data = json.dumps({"until": until, "nonce": self._runtime.new_uuid()}).encode()
        tag = self._storage.swap(LEASE_FILE, data, self._tag)
        self._tag = tag or self._tag
        return tag is not None
