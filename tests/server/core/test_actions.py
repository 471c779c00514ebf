"""The actions that create, describe, alter and change a table."""

import base64

import pyarrow as pa
import pytest

from tests.support.server import TRIP_COLUMNS, refused

ROWS = [(1, "sf", 1, 10.0), (2, "sf", 1, 20.0), (3, "nyc", 1, 30.0)]


def test_every_listed_action_is_served(wire):
    listed = {action.type: action.description for action in wire.client.list_actions()}
    assert "if_not_exists" in listed["create_table"]
    assert list(wire.act("tables")) == ["tables"]
    assert list(wire.act("list_trash")) == ["entries"]
    assert list(wire.act("begin_transaction")) == ["transaction"]
    assert wire.act("close_connection") == {}
    for action in ("tables", "list_trash", "begin_transaction", "close_connection"):
        del listed[action]
    for action in filter(str.islower, listed):  # the others are those of Flight SQL
        field = "transaction" if action.endswith("_transaction") else "table"
        words = 'give the dropped "table"' if "_trash" in action else f'"{field}" is required'
        with refused("invalid_request", words):
            wire.act(action)


def test_create_table_answers_as_describe(wire, name):
    settings = {
        "type": "cow",
        "table_version": 8,
        "key": ["id"],
        "partition_by": ["city"],
        "ordering": ["ts"],
        "global_keys": True,
    }
    size = {"hoodie.parquet.max.file.size": "1000000"}
    created = wire.act("create_table", table=name, schema=TRIP_COLUMNS, properties=size, **settings)
    assert created == wire.act("describe", table=name)
    assert created.items() >= (settings | {"table": name, "writers": {}}).items()
    assert created["properties"].items() >= size.items()
    assert created["schema"] == TRIP_COLUMNS


@pytest.mark.parametrize(
    ("settings", "scope"),
    [
        ({"key": ["id"], "partition_by": ["city"]}, "partition"),
        ({"key": ["id"], "partition_by": ["city"], "global_keys": True}, "table"),
        ({"key": ["id", "city"], "partition_by": ["city"]}, "table"),
        ({"key": ["id"]}, "table"),
        ({"partition_by": ["city"]}, None),
    ],
)
def test_describe_says_where_a_key_is_unique(wire, name, settings, scope):
    wire.act("create_table", table=name, schema=TRIP_COLUMNS, **settings)
    assert wire.act("describe", table=name)["key_scope"] == scope


def test_both_forms_of_a_described_schema_make_the_same_table(wire, name):
    schema = pa.schema([("id", pa.int32()), ("tags", pa.list_(pa.string()))])
    encoded = base64.b64encode(schema.serialize()).decode()
    first = wire.act("create_table", table=name, schema=encoded)
    for form in ("schema", "arrow_schema"):
        copy = wire.act("create_table", table=f"{name}_{form}", schema=first[form])
        assert copy["schema"] == [
            {"name": "id", "type": "int"},
            {"name": "tags", "type": "array<string>"},
        ]


def test_an_existing_table_is_never_replaced(wire, name):
    wire.create_trips(name, *ROWS)
    with refused("already_exists", name):
        wire.create_trips(name)
    wire.create_trips(name, type="cow", if_not_exists=True)
    assert wire.rows(name) == ROWS


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"schema": "not base64"}, "Arrow IPC"),
        ({"schema": "AAAA"}, "Arrow IPC"),
        ({"schema": [{"name": "id"}]}, "schema[0].type"),
        ({"schema": [{"name": "id", "type": "bigin"}]}, "bigin"),
        ({"key": ["nope"]}, "nope"),
        ({"type": "merge"}, '"mor", "cow"'),
    ],
)
def test_bad_settings_make_no_table(wire, warehouse, name, settings, cause):
    with refused("invalid_request", cause):
        wire.act("create_table", **{"table": name, "schema": TRIP_COLUMNS} | settings)
    assert not (warehouse / name).exists()


def test_delete_by_filter_and_by_keys(wire, name):
    wire.create_trips(name, *ROWS)
    assert wire.act("delete", table=name, filter="fare > 25")["num_deletes"] == 1
    keys = [{"record_key": "1", "partition_path": "city=sf"}]
    assert wire.act("delete", table=name, keys=keys)["num_deletes"] == 1
    assert wire.rows(name) == [ROWS[1]]


@pytest.mark.parametrize("body", [{}, {"filter": ""}, {"filter": []}, {"filter": "a", "keys": []}])
def test_a_vague_delete_deletes_nothing(wire, name, body):
    wire.create_trips(name, *ROWS)
    with refused("invalid_request", "filter"):
        wire.act("delete", table=name, **body)
    assert wire.rows(name) == ROWS


def test_update_then_compact(wire, name):
    load = wire.create_trips(name, *ROWS)
    update = {"set": {"fare": "fare * 2"}, "filter": "city = 'sf'", "message": "surge"}
    assert wire.act("update", table=name, **update)["num_updates"] == 2
    (dirty,) = wire.act("file_slices", table=name, filter="city = 'sf'")["file_slices"]
    assert dirty["partition_path"] == "city=sf"
    assert len(dirty["log_files"]) == 1

    compaction = wire.act("compact", table=name)
    assert (compaction["num_file_groups"], compaction["num_log_files"]) == (1, 1)
    assert wire.act("compact", table=name)["requested_time"] is None
    assert wire.rows(name, query="read_optimized", columns=["fare"]) == [(20,), (30,), (40,)]

    instants = wire.act("timeline", table=name, limit=3)["instants"]
    assert instants[0]["requested_time"] == load["requested_time"]
    assert [instant["message"] for instant in instants] == [None, "surge", None]


def test_partitions_of_a_time(wire, name):
    load = wire.create_trips(name, *ROWS)
    wire.act("append", table=name, records=[{"id": 4, "city": "la", "ts": 1}])
    assert len(wire.act("partitions", table=name)["partitions"]) == 3
    before = wire.act("partitions", table=name, as_of=load["requested_time"])
    assert before == {"partitions": ["city=nyc", "city=sf"]}


def test_alter_table(wire, name):
    wire.create_trips(name, ROWS[0])
    added = wire.act("alter_table", table=name, add=[{"name": "seats", "type": "int"}])
    assert added["warnings"] == []
    altered = wire.act(
        "alter_table",
        table=name,
        rename={"fare": "price"},
        retype={"seats": "bigint"},
        move={"ts": None},
    )
    assert [each["name"] for each in altered["schema"]] == ["ts", "id", "city", "price", "seats"]
    assert altered["schema"][-1]["type"] == "bigint"
    assert "hoodie.schema.on.read.enable" in altered["warnings"][0]
    wire.act("alter_table", table=name, drop=["seats"])
    assert wire.rows(name) == [(1, 1, "sf", 10.0)]


def test_a_column_is_not_added_twice(wire, name):
    wire.create_trips(name)
    with refused("invalid_request", '"a"'):
        wire.act("alter_table", table=name, add=[{"name": "a", "type": "int"}] * 2)
