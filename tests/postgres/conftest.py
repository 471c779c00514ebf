from contextlib import ExitStack

import pytest

import hudi_flight
from hudi_flight_server.server import Server
from tests.postgres.mirrors import Mirrored
from tests.support.postgres import running_postgres


@pytest.fixture(scope="session")
def postgres():
    with running_postgres() as server:
        yield server


@pytest.fixture
def mirrored(postgres, tmp_path):
    """An empty database, and an empty warehouse behind a server."""
    with ExitStack() as stack:
        server = stack.enter_context(Server(tmp_path / "warehouse", maintenance=False))
        db = stack.enter_context(hudi_flight.connect(server.url))
        yield stack.enter_context(Mirrored(postgres, server.url, db, tmp_path))
