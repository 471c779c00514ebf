"""Logs as other writers leave them: appended to, rolled back, compacted, with late entries."""

import json
from datetime import datetime, timedelta

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hudi_flight_engine import Table
from hudi_flight_engine.errors import UnsupportedError
from hudi_flight_engine.format.delete_blocks import encode_deletes
from hudi_flight_engine.format.log_blocks import BlockType, Header, frame_block
from tests.support.tables import counts, create, read, rows

TIME = "%Y%m%d%H%M%S%f"
BASE = [(1, 10, "base")]


class SharedLog:
    """One log of a version 6 table on HDFS, after a base file with the row `(1, 10, "base")`."""

    def __init__(self, folder):
        table = create(folder, table_version=6)
        self.base_time = table.append(rows((1, 10, "base"))).requested_time
        self.path, self.file_id = folder / "t", table.file_slices()[0].file_id
        self.name = f".{self.file_id}_{self.base_time}.log.1_1-0-1"
        self.time = self.base_time

    def write(self, entry, header=None, *, completes=True):
        """A row, or for a bare ordering value, a delete of id 1."""
        self.tick()
        header = {Header.INSTANT: self.time, **(header or {})}
        if isinstance(entry, tuple):
            self.append(frame_block(BlockType.PARQUET, header, self._parquet(entry)))
        else:
            ordering = None if entry is None else pa.array([entry])
            self.append(
                frame_block(BlockType.DELETE, header, encode_deletes(pa.array(["1"]), "", ordering))
            )
        if completes:
            self.complete()
        return self.time

    def tick(self):
        moment = datetime.strptime(self.time, TIME) + timedelta(milliseconds=1)
        self.time = moment.strftime(TIME)[:17]

    def append(self, data):
        with (self.path / self.name).open("ab") as log:
            log.write(data)

    def complete(self):
        size = (self.path / self.name).stat().st_size
        stat = {"fileId": self.file_id, "path": self.name, "fileSizeInBytes": size}
        commit = {"partitionToWriteStats": {"": [stat]}, "operationType": "UPSERT"}
        self.instant("deltacommit").write_text(json.dumps(commit))

    def instant(self, action):
        return self.path / f".hoodie/{self.time}.{action}"

    def read(self, **request):
        return read(Table.open(self.path), **request)

    def _parquet(self, row):
        meta = {"_hoodie_commit_time": [self.time], "_hoodie_record_key": [str(row[0])]}
        content = pa.BufferOutputStream()
        pq.write_table(pa.table(meta | rows(row).to_pydict()), content)
        return content.getvalue().to_pybytes()


@pytest.fixture
def log(tmp_path):
    return SharedLog(tmp_path)


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ([(1, 10, "tie"), (1, 5, "late")], [(1, 10, "tie")]),
        ([10], []),
        ([None], []),
        ([5], BASE),
        ([(1, 20, "new"), 15], [(1, 20, "new")]),
        ([10, (1, 10, "back")], [(1, 10, "back")]),
        ([20, (1, 1, "late")], []),
        ([None, (1, 1, "late")], BASE),
        ([(2, 1, "only in the log")], [*BASE, (2, 1, "only in the log")]),
    ],
    ids=str,
)
def test_entries_merge_as_in_spark_and_the_key_index_agrees(log, entries, expected):
    for entry in entries:
        log.write(entry)
    assert log.read() == expected
    table = Table.open(log.path)
    assert counts(table.delete(pa.table({"id": [1, 2]}))) == (0, 0, len(expected))
    assert read(table) == []
    table.upsert(rows((1, 0, "again")))
    assert log.read() == [(1, 0, "again")]


def test_time_travel_stops_within_a_log(log):
    first = log.write((1, 11, "first"))
    log.write((1, 12, "second"))
    assert log.read(as_of=log.base_time) == BASE
    assert log.read(as_of=first) == [(1, 11, "first")]
    assert log.read(query="incremental", start=first) == [(1, 12, "second")]


def test_pending_rolled_back_and_half_written_blocks_do_not_count(log):
    failed = log.write((1, 99, "rolled back"), completes=False)
    log.append(frame_block(BlockType.PARQUET, {Header.INSTANT: failed}, bytes(99))[:90])
    log.tick()
    command = {Header.INSTANT: log.time, Header.TARGET_INSTANT: failed, Header.COMMAND: "0"}
    log.append(frame_block(BlockType.COMMAND, command, b""))
    log.instant("rollback").write_text("{}")

    log.write((1, 98, "pending"), completes=False)
    log.instant("deltacommit.inflight").touch()
    log.write((1, 11, "committed"))
    log.write((1, 97, "still being written"), completes=False)
    assert log.read() == [(1, 11, "committed")]


def test_a_log_compaction_stands_where_its_blocks_stood(log):
    summed_up = log.write((1, 11, "summed up"))
    log.write((1, 11, "written meanwhile"))
    log.write((1, 11, "summed up"), {Header.COMPACTED_INSTANTS: summed_up})
    assert log.read() == [(1, 11, "written meanwhile")]


def test_a_block_that_cannot_be_decoded_is_never_skipped(log):
    time = log.write((1, 11, "new"), completes=False)
    log.append(frame_block(BlockType.HFILE, {Header.INSTANT: time}, b""))
    log.complete()
    with pytest.raises(UnsupportedError, match="log blocks of type 4"):
        log.read()
