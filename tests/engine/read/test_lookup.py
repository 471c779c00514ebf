"""A look-up gives exactly the rows that a full scan has for its keys, and soon does little work."""

from datetime import UTC, date, datetime
from decimal import Decimal
from random import Random

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hudi_flight_engine import Runtime, Table
from hudi_flight_engine.arrow.binary import hash_strings
from hudi_flight_engine.errors import HistoryExpiredError, InvalidRequestError, TooLargeError
from hudi_flight_engine.format import parquet_writer
from hudi_flight_engine.read import key_index, key_search, lookup, slice_index
from hudi_flight_engine.read.key_filter import KeyFilter
from hudi_flight_engine.read.snapshot_reader import SnapshotReader
from tests.support import foreign
from tests.support.histories import RandomWriter, TableShape
from tests.support.tables import PARTITIONED, all_versions, both_types, create, records, rows
from tests.support.watching import ColdTable

RECORD_KEY = "_hoodie_record_key"


def value_at(row, name):
    for part in name.split("."):
        row = row and row[part]
    return row


def check_look_ups(table, random, names, **options):
    """Ask for some stored keys, and mixtures of them, as a `get` and as a filter."""
    stored = table.scan(meta_fields=True, **options).to_arrow().to_pylist()
    known = [tuple(value_at(row, name) for name in names) for row in stored]
    if not known:
        return
    keys = random.choices(known, k=random.choice([1, 1, 3, 8]))
    keys += [tuple(map(random.choice, zip(*known, strict=True))), (None,) * len(names)][
        : len(keys) - 1
    ]
    random.shuffle(keys)
    columns = dict(zip(names, map(list, zip(*keys, strict=True)), strict=True))

    got = table.get(columns, meta_fields=True, keep_missing=True, **options).to_pylist()
    for key in keys:
        expected = [row for row, its in zip(stored, known, strict=True) if its == key]
        expected = expected if expected and None not in key else [dict.fromkeys(stored[0])]
        assert records(got[: len(expected)]) == records(expected), key
        del got[: len(expected)]
    assert not got

    lists = {name: [one for one in values if one is not None] for name, values in columns.items()}
    expected = [row for row in stored if all(value_at(row, name) in lists[name] for name in names)]
    filter = [[name, "in", values] for name, values in lists.items()]
    assert records(table.scan(filter=filter, meta_fields=True, **options)) == records(expected)


def warmed(table, keys=0):
    """Look up until the slices have their indexes, and the rows are cached."""
    for _ in range(4):
        table.get(keys)
    return table


def forbid_searches(monkeypatch):
    monkeypatch.delattr(lookup, "search_slice")


@pytest.mark.parametrize("seed", range(3))
@all_versions
@both_types
def test_look_ups_match_a_full_scan_after_every_write(tmp_path, monkeypatch, type, version, seed):
    random = Random(f"look-up {type} {version} {seed}")
    if seed == 2:  # a third of all keys then have the same hash
        colliding = lambda keys: np.array([hash(k) % 3 for k in keys.to_pylist()], np.uint64)  # noqa: E731
        for module in (key_index, slice_index, lookup):
            monkeypatch.setattr(module, "hash_strings", colliding)
        monkeypatch.setattr(lookup, "_KEYS_PER_STEP", 3)
    shape = TableShape.random(random, type, version)
    writer = RandomWriter(random, shape, tmp_path / "t")
    other_server, times = Table.open(tmp_path / "t"), []
    for step in range(9 if type == "mor" else 3):
        result, _ = writer.choose()()
        times += filter(None, [result.requested_time])
        if step == 5:
            writer.table.alter(add={"extra": pa.int64()})
            writer.table.alter(drop="extra")
        if random.random() < 0.1:
            writer.table.compact()
        for server in (other_server, other_server, Table.open(tmp_path / "t")):
            check_look_ups(server, random, shape.key or [RECORD_KEY])
        if times:
            names = random.choice([[RECORD_KEY], [*shape.key, "p"]])
            names = names if shape.key and shape.partition_by else [RECORD_KEY]
            check_look_ups(other_server, random, names, as_of=random.choice(times))


