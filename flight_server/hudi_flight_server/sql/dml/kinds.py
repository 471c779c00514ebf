"""The statements of this package, by the class of their trees."""

from sqlglot import exp

from hudi_flight_server.sql import ddl, grammar, procedures
from hudi_flight_server.sql.dml.insert import insert
from hudi_flight_server.sql.dml.merge import merge
from hudi_flight_server.sql.dml.update_delete import delete, truncate, update
from hudi_flight_server.sql.execution import StatementHandler

KINDS: dict[type[exp.Expr], StatementHandler] = {
    grammar.Create: StatementHandler(ddl.create),
    grammar.Alter: StatementHandler(ddl.alter),
    exp.Drop: StatementHandler(ddl.drop),
    exp.Insert: StatementHandler(insert),
    exp.Update: StatementHandler(update),
    exp.Delete: StatementHandler(delete),
    exp.TruncateTable: StatementHandler(truncate),
    exp.Merge: StatementHandler(merge),
    grammar.CallProcedure: StatementHandler(procedures.call, procedures.call_schema),
}
