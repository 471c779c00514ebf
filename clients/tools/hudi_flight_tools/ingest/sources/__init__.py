"""The places that data comes from: `files`, which load as one commit, and `kafka`, a stream.

A stream source only fetches messages and tracks offsets. It passes them to `sink.ChangeSink`.
"""
