"""Writing any read as Hive-partitioned Parquet, Feather, CSV or JSON files.

Read `job` first: `action` and the `export` command both feed an `ExportJob`. It passes
rows to `writer`, which finds their folders with `hive`, encodes them (CSV and JSON with `text`),
and hands finished files to `destination`.
"""
