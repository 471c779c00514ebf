"""Rows that go through the disk come back complete, grouped and in order."""

import numpy as np
import pyarrow as pa
import pytest

from hudi_flight_engine.runtime.sorting import Shuffle, external_sort, external_sort_by_key
from hudi_flight_engine.runtime.spill import RowSet, SpilledPartitions

COUNT = 1000


def in_pieces(rows):
    return [rows.slice(start, 170) for start in range(0, rows.num_rows, 170)]


def numbered(values):
    return pa.table({"value": values, "position": np.arange(COUNT)})


@pytest.mark.parametrize("chunk_bytes", [None, 1, 200, 1 << 20])
@pytest.mark.parametrize("greatest", [3, 400])
def test_partitions_come_back_ascending_with_their_rows_in_order(chunk_bytes, greatest):
    numbers = np.random.default_rng(greatest).integers(-1, greatest, COUNT)
    partitions = SpilledPartitions(chunk_bytes)
    for rows in in_pieces(numbered(numbers)):
        partitions.add(rows, rows["value"].to_numpy(), in_memory=rows.num_rows < 170)
    found = [(n, pa.concat_tables(tables)["position"].to_pylist()) for n, tables in partitions]
    assert found == [(n, np.flatnonzero(numbers == n).tolist()) for n in np.unique(numbers)[1:]]


def test_a_shuffle_brings_the_rows_of_each_key_together():
    rows = numbered(np.random.default_rng(1).integers(0, 200, COUNT).astype(str))
    shuffle = Shuffle(rows.nbytes, rows.nbytes // 20)
    for piece in in_pieces(rows):
        shuffle.add(piece, piece["value"])
    shuffle.add(rows[:0], rows[:0]["value"])
    tables = list(shuffle)
    assert len(tables) > 10
    assert sum(len(table["value"].unique()) for table in tables) == len(rows["value"].unique())
    assert pa.concat_tables(tables).sort_by("position") == rows


@pytest.mark.parametrize("size", [500, 1 << 20])
def test_both_external_sorts_are_stable(size):
    keys = np.random.default_rng(2).integers(0, 200, COUNT).astype(str).tolist()
    rows = numbered(pa.array(keys, pa.large_binary()))
    entries = RowSet.concat(map(RowSet.from_table, in_pieces(rows)))
    assert pa.concat_tables(external_sort(entries, ["value"], size)) == rows.sort_by("value")
    assert pa.concat_tables(external_sort_by_key(entries, size)) == rows.sort_by("value")
