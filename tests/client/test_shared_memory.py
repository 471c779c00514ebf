"""The program's memory and the server's stay apart, even where no wire lies between them."""

from contextlib import suppress
from dataclasses import replace

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import hudi_flight
from hudi_flight_engine import Scan
from tests.support.server import tuples

COUNT = 20_000


@pytest.fixture(scope="module")
def channel():
    return "embedded"


@pytest.fixture(scope="module")
def numbers(db):
    n = np.arange(COUNT)
    rows = {"n": n, "x": n / 2, "text": pa.array(n).cast(pa.string())}
    return db.create_table("numbers", rows, key="n")


@pytest.fixture
def cached(numbers, monkeypatch):
    """The one batch that every scan of `numbers` gives, as if the server had cached it."""
    rows = numbers.scan().to_arrow().sort_by("n").combine_chunks()
    (batch,) = rows.replace_schema_metadata().to_batches()
    monkeypatch.setattr(Scan, "batches", lambda _: (one for one in [batch]))
    return batch


def test_a_read_copies_nothing(numbers, cached):
    for batch in (*numbers.scan().to_arrow().to_batches(), *numbers.scan().to_batches()):
        assert batch["text"].buffers()[2].address == cached["text"].buffers()[2].address


def assign_in_pandas(scan, **options):
    frame = scan.to_pandas(**options)
    frame.loc[0, "n"] = -1
    frame["x"] *= 3


def assign_in_polars(scan):
    frame = scan.to_polars()
    frame[0, "n"] = -1
    frame["x"].scatter([1], -1.0)
    frame["n"].to_numpy()[2] = -1


def unlock_numpy(scan):
    values = scan.to_arrow()["n"].chunk(0).to_numpy()
    values.flags.writeable = True
    values[:] = -1


