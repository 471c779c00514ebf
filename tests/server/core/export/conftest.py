import pytest

import hudi_flight
from tests.support.server import name, serving, warehouse  # noqa: F401


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("root")


@pytest.fixture(scope="module")
def wire(warehouse, root):  # noqa: F811
    with serving(warehouse, export_roots={"out": root}) as connected:
        yield connected


@pytest.fixture(scope="module")
def db(wire):
    with hudi_flight.connect(wire.url) as connection:
        yield connection
