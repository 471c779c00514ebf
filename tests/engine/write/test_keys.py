"""One key means one row, however it is sent, and two keys never mean the same one."""

from datetime import UTC, datetime

import pyarrow as pa
import pytest

from hudi_flight_engine.errors import InvalidRequestError
from tests.support.tables import both_types, counts, create, read, rows, stages

pytestmark = both_types

PAIR = pa.schema({"a": pa.string(), "b": pa.string(), "ts": pa.int64()})
COLLISIONS = [(("x,b:y", "z"), ("x", "y,b:z")), (("x", ""), ("x", "__empty__"))]


def pairs(*keys, ts=1):
    return rows(*[(*key, ts) for key in keys], schema=PAIR)


def test_a_timestamp_key_is_the_same_in_every_unit(tmp_path, type):
    def row(ts, unit):
        moment = datetime(2024, 1, 2, 3, 4, 5, 678000, UTC)
        return pa.table(
            {"id": [1], "at": pa.array([moment], pa.timestamp(unit, "UTC")), "ts": [ts]}
        )

    table = create(tmp_path, row(0, "us").schema, type=type, key=["id", "at"])
    table.append(row(0, "us"))
    table.upsert(row(1, "ms"))
    table.upsert(row(2, "ns"))
    for stage in stages(table, tmp_path):
        assert read(stage, columns=["_hoodie_record_key", "ts"]) == [
            ("id:1,at:1704164645678000", 2)
        ]


@pytest.mark.parametrize(("one", "other"), COLLISIONS)
def test_keys_that_spell_the_same_string_are_refused(tmp_path, type, one, other):
    table = create(tmp_path, PAIR, type=type, key=["a", "b"])
    for write in (table.append, table.upsert, table.overwrite_table):
        with pytest.raises(InvalidRequestError, match="row 1 differs from another row"):
            write(pairs(one, other))
    table.upsert(pairs(one))
    for write in (table.append, table.upsert, table.delete):
        with pytest.raises(InvalidRequestError, match="row 1 differs from a stored row"):
            write(pairs(("plain", "key"), other))
    assert counts(table.upsert(pairs(one, ts=2))) == (0, 1, 0)

    table.delete(pairs(one, ts=2))
    assert counts(table.upsert(pairs(other))) == (1, 0, 0)
    assert read(table) == [(*other, 1)]


def test_composite_keys_are_deleted_by_their_string(tmp_path, type):
    table = create(tmp_path, PAIR, type=type, key=["a", "b"])
    table.upsert(pairs(("x", "y"), ("x,b:y", "z"), ("stays", "")))
    keys = [("a:x,b:y", ""), ("a:x,b:y,b:z", None), ("a:x,b:y", ""), ("unknown", "")]
    assert counts(table.delete_keys(keys)) == (0, 0, 2)
    assert read(table) == [("stays", "", 1)]


def test_half_of_many_three_column_keys_are_updated(tmp_path, type):
    def many(ids, ts):
        texts = pa.array(ids).cast(pa.string())
        return pa.table({"a": ids, "b": texts, "c": texts, "ts": pa.repeat(ts, len(ids))})

    table = create(tmp_path, many(range(1), 1).schema, type=type, key=["a", "b", "c"])
    table.append(many(range(200_000), 1))
    reader = table.scan(columns=["ts"]).batches()
    seen = [next(reader)]
    assert counts(table.upsert(many(range(0, 200_000, 2), 2))) == (0, 100_000, 0)
    assert pa.Table.from_batches([*seen, *reader])["ts"].to_numpy().sum() == 200_000
    assert table.scan(filter="ts = 2 - a % 2").to_arrow().num_rows == 200_000
    assert table.scan(columns=[]).to_arrow().num_rows == 200_000


def test_a_table_with_no_key_refuses_writes_by_key(tmp_path, type):
    table = create(tmp_path, type=type, key=())
    for write in (table.upsert, table.delete):
        with pytest.raises(InvalidRequestError, match="needs a table with a key"):
            write(rows((1, 1, "a")))
