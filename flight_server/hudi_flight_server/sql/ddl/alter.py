"""ALTER TABLE and COMMENT ON. DROP PARTITION changes only rows, and so is in `dml`."""

from dataclasses import replace

import pyarrow as pa
from sqlglot import exp

from hudi_flight.protocol.requests import (
    AlterTableRequest,
    RenameTableRequest,
)
from hudi_flight_engine.errors import (
    AlreadyExistsError,
)
from hudi_flight_server.core.actions import run_action
from hudi_flight_server.sql.catalog.statements import (
    check_no_view,
    comment_on_view,
    is_view,
    run_rename_view,
)
from hudi_flight_server.sql.ddl.create import find_existing
from hudi_flight_server.sql.dml.target import NameMatcher, resolve_target
from hudi_flight_server.sql.execution import Execution, RowsChanged
from hudi_flight_server.sql.grammar import COMMENT, Alter, Rename
from hudi_flight_server.sql.tables import join_table_name, to_table_name


def run_alter_table(execution: Execution, tree: Alter, parameters: pa.Table) -> RowsChanged:
    """Run ALTER TABLE, with its columns in the table's own spelling."""
    execution.request.refuse_id("ALTER TABLE")
    request: AlterTableRequest = tree.meta["request"]
    if (commented := _find_only_comment(request)) and is_view(execution, tree.this):
        return comment_on_view(execution, tree.this, *commented)
    name = resolve_target(execution, tree.this)
    columns = NameMatcher(execution.tables.open(name).describe().schema.names)

    def stored_name(column: str) -> str:
        return columns.find(column) or column

    properties = dict(request.properties)
    comment = (properties.pop(COMMENT) or "") if COMMENT in properties else None
    request = replace(
        request,
        table=name,
        drop=list(map(stored_name, request.drop)),
        rename={stored_name(old): new for old, new in request.rename.items()},
        retype={stored_name(column): type for column, type in request.retype.items()},
        comment=comment,
        comments={stored_name(column): text for column, text in request.comments.items()},
        not_null={stored_name(column): on for column, on in request.not_null.items()},
        defaults={stored_name(column): sql for column, sql in request.defaults.items()},
        properties=properties,
    )
    result = run_action(execution.tables.session, "alter_table", request)
    return RowsChanged(warnings=tuple(result["warnings"]))


def _find_only_comment(request: AlterTableRequest) -> tuple[str | None, str | None] | None:
    """Return the column and the text, if the request does nothing but set one comment."""
    for column, text in request.comments.items():
        if request == AlterTableRequest(table="", comments={column: text}):
            return column, text
    table_comment = request.properties.get(COMMENT)
    is_only = request == AlterTableRequest(table="", properties={COMMENT: table_comment})
    return (None, table_comment) if is_only else None


def run_rename_table(execution: Execution, tree: Rename, parameters: pa.Table) -> RowsChanged:
    """Run ALTER TABLE … RENAME TO."""
    if is_view(execution, tree.this):
        return run_rename_view(execution, tree, parameters)
    given = to_table_name(tree.this)
    name = find_existing(execution, given) or given
    to = new_name_beside(name, tree.args["to"])
    check_no_view(execution, to)
    # SQL ignores case, so it could not tell two such tables apart.
    if (existing := find_existing(execution, to)) not in (None, name, to):
        raise AlreadyExistsError(f'there is a table "{existing}" already')
    request = RenameTableRequest(table=name, to=to, request_id=execution.request.id)
    result = run_action(execution.tables.session, "rename_table", request)
    return RowsChanged(duplicate=result["duplicate"])


def new_name_beside(name: str, new_name: exp.Table) -> str:
    """Return a table's new name. One with no schema stays in the table's schema."""
    to = to_table_name(new_name)
    return join_table_name([*name.split(".")[:-1], to]) if len(new_name.parts) == 1 else to
