"""Reading a table: from a request to Arrow batches.

Start at `scan.open_scan`, or at `lookup.open_read` for a read by key. From the top down:

- `scan` runs a read, and `plan` holds its request, its snapshot and its file slices.
- `lookup` reads given keys, through each `slice_index` or else by a `key_search`. `key_list` and
  `key_filter` hold the keys.
- `pruning` rules out partitions and files, with the statistics that `index_access` fetches.
- `file_group_reader` merges a base file with its logs, through a `merge_mask`. That comes from
  `record_positions` or from keys.
- `key_index` finds the rows of given keys in those files. Writes use it, and its part for
  `small_logs`, through `index`, and fill it through `written_keys`.
- `column_cache` keeps the live rows of files as decoded columns, for all scans and look-ups.
- `snapshot_reader` gives one file's rows in a snapshot's schema, on `decoder` and `table_cache`.
  `cached_file` puts the disk cache between the decoder and an object store.
- `merger` is the one rule for which version of a row wins.
- `description` reports on the table itself.
"""
