"""The table's lock: a lease in a file that is taken, renewed and released by compare-and-swap.

Leases and clocks only decide who gets a turn. What keeps the table correct is fencing: a holder
logs its commit intent through the same swap, which fails once anyone else has had the lock. So a
holder that stalls and wakes up late cannot commit.

Spark takes part in two ways. On an object store the file is that of Hudi's
`StorageBasedLockProvider`, with fields of our own that Hudi ignores. On a disk we also take the
file of its `FileSystemBasedLockProvider`.

On an object store every swap is a round trip, so a commit makes few. The swap that takes the lock
also reserves the instant time, and the one that releases it follows the reply. GCS allows only one
write a second to a file. There the first swap names an intent file, and the holder logs its intent
by creating that. The next holder creates the same file empty, and so fences a stalled one off.

The intent of a commit over several tables holds only if its `Decision` says so.
"""

from __future__ import annotations

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Any

from hudi_flight_engine.commit.clock_check import ClockCheck
from hudi_flight_engine.commit.conflicts import RetryableConflictError
from hudi_flight_engine.commit.decision import Decision
from hudi_flight_engine.commit.intent import CommitIntent
from hudi_flight_engine.commit.markers import intent_file_path, own_write_path
from hudi_flight_engine.errors import ConflictError, CorruptError, NotFoundError, StorageError
from hudi_flight_engine.runtime.runtime import Runtime
from hudi_flight_engine.runtime.threads import (
    TimedTask,
    log_failures,
    run_later,
    run_periodically,
    run_soon,
)
from hudi_flight_engine.storage.base import Storage, TableStorage
from hudi_flight_engine.timeline.state import TableState
from hudi_flight_engine.timeline.table_properties import check_not_dropped, read_properties
from hudi_flight_engine.timeline.times import epoch_ms

LOCK_FILE = ".hoodie/.locks/table_lock.json"
SPARK_LOCK_FILE = ".hoodie/lock"
LEASE_SECONDS = 20
RENEW_SECONDS = 5

_TIMEOUT_SECONDS = 120
_FIRST_PAUSE_SECONDS = 0.002
_LONGEST_PAUSE_SECONDS = 0.2
_SWAP_ATTEMPTS = 3
_RELEASE_DELAY_FACTOR = 1.2
"""A release waits a little longer than the store makes it, so that our next commit comes first."""

_OUR_FIELDS = "hudiFlight"
_PATH_PREFIX = "@"
_LEASE_FOR_SPARK_MS = 300_000
"""Spark cannot apply an intent, so it is kept out for much longer than our own servers."""
_SPARK_CLOCK_DRIFT_MS = 500
_SPARK_LOCK_PREFIX = b"hudi-flight "

_WANTED_FILE = ".hoodie/.locks/wanted"
_GAP_MS = 500
"""Long enough for a waiter to wake up, read the lock file and swap it."""
_TURN_BEFORE_SPARK_MS = 60_000
_SPARK_POLL_MS = 1000


class LeaseLostError(RetryableConflictError):
    """Another writer took the lock over, because we did not renew the lease in time."""

    def __init__(self) -> None:
        super().__init__("the table's lock was lost to another writer")


TimeChooser = Callable[[str], str]
"""Given the last instant time that was reserved, it returns a later one for a new commit."""


