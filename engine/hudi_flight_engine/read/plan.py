"""A share of one snapshot, as text that any process can read it by."""

import json
import sys
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import takewhile
from operator import attrgetter

import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError, did_you_mean
from hudi_flight_engine.expr import Predicate, parse_filter
from hudi_flight_engine.format.file_names import LogName
from hudi_flight_engine.metadata.partitions import RECORD_INDEX
from hudi_flight_engine.read.file_group_reader import check_mergeable
from hudi_flight_engine.read.key_index import KeyFilter
from hudi_flight_engine.read.merger import KEY
from hudi_flight_engine.read.pruning import groups_holding, partition_test, slices_that_may_match
from hudi_flight_engine.read.reader import SnapshotReader
from hudi_flight_engine.runtime.cache import cached_property
from hudi_flight_engine.runtime.runtime import Runtime
from hudi_flight_engine.schema.columns import COMMIT_TIME, META_COLUMNS
from hudi_flight_engine.timeline.commit_metadata import CommitMetadata
from hudi_flight_engine.timeline.file_system_view import AnyFile, FileSlice
from hudi_flight_engine.timeline.history import TableHistory
from hudi_flight_engine.timeline.snapshot import InstantRange, Snapshot
from hudi_flight_engine.timeline.state import TableState
from hudi_flight_engine.timeline.time_travel import TimeTravel
from hudi_flight_engine.timeline.times import BEGINNING, TimeLike

_MIN_SPLIT_BYTES = 8 << 20
_MOST_SHARES = 128


@dataclass(frozen=True)
class ScanSplit:
    """It names commits and file groups, never files: those are looked up again."""

    instant_range: InstantRange
    last_commit: str
    checkpoint: str
    now: datetime
    first_group: tuple[str, str]
    last_group: tuple[str, str]

    @classmethod
    def parse(cls, text: str) -> "ScanSplit":
        try:
            fields = json.loads(text)
            if not isinstance(fields, list) or not all(isinstance(one, str) for one in fields):
                raise ValueError(text)
            requested, completed, last_commit, checkpoint, now, a, b, c, d, *excluded = fields
            moment = datetime.fromisoformat(now)
        except (ValueError, RecursionError):
            raise InvalidRequestError("the part of a scan is malformed") from None
        instant_range = InstantRange(requested, completed, tuple(excluded))
        return cls(instant_range, last_commit, checkpoint, moment, (a, b), (c, d))

    def __str__(self) -> str:
        instant_range = self.instant_range
        times = [
            instant_range.requested,
            instant_range.completed,
            self.last_commit,
            self.checkpoint,
        ]
        groups = [*self.first_group, *self.last_group]
        return json.dumps([*times, self.now.isoformat(), *groups, *instant_range.excluded])

    def snapshot(self, state: TableState) -> Snapshot:
        snapshot = Snapshot(state, self.instant_range)
        if _last_commit(snapshot) != self.last_commit:
            raise snapshot.expired()
        return snapshot

    def covers_partition(self, partition: str) -> bool:
        return self.first_group[0] <= partition <= self.last_group[0]

    def covers(self, file_slice: FileSlice) -> bool:
        return self.first_group <= file_slice.group <= self.last_group


def pin_shares(
    snapshot: Snapshot, checkpoint: str, now: datetime, shares: list[list[FileSlice]]
) -> list[ScanSplit]:
    instant_range, last = snapshot.pinned(), _last_commit(snapshot)
    bounds = [(share[0].group, share[-1].group) for share in shares if share]
    no_group = "", ""
    return [
        ScanSplit(instant_range, last, checkpoint, now, *pair)
        for pair in bounds or [(no_group, no_group)]
    ]


def pin_whole(snapshot: Snapshot, checkpoint: str, now: datetime) -> ScanSplit:
    last = chr(sys.maxunicode)
    return ScanSplit(
        snapshot.pinned(), _last_commit(snapshot), checkpoint, now, ("", ""), (last, last)
    )


