"""The views of a warehouse, as one user may see and change them.

Roles go by a view's name, as they do by a table's. The query is only text here: `sql/catalog`
checks and runs it, with the roles of whoever reads the view.

A view refers to tables and views by name. It is not changed when one of them is dropped or renamed,
and it reads whatever takes that name next.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

from hudi_flight_engine.errors import (
    AlreadyExistsError,
    InvalidRequestError,
    NotFoundError,
    did_you_mean,
)
from hudi_flight_server.core.auth import DeniedError, Principal, RequireRole, Role
from hudi_flight_server.core.catalog import Catalog
from hudi_flight_server.core.catalog_file import CatalogContents, View


class IsViewError(InvalidRequestError):
    """A request that needs a table has named a view."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f'"{name}" is a view, and has no rows or history of its own; query it with SQL\'s '
            "SELECT, write to the tables that SHOW CREATE VIEW names, and change the view itself "
            "with CREATE OR REPLACE VIEW, ALTER VIEW or DROP VIEW"
        )
        self.name = name


class Views:
    """One user's access to the views. Get it from `Session.views`.

    Each change is atomic. It takes an `id` or None, and returns whether a change with that id had
    been made already.
    """

    def __init__(self, catalog: Catalog, principal: Principal, require: RequireRole) -> None:
        self._catalog = catalog
        self._principal = principal
        self._require = require

    def readable(self) -> dict[str, View]:
        """Return the views that the user may read, by name."""
        views = self._catalog.read_file().views
        return {name: view for name, view in views.items() if self._may(Role.READ, name)}

    def create(
        self, view: View, if_exists: Literal["fail", "replace", "skip"], id: str | None
    ) -> bool:
        self._require(Role.ADMIN, view.name, " to create it")

        def create(contents: CatalogContents) -> None:
            if view.name not in contents.views or if_exists == "fail":
                self._check_vacant(contents, view.name)
            elif if_exists == "skip":
                return
            _add_view(contents, view)

        return self._catalog.change_file(view.name, create, id)

    def rename(self, name: str, new_name: str, id: str | None) -> bool:
        """Give a view another name. As for a table, it takes the admin role on both."""
        self._require(Role.ADMIN, name)
        self._require(Role.ADMIN, new_name, " to create it")

        def rename(contents: CatalogContents) -> None:
            view = self._find(contents, name)
            self._check_vacant(contents, new_name)
            del contents.views[name]
            _add_view(contents, replace(view, name=new_name))

        return self._catalog.change_file(new_name, rename, id)

    def drop(
        self, name: str, dependents: Literal["keep", "cascade", "restrict"], id: str | None
    ) -> bool:
        """Drop a view. The views that read it are kept, are dropped too, or prevent the drop."""
        self._require(Role.ADMIN, name)

        def drop(contents: CatalogContents) -> None:
            self._find(contents, name)
            others = set() if dependents == "keep" else _find_dependents(contents.views, name)
            if others and dependents == "restrict":
                raise InvalidRequestError(
                    f'other views read "{name}"; drop them first, or write CASCADE'
                )
            if not all(self._may(Role.ADMIN, other) for other in others):
                raise DeniedError(
                    f'the user "{self._principal.name}" needs admin access to every view that '
                    f'reads "{name}", to drop it with CASCADE'
                )
            for dropped in {name, *others}:
                del contents.views[dropped]

        return self._catalog.change_file(name, drop, id)

    def set_comment(self, name: str, column: str | None, text: str | None, id: str | None) -> bool:
        """Set the comment of a view or of one of its columns. No text removes it."""
        self._require(Role.ADMIN, name)

        def set_comment(contents: CatalogContents) -> None:
            view = self._find(contents, name)
            if column is None:
                contents.views[name] = replace(view, comment=text or None)
                return
            stored = {one.lower(): one for one in view.columns}.get(column.lower())
            if stored is None:
                advice = did_you_mean(column, view.columns)
                raise InvalidRequestError(f'the view "{name}" has no column "{column}"{advice}')
            comments = {**view.column_comments, stored: text}
            kept = {one: comment for one, comment in comments.items() if comment}
            contents.views[name] = replace(view, column_comments=kept)

        return self._catalog.change_file(name, set_comment, id)

    def not_found(self, name: str) -> InvalidRequestError | NotFoundError:
        """Return the error for a name that is no view."""
        self._require(Role.READ, name)
        if self._catalog.exists(name):
            return InvalidRequestError(f'"{name}" is a table; write TABLE in place of VIEW')
        return NotFoundError(f'no view "{name}"{did_you_mean(name, self.readable())}')

    def _find(self, contents: CatalogContents, name: str) -> View:
        if name not in contents.views:
            raise self.not_found(name)
        return contents.views[name]

    def _check_vacant(self, contents: CatalogContents, name: str) -> None:
        if name in contents.views:
            raise AlreadyExistsError(f'there is a view "{name}" already')
        if self._catalog.is_mounted(name) or self._catalog.exists(name):
            raise AlreadyExistsError(f'there is a table "{name}" already')

    def _may(self, role: Role, name: str) -> bool:
        return self._principal.has_role(role, name)


def _add_view(contents: CatalogContents, view: View) -> None:
    contents.views[view.name] = view
    if view.name in _find_dependents(contents.views, view.name):
        raise InvalidRequestError(f'the view "{view.name}" would read itself')


def _find_dependents(views: Mapping[str, View], name: str) -> set[str]:
    """Find the views that read a name, directly or through other views."""
    readers = defaultdict(list)
    for view in views.values():
        for read in view.reads:
            readers[read].append(view.name)
    found: set[str] = set()
    waiting = [name]
    while waiting:
        new = set(readers[waiting.pop()]) - found
        found |= new
        waiting += new
    return found
