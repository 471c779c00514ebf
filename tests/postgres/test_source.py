"""The ingest checks the source first, does it no harm, and can be removed from it."""

import signal

import psycopg
import pytest

from hudi_flight import NotFoundError
from hudi_flight_tools.ingest.errors import IngestError
from hudi_flight_tools.ingest.sources.postgres import ingest
from hudi_flight_tools.ingest.sources.postgres.mirror import Mirror
from tests.postgres.mirrors import Mirrored
from tests.processes.control import wait_until
from tests.support.command import run
from tests.support.postgres import running_postgres

pytestmark = pytest.mark.postgres

TABLE = "CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 1)"


def count_made(mirrored):
    """The slots and the publications of the database."""
    slots = "SELECT count(*) FROM pg_replication_slots WHERE database = current_database()"
    return mirrored.sql(f"SELECT ({slots}), (SELECT count(*) FROM pg_publication)")[0]


def test_it_names_every_remedy_and_makes_nothing_until_they_are_run(mirrored):
    user = mirrored.database
    mirrored.sql(f"""
        CREATE ROLE {user} LOGIN PASSWORD 'hunter2'; CREATE ROLE {user}_app;
        CREATE TABLE t (n int); INSERT INTO t VALUES (1);
        ALTER TABLE t OWNER TO {user}_app, ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
    """)
    uri = mirrored.postgres.uri(mirrored.database, f"{user}:hunter2")
    with pytest.raises(IngestError) as refusal:
        mirrored.sync(uri=uri)
    remedies = [line.split("run ")[1] for line in str(refusal.value).splitlines()[1:]]
    assert len(remedies) == 6
    assert count_made(mirrored) == (0, 0)
    assert mirrored.db.table_names() == []

    mirrored.sql(" ".join(remedies))
    mirrored.sync(uri=uri)
    mirrored.sql("UPDATE t SET n = 2")
    mirrored.sync(uri=uri)
    assert mirrored.rows("t") == [(2,)]


def test_a_server_that_cannot_replicate_is_refused(mirrored, tmp_path):
    settings = {"wal_level": "replica", "synchronous_standby_names": "*"}
    with (
        running_postgres(synchronous_commit="local", **settings) as server,
        Mirrored(server, mirrored.url, mirrored.db, tmp_path) as other,
    ):
        other.sql("CREATE UNLOGGED TABLE t (id int PRIMARY KEY)")
        words = "SET wal_level = logical.*list the standbys.*SET LOGGED.*matches --tables typo"
        with pytest.raises(IngestError, match=f"(?s){words}"):
            other.sync(tables=("t", "typo"))


@pytest.mark.parametrize(
    "change",
    [
        "ALTER TABLE t DROP CONSTRAINT t_pkey",
        "ALTER TABLE t RENAME TO u; CREATE TABLE t AS TABLE u",
    ],
)
def test_a_table_with_no_identity_is_never_left_published(mirrored, change):
    mirrored.sql(TABLE)
    mirrored.sync()
    mirrored.sql(change)
    with pytest.raises(IngestError, match=r"ALTER TABLE public\.t REPLICA IDENTITY FULL"):
        mirrored.sync()
    mirrored.sql("UPDATE t SET n = 2")
    assert mirrored.sql("SELECT * FROM pg_publication_tables WHERE tablename = 't'") == []


def test_the_slot_advances_while_the_tables_are_idle(mirrored, monkeypatch, caplog):
    monkeypatch.setattr(ingest, "_ADVANCE_SECONDS", 0.1)
    monkeypatch.setattr(ingest, "_PROGRESS_SECONDS", 0.1)
    caplog.set_level("INFO", "hudi_flight_tools.ingest")
    mirrored.sql(TABLE)
    with mirrored.following(tables=("t",)) as catch_up:
        catch_up("t")
        commits = mirrored.db.table("public.t").history()
        mirrored.sql("CREATE TABLE busy AS SELECT generate_series(1, 10000)")
        ((end,),) = mirrored.sql("SELECT pg_current_wal_lsn()")
        slot = f"pg_replication_slots WHERE slot_name = '{mirrored.slot}'"
        wait_until(lambda: mirrored.sql(f"SELECT confirmed_flush_lsn >= '{end}' FROM {slot}")[0][0])
        wait_until(lambda: "MB of log; the slot retains" in caplog.text)
    assert mirrored.db.table("public.t").history() == commits
    mirrored.sync(tables=("t",))  # and that is not taken for a lost slot


@pytest.mark.parametrize(
    "damage",
    [
        "SELECT pg_drop_replication_slot('{}')",
        "SELECT pg_replication_slot_advance('{}', pg_current_wal_lsn())",
        "DROP PUBLICATION {}",
    ],
)
def test_a_lost_slot_is_noticed(mirrored, damage):
    mirrored.sql(TABLE)
    mirrored.sync()
    mirrored.sql("UPDATE t SET n = 2")
    wait_until(mirrored.has_no_active_slot)
    mirrored.sql(damage.format(mirrored.slot))
    with pytest.raises(IngestError, match=r"is lost: .*--copy-again '\*'"):
        mirrored.sync()
    mirrored.sync(copy_again=("*",))
    mirrored.sql("INSERT INTO t VALUES (2, 2)")
    mirrored.sync()
    mirrored.check("t")


