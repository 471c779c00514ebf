"""The rows of any file of a table, in the schema of one snapshot."""

import hashlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.arrays import (
    AnyArray,
    Mask,
    column_at,
    filter_rows,
    repeat_value,
    split_by_bytes,
    to_mask,
    top_level_columns,
    type_at,
    with_column,
)
from hudi_flight_engine.config.table_config import MergeRules
from hudi_flight_engine.errors import UnsupportedError
from hudi_flight_engine.expr import Predicate
from hudi_flight_engine.keygen import KeyGenerator, partition_values
from hudi_flight_engine.read.decoder import FileDecoder, LogFileBlock, effective_blocks
from hudi_flight_engine.read.merger import VersionKind, versions_table
from hudi_flight_engine.read.table_cache import TableCache
from hudi_flight_engine.runtime.cache import cached_property
from hudi_flight_engine.runtime.memory import MemoryBudget
from hudi_flight_engine.schema.columns import IS_DELETED, META_FIELDS, RECORD_KEY
from hudi_flight_engine.schema.projection import Projection, plan_projection
from hudi_flight_engine.schema.table_schema import TableSchema
from hudi_flight_engine.timeline.file_system_view import BaseFile, FileSlice
from hudi_flight_engine.timeline.snapshot import Snapshot

_LARGEST_BATCH = 32 << 20
_CHUNK_ROWS = 1 << 17
_CHUNK_BYTES = 16 << 20
_SMALL_BLOCK_BYTES = 256 << 10
"""Up to this size, opening a block costs more than its rows do, so they are kept."""
_OPERATION = "_hoodie_operation"