@pytest.mark.parametrize("name", foreign.NAMES)
def test_look_ups_match_a_full_scan_of_sparks_tables(tmp_path, name):
    spark, random = foreign.unpack(name, tmp_path), Random(name)
    table = Table.open(spark.path)
    names = list(table.describe().key) or [RECORD_KEY]
    for _ in range(3):
        check_look_ups(table, random, names)
    for time in spark.as_of:
        check_look_ups(table, random, names, as_of=time)


def test_a_nested_key_is_looked_up_through_the_index(tmp_path, monkeypatch):
    data = pa.table({"user": [{"id": n, "name": f"u{n}"} for n in range(5)], "ts": [1] * 5})
    table = create(tmp_path, data.schema, key="user.id")
    table.append(data)
    table.upsert(pa.table({"user": [{"id": 3, "name": "new"}], "ts": [2]}))
    warmed(table)
    forbid_searches(monkeypatch)
    assert table.get([3, 9, 1])["user"].to_pylist() == [
        {"id": 3, "name": "new"},
        data["user"][1].as_py(),
    ]
    assert table.scan(filter="user.id = 3", columns=["ts"]).to_arrow().to_pydict() == {"ts": [2]}


def test_a_warm_look_up_follows_the_schema(tmp_path):
    table = create(tmp_path)
    table.append(rows((0, 1, "a"), (1, 1, "b")))
    table.upsert(rows((1, 2, "c")))
    before = warmed(table, [0, 1]).timeline()[-1].requested_time
    table.alter(rename={"v": "w"}, add={"x": pa.int32()})
    for _ in range(3):
        assert table.get(1).to_pylist() == [{"id": 1, "ts": 2, "w": "c", "x": None}]
        assert table.get(1, as_of=before).to_pylist() == [{"id": 1, "ts": 2, "v": "c"}]


def test_a_warm_look_up_reads_no_data_and_a_commit_renews_one_slice(tmp_path, monkeypatch):
    writer = create(tmp_path, PARTITIONED, partition_by="p")
    writer.append(rows(*[(id, 1, "old", f"p{id % 4}") for id in range(40)], schema=PARTITIONED))
    writer.upsert(rows(*[(id, 2, "log", f"p{id % 4}") for id in range(8)], schema=PARTITIONED))
    table = warmed(ColdTable(tmp_path / "t"), list(range(40)))
    table.groups_read()
    merged, merge_keys = [], slice_index._merge_keys
    monkeypatch.setattr(
        slice_index, "_merge_keys", lambda *args: merged.append(len(args[2])) or merge_keys(*args)
    )
    writer.upsert(rows((9, 3, "new", "p1"), schema=PARTITIONED))
    writer.delete_where("id = 5")
    forbid_searches(monkeypatch)

    assert table.get([9, 5, 1, 10])["v"].to_pylist() == ["new", "log", "old"]
    assert merged == [2]
    assert len(table.groups_read()) == 1
    assert table.scan(filter="id IN (1, 2, 10) AND ts = 1").to_arrow()["id"].to_pylist() == [10]
    assert (merged, table.groups_read()) == ([2], set())


def test_a_warm_look_up_follows_many_small_commits_after_a_large_one(tmp_path):
    table, random = create(tmp_path), Random(0)
    table.append(rows(*[(id, 1, "base") for id in range(200)]))
    table.upsert(rows(*[(id, 1, "log") for id in range(150)]))
    stored = ["log"] * 150 + ["base"] * 50
    warmed(table)
    for step in range(14):
        ids = random.sample(range(200), random.choice([1, 1, 2, 12]))
        table.upsert(rows(*[(id, 1, str(step)) for id in ids]))
        stored = [str(step) if id in ids else v for id, v in enumerate(stored)]
        assert table.get(ids[0])["v"].to_pylist() == [str(step)]
        assert table.get(range(200))["v"].to_pylist() == stored


def test_a_cold_look_up_opens_only_the_partitions_that_it_names(tmp_path):
    data = rows(*[(1, 1, "v", f"p{n}") for n in range(5)], schema=PARTITIONED)
    create(tmp_path, PARTITIONED, partition_by="p").append(data)
    for request in ({"keys": {"id": 1, "p": "p3"}}, {"keys": 1, "filter": "p = 'p3'"}):
        table = ColdTable(tmp_path / "t")
        assert table.get(**request)["p"].to_pylist() == ["p3"]
        assert len(table.groups_read()) == 1


