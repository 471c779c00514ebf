from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

import hudi_flight
from tests.support.server import trips, tuples


def test_every_form_has_the_same_rows(table):
    scan = table.scan(columns=["id", "fare"], filter="fare > 10")
    expected = [(2, 20.0), (3, 30.0)]
    assert tuples(scan.to_arrow()) == expected
    assert tuples(pa.Table.from_batches(scan.to_batches())) == expected
    assert sorted(scan.to_polars().rows()) == expected
    assert tuples(pa.table(scan)) == expected
    assert sorted(scan.to_pandas().itertuples(index=False, name=None)) == expected


def test_a_scan_keeps_the_snapshot_of_its_first_use(table):
    scan = table.scan()
    checkpoint = scan.checkpoint
    table.upsert(trips((4, "sf", 1, 40.0)))
    assert scan.to_arrow().num_rows == 3
    since = table.scan(query="incremental", start=checkpoint)
    assert tuples(since.to_arrow()) == [(4, "sf", 1, 40.0)]
    assert table.scan(query="incremental", start=since.checkpoint).to_arrow().num_rows == 0


def test_a_commit_may_stand_for_its_time(table):
    written = table.upsert(trips((4, "sf", 1, 40.0)))
    table.delete("true")
    assert table.scan(as_of=table.history()[1]).to_arrow().num_rows == 3
    assert table.restore(written).num_inserts == 4
    with pytest.raises(hudi_flight.InvalidRequestError, match="no completed commit"):
        table.restore(table.delete("false"))
    deleted = table.history()[3]
    assert table.changes(written, deleted).to_arrow()["_change"].to_pylist() == ["delete"] * 4


def test_times_may_be_python_values(table):
    (load,) = table.history(limit=1)
    moment = datetime.strptime(load.requested_time, "%Y%m%d%H%M%S%f")
    abroad = moment.replace(tzinfo=UTC).astimezone(timezone(timedelta(hours=-7)))
    for at in (moment, abroad):
        assert table.scan(as_of=at).to_arrow().num_rows == 3
        assert table.scan(as_of=at - timedelta(milliseconds=1)).to_arrow().num_rows == 0
    assert table.scan(as_of=moment.date() - timedelta(days=1)).to_arrow().num_rows == 0


@pytest.mark.parametrize(
    "term",
    [
        ("id", "in", np.array([2, 7])),
        ("id", "=", np.int64(2)),
        ("day", ">", date(2026, 1, 1)),
        ("at", ">", datetime(2026, 1, 1, tzinfo=UTC)),
        ("price", "=", Decimal("2.10")),
    ],
)
def test_filter_terms_may_hold_python_values(db, name, term):
    rows = [
        {
            "id": id,
            "day": date(2026, 1, id),
            "at": datetime(2026, 1, id, tzinfo=UTC),
            "price": Decimal(f"{id}.10"),
        }
        for id in (1, 2)
    ]
    scan = db.create_table(name, rows).scan(columns="id", filter=[term])
    assert tuples(scan.to_arrow()) == [(2,)]


def test_a_read_can_be_abandoned(db, name):
    table = db.create_table(name, {"n": np.arange(200_000)})
    batches = table.scan(batch_size=10).to_batches()
    assert next(batches).num_rows == 10
    batches.close()
    assert table.scan(limit=5, compression="zstd").to_arrow().num_rows == 5


@pytest.mark.parametrize(("filter", "count"), [(None, 3), ("fare > 10", 2), ("id = 1", 1)])
def test_a_read_of_no_columns_counts_its_rows(table, filter, count):
    assert table.scan(columns=[], filter=filter).to_arrow().num_rows == count
    assert sum(map(len, table.scan(columns=[], filter=filter).to_batches())) == count


@pytest.mark.parametrize("value", ["union_value(n := id)", "[{'u': union_value(n := id)}]"])
def test_an_empty_sql_result_may_have_a_union_column(db, table, value):
    text = f"SELECT {value} AS v FROM {table.name} WHERE id > "
    some, none = (db.sql(text + least).read_all() for least in "09")
    assert (some.num_rows, none.num_rows, none.schema) == (3, 0, some.schema)
