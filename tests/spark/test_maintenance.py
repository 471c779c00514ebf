"""Spark reads, and goes on writing, after each of our services."""

import pytest

from tests.spark.sharing import Shared, listed, trips
from tests.support.tables import make_inflight

OURS = {"hoodie.keep.min.commits": "2", "hoodie.metadata.compact.max.delta.commits": "2"}
SPARK_SERVICES = {
    "hoodie.cleaner.commits.retained": 1,
    "hoodie.keep.min.commits": 2,
    "hoodie.keep.max.commits": 3,
    "hoodie.commits.archival.batch": 1,
    "hoodie.metadata.compact.max.delta.commits": 2,
}


def count(shared, action, **which):
    return sum(entry.action == action for entry in shared.ours.timeline(**which))


@pytest.mark.parametrize("has_metadata", [False, True], ids=["plain", "metadata"])
@pytest.mark.parametrize("version", [9, 6])
def test_spark_follows_cleaning_savepoints_and_archival(spark_for, tmp_path, version, has_metadata):
    options = {"hoodie.metadata.enable": str(has_metadata).lower()}
    shared = Shared(spark_for(version), tmp_path / "t", options).create(properties=OURS | options)
    table = shared.ours
    table.append(trips(range(6), 10), writer_id="w", sequence=1)
    table.overwrite(trips([1, 3], 11))
    table.upsert(trips([0], 12))
    table.compact()
    table.clean(retain_commits=1)
    in_a_log = table.upsert(trips([2], 13))
    for ts in range(14, 19):
        table.upsert(trips([1], ts))
    table.compact()
    saved = table.savepoint().requested_time
    then = trips([0], 12), trips([2], 13), trips([4], 10), trips([3], 11), trips([1], 18)
    table.upsert(trips([1, 4], 20))
    assert table.archive().num_instants > 4
    assert in_a_log.requested_time not in [entry.requested_time for entry in table.timeline()]
    rows = trips([0], 12), trips([2], 13), trips([3], 11), trips([1, 4], 20)
    shared.check(*rows)
    shared.check(*then, as_of=saved)  # after a clean Spark refuses this, savepoint or not

    table.compact()
    assert table.clean(retain_commits=1).num_files_deleted > 0
    table.upsert(trips([3], 25))
    shared.spark_write(trips([0, 6], 30), options=SPARK_SERVICES)
    assert listed(table.scan(as_of=saved).to_arrow()) == listed(*then)

    # The log of id 3 now belongs to an archived commit, and each extends the other's archive.
    table.remove_savepoint(saved)
    for ts in range(31, 37):
        table.upsert(trips([2], ts))
    assert table.archive().num_instants > 0
    archived = count(shared, "deltacommit", archived=True) - count(shared, "deltacommit")
    shared.spark_write(trips([4], 40), options=SPARK_SERVICES)
    assert count(shared, "deltacommit", archived=True) == 19
    assert count(shared, "deltacommit", archived=True) - count(shared, "deltacommit") >= archived
    shared.check(trips([0, 6], 30), trips([1], 20), trips([2], 36), trips([3], 25), trips([4], 40))
    assert table.verify().ok
    assert table.describe().writers == {"w": 1}


def test_spark_upgrades_a_table_that_we_archived_and_finishes_our_clean(spark, tmp_path):
    options = {"hoodie.metadata.enable": "false"}
    shared = Shared(spark, tmp_path / "t", options)
    table = shared.create(type="cow", table_version=6, properties=OURS).ours
    table.append(trips(range(4), 10))
    table.overwrite(trips([1], 11))
    times = [table.upsert(trips([0], ts)).requested_time for ts in range(12, 17)]
    table.clean(retain_commits=5)
    table.clean(retain_commits=4)
    table.archive()
    table.upsert(trips([0], 1), writer_id="w", sequence=7)  # late, so the commit has no file
    shared.spark_write(trips([2], 20))
    assert table.describe().table_version == 9
    assert table.upsert(trips([0], 99), writer_id="w", sequence=7).duplicate
    assert set(times) <= {entry.requested_time for entry in table.timeline(archived=True)}

    files = {file: file.read_bytes() for file in shared.path.glob("*/*.parquet")}
    deleted = table.clean(retain_commits=1).num_files_deleted
    make_inflight(tmp_path, table.timeline()[-1].requested_time)
    for file, content in files.items():
        file.write_bytes(content)
    shared.spark_write(trips([1], 30))
    assert sum(not file.exists() for file in files) == deleted > 0
    shared.check(trips([0], 16), trips([2], 20), trips([1], 30))
