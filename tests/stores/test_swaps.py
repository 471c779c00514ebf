"""Replacing a table in an object store, where the old one and the new one move file by file."""

import pytest

from hudi_flight_engine.errors import StorageError
from hudi_flight_engine.storage.remote import RemoteStorage
from hudi_flight_engine.write.relocation import LockedTable
from hudi_flight_server.core import store_warehouse
from tests.support.access import query
from tests.support.drops import OLD
from tests.support.moves import files_in
from tests.support.server import refused
from tests.support.swaps import REKEYED, SwapsAcrossServers

pytestmark = pytest.mark.stores


class TestSwaps(SwapsAcrossServers):
    @pytest.fixture
    def location(self, minio):
        return minio.location()

    @pytest.mark.parametrize(
        ("owner", "method", "count"),
        [
            (LockedTable, "hide", 1),
            (RemoteStorage, "copy", 3),
            (store_warehouse, "reveal_table", 1),
            (LockedTable, "hide", 2),
            (store_warehouse, "reveal_table", 2),
        ],
    )
    def test_a_failure_loses_neither(
        self, lake, other, location, monkeypatch, owner, method, count
    ):
        original, calls = getattr(owner, method), iter(range(1, 1000))

        def fail_once(*arguments):
            if next(calls) == count:
                raise StorageError("the store answered 403")
            return original(*arguments)

        monkeypatch.setattr(owner, method, fail_once)
        with refused("storage", "403"):
            query(lake, REKEYED)
        assert other.call("table_names") == ["t"]
        if (method, count) == ("hide", 1):
            assert other.rows("t") == [OLD]
            other.call("empty_trash")
        else:
            assert other.rows("t") == [("oslo", 1.0)]
            query(other, "UNDROP TABLE t AS earlier")
            assert lake.rows("earlier") == [OLD]
        assert files_in(location.storage(), ".trash/") == []
