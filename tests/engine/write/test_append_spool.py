"""An append that was prepared while its rows arrived does what any other append would."""

from random import Random

import pyarrow as pa
import pytest

from hudi_flight_engine import Runtime, Table
from hudi_flight_engine.errors import InvalidRequestError, SchemaMismatchError, StorageError
from hudi_flight_engine.runtime.spill import SpillFile
from hudi_flight_engine.write import append_spool, upsert
from hudi_flight_engine.write.append_spool import AppendSpool
from tests.support.tables import PARTITIONED, counts, create, marked, read, records, rows

STEP_BYTES = 2000
ENCODINGS = [pa.string(), pa.large_string(), pa.string_view(), pa.dictionary(pa.int32(), "string")]


@pytest.fixture
def runtime():
    with Runtime(memory_limit=16 * STEP_BYTES) as small:
        yield small
        assert small.memory.reserved_bytes == 0


@pytest.fixture
def table(tmp_path, runtime):
    return create(tmp_path, PARTITIONED, partition_by="p", runtime=runtime)


@pytest.fixture
def never_planned_again(monkeypatch):
    monkeypatch.delattr(upsert, "batches_in_steps")


def numbered(count):
    return rows(*[(id, 1, f"v{id}", f"p{id % 3}") for id in range(count)], schema=PARTITIONED)


def spooled(table, data, batch_rows=37, kind="append", **options):
    spool = getattr(table, f"{kind}_spool")(data.schema, **options)
    for batch in data.to_batches(batch_rows):
        spool.add(pa.Table.from_batches([batch]))
    spool.finish()
    return spool


@pytest.mark.parametrize("seed", range(8))
def test_it_stores_what_a_plain_append_does(tmp_path, runtime, monkeypatch, seed):
    random = Random(seed)
    settings = {
        "key": random.choice([(), "id", ["id", "v"]]),
        "partition_by": random.choice([(), "p", ["p", "ts"]]),
        "properties": {"hoodie.parquet.max.file.size": random.choice(["3000", "1000000"])},
    }
    values = [
        (random.randrange(300), random.randrange(2), f"v{n}", random.choice(["a", "b", "", None]))
        for n in range(random.randrange(1, 400))
    ]
    data = rows(*sorted(values, key=repr) if seed % 3 else values, schema=PARTITIONED)
    types = {"p": ENCODINGS[seed % 4], "v": random.choice(ENCODINGS), "id": "int32", "ts": "int64"}
    data = data.select(list(types)).cast(pa.schema(types))
    plain, prepared = (
        create(tmp_path / name, PARTITIONED, runtime=runtime, **settings) for name in "ab"
    )
    plain.append(data)
    with spooled(prepared, data, random.randrange(1, 200)) as spool, monkeypatch.context() as patch:
        patch.delattr(upsert, "batches_in_steps")
        assert pa.concat_tables(spool.tables()).to_pylist() == data.to_pylist()
        assert counts(prepared.append(spool, request_id="once")) == (len(data), 0, 0)

    columns = [*types, "_hoodie_partition_path", *["_hoodie_record_key"] * bool(settings["key"])]
    found, expected = (one.scan(meta_fields=True).to_arrow() for one in (prepared, plain))
    assert records(found.select(columns)) == records(expected.select(columns))
    assert len(found["_hoodie_commit_seqno"].unique()) == len(data)
    assert prepared.append(data, request_id="once").duplicate
    with pytest.raises(InvalidRequestError, match="different request"):
        prepared.append(pa.concat_tables([data, data]), request_id="once")


def test_rows_are_spilled_once(table, monkeypatch, never_planned_again):
    spilled, put = [], SpillFile.put

    def counting_put(file, data):
        spilled.extend(data["id"].to_pylist() if "id" in data.column_names else [])
        return put(file, data)

    monkeypatch.setattr(SpillFile, "put", counting_put)
    with spooled(table, numbered(1000)) as spool:
        table.append(spool)
    assert len(set(spilled)) == len(spilled) > 900
    assert len(read(table)) == 1000


def test_only_rows_past_one_step_need_a_temporary_directory(tmp_path, table, monkeypatch):
    monkeypatch.setattr(append_spool, "_MAX_HELD_BYTES", 0)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    with spooled(table, numbered(40)) as spool:
        table.append(spool)
    with table.append_spool(PARTITIONED) as spool, pytest.raises(StorageError, match="temporary"):
        spool.add(numbered(1000))
    assert len(read(table)) == 40


