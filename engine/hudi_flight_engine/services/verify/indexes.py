"""Verifying the metadata table's indexes against the rows that they describe."""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.arrays import single_chunk
from hudi_flight_engine.commit.index_update import add_slice_keys, measure_slice
from hudi_flight_engine.errors import CorruptError, UnsupportedError
from hudi_flight_engine.format.avro_fields import decode_fields
from hudi_flight_engine.metadata.column_stats import (
    PartitionAndName,
    StatsColumns,
    column_stats_keys,
    decode_range,
    partition_stats_key,
    ranges_by_partition,
)
from hudi_flight_engine.metadata.indexes import MaintainedIndexes
from hudi_flight_engine.metadata.partitions import (
    COLUMN_STATS,
    PARTITION_STATS,
    RECORD_INDEX,
    declared_indexes,
    supported_indexes,
)
from hudi_flight_engine.metadata.reader import IndexReader, live_entries, widest_schema
from hudi_flight_engine.metadata.record_index import (
    FILE_ID,
    PARTITION,
    KeyEvent,
    KeyEvents,
    decode_locations,
    location_numbers,
)
from hudi_flight_engine.metadata.value_ranges import ValueRange, ValueRanges, is_hard_for_hudi
from hudi_flight_engine.metadata.view import MetadataFolder, open_view
from hudi_flight_engine.read.snapshot_reader import SnapshotReader
from hudi_flight_engine.runtime.runtime import Runtime
from hudi_flight_engine.runtime.sorting import key_column, mark_last_of_each_key, merge_sorted
from hudi_flight_engine.services.verify.report import MAX_FINDINGS_PER_KIND, Finding, ReportBuilder
from hudi_flight_engine.storage.base import Storage, join_path
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.timeline.state import StateLoader, TableState

_ATTEMPTS = 5
_StoredRecords = Mapping[str, tuple[bytes, str]]
"""An index's records by key, each as its Avro bytes and their schema."""


def check_indexes(storage: Storage, runtime: Runtime, report: ReportBuilder) -> None:
    """Check the column statistics, the partition statistics and the record index.

    They describe only the latest snapshot, so the indexes and the timeline must be seen at one
    moment. That is tried a few times while writers keep changing the table.
    """
    loader = StateLoader(storage, list_files=lambda config, timeline: None)
    state = loader.current()
    try:
        for _ in range(_ATTEMPTS if declared_indexes(state.config) else 0):
            check, before, state = _IndexCheck(state, runtime, report), state, loader.current()
            if (state.config, state.timeline.names) == (before.config, before.timeline.names):
                check.run()
                return
        if declared_indexes(state.config):
            report.warn("the indexes were not checked, since the table kept changing")
    except UnsupportedError as error:
        report.warn(f"the indexes were not checked: {error}")
    except CorruptError as error:
        if loader.current().timeline.names == state.timeline.names:
            report.add([Finding("metadata_table", str(error))])
        else:
            report.warn(f"the indexes were not checked, since the table changed: {error}")


