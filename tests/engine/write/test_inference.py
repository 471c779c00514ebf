"""Labels that Avro does not allow, and columns that come with only nulls."""

import random
from contextlib import nullcontext
from datetime import date
from decimal import Decimal

import pyarrow as pa
import pytest

from hudi_flight_engine import Table
from hudi_flight_engine.errors import SchemaMismatchError
from hudi_flight_engine.schema.labels import name_columns
from hudi_flight_engine.schema.table_schema import TableSchema
from hudi_flight_engine.write import inference
from tests.support.tables import read, records


def made_from(folder, rows, **settings):
    table = Table.create(folder / "t", rows.schema, **{"key": "id"} | settings)
    table.upsert(rows)
    return table


def named(*labels, table=None):
    sent = pa.schema([(label, pa.int32()) for label in labels])
    return (name_columns(sent, table.row) if table else name_columns(sent)).names


def table_of(*labels):
    return TableSchema.from_arrow(name_columns(pa.schema([(n, pa.int32()) for n in labels])), "t")


def test_a_label_becomes_snake_case():
    labels = "Sample Number", "Delta 15 N (o/oo)", "2024", "Größe %", "名前", "camelCase"
    assert named(*labels) == [
        *("sample_number", "delta_15_n_o_oo", "_2024", "grosse_pct", "u540du524d", "camelCase")
    ]
    assert named("a b", "a_b") == ["a_b_c8687a", "a_b"]


@pytest.mark.parametrize("seed", range(5))
def test_each_label_keeps_a_column_of_its_own(seed):
    """In any order and any subset, and also once Spark has dropped the record of the labels."""
    chance = random.Random(seed)
    labels = ["a b", "a-b", "A B", "a_b", "a.b", "", "#", "$", "1", "_1", "é", "É", "x y"]
    labels = chance.sample(labels, 8)
    table = table_of(*labels)
    names = dict(zip(labels, table.arrow.names, strict=True))
    for schema in [table, TableSchema.from_arrow(table.arrow, "t")] * 10:
        some = chance.sample(labels, chance.randint(1, 8))
        assert named(*some, table=schema) == [names[label] for label in some]


def test_a_new_label_never_takes_the_column_of_another(tmp_path):
    table = made_from(tmp_path, pa.table({"id": [1], "Price ($)": [1]}))
    euros = pa.table({"id": [2], "Price (€)": [2]})
    with pytest.raises(SchemaMismatchError, match=r'no column "Price \(€\)"'):
        table.upsert(euros)
    assert table.upsert(euros, drop_unknown_columns=True).dropped_columns == ("Price (€)",)
    table.upsert(euros, schema_strategy="merge")
    table.upsert(pa.table({"id": [3], "Price (€)": [3], "Price ($)": [4]}))
    assert read(table) == [(1, 1, None), (2, None, 2), (3, 4, 3)]
    with pytest.raises(SchemaMismatchError, match='both be the column "price"'):
        named("Price ($)", "Price (€)", table=table_of("price"))


def test_labels_work_in_every_kind_of_write(tmp_path):
    def rows(key):
        inner = pa.struct({"In Stock": pa.int64()})
        nested = pa.array([None, [{"In Stock": key}]], pa.large_list(inner))[1:]
        by_key = pa.array([[("A b", {"In Stock": key})]], pa.map_(pa.string(), inner))
        return pa.table({"Row #": [key], "St. Name": ["x"], "All Items": nested, "m": by_key})

    table = made_from(tmp_path, rows(1), key="Row #", partition_by="St. Name")
    table.append(rows(2).to_reader())
    list(table.write_batches("upsert", rows(3), [(1, None)]))
    transaction = table.begin()
    table.commit(transaction, [table.stage(transaction, "upsert", rows(4))])
    table.delete(rows(1))
    items = {key: {"in_stock": key} for key in (2, 3, 4)}
    assert records(table.scan()) == [
        {"row": key, "st_name": "x", "all_items": [item], "m": [("A b", item)]}
        for key, item in items.items()
    ]


