"""The Hudi side of an ingest: the tables, their positions in the log, and each commit.

A table's position is the sequence of a writer, which moves in the same commit as its rows. One more
table, `_postgres.SLOT`, holds the definition that each copy has, and a position that all have.

A table's rows are first copied to a staging table. They are from another position than the other
tables have, so they get the table's name only once the log has brought all to the same position.
"""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext, suppress
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa

from hudi_flight import (
    Connection,
    Description,
    InvalidRequestError,
    NotFoundError,
    SchemaMismatchError,
    Table,
)
from hudi_flight_engine.spi import (
    IS_DELETED,
    dictionary_encode,
    positions_in,
    serialize_rows,
    type_name,
)
from hudi_flight_tools.ingest.decoding.storable import LossPolicy
from hudi_flight_tools.ingest.errors import IngestError
from hudi_flight_tools.ingest.sources.postgres.catalog import SourceTable
from hudi_flight_tools.ingest.sources.postgres.changes import (
    CopyNeededError,
    Subscription,
    TableChanges,
    net_by_key,
    split_keyless,
)
from hudi_flight_tools.ingest.sources.postgres.pgoutput import INSERT

_STATE_SCHEMA = "_postgres"
_STATE_COLUMNS: dict[str, pa.DataType] = {
    "source": pa.string(),
    "definition": pa.string(),
    "staging_table": pa.string(),
    "copy_position": pa.int64(),
}
_ID_PROPERTY = "hoodie.flight.postgres.mirror"
_SCHEMA_ON_READ = "hoodie.schema.on.read.enable"
_STATE_VERSION = "version"
"""A writer of the state table that counts its commits, so that none builds on an outdated one."""
_KEYS_PER_READ = 20_000
_CONCURRENT_WRITES = 4


@dataclass
class MirroredTable:
    """The copy of one source table."""

    stored: SourceTable
    """The definition that the stored rows have."""
    latest: SourceTable
    """The definition that the next commit gives them."""
    position: int
    """It has the transactions that committed before this position in the log."""
    staging_table: str | None = None
    replaces_rows: bool = False
    """Its name is in use, so the staged rows overwrite that table, and are not renamed."""

    @property
    def location(self) -> str:
        """The table that has its rows."""
        return self.staging_table or self.stored.target

    @property
    def destination(self) -> str:
        """The table that its next changes go to."""
        return self.stored.target if self.replaces_rows else self.location

    @property
    def awaits_catch_up(self) -> bool:
        """Whether its next commit shows something that the source has only as of now."""
        old, new = self.stored, self.latest
        is_redefined = old.schema != new.schema or len(old.partitions) != len(new.partitions)
        return self.replaces_rows or is_redefined

    @property
    def subscription(self) -> Subscription:
        return Subscription(self.latest, self.position, self.stored)


