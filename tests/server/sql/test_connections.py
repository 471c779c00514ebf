"""What a connection remembers: its current schema and its temporary tables."""

import json
import os
from contextlib import ExitStack
from datetime import timedelta
from itertools import count

import pyarrow as pa
import pytest
from adbc_driver_flightsql import dbapi
from pyarrow import flight

from hudi_flight_server.flight.sql_messages import pack, unpack
from hudi_flight_server.server import Server
from tests.support.access import (
    fetch,
    make_token,
    new_cookie,
    query,
    sql_command,
    wire_as,
    wire_with,
    write_users,
)
from tests.support.server import refused, tuples
from tests.support.sql import Sql, connected, fails

WHERE = "SELECT place FROM places"
COOKIES = {"adbc.flight.sql.rpc.with_cookie_middleware": "true"}
KEEPS_COOKIES = {"adbc.flight.sql.rpc.call_header.hudi-keeps-cookies": "true"}


@pytest.fixture(scope="module", autouse=True)
def places(sql):
    for schema in ("default", "Sales", "crm.eu"):
        sql.update(f"CREATE TABLE {schema}.places AS SELECT '{schema}' AS place")


@pytest.fixture
def own(wire):
    """A default ADBC connection that no other test uses."""
    with connected(wire.url) as connection:
        yield connection


@pytest.fixture(scope="module")
def guarded(warehouse, tmp_path_factory):
    """A second server of the warehouse, which has users."""
    users = {"ann": {"*": "admin"}, "bo": {"places": "read", "-": "write"}, "cy": {"*": "read"}}
    folder = tmp_path_factory.mktemp("beside")
    options = {"token_file": write_users(folder / "users", **users), "maintenance": False}
    with Server(warehouse, export_roots={"out": folder}, **options) as server:
        yield server


@pytest.fixture
def clients():
    with ExitStack() as stack:
        yield lambda wire: (stack.enter_context(wire.client), wire)[1]


def stored(warehouse):
    return sorted(path.name for path in (warehouse / ".connections").glob("*"))


# The current schema


@pytest.mark.parametrize(
    ("statement", "schema"),
    [
        ("USE sales", "Sales"),
        ('USE SCHEMA hudi."Sales"', "Sales"),
        ("USE crm.eu", "crm.eu"),
        ('USE "crm.eu"', "crm.eu"),
        ("USE DEFAULT", "default"),
        ("USE hudi", "default"),
        ("USE CATALOG hudi", "default"),
    ],
)
def test_use_chooses_the_schema_of_short_names(own, sql, statement, schema):
    own.connection.adbc_current_db_schema = "crm.eu"
    own.update(statement)
    assert own.rows("SELECT place, current_schema() FROM places") == [(schema, schema)]
    assert own.connection.adbc_current_db_schema == schema
    assert own.rows("SELECT place FROM default.places") == sql.rows(WHERE) == [("default",)]


def test_a_wrong_use_changes_nothing(own):
    own.update("USE sales")
    with fails("not_found", 'no schema "sale"', "Sales"):
        own.update("USE sale")
    with fails("not_found", "no catalog"):
        own.update("USE CATALOG sales")
    with fails("unsupported", "USE ROLE"):
        own.update("USE ROLE admin")
    with fails("not_found", "no schema"):
        own.connection.adbc_current_db_schema = "absent"
    with fails("unsupported", "no session option"):
        own.connection.adbc_connection.set_options(**{"adbc.flight.sql.session.option.x": "1"})
    assert own.rows(WHERE) == [("Sales",)]


def test_every_kind_of_statement_follows_the_schema(own, sql, name):
    sql.update(f"CREATE TABLE {name} AS SELECT 0 AS id")
    own.update("USE sales")
    for statement in (
        "CREATE TABLE {0} (id BIGINT PRIMARY KEY)",
        "ALTER TABLE {0} ADD COLUMN note STRING",
        "TRUNCATE {0}",
        "WITH {0} AS (SELECT 1 AS id) INSERT INTO {0} (id) FROM {0}",
        "MERGE INTO {0} USING places ON {0}.id = 1 WHEN MATCHED THEN UPDATE SET note = place",
        "UPDATE {0} SET note = note || '!'",
        "DELETE FROM {0} WHERE {0}.id = 0",
    ):
        own.update(statement.format(name))
    with own.connection.cursor() as cursor:
        cursor.adbc_ingest(name, pa.table({"id": [2]}), mode="append")
    rows = [(1, "Sales!"), (2, None)]
    assert own.rows(f"FROM {name} WHERE id > ? ORDER BY id", 0) == rows
    assert own.rows(f"SELECT count(*) FROM hudi_incremental('{name}')") == [(2,)]
    assert own.rows("WITH places AS (SELECT 7) FROM places") == [(7,)]
    assert [row[0] for row in own.rows(f"DESCRIBE {name}")] == ["id", "note"]
    assert own.table(f"CALL compact('{name}')").num_rows == 1
    own.update(f"ALTER TABLE {name} RENAME TO {name}_2")
    assert sql.rows(f"FROM sales.{name}_2 ORDER BY id") == rows
    own.update(f"DROP TABLE IF EXISTS {name}")
    own.update(f"DROP TABLE {name}_2")
    own.update(f"UNDROP TABLE {name}_2 AS {name}")
    assert sql.rows(f"FROM sales.{name} ORDER BY id") == rows
    assert sql.rows(f"FROM {name}") == [(0,)]


