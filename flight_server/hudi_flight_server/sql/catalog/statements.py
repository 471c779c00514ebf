"""Running the statements about views and schemas, and SHOW TABLES, VIEWS and SCHEMAS.

Names are matched here as SQL does, ignoring case. `core` then checks roles and makes the change.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import pyarrow as pa
from sqlglot import exp

from hudi_flight_engine.errors import AlreadyExistsError, InvalidRequestError, NotFoundError
from hudi_flight_engine.spi import compute_fingerprint
from hudi_flight_server.core.auth import Role
from hudi_flight_server.core.warehouse import DEFAULT_SCHEMA
from hudi_flight_server.sql.catalog import grammar
from hudi_flight_server.sql.catalog.information_schema import INFORMATION_SCHEMA
from hudi_flight_server.sql.catalog.views import create_view_statement, define_view
from hudi_flight_server.sql.execution import Execution, RowsChanged
from hudi_flight_server.sql.tables import (
    CATALOG,
    join_table_name,
    split_table_name,
    to_table_name,
)

RESULT_SCHEMAS: dict[type[exp.Expr], pa.Schema] = {
    grammar.Show: pa.schema({"name": pa.string()}),
    grammar.ShowCreateView: pa.schema({"statement": pa.string()}),
}


def run_create_view(
    execution: Execution, tree: grammar.CreateView, parameters: pa.Table
) -> RowsChanged:
    session, name = execution.tables.session, _match_view(execution, tree.this)
    session.require(Role.ADMIN, name, " to create it")
    _check_new_name(execution, name)
    if tree.args["if_exists"] == "skip" and name in session.views.readable():
        return RowsChanged()  # whether or not this query would work
    view = define_view(execution, name, tree)
    is_repeat = session.views.create(view, tree.args["if_exists"], _change_id(execution))
    return RowsChanged(duplicate=is_repeat)


def run_rename_view(execution: Execution, tree: exp.Expr, parameters: pa.Table) -> RowsChanged:
    """Run a RENAME TO of a view. A new name with no schema stays in the view's schema."""
    views, target = execution.tables.session.views, tree.args["to"]
    name, to = _match_view(execution, tree.this), to_table_name(target)
    if len(target.parts) == 1:
        to = join_table_name([*name.split(".")[:-1], to])
    _check_new_name(execution, to)
    # SQL could not tell two views apart by case, so let the rename meet the other one.
    to = _match_name(to, views.readable().keys() - {name})
    return _unless_missing(tree, lambda: views.rename(name, to, _change_id(execution)))


def run_drop_view(
    execution: Execution, tree: grammar.DropView, parameters: pa.Table
) -> RowsChanged:
    views, name = execution.tables.session.views, _match_view(execution, tree.this)
    dependents = tree.args["dependents"]
    return _unless_missing(tree, lambda: views.drop(name, dependents, _change_id(execution)))


def run_comment_on_view(
    execution: Execution, tree: grammar.CommentOnView, parameters: pa.Table
) -> RowsChanged:
    return comment_on_view(execution, tree.this, None, tree.args["comment"])


def comment_on_view(
    execution: Execution, view: exp.Table, column: str | None, text: str | None
) -> RowsChanged:
    views, name = execution.tables.session.views, _match_view(execution, view)
    return RowsChanged(duplicate=views.set_comment(name, column, text, _change_id(execution)))


def run_show_create_view(execution: Execution, tree: exp.Expr, parameters: pa.Table) -> pa.Table:
    views, name = execution.tables.session.views, _match_view(execution, tree.this)
    if (view := views.readable().get(name)) is None:
        raise views.not_found(name)
    return pa.table([[create_view_statement(view)]], schema=RESULT_SCHEMAS[grammar.ShowCreateView])


def run_create_schema(
    execution: Execution, tree: grammar.CreateSchema, parameters: pa.Table
) -> RowsChanged:
    schemas, name = execution.tables.session.schemas, _match_schema(execution, tree)
    _check_not_reserved(name)
    is_repeat = schemas.create(name, _change_id(execution), if_not_exists=tree.args["exists"])
    return RowsChanged(duplicate=is_repeat)


