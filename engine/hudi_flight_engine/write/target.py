"""The target of a write: the table at one snapshot, under the schema that the write commits."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

import numpy as np
import pyarrow as pa

from hudi_flight_engine.arrow.arrays import take, top_level_columns, type_at
from hudi_flight_engine.commit.conflicts import PendingServices
from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.config.table_config import SCHEMA_STRATEGIES
from hudi_flight_engine.errors import InvalidRequestError, SchemaMismatchError
from hudi_flight_engine.keygen.buckets import bucket_of_file
from hudi_flight_engine.keygen.generator import KeyGenerator
from hudi_flight_engine.read.file_group_reader import open_slice
from hudi_flight_engine.read.snapshot_reader import SnapshotReader
from hudi_flight_engine.runtime.cache import cached_property
from hudi_flight_engine.schema.columns import FILE_NAME, PARTITION_PATH, RECORD_KEY
from hudi_flight_engine.schema.evolution import ReconciledSchema, evolve_schema
from hudi_flight_engine.schema.table_schema import TableSchema
from hudi_flight_engine.timeline.file_system_view import FileSlice
from hudi_flight_engine.timeline.snapshot import Snapshot, past_schemas

_SAMPLE_ROWS = 100
Result = TypeVar("Result")

_ON_READ_WARNING = (
    "this table's schema has changed in a way that needs column ids: "
    "Spark must read and write it with hoodie.schema.on.read.enable=true"
)


class WriteTarget:
    """The table as one attempt at a write sees it. Every step of the write is given one.

    `schema` is the one that the write will commit, and `dropped_columns` are those that it was
    sent and leaves out.
    """

    def __init__(
        self,
        context: TableContext,
        snapshot: Snapshot,
        schema: TableSchema,
        dropped_columns: tuple[str, ...] = (),
    ) -> None:
        self.context = context
        self.runtime = context.runtime
        self.snapshot = snapshot
        self.config = snapshot.config
        self.schema = schema
        self.dropped_columns = dropped_columns
        self.changes_schema = schema != snapshot.schema
        if self.changes_schema:
            self.runtime.limits.check_schema(schema.arrow)
        self.warnings = (_ON_READ_WARNING,) if self.changes_schema and schema.on_read else ()
        self.reader = SnapshotReader(snapshot, context.runtime.memory, schema)

    @cached_property
    def pending(self) -> PendingServices:
        """The compactions and clusterings that are planned and not finished."""
        return PendingServices(self.snapshot.state)

    @cached_property
    def keys(self) -> KeyGenerator:
        return KeyGenerator.for_table(self.config, self.schema.arrow, self.sample)

    def check_partitions(self, written: Collection[str]) -> None:
        """Raise if writing to these partitions would pass a limit on their number."""
        self.runtime.limits.check_partitions(written, self.snapshot.state.files.partitions)

    def new_file_id(self) -> str:
        while True:
            file_id = f"{self.runtime.new_uuid()}-0"
            if bucket_of_file(file_id) is None:  # or the table could pass for a bucketed one
                return file_id

    def sample(self) -> pa.Table | None:
        """A few stored rows of one file group, to learn how keys and paths are spelled."""
        with suppress(_NoRowsError):
            return self.reader.cache.get(("sample", self.schema), self._read_sample)
        return None

    def map_slices(
        self, work: Callable[[FileSlice], Result], slices: Iterable[FileSlice]
    ) -> Iterator[Result]:
        """Run `work` on each file slice in parallel, and yield the results in order."""
        return self.runtime.map(work, slices, self.context.storage, lambda one: one.size)

    def _read_sample(self) -> pa.Table:
        named = top_level_columns(*self.config.key, *self.config.partition_by)
        columns = [RECORD_KEY, PARTITION_PATH, FILE_NAME]
        columns += [name for name in named if name in self.schema.arrow.names]
        for partition in self.snapshot.partitions():
            for one in self.snapshot.slices(partition):
                unmerged = replace(one, logs=()) if one.base else one
                pieces = open_slice(self.reader, unmerged, columns)
                for rows in (rows for piece in pieces for rows in piece):
                    return take(rows, np.arange(min(rows.num_rows, _SAMPLE_ROWS)))
        raise _NoRowsError


class _NoRowsError(Exception):
    """The table has no row to sample. It is raised, so that the cache does not remember it."""


def reconcile_columns(
    snapshot: Snapshot, sent: pa.Schema, strategy: str | None = None, drop_unknown: bool = False
) -> ReconciledSchema:
    """Return the schema under which the table takes these columns, by a schema strategy."""
    config = snapshot.config
    if strategy not in (None, *SCHEMA_STRATEGIES):
        raise InvalidRequestError(f'schema_strategy is "enforce" or "merge", not "{strategy}"')
    if strategy == "merge" and drop_unknown:
        raise InvalidRequestError('drop_unknown_columns goes with the schema strategy "enforce"')
    return evolve_schema(
        snapshot.schema,
        sent,
        merge=not drop_unknown and (strategy or config.schema_strategy) == "merge",
        drop_unknown=drop_unknown,
        protected=config.protected_columns,
        allow_on_read=config.allows_schema_on_read,
        past=lambda: past_schemas(snapshot.state),
    )


def require_columns(sent: pa.Schema, names: Sequence[str], role: str) -> None:
    """Raise unless all these columns were sent. `role` says what they are, for the message."""
    for name in names:
        if type_at(sent, name) is None:
            raise SchemaMismatchError(f'the rows lack the {role} column "{name}"')