class _IndexCheck:
    """The indexes as they were when it was made, and their comparison with that snapshot."""

    def __init__(self, state: TableState, runtime: Runtime, report: ReportBuilder) -> None:
        self._runtime, self._report = runtime, report
        self._snapshot = snapshot = Snapshot(state)
        has_any = bool(supported_indexes(state.config) and snapshot.all_slices())
        view = open_view(MetadataFolder(state.storage), None) if has_any else None
        self._maintained = MaintainedIndexes()
        self._indexes: dict[str, IndexReader] = {}
        if view:
            self._maintained = MaintainedIndexes.load(state.storage, state.config, snapshot.schema)
            self._indexes = {
                n: IndexReader(view, state.timeline, n) for n in self._maintained.names
            }

    def run(self) -> None:
        if not self._snapshot.all_slices():
            return
        for name in declared_indexes(self._snapshot.config, self._indexes):
            self._report.warn(f'the index "{name}" was not checked')
        memory = self._runtime.memory
        reader = SnapshotReader(self._snapshot, memory)
        with memory.reserve_once(memory.working_bytes):
            if COLUMN_STATS in self._indexes:
                self._check_statistics(reader, self._maintained.columns)
            if RECORD_INDEX in self._indexes:
                self._check_locations(reader, self._indexes[RECORD_INDEX])

    def _check_statistics(self, reader: SnapshotReader, columns: StatsColumns) -> None:
        work = partial(measure_slice, reader, columns=columns, as_stored=True)
        measured = self._runtime.map(work, self._snapshot.all_slices())
        actual: dict[PartitionAndName, ValueRanges] = {
            file: one for some in measured for file, one in some.items()
        }
        stored = _read_records(self._indexes[COLUMN_STATS])
        keys = {column: column_stats_keys(column, actual).to_pylist() for column in columns}
        for number, (file, ranges) in enumerate(actual.items()):
            own = {column: stored.get(str(keys[column][number])) for column in columns}
            # Spark skips no file that has none, unless it works out its partition's from them.
            if any(own.values()) or PARTITION_STATS in self._indexes:
                self._compare(COLUMN_STATS, join_path(*file), own, ranges)
        if PARTITION_STATS in self._indexes:
            stored = _read_records(self._indexes[PARTITION_STATS])
            for partition, ranges in ranges_by_partition(actual).items():
                own = {name: stored.get(partition_stats_key(name, partition)) for name in columns}
                self._compare(PARTITION_STATS, partition, own, ranges)

    def _compare(
        self,
        index: str,
        path: str,
        stored: Mapping[str, tuple[bytes, str] | None],
        actual: ValueRanges,
    ) -> None:
        """Report the columns whose stored range does not cover the values that the rows have."""
        for column, exact in actual.items():
            record, form = stored[column], self._maintained.columns[column]
            found = decode_range(*record, form, is_merged=True) if record else ValueRange(nulls=1)
            message = f'{index} leaves out values that the column "{column}" has in {path}'
            if found is None:
                self._report.warn(f'{index} holds "{column}" in a form that was not checked')
            elif not found.covers(exact):
                if record and is_hard_for_hudi(exact):
                    self._report.warn(f"{message}, as it does when Hudi itself meets such values")
                else:
                    self._report.add([Finding("metadata_table", message, path)])

    def _check_locations(self, reader: SnapshotReader, index: IndexReader) -> None:
        events = KeyEvents(lambda: len(index.groups), self._runtime.memory.step_bytes)
        work = partial(add_slice_keys, events, reader, event=KeyEvent.ADDED)
        list(self._runtime.map(work, self._snapshot.all_slices()))
        places = pa.array([join_path(*group) for group in events.locations], pa.string())
        for number in range(len(index.groups)):
            for merged in merge_sorted(
                [events.sorted_events(number), _read_record_index(index, number, places)]
            ):
                self._compare_locations(merged)

    def _compare_locations(self, merged: pa.Table) -> None:
        """Compare rows with the record index. In `merged`, each key's rows precede its entry."""
        codes, ends = np.asarray(merged.column(1)), np.flatnonzero(mark_last_of_each_key(merged))
        counts = np.diff(ends, prepend=-1)
        is_row, has_entry = codes >= 0, codes[ends] < 0
        is_indexed = is_row & (location_numbers(codes) == np.repeat(-2 - codes[ends], counts))
        rows, indexed = (
            np.add.reduceat(one, ends - counts + 1, dtype=int) for one in (is_row, is_indexed)
        )
        faults = {
            "lacks the key": ~has_entry,
            "has the wrong file group for the key": has_entry & (rows > 0) & (indexed == 0),
            "has the deleted key": rows == 0,
        }
        for fault, is_hit in faults.items():
            keys = (
                key_column(merged)
                .take(ends[is_hit][:MAX_FINDINGS_PER_KIND])
                .cast(pa.string())
                .to_pylist()
            )
            self._report.add(
                Finding("metadata_table", f'{RECORD_INDEX} {fault} "{key}"', key=key)
                for key in keys
            )
            self._report.count_unlisted("metadata_table", int(is_hit.sum()) - len(keys))
        if ((indexed > 0) & (indexed < rows)).any():
            self._report.warn(f"{RECORD_INDEX} shows only one place of keys that have several")


def _read_live_entries(index: IndexReader, number: int) -> Iterator[tuple[pa.Table, str]]:
    (parts,) = index.parts([index.groups[number]])
    schema = widest_schema(parts, index.view.schema)
    return (
        (entries, schema) for entries in live_entries(index.name, parts, schema) if len(entries)
    )


def _read_records(index: IndexReader) -> _StoredRecords:
    return {
        key.decode(): (value, schema)
        for number in range(len(index.groups))
        for entries, schema in _read_live_entries(index, number)
        for key, value in zip(*entries.to_pydict().values(), strict=True)
    }


def _read_record_index(
    index: IndexReader, number: int, places: pa.StringArray
) -> Iterator[pa.Table]:
    """Read one file group of the record index as keys and codes, to be merged with the rows'.

    The code is -2 less the number of the key's file group, or -1 for a group that the table lacks.
    So it is negative, where the code of a row is not.
    """
    for entries, schema in _read_live_entries(index, number):
        values = single_chunk(entries.column(1)).dictionary_encode()
        try:
            found = decode_locations(
                decode_fields(values.dictionary, schema), len(values.dictionary)
            )
        except ValueError as error:
            raise CorruptError(f"{RECORD_INDEX} holds a damaged record") from error
        groups = zip(found[PARTITION].to_pylist(), found[FILE_ID].to_pylist(), strict=True)
        paths = pa.array(
            [join_path(str(partition), str(one)) for partition, one in groups], pa.string()
        )
        numbers = np.asarray(pc.index_in(paths, places).fill_null(-1))[np.asarray(values.indices)]
        yield pa.table({"key": entries.column(0), "code": (-2 - numbers).astype(np.int32)})