@pytest.mark.parametrize(
    "write",
    [
        "UPDATE {0} SET id = 2",
        "DELETE FROM {0} WHERE id = 1",
        "MERGE INTO {0} USING (SELECT 1 AS id) AS s ON {0}.id = s.id WHEN MATCHED THEN DELETE",
    ],
)
def test_with_does_not_move_a_write_to_another_schema(own, sql, name, write):
    for schema in ("default", "Sales"):
        sql.update(f"CREATE TABLE {schema}.{name} AS SELECT 1 AS id")
    own.update("USE sales")
    own.update(f"WITH {name} AS (SELECT 1 AS id) {write.format(name)}")
    assert sql.rows(f"FROM {name}") == [(1,)]
    assert sql.rows(f"FROM sales.{name} WHERE id = 1") == []


def test_a_cursor_that_repeats_its_text_follows_the_connection(own):
    with own.connection.cursor() as cursor:
        assert cursor.execute(WHERE).fetchall() == [("default",)]
        own.update("USE sales")
        assert cursor.execute(WHERE).fetchall() == [("Sales",)]
        own.update("CREATE TEMP TABLE places AS SELECT 'temp' AS place")
        assert cursor.execute(WHERE).fetchall() == [("temp",)]


@pytest.mark.parametrize(
    "options",
    [
        {"conn_kwargs": {"adbc.connection.db_schema": "sales"}},
        {"conn_kwargs": {"adbc.connection.db_schema": "sales"}, "db_kwargs": COOKIES},
        {
            "conn_kwargs": {"adbc.connection.db_schema": "sales"},
            "db_kwargs": COOKIES | KEEPS_COOKIES,
        },
        {"db_kwargs": {"adbc.flight.sql.rpc.call_header.schema": "Sales"}},
    ],
)
def test_a_connection_can_begin_in_a_schema(wire, options):
    with dbapi.connect(wire.url, autocommit=True, **options) as connection:
        assert Sql(connection).rows(WHERE) == [("Sales",)]
        Sql(connection).update("USE default")
        assert Sql(connection).rows(WHERE) == [("default",)]


def test_what_a_client_would_forget_is_refused(wire, warehouse):
    before = stored(warehouse)
    for statement in ("USE sales", "CREATE TEMP TABLE x (id INT)"):
        with refused("invalid_request", "would be forgotten", "with_cookie_middleware"):
            query(wire, statement)
    connection = dbapi.connect(wire.url, KEEPS_COOKIES, autocommit=True)
    with connection, fails("invalid_request", "a transaction would be forgotten"):
        connection.adbc_connection.set_autocommit(False)
    assert stored(warehouse) == before


def test_functions_describe_the_caller(guarded, sql):
    text = (
        "SELECT current_database(), current_catalog, current_schema(), current_schema, "
        "current_schemas(true)[1], current_user, session_user, user, current_role"
    )
    place = ("hudi", "hudi", "default", "default", "default")
    assert sql.rows(text) == [(*place, *["anonymous"] * 4)]
    logins = {
        "ann": {"username": "ann", "password": make_token("ann")},
        "bo": {"adbc.flight.sql.authorization_header": f"Bearer {make_token('bo')}"},
    }
    for user in ("ann", "bo", "ann"):
        with dbapi.connect(guarded.url, logins[user], autocommit=True) as connection:
            Sql(connection).update("CREATE TEMP TABLE me AS SELECT current_user AS user")
            assert Sql(connection).rows(text) == [(*place, *[user] * 4)]
            assert Sql(connection).rows("SELECT user FROM me") == [(user,)]


# Temporary tables


