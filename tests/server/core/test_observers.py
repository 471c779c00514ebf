"""What observers learn of each call."""

from contextlib import suppress
from queue import SimpleQueue

import pyarrow as pa
import pytest

from hudi_flight_engine.errors import BusyError
from hudi_flight_server.server import Server
from tests.support.access import query, wire_as, write_users
from tests.support.server import refused, ticket


class Recorder:
    is_refusing = False

    def __init__(self):
        self.calls = SimpleQueue()

    def began(self, call):
        if self.is_refusing:
            raise BusyError("not now")

    def ended(self, call):
        self.calls.put(call)

    def next(self):
        call = self.calls.get(timeout=60)
        return call.kind, call.user, call.tables, call.code


@pytest.fixture
def observed(tmp_path):
    recorder, users = Recorder(), write_users(tmp_path / "users.toml", etl={"t*": "admin"})
    with Server(tmp_path / "lake", token_file=users, observers=[recorder]) as server:
        wire = wire_as(server.url, "etl")
        wire.create_trips("trips")
        assert recorder.next() == ("create_table", "etl", ["trips"], "ok")
        yield wire, recorder
    assert recorder.calls.empty()


def test_each_call_ends_once_with_its_outcome(observed):
    wire, recorder = observed
    stranger = wire_as(wire.url, "stranger")
    for call, expected in [
        (lambda: wire.get(table="trips"), ("read", "etl", ["trips"], "ok")),
        (lambda: wire.get(table="other"), ("read", "etl", ["other"], "denied")),
        (lambda: wire.get(table="a\nb"), ("read", "etl", [], "invalid_request")),
        (lambda: wire.act("a\nb"), ("other", "etl", [], "invalid_request")),
        (lambda: query(wire, "FROM trams"), ("sql", "etl", ["trams"], "not_found")),
        (lambda: stranger.get(table="trips"), ("read", None, [], "unauthenticated")),
        (
            lambda: stranger.client.authenticate_basic_token("etl", "wrong"),
            ("login", None, [], "unauthenticated"),
        ),
    ]:
        with suppress(pa.ArrowException):
            call()
        assert recorder.next() == expected


def test_a_stream_of_rows_ends_when_its_client_leaves(observed):
    wire, recorder = observed
    reader = wire.client.do_get(ticket(table="trips", query="changes", follow=True))
    reader.read_chunk()
    assert recorder.calls.empty()
    reader.cancel()
    assert recorder.next() == ("follow", "etl", ["trips"], "cancelled")


def test_an_observer_may_refuse_a_call(observed):
    wire, recorder = observed
    recorder.is_refusing = True
    with refused("busy", "not now"):
        wire.get(table="trips")
    assert recorder.next() == ("read", "etl", [], "busy")
