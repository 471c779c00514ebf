"""Spark goes on with an old table after each of the two ways to version 6."""

import pyarrow.compute as pc
import pytest

from hudi_flight_engine import Table
from tests.fixtures.rows import trips
from tests.spark.sharing import Shared
from tests.support.foreign import unpack


@pytest.mark.parametrize("name", ["upgraded_v6", "late_rows_v3", "rewritten_v5"])
def test_both_engines_write_an_upgraded_table_or_a_clone(spark_for, tmp_path, name):
    path = unpack(name, tmp_path).path
    if name != "upgraded_v6":
        Table.open(path).clone(path := tmp_path / "copy")
    shared = Shared(spark_for(6), path, {"hoodie.metadata.enable": True}).open()
    old = shared.ours.scan().to_arrow().filter(pc.field("id") > 1)

    for ts in range(100, 112):  # enough to compact the metadata table
        shared.ours.upsert(trips([0, 1, 20], ts))
    shared.check(old, trips([0, 1, 20], 111))
    shared.spark_write(trips([1, 21], 200))
    shared.check(old, trips([0, 20], 111), trips([1, 21], 200))
    assert shared.ours.verify().findings == ()
