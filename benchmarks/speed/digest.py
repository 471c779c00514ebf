"""A summary of rows that ignores their order, and that adds up: a count, and a sum a column."""

from collections import Counter

import pyarrow as pa
from datafusion import SessionContext


def digest_query(columns, source):
    """Spark and DataFusion give the same answer. The key ties each value to its row."""
    sums = [f"sum(xxhash64(id, {name}) & 4294967295) AS {name}" for name in columns]
    return f"SELECT count(*) AS num_rows, {', '.join(sums)} FROM {source}"


def compute_digest(rows, schema):
    rows = rows.select(schema.names).cast(schema)
    if not rows.num_rows:
        return Counter()
    context = SessionContext()
    context.enable_spark_functions()
    context.register_record_batches("digested", [rows.to_batches()])
    found = context.sql(digest_query(schema.names, "digested")).collect()
    return Counter(pa.Table.from_batches(found).to_pylist()[0])


def require_same(found, expected):
    if wrong := sorted(name for name in {*found, *expected} if found[name] != expected[name]):
        counts = f"{found['num_rows']:,} rows where {expected['num_rows']:,} are due"
        raise AssertionError(f"wrong rows: {counts}, which differ in {', '.join(wrong)}")
