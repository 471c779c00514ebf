"""From a read request to a snapshot and the file slices worth opening."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, replace
from datetime import datetime

import pyarrow as pa

from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError, did_you_mean
from hudi_flight_engine.expr import Predicate, parse_filter
from hudi_flight_engine.lazy import cached_property
from hudi_flight_engine.metadata.keys import RECORD_INDEX
from hudi_flight_engine.read.files.rows import RowReader
from hudi_flight_engine.read.lookup.by_key import NamedKeys
from hudi_flight_engine.read.merging.merge import check_mergeable
from hudi_flight_engine.read.pins import Pin
from hudi_flight_engine.read.pruning.key_places import groups_holding
from hudi_flight_engine.read.pruning.partitions import partition_test
from hudi_flight_engine.read.pruning.skipping import slices_that_may_match
from hudi_flight_engine.read.versions import KEY
from hudi_flight_engine.read.window import Window
from hudi_flight_engine.runtime import Runtime
from hudi_flight_engine.schema.meta import META_COLUMNS
from hudi_flight_engine.timeline.slices import FileSlice
from hudi_flight_engine.timeline.snapshot import Horizon, Snapshot
from hudi_flight_engine.timeline.state import TableState
from hudi_flight_engine.timeline.times import Moment
from hudi_flight_engine.timeline.travel import TimeTravel

Filter = str | Sequence[Sequence[object]]
"""A SQL condition, or `[column, operator, value]` triples that must all hold."""

WINDOW_QUERIES = ("incremental", "changes")
_QUERIES = ("snapshot", "read_optimized", *WINDOW_QUERIES)


@dataclass(frozen=True)
class ReadRequest:
    query: str = "snapshot"
    as_of: Moment | None = None
    start: Moment | None = None
    end: Moment | None = None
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
class ReadPlan:
    reader: RowReader
    slices: list[FileSlice]
    columns: list[str]
    predicate: Predicate | None
    window: Window | None
    checkpoint: str
    limit: int | None
    now: datetime
    """What the filter takes the time to be."""

    @cached_property
    def keys(self) -> NamedKeys | None:
        return NamedKeys.by(self.predicate, self.reader) if self.predicate else None

    def bytes_to_read(self, file_slice: FileSlice) -> int:
        if self.window is None:
            return file_slice.size
        return sum(file.size for file in filter(self.window.may_have_written, file_slice.files))


def plan_read(state: TableState, request: ReadRequest, runtime: Runtime) -> ReadPlan:
    pin = None if request.part is None else Pin.parse(request.part)
    now = pin.now if pin else runtime.clock()
    travel = TimeTravel(state, now)
    start = travel.start(request.start)
    snapshot = pin.snapshot(state) if pin else _snapshot(state, request, travel, start)
    reader = RowReader(snapshot, runtime.memory)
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
        window = Window.after(start, state.history)
    partitions = window.partitions(snapshot) if window else None
    slices = matching_slices(reader, predicate, pin, partitions)
    if request.query == "read_optimized":
        slices = [replace(one, logs=()) for one in slices if one.base]
    if window and request.query == "incremental":
        slices = [one for one in slices if any(map(window.may_have_written, one.files))]

    snapshot.check_retained(slices)
    if any(one.logs for one in slices):
        check_mergeable(reader)
    checkpoint = pin.checkpoint if pin else max(start, snapshot.checkpoint)
    return ReadPlan(reader, slices, columns, predicate, window, checkpoint, request.limit, now)


def plan_scan(state: TableState, request: ReadRequest, runtime: Runtime) -> ReadPlan:
    """As `plan_read`, without the slices that the metadata table rules out."""
    plan = plan_read(state, request, runtime)
    if plan.predicate is None:
        return plan
    # Base files alone still show the keys that the record index has dropped.
    narrow = slices_that_may_match if request.query == "read_optimized" else narrowed_slices
    return replace(plan, slices=narrow(plan.reader, plan.predicate, plan.slices))


def narrowed_slices(
    reader: RowReader, predicate: Predicate, slices: list[FileSlice]
) -> list[FileSlice]:
    if RECORD_INDEX in reader.config.metadata_partitions and (
        named := NamedKeys.by(predicate, reader)
    ):
        keys = named.keys.versions[KEY]
        holding = groups_holding(reader, keys, slices, by_columns=bool(named.forms))
        if holding is not None:
            return [one for one in slices if one.group in holding]
    return slices_that_may_match(reader, predicate, slices)


def matching_slices(
    reader: RowReader,
    predicate: Predicate | None,
    pin: Pin | None = None,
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
        return Snapshot(state, travel.horizon(request.as_of))
    if request.end is not None:
        end = travel.end(request.end)
        if end < start:
            raise InvalidRequestError(f"start ({start}) is after end ({end})")
        return Snapshot(state, Horizon(completed=end))
    latest = Snapshot(state)
    if request.query in WINDOW_QUERIES and not state.history.has_completion_times:
        # Rows of commits past a pending write would come again after the checkpoint.
        return Snapshot(state, Horizon(completed=latest.checkpoint))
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