def test_an_alteration_takes_labels(tmp_path):
    table = made_from(tmp_path, pa.table({"id": [1], "Old One": [1], "名前": ["a"]}))
    table.alter(add={"New One": pa.int64()}, drop=["Old One"], rename={"名前": "name"})
    table.upsert(pa.table({"id": [1], "New One": [2], "名前": ["b"]}))
    assert records(table.scan()) == [{"id": 1, "name": "b", "new_one": 2}]


@pytest.mark.parametrize(
    ("settings", "nothing", "value"),
    [
        ({}, None, 1.5),
        ({"type": "cow"}, None, date(2026, 3, 15)),
        ({"table_version": 6}, None, Decimal("1.50")),
        ({}, None, {"a": [True]}),
        ({}, [], [1]),
        ({}, {"a": None, "b": 1}, {"a": 2, "b": 1}),
    ],
)
def test_the_first_values_give_a_column_its_type(tmp_path, settings, nothing, value):
    table = made_from(tmp_path, pa.table({"id": [1, 2], "x": [nothing] * 2}), **settings)
    start = table.upsert(pa.table({"id": [2], "x": [nothing]})).requested_time
    table.index()
    assert not table.upsert(pa.table({"id": [1], "x": [value]})).warnings
    for opened in (table, Table.open(tmp_path / "t")):
        assert read(opened) == [(1, value), (2, nothing)]
        assert read(opened, as_of=start) == [(1, nothing), (2, nothing)]
        changes = opened.scan(query="changes", start=start).to_arrow()
        assert set(changes["id"].to_pylist()) <= {1, 2}
        assert value in changes["x"].to_pylist()
    assert not table.verify().findings


def test_a_stream_and_a_staged_part_give_types_too(tmp_path):
    table = made_from(tmp_path, pa.table({"id": [1], "a": [None], "b": [None], "gone": [1]}))
    table.alter(drop=["gone"])  # which turns on schema-on-read
    list(table.write_batches("upsert", pa.table({"id": [2], "a": [2]}), [(1, None)]))
    transaction = table.begin()
    part = table.stage(transaction, "upsert", pa.table({"id": [3], "b": [True]}))
    table.commit(transaction, [part])
    assert read(table) == [(1, None, None), (2, 2, None), (3, None, True)]


def test_text_settles_the_type_and_nulls_or_a_bad_write_do_not(tmp_path):
    table = made_from(tmp_path, pa.table({"id": [1], "x": [None]}))
    table.upsert(pa.table({"id": [1], "x": pa.nulls(1, pa.float64())}))
    with pytest.raises(SchemaMismatchError):
        table.upsert(pa.table({"x": [1], "id": [1.5]}))
    table.upsert(pa.table({"id": [1], "x": ["text"]}))
    with pytest.raises(SchemaMismatchError, match="string in the table, but bigint"):
        table.upsert(pa.table({"id": [2], "x": [1]}))
    with pytest.raises(SchemaMismatchError, match="cannot change"):
        table.alter(retype={"x": pa.int64()})
    assert read(table) == [(1, "text")]


def test_a_large_table_is_rewritten_only_when_asked(tmp_path, monkeypatch):
    monkeypatch.setattr(inference, "_MAX_INFERRED_REWRITE_BYTES", 1)
    table = made_from(tmp_path, pa.table({"id": [1], "x": [None]}))
    with pytest.raises(SchemaMismatchError, match="alter the table"):
        table.upsert(pa.table({"id": [2], "x": [1]}))
    table.alter(retype={"x": pa.int64()})
    table.upsert(pa.table({"id": [2], "x": [1]}))
    assert read(table) == [(1, None), (2, 1)]


@pytest.mark.parametrize(("theirs", "late_type"), [(1, pa.float64()), ("2026-03-15", pa.date32())])
def test_a_type_that_comes_too_late_converts_nothing(tmp_path, theirs, late_type):
    table = made_from(tmp_path, pa.table({"id": [1], "x": [None]}))
    inferred = table.choose_first_types({("x",): late_type})
    assert inferred == {"x": late_type}
    table.upsert(sent := pa.table({"id": [1], "x": [theirs]}))
    with pytest.raises(SchemaMismatchError) if isinstance(theirs, str) else nullcontext():
        table.give_first_types(inferred)
    assert table.scan().to_arrow()["x"].equals(sent["x"])
