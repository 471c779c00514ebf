"""Gets the source and the mirror ready for the log: checks, the slot, alterations and copies.

It runs whenever an ingest starts or the source's tables change, and each step is safe to repeat.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain

import psycopg
import pyarrow as pa

from hudi_flight import Connection, Description, InvalidRequestError, SchemaMismatchError
from hudi_flight_tools.ingest.connection import IngestLifecycle
from hudi_flight_tools.ingest.decoding.storable import LossPolicy
from hudi_flight_tools.ingest.errors import IngestError
from hudi_flight_tools.ingest.sources.postgres.catalog import (
    Catalog,
    SourceTable,
    UnstorableValueError,
    matches,
    read_catalog,
    why_copy_again,
)
from hudi_flight_tools.ingest.sources.postgres.mirror import (
    Mirror,
    MirroredTable,
    read_mirror_id,
    read_mirrored_names,
    remove_state,
)
from hudi_flight_tools.ingest.sources.postgres.snapshot import DefinitionChangedError, Snapshot
from hudi_flight_tools.ingest.sources.postgres.source import (
    PostgresOptions,
    Source,
    SourceConnection,
    format_lsn,
)
from hudi_flight_tools.ingest.sources.postgres.values import is_widening

ShowCopy = Callable[[str, int | None], AbstractContextManager[Callable[[int], None]]]
"""Shows the copy of a table of about so many rows, and gives a function that takes their count."""

_STOP_POLL_SECONDS = 0.05
_log = logging.getLogger(__name__)


class CopyStoppedError(Exception):
    """The ingest was asked to stop before a slot or a copy was made, of which nothing is kept."""


@dataclass
class IngestContext:
    """What lasts from the start of an ingest to its end, through all its reconnections."""

    options: PostgresOptions
    lifecycle: IngestLifecycle
    show_copy: ShowCopy
    policy: LossPolicy
    to_copy: dict[str, str] = field(default_factory=dict)
    """Why each of these tables must be copied again, though the catalog does not show it."""
    requested: set[str] | None = None
    """The tables of `--copy-again` that are still to be copied, once they are known."""
    accepted: set[str] | None = None
    """The tables that passed the last check, or that an earlier run has mirrored."""
    warnings: set[str] = field(default_factory=set)
    stop_position: int | None = None
    has_slot: bool = False


def read_tables(context: IngestContext, source: Source, mirror: Mirror) -> Catalog:
    """Describe the source's tables. A column that is text stays so until `--copy-again`."""
    options = context.options
    catalog = read_catalog(source.connection, options.tables, source.name)
    _leave_out_unfit_tables(context, catalog)
    for name, table in catalog.tables.items():
        known = None if name in (context.requested or ()) else mirror.tables.get(name)
        catalog.tables[name] = _with_text_columns(table, known.latest if known else None, options)
    return catalog


def prepare(context: IngestContext, source: Source, db: Connection) -> Mirror:
    """Return the mirror, in which the log can bring every table up to date."""
    source.lock()
    if context.accepted is None and (mirrored := read_mirrored_names(db, source.name)):
        context.accepted, context.has_slot = mirrored, source.read_slot() is not None
    catalog = _check_source(context, source)
    if context.requested is None:
        context.requested = {
            name for name in catalog.tables if matches(name, context.options.copy_again)
        }
    mirror = _open_slot(context, source, db, catalog)
    context.lifecycle.has_started = True

    for name in (gone := mirror.tables.keys() - catalog.tables.keys()):
        _log.warning("%s is gone, or not in --tables; its copy stays, and gets no changes", name)
    mirror.forget(gone)
    source.publish({table.oid: table.sql_name for table in catalog.tables.values()})

    latest = read_tables(context, source, mirror)
    if latest.problems or latest.tables.keys() != catalog.tables.keys():
        raise DefinitionChangedError
    mirror.drop_unused_staging_tables()
    copies = [
        copy for table in latest.tables.values() if (copy := _plan(context, source, mirror, table))
    ]
    if copies:
        _log.info("taking a snapshot, which waits for the transactions that are running")
        with (
            closing(source.connect_for_replication()) as connection,
            _cancelling_on_stop(connection, context.lifecycle),
        ):
            snapshot = Snapshot(source, connection)
            for copy in copies:
                _copy_table(context, snapshot, mirror, copy)
        mirror.drop_unused_staging_tables()
    return mirror


@contextmanager
def _cancelling_on_stop(connection: SourceConnection, lifecycle: IngestLifecycle) -> Iterator[None]:
    """Cancel a statement once the ingest is stopped. PostgreSQL would go on with it without us."""
    is_done = threading.Event()

    def watch() -> None:
        while not is_done.wait(_STOP_POLL_SECONDS):
            if lifecycle.is_stopping:
                with suppress(psycopg.Error):
                    connection.cancel_safe()

    watcher = threading.Thread(target=watch, name="cancel")
    watcher.start()
    try:
        yield
    except psycopg.errors.QueryCanceled:
        if lifecycle.is_stopping:
            raise CopyStoppedError from None
        raise
    finally:
        is_done.set()
        watcher.join()


