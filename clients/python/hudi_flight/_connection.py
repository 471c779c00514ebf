"""`connect`, and the `Connection` that it returns: to a server, or to an embedded one."""

from __future__ import annotations

import os
import re
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Self

import pyarrow as pa

from hudi_flight._arguments import Names, to_id, to_names
from hudi_flight._data import Data, convert_data
from hudi_flight._display import html_table
from hudi_flight._results import ResultList, TableSummary, TrashEntry
from hudi_flight._sql import (
    Parameters,
    SqlResult,
    convert_parameters,
    fetch_result,
    no_rows_changed,
)
from hudi_flight._table import Table
from hudi_flight._transport import Pem, ServerAddress, Transport, WarehouseAddress
from hudi_flight.errors import (
    AlreadyExistsError,
    HudiFlightError,
    InvalidRequestError,
)
from hudi_flight.protocol import requests
from hudi_flight.protocol.connections import (
    NO_TRANSACTION,
    TransactionVerb,
    parse_transaction_statement,
)
from hudi_flight.protocol.ipc import encode_schema
from hudi_flight.protocol.requests import needs_request_id
from hudi_flight.retries import RetryPolicy

_SERVER_URL = re.compile(r"grpc(\+\w+)?://")
_MISTYPED_URL = re.compile(r"|(?:[\w.-]+|\[[\w:]+\]):\d+|(?:https?|grpc[+\w]*):.*", re.IGNORECASE)


def connect(
    target: str | os.PathLike[str] = "grpc://127.0.0.1:8815",
    *,
    token: str | None = None,
    tls_ca: Pem | None = None,
    tls_cert: Pem | None = None,
    tls_key: Pem | None = None,
    storage_options: Mapping[str, str] | None = None,
    maintenance: bool = True,
    memory_limit: int | str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
    timeout: float | None = None,
    retries: int = 6,
    progress: bool | None = None,
) -> Connection:
    """Connect to a server, or open a warehouse with no server of its own.

    Args:
        target: A server's `grpc://HOST:PORT` or `grpc+tls://HOST:PORT`. A folder or an object
            store's URI starts a server inside this process, which stops with the connection.
        token: The login, which is sent with every call.
        tls_ca: The certificate authority to trust in place of the system's.
        tls_cert: The client's own certificate, for a server that asks for one.
        tls_key: Its private key. Each of the three is a PEM file, or the contents of one.
        storage_options: For a warehouse, the options of its file system.
        maintenance: For a warehouse, whether compaction and cleaning run in the background.
        memory_limit: For a warehouse, the budget for caches and calls, in bytes or like "2GiB".
        cache_dir: For a warehouse in an object store, where its files are cached, or "off".
        cache_size: The most that this folder may hold, in bytes or like "10GiB".
        timeout: The most seconds that a call may take with its retries, or that a read may wait
            for its next rows.
        retries: How many more times to try a call after a temporary failure, where that is safe.
        progress: Whether long transfers show a bar. By default, in terminals and notebooks.
    """
    if retries < 0 or (timeout is not None and not 0 < timeout <= threading.TIMEOUT_MAX):
        raise InvalidRequestError("`retries` is 0 or more, and `timeout` is None or above 0")
    policy = RetryPolicy(retries, timeout)
    given = {"memory_limit": memory_limit, "cache_dir": cache_dir, "cache_size": cache_size}
    given = {name: value for name, value in given.items() if value is not None}
    if isinstance(target, str) and _SERVER_URL.match(target):
        if storage_options or not maintenance or given:
            raise InvalidRequestError(
                "`storage_options`, `maintenance`, `memory_limit`, `cache_dir` and `cache_size` "
                "are for a warehouse; a server has its own"
            )
        address = ServerAddress(target, token, tls_ca, tls_cert, tls_key)
        return Connection(Transport(address.open_channel(), policy, progress, address))
    if isinstance(target, str) and _MISTYPED_URL.fullmatch(target):  # or it would become a folder
        raise InvalidRequestError(
            "the target is neither a URL like grpc://HOST:PORT, nor a folder or a store's URI"
        )
    if (token, tls_ca, tls_cert, tls_key) != (None,) * 4:
        raise InvalidRequestError("a token and certificates are for a server, not a warehouse")
    settings = {"storage_options": dict(storage_options or {}), "maintenance": maintenance, **given}
    warehouse = WarehouseAddress(os.fspath(target), settings)
    return Connection(
        Transport(warehouse.open_channel(), policy, progress, warehouse.for_readers())
    )


