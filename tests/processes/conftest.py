import pytest

from tests.support.stores import StoreLocation, minio

__all__ = ["minio"]


@pytest.fixture(params=["disk", "minio"])
def location(request, tmp_path):
    """An empty warehouse."""
    if request.param == "disk":
        return StoreLocation(str(tmp_path), {})
    return request.getfixturevalue("minio").location()
