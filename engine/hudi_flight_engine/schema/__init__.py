"""A table's schema: its types, how it may change, and how rows and files are brought into it.

Hudi stores a schema as Avro, and this engine works in Arrow. Both convert to and from one tree of
`SchemaNode`s (`columns`). Read `table_schema` first. A write then goes through `evolution`, which
chooses its schema, and `coercion`, which casts its rows. A read goes through `projection`.
Comments, NOT NULL and defaults are in `attributes`, and names like `Order Date` in `labels`.

Each column has a *canonical* Arrow type, in which rows are held in memory, and a *storage* type, in
which files hold it. They differ only if another writer chose the schema, say with timestamps in
milliseconds or with required fields.
"""
