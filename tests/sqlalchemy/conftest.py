"""A server, and an engine whose default schema is the test's own."""

import uuid

import pytest
import sqlalchemy as sa

import hudi_flight
from hudi_flight_server.server import Server

collect_ignore = ["suite"]  # it has a run of its own


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("warehouse"), maintenance=False) as started:
        yield started


@pytest.fixture(scope="module")
def db(server):
    with hudi_flight.connect(server.url) as connection:
        yield connection


@pytest.fixture
def engine(server, db):
    schema = f"s{uuid.uuid4().hex}"
    db.sql(f"CREATE SCHEMA {schema}")
    engine = sa.create_engine(f"{server.url.replace('grpc', 'hudi+flight')}/{schema}")
    yield engine
    engine.dispose()
