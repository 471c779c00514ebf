"""Errors on the wire: each has a code, a status and a trailer, and none has a traceback."""

import errno
import json
import logging

import grpc
import pyarrow as pa
import pytest
from pyarrow import flight

from hudi_flight_engine.format.base_files import ParquetFooter
from hudi_flight_server.core.session import Session
from tests.support.access import query
from tests.support.foreign import unpack
from tests.support.server import command, refused, trips


@pytest.fixture(scope="module", autouse=True)
def _trips(wire, warehouse):
    unpack("virtual_keys_v9", warehouse).path.rename(warehouse / "bare")
    wire.create_trips("trips", (1, "sf", 1, 10.0))


def grpc_failure(wire, **request):
    """What a client with no Arrow library sees."""
    body = json.dumps(request).encode()
    with grpc.insecure_channel(wire.url.removeprefix("grpc://")) as channel:
        do_get = channel.unary_stream("/arrow.flight.protocol.FlightService/DoGet")
        with pytest.raises(grpc.RpcError) as caught:
            list(do_get(b"\n" + bytes([len(body)]) + body))
    return caught.value


def check_coded(failure, code, status):
    assert failure.code() == status
    assert failure.details().startswith(f"[{code}] ")
    assert dict(failure.trailing_metadata())["x-hudi-flight-error"] == code
    everything = failure.details() + repr(failure.trailing_metadata())
    assert "Traceback" not in everything
    assert ".py" not in everything


@pytest.mark.parametrize(
    ("request_", "code", "status"),
    [
        ({"table": "trip"}, "not_found", grpc.StatusCode.NOT_FOUND),
        ({"table": "trips", "limit": -1}, "invalid_request", grpc.StatusCode.INVALID_ARGUMENT),
        ({"table": "bare", "query": "changes"}, "unsupported", grpc.StatusCode.UNIMPLEMENTED),
        ({"table": "gone", "part": "x"}, "history_expired", grpc.StatusCode.INVALID_ARGUMENT),
    ],
)
def test_each_code_has_its_status_and_trailer(wire, request_, code, status):
    check_coded(grpc_failure(wire, **request_), code, status)


def test_a_damaged_file_is_named_relative_to_its_table(wire, warehouse, name):
    wire.create_trips(name, (1, "sf", 1, 10.0))
    (file,) = (warehouse / name / "city=sf").glob("*.parquet")
    file.write_bytes(bytes(file.stat().st_size))
    failure = grpc_failure(wire, table=name)
    check_coded(failure, "corrupt", grpc.StatusCode.INTERNAL)
    assert f"city=sf/{file.name}" in failure.details()
    assert str(warehouse) not in failure.details()


def test_an_unexpected_error_goes_only_to_the_log(wire, monkeypatch, caplog):
    def fail(*_):
        raise OSError("/srv/private is on fire")

    monkeypatch.setattr(Session, "table", fail)
    with caplog.at_level(logging.ERROR):
        failure = grpc_failure(wire, table="trips")
    check_coded(failure, "internal", grpc.StatusCode.INTERNAL)
    assert "/srv/private" not in failure.details()
    assert "/srv/private" in caplog.text
    assert caplog.records[0].args[0] in failure.details()


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (b"", "not a table name"),
        (b"\xff\xfe", "UTF-8"),
        (b'{"table": ', "not valid UTF-8 JSON"),
        (b'{"table": "\\ud800"}', "not valid UTF-8 JSON"),
        (b'{"table": ' + b"[" * 100_000, "nested too deeply"),
        (b"{}", '"table" is required'),
        (b'{"table": "trips", "table": "other"}', "given twice"),
        (b'{"table": "trips", "colums": []}', 'did you mean "columns"'),
        (b'{"table": "trips", "columns": "id"}', '"columns" must be a list'),
        (b'{"table": "trips", "columns": [1]}', '"columns[0]" must be a string'),
        (b'{"table": "trips", "columns": ["far"]}', "far"),
        (b'{"table": "trips", "limit": true}', '"limit" must be a whole number'),
        (b'{"table": "trips", "batch_size": 0}', "batch_size"),
        (b'{"table": "trips", "compression": "gzip"}', '"lz4", "zstd"'),
        (b'{"table": "trips", "query": "latest"}', '"snapshot"'),
        (b'{"table": "trips", "filter": "fare >"}', "filter"),
        (b'{"table": "trips", "as_of": "yesterday"}', "yesterday"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_ticket_names_its_cause(wire, raw, cause):
    with refused("invalid_request", cause):
        wire.client.do_get(flight.Ticket(raw)).read_all()
    assert len(wire.rows("trips")) == 1


def test_get_schema_sends_no_traceback_either(wire, monkeypatch):
    monkeypatch.setattr(Session, "table", lambda *_: 1 / 0)
    with refused("internal", "its log has the details"):
        wire.client.get_schema(command(table="trips"))


def test_an_action_whose_name_is_not_text(wire):
    with pytest.raises(pa.ArrowException) as caught:
        list(wire.client.do_action(flight.Action(b"\xff", b"{}")))
    assert "Traceback" not in str(caught.value)
    assert "[internal]" not in str(caught.value)


def test_an_unknown_table_suggests_the_nearest(wire):
    for call in (wire.client.get_flight_info, wire.client.get_schema):
        with refused("not_found", 'no table "trip"; did you mean "trips"?'):
            call(command(table="trip"))


def test_an_unknown_action_suggests_the_nearest(wire):
    with refused("invalid_request", 'did you mean "compact"'):
        wire.act("compcat", table="trips")


@pytest.mark.parametrize("field", ["writer_id", "sequence", "advance"])
def test_a_write_field_that_is_not_served_is_never_ignored(wire, field):
    with refused("unsupported", field):
        wire.act("erase", table="trips", filter="id = 1", **{field: 0})


def test_other_features_that_are_not_served_say_so(wire):
    with refused("unsupported", "criteria"):
        list(wire.client.list_flights(b"sales.*"))
    with refused("unsupported", "DoExchange"):
        wire.client.do_exchange(command(table="trips"))[0].close()


@pytest.mark.parametrize(
    ("error", "code", "words"),
    [
        (MemoryError(), "busy", "ran out of memory"),
        (pa.ArrowMemoryError("malloc failed"), "busy", "ran out of memory"),
        (OSError(errno.EMFILE, "/a/path"), "storage", "Too many open files"),
    ],
)
def test_a_failure_of_the_machine_is_named(wire, name, monkeypatch, error, code, words):
    def fail(*_):
        raise error

    wire.create_trips(name, (1, "sf", 1, 10.0))
    with monkeypatch.context() as broken:
        broken.setattr(ParquetFooter, "read", fail)
        with refused(code, words):
            wire.rows(name)
        with refused(code, words):
            query(wire, f"SELECT sum(fare) FROM {name}")
        with refused(code, words):
            wire.put(trips((1, "sf", 2, 20.0)), table=name, operation="upsert")
    assert wire.rows(name) == [(1, "sf", 1, 10.0)]
