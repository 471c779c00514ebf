"""The check of this machine's clock against storage's, which every writer must pass."""

from datetime import UTC, datetime

from hudi_flight_engine.errors import StorageError
from hudi_flight_engine.storage.base import Storage
from hudi_flight_engine.timeline.times import MAX_CLOCK_SKEW, Clock

CLOCK_PROBE_FILE = ".hoodie/.flight/clock"


def check_clock_for_new_table(storage: Storage, clock: Clock) -> None:
    """Refuse a clock that is far from storage's, where there is no lock file to tell by yet."""
    if storage.is_local:  # where the probe would leave its folders behind
        return
    began = clock()
    storage.touch(CLOCK_PROBE_FILE)
    try:
        ClockCheck(storage, clock, CLOCK_PROBE_FILE).run(began)
    finally:
        storage.delete([CLOCK_PROBE_FILE])


class ClockCheck:
    """Compares our clock with storage's, by the time that storage gave a file that we just wrote.

    A clock that is far out would misdate commits, roll back live writes and expire recent history.
    """

    def __init__(self, storage: Storage, clock: Clock, path: str) -> None:
        self._storage = storage
        self._clock = clock
        self._path = path
        self._passed_at: datetime | None = None

    def run(self, written_after: datetime) -> None:
        """Raise if the clocks disagree. Ours showed `written_after` before the file was written."""
        if not self.is_due():
            return
        if written := self._find_disagreement(written_after):
            raise StorageError(
                f"this machine's clock says {self._clock():%Y-%m-%d %H:%M:%S %Z} and storage's "
                f"says {written:%Y-%m-%d %H:%M:%S %Z}; nothing is written until they agree"
            )
        self._passed_at = written_after

    def is_suspect(self) -> bool:
        """Whether a check is needed. It is not if anyone wrote the file at about our time now."""
        return self.is_due() and self._find_disagreement(self._clock()) is not None

    def is_due(self) -> bool:
        """A check is repeated whenever our clock has moved far, which includes a jump."""
        return self._passed_at is None or abs(self._clock() - self._passed_at) > MAX_CLOCK_SKEW

    def _find_disagreement(self, since: datetime) -> datetime | None:
        """Return the file's time, if our clock has shown nothing near it since `since`."""
        written = self._storage.modified(self._path)
        if written is None or since - MAX_CLOCK_SKEW <= written <= self._clock() + MAX_CLOCK_SKEW:
            return None
        # A disk of this machine has no clock of its own, as a network share has.
        is_system_time = abs(datetime.now(UTC) - written) <= MAX_CLOCK_SKEW
        return None if self._storage.is_local and is_system_time else written
