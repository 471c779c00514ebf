"""The process that holds a Spark session. It runs in `.venv-spark`, which has no pyarrow.

Requests arrive as JSON lines on standard input. Replies go to a pipe of their own, because the
JVM prints to standard output. Rows travel as Parquet files.
"""

import json
import os
import sys
import traceback
from contextlib import contextmanager

from pyspark.sql import SparkSession

SETTINGS = {
    "spark.master": "local[2]",
    "spark.driver.memory": "2g",
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.serializer": "org.apache.spark.serializer.KryoSerializer",
    "spark.kryo.registrator": "org.apache.spark.HoodieSparkKryoRegistrar",
    "spark.sql.extensions": "org.apache.spark.sql.hudi.HoodieSparkSessionExtension",
    "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.hudi.catalog.HoodieCatalog",
    "spark.sql.session.timeZone": "UTC",
    "spark.sql.shuffle.partitions": "1",
    "spark.default.parallelism": "1",
    # Spark 3.3.4 needs it for every Parquet file, and Hudi 0.12 does not pass it on.
    "spark.hadoop.spark.sql.legacy.parquet.nanosAsLong": "false",
}

# The settings that name a class which older Hudi releases lack, with the first that has it.
FIRST_RELEASES = {"spark.kryo.registrator": "0.13", "spark.sql.catalog.spark_catalog": "0.11"}

# Tiny tables never repay the optimising compiler or a parallel collector.
JAVA_OPTIONS = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:ReservedCodeCacheSize=256m"

# In force only while a result is saved, so that Hudi itself runs with Spark's defaults.
EXPORT_SETTINGS = {
    "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS",
    "spark.sql.parquet.datetimeRebaseModeInWrite": "CORRECTED",
    "spark.sql.parquet.writeLegacyFormat": "false",
}


class Worker:
    def __init__(self, release, class_path):
        settings = SETTINGS | {
            "spark.driver.extraClassPath": class_path,
            "spark.driver.extraJavaOptions": f"{JAVA_OPTIONS} -Djava.io.tmpdir={os.getcwd()}",
        }
        builder = SparkSession.builder
        for name, value in settings.items():
            if release >= FIRST_RELEASES.get(name, ""):
                builder = builder.config(name, value)
        self.spark = builder.getOrCreate()
        self.spark.sparkContext.setLogLevel("ERROR")

    def write(self, path, rows, options):
        self.load(rows).write.format("hudi").options(**options).mode("append").save(path)

    def read(self, path, options, where, result):
        with self.settings({k: v for k, v in options.items() if k.startswith("spark.")}):
            frame = self.spark.read.format("hudi").options(**options).load(path)
            self.export(frame.where(where) if where else frame, result)

    def sql(self, statement, views, tables, options, result):
        for name, rows in views.items():
            self.load(rows).createOrReplaceTempView(name)
        try:
            with self.settings(options):
                for name, path in tables.items():
                    self.spark.sql(f"CREATE TABLE {name} USING hudi LOCATION '{path}'")
                self.export(self.spark.sql(statement), result)
        finally:
            for name in views:
                self.spark.catalog.dropTempView(name)
            # These tables are external, so their files stay.
            for name in tables:
                self.spark.sql(f"DROP TABLE IF EXISTS {name}")

    def load(self, file):
        return self.spark.read.option("datetimeRebaseMode", "CORRECTED").parquet(file)

    def export(self, frame, folder):
        if frame.columns:
            with self.settings(EXPORT_SETTINGS):
                frame.coalesce(1).write.parquet(folder)

    @contextmanager
    def settings(self, values):
        conf = self.spark.conf
        before = {name: conf.get(name, None) for name in values}
        for name, value in values.items():
            conf.set(name, value)
        try:
            yield
        finally:
            for name, value in before.items():
                if value is None:
                    conf.unset(name)
                else:
                    conf.set(name, value)


def serve(release, class_path, reply_descriptor):
    worker = Worker(release, class_path)
    with open(reply_descriptor, "w", buffering=1) as replies:
        for line in sys.stdin:
            request = json.loads(line)
            error = None
            try:
                getattr(worker, request.pop("call"))(**request)
            except Exception:
                error = traceback.format_exc()
            print(json.dumps({"error": error}), file=replies)


if __name__ == "__main__":
    serve(sys.argv[1], sys.argv[2], int(sys.argv[3]))
