"""The key index is filled as files are written."""

from random import Random

import numpy as np
import pyarrow as pa
import pytest

from hudi_flight_engine import Runtime, Table
from hudi_flight_engine.commit.inflight import InflightCommit
from hudi_flight_engine.read import key_index
from hudi_flight_engine.read.snapshot_reader import SnapshotReader
from tests.support.histories import RandomWriter, TableShape
from tests.support.tables import SCHEMA, all_versions, both_types, counts, create, read, rows


@pytest.fixture
def read_back(monkeypatch):
    """The names of the methods that have read keys from a file."""
    calls = []

    def watch(name, method):
        def watched(*arguments):
            calls.append(name)
            return method(*arguments)

        monkeypatch.setattr(SnapshotReader, name, watched)

    for name in ("read_base_versions", "read_block_versions"):
        watch(name, getattr(SnapshotReader, name))
    return calls


def numbered(count, ts=1):
    return pa.table([np.arange(count), np.full(count, ts), pa.repeat("v", count)], schema=SCHEMA)


@both_types
def test_no_keys_are_read_back_after_a_load_an_upsert_or_a_compaction(tmp_path, type, read_back):
    table = create(tmp_path, type=type)
    table.append(numbered(100))
    for ts in range(2, 14):
        assert counts(table.upsert(rows((1, ts, "v"), (2, 0, "late")))) == (0, 1, 0)
    table.compact()
    assert counts(table.upsert(rows((1, 12, "late"), (2, 2, "v")))) == (0, 1, 0)
    assert read_back == []


@pytest.mark.parametrize("seed", range(2))
@all_versions
def test_the_keys_that_are_kept_are_those_in_the_files(tmp_path, monkeypatch, version, seed):
    take, compared = key_index.take_written_versions, []

    def take_and_compare(reader, file, end=None):
        if kept := take(reader, file, end):
            if end is None:
                stored = pa.concat_tables(reader.read_base_versions(file))
            else:
                blocks = reader.decoder.contents(file).blocks
                (stored,) = (reader.read_block_versions(b) for b in blocks if b.frame.end == end)
            compared.append(kept.equals(stored))
        return kept

    monkeypatch.setattr(key_index, "take_written_versions", take_and_compare)
    random = Random(f"written keys {version} {seed}")
    while not (shape := TableShape.random(random, "mor", version)).key:
        pass
    writer = RandomWriter(random, shape, tmp_path / "t")
    for step in range(10):
        writer.choose()()
        if step == 5:
            writer.table.compact()
    assert set(compared) == {True}


def test_no_buffer_of_the_callers_is_kept(tmp_path):
    def lent(ts):
        keys, ordering = np.frombuffer(b"ab", np.uint8).copy(), np.array([ts, ts])
        offsets = pa.py_buffer(np.arange(3, dtype=np.int32))
        ids = pa.StringArray.from_buffers(2, offsets, pa.py_buffer(keys))
        return pa.table({"id": ids, "ts": ordering}), keys, ordering

    table = create(tmp_path, lent(0)[0].schema)
    for ts, write, expected in [(1, table.append, (2, 0, 0)), (2, table.upsert, (0, 2, 0))]:
        data, keys, ordering = lent(ts)
        assert counts(write(data)) == expected
        keys[:], ordering[:] = ord("z"), 99
    assert counts(table.upsert(lent(3)[0])) == (0, 2, 0)


def test_a_failed_commit_leaves_no_keys_and_holds_no_memory(tmp_path, monkeypatch):
    def fail(*_, **__):
        raise InterruptedError

    with Runtime() as runtime:
        table = create(tmp_path, runtime=runtime)
        monkeypatch.setattr(InflightCommit, "commit", fail)
        with pytest.raises(InterruptedError):
            table.append(numbered(100))
        monkeypatch.undo()
        assert runtime.memory.cache.decoded.nbytes == runtime.memory.reserved_bytes == 0
        assert counts(table.upsert(numbered(100))) == (100, 0, 0)
        assert runtime.memory.cache.decoded.nbytes > runtime.memory.reserved_bytes == 0


def test_more_keys_than_one_step_are_read_back(tmp_path, read_back):
    with Runtime(memory_limit=4 << 20) as runtime:
        table = create(tmp_path, runtime=runtime)
        table.append(numbered(30_000))
        assert runtime.memory.cache.decoded.nbytes == runtime.memory.reserved_bytes == 0
        assert counts(table.upsert(rows((29_999, 2, "new")))) == (0, 1, 0)
    assert "read_base_versions" in read_back
    assert read(Table.open(tmp_path / "t"), filter="ts = 2") == [(29_999, 2, "new")]


@both_types
def test_a_small_file_is_rewritten_without_being_read_back(tmp_path, monkeypatch, type):
    table = create(tmp_path, type=type)
    times = [table.append(rows((0, 1, "v"))).requested_time]
    table.append(rows((1, 1, "v")))  # which samples the stored keys
    with monkeypatch.context() as patch:
        patch.setattr(SnapshotReader, "read_base_rows", None)
        times += [table.append(rows((id, 1, "v"))).requested_time for id in (2, 3)]
    stored = Table.open(tmp_path / "t").scan(columns=["_hoodie_commit_time", "id"])
    found = {row["id"]: row["_hoodie_commit_time"] for row in stored.to_arrow().to_pylist()}
    assert [found[id] for id in (0, 2, 3)] == times
    assert (len(found), len(table.file_slices())) == (4, 1)


def test_no_buffer_of_the_callers_goes_into_a_rewrite(tmp_path):
    table, numbers = create(tmp_path), np.array([1, 2])
    table.append(pa.table([numbers, numbers, ["a", "b"]], schema=SCHEMA))
    numbers[:] = 7
    table.append(rows((3, 3, "c")))
    assert read(table) == [(1, 1, "a"), (2, 2, "b"), (3, 3, "c")]
