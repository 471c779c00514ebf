"""Every way to reach a table, with the least role that may take it.

A route is called with a `Visit`. Its name starts with what it covers, so that a test can tell
when the server has a route that is not here.
"""

from dataclasses import dataclass

import pyarrow as pa
from pyarrow import flight

from hudi_flight_server.flight.sql_messages import encode_message, pack
from hudi_flight_server.sql.runner import StatementHandle
from tests.support.access import fetch, ingest, query, sql_command, sql_put
from tests.support.server import TRIP_COLUMNS, Wire, command, ticket, trips

ROWS = trips((1, "sf", 2, 11.0))
WIDER = ROWS.append_column("tip", [[1.0]])
NO_ROWS = pa.table({})
LATE = "2999-01-01"


@dataclass
class Visit:
    wire: Wire
    admin: Wire
    """Makes what the visitor might have got from someone else: tickets, handles, parts."""
    table: str
    """It has a row, unless the route is in `CREATING`."""


def act(action, **body):
    return lambda v: v.wire.act(action, table=v.table, **body)


def put(operation, rows=ROWS, **request):
    return lambda v: v.wire.put(rows, table=v.table, operation=operation, **request)


def stream(rows=ROWS, **request):
    def run(v):
        descriptor = command(table=v.table, operation="upsert", stream={}, **request)
        return v.wire.send(descriptor, rows)

    return run


def get(**request):
    return lambda v: v.wire.get(table=v.table, **request)


def sql(text):
    return lambda v: query(v.wire, text.format(t=v.table))


def sql_action(action, body=b""):
    return lambda v: list(v.wire.client.do_action((action, body)))


def follow(v):
    reader = v.wire.client.do_get(ticket(table=v.table, query="changes", follow=True))
    reader.read_chunk()
    reader.cancel()


def borrowed_ticket(descriptor_of):
    def run(v):
        (endpoint,) = v.admin.client.get_flight_info(descriptor_of(v.table)).endpoints
        return v.wire.client.do_get(endpoint.ticket).read_all()

    return run


def select_all(table):
    return sql_command("CommandStatementQuery", query=f"SELECT * FROM {table}")


def handle(text, v):
    return StatementHandle(text.format(t=v.table)).encode()


def begin(v):
    return v.admin.act("begin", table=v.table)["transaction"]


def stage(v):
    return v.wire.put(ROWS, table=v.table, operation="upsert", transaction=begin(v))


def commit(rows, **request):
    def run(v):
        opened = {"table": v.table, "transaction": begin(v)}
        part = v.admin.put(rows, operation="upsert", **opened, **request)["part"]
        return v.wire.act("commit", parts=[part], **opened)

    return run


def prepare(v):
    body = pack("ActionCreatePreparedStatementRequest", query=f"SELECT * FROM {v.table}")
    return sql_action("CreatePreparedStatement", body)(v)


def replace_with_other_columns(v):
    name = f"{v.table}_keyless"
    ingest(v.admin, name, ROWS)
    return ingest(v.wire, name, WIDER, if_exists=3)


def restore_from_trash(v):
    v.admin.create_trips(f"{v.table}_gone")
    dropped = v.admin.act("drop_table", table=f"{v.table}_gone")
    return v.wire.act("restore_from_trash", table=dropped["table"])


def on_view(text):
    """The route of a statement about the view `{t}_v`, which reads the table."""

    def visit(v):
        query(v.admin, f"CREATE OR REPLACE VIEW {v.table}_v AS FROM {v.table}")
        try:
            return sql(text)(v)
        finally:
            query(v.admin, f"DROP VIEW IF EXISTS {v.table}_v")

    return visit


def undrop(v):
    v.admin.create_trips(f"{v.table}_gone")
    v.admin.act("drop_table", table=f"{v.table}_gone")
    return sql("UNDROP TABLE {t}_gone")(v)


def begin_any(v):
    """Return the id of a transaction, which belongs to whoever first uses it."""
    return v.admin.act("begin_transaction")["transaction"]


def exchange(v):
    writer, reader = v.wire.client.do_exchange(command(table=v.table))
    try:
        with writer:
            reader.read_all()
    except pa.ArrowNotImplementedError:
        return


_NO_INFO = flight.FlightInfo(pa.schema([]), command(), [], -1, -1).serialize()
_RECORDS = ROWS.to_pylist()
_MERGE = "MERGE INTO {t} AS t USING (SELECT 1 AS id) AS s ON t.id = s.id WHEN MATCHED THEN DELETE"

