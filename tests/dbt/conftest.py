"""One server for the whole suite, with dbt in this process."""

import os
from fnmatch import fnmatchcase
from importlib.util import find_spec
from pathlib import Path

import pytest

import hudi_flight
from hudi_flight_server.server import Server
from tests.dbt import skipped
from tests.support.access import make_token, write_users

TOKEN = make_token("dbt")

SLOW_TESTS = {
    "test__bad_unique_key_list",
    "test__empty_unique_key_list",
    "test__no_unique_keys",
    "test__empty_str_unique_key",
    "test__unary_unique_key_list",
    "test__duplicated_unary_unique_key_list",
    "test__trinary_unique_key_list_no_update",
    "test__constraints_wrong_column_data_types",
    "test__constraints_correct_column_data_types",
}
"""The tests of `test_suite.py` that only `make test-dbt-all` runs."""

# dbt is on the path only in `make test-dbt` and `make test-dbt-all`.
if find_spec("dbt_common"):
    os.environ |= {
        "DO_NOT_TRACK": "1",
        "DBT_SEND_ANONYMOUS_USAGE_STATS": "false",
        "DBT_VERSION_CHECK": "false",
    }
    from dbt.tests.fixtures.project import *  # noqa: F403
else:
    collect_ignore_glob = ["test_*.py"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.dbt)
            if item.name in SLOW_TESTS:
                item.add_marker(pytest.mark.dbt_slow)
            for reason, patterns in skipped.TESTS.items():
                if any(fnmatchcase(item.nodeid, pattern) for pattern in patterns):
                    item.add_marker(pytest.mark.skip(reason))


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    users = write_users(tmp_path_factory.mktemp("users") / "users.toml", dbt={"*": "admin"})
    with Server(tmp_path_factory.mktemp("warehouse"), token_file=users, maintenance=False) as one:
        yield one


@pytest.fixture(scope="session")
def db(server):
    with hudi_flight.connect(server.url, token=TOKEN) as connection:
        yield connection


@pytest.fixture(scope="class")
def profile(server):
    return {"type": "hudi_flight", "url": server.url, "token": TOKEN, "threads": 4}


@pytest.fixture(scope="class")
def dbt_profile_target(profile):
    return profile


@pytest.fixture(scope="class")
def logs_dir(request, tmp_path_factory):
    """Keeps logs out of the repository, and spares the time of writing a manifest nobody reads."""
    with pytest.MonkeyPatch.context() as patch:
        is_slow = request.node.get_closest_marker("dbt_slow") is not None
        patch.setenv("DBT_WRITE_JSON", str(is_slow or hasattr(request.cls, "WRITES_JSON")))
        patch.setenv("DBT_LOG_PATH", folder := str(tmp_path_factory.mktemp("logs")))
        yield folder
