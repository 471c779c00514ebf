"""No implicit cast may change a value. DuckDB has no such setting, so its queries are rewritten."""
