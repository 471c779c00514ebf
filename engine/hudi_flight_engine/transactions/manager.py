"""The transactions of a warehouse, from their begin to their commit or rollback.

    id = manager.begin()
    transaction = manager.join(id, user)          # in each request, on any server
    transaction.table("orders", orders).upsert(rows)
    transaction.commit(open_for_writing)

Beginning costs nothing. A transaction gets its log, and starts to expire, when it is first used.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from datetime import datetime, timedelta
from typing import NoReturn

from hudi_flight_engine.commit.decision import Decision, depth_in
from hudi_flight_engine.commit.idempotency import WriteResult
from hudi_flight_engine.commit.inflight import OutcomeUnknownError
from hudi_flight_engine.errors import (
    AlreadyExistsError,
    ConflictError,
    CorruptError,
    HudiError,
    InvalidRequestError,
    NotFoundError,
    StorageError,
    UnsupportedError,
)
from hudi_flight_engine.runtime.runtime import Runtime
from hudi_flight_engine.runtime.threads import log_failures
from hudi_flight_engine.storage.base import TableStorage
from hudi_flight_engine.table import Table, TableWriters
from hudi_flight_engine.transactions.commit import commit_workspaces, is_committed
from hudi_flight_engine.transactions.log import (
    MAX_DURATION,
    RETENTION,
    Entry,
    TableRecord,
    TransactionAbortedError,
    TransactionLogs,
    TransactionRecord,
    read_entry,
    write_entry,
)
from hudi_flight_engine.transactions.snapshots import ChosenSnapshot, SnapshotSet, TableFinder
from hudi_flight_engine.transactions.table_handle import TableInTransaction
from hudi_flight_engine.transactions.workspace import Workspace, fingerprint_settings
from hudi_flight_engine.write.coordinator import TransactionConflictError
from hudi_flight_engine.write.request import WriteRequest
from hudi_flight_engine.write.staged_files import StagedFiles, workspace_name

_TIME_TO_APPLY = timedelta(seconds=30)
"""A decision that is older than this has most likely lost its committer."""
_SWEEP_INTERVAL = timedelta(hours=1)
_OUTCOME_UNKNOWN = "the transaction may have been committed, so repeat the call"

TableOpener = Callable[[str], AbstractContextManager[Table]]
"""Opens a table for writing as the transaction's user, for the length of a block."""


class TransactionManager:
    """Begins the transactions of a warehouse, and tidies up after them. Threads share it."""

    def __init__(
        self, warehouse: TableStorage, runtime: Runtime, find_table: TableFinder, timeout: timedelta
    ) -> None:
        """A transaction expires once it has not been used for the `timeout`."""
        self.warehouse = warehouse
        self.runtime = runtime
        self.find_table = find_table
        self.timeout = timeout
        self.logs = TransactionLogs(warehouse, runtime)
        self._last_sweep: datetime | None = None

    def begin(self) -> str:
        return self.logs.new_id()

    def join(self, id: str, user: str | None) -> WarehouseTransaction:
        """Return a transaction for one request. Nothing is read until the request needs it."""
        self.logs.check_id(id)
        return WarehouseTransaction(self, id, user)

    def tidy(self) -> None:
        """Finish the commits of servers that died, and now and then delete old logs."""
        self.finish_interrupted_commits()
        now = self.runtime.clock()
        if self._last_sweep is None or abs(now - self._last_sweep) > _SWEEP_INTERVAL:
            self._last_sweep = now
            self.logs.delete_old()

    def finish_interrupted_commits(self) -> None:
        """Apply the commits over several tables that were decided by a server which then died."""
        now = self.runtime.clock()
        for decision in Decision.list_all(self.warehouse):
            with log_failures("finishing a commit over several tables"):
                age = now - (self.warehouse.modified(decision.path) or now)
                names = decision.committed_tables() if age > _TIME_TO_APPLY else []
                for table in filter(None, map(self.find_table, names)):
                    with table.writers.context.lock.held(verify_on_exit=True):
                        pass
                # One that is void stays, to keep a committer that has only stalled from deciding.
                if names or age > RETENTION:
                    decision.delete()


