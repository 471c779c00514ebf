"""Faults that users have met in other Flight servers."""

import json
import socket
import subprocess
import sys
from contextlib import contextmanager
from threading import Thread

import grpc
import pyarrow as pa
import pytest
from pyarrow import flight

from tests.support.server import Wire, command, refused, serving, ticket, trips

MIB = 1024 * 1024
BATCH = trips((1, "sf", 1, 10.0)).to_batches()[0]
DESCRIPTORS = {
    "last message": command(table="trips", operation="append"),
    "row count": command(table="trips", operation="append", rows=5),
    "path": flight.FlightDescriptor.for_path("trips"),
}
DYING_CLIENT = """
import os, sys, pyarrow as pa, pyarrow.flight as flight
client = flight.connect(sys.argv[1])
batch = pa.record_batch({"id": [1], "city": ["sf"], "ts": [1]})
descriptors = [flight.FlightDescriptor.deserialize(bytes.fromhex(each)) for each in sys.argv[2:]]
uploads = [client.do_put(descriptor, batch.schema) for descriptor in descriptors]
for writer, _ in uploads * 2:
    writer.write_batch(batch)
list(client.list_actions())  # a round trip, so that the batches have left
os._exit(9)
"""


@contextmanager
def committing_nothing(warehouse):
    with serving(warehouse) as wire:
        wire.create_trips("trips")
        before = wire.act("timeline", table="trips")
        yield wire
    with serving(warehouse) as wire:  # the first server has finished all its calls by now
        assert wire.act("timeline", table="trips", pending=True) == before


def test_a_client_that_dies_midway_commits_nothing(tmp_path):
    descriptors = [descriptor.serialize().hex() for descriptor in DESCRIPTORS.values()]
    with committing_nothing(tmp_path) as wire:
        line = [sys.executable, "-c", DYING_CLIENT, wire.url, *descriptors]
        assert subprocess.run(line).returncode == 9


@pytest.mark.parametrize("ending", DESCRIPTORS)
def test_a_deadline_midway_commits_nothing(tmp_path, ending):
    with committing_nothing(tmp_path) as wire:
        options = flight.FlightCallOptions(timeout=0.3)
        with pytest.raises(flight.FlightTimedOutError):  # noqa: PT012
            writer, replies = wire.client.do_put(DESCRIPTORS[ending], BATCH.schema, options)
            with writer:
                writer.write_batch(BATCH)
                writer.write_batch(BATCH)
                replies.read()  # no reply comes, so this waits for the deadline


@pytest.mark.parametrize("ending", ["last message", "row count"])
def test_an_exception_midway_commits_nothing(tmp_path, ending):
    with committing_nothing(tmp_path) as wire:
        writer, _ = wire.client.do_put(DESCRIPTORS[ending], BATCH.schema)
        with refused("invalid_request", "nothing was committed"), writer:
            writer.write_batch(BATCH)
            writer.write_batch(BATCH)
            raise RuntimeError("the source failed")


def message_sizes(wire, **request):
    """As a plain gRPC client with its default limit of 4 MiB receives them."""
    body = json.dumps(request).encode()
    with grpc.insecure_channel(wire.url.removeprefix("grpc://")) as channel:
        do_get = channel.unary_stream("/arrow.flight.protocol.FlightService/DoGet")
        return [len(message) for message in do_get(b"\n" + bytes([len(body)]) + body)]


@pytest.fixture(scope="module")
def texts(wire):
    """100,000 rows of 1 KB, with a run of 500 KB values."""
    lengths = [500_000 if 50_000 <= row < 50_040 else 1000 for row in range(100_000)]
    data = pa.table({"text": ["x" * length for length in lengths]})
    wire.put(data, table="texts", operation="append", create={})
    return data


def test_batches_are_cut_by_bytes(wire, texts):
    assert max(message_sizes(wire, table="texts")) < 2 * MIB
    limit = [("grpc.max_receive_message_length", 4 * MIB)]
    with flight.connect(wire.url, generic_options=limit) as client:
        assert client.do_get(ticket(table="texts")).read_all().equals(texts)


@pytest.mark.parametrize("compression", ["lz4", "zstd"])
def test_compression_shrinks_the_messages(wire, texts, compression):
    request = {"table": "texts", "limit": 2000, "compression": compression}
    assert sum(message_sizes(wire, **request)) < 100_000
    assert wire.get(**request).equals(texts[:2000])


def test_a_cancelled_read_frees_the_server(warehouse, texts):
    with serving(warehouse) as wire:  # closing waits for every call, so a stuck one would hang
        reader = wire.client.do_get(ticket(table="texts"))
        assert reader.read_chunk().data.num_rows < texts.num_rows
        reader.cancel()


def test_each_batch_may_bring_its_own_dictionary(wire, name):
    parts = [pa.array(list(letters)).dictionary_encode() for letters in ("abc", "de")]
    wire.put(pa.table({"v": pa.chunked_array(parts)}), table=name, operation="append", create={})
    assert wire.get(table=name).schema.types == [pa.string()]
    assert wire.rows(name) == [(letter,) for letter in "abcde"]


def pump(source, sink):
    try:
        while data := source.recv(65536):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)
    except OSError:
        pass  # either side may hang up first


@contextmanager
def forwarded(url):
    """Another loopback port that leads to the server, for one connection."""

    def forward():
        near, _ = listener.accept()
        with near, socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) as far:
            back = Thread(target=pump, args=(far, near), daemon=True)
            back.start()
            pump(near, far)
            back.join()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        Thread(target=forward, daemon=True).start()
        yield f"grpc://127.0.0.1:{listener.getsockname()[1]}"


def test_endpoints_do_not_name_the_bind_address(wire, name):
    wire.create_trips(name, (1, "sf", 1, 10.0))
    with forwarded(wire.url) as url, Wire(url).client as client:
        (endpoint,) = client.get_flight_info(command(table=name)).endpoints
        assert endpoint.locations == []
        assert client.do_get(endpoint.ticket).read_all().num_rows == 1


@pytest.mark.parametrize("letter", ["x", "é", "%"])
def test_a_huge_error_is_shortened(wire, letter):
    with refused("invalid_request", "unknown field", " ... ", "the fields are"):
        wire.get(table="trips", **{letter * 100_000: 1})