def test_a_temporary_table_shadows_and_is_private(wire, sql, warehouse):
    before = stored(warehouse)
    with connected(wire.url) as own:
        own.update("CREATE TEMPORARY TABLE Places (place STRING PRIMARY KEY, n INT)")
        own.update("INSERT INTO places SELECT place || '!', 1 FROM default.places")
        own.update("UPDATE PLACES SET n = n + 1")
        assert own.rows("FROM places") == own.rows("FROM hudi.temp.places") == [("default!", 2)]
        assert own.rows("SELECT temp.places.n FROM temp.places") == [(2,)]
        assert sql.rows(WHERE) == [("default",)]
        assert not [row for row in sql.rows("SHOW TABLES") if "temp" in row[0]]
        with fails("already_exists", '"temp.Places"'):
            own.update("CREATE TEMP TABLE places (id INT)")
        with fails("invalid_request", "leave the schema out"):
            own.update("CREATE TEMP TABLE sales.x (id INT)")
        own.update("ALTER TABLE temp.places RENAME TO temp.kept")
        assert own.rows(WHERE) == [("default",)]
        own.update(
            "CREATE LOCAL TEMP TABLE IF NOT EXISTS places ON COMMIT PRESERVE ROWS AS FROM kept"
        )
        own.update("DROP TABLE places")
        assert own.rows(WHERE) == [("default",)]
        own.update("CREATE OR REPLACE TEMP TABLE kept PRIMARY KEY (n) AS FROM kept")
        own.update("COMMENT ON TABLE kept IS 'mine'")
        assert own.rows("SELECT n FROM kept") == [(2,)]
        ((statement,),) = own.rows("SHOW CREATE TABLE kept")
        assert statement.startswith('CREATE TEMPORARY TABLE "kept" (')
    assert stored(warehouse) == before
    assert not list(warehouse.glob(".trash/temp-*"))


def test_only_its_connection_lists_a_temporary_table(own, sql):
    own.update("CREATE TEMP TABLE x (id INT)")
    types = (
        "SELECT table_name, table_type FROM information_schema.tables WHERE table_schema = 'temp'"
    )
    assert (own.rows(types), sql.rows(types)) == ([("x", "LOCAL TEMPORARY")], [])
    assert own.rows("SHOW TABLES FROM temp") == [("temp.x",)]
    assert own.connection.adbc_get_table_schema("x").names == ["id"]


def test_a_view_means_the_same_to_every_reader(own, sql, name):
    own.update("USE sales")
    own.update(f"CREATE VIEW {name} AS SELECT place, current_schema() AS reader FROM places")
    sql.update(f"CREATE VIEW {name} AS SELECT place FROM hudi_incremental('places')")
    own.update("CREATE TEMP TABLE places AS SELECT 'temp' AS place")
    assert own.rows(f"FROM {name}") == [("Sales", "Sales")]
    assert sql.rows(f"FROM sales.{name}") == [("Sales", "default")]
    assert own.rows(f"FROM default.{name}") == [("default",)]
    with fails("invalid_request", 'temporary table "temp.places"'):
        own.update(f"CREATE VIEW {name}_2 AS FROM places")


def test_a_table_may_be_created_under_a_temporary_one(own, sql, name):
    own.update(f"CREATE TEMP TABLE {name} AS SELECT 1 AS n")
    own.update(f"CREATE TABLE {name} AS SELECT n + 1 AS n FROM {name}")
    assert (own.rows(f"FROM {name}"), sql.rows(f"FROM {name}")) == ([(1,)], [(2,)])


def test_an_ingest_says_whether_it_is_temporary(own, sql, name):
    numbers = count(1)
    with own.connection.cursor() as cursor:
        for mode in ("create", "replace", "append"):
            for temporary in (True, False):
                rows = pa.table({"n": [next(numbers)]})
                cursor.adbc_ingest(name, rows, mode=mode, temporary=temporary)
    assert own.rows(f"FROM {name} ORDER BY n") == [(3,), (5,)]
    assert sql.rows(f"FROM {name} ORDER BY n") == [(4,), (6,)]


def test_a_connection_goes_on_through_another_server(wire, warehouse, clients):
    cookie = new_cookie()
    first = clients(wire_with(wire.url, None, cookie=cookie))
    query(first, "USE sales")
    query(first, "CREATE TEMP TABLE x AS SELECT 'x' AS place")
    text = f"{WHERE} UNION ALL FROM x UNION ALL SELECT current_schema()"
    info = first.client.get_flight_info(sql_command("CommandStatementQuery", query=text))
    body = pack("ActionCreatePreparedStatementRequest", query=text)
    (prepared,) = first.client.do_action(flight.Action("CreatePreparedStatement", body))
    handle = unpack(prepared.body.to_pybytes())[1].handle
    expected = [("Sales",), ("Sales",), ("x",)]
    with Server(warehouse, maintenance=False) as server:
        second = wire_with(server.url, None, cookie=cookie)
        with second.client:
            assert tuples(query(second, text)) == expected
            query(second, "USE default")
            query(second, "CREATE TEMP TABLE places AS SELECT 'temp' AS place")
            assert tuples(query(first, WHERE)) == [("temp",)]
            # Both keep the meaning that they had, and need no cookie.
            for one in (second, wire):
                assert tuples(one.client.do_get(info.endpoints[0].ticket).read_all()) == expected
                command = sql_command("CommandPreparedStatementQuery", handle=handle)
                assert tuples(fetch(one, command)) == expected
            list(second.client.do_action(flight.Action("CloseSession", b"")))
    assert tuples(query(first, WHERE)) == [("default",)]
    with refused("history_expired", '"temp.x"'):
        wire.client.do_get(info.endpoints[0].ticket).read_all()


