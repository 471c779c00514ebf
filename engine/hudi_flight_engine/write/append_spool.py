"""Preparing a large append while its rows still arrive.

Its files cannot be written yet, since every row carries the time of its commit, and a commit must
not wait for a client. All that comes before is done meanwhile, on other threads: the rows are cut
into *runs*, and each run is checked, hashed for the request's fingerprint, and split by partition.
So rows that do not fit in memory are spilled once, in the order in which files need them.

An upsert into an empty table is prepared too, since it is an append unless it repeats a key.

The preparation decides nothing, and holds no lock. If a row is refused, if a key has to be compared
with the stored ones, if memory is short, or if the table is altered meanwhile, the spool gives its
rows back as they were sent, and the append is planned like any other, which also words any error.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from threading import Event
from typing import cast

import numpy as np
import pyarrow as pa

from hudi_flight_engine.arrow.arrays import (
    Indices,
    Numbers,
    consolidate,
    count_bytes,
    split_by_bytes,
)
from hudi_flight_engine.arrow.binary import Hashes, hash_strings
from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.config.table_config import MIB
from hudi_flight_engine.errors import BusyError, HudiError, StorageError
from hudi_flight_engine.keygen.buckets import Buckets
from hudi_flight_engine.read.file_group_reader import check_mergeable
from hudi_flight_engine.runtime.spill import RowChunk, RowSet
from hudi_flight_engine.runtime.spool import Spool, read_whole
from hudi_flight_engine.runtime.threads import start_task
from hudi_flight_engine.schema.coercion import coerce_rows
from hudi_flight_engine.schema.columns import RECORD_KEY
from hudi_flight_engine.timeline.commit_metadata import RowCounts
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.write.batch import KeyedBatch, has_infinite_key
from hudi_flight_engine.write.column_rules import Defaults, with_defaults
from hudi_flight_engine.write.partitioner import new_chunk_bytes, verified_buckets
from hudi_flight_engine.write.plan import InsertLocation, WritePlan, WriteTarget
from hudi_flight_engine.write.precombine import check_whole_rows
from hudi_flight_engine.write.request import RowDigest, WriteRequest, WriteRows, reconcile_schema

_MIN_RUN_BYTES = 32 * MIB
"""Smaller runs spend more time in Python, and so hold the GIL for longer."""
_ARRAY_BYTES = 32 << 10
"""Runs grow until each column has about this much of each partition. Less is mostly overhead."""
_MAX_HELD_BYTES = 64 * MIB
"""Further runs are spilled. Since that overlaps with receiving, it costs little time."""
_COPIES_OF_A_RUN = 3
"""As it was sent, as it was checked, and in its new order."""
_HASH_BYTES = 8
_HASH_STEPS = 3
"""The hashes of an upsert's keys may take so many steps of the memory that its planning holds."""
_TEXT_TYPES = (pa.string(), pa.large_string())
_VIEW_TYPES = (pa.string_view(), pa.binary_view())


def open_append_spool(context: TableContext, rows: WriteRows) -> Spool:
    """Return an empty spool for rows like these: an `AppendSpool` if they can be prepared."""
    schema = rows.data.schema
    if not any(map(_shares_values, _decode_schema(schema).types)):
        with suppress(HudiError):  # which the append will raise itself, unless it is a repeat
            target = reconcile_schema(context, Snapshot(context.current()), WriteRequest(rows))
            is_upsert = rows.operation == "upsert"
            if not Buckets.for_table(target.config) and (not is_upsert or _is_first_load(target)):
                return AppendSpool(schema, target, hashes_keys=is_upsert)
    return Spool(schema, context.runtime.memory)


