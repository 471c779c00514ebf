"""A planned read, run on the shared threads as fast as its consumer takes the rows."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter

import pyarrow as pa

from hudi_flight_engine.errors import NotFoundError
from hudi_flight_engine.read.decoder import SMALL_FILE_BYTES, MissingFileError
from hudi_flight_engine.read.file_group_reader import open_slice
from hudi_flight_engine.read.key_index import KeyRun, block_versions, is_light
from hudi_flight_engine.read.merger import KEY
from hudi_flight_engine.read.plan import CommitWindow, ScanPlan, pin_shares, share_out
from hudi_flight_engine.read.reader import SnapshotReader
from hudi_flight_engine.runtime.runtime import Runtime
from hudi_flight_engine.schema.columns import COMMIT_TIME
from hudi_flight_engine.timeline.file_system_view import FileSlice
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.timeline.state import TableState

_GROWTH = 4
"""Rows take about this many times their stored size in memory."""


@dataclass(frozen=True)
class Piece(Iterator[pa.Table]):
    tables: Iterator[pa.Table]
    size: int
    """About how many stored bytes they come from."""

    def __next__(self) -> pa.Table:
        return next(self.tables)


class Scan:
    """The rows of one snapshot. Later commits do not change them, and it can be read again."""

    def __init__(self, plan: ScanPlan, runtime: Runtime, refresh: Callable[[], TableState]) -> None:
        self._plan = plan
        self._runtime = runtime
        self._refresh = refresh
        self.checkpoint = plan.checkpoint
        """Pass it as `start` of the next incremental read."""
        fields = [plan.reader.full_schema.field(name) for name in plan.columns]
        self.schema = pa.schema(fields, metadata={"hudi.checkpoint": plan.checkpoint})

        needed = [*plan.columns, *sorted(plan.predicate.columns if plan.predicate else ())]
        if plan.window or not needed:
            needed.append(COMMIT_TIME)
        self._needed = list(dict.fromkeys(needed))

    def batches(self) -> Generator[pa.RecordBatch, None, None]:
        """Close the generator to stop the work behind it."""
        remaining = self._plan.limit
        if remaining == 0:
            return
        with closing(self._tables()) as tables:
            for batch in chain.from_iterable(table.to_batches() for table in tables):
                if remaining is not None and batch.num_rows >= remaining:
                    yield batch.slice(0, remaining)
                    return
                if remaining is not None:
                    remaining -= batch.num_rows
                if batch.num_rows:
                    yield batch

    def to_arrow(self) -> pa.Table:
        return pa.Table.from_batches(self.batches(), self.schema)

    def split(self) -> list[str]:
        """Texts to pass as `part`, with the same other arguments, here or in another process."""
        plan = self._plan
        if plan.limit is not None or plan.keys:
            shares = [plan.slices]
        else:
            shares = share_out(plan.slices, plan.bytes_to_read)
        return list(map(str, pin_shares(plan.reader.snapshot, plan.checkpoint, plan.now, shares)))

    def _tables(self) -> Generator[pa.Table, None, None]:
        plan, runtime = self._plan, self._runtime
        # The first few rows of a table are not worth fetching many files ahead for.
        is_glimpse = plan.limit is not None and plan.predicate is None
        storage = None if is_glimpse else plan.reader.snapshot.state.storage
        num_keys = len(plan.keys.keys) if plan.keys else 0
        inline = num_keys > 0 and is_light(plan.reader, num_keys, plan.slices)
        pieces = runtime.map(self._pieces, plan.slices, storage, _bytes_to_open, inline=inline)
        tables = runtime.interleave(
            chain.from_iterable(pieces),
            storage,
            attrgetter("size"),
            inline=inline and num_keys == 1,
        )
        needed = min(runtime.memory.working_bytes, _GROWTH * sum(one.size for one in plan.slices))
        with self._running(needed), closing(pieces), closing(tables):
            yield from tables

    @contextmanager
    def _running(self, needed_bytes: int) -> Iterator[None]:
        try:
            with self._runtime.memory.reserve(needed_bytes):
                yield
        except MissingFileError as missing:
            try:
                now = Snapshot(self._refresh())
            except NotFoundError:
                raise self._plan.reader.snapshot.expired() from None
            raise now.explain_missing(missing.path) from None

    def _pieces(self, file_slice: FileSlice) -> list[Piece]:
        plan, base, window = self._plan, file_slice.base, self._plan.window
        reader = plan.reader
        with_base = not base or not window or window.may_have_written(base)
        keys = plan.keys.within(reader, file_slice) if plan.keys else None
        if keys is None and window and not with_base:
            keys = keys_in_window(reader, file_slice, window)
        pieces = open_slice(
            reader, file_slice, self._needed, plan.predicate, with_base=with_base, keys=keys
        )
        share = file_slice.size // max(1, len(pieces))
        return [Piece(map(self._finish, piece), share) for piece in pieces]

    def _finish(self, rows: pa.Table) -> pa.Table:
        plan = self._plan
        if plan.window:
            rows = plan.window.cut(rows)
        if plan.predicate:
            matches = plan.predicate.evaluate(rows)
            # With no column at all, filtering would lose count of the rows.
            rows = (rows.select(plan.columns) if plan.columns else rows).filter(matches)
        return rows.select(plan.columns)


def _bytes_to_open(file_slice: FileSlice) -> int:
    """With no logs to merge, only the footer of a large file is fetched at first."""
    return file_slice.size if file_slice.logs else min(file_slice.size, SMALL_FILE_BYTES)


def keys_in_window(
    reader: SnapshotReader, file_slice: FileSlice, window: CommitWindow
) -> KeyRun | None:
    """The keys that the window wrote to the slice's logs, unless they are too many to hold."""
    blocks = [one for one in reader.log_blocks(file_slice) if window.holds(one.frame.instant)]
    if sum(block.decoded_size for block in blocks) > reader.merge_step:
        return None
    chunks = [chunk for block in blocks for chunk in block_versions(reader, block)[KEY].chunks]
    return KeyRun.from_keys(pa.chunked_array(chunks, pa.string()).unique())
