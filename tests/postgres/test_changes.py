"""Every kind of change to rows arrives, and none of a transaction before the rest."""

import random

import psycopg
import pytest

from hudi_flight_tools.ingest.sources.postgres import stream
from tests.postgres.mirrors import LARGE
from tests.processes.control import wait_until

pytestmark = pytest.mark.postgres


def test_rows_are_copied_and_then_followed(mirrored):
    mirrored.sql("""
        CREATE SCHEMA sales;
        CREATE TABLE t (id int PRIMARY KEY, v text);
        CREATE TABLE sales.orders (a text, b int, v int, PRIMARY KEY (b, a));
        CREATE TABLE sales.other (id int);
        INSERT INTO t SELECT i, 'v' || i FROM generate_series(1, 10) i;
    """)
    tables = ("public.*", "sales.orders")
    mirrored.sync(tables=tables)
    mirrored.check("t", "sales.orders")
    assert mirrored.db.table_names() == [f"_postgres.{mirrored.slot}", "public.t", "sales.orders"]
    assert mirrored.db.table("sales.orders").describe().key == ("b", "a")

    mirrored.sql("INSERT INTO sales.orders VALUES ('x', 1, 1), ('', 1, 2), ('x', 2, NULL)")
    mirrored.sql("UPDATE t SET v = NULL WHERE id = 1; DELETE FROM t WHERE id = 2")
    mirrored.sql("UPDATE t SET id = 2 WHERE id = 3; UPDATE t SET id = 3 WHERE id = 4")
    mirrored.sql("UPDATE sales.orders SET a = 'y' WHERE v = 1")
    mirrored.sql("BEGIN; DELETE FROM t; ROLLBACK")
    mirrored.sync(tables=tables)
    mirrored.check("t", "sales.orders")

    mirrored.sql("INSERT INTO t VALUES (20, 'gone'); TRUNCATE t, sales.orders")
    mirrored.sql("INSERT INTO t VALUES (1, 'a'), (2, 'b'); DELETE FROM t WHERE id = 2")
    mirrored.sync(tables=tables)
    assert (mirrored.rows("t"), mirrored.rows("sales.orders")) == ([(1, "a")], [])


def test_a_transaction_that_began_before_a_copy_is_not_lost(mirrored):
    mirrored.sql("CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE later (id int PRIMARY KEY)")
    mirrored.sync(tables=("t",))
    with psycopg.connect(mirrored.uri) as slow:
        slow.execute("INSERT INTO later VALUES (1); INSERT INTO t VALUES (1)")
        with mirrored.following() as catch_up:
            copying = "SELECT count(*) FROM pg_replication_slots WHERE temporary"
            wait_until(lambda: mirrored.sql(copying) == [(1,)])
            slow.commit()
            catch_up("t", "later")
    assert mirrored.rows("later") == [(1,)]


@pytest.mark.parametrize("seed", range(2))
def test_random_changes_arrive(mirrored, monkeypatch, caplog, seed):
    """Large values, few keys and every replica identity. With odd seeds, windows spill."""
    if seed % 2:
        monkeypatch.setattr(stream, "WINDOW_BYTES", 60_000)
        monkeypatch.setattr(stream, "_RECEIVE_BYTES", 1)
        monkeypatch.setattr(stream, "_SPOOL_BUDGET", 1 << 20)
    columns = "id int NOT NULL, n int, a text, b text[]"
    mirrored.sql(f"""
        CREATE TABLE keyed ({columns}, PRIMARY KEY (id));
        CREATE TABLE whole ({columns}, PRIMARY KEY (id));
        CREATE TABLE indexed ({columns}, CONSTRAINT u UNIQUE (id));
        CREATE TABLE keyless ({columns});
        CREATE TABLE parted ({columns}, PRIMARY KEY (id)) PARTITION BY RANGE (id);
        CREATE TABLE low PARTITION OF parted FOR VALUES FROM (0) TO (4);
        CREATE TABLE high (b text[], a text, n int, id int NOT NULL);
        ALTER TABLE parted ATTACH PARTITION high DEFAULT;
        ALTER TABLE whole REPLICA IDENTITY FULL;
        ALTER TABLE keyless REPLICA IDENTITY FULL;
        ALTER TABLE indexed REPLICA IDENTITY USING INDEX u;
    """)
    rng, tables = random.Random(seed), ("keyed", "whole", "indexed", "keyless", "parted")

    def statement():
        table, key, other = rng.choice(tables), rng.randrange(8), rng.randrange(8)
        value = rng.choice([LARGE, LARGE, "NULL", "''"])
        row = f"{key}, 0, {value}, ARRAY[{value}]"
        is_free = f"NOT EXISTS (SELECT FROM {table} WHERE id = {other})"
        choices = {
            f"INSERT INTO {table} VALUES ({row}) ON CONFLICT DO NOTHING": 8,
            f"UPDATE {table} SET n = n + 1 WHERE id <= {key}": 6,
            f"UPDATE {table} SET a = {value} WHERE id = {key}": 3,
            f"UPDATE {table} SET id = {other} WHERE id = {key} AND {is_free}": 6,
            f"DELETE FROM {table} WHERE ctid = (SELECT min(ctid) FROM {table} WHERE id = {key})": 2,
            # Truncating a partitioned table means a new copy.
            "DELETE FROM parted" if table == "parted" else f"TRUNCATE {table}": 0.2,
        }
        return rng.choices(list(choices), list(choices.values()))[0]

    with psycopg.connect(mirrored.uri, autocommit=True) as source:
        for _ in range(4):
            for _ in range(6):
                source.execute("; ".join(statement() for _ in range(rng.randrange(1, 40))))
            mirrored.sync()
            mirrored.check(*tables)
    assert "again, since" not in caplog.text  # a new copy would hide a mistake


