"""Creating a table, and altering its columns and properties.

Neither writes a data file, except to give the stored rows the default of a new column, or to give
an untyped column its type.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import TypeVar

import pyarrow as pa

from hudi_flight_engine.arrow.arrays import type_at
from hudi_flight_engine.commit.clock_check import check_clock_for_new_table
from hudi_flight_engine.commit.conflicts import RetryableConflictError
from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.commit.lock import LeaseLostError
from hudi_flight_engine.config.properties_file import render_properties
from hudi_flight_engine.config.property_rules import (
    TableDefinition,
    changed_config,
    multi_writer_properties,
    new_config,
    with_attributes_copy,
)
from hudi_flight_engine.config.table_config import (
    ATTRIBUTES_COPY,
    CREATED_HERE,
    PROPERTIES_FILE,
    Retention,
    TableConfig,
)
from hudi_flight_engine.errors import (
    AlreadyExistsError,
    InvalidRequestError,
    SchemaMismatchError,
    UnsupportedError,
    did_you_mean,
)
from hudi_flight_engine.keygen.buckets import Buckets
from hudi_flight_engine.keygen.generator import check_key_columns
from hudi_flight_engine.keygen.generator_types import generator_properties
from hudi_flight_engine.metadata.indexes import check_requested_indexes
from hudi_flight_engine.read.file_group_reader import open_slice
from hudi_flight_engine.schema.attributes import AttributeChanges
from hudi_flight_engine.schema.attributes_copy import copy_attributes, is_copy_stale
from hudi_flight_engine.schema.columns import SchemaNode
from hudi_flight_engine.schema.evolution import (
    alter_schema,
    columns_to_verify,
    refuse_rounding,
    rounding_changes,
)
from hudi_flight_engine.schema.labels import LabelIndex, has_labels, name_columns, record_labels
from hudi_flight_engine.schema.table_schema import TableSchema
from hudi_flight_engine.timeline.commit_metadata import RowCounts
from hudi_flight_engine.timeline.file_system_view import FileSlice
from hudi_flight_engine.timeline.snapshot import CREATE_SCHEMA, Snapshot, past_schemas
from hudi_flight_engine.timeline.state import TableState
from hudi_flight_engine.timeline.table_properties import (
    read_properties,
    store_config,
    store_settings_copy,
)
from hudi_flight_engine.write.column_rules import check_defaults
from hudi_flight_engine.write.committer import CommitInfo, commit_plan
from hudi_flight_engine.write.inference import (
    choose_requested,
    confirm_inferred,
    plan_rewrite,
    with_types,
)
from hudi_flight_engine.write.plan import WritePlan, WriteTarget
from hudi_flight_engine.write.row_level import plan_update

_Value = TypeVar("_Value")


def create_table(
    context: TableContext,
    definition: TableDefinition,
    columns: pa.Schema,
    properties: Mapping[str, str],
    user: str | None = None,
) -> None:
    """Check a definition, write `hoodie.properties`, and make an empty first commit."""
    config, _ = check_definition(context, definition, columns, properties)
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
            raise AlreadyExistsError(f'the table "{definition.name}" already exists') from None
    # With no completed commit before it, Spark would show the files of a write that failed.
    # If another writer commits first, the table is there all the same.
    with suppress(RetryableConflictError), context.lock.held():
        repair_settings(context)
        snapshot = Snapshot(context.current())
        target = WriteTarget(context, snapshot)
        commit_plan(target, WritePlan("INSERT", (), RowCounts()), CommitInfo(users=[user]))


def check_definition(
    context: TableContext,
    definition: TableDefinition,
    columns: pa.Schema,
    properties: Mapping[str, str],
) -> tuple[TableConfig, TableSchema]:
    """Return the properties and the schema that a new table would have, or refuse it."""
    context.runtime.limits.check_schema(columns)
    schema = TableSchema.from_arrow(name_columns(columns), definition.name)
    index = LabelIndex(schema.row)
    definition = replace(
        definition,
        key=list(map(index.name_path, definition.key)),
        partition_by=list(map(index.name_path, definition.partition_by)),
        ordering=list(map(index.name_path, definition.ordering)),
    )
    for name in (*definition.key, *definition.partition_by, *definition.ordering):
        if not name or name != name.strip() or "," in name:
            raise InvalidRequestError(f'no column "{name}"; give several as a list')
    defaults = {
        CREATE_SCHEMA: schema.avro,
        CREATED_HERE: "true",
        ATTRIBUTES_COPY: copy_attributes(schema),
        **generator_properties(definition.key, definition.partition_by, definition.version),
        **(multi_writer_properties(properties) if context.storage.is_local else {}),
    }
    config = new_config(definition, defaults, properties)
    check_key_columns(config, schema.arrow)
    _check_ordering(config, schema.arrow)
    check_defaults(schema)
    Buckets.for_table(config)
    check_requested_indexes(config, schema, properties)
    return config, schema


def _check_ordering(config: TableConfig, schema: pa.Schema) -> None:
    for name in (*config.ordering, *config.merge_rules.ordering):
        kind = type_at(schema, name)
        if kind is None:
            hint = did_you_mean(name, schema.names)
            raise InvalidRequestError(f'the ordering column "{name}" is not in the schema{hint}')
        if pa.types.is_nested(kind) or pa.types.is_binary(kind):
            raise InvalidRequestError(f'the {kind} column "{name}" cannot order rows')


# Altering


@dataclass(frozen=True)
class Alteration:
    """The changes of one `Table.alter`. A property that is set to None is removed."""

    add: Mapping[str, pa.DataType] | None = None
    drop: Sequence[str] = ()
    rename: Mapping[str, str] | None = None
    retype: Mapping[str, pa.DataType] | None = None
    move: Mapping[str, str | None] | None = None
    attributes: AttributeChanges = field(default_factory=AttributeChanges)
    properties: Mapping[str, str | None] = field(default_factory=dict)
    is_inferred: bool = False
    """Whether a write asks for it. Then `retype` gives first types, and converts no value."""

    @property
    def fills(self) -> dict[str, str]:
        """The defaults of the new columns, which the stored rows get too."""
        defaults = self.attributes.defaults
        return {name: sql for name in self.add or () if (sql := defaults.get(name))}

    def with_names(self, row: SchemaNode) -> "tuple[Alteration, pa.DataType]":
        """Replace labels by their columns' names. Also returns the new columns, as a struct."""
        add = self.add or {}
        new = pa.schema([(name, kind) for name, kind in add.items() if "." not in name])
        named = name_columns(new, row) if has_labels(new) else new
        fields, index = dict(zip(new.names, named, strict=True)), LabelIndex(row)

        def name(given: str) -> str:
            return fields[given].name if given in fields else index.name_path(given)

        def keys(mapping: Mapping[str, _Value] | None) -> dict[str, _Value]:
            renamed = {name(given): value for given, value in (mapping or {}).items()}
            if len(renamed) < len(mapping or {}):
                raise InvalidRequestError("a column is given twice, by its label and by its name")
            return renamed

        old = self.attributes
        change = replace(
            self,
            add=keys({**add, **{given: one.type for given, one in fields.items()}}),
            drop=list(map(index.name_path, self.drop)),
            rename=keys(self.rename),
            retype=keys(self.retype),
            move={given: after and name(after) for given, after in keys(self.move).items()},
            attributes=AttributeChanges(
                old.comment, keys(old.comments), keys(old.not_null), keys(old.defaults)
            ),
        )
        return change, pa.struct(list(named))


