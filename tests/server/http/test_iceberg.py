"""The Iceberg REST catalog, through plain HTTP. Real readers judge it in `tests/iceberg`."""

import json
import logging
import shutil
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote, urlencode

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hudi_flight_engine import Table
from hudi_flight_engine.spi import ICEBERG_CLEAN_SECONDS, AccessDeniedError
from hudi_flight_engine.storage.local import LocalStorage
from hudi_flight_server.core import catalog
from tests.server.http.web import V1, ask, connect, namespace_path, send, serving_http, table_path
from tests.support.access import new_cookie, query, wire_as, wire_with, write_users
from tests.support.deferred import finish_due_jobs
from tests.support.server import Wire, refused, trips

ROW = (1, "sf", 1, 10.0)
TABLES = ["trips", "Zones", "default.spelled", "sales.orders", "a.b.c.deep", "städte.größe"]
USERS = {
    "admin": {"*": "admin"},
    "seller": {"sales.*": "read", "trips": "read"},
    "outsider": {"own": "admin"},
}
SECRET = "s3cret-of-the-storage"


@pytest.fixture(scope="module")
def server(warehouse, tmp_path_factory):
    """A server whose catalog no test changes."""
    users = write_users(tmp_path_factory.mktemp("beside") / "users.toml", **USERS)
    with serving_http(warehouse, token_file=users, storage_options={"secret": SECRET}) as server:
        wire = wire_as(server.url, "admin")
        with wire.client:
            for name in (*TABLES, "gone.dropped"):
                wire.create_trips(name, ROW)
            wire.act("drop_table", table="gone.dropped")
            query(wire, "CREATE SCHEMA empty")
            query(wire, "CREATE VIEW sales.report AS FROM trips")
        yield server


@contextmanager
def changing(warehouse, **options):
    """Yield a server with the table `trips`, and a Flight client to change that with."""
    with serving_http(warehouse, **options) as server:
        wire = Wire(server.url)
        with wire.client:
            wire.create_trips("trips", ROW)
            yield server, wire


def namespaces(server, parent=None, user="admin"):
    parameters = "" if parent is None else f"?parent={quote(parent)}"
    return ask(server, f"/namespaces{parameters}", user=user).json["namespaces"]


def tables(server, namespace, user="admin"):
    found = ask(server, f"{namespace_path(namespace)}/tables", user=user).json["identifiers"]
    assert all(one["namespace"] == namespace.split(".") for one in found)
    return [one["name"] for one in found]


def local_path(uri):
    assert uri.startswith("file:///")
    return Path(uri.removeprefix("file://"))


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


# The configuration, and listings


def test_each_listed_endpoint_is_answered(server):
    config = ask(server, "/config?warehouse=any", user="outsider").json
    assert (config["defaults"], config["overrides"]) == ({}, {})
    statuses = {}
    for endpoint in config["endpoints"]:
        method, path = endpoint.replace("/v1/{prefix}", "").split()
        answer = ask(server, path.format(namespace="sales", table="orders"), method, user="admin")
        statuses.setdefault(method, []).append(answer.status)
    assert statuses == {"GET": [200] * 4, "HEAD": [204] * 2, "POST": [403] * 7, "DELETE": [403] * 2}


def test_namespaces_are_listed_level_by_level(server):
    top = [["a"], ["default"], ["empty"], ["sales"], ["städte"]]
    assert namespaces(server) == namespaces(server, "") == top
    assert namespaces(server, "a") == [["a", "b"]]
    for spelling in ("a\x1fb", "a.b", "a%1Fb"):
        assert namespaces(server, spelling) == [["a", "b", "c"]]
    assert namespaces(server, "a\x1fb\x1fc") == namespaces(server, "default") == []


@pytest.mark.parametrize("namespace", ["default", "empty", "a", "a.b", "a.b.c", "städte"])
def test_a_namespace_exists_with_all_its_ancestors(server, namespace):
    path = namespace_path(namespace)
    loaded = ask(server, path, user="admin").json
    assert loaded == {"namespace": namespace.split("."), "properties": {}}
    assert ask(server, path, "HEAD", user="admin").status == 204