ANY_USER = {
    "list_flights": lambda v: list(v.wire.client.list_flights()),
    "list_actions": lambda v: v.wire.client.list_actions(),
    "do_exchange": exchange,
    "do_action tables": lambda v: v.wire.act("tables"),
    "do_action list_trash": lambda v: v.wire.act("list_trash"),
    "do_action empty_trash": lambda v: v.wire.act("empty_trash", all=True),
    "Show": sql("SHOW TABLES"),
    "information_schema": sql("FROM information_schema.columns"),
    "TransactionStatement": sql("ROLLBACK"),
    "BeginTransaction": sql_action("BeginTransaction"),
    "EndTransaction": lambda v: sql_action(
        "EndTransaction", pack("ActionEndTransactionRequest", transaction_id=begin_any(v), action=1)
    )(v),
    "do_action begin_transaction": lambda v: v.wire.act("begin_transaction"),
    **{
        f"do_action {name}": lambda v, name=name: v.wire.act(name, transaction=begin_any(v))
        for name in ("commit_transaction", "rollback_transaction")
    },
    "Use": sql("USE default"),
    "do_action close_connection": lambda v: v.wire.act("close_connection"),
    "query of no table": sql("SELECT 1"),
    "ClosePreparedStatement": sql_action("ClosePreparedStatement"),
    "CancelFlightInfo": sql_action(
        "CancelFlightInfo", encode_message("CancelFlightInfoRequest", info=_NO_INFO)
    ),
    "CancelQuery": sql_action("CancelQuery", pack("ActionCancelQueryRequest", info=_NO_INFO)),
    "SetSessionOptions": sql_action("SetSessionOptions"),
    "GetSessionOptions": sql_action("GetSessionOptions"),
    "CloseSession": sql_action("CloseSession"),
    **{
        f"CommandGet{what}": lambda v, what=what: fetch(v.wire, sql_command(f"CommandGet{what}"))
        for what in (
            *("Catalogs", "DbSchemas", "Tables", "TableTypes", "SqlInfo", "XdbcTypeInfo"),
            *("PrimaryKeys", "ImportedKeys", "ExportedKeys", "CrossReference"),
        )
    },
}

READ = {
    "do_get by name": lambda v: v.wire.client.do_get(flight.Ticket(v.table)).read_all(),
    "do_get of another's ticket": borrowed_ticket(lambda table: command(table=table)),
    "do_get following": follow,
    "snapshot": get(),
    "snapshot of the past": get(as_of=LATE),
    "look-up": get(keys=[1]),
    "look-up with its plan": get(filter="id = 1", plan=True),
    "read_optimized": get(query="read_optimized"),
    "incremental": get(query="incremental"),
    "changes": get(query="changes"),
    "get_flight_info": lambda v: v.wire.client.get_flight_info(command(table=v.table)),
    "get_flight_info by path": lambda v: v.wire.client.get_flight_info(
        flight.FlightDescriptor.for_path(v.table)
    ),
    "get_schema": lambda v: v.wire.client.get_schema(command(table=v.table)),
    "get_schema of SQL": lambda v: v.wire.client.get_schema(select_all(v.table)),
    **{f"do_action {a}": act(a) for a in ("describe", "timeline", "file_slices", "partitions")},
    "do_action export_iceberg": act("export_iceberg"),
    "CommandStatementQuery": sql("SELECT * FROM {t}"),
    "CommandStatementQuery with a subquery": sql("SELECT (SELECT max(id) FROM {t})"),
    "CommandStatementQuery with a CTE": sql("WITH a AS (FROM hudi.default.{t}) FROM a"),
    "CommandStatementQuery of the past": sql(f"FROM {{t}} TIMESTAMP AS OF '{LATE}'"),
    "CommandPreparedStatementQuery": lambda v: fetch(
        v.wire, sql_command("CommandPreparedStatementQuery", handle=handle("FROM {t}", v))
    ),
    "TicketStatementQuery of another's": borrowed_ticket(select_all),
    "CreatePreparedStatement": prepare,
    "query of a view": on_view("FROM {t}_v"),
    "ShowCreateView": on_view("SHOW CREATE VIEW {t}_v"),
    "Describe": sql("DESCRIBE {t}"),
    "ShowCreate": sql("SHOW CREATE TABLE {t}"),
    "Explain": sql("EXPLAIN SELECT * FROM {t}"),
    **{
        f"hudi_{function}": sql(f"FROM hudi_{function}('{{t}}')")
        for function in (
            *("incremental", "changes", "read_optimized"),
            *("timeline", "partitions", "file_slices"),
        )
    },
}

