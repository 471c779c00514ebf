import pytest

import hudi_flight
from hudi_flight_engine.read import plan
from hudi_flight_server.flight import wire as flight_wire
from tests.support.server import name, trips, warehouse, wire

__all__ = ["name", "warehouse", "wire"]


@pytest.fixture(scope="module")
def db(wire):
    with hudi_flight.connect(wire.url) as connection:
        yield connection


@pytest.fixture
def table(db, name):
    rows = trips((1, "sf", 1, 10.0), (2, "sf", 1, 20.0), (3, "nyc", 1, 30.0))
    return db.create_table(name, rows, key="id", partition_by="city", ordering="ts")


@pytest.fixture
def asked(monkeypatch):
    """The read requests that reach the server as tickets."""
    requests, real = [], flight_wire.decode_ticket

    def recording(raw):
        requests.append(real(raw))
        return requests[-1]

    monkeypatch.setattr(flight_wire, "decode_ticket", recording)
    return requests


@pytest.fixture
def small_endpoints(monkeypatch):
    """Each file group gets an endpoint of its own."""
    monkeypatch.setattr(plan, "_MIN_SPLIT_BYTES", 1)
