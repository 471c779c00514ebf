"""How the rows of two snapshots differ, and following a table as it changes."""