@pytest.mark.parametrize("other_keys", [[], [198]])
def test_a_row_whose_key_column_differs_from_its_record_key_stays_found(tmp_path, other_keys):
    table = create(tmp_path, properties={"hoodie.parquet.compression.codec": "uncompressed"})
    table.append(rows(*[(id, 1, "v") for id in range(200)]))
    path = tmp_path / "t" / table.file_slices()[0].base_file
    pq.write_table(
        pq.ParquetFile(path).read().set_column(5, "id", pa.array([*range(199), 500])), path
    )
    reopened = warmed(Table.open(tmp_path / "t"), {RECORD_KEY: "199"})
    for _ in range(4):
        assert reopened.get([199, 500])["id"].to_pylist() == [500]
    cold = Table.open(tmp_path / "t")
    for _ in range(4):
        assert cold.get([*other_keys, 500])["id"].to_pylist() == [*other_keys, 500]


@pytest.fixture(scope="module")
def numbered(tmp_path_factory):
    table = create(tmp_path_factory.mktemp("numbered"))
    table.append(rows(*[(id, 1, f"v{id}") for id in range(5)]))
    return table


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (3, [3]),
        (np.int32(3), [3]),
        (pa.scalar(3), [3]),
        ((3,), [3]),
        ("3", [3]),
        (None, []),
        ([], []),
        ([4, 9, 1, None, 4], [4, 1, 4]),
        ([np.int64(2), 1.0, float("nan")], [2, 1]),
        ([pa.scalar(2), pd.NA, pd.NaT], [2]),
        (np.array(3), [3]),
        (range(2), [0, 1]),
        (np.array([4, 0], np.uint8), [4, 0]),
        (pd.Series([4, None, 0], index=[7, 8, 9]), [4, 0]),
        (pd.Series([4, None], dtype="Int64"), [4]),
        (pl.Series([4, None, 0]), [4, 0]),
        (pa.chunked_array([[4], [None, 0]]), [4, 0]),
        (pd.DataFrame({"id": [2, 1]}, index=[5, 3]), [2, 1]),
        (pl.DataFrame({"id": [2, 1]}), [2, 1]),
        (pa.table({"id": [2, 1]}), [2, 1]),
        ({"id": 2}, [2]),
        ([{"id": 2}, {"id": 1}], [2, 1]),
    ],
)
def test_keys_come_in_many_forms(numbered, keys, expected):
    got = numbered.get(keys, columns=["v"])
    assert got.to_pydict() == {"v": [f"v{id}" for id in expected]}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("x", "'x' is no value of the key column \"id\", which is bigint"),
        ([1, True], "True is no value"),
        (1.5, "does not fit bigint"),
        (2**63, "does not fit bigint"),
        (float(2**53), "may have been rounded"),
        (date(2024, 1, 1), "cannot mix bigint and date"),
        (object(), "cannot use a object"),
        ((1, 2), "a tuple is one key"),
        ([1, (2,)], "a tuple is one key"),
        ({"v": ["a"]}, r"all the table's key columns \(id\)"),
        ({"id": [1], "v": ["a"]}, '"v", which is neither'),
        ({"id": [1], RECORD_KEY: ["1", "2"]}, "differ in length"),
        ([{"id": 1}, {"di": 2}], "the same columns"),
        ({RECORD_KEY: {"1": 1}}, "cannot use a dict"),
        ({RECORD_KEY: 1}, "which is string"),
    ],
)
def test_keys_that_cannot_be_the_tables_are_refused(numbered, keys, message):
    with pytest.raises(InvalidRequestError, match=message):
        numbered.get(keys)


@pytest.mark.parametrize(
    ("value", "written"),
    [
        (date(2026, 3, 15), ["2026-03-15", datetime(2026, 3, 15)]),
        (Decimal("2.50"), ["2.50", "2.5", 2.5]),
        (datetime(2026, 3, 15, 1, tzinfo=UTC), ["2026-03-15 01:00", "2026-03-15T02:00:00+01:00"]),
        (datetime(2026, 3, 15, tzinfo=UTC), [np.datetime64("2026-03-15", "ns")]),
        (True, []),
    ],
)
def test_a_key_is_found_however_it_is_written(tmp_path, value, written):
    data = pa.table({"id": [value], "ts": [1]})
    table = create(tmp_path, data.schema)
    table.append(data)
    for keys in (value, *written, data["id"], data["id"].to_numpy(), data["id"].to_pandas()):
        assert table.get(keys)["id"].to_pylist() == [value], keys


