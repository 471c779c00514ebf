"""The coordinator of a table's writes in one process: their queue, group commit and retries.

Writes to a table take turns, so that they do not conflict with each other. There is no writer
thread. The caller at the head of the queue does its own write, and takes the small writes behind
it into the same commit. Writers in other processes are met only as conflicts, which are retried.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from math import inf
from typing import Protocol

from hudi_flight_engine.commit.conflicts import (
    ReadWriteSet,
    RetryableConflictError,
    check_conflicts,
)
from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.commit.idempotency import IdempotencyLog, WriteResult
from hudi_flight_engine.commit.inflight import OutcomeUnknownError
from hudi_flight_engine.config.table_config import TableConfig
from hudi_flight_engine.errors import ConflictError, HudiError
from hudi_flight_engine.read.index_access import remember_metadata_view
from hudi_flight_engine.runtime.runtime import Runtime
from hudi_flight_engine.runtime.threads import concurrent_map, concurrent_pair, log_failures
from hudi_flight_engine.storage.locations import Location, open_storage
from hudi_flight_engine.timeline.commit_metadata import RowCounts
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.timeline.state import TableState
from hudi_flight_engine.write.append_spool import AppendSpool
from hudi_flight_engine.write.committer import commit_plan
from hudi_flight_engine.write.group_commit import MAX_GROUP_REQUESTS, CommitGroup
from hudi_flight_engine.write.overwrite import plan_overwrite
from hudi_flight_engine.write.plan import WritePlan, WriteTarget, combine_plans
from hudi_flight_engine.write.precombine import precombine
from hudi_flight_engine.write.recovery import POSSIBLE_CONFLICTS, Attempts, FailedWriteCleaner
from hudi_flight_engine.write.request import (
    Author,
    DeleteByFilter,
    DeleteByKey,
    MergeInto,
    NoRows,
    ServiceChange,
    StaticOverwrite,
    TableChange,
    UpdateByFilter,
    WriteRequest,
    WriteRows,
    reconcile_schema,
)
from hudi_flight_engine.write.row_level import plan_delete_where, plan_merge_into, plan_update
from hudi_flight_engine.write.upsert import plan_append, plan_insert, plan_upsert, upsert

_CANCELLATION_POLL_SECONDS = 0.05
_MAX_GROUP_WAIT_SECONDS = 0.05
_MAX_SERVICE_WAIT_SECONDS = 5.0

Answer = WriteResult | BaseException


class CommitListener(Protocol):
    """What the coordinator needs of the `TableServiceScheduler`, which lies a layer above."""

    def after_commit(self, config: TableConfig) -> tuple[str, ...]:
        """Start what the commit has made due, and return warnings for the write's result."""


class TransactionConflictError(ConflictError):
    """The rows that a transaction read have changed. It must begin again, on a new snapshot."""


