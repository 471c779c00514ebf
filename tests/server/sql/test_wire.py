"""Tickets, endpoints and cancellation, with a stock Flight client."""

import json
import time

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import flight

from hudi_flight_engine.read import plan as scan_plan
from hudi_flight_server.flight.sql_messages import decode_message, encode_message, pack, unpack
from hudi_flight_server.server import Server
from hudi_flight_server.sql.runner import StatementHandle
from tests.support.server import refused, serving, trips, tuples

pytestmark = pytest.mark.sql

ENDLESS = "SELECT sum(hash(range)) FROM range(1e15::BIGINT)"


def info_of(client, message, **fields):
    return client.get_flight_info(flight.FlightDescriptor.for_command(pack(message, **fields)))


def plan(client, text):
    return info_of(client, "CommandStatementQuery", query=text)


def fetch(client, info):
    tables = [client.do_get(endpoint.ticket).read_all() for endpoint in info.endpoints]
    assert all(table.schema == info.schema for table in tables)
    return pa.concat_tables(tables)


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_ticket_keeps_its_snapshot_on_any_server(wire, warehouse, name):
    wire.create_trips(name, (1, "sf", 1, 1.0))
    info = plan(wire.client, f"SELECT * FROM {name} UNION ALL SELECT * FROM {name}")
    wire.put(trips((1, "sf", 2, 2.0)), table=name, operation="upsert")
    wire.act("alter_table", table=name, add=[{"name": "tip", "type": "double"}])
    with serving(warehouse) as other:
        assert tuples(fetch(other.client, info)) == [(1, "sf", 1, 1.0)] * 2
    wire.act("drop_table", table=name)
    with refused("history_expired"):
        fetch(wire.client, info)


def test_only_a_plain_scan_has_several_endpoints(wire, sql, name, monkeypatch):
    monkeypatch.setattr(scan_plan, "_MIN_SPLIT_BYTES", 1)
    wire.create_trips(name, *((n, f"c{n % 3}", 1, float(n)) for n in range(9)))
    for text, endpoints, ids in [
        ("SELECT id AS n, t.city FROM {} t", 3, range(9)),
        ("SELECT * FROM {} WHERE city != 'c0' AND id % 2 = 0", 2, [2, 4, 8]),
        ("SELECT * FROM {} WHERE city = 'none'", 1, []),
        ("SELECT id FROM {} FOR TIME AS OF now() + INTERVAL 1 HOUR", 3, range(9)),
        ("SELECT max(id) FROM {}", 1, [8]),
        ("SELECT DISTINCT ts FROM {}", 1, [1]),
        ("SELECT ts FROM {} LIMIT 2", 1, [1, 1]),
        ("SELECT id FROM {0} WHERE id = (SELECT max(id) FROM {0})", 1, [8]),
    ]:
        info = plan(wire.client, text.format(name))
        assert len(info.endpoints) == endpoints
        assert sorted(fetch(wire.client, info).column(0).to_pylist()) == list(ids)
        assert sorted(row[0] for row in sql.rows(text.format(name))) == list(ids)


def test_a_ticket_keeps_the_time_that_was_computed_for_it(wire, name):
    wire.create_trips(name, (1, "sf", 1, 1.0))
    latest = f"(SELECT max(completion_time) FROM hudi_timeline('{name}'))"
    info = plan(wire.client, f"SELECT fare FROM {name} FOR TIME AS OF {latest}")
    wire.put(trips((1, "sf", 2, 2.0)), table=name, operation="upsert")
    assert fetch(wire.client, info).to_pydict() == {"fare": [1.0]}


def test_a_ticket_holds_its_snapshots_and_computed_times(wire, name):
    """Servers of different releases may stand behind one address, so the form must not change."""
    written = wire.create_trips(name, (1, "sf", 1, 1.0))
    info = plan(wire.client, f"FROM {name} FOR TIME AS OF TIMESTAMP '2999-01-01' + INTERVAL 1 DAY")
    _, ticket = unpack(info.endpoints[0].ticket.ticket)
    sql, rows, texts, run = json.loads(ticket.handle)
    read = json.dumps([name, "snapshot", "2999-01-02T00:00:00", None, None])
    (argument,) = texts.keys() - {read}
    assert argument.startswith("value of ")
    assert texts[argument] == "2999-01-02T00:00:00"
    assert json.loads(texts[read])[2] == written["requested_time"]

    for damaged in ({"[]": texts[read]}, {"[[]]": texts[read]}, {"x": texts[read]}, {read: "[]"}):
        handle = json.dumps([sql, rows, damaged, run]).encode()
        with refused("invalid_request", "malformed"):
            wire.client.do_get(
                flight.Ticket(pack("TicketStatementQuery", handle=handle))
            ).read_all()


def test_a_ticket_is_refused_once_its_name_means_another_table(wire, name):
    wire.create_trips(name, (1, "sf", 1, 1.0))
    info = plan(wire.client, f"FROM {name.upper()}")
    wire.create_trips(name.upper(), (2, "sf", 1, 1.0))
    with refused("history_expired", "not planned"):
        fetch(wire.client, info)


