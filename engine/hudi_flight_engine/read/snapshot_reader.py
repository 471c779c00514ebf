"""Reading one base file or log block as a snapshot sees it.

Whatever schema a file was written in, its rows come out in the snapshot's. Nothing is merged here:
`file_group_reader` does that, from the rows and versions that `SnapshotReader` gives.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import numpy as np
import pyarrow as pa

from hudi_flight_engine.arrow.arrays import (
    AnyArray,
    column_at,
    repeat_value,
    top_level_columns,
    type_at,
    with_column,
)
from hudi_flight_engine.errors import CorruptError, UnsupportedError
from hudi_flight_engine.expr.clauses import Predicate
from hudi_flight_engine.format.log_blocks import BlockType, Header
from hudi_flight_engine.keygen.generator import KeyFormat, KeyGenerator, possible_key_formats
from hudi_flight_engine.keygen.partition_paths import partition_values
from hudi_flight_engine.read.decoder import READABLE_BLOCKS, FileDecoder, LogContents, LogFileBlock
from hudi_flight_engine.read.merger import (
    VersionKind,
    marked_as_deleted,
    marker_columns,
    versions_table,
)
from hudi_flight_engine.read.table_cache import TableCache
from hudi_flight_engine.runtime.cache import cached_property
from hudi_flight_engine.runtime.memory import MemoryBudget
from hudi_flight_engine.schema.columns import META_FIELDS, RECORD_KEY, nulls
from hudi_flight_engine.schema.projection import Projection, plan_projection
from hudi_flight_engine.schema.table_schema import TableSchema
from hudi_flight_engine.timeline.file_system_view import BaseFile, FileSlice, LogFile
from hudi_flight_engine.timeline.history import TableHistory
from hudi_flight_engine.timeline.instants import RESTORE, ROLLBACK
from hudi_flight_engine.timeline.snapshot import Snapshot

_MAX_BATCH_BYTES = 32 << 20
_OPERATION = "_hoodie_operation"


class SnapshotReader:
    """Reads the rows and the versions in the files of one snapshot.

    `schema` replaces the snapshot's own, as for a write that changes it. With `cache_columns`, what
    `column_cache` decodes may stay in the cache. Writes and table services go without, since the
    files that they read are about to be replaced. The files' `ignored` columns are read as null.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        memory: MemoryBudget,
        schema: TableSchema | None = None,
        *,
        cache_columns: bool = False,
        ignored: Sequence[str] = (),
    ) -> None:
        self.snapshot = snapshot
        self.config = snapshot.config
        self.storage = snapshot.storage
        self.memory = memory
        self.cache = TableCache(memory, snapshot.state.incarnation)
        self.decoder = FileDecoder(self.storage, self.cache, snapshot)
        self.cache_columns = cache_columns
        self._ignored = ignored

        self.schema = schema or snapshot.schema
        self.full_schema = pa.schema([*META_FIELDS, *self.schema.arrow])
        """The meta columns, and then the table's own."""
        # Hudi ignores a default ordering field that the table does not have.
        declared = self.config.merge_rules.ordering
        exists = all(type_at(self.schema.arrow, name) for name in declared)
        self.ordering = declared if exists else ()

        self.batch_bytes = max(1, min(memory.step_bytes // 4, _MAX_BATCH_BYTES))
        self.merge_bytes = min(memory.step_bytes, self.config.merge_bytes or memory.step_bytes)
        """How large the decoded logs of a slice may be before their merge spills to disk."""

    # Base files

    def chunks(self, base: BaseFile, predicate: Predicate | None = None) -> list[range]:
        """Divide a file into chunks: ranges of row groups that are each worth a task of their own.

        Row groups are left out if they cannot match `predicate`.
        """
        footer = self.decoder.footer(base)
        chunks = footer.chunks(self.batch_bytes)
        if predicate is None:
            return chunks
        matching = set(self.prune_row_groups(base, predicate, chain(*chunks)))
        return [run for one in chunks for run in footer.join_groups(sorted(matching & set(one)))]

    def prune_row_groups(
        self, base: BaseFile, predicate: Predicate, groups: Iterable[int]
    ) -> Iterator[int]:
        """Yield the row groups whose statistics allow a row that matches."""
        footer = self.decoder.footer(base)
        projection = self.projection(footer.schema, base.name.instant, sorted(predicate.columns))
        columns = [
            (path, file_path, kind)
            for path in predicate.paths
            if (file_path := projection.statistics_path(path))
            and (kind := type_at(self.full_schema, ".".join(path)))
            and not self.comes_from_path(path[0])
        ]
        for group in groups:
            ranges = {path: footer.range_of(group, stored, kind) for path, stored, kind in columns}
            if predicate.may_match({path: known for path, known in ranges.items() if known}):
                yield group

    def read_base_rows(
        self, base: BaseFile, chunk: range, columns: Sequence[str]
    ) -> Iterator[pa.Table]:
        """Decode some columns of a chunk, a batch at a time."""
        footer = self.decoder.footer(base)
        projection = self.projection(footer.schema, base.name.instant, columns)
        stored = self.decoder.read_chunk(base, chunk, projection.file_columns, self.batch_bytes)
        for rows in map(projection.apply, stored):
            yield self._add_partition_values(rows, base.partition)

    def read_base_versions(
        self, base: BaseFile, chunks: Sequence[range] | None = None
    ) -> Iterator[pa.Table]:
        """Read the version of each row in the file, or in some chunks of it, in order."""
        for chunk in self.chunks(base) if chunks is None else chunks:
            for rows in self.read_base_rows(base, chunk, self._version_columns):
                yield self.build_base_versions(rows)

    # Log blocks

    def log_blocks(self, file_slice: FileSlice) -> list[LogFileBlock]:
        """List the slice's log blocks that count in the snapshot, in the order of merging."""
        logs, snapshot = self.decoder.fetch_contents(file_slice.logs), self.snapshot
        if not all(log.is_plain for log in logs):
            return _resolve_log_blocks(logs, snapshot)
        return [block for log in logs if snapshot.sees(log.file.writers[0]) for block in log.blocks]

    def read_block_rows(self, block: LogFileBlock, columns: Sequence[str]) -> pa.Table:
        """Decode some columns of a block of rows. `column_cache` is what keeps them."""
        opened = self.decoder.open_block(block)
        projection = self.projection(opened.schema, block.frame.instant, columns)
        rows = projection.apply(opened.read(projection.file_columns))
        return self._add_partition_values(rows, block.file.partition)

    def read_block_versions(self, block: LogFileBlock) -> pa.Table:
        """Read the version of each row or delete in the block, in order."""
        if block.holds_deletes:
            return self._read_delete_versions(block)
        if block.is_partial and not self.block_columns(block).issuperset(self._version_columns):
            raise UnsupportedError(
                f"partial updates with no ordering value cannot be merged, and {block.file.path} "
                "has some; compact the table with Spark"
            )
        markers = marker_columns(self.config.merge_rules, self.schema.arrow)
        rows = self.read_block_rows(block, top_level_columns(*self._version_columns, *markers))
        is_delete = marked_as_deleted(rows, self.config.merge_rules)
        kinds = np.where(is_delete, VersionKind.DELETE, VersionKind.ROW)
        return self.build_versions(rows, self.record_keys(rows), kinds)

    def block_columns(self, block: LogFileBlock) -> frozenset[str]:
        """The columns that a block of rows has values for."""
        written = self.decoder.block_schema(block)
        return self.projection(written, block.frame.instant, self.full_schema.names).present

    def _read_delete_versions(self, block: LogFileBlock) -> pa.Table:
        deletes = self.decoder.block_deletes(block)
        values, unordered = deletes.ordering(self.stored_ordering_types)
        canonical = self.schema.arrow.empty_table()
        ordering = [
            column.cast(column_at(canonical, name).type)
            for column, name in zip(values, self.ordering, strict=True)
        ]
        ordered = VersionKind.OLD_DELETE if deletes.is_old else VersionKind.DELETE
        kinds = np.where(unordered, VersionKind.UNORDERED_DELETE, ordered)
        return versions_table(deletes.keys, kinds, ordering)

    # Keys and versions

    def record_keys(self, rows: pa.Table) -> AnyArray:
        """The record keys of stored rows. A table with no meta columns has them generated."""
        if self.config.has_meta_fields:
            return rows[RECORD_KEY]
        return self._key_generator.record_keys(rows, strict=False)

    def build_versions(self, rows: pa.Table, keys: AnyArray, kinds: object) -> pa.Table:
        """Build a table of versions, with the ordering values taken from `rows`."""
        return versions_table(keys, kinds, [column_at(rows, name) for name in self.ordering])

    def build_base_versions(self, rows: pa.Table) -> pa.Table:
        ordering: list[AnyArray] = [column_at(rows, name) for name in self.ordering]
        if self.config.merge_rules.overwrites_base:  # a null loses to every log version
            ordering = [nulls(rows.num_rows, column.type) for column in ordering]
        return versions_table(self.record_keys(rows), VersionKind.BASE, ordering)

    @cached_property
    def stored_ordering_types(self) -> list[pa.DataType]:
        """The types of the ordering columns, as files store them."""
        stored = self.schema.storage_schema.empty_table()
        return [column_at(stored, name).type for name in self.ordering]

    @cached_property
    def versions_cache_key(self) -> str:
        """All that a file's versions depend on, so that they outlive other changes of schema."""
        types = tuple(type_at(self.schema.arrow, name) for name in self.ordering)
        markers = marker_columns(self.config.merge_rules, self.schema.arrow)
        return repr((self.config.merge_rules, types, markers))  # a string is hashed only once

    @cached_property
    def key_formats(self) -> tuple[KeyFormat, ...]:
        """Every format that the table's record keys may have."""
        return tuple(possible_key_formats(self.config, self.schema.arrow))

    @cached_property
    def _version_columns(self) -> list[str]:
        key = [RECORD_KEY] if self.config.has_meta_fields else self.config.key
        return top_level_columns(*key, *self.ordering)

    @cached_property
    def _key_generator(self) -> KeyGenerator:
        return KeyGenerator.for_table(self.config, self.schema.arrow, lambda: None)

    # From a file's schema to the snapshot's

    def comes_from_path(self, column: str) -> bool:
        """Whether files lack the column, so that its value is parsed from the partition path."""
        return self.config.drops_partition_columns and column in self.config.partition_by

    def projection(self, written: pa.Schema, instant: str, columns: Sequence[str]) -> Projection:
        """Plan how to get some columns from a file that an instant wrote with this schema."""
        if written.get_field_index(_OPERATION) >= 0:
            raise UnsupportedError(
                f"change-log tables, whose files have the column {_OPERATION}, are not supported; "
                "use Flink to copy the rows to a table without changelog mode"
            )
        if self._ignored:
            written = pa.schema(field for field in written if field.name not in self._ignored)
        return plan_projection(self.schema, written, instant, tuple(columns))

    def _add_partition_values(self, rows: pa.Table, partition: str) -> pa.Table:
        for name in filter(self.comes_from_path, rows.column_names):
            value = partition_values(self.config, self.schema.arrow, partition)[name]
            rows = with_column(rows, name, repeat_value(value, rows.num_rows))
        return rows


def _resolve_log_blocks(logs: list[LogContents], snapshot: Snapshot) -> list[LogFileBlock]:
    """Pick the blocks that count from logs that were appended to, rolled back or compacted."""
    blocks: list[LogFileBlock] = []
    for log in logs:
        _check_block_instants(log.file, log.blocks, snapshot.state.history)
        for block in log.blocks:
            frame = block.frame
            if frame.type == BlockType.COMMAND:
                rolled_back = frame.header.get(Header.TARGET_INSTANT)
                if not rolled_back:
                    raise _damage_error(block)
                blocks = [one for one in blocks if one.frame.instant != rolled_back]
            elif not frame.instant or snapshot.sees(frame.instant):
                blocks.append(block)

    for block in blocks:
        if block.frame.type == BlockType.DAMAGED or not block.frame.instant:
            raise _damage_error(block)
        if block.frame.type not in READABLE_BLOCKS:
            raise UnsupportedError(
                f"log blocks of type {block.frame.type} cannot be read, and {block.file.path} has "
                "one; compact the table with Spark"
            )
    return _apply_log_compactions(blocks)


def _check_block_instants(log: LogFile, blocks: list[LogFileBlock], history: TableHistory) -> None:
    """Check that the blocks are those of the commits that wrote the log.

    Headers have no checksum, and a damaged instant time would silently hide a block.
    """
    if log.size and not set(log.writers) <= {block.frame.instant for block in blocks}:
        raise CorruptError(f"{log.path} lacks the blocks of a commit that wrote to it")
    for block in blocks if log.writers else ():
        time = block.frame.instant
        is_unknown = time not in log.writers and block.frame.type != BlockType.COMMAND
        if (
            is_unknown
            and block.frame.start < log.size
            and not _may_have_appended(time, log, history)
        ):
            raise _damage_error(block)


def _may_have_appended(time: str, log: LogFile, history: TableHistory) -> bool:
    """Whether an archived or failed write may have appended to the log, as in table version 6."""
    if history.has_completion_times and log.writers == (log.name.instant,):
        return False
    timeline = history.timeline
    if timeline.is_archived(time) or time in timeline.pending:
        return True
    instants = chain(timeline.instants, history.archive.instants)
    return any(instant.action in (ROLLBACK, RESTORE) for instant in instants)


def _apply_log_compactions(blocks: list[LogFileBlock]) -> list[LogFileBlock]:
    """Put the blocks of each log compaction in the place of those that it compacted."""
    compactions = (block.frame.instant for block in blocks if _compacted_instants(block))
    for time in dict.fromkeys(compactions):
        compacted = [block for block in blocks if block.frame.instant == time]
        replaced = {time}.union(*map(_compacted_instants, compacted))
        first = next(n for n, block in enumerate(blocks) if block.frame.instant in replaced)
        rest = [block for block in blocks[first:] if block.frame.instant not in replaced]
        blocks = [*blocks[:first], *compacted, *rest]
    return blocks


def _compacted_instants(block: LogFileBlock) -> list[str]:
    times = block.frame.header.get(Header.COMPACTED_INSTANTS)
    return times.split(",") if times else []


def _damage_error(block: LogFileBlock) -> CorruptError:
    return CorruptError(f"{block.file.path} is damaged at byte {block.frame.start}")
