"""Metrics, health and the log of one real server."""

import json
import logging
import os
import subprocess
import sys

import grpc
import pytest

from hudi_flight_engine import Table
from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.runtime import counters
from hudi_flight_server.core import logs
from hudi_flight_server.http.monitor import Monitor
from hudi_flight_server.settings import Settings
from tests.processes.control import wait_until
from tests.server.http.served import served
from tests.support.server import command, name, refused, ticket, trips
from tests.support.tables import create, rows

__all__ = ["name"]

HOSTILE = 'a"\n\x1b[2J level=error \u2028'
SECRET = "a-secret-of-the-store"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    options = "--no-maintenance", "--storage-option", f"secret={SECRET}"
    with served(folder / "warehouse", folder / "log", *options) as one:
        yield one


def growth(server, before):
    return {key: value - before.get(key, 0) for key, value in server.metrics().items()}


def test_a_running_server_is_healthy(server):
    assert server.health() == server.health("arrow.flight.protocol.FlightService") == "SERVING"
    assert server.get("/readyz") == server.get("/healthz") == (200, "ok\n")
    assert server.get("/other")[0] == 404
    with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
        server.health("other")


def test_metrics_count_what_was_done(server, name):
    before, wire = server.metrics(), server.wire
    wire.create_trips(name, (1, "sf", 1, 1.0), (2, "sf", 1, 1.0))
    wire.put(trips((1, "sf", 2, 2.0)), table=name, operation="upsert")
    assert wire.rows(name) == wire.rows(name)
    with refused("not_found"):
        wire.get(table="missing")

    grown = growth(server, before)
    expected = {
        "calls_total ok read": 2,
        "calls_total not_found read": 1,
        "calls_total ok write": 2,
        "call_seconds_count read": 3,
        "rows_total received": 3,
        "rows_total sent": 4,
        "commits_total write": 3,
        "changed_rows_total insert": 2,
        "changed_rows_total update": 1,
        "backlog_log_files all": 1,
        "open_tables": 1,
    }
    assert {key: grown[key] for key in expected} == expected
    for key in ("bytes_total sent", "cache_lookups_total hit", "cache_bytes"):
        assert grown[key] > 0
    wire.act("compact", table=name)
    grown = growth(server, before)
    assert (grown["commits_total service"], grown["backlog_log_files all"]) == (1, 0)


def test_an_open_stream_is_counted_as_it_goes(server, name):
    server.wire.create_trips(name)
    before = server.metrics()
    descriptor = command(table=name, operation="append", stream={"commit_rows": 1})
    writer, replies = server.wire.client.do_put(descriptor, trips().schema)
    with writer:
        writer.write(trips((1, "sf", 1, 1.0)))
        replies.read()
        during = growth(server, before)
    assert (during["running_calls stream"], during["rows_total received"]) == (1, 1)
    assert growth(server, before)["rows_total received"] == 1


def test_a_clients_text_is_no_label_and_one_field_of_the_log(server):
    with refused("invalid_request"):
        server.wire.act(f"hostile{HOSTILE}{SECRET}")
    assert "hostile" not in server.get("/metrics")[1]
    wait_until(lambda: "hostile" in str(server.events()))
    assert f"hostile{HOSTILE}***" in server.events()[-1]["error"]


def test_the_log_has_the_id_that_the_client_was_given(server, name):
    server.wire.create_trips(name, (1, "sf", 1, 1.0))
    address = server.wire.url.removeprefix("grpc://")
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        raw = ticket(table=name).serialize()
        call = channel.unary_stream("/arrow.flight.protocol.FlightService/DoGet")(raw)
        list(call)
        request_id = dict(call.initial_metadata())["x-request-id"]
    wait_until(lambda: request_id in str(server.events()))
    (event,) = [one for one in server.events() if one.get("request_id") == request_id]
    expected = {"level": "info", "kind": "read", "tables": name, "code": "ok", "rows_sent": 1}
    assert expected.items() <= event.items()


def test_hostile_text_stays_within_its_line_and_field():
    error = ValueError(HOSTILE + SECRET)
    record = logging.makeLogRecord(
        {"levelname": "ERROR", "msg": HOSTILE, "exc_info": (ValueError, error, None)}
    )
    text = logs.LogFormatter("text", [SECRET]).format(record)
    first, *traceback = text.splitlines()
    assert first.endswith(f"Z level=error message={json.dumps(HOSTILE)}")
    assert [line[:4] for line in traceback] == ["    "] * 3
    assert text.replace("\n", "").isprintable()
    assert SECRET not in text


def test_a_log_that_nobody_reads_stalls_nothing(monkeypatch):
    reading, writing = os.pipe()
    with open(reading) as pipe, open(writing, "w") as stderr, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stderr)
        patch.setattr(logs, "_MAX_QUEUED_LINES", 10)
        writer = logs.LogWriter()
        for _ in range(100):
            writer.emit(logging.makeLogRecord({"msg": "x" * 100_000}))
        assert writer.num_dropped >= 89
        for _ in range(100 - writer.num_dropped):
            assert len(pipe.readline()) == 100_001
        assert writer.finish(60)


@pytest.mark.parametrize("port", ["metrics", "health"])
def test_a_port_in_use_is_explained(port):
    first = Monitor(Settings(warehouse="w", **{f"{port}_port": 0}), int)
    taken = int(first.urls[port].rpartition(":")[2])
    with pytest.raises(InvalidRequestError, match=f"--{port}-port; is the port in use"):
        Monitor(Settings(warehouse="w", **{f"{port}_port": taken}), int)
    first.close()


def test_a_conflict_is_counted(tmp_path, monkeypatch):
    table = create(tmp_path)
    rivals = [Table.open(tmp_path / "t")]
    lock, before = table._context.lock, counters.CONFLICTS.read()["retried"]
    held = lock.held

    def after_a_rival(**options):
        if rivals:
            rivals.pop().upsert(rows((1, 1, "theirs")))
        return held(**options)

    monkeypatch.setattr(lock, "held", after_a_rival)
    assert table.upsert(rows((1, 2, "ours"))).num_updates == 1
    assert counters.CONFLICTS.read()["retried"] == before + 1


def test_the_ports_cost_no_import_when_they_are_off():
    served = "hudi_flight_server.server, hudi_flight_server.http.monitor"
    code = f"import sys, hudi_flight_tools.cli, {served}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "hudi_flight_server.http.monitor" in loaded
    assert not {"prometheus_client", "grpc"} & set(loaded)
