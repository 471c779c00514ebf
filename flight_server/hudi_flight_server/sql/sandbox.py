"""DuckDB databases that can reach nothing but the rows that they are handed.

SQL is untrusted, and two guards hold it. The database's locked settings keep files, the network and
Python out of reach. They leave open the spill folder, and the functions that show settings or take
SQL as text, so `Sandbox.check_allowed` also admits only a SELECT over the registered tables.
"""

from __future__ import annotations

import json
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import duckdb

from hudi_flight_engine.errors import (
    HudiError,
    InvalidRequestError,
    StorageError,
    TooLargeError,
    UnsupportedError,
)
from hudi_flight_server.sql.casts.rewriting import find_cast_error
from hudi_flight_server.sql.syntax import TOO_DEEP
from hudi_flight_server.sql.tables import CATALOG

_MAX_IDLE_SANDBOXES = 4
_SETTINGS: dict[str, str | bool | int | float | list[str]] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "allow_community_extensions": False,
    "allow_persistent_secrets": False,
    "python_enable_replacements": False,
    "memory_limit": "48MiB",  # enough to plan with; a query that runs sets its own
}
_LOCK_DOWN = """
    SET TimeZone = 'UTC';
    SET Calendar = 'gregorian';
    SET enable_progress_bar = false;
    SET allowed_configs = ['memory_limit', 'max_memory'];
    SET enable_external_access = false;
    SET lock_configuration = true;
"""
_CALLER_FUNCTIONS = f"""
    CREATE MACRO current_database() AS '{CATALOG}';
    CREATE MACRO "current_catalog"() AS '{CATALOG}';
    CREATE MACRO "current_schema"() AS getvariable('schema');
    CREATE MACRO current_schemas(with_implicit) AS [getvariable('schema')];
    CREATE MACRO "current_user"() AS getvariable('user');
    CREATE MACRO "current_role"() AS getvariable('user');
    CREATE MACRO "session_user"() AS getvariable('user');
    CREATE MACRO "user"() AS getvariable('user');
"""
"""These hide DuckDB's own functions, which would describe the sandbox."""
_ALLOWED_TABLE_FUNCTIONS = frozenset(
    {"generate_series", "json_each", "json_tree", "range", "unnest"}
)
_REFUSED_FUNCTIONS = frozenset(
    {"current_setting", "getenv", "json_serialize_plan", "setseed", "sleep_ms", "write_log"}
    # These macros stand for some of the above, or read DuckDB's own catalog.
    | {"format_type", "get_block_size", "pg_get_constraintdef", "pg_get_viewdef", "pg_sleep"}
)


class Caller(NamedTuple):
    """Who runs a query, and in which schema. A server with no token file has no users."""

    user: str | None
    schema: str


