"""SIGTERM to a real server."""

import json

import pyarrow as pa
import pytest

from hudi_flight_engine import Table
from tests.processes.control import wait_until
from tests.server.http.served import served
from tests.support.server import COMMIT, command, refused, ticket, trips, tuples

pytestmark = pytest.mark.processes

NEVER = {"commit_interval_ms": 3_600_000}


def begin(server, **request):
    """An upload that the server has taken up."""
    before = server.metrics()["rows_total received"]
    descriptor = command(table="t", operation="append", **request)
    writer, replies = server.wire.client.do_put(descriptor, trips().schema)
    writer.write(trips((int(before), "sf", 1, 1.0)))
    wait_until(lambda: server.metrics()["rows_total received"] > before)
    return writer, lambda: json.loads(replies.read().to_pybytes())


def stored_ids(warehouse):
    return [row[0] for row in tuples(Table.open(warehouse / "t").scan().to_arrow())]


def test_what_was_sent_is_committed_and_new_calls_are_busy(tmp_path):
    with served(tmp_path, tmp_path / "log", "--shutdown-timeout", 100) as server:
        server.wire.create_trips("t")
        follower = server.wire.client.do_get(ticket(table="t", query="changes", follow=True))
        upload, upload_reply = begin(server)
        stream, stream_reply = begin(server, stream=NEVER)
        for id in range(2, 200):  # many of which are still on their way at the signal
            stream.write(trips((id, "sf", 1, 1.0)))
        server.process.terminate()

        wait_until(lambda: server.health() == "NOT_SERVING")
        assert (server.get("/readyz")[0], server.get("/healthz")[0]) == (503, 200)
        assert stream_reply()["num_inserts"] == 199
        assert stream_reply()["error"].startswith("[busy]")
        with refused("busy", "shutting down"):
            server.wire.rows("t")
        with refused("busy", "stopping"):
            follower.read_all()
        with upload:
            upload.write_metadata(COMMIT)
            upload.done_writing()
            assert upload_reply()["num_inserts"] == 1

        assert server.process.wait(60) == 0  # though the stream's client has not hung up
        assert "cut off" not in str(server.events())
        assert stored_ids(tmp_path) == list(range(200))


def test_a_stalled_upload_is_cut_off_and_commits_nothing(tmp_path):
    with served(tmp_path, tmp_path / "log", "--shutdown-timeout", 0.2) as server:
        server.wire.create_trips("t")
        upload, _ = begin(server)
        server.process.terminate()
        assert server.process.wait(60) == 0
        with pytest.raises(pa.ArrowException):
            upload.close()
        assert "cut off 1 calls" in str(server.events())
        assert stored_ids(tmp_path) == []
