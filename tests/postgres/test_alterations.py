"""`ALTER TABLE` is followed in place, by a new copy, or not at all, but never wrongly."""

import pyarrow as pa
import pytest

from hudi_flight_tools.ingest.errors import IngestError

pytestmark = pytest.mark.postgres

IN_PLACE = [
    "CLUSTER t USING t_pkey",
    "ALTER TABLE t ADD plain text",
    "ALTER TABLE t ADD d text DEFAULT 'it''s', ADD e int[] DEFAULT '{1,2}', ADD z int DEFAULT 0",
    "ALTER TABLE t ALTER price TYPE numeric(20,2), ALTER v TYPE text",
    "ALTER TABLE t DROP plain",
    "ALTER TABLE t ADD at timestamptz DEFAULT now(); ALTER TABLE t ALTER at DROP DEFAULT",
    "ALTER TYPE mood ADD VALUE 'glad'",
]
BY_COPY = [
    "ALTER TABLE t ALTER n TYPE bigint",
    "ALTER TABLE t ALTER n TYPE bigint USING n * 2",
    "ALTER TABLE t ADD r float8 DEFAULT random()",
    "ALTER TABLE t DROP v; ALTER TABLE t ADD v text",
    "ALTER TABLE t RENAME v TO w",
    "ALTER TABLE t ADD x int; UPDATE t SET x = 1; ALTER TABLE t RENAME x TO y",
    "ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'",
    "ALTER TYPE pair ADD ATTRIBUTE c int",
    "CREATE TABLE u (LIKE t INCLUDING ALL); DROP TABLE t; ALTER TABLE u RENAME TO t",
]


@pytest.fixture
def table(mirrored):
    mirrored.sql("""
        CREATE TYPE mood AS ENUM ('sad');
        CREATE TYPE pair AS (a int, b int);
        CREATE TABLE t (id int PRIMARY KEY, n int, v varchar(9), price numeric(5,2), m mood,
            p pair);
        INSERT INTO t SELECT i, i, 'v', 1.5, 'sad', '(1,2)' FROM generate_series(1, 5) i;
    """)
    mirrored.sync()


def alter_between_writes(mirrored, alteration, number):
    mirrored.sql(f"""
        INSERT INTO t (id) VALUES ({100 + number}); UPDATE t SET n = n + 1 WHERE id = 1;
        {alteration};
        INSERT INTO t (id) VALUES ({200 + number}); UPDATE t SET n = n + 1 WHERE id = 2;
    """)


@pytest.mark.usefixtures("table")
@pytest.mark.parametrize("alterations", [IN_PLACE, BY_COPY], ids=["in place", "by copy"])
def test_alterations_are_followed_while_it_runs(mirrored, caplog, alterations):
    with mirrored.following() as catch_up:
        for number, alteration in enumerate(alterations):
            alter_between_writes(mirrored, alteration, number)
            catch_up("t")
    assert caplog.text.count("copying public.t again") == (alterations is BY_COPY) * len(BY_COPY)
    assert mirrored.db.list_trash() == []
    assert len(mirrored.db.table_names()) == 2


@pytest.mark.usefixtures("table")
@pytest.mark.parametrize(
    "alterations", [IN_PLACE[1:5], IN_PLACE + BY_COPY[:-1]], ids=["few", "all"]
)
def test_alterations_are_followed_after_a_pause(mirrored, alterations):
    for number, alteration in enumerate(alterations):
        alter_between_writes(mirrored, alteration, number)
    mirrored.sync()
    mirrored.check("t")


@pytest.mark.usefixtures("table")
def test_a_default_arrives_with_its_column_and_needs_no_write(mirrored):
    before = len(mirrored.db.table("public.t").history())
    mirrored.sql("ALTER TABLE t ADD d int DEFAULT 7")
    mirrored.sync()
    assert mirrored.read("t")["d"].to_pylist() == [7] * 5
    assert len(mirrored.db.table("public.t").history()) == before + 1


def test_a_partitioned_table_gets_a_default(mirrored, caplog):
    mirrored.sql("""
        CREATE TABLE p (id int PRIMARY KEY) PARTITION BY RANGE (id);
        CREATE TABLE rest PARTITION OF p DEFAULT;
        INSERT INTO p VALUES (1);
    """)
    mirrored.sync()
    mirrored.sql("INSERT INTO p VALUES (2); ALTER TABLE p ADD d int DEFAULT 7")
    mirrored.sync()
    assert mirrored.rows("p") == [(1, 7), (2, 7)]
    assert "again, since" not in caplog.text


@pytest.mark.usefixtures("table")
def test_a_wider_key_makes_a_new_table(mirrored):
    mirrored.sql("ALTER TABLE t ALTER id TYPE bigint; INSERT INTO t (id) VALUES (1e12)")
    mirrored.sync()
    mirrored.check("t")
    assert mirrored.read("t")["id"].type == pa.int64()
    assert len(mirrored.db.list_trash("public.t")) == 1


