"""Writing any read as Hive-partitioned Parquet, Feather, CSV or JSON files.

Read `job` first. It passes rows to `writer`, which finds their folders, encodes them (CSV and JSON
with `text`), and hands finished files to `destination`.
"""
