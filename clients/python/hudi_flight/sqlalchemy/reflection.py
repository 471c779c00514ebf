"""Reflection, from `information_schema`. One query describes any number of tables."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, bindparam, exc, text
from sqlalchemy.engine.default import DefaultDialect
from sqlalchemy.engine.reflection import ObjectKind, ObjectScope, cache

from hudi_flight.sqlalchemy.types import reflect_type

_TABLE, _VIEW, _TEMPORARY = "BASE TABLE", "VIEW", "LOCAL TEMPORARY"
_LIST_TABLES = text(
    "SELECT table_schema, table_name, table_type, table_schema = wanted AS is_exact "
    "FROM information_schema.tables, (SELECT coalesce(:schema, current_schema()) AS wanted) "
    f"WHERE lower(table_schema) = lower(wanted) OR (table_type = '{_TEMPORARY}' AND :is_default) "
    "ORDER BY table_name"
)


class _Entry(NamedTuple):
    """A table or a view, as the catalog spells it."""

    schema: str
    name: str
    type: str


_Key = tuple[str | None, str]
"""A table's schema and name, as they were asked for."""
_Reflected = list[tuple[_Key, Any]]


class ReflectingDialect(DefaultDialect):
    """The methods of the dialect that SQLAlchemy's `Inspector` calls."""

    # Names

    @cache
    def get_schema_names(self, connection: Connection, **kw: Any) -> list[str]:
        return list(connection.exec_driver_sql("SHOW SCHEMAS").scalars())

    def get_table_names(self, connection: Connection, schema: Any = None, **kw: Any) -> list[str]:
        return [one.name for one in self._list(connection, schema, kw) if one.type == _TABLE]

    def get_view_names(self, connection: Connection, schema: Any = None, **kw: Any) -> list[str]:
        return [one.name for one in self._list(connection, schema, kw) if one.type == _VIEW]

    def get_temp_table_names(
        self, connection: Connection, schema: Any = None, **kw: Any
    ) -> list[str]:
        return [one.name for one in self._list(connection, schema, kw) if one.type == _TEMPORARY]

    def _get_no_names(self, connection: Connection, schema: Any = None, **kw: Any) -> list[str]:
        return []

    get_temp_view_names = get_materialized_view_names = get_sequence_names = _get_no_names

    def has_table(
        self, connection: Connection, table_name: str, schema: Any = None, **kw: Any
    ) -> bool:
        self._ensure_has_table_connection(connection)
        return _find(self._list(connection, schema, kw), table_name) is not None

    # Many tables

    def get_multi_columns(self, connection: Connection, **kw: Any) -> _Reflected:
        tables = self._choose(connection, **kw)
        wanted = "column_name, data_type, is_nullable, column_default, column_comment"
        found = _read(connection, tables, "columns", wanted, "ordinal_position")
        broken = {key: tables[key] for key, rows in found.items() if not rows}
        for key, rows in _read(connection, broken, "tables", "error").items():
            if rows:  # or it was dropped just now
                kw.get("unreflectable", {})[key] = exc.UnreflectableTableError(rows[0].error)
        return [(key, list(map(_to_column, rows))) for key, rows in found.items() if rows]

    def get_multi_pk_constraint(self, connection: Connection, **kw: Any) -> _Reflected:
        tables = self._choose(connection, **kw)
        found = _read(connection, tables, "key_column_usage", "column_name", "ordinal_position")
        return [(key, _to_primary_key(rows)) for key, rows in found.items()]

    def get_multi_table_comment(self, connection: Connection, **kw: Any) -> _Reflected:
        found = _read(connection, self._choose(connection, **kw), "tables", "table_comment")
        return [(key, {"text": rows[0].table_comment}) for key, rows in found.items() if rows]

    def _get_multi_nothing(self, connection: Connection, **kw: Any) -> _Reflected:
        return [(key, []) for key in self._choose(connection, **kw)]

    get_multi_foreign_keys = get_multi_indexes = _get_multi_nothing
    get_multi_unique_constraints = get_multi_check_constraints = _get_multi_nothing

    # One table

    def get_columns(
        self, connection: Connection, table_name: str, schema: Any = None, **kw: Any
    ) -> Any:
        return _reflect_one(self.get_multi_columns, connection, table_name, schema, kw)

    def get_pk_constraint(
        self, connection: Connection, table_name: str, schema: Any = None, **kw: Any
    ) -> Any:
        return _reflect_one(self.get_multi_pk_constraint, connection, table_name, schema, kw)

    def get_table_comment(
        self, connection: Connection, table_name: str, schema: Any = None, **kw: Any
    ) -> Any:
        return _reflect_one(self.get_multi_table_comment, connection, table_name, schema, kw)

    def _get_nothing(
        self, connection: Connection, table_name: str, schema: Any = None, **kw: Any
    ) -> Any:
        return _reflect_one(self._get_multi_nothing, connection, table_name, schema, kw)

    get_foreign_keys = get_indexes = get_unique_constraints = get_check_constraints = _get_nothing

    def get_view_definition(
        self, connection: Connection, view_name: str, schema: Any = None, **kw: Any
    ) -> str:
        views = self._choose(connection, schema, [view_name], ObjectKind.VIEW, **kw)
        for rows in _read(connection, views, "views", "view_definition").values():
            for row in rows:
                return str(row.view_definition)
        raise exc.NoSuchTableError(view_name)

    # Finding tables

    def _choose(
        self,
        connection: Connection,
        schema: str | None = None,
        filter_names: Collection[str] | None = None,
        kind: ObjectKind = ObjectKind.TABLE,
        scope: ObjectScope = ObjectScope.DEFAULT,
        **kw: Any,
    ) -> dict[_Key, _Entry]:
        """Find the tables and views that a call asks about."""
        is_wanted = {
            _TABLE: ObjectKind.TABLE in kind and ObjectScope.DEFAULT in scope,
            _TEMPORARY: ObjectKind.TABLE in kind and ObjectScope.TEMPORARY in scope,
            _VIEW: ObjectKind.VIEW in kind and ObjectScope.DEFAULT in scope,
        }
        if not any(is_wanted.values()):
            return {}
        entries = [one for one in self._list(connection, schema, kw) if is_wanted[one.type]]
        names = filter_names or [one.name for one in entries]
        return {(schema, name): entry for name in names if (entry := _find(entries, name))}

    def _list(self, connection: Connection, schema: str | None, kw: dict[str, Any]) -> list[_Entry]:
        """List a schema. With none named, that is the current one and the temporary tables."""
        return self._list_cached(connection, schema=schema, info_cache=kw.get("info_cache"))

    @cache
    def _list_cached(self, connection: Connection, schema: str | None, **kw: Any) -> list[_Entry]:
        rows = connection.execute(_LIST_TABLES, {"schema": schema, "is_default": not schema}).all()
        if any(row.is_exact for row in rows):
            rows = [row for row in rows if row.is_exact or row.table_type == _TEMPORARY]
        return [_Entry(*row[:3]) for row in rows]


