"""Running an INSERT, UPDATE, DELETE, MERGE, TRUNCATE or DROP PARTITION as one commit.

A statement that reads its own table is evaluated in a transaction, on a snapshot, while other
writes go on. If one of them commits first, the statement is evaluated again, so the result is
serializable. After two such conflicts it makes the other writers wait, so that it cannot starve.
"""

from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace

import pyarrow as pa
from sqlglot import exp

from hudi_flight_engine import Table, WriteResult
from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError
from hudi_flight_engine.spi import (
    CardinalityViolationError,
    Transaction,
    TransactionConflictError,
    TransactionRetries,
)
from hudi_flight_server.sql.dml.drop_partition import DropPartitionStatement
from hudi_flight_server.sql.dml.insert import InsertStatement
from hudi_flight_server.sql.dml.merge import MergeStatement
from hudi_flight_server.sql.dml.target import TargetTable, TypesNeededError, resolve_target
from hudi_flight_server.sql.dml.update_delete import DeleteStatement, UpdateStatement
from hudi_flight_server.sql.execution import Execution, RowsChanged
from hudi_flight_server.sql.grammar import DropPartition
from hudi_flight_server.sql.query import max_duckdb_bytes
from hudi_flight_server.sql.syntax import allow_only
from hudi_flight_server.sql.tables import StatementTables

DmlTree = exp.Insert | exp.Update | exp.Delete | exp.Merge | DropPartition
DmlStatement = (
    InsertStatement | UpdateStatement | DeleteStatement | MergeStatement | DropPartitionStatement
)


def run_dml(execution: Execution, tree: DmlTree, parameters: pa.Table) -> RowsChanged:
    """Run an INSERT, UPDATE, DELETE or MERGE. Its values may first give a column its type."""
    while True:
        try:
            return _run_on_typed_columns(execution, tree, parameters)
        except TypesNeededError as needed:
            with _open_for_writing(execution, needed.table) as table:
                table.give_first_types(needed.types)
            execution = replace(execution, tables=StatementTables(execution.tables.session))


def _run_on_typed_columns(execution: Execution, tree: DmlTree, parameters: pa.Table) -> RowsChanged:
    """Run a statement, from its parsed tree to its commit."""
    # 1. Check the statement, bind its parameters, and find its table.
    statement = _bind(execution, tree, parameters)
    if isinstance(statement, InsertStatement) and not statement.depends_on_table(execution):
        return _run_blind_insert(execution, statement)

    retries = TransactionRetries()
    with _open_for_writing(execution, statement.table) as table:
        while True:
            try:
                # 2. Begin a transaction, which takes a snapshot of the table.
                with _begin(execution, table, retries) as transaction, ExitStack() as spools:
                    if earlier := transaction.earlier_result():
                        return _report(statement, earlier)

                    # 3. Evaluate the statement on it: to row actions, or an INSERT's rows.
                    pinned = execution.with_snapshot(statement.table, transaction.scan())
                    target = TargetTable(pinned, statement.table)
                    transaction.add(statement.evaluate(target, spools))
                    execution.cancellation.check()

                    # 4. Commit. The engine validates the snapshot, plans the row actions in
                    # `plan_merge_into`, and writes them.
                    return _report(statement, transaction.commit())
            except TransactionConflictError as conflict:
                # 5. Another write came first, so begin again.
                retries.note_conflict(conflict)
            except CardinalityViolationError as error:
                raise InvalidRequestError(
                    f'more than one source row matches the row of "{statement.table}" '
                    f'with the record key "{error.record_key}", so the result is ambiguous; '
                    "keep one source row for each"
                ) from None


def run_truncate(
    execution: Execution, tree: exp.TruncateTable, parameters: pa.Table
) -> RowsChanged:
    """Run TRUNCATE, as an overwrite of the whole table with no rows."""
    allow_only(tree, "TRUNCATE", "expressions")
    if len(tree.expressions) != 1:
        raise UnsupportedError("TRUNCATE takes only one table; give each a statement of its own")
    with _open_for_writing(execution, resolve_target(execution, tree.expressions[0])) as table:
        nothing, request = table.describe().schema.empty_table(), execution.request
        result = table.overwrite_table(
            nothing, request_id=request.id, fingerprint=request.fingerprint
        )
    return RowsChanged.from_result(result)


def _bind(execution: Execution, tree: DmlTree, parameters: pa.Table) -> DmlStatement:
    match tree:
        case exp.Insert():
            return InsertStatement(execution, tree, parameters)
        case exp.Update():
            return UpdateStatement(execution, tree, parameters)
        case exp.Delete():
            return DeleteStatement(execution, tree, parameters)
        case exp.Merge():
            return MergeStatement(execution, tree, parameters)
        case DropPartition():
            return DropPartitionStatement(execution, tree, parameters)


def _run_blind_insert(execution: Execution, statement: InsertStatement) -> RowsChanged:
    """Run an INSERT that reads nothing of its table, as a plain write that may share a commit."""
    target, request = TargetTable(execution, statement.table), execution.request
    with statement.spool_rows(target) as rows:
        execution.cancellation.check()
        with _open_for_writing(execution, statement.table) as table:
            write = getattr(table, statement.operation(target))
            result = write(rows, request_id=request.id, fingerprint=request.fingerprint)
    return _report(statement, result)


def _open_for_writing(execution: Execution, name: str) -> AbstractContextManager[Table]:
    """Open a table whose writes stop waiting if the statement is cancelled or times out."""
    return execution.tables.session.writing(name, execution.cancellation.check)


def _begin(execution: Execution, table: Table, retries: TransactionRetries) -> Transaction:
    return table.transaction(
        exclusive=retries.needs_exclusive,
        needed_bytes=max_duckdb_bytes(execution.tables.session.runtime.memory),
        request_id=execution.request.id,
        fingerprint=execution.request.fingerprint,
    )


def _report(statement: DmlStatement, result: WriteResult) -> RowsChanged:
    """Count the changed rows as SQL does, which differs from the commit's counts in two cases."""
    if isinstance(statement, InsertStatement) and statement.is_overwrite:
        return RowsChanged.from_result(result, result.num_inserts)
    changed = RowsChanged.from_result(result)
    if isinstance(statement, UpdateStatement):
        return replace(changed, count=changed.count + statement.num_repeated_updates)
    return changed
