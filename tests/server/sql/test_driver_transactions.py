"""Transactions as ADBC and a stock Flight client begin and end them."""

import pandas as pd
import pyarrow as pa
import pytest
from adbc_driver_flightsql import dbapi
from pyarrow import flight

from hudi_flight_engine.errors import StorageError
from hudi_flight_engine.storage.base import AccessDeniedError
from hudi_flight_engine.storage.local import LocalStorage
from hudi_flight_server.flight.sql_messages import pack, unpack
from tests.support.access import fetch, new_cookie, query, sql_command, sql_put, wire_with
from tests.support.server import refused, serving, trips, tuples
from tests.support.sql import Sql, connected, fails

COMMIT = 1


@pytest.fixture
def table(sql, name):
    sql.update(f"CREATE TABLE {name} (id BIGINT PRIMARY KEY, n BIGINT)")
    sql.update(f"INSERT INTO {name} VALUES (1, 0)")
    return name


@pytest.fixture
def default(wire):
    """A connection with DB-API's default, which is not to commit by itself."""
    with dbapi.connect(wire.url) as connection:
        yield Sql(connection)


def ids(sql, table):
    return [id for (id,) in sql.rows(f"SELECT id FROM {table} ORDER BY id")]


def ingest(sql, table, id):
    with sql.connection.cursor() as cursor:
        cursor.adbc_ingest(table, pa.table({"id": [id], "n": [0]}), mode="append")


def test_a_default_connection_commits_and_rolls_back(default, sql, table):
    for end, left in (default.connection.rollback, [1]), (default.connection.commit, [2, 3]):
        default.update(f"INSERT INTO {table} VALUES (?, 0)", 2)
        ingest(default, table, 3)
        default.update(f"DELETE FROM {table} WHERE id = 1")
        assert (ids(default, table), ids(sql, table)) == ([2, 3], [1])
        end()
        assert ids(default, table) == ids(sql, table) == left


def test_a_cursor_repeats_its_statement_in_the_next_transaction(default, sql, table):
    connection, insert = default.connection, f"INSERT INTO {table} VALUES (?, 0)"
    with connection.cursor() as cursor:
        for id, end in enumerate((connection.commit, connection.rollback, connection.commit), 2):
            cursor.execute(insert, [id])
            end()
        connection.adbc_connection.set_autocommit(True)
        cursor.execute(insert, [5])
    assert ids(sql, table) == [1, 2, 4, 5]


def test_closing_rolls_back(wire, sql, table, warehouse):
    with dbapi.connect(wire.url) as connection:
        Sql(connection).update(f"DELETE FROM {table}")
    assert ids(sql, table) == [1]
    assert not list(warehouse.glob(".connections/*"))


def refuse_state(monkeypatch, error):
    replace = LocalStorage.replace

    def refuse(storage, path, data):
        if path.startswith(".connections"):
            raise error
        replace(storage, path, data)

    monkeypatch.setattr(LocalStorage, "replace", refuse)


def test_a_transaction_that_other_servers_would_not_know_is_refused(wire, monkeypatch):
    refuse_state(monkeypatch, StorageError("the store is down"))
    with connected(wire.url) as own, fails("storage", "the store is down"):
        own.connection.adbc_connection.set_autocommit(False)


def test_a_default_connection_reads_where_it_may_not_store_anything(tmp_path, monkeypatch):
    with serving(tmp_path) as wire:
        wire.create_trips("sales.t", (1, "sf", 1, 1.0))
        refuse_state(monkeypatch, AccessDeniedError("permission denied"))
        with dbapi.connect(wire.url) as connection, connection.cursor() as cursor:
            for count in (1, 2):
                assert cursor.execute("SELECT count(*) FROM sales.t").fetchall() == [(count,)]
                wire.put(trips((count + 1, "sf", 1, 1.0)), table="sales.t", operation="upsert")
                connection.commit()
            with fails("storage"):
                cursor.execute("USE sales")


