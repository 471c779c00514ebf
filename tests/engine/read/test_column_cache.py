"""The cache of decoded columns: what it spares, what it keeps, and that it changes no result."""

import random
import shutil

import numpy as np
import pyarrow as pa
import pytest

from hudi_flight_engine import Runtime, Table
from hudi_flight_engine.errors import HistoryExpiredError
from hudi_flight_engine.format import base_files, parquet_writer
from hudi_flight_engine.read import column_cache
from hudi_flight_engine.read.decoder import FileDecoder
from hudi_flight_engine.runtime.threads import BoundedExecutor
from hudi_flight_engine.write import handles
from tests.support.tables import SCHEMA, both_types, create, read, rows

MIB = 1 << 20


def numbered(ids, ts=0, width=1):
    values = [None if n % 7 == 0 else f"{n}/{ts}".ljust(width) for n in ids]
    return pa.table([np.array(ids), np.full(len(ids), ts), values], schema=SCHEMA)


@pytest.fixture
def decoded(monkeypatch):
    """The columns of each chunk that is decoded from a base file."""
    calls, read_chunk = [], FileDecoder.read_chunk

    def recording(self, base, chunk, columns, batch_bytes):
        calls.append(set(columns))
        return read_chunk(self, base, chunk, columns, batch_bytes)

    monkeypatch.setattr(FileDecoder, "read_chunk", recording)
    return calls


@pytest.fixture
def runtime():
    with Runtime(memory_limit=16 * MIB) as runtime:
        yield runtime


@both_types
def test_a_column_is_decoded_once_for_all_scans_and_look_ups(tmp_path, runtime, decoded, type):
    table = create(tmp_path, type=type, runtime=runtime)
    table.append(numbered(range(100)))
    table.upsert(numbered([5], ts=1))
    for _ in range(2):  # the second checks and indexes the keys
        read(table, filter="id = 1")
    read(table, columns=["id", "ts"])
    decoded.clear()
    everything = read(table)
    assert decoded in ([], [{"v"}])
    decoded.clear()
    assert read(table) == everything
    assert read(table, filter="id IN (5, 6)") == [(5, 1, "5/1"), (6, 0, "6/0")]
    assert read(table, columns=["v"], filter="ts = 1") == [("5/1",)]
    assert decoded == []


def test_cached_columns_serve_later_commits(tmp_path, runtime, decoded):
    table = create(tmp_path, type="mor", runtime=runtime)
    table.append(numbered(range(1, 4)))
    read(table)
    other = Table.open(tmp_path / "t")
    other.upsert(numbered([2], ts=1))
    other.delete_where("id = 3")
    decoded.clear()
    assert read(table) == [(1, 0, "1/0"), (2, 1, "2/1")]
    assert not [columns for columns in decoded if "v" in columns]


def test_one_large_scan_does_not_flush_a_table_that_is_in_use(tmp_path, runtime, decoded):
    small, large = (create(tmp_path / name, runtime=runtime) for name in "ab")
    small.append(numbered(range(1000)))
    for start in range(0, 60_000, 3000):
        large.append(numbered(range(start, start + 3000), width=250))
    for _ in range(2):
        read(small)
        assert large.scan().to_arrow().nbytes > runtime.memory.limit // 2
        assert runtime.memory.cache.nbytes <= runtime.memory.limit // 2
        decoded.clear()
        read(small)
        assert decoded == []