class Sandbox:
    """A locked DuckDB database. It runs one query at a time, which has its memory and threads."""

    def __init__(self, threads: int) -> None:
        try:
            self._spill = TemporaryDirectory(prefix="hudi-flight-sql-")
        except OSError as error:
            raise StorageError("cannot use the server's temporary directory") from error
        settings = {**_SETTINGS, "threads": threads, "temp_directory": self._spill.name}
        self.connection = duckdb.connect(config=settings)
        self.connection.execute(_CALLER_FUNCTIONS + _LOCK_DOWN).fetchall()
        self._caller: Caller | None = None

    def close(self) -> None:
        self.connection.close()
        self._spill.cleanup()

    def limit_memory(self, size: int) -> None:
        self.connection.execute(f"SET memory_limit = '{size:d}B'").fetchall()

    def set_caller(self, caller: Caller) -> None:
        """Set what `current_user` and `current_schema()` give."""
        if caller != self._caller:
            for name, value in ("user", caller.user or "anonymous"), ("schema", caller.schema):
                self.connection.execute(f'SET VARIABLE "{name}" = ?', [value]).fetchall()
            self._caller = caller

    def check_allowed(self, sql: str, tables: Collection[str]) -> None:
        """Refuse anything but one SELECT that reads only these tables and calls harmless functions.

        It goes by DuckDB's own parse of the text, so no gap opens where sqlglot reads it otherwise.
        """
        ((text,),) = self.connection.execute("SELECT json_serialize_sql(?)", [sql]).fetchall()
        nodes: list[dict[str, Any]] = []

        def collect(node: dict[str, Any]) -> dict[str, Any]:
            nodes.append(node)
            return node

        try:
            parsed = json.loads(text, object_hook=collect)
        except RecursionError:
            raise InvalidRequestError(TOO_DEEP) from None
        if parsed["error"] and parsed["error_type"] == "parser":
            raise InvalidRequestError(parsed["error_message"])
        if parsed["error"] or len(parsed["statements"]) != 1:
            raise UnsupportedError("a query must be one SELECT; give a PIVOT its values with IN")
        ctes = [entry["key"] for one in nodes for entry in one.get("cte_map", {}).get("map", ())]
        readable = {name.lower() for name in (*tables, *ctes)}
        for node in nodes:
            _check_node(node, readable)

    def translate_error(self, error: Exception, names: Mapping[str, str]) -> HudiError:
        """Turn DuckDB's error into ours. `names` maps the tables' stand-ins to their own names."""
        # DuckDB quotes the statement, but as we rewrote it.
        text = str(error).partition("\n\nLINE ")[0].replace(self._spill.name, "the spill folder")
        for stand_in, name in names.items():
            text = text.replace(stand_in, name)
        if text.startswith("Out of Memory"):
            return TooLargeError(
                "the query needs more memory or temporary disk space than the server allows"
            )
        if text.startswith("IO Error"):
            return StorageError("cannot use the server's temporary directory")
        if text.startswith("Not implemented"):
            return UnsupportedError(f"DuckDB cannot run this ({text}); write it in another way")
        return find_cast_error(text) or InvalidRequestError(text)


def _check_node(node: dict[str, Any], tables: Collection[str]) -> None:
    match node:
        case {"type": "TABLE_FUNCTION", "function": function}:
            name = function.get("function_name", "").lower()
            if name not in _ALLOWED_TABLE_FUNCTIONS:
                raise UnsupportedError(
                    f"the table function {name} is not available; load the rows into a table, and "
                    "query that"
                )
        case {"function_name": str(name)} if name.lower() in _REFUSED_FUNCTIONS:
            raise UnsupportedError(
                f"the function {name} is not available, since it reads or changes the server's own "
                "state; leave it out"
            )
        case {"type": "BASE_TABLE", "table_name": name, "schema_name": schema}:
            if schema or name.lower() not in tables:
                raise UnsupportedError(
                    f'the table "{name}" cannot be read in this place; read it in a WITH clause, '
                    "and name that here"
                )
        case {"type": "SHOW_REF"}:
            raise UnsupportedError(
                "SHOW, DESCRIBE and SUMMARIZE cannot be part of a query; run SHOW or DESCRIBE by "
                "itself, and write out the aggregates for SUMMARIZE"
            )
        case {"type": str(kind)} if kind.endswith("_QUERY_NODE"):
            raise UnsupportedError(
                "a statement that changes rows cannot be part of a query; run it by itself"
            )


class SandboxPool:
    """Idle sandboxes, which are reused because making one takes far longer than a small query."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._idle: list[Sandbox] = []
        self._lock = threading.Lock()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    @contextmanager
    def borrow(self) -> Iterator[Sandbox]:
        """Lend a sandbox. After a failure, or a result left half read, it is not used again."""
        with self._lock:
            idle = self._idle.pop() if self._idle else None
        sandbox = idle or Sandbox(self._threads)
        is_returned = False
        try:
            yield sandbox
            with self._lock:
                if is_returned := len(self._idle) < _MAX_IDLE_SANDBOXES:
                    self._idle.append(sandbox)
        finally:
            if not is_returned:
                sandbox.close()
