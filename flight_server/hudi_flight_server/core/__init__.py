"""Everything that the server does, with no transport: users, the catalog and the operations.

Read `session.py` first. A transport gets a `Session` for each request from the `SessionManager`,
and passes it to an operation in `read`, `follow`, `write`, `stream` or `actions`:

    with manager.session(RequestContext("read"), ["Bearer TOKEN"]) as session:
        scan = prepare_scan(session, ReadRequest(table="trips"))

Roles, limits, logs and metrics then apply in the same way, whichever way the request came.

Behind the session, `catalog` maps names to tables, `warehouse` lays out and moves their folders,
and `trash` keeps the dropped ones. `connections` stores what outlasts a request.
`views` and `schemas` are stored in the `catalog_file`.
"""
