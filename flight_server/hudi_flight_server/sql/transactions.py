"""BEGIN, COMMIT and ROLLBACK, and the transaction that a statement takes part in.

A call may name its transaction. Otherwise it joins that of its connection, which BEGIN opens.
"""

from typing import ClassVar

import pyarrow as pa
from sqlglot import exp

from hudi_flight.protocol.connections import NO_TRANSACTION, EndTransactionRequest
from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_server.core.actions import run_action
from hudi_flight_server.core.session import Session
from hudi_flight_server.sql.execution import Execution, RowsChanged


class TransactionStatement(exp.Expression):
    """A BEGIN, COMMIT or ROLLBACK, whose `name` is that word."""

    arg_types: ClassVar = {"this": True}


def join_transaction(session: Session, named: str | None = None) -> None:
    """Join the transaction that a statement names, or else that of its call or its connection."""
    if id := named or session.transaction_id or session.connection.state.transaction_id:
        session.join_transaction(id)


def run_transaction_statement(
    execution: Execution, tree: TransactionStatement, parameters: pa.Table
) -> RowsChanged:
    """Begin or end the connection's transaction, which all its statements take part in."""
    session = execution.tables.session
    connection, state = session.connection, session.connection.state
    if session.transaction_id is not None:
        raise InvalidRequestError(
            f"{tree.name} cannot be part of a transaction that the client began by a call; "
            "end that one with the client's commit or rollback"
        )
    if tree.name == "BEGIN":
        if state.autocommit:  # or else one is always open
            begin_connection_transaction(session, autocommit=True)
        return RowsChanged()
    if state.transaction_id is None:
        return RowsChanged(warnings=(NO_TRANSACTION,))
    # After a failure the transaction stays the connection's, until it is rolled back.
    end_transaction(session, state.transaction_id, commit=tree.name == "COMMIT")
    connection.update(transaction_id=None if state.autocommit else session.begin_transaction())
    return RowsChanged()


def begin_connection_transaction(session: Session, *, autocommit: bool) -> str:
    """Begin the transaction that the connection's statements join without naming it."""
    connection = session.connection
    connection.require_id("a transaction")
    if connection.state.transaction_id is not None:
        raise InvalidRequestError("a transaction is open already; COMMIT or ROLLBACK it first")
    id = session.begin_transaction()
    connection.update(transaction_id=id, autocommit=autocommit)
    return id


def end_transaction(session: Session, id: str, *, commit: bool) -> None:
    action = "commit_transaction" if commit else "rollback_transaction"
    run_action(session, action, EndTransactionRequest(transaction=id))
