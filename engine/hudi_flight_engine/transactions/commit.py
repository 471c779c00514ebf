"""Committing a transaction's workspaces to their tables, with retries.

Each attempt plans the net changes on the latest snapshots. A commit of another writer during the
attempt only makes it plan again, and from then on it holds the locks, so it cannot starve. The
commit records a request id of the transaction's, which makes it safe to repeat.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import count

from hudi_flight_engine.commit.decision import Decision
from hudi_flight_engine.errors import CorruptError
from hudi_flight_engine.runtime.threads import log_failures
from hudi_flight_engine.storage.base import TableStorage
from hudi_flight_engine.table import TableWriters
from hudi_flight_engine.timeline.commit_metadata import RequestOutcome, RequestRecord
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.timeline.state import TableState
from hudi_flight_engine.transactions.log import TransactionAbortedError
from hudi_flight_engine.transactions.net_changes import NetChanges
from hudi_flight_engine.transactions.workspace import Workspace
from hudi_flight_engine.write.committer import (
    CommitInfo,
    CompactionPendingError,
    TablePlan,
    commit_plan,
    commit_plans,
    is_no_op,
)
from hudi_flight_engine.write.compactor import finish_pending_compactions
from hudi_flight_engine.write.partitioner import assign_new_rows
from hudi_flight_engine.write.plan import WriteTarget
from hudi_flight_engine.write.recovery import (
    POSSIBLE_CONFLICTS,
    count_conflict,
    explain_conflict,
    load_writable_state,
)


def commit_workspaces(
    workspaces: Sequence[Workspace], request_id: str, user: str | None, warehouse: TableStorage
) -> None:
    """Commit workspaces, which come sorted by name: all of them or none."""
    memory = workspaces[0].context.runtime.memory
    with ExitStack() as cleanup:
        for one in workspaces:
            cleanup.enter_context(one.writers.queue.between_writes())
        # Waiting for more memory later, while other writers wait for us, could deadlock.
        cleanup.enter_context(memory.reserve_once(memory.working_bytes + 4 * memory.step_bytes))
        cleanup.enter_context(memory.under_reservation())
        changes = [NetChanges(one, cleanup) for one in workspaces]

        conflict: Exception | None = None
        for attempt in count(1):
            states: list[TableState] = []
            try:
                with ExitStack() as locks:
                    states = _begin_attempt(workspaces, conflict, locks)
                    _plan_and_commit(changes, states, request_id, user, warehouse)
                break
            except POSSIBLE_CONFLICTS as error:
                conflict = _explain(workspaces, states, error)
                count_conflict(conflict, attempt)

    for one, state in zip(workspaces, states, strict=True):
        with log_failures("starting maintenance"):
            one.writers.scheduler.after_commit(state.config)


def is_committed(tables: dict[str, TableWriters], request_id: str) -> bool:
    """Find out whether an earlier call has committed, and finish it if it was cut short."""
    times: dict[str, str] = {}
    for name, writers in tables.items():
        with writers.context.lock.held(verify_on_exit=True):  # which applies or voids its intent
            state = writers.context.current()
        earlier = writers.coordinator.requests.committed(request_id, state)
        if earlier and (commit := state.history.find_commit(earlier.result.requested_time or "")):
            times |= {name: commit.requested, **state.history.commit(commit).linked_commits}
    for name in sorted(times.keys() & tables.keys()):
        writers = tables[name]
        with writers.context.lock.held(verify_on_exit=True):  # the decision may be newer
            if not writers.context.current().history.find_commit(times[name]):
                raise CorruptError(
                    f'the transaction was committed, but its commit {times[name]} of "{name}" was '
                    "rolled back by a writer that takes no lock"
                )
    return bool(times)


def _begin_attempt(
    workspaces: Sequence[Workspace], conflict: Exception | None, locks: ExitStack
) -> list[TableState]:
    """Return each table's latest state. After a conflict, take the locks first."""
    if conflict is None:
        for one in workspaces:
            one.context.storage.check_safe_to_write()
        return [one.writers.cleaner.run(load_writable_state(one.context)) for one in workspaces]
    if isinstance(conflict, CompactionPendingError):
        for one in workspaces:
            finish_pending_compactions(one.context)
    for one in workspaces:
        locks.enter_context(one.context.lock.held())
    return [load_writable_state(one.context) for one in workspaces]


def _plan_and_commit(
    changes: Sequence[NetChanges],
    states: Sequence[TableState],
    request_id: str,
    user: str | None,
    warehouse: TableStorage,
) -> None:
    planned = (_plan_table(*one, request_id, user) for one in zip(changes, states, strict=True))
    parts = [part for part in planned if not is_no_op(part.target, part.plan, part.info)]
    if len(parts) > 1:
        commit_plans(parts, Decision.new(warehouse, parts[0].target.runtime.new_uuid()))
    elif parts:
        commit_plan(parts[0].target, parts[0].plan, parts[0].info, parts[0].check)


def _plan_table(
    changes: NetChanges, state: TableState, request_id: str, user: str | None
) -> TablePlan:
    """Validate one workspace against its table's latest state, and plan its commit."""
    workspace = changes.workspace
    workspace.check_open()
    workspace.check_writable(state)
    commits = workspace.record.commits.values()
    requests = {
        id: RequestRecord(commit.fingerprint(id), outcome)
        for commit in commits
        for id, outcome in commit.requests.items()
    }
    if any(
        workspace.writers.coordinator.requests.committed(id, state)
        for id in [request_id, *requests]
    ):
        raise TransactionAbortedError("another call has committed one of its request ids")
    before, after = workspace.base_sequences, workspace.state.sequences
    sequences = {writer: new for writer, new in after.items() if new != before.get(writer)}
    for writer in sequences:
        if state.sequences.get(writer) != before.get(writer):
            raise TransactionAbortedError(f'another call has moved the sequence of "{writer}"')

    target = WriteTarget(workspace.context, Snapshot(state), changes.snapshot.schema)
    plan = assign_new_rows(target, changes.plan(target))
    requests[request_id] = RequestRecord("", RequestOutcome(plan.counts))
    message = "; ".join(dict.fromkeys(filter(None, (commit.message for commit in commits))))
    info = CommitInfo(message or None, requests, sequences, [user])
    return TablePlan(workspace.name, target, plan, info, workspace.check_open)


def _explain(
    workspaces: Sequence[Workspace], states: Sequence[TableState], error: Exception
) -> Exception:
    """Return the conflict behind an error in any of the tables, or raise the error."""
    for number, one in enumerate(workspaces):
        if conflict := explain_conflict(one.context, states[number] if states else None, error):
            return conflict
    raise error
