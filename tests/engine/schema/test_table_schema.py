import json
from datetime import UTC, datetime
from decimal import Decimal

import fastavro
import pyarrow as pa
import pytest

from hudi_flight_engine.errors import (
    ConflictError,
    CorruptError,
    HudiError,
    SchemaMismatchError,
    UnsupportedError,
)
from hudi_flight_engine.schema.columns import META_COLUMNS
from hudi_flight_engine.schema.evolution import alter_schema
from hudi_flight_engine.schema.table_schema import TableSchema
from tests.engine.schema.builders import (
    altered,
    arrow,
    column_list,
    committed,
    foreign,
    table_schema,
)

POINT = {"type": "record", "name": "Point", "fields": [{"name": "x", "type": "int"}]}
SUIT = {"type": "enum", "name": "Suit", "symbols": ["hearts", "clubs"]}
MILLIS = {"type": "long", "logicalType": "timestamp-millis"}


@pytest.mark.parametrize(
    ("sent", "stored"),
    [
        (pa.int8(), "int"),
        (pa.uint32(), "bigint"),
        (pa.float16(), "float"),
        (pa.date64(), "date"),
        (pa.timestamp("ns", "Asia/Tokyo"), "timestamp"),
        (pa.timestamp("s"), "timestamp_ntz"),
        (pa.decimal256(20, 2), "decimal(20,2)"),
        (pa.dictionary(pa.int8(), pa.large_string()), "string"),
        (pa.uuid(), "binary"),
        (pa.large_list(pa.string_view()), "array<string>"),
        (pa.list_(pa.float32(), 3), "array<float>"),
    ],
    ids=str,
)
def test_types_are_normalised(sent, stored):
    fields = [pa.field("_hoodie_record_key", pa.string()), pa.field("v", sent, nullable=False)]
    schema = TableSchema.from_arrow(pa.schema(fields), "t")
    assert schema.arrow == schema.storage_schema == arrow(f"v {stored}")


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ("`360p` int", '"360p"'),
        ("`unit price` int", '"unit price"'),
        ("`a-b` int", '"a-b"'),
        ("s array<struct<`1Min` int>>", '"s.element.1Min"'),
        ("a int, A int", "only by case"),
        ("s struct<a int, a int>", '"s.a".*twice'),
        ("t time", "time of day"),
        ("m map<int,int>", "keys must be strings"),
        ("_hoodie_is_deleted string", "must be boolean"),
        ("_HOODIE_RECORD_KEY string", "reserves"),
        ("_hoodie_record_key string", "at least one column"),
    ],
)
def test_what_spark_could_not_open_is_refused(columns, message):
    with pytest.raises(SchemaMismatchError, match=message):
        table_schema(columns)


def test_avro_names_are_those_that_spark_gives():
    schema = table_schema("items array<struct<cost decimal(9,3)>>")
    item = json.loads(schema.avro)["fields"][0]["type"][1]["items"][1]
    assert (item["namespace"], item["name"]) == ("hoodie.trips.trips_record", "items")
    assert item["fields"][0]["type"][1] == {
        "type": "fixed",
        "name": "fixed",
        "namespace": "hoodie.trips.trips_record.items.cost",
        "size": 4,
        "logicalType": "decimal",
        "precision": 9,
        "scale": 3,
    }


def test_any_table_name_makes_a_valid_record_name():
    schema = TableSchema.from_arrow(arrow("a int"), "1st-try")
    assert json.loads(schema.avro)["name"] == "__st__try_record"


def test_meta_fields_are_added_and_stripped():
    schema = table_schema("a int")
    fields = json.loads(schema.avro_with_meta)["fields"]
    assert [field["name"] for field in fields] == [*META_COLUMNS, "a"]
    assert {TableSchema.from_avro(schema.avro_with_meta)} == {schema}


def test_foreign_text_is_kept():
    text = json.dumps(POINT, indent=2)
    assert TableSchema.from_avro(text).commit_metadata() == {"schema": text}


def test_foreign_details_survive_a_change():
    before = foreign(
        {"name": "suit", "type": SUIT, "doc": "kept"},
        {"name": "n", "type": ["int", "null"], "default": 7},
        {"name": "a", "type": POINT},
        {"name": "b", "type": "Point"},
        {"name": "c", "type": "Point"},
    )
    after = altered(before, add={"c.y": "int"}, retype={"n": "bigint"})
    fastavro.parse_schema(json.loads(after.avro))
    suit, n, _, b, _ = json.loads(after.avro)["fields"]
    assert (suit["doc"], suit["type"]["symbols"]) == ("kept", SUIT["symbols"])
    assert (n["type"], n["default"], b["type"]) == (["long", "null"], 7, "Point")
    assert column_list(after).endswith("b:struct<x:int>,c:struct<x:int,y:int>")


def test_defaults_are_in_the_canonical_type():
    cents = {"type": "bytes", "logicalType": "decimal", "precision": 4, "scale": 2}
    schema = foreign(
        {"name": "at", "type": MILLIS, "default": 1000},
        {"name": "cost", "type": cents, "default": "\u00ff"},
        {"name": "p", "type": {"type": "array", "items": POINT}, "default": [{"x": 1}]},
        {"name": "none", "type": "int"},
    )
    assert [schema.column_default(name).as_py() for name in schema.arrow.names] == [
        datetime(1970, 1, 1, 0, 0, 1, tzinfo=UTC),
        Decimal("-0.01"),
        [{"x": 1}],
        None,
    ]


@pytest.mark.parametrize(
    "avro_type", [["int", "string"], ["null", "r"], {"type": "bytes", "logicalType": "vector"}]
)
def test_types_with_no_arrow_form_are_unsupported(avro_type):
    with pytest.raises(UnsupportedError, match='"v"'):
        foreign({"name": "v", "type": avro_type})


@pytest.mark.parametrize("text", ["{", "{}", '"int"', '{"type": "record", "name": "r"}'])
def test_a_damaged_schema_is_corrupt(text):
    with pytest.raises(CorruptError):
        TableSchema.from_avro(text)


def test_only_missing_columns_are_appended():
    schema = table_schema("a int")
    assert schema.with_columns(arrow("a string")) is schema
    assert column_list(schema.with_columns(arrow("a int, city string"))) == "a:int,city:string"


def test_a_change_by_id_is_dated_by_its_commit():
    before = altered(table_schema("a int, b int, c int"), "100", drop=["c"])
    pending = alter_schema(before, drop=["b"], protected=(), allow_on_read=True)
    with pytest.raises(HudiError, match="stamped"):
        pending.commit_metadata()
    with pytest.raises(ConflictError):
        pending.stamped("99")
    stamped = pending.stamped("200")
    assert [v["version_id"] for v in json.loads(stamped.history_json)["schemas"]] == [200, 100, 0]
    assert stamped.stamped("300") is stamped
    assert committed(pending, "200") == stamped != pending
