"""Finding out whether a table would take some rows, without writing them."""

from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.runtime.runtime import Runtime
from hudi_flight_engine.storage.locations import Location, open_storage
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.write.request import WriteRequest, WriteRows
from hudi_flight_engine.write.target import WriteTarget


def rehearse(location: Location, rows: WriteRows, runtime: Runtime) -> None:
    """Raises what planning the write would."""
    context = TableContext(open_storage(location, None), runtime)
    snapshot = Snapshot(context.current())
    with runtime.memory.reserve_once(WriteRequest(rows).bytes_to_plan(runtime.memory.step_bytes)):
        rows(WriteTarget(context, snapshot, rows.fit(snapshot).schema))
