"""The statements that change rows. DuckDB works the rows out, and the engine commits them.

Read `statement.run_dml` first. Each kind of statement has a class that turns it into a query, and
`evaluation` runs the query of an UPDATE, DELETE or MERGE, and that of `on_conflict`.
"""
