"""Views in an object store that two servers share."""

import pytest

from tests.support.views import ViewsAcrossServers

pytestmark = pytest.mark.stores


class TestViews(ViewsAcrossServers):
    @pytest.fixture
    def location(self, emulator):
        return emulator.location()
