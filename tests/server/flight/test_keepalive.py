"""Long SQL changes behind a proxy that closes idle connections, and the port of `--keepalive`."""

import os
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from threading import Event
from types import SimpleNamespace

import pyarrow as pa
import pytest
from pyarrow import flight
from sqlglot import exp

import hudi_flight
from hudi_flight import _keepalive
from hudi_flight.protocol.connections import KEEPALIVE_HEADER
from hudi_flight.protocol.requests import encode_statement
from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_server.server import Server
from hudi_flight_server.sql import runner
from tests.server.flight.test_tls import is_served
from tests.server.sql.test_jdbc import DRIVER
from tests.support.relay import Relay
from tests.support.server import Wire, serving, trips
from tests.support.sql import connected

IS_REAL = bool(os.environ.get("REAL_INTERVALS"))
IDLE_LIMIT, PING_SECONDS, CHANGE_SECONDS = (60, 20, 100) if IS_REAL else (10, 0.2, 14)
PINGING = [
    ("grpc.keepalive_time_ms", 10_000 if IS_REAL else 100),
    ("grpc.http2.max_pings_without_data", 0),
]


# Long changes


def by_our_client(url, change):
    with hudi_flight.connect(url, retries=0) as db:
        return db.sql(change).to_arrow()["count"][0].as_py()


def by_adbc(url, change):
    with connected(url) as sql:
        return sql.update(change)


def by_jdbc(url, change):
    url = url.replace("grpc:", "jdbc:arrow-flight-sql:") + "/?useEncryption=false"
    options = ["--add-opens=java.base/java.nio=ALL-UNNAMED", "-XX:TieredStopAtLevel=1"]
    source = Path(__file__).with_name("LongChange.java")
    command = ["java", *options, "-cp", DRIVER, source, url, change]
    run = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stdout + run.stderr
    return int(run.stdout)


def by_pyarrow(url, change, options=None):
    with flight.connect(url, generic_options=options) as client:
        descriptor = flight.FlightDescriptor.for_command(encode_statement(change))
        (endpoint,) = client.get_flight_info(descriptor).endpoints
        return client.do_get(endpoint.ticket).read_all()["count"][0].as_py()


def by_pyarrow_with_pings(url, change):
    return by_pyarrow(url, change, PINGING)


CLIENTS = [by_our_client, by_adbc, by_jdbc, by_pyarrow, by_pyarrow_with_pings]


@pytest.fixture(scope="module")
def changes(tmp_path_factory):
    """The outcomes by client and `--keepalive`. They run side by side, since they mostly wait."""

    def run_slowly(*arguments):
        time.sleep(CHANGE_SECONDS)
        return run_update(*arguments)

    def run(client, wire):
        wire.create_trips(name := client.__name__, (1, "sf", 1, 10.0))
        with Relay(wire.url, IDLE_LIMIT) as relay:
            count = client(relay.url, f"UPDATE {name} SET fare = fare + 1")
        return count, wire.rows(name)

    run_update = runner._HANDLERS[exp.Update]
    with (
        pytest.MonkeyPatch.context() as patch,
        serving(tmp_path_factory.mktemp("plain")) as plain,
        serving(tmp_path_factory.mktemp("pinging"), keepalive=PING_SECONDS) as pinging,
        ThreadPoolExecutor(len(CLIENTS) + 2) as pool,
    ):
        patch.setitem(runner._HANDLERS, exp.Update, run_slowly)
        if not IS_REAL:
            patch.setattr(_keepalive, "_CALL_INTERVAL_SECONDS", 0.5)
        cases = [(client, True) for client in CLIENTS] + [(by_our_client, False), (by_adbc, False)]
        return {case: pool.submit(run, case[0], pinging if case[1] else plain) for case in cases}


@pytest.mark.sql
@pytest.mark.parametrize("client", CLIENTS)
def test_with_keepalive_the_long_change_of_any_client_survives(changes, client):
    assert changes[client, True].result() == (1, [(1, "sf", 1, 11.0)])


