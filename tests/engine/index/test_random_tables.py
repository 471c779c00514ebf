"""With and without the indexes, a new server gives the same rows and makes the same changes."""

import random
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pyarrow as pa
import pytest

from hudi_flight_engine import Table
from tests.engine.index.scene import create
from tests.support.indexes import ALL_INDEXES
from tests.support.tables import counts, records
from tests.support.watching import ColdTable

SCHEMA = pa.schema(
    {
        "id": pa.int64(),
        "ts": pa.int64(),
        "p": pa.string(),
        "n": pa.int32(),
        "x": pa.float64(),
        "s": pa.string(),
        "d": pa.decimal128(20, 2),
        "at": pa.timestamp("us", "UTC"),
    }
)
VALUES = {
    "n": [-5, 0, 1, 7, 100],
    "x": [float("-inf"), -1.5, -0.0, 0.0, 2.5, float("nan")],
    "s": ["", "a", "b" * 5000, "é", "\uff5e", "😀"],
    "d": [Decimal(text) for text in ("-1.28", "0.00", "1.28", "327.68", "1" * 18)],
    "at": [
        datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=n) for n in (-1, 0, 999, 10**15)
    ],
}
KEYS = 14


def some_rows(chance):
    def row(key):
        values = {name: chance.choice([None, *choices]) for name, choices in VALUES.items()}
        return {"id": key, "ts": chance.randrange(4), "p": chance.choice("abcd")} | values

    return pa.Table.from_pylist(list(map(row, chance.sample(range(KEYS), 4))), SCHEMA)


def some_filter(chance):
    def term():
        name = chance.choice(list(VALUES))
        return [name, chance.choice(["=", "<", ">=", ">", "!="]), chance.choice(VALUES[name])]

    key = chance.randrange(KEYS)
    texts = [f"id = {key}", f"_hoodie_record_key = '{key}'", f"{chance.choice('nxsd')} IS NULL"]
    return chance.choice([[term()], [term()], [term(), term()], chance.choice(texts)])


def some_change(chance):
    rows, condition = some_rows(chance), some_filter(chance)
    changes = [
        (6, lambda table: table.upsert(rows)),
        (2, lambda table: table.delete(rows.select(["id", "ts"]))),
        (1, lambda table: table.delete_where(condition)),
        (1, lambda table: table.update({"n": "7"}, condition)),
        (1, lambda table: table.overwrite(rows)),
    ]
    weights, calls = zip(*changes, strict=True)
    return chance.choices(calls, weights)[0]


LAYOUTS = [("mor", 9), ("cow", 9), ("mor", 6), ("mor", 8), ("cow", 6)]
MORE_SEEDS = [pytest.param(seed, marks=pytest.mark.large) for seed in range(2, 10)]


@pytest.mark.parametrize("seed", [0, 1, *MORE_SEEDS])
def test_indexes_change_nothing(seed, tmp_path, eager):
    type, version = LAYOUTS[seed % len(LAYOUTS)]
    chance, path = random.Random(seed), tmp_path / "indexed"
    properties = ALL_INDEXES | {"hoodie.metadata.compact.max.delta.commits": "4"}
    if version == 6:  # whose statistics cannot hold decimals
        properties["hoodie.metadata.index.column.stats.column.list"] = "_hoodie_record_key,id,n,x,s"
    create(path, SCHEMA, properties, type=type, table_version=version)
    plain = create(tmp_path / "plain", SCHEMA, {}, type=type, table_version=version)
    times, spared = [], 0
    for step in range(8):
        change = some_change(chance)
        ours, theirs = change(Table.open(path)), change(plain)
        assert counts(ours) == counts(theirs)
        if ours.requested_time:
            times.append((ours.requested_time, theirs.requested_time))
        if step == 4:
            getattr(Table.open(path), "compact" if type == "mor" else "cluster")()

        for as_of, plain_as_of in [
            (None, None),
            (None, None),
            *chance.sample(times, len(times[:1])),
        ]:
            condition, table = some_filter(chance), ColdTable(path)
            found = records(table.scan(filter=condition, as_of=as_of))
            expected = records(plain.scan(filter=condition, as_of=plain_as_of))
            assert repr(found) == repr(expected), (step, condition, as_of)
            spared += len(table.groups_read()) < len(table.file_slices(as_of=as_of))
    assert spared > 5