@pytest.mark.usefixtures("table")
@pytest.mark.parametrize(
    ("alteration", "words"),
    [
        ("ALTER TABLE t ALTER v TYPE int USING 1", "public.t.v has changed from string to int32"),
        (
            "ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (n)",
            "key of public.t has changed",
        ),
    ],
)
def test_other_changes_stop_until_the_table_is_copied_again(mirrored, alteration, words):
    before = mirrored.rows("t")
    mirrored.sql(f"{alteration}; UPDATE t SET price = 2")
    with pytest.raises(IngestError, match=f"{words}.*--copy-again 'public.t'"):
        mirrored.sync()
    assert mirrored.rows("t") == before
    mirrored.sync(copy_again=("public.t",))
    mirrored.sql("DELETE FROM t WHERE id = 1")
    mirrored.sync()
    mirrored.check("t")


@pytest.mark.usefixtures("table")
def test_a_table_that_was_left_out_for_a_while_misses_nothing(mirrored):
    mirrored.sql("CREATE TABLE other (id int PRIMARY KEY)")
    mirrored.sync(tables=("other",))
    mirrored.sql("DELETE FROM t WHERE id = 1")
    mirrored.sync()
    mirrored.check("t")

    mirrored.sql(f"""
        ALTER PUBLICATION {mirrored.slot} DROP TABLE t; DELETE FROM t WHERE id = 2;
        ALTER PUBLICATION {mirrored.slot} ADD TABLE t
    """)
    mirrored.db.drop_table("public.other")
    mirrored.sync()
    mirrored.check("t", "other")


PARTITIONED = """
    CREATE TABLE p (id int PRIMARY KEY, a text, b text) PARTITION BY RANGE (id);
    CREATE TABLE low PARTITION OF p FOR VALUES FROM (0) TO (10);
    INSERT INTO p VALUES (1);
"""


def test_what_a_partition_got_while_it_was_unlogged_arrives(mirrored):
    mirrored.sql(PARTITIONED)
    mirrored.sync()
    for steps in (
        "ALTER TABLE low SET UNLOGGED; INSERT INTO p VALUES (2); ALTER TABLE low SET LOGGED",
        "TRUNCATE p; ALTER TABLE low SET UNLOGGED; INSERT INTO p VALUES (3);"
        "ALTER TABLE low SET LOGGED",
        "CREATE UNLOGGED TABLE mid PARTITION OF p FOR VALUES FROM (10) TO (20);"
        "INSERT INTO p VALUES (10); ALTER TABLE mid SET LOGGED",
        "CREATE TABLE high PARTITION OF p DEFAULT; INSERT INTO p VALUES (20);"
        "ALTER TABLE high SET UNLOGGED; DELETE FROM high; ALTER TABLE high SET LOGGED",
        "TRUNCATE p",
    ):
        for step in steps.split(";"):
            mirrored.sql(step)
        mirrored.sync()
        mirrored.check("p")


@pytest.mark.usefixtures("table")
def test_a_key_that_was_gone_for_a_while_loses_no_rows(mirrored, caplog):
    mirrored.sql("REINDEX INDEX CONCURRENTLY t_pkey")
    mirrored.sync()
    assert "again, since" not in caplog.text
    mirrored.sql("""
        ALTER TABLE t REPLICA IDENTITY FULL, DROP CONSTRAINT t_pkey;
        UPDATE t SET id = id + 1;
        ALTER TABLE t ADD PRIMARY KEY (id);
    """)
    mirrored.sync()
    mirrored.check("t")


def test_changes_of_nested_types_are_followed(mirrored):
    mirrored.sql("""
        CREATE TYPE mood AS ENUM ('sad'); CREATE TYPE size AS ENUM ('s');
        CREATE TYPE sizes AS RANGE (subtype = size);
        CREATE TYPE core AS (moods mood[]); CREATE TYPE shell AS (core core);
        CREATE TABLE t (id int PRIMARY KEY, v shell, s sizes_multirange);
        INSERT INTO t VALUES (1, ROW(ROW('{sad}')), '{[s,s]}');
    """)
    mirrored.sync()
    for alteration in (
        "ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'",
        "ALTER TYPE size RENAME VALUE 's' TO 'small'",
        "ALTER TYPE core ADD ATTRIBUTE n int",
        "ALTER TYPE size RENAME VALUE 'small' TO 'x'; UPDATE t SET id = 2;"
        "ALTER TYPE size RENAME VALUE 'x' TO 'small'",
    ):
        mirrored.sql(alteration)
        mirrored.sync()
        mirrored.check("t")


@pytest.mark.parametrize("name", ["p", "t"])
def test_names_that_were_swapped_for_a_while_swap_no_values(mirrored, name):
    mirrored.sql(f"{PARTITIONED} CREATE TABLE t (LIKE p INCLUDING ALL)")
    mirrored.sync(tables=(name,))
    swap = "RENAME a TO x; RENAME b TO a; RENAME x TO b"
    for steps in (
        f"{swap}; INSERT (2, 'A', 'B'); {swap}",
        f"{swap}; INSERT (3, 'A', 'B'); {swap}; DROP b",
        "ADD b text; RENAME b TO c; INSERT (4, 'A', 'B'); RENAME c TO b; ADD c text",
        "DROP b; RENAME c TO b; INSERT (5, 'A', 'C'); RENAME b TO c",
    ):
        for step in steps.split("; "):
            row = step.removeprefix("INSERT")
            mirrored.sql(
                f"ALTER TABLE {name} {step}" if row == step else f"INSERT INTO {name} VALUES {row}"
            )
        mirrored.sync(tables=(name,))
        mirrored.check(name)
