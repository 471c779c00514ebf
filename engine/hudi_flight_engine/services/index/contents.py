"""The files of indexes that are being built: base files for one snapshot, and logs since then."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

import pyarrow as pa

from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.commit.indexing import statistics
from hudi_flight_engine.commit.indexing.keys import Event, KeyEvents, add_slice_keys
from hudi_flight_engine.commit.indexing.locations import LocationWriter
from hudi_flight_engine.commit.indexing.measuring import File
from hudi_flight_engine.commit.indexing.statistics import Records
from hudi_flight_engine.format.file_names import BaseName
from hudi_flight_engine.metadata.folder import MetadataFolder
from hudi_flight_engine.metadata.index_files import (
    Logs,
    add_entries,
    dealt,
    logs_of,
    write_base,
    write_logs,
)
from hudi_flight_engine.metadata.keys import COLUMN_STATS, PARTITION_STATS, RECORD_INDEX
from hudi_flight_engine.metadata.lookup.groups import Group
from hudi_flight_engine.metadata.lookup.runs import Run, read_contents
from hudi_flight_engine.metadata.standing import Parts
from hudi_flight_engine.metadata.statistics.columns import Columns
from hudi_flight_engine.metadata.statistics.ranges import Ranges
from hudi_flight_engine.read.reader import SnapshotReader
from hudi_flight_engine.timeline.commit_metadata import WriteStat
from hudi_flight_engine.timeline.file_system_view import DataFile, FileSlice
from hudi_flight_engine.timeline.file_system_view import FileGroupId as DataGroup
from hudi_flight_engine.timeline.snapshot import Snapshot

_PREFIXES = {
    COLUMN_STATS: "col-stats",
    PARTITION_STATS: "partition-stats",
    RECORD_INDEX: "record-index",
}


class IndexFiles:
    """None of them counts before the metadata table has a commit with their time."""

    def __init__(
        self,
        context: TableContext,
        snapshot: Snapshot,
        sizes: Mapping[str, int],
        columns: Columns,
        schema: str,
        time: str,
    ) -> None:
        """`sizes` gives each index its number of file groups."""
        self.stats: list[WriteStat] = []
        self.doubled: str | None = None
        """A key that is in the table twice."""
        self._runtime = context.runtime
        self._folder = MetadataFolder(context.storage)
        self._reader = SnapshotReader(snapshot, context.runtime.memory)
        self._sizes = sizes
        self._columns = columns
        self._schema = schema
        self._time = time
        self._ranges: dict[File, Ranges] = {}

    def write_bases(self) -> None:
        slices = self._reader.snapshot.all_slices()
        self._ranges = statistics.measure_slices(self._runtime, self._reader, slices, self._columns)
        for index, records in self._records(self._ranges, statistics.by_partition(self._ranges)):
            shares = {number: [share] for number, share in dealt(records, self._sizes[index])}
            self._write_bases(index, defaultdict(list, shares).__getitem__)
        if RECORD_INDEX in self._sizes:
            writer = self._location_writer()
            self._note(writer.events, self._reader, slices, Event.CAME)
            values = writer.values({one.group: one.base_instant for one in slices})
            self._write_bases(RECORD_INDEX, partial(writer.entries, values=values))
            self.doubled = writer.doubled

    def catch_up(self, now: Snapshot) -> None:
        """With the commits that were made meanwhile, by writers that knew of no such index."""
        reader, before = SnapshotReader(now, self._runtime.memory), self._reader.snapshot
        old, new = ({one.group: one for one in some.all_slices()} for some in (before, now))
        changed = {one for one in old.keys() | new.keys() if _paths(old, one) != _paths(new, one)}

        grown = [new[group] for group in changed if group in new]
        added = statistics.measure_slices(self._runtime, reader, grown, self._columns, self._ranges)
        live = {(one.partition, str(file.name)) for one in new.values() for file in one.files}
        ranges = {file: one for file, one in (self._ranges | added).items() if file in live}
        totals = statistics.by_partition(ranges)
        touched = {partition: totals.get(partition, {}) for partition, _ in changed}
        gone = statistics.removal_of_files(self._ranges.keys() - live, self._columns)
        for index, records in self._records(added, touched):
            records |= gone if index == COLUMN_STATS else {}
            self._write_logs(
                index, logs_of(index, self._time, records, self._sizes[index], self._schema)
            )

        if RECORD_INDEX in self._sizes:
            changed -= _only_updated(before, now)
            writer = self._location_writer()
            self._note(
                writer.events, self._reader, [old[g] for g in changed & old.keys()], Event.LEFT
            )
            self._note(writer.events, reader, [new[g] for g in changed & new.keys()], Event.CAME)
            self._write_logs(RECORD_INDEX, writer.logs(self._stored_keys))
            self.doubled = self.doubled or writer.doubled

    def _records(
        self, files: Mapping[File, Ranges], partitions: Mapping[str, Ranges]
    ) -> Iterator[tuple[str, Records]]:
        columns, schema = self._columns, self._schema
        if COLUMN_STATS in self._sizes:
            yield COLUMN_STATS, statistics.file_records(files, columns, schema)
        if PARTITION_STATS in self._sizes:
            yield PARTITION_STATS, statistics.partition_records(partitions, columns, schema)

    def _location_writer(self) -> LocationWriter:
        events = KeyEvents(lambda: self._sizes[RECORD_INDEX], self._runtime.memory.step_bytes)
        return LocationWriter(self._runtime, self._reader, events, self._time, self._schema)

    def _note(
        self, events: KeyEvents, reader: SnapshotReader, slices: list[FileSlice], event: Event
    ) -> None:
        work = partial(add_slice_keys, events, reader, event=event)
        list(self._runtime.map(work, slices, self._folder, lambda one: one.size))

    def _write_bases(self, index: str, entries: Callable[[int], Iterable[pa.Table]]) -> None:
        def write(number: int) -> WriteStat:
            group, fill = (index, _file_id(index, number)), partial(add_entries, entries(number))
            return write_base(self._folder, group, self._time, self._schema, fill)

        for stat in self._runtime.map(write, range(self._sizes[index])):
            self.stats.append(stat)

    def _write_logs(self, index: str, logs: Logs) -> None:
        version, groups = self._reader.config.version, self._groups(index)
        self.stats += write_logs(self._folder, version, index, groups, self._time, logs)

    def _groups(self, index: str) -> list[Group]:
        bases = [stat for stat in self.stats if stat.partition == index][: self._sizes[index]]
        names = (BaseName(stat.file_id, self._time, extension="hfile") for stat in bases)
        return [
            Group(name.file_id, DataFile(index, name, stat.size), ())
            for name, stat in zip(names, bases, strict=True)
        ]

    def _stored_keys(self, number: int) -> Parts:
        (base,) = self._groups(RECORD_INDEX)[number].files
        return [part for part in read_contents(self._folder, base).parts if isinstance(part, Run)]


def _file_id(index: str, number: int) -> str:
    return f"{_PREFIXES[index]}-{number:04}-0"


def _paths(slices: Mapping[DataGroup, FileSlice], group: DataGroup) -> list[str]:
    return [file.path for file in slices[group].files] if group in slices else []


def _only_updated(before: Snapshot, now: Snapshot) -> set[DataGroup]:
    """File groups that were written meanwhile, and are known to have the same keys as before."""
    earlier, later = before.state.timeline, now.state.timeline
    if any(map(later.is_archived, [max(earlier.commits, default=""), *earlier.pending])):
        return set()
    same: set[DataGroup] = set()
    other: set[DataGroup] = set()
    for instant in (one for time, one in later.commits.items() if time not in earlier.commits):
        commit = now.state.history.commit(instant)
        is_plain = commit.is_ours and commit.replaced is None
        kept = {
            (stat.partition, stat.file_id)
            for stat in commit.stats
            if commit.operation == "COMPACT"
            or (is_plain and not stat.num_inserts and not stat.num_deletes)
        }
        same |= kept
        other |= commit.groups - kept
    return same - other
