"""A proxy stops passing on a connection's bytes and keeps it open, while new connections work."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial

import pyarrow as pa
import pytest

import hudi_flight
from hudi_flight import _keepalive
from hudi_flight_tools.ingest.connection import IngestLifecycle, ReconnectingClient
from hudi_flight_tools.ingest.options import SinkOptions
from hudi_flight_tools.ingest.sink import ChangeSink, MessageWindow, StreamId
from tests.support.relay import Relay
from tests.tools.ingest.decoding import batch

PATIENCE_SECONDS = 50
"""Only a test that has failed waits so long. gRPC's default for a lost ping is longer."""


def rows(*ids):
    return pa.table({"id": pa.array(ids, pa.int64()), "blob": [b""] * len(ids)})


def ids(table):
    return sorted(table["id"].to_pylist())


def read(db, table, relay):
    relay.freeze()
    return ids(table.scan().to_arrow())


def look_up(db, table, relay):
    relay.freeze()
    return ids(table.get([1]))


def action(db, table, relay):
    relay.freeze()
    return list(table.describe().key)


def listing(db, table, relay):
    relay.freeze()
    return table.name in db.table_names()


def append(db, table, relay):
    relay.freeze()
    table.append(rows(2))
    return ids(table.scan().to_arrow())


def large_append(db, table, relay):
    """It fills the sockets' buffers, so that not even a ping can be sent."""
    table.append(pa.table({"id": [2], "blob": [bytes(16 << 20)]}))  # gRPC's window grows
    relay.freeze()
    table.append(pa.table({"id": [3], "blob": [bytes(16 << 20)]}))
    return ids(table.scan(columns=["id"]).to_arrow())


def sql_change(db, table, relay):
    relay.freeze()
    db.sql(f"INSERT INTO {table.name} (id) SELECT max(id) + 1 FROM {table.name}")
    return ids(db.sql(f"SELECT id FROM {table.name}").to_arrow())


def sql_change_with_a_lost_reply(db, table, relay):
    relay.lose_replies()
    db.sql(f"UPDATE {table.name} SET blob = blob || 'x'::BLOB")
    return table.scan().to_arrow()["blob"].to_pylist()


def transaction(db, table, relay):
    with db.transaction():
        table.append(rows(2))
        relay.lose_replies()
    return ids(table.scan().to_arrow())


def read_under_way(db, table, relay):
    table.append(pa.table({"id": range(2, 201), "blob": [bytes(100_000)] * 199}))
    with hudi_flight.connect(relay.url) as fresh:  # whose window is still small
        batches = fresh.table(table.name).scan(batch_size=1).to_batches()
        first = next(batches)
        relay.freeze()
        return ids(pa.Table.from_batches([first, *batches]))


def follower(db, table, relay):
    with closing(table.follow()) as increments:
        first = next(increments)
        relay.freeze()
        table.append(rows(2))
        return ids(first.rows) + ids(next(increments).rows)


def stream(db, table, relay):
    with table.stream(writer_id="w") as writer:
        writer.write(rows(2))
        writer.flush()
        relay.freeze()
        writer.write(rows(3))
    return ids(table.scan().to_arrow())


def ingest(db, table, relay):
    topic = StreamId("kafka", "orders", "id")
    connect = partial(hudi_flight.connect, relay.url, retries=0)
    lifecycle = IngestLifecycle()
    with closing(ReconnectingClient(connect, lifecycle)) as client:
        sink = ChangeSink(client, SinkOptions(table=table.name))
        sink.resume(topic, 1)
        lifecycle.has_started = True
        relay.freeze()
        sink.store(MessageWindow(batch([b'{"id": 2}']), {0: 1}))
        stored = client.call(lambda db: db.table(table.name))
        return ids(stored.scan().to_arrow()), stored.describe().writers[topic.writer(0)]


def short_timeouts(db, table, relay):
    """Each call gives up long before gRPC would, and none is open in between."""
    with hudi_flight.connect(relay.url, timeout=0.5) as hasty:

        def list_until_answered():
            while not relay.is_closed:
                with suppress(hudi_flight.TransportError):
                    return hasty.table_names()
                time.sleep(0.3)
            return []

        list_until_answered()
        relay.freeze()
        return table.name in list_until_answered()


EXPECTED = {
    read: [1],
    look_up: [1],
    action: ["id"],
    listing: True,
    append: [1, 2],
    large_append: [1, 2, 3],
    sql_change: [1, 2],
    sql_change_with_a_lost_reply: [b"x"],
    transaction: [1, 2],
    read_under_way: list(range(1, 201)),
    follower: [1, 2],
    stream: [1, 2, 3],
    ingest: ([1, 2], 1),
    short_timeouts: True,
}


@pytest.fixture(scope="module")
def channel():
    return "flight"


@pytest.fixture(scope="module", autouse=True)
def short_intervals():
    """Set the variable REAL_INTERVALS to run with the client's own."""
    with pytest.MonkeyPatch.context() as patch:
        if not os.environ.get("REAL_INTERVALS"):
            patch.setattr(_keepalive, "_CALL_INTERVAL_SECONDS", 0.2)
            patch.setattr(_keepalive, "_SILENCE_BEFORE_PING_SECONDS", 1)
            patch.setattr(_keepalive, "_PING_TIMEOUT_SECONDS", 2)
        yield


@pytest.fixture(scope="module")
def outcomes(wire):
    """The cases run side by side, each with a relay of its own, since they mostly wait."""

    def run(case, relay):
        with hudi_flight.connect(relay.url) as db:
            return case(db, db.table(case.__name__), relay)

    with hudi_flight.connect(wire.url) as db:
        for case in EXPECTED:
            db.create_table(case.__name__, rows(1), key="id")
    with ThreadPoolExecutor(len(EXPECTED)) as pool, ExitStack() as stack:
        relays = {case: stack.enter_context(Relay(wire.url)) for case in EXPECTED}
        yield {case: pool.submit(run, case, relay) for case, relay in relays.items()}


@pytest.mark.parametrize("case", EXPECTED, ids=lambda case: case.__name__)
def test_every_kind_of_call_goes_on_over_a_new_connection(outcomes, case):
    assert outcomes[case].result(PATIENCE_SECONDS) == EXPECTED[case]
