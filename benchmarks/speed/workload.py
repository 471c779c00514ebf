"""The sections of the benchmark: what is done, in which order, and by whom."""

import pyarrow.compute as pc

from benchmarks.speed.clients import clients
from benchmarks.speed.contenders import CONTENDERS, BareFlight, Ours, Spark
from benchmarks.speed.contenders.base import SkippedError
from benchmarks.speed.digest import compute_digest, require_same
from benchmarks.speed.gil import gil
from benchmarks.speed.workers.calls import time_call
from tests.support.stores import PROGRAMS, running_minio


def main(trial):
    contender = trial.contender
    if isinstance(contender, BareFlight):
        trial.load("trips")
        trial.reads("read")
        return
    if isinstance(contender, Spark):
        _warm_up_jvm(trial)

    trial.load("trips", "load", runs=len(trial.runs("long")))
    trial.reads("read")
    trial.fill_logs("upsert large")
    if isinstance(contender, Spark):
        trial.keep_spark_table()
    if isinstance(contender, Ours):
        trial.first_reads("first read logs")
    trial.reads("read logs")
    if contender.compacts:
        trial.compactions("compact")
    if isinstance(contender, Ours):
        for _ in trial.runs("long"):
            contender.restart(maintenance=True)
            trial.upsert("medium", "first upsert")
    _smaller_upserts(trial)
    trial.record("peak bytes", contender.peak_bytes())


def avro(trial):
    trial.use_spark_table()
    if isinstance(trial.contender, Ours):
        trial.first_reads("first read logs")
    trial.reads("read logs")


def lookups(trial):
    """Reads of a few rows, and the full read of the same table that they are held against."""
    trial.load("trips")
    trial.fill_logs()
    ours, schema = trial.contender, trial.data.schema
    start = ours.table(trial.table).scan().checkpoint
    change = trial.take("medium")
    ours.upsert(trial.table, change)
    trial.reads("read")

    # In turn, a key that is in a log and one that is in a base file alone.
    logged = change.rows()
    unlogged = _before_its_updates(trial, "client")
    for run in trial.runs("short"):
        row = (logged, unlogged)[run % 2].slice(run, 1)
        options = {"filter": [("id", "=", row["id"][0].as_py())]}
        _timed_scan(trial, "read key", compute_digest(row, schema), options)
    for _ in trial.runs():
        options = {"query": "incremental", "start": start}
        _timed_scan(trial, "read incremental", compute_digest(logged, schema), options)


def cow(trial):
    trial.load("trips", type="cow")
    trial.warm_up()
    for kind in ("mixed", "small"):
        for _ in trial.runs("long"):
            trial.upsert(kind, f"upsert {kind}")
    trial.check()


def metadata(trial):
    trial.use_spark_table()
    _compact_and_upsert(trial)


def indexed(trial):
    """With statistics and a record index to maintain, which hudi-rs has by default."""
    indexes = ("index.column.stats", "index.partition.stats", "record.index")
    trial.contender.properties = {f"hoodie.metadata.{name}.enable": "true" for name in indexes}
    trial.load("trips", "load", runs=len(trial.runs("long")))
    listed = trial.contender.table(trial.table).describe().properties
    if len(listed["hoodie.table.metadata.partitions"].split(",")) != 1 + len(indexes):
        raise AssertionError("the table lacks an index")
    trial.fill_logs("upsert large")
    _compact_and_upsert(trial)


def wide(trial):
    limit = isinstance(trial.contender, BareFlight)
    trial.load("wide", None if limit else "load", runs=len(trial.runs("long")))
    trial.reads("read")
    if not limit:
        trial.warm_up()
        trial.upserts("medium", "upsert medium")
        trial.check()


def partitions(trial):
    trial.load("partitions", "load")
    ours, rows = trial.contender, trial.data.base.rows()

    def plan():
        return ours.table(trial.table).scan().schema

    for run in trial.runs("long"):
        ours.restart(maintenance=True)
        for measure in ("first plan", "plan"):
            trial.record(measure, time_call(plan))
        ours.restart(maintenance=True)
        for step, measure in enumerate(("first read pruned", "read pruned")):
            city = f"city{2 * run + step}"
            expected = compute_digest(rows.filter(pc.field("city") == city), rows.schema)
            _timed_scan(trial, measure, expected, {"filter": [("city", "=", city)]})
    trial.check()


def minio(trial):
    if not (PROGRAMS / ".minio").exists():
        raise SkippedError("MinIO is not installed; `make bench-peers` installs it")
    ours = trial.contender
    ours.warehouse = ours.enter_context(running_minio(ours.folder)).location().arguments()
    ours.restart(maintenance=True)
    trial.load("trips", "load")
    trial.reads("read")
    trial.fill_logs("upsert large")
    trial.first_reads("first read logs")
    trial.reads("read logs")
    _compact_and_upsert(trial, "compact")


def large(trial):
    trial.load("large", "load")
    trial.reads("read")
    trial.warm_up()
    trial.upserts("small", "upsert small")
    trial.check()
    trial.record("peak bytes", trial.contender.peak_bytes())


_HUDI = ("ours", "hudi-rs", "hudi-rs-bare")
SECTIONS = {
    main: tuple(CONTENDERS),
    avro: ("ours", "hudi-rs"),
    lookups: ("ours",),
    clients: ("ours",),
    cow: _HUDI,
    metadata: ("ours",),
    indexed: ("ours",),
    wide: (*_HUDI, "delta", "flight"),
    partitions: ("ours",),
    minio: ("ours",),
    large: ("ours",),
    gil: ("ours",),
}


def _warm_up_jvm(trial):
    """The JVM loads and compiles the code for each kind of work."""
    trial.load("warm-up")
    trial.upsert("medium")
    trial.check()
    trial.contender.compact(trial.table)


def _compact_and_upsert(trial, measure=None):
    """As the main section does, whose peers these figures are held against."""
    trial.record(measure, trial.contender.compact(trial.table))
    trial.contender.restart(maintenance=True)
    trial.warm_up()
    _smaller_upserts(trial)


def _smaller_upserts(trial):
    trial.upserts("mixed", "upsert mixed")
    trial.upserts("small", "upsert small")
    trial.check()


def _before_its_updates(trial, kind):
    """The rows as they were loaded, of keys that only the changes of this kind touch."""
    keys = trial.data.changes[kind][0].rows()["id"].combine_chunks()
    return trial.data.base.rows().filter(pc.field("id").isin(keys))


def _timed_scan(trial, measure, expected, options):
    found = []
    ours = trial.contender
    trial.record(measure, time_call(lambda: found.append(ours.fetch(trial.table, **options))))
    require_same(compute_digest(found[0], trial.data.schema), expected)
