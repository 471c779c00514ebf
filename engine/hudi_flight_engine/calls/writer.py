"""A table's writes in one process, from the queue to their results."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from hudi_flight_engine.calls.attempts import with_retries
from hudi_flight_engine.calls.call import Call
from hudi_flight_engine.calls.maintainer import Maintainer
from hudi_flight_engine.calls.queue import Answer, WriteQueue
from hudi_flight_engine.calls.sharing import plan_together
from hudi_flight_engine.calls.upkeep import Upkeep
from hudi_flight_engine.calls.warming import warm_up
from hudi_flight_engine.commit.conflicts import Footprint
from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.commit.requests import RequestLog, note_no_change
from hudi_flight_engine.commit.result import WriteResult, result_of
from hudi_flight_engine.commit.transaction import OutcomeUnknownError
from hudi_flight_engine.config.table import TableConfig
from hudi_flight_engine.errors import HudiError
from hudi_flight_engine.storage.overlap import at_once, both
from hudi_flight_engine.timeline.commits import Outcome
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.timeline.state import TableState
from hudi_flight_engine.write.commit import Occasion, commit_plan
from hudi_flight_engine.write.edits import WritePlan
from hudi_flight_engine.write.target import Target


class Writer:
    def __init__(self, context: TableContext) -> None:
        self._context = context
        self.requests = RequestLog(context.storage)
        self.upkeep = Upkeep(context, self.requests)
        self.maintainer = Maintainer(context, self.upkeep)
        self._config: TableConfig | None = None
        """As of the last commit."""
        self._queue = WriteQueue(self._serve)
        self._is_cold = not context.storage.is_local

    def write(self, call: Call) -> WriteResult:
        result = self._queue.submit(call)
        if result.requested_time and self._config:
            self.maintainer.after_commit(self._config)
        return result

    def _serve(self, calls: Sequence[Call]) -> Sequence[Answer]:
        shared: list[Call] = []
        memory = self._context.runtime.memory
        try:
            with memory.reserved_once(memory.working + calls[0].bytes_to_plan(memory.step)):
                attempt = partial(self._attempt, calls, shared)
                return with_retries(self._context, attempt, self._prepare)
        except OutcomeUnknownError as error:
            return [error] * max(1, len(shared))
        except HudiError as error:
            if len(shared) < 2:
                return [error]
        return self._serve(calls[:1])  # any one of them may be to blame

    def _prepare(self, state: TableState) -> TableState:
        if not self._is_cold:
            return self.upkeep.run(state)
        self._is_cold, context = False, self._context
        upkeep, warming = partial(self.upkeep.run, state), partial(warm_up, context, state)
        return both(context.storage, upkeep, warming)[0]

    def _attempt(
        self, calls: Sequence[Call], shared: list[Call], snapshot: Snapshot
    ) -> list[Answer]:
        """Leaves in `shared` the calls that it tried to commit."""
        context = self._context
        shared.clear()
        if earlier := self._earlier_result(calls[0], snapshot):
            return [earlier]
        if calls[0].progress.is_repeat(snapshot.state.sequences) or self._changed_nothing(calls[0]):
            return [WriteResult(duplicate=True)]
        calls[0].progress.check(snapshot.state.sequences)
        fresh = list(self._while_fresh(calls, snapshot))
        fit = calls[0].fit(snapshot)
        target = Target(context, snapshot, fit.schema)
        if target.changes_schema and target.config.schema_strategy != "merge":
            calls[0].author.check_may_alter()
        together = None
        if not target.changes_schema:
            with suppress(HudiError):  # alone, each call shows whether the fault is its own
                together = plan_together(target, fresh)
        if together is None or self._any_changed_nothing(calls[1 : len(together[1])]):
            plan = calls[0].plan(target)
            together = plan, [Outcome(plan.counts, fit.dropped, target.warnings)]
        plan, outcomes = together
        shared += calls[: len(outcomes)]
        return self._commit(target, plan, shared, outcomes)

    def _commit(
        self, target: Target, plan: WritePlan, calls: list[Call], outcomes: list[Outcome]
    ) -> list[Answer]:
        pairs = zip(calls, outcomes, strict=True)
        requests = {call.request_id: outcome for call, outcome in pairs if call.request_id}
        sequences = {name: new for call in calls for name, new in call.progress.sequences.items()}
        authors = [call.author for call in calls]
        occasion = Occasion(calls[0].message, requests, sequences=sequences, authors=authors)
        if check := calls[0].check:
            occasion = replace(occasion, check=check)
        commit = commit_plan(target, plan, occasion)
        self._config = target.config
        if commit is None and requests:
            footprint = Footprint(
                partitions=plan.reads, requests=requests.keys(), sequences=sequences
            )
            note_no_change(self._context, target.snapshot.state, footprint)
        return [result_of(commit, outcome) for outcome in outcomes]

    def _while_fresh(self, calls: Sequence[Call], snapshot: Snapshot) -> Iterator[Call]:
        """The first calls that are no repeats, and whose sequences hold when taken in turn."""
        stored = snapshot.state.sequences
        for call in calls:
            if self._earlier_result(call, snapshot) or call.progress.is_repeat(stored):
                return
            try:
                call.progress.check(stored)
            except HudiError:
                return  # it fails alone, when its turn comes
            if moved := call.progress.sequences:
                stored = {**stored, **moved}
            yield call

    def _changed_nothing(self, call: Call) -> bool:
        """Asked after the snapshot was taken, since a repeat may have overtaken this call."""
        return call.request_id is not None and self.requests.changed_nothing(call.request_id)

    def _any_changed_nothing(self, calls: Sequence[Call]) -> bool:
        named = [call for call in calls if call.request_id]
        return any(at_once(self._context.storage, self._changed_nothing, named))

    def _earlier_result(self, call: Call, snapshot: Snapshot) -> WriteResult | None:
        if call.request_id is None:
            return None
        return self.requests.committed(
            call.request_id, snapshot.state, self._context.runtime.clock()
        )
