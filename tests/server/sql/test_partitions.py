"""Whatever works on whole partitions changes exactly the rows that a row-by-row model does."""

import datetime as dt
import random
from decimal import Decimal

import pyarrow as pa
import pytest

import hudi_flight
from hudi_flight_engine import Table
from hudi_flight_engine.write import definition
from hudi_flight_server.sql.syntax import to_literal

MOMENT = dt.datetime(2026, 3, 15, tzinfo=dt.UTC)
VALUES = [
    pa.array([None, "", "__HIVE_DEFAULT_PARTITION__", "default", "null", " "]),
    pa.array(["a", "a/b", "b", "b/c", "c", "a/b/c", "a%2Fb", "ab"]),
    pa.array(["a", "A", "a ", " a", "a*", "*", "a%", "%", "a_", "a'", "a\\"]),
    pa.array(["a", "p=a", "q=a", "a=", "=", "a/q=a", "%3D", "é", "e\u0301", "日本", "a+b", "a b"]),
    pa.array(["2026/03/15", "2026-03-15", "2026/03", "1", "01", "1.0", None]),
    pa.array([None, 0, 1, 10, -1]),
    pa.array([None, True, False]),
    pa.array([None, dt.date(2026, 3, 15), dt.date(2026, 3, 1), dt.date.min, dt.date.max]),
    pa.array([None, *(MOMENT + dt.timedelta(microseconds=n) for n in (0, 1, 1000, 10**9))]),
    pa.array([None, *map(Decimal, ["0", "1", "1.5", "1.05", "10", "-1"])], pa.decimal128(9, 2)),
]
STEPS = ["static", "static", "dynamic", "put", "delete", "filter", "compact", "whole"]


def unnested(pool):
    """Without the values whose folder would hold another's, which a table refuses."""
    texts = list(map(str, pool.to_pylist()))
    return pool.filter([not any(one.startswith(f"{text}/") for one in texts) for text in texts])


