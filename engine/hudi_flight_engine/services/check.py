"""Checking the tables under a folder: whether each can be read and written, and if not, why.

A check takes the steps at which a read or a write would be refused, and changes nothing. It opens
only a sample of the files, so that it is quick on any table. `verify` reads them all.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.errors import CorruptError, HudiError, NotFoundError
from hudi_flight_engine.metadata.partitions import check_droppable, supported_indexes
from hudi_flight_engine.read.file_group_reader import check_mergeable, read_slice
from hudi_flight_engine.read.snapshot_reader import SnapshotReader
from hudi_flight_engine.runtime.runtime import Runtime
from hudi_flight_engine.runtime.threads import concurrent_map
from hudi_flight_engine.storage.base import Storage, join_path
from hudi_flight_engine.storage.locations import open_storage
from hudi_flight_engine.timeline.file_system_view import FileSlice
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.write.partitioner import verified_buckets
from hudi_flight_engine.write.plan import WriteTarget
from hudi_flight_engine.write.recovery import load_writable_state

_MAX_DEPTH = 3
"""How many folders below the location a table may lie."""
_SAMPLE_SLICES = 16


@dataclass(frozen=True)
class TableCheck:
    """What can be done with one table."""

    path: str
    """Its folder, relative to the location; `.` for the location itself."""
    type: str | None
    table_version: int | None
    """Like `type`, it is None if the table cannot be opened."""
    read: Literal["yes", "no"]
    write: Literal["yes", "partly", "no"]
    obstacles: tuple[str, ...]
    """The errors that a read or a write would get."""


def check_tables(
    location: str, storage_options: Mapping[str, str] | None = None
) -> list[TableCheck]:
    """Check the table at a location, or all tables below it. Raises if there is none."""
    paths = sorted(_find_tables(open_storage(location, storage_options)))
    if not paths:
        raise NotFoundError(
            f"there is no Hudi table there, nor up to {_MAX_DEPTH} folders below; give the folder "
            "that holds a table's .hoodie, or one above it"
        )
    runtime, checks = Runtime(), []
    for path in paths:
        storage = open_storage(f"{location.rstrip('/')}/{path}", storage_options)
        checks.append(_check_table(path or ".", TableContext(storage, runtime)))
    return checks


def _find_tables(storage: Storage) -> Iterator[str]:
    level = [""]
    for _ in range(_MAX_DEPTH + 1):
        listings = zip(level, concurrent_map(storage, storage.listing, level), strict=True)
        level = []
        for folder, listing in listings:
            if ".hoodie" in listing.folders:
                yield folder
            else:  # hidden folders hold a warehouse's trash and temporary tables
                level += [join_path(folder, name) for name in listing.folders if name[0] != "."]


def _check_table(path: str, context: TableContext) -> TableCheck:
    try:
        snapshot = Snapshot(context.current())
    except HudiError as error:
        return TableCheck(path, None, None, "no", "no", (_explain(error),))
    config = snapshot.config
    result = partial(TableCheck, path, "mor" if config.merge_on_read else "cow", config.version)

    if obstacles := _find_obstacles(lambda: _read_sample(context, snapshot)):
        return result("no", "no", obstacles)
    if obstacles := _find_obstacles(lambda: _prepare_write(context, snapshot)):
        return result("yes", "no", obstacles)
    target = WriteTarget(context, snapshot)
    obstacles = _find_obstacles(
        lambda: check_mergeable(target.reader), lambda: verified_buckets(target)
    )
    return result("yes", "partly" if obstacles else "yes", obstacles)


def _find_obstacles(*steps: Callable[[], object]) -> tuple[str, ...]:
    obstacles = []
    for step in steps:
        try:
            step()
        except HudiError as error:
            obstacles.append(_explain(error))
    return tuple(obstacles)


def _explain(error: HudiError) -> str:
    """The error's text, with what to do. A refusal says that itself, after a semicolon."""
    if isinstance(error, CorruptError) and ";" not in str(error):
        return f"{error}; run verify to find all the damage, and put the files back from a copy"
    return str(error)


def _read_sample(context: TableContext, snapshot: Snapshot) -> None:
    """Merge some slices with logs and some without, and decode the first rows of each."""
    reader, slices = SnapshotReader(snapshot, context.runtime.memory), snapshot.all_slices()
    with_logs = [one for one in slices if one.logs]
    without_logs = [one for one in slices if not one.logs]
    if with_logs:
        check_mergeable(reader)
    for one in [*_spread(with_logs), *_spread(without_logs)]:
        next(read_slice(reader, one), None)


def _spread(slices: Sequence[FileSlice]) -> Sequence[FileSlice]:
    return slices[:: len(slices) // _SAMPLE_SLICES + 1]


def _prepare_write(context: TableContext, snapshot: Snapshot) -> object:
    """Take the steps that every write does before its first file, and return its key generator."""
    state = load_writable_state(context)
    if view := context.metadata.open_stored(state.config):
        check_droppable(state.config, state.timeline, supported_indexes(state.config))
        if view.latest.base:  # which has the schema of the metadata table's records
            view.read_base(view.latest.base)
    return WriteTarget(context, snapshot).keys