class TableLock:
    """One writer's handle on a table's lock. Its threads take turns at holding it."""

    def __init__(
        self, storage: TableStorage, runtime: Runtime, read_state: Callable[[], TableState]
    ) -> None:
        self._storage = storage
        self._runtime = runtime
        self._read_state = read_state
        self._owner = runtime.new_uuid()
        self._spark_lock = _SparkLock(storage, self._owner)
        self._fairness = _LockFairness(storage, runtime)
        self._clock_check = ClockCheck(storage, runtime.clock, LOCK_FILE)
        self._thread_mutex = threading.RLock()
        self._is_held = False
        self._swap_mutex = threading.Lock()
        """Keeps the holder's swaps apart from those that renew and release the lease."""
        self._record = LockRecord()
        """What we last wrote to the lock file, less what we have settled since."""
        self._tag: str | None = None
        """The tag that storage gave that write, until we learn that it was replaced."""
        self._is_intent_file_unused = False
        self._release: TimedTask | None = None
        self.has_met_spark = False
        """Whether Spark has ever had the lock, as far as the lock file has told us."""
        self.version = 0
        """A counter that rises whenever we learn that a holder may have changed the table.

        If it has not risen between reading a state and taking the lock, that state is as good as
        one that is read under the lock.
        """

    @property
    def reserved_time(self) -> str:
        """The last instant time that any holder has reserved."""
        return self._record.reserved_time

    @property
    def commit_time(self) -> str:
        """The time that `choose_time` gave, while the lock is held for that commit."""
        return self._record.commit_time

    @contextmanager
    def held(
        self, *, verify_on_exit: bool = False, choose_time: TimeChooser | None = None
    ) -> Iterator[None]:
        """Hold the lock for a block, after applying any intent that an earlier holder left.

        With `verify_on_exit`, leaving the block raises `LeaseLostError` if the lease was lost. A
        thread may nest these blocks; in an inner one the loss shows at the next intent instead.

        A block that is for one commit gives `choose_time`. Where it can, the swap that takes the
        lock then reserves that time too, and `commit_time` has it.
        """
        with self._thread_mutex:
            if self._is_held:
                self._recover_intent()
                yield
                return
            began = self._acquire(choose_time)
            may_release_later = bool(self.commit_time or self._storage.rewrite_seconds)
            was_ours_to_the_end = False
            try:
                self._is_held = True
                self._clock_check.run(began)
                with ExitStack() as stack:
                    renewal = run_periodically(RENEW_SECONDS, self._renew, "renewing a lease")
                    stack.enter_context(renewal)
                    self._wait_for(self._spark_lock.try_acquire, SPARK_LOCK_FILE)
                    stack.callback(self._release_spark_lock)
                    self._recover_as_holder()
                    yield
                self._amend_record(commit_time="")
            except NotFoundError:
                with log_failures("removing the lock of a dropped table"):
                    self._remove_if_dropped()
                raise
            finally:
                self._is_held = False
                self.version += 1
                self._drop_unused_intent_file()
                with log_failures("releasing the table's lock"):
                    if may_release_later and not verify_on_exit:
                        self._release_later()
                    else:
                        was_ours_to_the_end = self._update_record(until=0)
                self._fairness.note_release()
            if verify_on_exit and not was_ours_to_the_end:
                raise LeaseLostError

    def log_intent(self, intent: CommitIntent | None, reserve: str = "") -> None:
        """Swap an intent into the lock file, and reserve an instant time: the point of no return.

        From here on, if we do not apply the intent, the next holder will. After any error the
        swap may have happened all the same, so call `reacquire` to settle the outcome.
        """
        self._drop_unused_intent_file()
        if reserve:
            self._amend_record(commit_time="")
        if not self._update_record(
            self._new_deadline(), intent.encode() if intent else "", reserve
        ):
            raise LeaseLostError

    def log_commit(self, intent: CommitIntent) -> None:
        """Like `log_intent`, for the intent that completes a commit. It may go to its own file."""
        try:
            if not self._is_intent_file_unused:
                self.log_intent(intent)
                return
            self._check_lease()
            self._is_intent_file_unused = False
            path, data = self._record.intent_file, intent.encode().encode()
            if not (path and swap_and_confirm(self._storage, path, data, None)):
                raise LeaseLostError
        finally:
            self._amend_record(commit_time="")  # so that no later intent is taken for this one

    def log_prepared(self, intent: CommitIntent, decision: str) -> None:
        """Like `log_intent`, for an intent that holds only if the decision at this path says so."""
        self._drop_unused_intent_file()
        self._amend_record(commit_time="")
        if not self._update_record(self._new_deadline(), intent.encode(), decision=decision):
            raise LeaseLostError

    def apply(self, intent: CommitIntent) -> None:
        """Write the files of a logged intent. Our next swap takes it out of the lock file."""
        intent.apply(self._storage, self._check_lease)
        self._amend_record(intent="", intent_file="", decision="")

    def reacquire(self) -> None:
        """Take a lost lock again inside `held`, which settles any intent that is in the file."""
        self._drop_unused_intent_file()
        with _missing_folder_means_dropped():
            if not self._renew():
                self._wait_for(partial(self._try_take_over, None), LOCK_FILE)
        self._wait_for(self._spark_lock.try_acquire, SPARK_LOCK_FILE)
        self._recover_as_holder()

    @contextmanager
    def checking_lease_on_damage(self) -> Iterator[None]:
        """Turn `CorruptError` into `LeaseLostError` if our lease was taken over.

        The new holder may be rewriting the files that we read, which makes them look damaged.
        The caller will retry, so this is for work that has not yet logged an intent.
        """
        try:
            yield
        except CorruptError as error:
            if self._renew():
                raise
            raise LeaseLostError from error

    def check_clock(self) -> None:
        """Refuse a clock that is far from storage's, for work that does not take the lock."""
        if not self._is_held and self._clock_check.is_suspect():
            with self.held():  # which writes the lock file, and compares its time with ours
                pass

    def abandon(self) -> None:
        """Forget a lock whose table was dropped. Files at its paths may soon be a new table's."""
        with self._swap_mutex:
            self._tag, self._is_held = None, False

    def _acquire(self, choose_time: TimeChooser | None) -> datetime:
        """Take the lock, and return what our clock showed just before."""
        self._fairness.yield_to_waiters(self.has_met_spark)
        if self._release:
            self._release.cancel()
        began = self._runtime.clock()
        # On a disk, Spark's lock comes first. A clock that may be wrong must reserve no time.
        if self._storage.is_local or self._clock_check.is_due():
            choose_time = None
        try:
            with _missing_folder_means_dropped():
                # Our last tag still holds if nobody has had the lock since we did.
                is_settled = self._tag is not None and not self._record.commit_time
                if not (is_settled and self._take(self._record, self._tag, choose_time)):
                    self._wait_for(partial(self._try_take_over, choose_time), LOCK_FILE)
        except BaseException:
            if self._release:
                self._release_later()
            raise
        self._release = None
        return began

    def _wait_for(self, try_acquire: Callable[[str | None], bool | str], path: str) -> None:
        """Repeat `try_acquire` with growing pauses until it returns True.

        Otherwise it returns the tag of the file that is in its way, or False. Once that tag has
        stayed the same for a whole lease, it is passed to the next attempt.
        """
        pause, waited, unchanged_for = _FIRST_PAUSE_SECONDS, 0.0, 0.0
        tag = ""
        while (outcome := try_acquire(tag if unchanged_for > LEASE_SECONDS else None)) is not True:
            if waited > _TIMEOUT_SECONDS:
                advice = "try again"
                if path == SPARK_LOCK_FILE:  # which outlasts a job that was killed
                    advice += ", or delete that file if no Spark job is writing"
                raise ConflictError(f"another writer has held {path} for too long; {advice}")
            unchanged_for = unchanged_for + pause if outcome == tag else 0.0
            tag = outcome or ""
            pause = min(pause * 1.5, _LONGEST_PAUSE_SECONDS)
            self._runtime.sleep(pause)
            waited += pause

    def _try_take_over(self, choose_time: TimeChooser | None, stale_tag: str | None) -> bool | str:
        """Take the lock if it is free or its holder is dead. Returns True, or the file's tag."""
        record, tag = load_lock(self._storage)
        self.version += 1
        if tag is None:
            check_not_dropped(self._storage)
        self.has_met_spark |= record.has_met_spark
        # A holder's clock may be ahead of ours, but a live holder keeps changing the tag.
        is_dead = tag == stale_tag and not record.is_foreign
        is_free = record.until < self._now_ms() or is_dead or record.owner == self._owner
        ends_with_commit = False
        if time := record.commit_time:
            state = self._read_state()
            # A lock that was taken for one commit is free once that commit is complete, unless
            # there is a metadata table, which the holder may go on to compact.
            ends_with_commit = not state.config.metadata_partitions
            if time in state.timeline.commits and (is_free or ends_with_commit):
                record, is_free = LockRecord(reserved_time=record.reserved_time), True
            elif is_free and (record.until or time in state.timeline.pending):
                # Its instant may have come without its heartbeat, and would pass for Spark's.
                self._storage.touch(own_write_path(time))
        if is_free and self._take(record, tag, choose_time):
            return True
        # Where the store spaces swaps out, all writers have the same chance of the next one.
        if not (record.is_foreign or (self._storage.rewrite_seconds and ends_with_commit)):
            self._fairness.request_turn()
        return tag or ""

    def _take(self, found: LockRecord, tag: str | None, choose_time: TimeChooser | None) -> bool:
        """Swap in a record of ours for one that is free, and keep the intent that it may have."""
        reserved = max(found.reserved_time, self.reserved_time)  # Spark drops it from the file
        ours = LockRecord(
            self._owner, 0, found.intent, found.intent_file, reserved, decision=found.decision
        )
        if choose_time and not found.has_intent:
            time = choose_time(reserved)
            intent_file = intent_file_path(time) if self._storage.rewrite_seconds else ""
            ours = LockRecord(self._owner, 0, "", intent_file, time, commit_time=time)
        with self._swap_mutex:
            ours = replace(ours, until=self._new_deadline(), has_met_spark=self.has_met_spark)
            is_ours = self._swap(ours, tag)
        self._is_intent_file_unused = is_ours and bool(ours.commit_time and ours.intent_file)
        return is_ours

    def _recover_as_holder(self) -> None:
        """Recover any intent, and raise if the lock was lost, which must not pass for none."""
        self._recover_intent()
        if self._tag is None:
            raise LeaseLostError

    def _recover_intent(self) -> None:
        """Apply the intent that an earlier holder, or a failed call of ours, has left."""
        record = self._record
        if not record.has_intent or self._is_intent_file_unused:
            return
        if text := record.intent or self._seal_intent_file(record.intent_file):
            try:
                intent = CommitIntent.parse(text)
            except ValueError as error:
                raise _damaged_lock_file() from error
            # The decision comes first: if this intent is void, so must the other tables' be.
            decision = record.decision and Decision.from_reference(self._storage, record.decision)
            is_decided = not decision or decision.settle()
            if is_decided and intent.is_applicable(self._read_state().timeline):
                intent.apply(self._storage, self._check_lease)
        self._amend_record(intent="", intent_file="", decision="")
        if record.decision:  # its path must leave the file before the table can move
            self._renew()

    def _seal_intent_file(self, path: str) -> str:
        """Create an intent file empty, so that no intent can follow; or return the one it has."""
        self._storage.swap(path, b"", None)
        found = self._storage.load(path)
        return found.data.decode(errors="replace") if found else ""

    def _drop_unused_intent_file(self) -> None:
        if self._is_intent_file_unused:
            self._is_intent_file_unused = False
            self._amend_record(intent_file="")

    def _amend_record(self, **fields: Any) -> None:
        """Change our record in memory. The next swap stores the change."""
        with self._swap_mutex:
            self._record = replace(self._record, **fields)

    def _release_later(self) -> None:
        """Release the lock after the caller has its reply, unless we take it again before that."""
        delay = _RELEASE_DELAY_FACTOR * self._storage.rewrite_seconds
        self._release = run_later(delay, self._release_if_kept, "releasing the table's lock")

    def _release_if_kept(self) -> None:
        if self._record.until:
            self._update_record(until=0)

    def _check_lease(self) -> None:
        """After a long pause, find out whether the lock is still ours before acting on it."""
        if self._now_ms() >= self._record.until and not self._renew():
            raise LeaseLostError

    def _renew(self) -> bool:
        return self._update_record(self._new_deadline())

    def _release_spark_lock(self) -> None:
        if not self._is_held or self._record.decision:  # Spark would void a prepared intent
            return
        with log_failures("releasing the table's lock"):
            self._check_lease()  # or the file may be the next holder's by now
            self._spark_lock.release()

    def _remove_if_dropped(self) -> None:
        """Delete the lock file of a dropped table: MinIO lets our swap create it anew."""
        if not self._storage.is_local and read_properties(self._storage) is None and self._renew():
            self.abandon()
            self._storage.delete([LOCK_FILE])

    def _update_record(
        self, until: int, intent: str = "", reserve: str = "", decision: str = ""
    ) -> bool:
        """Replace our record; False if the lock was lost. An intent stays until it is applied."""
        with self._swap_mutex:
            old = self._record
            reserved = max(reserve, old.reserved_time)
            record = replace(old, until=until, reserved_time=reserved)
            if intent:
                record = replace(record, intent=intent, decision=decision)
            return self._tag is not None and self._swap(record, self._tag)

    def _swap(self, record: LockRecord, tag: str | None) -> bool:
        data = record.encode(self._runtime.clock(), self._runtime.new_uuid())
        # A power cut may undo a commit that was not acknowledged, but not a part of one.
        durable = bool(record.decision)
        self._tag = swap_and_confirm(self._storage, LOCK_FILE, data, tag, durable=durable)
        self._record = record if self._tag else LockRecord(reserved_time=self.reserved_time)
        return self._tag is not None

    def _new_deadline(self) -> int:
        return self._now_ms() + 1000 * LEASE_SECONDS

    def _now_ms(self) -> int:
        return epoch_ms(self._runtime.clock())