def test_a_temporary_table_is_its_users_alone(guarded, warehouse, clients):
    cookie, before = new_cookie(), stored(warehouse)
    ann, bo = (clients(wire_as(guarded.url, user, cookie=cookie)) for user in ("ann", "bo"))
    query(bo, "CREATE TEMP TABLE mine AS FROM places")
    query(bo, "ALTER TABLE mine ADD COLUMN n INT")
    info = bo.client.get_flight_info(sql_command("CommandStatementQuery", query="FROM mine"))
    name = f"{min(set(stored(warehouse)) - set(before))}.mine"
    with refused("not_found"):
        query(ann, "FROM mine")
    with refused("denied"):
        query(ann, f'FROM "{name}"')
    with refused("denied"):
        ann.client.do_get(info.endpoints[0].ticket).read_all()
    assert not [one for one in ann.act("tables")["tables"] if "mine" in one["table"]]
    # Being its admin gives no other power.
    for action in ("export", "clone"):
        with refused("invalid_request", "only SQL"):
            bo.act(action, table=name, to="out/copy")
    with refused("denied"):
        query(bo, "ALTER TABLE mine RENAME TO default.mine")
    with refused("not_found", "no schema"):
        query(bo, "USE sales")


def test_a_reader_cannot_take_up_storage(guarded, warehouse, clients):
    before, cy = stored(warehouse), clients(wire_as(guarded.url, "cy", cookie=new_cookie()))
    with refused("denied", "write access to some table"):
        query(cy, "CREATE TEMP TABLE x AS FROM places")
    (state,) = set(stored(warehouse)) - set(before)
    with refused("denied", "write access to some table"):
        query(cy, f'CREATE TABLE "{state.removesuffix(".json")}".x AS FROM places')
    assert set(stored(warehouse)) == {*before, state}


@pytest.mark.parametrize("is_swept", [True, False])
def test_idle_temporary_tables_end_their_connection(tmp_path, clients, is_swept):
    with Server(tmp_path, maintenance=False) as server:
        idle, busy, emptied = (
            clients(wire_with(server.url, None, cookie=new_cookie())) for _ in range(3)
        )
        query(idle, "CREATE TABLE x AS SELECT 0 AS n")
        for one in (idle, busy, emptied):
            query(one, "CREATE TEMP TABLE x AS SELECT 1 AS n")
        query(emptied, "DROP TABLE x")
        for _ in range(2):
            age(tmp_path, timedelta(hours=20))
            assert tuples(query(busy, "FROM x")) == [(1,)]
            if is_swept:
                server.manager._catalog.connections.expire_idle()
        assert len(list(tmp_path.glob(".connections/*/x"))) == (1 if is_swept else 2)
        for _ in range(2):  # nor may a retry reach the table that was shadowed
            with refused("invalid_request", "connect again"):
                query(idle, "DELETE FROM x")
        assert tuples(query(emptied, "FROM x")) == [(0,)]
        for one in (idle, busy, emptied):
            one.act("close_connection")
        assert stored(tmp_path) == []


def test_an_expired_connection_does_not_go_on_without_its_state(tmp_path):
    with (
        Server(tmp_path, maintenance=False) as server,
        connected(server.url) as plain,
        connected(server.url) as in_schema,
        dbapi.connect(server.url) as in_transaction,
        in_transaction.cursor() as cursor,
    ):
        for name in ("x", "s.x"):
            plain.update(f"CREATE TABLE {name} AS SELECT 0 AS n")
        in_schema.update("USE s")
        age(tmp_path, timedelta(days=31))
        server.manager._catalog.connections.expire_idle()
        with fails("invalid_request", "connect again"):
            in_schema.update("DELETE FROM x")
        with fails("invalid_request", "connect again"):
            cursor.adbc_ingest("x", pa.table({"n": [1]}), mode="append")
        assert plain.rows("FROM x") == [(0,)]


def age(warehouse, time):
    """Make each connection's last use that much earlier."""
    for path in warehouse.glob(".connections/*.json"):
        state = json.loads(path.read_text())
        state["used_at"] -= time.total_seconds()
        path.write_text(json.dumps(state))
        os.utime(path, (state["used_at"],) * 2)
