"""A write that is repeated under its request id takes effect once."""

import pytest

from hudi_flight_engine import Table
from hudi_flight_engine.errors import StorageError
from tests.support.server import TRIP_COLUMNS, refused, serving, trips

ROWS = [(1, "sf", 1, 10.0), (2, "nyc", 1, 20.0)]
RECORD = {"id": 3, "city": "sf", "ts": 1, "fare": 1.0}


@pytest.fixture(scope="module")
def other(warehouse):
    with serving(warehouse) as connected:
        yield connected


@pytest.mark.parametrize("operation", ["append", "upsert", "delete", "overwrite"])
def test_an_upload_is_repeated_safely_on_another_server(wire, other, name, operation):
    wire.create_trips(name, *ROWS)
    request = {"table": name, "operation": operation, "request_id": "once"}
    first = wire.put(trips((1, "sf", 2, 11.0)), **request)
    wire.put(trips((1, "sf", 2, 12.0)), table=name, operation="upsert")
    rows = wire.rows(name)
    assert not first["duplicate"]
    assert other.put(trips((1, "sf", 2, 11.0)), **request) == first | {"duplicate": True}
    assert wire.rows(name) == rows


@pytest.mark.parametrize(
    ("action", "body"),
    [
        ("append", {"records": [RECORD]}),
        ("upsert", {"records": [RECORD]}),
        ("update", {"set": {"fare": "fare + 1"}}),
        ("delete", {"filter": "id = 1"}),
        ("delete", {"keys": [{"record_key": "1", "partition_path": "city=sf"}]}),
    ],
)
def test_an_action_is_repeated_safely_on_another_server(wire, other, name, action, body):
    wire.create_trips(name, *ROWS)
    first = wire.act(action, table=name, request_id="once", **body)
    timeline = wire.act("timeline", table=name)
    assert other.act(action, table=name, request_id="once", **body) == first | {"duplicate": True}
    assert wire.act("timeline", table=name) == timeline


def test_a_repeat_of_a_write_that_changed_nothing_changes_nothing(wire, other, name):
    wire.create_trips(name)
    wire.act("delete", table=name, filter="id = 1", request_id="once")
    wire.put(trips(*ROWS), table=name, operation="append")
    assert other.act("delete", table=name, filter="id = 1", request_id="once")["duplicate"]
    assert wire.rows(name) == ROWS


def test_only_the_request_that_made_a_table_may_make_it_again(wire, other, name):
    request = {"table": name, "schema": TRIP_COLUMNS}
    first = wire.act("create_table", request_id="mine", **request)
    assert other.act("create_table", request_id="mine", **request) == first | {"duplicate": True}
    with refused("already_exists"):
        other.act("create_table", request_id="theirs", **request)


def test_a_first_write_that_fails_keeps_what_another_server_wrote(wire, other, name, monkeypatch):
    def fail_after_another_write(*arguments, **options):
        other.put(trips(ROWS[0]), table=name, operation="upsert")
        raise StorageError("the disk failed")

    create = {"key": ["id"], "if_not_exists": False}
    request = {"table": name, "operation": "append", "create": create, "request_id": "first"}
    with monkeypatch.context() as patch, refused("storage"):
        patch.setattr(Table, "append", fail_after_another_write)
        wire.put(trips(ROWS[1]), **request)
    assert wire.rows(name) == ROWS[:1]
    assert [wire.put(trips(ROWS[1]), **request)["duplicate"] for _ in range(2)] == [False, True]
    assert wire.rows(name) == ROWS


@pytest.mark.parametrize("request_id", ["", "x" * 257])
def test_a_bad_id_is_refused_before_a_table_is_made(wire, warehouse, name, request_id):
    with refused("invalid_request", "request_id"):
        wire.put(trips(*ROWS), table=name, operation="append", create={}, request_id=request_id)
    assert not (warehouse / name).exists()


@pytest.mark.parametrize("action", ["alter_table", "drop_table", "compact"])
def test_an_id_that_would_not_be_remembered_is_refused(wire, name, action):
    with refused("unsupported", "request_id"):
        wire.act(action, table=name, request_id="once")


def test_another_request_under_a_used_id_is_refused(wire, other, name):
    wire.create_trips(name)
    wire.put(trips(ROWS[0]), table=name, operation="upsert", request_id="once")
    with refused("invalid_request", "different request"):
        other.put(trips(ROWS[1]), table=name, operation="upsert", request_id="once")
    for action, body in [("upsert", {"records": [RECORD]}), ("erase", {"filter": "id = 1"})]:
        with refused("invalid_request", "different request"):
            other.act(action, table=name, request_id="once", **body)
    assert wire.rows(name) == ROWS[:1]


def test_records_are_compared_as_they_were_sent(wire, name):
    wire.act("create_table", table=name, schema=[{"name": "id", "type": "int32"}])
    request = {"table": name, "request_id": "once"}
    wire.act("append", records=[{"id": 1}], **request)
    wire.act("alter_table", table=name, retype={"id": "int64"})
    assert wire.act("append", records=[{"id": 1}], **request)["duplicate"]
    with refused("invalid_request", "different request"):
        wire.act("append", records=[{"id": 2}], **request)


@pytest.mark.parametrize("change", [{"key": ["id"]}, {"schema": TRIP_COLUMNS[:2]}])
def test_another_definition_under_the_id_that_made_a_table_is_refused(wire, name, change):
    request = {"table": name, "schema": TRIP_COLUMNS, "request_id": "mine"}
    wire.act("create_table", **request)
    with refused("invalid_request", "different request"):
        wire.act("create_table", **request | change)


def test_the_stored_fingerprint_of_a_creation_never_changes(wire, name):
    """Otherwise a repeat would be refused by a server of another version."""
    columns = [{"name": "id", "type": "bigint"}, {"name": "v", "type": "string"}]
    created = wire.act("create_table", table=name, key=["id"], schema=columns, request_id="once")
    assert created["properties"]["hoodie.flight.creating.fingerprint"] == "b4cdf908bdf3e283"
