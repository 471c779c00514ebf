import pytest

from tests.support.server import name, warehouse, wire  # noqa: F401


@pytest.fixture(autouse=True)
def _server(wire, monkeypatch):  # noqa: F811
    monkeypatch.setenv("HUDI_FLIGHT_URL", wire.url)


@pytest.fixture
def trips(wire, name):  # noqa: F811
    wire.create_trips(name, (1, "sf", 1, 10.0), (2, "oslo", 1, 20.0))
    return name
