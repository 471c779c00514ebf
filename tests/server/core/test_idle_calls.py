"""A client that goes quiet does not keep the server's memory."""

import numpy as np
import pyarrow as pa
import pytest

from hudi_flight_engine import Table
from hudi_flight_server.server import Server
from tests.processes.control import wait_until
from tests.support.server import Wire, command, refused, ticket

ROWS = pa.table({"n": np.arange(8_000_000)})


@pytest.fixture
def server(tmp_path):
    Table.create(tmp_path / "t", ROWS.schema)
    with Server(tmp_path, memory_limit=256 << 20, idle_timeout=0.3) as running:
        wire = Wire(running.url)
        with wire.client:
            yield wire, running.manager.runtime.memory


def test_a_stalled_reader_expires_and_never_looks_finished(server, tmp_path):
    wire, memory = server
    Table.open(tmp_path / "t").append(ROWS)
    reader = wire.client.do_get(ticket(table="t"))
    reader.read_chunk()
    wait_until(lambda: memory.reserved_bytes == 0)
    with refused("busy", "expired"):
        reader.read_all()


def test_an_idle_upload_expires_and_commits_nothing(server):
    wire, memory = server
    writer, _ = wire.client.do_put(command(table="t", operation="append", rows=20), ROWS.schema)
    writer.write(ROWS[:10])
    wait_until(lambda: memory.reserved_bytes > 0)
    wait_until(lambda: memory.reserved_bytes == 0)
    with refused("busy", "expired"), writer:
        writer.write(ROWS[:10])
    assert wire.get(table="t").num_rows == 0
