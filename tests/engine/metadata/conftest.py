import pytest

from tests.engine.metadata.scene import Scene


@pytest.fixture(params=[6, 9], ids="v{}".format)
def version(request):
    """Version 8 differs from 9 only in the schema of a new metadata table."""
    return request.param


@pytest.fixture
def scene(tmp_path, version):
    return Scene(tmp_path, version)