@dataclass(frozen=True)
class LockRecord:
    """The contents of the lock file.

    In its JSON, `reserved_time` is stored as "floor". "decision" holds the `intent`, or the path of
    the `intent_file` or of the `decision`, whose intent is then in "prepared". Release 0.1.0 takes
    a path for damage, and so never writes over a commit that it cannot see.
    """

    owner: str = ""
    until: int = 0
    """When the lease ends, in epoch milliseconds; 0 once it is released."""
    intent: str = ""
    """An encoded `CommitIntent`, which the next holder must apply if the owner did not."""
    intent_file: str = ""
    """In place of `intent`: the path of a file that has it, or that the owner may yet create."""
    reserved_time: str = ""
    """The last instant time that was given out. The timeline may not show it yet, or any more."""
    commit_time: str = ""
    """The commit for which the owner took the lock. Once that is complete, others need not wait."""
    has_met_spark: bool = False
    """Whether Spark has ever had the lock. Each holder passes this on to the next."""
    is_foreign: bool = False
    """Whether Hudi's own lock provider wrote it."""
    decision: str = ""
    """The path of the `Decision` on which `intent` depends, if other tables commit with it."""

    @property
    def has_intent(self) -> bool:
        return bool(self.intent or self.intent_file)

    @classmethod
    def parse(cls, data: bytes) -> LockRecord:
        if not data:
            return cls()
        try:
            fields = json.loads(data)
            if ours := fields.get(_OUR_FIELDS):
                intent, _, path = ours["decision"].partition(_PATH_PREFIX)
                prepared = ours.get("prepared")
                return cls(
                    fields["owner"],
                    int(ours["until"]),
                    prepared or intent,
                    intent_file="" if prepared else path,
                    decision=path if prepared else "",
                    reserved_time=ours["floor"],
                    commit_time=ours.get("commit", ""),
                    has_met_spark=bool(ours.get("spark")),
                )
            until = 0 if fields["expired"] else int(fields["validUntil"]) + _SPARK_CLOCK_DRIFT_MS
            return cls(fields["owner"], until, has_met_spark=True, is_foreign=True)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise _damaged_lock_file() from error

    def encode(self, now: datetime, nonce: str) -> bytes:
        """Encode it as JSON. The nonce gives each write a new tag, and lets its writer spot it."""
        path = self.intent_file or self.decision
        fields = {
            "expired": not self.until and not self.has_intent,
            "validUntil": epoch_ms(now) + _LEASE_FOR_SPARK_MS,
            "owner": self.owner,
            _OUR_FIELDS: {
                "until": self.until,
                "decision": _PATH_PREFIX + path if path else self.intent,
                "prepared": self.decision and self.intent,
                "floor": self.reserved_time,
                "commit": self.commit_time,
                "spark": self.has_met_spark,
                "nonce": nonce,
            },
        }
        return json.dumps(fields).encode()