class Mirror:
    """The tables of one slot. After any error, make a new one, which reads their state again."""

    def __init__(self, db: Connection, slot: str, policy: LossPolicy) -> None:
        self._db, self._policy = db, policy
        self._state_name = f"{_STATE_SCHEMA}.{slot}"
        self._state = db.create_table(
            self._state_name,
            pa.schema(_STATE_COLUMNS),
            key="source",
            type="cow",
            properties={_ID_PROPERTY: uuid.uuid4().hex},
            if_not_exists=True,
        )
        self._handles = {self._state_name: self._state}
        description = self._state.describe()
        self.id = description.properties.get(_ID_PROPERTY, "")
        if not self.id:
            raise IngestError(f'"{self._state_name}" has another use; name a new slot with --slot')
        self._writer = f"postgres:{slot}:{self.id}"
        self._version = description.writers.get(_STATE_VERSION)
        self._sequences = {self._state_name: description.writers.get(self._writer)}
        """By table, the position that it has stored."""
        self.tables: dict[str, MirroredTable] = {}
        for row in self._state.scan().to_arrow().to_pylist():
            if table := self._find_copy(row):
                self.tables[row["source"]] = table

    @property
    def position(self) -> int:
        """A position that all tables have reached. The slot is never confirmed beyond it."""
        return self._sequences[self._state_name] or 0

    @property
    def has_staged_tables(self) -> bool:
        return any(table.staging_table for table in self.tables.values())

    def describe(self, name: str) -> Description | None:
        """Describe a table of the warehouse, if it exists."""
        try:
            description = self._table(name).describe()
        except NotFoundError:
            return None
        self._sequences[name] = description.writers.get(self._writer)
        return description

    def owns(self, table: Description) -> bool:
        return self._writer in table.writers

    def forget(self, names: Iterable[str]) -> None:
        """Stop mirroring some source tables. Their copies stay as they are."""
        if forgotten := list(names):
            rows = pa.table({"source": forgotten, IS_DELETED: [True] * len(forgotten)})
            self._write_state(rows)
            for name in forgotten:
                del self.tables[name]

    def alter(self, table: Description, wanted: pa.Schema) -> None:
        """Drop the columns that are no longer wanted, and widen the others."""
        drop = [name for name in table.schema.names if name not in wanted.names]
        retype = {
            field.name: type_name(field.type)
            for field in wanted
            if field.name in table.schema.names
            and table.schema.field(field.name).type != field.type
        }
        if drop or retype:
            self._table(table.table).alter(drop=drop, retype=retype)

    def drop(self, name: str) -> None:
        """Move a table to the trash."""
        self._db.drop_table(name)

    # Copies

    def stage(
        self, table: SourceTable, position: int, batches: Iterator[pa.RecordBatch]
    ) -> MirroredTable:
        """Write the rows that a table had at a position to a new staging table."""
        name = f"{self._state_name}-{uuid.uuid4().hex[:12]}"
        staging = self._db.create_table(name, table.labelled_schema, key=table.target_key)
        rows = _Upload(table.schema, batches)
        with _explaining_refusal(table):
            rows.send(partial(staging.append, advance={self._writer: (None, position)}))
        self._sequences[name] = position
        return MirroredTable(table, table, position, name)

    def add(self, table: MirroredTable) -> None:
        """Mirror a staged table from now on, in place of any earlier copy."""
        table.replaces_rows = self.describe(table.stored.target) is not None
        self._write_state(_to_state_rows([table]))
        self.tables[table.stored.name] = table

    def drop_unused_staging_tables(self) -> None:
        used = {table.staging_table for table in self.tables.values()}
        for name in self._db.table_names():
            if name.startswith(f"{self._state_name}-") and name not in used:
                self._db.drop_table(name, purge=True)

    def publish_staged_tables(self, position: int) -> list[str]:
        """Rename the staging tables that the others have caught up with, and return the names."""
        ready = [t for t in self.tables.values() if t.staging_table and t.position <= position]
        for table in ready:
            self._db.rename_table(table.location, table.stored.target)
            self._sequences[table.stored.target] = self._sequences[table.location]
            table.staging_table = None
        if ready:
            self._write_state(_to_state_rows(ready))
        return [table.stored.target for table in ready]

    # Commits

    def commit(self, pieces: Iterator[list[TableChanges]], position: int) -> int:
        """Apply the log up to a position to all tables at once, and return the count of changes.

        Staged rows that replace a table's, and each new definition, are part of that commit.
        """
        redefined = [t for t in self.tables.values() if t.replaces_rows or t.stored != t.latest]
        rewritten = [table for table in redefined if self._add_columns(table)]
        first = list(islice(filter(None, pieces), 2))
        # A transaction writes its rows twice, so one write goes without.
        is_one_write = not redefined and sum(map(len, first)) <= 1
        is_one_write &= all(_takes_one_write(changes) for changes in chain(*first))
        count = 0
        with nullcontext() if is_one_write else self._db.transaction():
            for table in rewritten:
                self._rewrite(table, position)
            for piece in chain(first, pieces):
                self._apply_together(piece, position)
                count += sum(len(one.rows.kinds) + one.is_truncated for one in piece)
            if redefined:
                self._write_state(_to_state_rows(map(_as_committed, redefined)))
        for table in redefined:
            self.tables[table.stored.name] = _as_committed(table)
        if any(table.replaces_rows for table in redefined):
            self.drop_unused_staging_tables()
        return count

    def store_position(self, position: int) -> None:
        """Record that every table has all its changes up to a position."""
        if position > self.position:
            self._write_state(pa.schema(_STATE_COLUMNS).empty_table(), position)

    def _add_columns(self, table: MirroredTable) -> bool:
        """Add a table's new columns, and return whether its rows must be written again."""
        old = table.stored.schema.names
        added = [one for one in table.latest.columns if one.target not in old]
        must_rewrite = table.replaces_rows or any(one.missing_value is not None for one in added)
        destination = self._table(table.destination)
        description = destination.describe()
        # A rewrite adds the columns itself, with their values, unless the table has column ids.
        if not must_rewrite or description.properties.get(_SCHEMA_ON_READ) == "true":
            lacking = [
                one for one in table.latest.schema if one.name not in description.schema.names
            ]
            if lacking:
                destination.alter(add={one.name: type_name(one.type) for one in lacking})
        return must_rewrite

    def _rewrite(self, table: MirroredTable, position: int) -> None:
        """Write a table's staged or own rows again, with the values of its added columns."""
        latest, old = table.latest, table.stored.schema.names
        constants = {
            one.target: latest.parse(one, pa.array([one.missing_value], pa.string()), self._policy)
            for one in latest.columns
            if one.target not in old
        }

        def complete(rows: pa.RecordBatch) -> pa.RecordBatch:
            firsts = np.zeros(len(rows), np.int32)
            columns = [
                constants[one.name].take(firsts) if one.name in constants else rows[one.name]
                for one in latest.schema
            ]
            return pa.record_batch(columns, names=latest.schema.names).cast(latest.schema)

        kept = [name for name in latest.schema.names if name in old]
        with closing(self._table(table.location).scan(columns=kept).to_batches()) as stored:
            self._overwrite(table, map(complete, stored), position)

    def _apply_together(self, piece: list[TableChanges], position: int) -> None:
        """Write to several tables at a time, since each write mostly waits for the server."""

        def apply(changes: TableChanges) -> None:
            with _explaining_refusal(changes.table):
                self._apply(changes, position)

        with ThreadPoolExecutor(_CONCURRENT_WRITES, "write") as executor:
            # A thread takes part in the transaction by having its context.
            writes = [executor.submit(copy_context().run, apply, changes) for changes in piece]
        for write in writes:
            write.result()

    def _apply(self, changes: TableChanges, position: int) -> None:
        table = self.tables[changes.table.name]
        name = table.destination
        write: Callable[..., object]
        if table.latest.key:
            rows = net_by_key(changes, self._policy, partial(self._read_stored, name))
            write = self._table(name).upsert
        else:
            rows, removed = split_keyless(changes, self._policy)
            write = self._table(name).append
            if len(removed):
                self._remove_rows(table, changes, rows, removed, position)
                return
        if changes.is_truncated:
            write = self._table(name).overwrite_table
        write(rows, advance=self._advance(name, position), schema_strategy="enforce")

    def _remove_rows(
        self,
        table: MirroredTable,
        changes: TableChanges,
        added: pa.Table,
        removed: pa.Table,
        position: int,
    ) -> None:
        """Change a table with no key, which may have equal rows, by writing all of it again."""
        codes, distinct = dictionary_encode(serialize_rows(removed))
        left = np.bincount(codes)

        def keep(batch: pa.RecordBatch) -> pa.RecordBatch:
            found = positions_in(serialize_rows(pa.table(batch)), distinct)
            rows = np.flatnonzero(found >= 0)
            rows = rows[np.argsort(found[rows], kind="stable")]
            ranks = np.arange(len(rows)) - np.searchsorted(found[rows], found[rows])
            rows = rows[ranks < left[found[rows]]]
            np.subtract.at(left, found[rows], 1)
            return batch.take(np.delete(np.arange(len(batch)), rows))

        limit = 0 if changes.is_truncated else None
        scan = self._table(table.destination).scan(columns=added.column_names, limit=limit)
        with closing(scan.to_batches()) as stored:
            batches = chain((one.cast(added.schema) for one in stored), added.to_batches())
            self._overwrite(table, map(keep, batches), position)
        if left.any():
            raise CopyNeededError(table.latest, "its copy lacks a row that was changed")

    def _overwrite(
        self, table: MirroredTable, batches: Iterator[pa.RecordBatch], position: int
    ) -> None:
        write = self._table(table.destination).overwrite_table
        advance = self._advance(table.destination, position)
        rows = _Upload(table.latest.schema, batches)
        rows.send(partial(write, advance=advance, schema_strategy="merge"))

    def _read_stored(self, name: str, keys: pa.Table, column: str) -> pa.ChunkedArray[Any]:
        starts = range(0, len(keys), _KEYS_PER_READ)
        found = (
            self._table(name).get(keys.slice(at, _KEYS_PER_READ), columns=column) for at in starts
        )
        return pa.concat_tables(found)[column]

    # The state

    def _find_copy(self, row: Mapping[str, Any]) -> MirroredTable | None:
        """Return a table that the state lists, unless its rows are gone or from an older copy."""
        definition = SourceTable.from_json(row["definition"])
        target = self.describe(definition.target)
        staging = self.describe(row["staging_table"]) if row["staging_table"] else None
        # A staging table is missing if the ingest was killed just after renaming it.
        found = staging or target
        position = found.writers.get(self._writer) if found else None
        if position is None or position < (row["copy_position"] or 0):
            return None
        if staging is None:
            return MirroredTable(definition, definition, position)
        return MirroredTable(definition, definition, position, staging.table, target is not None)

    def _write_state(self, rows: pa.Table, position: int | None = None) -> None:
        version = (self._version or 0) + 1
        advance = self._advance(self._state_name, position or self.position)
        self._state.upsert(rows, advance=advance | {_STATE_VERSION: (self._version, version)})
        self._version = version

    def _advance(self, name: str, position: int) -> dict[str, tuple[int | None, int]]:
        """Return the move of a table's position, which fails if another has moved it."""
        old, self._sequences[name] = self._sequences.get(name), position
        return {self._writer: (old, position)}

    def _table(self, name: str) -> Table:
        if name not in self._handles:
            self._handles[name] = self._db.table(name)
        return self._handles[name]