class WarehouseTransaction:
    """One transaction, as one request finds it."""

    def __init__(self, manager: TransactionManager, id: str, user: str | None) -> None:
        self.id = id
        self._manager = manager
        self._logs = manager.logs
        self._user = user
        self._record: TransactionRecord | None = None
        self._is_loaded = False
        self._workspaces: dict[str, Workspace] = {}

    def table(self, name: str, table: Table) -> Table:
        """Return a handle on a table that reads and writes within the transaction."""
        return TableInTransaction(table, name, self)

    # Reading and writing

    def find_workspace(self, name: str, writers: TableWriters) -> Workspace | None:
        """Return the workspace of a table, if the transaction has read that."""
        record = self._load()
        if record is None or name not in record.tables or not self._is_open(record):
            return None
        return self._get_workspace(record, name, writers)

    def open_workspace(self, name: str, writers: TableWriters) -> Workspace:
        """Return the workspace of a table. The first call chooses the table's snapshot."""
        while name not in (record := self._open()).tables:
            chosen = {other: one.snapshot for other, one in record.tables.items()}
            snapshot = SnapshotSet(self._manager.find_table, chosen).choose(name, writers.context)
            now, settings = self._manager.runtime.clock(), fingerprint_settings(snapshot.config)
            table = TableRecord(ChosenSnapshot.of(snapshot, now), settings)
            if self._append(record, read_entry(name, table)):
                self._workspaces[name] = Workspace(
                    name, writers, record.nonce, table, snapshot.state
                )
        return self._get_workspace(record, name, writers)

    def write(
        self, name: str, writers: TableWriters, request: WriteRequest, read: Workspace | None = None
    ) -> WriteResult:
        """Carry a request out in a table's workspace.

        If it was worked out from what a workspace was `read` to hold, and another statement has
        written there since, this raises `TransactionConflictError`.
        """
        while True:
            workspace = self.open_workspace(name, writers)
            if earlier := workspace.find_earlier_result(request):
                return earlier
            if read and read.record != workspace.record:
                raise TransactionConflictError("another statement of the transaction came first")
            record = self._open()
            self._check_may_write(record, name, writers)
            result, commit = workspace.write(request, record.began)
            if commit is None:
                return result
            while record.tables.get(name) == workspace.record:
                self._check_may_write(record, name, writers)
                if self._append(record, write_entry(name, *commit)):
                    return result
                record = self._open()

    @contextmanager
    def redefining(self, *names: str, drops: bool = False) -> Iterator[None]:
        """Run a block that creates, alters, renames or `drops` tables, which takes effect at once.

        The transaction then reads them anew. Only a drop may follow its own writes to the table.
        """
        record = self._load()
        for name in names:
            if record and self._is_open(record) and name in record.changed_tables and not drops:
                raise InvalidRequestError(
                    f'the transaction has changed the rows of "{name}", so it cannot also change '
                    "the table itself, which takes effect at once; commit or roll back first"
                )
        yield
        for name in names:
            while (record := self._load()) and self._is_open(record) and name in record.tables:
                self._append(record, {"forget": name})

    def _get_workspace(
        self, record: TransactionRecord, name: str, writers: TableWriters
    ) -> Workspace:
        known, table = self._workspaces.get(name), record.tables[name]
        if known is None or known.record != table:
            known = Workspace(name, writers, record.nonce, table, writers.context.current())
            self._workspaces[name] = known
        return known

    # Ending

    def commit(self, open_for_writing: TableOpener) -> None:
        """Make all its writes take effect, or raise. A repeat after an unknown outcome is safe."""
        record, is_repeat = self._close_to_writes()
        if record and record.changed_tables:
            with ExitStack() as tables:
                self._commit_tables(record, is_repeat, open_for_writing, tables)
        with log_failures("tidying up after a transaction"):
            self._logs.end(self.id)
            if record:
                self._remove_workspaces(record)

    def roll_back(self) -> None:
        """Throw all its writes away. It is no error if there is nothing left to roll back."""
        try:
            while (record := self._load()) and record.status == "open" and record.changed_tables:
                self._append(record, {"status": "aborted", "reason": "it was rolled back"})
        except CorruptError:  # its workspaces will expire
            self._logs.end(self.id, discards_writes=True)
            return
        if record is None:
            with log_failures("tidying up after a transaction"):
                self._logs.end(self.id)
            return
        has_committed = record.status == "committing" and self._stop_commit(record)
        self._logs.end(self.id, discards_writes=bool(record.changed_tables) and not has_committed)
        with log_failures("tidying up after a transaction"):
            self._remove_workspaces(record)
        if has_committed:
            raise AlreadyExistsError("the transaction was committed, so it cannot be rolled back")

    def abort(self, reason: str) -> NoReturn:
        """Make this call and all later ones fail, until the transaction is rolled back."""
        while not self._append(self._open(), {"status": "aborted", "reason": reason}):
            pass
        raise TransactionAbortedError(reason)

    def _close_to_writes(self) -> tuple[TransactionRecord | None, bool]:
        """Log that the commit has begun. Also return whether an earlier call had done so."""
        is_repeat = True
        while (record := self._load()) and record.status == "open" and record.changed_tables:
            self._check_open(record)
            is_repeat = not self._append(record, {"status": "committing"})
        if record is None:
            self._check_not_too_old()
            if self._logs.were_writes_discarded(self.id):
                raise InvalidRequestError("the transaction was rolled back; begin another")
        elif record.status == "aborted":
            raise TransactionAbortedError(record.reason)
        return record, is_repeat

    def _commit_tables(
        self,
        record: TransactionRecord,
        is_repeat: bool,
        open_for_writing: TableOpener,
        cleanup: ExitStack,
    ) -> None:
        request_id, warehouse = _request_id(record), self._manager.warehouse
        if is_repeat and self._is_committed(record):
            return
        try:
            workspaces = []
            for name in record.changed_tables:
                try:
                    writers = cleanup.enter_context(open_for_writing(name)).writers
                    now = writers.context.current()
                except NotFoundError:
                    reason = f'the table "{name}" was dropped or renamed'
                    raise TransactionAbortedError(reason) from None
                workspaces.append(Workspace(name, writers, record.nonce, record.tables[name], now))
            commit_workspaces(workspaces, request_id, self._user, warehouse)
        except OutcomeUnknownError as error:
            raise StorageError(f"the storage failed in the commit; {_OUTCOME_UNKNOWN}") from error
        except TransactionAbortedError as error:
            # What looks like another writer's commit may be that of a repeat of this call.
            if self._stop_commit(record):
                return
            with suppress(HudiError):  # without its workspaces it cannot commit in any case
                self._append(record, {"status": "aborted", "reason": error.reason})
                self._remove_workspaces(record)
            raise

    def _stop_commit(self, record: TransactionRecord) -> bool:
        """Keep any call that is still committing from succeeding. Returns whether one has."""
        for writers in self._find_changed_tables(record).values():
            # A commit checks its workspaces under the locks, which `is_committed` takes next.
            StagedFiles(writers.context.storage).close(workspace_name(record.nonce))
        return self._is_committed(record)

    def _is_committed(self, record: TransactionRecord) -> bool:
        try:
            return is_committed(self._find_changed_tables(record), _request_id(record))
        except ConflictError as error:  # which would say that nothing was committed
            raise StorageError(f"{error}; {_OUTCOME_UNKNOWN}") from error

    def _remove_workspaces(self, record: TransactionRecord) -> None:
        for writers in self._find_changed_tables(record).values():
            StagedFiles(writers.context.storage).remove(workspace_name(record.nonce))

    def _find_changed_tables(self, record: TransactionRecord) -> dict[str, TableWriters]:
        found = {name: self._manager.find_table(name) for name in record.changed_tables}
        return {name: table.writers for name, table in found.items() if table}

    # The log

    def _load(self) -> TransactionRecord | None:
        if not self._is_loaded:
            self._record = self._logs.load(self.id)
            if self._record and self._record.user != self._user:
                raise NotFoundError("no transaction of this user has that id")
            self._is_loaded = True
        return self._record

    def _open(self) -> TransactionRecord:
        """Return the record of a transaction that may go on, and keep it from expiring."""
        while True:
            if (record := self._load()) is None:
                self._check_not_too_old()
                self._keep(self._logs.create(self.id, self._user))
                continue
            self._check_open(record)
            idle = self._manager.runtime.clock() - record.last_used
            if idle < self._manager.timeout / 10:
                return record
            self._append(record, {})

    def _append(self, record: TransactionRecord, entry: Entry) -> bool:
        """Add an entry to the log, unless another call has added one since `record`."""
        self._is_loaded = False
        return self._keep(self._logs.append(self.id, record, entry))

    def _keep(self, record: TransactionRecord | None) -> bool:
        self._record, self._is_loaded = record, record is not None
        return self._is_loaded

    def _is_open(self, record: TransactionRecord) -> bool:
        # A use is logged only after a tenth of the timeout, so as much is added here.
        now, timeout = self._manager.runtime.clock(), 1.1 * self._manager.timeout
        has_expired = now - record.last_used > timeout or now - record.began > MAX_DURATION
        return record.status == "open" and not has_expired

    def _check_open(self, record: TransactionRecord) -> None:
        if record.status == "aborted":
            raise TransactionAbortedError(record.reason)
        if record.status == "committing":
            raise InvalidRequestError(
                "the transaction's commit has begun; repeat the commit, or roll it back"
            )
        if not self._is_open(record):
            raise TransactionAbortedError(
                f"the transaction has expired, as one does after "
                f"{self._manager.timeout.total_seconds():g} s with no use, or after a day"
            )

    def _check_not_too_old(self) -> None:
        if self._logs.is_too_old_to_begin(self.id):
            raise TransactionAbortedError("the transaction has expired, days after it began")

    def _check_may_write(self, record: TransactionRecord, name: str, writers: TableWriters) -> None:
        if record.storage_error:
            raise StorageError(
                f"a transaction that writes needs a log in the warehouse: {record.storage_error}; "
                "roll it back, and then try again or write outside a transaction"
            )
        others = [other for other in record.changed_tables if other != name]
        if not others or name in record.changed_tables:
            return
        first = self._manager.find_table(others[0])
        tables = {name: writers} | ({others[0]: first.writers} if first else {})
        for one, table in tables.items():
            if not depth_in(self._manager.warehouse, table.context.storage):
                raise UnsupportedError(
                    f'"{one}" lies outside the warehouse, so it cannot share a commit with other '
                    "tables; change it in a transaction of its own"
                )


def _request_id(record: TransactionRecord) -> str:
    return f"transaction/{record.nonce}"