def share_out(
    slices: list[FileSlice], size_of: Callable[[FileSlice], int] = attrgetter("size")
) -> list[list[FileSlice]]:
    """Runs of neighbouring slices, each worth a call of its own."""
    enough = max(_MIN_SPLIT_BYTES, sum(map(size_of, slices)) // _MOST_SHARES)
    shares: list[list[FileSlice]] = []
    size = enough
    for one in slices:
        if size >= enough:
            shares.append([])
            size = 0
        shares[-1].append(one)
        size += size_of(one)
    return shares


def _last_commit(snapshot: Snapshot) -> str:
    return snapshot.last_commit.requested if snapshot.last_commit else ""


@dataclass(frozen=True)
class CommitWindow:
    """The commits that took effect after `start`. The snapshot that is read sets the end."""

    start: str
    straddling: frozenset[str]
    """Commits requested by `start` and completed after it."""
    reaches_archive: bool

    @classmethod
    def after(cls, start: str, history: TableHistory) -> "CommitWindow":
        may_straddle = history.has_completion_times and start > BEGINNING
        commits = history.newest_first() if may_straddle else ()
        inside = takewhile(lambda commit: commit.effective > start, commits)
        straddling = (commit.requested for commit in inside if commit.requested <= start)
        return cls(start, frozenset(straddling), start < history.timeline.start)

    def commits(self, snapshot: Snapshot) -> list[CommitMetadata] | None:
        """Those up to the snapshot. None if some may be archived."""
        timeline, history = snapshot.state.timeline, snapshot.state.history
        if not timeline.start or self.start < timeline.commits[timeline.start].effective:
            return None
        inside = takewhile(lambda commit: commit.effective > self.start, history.newest_first())
        return [history.commit(one) for one in inside if snapshot.instant_range.includes(one)]

    def partitions(self, snapshot: Snapshot) -> set[str] | None:
        """Those that the commits touched. None if any may have been."""
        commits = self.commits(snapshot)
        return None if commits is None else {path for one in commits for path, _ in one.groups}

    def may_have_written(self, file: AnyFile) -> bool:
        if self.reaches_archive and isinstance(file.name, LogName):
            return True  # a log's name need not be its writer's
        times = file.name.instant, *file.writers
        return any(map(self.holds, times))

    def holds(self, time: str) -> bool:
        return time > self.start or time in self.straddling

    def cut(self, rows: pa.Table) -> pa.Table:
        inside = pc.greater(rows[COMMIT_TIME], pa.scalar(self.start))
        if self.straddling:
            straddles = pc.is_in(rows[COMMIT_TIME], value_set=pa.array(list(self.straddling)))
            inside = pc.or_(inside, straddles)
        return rows.filter(inside)


Filter = str | Sequence[Sequence[object]]
"""A SQL condition, or `[column, operator, value]` triples that must all hold."""

WINDOW_QUERIES = ("incremental", "changes")
_QUERIES = ("snapshot", "read_optimized", *WINDOW_QUERIES)


@dataclass(frozen=True)
class ReadRequest:
    query: str = "snapshot"
    as_of: TimeLike | None = None
    start: TimeLike | None = None
    end: TimeLike | None = None
    columns: Sequence[str] | None = None
    filter: Filter | None = None
    limit: int | None = None
    meta_fields: bool = False
    part: str | None = None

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


@dataclass(frozen=True)
class ScanPlan:
    reader: SnapshotReader
    slices: list[FileSlice]
    columns: list[str]
    predicate: Predicate | None
    window: CommitWindow | None
    checkpoint: str
    limit: int | None
    now: datetime
    """What the filter takes the time to be."""

    @cached_property
    def keys(self) -> KeyFilter | None:
        return KeyFilter.by(self.predicate, self.reader) if self.predicate else None

    def bytes_to_read(self, file_slice: FileSlice) -> int:
        if self.window is None:
            return file_slice.size
        return sum(file.size for file in filter(self.window.may_have_written, file_slice.files))


def plan_read(state: TableState, request: ReadRequest, runtime: Runtime) -> ScanPlan:
    pin = None if request.part is None else ScanSplit.parse(request.part)
    now = pin.now if pin else runtime.clock()
    travel = TimeTravel(state, now)
    start = travel.start(request.start)
    snapshot = pin.snapshot(state) if pin else _snapshot(state, request, travel, start)
    reader = SnapshotReader(snapshot, runtime.memory)
    columns = _columns(request, reader.full_schema)
    predicate = None
    if request.filter is not None:
        predicate = parse_filter(request.filter, reader.full_schema, now=now)

    window = None
    if request.query in WINDOW_QUERIES:
        if not state.config.has_meta_fields:
            raise UnsupportedError(
                f'the query "{request.query}" with hoodie.populate.meta.fields=false'
            )
        window = CommitWindow.after(start, state.history)
    partitions = window.partitions(snapshot) if window else None
    slices = list_matching_slices(reader, predicate, pin, partitions)
    if request.query == "read_optimized":
        slices = [replace(one, logs=()) for one in slices if one.base]
    if window and request.query == "incremental":
        slices = [one for one in slices if any(map(window.may_have_written, one.files))]

    snapshot.check_retained(slices)
    if any(one.logs for one in slices):
        check_mergeable(reader)
    checkpoint = pin.checkpoint if pin else max(start, snapshot.checkpoint)
    return ScanPlan(reader, slices, columns, predicate, window, checkpoint, request.limit, now)


def plan_scan(state: TableState, request: ReadRequest, runtime: Runtime) -> ScanPlan:
    """As `plan_read`, without the slices that the metadata table rules out."""
    plan = plan_read(state, request, runtime)
    if plan.predicate is None:
        return plan
    # Base files alone still show the keys that the record index has dropped.
    narrow = slices_that_may_match if request.query == "read_optimized" else prune_slices
    return replace(plan, slices=narrow(plan.reader, plan.predicate, plan.slices))


def prune_slices(
    reader: SnapshotReader, predicate: Predicate, slices: list[FileSlice]
) -> list[FileSlice]:
    if RECORD_INDEX in reader.config.metadata_partitions and (
        named := KeyFilter.by(predicate, reader)
    ):
        keys = named.keys.versions[KEY]
        holding = groups_holding(reader, keys, slices, by_columns=bool(named.forms))
        if holding is not None:
            return [one for one in slices if one.group in holding]
    return slices_that_may_match(reader, predicate, slices)


def list_matching_slices(
    reader: SnapshotReader,
    predicate: Predicate | None,
    pin: ScanSplit | None = None,
    partitions: Set[str] | None = None,
) -> list[FileSlice]:
    """The slices of the partitions that may hold matching rows."""
    snapshot, may_match = reader.snapshot, partition_test(reader, predicate)
    return [
        one
        for partition in (snapshot.partitions() if partitions is None else sorted(partitions))
        if pin is None or pin.covers_partition(partition)
        if may_match(partition)
        for one in snapshot.slices(partition)
        if pin is None or pin.covers(one)
    ]


def _snapshot(state: TableState, request: ReadRequest, travel: TimeTravel, start: str) -> Snapshot:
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


def _columns(request: ReadRequest, schema: pa.Schema) -> list[str]:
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
