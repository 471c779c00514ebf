"""A restore as users call it: through the queue of writes, or as a dry run."""

from functools import partial

from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.commit.result import WriteResult
from hudi_flight_engine.services.restore import count_restore, plan_restore
from hudi_flight_engine.services.retry import with_retries
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.timeline.times import Moment
from hudi_flight_engine.write.coordinator import WriteCoordinator
from hudi_flight_engine.write.request import CommitOptions, WriteRequest
from hudi_flight_engine.write.target import WriteTarget


def restore(
    context: TableContext,
    writer: WriteCoordinator,
    as_of: Moment,
    dry_run: bool,
    options: CommitOptions,
) -> WriteResult:
    def count(snapshot: Snapshot) -> WriteResult:
        counts = count_restore(WriteTarget(context, snapshot, snapshot.schema), as_of)
        return WriteResult(None, None, *counts)

    call = WriteRequest.of(partial(plan_restore, as_of=as_of), options, "restore", as_of)
    return with_retries(context, count, may_hold_lock=False) if dry_run else writer.write(call)
