"""A LOCAL timeline that Spark writes in another time zone than ours."""

import shutil

import pytest

from hudi_flight_engine.timeline.times import wall_time
from tests.spark.harness import layout
from tests.spark.sharing import LAYOUT, Shared, trips

WEST, EAST = "America/Los_Angeles", "Asia/Kolkata"


def take_turns(shared):
    shared.ours.upsert(trips([1, 3], 2))
    shared.spark_write(trips([1], 3))
    shared.ours.upsert(trips([2], 4))
    shared.ours.compact()
    shared.spark_write(trips([2], 5))
    shared.check(trips([1], 3), trips([2], 5), trips([3], 2))
    assert shared.ours.verify().ok


@pytest.mark.parametrize(
    ("version", "zone", "merge_on_read"), [(9, WEST, False), (9, EAST, True), (6, WEST, True)]
)
def test_each_sees_the_others_writes(spark_for, tmp_path, version, zone, merge_on_read):
    shared = Shared(spark_for(version), tmp_path / "t")
    with shared.spark.in_zone(zone):
        shared.spark_write(trips([1, 2], 1), options=layout(**LAYOUT, merge_on_read=merge_on_read))
        take_turns(shared)
        ours = shared.ours.upsert(trips([4], 6)).requested_time
        theirs = shared.ours.timeline()[-2].requested_time
    assert 0 < (wall_time(ours) - wall_time(theirs)).total_seconds() < 900


def test_each_sees_the_others_writes_to_a_copy(spark, tmp_path):
    with spark.in_zone(WEST):
        spark.write(
            tmp_path / "a/t", trips([1, 2], 1), options=layout(**LAYOUT, merge_on_read=True)
        )
        shutil.copytree(tmp_path / "a/t", tmp_path / "t", copy_function=shutil.copyfile)
        take_turns(Shared(spark, tmp_path / "t").open())
