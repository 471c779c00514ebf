"""A LOCAL timeline that Spark writes in another time zone than ours.

Each zone needs a JVM of its own: within one, Hudi waits for its clock to pass its last instant.
"""

import shutil
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from hudi_flight_engine.timeline.times import wall_time
from tests.spark.harness import Spark, layout
from tests.spark.sharing import LAYOUT, Shared, trips

WEST, EAST = "America/Los_Angeles", "Asia/Kolkata"


def take_turns(shared):
    """Returns our first commit's time."""
    first = shared.ours.upsert(trips([1, 3], 2))
    shared.spark_write(trips([1], 3))
    shared.ours.upsert(trips([2], 4))
    shared.ours.compact()
    shared.spark_write(trips([2], 5))
    shared.check(trips([1], 3), trips([2], 5), trips([3], 2))
    assert shared.ours.scan(as_of=datetime.now(UTC)).to_arrow().num_rows == 3
    assert shared.ours.verify().ok
    return wall_time(first.requested_time)


@pytest.mark.parametrize(
    ("version", "zone", "merge_on_read"), [(9, WEST, False), (9, EAST, True), (6, WEST, True)]
)
def test_each_sees_the_others_writes(tmp_path, version, zone, merge_on_read):
    with Spark(version, zone) as spark:
        original = Shared(spark, tmp_path / "t")
        original.spark_write(
            trips([1, 2], 1), options=layout(**LAYOUT, merge_on_read=merge_on_read)
        )
        shutil.copytree(original.path, tmp_path / "copy/t", copy_function=shutil.copyfile)

        their_clock = datetime.now(ZoneInfo(zone)).replace(tzinfo=None)
        assert abs(take_turns(original) - their_clock) < timedelta(hours=1, minutes=5)
        take_turns(Shared(spark, tmp_path / "copy/t").open())
