"""Making the metadata table fit for a commit. It all belongs within a decision."""

import logging
from dataclasses import replace
from functools import partial

from hudi_flight_engine.commit.context import TableContext, timeline_clock
from hudi_flight_engine.config.table import TableConfig
from hudi_flight_engine.metadata.folder import ROOT
from hudi_flight_engine.metadata.indexes import Indexes
from hudi_flight_engine.metadata.keys import COLUMN_STATS
from hudi_flight_engine.metadata.partitions import listed_indexes
from hudi_flight_engine.runtime.threads import concurrent_pair
from hudi_flight_engine.schema.table_schema import TableSchema
from hudi_flight_engine.storage.base import join_path
from hudi_flight_engine.timeline.file_system_view import list_folders, list_without_orphans
from hudi_flight_engine.timeline.retention import obsolete_files
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.timeline.state import TableState

_log = logging.getLogger(__name__)


def with_stale_dropped(
    context: TableContext, state: TableState, schema: TableSchema | None = None
) -> tuple[TableState, Indexes]:
    """Also gives the indexes that are left. `schema` is for a commit that changes the table's."""
    indexes, storage = Indexes(), state.storage
    present: list[str] = []
    if listed_indexes(state.config):
        before = Snapshot(state).schema
        defined = partial(Indexes.of, storage, state.config, before, schema or before)
        indexes, present = concurrent_pair(storage, defined, partial(storage.names, ROOT))
        names = [name for name in indexes.names if name in present]
        if indexes.columns and COLUMN_STATS not in names:
            indexes = replace(indexes, columns={})
            names = [name for name in names if not name.endswith("_stats")]
        indexes = replace(indexes, names=names)
    config = context.metadata.prepare(state.config, state.timeline, indexes.names, present)
    if indexes.obstacle:
        _log.warning("dropping the statistics of %s, given %s", config.name, indexes.obstacle)
    return _under(state, config), indexes if listed_indexes(config) else Indexes()


def with_metadata_table(context: TableContext, state: TableState) -> TableState:
    """Makes one if there is none."""
    if state.config.metadata_partitions:
        return state
    listed = list_without_orphans(
        context.storage, state.history, partial(list_folders, context.storage)
    )
    index = state.files_in(listed)  # with those that only time travel needs
    known = {file.path for name in index.partitions for file in index.of(name)}
    # A clean is completed before it deletes, and would not tell the new table.
    retained = state.history.earliest_retained
    if retained and (earliest := state.history.find_commit(retained)):
        for partition, names in obsolete_files(state, listed, earliest).items():
            known.difference_update(join_path(partition, name) for name in names)
    files = {
        partition: {name: size for name, size in own.items() if join_path(partition, name) in known}
        for partition, own in listed.items()
        if partition in index.partitions
    }
    clock = timeline_clock(context, state)
    return _under(state, context.metadata.initialize(state.config, state.timeline, files, clock))


def _under(state: TableState, config: TableConfig) -> TableState:
    return state if config == state.config else replace(state, config=config)
