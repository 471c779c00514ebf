"""Table services: the work on a table that is not a user's write or read.

`compact`, `cluster`, `clean` and `archive` keep a table fast and small, and change no row.
`scheduling` runs them in the background, and is the module to read first. The others run only on
request: `index`, `restore` (with savepoints), `erase`, `clone`, `verify` and `check`.
`cache_trimming` drops what the local disk holds of files that the table no longer has.
"""
