"""The lock file of Hudi's storage-based lock provider, with fields of our own that it ignores."""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from hudi_flight_engine.commit.conflicts import RetryableConflictError
from hudi_flight_engine.commit.intent import LOCK_FILE, CommitIntent, damaged_lock_file
from hudi_flight_engine.errors import ConflictError, CorruptError, NotFoundError, StorageError
from hudi_flight_engine.runtime.runtime import Runtime
from hudi_flight_engine.runtime.scheduler import log_failures, run_periodically
from hudi_flight_engine.storage.base import Storage
from hudi_flight_engine.timeline.instants import ActiveTimeline
from hudi_flight_engine.timeline.table_properties import check_not_dropped, read_properties
from hudi_flight_engine.timeline.times import GREATEST_SKEW, Clock, epoch_ms

_OURS = "hudiFlight"
_SPARK_WAITS_MS = 300_000
"""Spark cannot carry out a decision, so it is kept out for much longer than our own servers."""
_SPARK_ALLOWANCE_MS = 500
_SWAP_ATTEMPTS = 3


@dataclass(frozen=True)
class LockRecord:
    owner: str = ""
    until: int = 0
    """In epoch milliseconds; 0 once released."""
    decision: str = ""
    """What the owner has committed to, and the next one must carry out if it did not."""
    floor: str = ""
    """The last instant time given out. The timeline may not show it yet, or any more."""
    is_foreign: bool = False

    @classmethod
    def parse(cls, data: bytes) -> "LockRecord":
        if not data:
            return cls()
        try:
            fields = json.loads(data)
            if ours := fields.get(_OURS):
                return cls(fields["owner"], int(ours["until"]), ours["decision"], ours["floor"])
            until = 0 if fields["expired"] else int(fields["validUntil"]) + _SPARK_ALLOWANCE_MS
            return cls(fields["owner"], until, is_foreign=True)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise damaged_lock_file() from error

    def encode(self, now: datetime, nonce: str) -> bytes:
        """The nonce gives each write a new tag, and lets its writer recognise it."""
        fields = {
            "expired": not self.until and not self.decision,
            "validUntil": epoch_ms(now) + _SPARK_WAITS_MS,
            "owner": self.owner,
            _OURS: {
                "until": self.until,
                "decision": self.decision,
                "floor": self.floor,
                "nonce": nonce,
            },
        }
        return json.dumps(fields).encode()


def swap_for_certain(storage: Storage, data: bytes, tag: str | None) -> str | None:
    """The new tag, or None if another write came first. `StorageError` means that it is not known.

    A failure may be only a lost reply, and a refusal may be of a request that was sent twice.
    """
    failure = StorageError(f"cannot write {LOCK_FILE}: the store keeps refusing")
    for _ in range(_SWAP_ATTEMPTS):
        try:
            if new_tag := storage.swap(LOCK_FILE, data, tag):
                return new_tag
        except StorageError as error:
            failure = error
        found = storage.load(LOCK_FILE)
        if found and found.data == data:
            return found.tag
        if (found.tag if found else None) != tag:
            return None
    raise failure


# TODO fold into a docstring (commit.lock):
# The table's lock: a lease that is taken, renewed and released by compare-and-swap.
#
# Leases and clocks only decide who gets a turn. What keeps the table right is that a holder's
# decision takes effect through the same swap, which fails once anyone else has had the lock.


LEASE_SECONDS = 20
_RENEW_SECONDS = 5
_PATIENCE_SECONDS = 120
_FIRST_PAUSE_SECONDS = 0.002
_LONGEST_PAUSE_SECONDS = 0.2


class LeaseLostError(RetryableConflictError):
    def __init__(self) -> None:
        super().__init__("the table's lock was lost to another writer")


