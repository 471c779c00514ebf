"""The scan: snapshot, prune, file slices, merge, filter, project.

`open_scan` takes the steps that read no rows, so that a bad request fails at once. The `Scan` that
it returns takes the others as its consumer asks for batches. Row groups are decoded on the shared
threads, a few ahead, so a slow consumer slows only its own scan, and one that leaves stops it.
Rows that are cached and need no filter are handed out on the consumer's thread.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate, chain
from operator import attrgetter

import pyarrow as pa

from hudi_flight_engine.errors import NotFoundError
from hudi_flight_engine.expr.clauses import Predicate
from hudi_flight_engine.read.column_cache import is_cached
from hudi_flight_engine.read.decoder import SMALL_FILE_BYTES, MissingFileError
from hudi_flight_engine.read.file_group_reader import is_slice_merged, open_slice
from hudi_flight_engine.read.key_index import KeyRun, get_block_versions, is_cheap_look_up
from hudi_flight_engine.read.merger import KEY
from hudi_flight_engine.read.plan import CommitWindow, ScanPlan, ScanRequest, bind_request
from hudi_flight_engine.read.pruning import prune_by_statistics, prune_partitions, prune_slices
from hudi_flight_engine.read.snapshot_reader import SnapshotReader
from hudi_flight_engine.runtime.runtime import Runtime
from hudi_flight_engine.timeline.file_system_view import FileSlice
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.timeline.state import TableState

_ROW_EXPANSION = 4
"""Rows take about this many times their stored size in memory."""


def open_scan(
    state: TableState, request: ScanRequest, runtime: Runtime, refresh: Callable[[], TableState]
) -> Scan:
    """Plan a `snapshot`, `read_optimized` or `incremental` read of the table in this state.

    `refresh` gives the table's newest state. It is called only to explain why a file is missing.
    """
    # 1. Snapshot: decide which commits count.
    return scan_plan(bind_request(state, request, runtime), runtime, refresh)


def scan_plan(plan: ScanPlan, runtime: Runtime, refresh: Callable[[], TableState]) -> Scan:
    """Take the other steps of `open_scan`, for a request that is bound to its snapshot."""
    reader, request, predicate = plan.reader, plan.request, plan.predicate

    # 2. Prune partitions by their paths.
    partitions = prune_partitions(reader, predicate, plan.list_partitions())

    # 3. File slices: list them, and drop those that the metadata table rules out.
    slices = plan.list_slices(partitions)
    if predicate and request.query == "read_optimized":
        # Base files alone still show keys that the record index has dropped.
        slices = prune_by_statistics(reader, predicate, slices)
    elif predicate:
        slices = prune_slices(reader, predicate, slices)
    plan = replace(plan, slices=slices)

    if plan.limits_window:
        unlimited, state = replace(request, columns=[], limit=None), plan.snapshot.state
        plan = hold_back_checkpoint(plan, open_scan(state, unlimited, runtime, refresh))

    # 4 to 6. Merge, filter and project, when rows are asked for: `Scan._open_pieces`.
    return Scan(plan, runtime, refresh)


class Scan:
    """The rows of one snapshot. Later commits do not change them, and it can be read again.

    Users get one from `Table.scan`, and use `schema`, `checkpoint`, `batches`, `to_arrow` and
    `split`. The other members serve the engine and the server.
    """

    is_look_up = False
    """Whether it reads given keys, and so is quick and not worth dividing into parts."""

    def __init__(self, plan: ScanPlan, runtime: Runtime, refresh: Callable[[], TableState]) -> None:
        self.plan = plan
        self.checkpoint = plan.checkpoint
        """Pass it as `start` of the next incremental read."""
        fields = [plan.reader.full_schema.field(name) for name in plan.columns]
        self.schema = pa.schema(fields, metadata={"hudi.checkpoint": plan.checkpoint})
        self._runtime = runtime
        self._refresh = refresh

    def _open_pieces(self, file_slice: FileSlice) -> list[SlicePiece]:
        """Return the result rows of one slice, as pieces that can be read in parallel."""
        plan, base, window = self.plan, file_slice.base, self.plan.window
        reader, columns = plan.reader, plan.columns_to_read
        with_base = not base or not window or window.may_have_written(base)
        keys = plan.key_filter.choose_keys(reader, file_slice) if plan.key_filter else None
        if keys is None and window and not with_base:
            keys = _find_keys_in_window(reader, file_slice, window)

        # 4. Merge the base file with its logs.
        merged = open_slice(
            reader, file_slice, columns, plan.predicate, with_base=with_base, keys=keys
        )
        size = file_slice.size // max(1, len(merged))
        return [SlicePiece(piece, size, self._filter_and_project) for piece in merged]

    def _filter_and_project(self, rows: pa.Table) -> pa.Table:
        plan = self.plan
        # 5. Filter. It comes after the merge, since a base row that matches may have been replaced.
        if plan.window:
            rows = plan.window.filter_rows(rows)
        if plan.predicate:
            matches = plan.predicate.evaluate(rows)
            # With no column at all, filtering would lose count of the rows.
            rows = (rows.select(plan.columns) if plan.columns else rows).filter(matches)
        # 6. Project.
        return rows if plan.columns == plan.columns_to_read else rows.select(plan.columns)

    def batches(self) -> Generator[pa.RecordBatch, None, None]:
        """Read the rows, in no set order. Close the generator to stop the work behind it."""
        remaining = self.plan.request.limit
        if remaining == 0:
            return
        with self._explaining_missing_files(), closing(self._read_tables()) as tables:
            for table in tables:
                for batch in table.to_batches():
                    if remaining is not None and batch.num_rows >= remaining:
                        yield batch.slice(0, remaining)
                        return
                    if remaining is not None:
                        remaining -= batch.num_rows
                    if batch.num_rows:
                        yield batch

    def to_arrow(self) -> pa.Table:
        """Read all the rows into memory."""
        return pa.Table.from_batches(self.batches(), self.schema)

    def split(self) -> list[str]:
        """Divide the scan into parts that can be read separately, here or in another process.

        Pass each text as `part` to `Table.scan`, with the same other arguments.
        """
        plan = self.plan
        if plan.request.limit is not None or plan.key_filter:
            return [str(plan.single_split())]
        return list(map(str, plan.splits()))

    def rescan(self, columns: Sequence[str] | None, predicate: Predicate | None) -> Scan:
        """Plan another read of the same snapshot, with other columns and another filter."""
        plan = self.plan
        request = replace(
            plan.request,
            columns=columns,
            filter=predicate,
            meta_fields=False,
            split=plan.request.split or plan.whole_split(),
        )
        return self._reopen(request)

    def _reopen(self, request: ScanRequest) -> Scan:
        return open_scan(self.plan.snapshot.state, request, self._runtime, self._refresh)

    def _read_tables(self) -> Generator[pa.Table, None, None]:
        """Open the slices and read their pieces, on the shared threads unless they are cached."""
        plan, runtime = self.plan, self._runtime
        # The first few rows of a table are not worth fetching many files ahead for.
        is_preview = plan.request.limit is not None and plan.predicate is None
        storage = None if is_preview else plan.reader.storage
        num_keys = len(plan.key_filter.keys) if plan.key_filter else 0
        inline = num_keys > 0 and is_cheap_look_up(plan.reader, num_keys, plan.slices)
        is_unfiltered = not (plan.predicate or plan.window)  # filtering is worth the threads

        opened = runtime.map(
            self._open_pieces,
            plan.slices,
            storage,
            _bytes_to_open,
            inline=inline,
            is_quick=lambda one: is_unfiltered and is_slice_merged(plan.reader, one),
        )
        tables = runtime.interleave(
            chain.from_iterable(opened),
            storage,
            attrgetter("size"),
            inline=inline and num_keys == 1,
            is_quick=lambda piece: is_unfiltered and is_cached(piece.tables),
        )
        with runtime.memory.reserve(self._needed_bytes), closing(opened), closing(tables):
            yield from tables

    @property
    def _needed_bytes(self) -> int:
        return min(self._runtime.memory.working_bytes, _ROW_EXPANSION * self.plan.stored_bytes)

    @contextmanager
    def _explaining_missing_files(self) -> Iterator[None]:
        """Report a missing file as expired history if it was cleaned."""
        try:
            yield
        except MissingFileError as missing:
            try:
                latest = Snapshot(self._refresh())
            except NotFoundError:
                raise self.plan.snapshot.expired() from None
            raise latest.explain_missing(missing.path) from None


@dataclass(frozen=True)
class SlicePiece(Iterator[pa.Table]):
    """Some rows of a file slice, which are read as one task."""

    tables: Iterator[pa.Table]
    size: int
    """About how many stored bytes they come from."""
    finish: Callable[[pa.Table], pa.Table] = lambda rows: rows
    """What the task does with each table."""

    def __next__(self) -> pa.Table:
        return self.finish(next(self.tables))


def hold_back_checkpoint(plan: ScanPlan, unlimited: Scan) -> ScanPlan:
    """Leave the checkpoint at the window's start if the limit cuts the window short.

    Going on from its end would miss the other rows. `unlimited` is the same read with no limit.
    """
    window, limit = plan.window, plan.request.limit
    if window is None or limit is None:
        return plan
    with closing(unlimited.batches()) as batches:
        is_cut_short = any(count > limit for count in accumulate(map(len, batches)))
    return replace(plan, checkpoint=window.start) if is_cut_short else plan


def _find_keys_in_window(
    reader: SnapshotReader, file_slice: FileSlice, window: CommitWindow
) -> KeyRun | None:
    """Find the keys that the window wrote to the slice's logs, unless they are too many to hold."""
    blocks = [one for one in reader.log_blocks(file_slice) if window.includes(one.frame.instant)]
    if sum(block.decoded_size for block in blocks) > reader.merge_bytes:
        return None
    chunks = [chunk for block in blocks for chunk in get_block_versions(reader, block)[KEY].chunks]
    return KeyRun.from_keys(pa.chunked_array(chunks, pa.string()).unique())


def _bytes_to_open(file_slice: FileSlice) -> int:
    """With no logs to merge, only the footer of a large file is fetched at first."""
    return file_slice.size if file_slice.logs else min(file_slice.size, SMALL_FILE_BYTES)
