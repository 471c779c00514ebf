"""The Arrow Flight transport, with Flight SQL. Read `service.py` first.

It only decodes a call, runs an operation of `core` or `sql` in the call's session, and encodes
the result. The `sql_*` modules are loaded by the first Flight SQL call, not at start-up.
"""
