"""Staged transactions: parts that come through any server, and land as one commit.

A part is stored in the table's folder, so the processes that stage and the one that commits share
nothing else. Unlike a `Transaction`, a staged one reads nothing, and so has no snapshot: its commit
is an ordinary write of all its rows. Its request id makes that commit safe to repeat.
"""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial

import pyarrow as pa

from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.commit.idempotency import EarlierRequest, WriteResult
from hudi_flight_engine.errors import (
    AlreadyExistsError,
    InvalidRequestError,
    NotFoundError,
    SchemaMismatchError,
)
from hudi_flight_engine.runtime.spool import Spool, read_in_steps
from hudi_flight_engine.runtime.threads import log_failures
from hudi_flight_engine.schema.coercion import cast_losslessly, coerce_rows
from hudi_flight_engine.schema.columns import IS_DELETED
from hudi_flight_engine.schema.table_schema import TableSchema
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.write.coordinator import WriteCoordinator
from hudi_flight_engine.write.precombine import check_in_steps
from hudi_flight_engine.write.request import Author, CommitOptions, NoRows, WriteRequest, WriteRows
from hudi_flight_engine.write.staged_files import StagedFiles, not_open_error

_LIFETIME = "hoodie.flight.transaction.lifetime.seconds"
_DEFAULT_LIFETIME_SECONDS = 24 * 60 * 60


class StagedTransactions:
    """Begins, stages, commits and aborts the staged transactions of one table."""

    def __init__(self, context: TableContext, coordinator: WriteCoordinator) -> None:
        self._context = context
        self._coordinator = coordinator
        self._files = StagedFiles(context.storage)

    def begin(self, transaction: str | None) -> str:
        """Open a transaction, unless it is open already, and return its id."""
        transaction = self._context.runtime.new_uuid() if transaction is None else transaction
        config, now = self._context.current().config, self._context.runtime.clock()
        config.check_writable()
        self._context.storage.check_safe_to_write()
        if self._find_commit_request(transaction):
            raise AlreadyExistsError(f'the transaction "{transaction}" was already committed')
        if not self._files.is_open(transaction, now):
            self._files.remove(transaction)  # what an expired one of this name left
            lifetime = config.number(_LIFETIME, _DEFAULT_LIFETIME_SECONDS)
            self._files.open(transaction, now + timedelta(seconds=lifetime))
        return transaction

    def stage(self, transaction: str, rows: WriteRows) -> str:
        """Check rows against the table's schema, store them as a part, and return its id."""
        self._check_open(transaction)
        part, memory = self._context.runtime.new_uuid(), self._context.runtime.memory
        schema = rows.reconcile(Snapshot(self._context.current())).schema
        with memory.reserve_once(2 * min(memory.step_bytes, rows.data.nbytes)):
            checked = check_in_steps(
                rows.data, memory.step_bytes, partial(_cast_part, rows, schema)
            )
            with suppress(FileNotFoundError):  # its folder is gone
                self._files.write_part(transaction, part, rows, (table for _, table in checked))
                if self._files.is_open(transaction, self._context.runtime.clock()):
                    return part
        # No rows stay behind an abort or a drop that came meanwhile.
        self._files.remove_part(transaction, part)
        raise not_open_error(transaction)

    def commit(
        self, transaction: str, parts: Sequence[str], options: CommitOptions, author: Author
    ) -> WriteResult:
        """Write these parts as one commit. A repeat returns the first result."""
        if len(set(parts)) < len(parts):
            raise InvalidRequestError("parts names a part twice")
        options = {**options, "request_id": _request_id(transaction)}
        request = WriteRequest.create(NoRows(), author, options, "commit", parts)
        try:
            self._check_open(transaction)
            with ExitStack() as spools:
                change = self._join_parts(transaction, parts, spools) if parts else NoRows()
                request = replace(request, change=change, staged_transaction=transaction)
                result = self._coordinator.write(request)
        except NotFoundError:
            with self._context.lock.held():  # which settles a commit whose outcome was unknown
                snapshot = Snapshot(self._context.current())
                if earlier := self._coordinator.find_earlier_result(request, snapshot):
                    return earlier
            raise
        with log_failures("removing committed parts"):
            self._files.remove(transaction)
        return result

    def abort(self, transaction: str) -> None:
        """Close a transaction that was not committed, and remove its parts."""
        # Under the lock, so that a commit is either seen here or sees this.
        with self._context.lock.held(verify_on_exit=True):
            if self._find_commit_request(transaction):
                raise AlreadyExistsError(f'the transaction "{transaction}" was already committed')
            self._files.close(transaction)
        self._files.remove(transaction)

    def _join_parts(self, transaction: str, parts: Sequence[str], spools: ExitStack) -> WriteRows:
        memory = self._context.runtime.memory

        def new_spool(schema: pa.Schema) -> Spool:
            return spools.enter_context(Spool(schema, memory))

        staged = [self._files.read_part(transaction, part, new_spool) for part in parts]
        joined = new_spool(_unify_part_schemas(staged, Snapshot(self._context.current())))
        nothing = joined.schema.empty_table()
        for rows in staged:
            for table in read_in_steps(rows.data, memory.step_bytes):
                joined.add(pa.concat_tables([nothing, table], promote_options="permissive"))
        return replace(staged[0], data=joined)

    def _check_open(self, transaction: str) -> None:
        self._files.check_open(transaction, self._context.runtime.clock())

    def _find_commit_request(self, transaction: str) -> EarlierRequest | None:
        return self._coordinator.requests.find(_request_id(transaction), self._context.current())