def test_a_large_key_that_an_update_leaves_out_is_kept(mirrored):
    mirrored.sql("CREATE TABLE t (id text PRIMARY KEY, n int)")
    mirrored.sql(f"INSERT INTO t VALUES (left({LARGE}, 2500), 0)")
    mirrored.sync()
    mirrored.sql("UPDATE t SET n = 1")
    mirrored.sync()
    mirrored.check("t")


def test_equal_rows_of_a_table_with_no_key_are_counted(mirrored):
    mirrored.sql("CREATE TABLE t (n int, f float8); ALTER TABLE t REPLICA IDENTITY FULL")
    mirrored.sql("INSERT INTO t SELECT 1, NULL FROM generate_series(1, 4)")
    mirrored.sync()
    mirrored.sql("DELETE FROM t WHERE ctid = '(0,1)'; UPDATE t SET f = 2 WHERE ctid = '(0,2)'")
    mirrored.sync()
    assert mirrored.rows("t") == [(1, 2.0), (1, None), (1, None)]


def test_a_transaction_that_spills_is_one_commit_in_every_table(mirrored, monkeypatch):
    monkeypatch.setattr(stream, "WINDOW_BYTES", 200_000)
    monkeypatch.setattr(stream, "_RECEIVE_BYTES", 50_000)
    monkeypatch.setattr(stream, "_SPOOL_BUDGET", 1 << 20)
    mirrored.sql(
        "CREATE TABLE a (id int PRIMARY KEY, v text); CREATE TABLE b (LIKE a INCLUDING ALL)"
    )
    mirrored.sync()
    before = len(mirrored.db.table("public.a").history())
    mirrored.sql("""
        INSERT INTO a SELECT i, md5(i::text) FROM generate_series(1, 10000) i;
        INSERT INTO b SELECT * FROM a;
        DELETE FROM a WHERE id % 3 = 0;
    """)
    mirrored.sync()
    mirrored.check("a", "b")
    a, b = (mirrored.db.table(name).history()[before:] for name in ("public.a", "public.b"))
    assert len(a) == len(b) == 1
    assert a[0].requested_time == b[0].requested_time


def test_tables_and_partitions_that_come_later_are_mirrored(mirrored, caplog):
    mirrored.sql("CREATE TABLE p (id int PRIMARY KEY, v text) PARTITION BY LIST (id)")
    with mirrored.following() as catch_up:
        catch_up("p")
        mirrored.sql("CREATE TABLE later AS SELECT 0 AS id")
        wait_until(lambda: "not mirrored yet: public.later has no replica identity" in caplog.text)
        mirrored.sql("UPDATE later SET id = 1; ALTER TABLE later ADD PRIMARY KEY (id)")
        mirrored.sql("CREATE TABLE p1 PARTITION OF p FOR VALUES IN (1); INSERT INTO p VALUES (1)")
        catch_up("later", "p")
        mirrored.sql(
            "CREATE TABLE p2 (LIKE p); ALTER TABLE p ATTACH PARTITION p2 FOR VALUES IN (2)"
        )
        mirrored.sql("INSERT INTO later VALUES (2)")
        catch_up("later")
        mirrored.sql("INSERT INTO p VALUES (2)")
        catch_up("p")
        assert "again, since" not in caplog.text

        for change in (
            """CREATE TABLE p3 (LIKE p); INSERT INTO p3 VALUES (3);
            ALTER TABLE p ATTACH PARTITION p3 FOR VALUES IN (3)""",
            "TRUNCATE p2",
            "DROP TABLE p1",
        ):
            mirrored.sql(change)
            catch_up("p")
    assert mirrored.rows("p") == [(3, None)]
    assert mirrored.db.list_trash() == []