def test_a_composite_key_matches_whole_and_not_column_by_column(tmp_path):
    table = create(tmp_path, key=["v", "id"])
    table.append(rows(*[(id, 10 * id + n, v) for id in (1, 2) for n, v in enumerate("ab")]))
    for _ in range(3):
        assert table.get([("b", 2), ("a", 1), ("a", None)])["ts"].to_pylist() == [21, 10]
        assert table.get(("b", 1))["ts"].to_pylist() == [11]
        assert table.get([]).num_rows == 0
    with pytest.raises(InvalidRequestError, match=r"key columns \(v, id\)"):
        table.get(["b", 1])


def test_a_table_with_no_key_says_so(tmp_path):
    with pytest.raises(InvalidRequestError, match="the table has no key"):
        create(tmp_path, key=()).get(1)


def test_rows_too_large_to_put_in_order_are_refused(tmp_path):
    with Runtime(memory_limit=16 << 20) as runtime:
        table = create(tmp_path, runtime=runtime)
        table.append(rows((1, 1, "x" * 10_000)))
        assert table.get([1] * 100).num_rows == 100
        with pytest.raises(TooLargeError, match="ask for fewer keys"):
            table.get([1] * 1000)


def test_other_rows_of_a_slice_that_is_merged_by_column_take_no_room(tmp_path):
    properties = {"hoodie.table.partial.update.mode": "IGNORE_DEFAULTS"}
    writer = create(tmp_path, properties=properties)
    writer.append(rows(*[(id, 1, "x" * 10_000) for id in range(600)]))
    writer.upsert(rows((7, 2, None)))
    with Runtime(memory_limit=16 << 20) as runtime:
        table = Table.open(tmp_path / "t", runtime=runtime)
        assert table.get([7, 8])["v"].to_pylist() == ["x" * 10_000] * 2


def test_large_rows_count_against_the_budget_until_they_are_sent(tmp_path):
    with Runtime(memory_limit=16 << 20) as runtime:
        table = create(tmp_path, runtime=runtime)
        table.append(rows(*[(id, 1, "x" * 10_000) for id in range(100)]))
        for keys in ([1] * 100, list(range(100))):
            batches = warmed(table, keys).scan(keys=keys).batches()
            assert next(batches).num_rows
            assert runtime.memory.reserved_bytes > 1_000_000
            batches.close()
            assert runtime.memory.reserved_bytes == 0


def test_a_limit_leaves_the_same_rows_whichever_slices_have_an_index(tmp_path):
    data = rows((1, 1, "v", "a"), (2, 1, "v", "b"), schema=PARTITIONED)
    table = create(tmp_path, PARTITIONED, partition_by="p")
    table.append(data)
    request = {"filter": "id IN (1, 2)", "limit": 1}
    request["part"] = table.scan(**request).split()[0]
    first = records(Table.open(tmp_path / "t").scan(**request))
    warmed(table, {"id": 2, "p": "b"})
    assert records(table.scan(**request)) == first


def test_a_part_comes_in_the_same_batches_whatever_is_cached(tmp_path):
    data = rows(*[(id, 1, "old", f"p{id % 3}") for id in range(30)], schema=PARTITIONED)
    writer = create(tmp_path, PARTITIONED, partition_by="p")
    writer.append(data)
    for id in (4, 7, 8):
        writer.upsert(rows((id, 2, "new", f"p{id % 3}"), schema=PARTITIONED))
    request = {"filter": "id IN (0, 1, 2, 4, 7, 8, 29)"}
    request["part"] = writer.scan(**request).split()[0]
    table = Table.open(tmp_path / "t")
    first = list(table.scan(**request).batches())
    assert sum(map(len, first)) == 7
    assert list(table.scan(**request).batches()) == first
    for keys in ({"id": 2, "p": "p2"}, {"id": 1, "p": "p1"}, list(range(30))):
        assert list(warmed(table, keys).scan(**request).batches()) == first


