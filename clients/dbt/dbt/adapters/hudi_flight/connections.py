"""A profile's settings, and the connections that dbt opens with them.

dbt begins a transaction for every model. One statement is atomic by itself, and a transaction would
write its rows twice, so the server's transaction begins only when a macro asks for it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from dbt.adapters.contracts.connection import (
    AdapterResponse,
    Connection,
    ConnectionState,
    Credentials,
)
from dbt.adapters.exceptions import FailedToConnectError
from dbt.adapters.hudi_flight.cursor import Cursor, Handle
from dbt.adapters.sql import SQLConnectionManager
from dbt_common.exceptions import DbtDatabaseError

import hudi_flight


@dataclass
class HudiFlightCredentials(Credentials):
    """The keys of a profile. Those after `url` are the arguments of `hudi_flight.connect`."""

    database: str = "hudi"
    schema: str = "default"
    url: str = field(kw_only=True)
    token: str | None = field(default=None, repr=False)
    tls_ca: str | None = None
    tls_cert: str | None = None
    tls_key: str | None = field(default=None, repr=False)
    timeout: float | None = None
    retries: int = 6

    @property
    def type(self) -> str:
        return "hudi_flight"

    @property
    def unique_field(self) -> str:
        return self.url

    def _connection_keys(self) -> tuple[str, ...]:
        """The keys that `dbt debug` prints and macros see, so no secret."""
        return ("url", "database", "schema", "timeout", "retries")


class HudiFlightConnectionManager(SQLConnectionManager):
    """Keeps a connection for each of dbt's threads."""

    TYPE = "hudi_flight"

    @classmethod
    def open(cls, connection: Connection) -> Connection:
        if connection.state == ConnectionState.OPEN:
            return connection
        profile: HudiFlightCredentials = connection.credentials
        # The client would take anything else for a warehouse, and start a server for each model.
        if not profile.url.startswith(("grpc://", "grpc+")):
            raise FailedToConnectError("`url` must be grpc://HOST:PORT or grpc+tls://HOST:PORT")
        try:
            db = hudi_flight.connect(
                profile.url,
                token=profile.token or None,
                tls_ca=profile.tls_ca,
                tls_cert=profile.tls_cert,
                tls_key=profile.tls_key,
                timeout=profile.timeout,
                retries=profile.retries,
                progress=False,
            )
        except hudi_flight.HudiFlightError as error:
            raise FailedToConnectError(str(error)) from error
        connection.handle, connection.state = Handle(db), ConnectionState.OPEN
        return connection

    def cancel(self, connection: Connection) -> None:
        connection.handle.close()

    @contextmanager
    def exception_handler(self, sql: str) -> Iterator[None]:
        try:
            yield
        except hudi_flight.HudiFlightError as error:
            raise DbtDatabaseError(str(error)) from error

    @classmethod
    def get_response(cls, cursor: Cursor) -> AdapterResponse:
        count = cursor.rows_changed
        return AdapterResponse(f"OK {count}" if count else "OK", code="OK", rows_affected=count)

    def add_begin_query(self) -> None:
        """Send nothing. `begin_on_server` does."""

    def begin_on_server(self) -> None:
        """Make the model's writes from here to its commit all or nothing."""
        if not self.get_thread_connection().handle.db.in_transaction:
            self.add_query("BEGIN")

    def execute_after_commit(self, sql: str) -> None:
        connection = self.get_thread_connection()
        if connection.transaction_open:
            connection.handle.after_commit.append(sql)
        else:
            self.execute(sql)

    def add_commit_query(self) -> None:
        handle: Handle = self.get_thread_connection().handle
        if handle.db.in_transaction:
            self.add_query("COMMIT")
        while handle.after_commit:
            self.execute(handle.after_commit.pop(0))
