"""The HTTP port itself: tokens, TLS, other sites' pages, limits, logs and shutdown."""

import base64
import errno
import json
import logging
import socket
import ssl
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from urllib.parse import urlsplit

import pytest

from hudi_flight_engine import errors
from hudi_flight_engine.spi import AccessDeniedError
from hudi_flight_server.server import Server
from tests.server.http.web import V1, ask, connect, send, serving_http, table_path
from tests.support.access import make_token, write_users
from tests.support.server import Wire, refused


class Observer:
    """Records the calls that end. It holds up listings, or fails all calls, if it is told to."""

    def __init__(self):
        self.calls = SimpleQueue()
        self.error = None
        self.held = SimpleQueue()
        self.may_list = threading.Event()
        self.may_list.set()

    def began(self, context):
        if self.error:
            raise self.error
        if context.kind == "iceberg_list" and not self.may_list.is_set():
            self.held.put(context)
            assert self.may_list.wait(60)

    def ended(self, context):
        self.calls.put(context)

    def hold_listings(self, pool, server, count):
        self.may_list.clear()
        answers = [pool.submit(ask, server, "/namespaces") for _ in range(count)]
        for _ in answers:
            self.held.get(timeout=60)
        return answers


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving_http(tmp_path_factory.mktemp("open"), max_request_size="1KiB") as server:
        yield server


@pytest.fixture
def users(tmp_path):
    return write_users(tmp_path / "users.toml", etl={"*": "read"}, other={"*": "read"})


def address_of(server):
    url = urlsplit(server.http_url)
    return url.hostname, url.port


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_listening(server):
    with socket.socket() as probe:
        return probe.connect_ex(address_of(server)) == 0


# Listening


def test_the_port_is_off_by_default_and_aiohttp_is_not_loaded(tmp_path):
    script = (
        "import sys; from hudi_flight_server.server import Server\n"
        "with Server(sys.argv[1]) as server: print(server.http_url, 'aiohttp' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert done.stdout == "None False\n", done.stderr


def test_a_port_in_use_is_named_and_frees_the_flight_port(tmp_path, server):
    with Server(tmp_path) as first:
        flight_port = urlsplit(first.url).port
    with pytest.raises(errors.InvalidRequestError, match="--http-port; is the port in use"):
        Server(tmp_path, port=flight_port, http_port=address_of(server)[1])
    with Server(tmp_path, port=flight_port) as again:
        assert again.url == first.url


def test_an_unknown_path_says_what_is_served(server):
    with connect(server) as connection:
        for path in ("/", "/v1/config", "/icebergs", "/%0A"):
            answer = send(connection, path)
            assert answer.status == 404
            assert answer.body == b"[not_found] no such path; this port serves /iceberg\n"


def test_a_connection_serves_many_requests_even_after_a_body_that_was_not_read(server):
    with connect(server) as connection:
        assert send(connection, f"{V1}/config").status == 200
        first = connection.sock
        assert send(connection, f"{V1}/namespaces", "POST", body=b"x" * 1000).status == 403
        assert send(connection, V1 + table_path("none"), "HEAD").body == b""
        assert send(connection, f"{V1}/config").status == 200
        assert connection.sock is first


def test_a_client_that_stalls_is_cut_off(tmp_path):
    with (
        serving_http(tmp_path, idle_timeout=0.05) as server,
        socket.create_connection(address_of(server), timeout=60) as client,
    ):
        client.sendall(b"GET /iceberg/v1/config HTTP/1.1\r\nHost: loc")
        try:
            rest = client.recv(100)
        except ConnectionResetError:  # it was cut off before it had sent even that
            rest = b""
        assert rest == b""


# Tokens


def test_with_no_token_file_any_token_will_do(server):
    assert ask(server, "/config", headers={"Authorization": "Bearer None"}).status == 200


def test_a_token_is_needed_on_every_path(tmp_path, users):
    wrong = ("Bearer None", "Bearer", "Bearer caf\xe9", "Basic \xff", "Digest x", None)
    with serving_http(tmp_path / "lake", token_file=users) as server:
        for path in ("/config", "/namespaces", table_path("t"), "/nonsense"):
            for value in wrong:
                answer = ask(server, path, headers={"Authorization": value} if value else {})
                assert "[unauthenticated]" in answer.refusal(401, "NotAuthorizedException")
                assert answer.headers["WWW-Authenticate"] == "Bearer"
        assert ask(server, "/config", user="etl").status == 200
        login = base64.b64encode(f"etl:{make_token('etl')}".encode()).decode()
        assert ask(server, "/config", headers={"Authorization": f"Basic {login}"}).status == 200


def test_a_revoked_token_stops_working_on_an_open_connection(tmp_path, users):
    with serving_http(tmp_path / "lake", token_file=users) as server, connect(server) as connection:
        assert send(connection, f"{V1}/config", user="etl").status == 200
        assert send(connection, f"{V1}/config").status == 401
        write_users(users, other={"*": "read"})
        wait_until(lambda: send(connection, f"{V1}/config", user="etl").status == 401)
        assert send(connection, f"{V1}/config", user="other").status == 200


def test_a_malformed_request_does_not_get_its_token_logged(server, caplog):
    caplog.set_level(logging.INFO)
    for token in ("s3cret" * 2000, "s3cret\x00"):
        with socket.create_connection(address_of(server), timeout=60) as client:
            client.sendall(f"GET / HTTP/1.1\r\nAuthorization: Bearer {token}\r\n\r\n".encode())
            assert client.recv(100).split()[1] == b"400"
    assert caplog.text.count("not valid HTTP") == 2
    assert "s3cret" not in caplog.text


# The pages of other sites


@pytest.mark.parametrize("host", ["localhost", "LocalHost:1", "127.0.0.1:80", "[::1]:8818"])
def test_the_names_of_loopback_are_served(server, host):
    assert ask(server, "/config", headers={"Host": host}).status == 200
    assert ask(server, "/config", headers={"Host": host, "Origin": f"http://{host}"}).status == 200


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "site.example"},
        {"Host": "site.example:8818", "Origin": "http://site.example:8818"},
        {"Host": "localhost.site.example"},
        {"Host": "127.0.0.1.site.example"},
        {"Origin": "http://site.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
    ],
    ids=str,
)
def test_another_site_is_refused(server, headers):
    answer = ask(server, "/namespaces", headers=headers)
    assert "no --token-file" in answer.refusal(403, "ForbiddenException")
    assert "Access-Control-Allow-Origin" not in answer.headers


