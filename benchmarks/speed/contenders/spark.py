"""Spark with Hudi, on every core, after a warm-up run."""

from collections import Counter

import pyarrow.parquet as pq

from benchmarks.speed.contenders.base import RunCounts, SkippedError, Worker, read_peak_bytes
from benchmarks.speed.digest import digest_query
from tests.spark.process import ENVIRONMENT, HUDI_DEFAULTS, worker_environment

_RELEASE = "1.2.0"


class Spark(Worker):
    runs = RunCounts(long=1, usual=2, short=2)

    def start(self):
        jar = ENVIRONMENT / "jars" / f"hudi-spark3.5-bundle_2.12-{_RELEASE}.jar"
        if not (jar.exists() and (ENVIRONMENT / ".pyspark").exists()):
            raise SkippedError("Spark is not installed; `make bench-peers` installs it")
        defaults = "".join(f"{name}={value}\n" for name, value in HUDI_DEFAULTS.items())
        (self.folder / "hudi-defaults.conf").write_text(defaults)
        python = ENVIRONMENT / "bin/python"
        line = [python, "-m", "benchmarks.speed.workers.spark", jar]
        self.spawn(line, worker_environment(python, self.folder))
        self.version = f"Spark {self.call('version')} with Hudi {_RELEASE}"

    def load(self, table, source, type):
        return self.call("load", table, source=self._as_parquet(source), type=type)

    def upsert(self, table, source):
        return self.call("upsert", table, source=self._as_parquet(source))

    def digest(self, table, schema, way):
        return Counter(self.call("query", table, statement=digest_query(schema.names, "queried")))

    def peak_bytes(self):
        return super().peak_bytes() + read_peak_bytes(self.call("java_pid"))

    def _as_parquet(self, source):
        """Spark reads no Arrow files."""
        file = source.path.with_suffix(".parquet")
        if not file.exists():
            unfinished = file.with_suffix(".tmp")
            pq.write_table(source.rows(), unfinished, row_group_size=1 << 17)
            unfinished.rename(file)
        return file
