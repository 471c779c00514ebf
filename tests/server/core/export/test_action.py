import json
import time
from contextlib import closing

import pyarrow as pa
import pytest
from pyarrow import dataset, flight

import hudi_flight
from hudi_flight_engine import Table
from tests.support.command import run
from tests.support.server import refused, serving, trips, tuples

ROWS = [(1, "sf", 1, 10.0), (2, "oslo", 1, 20.0), (3, "../..", 1, 30.0)]


def read(folder, *columns):
    found = dataset.dataset(folder, partitioning="hive")
    return tuples(found.to_table(list(columns or trips().column_names)))


def test_any_read_is_exported(wire, db, root, name):
    first = wire.create_trips(name, *ROWS)["completion_time"]
    table = db.table(name)
    table.delete("id = 1")
    last = table.upsert(trips((2, "oslo", 2, 21.0))).completion_time

    reply = wire.act("export", table=name, to=f"out/{name}/now", partition_by=["city"])
    assert (reply["num_rows"], reply["checkpoint"]) == (2, last)
    assert [path.split("/")[0] for path in reply["files"]] == ["city=..%2F..", "city=oslo"]
    assert str(root) not in json.dumps(reply)
    assert read(root / name / "now") == [(2, "oslo", 2, 21.0), ROWS[2]]

    table.export(f"out/{name}/then/", as_of=first, filter="fare < 25", columns="id")
    assert read(root / name / "then", "id") == [(1,), (2,)]
    table.export(f"out/{name}/new", query="incremental", start=first)
    assert read(root / name / "new", "id") == [(2,)]
    table.export(f"out/{name}/changes", query="changes", start=first)
    assert read(root / name / "changes", "id", "_change") == [(1, "delete"), (2, "update")]
    assert table.export(f"out/{name}/none", filter="id = 9").files == ()


@pytest.mark.parametrize(
    "to", ["", "/tmp", "other/a", "out/..", "out/a/../../b", "out//a", "out/a\0", "file:///tmp/a"]
)
def test_only_a_folder_under_a_root_is_written(wire, to):
    with refused("invalid_request", '"to"'):
        wire.act("export", table="any", to=to)


@pytest.mark.parametrize("link", ["", "city=sf"])
def test_no_link_is_followed_out_of_the_root(wire, db, root, name, link, tmp_path):
    wire.create_trips(name, *ROWS)
    (root / name / link).parent.mkdir(exist_ok=True)
    (root / name / link).symlink_to(tmp_path)
    with pytest.raises(hudi_flight.InvalidRequestError, match="a link leads") as caught:
        db.table(name).export(f"out/{name}", partition_by="city")
    assert str(root) not in str(caught.value)
    assert not [*tmp_path.iterdir(), *(root / name).rglob("*.parquet")]


def test_a_failure_to_write_shows_no_path(wire, db, root, name):
    wire.create_trips(name, *ROWS)
    (root / name).touch()
    with pytest.raises(hudi_flight.StorageError, match=f"cannot write {name}/") as caught:
        db.table(name).export(f"out/{name}")
    assert str(root) not in str(caught.value)


def test_a_server_with_no_root_exports_nothing(tmp_path):
    with serving(tmp_path) as wire, refused("invalid_request", "--export-root"):
        wire.act("export", table="any", to="out/a")


def test_following_goes_through_a_change_of_schema_until_the_table_is_gone(wire, db, root, name):
    wire.create_trips(name, *ROWS)
    table = db.table(name)
    with closing(table.follow_export(f"out/{name}", timeout="50ms", format="json")) as results:
        assert next(results).num_rows == 3
        table.alter(add={"tip": "double"})
        last = table.upsert([{"id": 1, "city": "sf", "ts": 2, "tip": 1.0}]).completion_time
        result = next(results)
        assert result.checkpoint == last
        row = json.loads((root / name / result.files[0]).read_text())
        assert (row["tip"], row["_change"]) == (1.0, "update")
        db.drop_table(name)
        with pytest.raises(hudi_flight.HistoryExpiredError):
            next(results)
    assert len(list((root / name).iterdir())) == 2


def test_full_files_show_before_the_timeout_and_go_if_nobody_hears_of_them(wire, root, name):
    def until(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    wire.create_trips(name, *((id, "sf", 1, 1.0) for id in range(500)))
    body = {"table": name, "to": f"out/{name}", "query": "incremental", "follow": True}
    action = flight.Action(
        "export", json.dumps(body | {"max_size": 2000, "format": "csv"}).encode()
    )
    results = wire.client.do_action(action)
    until(lambda: list(root.glob(f"{name}/*.csv")))
    del results
    until(lambda: not list(root.glob(f"{name}/*")))


def test_the_action_escapes_formulas_and_counts_them(db, name, root):
    table = db.create_table(name, pa.table({"id": [1, 2], "v": ["=1+1", "-5"]}))
    for options, count, cell in [({}, 1, "'=1+1"), ({"escape_formulas": False}, 0, "=1+1")]:
        result = table.export(f"out/{name}", format="csv", **options)
        assert result.num_escaped == count
        assert f'1,"{cell}"' in (root / name / result.files[0]).read_text()


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    """A server whose export roots hold its warehouse, a mounted table and one that it ignores."""
    top = tmp_path_factory.mktemp("top")
    for folder in ("mounted", "foreign", "dealt/city=sf"):
        Table.create(top / folder, trips().schema)
    roots = {"top": top, "lake": top / "lake", "aside": top / "lake/sales", "in": top / "foreign/x"}
    with serving(top / "lake", tables={"m": top / "mounted"}, export_roots=roots) as wire:
        for table in ("mine", "theirs", "sales.theirs", "dropped", "spread"):
            wire.create_trips(table, ROWS[0])
        wire.act("drop_table", table="dropped")
        (top / "link").symlink_to(top / "lake/theirs/city=sf")
        (top / "lake/spread/city=sf").rename(top / "moved")
        (top / "lake/spread/city=sf").symlink_to(top / "moved")
        yield wire, top


@pytest.mark.parametrize(
    "to",
    [
        *("top/lake", "top/lake/theirs", "top/lake/theirs/.hoodie", "top/lake/mine"),
        *("top/lake/unborn", "top/lake/.trash/x", "lake", "lake/theirs", "aside/theirs/deep"),
        *("top/mounted", "top/foreign/a/b", "in", "top/link", "top/moved", "top/dealt"),
        *("top/new/.hoodie", "aside/unborn"),
    ],
)
def test_nothing_is_written_among_the_files_of_a_table(lake, to):
    wire, top = lake
    before = set(top.rglob("*"))
    with pytest.raises(pa.ArrowInvalid, match="lies in a table or a warehouse") as caught:
        wire.act("export", table="mine", to=to, partition_by=["city"])
    assert str(top) not in str(caught.value)
    assert set(top.rglob("*")) == before


def test_folders_beside_the_tables_are_written(lake):
    wire, top = lake
    wire.act("export", table="mine", to="top/lake2")
    assert read(top / "lake2") == ROWS[:1]


def test_the_command_keeps_out_of_tables_too(lake):
    wire, top = lake
    before = set(top.rglob("*"))
    for to, *place in [
        ("lake/theirs/x", "--url", wire.url),
        ("link", "--url", wire.url),
        ("lake/unborn", "--warehouse", top / "lake"),
    ]:
        result = run("export mine", top / to, *place)
        assert result.exit_code == 1
        assert "lies in a table or a warehouse" in result.output
    assert set(top.rglob("*")) == before
