"""What the client knows of its connection: the id that servers know it by, and its transactions."""

import re
import uuid
from contextvars import ContextVar

from hudi_flight.protocol.connections import CONNECTION_COOKIE

_MAY_LEAVE_STATE = re.compile(r"\b(?:use|temp|temporary)\b", re.IGNORECASE)


class ConnectionState:
    """The state that all threads of one connection share.

    A `with` block's transaction takes in only the calls of its own thread or task, or it would
    roll back the writes of others. One that SQL's BEGIN opened is the whole connection's.
    """

    def __init__(self) -> None:
        self.cookie: dict[str, str] = {}
        """The header with the connection's id. It is empty until the id is needed."""
        self.open_transactions: set[str] = set()
        self.begun_by_block: ContextVar[str | None] = ContextVar("transaction", default=None)
        self.begun_by_sql: str | None = None

    @property
    def transaction_id(self) -> str | None:
        """The transaction that a call from this thread or task takes part in."""
        candidates = self.begun_by_block.get(), self.begun_by_sql
        return next((id for id in candidates if id in self.open_transactions), None)

    def note_statement(self, text: str) -> None:
        """Take an id if the server may have to remember something of this statement.

        Not sooner, since the server reads storage for each statement that comes with one.
        """
        if not self.cookie and _MAY_LEAVE_STATE.search(text):
            self.cookie.setdefault("cookie", f"{CONNECTION_COOKIE}={uuid.uuid4().hex}")
