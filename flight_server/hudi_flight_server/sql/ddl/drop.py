"""DROP TABLE and UNDROP TABLE."""

import pyarrow as pa
from sqlglot import exp

from hudi_flight.protocol.requests import (
    DropTableRequest,
    RestoreFromTrashRequest,
)
from hudi_flight_engine.errors import (
    AlreadyExistsError,
    NotFoundError,
    UnsupportedError,
)
from hudi_flight_server.core.actions import run_action
from hudi_flight_server.sql.catalog.statements import check_no_view
from hudi_flight_server.sql.ddl.alter import new_name_beside
from hudi_flight_server.sql.ddl.create import find_existing
from hudi_flight_server.sql.execution import Execution, RowsChanged
from hudi_flight_server.sql.grammar import Undrop
from hudi_flight_server.sql.syntax import allow_only
from hudi_flight_server.sql.tables import to_table_name


def run_drop_table(execution: Execution, tree: exp.Drop, parameters: pa.Table) -> RowsChanged:
    """Run DROP TABLE."""
    execution.request.refuse_id("DROP")
    if (kind := tree.text("kind").upper()) != "TABLE":
        raise UnsupportedError(f"DROP {kind} is not supported; drop a table, a view or a schema")
    allow_only(tree, "DROP TABLE", "kind", "tables", "exists", "purge", "cascade", "restrict")
    if len(tree.args["tables"]) != 1:
        raise UnsupportedError(
            "DROP TABLE of several tables is not supported; give each table a statement of its own"
        )
    name = to_table_name(tree.args["tables"][0])
    request = DropTableRequest(
        table=find_existing(execution, name) or name, purge=bool(tree.args["purge"])
    )
    try:
        run_action(execution.tables.session, "drop_table", request)
    except NotFoundError:
        if not tree.args.get("exists"):
            raise
    return RowsChanged()


def run_undrop_table(execution: Execution, tree: Undrop, parameters: pa.Table) -> RowsChanged:
    """Bring back the table that was last dropped under a name. AS names it as RENAME TO would."""
    session, name = execution.tables.session, to_table_name(tree.this)
    if not session.list_trash(name):
        dropped = (entry.table for entry in session.list_trash())
        name = next((one for one in dropped if one.lower() == name.lower()), name)
    to = new_name_beside(name, tree.args["to"]) if tree.args.get("to") else name
    check_no_view(execution, to)
    # SQL ignores case, so it could not tell two such tables apart.
    if (existing := find_existing(execution, to)) not in (None, to):
        raise AlreadyExistsError(f'there is a table "{existing}" already')
    request = RestoreFromTrashRequest(table=name, to=to, request_id=execution.request.id)
    return RowsChanged(duplicate=run_action(session, "restore_from_trash", request)["duplicate"])