@pytest.mark.parametrize(
    "namespace", ["none", "b", "trips", "gone", "Sales", "a.", ".trash", "a/b"]
)
def test_another_name_is_no_namespace(server, namespace):
    path = namespace_path(namespace)
    for one in (path, f"{path}/tables", f"/namespaces?parent={quote(namespace)}"):
        message = ask(server, one, user="admin").refusal(404, "NoSuchNamespaceException")
        assert message == f'[not_found] no namespace "{namespace}"'
    assert ask(server, path, "HEAD", user="admin").status == 404


def test_a_namespace_lists_its_own_tables_and_no_views(server):
    assert tables(server, "default") == ["Zones", "spelled", "trips"]
    assert tables(server, "sales") == ["orders"]
    assert tables(server, "a.b.c") == ["deep"]
    assert tables(server, "städte") == ["größe"]
    assert tables(server, "a.b") == tables(server, "empty") == []


def test_a_user_sees_only_what_it_may_read(server):
    assert namespaces(server, user="seller") == [["default"], ["sales"]]
    assert tables(server, "default", "seller") == ["trips"]
    assert namespaces(server, user="outsider") == [["default"]]
    assert tables(server, "default", "outsider") == []
    for path in ("/namespaces/a", "/namespaces/a/tables", "/namespaces?parent=a"):
        ask(server, path, user="seller").refusal(404, "NoSuchNamespaceException")


# Pages


def test_pages_give_each_lasting_name_once_while_others_come_and_go(tmp_path):
    names = st.sets(st.sampled_from(["a", "a-b", "a_b", "aa", "B", "b", "é", "日本", "0", "z"]))

    def arrange(wanted):
        """Make `x` a table and `x_` a namespace for each name. A listing needs no more of them."""
        for name in {path.name for path in lake.iterdir() if path.name[0] != "."}:
            shutil.rmtree(lake / name)
        for folder in (one for name in wanted for one in (name, f"{name}_/t")):
            (lake / folder / ".hoodie").mkdir(parents=True)
            (lake / folder / ".hoodie" / "hoodie.properties").touch()
        return set(wanted), {"default", *(f"{name}_" for name in wanted)}

    @settings(max_examples=25, deadline=None, database=None)
    @given(names, names, st.integers(1, 11), st.booleans())
    def check(before, after, size, of_namespaces):
        path = "/namespaces" if of_namespaces else "/namespaces/default/tables"
        seen, token, states = [], "", [arrange(before)[of_namespaces]]
        while token is not None:
            parameters = urlencode({"pageToken": token, "pageSize": size})
            page = send(connection, f"{V1}{path}?{parameters}").json
            token = page["next-page-token"]
            if of_namespaces:
                found = [namespace for (namespace,) in page["namespaces"]]
            else:
                found = [one["name"] for one in page["identifiers"]]
            assert len(found) == size or (token is None and len(found) < size)
            seen += found
            if len(states) == 1:
                assert (token is None) == (len(states[0]) <= size)
                states.append(arrange(after)[of_namespaces])
        assert seen == sorted(set(seen))
        assert states[0] & states[1] <= set(seen) <= states[0] | states[1]

    lake = tmp_path / "lake"
    with serving_http(lake) as server, connect(server) as connection:
        check()


@pytest.mark.parametrize("parameters", ["", "pageSize=1", "pageToken=", "pageToken=&pageSize=3"])
def test_a_listing_is_whole_unless_a_token_and_a_smaller_size_are_given(server, parameters):
    page = ask(server, f"/namespaces/default/tables?{parameters}", user="admin").json
    assert (len(page["identifiers"]), page["next-page-token"]) == (3, None)


@pytest.mark.parametrize(
    "parameter",
    [
        *(f"pageSize={size}" for size in ("0", "-1", "", "x", "1.5", "%C2%B2", "9" * 5000)),
        *(f"pageToken={token}" for token in ("x", "FF", "%C3%A9", "null")),
    ],
    ids=lambda text: text[:20],
)
def test_a_wrong_page_is_refused(server, parameter):
    answer = ask(server, f"/namespaces?{parameter}", user="admin")
    assert parameter.partition("=")[0] in answer.refusal(400, "BadRequestException")


# Loading a table