def run_drop_schema(
    execution: Execution, tree: grammar.DropSchema, parameters: pa.Table
) -> RowsChanged:
    execution.request.refuse_id("DROP SCHEMA")
    session, name = execution.tables.session, _match_schema(execution, tree)

    def drop_table(table: str) -> None:
        execution.cancellation.check()
        session.drop_table(table, purge=False)

    drop = partial(session.schemas.drop, name, cascade=tree.args["cascade"], drop_table=drop_table)
    return _unless_missing(tree, drop)


def run_show(execution: Execution, tree: grammar.Show, parameters: pa.Table) -> pa.Table:
    """List the schemas, the views, or the tables together with the views."""
    kind, listing = tree.args["kind"], execution.listing
    if kind == "SCHEMAS":
        return pa.table([listing.schemas()], schema=RESULT_SCHEMAS[grammar.Show])
    entries = listing.entries() if kind == "TABLES" else listing.views()
    if tree.args.get("schema"):
        entries = [one for one in entries if one.schema.lower() == _schema_name(tree).lower()]
    return pa.table(
        [sorted(one.shown_name for one in entries)], schema=RESULT_SCHEMAS[grammar.Show]
    )


HANDLERS: dict[type[exp.Expr], Callable[[Execution, Any, pa.Table], RowsChanged | pa.Table]] = {
    grammar.CreateView: run_create_view,
    grammar.RenameView: run_rename_view,
    grammar.DropView: run_drop_view,
    grammar.CommentOnView: run_comment_on_view,
    grammar.ShowCreateView: run_show_create_view,
    grammar.CreateSchema: run_create_schema,
    grammar.DropSchema: run_drop_schema,
    grammar.Show: run_show,
}


def is_view(execution: Execution, reference: exp.Table) -> bool:
    """Whether a statement about a table names a view. No table is opened to tell."""
    session, name = execution.tables.session, to_table_name(reference)
    return not session.table_exists(name) and _find_similar_view(execution, name) is not None


def check_no_view(execution: Execution, name: str) -> None:
    """Refuse a name for a table that SQL could not tell from a view's."""
    if view := _find_similar_view(execution, name):
        raise AlreadyExistsError(f'there is a view "{view}" already')


def _find_similar_view(execution: Execution, name: str) -> str | None:
    views = execution.tables.session.views.readable()
    return next((view for view in views if view.lower() == name.lower()), None)


def _unless_missing(tree: exp.Expr, change: Callable[[], bool | None]) -> RowsChanged:
    """Make a change. With IF EXISTS, it is no error that there is nothing to change."""
    try:
        return RowsChanged(duplicate=bool(change()))
    except NotFoundError:
        if not tree.args.get("exists"):
            raise
    return RowsChanged()


def _change_id(execution: Execution) -> str | None:
    request = execution.request
    return request.id and compute_fingerprint(request.id, request.fingerprint)


def _check_new_name(execution: Execution, name: str) -> None:
    """Refuse a name for a view that SQL could not tell from a table's."""
    _check_not_reserved(split_table_name(name)[0])
    for table in execution.tables.session.table_names():
        if table.lower() == name.lower():
            raise AlreadyExistsError(f'there is a table "{table}" already')


def _check_not_reserved(schema: str) -> None:
    if schema.lower() == INFORMATION_SCHEMA:
        raise InvalidRequestError(f"{INFORMATION_SCHEMA} is the server's own; use another schema")


def _match_view(execution: Execution, reference: exp.Table) -> str:
    return _match_name(to_table_name(reference), execution.tables.session.views.readable())


def _match_schema(execution: Execution, tree: exp.Expr) -> str:
    return _match_name(_schema_name(tree), execution.listing.schemas())


def _schema_name(tree: exp.Expr) -> str:
    """Return the statement's schema, without the catalog."""
    name: str = tree.args["schema"]
    first, _, rest = name.partition(".")
    name = rest if rest and first.lower() == CATALOG else name
    return DEFAULT_SCHEMA if name.lower() == DEFAULT_SCHEMA else name


def _match_name(name: str, names: Collection[str]) -> str:
    """Return the stored spelling of a name, or else the name as it was written."""
    similar = [other for other in names if other.lower() == name.lower()]
    return similar[0] if len(similar) == 1 else name