# Checks, and the slot


def _check_source(context: IngestContext, source: Source) -> Catalog:
    """Refuse, with all the remedies at once, before anything is created."""
    options, problems = context.options, source.find_problems()
    catalog = read_catalog(source.connection, options.tables, source.name)
    found = dict(catalog.tables)
    _leave_out_unfit_tables(context, catalog)
    if catalog.unsafe and source.read_owner():  # one that lost its key must still take updates
        source.unpublish_others({one.oid for one in catalog.tables.values()} - catalog.unsafe)
    problems += chain.from_iterable(catalog.problems.values())
    if not context.lifecycle.has_started:
        columns = [f"{t.name}.{one.name}" for t in found.values() for one in t.columns]
        for flag, patterns, names in (
            ("--tables", options.tables, list(found)),
            ("--copy-again", options.copy_again, list(found)),
            ("--as-text", options.as_text, columns),
        ):
            problems += [
                f"nothing matches {flag} {pattern}"
                for pattern in patterns
                if not any(matches(name, [pattern]) for name in names)
            ]
    if problems:
        raise IngestError("\n  ".join([f'cannot mirror "{source.database}":', *problems]))
    context.accepted = set(catalog.tables)
    return catalog


def _leave_out_unfit_tables(context: IngestContext, catalog: Catalog) -> None:
    """Take out the new tables that are not fit yet, which must not stop a mirror that exists."""
    if context.accepted is not None:
        for name in catalog.problems.keys() - context.accepted:
            del catalog.tables[name]
            for problem in set(catalog.problems.pop(name)) - context.warnings:
                context.warnings.add(problem)
                _log.warning("a new table is not mirrored yet: %s", problem)


def _open_slot(context: IngestContext, source: Source, db: Connection, catalog: Catalog) -> Mirror:
    """Create the publication and the slot, or check that they still fit the tables."""
    name, owner, slot = source.name, source.read_owner(), source.read_slot()
    if owner is None and slot is not None and read_mirror_id(db, name) is None:
        raise IngestError(f'the slot "{name}" has another use; name a new one with --slot')
    if owner is not None and owner != read_mirror_id(db, name):
        raise IngestError(
            f'the slot "{name}" feeds another warehouse; name a new one with --slot, '
            "or remove it with `hudi-flight ingest postgres-remove`"
        )
    context.has_slot = slot is not None
    mirror = Mirror(db, name, context.policy)
    loss = None
    if owner is None or slot is None:
        loss = "it, or its publication, is not in the database"
    elif slot.is_lost:
        loss = "PostgreSQL has removed log that it needed, as max_slot_wal_keep_size allows"
    elif slot.confirmed > mirror.position:
        loss = f"it has moved on to {format_lsn(slot.confirmed)}, past the tables"
    elif slot.log_end < mirror.position:
        loss = "the database has gone back to a time before that of the tables"
    if loss:
        if mirror.tables and context.requested != catalog.tables.keys():
            raise IngestError(
                f'the slot "{name}" is lost: {loss}. Changes are missing, so copy all tables '
                "again with --copy-again '*'"
            )
        if slot is not None:
            source.drop_slot()
        context.has_slot = False
        source.drop_publication()
        if mirror.position:  # positions of the old log must not count in the new one
            remove_state(db, name)
            mirror = Mirror(db, name, context.policy)
        source.create_publication(mirror.id)
        _log.info('creating the slot "%s", which waits for the transactions that are running', name)
        with _cancelling_on_stop(source.connection, context.lifecycle):
            position = source.create_slot()
        context.has_slot = True
        mirror.store_position(position)
    return mirror


# Which tables to copy


@dataclass(frozen=True)
class _Copy:
    table: SourceTable
    drops_target: bool
    """The table of its name cannot be altered to take the rows, and goes to the trash."""
    may_choose_text: bool
    """Nobody relies on its types yet, so a column may still become text."""


def _plan(
    context: IngestContext, source: Source, mirror: Mirror, table: SourceTable
) -> _Copy | None:
    """Alter a table's copy as far as that follows the source, and say if it must be made anew."""
    known, target = mirror.tables.get(table.name), mirror.describe(table.target)
    is_requested = table.name in (context.requested or ())
    if target is not None and not is_requested:
        _check_can_follow(mirror, target, table)
    reason = context.to_copy.get(table.name) or ("it was asked for" if is_requested else None)
    if known and not reason:
        table = _note_empty_partitions(source, known.stored, table)
        reason = why_copy_again(known.stored, table)
    if known and known.staging_table and known.stored.schema != table.schema:
        reason = reason or "its columns changed during its copy"
    drops_target = target is not None and not _alter_in_place(mirror, target, table)
    if known and not reason and not drops_target:
        known.latest = table
        return None
    if known:
        _log.warning("copying %s again, since %s", table.name, reason or "a column is wider")
    elif target is not None and mirror.owns(target):
        _log.warning("copying %s again, since its copy is out of date", table.name)
    for name in table.generated:
        _log.warning(
            "%s.%s is generated and is not in the log, so it is left out", table.name, name
        )
    return _Copy(table, drops_target, may_choose_text=target is None or is_requested)