def read_mirror_id(db: Connection, slot: str) -> str | None:
    """Return the id of a slot's mirror in this warehouse, if there is one."""
    with suppress(NotFoundError):
        return db.table(f"{_STATE_SCHEMA}.{slot}").describe().properties.get(_ID_PROPERTY)
    return None


def read_mirrored_names(db: Connection, slot: str) -> set[str]:
    """Return the source tables that a slot's mirror has in this warehouse. It creates nothing."""
    if not read_mirror_id(db, slot):
        return set()
    rows = db.table(f"{_STATE_SCHEMA}.{slot}").scan(columns="source").to_arrow()
    return {row["source"] for row in rows.to_pylist()}


def remove_state(db: Connection, slot: str) -> None:
    """Delete a slot's state table and staging tables. The mirrored tables stay."""
    state = f"{_STATE_SCHEMA}.{slot}"
    for name in reversed(db.table_names()):
        if name == state or name.startswith(f"{state}-"):
            db.drop_table(name, purge=True)


class _Upload:
    """Batches for one write. The client would report an error among them as one of its own."""

    def __init__(self, schema: pa.Schema, batches: Iterator[pa.RecordBatch]) -> None:
        self._schema, self._batches = schema, batches
        self._error: Exception | None = None

    def send(self, write: Callable[[pa.RecordBatchReader], object]) -> None:
        try:
            write(pa.RecordBatchReader.from_batches(self._schema, self._read()))
        except Exception as error:
            raise self._error or error from None

    def _read(self) -> Iterator[pa.RecordBatch]:
        try:
            yield from self._batches
        except Exception as error:
            self._error = error
            raise


@contextmanager
def _explaining_refusal(table: SourceTable) -> Iterator[None]:
    """The server's refusal of a row, as for an empty key, names neither the table nor a way on."""
    try:
        yield
    except (InvalidRequestError, SchemaMismatchError) as error:
        raise IngestError(
            f"cannot store a row of {table.name}: {error}. Change that row in the source and pass "
            f"--copy-again '{table.name}', or leave the table out of --tables"
        ) from None


def _takes_one_write(changes: TableChanges) -> bool:
    """Rows that are removed from a table with no key are checked after the write."""
    return bool(changes.table.key) or bool((changes.rows.kinds == INSERT).all())


def _as_committed(table: MirroredTable) -> MirroredTable:
    staging_table = None if table.replaces_rows else table.staging_table
    return replace(table, stored=table.latest, staging_table=staging_table, replaces_rows=False)


def _to_state_rows(tables: Iterable[MirroredTable]) -> pa.Table:
    rows = [
        {
            "source": table.stored.name,
            "definition": table.stored.to_json(),
            "staging_table": table.staging_table,
            "copy_position": table.position,
        }
        for table in tables
    ]
    return pa.Table.from_pylist(rows, pa.schema(_STATE_COLUMNS))