def alter_table(
    context: TableContext, change: Alteration, user: str | None, snapshot: Snapshot
) -> tuple[str, ...]:
    """Try once to commit the new schema, and then store the properties. Returns warnings."""
    config = changed_config(snapshot.config, change.properties)
    Buckets.for_table(config)
    change, added = change.with_names(snapshot.schema.row)
    choose = confirm_inferred if change.is_inferred else choose_requested
    first_types = choose(WriteTarget(context, snapshot), change.retype or {})
    if first_types and change.fills:
        raise InvalidRequestError("add the column with a default in a change of its own")
    schema = alter_schema(
        with_types(snapshot.schema, first_types),
        add=change.add,
        drop=change.drop,
        rename=change.rename,
        retype=None if change.is_inferred else change.retype,
        move=change.move,
        protected=config.protected_columns,
        allow_on_read=config.allows_schema_on_read,
        past=lambda: past_schemas(snapshot.state),
    )
    schema = schema.changed_to(record_labels(change.attributes.apply(schema.row), None, added))
    check_requested_indexes(config, schema, change.properties)
    target = WriteTarget(context, snapshot, schema)
    if target.changes_schema:
        check_defaults(schema)
        _refuse_rounding(target)
        _check_conversions(target)
        _refuse_stored_nulls(target, change)
        plan = plan_rewrite(snapshot) if first_types else _plan_alteration(target, change)
        commit_plan(target, plan, CommitInfo(users=[user]))
    if change.properties:
        _store_properties(
            context, lambda now: changed_config(now.config, change.properties).properties
        )
    if change.attributes or ATTRIBUTES_COPY in config.properties:
        update_attributes_copy(context)
    return (*target.warnings, *_warn_of_shorter_history(snapshot.config, config))


