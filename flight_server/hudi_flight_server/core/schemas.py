"""The schemas of a warehouse, as one user may see and change them.

A schema is what the names of some tables and views begin with: `sales`, for `sales.trips`. It
exists while it holds one of them, or from when it is created until it is dropped. A user's role on
it is the one that the user has on all its names, `sales.*`.
"""

from collections.abc import Callable
from contextlib import suppress

from hudi_flight_engine.errors import AlreadyExistsError, InvalidRequestError, NotFoundError
from hudi_flight_server.core.auth import Principal, RequireRole, Role
from hudi_flight_server.core.catalog import Catalog
from hudi_flight_server.core.catalog_file import CatalogContents
from hudi_flight_server.core.warehouse import DEFAULT_SCHEMA, ancestors, is_table_name


def schema_of(name: str) -> str:
    return name.rpartition(".")[0] or DEFAULT_SCHEMA


class Schemas:
    """One user's access to the schemas. Get it from `Session.schemas`."""

    def __init__(self, catalog: Catalog, principal: Principal, require: RequireRole) -> None:
        self._catalog = catalog
        self._principal = principal
        self._require = require

    def names(self) -> list[str]:
        """List the schemas in which the user may read something, or anything that comes."""
        contents = self._catalog.read_file()
        names = [*self._catalog.names(), *contents.views, *map(_all_names_in, contents.schemas)]
        readable = (name for name in names if self._principal.has_role(Role.READ, name))
        return sorted({DEFAULT_SCHEMA, *map(schema_of, readable)})

    def create(self, schema: str, id: str | None, *, if_not_exists: bool) -> bool:
        """Create a schema. Return whether a change with this id had been made already."""
        is_implied = schema in self.names()
        if is_implied and if_not_exists and not self._may_change(schema):
            return False
        if schema == DEFAULT_SCHEMA:
            raise _already_exists(schema)
        self._require_admin(schema)

        def create(contents: CatalogContents) -> None:
            if (is_implied or schema in contents.schemas) and not if_not_exists:
                raise _already_exists(schema)
            for table in filter(self._catalog.exists, [*ancestors(schema), schema]):
                raise InvalidRequestError(f'the schema would lie inside the table "{table}"')
            contents.schemas.add(schema)

        return self._catalog.change_file(schema, create, id)

    def drop(self, schema: str, *, cascade: bool, drop_table: Callable[[str], object]) -> None:
        """Drop a schema. With `cascade`, each of its tables is dropped, and then its views."""
        if schema == DEFAULT_SCHEMA:
            raise InvalidRequestError(f'the schema "{schema}" cannot be dropped')
        self._require_admin(schema)
        contents = self._catalog.read_file()
        tables = sorted(name for name in self._catalog.names() if schema_of(name) == schema)
        views = [name for name in contents.views if schema_of(name) == schema]
        if not (tables or views or schema in contents.schemas):
            raise NotFoundError(f'no schema "{schema}"')
        if (tables or views) and not cascade:
            raise InvalidRequestError(
                f'the schema "{schema}" is not empty; write CASCADE to drop its tables and views'
            )
        for name in (*tables, *views):
            self._require(Role.ADMIN, name)

        for name in tables:
            with suppress(NotFoundError):  # someone else was quicker
                drop_table(name)

        def forget(contents: CatalogContents) -> None:
            contents.schemas.discard(schema)
            for name in views:
                contents.views.pop(name, None)

        self._catalog.change_file(schema, forget, None)

    def _may_change(self, schema: str) -> bool:
        is_admin = self._principal.has_role(Role.ADMIN, _all_names_in(schema))
        return is_admin and schema != DEFAULT_SCHEMA

    def _require_admin(self, schema: str) -> None:
        if not is_table_name(f"{schema}.t"):
            raise InvalidRequestError(
                f"{schema!r} is not a schema name; use letters, digits, _ and -, as for a table"
            )
        self._principal.require(Role.ADMIN, _all_names_in(schema))


def _all_names_in(schema: str) -> str:
    return f"{schema}.*"


def _already_exists(schema: str) -> AlreadyExistsError:
    return AlreadyExistsError(f'there is a schema "{schema}" already')