def load_lock(storage: Storage) -> tuple[LockRecord, str | None]:
    """Read the lock file, and return its record and its tag. A missing one is free, with no tag."""
    found = storage.load(LOCK_FILE)
    return (LockRecord.parse(found.data), found.tag) if found else (LockRecord(), None)


def swap_and_confirm(
    storage: TableStorage, path: str, data: bytes, tag: str | None, *, durable: bool = False
) -> str | None:
    """Swap the file of a lease. Returns the new tag, or None if another write came first.

    A failure may be only a lost reply, and a refusal may be of a request that was sent twice, so
    the file is read back after both. `StorageError` means that the outcome is not known.
    """
    failure = StorageError(f"cannot write {path}: the store keeps refusing")
    for _ in range(_SWAP_ATTEMPTS):
        try:
            if new_tag := storage.swap(path, data, tag, durable=durable):
                return new_tag
        except StorageError as error:
            failure = error
        found = storage.load(path)
        if found and found.data == data:
            return found.tag
        if (found.tag if found else None) != tag:
            return None
    raise failure


@contextmanager
def _missing_folder_means_dropped() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise NotFoundError("the table was dropped") from None


def _damaged_lock_file() -> CorruptError:
    return CorruptError(f"{LOCK_FILE} is damaged; delete it when no writer runs")


