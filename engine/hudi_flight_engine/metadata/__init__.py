"""Hudi's metadata table: a merge-on-read table in `.hoodie/metadata` that indexes the data table.

It is optional, and has a timeline and HFiles of its own. Each of its partitions is one kind of
index, and has a module:

- `files` (`files_partition`) lists the data files, so that nobody has to list folders.
- `column_stats` holds the range of each column in each data file.
- `partition_stats` (in `column_stats`) holds the same for each partition of the data.
- `record_index` maps each record key to its file group.

This package calls the last three "the indexes". Once a table has a metadata table, Spark trusts it
and misses any commit that it lacks, so every commit of the data table is mirrored by a deltacommit
here.

Read `metadata_table` first, and then `view`, `reader` and `writer`. What needs the table's lock or
the data's rows lies higher up, in `commit.metadata_maintenance`, `commit.index_update` and
`services.index`.
"""
