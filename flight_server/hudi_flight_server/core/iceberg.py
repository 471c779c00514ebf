"""The warehouse as an Iceberg reader sees it: namespaces, and tables with Iceberg metadata.

A namespace is a schema, or the beginning of one: `a.b.t` is the table `t` of the namespace `a.b`,
which lies in the namespace `a`. As in SQL, `trips` is `default.trips`. The engine makes the
metadata.
"""

from hudi_flight_engine import IcebergMetadata, Table
from hudi_flight_engine.errors import InvalidRequestError, NotFoundError
from hudi_flight_engine.spi import AccessDeniedError
from hudi_flight_server.core.auth import DeniedError, Role
from hudi_flight_server.core.read import read_despite_swap
from hudi_flight_server.core.schemas import schema_of
from hudi_flight_server.core.session import Session
from hudi_flight_server.core.views import IsViewError
from hudi_flight_server.core.warehouse import (
    DEFAULT_SCHEMA,
    ancestors,
    is_table_name,
    is_temporary,
    last_part,
)


class NoSuchNamespaceError(NotFoundError):
    """A name is no namespace, or none that the user may see."""

    def __init__(self, namespace: str) -> None:
        super().__init__(f'no namespace "{namespace}"')


def list_namespaces(session: Session, parent: str = "") -> list[str]:
    """List the namespaces that lie directly in another, or at the top, by their whole names."""
    namespaces = _visible_namespaces(session)
    if parent and parent not in namespaces:
        raise NoSuchNamespaceError(parent)
    return sorted(one for one in namespaces if one.rpartition(".")[0] == parent)


def check_namespace(session: Session, namespace: str) -> None:
    """Raise unless the user sees this namespace."""
    if namespace not in _visible_namespaces(session):
        raise NoSuchNamespaceError(namespace)


def list_tables(session: Session, namespace: str) -> list[str]:
    """List the tables of a namespace that the user may read, by their names within it."""
    tables = {last_part(name) for name in session.table_names() if schema_of(name) == namespace}
    if not tables:
        check_namespace(session, namespace)
    return sorted(tables)


def find_table(session: Session, namespace: str, table: str) -> str:
    """Return our name for a table of a namespace, if storage has that table now."""
    names = _possible_names(namespace, table)
    if found := next(filter(session.table_exists, names), None):
        return found
    # Spark looks for `trips.snapshots` as a table before it asks for `trips`, and goes on only if
    # that is not found. Nothing lies inside a table, so to say so gives nothing away.
    outer_names = _possible_names(schema_of(namespace), last_part(namespace))
    if names and not any(map(session.table_exists, outer_names)):
        session.require(Role.READ, names[0])
    raise _no_such_table(namespace, table)


def load_table(session: Session, namespace: str, table: str) -> IcebergMetadata:
    """Return the metadata of a table's latest commit."""
    if not (names := _possible_names(namespace, table)):
        raise _no_such_table(namespace, table)
    name = names[0]
    try:
        opened = session.table(name)  # unlike `find_table`, it asks no store about an open table
    except IsViewError:
        raise InvalidRequestError(
            f'"{name}" is a view, and only tables can be read as Iceberg; query it with Flight '
            "SQL, or store its rows with CREATE TABLE AS"
        ) from None
    except (NotFoundError, DeniedError) as error:
        if isinstance(error, NotFoundError) and not any(map(session.table_exists, names[1:])):
            raise  # its message suggests a similar name
        name = find_table(session, namespace, table)
        opened = session.table(name)
    return export_table(session, name, opened)


def export_table(
    session: Session, name: str, table: Table | None = None, *, static: bool = False
) -> IcebergMetadata:
    """Have the engine write a table's Iceberg files. `table` is that table, if it is open.

    `static` files stay for as long as the table does not change.
    """

    def export(table: Table) -> IcebergMetadata:
        try:
            return table.export_iceberg(
                fallback=session.iceberg_dir,
                storage_options=session.settings.storage_options,
                static=static,
            )
        except AccessDeniedError as error:
            if session.iceberg_dir:
                raise
            raise AccessDeniedError(
                f"{error}; to serve a table that it may not write to as Iceberg, a server needs "
                "--iceberg-dir, a folder for the files that it derives"
            ) from error

    return read_despite_swap(session, name, export, table)


def _visible_namespaces(session: Session) -> set[str]:
    return {one for schema in session.schemas.names() for one in (*ancestors(schema), schema)}


def _possible_names(namespace: str, table: str) -> list[str]:
    """Return the names that such a table could have. As in SQL, `t` goes before `default.t`."""
    whole = f"{namespace}.{table}"
    names = [table, whole] if namespace == DEFAULT_SCHEMA else [whole]
    return [name for name in names if "." not in table and _is_served(name)]


def _is_served(name: str) -> bool:
    return is_table_name(name) and not is_temporary(name)


def _no_such_table(namespace: str, table: str) -> NotFoundError:
    return NotFoundError(f'no table "{table}" in the namespace "{namespace}"')
