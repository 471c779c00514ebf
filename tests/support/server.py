"""Real servers on loopback, and a client that speaks the wire protocol with no help from ours."""

import json
import re
import subprocess
import sys
import uuid
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import flight

from hudi_flight_server.server import Server
from tests.support.deferred import finish_due_jobs

COMMAND = str(Path(sys.executable).with_name("hudi-flight"))
COMMIT = b'{"commit": true}'
TRIP_COLUMNS = [
    {"name": "id", "type": "bigint"},
    {"name": "city", "type": "string"},
    {"name": "ts", "type": "bigint"},
    {"name": "fare", "type": "double"},
]


def trips(*rows):
    """A table of (id, city, ts, fare) rows."""
    schema = pa.schema({"id": "int64", "city": "string", "ts": "int64", "fare": "float64"})
    return pa.Table.from_pylist([dict(zip(schema.names, row, strict=True)) for row in rows], schema)


def tuples(table):
    """The rows in order of the first column."""
    return [tuple(row.values()) for row in table.sort_by(table.column_names[0]).to_pylist()]


def ticket(**request):
    return flight.Ticket(json.dumps(request))


def command(**request):
    return flight.FlightDescriptor.for_command(json.dumps(request))


class Wire:
    """A stock Flight client, with the JSON spelled out."""

    def __init__(self, url, **connection):
        self.url = url
        self.client = flight.connect(url, **connection)

    def act(self, action, **body):
        return self.act_raw(action, json.dumps(body))

    def act_raw(self, action, body):
        (result,) = self.client.do_action(flight.Action(action, body.encode()))
        return json.loads(result.body.to_pybytes())

    def create_trips(self, table, *rows, **settings):
        defaults = {"key": ["id"], "partition_by": ["city"], "ordering": ["ts"]}
        self.act("create_table", table=table, schema=TRIP_COLUMNS, **(defaults | settings))
        return self.put(trips(*rows), table=table, operation="append") if rows else None

    def get(self, **request):
        return self.client.do_get(ticket(**request)).read_all()

    def rows(self, table, **request):
        return tuples(self.get(table=table, **request))

    def put(self, data, **request):
        return self.send(command(**{"rows": data.num_rows} | request), data)

    def send(self, descriptor, data, last_metadata=None):
        writer, replies = self.client.do_put(descriptor, data.schema)
        with writer:
            writer.write(data)
            if last_metadata:
                writer.write_metadata(last_metadata)
            writer.done_writing()
            reply = replies.read()
        return json.loads(reply.to_pybytes())


@contextmanager
def refused(code, *words):
    """Expects the coded error, with all the words in its message."""
    with pytest.raises(pa.ArrowException, match=re.escape(f"[{code}] ")) as caught:
        yield
    message = caught.value.args[0]
    assert "Traceback" not in message
    for word in words:
        assert word in message


@contextmanager
def serving(warehouse, **options):
    """Background services are off unless asked for, so that a test knows every commit."""
    with Server(warehouse, **{"maintenance": False} | options) as server:
        finish_due_jobs(server.manager.runtime.scheduler)
        wire = Wire(server.url)
        with wire.client:
            yield wire


@contextmanager
def serve_process(*arguments, port=0, **options):
    """`hudi-flight serve` by default on a free port: yields the process and its URL."""
    line = [COMMAND, "serve", *map(str, arguments), "--port", str(port)]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            ready = re.fullmatch(r"listening on (\S+)\n", process.stdout.readline())
            assert ready, "the server ended before it listened"
            yield process, ready[1]
        finally:
            process.kill()


@pytest.fixture(scope="module")
def warehouse(tmp_path_factory):
    return tmp_path_factory.mktemp("warehouse")


@pytest.fixture(scope="module")
def wire(warehouse):
    with serving(warehouse) as connected:
        yield connected


@pytest.fixture
def name():
    """A table name that no other test on the shared server uses."""
    return f"t_{uuid.uuid4().hex[:12]}"
