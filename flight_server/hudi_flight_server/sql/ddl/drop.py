"""DROP TABLE."""

import pyarrow as pa
from sqlglot import exp

from hudi_flight.protocol.requests import (
    DropTableRequest,
)
from hudi_flight_engine.errors import (
    NotFoundError,
    UnsupportedError,
)
from hudi_flight_server.core.actions import run_action
from hudi_flight_server.sql.ddl.create import find_existing
from hudi_flight_server.sql.execution import Execution, RowsChanged
from hudi_flight_server.sql.syntax import allow_only
from hudi_flight_server.sql.tables import to_table_name


def run_drop_table(execution: Execution, tree: exp.Drop, parameters: pa.Table) -> RowsChanged:
    """Run DROP TABLE."""
    execution.request.refuse_id("DROP")
    if (kind := tree.text("kind").upper()) != "TABLE":
        raise UnsupportedError(f"DROP {kind}; there are only tables")
    allow_only(tree, "DROP TABLE", "kind", "tables", "exists", "purge", "cascade", "restrict")
    if len(tree.args["tables"]) != 1:
        raise UnsupportedError("DROP TABLE of several tables; each statement is atomic")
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
