"""The statements of this package, by the class of their trees."""

from sqlglot import exp

from hudi_flight_server.sql.change import definitions, grammar, procedures
from hudi_flight_server.sql.change.delete import delete, truncate
from hudi_flight_server.sql.change.insert import insert
from hudi_flight_server.sql.change.merge import merge
from hudi_flight_server.sql.change.update import update
from hudi_flight_server.sql.execution import StatementHandler

KINDS: dict[type[exp.Expr], StatementHandler] = {
    grammar.Create: StatementHandler(definitions.create),
    grammar.Alter: StatementHandler(definitions.alter),
    exp.Drop: StatementHandler(definitions.drop),
    exp.Insert: StatementHandler(insert),
    exp.Update: StatementHandler(update),
    exp.Delete: StatementHandler(delete),
    exp.TruncateTable: StatementHandler(truncate),
    exp.Merge: StatementHandler(merge),
    grammar.Call: StatementHandler(procedures.call, procedures.call_schema),
}