class Connection:
    """A connection to a server, through which tables are created, opened and dropped.

    `connect` makes one. Threads may share it, but a forked process cannot use it. Close it when
    you are done, or use it in a `with` block.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def __repr__(self) -> str:
        return f"Connection({self._transport.url!r})"

    def _repr_html_(self) -> str | None:
        try:
            return html_table(repr(self), ["table"], ([name] for name in self.table_names()))
        except HudiFlightError:
            return None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Roll back an open transaction, drop temporary tables, cancel reads, and disconnect."""
        self._transport.close()

    @contextmanager
    def transaction(self) -> Iterator[Connection]:
        """Run a `with` block as one transaction, which commits at its end or rolls back on errors.

        The statements, reads and writes that this thread or task makes through the connection
        take part. Another thread does only if it uses the connection that the block is given.
        The commit raises `ConflictError` if it would lose an update; then run the block again.
        """
        transport = self._transport
        id = transport.begin_transaction()
        token = transport.state.begun_by_block.set(id)
        try:
            yield Connection(transport.for_transaction(id))
            transport.end_transaction(id, commit=True)
        except BaseException:
            transport.abandon_transaction(id)
            raise
        finally:
            with suppress(ValueError):  # a generator may end its block in another context
                transport.state.begun_by_block.reset(token)

    @property
    def in_transaction(self) -> bool:
        """Whether a call from this thread would take part in a transaction."""
        return self._transport.is_in_transaction

    def table_names(self) -> list[str]:
        """Return the name of every table, sorted."""
        return self._transport.list_tables()

    def tables(self) -> list[TableSummary]:
        """Return every table's rows, sizes and usable times. `table_names` costs much less."""
        reply = self._transport.run_action("tables", requests.ListTablesRequest())
        return ResultList(map(TableSummary._from_json, reply["tables"]))

    def table(self, name: str) -> Table:
        """Return the table of that name. Raises `NotFoundError` if there is none."""
        table = Table(self._transport, name)
        table.describe()
        return table

    def sql(
        self, text: str, parameters: Parameters | None = None, *, request_id: str | None = None
    ) -> SqlResult:
        """Run one SQL statement, and return a reader of its result.

        `parameters` is a list or tuple of values for `?`, or a dict for `$name`. A write also takes
        many rows of them, and makes one commit: a list of tuples, a list of dicts, or a data frame.

        A query's rows arrive as you read them. A statement that changes a table has finished when
        this returns, and its result is the `count` of rows that it changed. Such a write gets a
        new `request_id` unless you give one, so it takes effect once even if it is retried.
        """
        if verb := parse_transaction_statement(text):
            return self._run_transaction_statement(verb)
        if needs_request_id(text):
            request_id = to_id(request_id)
        endpoints = self._transport.run_sql(text, request_id, convert_parameters(parameters))
        return fetch_result(self._transport, endpoints)

    def create_table(
        self,
        name: str,
        data: Data | pa.Schema,
        *,
        key: Names = (),
        partition_by: Names = (),
        ordering: Names = (),
        type: requests.TableType = "mor",
        global_keys: bool = False,
        table_version: int = 9,
        properties: Mapping[str, str] | None = None,
        if_not_exists: bool = False,
        request_id: str | None = None,
    ) -> Table:
        """Create a table, and return it.

        Args:
            name: Such as `trips` or `sales.trips`.
            data: A `pyarrow.Schema` for an empty table, or its first rows. Of rows that share a
                key, one is kept.
            key: The column or columns that identify a row. Upserts need a key.
            partition_by: The columns whose values divide the table into folders.
            ordering: The columns whose larger value wins between two versions of a row.
            type: `mor` (merge-on-read) writes faster; `cow` (copy-on-write) reads faster.
            global_keys: Whether a key is unique in the whole table, and not only in a partition.
            table_version: Hudi's format version: 6, 8 or 9.
            properties: Further `hoodie.*` table properties.
            if_not_exists: Return a table that already exists as it is, and do not write the data.
            request_id: Makes it safe to repeat this call.
        """
        settings = requests.TableSettings(
            type=type,
            key=to_names(key),
            partition_by=to_names(partition_by),
            ordering=to_names(ordering),
            global_keys=global_keys,
            table_version=table_version,
            properties=dict(properties or {}),
            if_not_exists=False,
        )
        try:
            self._create(name, data, settings, to_id(request_id))
        except AlreadyExistsError:
            if not if_not_exists:
                raise
        return Table(self._transport, name)

    def drop_table(self, name: str, *, purge: bool = False) -> TrashEntry | None:
        """Move a table to the warehouse's trash or, with `purge`, delete its files for good.

        Returns its entry in the trash, or None if it was purged, or was mounted and so stays.
        """
        request = requests.DropTableRequest(table=name, purge=purge)
        entry = self._transport.run_action("drop_table", request, repeatable=False).get("trash")
        return TrashEntry._from_json(entry) if entry else None

    def rename_table(self, name: str, to: str, *, request_id: str | None = None) -> Table:
        """Give a table another name, and return it. Its history and checkpoints stay valid."""
        request = requests.RenameTableRequest(table=name, to=to, request_id=to_id(request_id))
        return Table(self._transport, self._transport.run_action("rename_table", request)["table"])

    def list_trash(self, name: str | None = None) -> list[TrashEntry]:
        """Return the dropped tables, or those that had this name, newest first."""
        reply = self._transport.run_action("list_trash", requests.ListTrashRequest(table=name))
        return ResultList(map(TrashEntry._from_json, reply["entries"]))

    def restore_from_trash(
        self,
        name: str | None = None,
        *,
        id: str | None = None,
        to: str | None = None,
        request_id: str | None = None,
    ) -> Table:
        """Bring a dropped table back with its history, and return it.

        Args:
            name: The name that it had. Of several, the one that was dropped last comes back.
            id: That of its `TrashEntry`, to pick another.
            to: A new name for it, as when the old one is taken.
            request_id: Makes it safe to repeat this call.
        """
        request = requests.RestoreFromTrashRequest(
            table=name, id=id, to=to, request_id=to_id(request_id)
        )
        reply = self._transport.run_action("restore_from_trash", request)
        return Table(self._transport, reply["table"])

    def empty_trash(self, name: str | None = None, *, id: str | None = None) -> list[TrashEntry]:
        """Delete dropped tables for good, and return their entries.

        It deletes the one with this `id`, or those that had this name, or else all of them.
        """
        request = requests.EmptyTrashRequest(table=name, id=id, all=name is None and id is None)
        reply = self._transport.run_action("empty_trash", request, repeatable=False)
        return ResultList(map(TrashEntry._from_json, reply["entries"]))

    def _run_transaction_statement(self, verb: TransactionVerb) -> SqlResult:
        """Run it by actions, which can be retried, and which tell the id for other calls."""
        transport = self._transport
        if verb == "BEGIN":
            transport.state.begun_by_sql = transport.begin_transaction()
        elif (id := transport.transaction_id) is None:
            return no_rows_changed(NO_TRANSACTION)
        elif id == transport.state.begun_by_sql:
            transport.end_transaction(id, commit=verb == "COMMIT")
        else:
            raise InvalidRequestError(
                f"{verb} cannot end the transaction of a `with` block; leave the block to commit, "
                "or raise an error to roll back"
            )
        return no_rows_changed()

    def _create(
        self, name: str, data: Data | pa.Schema, settings: requests.TableSettings, request_id: str
    ) -> None:
        if isinstance(data, pa.Schema):
            create = requests.CreateTableRequest(
                table=name, schema=encode_schema(data), request_id=request_id, **vars(settings)
            )
            self._transport.run_action("create_table", create)
            return
        operation: requests.Operation = "upsert" if settings.key else "append"
        put = requests.PutRequest(
            table=name, operation=operation, create=settings, request_id=request_id
        )
        # The caller gets a table, and no result in which to see the warnings.
        for warning in self._transport.write(put, convert_data(data)).get("warnings", ()):
            warnings.warn(warning, stacklevel=3)