def _check_can_follow(mirror: Mirror, target: Description, table: SourceTable) -> None:
    """Refuse to replace a table that is not ours, or to change what its readers rely on."""
    problem = None
    if not mirror.owns(target):
        problem = f'the table "{target.table}" exists, and was not made by this ingest'
    elif target.key != table.target_key:
        problem = f"the key of {table.name} has changed"
    for column in table.columns:
        if not problem and column.target in target.schema.names:
            old, new = target.schema.field(column.target).type, column.type.arrow
            if old != new and new != pa.string() and not is_widening(old, new):
                problem = f"{table.name}.{column.name} has changed from {old} to {new}"
    if problem:
        raise IngestError(
            f"{problem}. To move that table to the trash and copy the source's again, "
            f"pass --copy-again '{table.name}'"
        )


def _alter_in_place(mirror: Mirror, target: Description, table: SourceTable) -> bool:
    """Drop and widen a table's columns to fit a definition, and return whether that suffices."""
    old = dict(zip(target.schema.names, target.schema.types, strict=True))
    changed = [one for one in table.schema if old.get(one.name, one.type) != one.type]
    if not mirror.owns(target) or target.key != table.target_key:
        return False
    if not all(is_widening(old[one.name], one.type) for one in changed):
        return False
    try:
        mirror.alter(target, table.schema)
    except (InvalidRequestError, SchemaMismatchError):  # as for a key, or some scales of a decimal
        return False
    return True


def _note_empty_partitions(source: Source, old: SourceTable, new: SourceTable) -> SourceTable:
    """An attached partition brought no rows that still matter if its first file is empty."""
    known = {one.oid for one in old.partitions}
    added = [one for one in new.partitions if one.oid not in known]
    attached = [one.oid for one in added if not one.began_empty and one.file == one.oid]
    query = "SELECT pg_relation_size(%s::oid) = 0 AS is_empty"
    return new.with_empty_partitions({oid for oid in attached if source.query(query, oid)[0][0]})


def _with_text_columns(
    table: SourceTable, earlier: SourceTable | None, options: PostgresOptions
) -> SourceTable:
    names = {one.name for one in earlier.columns if one.is_text} if earlier else set()
    if options.as_text:
        names |= {
            c.name for c in table.columns if matches(f"{table.name}.{c.name}", options.as_text)
        }
    return table.with_text(names) if names else table


# Copying


def _copy_table(context: IngestContext, snapshot: Snapshot, mirror: Mirror, copy: _Copy) -> None:
    _log.info("copying %s", copy.table.name)
    started = time.monotonic()
    with snapshot.locking(copy.table) as table:
        table = _with_text_columns(table, copy.table, context.options)
        if (table.schema, table.key) != (copy.table.schema, copy.table.key):
            raise DefinitionChangedError
        staged, count = _stage_rows(context, snapshot, mirror, table, copy.may_choose_text)
    target = mirror.describe(table.target)
    if target and (copy.drops_target or staged.stored.schema != table.schema):
        _log.warning('moving the old table "%s" to the trash', table.target)
        mirror.drop(table.target)
    mirror.add(staged)
    context.to_copy.pop(table.name, None)
    (context.requested or set()).discard(table.name)
    seconds = time.monotonic() - started
    _log.info("copied %s rows of %s in %.2f s", f"{count:,}", table.name, seconds)


def _stage_rows(
    context: IngestContext,
    snapshot: Snapshot,
    mirror: Mirror,
    table: SourceTable,
    may_choose_text: bool,
) -> tuple[MirroredTable, int]:
    """Copy a table's rows to a staging table, and count them."""
    count = 0

    def read(show_count: Callable[[int], None]) -> Iterator[pa.RecordBatch]:
        nonlocal count
        for batch in snapshot.read(table, context.policy):
            if context.lifecycle.is_stopping:
                raise CopyStoppedError
            count += len(batch)
            show_count(count)
            yield batch

    try:
        with context.show_copy(table.name, snapshot.estimate_rows(table)) as show_count:
            return mirror.stage(table, snapshot.position, read(show_count)), count
    except UnstorableValueError as error:
        if not (may_choose_text and error.is_type_too_narrow):
            raise
        name = error.column.name
    _log.warning("%s.%s has a value that only text holds exactly, so it is text", table.name, name)
    snapshot.cancel_read()
    return _stage_rows(context, snapshot, mirror, table.with_text([name]), may_choose_text)
