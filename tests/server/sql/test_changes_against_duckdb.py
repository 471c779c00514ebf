"""Random statements must leave the rows, and give the counts, that DuckDB's own tables do."""

import random

import duckdb
import pytest

COLUMNS = "id BIGINT, part VARCHAR, ts BIGINT, n BIGINT, x DOUBLE"
VALUES = {
    "part": ["'a'", "'b'", "'c/d'"],
    "ts": ["0", "1", "2", "3"],
    "n": ["NULL", "-1", "0", "2", "7"],
    "x": ["NULL", "'nan'::DOUBLE", "'inf'::DOUBLE", "-1.5::DOUBLE", "0::DOUBLE", "2.5::DOUBLE"],
}
LAYOUTS = {
    "mor": "PRIMARY KEY (id) PARTITIONED BY (part) WITH (ordering = ts)",
    "cow": "PRIMARY KEY (id) PARTITIONED BY (part) WITH (ordering = ts, type = cow)",
    "global": "PRIMARY KEY (id) PARTITIONED BY (part) WITH (ordering = ts, global_keys = true)",
    "keyless": "PARTITIONED BY (part)",
    "version 6": "PRIMARY KEY (id) WITH (ordering = ts, table_version = 6)",
}


class Statements:
    """An id is never in the table twice, where the two would differ by design."""

    def __init__(self, seed, table):
        self.random, self.table, self.next_id = random.Random(seed), table, 0

    def any(self):
        return self.random.choice(
            [self.insert, self.update, self.update, self.delete, self.merge]
        )()

    def insert(self, count=4):
        self.next_id += count
        return f"INSERT INTO {self.table} {self.rows(range(self.next_id - count, self.next_id))}"

    def update(self):
        return f"UPDATE {self.table} t SET {self.assignments()} WHERE {self.filter()}"

    def delete(self):
        return f"DELETE FROM {self.table} t WHERE {self.filter()} AND {self.filter()}"

    def merge(self):
        self.next_id += 2
        rows = self.rows(self.random.sample(range(self.next_id), 6))
        return (
            f"MERGE INTO {self.table} t USING ({rows}) s(id, part, ts, n, x) ON t.id = s.id "
            f"WHEN MATCHED AND {self.filter()} THEN DELETE "
            f"WHEN MATCHED AND {self.test('s')} THEN UPDATE SET {self.assignments()} "
            "WHEN MATCHED THEN UPDATE SET * "
            f"WHEN NOT MATCHED AND ({self.test('s')} OR s.id % 2 = 0) THEN INSERT * "
            f"WHEN NOT MATCHED BY SOURCE AND {self.test('t')} THEN UPDATE SET n = t.n + 1"
        )

    def rows(self, ids):
        rows = (", ".join([str(id), *map(self.random.choice, VALUES.values())]) for id in ids)
        return "VALUES " + ", ".join(f"({row})" for row in rows)

    def assignments(self):
        sums = {"n": ["t.n + t.ts", "coalesce(t.n, 0) - 1"], "x": ["t.x * 2", "t.x - t.n"]}
        names = self.random.sample(list(VALUES), 2)
        return ", ".join(f"{n} = {self.random.choice(VALUES[n] + sums.get(n, []))}" for n in names)

    def filter(self):
        shape = self.random.choice(["{}", "({} AND {})", "({} OR {})", "NOT ({} OR {})"])
        return shape.format(self.test("t"), self.test("t"))

    def test(self, alias):
        pick = self.random.choice
        name = pick(list(VALUES))
        column, value = f"{alias}.{name}", pick(VALUES[name])
        return pick(
            [
                f"{column} {pick(['=', '<>', '<', '>='])} {value}",
                f"{column} {pick(['<=', '>'])} {value}",
                f"{column} {pick(['IN', 'NOT IN'])} ({value}, {pick(VALUES[name])})",
                f"{column} IS {pick(['', 'NOT'])} NULL",
                f"{column} = (SELECT max({name}) FROM {self.table})",
                f"{alias}.id % 3 = {pick('012')}",
            ]
        )


def compare(sql, name, layout, seed, count):
    statements, judge = Statements(seed, name), duckdb.connect()
    sql.update(f"CREATE TABLE {name} ({COLUMNS}) {LAYOUTS[layout]}")
    judge.execute(f"CREATE TABLE {name} ({COLUMNS})")
    for step in range(count):
        text = statements.any() if step else statements.insert(20)
        assert sql.update(text) == judge.execute(text).fetchone()[0], text
        if step % 7 == 6 and layout != "cow":
            sql.update(f"CALL compact('{name}')")
        where = statements.filter() if step % 3 == 1 else "true"
        query = f"FROM {name} t WHERE {where} ORDER BY id"
        # As text, since NaN does not equal itself.
        assert repr(sql.rows(query)) == repr(judge.execute(query).fetchall()), (text, query)


@pytest.mark.parametrize("layout", ["mor", "cow"])
@pytest.mark.sql
def test_a_few_statements(sql, name, layout):
    compare(sql, name, layout, seed=1, count=5)


@pytest.mark.sql
@pytest.mark.parametrize("layout", LAYOUTS)
def test_many_statements(sql, name, layout):
    compare(sql, name, layout, seed=layout, count=20)
