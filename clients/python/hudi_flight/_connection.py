"""Connections."""

import atexit
import importlib
import os
import re
import secrets
import threading
import warnings
from collections.abc import Callable, Mapping
from functools import cache
from typing import Self

import pyarrow as pa

from hudi_flight import _display
from hudi_flight._address import Address, Pem
from hudi_flight._arguments import Names, to_id, to_names
from hudi_flight._data import Data, to_rows
from hudi_flight._failures import error_of
from hudi_flight._forks import check_not_inherited, grpc_users, is_inherited
from hudi_flight._table import Table
from hudi_flight._transport import Transport
from hudi_flight.errors import (
    AlreadyExistsError,
    HudiFlightError,
    InvalidRequestError,
    UnsupportedError,
)
from hudi_flight.protocol import requests
from hudi_flight.protocol.flight_sql import takes_request_id
from hudi_flight.protocol.ipc import encode_schema
from hudi_flight.retries import RetryPolicy


def connect(
    target: str | os.PathLike[str] = "grpc://127.0.0.1:8815",
    *,
    token: str | None = None,
    tls_ca: Pem | None = None,
    tls_cert: Pem | None = None,
    tls_key: Pem | None = None,
    storage_options: Mapping[str, str] | None = None,
    maintenance: bool = True,
    timeout: float | None = None,
    retries: int = 6,
    progress: bool | None = None,
) -> "Connection":
    """Connect to a server's `grpc://` or `grpc+tls://` URL, or open a warehouse.

    A folder or a store's URI starts a server in this process, which closes with the connection;
    `storage_options` go to its file system, and `maintenance` runs its background services.
    `tls_ca` is the authority to trust in place of the system's, and `tls_cert` and `tls_key`
    identify the client: each is a PEM file or its contents.

    A call that fails for a passing reason is tried up to `retries` more times, where that is
    safe. `timeout` is the most seconds that a call may take, with its retries, or that a read may
    wait for its next rows. Long transfers show `progress`: by default in terminals and notebooks.
    """
    if retries < 0 or (timeout is not None and not 0 < timeout <= threading.TIMEOUT_MAX):
        raise InvalidRequestError("`retries` is 0 or more, and `timeout` is None or above 0")
    policy = RetryPolicy(retries, timeout)
    if isinstance(target, str) and is_server(target):
        if storage_options or not maintenance:
            raise InvalidRequestError(
                "`storage_options` and `maintenance` are for a warehouse; a server has its own"
            )
        address = Address(target, token, tls_ca, tls_cert, tls_key)
        return Connection(Transport(address, policy, progress))
    if (token, tls_ca, tls_cert, tls_key) != (None,) * 4:
        raise InvalidRequestError("a token and certificates are for a server, not a warehouse")
    address, stop = _start_embedded_server(os.fspath(target), storage_options or {}, maintenance)
    return Connection(Transport(address, policy, progress), stop)


