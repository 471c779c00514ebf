"""What a scan will read: its request, its snapshot and its file slices.

`bind_request` turns a `ScanRequest` into a `ScanPlan`, and `scan.open_scan` fills in the slices. A
finished plan also answers what a query planner asks before any row is read: how large the scan is,
which filters would prune it, and how it divides into `ScanSplit`s.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import chain, takewhile
from typing import TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.arrays import top_level_columns
from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError, did_you_mean
from hudi_flight_engine.expr.clauses import Predicate, parse_filter
from hudi_flight_engine.format.file_names import LogName
from hudi_flight_engine.read.description import SliceFiles
from hudi_flight_engine.read.file_group_reader import check_mergeable
from hudi_flight_engine.read.key_filter import KeyFilter
from hudi_flight_engine.read.key_list import KeyList
from hudi_flight_engine.read.pruning import prune_by_statistics, prune_partitions
from hudi_flight_engine.read.snapshot_reader import SnapshotReader
from hudi_flight_engine.runtime.cache import cached_property
from hudi_flight_engine.runtime.runtime import Runtime
from hudi_flight_engine.runtime.threads import concurrent_map
from hudi_flight_engine.schema.columns import COMMIT_TIME, META_COLUMNS
from hudi_flight_engine.timeline.commit_metadata import CommitMetadata
from hudi_flight_engine.timeline.file_system_view import AnyFile, BaseFile, FileGroupId, FileSlice
from hudi_flight_engine.timeline.history import TableHistory
from hudi_flight_engine.timeline.snapshot import InstantRange, Snapshot, TimeTravel
from hudi_flight_engine.timeline.state import TableState
from hudi_flight_engine.timeline.times import BEGINNING, TimeLike

Item = TypeVar("Item")

Filter = str | Sequence[Sequence[object]]
"""A SQL condition, or `[column, operator, value]` triples that must all hold."""

WINDOW_QUERIES = ("incremental", "changes")
"""The queries that read a window of commits, from `start` to `end`."""
_QUERIES = ("snapshot", "read_optimized", *WINDOW_QUERIES)

_MIN_SPLIT_BYTES = 8 << 20
_MAX_SPLITS = 128

# For estimates.
_FILES_SAMPLED_FOR_ROWS = 3
_FILES_SAMPLED_FOR_PRUNING = 8
_ROW_GROUPS_SAMPLED_FOR_PRUNING = 32
_GUESSED_ROW_BYTES = 100
_MIN_SAMPLE_FILE_BYTES = 1 << 20


@dataclass(frozen=True)
class ScanRequest:
    """The arguments of `Table.scan`."""

    query: str = "snapshot"
    as_of: TimeLike | None = None
    start: TimeLike | None = None
    end: TimeLike | None = None
    columns: Sequence[str] | None = None
    filter: Filter | Predicate | None = None
    limit: int | None = None
    meta_fields: bool = False
    split: ScanSplit | None = None
    """The snapshot and the file groups to read. It overrides `as_of` and `end`."""
    keys: object = None
    """Those of a `get`, in any of its forms."""
    keep_missing: bool = False

    def __post_init__(self) -> None:
        if self.query not in _QUERIES:
            known = ", ".join(_QUERIES)
            raise InvalidRequestError(f'no query "{self.query}"; use one of {known}')
        if self.query in WINDOW_QUERIES and self.as_of is not None:
            raise InvalidRequestError(f'the query "{self.query}" takes start and end, not as_of')
        if self.query not in WINDOW_QUERIES and (self.start is not None or self.end is not None):
            raise InvalidRequestError('start and end need the query "incremental" or "changes"')
        if self.limit is not None and self.limit < 0:
            raise InvalidRequestError("limit cannot be negative")
        if self.keys is not None and self.query != "snapshot":
            raise InvalidRequestError(f'the query "{self.query}" takes a filter, not keys')
        if self.keep_missing and self.keys is None:
            raise InvalidRequestError("keep_missing needs keys")


class LatestReader:
    """Keeps the reader of a table's latest snapshot, with all it has worked out, until a commit."""

    def __init__(self, runtime: Runtime) -> None:
        self._memory = runtime.memory
        self._reader: SnapshotReader | None = None

    def get(self, state: TableState) -> SnapshotReader:
        reader = self._reader
        if reader is None or reader.snapshot.state is not state:
            self._reader = reader = SnapshotReader(
                Snapshot(state), self._memory, cache_columns=True
            )
        return reader


