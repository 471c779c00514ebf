"""The formats of Hudi's files, as functions between bytes and Arrow. Nothing here opens a table.

Read `file_names` first, for what the files of a table are. Then:

- Base files: `base_files` reads Parquet and ORC, `parquet_writer` writes, and `bloom` is the
  filter of keys in their footers.
- Log files: `log_blocks` frames the blocks. Their contents are Parquet, Avro (`avro_reader`,
  `avro_writer`) or `delete_blocks`.
- The metadata table: `hfile` holds its keys and values, and `avro_fields` decodes the values.
- The timeline: `timeline_records`.
"""
