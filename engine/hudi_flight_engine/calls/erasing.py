"""An erasure from start to end. After a failure at any point, running it again finishes it."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial

from hudi_flight_engine.calls.indexing import purge_indexes
from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.commit.recovery import roll_back_dead_writes
from hudi_flight_engine.commit.result import WriteResult
from hudi_flight_engine.errors import InvalidRequestError, NotFoundError
from hudi_flight_engine.services.erase.plan import Erasure
from hudi_flight_engine.services.erase.search import UNREADABLE, Search
from hudi_flight_engine.services.erase.stored import as_stored, stored_files
from hudi_flight_engine.services.retry import run_service, with_retries
from hudi_flight_engine.timeline.files import list_folders
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.write.coordinator import WriteCoordinator
from hudi_flight_engine.write.fingerprint import compute_fingerprint
from hudi_flight_engine.write.plan import WritePlan
from hudi_flight_engine.write.request import RequestOptions, WriteRequest
from hudi_flight_engine.write.staged_files import StagedFiles
from hudi_flight_engine.write.target import WriteTarget


@dataclass(frozen=True)
class EraseResult(WriteResult):
    """`warnings` say what was out of reach."""

    num_files: int = 0
    """Those that held a version of the rows, staged parts included."""
    earliest_retained: str | None = None
    """The earliest time that can still be read; None if no history has expired."""


def erase(
    context: TableContext,
    writer: WriteCoordinator,
    search: Search,
    options: RequestOptions,
    arguments: object,
) -> EraseResult:
    """`arguments` are the filter or the keys, as they were given."""
    attempts: list[Erasure] = []

    def plan(target: WriteTarget) -> WritePlan:
        attempts.append(Erasure.prepare(target, search))
        return attempts[-1].plan()

    call = WriteRequest(plan, **options, fingerprint=compute_fingerprint("erase", arguments))
    with context.clustering, ExitStack() as afterwards:
        afterwards.callback(context.runtime.memory.evict_owner, context.current().incarnation)
        run_service(context, partial(_search_ahead, search))
        written = writer.write(call)
        # The write may have loaded the table anew.
        afterwards.callback(context.runtime.memory.evict_owner, context.current().incarnation)
        erasure = _prepare(context, search) if written.duplicate else attempts[-1]
        # First, since the data files are what tells the rows' keys to a second run.
        parts = _staged_holders(erasure)
        for transaction, part in parts:
            StagedFiles(context.storage).remove_part(transaction, part)
        run_service(context, partial(erasure.remove_files, commit=written.requested_time))
        purge_indexes(context)
    return _result(written, erasure, parts)


def rehearse_erasure(context: TableContext, search: Search) -> EraseResult:
    erasure = _prepare(context, search, dry_run=True)
    counts = erasure.plan().counts
    return _result(WriteResult(None, None, *counts), erasure, _staged_holders(erasure))


def _search_ahead(search: Search, context: TableContext) -> None:
    """Most of the reading is done here, where no write waits for it."""
    roll_back_dead_writes(context, context.current())
    target = _target(context, Snapshot(context.current()))
    memory = context.runtime.memory
    with memory.reserve_once(memory.working_bytes):
        search.run(target, stored_files(list_folders(context.storage)))


def _prepare(context: TableContext, search: Search, *, dry_run: bool = False) -> Erasure:
    def attempt(snapshot: Snapshot) -> Erasure:
        return Erasure.prepare(_target(context, snapshot), search, dry_run=dry_run)

    return with_retries(context, attempt, may_hold_lock=not dry_run)


def _target(context: TableContext, snapshot: Snapshot) -> WriteTarget:
    return WriteTarget(context, snapshot, snapshot.schema)


def _staged_holders(erasure: Erasure) -> list[tuple[str, str]]:
    context = erasure.target.context
    target = _target(context, Snapshot(context.current()))  # the plan's files may be cleaned by now
    files, now = StagedFiles(context.storage), target.snapshot.checkpoint

    def holds(transaction: str, part: str) -> bool:
        try:
            tables = (as_stored(target, rows, now) for rows in files.tables(transaction, part))
            return any(erasure.findings.occur_in(target, rows) for rows in tables)
        except NotFoundError:
            return False
        except (*UNREADABLE, InvalidRequestError):
            return True

    return [one for one in files.all_parts() if holds(*one)]


def _result(written: WriteResult, erasure: Erasure, parts: list[tuple[str, str]]) -> EraseResult:
    warnings = tuple(_warnings(erasure, sorted({transaction for transaction, _ in parts})))
    return EraseResult(
        **asdict(replace(written, warnings=(*warnings, *written.warnings))),
        num_files=len(erasure.findings.holders) + len(parts),
        earliest_retained=erasure.target.context.current().history.earliest_retained or None,
    )


def _warnings(erasure: Erasure, transactions: list[str]) -> Iterator[str]:
    target = erasure.target
    for name in transactions:
        yield f'the transaction "{name}" loses the parts that hold the rows'
    if erasure.committed:
        yield "all history before the erasure expires"
    if target.config.partition_by:
        yield "out of reach: the names of partition folders, which the timeline repeats"
    if not target.context.storage.is_local:
        yield "out of reach: old object versions and soft-deleted objects that the store keeps"
    yield "out of reach: backups, dropped tables in the trash, and other servers' caches"
