"""Making sure that no implicit cast changes a value.

DuckDB converts values wherever types differ, and it rounds without a word. `INSERT INTO t (count)
VALUES (1.5)` would store 2, and `DELETE FROM t WHERE id = '1.5'` would delete the row with id 2.
DuckDB has no setting against that, so a query is checked and rewritten before it runs:

1. `bound_plan` asks DuckDB which casts it would make, and finds each one's operand in our tree.
2. `exactness` gives, for a pair of types, a SQL condition that holds if a value survives the cast.
3. `rewriting` tests the constants against those conditions at once. It wraps every other operand in
   SQL that fails the query at the first value that would change.

A `CAST` that the user wrote may round: that is how to say that it is meant. A query that feeds no
write has only its text constants checked. Start at `rewriting.rewrite_casts`.

`comparisons` uses the same plan for another end: it takes casts off columns, so that scans prune.
"""