def test_pandas_commits_by_itself(default, sql, name):
    for if_exists in ("fail", "replace", "append"):
        frame = pd.DataFrame({"id": [len(if_exists)]})
        frame.to_sql(name, default.connection, index=False, if_exists=if_exists)
    assert ids(sql, name) == [6, 7]


def test_a_temporary_table_takes_part(default):
    default.update("CREATE TEMP TABLE x (id INT)")
    for id, end in enumerate((default.connection.commit, default.connection.rollback)):
        default.update("INSERT INTO x VALUES (?)", id)
        end()
    assert ids(default, "x") == [0]


def test_a_view_reads_as_the_transaction_does(default, sql, table):
    view = f"{table}_v"
    sql.update(f"CREATE VIEW {view} AS SELECT id FROM {table}")
    assert ids(default, view) == [1]
    sql.update(f"INSERT INTO {table} VALUES (5, 0)")
    default.update(f"INSERT INTO {table} SELECT id + 1, 0 FROM {view}")
    default.update(f"CREATE VIEW {view}_2 AS FROM {view}")
    assert ids(default, view) == ids(default, f"{view}_2") == ids(default, table) == [1, 2]
    assert ids(sql, f"{view}_2") == [1, 5]
    default.connection.rollback()
    assert ids(default, f"{view}_2") == [1, 5]


def test_a_failed_transaction_does_not_list_a_view_without_its_columns(default, sql, table):
    sql.update(f"CREATE VIEW {table}_v AS FROM {table}")
    for one in (default, sql):
        one.update(f"UPDATE {table} SET n = n + 1")
    for statement in ("COMMIT", f"FROM information_schema.columns WHERE table_name = '{table}_v'"):
        with fails("conflict"):
            default.table(statement)


def test_nothing_commits_by_itself_after_a_failed_commit(default, sql, table):
    with default.connection.cursor() as cursor:
        cursor.execute(f"UPDATE {table} SET n = n + 1")
        sql.update(f"UPDATE {table} SET n = 10")
        with fails("conflict"):
            default.connection.commit()
        with pytest.raises(dbapi.Error):
            cursor.execute(f"UPDATE {table} SET n = n + 1")
    assert sql.rows(f"SELECT n FROM {table}") == [(10,)]


@pytest.mark.parametrize("autocommit", [True, False])
def test_sql_begins_and_ends_transactions(wire, sql, table, autocommit):
    with dbapi.connect(wire.url, autocommit=autocommit) as connection:
        own = Sql(connection)
        for begin, id, end in ("BEGIN", 2, "rollback;"), ("start transaction", 3, "COMMIT WORK"):
            own.update(begin)
            ingest(own, table, id)
            assert (ids(own, table), ids(sql, table)) == ([1, id], [1])
            own.update(end)
        own.update("BEGIN")
        own.update(f"UPDATE {table} SET n = n + 1")
        sql.update(f"UPDATE {table} SET n = 10")
        with fails("conflict"):
            own.update("COMMIT")
        own.update("ROLLBACK")
        own.update(f"UPDATE {table} SET n = n + 1")
        connection.commit()
    assert sql.rows(f"FROM {table} ORDER BY id") == [(1, 11), (3, 11)]


@pytest.mark.parametrize(
    ("statement", "code", "words"),
    [
        ("BEGIN", "invalid_request", "open already"),
        ("SAVEPOINT a", "unsupported", "savepoints"),
        ("RELEASE SAVEPOINT a", "unsupported", "savepoints"),
        ("ROLLBACK /* ; */ TO a", "unsupported", "savepoints"),
        ("COMMIT AND CHAIN", "unsupported", "no options"),
        ("BEGIN READ ONLY", "unsupported", "no options"),
        ("COMMIT; SELECT 1", "invalid_request", "one SQL statement"),
    ],
)
def test_a_refused_statement_leaves_the_transaction_open(wire, sql, table, statement, code, words):
    with connected(wire.url) as own:
        own.update("BEGIN")
        own.update(f"DELETE FROM {table}")
        with fails(code, words):
            own.update(statement)
        assert (ids(own, table), ids(sql, table)) == ([], [1])


