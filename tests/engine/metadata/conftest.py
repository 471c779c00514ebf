import pytest

from tests.engine.metadata.fake_data_table import FakeDataTable


@pytest.fixture(params=[6, 9], ids="v{}".format)
def version(request):
    """Version 8 differs from 9 only in the schema of a new metadata table."""
    return request.param


@pytest.fixture
def fake(tmp_path, version):
    return FakeDataTable(tmp_path, version)
