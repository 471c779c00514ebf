"""The table's lock: a lease that is taken, renewed and released by compare-and-swap.

Leases and clocks only decide who gets a turn. What keeps the table right is that a holder's
decision takes effect through the same swap, which fails once anyone else has had the lock.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from hudi_flight_engine.commit.clock_check import ClockCheck
from hudi_flight_engine.commit.conflicts import OvertakenError
from hudi_flight_engine.commit.decision import Decision
from hudi_flight_engine.commit.lock_file import LOCK_FILE, Claim, epoch_ms, swap_for_certain
from hudi_flight_engine.commit.spark_lock import SPARK_LOCK_FILE, SparkLock
from hudi_flight_engine.commit.turns import Turns
from hudi_flight_engine.errors import ConflictError, CorruptError, NotFoundError
from hudi_flight_engine.runtime.runtime import Runtime
from hudi_flight_engine.runtime.scheduler import log_failures, run_periodically
from hudi_flight_engine.storage.base import Storage
from hudi_flight_engine.timeline.active import Timeline
from hudi_flight_engine.timeline.properties import check_not_dropped, read_properties

LEASE_SECONDS = 20
_RENEW_SECONDS = 5
_PATIENCE_SECONDS = 120
_FIRST_PAUSE_SECONDS = 0.002
_LONGEST_PAUSE_SECONDS = 0.2


class LeaseLostError(OvertakenError):
    def __init__(self) -> None:
        super().__init__("the table's lock was lost to another writer")


class TableLock:
    def __init__(
        self, storage: Storage, runtime: Runtime, timeline: Callable[[], Timeline]
    ) -> None:
        self._storage = storage
        self._runtime = runtime
        self._timeline = timeline
        self._owner = runtime.new_uuid()
        self._spark = SparkLock(storage, self._owner)
        self._turns = Turns(storage, runtime)
        self._clock_check = ClockCheck(storage, runtime.clock)
        self._thread_turn = threading.RLock()
        self._is_held = False
        self._swapping = threading.Lock()
        self._tag: str | None = None
        """That of our last claim, until it is known to have been replaced."""
        self._claim = Claim()

    @property
    def floor(self) -> str:
        return self._claim.floor

    @contextmanager
    def held(self, *, throughout: bool = False) -> Iterator[None]:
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
            if throughout and not kept:
                raise LeaseLostError

    def check_clock(self) -> None:
        """Taking the lock refuses a clock that is far from storage's. This is for work without."""
        if not self._is_held and self._clock_check.is_in_doubt():
            with self.held():
                pass

    def decide(self, decision: Decision | None, floor: str = "") -> None:
        """The point of no return. After any error, `regain` to learn the outcome."""
        if not self._write(self._deadline(), decision.encode() if decision else "", floor):
            raise LeaseLostError
        if decision:
            decision.carry_out(self._storage, self._check_lease)
            self._forget_decision()

    @contextmanager
    def doubting_damage(self) -> Iterator[None]:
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
            decision = Decision.parse(self._claim.decision)
            if decision.is_due(self._timeline()):
                decision.carry_out(self._storage, self._check_lease)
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
        claim, tag = (Claim.parse(found.data), found.tag) if found else (Claim(), None)
        # A holder's clock may be ahead of ours, but a live one keeps renewing.
        is_dead = tag == silent and not claim.is_foreign
        if claim.until < self._now() or is_dead or claim.owner == self._owner:
            floor = max(claim.floor, self.floor)  # Spark drops it from the file
            with self._swapping:
                if self._swap(Claim(self._owner, self._deadline(), claim.decision, floor), tag):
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
            claim = Claim(self._owner, until, decision or old.decision, max(floor, old.floor))
            return self._tag is not None and self._swap(claim, self._tag)

    def _swap(self, claim: Claim, tag: str | None) -> bool:
        data = claim.encode(self._runtime.clock(), self._runtime.new_uuid())
        self._tag = swap_for_certain(self._storage, data, tag)
        self._claim = claim if self._tag else Claim(floor=self.floor)
        return self._tag is not None

    def _deadline(self) -> int:
        return self._now() + 1000 * LEASE_SECONDS

    def _now(self) -> int:
        return epoch_ms(self._runtime.clock())
