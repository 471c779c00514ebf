"""Spark with Hudi, timed in its own process. It runs in `.venv-spark`."""

import os
import sys

from pyspark.sql import SparkSession

from benchmarks.speed.workers.calls import serve, time_call
from tests.spark.worker import SETTINGS

_CORES = len(os.sched_getaffinity(0))
_WRITE = "hoodie.datasource.write."
_OPTIONS = {
    "hoodie.table.name": "trips",
    "hoodie.embed.timeline.server": "false",  # it would listen on every interface
    "hoodie.compact.inline": "false",  # or every fifth upsert would compact too
    _WRITE + "recordkey.field": "id",
    _WRITE + "partitionpath.field": "city",
    _WRITE + "precombine.field": "ts",
}
_TYPES = {"mor": "MERGE_ON_READ", "cow": "COPY_ON_WRITE"}


class Spark:
    def __init__(self):
        settings = SETTINGS | {
            "spark.master": f"local[{_CORES}]",
            "spark.default.parallelism": _CORES,
            "spark.sql.shuffle.partitions": _CORES,
            "spark.driver.memory": "8g",
            "spark.driver.extraClassPath": sys.argv[1],
            "spark.driver.extraJavaOptions": f"-Djava.io.tmpdir={os.getcwd()}",
        }
        self._spark = SparkSession.builder.config(map=settings).getOrCreate()
        self._spark.sparkContext.setLogLevel("ERROR")

    def version(self):
        return self._spark.version

    def java_pid(self):
        return self._spark._jvm.ProcessHandle.current().pid()

    def load(self, path, source, type):
        self._type = _TYPES[type]
        return self._write(path, source, "bulk_insert")

    def upsert(self, path, source):
        return self._write(path, source, "upsert")

    def compact(self, path):
        options = "hoodie.compact.inline.max.delta.commits=1,hoodie.embed.timeline.server=false"
        statement = f"CALL run_compaction(op => 'run', path => '{path}', options => '{options}')"
        return time_call(lambda: self._spark.sql(statement).collect())

    def read(self, path, columns, way):
        def work():
            self._open(path).select(columns).write.format("noop").mode("overwrite").save()

        return time_call(work)

    def query(self, path, statement):
        self._open(path).createOrReplaceTempView("queried")
        return self._spark.sql(statement).first().asDict()

    def _open(self, path):
        return self._spark.read.format("hudi").load(path)

    def _write(self, path, source, operation):
        rows = self._spark.read.parquet(source).cache()
        rows.count()  # like the others, it starts with the rows in memory
        options = _OPTIONS | {_WRITE + "operation": operation, _WRITE + "table.type": self._type}
        writer = rows.write.format("hudi").options(**options).mode("append")
        seconds = time_call(writer.save, path)
        rows.unpersist(blocking=True)
        return seconds


if __name__ == "__main__":
    serve(Spark)