class WriteCoordinator:
    """Commits the write requests of one table. Any number of threads may call `write`."""

    def __init__(
        self,
        context: TableContext,
        queue: WriteQueue,
        requests: IdempotencyLog,
        cleaner: FailedWriteCleaner,
        listener: CommitListener,
    ) -> None:
        self.requests = requests
        self._context = context
        self._cleaner = cleaner
        self._listener = listener
        self._queue = queue
        self._last_config: TableConfig | None = None
        self._is_cold = not context.storage.is_local
        """Whether the first write to an object store, which fills the caches, is yet to come."""

    def write(self, request: WriteRequest, turn: Turn | None = None) -> WriteResult:
        """Wait in the queue, commit a request, and return its result.

        A `turn` from `take_exclusive_turn` is at the head already, and ends here.
        """
        turn = turn or Turn(request.author)
        turn.request = request
        try:
            if not turn.is_exclusive:
                self._queue.wait(turn)
            if turn.answer is None:  # or an earlier caller has committed this request with its own
                self._lead(turn, request)
        finally:
            self.end_turn(turn)
        if not isinstance(turn.answer, WriteResult):
            raise turn.answer or RuntimeError("a write was left unanswered")
        return self._notify_listener(turn.answer)

    def take_exclusive_turn(self, author: Author, needed_bytes: int) -> Turn:
        """Wait until no other writer can commit, for a transaction that must not conflict again.

        The turn holds the head of the queue, the table's lock, and memory for the write and for
        `needed_bytes` of this thread's reads. Waiting for memory later could deadlock.
        """
        memory, turn = self._context.runtime.memory, Turn(author, is_exclusive=True)
        size = memory.working_bytes + max(4 * memory.step_bytes, needed_bytes)
        try:
            turn.memory.enter_context(memory.admit_statement(size, author.check_cancelled))
            self._queue.wait(turn)
            turn.memory.enter_context(memory.reserve_once(size))
            turn.memory.enter_context(memory.under_reservation())
            self._context.storage.check_safe_to_write()
            with ExitStack() as holding:
                holding.enter_context(self._context.lock.held())
                # If the table was dropped, the lock must see that error to remove its own file.
                self._context.current()
                turn.table_lock = holding.pop_all()
        except BaseException:
            self.end_turn(turn)
            raise
        return turn

    def end_turn(self, turn: Turn) -> None:
        """Release all that a turn holds, and let the next write go. It may be called twice."""
        try:
            with turn.memory:
                turn.table_lock.close()
        finally:
            self._queue.leave(turn)

    def find_earlier_result(self, request: WriteRequest, snapshot: Snapshot) -> WriteResult | None:
        """Return the result for a request that repeats an earlier one, by id or by sequence."""
        request_id = request.request_id
        if request_id is not None and (earlier := self.requests.find(request_id, snapshot.state)):
            return earlier.repeated_by(request.fingerprint)
        if request.sequence_update.is_repeat(snapshot.state.sequences):
            return WriteResult(duplicate=True)
        return None

    def _lead(self, turn: Turn, request: WriteRequest) -> None:
        """Commit the request at the head of the queue, and answer all that shared its commit."""
        self._queue.wait_for_returning_writers()
        started = time.monotonic()
        # If a shared commit fails, any of its requests may be to blame, so the leader tries alone.
        for may_share in (not turn.is_exclusive, False):
            answers: Sequence[Answer]
            try:
                answers = self._commit_with_retries(turn, request, may_share)
            except BaseException as error:
                answers = _answers_after_failure(turn.group, error)
            if answers:
                self._queue.answer(turn, answers, started)
                return

    def _commit_with_retries(
        self, turn: Turn, request: WriteRequest, may_share: bool
    ) -> list[WriteResult]:
        context, memory = self._context, self._context.runtime.memory
        attempts = Attempts(context, is_one_commit=True)
        prefetch = partial(self.requests.prefetch, request.request_id)
        with memory.reserve_once(memory.working_bytes + request.planning_bytes(memory.step_bytes)):
            while True:
                turn.group = None
                try:
                    # An exclusive turn's lock ends with the first attempt: a retry may have to
                    # wait for a compaction, which needs the lock.
                    with turn.table_lock, attempts.begin(prefetch) as snapshot:
                        if attempts.is_first and not turn.is_exclusive:
                            snapshot = self._clean_up_and_warm(snapshot)
                        if earlier := self.find_earlier_result(request, snapshot):
                            return [earlier]
                        _check_preconditions(request, snapshot)
                        turn.group = group = self._form_group(turn, request, snapshot, may_share)
                        self._last_config = snapshot.config
                        if change := _as_upsert(request.change):
                            return upsert(context, snapshot, change, group)
                        return _plan_and_commit(context, snapshot, group)
                except POSSIBLE_CONFLICTS as error:
                    attempts.note_failure(error)

    def _form_group(
        self, turn: Turn, request: WriteRequest, snapshot: Snapshot, may_share: bool
    ) -> CommitGroup:
        """Choose the requests that share this attempt. They cannot be cancelled meanwhile."""
        group = CommitGroup(self._context, request)
        waiting = self._queue.claim_followers(turn, MAX_GROUP_REQUESTS - 1 if may_share else 0)
        if waiting:
            group.admit(snapshot, list(self._take_while_new(request, waiting, snapshot)))
            # Asked after the snapshot was taken, since a repeat may have overtaken a request.
            ids = [one.request_id for one in group.requests[1:] if one.request_id]
            changed_nothing = partial(self.requests.changed_nothing, state=snapshot.state)
            if any(concurrent_map(self._context.storage, changed_nothing, ids)):
                group = CommitGroup(self._context, request)
            self._queue.release_followers(turn, keep=len(group.requests) - 1)
        return group

    def _take_while_new(
        self, leader: WriteRequest, waiting: Sequence[WriteRequest], snapshot: Snapshot
    ) -> Iterator[WriteRequest]:
        """Yield the waiting requests, up to the first that is a repeat or has a wrong sequence."""
        state = snapshot.state
        sequences = {**state.sequences, **leader.sequence_update.new_sequences}
        for request in waiting:
            if request.request_id and self.requests.committed(request.request_id, state):
                return
            if request.sequence_update.is_repeat(sequences):
                return
            try:
                request.sequence_update.check(sequences)
            except HudiError:
                return  # it fails alone, when its turn comes
            sequences.update(request.sequence_update.new_sequences)
            yield request

    def _clean_up_and_warm(self, snapshot: Snapshot) -> Snapshot:
        """Roll back failed writes. A first write to an object store fills the caches meanwhile."""
        context, clean_up = self._context, partial(self._cleaner.run, snapshot.state)
        if self._is_cold:
            self._is_cold = False
            warm = partial(_warm_caches, context, snapshot.state)
            state, _ = concurrent_pair(context.storage, clean_up, warm)
        else:
            state = clean_up()
        return snapshot if state is snapshot.state else Snapshot(state)

    def _notify_listener(self, result: WriteResult) -> WriteResult:
        if result.requested_time and self._last_config:
            with log_failures("starting maintenance"):
                if warnings := self._listener.after_commit(self._last_config):
                    return replace(result, warnings=(*result.warnings, *warnings))
        return result


