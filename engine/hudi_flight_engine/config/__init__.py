"""A table's properties, which Hudi keeps in `.hoodie/hoodie.properties`.

Read `table_config` first: its `TableConfig` is how the rest of the engine asks about them.
`property_rules` says which a user may set, and `properties_file` is the file's syntax.
"""
