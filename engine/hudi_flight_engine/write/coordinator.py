"""A table's writes in one process: the queue, group commit and retries."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from hudi_flight_engine.commit.conflicts import ReadWriteSet
from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.commit.idempotency import (
    EarlierRequest,
    RequestLog,
    WriteResult,
    build_write_result,
    record_no_op_requests,
)
from hudi_flight_engine.commit.inflight import OutcomeUnknownError
from hudi_flight_engine.config.table_config import TableConfig
from hudi_flight_engine.errors import HudiError
from hudi_flight_engine.read.index_access import remember_metadata_view
from hudi_flight_engine.runtime.runtime import Runtime
from hudi_flight_engine.runtime.scheduler import log_failures
from hudi_flight_engine.runtime.threads import concurrent_map, concurrent_pair
from hudi_flight_engine.services.retry import with_retries
from hudi_flight_engine.services.scheduling import TableServiceScheduler
from hudi_flight_engine.storage.locations import Location, open_storage
from hudi_flight_engine.timeline.commit_metadata import RequestOutcome, RequestRecord
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.timeline.state import TableState
from hudi_flight_engine.write.committer import CommitInfo, commit_plan
from hudi_flight_engine.write.failed_writes import FailedWriteCleaner
from hudi_flight_engine.write.group_commit import plan_together
from hudi_flight_engine.write.plan import WritePlan, repeated_key_warnings
from hudi_flight_engine.write.request import WriteRequest, WriteRows
from hudi_flight_engine.write.target import WriteTarget

Answer = WriteResult | BaseException
Serve = Callable[[Sequence[WriteRequest]], Sequence[Answer]]
"""Answers the first call, and as many of those that follow as suits it."""

_LONGEST_WAIT_SECONDS = 0.05


class _Place:
    def __init__(self, call: WriteRequest) -> None:
        self.call = call
        self.answer: Answer | None = None
        self.woken = threading.Event()


class WriteQueue:
    def __init__(self, serve: Serve) -> None:
        self._serve = serve
        self._places: deque[_Place] = deque()
        self._lock = threading.Condition()
        self._num_expected = 0
        self._expected_until = 0.0

    def submit(self, call: WriteRequest) -> WriteResult:
        place = _Place(call)
        with self._lock:
            self._places.append(place)
            if len(self._places) == 1:
                place.woken.set()
            if len(self._places) >= self._num_expected:
                self._lock.notify()
        try:
            place.woken.wait()
            if place.answer is None:
                self._lead()
        finally:
            self._leave(place)
        if isinstance(place.answer, WriteResult):
            return place.answer
        raise place.answer or RuntimeError("a write was left unanswered")

    def _lead(self) -> None:
        with self._lock:
            patience = self._expected_until - time.monotonic()
            self._lock.wait_for(lambda: len(self._places) >= self._num_expected, patience)
            places = list(self._places)
        start = time.monotonic()
        answers = self._serve([place.call for place in places])
        with self._lock:
            self._expect_again(len(answers), start)
            for place, answer in zip(places, answers, strict=False):
                place.answer = answer
            for place in places[1 : len(answers)]:
                if place in self._places:
                    self._places.remove(place)
                place.woken.set()

    def _expect_again(self, num_answered: int, start: float) -> None:
        """Callers that shared a commit tend to come back at once.

        Without a short wait for them, they split into two groups that take turns.
        """
        now = time.monotonic()
        self._num_expected = len(self._places) if num_answered > 1 else 0
        self._expected_until = now + min(_LONGEST_WAIT_SECONDS, (now - start) / 2)

    def _leave(self, place: _Place) -> None:
        with self._lock:
            if place in self._places:
                self._places.remove(place)
                if self._places:
                    self._places[0].woken.set()


def warm_up(context: TableContext, state: TableState) -> None:
    """It only fills caches, so an error is left to the step that needs what failed."""
    with suppress(HudiError):
        snapshot = Snapshot(state)
        target = WriteTarget(context, snapshot, snapshot.schema)
        view, _ = concurrent_pair(
            context.storage, lambda: context.metadata.open_stored(state.config), target.sample
        )
        remember_metadata_view(target.reader, view)


@dataclass
class _Group:
    """The calls that an attempt tries to put into one commit, and how far it has come."""

    calls: Sequence[WriteRequest] = ()
    reached_commit: bool = False

    def before_commit(self) -> None:
        if check := self.calls[0].check:
            check()
        self.reached_commit = True

    def may_be_committed(self, error: BaseException) -> bool:
        """Our own errors say whether they came too late. Any other may have come at any point."""
        if isinstance(error, HudiError):
            return isinstance(error, OutcomeUnknownError)
        return self.reached_commit


class WriteCoordinator:
    def __init__(self, context: TableContext) -> None:
        self._context = context
        self.requests = RequestLog(context.storage)
        self.upkeep = FailedWriteCleaner(context, self.requests)
        self.maintainer = TableServiceScheduler(context, self.upkeep)
        self._config: TableConfig | None = None
        """As of the last commit."""
        self._queue = WriteQueue(self._serve)
        self._is_cold = not context.storage.is_local

    def write(self, call: WriteRequest) -> WriteResult:
        result = self._queue.submit(call)
        if result.requested_time and self._config:
            with log_failures("starting maintenance"):
                if warnings := self.maintainer.after_commit(self._config):
                    result = replace(result, warnings=(*result.warnings, *warnings))
        return result

    def _serve(self, calls: Sequence[WriteRequest]) -> Sequence[Answer]:
        """A call that gets no answer here runs again, so all that may be committed get one."""
        group = _Group()
        memory = self._context.runtime.memory
        try:
            with memory.reserve_once(
                memory.working_bytes + calls[0].bytes_to_plan(memory.step_bytes)
            ):
                attempt = partial(self._attempt, calls, group)
                return with_retries(self._context, attempt, self._prepare)
        except BaseException as error:
            is_interrupt = not isinstance(error, Exception)  # meant for the first caller's thread
            if group.may_be_committed(error):
                unknown = error if isinstance(error, HudiError) else OutcomeUnknownError(error)
                return [error if is_interrupt else unknown, *[unknown] * (len(group.calls) - 1)]
            if is_interrupt or len(group.calls) < 2:
                return [error]
        return self._serve(calls[:1])  # any one of them may be to blame

    def _prepare(self, state: TableState) -> TableState:
        if not self._is_cold:
            return self.upkeep.run(state)
        self._is_cold, context = False, self._context
        upkeep, warming = partial(self.upkeep.run, state), partial(warm_up, context, state)
        return concurrent_pair(context.storage, upkeep, warming)[0]

    def _attempt(
        self, calls: Sequence[WriteRequest], group: _Group, snapshot: Snapshot
    ) -> list[Answer]:
        context = self._context
        group.calls, group.reached_commit = (), False
        if earlier := self._committed(calls[0], snapshot) or self._changed_nothing(calls[0]):
            return [earlier.repeated_by(calls[0].fingerprint)]
        if calls[0].progress.is_repeat(snapshot.state.sequences):
            return [WriteResult(duplicate=True)]
        calls[0].progress.check(snapshot.state.sequences)
        fresh = list(self._while_fresh(calls, snapshot))
        fit = calls[0].fit(snapshot)
        target = WriteTarget(context, snapshot, fit.schema)
        if target.changes_schema and target.config.schema_strategy != "merge":
            calls[0].author.check_may_alter()
        together = None
        if not target.changes_schema:
            with suppress(HudiError):  # alone, each call shows whether the fault is its own
                together = plan_together(target, fresh)
        if together is None or self._any_changed_nothing(calls[1 : len(together[1])]):
            plan = calls[0].plan(target)
            warnings = target.warnings + repeated_key_warnings(plan.num_repeats)
            together = plan, [RequestOutcome(plan.counts, fit.dropped, warnings)]
        plan, outcomes = together
        group.calls = calls[: len(outcomes)]
        return self._commit(target, plan, group, outcomes)

    def _commit(
        self, target: WriteTarget, plan: WritePlan, group: _Group, outcomes: list[RequestOutcome]
    ) -> list[Answer]:
        calls = group.calls
        requests = {
            call.request_id: RequestRecord(call.fingerprint, outcome)
            for call, outcome in zip(calls, outcomes, strict=True)
            if call.request_id
        }
        sequences = {name: new for call in calls for name, new in call.progress.sequences.items()}
        authors = [call.author.name for call in calls]
        occasion = CommitInfo(calls[0].message, requests, group.before_commit, sequences, authors)
        commit = commit_plan(target, plan, occasion)
        self._config = target.config
        if commit is None and requests:
            read_write_set = ReadWriteSet(
                partitions=plan.reads, requests=requests.keys(), sequences=sequences
            )
            record_no_op_requests(self._context, target.snapshot.state, read_write_set, requests)
        return [build_write_result(commit, outcome) for outcome in outcomes]

    def _while_fresh(
        self, calls: Sequence[WriteRequest], snapshot: Snapshot
    ) -> Iterator[WriteRequest]:
        """The first calls that are no repeats, and whose sequences hold when taken in turn."""
        stored = snapshot.state.sequences
        for call in calls:
            if self._committed(call, snapshot) or call.progress.is_repeat(stored):
                return
            try:
                call.progress.check(stored)
            except HudiError:
                return  # it fails alone, when its turn comes
            if moved := call.progress.sequences:
                stored = {**stored, **moved}
            yield call

    def _changed_nothing(self, call: WriteRequest) -> EarlierRequest | None:
        """Asked after the snapshot was taken, since a repeat may have overtaken this call."""
        return self.requests.changed_nothing(call.request_id) if call.request_id else None

    def _any_changed_nothing(self, calls: Sequence[WriteRequest]) -> bool:
        named = [call for call in calls if call.request_id]
        return any(concurrent_map(self._context.storage, self._changed_nothing, named))

    def _committed(self, call: WriteRequest, snapshot: Snapshot) -> EarlierRequest | None:
        if call.request_id is None:
            return None
        return self.requests.committed(
            call.request_id, snapshot.state, self._context.runtime.clock()
        )


def dry_run_write(location: Location, rows: WriteRows, runtime: Runtime) -> None:
    """Raises what planning the write would."""
    context = TableContext(open_storage(location, None), runtime)
    snapshot = Snapshot(context.current())
    with runtime.memory.reserve_once(WriteRequest(rows).bytes_to_plan(runtime.memory.step_bytes)):
        rows(WriteTarget(context, snapshot, rows.fit(snapshot).schema))
