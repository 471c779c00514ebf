"""Real Spark with a Hudi release, as a judge: pyarrow tables in, pyarrow tables out.

    spark.write(path, rows, options=layout(key="id", partition_by="city", ordering="ts"))
    spark.write(path, gone, "delete")
    spark.read(path).sort_by("id")
    spark.sql("UPDATE t SET fare = 0 WHERE id IN (SELECT id FROM s)", t=path, s=rows)

Hudi runs at its defaults, so 1.2.0 upgrades an older table when it writes to it.
"""

import tempfile
from itertools import count
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from hudi_flight_engine.config.properties_file import parse_properties
from tests.spark.process import HUDI_DEFAULTS, SparkError, WorkerProcess

__all__ = ["RELEASES", "Spark", "SparkError", "layout", "table_properties"]

RELEASES = {9: "1.2.0", 8: "1.0.2", 6: "0.15.0"}
"""The Hudi release that writes each table version."""
OLD_RELEASES = {5: "0.12.2", 3: "0.10.0"}
"""The same for the versions that are only read. They make fixtures, and no test runs them."""

WRITE = "hoodie.datasource.write."

# What a Spark job must repeat at each write, by the table property that records it.
_WRITE_OPTIONS = {
    "hoodie.table.name": "hoodie.table.name",
    "hoodie.table.type": WRITE + "table.type",
    "hoodie.table.recordkey.fields": WRITE + "recordkey.field",
    "hoodie.table.partition.fields": WRITE + "partitionpath.field",
    "hoodie.table.precombine.field": WRITE + "precombine.field",
    "hoodie.table.ordering.fields": WRITE + "precombine.field",
    "hoodie.compaction.payload.class": WRITE + "payload.class",
    WRITE + "hive_style_partitioning": WRITE + "hive_style_partitioning",
    WRITE + "partitionpath.urlencode": WRITE + "partitionpath.urlencode",
}


def layout(
    key=None,
    partition_by=None,
    ordering=None,
    *,
    merge_on_read=False,
    hive_style=False,
    url_encoded=False,
    generator=None,
):
    """The options of a table's first write. Several columns are joined by commas.

    `generator` starts a class name: `Complex`, `TimestampBased`, `Custom`.
    """
    options = {
        "recordkey.field": key,
        "partitionpath.field": partition_by,
        "precombine.field": ordering,
        "table.type": merge_on_read and "MERGE_ON_READ",
        "hive_style_partitioning": hive_style,
        "partitionpath.urlencode": url_encoded,
        "keygenerator.class": generator and f"org.apache.hudi.keygen.{generator}KeyGenerator",
    }
    return {WRITE + name: value for name, value in options.items() if value}


def table_properties(path):
    """Empty if there is no table yet."""
    file = Path(path, ".hoodie", "hoodie.properties")
    return parse_properties(file.read_bytes()) if file.exists() else {}


class Spark:
    """One long-lived session. Every call raises `SparkError` if Spark fails."""

    def __init__(self, version=9, zone="UTC", release=None):
        self.version = version
        self.release = release or (RELEASES | OLD_RELEASES)[version]
        self._scratch = tempfile.TemporaryDirectory(prefix="spark-", ignore_cleanup_errors=True)
        self._numbers = count()
        self._worker = WorkerProcess(self.release, Path(self._scratch.name), zone)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._worker.stop()
        self._scratch.cleanup()

    def write(self, path, rows, operation="upsert", options=None):
        """Create the table or write to it; an existing table supplies its own layout."""
        stored = table_properties(path)
        known = {
            option: stored[name] for name, option in _WRITE_OPTIONS.items() if stored.get(name)
        }
        base = {"hoodie.table.name": Path(path).name, WRITE + "operation": operation}
        options = _strings(HUDI_DEFAULTS | base | known | (options or {}))
        self._worker.call("write", path=path, rows=self._save(rows), options=options)

    def read(self, path, *, as_of=None, where=None, meta=False, options=None):
        """The snapshot, now or at an instant. Spark may move partition columns to the end.

        Options that start with `spark.` are session settings for this read alone.
        """
        options = ({"as.of.instant": as_of} if as_of else {}) | (options or {})
        rows = self._query("read", path=path, options=_strings(options), where=where)
        hidden = [name for name in rows.column_names if _is_meta(name) and not meta]
        return rows.drop_columns(hidden)

    def read_optimized(self, path, *, meta=False, options=None):
        query = {"hoodie.datasource.query.type": "read_optimized"}
        return self.read(path, meta=meta, options=query | (options or {}))

    def incremental(self, path, begin="0", end=None, *, meta=False, options=None):
        """The bounds are requested times in Hudi 0.15 and completion times in 1.x."""
        query = {
            "hoodie.datasource.query.type": "incremental",
            "hoodie.datasource.read.begin.instanttime": begin,
        }
        if end:
            query["hoodie.datasource.read.end.instanttime"] = end
        return self.read(path, meta=meta, options=query | (options or {}))

    def changes(self, path, begin="0", end=None, *, options=None):
        """The CDC query: `op`, `ts_ms`, and `before` and `after` as JSON.

        Do not ask 1.0.2: on merge-on-read its answer fails or lacks rows. Ask 1.2.0.
        """
        query = {"hoodie.datasource.query.incremental.format": "cdc"}
        return self.incremental(path, begin, end, options=query | (options or {}))

    def sql(self, statement, options=None, **sources):
        """Run one statement. Each keyword names a pyarrow table or a Hudi table's path for it."""
        views = {n: self._save(rows) for n, rows in sources.items() if isinstance(rows, pa.Table)}
        tables = {name: path for name, path in sources.items() if name not in views}
        options = _strings(HUDI_DEFAULTS | (options or {}))
        return self._query("sql", statement=statement, views=views, tables=tables, options=options)

    def schedule_compaction(self, path):
        """Leave a compaction of every file group with logs pending."""
        self._compaction(path, "schedule")

    def compact(self, path, options=None):
        """Run the pending compactions, or else schedule one and run it."""
        self._compaction(path, "run", options)

    def _compaction(self, path, step, options=None):
        eager = {"hoodie.compact.inline.max.delta.commits": 1}
        settings = _strings(HUDI_DEFAULTS | eager | (options or {}))
        listed = ",".join(f"{name}={value}" for name, value in settings.items())
        self.sql(f"CALL run_compaction(op => '{step}', path => '{path}', options => '{listed}')")

    def _query(self, call, **arguments):
        result = self._new_path()
        self._worker.call(call, result=result, **arguments)
        file = next(result.glob("*.parquet"), None)
        return pq.read_table(file).replace_schema_metadata() if file else pa.table({})

    def _save(self, rows):
        file = self._new_path()
        pq.write_table(rows, file)
        return file

    def _new_path(self):
        return Path(self._scratch.name, f"rows-{next(self._numbers)}")


def _is_meta(name):
    return name.startswith("_hoodie_") and name != "_hoodie_is_deleted"


def _strings(options):
    return {
        name: str(value).lower() if isinstance(value, bool) else str(value)
        for name, value in options.items()
    }
