"""What a client's connection remembers between calls: its schema, transaction and temporary tables.

A client sends only its connection's id. The state lies in the warehouse, so the next call may go
to any server. A temporary table is an ordinary table, in a hidden schema of its connection:

    .connections/temp-KEY.json    the `ConnectionState`, or nothing once the connection has expired
    .connections/temp-KEY/x       the temporary table `x`, whose full name is `temp-KEY.x`

The key is made from the user's name and the id, so an id is of no use to another user.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from threading import Lock
from typing import Any, Literal
from weakref import WeakValueDictionary

from hudi_flight.protocol.connections import CONNECTION_COOKIE, TRANSACTION_HEADER
from hudi_flight_engine import Runtime
from hudi_flight_engine.errors import CorruptError, InvalidRequestError, NotFoundError
from hudi_flight_engine.spi import AccessDeniedError, log_failures
from hudi_flight_server.core.warehouse import (
    CONNECTIONS,
    DEFAULT_SCHEMA,
    Warehouse,
    folder_of,
    is_temporary,
    last_part,
    temporary_schema,
)

TEMPORARY_SCHEMA = "temp"
"""What SQL calls the hidden schema of a connection's temporary tables."""
AUTHORIZATION_SCHEME = "Connection"
"""Begins a value of the `authorization` header that holds a connection's id, and no token."""

_SCHEMA_HEADER = "schema"
_ID = re.compile(rf'(?:{CONNECTION_COOKIE}="?|^{AUTHORIZATION_SCHEME} )([0-9a-f]{{32}})')
_RENEWAL = timedelta(hours=1)
"""How often a connection that is in use says so, and servers look for those that are not."""
_TABLES_LAST = timedelta(days=1) + _RENEWAL
"""How long a connection with temporary tables may be idle."""
_STATE_LASTS = timedelta(days=30)
"""How long any other may be."""
_FIRST_ROUND_SECONDS = 60


class ConnectionExpiredError(InvalidRequestError):
    """A connection has lost its state, without which its statements would mean something else."""

    def __init__(self) -> None:
        super().__init__(
            "the connection was idle for too long, and has lost its current schema, temporary "
            "tables and transaction; connect again"
        )


@dataclass(frozen=True)
class Client:
    """What the headers of a request say about its connection."""

    connection_id: str | None = None
    transaction_id: str | None = None
    schema: str | None = None
    """The current schema until a USE chooses another."""
    driver: Literal["adbc", "jdbc"] | None = None

    @classmethod
    def from_headers(cls, headers: Mapping[str, Sequence[str]]) -> Client:
        def last(name: str) -> str:
            return values[-1] if (values := headers.get(name)) else ""

        carriers = *headers.get("authorization", ()), *headers.get("cookie", ())
        found = next(filter(None, map(_ID.search, carriers)), None)
        agent = last("user-agent")
        is_jdbc = agent.startswith(("JDBC", "grpc-java"))  # older releases do not name themselves
        return cls(
            found[1] if found else None,
            last(TRANSACTION_HEADER) or None,
            last(_SCHEMA_HEADER) or None,
            "adbc" if agent.startswith("ADBC Flight SQL Driver") else "jdbc" if is_jdbc else None,
        )


@dataclass(frozen=True)
class Scope:
    """What the short names in a statement mean."""

    schema: str = DEFAULT_SCHEMA
    temporary_tables: tuple[str, ...] = ()
    """Their full names."""

    def qualify(self, parts: Sequence[str]) -> Sequence[str]:
        """Give a name its schema: a temporary table comes first, and then the current schema."""
        *schema, name = ".".join(parts).split(".")
        if ".".join(schema).lower() in ("", TEMPORARY_SCHEMA):
            for table in self.temporary_tables:
                if last_part(table).lower() == name.lower():
                    return table.rpartition(".")[::2]
        return parts if schema or self.schema == DEFAULT_SCHEMA else [self.schema, name]


@dataclass(frozen=True)
class ConnectionState:
    """What is stored for a connection. One that has changed nothing has no file."""

    schema: str | None = None
    transaction_id: str | None = None
    autocommit: bool = True
    """False if the client's driver began the transaction, and so expects one to be open."""
    may_have_tables: bool = False
    used_at: float | None = None
    """In seconds since 1970. None if nothing is stored."""

    @property
    def was_asked_for(self) -> bool:
        """Whether it holds more than the transaction that a driver begins as it connects."""
        has_begun = self.autocommit and self.transaction_id is not None
        return has_begun or self.schema is not None or self.may_have_tables


