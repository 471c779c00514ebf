"""The dialect itself: what the server can do, its URLs, and its connections."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sqlalchemy import URL, Connection, Table, exc, util
from sqlalchemy.engine.default import DefaultExecutionContext

from hudi_flight.errors import TransportError
from hudi_flight.sqlalchemy import dbapi
from hudi_flight.sqlalchemy.compiler import HudiCompiler, HudiDDLCompiler, HudiIdentifierPreparer
from hudi_flight.sqlalchemy.reflection import ReflectingDialect
from hudi_flight.sqlalchemy.types import COLSPECS, HudiTypeCompiler

_DEFAULT_HOST, _DEFAULT_PORT = "127.0.0.1", 8815
_URL_OPTIONS: dict[str, Callable[[Any], Any]] = {
    "tls": util.asbool,
    "tls_ca": str,
    "tls_cert": str,
    "tls_key": str,
    "timeout": float,
    "retries": int,
}
_TOKEN_ADVICE = "a token goes in the password's place, as in hudi+flight://:TOKEN@HOST:PORT"
_SNAPSHOT_ISOLATION = "REPEATABLE READ"  # as PostgreSQL calls it
_TABLE_OPTIONS = ("type", "partition_by", "ordering", "properties")


class _ExecutionContext(DefaultExecutionContext):
    def create_server_side_cursor(self) -> Any:
        return self._dbapi_connection.cursor(streams=True)


class HudiDialect(ReflectingDialect):
    """The dialect `hudi+flight`.

    With `ignore_constraints`, an argument of `create_engine`, a table is created without its
    foreign keys, unique constraints and checks. Otherwise such a table is refused.
    """

    name = "hudi"
    driver = "flight"

    statement_compiler = HudiCompiler
    ddl_compiler = HudiDDLCompiler
    type_compiler_cls = HudiTypeCompiler
    preparer = HudiIdentifierPreparer
    execution_ctx_cls = _ExecutionContext
    colspecs = COLSPECS
    construct_arguments = [(Table, dict.fromkeys(_TABLE_OPTIONS))]  # noqa: RUF012

    default_paramstyle = dbapi.paramstyle
    div_is_floordiv = False
    inline_comments = True
    postfetch_lastrowid = False
    returns_native_bytes = True
    supports_alter = False  # of constraints
    supports_comments = True
    supports_default_metavalue = True
    supports_default_values = True
    supports_empty_insert = False
    supports_multivalues_insert = True
    supports_native_boolean = True
    supports_native_decimal = True
    supports_server_side_cursors = True
    supports_statement_cache = True

    def __init__(self, ignore_constraints: bool = False, **kw: Any) -> None:
        super().__init__(**kw)
        self.ignore_constraints = ignore_constraints

    @classmethod
    def import_dbapi(cls) -> Any:
        return dbapi

    def create_connect_args(self, url: URL) -> Any:
        """Read `hudi+flight://:TOKEN@HOST:PORT/SCHEMA?OPTIONS`."""
        # SQLAlchemy prints every part of a URL but the password.
        if "token" in url.query or (url.username and not url.password):
            raise exc.ArgumentError(_TOKEN_ADVICE)
        options = {name: _parse_option(name, value) for name, value in url.query.items()}
        has_certificates = any(name.startswith("tls_") for name in options)
        scheme = "grpc+tls" if options.pop("tls", has_certificates) else "grpc"
        host = url.host or _DEFAULT_HOST
        host = f"[{host}]" if ":" in host else host
        address = f"{scheme}://{host}:{url.port or _DEFAULT_PORT}"
        return [address], {"schema": url.database, "token": url.password or None, **options}

    def _get_default_schema_name(self, connection: Connection) -> str:
        return str(connection.exec_driver_sql("SELECT current_schema()").scalar_one())

    def get_isolation_level_values(self, dbapi_conn: Any) -> Any:
        return [_SNAPSHOT_ISOLATION, "AUTOCOMMIT"]

    def get_default_isolation_level(self, dbapi_conn: Any) -> Any:
        return _SNAPSHOT_ISOLATION

    def get_isolation_level(self, dbapi_connection: Any) -> Any:
        return "AUTOCOMMIT" if dbapi_connection.autocommit else _SNAPSHOT_ISOLATION

    def set_isolation_level(self, dbapi_connection: Any, level: str) -> None:
        dbapi_connection.autocommit = level == "AUTOCOMMIT"

    def detect_autocommit_setting(self, dbapi_conn: Any) -> bool:
        return bool(dbapi_conn.autocommit)

    def do_ping(self, dbapi_connection: Any) -> bool:
        dbapi_connection.ping()
        return True

    def is_disconnect(self, e: Exception, connection: Any, cursor: Any) -> bool:
        is_closed = connection is not None and connection.is_closed
        return is_closed or isinstance(e.__cause__, TransportError)


def _parse_option(name: str, value: object) -> Any:
    if name not in _URL_OPTIONS:
        raise exc.ArgumentError(f'the URL has no option "{name}", only {", ".join(_URL_OPTIONS)}')
    try:
        if isinstance(value, str):
            return _URL_OPTIONS[name](value)
    except ValueError:
        pass
    raise exc.ArgumentError(f'the option "{name}" of the URL cannot be {value!r}')
