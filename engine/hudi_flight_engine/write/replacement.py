"""Replacing a table in place: one overwrite of all its rows, which records the new columns too.

No live file is left that has the old columns, so they may change in any way, and time travel still
shows the old table. What `hoodie.properties` fixes, such as the key, holds for the whole history. A
table that differs there needs a folder of its own, and its owner must swap the two.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from hudi_flight_engine.arrow.arrays import type_at
from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.commit.idempotency import WriteResult
from hudi_flight_engine.config.property_rules import TableDefinition, non_default_properties
from hudi_flight_engine.config.table_config import TableConfig
from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.read.scan import Scan
from hudi_flight_engine.runtime.spool import RowData
from hudi_flight_engine.schema.columns import IS_DELETED
from hudi_flight_engine.schema.evolution import ReconciledSchema
from hudi_flight_engine.schema.labels import name_columns
from hudi_flight_engine.schema.table_schema import TableSchema
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.write.coordinator import TransactionConflictError, WriteCoordinator
from hudi_flight_engine.write.definition import check_definition, update_attributes_copy
from hudi_flight_engine.write.inference import with_names
from hudi_flight_engine.write.request import WriteRequest, WriteRows


class NewTableNeededError(InvalidRequestError):
    """No commit can turn the table into the one that is to replace it."""


def replace_table(
    context: TableContext,
    coordinator: WriteCoordinator,
    overwrite: WriteRequest,
    data: RowData,
    definition: TableDefinition,
    properties: Mapping[str, str],
    read: Scan | None,
) -> WriteResult:
    """Commit the request of an overwrite with `data`, under the schema of those rows."""
    config, schema = check_definition(context, definition, data.schema, properties)
    data = with_names(data, name_columns(data.schema))
    change = _Replacement("overwrite_table", data, config=config, schema=schema)
    snapshot = latest_snapshot_of(read) if read else None
    result = coordinator.write(replace(overwrite, change=change, read_snapshot=snapshot))
    update_attributes_copy(context)
    return result


def latest_snapshot_of(read: Scan) -> Snapshot:
    """Return a scan's snapshot. That of a transaction may have been outdated from the start."""
    if not read.plan.snapshot.is_latest:
        raise TransactionConflictError("the table has changed since the transaction first read it")
    return read.plan.snapshot


@dataclass(frozen=True, kw_only=True)
class _Replacement(WriteRows):
    """An overwrite of the whole table, with the configuration and the schema that it must get."""

    config: TableConfig
    schema: TableSchema

    def reconcile(self, snapshot: Snapshot) -> ReconciledSchema:
        config, old, new = snapshot.config, snapshot.schema, self.schema
        if _settings(config) != _settings(self.config):
            raise NewTableNeededError("the new table has another key, partitioning or setting")
        for name in (*config.protected_columns, IS_DELETED):  # which are read in the old files
            if type_at(old.arrow, name) != type_at(new.arrow, name):
                raise NewTableNeededError(f'the column "{name}" has another type in the new table')
        if not (old.on_read or config.metadata_partitions):
            return ReconciledSchema(new)
        if (old.arrow, old.attributes, old.comment) != (new.arrow, new.attributes, new.comment):
            raise NewTableNeededError("the table's column ids or indexes rest on its columns")
        return ReconciledSchema(old)


def _settings(config: TableConfig) -> object:
    """All that a CREATE TABLE says beside the table's name and columns."""
    kind = "mor" if config.merge_on_read else "cow"
    definition = TableDefinition(
        "table", kind, config.version, config.key, config.partition_by, config.ordering, False
    )
    return definition, non_default_properties(definition, config.properties)
