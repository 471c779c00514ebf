"""Files to a table, as one commit. A client of the server, behind `hudi-flight load`.

`sources` finds the files, the readers cut them into `chunks`, `columns` give those their types,
`passes` reads the input until those types hold for all of it, and `run` sends it.
"""