class Run:
    """A table, the rows that it should hold, and random changes to both."""

    def __init__(self, seed, db, warehouse, name):
        self.random = choose = random.Random(seed)
        self.db, self.name, self.next_id = db, name, 0
        pools = [VALUES[seed % len(VALUES)], *choose.sample(VALUES, choose.randrange(2))]
        is_encoded, is_hive_style = divmod(seed // len(VALUES) % 4, 2)
        if not is_encoded:
            is_shared = seed % len(VALUES) == 1  # two pairs of values then have the path a/b/c
            pools = (
                [pa.array(["a", "a/b"]), pa.array(["b/c", "c"])]
                if is_shared
                else list(map(unnested, pools))
            )
        self.pools = dict(zip("pq", pools, strict=False))
        types = {column: pool.type for column, pool in self.pools.items()}
        self.schema = pa.schema({"id": pa.int64(), "step": pa.int64(), **types})
        self.keys = choose.choice(["none", "partition", "table"])
        self.library = Table.create(
            warehouse / name,
            self.schema,
            type=choose.choice(["mor", "cow"]),
            key=() if self.keys == "none" else "id",
            global_keys=self.keys == "table",
            partition_by=list(self.pools),
            table_version=choose.choice([6, 8, 9]),
            properties={
                "hoodie.datasource.write.hive_style_partitioning": str(bool(is_hive_style)).lower(),
                "hoodie.datasource.write.partitionpath.urlencode": str(bool(is_encoded)).lower(),
            },
        )
        self.table, self.rows = db.table(name), []
        self.add(self.table.append, self.new_rows(30))

    def new_rows(self, count, **fixed):
        first, self.next_id = self.next_id, self.next_id + count
        return [
            {"id": id, "step": first, **self.values(self.pools), **fixed}
            for id in range(first, self.next_id)
        ]

    def values(self, columns):
        return {name: self.random.choice(self.pools[name]).as_py() for name in columns}

    def named(self):
        """Values for some of the partition columns; mostly those of a stored row."""
        columns = self.random.sample(list(self.pools), self.random.randint(1, len(self.pools)))
        if self.rows and self.random.random() < 0.8:
            row = self.random.choice(self.rows)
            return {name: row[name] for name in columns}
        return self.values(columns)

    def spelled(self, column, value):
        if isinstance(value, dt.date):
            return f"'{value.isoformat()}'"
        if isinstance(value, str | None):
            return to_literal(pa.scalar(value, pa.string())).sql("duckdb")
        return str(value)

    def condition(self, named):
        return " AND ".join(
            f"{name} IS NULL" if value is None else f"{name} = {self.spelled(name, value)}"
            for name, value in named.items()
        )

    def query(self, rows, columns):
        cells = [", ".join(self.spelled(name, row[name]) for name in columns) for row in rows]
        nothing = f"SELECT {', '.join(['NULL'] * len(columns))} WHERE false"
        return f"VALUES ({'), ('.join(cells)})" if rows else nothing

    def remove(self, named):
        self.rows = [row for row in self.rows if not named.items() <= row.items()]

    def add(self, write, rows):
        write(pa.Table.from_pylist(rows, self.schema))
        self.rows += rows

    def static(self):
        named = self.named()
        rows = self.new_rows(self.random.choice([0, 0, 2]), **named)
        if rows and self.rows and self.keys == "table":  # this key leaves its partition
            rows[0]["id"] = self.rows.pop(self.random.randrange(len(self.rows)))["id"]
        clause = ", ".join(f"{name} = {self.spelled(name, one)}" for name, one in named.items())
        query = self.query(rows, [name for name in self.schema.names if name not in named])
        self.db.sql(f"INSERT OVERWRITE {self.name} PARTITION ({clause}) {query}")
        self.remove(named)
        self.rows += rows

    def dynamic(self):
        self.overwrite(
            lambda rows: self.db.sql(
                f"INSERT OVERWRITE {self.name} {self.query(rows.to_pylist(), self.schema.names)}"
            )
        )

    def put(self):
        self.overwrite(self.random.choice([self.table.overwrite, self.library.overwrite]))

    def overwrite(self, write):
        rows = self.new_rows(self.random.randrange(4))
        for row in rows:
            self.remove({name: row[name] for name in self.pools})
        self.add(write, rows)

    def delete(self):
        self.db.sql(f"DELETE FROM {self.name} WHERE {self.condition(named := self.named())}")
        self.remove(named)

    def filter(self):
        self.table.delete(self.condition(named := self.named()))
        self.remove(named)

    def compact(self):
        self.library.compact()

    def whole(self):
        if self.random.random() < 0.5:
            self.db.sql(f"TRUNCATE TABLE {self.name}")
            assert not self.table.scan().to_arrow().num_rows
        self.rows = []
        self.add(self.table.overwrite_table, self.new_rows(20))

    def check(self, step):
        assert self.table.scan().to_arrow().sort_by("id").to_pylist() == sorted(
            self.rows, key=lambda row: row["id"]
        ), step
        condition = self.condition(named := self.named())
        expected = sorted(row["id"] for row in self.rows if named.items() <= row.items())
        by_sql = self.db.sql(f"FROM {self.name} WHERE {condition}").read_all()
        for found in (by_sql, self.table.scan(filter=condition).to_arrow()):
            assert sorted(found["id"].to_pylist()) == expected, condition


@pytest.mark.parametrize("seed", range(4 * len(VALUES)))
def test_exactly_the_rows_named_are_removed(wire, warehouse, name, seed, monkeypatch):
    # Only other engines make a table that is partitioned by a timestamp.
    monkeypatch.setattr(definition, "check_key_columns", lambda *_: None)
    with hudi_flight.connect(wire.url) as db:
        run = Run(seed, db, warehouse, name)
        for step in run.random.sample(STEPS, len(STEPS)):
            getattr(run, step)()
            run.check(step)
        assert run.library.verify().ok


@pytest.fixture
def days(sql, name):
    sql.update(f"CREATE TABLE {name} (n INT, day STRING, hour INT) PARTITIONED BY (day, hour)")
    sql.update(f"INSERT INTO {name} VALUES (1, 'a', 1), (2, 'a', 2), (3, 'b', 1)")
    return name


@pytest.mark.parametrize(
    ("rest", "left"),
    [
        ("PARTITION (day = 'a', hour = 1) SELECT 9 WHERE false", [2, 3]),
        ("PARTITION (day = 'a') SELECT 9, 1 WHERE false", [3]),
        ("PARTITION (day = 'a') SELECT 9, 1", [3, 9]),
        ("PARTITION (hour = '1') SELECT 9, 'c'", [2, 9]),
        ("PARTITION (day = 'a', hour) SELECT 9, 1", [2, 3, 9]),
        ("PARTITION (day = 'c', hour = 1) SELECT 9 WHERE false", [1, 2, 3]),
        ("SELECT 9, 'a', 1 WHERE false", [1, 2, 3]),
    ],
)
def test_an_overwrite_empties_the_partitions_that_it_names(sql, days, rest, left):
    sql.update(f"INSERT OVERWRITE {days} {rest}")
    assert sorted(sql.table(f"FROM {days}")["n"].to_pylist()) == left


@pytest.mark.parametrize(
    "text",
    [
        "TRUNCATE TABLE {} PARTITION (day = 'a')",
        "DELETE FROM {} PARTITION (day = 'a')",
        "UPDATE {} PARTITION (day = 'a') SET n = 0",
        "ALTER TABLE {} DROP PARTITION (day > 'a')",
        "INSERT OVERWRITE {} PARTITION (day > 'a') SELECT 9, 'b', 1",
        "INSERT OVERWRITE {} PARTITION (day = 'a', day = 'b') SELECT 9, 1",
    ],
)
def test_a_partition_clause_is_never_passed_over(sql, days, text):
    with pytest.raises(Exception, match=r"\[(unsupported|invalid_request)\]"):
        sql.update(text.format(days))
    assert sql.rows(f"SELECT sum(n) FROM {days}") == [(6,)]
