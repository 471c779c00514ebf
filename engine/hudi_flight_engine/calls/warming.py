"""Fetching together what a server's first write to a table would fetch in turn."""

from contextlib import suppress

from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.errors import HudiError
from hudi_flight_engine.read.index_access import remember_metadata_view
from hudi_flight_engine.storage.overlap import both
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.timeline.state import TableState
from hudi_flight_engine.write.target import Target


def warm_up(context: TableContext, state: TableState) -> None:
    """It only fills caches, so an error is left to the step that needs what failed."""
    with suppress(HudiError):
        snapshot = Snapshot(state)
        target = Target(context, snapshot, snapshot.schema)
        view, _ = both(
            context.storage, lambda: context.metadata.open_stored(state.config), target.sample
        )
        remember_metadata_view(target.reader, view)
