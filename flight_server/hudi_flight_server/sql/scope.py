"""What the short names in a statement mean, and USE, which changes that.

`qualify_names` gives each table in a statement its schema, right after parsing. So no later step
knows of the current schema or of temporary tables, and the query of a view depends on neither.
"""

from collections.abc import Sequence

import pyarrow as pa
from sqlglot import exp

from hudi_flight_engine.errors import (
    InvalidRequestError,
    NotFoundError,
    UnsupportedError,
    did_you_mean,
)
from hudi_flight_server.core.connections import TEMPORARY_SCHEMA, Scope
from hudi_flight_server.core.session import Session
from hudi_flight_server.core.warehouse import DEFAULT_SCHEMA, is_temporary
from hudi_flight_server.sql.dml.target import NameMatcher
from hudi_flight_server.sql.execution import Execution, RowsChanged
from hudi_flight_server.sql.grammar import IS_TEMPORARY, Rename, Undrop
from hudi_flight_server.sql.resolver import names_a_table
from hudi_flight_server.sql.syntax import quoted
from hudi_flight_server.sql.tables import CATALOG


def qualify_names(tree: exp.Expr, scope: Scope) -> None:
    """Put into each of a statement's table names the schema that it has in this scope."""
    if scope == Scope() or isinstance(tree, exp.Use):
        return
    is_creating = tree.key.startswith(("create", "undrop"))
    for table in list(tree.find_all(exp.Table)):
        is_new_name = isinstance(tree, Rename | Undrop) and table is tree.args.get("to")
        if not _is_in_catalog(table) or is_new_name:
            continue
        if not (is_creating and table is tree.this):
            _qualify(table, scope)
        elif not tree.meta.get(IS_TEMPORARY):  # a new table may have a temporary one's name
            _qualify(table, Scope(scope.schema))
    if isinstance(tree, Rename) and is_temporary(tree.this.db):
        _leave_out_temporary_schema(tree.args["to"])
    for column in tree.find_all(exp.Column):
        if column.db and is_temporary(scope.qualify([column.table])[0]):
            _leave_out_temporary_schema(column)


def name_temporary_table(session: Session, tree: exp.Expr) -> None:
    """Move the table of a CREATE TEMPORARY TABLE to the connection's hidden schema."""
    _rename(tree.this, session.connection.name_temporary_table(_parts(tree.this)))


def _qualify(table: exp.Table, scope: Scope) -> None:
    parts = _parts(table)
    if (qualified := scope.qualify(parts)) != parts:
        _rename(table, qualified)


def _leave_out_temporary_schema(name: exp.Table | exp.Column) -> None:
    if name.db.lower() == TEMPORARY_SCHEMA:
        name.set("db", None)
        name.set("catalog", None)


def _is_in_catalog(table: exp.Table) -> bool:
    """Whether a reference names a table or a view. WITH does not hide the target of a write."""
    if not (table.parts and all(isinstance(part, exp.Identifier) for part in table.parts)):
        return False
    written = table.parent if isinstance(table.parent, exp.Schema) else table
    is_write = isinstance(written.parent, exp.Insert | exp.Update | exp.Delete | exp.Merge)
    return (is_write and written.arg_key == "this") or names_a_table(table)


def _parts(table: exp.Table) -> list[str]:
    """Return the parts of a name, without the catalog."""
    parts = [part.name for part in table.parts]
    return parts[1:] if len(parts) > 2 and parts[0].lower() == CATALOG else parts


def _rename(table: exp.Table, parts: Sequence[str]) -> None:
    schema, name = parts
    table.set("catalog", None)
    table.set("db", quoted(schema))
    table.set("this", quoted(name))


# The current schema


def run_use(execution: Execution, tree: exp.Use, parameters: pa.Table) -> RowsChanged:
    """Run USE, which names a schema, with or without the catalog, or the catalog alone."""
    kind, target = tree.text("kind").upper(), tree.this
    if kind not in ("", "SCHEMA", "DATABASE", "CATALOG"):
        raise UnsupportedError(f"USE {kind} is not supported; write USE and the name of a schema")
    if not isinstance(target, exp.Table) or target.alias:
        raise InvalidRequestError("syntax error: USE takes the name of a schema")
    name = ".".join(part.name for part in target.parts)
    if kind == "CATALOG":
        check_catalog(name)
    use_schema(execution.tables.session, DEFAULT_SCHEMA if kind == "CATALOG" else name)
    return RowsChanged()


def use_schema(session: Session, name: str) -> None:
    """Make a schema the connection's current one. It must exist, and the user must see it."""
    schemas = NameMatcher(session.schemas.names())
    first, _, rest = name.partition(".")
    found = schemas.find(name)
    if found is None and first.lower() == CATALOG:
        found = schemas.find(rest or DEFAULT_SCHEMA)
    if found is None:
        advice = did_you_mean(name, schemas.names) or "; CREATE SCHEMA makes one"
        raise NotFoundError(f'no schema "{name}"{advice}')
    if found != session.connection.schema:
        session.connection.require_id("the current schema")
        session.connection.update(schema=found)


def check_catalog(name: str) -> None:
    if name.lower() not in ("", CATALOG):
        raise NotFoundError(f'no catalog "{name}"; there is only "{CATALOG}"')
