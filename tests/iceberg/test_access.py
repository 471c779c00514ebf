"""Tokens, writes, tables that the server may not write to, the static file, and pruning."""

from dataclasses import replace
from urllib.parse import unquote

import pytest

from tests.iceberg.catalogs import attach, list_files, new_name, s3_access, serving_catalog
from tests.iceberg.engines import EngineError
from tests.iceberg.trips import TRIPS, create_trips, trips
from tests.support.command import run_for_output
from tests.support.proxy import Proxy, s3_error
from tests.support.stores import StoreLocation


def test_a_token_gives_its_users_roles(engines, with_token, guarded_trips):
    hidden = create_trips(with_token)
    guarded_trips.check_rows()
    engines.check(lambda _, names: names != ["trips"] and names, "tables", with_token.name)
    engines.check_refused(r"\[denied\]|Forbidden", "rows", hidden.source)


@pytest.mark.parametrize("token", [None, "wrong"])
def test_no_engine_reads_without_the_token(engines, minio, with_token, guarded_trips, token):
    def read(engine):
        """Some engines ask the catalog as they attach it, and others at the first query."""
        name = new_name("catalog")
        engine.call("attach", name, with_token.uri, token, s3_access(minio.port))
        engine.call("rows", (name, guarded_trips.name))

    for engine in engines:
        with pytest.raises(EngineError, match=r"unauthenticated|Unauthorized"):
            read(engine)


def test_a_write_is_refused_and_leaves_no_file(catalog):
    table = create_trips(catalog)
    table.check_rows()
    before = list_files(table.location)

    table.engines.check_refused("read-only", "insert", table.source)

    assert list_files(table.location) == before
    table.check_rows()


@pytest.mark.parametrize("folder_is_on", ["disk", "s3"])
def test_a_table_that_the_server_may_not_write_to(engines, minio, tmp_path, folder_is_on):
    warehouse = minio.location()
    folder = minio.location() if folder_is_on == "s3" else StoreLocation(str(tmp_path), {})

    def refuse_writes(request):
        path = warehouse.uri.removeprefix("s3:/")
        if request.method not in ("GET", "HEAD") and request.target.startswith(path):
            return s3_error(403, "AccessDenied")
        return proxy.forward(request)

    with Proxy(minio.port) as proxy:
        proxy.intercept = refuse_writes
        guarded = replace(warehouse, options=replace(minio, port=proxy.port).options)
        with serving_catalog(guarded, iceberg_dir=folder.uri) as server:
            catalog = attach(engines, server, warehouse, minio.port)
            table = create_trips(catalog)
            # ClickHouse takes every path for one inside the table's folder.
            table.engines = engines.expecting(clickhouse="Failed to get object info")
            table.check_rows()
            table.write("upsert", trips([0, 9], 30))
            table.check_rows()

    assert not [path for path in list_files(table.location) if "iceberg" in path]
    assert [path for path in list_files(folder) if path.endswith(".parquet")]


def test_the_static_file_keeps_showing_its_commit(catalog):
    table = create_trips(catalog)
    location = run_for_output("iceberg", table.name, "--url", catalog.server.url).strip()
    expected = table.expected
    table.write("upsert", trips([0, 9], 30))
    # With no catalog, Spark goes through Hadoop, whose connector for S3 is not installed.
    errors = {"spark": "No FileSystem for scheme"} if location.startswith("s3:") else {}
    catalog.engines.expecting(**errors).check_rows(location, expected)


def test_each_engine_opens_only_the_files_that_can_match(engines, s3, minio):
    table = s3.create(TRIPS, partition_by=["city"])
    table.write("upsert", trips(range(10), 1, city="lima") + trips(range(10, 20), 1, city="oslo"))
    table.write("upsert", trips(range(20, 30), 1, city="pune") + trips([30], 1, city="rome"))
    table.write("upsert", trips([3], 2, city="lima") + trips([13], 2, city="oslo"))

    def opened(engine, where):
        """Base files by their city, and derived files by their kind."""
        before = len(proxy.requests)
        engines.only(engine).check_rows((counted.name, table.name), table.expected, where=where)
        paths = {unquote(one.target.partition("?")[0]) for one in proxy.requests[before:]}
        files = [path.split("/")[-2:] for path in paths if path.endswith(".parquet")]
        return sorted(
            folder.removeprefix("city=") if "city=" in folder else name.partition("-")[0]
            for folder, name in files
        )

    with Proxy(minio.port) as proxy:
        counted = attach(engines, s3.server, s3.warehouse, proxy.port)
        # No two queries need the same file, so no engine's cache can hide a request.
        found = {
            engine.name: [
                opened(engine.name, ("city", "=", "lima")),
                opened(engine.name, ("id", "=", 25)),
                opened(engine.name, ("rider", ">", "s")),
            ]
            for engine in engines
        }
    # DuckDB also opens the other partition's deletes.
    assert found.pop("duckdb") == [["data", "deletes", "deletes", "lima"], ["pune"], []]
    assert found == {name: [["data", "deletes", "lima"], ["pune"], []] for name in found}