def dry_run_write(location: Location, rows: WriteRows, runtime: Runtime) -> None:
    """Raise whatever planning these rows for the table would raise, and write nothing."""
    context, request = TableContext(open_storage(location, None), runtime), WriteRequest(rows)
    with runtime.memory.reserve_once(request.planning_bytes(runtime.memory.step_bytes)):
        target = reconcile_schema(context, Snapshot(context.current()), request)
        is_checked = isinstance(rows.data, AppendSpool) and rows.data.plan(target)
        if not is_checked:
            plan_change(target, rows)


def _check_preconditions(request: WriteRequest, snapshot: Snapshot) -> None:
    """Raise if the table has moved on from the sequences or rows that the request depends on."""
    request.sequence_update.check(snapshot.state.sequences)
    if request.read_snapshot is not None:
        try:
            # Table services are no conflict here. They keep every row's identity and values, and
            # the write is planned on the files as they are now.
            read_set = ReadWriteSet(partitions=None)
            check_conflicts(request.read_snapshot.state, snapshot.state, read_set)
        except RetryableConflictError as conflict:
            raise TransactionConflictError(str(conflict)) from None


def _as_upsert(change: TableChange) -> WriteRows | DeleteByKey | None:
    """Return the change if `upsert` carries it out."""
    if isinstance(change, WriteRows):
        return change if change.operation in ("upsert", "delete") else None
    return change if isinstance(change, DeleteByKey) else None


def _plan_and_commit(
    context: TableContext, snapshot: Snapshot, group: CommitGroup
) -> list[WriteResult]:
    """Make one attempt at any write but an upsert. Among these, only appends share commits."""
    target = reconcile_schema(context, snapshot, group.leader)
    if group.batches:
        plan = plan_insert(target, *group.batches)
    else:
        plan = plan_change(target, group.leader.change)
    info = group.describe_commit(target, plan)
    return group.results(commit_plan(target, plan, info, group.before_commit))


def plan_change(target: WriteTarget, change: TableChange) -> WritePlan:
    """Plan one change by itself."""
    match change:
        case WriteRows(operation="append"):
            return plan_append(target, change)
        case WriteRows(operation="overwrite" | "overwrite_table") | StaticOverwrite():
            return plan_overwrite(target, change)
        case WriteRows() | DeleteByKey():  # for a dry run or a workspace; commits use `upsert`
            columns = change.partial_columns(target) if isinstance(change, WriteRows) else None
            plans = (plan_upsert(target, batch, columns) for batch in precombine(target, change))
            return combine_plans("UPSERT", plans, target.runtime)
        case MergeInto():
            return plan_merge_into(target, change.data)
        case DeleteByFilter():
            return plan_delete_where(target, change.filter)
        case UpdateByFilter():
            return plan_update(target, change.values, change.filter)
        case ServiceChange():
            return change.plan(target)
        case NoRows():
            return WritePlan("INSERT", (), RowCounts())


def _answers_after_failure(group: CommitGroup | None, error: BaseException) -> list[Answer]:
    """Decide who is told of an error. With no answers, the leader tries again alone.

    A request that gets no answer runs again, so every one that may be committed must get one.
    """
    if group is None:
        return [error]
    is_interrupt = not isinstance(error, Exception)  # meant for the leader's thread only
    # Our own errors say whether they came too late. Any other may have come at any point.
    is_ours = isinstance(error, HudiError)
    if isinstance(error, OutcomeUnknownError) or (group.has_reached_commit and not is_ours):
        unknown = error if is_ours else OutcomeUnknownError(error)
        return [error if is_interrupt else unknown, *[unknown] * (len(group.requests) - 1)]
    if is_interrupt or len(group.requests) == 1:
        return [error]
    return []  # any one of the requests may be to blame