def test_with_tokens_the_server_may_have_any_name(tmp_path, users):
    with serving_http(tmp_path / "lake", token_file=users) as server:
        assert ask(server, "/config", user="etl", headers={"Host": "lake.example"}).status == 200


def test_a_clients_text_stays_text(server):
    answer = ask(server, table_path('<b>"\r\nSet-Cookie: a=b'))
    assert '<b>"\r\nSet-Cookie: a=b' in answer.refusal(404, "NoSuchTableException")
    assert "Set-Cookie" not in answer.headers
    assert answer.headers["X-Content-Type-Options"] == "nosniff"


# TLS


def trusting(authority, own=None):
    context = ssl.create_default_context(cafile=authority)
    if own:
        context.load_cert_chain(own.with_suffix(".crt"), own.with_suffix(".key"))
    return context


def test_tls(tmp_path, pem):
    with serving_http(tmp_path, tls_cert=pem / "server.crt", tls_key=pem / "server.key") as server:
        assert server.http_url.startswith("https://127.0.0.1:")
        with pytest.raises(ssl.SSLCertVerificationError):
            ask(server, "/config", tls=trusting(pem / "other.crt"))
        with pytest.raises(ConnectionError):
            ask(server, "/config")
        with connect(server, trusting(pem / "server.crt")) as idle:
            assert send(idle, f"{V1}/config").status == 200
            server.close()
            assert idle.sock.recv(1) == b""


def test_client_certificates_go_with_tokens(tmp_path, pem, users):
    files = {"tls_cert": pem / "server.crt", "tls_key": pem / "server.key"}
    with serving_http(
        tmp_path / "lake", **files, tls_client_ca=pem / "client.crt", token_file=users
    ) as server:
        for own in (None, pem / "other"):
            with pytest.raises((ssl.SSLError, ConnectionError)):
                ask(server, "/config", tls=trusting(pem / "server.crt", own), user="etl")
        tls = trusting(pem / "server.crt", pem / "client")
        assert ask(server, "/config", tls=tls).status == 401
        assert ask(server, "/config", tls=tls, user="etl").status == 200


# Errors, limits and logs


def test_each_error_code_has_its_status(tmp_path):
    bad, unavailable = (400, "BadRequestException"), (503, "ServiceUnavailableException")
    failed = 500, "InternalServerError"
    expected = {
        errors.InvalidRequestError: bad,
        errors.SchemaMismatchError: bad,
        errors.NotFoundError: (404, "NoSuchTableException"),
        errors.UnsupportedError: (406, "UnsupportedOperationException"),
        errors.AlreadyExistsError: (409, "AlreadyExistsException"),
        errors.HistoryExpiredError: (410, "BadRequestException"),
        errors.TooLargeError: (413, "BadRequestException"),
        errors.ConflictError: unavailable,
        errors.BusyError: unavailable,
        errors.StorageError: unavailable,
        AccessDeniedError: failed,
        errors.CorruptError: failed,
        errors.HudiError: failed,
    }
    assert {one for one in vars(errors).values() if hasattr(one, "code")} <= expected.keys()
    observer = Observer()
    with serving_http(tmp_path, observers=[observer]) as server:
        for kind, (status, type) in expected.items():
            observer.error = kind("the cause")
            answer = ask(server, table_path("t"))
            assert answer.refusal(status, type) == f"[{kind.code}] the cause"
            assert answer.headers["Retry-After"] == ("1" if status == 503 else None)

        observer.error = OSError(errno.ENOSPC, "full", "/private/path")
        assert "private" not in ask(server, "/config").refusal(*unavailable)
        observer.error = KeyError("private")
        answer = ask(server, "/config")
        assert answer.refusal(*failed).endswith(f"details under {answer.headers['X-Request-Id']}")
        assert b"private" not in answer.body


