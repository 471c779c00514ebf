"""An upload commits only if it is well formed and has stated its end."""

import pyarrow as pa
import pytest
from pyarrow import flight

from tests.support.server import COMMIT, command, refused, trips

ROWS = [(1, "sf", 1, 10.0), (2, "nyc", 1, 20.0)]


def counts(result):
    return result["num_inserts"], result["num_updates"], result["num_deletes"]


def test_each_operation(wire, name):
    wire.create_trips(name)

    def put(operation, *rows):
        return counts(wire.put(trips(*rows), table=name, operation=operation))

    assert put("append", *ROWS) == (2, 0, 0)
    assert put("upsert", (1, "sf", 2, 11.0), (3, "sf", 1, 30.0)) == (1, 1, 0)
    assert put("delete", (3, "sf", 1, 0.0)) == (0, 0, 1)
    put("overwrite", (4, "nyc", 1, 40.0))
    assert wire.rows(name) == [(1, "sf", 2, 11.0), (4, "nyc", 1, 40.0)]
    put("overwrite_table", (5, "la", 1, 50.0))
    assert wire.rows(name) == [(5, "la", 1, 50.0)]


def test_a_last_message_ends_the_upload(wire, name):
    wire.create_trips(name)
    result = wire.send(command(table=name, operation="append"), trips(*ROWS), COMMIT)
    assert result["requested_time"] <= result["completion_time"]
    assert wire.rows(name) == ROWS


def test_the_last_message_may_carry_rows(wire, name):
    wire.create_trips(name)
    (batch,) = trips(*ROWS).to_batches()
    writer, _ = wire.client.do_put(command(table=name, operation="append"), batch.schema)
    with writer:
        writer.write_batch(batch[:1])
        writer.write_with_metadata(batch[1:], COMMIT)
    assert wire.rows(name) == ROWS


@pytest.mark.parametrize(
    ("fields", "metadata", "advice"),
    [
        ({}, None, '{"commit": true}'),
        ({}, b'{"commit": false}', '{"commit": true}'),
        ({}, b'{"comit": true}', 'did you mean "commit"'),
        ({"rows": 1}, None, '"rows" is 1'),
        ({"rows": 3}, None, "2 rows came"),
        ({"rows": 3}, COMMIT, "2 rows came"),
    ],
)
def test_an_upload_with_no_proper_end_commits_nothing(wire, name, fields, metadata, advice):
    wire.create_trips(name)
    before = wire.act("timeline", table=name)
    with refused("invalid_request", advice):
        wire.send(command(table=name, operation="append", **fields), trips(*ROWS), metadata)
    assert wire.act("timeline", table=name, pending=True) == before


def test_rows_after_the_end_commit_nothing(wire, name):
    wire.create_trips(name)
    (batch,) = trips(*ROWS).to_batches()
    writer, _ = wire.client.do_put(command(table=name, operation="append"), batch.schema)
    with refused("invalid_request", "came after"), writer:
        writer.write_with_metadata(batch, COMMIT)
        writer.write_batch(batch)
    assert wire.rows(name) == []


def test_no_rows_make_no_commit(wire, name):
    wire.create_trips(name)
    result = wire.put(trips(), table=name, operation="upsert")
    assert (result["requested_time"], counts(result)) == (None, (0, 0, 0))


@pytest.mark.parametrize(("key", "expected"), [(["id"], 2), ([], 4)])
def test_a_path_upserts_or_else_appends(wire, name, key, expected):
    wire.create_trips(name, *ROWS, key=key, ordering=[])
    wire.send(flight.FlightDescriptor.for_path(name), trips(*ROWS))
    assert len(wire.rows(name)) == expected


def test_create_makes_the_table_only_once(wire, name):
    request = {"table": name, "operation": "upsert", "create": {"key": ["id"], "type": "cow"}}
    assert counts(wire.put(trips(*ROWS), **request)) == (2, 0, 0)
    assert counts(wire.put(trips(*ROWS), **request)) == (0, 2, 0)
    assert wire.act("describe", table=name)["type"] == "cow"


@pytest.mark.parametrize(("rows", "announced"), [([(None, "sf", 1, 1.0)], 1), (ROWS, 5)])
def test_a_failed_create_leaves_no_table(wire, warehouse, name, rows, announced):
    with pytest.raises(pa.ArrowInvalid):
        wire.put(
            trips(*rows), table=name, operation="upsert", create={"key": ["id"]}, rows=announced
        )
    assert not (warehouse / name).exists()


def test_schema_options_reach_the_table(wire, name):
    wire.create_trips(name)
    wider = trips(*ROWS).append_column("tip", pa.array([1.0, 2.0]))
    with refused("schema_mismatch", "tip"):
        wire.put(wider, table=name, operation="upsert")
    dropped = wire.put(wider, table=name, operation="upsert", drop_unknown_columns=True)
    assert dropped["dropped_columns"] == ["tip"]
    wire.put(wider, table=name, operation="upsert", schema_strategy="merge")
    without_tip = trips((1, "sf", 2, 11.0))
    wire.put(without_tip, table=name, operation="upsert", partial=True)
    assert wire.rows(name) == [(1, "sf", 2, 11.0, 1.0), (2, "nyc", 1, 20.0, 2.0)]


@pytest.mark.parametrize(
    ("operation", "option"), [("append", "partial"), ("delete", "drop_unknown_columns")]
)
def test_an_option_that_cannot_apply_is_refused(wire, name, operation, option):
    wire.create_trips(name)
    with refused("invalid_request", option):
        wire.put(trips(*ROWS), table=name, operation=operation, **{option: True})


@pytest.mark.parametrize(
    "city",
    [
        pa.array([b"\xff\xfe"]).view(pa.string()),
        pa.DictionaryArray.from_arrays([7], ["sf"], safe=False),
    ],
    ids=["not UTF-8", "index past the dictionary"],
)
def test_malformed_arrow_data_is_refused(wire, name, city):
    wire.create_trips(name)
    writer, _ = wire.client.do_put(
        command(table=name, operation="append", rows=1),
        (batch := pa.record_batch({"id": [1], "city": city, "ts": [1]})).schema,
    )
    with refused("invalid_request", "not valid Arrow"), writer:
        writer.write_batch(batch)
    assert wire.rows(name) == []


def test_a_nested_name_that_is_not_utf8_is_refused(wire, name):
    data = pa.table({"point": pa.nulls(1, pa.struct([(b"\xff", pa.int32())]))})
    with refused("invalid_request", "not UTF-8"):
        wire.put(data, table=name, operation="append", create={})
