"""The `Table` through which a transaction reads and writes, so that callers need not know of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import chain, takewhile
from typing import Any, NoReturn, Protocol

import pyarrow as pa

from hudi_flight_engine.commit.idempotency import WriteResult
from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.read.description import Description, describe_columns
from hudi_flight_engine.read.lookup import open_read
from hudi_flight_engine.read.plan import WINDOW_QUERIES, ScanRequest, ScanSplit
from hudi_flight_engine.read.scan import Scan
from hudi_flight_engine.runtime.spool import Spool
from hudi_flight_engine.table import Table, TableWriters
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.transactions.workspace import Workspace, is_private
from hudi_flight_engine.write.definition import Alteration
from hudi_flight_engine.write.request import WriteRequest
from hudi_flight_engine.write.transaction import Transaction


class WorkspaceOwner(Protocol):
    """What a handle needs of its transaction. `WarehouseTransaction` explains the methods."""

    def find_workspace(self, name: str, writers: TableWriters) -> Workspace | None: ...

    def open_workspace(self, name: str, writers: TableWriters) -> Workspace: ...

    def write(
        self, name: str, writers: TableWriters, request: WriteRequest, read: Workspace | None = None
    ) -> WriteResult: ...

    def redefining(self, *names: str) -> AbstractContextManager[None]: ...

    def abort(self, reason: str) -> NoReturn: ...


def _refused(work: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise InvalidRequestError(
            f"{work} cannot be rolled back, so it cannot be part of a transaction; end that first"
        )

    return refuse


class TableInTransaction(Table):
    """A table as one transaction sees it: a snapshot, with the transaction's own writes.

    Reads of history see only what is committed. Services change no rows, and so run at once.
    """

    def __init__(self, table: Table, name: str, owner: WorkspaceOwner) -> None:
        vars(self).update(vars(table))
        self._name = name
        self._owner = owner

    restore = _refused("a restore")
    erase = _refused("an erasure")
    write_batches = _refused("a stream")
    commit = _refused("the commit of staged parts")

    def give_first_types(self, types: Mapping[str, pa.DataType]) -> None:
        """Type columns at once. That takes a new snapshot, which must have the same rows."""
        before = self._snapshot()
        super().give_first_types(types)
        after = self._snapshot()
        history, last = after.state.history, before.last_commit
        commits = takewhile(lambda one: one != last, history.newest_first())
        late = filter(None, map(history.find_commit, before.pinned().excluded))
        writes = {one for one in chain(commits, late) if not history.commit(one).is_service}
        if len(writes) > 1:
            self._owner.abort(
                f'a column of "{self._name}" got its type, after another writer had changed the '
                "table since the transaction first read it"
            )

    def replace(self, *arguments: Any, **options: Any) -> WriteResult:
        with self._owner.redefining(self._name):
            return super().replace(*arguments, **options)

    def describe(self) -> Description:
        description = super().describe()
        workspace = self._owner.find_workspace(self._name, self.writers)
        if workspace is None:
            return description
        schema = workspace.snapshot.schema
        attributes = describe_columns(schema)
        return replace(description, schema=schema.arrow, column_attributes=attributes)

    def append_spool(self, schema: pa.Schema, **options: Any) -> Spool:
        """Return a plain spool, since rows that are prepared for the table suit no workspace."""
        return Spool(schema, self._context.runtime.memory)

    upsert_spool = append_spool

    def _snapshot(self) -> Snapshot:
        return self._owner.open_workspace(self._name, self.writers).snapshot

    def _open_scan(self, request: ScanRequest) -> Scan:
        split, context = request.split, self._context
        is_history = request.as_of is not None or request.query in WINDOW_QUERIES
        reads_committed = not is_private(split) if split else is_history
        if reads_committed:
            return super()._open_scan(request)

        workspace = self._owner.open_workspace(self._name, self.writers)
        if request.query in WINDOW_QUERIES:
            return super()._open_scan(replace(request, split=workspace.record.snapshot.split))
        if request.query == "read_optimized":
            snapshot, split = workspace.base, None
        else:
            snapshot = (workspace.until(split.last_commit) if split else workspace).snapshot
        # A private time as the checkpoint would make an incremental read skip every commit.
        checkpoint, now = workspace.record.snapshot.split.checkpoint, context.runtime.clock()
        request = replace(request, split=split or ScanSplit.whole(snapshot, now, checkpoint))
        return open_read(snapshot.state, request, context.runtime, context.current)

    def _alter(self, change: Alteration) -> tuple[str, ...]:
        with self._owner.redefining(self._name):
            return super()._alter(change)

    def _submit(self, request: WriteRequest) -> WriteResult:
        return self._owner.write(self._name, self.writers, request)

    def _begin(self, request: WriteRequest, exclusive: bool, needed_bytes: int) -> Transaction:
        return _Statement(self, self._owner.open_workspace(self._name, self.writers), request)


class _Statement(Transaction):
    """A change that is worked out from a workspace, and that `commit` writes to the workspace."""

    def __init__(
        self, table: TableInTransaction, workspace: Workspace, request: WriteRequest
    ) -> None:
        self._table, self._workspace, self._request = table, workspace, request
        self._is_open = True
        self.snapshot = workspace.snapshot

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close()

    def earlier_result(self) -> WriteResult | None:
        return self._workspace.find_earlier_result(self._request)

    def scan(self) -> Scan:
        return self._table.scan(meta_fields=True)

    def commit(self) -> WriteResult:
        self._check_open()
        self.close()
        table = self._table
        return table._owner.write(table._name, table.writers, self._request, self._workspace)

    def close(self) -> None:
        self._is_open = False
