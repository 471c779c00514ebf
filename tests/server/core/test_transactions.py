"""Staged transactions: begin, parts, commit and abort."""

import pytest

from tests.support.server import refused, serving, trips

ROWS = [(1, "sf", 1, 10.0), (2, "nyc", 1, 20.0)]


@pytest.fixture
def begun(wire, name):
    """The fields that name an open transaction."""
    wire.create_trips(name)
    return {"table": name, **wire.act("begin", table=name)}


def stage(wire, begun, *rows):
    return wire.put(trips(*rows), operation="upsert", **begun)["part"]


def test_the_named_parts_of_several_servers_make_one_commit(wire, warehouse, name, begun):
    with serving(warehouse) as other:
        parts = [stage(wire, begun, ROWS[0]), stage(other, begun, ROWS[1])]
        stage(other, begun, (3, "sf", 1, 30.0))
        assert wire.rows(name) == []
        result = other.act("commit", parts=parts, message="load", **begun)
    assert wire.act("commit", parts=parts, **begun) == result | {"duplicate": True}
    assert wire.rows(name) == ROWS
    _, commit = wire.act("timeline", table=name)["instants"]
    assert (commit["num_inserts"], commit["message"]) == (2, "load")


def test_a_missing_part_fails_the_commit_and_leaves_it_open(wire, name, begun):
    part = stage(wire, begun, *ROWS)
    with refused("not_found", "lost"):
        wire.act("commit", parts=[part, "lost"], **begun)
    assert wire.rows(name) == []
    assert wire.act("commit", parts=[part], **begun)["num_inserts"] == 2


def test_an_aborted_transaction_takes_no_part_and_no_commit(wire, warehouse, name, begun):
    part = stage(wire, begun, *ROWS)
    assert wire.act("abort", **begun) == {"transaction": begun["transaction"]}
    with refused("not_found", "no open transaction"):
        stage(wire, begun, *ROWS)
    with refused("not_found", "no open transaction"):
        wire.act("commit", parts=[part], **begun)
    assert not list((warehouse / name).rglob("*.arrow"))


def test_a_committed_transaction_cannot_be_aborted(wire, begun):
    wire.act("commit", parts=[stage(wire, begun, *ROWS)], **begun)
    with refused("already_exists", "committed"):
        wire.act("abort", **begun)


@pytest.mark.parametrize("field", [{"create": {}}, {"message": "hi"}, {"request_id": "once"}])
def test_a_part_refuses_the_fields_of_a_commit(wire, begun, field):
    with refused("invalid_request", *field):
        wire.put(trips(*ROWS), operation="append", **begun, **field)


def test_an_id_cannot_name_a_path(wire, name, begun):
    with refused("invalid_request", "cannot name a transaction"):
        wire.act("abort", table=name, transaction="../..")
