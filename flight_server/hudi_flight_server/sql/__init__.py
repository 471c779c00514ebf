"""SQL over the warehouse's tables, for any transport. Start at `runner.SqlRunner`.

A query goes through these steps:

1. `syntax` parses the one statement with sqlglot, and `parameters` puts typed literals in the tree.
   `scope` gives each table's name its schema.
2. `resolver` replaces each table reference by a stand-in name for a snapshot, which `tables` takes.
3. `query` runs the result in a locked DuckDB database from `sandbox`, which admits only a SELECT
   over those stand-ins. `casts` makes sure that no implicit cast changes a value.
4. `pushdown` feeds DuckDB from the engine's scans, and takes the conditions that they can prune by.

Other statements (`dml`, `ddl`, `utility`) get an `execution.Execution`, with which they run queries
of their own.

`catalog` has the views, the schemas and `information_schema`.

Nothing is imported here: DuckDB is loaded by the first SQL call, and not at start-up.
"""
