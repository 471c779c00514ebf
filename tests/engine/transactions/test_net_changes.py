"""Random writes do the same in a transaction as they do one by one, before and after its commit."""

import random

import pytest

from hudi_flight_engine import Runtime
from hudi_flight_engine.errors import HudiError
from tests.engine.transactions.warehouses import Warehouse
from tests.support.tables import PARTITIONED, counts, read, rows

BUCKETS = {"hoodie.index.type": "BUCKET", "hoodie.bucket.index.num.buckets": "2"}
KINDS = {
    "plain": {},
    "version 6": {"table_version": 6},
    "copy-on-write": {"type": "cow"},
    "global keys": {"global_keys": True},
    "no key": {"key": (), "ordering": ()},
    "buckets": {"properties": BUCKETS},
    "partial updates": {"properties": {"hoodie.table.partial.update.mode": "IGNORE_DEFAULTS"}},
}


def random_write(rng, has_key):
    def some_rows():
        return rows(
            *(
                (rng.randrange(8), rng.randrange(4), rng.choice(["a", "b", None]), rng.choice("xy"))
                for _ in range(rng.randint(1, 5))
            ),
            schema=PARTITIONED,
        )

    condition = rng.choice([f"id = {rng.randrange(8)}", f"ts = {rng.randrange(4)}", "v = 'a'"])
    writes = [
        ("append", some_rows()),
        ("delete_where", condition),
        ("update", {"v": rng.choice(["'set'", "NULL"]), "ts": "ts - 1"}, condition),
        (rng.choice(["overwrite", "overwrite_table", "append"]), some_rows()),
        *[("upsert", some_rows()), ("upsert", some_rows()), ("delete", some_rows())] * has_key,
    ]
    return rng.choice(writes)


def outcome(table, write):
    try:
        return counts(getattr(table, write[0])(*write[1:]))
    except HudiError as error:
        return type(error)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", KINDS)
def test_random_writes(tmp_path, kind, seed):
    rng, has_key = random.Random(f"{kind} {seed}"), kind != "no key"
    with Runtime(workers=2) as runtime:
        warehouse = Warehouse(tmp_path, runtime)
        settings = {"schema": PARTITIONED, "partition_by": "p"} | KINDS[kind]
        table, twin = (warehouse.create(name, **settings) for name in ("t", "twin"))
        for _ in range(3):
            transaction = warehouse.begin()
            for _ in range(rng.randint(1, 4)):
                write = random_write(rng, has_key)
                assert outcome(transaction["t"], write) == outcome(twin, write), write
                assert read(transaction["t"]) == read(twin), write
                if rng.random() < 0.3:
                    (table.cluster if rng.random() < 0.5 and kind != "buckets" else table.compact)()
            if rng.random() < 0.5:
                other = rows((rng.randrange(100, 1 << 30), 9, "z", "x"), schema=PARTITIONED)
                for one in (table, twin):
                    one.append(other)
            transaction.commit()
            assert read(table) == read(twin)
            for one in (table, twin):  # or they would differ in the deletes that they remember
                one.compact()


def test_changes_that_do_not_fit_in_memory(tmp_path):
    with Runtime(workers=2, memory_limit=1 << 20) as runtime:
        warehouse = Warehouse(tmp_path, runtime)
        table = warehouse.create("t", rows(*((key, 1, "old") for key in range(6000))))
        transaction = warehouse.begin()
        transaction["t"].upsert(rows(*((key, 2, "new") for key in range(2000, 9000))))
        transaction["t"].delete_where("id % 2 = 1")
        table.upsert(rows((-1, 1, "other")))
        transaction.commit()
        expected = [(key, 1, "old") if key < 2000 else (key, 2, "new") for key in range(0, 9000, 2)]
        assert sorted(read(table)) == [(-1, 1, "other"), *expected]