class TableLock:
    def __init__(
        self, storage: Storage, runtime: Runtime, timeline: Callable[[], ActiveTimeline]
    ) -> None:
        self._storage = storage
        self._runtime = runtime
        self._timeline = timeline
        self._owner = runtime.new_uuid()
        self._spark = SparkLock(storage, self._owner)
        self._turns = LockFairness(storage, runtime)
        self._clock_check = ClockCheck(storage, runtime.clock)
        self._thread_turn = threading.RLock()
        self._is_held = False
        self._swapping = threading.Lock()
        self._tag: str | None = None
        """That of our last claim, until it is known to have been replaced."""
        self._claim = LockRecord()

    @property
    def floor(self) -> str:
        return self._claim.floor

    @contextmanager
    def held(self, *, verify_on_exit: bool = False) -> Iterator[None]:
        """A thread may nest this. With `throughout`, leaving raises if the lease was lost.

        Where it is nested, that shows at the next decision instead.
        """
        with self._thread_turn:
            if self._is_held:
                self._finish_decision()
                yield
                return
            self._turns.give_way()
            began = self._runtime.clock()
            self._acquire()
            kept = False
            try:
                self._is_held = True
                self._clock_check.run(began)
                with ExitStack() as holding:
                    holding.enter_context(
                        run_periodically(_RENEW_SECONDS, self._renew, "renewing a lease")
                    )
                    self._wait(self._spark.try_acquire, SPARK_LOCK_FILE)
                    holding.callback(self._release_for_spark)
                    self._finish_decision()
                    yield
            except NotFoundError:
                with log_failures("removing the lock of a dropped table"):
                    self._remove_if_dropped()
                raise
            finally:
                self._is_held = False
                with log_failures("releasing the table's lock"):
                    kept = self._write(until=0)
                self._turns.note_release()
            if verify_on_exit and not kept:
                raise LeaseLostError

    def check_clock(self) -> None:
        """Taking the lock refuses a clock that is far from storage's. This is for work without."""
        if not self._is_held and self._clock_check.is_in_doubt():
            with self.held():
                pass

    def log_intent(self, decision: CommitIntent | None, floor: str = "") -> None:
        """The point of no return. After any error, `regain` to learn the outcome."""
        if not self._write(self._deadline(), decision.encode() if decision else "", floor):
            raise LeaseLostError

    def apply(self, intent: CommitIntent) -> None:
        intent.apply(self._storage, self._check_lease)
        self._forget_decision()

    @contextmanager
    def checking_lease_on_damage(self) -> Iterator[None]:
        """For work that has decided nothing yet. What the next holder changes looks damaged."""
        try:
            yield
        except CorruptError as error:
            if self._renew():
                raise
            raise LeaseLostError from error

    def regain(self) -> None:
        """Take a lost lock again, which settles any decision that is in the file."""
        self._acquire()
        self._wait(self._spark.try_acquire, SPARK_LOCK_FILE)
        self._finish_decision()

    def abandon(self) -> None:
        """The lock went with its table. Files at its paths may soon be those of a new table."""
        with self._swapping:
            self._tag, self._is_held = None, False

    def _remove_if_dropped(self) -> None:
        """MinIO lets a swap make a file that is gone, so an earlier holder brings the lock back."""
        if not self._storage.is_local and read_properties(self._storage) is None and self._renew():
            self.abandon()
            self._storage.delete([LOCK_FILE])

    def _check_lease(self) -> None:
        """After a long pause, find out whether the lock is still ours before acting on it."""
        if self._now() >= self._claim.until and not self._renew():
            raise LeaseLostError

    def _finish_decision(self) -> None:
        if self._claim.decision:
            decision = CommitIntent.parse(self._claim.decision)
            if decision.is_due(self._timeline()):
                decision.apply(self._storage, self._check_lease)
            self._forget_decision()

    def _forget_decision(self) -> None:
        with self._swapping:
            self._claim = replace(self._claim, decision="")

    def _acquire(self) -> None:
        try:
            if not self._renew():  # which works if nobody has had it since we did
                self._wait(self._try_take_over, LOCK_FILE)
        except FileNotFoundError:
            raise NotFoundError("the table was dropped") from None

    def _try_take_over(self, silent: str | None) -> bool | str:
        """True, or else the tag that is in the way. `silent` is one that outlasted a lease."""
        found = self._storage.load(LOCK_FILE)
        if found is None:
            check_not_dropped(self._storage)
        claim, tag = (LockRecord.parse(found.data), found.tag) if found else (LockRecord(), None)
        # A holder's clock may be ahead of ours, but a live one keeps renewing.
        is_dead = tag == silent and not claim.is_foreign
        if claim.until < self._now() or is_dead or claim.owner == self._owner:
            floor = max(claim.floor, self.floor)  # Spark drops it from the file
            with self._swapping:
                if self._swap(
                    LockRecord(self._owner, self._deadline(), claim.decision, floor), tag
                ):
                    return True
        if not claim.is_foreign:
            self._turns.ask()
        return tag or ""

    def _wait(self, attempt: Callable[[str | None], bool | str], path: str) -> None:
        pause, waited, unchanged = _FIRST_PAUSE_SECONDS, 0.0, 0.0
        in_the_way = ""
        while (outcome := attempt(in_the_way if unchanged > LEASE_SECONDS else None)) is not True:
            if waited > _PATIENCE_SECONDS:
                advice = "try again"
                if path == SPARK_LOCK_FILE:  # which outlasts a job that was killed
                    advice += ", or delete that file if no Spark job is writing"
                raise ConflictError(f"another writer has held {path} for too long; {advice}")
            unchanged = unchanged + pause if outcome == in_the_way else 0.0
            in_the_way = outcome or ""
            pause = min(pause * 1.5, _LONGEST_PAUSE_SECONDS)
            self._runtime.sleep(pause)
            waited += pause

    def _renew(self) -> bool:
        return self._write(self._deadline())

    def _release_for_spark(self) -> None:
        if not self._is_held:
            return
        with log_failures("releasing the table's lock"):
            self._check_lease()  # or the file may be the next holder's by now
            self._spark.release()

    def _write(self, until: int, decision: str = "", floor: str = "") -> bool:
        """Replace our own claim. A decision stays in the file until it has been carried out."""
        with self._swapping:
            old = self._claim
            claim = LockRecord(self._owner, until, decision or old.decision, max(floor, old.floor))
            return self._tag is not None and self._swap(claim, self._tag)

    def _swap(self, claim: LockRecord, tag: str | None) -> bool:
        data = claim.encode(self._runtime.clock(), self._runtime.new_uuid())
        self._tag = swap_for_certain(self._storage, data, tag)
        self._claim = claim if self._tag else LockRecord(floor=self.floor)
        return self._tag is not None

    def _deadline(self) -> int:
        return self._now() + 1000 * LEASE_SECONDS

    def _now(self) -> int:
        return epoch_ms(self._runtime.clock())