@pytest.mark.parametrize("num_before", [0, 300])
def test_rows_are_taken_while_reads_hold_the_memory(table, runtime, num_before):
    data, memory = numbered(600), runtime.memory
    with spooled(table, data[:num_before]) as spool:
        with (
            memory.reserve(memory.limit // 2),
            memory.reserve(memory.limit - memory.reserved_bytes),
        ):
            spool.add(data[num_before:500])
        spool.add(data[500:])
        spool.finish()
        assert pa.concat_tables(spool.tables()).equals(data)
        assert counts(table.append(spool, request_id="once")) == (600, 0, 0)
    assert table.append(data, request_id="once").duplicate
    assert records(table.scan().to_arrow()) == records(data)


def test_a_column_that_no_table_can_store_is_refused_or_dropped(table):
    union = pa.UnionArray.from_sparse(pa.repeat(pa.scalar(0, pa.int8()), 300), [pa.repeat(1, 300)])
    data = numbered(300).append_column("union", union)
    with spooled(table, data) as spool, pytest.raises(SchemaMismatchError, match="union"):
        table.append(spool)
    with spooled(table, data, drop_unknown_columns=True) as spool:
        table.append(spool, drop_unknown_columns=True)
    assert records(table.scan().to_arrow()) == records(numbered(300))


def test_files_keep_to_their_size_limit(tmp_path, never_planned_again):
    table = create(tmp_path, properties={"hoodie.parquet.max.file.size": "200000"})
    noise = Random(0).randbytes(500_000).hex()
    data = rows(*[(id, 1, noise[id * 1000 :][:1000]) for id in range(1000)])
    with spooled(table, data, 1000) as spool:
        table.append(spool)
    sizes = [(tmp_path / "t" / one.base_file).stat().st_size for one in table.file_slices()]
    assert all(100_000 < size < 220_000 for size in sizes)


def test_errors_name_the_row_as_it_was_sent(table):
    good = numbered(500)
    bad_rows = {
        '"id" is null in row 500$': rows((None, 1, "v", "p0"), schema=PARTITIONED),
        '"ts" is null in row 500$': rows((1, None, "v", "p0"), schema=PARTITIONED),
        "at most 255 bytes": rows((1, 1, "v", "a" * 300), schema=PARTITIONED),
    }
    cases = {words: pa.concat_tables([good, bad, good]) for words, bad in bad_rows.items()}
    cases["row 321 is a delete marker"] = marked(good, *[n == 321 for n in range(500)])
    for words, data in cases.items():
        with spooled(table, data) as spool, pytest.raises(InvalidRequestError, match=words):
            table.append(spool)
    assert read(table) == []


def test_keys_are_compared_with_those_stored_meanwhile(tmp_path, runtime):
    schema = pa.schema({"a": pa.string(), "b": pa.string()})
    table = create(tmp_path, schema, key=["a", "b"], ordering=(), runtime=runtime)
    data = rows(*[(str(n), "b") for n in range(300)], ("x", "y,b:z"), schema=schema)
    with spooled(table, data) as spool:
        table.append(rows(("x,b:y", "z"), schema=schema))
        with pytest.raises(InvalidRequestError, match="differs from a stored row"):
            table.append(spool)


def test_other_writes_go_on_and_cost_no_second_preparation(table, never_planned_again):
    with spooled(table, numbered(300)) as spool:
        assert [one for one in table.timeline(pending=True) if not one.completion_time] == []
        table.upsert(rows((1000, 1, "v", "p0"), schema=PARTITIONED))
        table.append(spool)
    assert len(read(table)) == 301
    assert len(table.file_slices()) == 3  # the small file took new rows


def test_rows_meet_the_table_as_it_is_at_the_commit(table):
    data = numbered(300).append_column("late", pa.array(range(300)))
    with spooled(table, data, drop_unknown_columns=True) as spool:
        table.alter(add={"late": pa.int64()})
        table.append(spool, drop_unknown_columns=True)
        assert records(table.scan()) == records(data)
        table.alter(drop=["v"])
        with pytest.raises(SchemaMismatchError, match='"v"'):
            table.append(spool)


def test_rows_prepared_for_one_layout_fit_another(tmp_path, table, runtime):
    other = Table.create(tmp_path / "u", PARTITIONED, key="v", partition_by="ts", runtime=runtime)
    with spooled(table, numbered(300)) as spool:
        other.append(spool)
    assert other.partitions() == ["ts=1"]
    assert records(other.scan()) == records(numbered(300))


def test_new_columns_are_merged(table, never_planned_again):
    data = numbered(300).append_column("new", pa.array(range(300)))
    with spooled(table, data, schema_strategy="merge") as spool:
        table.append(spool, schema_strategy="merge")
    assert records(table.scan()) == records(data)


def test_a_closed_spool_gives_no_rows(table):
    spool = spooled(table, numbered(300))
    spool.close()
    with pytest.raises(ValueError, match="closed"):
        table.append(spool)
    assert read(table) == []


def test_columns_of_any_layout_are_stored_and_hashed_as_usual(tmp_path, runtime):
    numbers = pa.array(range(400))
    texts = pa.array([None if n % 7 == 0 else str(n % 5) for n in range(400)])
    codes = pa.array([n % 2 for n in range(400)], pa.int8())
    layouts = [
        pa.DictionaryArray.from_arrays(codes, pa.array(["a", "b"], pa.string_view())),
        pa.DictionaryArray.from_arrays(codes, pa.array([[1], [2, 3]])),
        pa.StructArray.from_arrays([texts.dictionary_encode()], ["inner"]),
        pa.StructArray.from_arrays([texts, numbers], ["a", "b"], mask=texts.is_null()),
        pa.array([[("k", n)] * (n % 3) for n in range(400)], pa.map_(pa.string(), pa.int64())),
        pa.array([n.to_bytes(16) for n in range(400)], pa.uuid()),
        texts.cast(pa.binary_view()),
        pa.array(range(0, 400_000, 1000), pa.timestamp("ns")),
    ]
    for number, values in enumerate(layouts):
        data = pa.table({"id": numbers, "p": codes, "v": values})
        layout = {"key": "id", "partition_by": "p"}
        plain = Table.create(tmp_path / f"a{number}", data.schema, **layout)
        prepared = Table.create(tmp_path / f"b{number}", data.schema, runtime=runtime, **layout)
        plain.append(data)
        with spooled(prepared, data, 150) as spool:
            prepared.append(spool, request_id="once")
        assert prepared.append(data, request_id="once").duplicate
        assert records(prepared.scan()) == records(plain.scan())


# An upsert into an empty table


@pytest.mark.parametrize("seed", range(12))
def test_a_first_upsert_stores_what_a_plain_one_does(tmp_path, runtime, monkeypatch, seed):
    random = Random(seed)
    settings = {"partition_by": "p", "global_keys": seed % 2 == 1, "runtime": runtime}
    values = [(id, 1, f"v{id}", random.choice("abc")) for id in range(random.randrange(100, 400))]
    id, _, _, partition = random.choice(values)
    extra = [(), [(id, random.randrange(3), "again", partition)], [(id, 1, "moved", "d")]][seed % 3]
    data = rows(*values, *extra, schema=PARTITIONED)
    plain, prepared = (create(tmp_path / name, PARTITIONED, **settings) for name in "ab")
    expected = plain.upsert(data)
    with spooled(prepared, data, kind="upsert") as spool, monkeypatch.context() as patch:
        if counts(expected)[0] == len(data):
            patch.delattr(upsert, "precombine")
        result = prepared.upsert(spool, request_id="once")

    assert (counts(result), result.warnings) == (counts(expected), expected.warnings)
    assert records(prepared.scan()) == records(plain.scan())
    assert prepared.timeline()[-1].operation == plain.timeline()[-1].operation
    assert prepared.upsert(data, request_id="once").duplicate


@pytest.mark.parametrize("moment", ["plan_upsert", "_may_repeat_key"])
def test_a_first_upsert_meets_the_rows_that_came_before_its_commit(
    tmp_path, table, monkeypatch, moment
):
    newer, step = rows((7, 2, "newer", "p1"), schema=PARTITIONED), getattr(AppendSpool, moment)

    def after_another_writer(*arguments):
        monkeypatch.undo()
        Table.open(tmp_path / "t").upsert(newer)
        return step(*arguments)

    with spooled(table, numbered(300), kind="upsert") as spool:
        monkeypatch.setattr(AppendSpool, moment, after_another_writer)
        assert counts(table.upsert(spool)) == (299, 0, 0)
    assert [row for row in read(table) if row[0] == 7] == [(7, 2, "newer", "p1")]


def test_a_spool_serves_any_write_that_it_was_not_prepared_for(table):
    twice = pa.concat_tables([numbered(300)] * 2)
    with spooled(table, numbered(300), kind="upsert") as spool:
        assert counts(table.delete(spool)) == (0, 0, 0)
    with spooled(table, twice) as spool:
        assert counts(table.upsert(spool)) == (300, 0, 0)


def test_a_first_upsert_may_have_more_keys_than_fit_in_memory(table):
    with spooled(table, numbered(1000), kind="upsert") as spool:
        assert counts(table.upsert(spool)) == (1000, 0, 0)
    assert records(table.scan()) == records(numbered(1000))