def _warm_caches(context: TableContext, state: TableState) -> None:
    """Fetch concurrently what a first write would fetch one by one. Errors are ignored."""
    with suppress(HudiError):
        snapshot = Snapshot(state)
        target = WriteTarget(context, snapshot)
        view, _ = concurrent_pair(
            context.storage, lambda: context.metadata.open_stored(state.config), target.sample
        )
        remember_metadata_view(target.reader, view)


# The queue


class Turn:
    """One caller's place in a table's write queue."""

    def __init__(self, author: Author, *, is_exclusive: bool = False) -> None:
        self.author = author
        self.is_exclusive = is_exclusive
        self.request: WriteRequest | None = None
        """None while an exclusive transaction has yet to say what it writes."""
        self.answer: Answer | None = None
        self.woken = threading.Event()
        """Set when it has reached the head of the queue, or has its answer."""
        self.is_claimed = False
        """Whether the caller at the head may be committing its request."""

        # The rest is used only at the head of the queue.
        self.followers: list[Turn] = []
        self.group: CommitGroup | None = None
        self.memory = ExitStack()
        self.table_lock = ExitStack()


class WriteQueue:
    """The callers that want to write, in the order in which they came."""

    def __init__(self) -> None:
        self._turns: deque[Turn] = deque()
        self._lock = threading.Condition()
        self._num_expected = 0
        self._expected_until = 0.0

    @contextmanager
    def between_writes(self) -> Iterator[None]:
        """Run a table service's block after the queued writes, so that it makes none start over.

        That only saves work, and a write may be long or be waiting for the service itself. So
        after a few seconds the block runs in any case.
        """
        turn = Turn(Author())
        try:
            self.wait(turn, until=time.monotonic() + _MAX_SERVICE_WAIT_SECONDS)
            yield
        finally:
            self.leave(turn)

    def wait(self, turn: Turn, until: float = inf) -> None:
        """Join the queue, and wait for the head or an answer. Raises if the author cancels."""
        with self._lock:
            self._turns.append(turn)
            if len(self._turns) >= self._num_expected:
                self._lock.notify()
            if len(self._turns) == 1:
                return
        while not turn.woken.wait(_CANCELLATION_POLL_SECONDS) and time.monotonic() < until:
            self._leave_if_cancelled(turn)
        self._leave_if_cancelled(turn)

    def leave(self, turn: Turn) -> None:
        with self._lock:
            self.release_followers(turn)
            if turn in self._turns:
                self._turns.remove(turn)
                if self._turns:
                    self._turns[0].woken.set()

    def wait_for_returning_writers(self) -> None:
        """Wait briefly for the callers that shared the last commit, who tend to come back at once.

        Without that, they split into two groups that take turns.
        """
        with self._lock:
            timeout = self._expected_until - time.monotonic()
            self._lock.wait_for(lambda: len(self._turns) >= self._num_expected, timeout)

    def claim_followers(self, head: Turn, limit: int) -> list[WriteRequest]:
        """Return the next requests in the queue, which cannot be cancelled until released."""
        with self._lock:
            self.release_followers(head)
            requests = []
            for turn in islice(self._turns, 1, 1 + limit):
                if turn.request is None or _is_cancelled(turn.author):
                    break
                turn.is_claimed = True
                head.followers.append(turn)
                requests.append(turn.request)
            return requests

    def release_followers(self, head: Turn, keep: int = 0) -> None:
        with self._lock:
            for turn in head.followers[keep:]:
                turn.is_claimed = False
            del head.followers[keep:]

    def answer(self, head: Turn, answers: Sequence[Answer], started: float) -> None:
        """Give the head and its first followers their answers, and wake those."""
        with self._lock:
            now = time.monotonic()
            self._num_expected = len(self._turns) if len(answers) > 1 else 0
            self._expected_until = now + min(_MAX_GROUP_WAIT_SECONDS, (now - started) / 2)
            head.answer = answers[0]
            for turn, answer in zip(head.followers, answers[1:], strict=False):
                turn.answer = answer
                if turn in self._turns:
                    self._turns.remove(turn)
                turn.woken.set()

    def _leave_if_cancelled(self, turn: Turn) -> None:
        with self._lock:  # so that no leader claims it between the check and its leaving
            if turn.answer is None and not turn.is_claimed:
                try:
                    turn.author.check_cancelled()
                except BaseException:
                    self.leave(turn)
                    raise


def _is_cancelled(author: Author) -> bool:
    try:
        author.check_cancelled()
    except HudiError:
        return True
    return False