def test_a_slot_whose_log_was_removed_is_noticed(mirrored, tmp_path):
    with (
        running_postgres(max_slot_wal_keep_size=0) as server,
        Mirrored(server, mirrored.url, mirrored.db, tmp_path) as other,
    ):
        other.sql(TABLE)
        other.sync()
        for statement in ("UPDATE t SET n = n + 1", "SELECT pg_switch_wal()", "CHECKPOINT") * 2:
            other.sql(statement)
        with pytest.raises(IngestError, match="is lost: PostgreSQL has removed log"):
            other.sync()


def test_what_belongs_to_others_is_left_alone(mirrored, tmp_path):
    mirrored.sql(f"{TABLE}; CREATE PUBLICATION theirs")
    with pytest.raises(IngestError, match='publication "theirs" has another use'):
        mirrored.sync(slot="theirs")
    mirrored.db.create_table("public.t", [{"mine": 1}])
    with pytest.raises(IngestError, match="was not made by this ingest"):
        mirrored.sync()
    assert mirrored.rows("t") == [(1,)]
    output = mirrored.start("--warehouse", tmp_path / "second").ends_with(1)
    assert "feeds another warehouse" in output


def test_the_command_stops_on_a_signal_and_is_then_removed(mirrored):
    mirrored.sql(TABLE)
    running = mirrored.start("--commit-interval", 0.05).wait_for('"public.t" is ready')
    remove = f"ingest postgres-remove {mirrored.uri} --url {mirrored.url} --yes"
    assert "another ingest is using the slot" in run(remove).output
    running.process.send_signal(signal.SIGTERM)
    assert "copied 1 rows of public.t" in running.ends_with(0)

    wait_until(mirrored.has_no_active_slot)
    assert run(remove).output.count("Removed") == 3
    assert count_made(mirrored) == (0, 0)
    assert mirrored.db.table_names() == ["public.t"]
    assert "there is no ingest" in run(remove).output


def test_a_wrong_password_is_not_shown(mirrored):
    uri = mirrored.postgres.uri(mirrored.database, "somebody:hunter2")
    result = run(f"ingest postgres-remove {uri} --url {mirrored.url} --yes")
    assert "password authentication failed" in result.output
    assert "hunter2" not in result.output


def test_a_partitioned_table_needs_a_primary_key(mirrored):
    mirrored.sql("""
        CREATE TABLE p (id int NOT NULL, CONSTRAINT u UNIQUE (id)) PARTITION BY RANGE (id);
        ALTER TABLE p REPLICA IDENTITY USING INDEX u;
    """)
    with pytest.raises(IngestError, match=r"run ALTER TABLE public\.p ADD PRIMARY KEY"):
        mirrored.sync()
    assert count_made(mirrored) == (0, 0)


@pytest.mark.parametrize("num_slots", [0, 1], ids=["its slot", "that of a copy"])
def test_a_stop_cancels_a_slot_that_waits_for_a_transaction(mirrored, num_slots):
    mirrored.sql(TABLE)
    if num_slots:
        mirrored.sync()
    with psycopg.connect(mirrored.uri) as slow:
        slow.execute("SELECT pg_current_xact_id()")
        with mirrored.following(copy_again=("t",)):
            wait_until(lambda: count_made(mirrored)[0] == num_slots + 1)
        wait_until(lambda: count_made(mirrored)[0] == num_slots)
    mirrored.sync()
    assert mirrored.rows("t") == [(1, 1)]


def test_any_failure_tells_of_the_log_that_is_kept(mirrored, monkeypatch, caplog):
    def fail(*_):
        raise NotFoundError("the table is gone")

    mirrored.sql(TABLE)
    monkeypatch.setattr(Mirror, "store_position", fail)
    with pytest.raises(NotFoundError):
        mirrored.sync()
    assert "PostgreSQL keeps its log" in caplog.text


def test_tables_whose_names_differ_only_in_the_place_of_a_dot_are_refused(mirrored):
    mirrored.sql("""
        CREATE SCHEMA a CREATE TABLE "b.c" (id int PRIMARY KEY);
        CREATE SCHEMA "a.b" CREATE TABLE c (id int PRIMARY KEY);
    """)
    with pytest.raises(IngestError, match=r'a\."b\.c" and "a\.b"\.c are both.*rename one'):
        mirrored.sync(tables=("*",))


def test_a_new_table_with_no_key_does_not_stop_a_restart(mirrored, caplog):
    mirrored.sql(TABLE)
    mirrored.sync()
    mirrored.sql("CREATE TABLE scratch AS TABLE t; UPDATE t SET n = 2")
    mirrored.sync(tables=("t", "scratch"))
    assert "not mirrored yet: public.scratch has no replica identity" in caplog.text
    assert mirrored.rows("t") == [(1, 2)]
    mirrored.sql("UPDATE scratch SET n = 3; ALTER TABLE scratch ADD PRIMARY KEY (id)")
    mirrored.sync()
    assert mirrored.rows("scratch") == [(1, 3)]


def test_an_older_copy_from_the_trash_is_copied_again(mirrored, caplog):
    mirrored.sql(TABLE)
    mirrored.sync()
    mirrored.db.drop_table("public.t")
    mirrored.sql("UPDATE t SET n = 2")
    mirrored.sync()
    mirrored.db.drop_table("public.t", purge=True)
    mirrored.db.restore_from_trash("public.t")
    mirrored.sync()
    assert "its copy is out of date" in caplog.text
    assert mirrored.rows("t") == [(1, 2)]


def test_a_new_copy_undoes_the_writes_of_others(mirrored):
    mirrored.sql(TABLE)
    mirrored.sync()
    mirrored.db.table("public.t").delete("id = 1")
    mirrored.sync(copy_again=("t",))
    assert mirrored.rows("t") == [(1, 1)]
