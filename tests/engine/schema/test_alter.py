"""Explicit changes of schema, and the column ids that they need."""

import json
from random import Random

import pytest

from hudi_flight_engine.errors import InvalidRequestError, SchemaMismatchError
from hudi_flight_engine.schema.evolution import columns_to_verify
from tests.engine.schema.builders import altered, column_list, table_schema


@pytest.mark.parametrize(
    ("change", "after", "on_read"),
    [
        ({"add": {"l.z": "date"}}, "a:int,l:array<struct<x:int,y:int,z:date>>", False),
        ({"move": {"l": None}}, "l:array<struct<x:int,y:int>>,a:int", False),
        ({"move": {"l.x": "l.y"}}, "a:int,l:array<struct<y:int,x:int>>", False),
        ({"retype": {"l.element.x": "long"}}, "a:int,l:array<struct<x:bigint,y:int>>", False),
        (
            {"retype": {"l": "array<struct<x int, y string>>"}},
            "a:int,l:array<struct<x:int,y:string>>",
            False,
        ),
        ({"drop": ["l.x", "a"]}, "l:array<struct<y:int>>", True),
        ({"rename": {"l": "m", "l.x": "w"}}, "a:int,m:array<struct<w:int,y:int>>", True),
        ({"drop": ["l"], "add": {"l": "date"}, "move": {"a": "l"}}, "l:date,a:int", True),
    ],
)
def test_changes_apply_at_any_depth(change, after, on_read):
    schema = altered(table_schema("a int, l array<struct<x int, y int>>"), **change)
    assert (column_list(schema), schema.on_read) == (after, on_read)


@pytest.mark.parametrize("seed", range(10))
def test_moves_apply_one_after_another(seed):
    random, names, moves = Random(seed), list("abcdef"), {}
    schema = table_schema(", ".join(f"{name} int" for name in names))
    for name in random.sample(names, random.randint(1, 6)):
        names.remove(name)
        moves[name] = after = random.choice([None, *names])
        names.insert(names.index(after) + 1 if after else 0, name)
    assert altered(schema, move=moves).arrow.names == names


@pytest.mark.parametrize(
    ("old", "new", "on_read"),
    [
        ("int", "float", False),
        ("double", "string", False),
        ("string", "binary", False),
        ("decimal(10,2)", "decimal(11,2)", False),
        ("decimal(10,2)", "decimal(12,4)", True),
        ("decimal(10,2)", "string", True),
        ("bigint", "decimal(20,0)", True),
        ("string", "date", True),
        ("date", "string", True),
    ],
)
def test_allowed_retypes(old, new, on_read):
    schema = altered(table_schema(f"v {old}"), retype={"v": new})
    assert (column_list(schema), schema.on_read) == (f"v:{new}", on_read)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("bigint", "int"),
        ("string", "int"),
        ("boolean", "string"),
        ("timestamp", "string"),
        ("decimal(10,2)", "decimal(20,1)"),
        ("int", "array<int>"),
        ("struct<x int>", "struct<y int>"),
    ],
)
def test_refused_retypes(old, new):
    with pytest.raises(SchemaMismatchError, match='cannot change column "v" from'):
        altered(table_schema(f"v {old}"), retype={"v": new})


def test_a_scale_that_spark_would_not_apply_is_refused():
    with pytest.raises(SchemaMismatchError, match=r"the nearest it can is decimal\(12,3\)"):
        altered(table_schema("v decimal(10,2)"), retype={"v": "decimal(11,3)"})


def test_a_retype_must_suit_the_older_files_too():
    schema = altered(table_schema("v date"), retype={"v": "string"})
    with pytest.raises(SchemaMismatchError, match="older files may hold it as date"):
        altered(schema, "200", retype={"v": "binary"})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"drop": ["far"]}, 'did you mean "fare"'),
        ({"drop": ["_hoodie_record_key"]}, "meta column"),
        ({"drop": ["s"]}, "cannot be dropped"),
        ({"rename": {"s.id": "key"}}, "cannot be renamed"),
        ({"retype": {"s": "struct<id bigint>"}}, "cannot be retyped"),
        ({"drop": ["m.value"]}, "can only be retyped"),
        ({"drop": ["m.x"]}, "every column"),
        ({"retype": {"m.key": "binary"}}, "cannot change"),
        ({"add": {"fare": "int"}}, "exists already"),
        ({"add": {"FARE": "int"}}, "only by case"),
        ({"add": {"fare.x": "int"}}, "not a struct"),
        ({"rename": {"fare": "m"}}, "used twice"),
        ({"rename": {"fare": "a b"}}, "only ASCII letters"),
        ({"rename": {"fare": "_hoodie_is_deleted"}}, "renamed to"),
        ({"move": {"fare": "s.id"}}, "not another column beside it"),
        ({"drop": ["fare"], "allow_on_read": False}, 'dropping column "fare" needs schema-on-read'),
    ],
)
def test_bad_changes_are_explained(change, message):
    schema = table_schema("fare int, s struct<id int>, m map<string,struct<x int>>")
    with pytest.raises((InvalidRequestError, SchemaMismatchError), match=message):
        altered(schema, protected=["s.id"], **change)


def test_a_change_to_the_same_thing_is_no_change():
    schema = table_schema("a int, b int")
    assert altered(schema, rename={"a": "a"}, retype={"a": "int"}, move={"b": "a"}) == schema


def test_renamed_columns_take_the_avro_names_that_spark_expects():
    schema = altered(table_schema("s struct<d decimal(5,2)>"), rename={"s": "t"})
    assert schema.avro == table_schema("t struct<d decimal(5,2)>").avro


def test_ids_follow_hudis_order_and_are_never_reused():
    schema = altered(table_schema("s struct<x int>, b int"), drop=["b"], add={"b": "array<int>"})
    latest = json.loads(schema.commit_metadata()["latest_schema"])
    s, b = latest["fields"][5:]
    assert (s["id"], s["type"]["fields"][0]["id"], b["id"]) == (5, 7, 8)
    assert b["type"]["element_id"] == latest["max_column_id"] == 9


def test_the_history_begins_with_every_earlier_schema():
    narrow, wide = table_schema("v int"), table_schema("n int, v bigint")
    past = [("10", narrow), ("20", narrow), ("30", wide)]
    schema = altered(wide, rename={"v": "w"}, past=lambda: past)
    versions = json.loads(schema.history_json)["schemas"]
    last_fields = {version["version_id"]: version["fields"][-1] for version in versions}
    assert {number: (f["id"], f["name"], f["type"]) for number, f in last_fields.items()} == {
        100: (6, "w", "long"),
        30: (6, "v", "long"),
        0: (6, "v", "int"),
    }


def test_retypes_that_can_fail_are_listed_for_checking():
    before = table_schema("a int, b string, s struct<x double>, raw binary")
    retype = {"a": "string", "b": "date", "s.x": "decimal(5,2)"}
    assert columns_to_verify(before, altered(before, retype=retype, rename={"b": "c"})) == (
        "c",
        "s",
    )
    assert columns_to_verify(before, altered(before, retype={"raw": "string"})) == ("raw",)
