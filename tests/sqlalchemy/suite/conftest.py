"""Starts a server for SQLAlchemy's suite, and tells the suite what it cannot know of a dialect."""

import re
from contextlib import ExitStack
from tempfile import TemporaryDirectory

import pytest
from sqlalchemy.testing import provision

import hudi_flight
from hudi_flight_server.server import Server
from tests.sqlalchemy.suite.requirements import SKIPPED
from tests.support.isolation import isolate_from_clouds


def pytest_configure(config):
    isolate_from_clouds()
    stack = ExitStack()
    config.add_cleanup(stack.close)
    server = stack.enter_context(Server(stack.enter_context(TemporaryDirectory())))
    with hudi_flight.connect(server.url) as db:
        db.sql("CREATE SCHEMA test_schema")
    config.option.dburi = [server.url.replace("grpc", "hudi+flight")]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    for item in items:
        name = f"{item.cls.__name__.partition('_')[0]}.{item.name}"
        for reason, patterns in SKIPPED.items():
            if any(re.match(pattern, name) for pattern in patterns):
                item.add_marker(pytest.mark.skip(reason=reason))


@provision.update_db_opts.for_db("hudi")
def _allow_constraints(url, engine_options, options):
    """Many of the suite's tables have a foreign key or a check that their tests never use."""
    engine_options["ignore_constraints"] = True


@provision.temp_table_keyword_args.for_db("hudi")
def _temporary_table_arguments(config, engine):
    return {"prefixes": ["TEMPORARY"]}


@provision.set_default_schema_on_connection.for_db("hudi")
def _use_schema(config, connection, schema):
    connection.cursor().execute(f"USE {schema}")
