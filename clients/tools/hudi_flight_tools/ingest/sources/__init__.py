"""The places that data comes from: `files`, `kafka` and `postgres`.

Files load as one commit. A source of messages only fetches them and tracks offsets, and passes them
to `sink.ChangeSink`. A database's transactions span tables, so `postgres` makes its own commits.
"""
