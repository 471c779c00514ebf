"""Scans as tables of other query engines: DuckDB, DataFusion and Polars.

Start with `pushdown`, which turns an engine's filter into one that the server can apply. Each
`for_*` module adapts one engine, and is loaded only when it is used.
"""