class SnapshotReader:
    def __init__(
        self, snapshot: Snapshot, memory: MemoryBudget, schema: TableSchema | None = None
    ) -> None:
        """`schema` is for a write that changes the snapshot's."""
        self.snapshot = snapshot
        self.config = snapshot.config
        self.schema = schema or snapshot.schema
        self.memory = memory
        self.batch_bytes = max(1, min(memory.step_bytes // 4, _LARGEST_BATCH))
        self.merge_step = min(memory.step_bytes, self.config.merge_bytes or memory.step_bytes)
        self.keeps_columns = False
        self.cache = TableCache(memory, snapshot.state.incarnation)
        self.decoder = FileDecoder(snapshot.state.storage, self.cache)
        self.full_schema = pa.schema([*META_FIELDS, *self.schema.arrow])
        # Hudi ignores a default ordering field that the table does not have.
        declared = self.config.merging.ordering
        exists = all(type_at(self.schema.arrow, name) for name in declared)
        self.ordering = declared if exists else ()

    def log_blocks(self, file_slice: FileSlice) -> list[LogFileBlock]:
        return effective_blocks(file_slice, self.snapshot, self.decoder)

    def chunks(
        self, base: BaseFile, predicate: Predicate | None = None, keep: Mask | None = None
    ) -> list[range]:
        """Runs of the row groups that may hold matching rows, each worth reading on its own."""
        footer = self.decoder.footer(base)
        groups = [n for n, rows in enumerate(footer.group_rows) if rows]
        if keep is not None:
            groups = footer.groups_with(keep) if keep.any() else []
        if predicate and groups:
            groups = list(filter(self.group_test(base, predicate), groups))
        most_rows = min(_CHUNK_ROWS, footer.num_rows * _CHUNK_BYTES // max(1, base.size))
        chunks: list[range] = []
        for group in groups:
            follows = bool(chunks) and chunks[-1].stop == group
            if follows and len(footer.rows_of(range(chunks[-1].start, group + 1))) <= most_rows:
                chunks[-1] = range(chunks[-1].start, group + 1)
            else:
                chunks.append(range(group, group + 1))
        return chunks

    def group_test(self, base: BaseFile, predicate: Predicate) -> Callable[[int], bool]:
        footer = self.decoder.footer(base)
        projection = self._projection(footer.schema, base.name.instant, sorted(predicate.columns))
        stored = [
            (path, file_path, kind)
            for path in predicate.paths
            if (file_path := projection.statistics_path(path))
            and (kind := type_at(self.full_schema, ".".join(path)))
            and not self.comes_from_path(path[0])
        ]

        def may_match(group: int) -> bool:
            ranges = {path: footer.range_of(group, there, kind) for path, there, kind in stored}
            return predicate.may_match({path: known for path, known in ranges.items() if known})

        return may_match

    def read_base_rows(
        self, base: BaseFile, chunk: range, columns: Sequence[str], keep: Mask | None = None
    ) -> Iterator[pa.Table]:
        """`keep` has an entry for each row of the whole file."""
        footer = self.decoder.footer(base)
        projection = self._projection(footer.schema, base.name.instant, columns)
        span = footer.rows_of(chunk)
        if self.keeps_columns:
            cached = KeptColumns(self.decoder, self.cache, base, chunk, self.batch_bytes)
            wanted = None if keep is None else keep[span.start : span.stop]
            if (kept := cached.rows(projection.file_columns, wanted)) is not None:
                rows = self._with_path_values(projection.apply(kept), base.partition)
                yield from split_by_bytes(rows, self.batch_bytes)
                return
        position = span.start
        for stored in self.decoder.base_rows(
            base, chunk, projection.file_columns, self.batch_bytes
        ):
            rows = self._with_path_values(projection.apply(stored), base.partition)
            yield rows if keep is None else filter_rows(rows, keep[position : position + len(rows)])
            position += len(rows)

    def base_versions(
        self, base: BaseFile, chunks: Sequence[range] | None = None
    ) -> Iterator[pa.Table]:
        """One version for each row, in order."""
        for chunk in self.chunks(base) if chunks is None else chunks:
            yield from map(
                self.versions_of_base, self.read_base_rows(base, chunk, self._version_columns)
            )

    def versions_of_base(self, rows: pa.Table) -> pa.Table:
        return self.build_versions(rows, self.record_keys(rows), VersionKind.BASE)

    def read_block_rows(self, block: LogFileBlock, columns: Sequence[str]) -> pa.Table:
        if block.size > _SMALL_BLOCK_BYTES:
            return self._decode(block, columns)
        key = "columns", block.identity, self.schema, tuple(columns)
        return self.cache.get(key, lambda: self._decode(block, columns), block.file)

    def block_columns(self, block: LogFileBlock) -> frozenset[str]:
        """The columns that a block of rows has values for."""
        written = self.decoder.block_schema(block)
        return self._projection(written, block.frame.instant, self.full_schema.names).present

    def block_versions(self, block: LogFileBlock) -> pa.Table:
        if block.holds_deletes:
            return self._delete_versions(block)
        if block.is_partial and not self.block_columns(block).issuperset(self._version_columns):
            raise UnsupportedError(f"partial updates with no ordering value, in {block.file.path}")
        markers = marker_columns(self.config.merging, self.schema.arrow)
        rows = self._decode(block, top_level_columns(*self._version_columns, *markers))
        kinds = np.where(
            marked_as_deleted(rows, self.config.merging), VersionKind.DELETE, VersionKind.ROW
        )
        return self.build_versions(rows, self.record_keys(rows), kinds)

    def build_versions(self, rows: pa.Table, keys: AnyArray, kinds: object) -> pa.Table:
        return versions_table(keys, kinds, [column_at(rows, name) for name in self.ordering])

    @cached_property
    def stored_ordering_types(self) -> list[pa.DataType]:
        stored = self.schema.storage_schema.empty_table()
        return [column_at(stored, name).type for name in self.ordering]

    @cached_property
    def versions_form(self) -> str:
        """What the versions of a file depend on, so that they outlive other schema changes."""
        types = tuple(type_at(self.schema.arrow, name) for name in self.ordering)
        markers = marker_columns(self.config.merging, self.schema.arrow)
        return repr((self.config.merging, types, markers))  # a string keeps its hash

    def _decode(self, block: LogFileBlock, columns: Sequence[str]) -> pa.Table:
        plan = partial(self._projection, instant=block.frame.instant, columns=columns)
        return self._with_path_values(self.decoder.block_rows(block, plan), block.file.partition)

    def _delete_versions(self, block: LogFileBlock) -> pa.Table:
        deletes = self.decoder.block_deletes(block)
        values, unordered = deletes.ordering(self.stored_ordering_types)
        canonical = self.schema.arrow.empty_table()
        ordering = [
            column.cast(column_at(canonical, name).type)
            for column, name in zip(values, self.ordering, strict=True)
        ]
        kinds = np.where(unordered, VersionKind.UNORDERED_DELETE, VersionKind.DELETE)
        return versions_table(deletes.keys, kinds, ordering)

    @cached_property
    def _version_columns(self) -> list[str]:
        key = [RECORD_KEY] if self.config.has_meta_fields else self.config.key
        return top_level_columns(*key, *self.ordering)

    def record_keys(self, rows: pa.Table) -> AnyArray:
        if self.config.has_meta_fields:
            return rows[RECORD_KEY]
        return self._key_generator.record_keys(rows, strict=False)

    @cached_property
    def _key_generator(self) -> KeyGenerator:
        return KeyGenerator.for_table(self.config, self.schema.arrow, lambda: None)

    def _projection(self, written: pa.Schema, instant: str, columns: Sequence[str]) -> Projection:
        if written.get_field_index(_OPERATION) >= 0:
            raise UnsupportedError(f"change-log tables, whose files have the column {_OPERATION}")
        return plan_projection(self.schema, written, instant, tuple(columns))

    def comes_from_path(self, column: str) -> bool:
        return self.config.drops_partition_columns and column in self.config.partition_by

    def _with_path_values(self, rows: pa.Table, partition: str) -> pa.Table:
        for name in filter(self.comes_from_path, rows.column_names):
            value = partition_values(self.config, self.schema.arrow, partition)[name]
            rows = with_column(rows, name, repeat_value(value, rows.num_rows))
        return rows


def marker_columns(rules: MergeRules, schema: pa.Schema) -> list[str]:
    """The columns that can make a row a delete."""
    names = [IS_DELETED, rules.delete_marker[0]] if rules.delete_marker else [IS_DELETED]
    return [name for name in names if name in schema.names]


def marked_as_deleted(rows: pa.Table, rules: MergeRules) -> Mask:
    deleted = np.zeros(rows.num_rows, np.bool_)
    for name in marker_columns(rules, rows.schema):
        if name == IS_DELETED:
            if pa.types.is_boolean(rows[name].type):
                deleted |= to_mask(rows[name])
        elif rules.delete_marker:
            marker = pa.scalar(rules.delete_marker[1])
            deleted |= to_mask(pc.equal(rows[name].cast(pa.string()), marker))
    return deleted


_Load = Callable[[Sequence[str]], pa.Table]


class KeptColumns:
    """Those of one chunk. They are added only while the cache has room, so they evict nothing."""

    def __init__(
        self,
        sources: FileDecoder,
        cache: TableCache,
        base: BaseFile,
        chunk: range,
        batch_bytes: int,
    ) -> None:
        self._sources = sources
        self._cache = cache
        self._base = base
        self._chunk = chunk
        self._batch_bytes = batch_bytes
        self._has_room = cache.has_room

    def rows(self, columns: Sequence[str], keep: Mask | None) -> pa.Table | None:
        """`keep` has an entry for each row of the chunk. None if there is no room for them."""
        if not columns or not (self._has_room or self._has(columns, None)):
            return None
        if keep is None or keep.all():
            return self._stored(columns)

        def live(names: Sequence[str]) -> pa.Table:
            return self._stored(names).filter(pa.array(keep))

        # Hiding the rows that logs have replaced takes about as long as decoding.
        mask = hashlib.sha256(np.packbits(keep).tobytes()).digest()
        is_look_up = 2 * np.count_nonzero(keep) < len(keep)
        if is_look_up or not (self._has_room or self._has(columns, mask)):
            return live(columns)
        group = FileSlice(self._base.partition, self._base.name.file_id, self._base, ())
        return self._joined(columns, mask, live, partial(self._cache.of_slice, file_slice=group))

    def _stored(self, columns: Sequence[str]) -> pa.Table:
        def decoded(names: Sequence[str]) -> pa.Table:
            pieces = self._sources.base_rows(self._base, self._chunk, names, self._batch_bytes)
            return pa.concat_tables(pieces)

        return self._joined(columns, None, decoded, partial(self._cache.get, of=self._base))

    def _joined(
        self,
        columns: Sequence[str],
        mask: bytes | None,
        load: _Load,
        cached: Callable[..., pa.Table],
    ) -> pa.Table:
        """The missing columns are loaded together, and kept apart."""
        missing = [name for name in columns if not self._has([name], mask)]
        fresh = load(missing) if missing else pa.table({})

        def column(name: str) -> pa.Table:
            return fresh.select([name]) if name in missing else load([name])

        kept = [cached(self._key(name, mask), partial(column, name)) for name in columns]
        schema = pa.schema([one.schema.field(0) for one in kept])
        return pa.table([one.column(0) for one in kept], schema=schema)

    def _has(self, columns: Sequence[str], mask: bytes | None) -> bool:
        return all(self._cache.has(self._key(name, mask)) for name in columns)

    def _key(self, column: str, mask: bytes | None) -> Hashable:
        return "column", self._base.path, self._base.size, self._chunk, column, mask
