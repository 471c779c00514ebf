"""Gets data from files and streams into tables, as a client of a server.

Start in `sources`: `sources.files.load.load_files` loads files as one commit, and
`sources.kafka.ingest_topics` copies topics exactly once. `decoding` turns JSON, Avro and text into
columns for both. `sink` commits the messages of any stream together with their offsets, with the
help of `ordering`, `sink_table` and `connection`.
"""
