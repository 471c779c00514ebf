"""Keeps a live copy of PostgreSQL tables, exactly once, by logical replication.

Read `ingest` first, which is the main path, and then `preparation`, with which that begins.
`source` is the connection, the slot and the publication, and `catalog` describes the source's
tables. `snapshot` copies their rows. `stream` receives the log, `pgoutput` decodes it, and
`changes` nets it by key. `values` turns PostgreSQL's text into Arrow columns. `mirror` is the Hudi
side: the tables, their positions, and each commit.
"""