CHANGES = {
    "pandas": assign_in_pandas,
    "split_blocks": lambda scan: assign_in_pandas(scan, split_blocks=True),
    "self_destruct": lambda scan: assign_in_pandas(scan, split_blocks=True, self_destruct=True),
    "arrow_dtypes": lambda scan: assign_in_pandas(scan, types_mapper=pd.ArrowDtype),
    "polars": assign_in_polars,
    "numpy": lambda scan: np.asarray(scan.to_arrow()["n"]).fill(-1),
    "unlocked": unlock_numpy,
    "buffer": lambda scan: np.frombuffer(next(scan.to_batches())["n"].buffers()[1]).fill(-1),
    "duckdb": lambda scan: duckdb.from_arrow(scan.to_arrow()).fetchnumpy()["n"].fill(-1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changing_a_result_changes_no_later_read(numbers, cached, change):
    expected = cached.to_pydict()
    with suppress(ValueError):  # NumPy's word for a read-only array
        CHANGES[change](numbers.scan())
    assert numbers.scan().to_arrow().to_pydict() == expected


def test_a_few_rows_do_not_keep_a_large_batch_alive(numbers, cached, monkeypatch):
    by_batch_size = next(numbers.scan(batch_size=5).to_batches())
    monkeypatch.setattr(Scan, "batches", lambda _: (one for one in [cached.slice(0, 5)]))
    (by_limit,) = numbers.scan(limit=5).to_arrow().to_batches()
    for few in (by_batch_size, by_limit):
        assert few.to_pylist() == cached.slice(0, 5).to_pylist()
        assert few["n"].buffers()[1].address != cached["n"].buffers()[1].address


def test_an_array_may_be_refilled_after_a_write(db, name):
    ids, versions = np.arange(3), np.full(3, 5)
    rows = pa.table({"id": ids, "ts": versions})
    table = db.create_table(name, rows, key="id", ordering="ts")
    versions[:] = 6
    table.upsert(rows)
    with table.begin() as transaction:
        ids += 3
        transaction.stage("upsert", rows)
        ids[:], versions[:] = -1, 99
    assert table.upsert([{"id": 0, "ts": 7}]).num_updates == 1
    assert tuples(table.scan().to_arrow()) == [(0, 7), *((id, 6) for id in range(1, 6))]


def test_a_source_may_refill_its_arrays_for_each_batch(db, name):
    numbers, codes = np.zeros(1, np.int64), pa.array([0], pa.int8())

    def batches():
        for numbers[0] in range(20):
            coded = pa.DictionaryArray.from_arrays(codes, pa.array(numbers))
            yield pa.record_batch({"n": numbers, "coded": coded})

    rows = db.create_table(name, batches()).scan().to_arrow()
    assert tuples(rows) == [(n, n) for n in range(20)]


def test_sliced_misaligned_and_encoded_arrays_are_written_as_their_values(db, name):
    odd = pa.py_buffer(b"\0" + np.arange(12).tobytes()).slice(1)
    words = [None if n % 5 == 0 else f"more than twelve bytes: {n}" for n in range(12)]
    rows = pa.table(
        {
            "n": pa.Array.from_buffers(pa.int64(), 12, [None, odd]),
            "view": pa.array(words, pa.string_view()),
            "coded": pa.array(words).dictionary_encode(),
            "lists": [[n] * n for n in range(12)],
            "flag": [n % 3 == 0 for n in range(12)],
        }
    ).slice(3, 7)
    table = db.create_table(name, rows, key="n")
    assert table.upsert(rows).num_updates == 7
    assert table.scan().to_arrow().sort_by("n").to_pylist() == rows.to_pylist()


def test_text_that_is_not_utf8_is_refused(db, name):
    table = db.create_table(name, {"text": ["good"]})
    bad = pa.table({"text": pa.array([b"\xff"]).view(pa.string())})
    with pytest.raises(hudi_flight.InvalidRequestError, match="not valid Arrow data"):
        table.append(bad)
    stream = table.stream("w")
    stream.write(bad)
    with pytest.raises(hudi_flight.InvalidRequestError, match="not valid Arrow data"):
        stream.close()
    assert table.scan().to_arrow().num_rows == 1


def test_every_type_of_a_query_comes_as_over_the_wire(db, wire):
    sql = """
        SELECT 'b'::ENUM('a', 'b') AS a, MAP {'k': [1, NULL]} AS b, {'x': {'y': 1.5}} AS c,
            INTERVAL 3 DAY AS d, [1, 2]::INT[2] AS e, NULL AS g,
            1::HUGEINT AS h, TIMESTAMPTZ '2020-01-01 00:00:00+00' AS i, 'x'::BLOB AS j,
            '00000000-0000-0000-0000-000000000001'::UUID AS k, TIME '01:02:03' AS l
    """
    with hudi_flight.connect(wire.url) as remote:
        for text in (sql, f"{sql} WHERE false", "SHOW TABLES"):
            assert db.sql(text).read_all().equals(remote.sql(text).read_all(), check_metadata=True)


def test_nested_columns_come_as_over_the_wire(db, wire, name):
    tags = pa.array([[("k", [1, None])], None], pa.map_(pa.string(), pa.list_(pa.int32())))
    table = db.create_table(name, {"id": [1, 2], "tags": tags, "s": [{"a": [1.5]}, None]}, key="id")
    with hudi_flight.connect(wire.url) as remote:
        for options in ({"meta_fields": True}, {"limit": 1}, {"limit": 0}, {"filter": "id = 2"}):
            ours, theirs = (one.scan(**options).to_arrow() for one in (table, remote.table(name)))
            assert (ours, str(ours.schema)) == (theirs, str(theirs.schema))


def test_a_stream_takes_a_batch_over_the_limit_of_one_message(db, name, monkeypatch):
    """It is sent in slices, and each would count as the whole of its buffers."""
    server = db._transport._channel._manager
    monkeypatch.setattr(server, "settings", replace(server.settings, max_batch_size=4 << 20))
    rows = pa.table({"n": np.arange(6000), "text": ["x" * 1000] * 6000})
    table = db.create_table(name, rows.schema, key="n")
    with table.stream("writer") as stream:
        stream.write(rows)
    assert table.scan().to_arrow().sort_by("n")["n"].equals(rows["n"])
