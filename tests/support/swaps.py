"""CREATE OR REPLACE TABLE beside another server. The tests need the fixture `location`."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from hudi_flight_engine import Scan, Table
from hudi_flight_engine.errors import ConflictError
from hudi_flight_server.sql.runner import SqlRunner, StatementHandle
from tests.support.access import query, sql_command
from tests.support.drops import NEW, OLD, before_first
from tests.support.moves import files_in, open_lake
from tests.support.server import command, refused, tuples

SAME_KEY = "PARTITIONED BY (city) WITH (key = 'id', ordering = 'ts')"
REKEYED = "CREATE OR REPLACE TABLE t PRIMARY KEY (city) AS SELECT city, fare FROM t"


class SwapsAcrossServers:
    @pytest.fixture
    def lake(self, location):
        with open_lake(location.uri, storage_options=location.options) as opened:
            opened.create_trips("t", OLD)
            yield opened

    @pytest.fixture
    def other(self, lake, location):
        with open_lake(location.uri, storage_options=location.options) as opened:
            assert opened.rows("t") == [OLD]
            yield opened

    def test_the_old_table_goes_to_the_trash(self, lake, other, location):
        statement = f"/* hudi_request_id = 'once' */ {REKEYED}"
        assert tuples(query(lake, statement)) == [(1,)]
        query(other, "INSERT INTO t VALUES ('oslo', 5), ('rome', 3)")
        assert tuples(query(other, statement)) == [(1,)]
        assert lake.rows("t") == [("oslo", 5.0), ("rome", 3.0)]
        assert lake.act("verify", table="t")["findings"] == []
        query(other, "UNDROP TABLE t AS earlier")
        lake.upsert("earlier", NEW)
        assert other.rows("earlier") == [OLD, NEW]
        assert files_in(location.storage(), ".trash/") == []

    def test_refused_rows_change_nothing(self, lake, location):
        with refused("invalid_request", '"id"'):
            query(lake, "CREATE OR REPLACE TABLE t PRIMARY KEY (id) AS SELECT NULL::INT AS id")
        assert (lake.rows("t"), files_in(location.storage(), ".trash/")) == ([OLD], [])

    @pytest.mark.parametrize("clauses", [SAME_KEY, "PRIMARY KEY (id)"])
    def test_a_write_that_its_query_missed_is_not_lost(self, lake, other, monkeypatch, clauses):
        before_first(monkeypatch, Table, "replace", lambda: other.upsert("t", NEW))
        query(lake, f"CREATE OR REPLACE TABLE t {clauses} AS SELECT id, city, ts FROM t")
        assert other.rows("t") == [OLD[:3], NEW[:3]]

    def test_a_read_that_was_planned_before_gets_the_old_rows(self, lake, other):
        requests = command(table="t"), sql_command("CommandStatementQuery", query="FROM t")
        tickets = [other.client.get_flight_info(one).endpoints[0].ticket for one in requests]
        query(lake, REKEYED)
        assert [tuples(other.client.do_get(one).read_all()) for one in tickets] == [[OLD], [OLD]]

    @pytest.mark.parametrize(
        "read", [lambda wire: wire.get(table="t"), lambda wire: query(wire, "FROM t")]
    )
    def test_so_does_one_that_has_yet_to_open_its_files(self, lake, other, monkeypatch, read):
        lake.upsert("t", NEW)  # which the other server has not cached
        before_first(monkeypatch, Scan, "batches", lambda: query(lake, REKEYED))
        assert tuples(read(other)) == [OLD, NEW]

    def test_a_busy_reader_sees_one_table_or_the_other(self, lake, other):
        is_done = threading.Event()

        def read():
            seen = set()
            while not is_done.is_set():
                seen |= {*tuples(query(other, "SELECT count(*) FROM t")), (len(other.rows("t")),)}
            return seen

        with ThreadPoolExecutor(1) as pool:
            reading = pool.submit(read)
            try:
                for clauses in ("", "", "PARTITIONED BY (id)"):
                    query(lake, f"CREATE OR REPLACE TABLE t {clauses} AS SELECT id, id AS n FROM t")
            finally:
                is_done.set()
            assert reading.result() == {(1,)}

    @pytest.mark.parametrize("clauses", [SAME_KEY, "PRIMARY KEY (id)"])
    def test_in_a_transaction_such_a_write_is_a_conflict(self, lake, other, clauses):
        statement = StatementHandle(f"CREATE OR REPLACE TABLE t {clauses} AS FROM t")
        with lake.session() as session, closing(SqlRunner(session.runtime)) as runner:
            session.join_transaction(transaction := session.begin_transaction())
            session.table("t").scan()
            other.upsert("t", NEW)
            session.join_transaction(session.begin_transaction())
            session.join_transaction(transaction)  # as a later request does
            with pytest.raises(ConflictError):
                runner.update(session, statement)
        assert lake.rows("t") == [OLD, NEW]
