"""Creating a table."""

from collections.abc import Mapping
from contextlib import suppress

import pyarrow as pa

from hudi_flight_engine.arrays import type_at
from hudi_flight_engine.commit.clock_check import check_clock_for_new_table
from hudi_flight_engine.commit.conflicts import OvertakenError
from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.config.properties import render_properties
from hudi_flight_engine.config.settings import Layout, multi_writer_properties, new_config
from hudi_flight_engine.config.table import CREATED_HERE, PROPERTIES_FILE, TableConfig
from hudi_flight_engine.errors import AlreadyExistsError, InvalidRequestError, did_you_mean
from hudi_flight_engine.keygen import Buckets, check_layout, generator_properties
from hudi_flight_engine.metadata.wishes import check_wanted
from hudi_flight_engine.schema.table_schema import TableSchema
from hudi_flight_engine.timeline.commits import Counts
from hudi_flight_engine.timeline.properties import read_properties
from hudi_flight_engine.timeline.schemas import CREATE_SCHEMA
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.write.alter import repair_settings
from hudi_flight_engine.write.commit import Occasion, commit_plan
from hudi_flight_engine.write.edits import WritePlan
from hudi_flight_engine.write.target import Target


def create_table(
    context: TableContext, layout: Layout, columns: pa.Schema, properties: Mapping[str, str]
) -> None:
    context.runtime.limits.check_schema(columns)
    schema = TableSchema.from_arrow(columns, layout.name)
    for name in (*layout.key, *layout.partition_by, *layout.ordering):
        if not name or name != name.strip() or "," in name:
            raise InvalidRequestError(f'no column "{name}"; give several as a list')
    defaults = {
        CREATE_SCHEMA: schema.avro,
        CREATED_HERE: "true",
        **generator_properties(layout.key, layout.partition_by, layout.version),
        **(multi_writer_properties(properties) if context.storage.is_local else {}),
    }
    config = new_config(layout, defaults, properties)
    check_layout(config, schema.arrow)
    _check_ordering(config, schema.arrow)
    Buckets.for_table(config)
    check_wanted(config, schema, properties)

    storage = context.storage
    storage.check_safe_to_write()
    if read_properties(storage) is None and set(storage.names("")) - {".hoodie"}:
        raise AlreadyExistsError("the folder for the table already holds other files")
    check_clock_for_new_table(storage, context.runtime.clock)
    # The comment tells our own file, when a reply was lost, from another creator's.
    content = f"#{context.runtime.new_uuid()}\n".encode() + render_properties(config.properties)
    try:
        storage.create(PROPERTIES_FILE, content)
    except FileExistsError:
        if read_properties(storage) != content:
            raise AlreadyExistsError(f'the table "{layout.name}" already exists') from None
    # With no completed commit before it, Spark would show the files of a write that failed.
    # If this one is overtaken, the table is there all the same.
    with suppress(OvertakenError), context.lock.held():
        repair_settings(context)
        snapshot = Snapshot(context.current())
        target = Target(context, snapshot, snapshot.schema)
        commit_plan(target, WritePlan("INSERT", (), Counts()), Occasion())


def _check_ordering(config: TableConfig, schema: pa.Schema) -> None:
    for name in (*config.ordering, *config.merging.ordering):
        kind = type_at(schema, name)
        if kind is None:
            hint = did_you_mean(name, schema.names)
            raise InvalidRequestError(f'the ordering column "{name}" is not in the schema{hint}')
        if pa.types.is_nested(kind) or pa.types.is_binary(kind):
            raise InvalidRequestError(f'the {kind} column "{name}" cannot order rows')