WRITE = {
    **{name: put(name) for name in ("append", "upsert", "delete", "overwrite", "overwrite_table")},
    "do_put by path": lambda v: v.wire.send(flight.FlightDescriptor.for_path(v.table), ROWS),
    "do_put of a stream": stream(),
    "do_put of a part": stage,
    "do_put that need not create": put("upsert", create={}),
    "do_put that need not merge": put("upsert", schema_strategy="merge"),
    "do_action append": act("append", records=_RECORDS),
    "do_action upsert": act("upsert", records=_RECORDS),
    "do_action delete": act("delete", filter="id = 1"),
    "do_action update": act("update", set={"fare": "1"}),
    "do_action begin": act("begin"),
    "do_action commit": commit(ROWS),
    "do_action abort": lambda v: v.wire.act("abort", table=v.table, transaction=begin(v)),
    "Insert": sql("INSERT INTO {t} VALUES (2, 'sf', 1, 1)"),
    "Update": sql("UPDATE {t} SET fare = 1"),
    "Delete": sql("DELETE FROM {t} WHERE id = 1"),
    "Merge": sql(_MERGE),
    "DropPartition": sql("ALTER TABLE {t} DROP PARTITION (city = 'sf')"),
    "TruncateTable": sql("TRUNCATE TABLE {t}"),
    "CommandStatementUpdate": lambda v: sql_put(
        v.wire, sql_command("CommandStatementUpdate", query=f"DELETE FROM {v.table}"), NO_ROWS
    ),
    "CommandPreparedStatementUpdate": lambda v: sql_put(
        v.wire,
        sql_command("CommandPreparedStatementUpdate", handle=handle("DELETE FROM {t}", v)),
        NO_ROWS,
    ),
    "CommandStatementIngest": lambda v: ingest(v.wire, v.table, ROWS),
    "CommandStatementIngest that replaces": lambda v: ingest(v.wire, v.table, ROWS, if_exists=3),
}

CREATING = {
    "do_action create_table": act("create_table", schema=TRIP_COLUMNS),
    "do_put that creates": put("append", create={}),
    "do_put of a stream that creates": stream(create={"key": ["id"]}),
    "Create": sql("CREATE TABLE {t} (id bigint)"),
    "Create from a query": sql("CREATE TABLE {t} AS SELECT 1 AS id"),
    "CommandStatementIngest that creates": lambda v: ingest(v.wire, v.table, ROWS),
}

_SERVICES = ("compact", "clean", "archive", "cluster", "index", "savepoint", "verify")
ADMIN = {
    **CREATING,
    **{f"do_action {name}": act(name) for name in (*_SERVICES, "await_compaction", "drop_table")},
    "do_action rename_table": lambda v: v.wire.act(
        "rename_table", table=v.table, to=f"{v.table}_2"
    ),
    "do_action clone": lambda v: v.wire.act("clone", table=v.table, to=f"{v.table}_2"),
    "do_action clone to an export root": lambda v: v.wire.act(
        "clone", table=v.table, to=f"out/{v.table}_copy"
    ),
    "do_action restore_from_trash": restore_from_trash,
    "Rename": sql("ALTER TABLE {t} RENAME TO {t}_2"),
    "CreateView": on_view("CREATE OR REPLACE VIEW {t}_v AS SELECT 1 AS id"),
    "RenameView": sql("ALTER VIEW IF EXISTS {t}_v RENAME TO {t}_w"),
    "CommentOnView": on_view("COMMENT ON VIEW {t}_v IS 'a view'"),
    "DropView": on_view("DROP VIEW {t}_v"),
    "CreateSchema": sql("CREATE SCHEMA {t}_s"),
    "DropSchema": sql("DROP SCHEMA IF EXISTS {t}_s CASCADE"),
    "do_action adopt": act("adopt"),
    "do_action alter_table": act("alter_table", add=[{"name": "tip", "type": "double"}]),
    "do_action export": lambda v: v.wire.act("export", table=v.table, to=f"out/{v.table}"),
    "do_action restore": act("restore", as_of=LATE),
    "do_action erase": act("erase", filter="id = 1"),
    "do_action upsert that merges": act(
        "upsert", records=WIDER.to_pylist(), schema_strategy="merge"
    ),
    "do_action commit that merges": commit(WIDER, schema_strategy="merge"),
    "do_put that merges": put("upsert", WIDER, schema_strategy="merge"),
    "do_put of a stream that merges": stream(WIDER, schema_strategy="merge"),
    "Alter": sql("ALTER TABLE {t} ADD COLUMN tip double"),
    "Alter of a comment": sql("COMMENT ON TABLE {t} IS 'x'"),
    "Create that replaces": sql("CREATE OR REPLACE TABLE {t} (id bigint)"),
    "Undrop": undrop,
    "Drop": sql("DROP TABLE IF EXISTS {t}"),
    **{f"CallProcedure {name}": sql(f"CALL {name}('{{t}}')") for name in _SERVICES},
    "CallProcedure restore": sql(f"CALL restore('{{t}}', as_of => '{LATE}')"),
    "CallProcedure erase": sql("CALL erase('{t}', filter => 'id = 1')"),
    "CommandStatementIngest that makes anew": replace_with_other_columns,
}
