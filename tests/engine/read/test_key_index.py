"""Reads that go through the key index give what a full read does, and open less."""

from datetime import date
from decimal import Decimal
from random import Random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hudi_flight_engine import Runtime, Table
from hudi_flight_engine.arrow.binary import hash_strings
from hudi_flight_engine.errors import CorruptError
from hudi_flight_engine.read import key_index, small_logs
from hudi_flight_engine.read.key_index import KeyRun
from tests.support.histories import RandomWriter, TableShape
from tests.support.tables import all_versions, both_types, create, read, records, rows

KEY_FILTERS = {
    "id = 3": lambda row: row["id"] == 3,
    "id = 2.5": lambda row: False,
    "id = 1 OR id IN (4, 4, NULL)": lambda row: row["id"] in (1, 4),
    "NOT (id <> 2 AND id <> 6)": lambda row: row["id"] in (2, 6),
    "id NOT IN (1, 2)": lambda row: row["id"] not in (1, 2),
    "id = 1 OR n = 7": lambda row: row["id"] == 1 or row["n"] == 7,
    "(id = 1) IS NOT TRUE": lambda row: row["id"] != 1,
    "id IN (0, 1, 5) AND tag IN ('x', 'y')": lambda row: (
        row["id"] in (0, 1, 5) and row["tag"] in ("x", "y")
    ),
}


def shuffled(count):
    ids = np.random.default_rng(0).permutation(count)
    return pa.table({"id": ids, "ts": np.ones(count, np.int64), "v": pa.array(ids).cast("string")})


def spoil_row_group(path, number):
    last = pq.read_metadata(path).row_group(number).column(7)
    with path.open("r+b") as file:
        file.seek(last.data_page_offset)
        file.write(b"\xff" * 64)


@pytest.mark.parametrize("seed", range(2))
@all_versions
def test_filters_on_the_key_match_the_model(tmp_path, version, seed):
    random = Random(f"by key {version} {seed}")
    shape = TableShape.random(random, "mor", version)
    while len(shape.key) != 1 + seed:
        shape = TableShape.random(random, "mor", version)
    writer = RandomWriter(random, shape, tmp_path / "t")
    for _ in range(8):
        writer.choose()()
        for condition, matches in random.sample(list(KEY_FILTERS.items()), 4):
            expected = [row for row in writer.model.rows() if matches(row)]
            assert records(writer.table.scan(filter=condition)) == records(expected), condition


@pytest.mark.parametrize(
    ("values", "literal"),
    [
        (["a", "b,c", "é"], "'b,c'"),
        ([date(1969, 1, 1), date(2026, 3, 15), date(2030, 1, 1)], "'2026-03-15'"),
        ([Decimal("1.00"), Decimal("2.50"), Decimal("3.25")], "2.5"),
    ],
)
def test_a_literal_finds_its_key_however_it_is_written(tmp_path, values, literal):
    data = pa.table({"id": values, "ts": [1, 1, 1]})
    table = create(tmp_path, data.schema)
    table.append(data)
    table.upsert(data.set_column(1, "ts", pa.array([2, 2, 2])))
    assert read(table, filter=f"id = {literal}") == [(values[1], 2)]


def test_logs_that_share_a_run_of_the_index_keep_their_order(tmp_path):
    table, random = create(tmp_path), Random(0)
    table.append(rows(*[(id, 1, "v") for id in range(6)]))
    stored = {id: (id, 1, "v") for id in range(6)}
    for step in range(19):
        start, ids = table.scan().checkpoint, sorted(random.sample(range(6), 1 + step % 3))
        assert table.upsert(rows(*[(id, 1, str(step)) for id in ids])).num_updates == len(ids)
        stored |= {id: (id, 1, str(step)) for id in ids}
        assert read(table, filter="id IN (0, 3, 5)") == [stored[0], stored[3], stored[5]]
        assert read(table, query="incremental", start=start) == [stored[id] for id in ids]


def test_a_long_log_has_few_runs_and_each_commit_builds_one(tmp_path, monkeypatch):
    table, built = create(tmp_path), []
    table.append(rows((1, 0, "v")))
    index = key_index._add_sorted_hashes

    def watch(versions):
        if versions.num_columns > 1:  # not the keys sought
            built.append(versions.num_rows)
        return index(versions)

    monkeypatch.setattr(key_index, "_add_sorted_hashes", watch)
    monkeypatch.setattr(small_logs, "SMALL_LOG_BYTES", 0)
    for ts in range(1, 14):
        assert table.upsert(rows((1, ts, "v"))).num_updates == 1
    assert built[1:] == [1, 2, 1, 4, 1, 2, 1, 8, 1, 2, 1, 4]
    assert table.upsert(rows((1, 12, "late"))).num_updates == 0


