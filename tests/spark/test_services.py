"""The table changes under an open `Table`: metadata, versions, compactions and clustering."""

import pyarrow as pa
import pytest

from hudi_flight_engine.config.table_config import TableConfig
from tests.spark.harness import table_properties
from tests.spark.sharing import NO_METADATA, Shared, listed, trips

WITH_METADATA = {"hoodie.metadata.enable": "true"}


def config_of(shared):
    return TableConfig(table_properties(shared.path))


def test_spark_adopts_a_metadata_table_that_we_made(each_spark, tmp_path):
    shared = Shared(each_spark, tmp_path / "t", WITH_METADATA).create(properties=WITH_METADATA)
    assert config_of(shared).metadata_partitions == ("files",)
    shared.ours.append(trips(range(4), 10))
    shared.ours.upsert(trips([1], 20))
    shared.check(trips([0, 2, 3], 10), trips([1], 20), hudi_rs=True)

    first_files = set(shared.path.glob(".hoodie/metadata/files/*.hfile"))
    shared.spark_write(trips([2, 4], 30))
    assert all(file.exists() for file in first_files), "Spark rebuilt it"
    shared.ours.upsert(trips([3], 40))
    # Statistics that Spark added must follow our commit, or this filter would lose the row.
    newest = each_spark.read(shared.path, where="ts > 35", options=WITH_METADATA)
    assert listed(newest) == listed(trips([3], 40))
    shared.check(trips([0], 10), trips([1], 20), trips([2, 4], 30), trips([3], 40), hudi_rs=True)


@pytest.mark.parametrize("version", [6, 8])
def test_spark_upgrades_the_table(spark, tmp_path, version):
    shared = Shared(spark, tmp_path / "t").create(table_version=version, properties=WITH_METADATA)
    shared.ours.append(trips(range(6), 10))
    shared.ours.upsert(trips([1, 2], 20))
    shared.ours.delete(trips([5], 20))

    shared.spark_write(trips([2, 3], 30))
    assert shared.ours.describe().table_version == 9
    shared.ours.upsert(pa.concat_tables([trips([3, 6], 40), trips([1], 15)]))
    rows = trips([0, 4], 10), trips([1], 20), trips([2], 30), trips([3, 6], 40)
    shared.check(*rows, hudi_rs=True)


def pending_actions(shared):
    return [one.action for one in shared.ours.timeline(pending=True) if not one.completion_time]


def test_we_write_around_a_compaction_that_spark_left_pending(each_spark, tmp_path):
    shared = Shared(each_spark, tmp_path / "t", WITH_METADATA).create(properties=WITH_METADATA)
    table = shared.ours
    table.append(trips(range(6), 10))
    table.upsert(trips([0, 1], 20))

    each_spark.schedule_compaction(shared.path)
    table.upsert(trips([1, 2], 30))
    table.delete(trips([3], 30))
    assert pending_actions(shared) == ["compaction"]
    rows = trips([0], 20), trips([1, 2], 30), trips([4, 5], 10)
    shared.check(*rows)
    each_spark.compact(shared.path)
    assert pending_actions(shared) == []
    shared.check(*rows, hudi_rs=True)

    table.delete(trips([5], 30))
    each_spark.schedule_compaction(shared.path)
    table.upsert(trips([4], 40))
    assert pending_actions(shared) == ["compaction"]
    table.upsert(trips([5], 1))  # a log would lose to the delete, so this needs a base file
    assert pending_actions(shared) == []
    shared.spark_write(trips([5], 2))
    shared.check(trips([0], 20), trips([1, 2], 30), trips([4], 40), trips([5], 2), hudi_rs=True)


def test_we_write_after_spark_has_clustered_cleaned_and_archived(spark, tmp_path):
    services = {
        "hoodie.clustering.inline": True,
        "hoodie.clustering.inline.max.commits": 1,
        "hoodie.clean.commits.retained": 1,
        "hoodie.keep.min.commits": 2,
        "hoodie.keep.max.commits": 3,
        "hoodie.commits.archival.batch": 1,
    }
    shared = Shared(spark, tmp_path / "t", NO_METADATA).create()
    for n in range(6):
        shared.ours.upsert(trips([n, n + 1], 10 + n))
    shared.spark_write(trips([0], 20), options=services)
    assert "cluster" in [one.operation for one in shared.ours.timeline()]
    assert len(shared.ours.timeline(archived=True)) > len(shared.ours.timeline())

    shared.ours.upsert(trips([1, 2, 3, 4, 7], 30))
    shared.check(trips([0], 20), trips([5, 6], 15), trips([1, 2, 3, 4, 7], 30), hudi_rs=True)
