"""The benchmark's figures count only if its check of the rows can fail."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from benchmarks.speed.digest import compute_digest, require_same
from benchmarks.speed.inputs import ChangeSpec, DataSet, DataSetSpec
from benchmarks.trips import make_trips

TRIPS = make_trips(100)
REVERSED = TRIPS.take(np.arange(100)[::-1])


def digest(rows):
    return compute_digest(rows, TRIPS.schema)


def test_the_order_of_rows_and_columns_does_not_count():
    assert digest(REVERSED.select(TRIPS.column_names[::-1])) == digest(TRIPS)


@pytest.mark.parametrize("name", ["rider", "fare", "seats", "began", "city"])
def test_values_in_the_wrong_rows_are_found(name):
    mixed_up = TRIPS.drop_columns(name).append_column(name, REVERSED[name])
    with pytest.raises(AssertionError, match=f"differ in {name}$"):
        require_same(digest(mixed_up), digest(TRIPS))


@pytest.mark.parametrize("rows", [TRIPS[:0], TRIPS[1:], pa.concat_tables([TRIPS[1:], TRIPS[1:2]])])
def test_missing_and_repeated_rows_are_found(rows):
    with pytest.raises(AssertionError, match="wrong rows"):
        require_same(digest(rows), digest(TRIPS))


def test_the_effects_of_changes_add_up_to_the_digest_of_the_table(tmp_path):
    data = DataSet(
        tmp_path, DataSetSpec(100, {"mixed": ChangeSpec(files=3, updates=10, inserts=2)})
    )
    table, expected = data.base.rows(), Counter(data.base.effect)
    for change in data.changes["mixed"][1:]:
        rows = change.rows()
        kept = table.filter(~pc.field("id").isin(rows["id"].combine_chunks()))
        table = pa.concat_tables([kept, rows])
        expected.update(change.effect)
    assert (table.num_rows, pc.sum(table["ts"]).as_py()) == (104, 20)
    assert digest(table) == expected
