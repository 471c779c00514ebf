"""The records that a commit puts into `column_stats` and `partition_stats`."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

from hudi_flight_engine.commit.indexing.measuring import File, made_safe, measure_slice
from hudi_flight_engine.metadata.keys import column_stats_keys, partition_stats_key
from hudi_flight_engine.metadata.lookup.partition import IndexPartition
from hudi_flight_engine.metadata.standing import look_up
from hudi_flight_engine.metadata.statistics.columns import Columns, changed_columns, has_column
from hudi_flight_engine.metadata.statistics.ranges import Range, Ranges, joined
from hudi_flight_engine.metadata.statistics.records import (
    FILE_TYPE,
    PARTITION_TYPE,
    decode_range,
    encode_range,
)
from hudi_flight_engine.read.reader import SnapshotReader
from hudi_flight_engine.runtime.cache import cached_property
from hudi_flight_engine.runtime.runtime import Runtime
from hudi_flight_engine.timeline.commit_metadata import CommitMetadata
from hudi_flight_engine.timeline.file_system_view import FileSlice

Records = dict[str, bytes | None]
"""By key. None removes it."""


def file_records(files: Mapping[File, Ranges], columns: Columns, schema: str) -> Records:
    records: Records = {}
    for column, form in columns.items():
        keys = column_stats_keys(column, files).to_pylist()
        for key, ((_, name), ranges) in zip(keys, files.items(), strict=True):
            records[str(key)] = encode_range(schema, FILE_TYPE, name, column, form, ranges[column])
    return records


def removal_of_files(files: Collection[File], columns: Iterable[str]) -> Records:
    return {
        str(key): None for column in columns for key in column_stats_keys(column, files).to_pylist()
    }


def partition_records(partitions: Mapping[str, Ranges], columns: Columns, schema: str) -> Records:
    """Spark compares one column's nulls with another's count, so all get the same count."""
    records: Records = {}
    for partition, ranges in partitions.items():
        count = max((one.rows for one in ranges.values()), default=0)
        for column, form in columns.items():
            own = ranges.get(column, Range())
            own = own._replace(rows=count, nulls=own.nulls + count - own.rows)
            value = encode_range(schema, PARTITION_TYPE, partition or ".", column, form, own)
            records[partition_stats_key(column, partition)] = value if ranges else None
    return records


def by_partition(files: Mapping[File, Ranges]) -> dict[str, Ranges]:
    totals: dict[str, Ranges] = {}
    for (partition, _), ranges in files.items():
        totals[partition] = joined([totals.get(partition, {}), ranges])
    return totals


def measure_slices(
    runtime: Runtime,
    reader: SnapshotReader,
    slices: Iterable[FileSlice],
    columns: Columns,
    known: Collection[File] = (),
) -> dict[File, Ranges]:
    def work(one: FileSlice) -> dict[File, Ranges]:
        return made_safe(measure_slice(reader, one, columns, known), columns)

    storage = reader.snapshot.state.storage
    measured = runtime.map(work, slices if columns else (), storage, lambda one: one.size)
    return {file: ranges for files in measured for file, ranges in files.items()}


@dataclass
class Restatement:
    """What a write changes in the statistics beyond its own files. It needs the table's lock."""

    runtime: Runtime
    reader: SnapshotReader
    """Of the table before the write, in the schema after it."""
    commit: CommitMetadata
    columns: Columns
    earlier_columns: Collection[str]
    schema: str

    def of_older_files(self, open_index: Callable[[], IndexPartition]) -> Records:
        """After a change of schema. A file has records for all columns, or for none."""
        dropped = [name for name in self.earlier_columns if name not in self.columns]
        if not (self._changed or dropped):
            return {}
        before, index = self.reader.snapshot.schema, self.reader.snapshot.state.files
        files = [(name, str(one.name)) for name in index.partitions for one in index.of(name)]
        retyped = [name for name in self._changed if has_column(before, name)]
        if retyped and "isTightBound" not in self.schema:
            # Hudi 0.15 would merge records of two types. It skips no file that has none at all.
            return removal_of_files(files, {*self.columns, *dropped})
        witness = next(iter(self.earlier_columns), "")
        keys = [str(key) for key in column_stats_keys(witness, self._remeasured).to_pylist()]
        stored = look_up(open_index(), keys)
        pairs = zip(keys, self._remeasured.items(), strict=True)
        known = {file: ranges for key, (file, ranges) in pairs if key in stored}
        records = removal_of_files(files, [*retyped, *dropped])
        return records | file_records(known, self._changed, self.schema)

    def of_partitions(self, index: IndexPartition, written: Mapping[File, Ranges]) -> Records:
        """Each record is whole, since Hudi would merge parts in Java's order and types."""
        dropped = [name for name in self.earlier_columns if name not in self.columns]
        new, remeasured = by_partition(written), by_partition(self._remeasured)
        everywhere = self.reader.snapshot.partitions()
        partitions = sorted({*new, *remeasured, *(self.commit.replaced or ())})
        stored = self._stored(index, [one for one in partitions if self._staying(one)])
        totals = {
            one: joined(known.get(one, {}) for known in (stored, remeasured, new))
            for one in partitions
        }
        gone = (partition_stats_key(column, one) for column in dropped for one in everywhere)
        return dict.fromkeys(gone) | partition_records(totals, self.columns, self.schema)

    def _stored(self, index: IndexPartition, partitions: list[str]) -> dict[str, Ranges]:
        """What the index lacks, or holds in another form, is measured again."""
        columns = {name: form for name, form in self.columns.items() if name not in self._changed}
        keys = [partition_stats_key(column, one) for one in partitions for column in columns]
        records = look_up(index, keys)
        totals: dict[str, Ranges] = {}
        for partition in partitions:
            known = {}
            for column, form in columns.items():
                record = records.get(partition_stats_key(column, partition))
                if record and (found := decode_range(*record, form, is_merged=False)):
                    known[column] = form.safe(found) if isinstance(found.low, float) else found
            lacking = {name: form for name, form in columns.items() if name not in known}
            slices = self._staying(partition) if lacking else []
            measured = measure_slices(self.runtime, self.reader, slices, lacking)
            totals[partition] = joined([known, *measured.values()])
        return totals

    def _staying(self, partition: str) -> list[FileSlice]:
        ended = set((self.commit.replaced or {}).get(partition, ()))
        return [one for one in self.reader.snapshot.slices(partition) if one.file_id not in ended]

    @cached_property
    def _changed(self) -> Columns:
        before, after = self.reader.snapshot.schema, self.reader.schema
        names = changed_columns(self.columns, before, after) if before != after else []
        names += [name for name in self.columns if name not in self.earlier_columns]
        return {name: self.columns[name] for name in names}

    @cached_property
    def _remeasured(self) -> dict[File, Ranges]:
        partitions = self.reader.snapshot.partitions() if self._changed else []
        slices = [one for partition in partitions for one in self._staying(partition)]
        return measure_slices(self.runtime, self.reader, slices, self._changed)