class Connection:
    """Made by `connect`. Threads may share one."""

    def __init__(self, transport: Transport, stop_server: Callable[[], None] | None = None) -> None:
        self._transport = transport
        self._stop_server = stop_server
        if stop_server:
            unclosed.add(self.close)

    def __repr__(self) -> str:
        return f"Connection({self._transport.url!r})"

    def _repr_html_(self) -> str | None:
        try:
            return _display.html_table(
                repr(self), ["table"], ([name] for name in self.table_names())
            )
        except HudiFlightError:
            return None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancel the reads that are still open, and stop the embedded server if there is one."""
        if is_inherited():  # it is the parent's to close
            return
        self._transport.close()
        stop_server, self._stop_server = self._stop_server, None
        if stop_server:
            unclosed.discard(self.close)
            stop_server()

    def table_names(self) -> list[str]:
        """The name of every table, sorted."""
        return self._transport.table_names()

    def table(self, name: str) -> Table:
        """The table of that name, which must exist."""
        table = Table(self._transport, name)
        table.describe()
        return table

    def sql(self, text: str, *, request_id: str | None = None) -> pa.RecordBatchReader:
        """Run one statement. A query's rows arrive as they are read; a change gives a count.

        A write gets a request id unless it is given one, so it is retried and counts once.
        """
        info = self._transport.sql(
            text, to_id(request_id) if takes_request_id(text) else request_id
        )
        # In turn, since a query's rows may have an order.
        batches = (batch for one in info.endpoints for batch in self._transport.read(one.ticket))
        return pa.RecordBatchReader.from_batches(info.schema, batches)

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
        """Make a table: empty from a schema, or holding the data, with one row for each key.

        With `if_not_exists`, a table that is there already is returned as it is.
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

    def drop_table(self, name: str, *, purge: bool = False) -> None:
        """Move a table to the warehouse's trash or, with `purge`, delete its files."""
        request = requests.DropTableRequest(table=name, purge=purge)
        self._transport.act("drop_table", request, repeatable=False)

    def _create(
        self, name: str, data: Data | pa.Schema, settings: requests.TableSettings, request_id: str
    ) -> None:
        if isinstance(data, pa.Schema):
            create = requests.CreateTableRequest(
                table=name, schema=encode_schema(data), request_id=request_id, **vars(settings)
            )
            self._transport.act("create_table", create)
        else:
            operation: requests.Operation = "upsert" if settings.key else "append"
            put = requests.PutRequest(
                table=name, operation=operation, create=settings, request_id=request_id
            )
            # The caller gets a table, and so no result in which to see these.
            for warning in self._transport.write(put, to_rows(data)).get("warnings", ()):
                warnings.warn(warning, stacklevel=3)


# The client's one way to the server's package. It is loaded by name, and only for a warehouse,
# since the client is also installed alone.
_SERVER_MODULE = "hudi_flight_server.embedded"
_NEARLY_A_URL = re.compile(r"|(?:[\w.-]+|\[[\w:]+\]):\d+|(?:https?|grpc[+\w]*):.*", re.IGNORECASE)
_SECRETS = re.compile(r"(?<=://)[^/@]*:[^@]*@|\?.*")

unclosed: set[Callable[[], None]] = set()
"""How to close each connection that has a server, if the program ends first."""


def is_server(target: str) -> bool:
    """False for a warehouse. A mistyped URL must not quietly become a new, empty folder."""
    if re.match(r"grpc(\+\w+)?://", target):
        return True
    if _NEARLY_A_URL.fullmatch(target):
        raise InvalidRequestError(
            "the target is neither a URL like grpc://HOST:PORT, nor a folder or a store's URI"
        )
    return False


def _start_embedded_server(
    warehouse: str, storage_options: Mapping[str, str], maintenance: bool
) -> tuple[Address, Callable[[], None]]:
    """The new server's address, and a function that stops it."""
    check_not_inherited()
    try:
        module = importlib.import_module(_SERVER_MODULE)
    except ModuleNotFoundError as error:
        if error.name != _SERVER_MODULE.partition(".")[0]:
            raise
        raise UnsupportedError(
            "opening a folder or a store needs the server, and only the client is installed: "
            "install hudi-flight in its place, or connect to a server's grpc:// URL"
        ) from None
    token = secrets.token_urlsafe(32)  # other users of the machine can reach a loopback port
    try:
        server = module.serve(os.path.expanduser(warehouse), storage_options, maintenance, token)
    except module.StartError as error:
        raise error_of(error.code, str(error)) from None
    grpc_users.add(server)
    _close_at_exit()
    return Address(server.url, token, warehouse=_SECRETS.sub("", warehouse)), server.close


@cache
def _close_at_exit() -> None:
    """Thread pools stop before `atexit` runs, which would fail whatever the server is doing.

    Their own hook runs in reverse, so what is added to it after them comes before them.
    """
    owner = os.getpid()

    def close_all() -> None:
        if os.getpid() == owner:  # a forked worker has none of the server's threads to wait for
            for close in unclosed.copy():
                close()

    getattr(threading, "_register_atexit", atexit.register)(close_all)
