"""A large append is prepared while it arrives, and changes nothing before its end."""

import numpy as np
import pyarrow as pa
import pytest
from adbc_driver_flightsql import dbapi
from pyarrow import flight

from hudi_flight_engine import Table
from hudi_flight_engine.write import coordinator, upsert
from hudi_flight_server.server import Server
from tests.processes.control import wait_until
from tests.support.server import Wire, command, refused

NUMBERS = np.arange(200_000)
ROWS = pa.Table.from_batches(
    pa.table({"id": NUMBERS, "p": NUMBERS % 3, "v": NUMBERS * 2}).to_batches(5000)
)
LAYOUT = {"key": ["id"], "partition_by": ["p"]}


@pytest.fixture
def server(tmp_path, request):
    Table.create(tmp_path / "t", ROWS.schema, **LAYOUT)
    Table.create(tmp_path / "keyless", ROWS.schema, partition_by="p")
    options = {"memory_limit": 16 << 20, "maintenance": False} | getattr(request, "param", {})
    with Server(tmp_path, **options) as running:
        wire = Wire(running.url)
        with wire.client:
            yield wire, running.manager.runtime.memory


def begin_upload(wire, memory):
    writer, _ = wire.client.do_put(command(table="t", operation="append"), ROWS.schema)
    writer.write(ROWS)
    wait_until(lambda: memory.reserved_bytes > 0)
    return writer


def test_every_way_to_append_is_planned_as_it_arrives(server, monkeypatch):
    wire, memory = server
    monkeypatch.delattr(upsert, "batches_in_steps")
    wire.put(ROWS, table="t", operation="append")
    wire.put(ROWS, table="new", operation="append", create=LAYOUT)
    wire.send(flight.FlightDescriptor.for_path("keyless"), ROWS)
    with dbapi.connect(wire.url, autocommit=True) as connection, connection.cursor() as cursor:
        cursor.adbc_ingest("ingested", ROWS[:100_000], "create")
        cursor.adbc_ingest("ingested", ROWS[100_000:], "append")
    for name in ("t", "new", "keyless", "ingested"):
        assert wire.get(table=name).sort_by("id").equals(ROWS)
    wait_until(lambda: memory.reserved_bytes == 0)


def test_an_upsert_into_an_empty_table_is_planned_as_it_arrives(server, monkeypatch):
    wire, _ = server
    monkeypatch.delattr(upsert, "precombine")
    monkeypatch.delattr(coordinator, "precombine")
    wire.put(ROWS, table="new", operation="upsert", create=LAYOUT)
    wire.send(flight.FlightDescriptor.for_path("t"), ROWS)
    for name in ("t", "new"):
        assert wire.get(table=name).sort_by("id").equals(ROWS)


def test_first_rows_that_repeat_a_key_are_precombined(server):
    wire, _ = server
    wire.put(pa.concat_tables([ROWS, ROWS[:9]]), table="new", operation="upsert", create=LAYOUT)
    assert wire.get(table="new").sort_by("id").equals(ROWS)


@pytest.mark.parametrize("operation", ["append", "upsert"])
def test_a_bad_row_is_named_and_makes_no_table(server, tmp_path, operation):
    wire, _ = server
    data = pa.concat_tables([ROWS, pa.table([[None], [0], [0]], ROWS.schema)])
    for fields in ({"table": "t"}, {"table": "new", "create": LAYOUT}):
        with refused("invalid_request", "null in row 200000"):
            wire.put(data, operation=operation, **fields)
    assert wire.get(table="t").num_rows == 0
    assert not (tmp_path / "new").exists()


def test_a_half_sent_upload_hinders_nobody_and_leaves_nothing(server, tmp_path):
    wire, memory = server
    before = set(tmp_path.rglob("*"))
    writer = begin_upload(wire, memory)
    assert set(tmp_path.rglob("*")) == before
    wire.put(ROWS[:1], table="t", operation="upsert")
    assert wire.get(table="t").num_rows == 1
    wire.act("drop_table", table="t")
    with refused("invalid_request", "no explicit end"):
        writer.close()
    wait_until(lambda: memory.reserved_bytes == 0)


@pytest.mark.parametrize("server", [{"idle_timeout": 0.5}], indirect=True)
def test_a_stalled_upload_expires(server):
    wire, memory = server
    writer = begin_upload(wire, memory)
    wait_until(lambda: memory.reserved_bytes == 0)
    with refused("busy", "expired"), writer:
        writer.write(ROWS[:10])
    assert wire.get(table="t").num_rows == 0