@pytest.mark.parametrize("name", TABLES)
def test_a_load_gives_the_metadata_file_and_its_content(server, warehouse, name):
    loaded = ask(server, table_path(name), user="admin").json
    file = local_path(loaded["metadata-location"])
    assert file.is_relative_to(warehouse / name.replace(".", "/"))
    assert loaded["metadata"] == json.loads(file.read_text())
    assert ask(server, table_path(name), "HEAD", user="admin").status == 204


def test_a_table_with_no_schema_goes_before_one_that_spells_out_default(tmp_path):
    with changing(tmp_path) as (server, wire):
        wire.create_trips("default.trips")
        assert tables(server, "default") == ["trips"]
        location = ask(server, table_path("trips")).json["metadata-location"]
        assert local_path(location).is_relative_to(tmp_path / "trips")


@pytest.mark.parametrize(
    "path",
    [
        *map(table_path, ["none", "none.trips", "gone.dropped", "TRIPS", "trips$files", "a.b"]),
        "/namespaces/default/tables/sales.orders",
        "/namespaces/default/tables/..%2Ftrips",
        "/namespaces/default/tables/%FF%00",
        f"/namespaces/default/tables/{'t' * 300}",
    ],
    ids=lambda text: text[:50],
)
def test_another_name_is_no_table(server, path):
    assert "no table" in ask(server, path, user="admin").refusal(404, "NoSuchTableException")
    assert ask(server, path, "HEAD", user="admin").status == 404


def test_a_near_miss_suggests_only_what_the_user_may_read(server):
    answer = ask(server, table_path("sales.order"), user="seller")
    assert 'did you mean "sales.orders"?' in answer.refusal(404, "NoSuchTableException")
    near_a_hidden_one = table_path("sales.a.b.c.dee")
    assert b"deep" in ask(server, near_a_hidden_one, user="admin").body
    assert b"deep" not in ask(server, near_a_hidden_one, user="seller").body


def test_names_may_be_escaped_twice(server):
    assert ask(server, table_path("städte.größe").replace("%", "%25"), user="admin").status == 200


def test_a_denial_does_not_tell_whether_the_table_exists(server):
    assert ask(server, table_path("sales.orders"), user="seller").status == 200
    known = {"If-None-Match": "*"}
    for name in ("Zones", "none", "spelled", "a.b.c.deep", "a.b.c.deep.files", "sales.report"):
        answer = ask(server, table_path(name), user="outsider", headers=known)
        message = answer.refusal(403, "ForbiddenException")
        assert message == f'[denied] the user "outsider" needs read access to "{name}"'
        assert ask(server, table_path(name), "HEAD", user="outsider").status == 403


def test_sparks_metadata_tables_are_not_found_for_a_reader_of_just_the_table(server):
    answer = ask(server, table_path("default.trips.snapshots"), user="seller")
    assert '"snapshots"' in answer.refusal(404, "NoSuchTableException")


def test_a_view_is_explained(server):
    answer = ask(server, table_path("sales.report"), user="seller")
    assert '"sales.report" is a view, and only tables' in answer.refusal(400, "BadRequestException")
    assert ask(server, table_path("sales.report"), "HEAD", user="seller").status == 404


def test_temporary_tables_and_the_trash_are_out_of_reach(tmp_path):
    with changing(tmp_path) as (server, wire):
        entry = wire.act("drop_table", table="trips")["trash"]["id"]
        cookie = new_cookie()
        own = wire_with(server.url, None, cookie=cookie)
        with own.client:
            query(own, "CREATE TEMPORARY TABLE scratch AS SELECT 1 AS id")
        (folder,) = tmp_path.glob(".connections/*/scratch")
        assert (namespaces(server), tables(server, "default")) == ([["default"]], [])
        for name in ("scratch", "temp.scratch", f"{folder.parent.name}.scratch", f".trash.{entry}"):
            for method in ("GET", "HEAD"):
                assert (
                    ask(server, table_path(name), method, headers={"Cookie": cookie}).status == 404
                )


def test_no_access_to_storage_is_handed_out(server):
    asking = {"X-Iceberg-Access-Delegation": "vended-credentials,remote-signing"}
    config, table, credentials = (
        ask(server, path, user="admin", headers=asking)
        for path in ("/config", table_path("trips"), f"{table_path('trips')}/credentials")
    )
    assert table.json.keys() == {"metadata-location", "metadata", "config"}
    assert table.json["config"] == {}
    assert "its own access" in credentials.refusal(406, "UnsupportedOperationException")
    assert SECRET.encode() not in config.body + table.body + credentials.body


