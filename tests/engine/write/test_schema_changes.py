"""Schemas that grow with the rows that are written."""

import numpy as np
import pyarrow as pa
import pytest

from hudi_flight_engine.errors import InvalidRequestError, SchemaMismatchError
from tests.support.tables import PARTITIONED, both_types, create, read, rows, stages

pytestmark = both_types

MERGE = {"hoodie.schema.evolution.strategy": "merge"}


def test_columns_match_by_name(tmp_path, type):
    table = create(tmp_path, type=type, properties=MERGE)
    first = table.upsert(rows((1, 1, "x"), (2, 1, "y")))
    table.upsert(pa.table({"id": [1], "a": [1.5], "ts": [2], "v": ["X"]}))
    table.upsert(pa.table({"v": ["z"], "ts": [1], "id": [3], "b": [True]}))
    for stage in stages(table, tmp_path):
        assert stage.scan().schema.names == ["id", "ts", "v", "a", "b"]
        assert read(stage) == [
            (1, 2, "X", 1.5, None),
            (2, 1, "y", None, None),
            (3, 1, "z", None, True),
        ]
        assert read(stage, as_of=first.requested_time) == [(1, 1, "x"), (2, 1, "y")]


def test_a_wider_type_reaches_files_that_were_not_rewritten(tmp_path, type):
    narrow = PARTITIONED.set(2, pa.field("v", pa.int32()))
    table = create(tmp_path, narrow, type=type, partition_by="p", properties=MERGE)
    table.upsert(rows((1, 1, 1, "a"), (2, 1, 2, "b"), schema=narrow))
    table.upsert(pa.table({"id": [1], "ts": [2], "v": [0.5], "p": ["a"]}))
    for stage in stages(table, tmp_path):
        assert stage.scan().schema.field("v").type == pa.float64()
        assert read(stage, filter="v > 1.5") == [(2, 1, 2.0, "b")]

    with pytest.raises(SchemaMismatchError, match=r'"v".*double.*struct'):
        table.upsert(pa.table({"id": [1], "ts": [3], "v": [{"x": 1}], "p": ["a"]}))
    table.upsert(rows((1, 3, 7, "a"), schema=narrow))
    assert read(table, columns=["v"]) == [(2.0,), (7.0,)]


def test_enforce_refuses_or_drops_unknown_columns(tmp_path, type):
    table = create(tmp_path, type=type)
    data = pa.table({"ts": [1], "extra": [1], "id": [1]})
    with pytest.raises(SchemaMismatchError, match="extra"):
        table.upsert(data)
    with pytest.raises(InvalidRequestError, match="drop_unknown_columns"):
        table.upsert(data, schema_strategy="merge", drop_unknown_columns=True)
    assert table.upsert(data, drop_unknown_columns=True).dropped_columns == ("extra",)
    assert read(table) == [(1, 1, None)]


def test_a_retype_that_a_stored_value_cannot_make_is_refused(tmp_path, type):
    table = create(tmp_path, type=type)
    table.upsert(rows((1, 1, "2024-01-02")))
    table.upsert(rows((1, 2, "soon")))
    with pytest.raises(SchemaMismatchError, match='"v"'):
        table.alter(retype={"v": pa.date32()})
    assert read(table) == [(1, 2, "soon")]


@pytest.mark.parametrize("operation", ["append", "upsert"])
def test_batches_may_have_more_values_together_than_their_dictionary_codes_count(
    tmp_path, type, operation
):
    data = rows(*[(id, 1, f"v{id}") for id in range(200)])
    encoded = data.schema.set(2, pa.field("v", pa.dictionary(pa.int8(), pa.string())))
    halves = [half.cast(encoded) for half in (data[:100], data[100:])]
    table = create(tmp_path, type=type)
    getattr(table, operation)(pa.concat_tables(halves))
    assert table.scan().to_arrow().sort_by("id").equals(data)


@pytest.mark.parametrize(
    "values",
    [
        pa.array([0.0, -0.0]),
        pa.array(np.array([1.5, 2.5], np.float16)),
        pa.array([[1], [2]]),
        pa.array([{"a": 1}, {"a": 2}]),
    ],
    ids=lambda values: str(values.type),
)
@pytest.mark.parametrize("is_nested", [False, True])
def test_batches_may_have_dictionaries_of_any_values(tmp_path, type, values, is_nested):
    def wrap(column):
        return pa.StructArray.from_arrays([column], ["inner"]) if is_nested else column

    chunks = [wrap(pa.DictionaryArray.from_arrays([0], values[at : at + 1])) for at in (0, 1)]
    plain = pa.table({"id": [0, 1], "ts": [1, 1], "v": wrap(values)})
    table = create(tmp_path, plain.schema, type=type)
    table.upsert(plain.set_column(2, "v", pa.chunked_array(chunks)))
    stored = table.scan().to_arrow().sort_by("id")
    assert repr(stored.to_pylist()) == repr(plain.cast(stored.schema).to_pylist())