def _plan_alteration(target: WriteTarget, change: Alteration) -> WritePlan:
    if change.fills and (plan := plan_update(target, change.fills, None)).edits:
        return plan
    return WritePlan("ALTER_SCHEMA", (), RowCounts())


def _warn_of_shorter_history(before: TableConfig, after: TableConfig) -> Iterator[str]:
    """Setting a cleaning policy also ends the default week, which is easy to overlook."""
    with suppress(InvalidRequestError, UnsupportedError):
        old, new = Retention.from_config(before), Retention.from_config(after)
        if old.is_default and not new.is_default and new.total_hours < old.total_hours:
            yield (
                f"history shrinks from {old.total_hours:g} hours to {new.total_hours:g}, or "
                f"{new.commits} commits, at the next clean; set hoodie.flight.history.days to "
                "keep more"
            )


def repair_settings(context: TableContext) -> None:
    """Put back the settings that Spark SQL removed, or else bring their copy up to date."""
    configs = context.loader.configs
    with context.lock.held():
        state = context.current()
        with context.buffering() as buffer:
            store = store_config if configs.relies_on_copy else store_settings_copy
            store(buffer, state.config.properties)
            context.commit_buffered(state)


def update_attributes_copy(context: TableContext) -> None:
    """Bring the copy of the columns' attributes up to date, after a commit that may change them."""

    def with_copy(state: TableState) -> Mapping[str, str]:
        copy = copy_attributes(Snapshot(state).schema, max(state.timeline.commits, default="0"))
        return with_attributes_copy(state.config.properties, copy)

    state = context.loader.last_seen or context.current()
    if is_copy_stale(state.config.text(ATTRIBUTES_COPY), Snapshot(state).schema):
        _store_properties(context, with_copy)


def _store_properties(
    context: TableContext, work_out: Callable[[TableState], Mapping[str, str]]
) -> None:
    with context.lock.held():
        while True:  # not for the caller to repeat, since the columns have changed already
            try:
                state = context.current()
                with context.buffering() as buffer:
                    store_config(buffer, work_out(state))
                    context.commit_buffered(state)
                return
            except LeaseLostError:
                context.lock.reacquire()


def _refuse_rounding(target: WriteTarget) -> None:
    """Raise unless the new types give every stored value as the same number."""
    snapshot = target.snapshot
    changes = rounding_changes(snapshot.schema, target.schema)
    columns = list(dict.fromkeys(path[0] for path in changes))
    before = WriteTarget(target.context, snapshot)

    def check(one: FileSlice) -> None:
        for piece in open_slice(before.reader, one, columns):
            for rows in piece:
                refuse_rounding(rows, changes)

    if changes:
        list(before.map_slices(check, snapshot.all_slices()))


def _refuse_stored_nulls(target: WriteTarget, change: Alteration) -> None:
    """Read the columns that become NOT NULL. A commit meanwhile is a conflict, so none slips in."""
    fills = change.fills
    columns = [name for name, on in change.attributes.not_null.items() if on and name not in fills]

    def check(one: FileSlice) -> None:
        for rows in chain.from_iterable(open_slice(target.reader, one, columns)):
            for name in (name for name in columns if rows[name].null_count):
                advice = "give it a default" if name in (change.add or ()) else "update them first"
                raise SchemaMismatchError(
                    f'column "{name}" cannot be NOT NULL, since stored rows have no value in it; '
                    + advice
                )

    if columns:
        list(target.map_slices(check, target.snapshot.all_slices()))


def _check_conversions(target: WriteTarget) -> None:
    """Read the retyped columns, since one value that does not fit would make reads fail."""

    def count(one: FileSlice) -> int:
        pieces = open_slice(target.reader, one, columns)
        return sum(rows.num_rows for piece in pieces for rows in piece)

    if columns := columns_to_verify(target.snapshot.schema, target.schema):
        list(target.map_slices(count, target.snapshot.all_slices()))
