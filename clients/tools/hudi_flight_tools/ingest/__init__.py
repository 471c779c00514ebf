"""Gets data from files and streams into tables, as a client of a server.

Start in `sources`: `sources.files.load.load_files` loads files as one commit, and
`sources.kafka.ingest_topic` copies a topic exactly once. `decoding` turns JSON and text into Arrow
columns for both. `sink` commits the messages of any stream together with their offsets, with the
help of `ordering`, `sink_table` and `connection`.
"""
