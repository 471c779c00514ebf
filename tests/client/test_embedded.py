"""A folder in place of a URL."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from pyarrow import flight

import hudi_flight
from hudi_flight_server import server


def test_a_folder_is_served_until_the_connection_closes(tmp_path):
    with hudi_flight.connect(tmp_path / "new") as db:
        table = db.create_table("numbers", {"n": np.arange(1_000_000)})
        unfinished = table.scan(batch_size=1000).to_batches()
        next(unfinished)
    db.close()
    with pytest.raises(hudi_flight.TransportError):
        table.describe()
    with pytest.raises(hudi_flight.TransportError):
        list(unfinished)
    with hudi_flight.connect(str(tmp_path / "new")) as db:
        assert db.table_names() == ["numbers"]


def test_the_opening_example(tmp_path):
    frame = pd.DataFrame({"id": [1, 2], "city": ["sf", "la"], "ts": 1, "fare": [9.5, 27.0]})
    with hudi_flight.connect(tmp_path) as db:
        trips = db.create_table("trips", frame, key="id", partition_by="city", ordering="ts")
        assert trips.upsert(frame.assign(ts=2, fare=50.0)).num_updates == 2
        assert trips.scan(filter="fare > 10", as_of="2001-03-15").to_pandas().empty
        assert trips.restore(trips.history()[1]).num_updates == 2
        assert sorted(trips.scan().to_pandas()["fare"]) == [9.5, 27.0]
        assert repr(db) == f"Connection({str(tmp_path)!r})"


def test_nobody_else_may_use_the_embedded_server(tmp_path, monkeypatch):
    servers, start = [], server.start_embedded_server
    monkeypatch.setattr(
        server, "start_embedded_server", lambda *a: servers.append(start(*a)) or servers[0]
    )
    with hudi_flight.connect(tmp_path), flight.connect(servers[0].url) as other:
        assert servers[0].url.startswith("grpc://127.0.0.1:")
        with pytest.raises(flight.FlightUnauthenticatedError):
            list(other.list_flights())


def test_every_kind_of_call_carries_the_token(tmp_path):
    with hudi_flight.connect(tmp_path, maintenance=False) as db:
        table = db.create_table("t", [{"id": 1}], key="id")
        with table.stream("writer") as stream:
            stream.write([{"id": 2}])
        assert next(table.follow()).rows.num_rows == 2
        assert db.sql("SELECT count(*) AS n FROM t").read_all().to_pylist() == [{"n": 2}]
        assert db.table_names() == ["t"]


def test_a_program_that_never_closes_still_ends(tmp_path):
    script = """
import sys, hudi_flight
table = hudi_flight.connect(sys.argv[1], timeout=200).create_table("t", {"n": range(500_000)})
unfinished = table.scan(batch_size=10).to_batches()
print(next(unfinished).num_rows)
"""
    ended = subprocess.run(
        [sys.executable, "-c", script, tmp_path], capture_output=True, text=True, timeout=300
    )
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "10\n", "")


def test_a_warehouse_that_cannot_be_served_is_a_client_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(hudi_flight.HudiFlightError, match="folder"):
        hudi_flight.connect(tmp_path / "file")


def test_options_of_the_other_kind_of_target_are_refused(tmp_path):
    with pytest.raises(hudi_flight.InvalidRequestError, match="not a warehouse"):
        hudi_flight.connect(tmp_path, token="secret")
    with pytest.raises(hudi_flight.InvalidRequestError, match="storage_options"):
        hudi_flight.connect("grpc://127.0.0.1:8815", storage_options={"anon": "true"})