def test_the_etag_holds_until_a_commit(tmp_path):
    def load(known):
        return ask(server, table_path("trips"), headers={"If-None-Match": known})

    with changing(tmp_path) as (server, wire):
        first = load('"other"')
        tag = first.headers["ETag"]
        for known in (tag, f"W/{tag}", f'"other", {tag}', "*"):
            again = load(known)
            assert (again.status, again.body, again.headers["ETag"]) == (304, b"", tag)
        assert load("not a tag").body == first.body

        wire.put(trips((1, "sf", 2, 11.0)), table="trips", operation="upsert")
        second = load(tag)
        assert second.status == 200
        assert second.headers["ETag"] != tag
        ids = [one.json["metadata"]["current-snapshot-id"] for one in (first, second)]
        assert ids[0] != ids[1]


def test_refs_leaves_out_the_older_snapshots(tmp_path):
    path = table_path("trips")
    with changing(tmp_path) as (server, wire):
        ask(server, path)
        wire.put(trips((1, "sf", 2, 11.0)), table="trips", operation="upsert")
        whole, refs = (ask(server, f"{path}?snapshots={which}") for which in ("all", "refs"))
        assert ask(server, path).body == whole.body
        known = {"If-None-Match": refs.headers["ETag"]}
        assert ask(server, f"{path}?snapshots=refs", headers=known).status == 304
        assert ask(server, path, headers=known).status == 200
        wrong = ask(server, f"{path}?snapshots=some")
        assert "all or refs" in wrong.refusal(400, "BadRequestException")
    metadata = whole.json["metadata"]
    by_id = {one["snapshot-id"]: one for one in metadata["snapshots"]}
    assert len(by_id) > 1
    assert refs.json["metadata"] == metadata | {
        "snapshots": [by_id[metadata["current-snapshot-id"]]]
    }


def test_a_rename_and_a_drop_by_another_server_show_at_once(tmp_path):
    with changing(tmp_path) as (_, wire), serving_http(tmp_path) as server:
        known = {"If-None-Match": ask(server, table_path("trips")).headers["ETag"]}
        wire.act("rename_table", table="trips", to="old.rides")
        ask(server, table_path("trips"), headers=known).refusal(404, "NoSuchTableException")
        renamed = ask(server, table_path("old.rides"), headers=known).json
        for snapshot in renamed["metadata"]["snapshots"]:
            manifests = local_path(snapshot["manifest-list"])
            assert manifests.is_relative_to(tmp_path / "old" / "rides")
            assert manifests.exists()

        wire.create_trips("trips", ROW)
        assert ask(server, table_path("trips"), headers=known).status == 200
        wire.act("drop_table", table="old.rides")
        ask(server, table_path("old.rides")).refusal(404, "NoSuchTableException")
        assert namespaces(server) == [["default"]]


# What is refused


def test_every_write_is_refused_and_changes_nothing(server, warehouse):
    table, before = table_path("sales.orders"), files_in(warehouse)
    writes = [
        *(("POST", f"/namespaces/sales/{last}") for last in ("properties", "tables", "register")),
        *(("POST", path) for path in ("/namespaces", "/tables/rename", "/transactions/commit")),
        ("POST", table),
        ("DELETE", f"{table}?purgeRequested=true"),
        ("DELETE", "/namespaces/empty"),
    ]
    for method, path in writes:
        answer = ask(server, path, method, user="admin", body=b"{}")
        assert "catalog is read-only" in answer.refusal(403, "ForbiddenException")
    report = ask(server, f"{table}/metrics", "POST", user="outsider", body=b"\xff not JSON")
    assert (report.status, report.body) == (204, b"")
    assert files_in(warehouse) == before


@pytest.mark.parametrize(
    ("method", "path", "words"),
    [
        ("GET", "/namespaces/sales/views", "views"),
        ("POST", "/namespaces/sales/views", "views"),
        ("DELETE", "/namespaces/sales/views/report", "views"),
        ("POST", "/views/rename", "views"),
        ("POST", "/namespaces/sales/tables/orders/plan", "plan scans"),
        ("GET", "/namespaces/sales/tables/orders/plan/1", "plan scans"),
    ],
)
def test_the_rest_of_the_specification_is_unsupported(server, method, path, words):
    answer = ask(server, path, method, user="admin")
    assert words in answer.refusal(406, "UnsupportedOperationException")


