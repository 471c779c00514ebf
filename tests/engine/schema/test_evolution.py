"""What a write with other columns does to the table's schema."""

import pytest

from hudi_flight_engine.errors import SchemaMismatchError
from hudi_flight_engine.schema.evolution import evolve_schema
from tests.engine.schema.builders import arrow, column_list, table_schema


def evolved(schema, sent, **settings):
    defaults = {"merge": True, "drop_unknown": False, "protected": (), "allow_on_read": True}
    return evolve_schema(schema, arrow(sent), **(defaults | settings))


@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize(
    "sent",
    [
        "d decimal(3,1), n smallint",
        "s struct<y void>",
        "n double",
        "n bigint, _hoodie_commit_time string, _hoodie_is_deleted boolean",
    ],
)
def test_a_batch_that_brings_nothing_new_changes_nothing(sent, merge):
    schema = table_schema("n bigint, d decimal(10,2), s struct<x int, y int>")
    assert evolved(schema, sent, merge=merge).schema is schema


def test_enforce_refuses_or_drops_unknown_columns():
    schema = table_schema("fare int, l array<struct<x int>>")
    sent = "Fare bigint, l array<struct<x bigint, y int>>"
    with pytest.raises(SchemaMismatchError, match='no column "Fare"; did you mean "fare"'):
        evolved(schema, sent, merge=False)
    result = evolved(schema, sent, merge=False, drop_unknown=True)
    assert result.schema is schema
    assert result.dropped == ("Fare", "l.element.y")


@pytest.mark.parametrize(
    ("before", "sent", "after", "on_read"),
    [
        ("a int, b int", "c tinyint, b int", "a:int,b:int,c:int", False),
        ("v int", "v bigint", "v:bigint", False),
        ("v int", "v float", "v:double", False),
        ("v array<float>", "v array<double>", "v:array<double>", False),
        (
            "m map<string,struct<x int>>",
            "m map<string,struct<y date, x bigint>>",
            "m:map<string,struct<x:bigint,y:date>>",
            False,
        ),
        ("v decimal(10,2)", "v decimal(11,2)", "v:decimal(11,2)", False),
        ("v decimal(10,2)", "v decimal(6,5)", "v:decimal(13,5)", True),
        ("v decimal(10,2)", "v decimal(11,3)", "v:decimal(12,3)", True),
        ("v decimal(38,2)", "v decimal(6,5)", "v:decimal(38,2)", False),
    ],
)
def test_merge_grows_the_table(before, sent, after, on_read):
    schema = evolved(table_schema(before), sent).schema
    assert (column_list(schema), schema.on_read) == (after, on_read)


def test_merge_leaves_protected_columns_as_they_are():
    schema = table_schema("id int, s struct<ts int>")
    sent = "id bigint, s struct<ts bigint>"
    assert evolved(schema, sent, protected=["id", "s.ts"]).schema is schema


@pytest.mark.parametrize(
    ("sent", "message"),
    [
        ("v struct<x int>", '"v" is int in the table, but struct<x:int> was sent'),
        ("v int, v int", "twice"),
        ("V int", "only by case"),
        ("`a b` int", '"a b"'),
        ("d decimal(20,2)", r"from decimal\(5,2\) to decimal\(20,2\) needs schema-on-read"),
    ],
)
def test_merge_refuses_what_it_cannot_do(sent, message):
    with pytest.raises(SchemaMismatchError, match=message):
        evolved(table_schema("v int, d decimal(5,2)"), sent, allow_on_read=False)