def test_a_large_request_is_refused(server):
    answer = ask(server, f"{table_path('t')}/metrics", "POST", body=b" " * 1025)
    assert "--max-request-size" in answer.refusal(413, "BadRequestException")


def test_observers_see_each_call(tmp_path, users):
    observer = Observer()
    with serving_http(tmp_path / "lake", token_file=users, observers=[observer]) as server:
        answers = ask(server, table_path("sales.t"), user="etl"), ask(server, "/namespaces")
    load, listing = observer.calls.get_nowait(), observer.calls.get_nowait()
    assert [load.id, listing.id] == [answer.headers["X-Request-Id"] for answer in answers]
    assert (load.kind, load.user, load.code) == ("iceberg_load", "etl", "not_found")
    assert load.tables == ["sales.t"]
    assert (listing.kind, listing.user, listing.code) == ("iceberg_list", None, "unauthenticated")


def test_slow_calls_hold_up_no_other_until_max_calls(tmp_path):
    observer = Observer()
    with (
        serving_http(tmp_path, max_calls=50, observers=[observer]) as server,
        ThreadPoolExecutor(50) as pool,
    ):
        try:
            answers = observer.hold_listings(pool, server, 49)
            assert ask(server, "/config").status == 200
            answers += observer.hold_listings(pool, server, 1)
            busy = ask(server, "/config")
            assert "--max-calls" in busy.refusal(503, "ServiceUnavailableException")
            wire = Wire(server.url)
            with wire.client, refused("busy", "--max-calls"):
                wire.act("tables")
        finally:
            observer.may_list.set()
        assert {answer.result().status for answer in answers} == {200}


def test_a_call_whose_client_has_left_is_cancelled(tmp_path):
    observer = Observer()
    observer.may_list.clear()
    with serving_http(tmp_path, observers=[observer]) as server:
        with connect(server) as connection:
            connection.request("GET", f"{V1}/namespaces")
            call = observer.held.get(timeout=60)
        wait_until(call.is_cancelled)
        observer.may_list.set()
    assert observer.calls.get_nowait().code == "cancelled"


def test_a_drain_refuses_new_calls_and_closing_waits_for_the_running(tmp_path):
    observer = Observer()
    with serving_http(tmp_path, observers=[observer]) as server, ThreadPoolExecutor(2) as pool:
        try:
            (running,) = observer.hold_listings(pool, server, 1)
            assert server.drain(0.01) == 1
            answer = ask(server, "/config")
            assert "shutting down" in answer.refusal(503, "ServiceUnavailableException")
            assert (answer.headers["Retry-After"], answer.headers["Connection"]) == ("1", "close")
            closing = pool.submit(server.close)
            wait_until(lambda: not is_listening(server))
            assert not closing.done()
        finally:
            observer.may_list.set()
        assert json.loads(running.result().body)["namespaces"] == [["default"]]
        closing.result()


@pytest.mark.parametrize("is_secure", [False, True])
def test_closing_leaves_no_client_waiting_while_more_keep_coming(tmp_path, pem, is_secure):
    files = {"tls_cert": pem / "server.crt", "tls_key": pem / "server.key"} if is_secure else {}
    tls = trusting(pem / "server.crt") if is_secure else None
    answered = SimpleQueue()

    def keep_asking():
        while True:
            answered.put(ask(server, "/config", tls=tls).status)

    with (
        ThreadPoolExecutor(6) as pool,
        serving_http(tmp_path, **files) as server,
        socket.create_connection(address_of(server), timeout=60) as silent,
    ):
        clients = [pool.submit(keep_asking) for _ in range(6)]
        assert {answered.get(timeout=60) for _ in range(20)} == {200}
        server.close()
        assert silent.recv(1) == b""
    for client in clients:
        assert isinstance(client.exception(), ConnectionError | ssl.SSLError)


def test_closing_leaves_no_thread(tmp_path):
    before = set(threading.enumerate())
    with serving_http(tmp_path) as server:
        assert ask(server, "/config").status == 200
    assert [one for one in set(threading.enumerate()) - before if "http" in one.name] == []