@pytest.mark.sql
def test_without_it_only_our_client_keeps_its_connection(changes):
    assert changes[by_our_client, False].result() == (1, [(1, "sf", 1, 11.0)])
    with pytest.raises(Exception, match="Unavailable"):
        changes[by_adbc, False].result()


def test_a_clients_keepalive_call_is_no_request(tmp_path):
    kinds = SimpleQueue()
    observer = SimpleNamespace(began=lambda call: kinds.put(call.kind), ended=lambda call: None)
    with Server(tmp_path, observers=[observer]) as server, flight.connect(server.url) as client:
        marked = flight.FlightCallOptions(headers=[(KEEPALIVE_HEADER.encode(), b"true")])
        assert client.list_actions(marked) == []
        assert kinds.empty()
        assert client.list_actions()
        assert kinds.get_nowait() == "list_actions"


# The port


def test_rows_pass_unchanged_among_many_pings(tmp_path):
    rows = pa.table({"id": range(64), "blob": [os.urandom(100_000) for _ in range(64)]})
    with Server(tmp_path, keepalive=0.01) as server, hudi_flight.connect(server.url) as db:
        assert db.create_table("t", rows, key="id").scan().to_arrow().sort_by("id") == rows
    with Server(tmp_path, keepalive=0.01) as server, connected(server.url) as sql:
        assert sql.table("SELECT * FROM t ORDER BY id") == rows


def test_an_upload_that_is_cut_off_commits_nothing(tmp_path):
    began, ended = Event(), Event()
    observer = SimpleNamespace(
        began=lambda call: call.kind == "write" and began.set(),
        ended=lambda call: call.kind == "write" and ended.set(),
    )
    rows = trips((1, "sf", 1, 10.0))
    with serving(tmp_path, keepalive=20, observers=[observer]) as wire, Relay(wire.url) as relay:
        wire.create_trips("t")
        with flight.connect(relay.url) as client:
            writer, _ = client.do_put(flight.FlightDescriptor.for_path("t"), rows.schema)
            writer.write(rows)
            assert began.wait(60)
            relay.cut()
            assert ended.wait(60)
            with pytest.raises(flight.FlightUnavailableError):
                writer.close()
        assert wire.rows("t") == []


def test_mutual_tls_holds(tmp_path, pem):
    files = {"tls_cert": "server.crt", "tls_key": "server.key", "tls_client_ca": "client.crt"}
    trust = {"tls_root_certs": pem / "server.crt"}
    with Server(tmp_path, keepalive=20, **{key: pem / one for key, one in files.items()}) as server:
        for owner, is_admitted in [("client", True), ("other", False)]:
            own = {"cert_chain": pem / f"{owner}.crt", "private_key": pem / f"{owner}.key"}
            assert is_served(server.url, **trust, **own) == is_admitted
        assert not is_served(server.url, **trust)
        assert not is_served(server.url.replace("+tls", ""))


def test_closing_ends_open_connections_and_leaves_no_socket(tmp_path, monkeypatch):
    (temporary := tmp_path.parent / "sockets").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    with Server(tmp_path, keepalive=20) as server:
        silent = socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])))
        client = Wire(server.url).client
        assert client.list_actions()
        assert [one.stat().st_mode & 0o777 for one in temporary.glob("hudi-socket-*")] == [0o700]
    with silent, client:
        assert silent.recv(1) == b""
        with pytest.raises(flight.FlightUnavailableError):
            client.list_actions()
    assert list(temporary.glob("hudi-socket-*")) == []


def test_a_port_in_use_is_refused(tmp_path, wire):
    with pytest.raises(InvalidRequestError, match=r"cannot listen on .* for --port"):
        Server(tmp_path, keepalive=20, port=wire.url.rpartition(":")[2])
