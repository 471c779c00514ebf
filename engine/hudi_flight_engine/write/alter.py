"""Changing a table's columns and properties, with no data rewritten."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.commit.lock import LeaseLostError
from hudi_flight_engine.config.settings import changed_config
from hudi_flight_engine.keygen import Buckets
from hudi_flight_engine.metadata.wishes import check_wanted
from hudi_flight_engine.read.file_group_reader import open_slice
from hudi_flight_engine.schema.alter import (
    alter,
    columns_to_verify,
    refuse_rounding,
    rounding_changes,
)
from hudi_flight_engine.timeline.commits import Counts
from hudi_flight_engine.timeline.properties import store_config, store_copy
from hudi_flight_engine.timeline.schemas import past_schemas
from hudi_flight_engine.timeline.slices import FileSlice
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.write.commit import Occasion, commit_plan
from hudi_flight_engine.write.edits import WritePlan
from hudi_flight_engine.write.target import Target


@dataclass(frozen=True)
class Alteration:
    add: Mapping[str, pa.DataType] | None
    drop: Sequence[str]
    rename: Mapping[str, str] | None
    retype: Mapping[str, pa.DataType] | None
    move: Mapping[str, str | None] | None
    properties: Mapping[str, str | None]


def alter_table(context: TableContext, change: Alteration, snapshot: Snapshot) -> tuple[str, ...]:
    """Returns warnings."""
    config = changed_config(snapshot.config, change.properties)
    Buckets.for_table(config)
    schema = alter(
        snapshot.schema,
        add=change.add,
        drop=change.drop,
        rename=change.rename,
        retype=change.retype,
        move=change.move,
        protected=config.protected_columns,
        allow_on_read=config.allows_schema_on_read,
        past=lambda: past_schemas(snapshot.state),
    )
    check_wanted(config, schema, change.properties)
    target = Target(context, snapshot, schema)
    if target.changes_schema:
        _refuse_rounding(target)
        _try_conversions(target)
        commit_plan(target, WritePlan("ALTER_SCHEMA", (), Counts()), Occasion())
    if change.properties:
        _change_properties(context, change.properties)
    return target.warnings


def _change_properties(context: TableContext, changes: Mapping[str, str | None]) -> None:
    with context.lock.held():
        while True:  # not for the caller to repeat, since the columns have changed already
            try:
                state = context.current()
                with context.deciding(state) as draft:
                    store_config(draft, changed_config(state.config, changes).properties)
                return
            except LeaseLostError:
                context.lock.regain()


def repair_settings(context: TableContext) -> None:
    """Put back the settings that Spark SQL removed, or else bring their copy up to date."""
    configs = context.loader.configs
    with context.lock.held():
        state = context.current()
        with context.deciding(state) as draft:
            store = store_config if configs.relies_on_copy else store_copy
            store(draft, state.config.properties)


def _refuse_rounding(target: Target) -> None:
    """A new type must give every stored value as the same number."""
    snapshot = target.snapshot
    changes = rounding_changes(snapshot.schema, target.schema)
    columns = list(dict.fromkeys(path[0] for path in changes))
    before = Target(target.context, snapshot, snapshot.schema)

    def check(one: FileSlice) -> None:
        for piece in open_slice(before.reader, one, columns):
            for rows in piece:
                refuse_rounding(rows, changes)

    if changes:
        list(before.map_slices(check, snapshot.all_slices()))


def _try_conversions(target: Target) -> None:
    """One stored value that does not fit its new type would make the table unreadable."""

    def count(one: FileSlice) -> int:
        pieces = open_slice(target.reader, one, columns)
        return sum(rows.num_rows for piece in pieces for rows in piece)

    if columns := columns_to_verify(target.snapshot.schema, target.schema):
        list(target.map_slices(count, target.snapshot.all_slices()))