def test_a_begin_that_would_be_forgotten_is_refused(wire):
    with refused("invalid_request", "would be forgotten"):
        query(wire, "BEGIN")
    assert b"no transaction was open" in query(wire, "ROLLBACK").schema.metadata[b"hudi.warnings"]


def act(wire, action, /, **fields):
    body = pack(f"Action{action}Request", **fields)
    results = wire.client.do_action(flight.Action(action, body))
    return next((unpack(one.body.to_pybytes())[1] for one in list(results)), None)


def test_calls_name_their_transaction_on_any_server(wire, warehouse, table):
    rows, text = pa.table({"id": [3], "n": [0]}), f"SELECT id FROM {table}"
    with serving(warehouse) as other:
        named = {"transaction_id": act(wire, "BeginTransaction").transaction_id}
        insert = f"INSERT INTO {table} VALUES (2, 0)"
        sql_put(other, sql_command("CommandStatementUpdate", query=insert, **named), pa.table({}))
        append = {"table": table, "table_definition_options": {"if_exists": 2}, **named}
        sql_put(wire, sql_command("CommandStatementIngest", **append), rows)
        handle = act(wire, "CreatePreparedStatement", query=text, **named).handle
        info = other.client.get_flight_info(
            sql_command("CommandPreparedStatementQuery", handle=handle)
        )
        assert tuples(wire.client.do_get(info.endpoints[0].ticket).read_all()) == [(1,), (2,), (3,)]
        assert tuples(query(wire, text)) == [(1,)]
        with refused("invalid_request", "began by a call"):
            fetch(wire, sql_command("CommandStatementQuery", query="COMMIT", **named))
        with refused("invalid_request", "whether to commit"):
            act(wire, "EndTransaction", **named)
        for one in (other, wire):
            act(one, "EndTransaction", action=COMMIT, **named)
    assert tuples(query(wire, text)) == [(1,), (2,), (3,)]


def test_a_connections_transaction_leaves_earlier_tickets_alone(wire, table):
    own = wire_with(wire.url, None, cookie=new_cookie())
    with own.client:
        command = sql_command("CommandStatementQuery", query=f"SELECT id FROM {table}")
        info = own.client.get_flight_info(command)
        query(own, "BEGIN")
        query(own, f"DELETE FROM {table}")
        assert tuples(own.client.do_get(info.endpoints[0].ticket).read_all()) == [(1,)]
        query(own, "ROLLBACK")


def test_a_prepared_statement_joins_the_connections_transaction(wire, sql, table):
    own = wire_with(wire.url, None, cookie=new_cookie())
    with own.client:
        handle = act(own, "CreatePreparedStatement", query=f"DELETE FROM {table}").handle
        query(own, "BEGIN")
        sql_put(own, sql_command("CommandPreparedStatementUpdate", handle=handle), pa.table({}))
        assert (query(own, f"FROM {table}").num_rows, ids(sql, table)) == (0, [1])
        query(own, "ROLLBACK")


def test_the_sql_info_has_transactions(wire):
    info = fetch(wire, sql_command("CommandGetSqlInfo", info=[8, 11, 101, 563, 573]))
    assert info["value"].to_pylist() == [1, True, 3_600_000, True, False]


@pytest.mark.parametrize("action", ["BeginSavepoint", "EndSavepoint"])
def test_savepoints_are_refused(wire, action):
    url = f"type.googleapis.com/arrow.flight.protocol.sql.Action{action}Request".encode()
    with refused("unsupported", "savepoints"):
        list(wire.client.do_action(flight.Action(action, bytes([10, len(url)]) + url)))
