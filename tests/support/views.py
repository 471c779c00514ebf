"""Views and schemas beside another server. The tests need the fixture `location`."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import pytest

from hudi_flight_server.core.catalog import Catalog
from hudi_flight_server.core.catalog_file import CATALOG_FILE, CatalogFile
from tests.support.access import query
from tests.support.drops import OLD, TIMEOUT_SECONDS, before_first
from tests.support.moves import open_lake
from tests.support.server import refused, tuples


def names(lake, statement="SHOW TABLES"):
    return query(lake, statement)["name"].to_pylist()


def take_name(lake, route):
    """Prepare a way to give a table the name `n`, and return the call that does."""
    if route == "create":
        return partial(lake.create_trips, "n")
    lake.create_trips("t", OLD)
    if route == "restore_from_trash":
        lake.drop("t")
    return partial(lake.act, route, table="t", to="n")


ROUTES = ["create", "rename_table", "clone", "restore_from_trash"]


class ViewsAcrossServers:
    @pytest.fixture
    def lakes(self, location):
        with ExitStack() as stack:
            opening = partial(open_lake, location.uri, storage_options=location.options)
            yield [stack.enter_context(opening()) for _ in range(2)]

    def test_no_change_is_lost_and_every_server_sees_it(self, lakes):
        def create(number):
            query(lakes[number % 2], f"CREATE VIEW v{number} AS SELECT {number} AS n")

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(create, range(6)))
        assert names(lakes[0]) == names(lakes[1]) == [f"v{number}" for number in range(6)]
        query(lakes[0], "CREATE OR REPLACE VIEW v1 AS SELECT 'new' AS n")
        assert tuples(query(lakes[1], "FROM v1")) == [("new",)]

    @pytest.mark.parametrize("route", ROUTES)
    def test_a_table_cannot_take_the_name_that_a_view_is_taking(self, lakes, monkeypatch, route):
        take, attempts = take_name(lakes[1], route), []
        with ThreadPoolExecutor(1) as pool:

            def try_meanwhile():  # the view has found the name vacant, but is not stored yet
                attempts.append(pool.submit(take))
                threading.Event().wait(0.2)

            before_first(monkeypatch, CatalogFile, "_store", try_meanwhile)
            query(lakes[0], "CREATE VIEW n AS SELECT 1 AS one")
            with refused("already_exists", 'a view "n"'):
                attempts[0].result(TIMEOUT_SECONDS)
        assert "n" not in lakes[0].call("table_names")

    def test_a_view_cannot_take_the_name_that_a_table_took_meanwhile(self, lakes, monkeypatch):
        before_first(monkeypatch, Catalog, "change_file", take_name(lakes[1], "create"))
        with refused("already_exists", 'a table "n"'):
            query(lakes[0], "CREATE VIEW n AS SELECT 1 AS one")
        assert names(lakes[0], "SHOW VIEWS") == []

    def test_a_change_whose_reply_was_lost_is_made_once(self, lakes, monkeypatch):
        query(lakes[0], "CREATE VIEW v AS SELECT 1 AS one")
        store = CatalogFile._store
        monkeypatch.setattr(CatalogFile, "_store", lambda *arguments: store(*arguments) and False)
        query(lakes[0], "ALTER VIEW v RENAME TO w")
        assert names(lakes[1]) == ["w"]

    def test_a_copy_of_the_file_repairs_its_damage(self, lakes, location):
        lake, storage = lakes[0], location.storage()
        lake.create_trips("t", OLD)
        query(lake, "CREATE SCHEMA empty")
        query(lake, "CREATE VIEW v AS FROM t")
        backup = storage.read(CATALOG_FILE)
        storage.replace(CATALOG_FILE, backup[:-9])
        for statement in ("FROM v", "CREATE VIEW w AS SELECT 1 AS one"):
            with refused("corrupt", CATALOG_FILE, "backup"):
                query(lake, statement)
        assert tuples(query(lake, "FROM t")) == [OLD]
        storage.replace(CATALOG_FILE, backup)
        assert tuples(query(lake, "FROM v")) == [OLD]
        assert names(lake, "SHOW SCHEMAS") == ["default", "empty"]
