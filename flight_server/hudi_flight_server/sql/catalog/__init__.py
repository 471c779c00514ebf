"""SQL about the catalog: views, schemas, and the listings of what there is.

`grammar` parses the statements, and `statements` runs them. `views` turns a CREATE VIEW into what
is stored, and `expansion` puts that in the place of the view's name when a query is resolved.
`listing` describes the tables and views for SHOW, for `information_schema` and for drivers.
"""