@dataclass(frozen=True)
class _Run:
    """Rows that were sent one after another, with those of each partition put together."""

    chunks: Sequence[RowChunk]
    paths: Sequence[str] | None = None
    """The partition of each chunk. None if the run could not be prepared."""
    positions: RowChunk | None = None
    """One column: where each row was in the run as it was sent. None if no row has moved."""
    key_hashes: RowChunk | None = None
    """One column, for an upsert. Rows that mean the same stored row have the same hash."""

    def read_as_sent(self) -> pa.Table:
        rows = pa.concat_tables(chunk.load() for chunk in self.chunks)
        if self.positions is None:
            return rows
        return rows.take(np.argsort(np.asarray(self.positions.load().column(0))))


class AppendSpool(Spool):
    """A spool that checks its rows against a table and splits them by partition as they come."""

    def __init__(self, schema: pa.Schema, target: WriteTarget, *, hashes_keys: bool) -> None:
        super().__init__(schema, target.runtime.memory)
        self._hashes_keys = hashes_keys
        self._max_held_bytes = min(self._max_held_bytes, _MAX_HELD_BYTES)
        self._target = target
        self._defaults = target.defaults
        """Those that the rows are checked with, and so may be partitioned by."""
        self._rules = _checking_rules(target)
        self._decoded_schema = _decode_schema(schema)
        self._digest = RowDigest(schema)
        self._is_hashed = Event()
        """Set once the digest has the latest run."""
        self._is_hashed.set()
        self._waiting = Spool(self._decoded_schema, self._memory)
        """The rows of the next run or, once the preparation is given up, all further rows."""
        self._runs: list[Future[_Run]] = []
        self._num_partitions = 1
        """How many the latest run had."""
        self._is_prepared = True

    def add(self, rows: pa.Table) -> None:
        if rows.schema != self._decoded_schema:
            rows = rows.cast(self._decoded_schema)
        self.num_rows += rows.num_rows
        wanted = max(_MIN_RUN_BYTES, _ARRAY_BYTES * rows.num_columns * self._num_partitions)
        run_bytes = min(wanted, self._memory.step_bytes // 2 + 1)
        for piece in split_by_bytes(rows, run_bytes):
            before = self._waiting.nbytes
            self._waiting.add(piece)
            self.nbytes += self._waiting.nbytes - before
            if self._is_prepared and self._waiting.nbytes >= run_bytes:
                self._start_run()

    def finish(self) -> None:
        if self._is_prepared and self._waiting.num_rows:
            self._start_run()
        for run in self._runs:
            run.result()
        self.summary = None if self._waiting.num_rows else self._digest.summarize()

    def close(self) -> None:
        wait(self._runs)  # so that no thread goes on using the caller's rows
        self._runs = []
        self._waiting.close()
        super().close()

    def tables(self) -> Iterator[pa.Table]:
        return chain(map(_Run.read_as_sent, self._finished_runs()), self._waiting.tables())

    def plan(self, target: WriteTarget) -> WritePlan | None:
        """Return the plan of the append, or None if the preparation does not hold for `target`."""
        runs = self._finished_runs()
        if not self._is_prepared or _checking_rules(target) != self._rules:
            return None
        if verified_buckets(target):
            return None
        by_path: dict[str, list[RowChunk]] = defaultdict(list)
        for run in runs:
            for path, chunk in zip(run.paths or (), run.chunks, strict=True):
                by_path[path].append(chunk)
        target.check_partitions(by_path)
        convert = partial(_with_table_columns, target, self._defaults)
        size = new_chunk_bytes(target)
        new_rows: dict[InsertLocation, RowSet] = {
            (path, None): RowSet(tuple(chunks)).join_chunks(size).map(convert)
            for path, chunks in by_path.items()
        }
        counts = RowCounts(inserts=self.num_rows)
        return WritePlan("INSERT", (), counts, reads=set(), new_rows=new_rows)

    def plan_upsert(self, target: WriteTarget) -> WritePlan | None:
        """Like `plan`, for an upsert. None also if a key may be stored already, or be repeated."""
        plan = self.plan(target) if self._hashes_keys and _is_first_load(target) else None
        if plan is None or self._may_repeat_key():
            return None
        reads = None if target.config.global_keys else {path for path, _ in plan.new_rows}
        return replace(plan, operation="UPSERT", reads=reads)

    def _may_repeat_key(self) -> bool:
        """Whether two keys have one hash, or there are too many to compare in memory."""
        if self.num_rows * _HASH_BYTES > _HASH_STEPS * self._memory.step_bytes:
            return True
        hashes, start = np.empty(self.num_rows, np.uint64), 0
        for chunk in filter(None, (run.key_hashes for run in self._finished_runs())):
            hashes[start : start + chunk.num_rows] = np.asarray(chunk.load().column(0))
            start += chunk.num_rows
        hashes.sort()
        return bool((hashes[1:] == hashes[:-1]).any())

    def _store_numbers(self, numbers: Numbers) -> RowChunk:
        return self._store(pa.table({"number": numbers}), numbers.nbytes, [len(numbers)])[0]

    def _store(self, rows: pa.Table, size: int, lengths: Sequence[int]) -> list[RowChunk]:
        try:
            return super()._store(rows, size, lengths)
        except StorageError:  # with no room on the disk, hold as much as any other spool may
            self._max_held_bytes = self._memory.step_bytes
            return super()._store(rows, size, lengths)

    def _finished_runs(self) -> list[_Run]:
        self._require_chunks()
        if self._is_prepared and self._waiting.num_rows:
            raise ValueError("the spool is not finished")
        return [run.result() for run in self._runs]

    def _start_run(self) -> None:
        """Hand the waiting rows to a thread, after waiting until few others are at work."""
        waiting, size = self._waiting, self._waiting.nbytes
        most = max(1, min(self._target.runtime.workers, self._memory.step_bytes // (size + 1)))
        if len(self._runs) >= most:
            self._runs[-most].result()
        with ExitStack() as memory:
            try:
                # An upload must not wait for memory: the very reads that feed it may hold that.
                memory.enter_context(self._memory.reserve(_COPIES_OF_A_RUN * size, wait=False))
            except BusyError:
                self._is_prepared = False
                return
            is_hashed = Event()
            work = partial(self._make_run, waiting, memory.pop_all(), self._is_hashed, is_hashed)
            self._runs.append(start_task(work, "load"))
        self._waiting, self._is_hashed = Spool(self._decoded_schema, self._memory), is_hashed

    def _make_run(self, sent: Spool, memory: ExitStack, earlier: Event, is_hashed: Event) -> _Run:
        """Hash, check, split and store the rows of a run, and then release their reservation.

        The order of rows counts in the fingerprint, so the `earlier` run is hashed first.
        """
        with memory:
            try:
                with sent:
                    rows, size = self._join_batches(read_whole(sent)), sent.nbytes
                earlier.wait()
                self._digest.add(rows)
            finally:
                is_hashed.set()
            batch = self._check(rows) if self._is_prepared else None
            if batch is None:
                self._is_prepared = False
                return _Run(self._store(rows, size, [rows.num_rows]))
            run = self._split(rows, size, batch)
            if self._hashes_keys:
                run = replace(run, key_hashes=self._store_numbers(_hash_keys(batch)))
            return run

    def _join_batches(self, rows: pa.Table) -> pa.Table:
        """Join a run's batches, since each later step costs less for few arrays.

        A spool has no dictionary columns, so it needs none of the care of `join_chunks`.
        """
        return rows.combine_chunks() if self._target.config.partition_by else consolidate(rows)

    def _check(self, rows: pa.Table) -> KeyedBatch | None:
        """Check rows as `check_rows` does. None if that fails, or would read the stored rows."""
        target = self._target
        try:
            batch = check_whole_rows(target, rows)
        except (HudiError, FileNotFoundError):  # the table may be gone
            return None
        needs_look_up = batch.has_ambiguous_key(target) | has_infinite_key(target, batch.rows)
        return batch if batch.is_row.all() and not needs_look_up.any() else None

    def _split(self, rows: pa.Table, size: int, batch: KeyedBatch) -> _Run:
        """Order the rows by partition, and store them in chunks that each have only one."""
        self._num_partitions = len(batch.paths)
        codes = batch.path_codes.astype(np.min_scalar_type(len(batch.paths)))  # quicker to sort
        positions = None
        if (codes[1:] < codes[:-1]).any():
            order = np.argsort(codes, kind="stable")
            rows, positions = rows.take(order), self._store_numbers(order.astype(np.uint32))

        # Files are sized by the rows as the table holds them, with their keys.
        row_bytes = count_bytes(batch.rows) / batch.num_rows
        max_rows = max(1, int(new_chunk_bytes(self._target) / max(1.0, row_bytes)))
        numbers, lengths = _cut_partitions(np.bincount(codes), max_rows)
        chunks = [
            replace(chunk, nbytes=int(chunk.num_rows * row_bytes))
            for chunk in self._store(rows, size, lengths)
        ]
        return _Run(chunks, [batch.paths[number] for number in numbers], positions)


def _cut_partitions(counts: Indices, max_rows: int) -> tuple[list[int], list[int]]:
    """Given the rows of each partition, return the partition and the rows of each chunk."""
    chunks = [
        (number, min(max_rows, count - start))
        for number, count in enumerate(counts.tolist())
        for start in range(0, count, max_rows)
    ]
    return [number for number, _ in chunks], [length for _, length in chunks]


def _is_first_load(target: WriteTarget) -> bool:
    """Whether the table takes upserts, and has no stored key to compare theirs with."""
    snapshot, config = target.snapshot, target.config
    if not config.key or any(map(snapshot.slices, snapshot.state.files.partitions)):
        return False
    check_mergeable(target.reader)
    return True


def _hash_keys(batch: KeyedBatch) -> Hashes:
    """Hash each row's key, with its partition unless keys are global."""
    hashes = hash_strings(batch.rows[RECORD_KEY])
    if not batch.has_global_keys:
        hashes += hash_strings(pa.array(batch.paths, pa.string()))[batch.path_codes]
    return hashes


def _checking_rules(target: WriteTarget) -> object:
    """All that the checks of appended rows, and their keys and paths, depend on."""
    config = target.config
    return target.schema.row.children, config.merge_rules, config.global_keys, target.keys


def _with_table_columns(target: WriteTarget, defaults: Defaults, sent: pa.Table) -> pa.Table:
    """Cast checked rows and add their keys again, which mostly costs less than storing both."""
    rows = coerce_rows(with_defaults(sent, defaults), target.schema)
    keys = target.keys.record_keys(rows) if target.config.key else pa.nulls(len(rows), pa.string())
    return rows.append_column(RECORD_KEY, keys)


def _decode_schema(schema: pa.Schema) -> pa.Schema:
    """Give a plain type to each column of text that comes as a dictionary or as views."""

    def decode(kind: pa.DataType) -> pa.DataType:
        if isinstance(kind, pa.DictionaryType) and kind.value_type in _TEXT_TYPES:
            return cast(pa.DataType, kind.value_type)
        return pa.large_string() if kind == pa.string_view() else kind

    return pa.schema([(field.name, decode(field.type)) for field in schema])


def _shares_values(kind: pa.DataType) -> bool:
    """Whether rows refer to common values, all of which would be spilled with each chunk."""
    if isinstance(kind, pa.BaseExtensionType):
        return _shares_values(kind.storage_type)
    shared = (pa.DictionaryType, pa.RunEndEncodedType, pa.ListViewType, pa.LargeListViewType)
    inner = (kind.field(number).type for number in range(kind.num_fields))
    return isinstance(kind, shared) or kind in _VIEW_TYPES or any(map(_shares_values, inner))
