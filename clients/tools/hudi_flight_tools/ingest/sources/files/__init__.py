"""Loads CSV, JSON, Parquet and Arrow files into a table. Read `load` first.

`input_files` finds and opens the files, and `formats` picks the reader that cuts each into chunks.
`column_names` and `column_converter` give a chunk's columns their names and types. `input_reader`
repeats all that until the types hold for the whole input, and `load` sends the result as one write.
"""
