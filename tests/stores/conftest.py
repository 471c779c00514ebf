import pytest

from tests.support.stores import StoreLocation, azurite, fake_gcs, minio

__all__ = ["azurite", "fake_gcs", "minio"]

EMULATORS = ["minio", "azurite", "fake_gcs"]


@pytest.fixture(params=["disk", *EMULATORS])
def location(request, tmp_path):
    """An empty folder, on each kind of storage."""
    if request.param == "disk":
        return StoreLocation(str(tmp_path), {})
    return request.getfixturevalue(request.param).location()


@pytest.fixture(params=EMULATORS)
def emulator(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def proxied(emulator):
    with emulator.proxied() as proxy_and_place:
        yield proxy_and_place


@pytest.fixture
def proxied_s3(request):
    with request.getfixturevalue("minio").proxied() as proxy_and_place:
        yield proxy_and_place