SPARK_LOCK_FILE = ".hoodie/lock"

_SPARK_LOCK_PREFIX = b"hudi-flight "


class SparkLock:
    """Taken only by the holder of our own lock, so a file that we left behind is stale."""

    def __init__(self, storage: Storage, owner: str) -> None:
        self._storage = storage
        self._content = _SPARK_LOCK_PREFIX + owner.encode()

    def try_acquire(self, _silent: str | None) -> bool:
        if not self._storage.is_local:
            return True
        with suppress(FileExistsError):
            # Durably, since an empty file left by a power cut would pass for Spark's.
            self._storage.create(SPARK_LOCK_FILE, self._content)
            return True
        with suppress(FileNotFoundError):
            return self._storage.read(SPARK_LOCK_FILE).startswith(_SPARK_LOCK_PREFIX)
        return False

    def release(self) -> None:
        if self._storage.is_local:
            self._storage.delete([SPARK_LOCK_FILE])


_WANTED_FILE = ".hoodie/.locks/wanted"
_TURN_MS = 1000
_GAP_MS = 500
"""Long enough for a waiter to wake, look and swap."""


class LockFairness:
    """Waiters touch a file, and a holder that has had a long turn looks at it."""

    def __init__(self, storage: Storage, runtime: Runtime) -> None:
        self._storage = storage
        self._runtime = runtime
        self._turn_began = self._released = self._asked = 0
        self._last_wanted: datetime | None = None

    def give_way(self) -> None:
        """Before taking the lock."""
        if self._now() - self._released > _GAP_MS:
            self._turn_began = self._now()
        elif self._now() - self._turn_began > _TURN_MS:
            wanted = self._storage.modified(_WANTED_FILE)
            if wanted != self._last_wanted:
                self._runtime.sleep(_GAP_MS / 1000)
            self._last_wanted, self._turn_began = wanted, self._now()
        self._asked = self._now()

    def ask(self) -> None:
        """While another of our servers has the lock."""
        if self._now() - self._asked > _TURN_MS:
            self._asked = self._now()
            self._storage.touch(_WANTED_FILE)

    def note_release(self) -> None:
        self._released = self._now()

    def _now(self) -> int:
        return epoch_ms(self._runtime.clock())


# TODO fold into a docstring (commit.clock_check):
# Comparing our clock with storage's, by the time that storage gave the lock file.
#
# A clock that is far out would misdate commits, roll back live writes and expire what is not old.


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
