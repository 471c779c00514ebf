"""A transaction of one change: read a snapshot, buffer the change, and commit it if that holds.

A transaction reads outside the table's write queue and holds no lock, so other writes go on
meanwhile. It is serializable because its commit is refused if any of them changed a row. The caller
then begins again, and `TransactionRetries` says when to make the other writers wait instead:

    retries = TransactionRetries()
    while True:
        try:
            with table.transaction(exclusive=retries.needs_exclusive) as transaction:
                transaction.add(work_out_change(transaction.scan()))
                return transaction.commit()
        except TransactionConflictError as conflict:
            retries.note_conflict(conflict)

Transactions whose parts come from several processes are in `staging`, and those with several
statements or tables in `transactions`.
"""

from dataclasses import replace
from typing import Self

from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.commit.idempotency import WriteResult
from hudi_flight_engine.errors import HistoryExpiredError, InvalidRequestError, UnsupportedError
from hudi_flight_engine.read.plan import ScanRequest
from hudi_flight_engine.read.scan import Scan, open_scan
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.timeline.state import TableState
from hudi_flight_engine.write.coordinator import TransactionConflictError, Turn, WriteCoordinator
from hudi_flight_engine.write.recovery import (
    POSSIBLE_CONFLICTS,
    count_conflict,
    explain_conflict,
    load_writable_state,
)
from hudi_flight_engine.write.request import (
    MergeInto,
    NoRows,
    StaticOverwrite,
    WriteRequest,
    WriteRows,
)

_OPTIMISTIC_ATTEMPTS = 2


class Transaction:
    """A snapshot of one table, and a change that is written only by `commit`.

    Get one from `Table.transaction`, use it on one thread, and close it with a `with` block.
    An `exclusive` one keeps all other writers waiting from its start to its end, so that they
    cannot cause a conflict. Its thread must not write to the table in any other way meanwhile.
    """

    def __init__(
        self,
        context: TableContext,
        coordinator: WriteCoordinator,
        request: WriteRequest,
        *,
        exclusive: bool,
        needed_bytes: int,
    ) -> None:
        self._context = context
        self._coordinator = coordinator
        self._request = request
        self._is_open = True
        self._is_committed = False
        self._turn: Turn | None = None
        try:
            if exclusive:
                self._turn = coordinator.take_exclusive_turn(request.author, needed_bytes)
            self.snapshot = Snapshot(load_writable_state(context))
        except BaseException as error:
            self.close()
            self._raise_if_conflict(error, None)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            # Before closing, since the writes that waited for this one did not cause its error.
            if not self._is_committed:  # or the caller would write the change a second time
                self._raise_if_conflict(error, self.snapshot.state)
        finally:
            self.close()

    def earlier_result(self) -> WriteResult | None:
        """The first result, if its request id shows that this transaction is a repeat.

        `commit` would return the same. Asking first saves working the change out again.
        """
        return self._coordinator.find_earlier_result(self._request, self.snapshot)

    def scan(self) -> Scan:
        """Plan a read of all the snapshot's rows, with their meta columns."""
        context, request = self._context, ScanRequest(meta_fields=True)
        return open_scan(self.snapshot.state, request, context.runtime, context.current)

    def add(self, change: WriteRows | StaticOverwrite | MergeInto) -> None:
        """Buffer the change. Its rows must stay readable until the commit."""
        self._check_open()
        if not isinstance(self._request.change, NoRows):
            raise UnsupportedError(
                "a transaction cannot take more than one change; commit it, and begin another"
            )
        self._request = replace(self._request, change=change)

    def commit(self) -> WriteResult:
        """Write the change as one commit, which ends the transaction.

        Raises `TransactionConflictError`, with nothing written, if the table's rows, schema or
        properties have changed since the snapshot.
        """
        self._check_open()
        self._is_open = False
        request = replace(self._request, read_snapshot=self.snapshot)
        result = self._coordinator.write(request, self._turn)
        self._is_committed = True
        return result

    def close(self) -> None:
        """End the transaction. If it was not committed, nothing is written."""
        self._is_open = False
        if self._turn:
            self._coordinator.end_turn(self._turn)

    def _check_open(self) -> None:
        if not self._is_open:
            raise InvalidRequestError("the transaction has ended")

    def _raise_if_conflict(self, error: BaseException | None, state: TableState | None) -> None:
        """Report as a conflict an error that another writer caused, as by cleaning the snapshot."""
        if isinstance(error, (*POSSIBLE_CONFLICTS, HistoryExpiredError)) and (
            conflict := explain_conflict(self._context, state, error)
        ):
            raise TransactionConflictError(str(conflict)) from error


class TransactionRetries:
    """Counts the conflicts of a piece of work that begins a new transaction after each."""

    def __init__(self) -> None:
        self._num_conflicts = 0

    @property
    def needs_exclusive(self) -> bool:
        """Whether the next transaction should hold other writers up, so that it cannot starve."""
        return self._num_conflicts >= _OPTIMISTIC_ATTEMPTS

    def note_conflict(self, conflict: TransactionConflictError) -> None:
        """Count a conflict, and raise `ConflictError` after too many.

        Even an exclusive transaction can conflict, with a writer that takes no lock.
        """
        self._num_conflicts += 1
        count_conflict(conflict, self._num_conflicts)
