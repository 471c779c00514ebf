"""The statements that change tables. DuckDB works the rows out, and the engine commits them."""
