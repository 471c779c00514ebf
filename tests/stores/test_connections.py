"""A connection whose calls go in turn to two servers of a warehouse in an object store."""

from contextlib import ExitStack
from itertools import cycle

import pytest

from hudi_flight_server.server import Server
from tests.support.access import new_cookie, query, wire_with
from tests.support.server import tuples

pytestmark = pytest.mark.stores


def test_a_connection_goes_on_through_any_server(emulator):
    location, cookie = emulator.location(), new_cookie()
    with ExitStack() as stack:
        wires = []
        for _ in range(2):
            server = Server(location.uri, storage_options=location.options, maintenance=False)
            wires.append(wire_with(stack.enter_context(server).url, None, cookie=cookie))
            stack.enter_context(wires[-1].client)
        script = (
            "CREATE TABLE s.t AS SELECT 1 AS id; USE s; CREATE TEMP TABLE t AS SELECT 2 AS id; "
            "CREATE OR REPLACE TEMP TABLE t PRIMARY KEY (id) AS FROM t; "
            "BEGIN; INSERT INTO s.t FROM t; INSERT INTO t VALUES (3); COMMIT"
        )
        for wire, statement in zip(cycle(wires), script.split("; ")):
            query(wire, statement)
        assert tuples(query(wires[0], "FROM t")) == [(2,), (3,)]
        wires[1].act("close_connection")
        assert tuples(query(wires[0], "FROM s.t")) == [(1,), (2,)]
        assert wires[0].act("list_trash") == {"entries": []}
    assert location.storage().paths_under(".connections") == []
