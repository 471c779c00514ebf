"""Comparing our clock with storage's, by the time that storage gave the lock file.

A clock that is far out would misdate commits, roll back live writes and expire what is not old.
"""

from datetime import UTC, datetime

from hudi_flight_engine.commit.lock_file import LOCK_FILE
from hudi_flight_engine.errors import StorageError
from hudi_flight_engine.storage.base import Storage
from hudi_flight_engine.timeline.times import GREATEST_SKEW, Clock

_SCRATCH_FILE = ".hoodie/.flight/clock"


def check_clock_for_new_table(storage: Storage, clock: Clock) -> None:
    """There is no lock file yet. On a disk a scratch file would leave its folders behind."""
    if storage.is_local:
        return
    began = clock()
    storage.touch(_SCRATCH_FILE)
    try:
        ClockCheck(storage, clock, _SCRATCH_FILE).run(began)
    finally:
        storage.delete([_SCRATCH_FILE])


class ClockCheck:
    """Refuses a clock that disagrees with the time of a file that was just written."""

    def __init__(self, storage: Storage, clock: Clock, path: str = LOCK_FILE) -> None:
        self._path = path
        self._storage = storage
        self._clock = clock
        self._passed_at: datetime | None = None

    def is_due(self) -> bool:
        """It is again whenever the clock has moved far, be it by a jump."""
        return self._passed_at is None or abs(self._clock() - self._passed_at) > GREATEST_SKEW

    def is_in_doubt(self) -> bool:
        """Needs no lock. A lock file that was written about now vouches for the clock."""
        return self.is_due() and self._disagreement(self._clock()) is not None

    def run(self, since: datetime) -> None:
        """For a file that was written after our clock showed `since`."""
        if not self.is_due():
            return
        if written := self._disagreement(since):
            raise StorageError(
                f"this machine's clock says {self._clock():%Y-%m-%d %H:%M:%S %Z} and storage's "
                f"says {written:%Y-%m-%d %H:%M:%S %Z}; nothing is written until they agree"
            )
        self._passed_at = since

    def _disagreement(self, since: datetime) -> datetime | None:
        """The file's time, if our clock has shown nothing near it since then."""
        written = self._storage.modified(self._path)
        if written is None or since - GREATEST_SKEW <= written <= self._clock() + GREATEST_SKEW:
            return None
        # A disk of this machine has no clock of its own, as a network share has.
        is_same_clock = self._storage.is_local and abs(datetime.now(UTC) - written) <= GREATEST_SKEW
        return None if is_same_clock else written
