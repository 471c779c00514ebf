"""Inputs that would double a key or lose a row unseen: no partition column, or a key twice."""

import numpy as np
import pyarrow as pa
import pytest

from hudi_flight_engine import Runtime
from hudi_flight_engine.errors import SchemaMismatchError
from tests.support.tables import (
    PARTITIONED,
    SCHEMA,
    both_types,
    counts,
    create,
    marked,
    read,
    rows,
    stages,
)

STORED = [(1, 1, "a", "sf"), (2, 1, "b", None)]
PLACE = pa.struct({"city": pa.string(), "street": pa.string()})


def placed(*tuples):
    return rows(*tuples, schema=PARTITIONED)


def filled(folder, **settings):
    table = create(folder, PARTITIONED, partition_by="p", **settings)
    table.upsert(placed(*STORED))
    return table


@pytest.mark.parametrize(
    ("operation", "global_keys"),
    [("upsert", False), ("delete", False), ("overwrite", False), ("overwrite", True)],
)
def test_rows_without_the_partition_column_are_refused(tmp_path, operation, global_keys):
    table, sent = filled(tmp_path, global_keys=global_keys), rows((1, 2, "new"))
    with pytest.raises(SchemaMismatchError, match='lack the partition column "p"'):
        getattr(table, operation)(sent)
    with pytest.raises(SchemaMismatchError, match='lack the partition column "p"'):
        table.stage(table.begin(), operation, sent)
    assert read(table) == STORED


@pytest.mark.parametrize(("global_keys", "partial"), [(False, False), (False, True), (True, False)])
def test_a_struct_without_the_partition_field_is_refused(tmp_path, global_keys, partial):
    schema = SCHEMA.append(pa.field("at", PLACE))
    table = create(tmp_path, schema, partition_by="at.city", global_keys=global_keys)
    table.upsert(rows((1, 1, "a", {"city": "sf", "street": "x"}), schema=schema))
    sent = pa.table({"id": [1], "ts": [2], "at": [{"street": "y"}]})
    with pytest.raises(SchemaMismatchError, match=r'lack the partition column "at\.city"'):
        table.upsert(sent, partial=partial)


def test_a_null_that_is_sent_names_the_null_partition(tmp_path):
    table = filled(tmp_path)
    assert counts(table.upsert(placed((2, 2, "new", None)))) == (0, 1, 0)


@both_types
def test_a_table_wide_key_keeps_its_partition_and_nothing_else(tmp_path, type):
    table = filled(tmp_path, global_keys=True, type=type)
    assert counts(table.upsert(pa.table({"id": [1, 3], "ts": [2, 2]}))) == (1, 1, 0)
    for one in stages(table, tmp_path):
        assert read(one) == [(1, 2, None, "sf"), (2, 1, "b", None), (3, 2, None, None)]
        assert read(one, filter="p = 'sf'") == [(1, 2, None, "sf")]


def test_a_table_wide_key_keeps_its_partition_through_batches_and_parts(tmp_path):
    table = filled(tmp_path, global_keys=True)
    sent = marked(rows((1, 2, "x"), (2, 2, "gone"), (1, 3, "y")), False, True, False)
    list(table.write_batches("upsert", sent, [(2, None), (1, None)]))
    assert read(table) == [(1, 3, "y", "sf")]

    transaction = table.begin()
    bare = table.stage(transaction, "upsert", rows((1, 4, "z")))
    whole = table.stage(transaction, "upsert", placed((5, 4, "e", "oslo")))
    with pytest.raises(SchemaMismatchError, match='only some parts have the partition column "p"'):
        table.commit(transaction, [bare, whole])
    table.commit(transaction, [bare])
    assert read(table) == [(1, 4, "z", "sf")]


@pytest.mark.parametrize("operation", ["upsert", "overwrite", "overwrite_table"])
def test_a_write_says_how_many_rows_repeat_a_key(tmp_path, operation):
    table = filled(tmp_path)
    sent = placed((1, 2, "x", "sf"), (1, 4, "y", "sf"), (1, 3, "z", "sf"), (1, 2, "x", "oslo"))
    for _ in range(2):
        (warning,) = getattr(table, operation)(sent, request_id="r").warnings
        assert warning.startswith("2 rows repeat the key of another row")
    assert getattr(table, operation)(placed((1, 5, "x", "sf"))).warnings == ()


def test_repeats_are_counted_across_the_steps_of_a_large_write(tmp_path):
    ids = np.arange(200_000) % 150_000
    with Runtime(memory_limit=16 << 20) as runtime:
        table, sent = create(tmp_path, runtime=runtime), pa.table({"id": ids, "ts": ids})
        assert sent.nbytes > runtime.memory.step_bytes
        (warning,) = table.upsert(sent).warnings
    assert warning.startswith("50,000 rows repeat")


def test_a_delete_may_name_a_key_twice(tmp_path):
    result = filled(tmp_path).delete(placed((1, 2, None, "sf"), (1, 2, None, "sf")))
    assert (counts(result), result.warnings) == ((0, 0, 1), ())