def test_a_damaged_file_fails_the_query_with_its_own_error(wire, warehouse, name):
    wire.create_trips(name, (1, "sf", 1, 1.0))
    next((warehouse / name).rglob("city=sf/*.parquet")).write_bytes(b"damaged")
    with refused("corrupt", "city=sf/"):
        fetch(wire.client, plan(wire.client, f"SELECT sum(fare) FROM {name}"))


def test_decoded_columns_are_cached_and_never_stale(wire, warehouse, sql, name):
    first = wire.create_trips(name, *((n, "sf", 1, 2.0**n) for n in range(4)))["requested_time"]
    total = f"SELECT sum(fare) FROM {name}"
    assert sql.rows(total) == [(15,)]
    times = []
    for id, expected in enumerate((14, 12, 8)):
        result = wire.put(trips((id, "sf", 2, 0.0)), table=name, operation="upsert")
        times.append(result["requested_time"])
        assert sql.rows(total) == sql.rows(f"{total} WHERE ts > 0") == [(expected,)]
    for then, expected in zip([first, *times], (15, 14, 12, 8), strict=True):
        assert sql.rows(f"{total} FOR TIME AS OF '{then}'") == [(expected,)]
    wire.act("compact", table=name)
    assert sql.rows(total) == [(8,)]
    for file in (warehouse / name).glob("city=sf/*.parquet"):
        file.write_bytes(b"not read again")
    assert sql.rows(total) == [(8,)]


def test_an_error_after_the_first_rows_keeps_its_code(wire):
    text = "SELECT CASE WHEN range < 3000000 THEN range ELSE error('late') END FROM range(4000000)"
    reader = wire.client.do_get(plan(wire.client, text).endpoints[0].ticket)
    assert reader.read_chunk().data.num_rows
    with refused("invalid_request", "late"):
        reader.read_all()


@pytest.mark.parametrize("way", ["CancelFlightInfo", "CancelQuery", "deadline", "mid-stream"])
def test_cancelling_stops_the_work(tmp_path, way):
    with Server(tmp_path) as server, flight.connect(server.url) as client:
        memory = server.manager.runtime.memory
        writer, _ = client.do_put(
            flight.FlightDescriptor.for_command(
                '{"table": "t", "operation": "append", "rows": 1000, "create": {}}'
            ),
            pa.schema({"n": "int64"}),
        )
        with writer:
            writer.write(pa.table({"n": np.arange(1000)}))
        info = plan(client, ENDLESS if way == "deadline" else "FROM range(1e15::BIGINT), t")
        ticket = info.endpoints[0].ticket
        if way == "deadline":
            with pytest.raises(flight.FlightTimedOutError):
                client.do_get(ticket, flight.FlightCallOptions(timeout=0.3)).read_all()
        else:
            reader = client.do_get(ticket)
            assert reader.read_chunk().data.num_rows
            assert memory.reserved_bytes
            if way == "mid-stream":
                reader.cancel()
            else:
                assert cancel(client, way, info) == 1
                with refused("invalid_request", "was cancelled"):
                    reader.read_all()
        until(lambda: memory.reserved_bytes == 0)


def cancel(client, action, info):
    if action == "CancelQuery":
        body = pack("ActionCancelQueryRequest", info=info.serialize())
        (result,) = client.do_action(flight.Action(action, body))
        return unpack(result.body.to_pybytes())[1].result
    body = encode_message("CancelFlightInfoRequest", info=info.serialize())
    (result,) = client.do_action(flight.Action(action, body))
    return decode_message("StatusResult", result.body.to_pybytes()).status


def test_keys_and_types_are_listed(wire, name):
    def rows(message, **fields):
        return fetch(wire.client, info_of(wire.client, message, **fields)).to_pylist()

    wire.create_trips(name)
    keys = rows("CommandGetPrimaryKeys", table=name)
    assert [(key["column_name"], key["key_sequence"]) for key in keys] == [("id", 1), ("city", 2)]
    assert rows("CommandGetPrimaryKeys", table="absent") == []
    assert rows("CommandGetTables", catalog="other") == []
    assert rows("CommandGetTables", table_types=["VIEW"]) == []
    assert rows("CommandGetCrossReference") == []
    assert [one["type_name"] for one in rows("CommandGetXdbcTypeInfo", data_type=-5)] == ["BIGINT"]
    ids = [one["info_name"] for one in rows("CommandGetSqlInfo")]
    assert sorted(ids) == [*range(12), 100, 101, *range(500, 577)]


def test_bad_messages_are_refused(wire):
    def get(handle):
        wire.client.do_get(flight.Ticket(pack("TicketStatementQuery", handle=handle))).read_all()

    for handle in (b"", b"[1]", b'["SELECT 1", "AAAA", {}, ""]'):
        with refused("invalid_request", "malformed"):
            get(handle)
    with refused("invalid_request", "not that of a query"):
        get(StatementHandle("SHOW TABLES").encode())
    with refused("invalid_request", "malformed"):
        wire.client.do_get(flight.Ticket(pack("CommandGetCatalogs") + b"\xff")).read_all()
    with refused("invalid_request", "does not go with"):
        info_of(wire.client, "CommandStatementUpdate", query="SELECT 1")
    with refused("not_found", "no transaction"):
        info_of(wire.client, "CommandStatementQuery", query="SELECT 1", transaction_id=b"1")
