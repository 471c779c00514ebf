"""The token file, logging in, and what happens when the file changes."""

import base64
import hashlib
import json
import logging
import subprocess
from pathlib import Path

import pytest
from adbc_driver_flightsql import dbapi
from pyarrow import flight
from typer.main import get_command

import hudi_flight
from hudi_flight_server.core import auth
from hudi_flight_server.core.auth import parse_users
from hudi_flight_server.server import Server
from hudi_flight_server.settings import SettingError
from hudi_flight_tools.cli import app
from tests.processes.control import wait_until
from tests.server.core.test_streams import Stream, record
from tests.server.sql.test_jdbc import DRIVER
from tests.support.access import make_token, replace_file, wire_as, wire_with, write_users
from tests.support.server import refused, ticket, trips

TOKEN = make_token("etl")
ALL = {"*": "admin"}
ROW = (1, "sf", 1, 10.0)


@pytest.fixture
def file(tmp_path):
    return write_users(tmp_path / "users.toml", etl=ALL, admin=ALL)


@pytest.fixture
def url(tmp_path, file, monkeypatch, caplog):
    monkeypatch.setattr(auth, "_POLL_SECONDS", 0.01)
    caplog.set_level(logging.DEBUG, "hudi_flight_server")
    roots = {"out": tmp_path / "out"}
    with Server(
        tmp_path / "lake", token_file=file, export_roots=roots, maintenance=False
    ) as server:
        wire_as(server.url, "admin").create_trips("trips", ROW)
        yield server.url
    assert not [one for one in caplog.get_records("call") if "s3cret" in repr(vars(one))]


def basic(text):
    return "Basic " + base64.b64encode(text.encode()).decode()


def is_admitted(wire):
    try:
        return wire.rows("trips") == [ROW]
    except flight.FlightUnauthenticatedError:
        return False


def test_headers(url):
    good = [f"Bearer {TOKEN}", f"bearer  {TOKEN}", basic(f"etl:{TOKEN}")]
    good.append(basic(f"etl:{TOKEN}").rstrip("="))
    digest = hashlib.sha256(TOKEN.encode()).hexdigest()
    bad = [TOKEN, "Bearer", f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}x", f"Bearer {digest}"]
    bad += [
        basic(f"admin:{TOKEN}"),
        basic(TOKEN),
        basic("etl:"),
        "Basic !",
        "Basic /w==",
        "Basic a",
    ]
    assert [header for header in good + bad if is_admitted(wire_with(url, header))] == good
    with pytest.raises(flight.FlightUnauthenticatedError) as caught:
        wire_with(url, f"Token {TOKEN}").rows("trips")
    assert TOKEN not in str(caught.value)


def test_a_login_holds_on_another_server(url, tmp_path, file):
    with flight.connect(url) as client:
        header = client.authenticate_basic_token("etl", TOKEN)
        with refused("unauthenticated"):
            client.authenticate_basic_token("etl", "wrong")
    with Server(tmp_path / "lake", token_file=file) as other:
        assert is_admitted(wire_with(other.url, header[1].decode()))


def test_a_server_with_no_users_takes_any_login(tmp_path):
    with Server(tmp_path) as server, flight.connect(server.url) as client:
        options = flight.FlightCallOptions(headers=[client.authenticate_basic_token("a", "b")])
        assert list(client.list_flights(options=options)) == []


def test_adbc_and_our_client_log_in(url):
    bearer = {"adbc.flight.sql.authorization_header": f"Bearer {TOKEN}"}
    for options in (bearer, {"username": "etl", "password": TOKEN}):
        with dbapi.connect(url, options, autocommit=True) as db, db.cursor() as cursor:
            assert cursor.execute("SELECT id FROM trips").fetchall() == [(1,)]
    with pytest.raises(Exception, match=r"\[unauthenticated\]"):
        dbapi.connect(url, {"username": "etl", "password": "wrong"}, autocommit=True)
    with hudi_flight.connect(url, token=TOKEN) as db:
        assert db.table("trips").history()[-1].user == "admin"


def test_every_command_that_reaches_a_server_takes_a_token():
    def lacking(group):
        for name, command in group.commands.items():
            if hasattr(command, "commands"):
                yield from lacking(command)
            elif not any("--token" in parameter.opts for parameter in command.params):
                yield name

    assert sorted(lacking(get_command(app))) == ["check", "demo", "serve"]


@pytest.mark.sql
def test_jdbc_logs_in(url):
    address = url.replace("grpc:", "jdbc:arrow-flight-sql:") + "/?useEncryption=false&"
    logins = [f"token={TOKEN}", f"user=etl&password={TOKEN}", "token=wrong", "user=etl&password=x"]
    command = ["java", "--add-opens=java.base/java.nio=ALL-UNNAMED", "-XX:TieredStopAtLevel=1"]
    command += ["-cp", DRIVER, Path(__file__).with_name("Login.java")]
    command += [address + login for login in logins]
    run = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert run.stdout.split() == ["sf", "sf", "unauthenticated", "unauthenticated"], run.stderr