def _find(entries: Iterable[_Entry], name: str) -> _Entry | None:
    """Find a name as a query would: a temporary table first, and in any case if it must."""
    lower = str(name).lower()
    similar = (one for one in entries if one.name.lower() == lower)
    return min(similar, key=lambda one: (one.type != _TEMPORARY, one.name != name), default=None)


def _read(
    connection: Connection, tables: dict[_Key, _Entry], source: str, columns: str, order: str = "1"
) -> dict[_Key, list[Row[Any]]]:
    """Return the rows that a table of `information_schema` has for each of these tables."""
    if not tables:
        return {}
    query = text(
        f"SELECT table_schema, table_name, {columns} FROM information_schema.{source} "
        f"WHERE table_schema IN :schemas AND table_name IN :names ORDER BY {order}"
    ).bindparams(
        bindparam("schemas", sorted({one.schema for one in tables.values()}), expanding=True),
        bindparam("names", sorted({one.name for one in tables.values()}), expanding=True),
    )
    found = defaultdict(list)
    for row in connection.execute(query):
        found[row.table_schema, row.table_name].append(row)
    return {key: found[one.schema, one.name] for key, one in tables.items()}


def _reflect_one(
    reflect_many: Callable[..., _Reflected],
    connection: Connection,
    name: str,
    schema: str | None,
    kw: dict[str, Any],
) -> Any:
    errors: dict[_Key, Exception] = {}
    wanted = {"filter_names": [name], "kind": ObjectKind.ANY, "scope": ObjectScope.ANY}
    for _, found in reflect_many(connection, **kw | wanted, schema=schema, unreflectable=errors):
        return found
    raise errors.get((schema, name)) or exc.NoSuchTableError(f"{schema}.{name}" if schema else name)


def _to_column(row: Row[Any]) -> dict[str, Any]:
    return {
        "name": row.column_name,
        "type": reflect_type(row.data_type),
        "nullable": row.is_nullable == "YES",
        "default": row.column_default,
        "comment": row.column_comment,
    }


def _to_primary_key(rows: Sequence[Row[Any]]) -> dict[str, Any]:
    """SQLAlchemy has no key on a struct's field, and the rest of such a key is not unique."""
    names = [row.column_name for row in rows]
    return {"name": None, "constrained_columns": [] if any("." in n for n in names) else names}