@pytest.mark.parametrize("short_of", ["cache", "budget"])
def test_a_large_row_group_is_streamed_if_there_is_no_room(tmp_path, monkeypatch, short_of):
    create(tmp_path).append(numbered(range(16_000), width=200))
    with Runtime(memory_limit=128 * MIB) as runtime:
        table, memory = Table.open(tmp_path / "t", runtime=runtime), runtime.memory
        read(table, columns=["id"])
        if short_of == "cache":
            monkeypatch.setattr(memory.cache.decoded, "admits", lambda *_: False)
        else:
            assert memory.try_hold(memory.limit // 4)
        monkeypatch.delattr(column_cache._Entry, "__init__")  # an entry has the whole row group
        assert table.scan(meta_fields=True).to_arrow().num_rows == 16_000


def test_a_few_rows_do_not_keep_their_chunk_in_memory(tmp_path, runtime):
    table = create(tmp_path, runtime=runtime)
    table.append(numbered(range(1500)))
    read(table)
    assert table.scan(filter="id = 8").to_arrow().get_total_buffer_size() < 1000


@both_types
def test_cached_rows_are_not_served_once_another_server_has_erased_them(tmp_path, runtime, type):
    table = create(tmp_path, type=type, runtime=runtime)
    before = table.upsert(rows((1, 1, "secret"), (2, 1, "plain"))).completion_time
    table.upsert(rows((1, 2, "other")))
    part = table.scan(as_of=before).split()[0]
    assert (1, 1, "secret") in read(table, as_of=before)
    Table.open(tmp_path / "t").erase("id = 1")
    for request in ({"as_of": before}, {"part": part}):
        with pytest.raises(HistoryExpiredError):
            read(table, **request)
    assert read(table) == [(2, 1, "plain")]


def test_a_log_that_takes_the_name_of_an_undone_one_is_read_anew(tmp_path, monkeypatch):
    """The name of a log in version 6 lacks its commit, and Spark's write tokens repeat."""
    monkeypatch.setattr(handles, "log_token", lambda time: "0-1-2")
    folder, backup = tmp_path / "t", tmp_path / "backup"
    create(tmp_path, table_version=6).upsert(rows((1, 1, "a")))
    shutil.copytree(folder, backup)
    table = Table.open(folder)
    for value in "bc":
        shutil.rmtree(folder)
        shutil.copytree(backup, folder)
        Table.open(folder).upsert(rows((1, 2, value)))
        assert read(table) == [(1, 2, value)]
        assert [table.get(1)["v"].to_pylist() for _ in range(3)] == [[value]] * 3


@pytest.mark.parametrize("seed", range(6))
def test_any_read_gives_the_same_batches_warm_as_cold(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(parquet_writer, "_LOCAL_GROUP_ROWS", 16)
    monkeypatch.setattr(base_files, "_BATCH_ROWS", [10, 48, 200][seed % 3])
    choose = random.Random(seed)
    with Runtime() as warm, Runtime() as cold:
        table = create(tmp_path, type="mor", runtime=warm)
        uncached = Table.open(tmp_path / "t", runtime=cold)
        monkeypatch.setattr(cold.memory.cache.decoded, "admits", lambda *_: False)
        times = [table.append(numbered(range(150))).completion_time]
        models = [{row["id"]: row for row in numbered(range(150)).to_pylist()}]
        for ts in range(1, 7):
            start = choose.randrange(150)
            ids = choose.choice([choose.sample(range(160), 5), range(start, start + 50)])
            change, model = numbered(ids, ts), dict(models[-1])
            if choose.random() < 0.3:
                times.append(table.delete(change).completion_time or times[-1])
                model = {key: row for key, row in model.items() if key not in ids}
            else:
                times.append(table.upsert(change).completion_time)
                model |= {row["id"]: row for row in change.to_pylist()}
            models.append(model)
            for _ in range(8):
                version = choose.choice([ts, ts, choose.randrange(ts)])
                columns = choose.sample(SCHEMA.names, choose.randint(1, 3))
                keys, low = choose.sample(range(160), 4), choose.randrange(150)
                wanted, condition = choose.choice(
                    [
                        (range(200), None),
                        (keys, [("id", "in", keys)]),
                        (range(low, low + 40), [("id", ">=", low), ("id", "<", low + 40)]),
                    ]
                )
                request = {"as_of": times[version], "columns": columns, "filter": condition}
                stored = [row for key, row in models[version].items() if key in wanted]
                expected = [tuple(row[name] for name in columns) for row in stored]
                assert read(table, **request) == sorted(expected, key=repr)
                if wanted is not keys:  # whose route depends on what has been indexed
                    batches = [list(one.scan(**request).batches()) for one in (table, uncached)]
                    assert batches[0] == batches[1]


@both_types
def test_a_warm_scan_needs_no_other_thread(tmp_path, runtime, monkeypatch, type):
    table = create(tmp_path, type=type, runtime=runtime)
    table.append(numbered(range(100)))
    table.upsert(numbered([5], ts=1))
    cold = read(table)
    monkeypatch.delattr(BoundedExecutor, "submit")
    assert read(table) == cold


def test_a_small_block_is_cached_once(tmp_path, runtime):
    table = create(tmp_path, type="mor", runtime=runtime)
    table.append(numbered(range(100)))
    table.upsert(numbered(range(50), ts=1, width=2000))
    cache = runtime.memory.cache
    before = cache.nbytes
    size = table.scan().to_arrow().nbytes
    assert size < cache.nbytes - before < 1.5 * size


def test_hidden_rows_are_dropped_in_batches_if_there_is_no_room_for_a_copy(tmp_path, monkeypatch):
    create(tmp_path, type="mor").append(numbered(range(16_000), width=200))
    with Runtime(memory_limit=128 * MIB) as runtime:
        table, memory = Table.open(tmp_path / "t", runtime=runtime), runtime.memory
        read(table)
        table.delete(numbered([7]))
        assert memory.try_hold(memory.limit // 4)
        monkeypatch.delattr(column_cache._Entry, "__init__")
        assert [row[0] for row in read(table)] == sorted({*range(16_000)} - {7}, key=str)