class _SparkLock:
    """The file by which Spark locks a table on a disk.

    Only the holder of our own lock takes it, so a file that one of our servers left is stale.
    """

    def __init__(self, storage: Storage, owner: str) -> None:
        self._storage = storage
        self._content = _SPARK_LOCK_PREFIX + owner.encode()

    def try_acquire(self, _stale_tag: str | None) -> bool:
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


class _LockFairness:
    """Keeps a busy holder from starving other writers.

    Such a holder takes the lock again sooner than any waiter can see that it was free. So waiters
    touch a file, and a holder that has had a long turn looks at that file and leaves them a gap.
    Spark does not ask, so on an object store it is left a gap now and then.
    """

    def __init__(self, storage: TableStorage, runtime: Runtime) -> None:
        self._storage = storage
        self._runtime = runtime
        # The gap must have room for our release and for the waiter's swap.
        self._gap_ms = _GAP_MS + 2 * round(1000 * storage.rewrite_seconds)
        self._turn_ms = 2 * self._gap_ms
        self._turn_began_ms = self._released_ms = self._requested_ms = self._busy_since_ms = 0
        self._last_wanted: datetime | None = None
        self._is_wanted = False

    def yield_to_waiters(self, has_met_spark: bool) -> None:
        """Before taking the lock, pause if our turn has been long and another writer wants one."""
        now, storage = self._now_ms(), self._storage
        # Where a gap costs several seconds, Spark gets one only once it has been seen to lock.
        expects_spark = not storage.is_local and (has_met_spark or not storage.rewrite_seconds)
        if now - self._released_ms > self._gap_ms:
            self._turn_began_ms = self._busy_since_ms = now
        elif expects_spark and now - self._busy_since_ms > _TURN_BEFORE_SPARK_MS:
            self._runtime.sleep((self._gap_ms + _SPARK_POLL_MS) / 1000)
            self._turn_began_ms = self._busy_since_ms = self._now_ms()
        elif self._is_wanted:
            self._runtime.sleep(self._gap_ms / 1000)
            self._turn_began_ms = self._now_ms()
        self._is_wanted, self._requested_ms = False, self._now_ms()

    def request_turn(self) -> None:
        """Tell the server that holds the lock that we are waiting, at most once a turn."""
        if self._now_ms() - self._requested_ms > self._turn_ms:
            self._requested_ms = self._now_ms()
            run_soon(self._storage, partial(self._storage.touch, _WANTED_FILE), "asking for a turn")

    def note_release(self) -> None:
        self._released_ms = self._now_ms()
        if self._released_ms - self._turn_began_ms > self._turn_ms:
            self._turn_began_ms = self._released_ms
            run_soon(self._storage, self._look_for_waiters, "looking for waiting writers")

    def _look_for_waiters(self) -> None:
        wanted = self._storage.modified(_WANTED_FILE)
        self._is_wanted, self._last_wanted = wanted != self._last_wanted, wanted

    def _now_ms(self) -> int:
        return epoch_ms(self._runtime.clock())
