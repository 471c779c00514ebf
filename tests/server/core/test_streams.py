"""Streams as a stock client sees them."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pyarrow as pa
import pytest

from hudi_flight_server.core import stream as stream_module
from hudi_flight_server.core.stream import BatchBuffer
from hudi_flight_server.server import Server
from tests.processes.control import wait_until
from tests.support.server import COMMIT, Wire, command, refused, serving, trips

NEVER = {"commit_interval_ms": 10**9}


class Stream:
    def __init__(self, wire, table, stream=NEVER, **request):
        request = {"table": table, "operation": "append", "stream": stream} | request
        self.writer, self.replies = wire.client.do_put(command(**request), trips().schema)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(pa.ArrowException):
            self.writer.close()

    def send(self, *ids, **metadata):
        (batch,) = trips(*((id, "sf", 1, 1.0) for id in ids)).to_batches()
        self.writer.write_with_metadata(batch, json.dumps(metadata).encode())

    def reply(self):
        body = self.replies.read()
        return body and json.loads(body.to_pybytes())

    def end(self):
        self.writer.done_writing()
        replies = list(iter(self.reply, None))
        self.writer.close()
        return replies


@pytest.fixture(autouse=True)
def short_error_delay(monkeypatch):
    monkeypatch.setattr(stream_module, "_ERROR_REPLY_DELAY_SECONDS", 0.05)


def ids(wire, name):
    return [row[0] for row in wire.rows(name)]


def record(monkeypatch, method):
    """A list that grows whenever this method of a batch buffer returns."""
    real, calls = getattr(BatchBuffer, method), []
    monkeypatch.setattr(BatchBuffer, method, lambda *arguments: calls.append(real(*arguments)))
    return calls


def summary(reply):
    return reply["sequence"], reply["num_inserts"], reply["num_skipped"]


def test_it_commits_by_size_and_at_its_close_and_never_cuts_a_batch(wire, name):
    with Stream(wire, name, NEVER | {"commit_rows": 3}, create={}) as stream:
        stream.send(1, 2, sequence=1)
        stream.send(3, more=True)
        stream.send(4, sequence=2)
        stream.send(5, 6, 7, 8)
        stream.send(9, sequence=3)
        assert list(map(summary, stream.end())) == [(2, 4, 0), (None, 4, 0), (3, 1, 0)]
    assert ids(wire, name) == list(range(1, 10))


def test_it_commits_by_time_and_on_request_while_the_client_waits(wire, name):
    wire.create_trips(name)
    with Stream(wire, name, {"commit_interval_ms": 5}, writer_id="w") as stream:
        stream.send(1, sequence=1)
        assert summary(stream.reply()) == (1, 1, 0)
        assert ids(wire, name) == [1]
    with Stream(wire, name, writer_id="w") as stream:
        stream.send(1, sequence=1)
        stream.send(2, sequence=2, commit=True)
        assert summary(stream.reply()) == (2, 1, 1)
        stream.writer.write_metadata(b'{"sequence": 9}')
        stream.writer.write_metadata(COMMIT)
        assert list(map(summary, stream.end())) == [(9, 0, 0)]
    assert (ids(wire, name), wire.act("describe", table=name)["writers"]) == ([1, 2], {"w": 9})


def test_it_ends_at_its_first_failed_commit_and_tells_a_waiting_client(wire, name):
    wire.create_trips(name)
    with Stream(wire, name, {"commit_rows": 1}, writer_id="w") as stream:
        stream.send(1, sequence=1)
        stream.send(None, sequence=2)
        assert stream.reply()["sequence"] == 1
        assert stream.reply()["error"].startswith("[invalid_request] in the batch with sequence 2")
        with refused("invalid_request", "sequence 2", "row 0"):
            stream.send(3, sequence=3)
            stream.end()
    assert (ids(wire, name), wire.act("describe", table=name)["writers"]) == ([1], {"w": 1})


@pytest.mark.parametrize(
    ("request_fields", "metadata", "words"),
    [
        ({"writer_id": "w"}, {}, "each batch needs"),
        ({}, {"sequence": -1}, "not -1"),
        ({}, {"more": True}, "closed after"),
        ({}, {"more": True, "sequence": 1}, "last message"),
        ({}, {"sequense": 1}, "did you mean"),
        ({"rows": 1}, {}, "does not go with"),
        ({"operation": "overwrite"}, {}, "but not overwrite"),
        ({"stream": {"commit_rows": 0}}, {}, "commit_rows"),
        ({"stream": None, "rows": 1}, {"sequence": 1}, 'need "stream"'),
    ],
)
def test_a_bad_stream_commits_nothing(wire, name, request_fields, metadata, words):
    with (
        refused("invalid_request", words),
        Stream(wire, name, create={}, **request_fields) as stream,
    ):
        stream.send(1, **metadata)
        stream.end()
    with refused("not_found"):
        wire.rows(name)


def test_an_open_stream_does_not_hold_up_a_drop(wire, name):
    wire.create_trips(name)
    with Stream(wire, name) as stream:
        stream.send(1, commit=True)
        stream.reply()
        wire.act("drop_table", table=name)
        with refused("not_found"):
            stream.send(2)
            stream.end()


def test_a_quiet_stream_holds_no_memory_and_does_not_expire(tmp_path):
    with serving(tmp_path, idle_timeout=0.05) as wire, Stream(wire, "t", create={}) as stream:
        for sequence in (1, 2):
            stream.send(sequence, sequence=sequence)
            assert summary(stream.reply()) == (sequence, 1, 0)
        assert stream.end() == []


def test_a_stream_larger_than_the_memory_commits_in_steps(tmp_path):
    with serving(tmp_path, memory_limit=1 << 20) as wire, Stream(wire, "t", create={}) as stream:
        for first, count in [(0, 1000), (1000, 1000), (2000, 5000), (7000, 1)]:
            stream.send(*range(first, first + count))
        assert [reply["num_inserts"] for reply in stream.end()] == [2000, 5000, 1]
        assert ids(wire, "t") == list(range(7001))


def test_two_connections_of_one_writer_race_on_two_servers(wire, warehouse, name):
    def send_all(server, rows_in_a_commit):
        with Stream(server, name, {"commit_rows": rows_in_a_commit}, writer_id="w") as stream:
            for sequence in range(12):
                stream.send(sequence, sequence=sequence)
            return stream.end()

    wire.create_trips(name)
    with serving(warehouse) as other, ThreadPoolExecutor(2) as pool:
        ours, theirs = pool.map(send_all, [wire, other], [2, 3])
    assert ours[-1]["sequence"] == theirs[-1]["sequence"] == 11
    assert sum(reply["num_inserts"] for reply in ours + theirs) == 12
    assert ids(wire, name) == list(range(12))


def test_a_server_that_closes_commits_what_it_has(tmp_path, monkeypatch):
    added = record(monkeypatch, "add")
    server = Server(tmp_path)
    wire = Wire(server.url)
    with ThreadPoolExecutor(1) as pool, wire.client, Stream(wire, "t", create={}) as stream:
        stream.send(1, sequence=1)
        wait_until(lambda: added)
        pool.submit(server.close)
        assert summary(stream.reply()) == (1, 1, 0)
        assert stream.reply()["error"].startswith("[busy]")
        with refused("busy", "shutting down"):
            stream.end()


def test_a_call_that_is_cut_off_drops_what_waited(wire, name, monkeypatch):
    ended = record(monkeypatch, "close")
    wire.create_trips(name)
    with pa.flight.connect(wire.url) as client:
        descriptor = command(table=name, operation="append", stream=NEVER)
        writer, _ = client.do_put(
            descriptor, trips().schema, pa.flight.FlightCallOptions(timeout=0.3)
        )
        writer.write(trips((1, "sf", 1, 1.0)))
        wait_until(lambda: len(ended) > 1)
        with pytest.raises(pa.flight.FlightTimedOutError):
            writer.close()
    assert ids(wire, name) == []
