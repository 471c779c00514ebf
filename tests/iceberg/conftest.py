"""The engines start once, and keep both catalogs attached throughout."""

from pathlib import Path

import pytest

from tests.iceberg.catalogs import attach, s3_access, serving_catalog
from tests.iceberg.engines import running_engines
from tests.iceberg.trips import create_trips
from tests.support.access import make_token, write_users
from tests.support.stores import StoreLocation, minio

__all__ = ["minio"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.iceberg)


@pytest.fixture(scope="session")
def engines(tmp_path_factory, minio):
    with running_engines(tmp_path_factory.getbasetemp(), s3_access(minio.port)) as running:
        yield running


@pytest.fixture(scope="session")
def disk(engines, minio, tmp_path_factory):
    warehouse = StoreLocation(str(tmp_path_factory.mktemp("warehouse")), {})
    with serving_catalog(warehouse) as server:
        yield attach(engines, server, warehouse, minio.port)


@pytest.fixture(scope="session")
def s3(engines, minio):
    warehouse = minio.location()
    with serving_catalog(warehouse) as server:
        yield attach(engines, server, warehouse, minio.port)


@pytest.fixture(scope="session")
def with_token(engines, minio, tmp_path_factory):
    """A catalog on disk, in which the engines' user may read only the table `trips`."""
    folder = tmp_path_factory.mktemp("guarded")
    warehouse = StoreLocation(str(folder / "lake"), {})
    users = write_users(folder / "users.toml", ada={"trips": "read"})
    with serving_catalog(warehouse, token_file=users) as server:
        yield attach(engines, server, warehouse, minio.port, make_token("ada"))


@pytest.fixture(scope="session")
def guarded_trips(with_token):
    return create_trips(with_token, name="trips")


@pytest.fixture(params=["disk", "s3"])
def catalog(request):
    return request.getfixturevalue(request.param)
