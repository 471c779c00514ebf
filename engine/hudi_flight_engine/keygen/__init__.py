"""Key generation: the record key, the partition path and the bucket of each row.

Hudi identifies a row by two strings that it derives from the row's columns, such as the record key
`id:7,line:2` and the partition path `city=oslo`. The Java class that does so is the table's *key
generator*. This package reproduces Hudi's built-in ones exactly, since a string that differs by one
character is another row.

Read `generator` first.
"""
