"""The statements that define tables, which `grammar` parses. Read `create` first.

A statement becomes the request of the action with its name, so both follow the same rules.
CREATE OR REPLACE has no action, and goes to `core.replace`.
"""