def test_a_wrong_path_is_explained(server):
    answer = ask(server, "/v1/config", user="admin")
    assert "URI ends with /iceberg" in answer.refusal(404, "NotFoundException")


@pytest.mark.parametrize("user", [None, "admin"])
def test_a_request_for_an_oauth_token_is_refused_in_oauths_form(server, user):
    form = b"grant_type=client_credentials&client_secret=s3cret"
    answer = ask(server, "/oauth/tokens", "POST", user=user, body=form)
    assert (answer.status, answer.json["error"]) == (400, "unsupported_grant_type")
    assert "--token-file" in answer.json["error_description"]


# Where the files go, and their cleaning


@pytest.fixture
def read_only(tmp_path, monkeypatch):
    """A warehouse whose table `trips` refuses writes. Permissions would not stop root."""
    lake = tmp_path / "lake"
    with changing(lake):
        pass

    def refusing(write):
        def checked(storage, *arguments, **options):
            if str(lake / "trips") in storage.uri:
                raise AccessDeniedError("permission denied")
            return write(storage, *arguments, **options)

        return checked

    for name in ("create", "replace", "touch", "swap", "output"):
        monkeypatch.setattr(LocalStorage, name, refusing(getattr(LocalStorage, name)))
    return lake


def test_a_table_that_refuses_writes_names_the_remedy(read_only):
    with serving_http(read_only) as server:
        message = ask(server, table_path("trips")).refusal(500, "InternalServerError")
        assert message.startswith("[storage] permission denied; ")
        assert "--iceberg-dir" in message
        wire = Wire(server.url)
        with wire.client, refused("storage", "--iceberg-dir"):
            wire.act("export_iceberg", table="trips")


@pytest.mark.parametrize("spell", [str, Path.as_uri])
def test_such_a_table_is_served_from_the_iceberg_dir(read_only, tmp_path, spell):
    folder, before = tmp_path / "derived files", files_in(read_only)
    with serving_http(read_only, iceberg_dir=spell(folder)) as server:
        file = local_path(ask(server, table_path("trips")).json["metadata-location"])
    assert file.is_relative_to(folder)
    assert file.exists()
    assert files_in(read_only) == before


def test_only_the_action_asks_for_files_that_stay(tmp_path, monkeypatch):
    asked, export = [], Table.export_iceberg

    def recording(table, **options):
        asked.append(options["static"])
        return export(table, **options)

    monkeypatch.setattr(Table, "export_iceberg", recording)
    with changing(tmp_path) as (server, wire):
        loaded = ask(server, table_path("trips")).json
        location = wire.act("export_iceberg", table="trips")["metadata_location"]
    assert asked == [False, True]
    assert json.loads(local_path(location).read_text()) == loaded["metadata"]


def test_each_open_table_is_cleaned_regularly_though_another_fails(tmp_path, monkeypatch, caplog):
    folder, cleaned = tmp_path / "derived", []

    def clean(table, *, fallback, storage_options):
        cleaned.append(fallback)
        if len(cleaned) == 1:
            raise AccessDeniedError("the first failed")

    def skip_to_next_round():
        (job,) = (one for one in scheduler._due if "iceberg" in one.__name__)
        assert 0 < scheduler._due[job] - time.monotonic() <= ICEBERG_CLEAN_SECONDS
        scheduler.schedule(job)
        finish_due_jobs(scheduler)

    monkeypatch.setattr(Table, "clean_iceberg_files", clean)
    monkeypatch.setattr(catalog, "clean_iceberg_folder", lambda one, *_: cleaned.append([one]))
    with changing(tmp_path / "lake", iceberg_dir=folder) as (server, wire):
        wire.create_trips("other")
        scheduler = server.manager.runtime.scheduler
        assert cleaned == []
        skip_to_next_round()
        skip_to_next_round()
    assert cleaned == [str(folder), str(folder), [str(folder)]] * 2
    warnings = [one.getMessage() for one in caplog.records if one.levelno == logging.WARNING]
    assert warnings == ["cleaning a table's Iceberg files failed: the first failed"]
