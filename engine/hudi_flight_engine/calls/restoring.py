"""A restore as users call it: through the queue of writes, or as a dry run."""

from functools import partial

from hudi_flight_engine.calls.attempts import with_retries
from hudi_flight_engine.calls.call import Call, CommitOptions
from hudi_flight_engine.calls.writer import Writer
from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.commit.result import WriteResult
from hudi_flight_engine.services.restore import count_restore, plan_restore
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.timeline.times import Moment
from hudi_flight_engine.write.target import Target


def restore(
    context: TableContext, writer: Writer, as_of: Moment, dry_run: bool, options: CommitOptions
) -> WriteResult:
    def count(snapshot: Snapshot) -> WriteResult:
        counts = count_restore(Target(context, snapshot, snapshot.schema), as_of)
        return WriteResult(None, None, *counts)

    call = Call.of(partial(plan_restore, as_of=as_of), options, "restore", as_of)
    return with_retries(context, count, may_hold_lock=False) if dry_run else writer.write(call)