def bind_request(
    state: TableState, request: ScanRequest, runtime: Runtime, latest: LatestReader | None = None
) -> ScanPlan:
    """Choose a request's snapshot, and check its columns and filter against that one's schema.

    The plan has no file slices yet.
    """
    split = request.split
    now = split.now if split else runtime.clock()
    travel = TimeTravel(state, now)
    start = travel.start(request.start)
    if latest and request.query == "snapshot" and request.as_of is None and not split:
        reader = latest.get(state)
    else:
        snapshot = _choose_snapshot(state, request, travel, start)
        reader = SnapshotReader(snapshot, runtime.memory, cache_columns=True)

    columns = _resolve_columns(request, reader.full_schema)
    predicate = request.filter
    if predicate is not None and not isinstance(predicate, Predicate):
        predicate = parse_filter(predicate, reader.full_schema, now=now)
    if request.keys is not None:
        predicate = KeyList.bind(request.keys, reader, predicate)

    window = None
    if request.query in WINDOW_QUERIES:
        if not state.config.has_meta_fields:
            raise UnsupportedError(
                f'the query "{request.query}" needs the meta columns, and the table has '
                "hoodie.populate.meta.fields=false; read a snapshot"
            )
        window = CommitWindow.after(start, state.history)
    checkpoint = split.checkpoint if split else max(start, reader.snapshot.checkpoint)
    return ScanPlan(request, reader, columns, predicate, window, checkpoint, now)


def plan_read(state: TableState, request: ScanRequest, runtime: Runtime) -> ScanPlan:
    """Plan to read every slice in the partitions that may match, without asking any index."""
    plan = bind_request(state, request, runtime)
    partitions = prune_partitions(plan.reader, plan.predicate, plan.list_partitions())
    return replace(plan, slices=plan.list_slices(partitions))