class Connection:
    """A request's view of its connection. Storage is read only when the state is asked for."""

    def __init__(self, store: ConnectionStore, user: str | None, client: Client) -> None:
        self.client = client
        self.allows_temporary_tables = False
        """Only SQL sets it. A user is the admin of such a table, but must not export it."""
        self._store = store
        self._user = user
        self._state: ConnectionState | None = None
        self._scope: Scope | None = None

    @property
    def state(self) -> ConnectionState:
        if self._state is None:
            has_id = self.client.connection_id is not None
            self._state = self._store.load(self._key) if has_id else ConnectionState()
        return self._state

    @property
    def schema(self) -> str:
        """The current schema."""
        schema = self.state.schema or self.client.schema or DEFAULT_SCHEMA
        return DEFAULT_SCHEMA if schema.lower() == DEFAULT_SCHEMA else schema

    @property
    def scope(self) -> Scope:
        """The connection's scope, unless the request has set that of a handle in its place."""
        if self._scope is None:
            tables = self._store.tables(self._key) if self.state.may_have_tables else ()
            self._scope = Scope(self.schema, tables)
        return self._scope

    @scope.setter
    def scope(self, scope: Scope) -> None:
        self._scope = scope

    def require_id(self, feature: str) -> None:
        """Refuse to remember something for a client whose next call could not be recognised."""
        if self.client.connection_id is None:
            raise InvalidRequestError(
                f"{feature} would be forgotten, since this client has not sent the cookie "
                f"{CONNECTION_COOKIE} back; set adbc.flight.sql.rpc.with_cookie_middleware to "
                "true in ADBC, or give another client its cookie middleware"
            )

    def update(self, **changes: Any) -> None:
        """Store new values for some fields of the state. The client must have sent an id."""
        self._state = self._store.update(self._key, changes)

    def name_temporary_table(self, parts: Sequence[str]) -> list[str]:
        """Return the schema and the name for a temporary table that is about to be made."""
        self.require_id("a temporary table")
        *schema, name = ".".join(parts).split(".")
        if ".".join(schema).lower() not in ("", TEMPORARY_SCHEMA):
            raise InvalidRequestError(
                f'a temporary table is in the schema "{TEMPORARY_SCHEMA}"; leave the schema out'
            )
        if not self.state.may_have_tables:
            self.update(may_have_tables=True)
        return list(Scope(self._key, self.scope.temporary_tables).qualify([name]))

    def close(self) -> None:
        """Drop the temporary tables, and forget the state."""
        with suppress(ConnectionExpiredError, CorruptError):
            if self.state.used_at is None:
                return
        self._store.remove(self._key)

    @property
    def _key(self) -> str:
        return temporary_schema(self._user, str(self.client.connection_id))


class ConnectionStore:
    """The state of all connections to a warehouse. A `key` is a connection's hidden schema."""

    def __init__(
        self, warehouse: Warehouse, runtime: Runtime, drop_table: Callable[[str], object]
    ) -> None:
        self._warehouse = warehouse
        self._runtime = runtime
        self._drop_table = drop_table
        self._storage = warehouse.storage("")
        self._unstored: dict[str, ConnectionState] = {}
        """The state of drivers that only read, in a warehouse that this server cannot write."""
        self._locks: WeakValueDictionary[str, Lock] = WeakValueDictionary()
        self._locks_lock = Lock()
        if runtime.maintenance:
            runtime.scheduler.schedule(self._job, _FIRST_ROUND_SECONDS)

    def load(self, key: str) -> ConnectionState:
        """Return a connection's state, and note that it is in use."""
        state = self._read(key)
        idle_time = self._idle_time(state)
        if idle_time > _TABLES_LAST and self.tables(key):  # a server may be about to drop them
            self._expire(key)
        return self.update(key, {}) if idle_time > _RENEWAL else state

    def update(self, key: str, changes: Mapping[str, Any]) -> ConnectionState:
        with self._locks_lock:
            lock = self._locks.setdefault(key, Lock())
        with lock:
            state = self._read(key)
            is_stored = state.used_at is not None and key not in self._unstored
            state = replace(state, **changes, used_at=self._runtime.clock().timestamp())
            try:
                self._storage.replace(_state_file(key), json.dumps(asdict(state)).encode())
                self._unstored.pop(key, None)
            except AccessDeniedError:
                if is_stored or state.was_asked_for:
                    raise
                self._unstored[key] = state
        return state

    def tables(self, key: str) -> tuple[str, ...]:
        """Return the full names of a connection's temporary tables."""
        return tuple(sorted(self._warehouse.names(key)))

    def remove(self, key: str) -> None:
        if self._unstored.pop(key, None) is None:
            self._drop_tables(key)
            self._storage.delete([_state_file(key)])

    def expire_idle(self) -> None:
        """Clear away what connections left that were never closed."""
        for key, state in self._unstored.copy().items():
            if self._idle_time(state) > _STATE_LASTS:
                self._unstored.pop(key, None)
        listing = self._storage.listing(CONNECTIONS)
        live = (name.removesuffix(".json") for name, size in listing.files.items() if size)
        for key in filter(is_temporary, {*listing.folders, *live}):
            if self._runtime.scheduler.is_closed:
                return
            with log_failures("expiring a connection"):
                self._expire_if_idle(key)

    def _expire_if_idle(self, key: str) -> None:
        used_at = self._storage.modified(_state_file(key))
        if used_at is None:  # the state is written before any table, and removed after
            self._drop_tables(key)
            return
        idle_time = self._runtime.clock() - used_at
        # The extra time keeps clear of a connection that comes back at the last moment.
        if idle_time > _STATE_LASTS or (idle_time > _TABLES_LAST + _RENEWAL and self.tables(key)):
            self._expire(key)

    def _expire(self, key: str) -> None:
        """Empty the state's file. With no file, the client would go on as if it had no state."""
        self._storage.replace(_state_file(key), b"")
        self._drop_tables(key)

    def _job(self) -> None:
        self._runtime.scheduler.schedule(self._job, _RENEWAL.total_seconds())
        with log_failures("expiring connections"):
            self.expire_idle()

    def _read(self, key: str) -> ConnectionState:
        try:
            if not (stored := self._storage.read(_state_file(key))):
                raise ConnectionExpiredError
            return ConnectionState(**json.loads(stored))
        except FileNotFoundError:
            return self._unstored.get(key, ConnectionState())
        except (TypeError, ValueError):
            raise CorruptError("the state of this connection is damaged; connect again") from None

    def _idle_time(self, state: ConnectionState) -> timedelta:
        now = self._runtime.clock().timestamp()
        return timedelta(seconds=now - (state.used_at or now))

    def _drop_tables(self, key: str) -> None:
        for name in self.tables(key):
            with suppress(NotFoundError):
                self._drop_table(name)
        self._storage.delete_folder(folder_of(key))  # with what an interrupted create left


def _state_file(key: str) -> str:
    return f"{folder_of(key)}.json"
