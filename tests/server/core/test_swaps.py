"""Replacing a table on a disk, where two folders are exchanged in one step."""

import errno

import pytest

from hudi_flight_engine import Table
from hudi_flight_engine.timeline import instants
from hudi_flight_server.core import disk_warehouse
from tests.support.access import query
from tests.support.drops import OLD, before_first
from tests.support.moves import open_lake
from tests.support.server import refused, tuples
from tests.support.stores import StoreLocation
from tests.support.swaps import REKEYED, SwapsAcrossServers


class TestSwaps(SwapsAcrossServers):
    @pytest.fixture
    def location(self, tmp_path):
        return StoreLocation(str(tmp_path), {})

    def test_a_failed_exchange_leaves_the_old_table(self, lake, monkeypatch):
        def fail():
            raise OSError(errno.EIO, "input/output error")

        before_first(monkeypatch, disk_warehouse, "_exchange", fail)
        with refused("storage", "input/output"):
            query(lake, REKEYED)
        assert (lake.rows("t"), lake.trash()) == ([OLD], [])

    def test_the_old_properties_never_meet_the_new_timeline(self, lake, tmp_path, monkeypatch):
        table = Table.open(tmp_path / "t")
        before_first(monkeypatch, instants, "list_timeline", lambda: query(lake, REKEYED))
        found = table.describe()
        assert (found.key, found.schema.names) == (("city",), ["city", "fare"])

    def test_a_mounted_table_is_not_swapped(self, lake, tmp_path):
        with open_lake(tmp_path / "elsewhere", tables={"t": str(tmp_path / "t")}) as mounting:
            with refused("invalid_request", "mounted"):
                query(mounting, REKEYED)
            assert tuples(query(mounting, "FROM t")) == [OLD]
