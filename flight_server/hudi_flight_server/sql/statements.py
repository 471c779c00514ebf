"""Every kind of statement, by the class of its tree."""

from sqlglot import exp

from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError
from hudi_flight_server.sql import ddl, grammar, inspection, procedures
from hudi_flight_server.sql.dml.statement import run_dml, run_truncate
from hudi_flight_server.sql.execution import StatementHandler
from hudi_flight_server.sql.syntax import is_query

_KINDS: dict[type[exp.Expr], StatementHandler] = {
    **inspection.KINDS,
    exp.Insert: StatementHandler(run_dml),
    exp.Update: StatementHandler(run_dml),
    exp.Delete: StatementHandler(run_dml),
    exp.Merge: StatementHandler(run_dml),
    exp.TruncateTable: StatementHandler(run_truncate),
    grammar.Create: StatementHandler(ddl.create),
    grammar.Alter: StatementHandler(ddl.alter),
    exp.Drop: StatementHandler(ddl.drop),
    grammar.CallProcedure: StatementHandler(procedures.call, procedures.call_schema),
}

_TRANSACTIONS = (exp.Transaction, exp.Commit, exp.Rollback)


def kind_of(tree: exp.Expr) -> StatementHandler | None:
    """None for a query."""
    if is_query(tree):
        return None
    if type(tree) in _KINDS:
        return _KINDS[type(tree)]
    if isinstance(tree, _TRANSACTIONS):
        raise UnsupportedError("there are no SQL transactions; each statement commits by itself")
    if isinstance(tree, exp.Condition | exp.Alias):
        raise InvalidRequestError("syntax error: expected a statement, such as SELECT")
    word = tree.name if isinstance(tree, exp.Command) else tree.key
    raise UnsupportedError(f"this server does not support this {word.upper()} statement")
