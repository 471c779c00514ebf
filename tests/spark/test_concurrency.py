"""A Spark job with no settings of its own and we write one local table at once."""

import os
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import count

import pyarrow as pa
import pytest

from hudi_flight_engine.commit.inflight import InflightCommit
from hudi_flight_engine.config.property_rules import job_settings
from hudi_flight_engine.write import committer
from tests.spark.harness import SparkError, table_properties
from tests.spark.sharing import Shared, trips

MULTI_WRITER = {
    "hoodie.write.concurrency.mode": "optimistic_concurrency_control",
    "hoodie.write.lock.provider": (
        "org.apache.hudi.client.transaction.lock.FileSystemBasedLockProvider"
    ),
    "hoodie.metadata.index.column.stats.enable": "false",
}
PAUSE_SECONDS = 0.5


class Race:
    """Each engine inserts keys of its own, and both update keys that are already there."""

    def __init__(self, shared):
        self.shared = shared
        self.acknowledged = []
        self._numbers = count(100)

    def write(self, send, city):
        number = next(self._numbers)
        rows = trips([0, number], number, city)
        send(rows)
        self.acknowledged.append(rows)

    def spark_writes(self):
        self.write(self.shared.spark_write, "sparks")
        try:
            self.write(self.shared.spark_write, "both")
        except SparkError as error:
            if "Cannot resolve conflicts" not in str(error):
                raise
        self.write(self.shared.spark_write, "sparks")

    def expected(self):
        rows = pa.concat_tables(self.acknowledged).sort_by("ts").to_pylist()
        return pa.Table.from_pylist(list({(r["city"], r["id"]): r for r in rows}.values()))


@pytest.mark.parametrize(("version", "kind"), [(9, "mor"), (8, "cow"), (6, "mor")])
def test_no_acknowledged_row_is_lost_or_doubled(spark_for, tmp_path, version, kind):
    shared = Shared(spark_for(version), tmp_path / "t").create(type=kind)
    race = Race(shared)
    race.write(shared.ours.upsert, "both")

    with ThreadPoolExecutor(1) as pool:
        sparks = pool.submit(race.spark_writes)
        while wait([sparks], PAUSE_SECONDS).not_done:
            race.write(shared.ours.upsert, "both")
        sparks.result()

    commits = [one for one in shared.ours.timeline(archived=True) if one.operation == "upsert"]
    completions = [one.completion_time for one in sorted(commits, key=lambda c: c.requested_time)]
    assert version == 6 or completions != sorted(completions), "no two writes overlapped"
    shared.check(race.expected())


def test_spark_spares_our_pending_write_and_waits_for_our_lock(each_spark, tmp_path, monkeypatch):
    shared = Shared(each_spark, tmp_path / "t").create()
    shared.ours.upsert(trips([0, 1], 1))
    commit, was_spared = InflightCommit.commit, []

    def commit_after_spark(inflight, *arguments, **settings):
        if not was_spared:  # a second attempt holds the lock
            shared.spark_write(trips([1], 2))
            was_spared.append(any(shared.path.glob(f".hoodie/**/{inflight.time}.*inflight")))
        return commit(inflight, *arguments, **settings)

    with monkeypatch.context() as patch:
        patch.setattr(committer, "_SMALL_WRITE_BYTES", 0)  # so it lets go of the lock
        patch.setattr(InflightCommit, "commit", commit_after_spark)
        shared.ours.upsert(trips([0], 2))
    assert was_spared == [True]
    shared.check(trips([0, 1], 2))
    shared.spark_write(trips([1], 2), options=MULTI_WRITER)  # a job may repeat the settings

    lock = shared.path / ".hoodie/lock"
    lock.write_text("hudi-flight of a server that is committing")
    impatient = {
        "hoodie.write.lock.client.num_retries": 1,
        "hoodie.write.lock.client.wait_time_ms_between_retry": 10,
    }
    with pytest.raises(SparkError, match=r"Unable to acquire (the )?lock"):
        shared.spark_write(trips([1], 3), options=impatient)


def test_spark_deletes_the_files_of_a_write_whose_server_died(each_spark, tmp_path, monkeypatch):
    def die(*_, **__):
        raise SystemExit

    shared = Shared(each_spark, tmp_path / "t").create()
    shared.ours.upsert(trips([0, 1], 1))
    before = set(shared.path.glob("[!.]*/*"))
    with monkeypatch.context() as patch:
        patch.setattr(InflightCommit, "commit", die)
        patch.setattr(InflightCommit, "close", lambda _: None)
        with pytest.raises(SystemExit):
            shared.ours.upsert(trips([0, 2], 2))
    left = set(shared.path.glob("[!.]*/*")) - before
    (heartbeat,) = shared.path.glob(".hoodie/.heartbeat/*")
    os.utime(heartbeat, (1e9, 1e9))

    shared.spark_write(trips([1], 3))
    # In version 6, a log stays, and a block after it cancels it.
    doomed = [path for path in left if each_spark.version > 6 or path.suffix == ".parquet"]
    assert doomed
    assert not any(path.exists() for path in doomed)
    shared.check(trips([0], 1), trips([1], 3))


def test_a_tables_settings_outlast_its_registration_in_spark_sql(each_spark, tmp_path):
    shared = Shared(each_spark, tmp_path / "t").create(global_keys=True)
    shared.ours.upsert(trips([0], 1))
    settings = job_settings(table_properties(shared.path))
    shared.spark_sql("SELECT * FROM t")
    assert shared.ours.describe().adopted
    assert shared.ours.upsert(trips([0], 2, "rome")).num_updates == 1
    assert job_settings(table_properties(shared.path)) == settings
    shared.spark_write(trips([0], 3, "bern")).check(trips([0], 3, "bern"))