@pytest.mark.parametrize("group_rows", [1500, 30_000])
def test_a_part_of_a_large_file_comes_in_the_same_batches(tmp_path, monkeypatch, group_rows):
    monkeypatch.setattr(parquet_writer, "_LOCAL_GROUP_ROWS", group_rows)
    writer, ids = create(tmp_path), np.arange(40_000)
    data = pa.table({"id": ids, "ts": ids, "v": pa.array(ids).cast(pa.string())})
    writer.append(data)
    writer.upsert(data.take(ids[::13]))
    request = {"filter": [["id", "in", [*range(2000, 4000), *range(4000, 40_000, 999)]]]}
    request["part"] = writer.scan(**request).split()[0]
    with Runtime(memory_limit=16 << 20) as runtime:
        table = Table.open(tmp_path / "t", runtime=runtime)
        first = list(table.scan(**request).batches())
        assert sum(map(len, first)) == len(request["filter"][0][2])
        for warm_up in (table.scan().to_arrow, lambda: warmed(table, 2000)):
            warm_up()
            assert list(table.scan(**request).batches()) == first


def test_the_first_look_up_indexes_nothing_and_merges_only_slices_with_the_key(
    tmp_path, monkeypatch
):
    data = rows(*[(id, 1, "old", f"p{id % 3}") for id in range(9)], schema=PARTITIONED)
    writer = create(tmp_path, PARTITIONED, partition_by="p")
    writer.append(data)
    writer.upsert(data.set_column(2, "v", pa.repeat("new", 9)))
    merged, build_mask = [], key_search.build_mask
    monkeypatch.setattr(key_search, "build_mask", lambda *one: merged.append(1) or build_mask(*one))
    monkeypatch.delattr(key_index, "_index_segment")
    monkeypatch.delattr(KeyFilter, "_check_slice")
    assert Table.open(tmp_path / "t").get(4)["v"].to_pylist() == ["new"]
    assert merged == [1]


def test_a_files_record_keys_are_read_once_to_check_and_index_it(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_writer, "_LOCAL_GROUP_ROWS", 7000)
    ids = np.random.default_rng(0).permutation(50_000)
    create(tmp_path).append(pa.table({"id": ids, "ts": ids, "v": pa.repeat("v", len(ids))}))
    decoded, read_base_rows = [], SnapshotReader.read_base_rows

    def count_keys(reader, base, chunk, columns):
        for batch in read_base_rows(reader, base, chunk, columns):
            decoded.append(len(batch) * (RECORD_KEY in columns))
            yield batch

    monkeypatch.setattr(SnapshotReader, "read_base_rows", count_keys)
    with Runtime(memory_limit=16 << 20) as runtime:  # the file then has several runs
        table = warmed(Table.open(tmp_path / "t", runtime=runtime), 25_000)
        monkeypatch.delattr(key_search, "_search_key_columns")
        assert table.get(ids[-1])["ts"].to_pylist() == [ids[-1]]
    assert sum(decoded) == len(ids)


def test_a_look_up_whose_files_were_cleaned_after_planning_has_expired(tmp_path):
    writer = create(tmp_path)
    writer.append(rows((1, 1, "a")))
    writer.upsert(rows((1, 2, "b")))
    table = Table.open(tmp_path / "t")
    planned = table.scan(filter="id = 1"), table.scan(keys=1)
    writer.compact()
    writer.upsert(rows((1, 3, "c")))
    writer.clean(retain_commits=1)
    assert warmed(table, 1).get(1)["v"].to_pylist() == ["c"]
    for scan in planned:
        with pytest.raises(HistoryExpiredError):
            scan.to_arrow()


def test_one_key_alone_has_the_hash_that_it_has_among_others():
    keys = ["", *("é\0z" * 9)[:27], *("abcdefghijklmnopqrstuvwxyz"[:n] for n in range(27))]
    alone = [hash_strings(pa.array([key]))[0] for key in keys]
    assert alone == hash_strings(pa.array(keys)).tolist()


def test_a_row_that_was_looked_up_does_not_keep_its_whole_file_in_memory(tmp_path):
    table = create(tmp_path)
    table.append(rows(*[(id, 1, "v" * 100) for id in range(500)]))
    assert warmed(table).get(7).get_total_buffer_size() < 2000