@pytest.mark.parametrize("has_room", [False, True])
def test_large_runs_give_way_to_the_run_that_joins_them(tmp_path, monkeypatch, has_room):
    with Runtime(memory_limit=16 << 20) as runtime:
        monkeypatch.setattr(runtime.memory.cache, "has_room", lambda _: has_room)
        table, data = create(tmp_path, runtime=runtime), shuffled(6000)
        table.append(data)
        for _ in range(3):
            assert table.upsert(data).num_updates == 6000
        entries = runtime.memory.cache.items() + runtime.memory.spill_cache._files.items()
        assert sum(key[0] == "keys" for (_, key), _ in entries) == 2  # the base file, and two logs


@pytest.mark.parametrize("count", [1, 2000, 2001, 9000])
def test_the_bitmap_lets_every_stored_key_pass(count):
    numbers = np.random.default_rng(count).integers(0, 12_000, 5000 + count)
    ours, theirs = numbers[:count], numbers[count:]
    run, sought = (KeyRun.from_keys(pa.array(one).cast("string")) for one in (ours, theirs))
    expected = np.argwhere(ours[:, None] == theirs).tolist()
    assert sorted(np.column_stack(run.matches(sought)).tolist()) == expected
    assert run.versions.num_columns == 1


def test_a_read_by_key_decodes_one_row_group_and_an_incremental_read_none(tmp_path):
    table, data = create(tmp_path), shuffled(40_000)
    loaded = table.append(data)
    first, last = data["id"][0].as_py(), data["id"][-1].as_py()
    table.upsert(rows((first, 2, "new")))
    spoil_row_group(tmp_path / "t" / table.file_slices()[0].base_file, 0)

    assert read(table, filter=f"id = {last}") == [(last, 1, str(last))]
    assert read(table, filter=f"_hoodie_record_key = '{first}'") == [(first, 2, "new")]
    assert read(table, query="incremental", start=loaded.completion_time) == [(first, 2, "new")]
    with pytest.raises(CorruptError):
        read(table, filter=f"id = {data['id'][1]}")


def test_a_row_whose_key_column_was_changed_under_its_record_key_is_found(tmp_path):
    table = create(tmp_path, properties={"hoodie.parquet.compression.codec": "uncompressed"})
    table.append(rows(*[(id, 1, "v") for id in range(200)]))
    path = tmp_path / "t" / table.file_slices()[0].base_file
    stored = pq.ParquetFile(path).read()
    pq.write_table(stored.set_column(5, "id", pa.array([*range(199), 500])), path)
    reopened = Table.open(tmp_path / "t")
    reopened.upsert(rows((1, 2, "new")))
    assert read(reopened, filter="id = 500") == [(500, 1, "v")]
    assert read(reopened, filter="id = 199") == []


@both_types
def test_the_cache_follows_the_live_files(tmp_path, type):
    with Runtime() as runtime:
        table, sizes = create(tmp_path, type=type, runtime=runtime), []
        table.append(shuffled(100))
        for ts in range(2, 8):
            table.upsert(rows((1, ts, "v")))
            assert len(read(table)) == 100
            table.compact()
            sizes.append(runtime.memory.cache.nbytes)
        assert sizes[-1] <= sizes[1]


def test_a_hash_does_not_depend_on_the_lengths_of_the_other_strings():
    for length in range(27):
        same = ["abcdefghijklmnopqrstuvwxyz"[:length], "z" * length]
        alone, mixed = hash_strings(pa.array(same)), hash_strings(pa.array([*same, "x" * 40]))
        assert alone.tolist() == mixed[:2].tolist()


@pytest.mark.parametrize("bits", [4, 20, 64])
def test_hashes_are_sorted_even_if_only_their_low_bits_differ(bits):
    hashes = np.random.default_rng(bits).integers(0, 1 << bits, 5000, np.uint64)
    in_order, order = key_index._sort_hashes(hashes)
    assert in_order.tolist() == hashes[order].tolist() == sorted(hashes.tolist())
    assert sorted(order.tolist()) == list(range(5000))


def chunked_keys(random):
    """Thirty keys with many repeats, as a list and in chunks of which some are empty."""
    keys = [random.choice(["", "k", "long key é"]) + "\0x" * random.randrange(6) for _ in range(30)]
    array, cuts = pa.array(keys), sorted(random.choices(range(31), k=4))
    chunks = [array[start:end] for start, end in zip([0, *cuts], [*cuts, 30], strict=True)]
    return keys, pa.chunked_array(chunks)


@pytest.mark.parametrize("colliding", [False, True])
def test_runs_match_equal_keys_and_no_others(monkeypatch, colliding):
    if colliding:
        monkeypatch.setattr(key_index, "hash_strings", lambda keys: np.zeros(len(keys), np.uint64))
    for random in map(Random, range(50)):
        (ours, our_keys), (theirs, their_keys) = chunked_keys(random), chunked_keys(random)
        count = random.randrange(31)
        our_keys, their_run = our_keys[:count], KeyRun.from_keys(their_keys)
        expected = [(a, b) for a in range(count) for b in range(30) if ours[a] == theirs[b]]
        for left, right in (
            KeyRun.from_keys(our_keys).matches(their_run),
            their_run.matches_in(our_keys),
        ):
            assert sorted(zip(left.tolist(), right.tolist(), strict=True)) == expected