@dataclass(frozen=True)
class ScanPlan:
    """A read that is bound to a snapshot."""

    request: ScanRequest
    reader: SnapshotReader
    columns: list[str]
    predicate: Predicate | None
    window: CommitWindow | None
    checkpoint: str
    now: datetime
    """What the filter and relative times take the current time to be."""
    slices: list[FileSlice] = field(default_factory=list)

    @property
    def snapshot(self) -> Snapshot:
        return self.reader.snapshot

    @cached_property
    def key_filter(self) -> KeyFilter | None:
        return KeyFilter.from_predicate(self.predicate, self.reader) if self.predicate else None

    @cached_property
    def columns_to_read(self) -> list[str]:
        """Those of the result, and those that the filter and the window need."""
        names = [*self.columns, *sorted(self.predicate.columns if self.predicate else ())]
        if self.window or not names:
            names.append(COMMIT_TIME)
        return list(dict.fromkeys(names))

    @property
    def limits_window(self) -> bool:
        """Whether the limit may leave out rows that the checkpoint would claim as read."""
        return bool(self.window) and self.request.limit is not None and not self.request.split

    # Finding the slices

    def list_partitions(self) -> list[str]:
        """List the snapshot's partitions that the window touched and the split covers."""
        touched = self.window.list_partitions(self.snapshot) if self.window else None
        partitions = self.snapshot.partitions() if touched is None else sorted(touched)
        split = self.request.split
        return list(filter(split.covers_partition, partitions)) if split else partitions

    def list_slices(self, partitions: Sequence[str]) -> list[FileSlice]:
        """List the slices that the query reads in these partitions, and check that it can."""
        request, snapshot = self.request, self.snapshot
        slices = [one for partition in partitions for one in snapshot.slices(partition)]
        if request.split:
            slices = list(filter(request.split.covers, slices))
        if request.query == "read_optimized":
            slices = [replace(one, logs=()) for one in slices if one.base]
        if self.window and request.query == "incremental":
            slices = [one for one in slices if any(map(self.window.may_have_written, one.files))]

        snapshot.check_retained(slices)
        if any(one.logs for one in slices):
            check_mergeable(self.reader)
        return slices

    def list_files(self) -> list[SliceFiles]:
        """List the slices' files, at the paths where they lie now."""
        moved = self.snapshot.locate_moved_files(self.slices)
        return [
            replace(
                one,
                base_file=one.base_file and moved.get(one.base_file, one.base_file),
                log_files=tuple(moved.get(path, path) for path in one.log_files),
            )
            for one in map(SliceFiles.from_slice, self.slices)
        ]

    # Splits

    def whole_split(self) -> ScanSplit:
        """One split that covers the whole snapshot, whatever the columns and the filter."""
        return ScanSplit.whole(self.snapshot, self.now, self.checkpoint)

    def splits(self, max_count: int | None = None) -> list[ScanSplit]:
        """Divide the slices into runs of neighbours that are each worth a call of their own."""
        groups = self._group_slices()
        if max_count is not None:
            step = max(1, -(-len(groups) // max_count))
            groups = [list(chain(*groups[n : n + step])) for n in range(0, len(groups), step)]
        return self._make_splits(groups)

    def single_split(self) -> ScanSplit:
        """One split that reaches from the first of the slices to the last."""
        return self._make_splits([self.slices])[0]

    def _group_slices(self) -> list[list[FileSlice]]:
        sizes = list(map(self._count_bytes_to_read, self.slices))
        target = max(_MIN_SPLIT_BYTES, sum(sizes) // _MAX_SPLITS)
        groups: list[list[FileSlice]] = []
        filled = target
        for file_slice, size in zip(self.slices, sizes, strict=True):
            if filled >= target:
                groups.append([])
                filled = 0
            groups[-1].append(file_slice)
            filled += size
        return groups

    def _count_bytes_to_read(self, file_slice: FileSlice) -> int:
        if self.window is None:
            return file_slice.size
        return sum(file.size for file in filter(self.window.may_have_written, file_slice.files))

    def _make_splits(self, groups: list[list[FileSlice]]) -> list[ScanSplit]:
        """Make at least one, so that even an empty scan has a split that gives its schema."""
        whole, no_group = self.whole_split(), ("", "")
        ends = [(one[0].group, one[-1].group) for one in groups if one] or [(no_group, no_group)]
        return [replace(whole, first_group=first, last_group=last) for first, last in ends]

    # Estimates

    @property
    def stored_bytes(self) -> int:
        return sum(one.size for one in self.slices)

    def estimate_rows(self) -> int:
        """Estimate the rows before the filter, from the footers of the largest base files."""
        bases = sorted(self._base_files, key=lambda base: base.size)
        sample = bases[-_FILES_SAMPLED_FOR_ROWS:]
        footers = concurrent_map(self.reader.storage, self.reader.decoder.footer, sample)
        rows = sum(footer.num_rows for footer in footers)
        if not rows:
            return self.stored_bytes // _GUESSED_ROW_BYTES
        return round(rows * sum(base.size for base in bases) / sum(base.size for base in sample))

    def estimate_row_bytes(self) -> int:
        """Estimate the stored size of a row. 0 if files are so small that footers would count."""
        bases = [base for base in self._base_files if base.size > _MIN_SAMPLE_FILE_BYTES]
        if not bases:
            return 0
        largest = max(bases, key=lambda base: base.size)
        return largest.size // max(1, self.reader.decoder.footer(largest).num_rows)

    def is_worth_pushing(self, predicate: Predicate) -> bool:
        """Whether the scan would read less with this filter.

        That is assumed if it names a key, partition or meta column. Any other must rule out a slice
        by the metadata table, or some of a sample of row groups by their statistics.
        """
        reader, config = self.reader, self.reader.config
        prunable = top_level_columns(*config.key, *config.partition_by, *META_COLUMNS)
        if not predicate.columns.isdisjoint(prunable):
            return True
        if len(prune_by_statistics(reader, predicate, self.slices)) < len(self.slices):
            return True
        bases = _sample_evenly(self._base_files, _FILES_SAMPLED_FOR_PRUNING)
        for base in bases:
            groups = range(len(reader.decoder.footer(base).group_rows))
            sample = _sample_evenly(groups, _ROW_GROUPS_SAMPLED_FOR_PRUNING // len(bases))
            if len(list(reader.prune_row_groups(base, predicate, sample))) < len(sample):
                return True
        return False

    def measure(self) -> ScanSize:
        """Count what is left after pruning. This reads the footer of every base file."""
        chunks = [self.reader.chunks(base, self.predicate) for base in self._base_files]
        partitions = {one.partition for one in self.slices}
        return ScanSize(len(partitions), len(self.slices), sum(map(len, chunks)))

    @property
    def _base_files(self) -> list[BaseFile]:
        return [one.base for one in self.slices if one.base]


@dataclass(frozen=True)
class ScanSize:
    """How much of a table a scan reads."""

    partitions: int
    file_slices: int
    row_groups: int


@dataclass(frozen=True)
class ScanSplit:
    """A range of file groups in one snapshot, which any process can read.

    It names commits and file groups, never files: those are looked up again. As text it is the
    `part` of `Table.scan`, and travels in tickets.
    """

    instant_range: InstantRange
    last_commit: str
    """The snapshot's last commit, by which a table that was since rolled back is recognised."""
    checkpoint: str
    now: datetime
    first_group: FileGroupId
    last_group: FileGroupId

    @classmethod
    def whole(cls, snapshot: Snapshot, now: datetime, checkpoint: str | None = None) -> ScanSplit:
        """The split that covers all of a snapshot."""
        checkpoint = snapshot.checkpoint if checkpoint is None else checkpoint
        last_commit, end = _find_last_commit(snapshot), chr(sys.maxunicode)
        return cls(snapshot.pinned(), last_commit, checkpoint, now, ("", ""), (end, end))

    @classmethod
    def parse(cls, text: str) -> ScanSplit:
        """Read the text that `str` gives."""
        try:
            fields = json.loads(text)
            if not isinstance(fields, list) or not all(isinstance(one, str) for one in fields):
                raise ValueError(text)
            requested, completed, last_commit, checkpoint, now, *rest = fields
            first_partition, first_id, last_partition, last_id, *excluded = rest
            moment = datetime.fromisoformat(now)
        except (ValueError, RecursionError):
            raise InvalidRequestError("the part of a scan is malformed") from None
        instants = InstantRange(requested, completed, tuple(excluded))
        first, last = (first_partition, first_id), (last_partition, last_id)
        return cls(instants, last_commit, checkpoint, moment, first, last)

    def __str__(self) -> str:
        instants = self.instant_range
        times = [instants.requested, instants.completed, self.last_commit, self.checkpoint]
        groups = [*self.first_group, *self.last_group]
        return json.dumps([*times, self.now.isoformat(), *groups, *instants.excluded])

    def open_snapshot(self, state: TableState) -> Snapshot:
        snapshot = Snapshot(state, self.instant_range)
        if _find_last_commit(snapshot) != self.last_commit:
            raise snapshot.expired()
        return snapshot

    def covers_partition(self, partition: str) -> bool:
        return self.first_group[0] <= partition <= self.last_group[0]

    def covers(self, file_slice: FileSlice) -> bool:
        return self.first_group <= file_slice.group <= self.last_group


@dataclass(frozen=True)
class CommitWindow:
    """The commits that took effect after `start`. The snapshot that is read sets the end."""

    start: str
    straddling: frozenset[str]
    """The commits that were requested by `start` and completed after it."""
    reaches_archive: bool

    @classmethod
    def after(cls, start: str, history: TableHistory) -> CommitWindow:
        may_straddle = history.has_completion_times and start > BEGINNING
        commits = history.newest_first(until=start) if may_straddle else ()
        inside = takewhile(lambda commit: commit.effective > start, commits)
        straddling = (commit.requested for commit in inside)
        return cls(start, frozenset(straddling), start < history.timeline.start)

    def includes(self, time: str) -> bool:
        """Whether the commit that was requested at this time is in the window."""
        return time > self.start or time in self.straddling

    def list_commits(self, snapshot: Snapshot) -> list[CommitMetadata] | None:
        """List the window's commits up to the snapshot. None if some may be archived."""
        timeline, history = snapshot.state.timeline, snapshot.state.history
        if not timeline.start or self.start < timeline.commits[timeline.start].effective:
            return None
        inside = takewhile(lambda commit: commit.effective > self.start, history.newest_first())
        return [history.commit(one) for one in inside if snapshot.instant_range.includes(one)]

    def list_partitions(self, snapshot: Snapshot) -> set[str] | None:
        """List the partitions that those commits touched. None if any may have been."""
        commits = self.list_commits(snapshot)
        return None if commits is None else {path for one in commits for path, _ in one.groups}

    def may_have_written(self, file: AnyFile) -> bool:
        if self.reaches_archive and isinstance(file.name, LogName):
            return True  # the time in a log's name need not be its writer's
        return any(map(self.includes, (file.name.instant, *file.writers)))

    def filter_rows(self, rows: pa.Table) -> pa.Table:
        """Keep the rows that the window's commits wrote."""
        inside = pc.greater(rows[COMMIT_TIME], pa.scalar(self.start))
        if self.straddling:
            straddles = pc.is_in(rows[COMMIT_TIME], value_set=pa.array(list(self.straddling)))
            inside = pc.or_(inside, straddles)
        return rows.filter(inside)


def _choose_snapshot(
    state: TableState, request: ScanRequest, travel: TimeTravel, start: str
) -> Snapshot:
    if request.split:
        return request.split.open_snapshot(state)
    if request.as_of is not None:
        return Snapshot(state, travel.instant_range(request.as_of))
    if request.end is not None:
        end = travel.end(request.end)
        if end < start:
            raise InvalidRequestError(f"start ({start}) is after end ({end})")
        return Snapshot(state, InstantRange(completed=end))
    latest = Snapshot(state)
    if request.query in WINDOW_QUERIES and not state.history.has_completion_times:
        # Rows of commits past a pending write would come again after the checkpoint.
        return Snapshot(state, InstantRange(completed=latest.checkpoint))
    return latest


def _resolve_columns(request: ScanRequest, schema: pa.Schema) -> list[str]:
    if isinstance(request.columns, str):
        raise InvalidRequestError("columns must be a list of names")
    own = schema.names[len(META_COLUMNS) :]
    asked = own if request.columns is None else list(request.columns)
    seen = set()
    for name in asked:
        if schema.get_field_index(name) < 0:
            raise InvalidRequestError(f'no column "{name}"{did_you_mean(name, schema.names)}')
        if name in seen:
            raise InvalidRequestError(f'columns names "{name}" twice')
        seen.add(name)
    return list(dict.fromkeys([*META_COLUMNS, *asked])) if request.meta_fields else asked


def _find_last_commit(snapshot: Snapshot) -> str:
    return snapshot.last_commit.requested if snapshot.last_commit else ""


def _sample_evenly(items: Sequence[Item], count: int) -> list[Item]:
    """Pick up to `count` items at equal distances, from the first to the last."""
    if len(items) <= count:
        return list(items)
    return [items[n * (len(items) - 1) // (count - 1)] for n in range(count)]