def _request_id(transaction: str) -> str:
    return f"transaction/{transaction}"


def _cast_part(rows: WriteRows, schema: TableSchema, data: pa.Table) -> pa.Table:
    """Cast rows to the table's types, so that all parts agree and a misfit is refused early."""
    known, columns = schema.row.by_name, {name: data[name] for name in data.column_names}
    # Casting a struct would fill in the fields that a partial upsert leaves out.
    kept = {name for name in columns if rows.partial and pa.types.is_struct(columns[name].type)}
    names = [name for name in columns if name in known and name not in kept]
    cast = coerce_rows(data, schema, names, stored=names if rows.operation == "delete" else ())
    for name, values in columns.items():
        if name in known and name not in kept:
            columns[name] = cast[name]
        elif name == IS_DELETED:
            columns[name] = cast_losslessly(values, pa.bool_(), name)
        elif name not in kept:
            columns[name] = pa.chunked_array([pa.nulls(len(data))])  # only its name matters
    return pa.table(columns, metadata=data.schema.metadata) if columns else data


def _unify_part_schemas(parts: list[WriteRows], snapshot: Snapshot) -> pa.Schema:
    """Return the schema that holds the rows of all parts, or raise if they cannot be one write."""
    first = parts[0]
    for part in parts:
        if replace(part, data=first.data) != first:
            raise InvalidRequestError(
                "the parts of a commit need one operation, with one set of options"
            )
        if first.partial and set(part.data.schema) != set(first.data.schema):
            raise InvalidRequestError("the parts of a partial upsert need the same columns")
    for name in snapshot.config.partition_by if first.operation == "upsert" else ():
        # Rows with no partition keep the stored one, but joining would give them a null.
        lacking = [part for part in parts if name not in part.data.schema.names]
        if len(lacking) < len(parts) and any(part.data.num_rows for part in lacking):
            raise SchemaMismatchError(f'only some parts have the partition column "{name}"')
    for name in snapshot.schema.defaults:  # joining would put nulls in the place of the default
        if len({name in part.data.schema.names for part in parts if part.data.num_rows}) > 1:
            raise SchemaMismatchError(
                f'only some parts have the column "{name}", which has a default'
            )
    try:
        return pa.unify_schemas([part.data.schema for part in parts], promote_options="permissive")
    except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
        raise SchemaMismatchError(f"the parts do not agree on a column's type: {error}") from error
