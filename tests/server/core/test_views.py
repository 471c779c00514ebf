"""Views on a disk that two servers share."""

import pytest

from tests.support.stores import StoreLocation
from tests.support.views import ViewsAcrossServers


class TestViews(ViewsAcrossServers):
    @pytest.fixture
    def location(self, tmp_path):
        return StoreLocation(str(tmp_path / "warehouse"), {})