def test_a_token_is_replaced_with_no_restart(url, file):
    digest = hashlib.sha256(b"s3cret: new").hexdigest().upper()
    old, new = wire_as(url, "etl"), wire_with(url, basic("etl:s3cret: new"))
    entry = f"[[user]]\nname = 'etl'\ntoken_sha256 = '{digest}'\naccess = {{ trips = 'read' }}\n"
    replace_file(file, file.read_text() + entry)
    wait_until(lambda: is_admitted(new))
    assert is_admitted(old)
    replace_file(file, entry)
    wait_until(lambda: not is_admitted(old))
    assert is_admitted(new)


def test_a_broken_or_missing_file_keeps_the_users(url, file, caplog):
    replace_file(file, f"[[user]]\ntoken = {TOKEN}\n")
    wait_until(lambda: "is not valid TOML at line 2" in caplog.text)
    file.unlink()
    wait_until(lambda: "cannot read" in caplog.text)
    assert is_admitted(wire_as(url, "etl"))
    write_users(file, late=ALL)
    wait_until(lambda: is_admitted(wire_as(url, "late")))


@pytest.mark.parametrize(
    ("left", "code"), [({}, "unauthenticated"), ({"etl": {"other": "admin"}}, "denied")]
)
def test_revoking_ends_idle_followers_and_streams(url, file, left, code, monkeypatch):
    received = record(monkeypatch, "add")
    etl, admin = wire_as(url, "etl"), wire_as(url, "admin")
    follow = ticket(table="trips", query="changes", follow=True)
    revoked, still_allowed = etl.client.do_get(follow), admin.client.do_get(follow)
    with Stream(etl, "trips") as stream:
        stream.send(2, commit=True)
        assert stream.reply()["num_inserts"] == 1
        stream.send(3)
        wait_until(lambda: len(received) == 2)  # only then is the stream idle
        write_users(file, admin=ALL, **left)
        assert stream.reply()["error"].startswith(f"[{code}] ")
    with refused(code):
        revoked.read_all()
    admin.put(trips((4, "sf", 1, 1.0)), table="trips", operation="append")
    seen = []
    while 4 not in seen:
        seen += still_allowed.read_chunk().data["id"].to_pylist()
    still_allowed.cancel()
    assert sorted(seen) == [1, 2, 4]


@pytest.mark.parametrize(
    ("left", "code"), [({}, "unauthenticated"), ({"etl": {"*": "write"}}, "denied")]
)
def test_revoking_ends_an_idle_export(url, file, left, code):
    body = ticket(table="trips", query="changes", follow=True, to="out/trips", timeout=1).ticket
    options = flight.FlightCallOptions(timeout=60)
    results = wire_as(url, "etl").client.do_action(flight.Action("export", body), options)
    while not json.loads(next(results).body.to_pybytes())["files"]:
        pass
    write_users(file, admin=ALL, **left)
    with refused(code):
        list(results)


USER = "[[user]]\nname = 'etl'\ntoken = 's3cret'\naccess = { '*' = 'read' }\n"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (USER.replace("[[user]]", "[[users]]"), "only [[user]]"),
        (USER.replace("[[user]]", "[user]"), "only [[user]]"),
        (USER.replace("access", "acess"), 'did you mean "access"'),
        (USER + "s3cret = 1", "the keys are"),
        (USER + USER, "user 2: an earlier user has the same token"),
        (USER + "token_sha256 = 's3cret'", "exactly one"),
        (USER.replace("token", "token_sha256"), "64 hexadecimal"),
        (
            USER.replace("token = 's3cret", f"token_sha256 = '{hashlib.sha256().hexdigest()}"),
            "empty",
        ),
        (USER.replace("'s3cret'", "''"), "printable ASCII"),
        (USER.replace("'s3cret'", "'s3cret '"), "printable ASCII"),
        (USER.replace("'etl'", '"a\\nb"'), '"name"'),
        (USER.replace("'etl'", "'a:b'"), '"name"'),
        (USER.replace("'read'", "'s3cret'"), '"access"'),
        (USER.replace("'*'", "sales.trips"), "quoted patterns"),
        (USER.replace("'s3cret'", "s3cret"), "not valid TOML at line 3"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_a_fault_in_the_file_is_named_and_no_token_is(text, words):
    with pytest.raises(SettingError) as caught:
        parse_users(text.encode(), "users.toml")
    assert words in str(caught.value)
    assert "s3cret" not in str(caught.value)
