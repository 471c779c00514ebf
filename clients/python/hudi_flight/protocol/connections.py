"""How a call names its connection and its transaction, and the SQL that begins and ends one."""

import re
from dataclasses import dataclass
from typing import Literal

from hudi_flight.errors import UnsupportedError
from hudi_flight.protocol.codec import JsonMessage

CONNECTION_COOKIE = "hudi_flight_connection"
"""The cookie with a connection's id, which is 32 hexadecimal digits."""
TRANSACTION_HEADER = "hudi-transaction"
"""The header that makes a call part of a transaction."""
KEEPALIVE_HEADER = "hudi-keepalive"
"""The header of a ListActions call that only asks whether the connection still works."""
NO_TRANSACTION = "no transaction was open, so every statement had been committed by itself"
"""The warning for a COMMIT or ROLLBACK that has nothing to end."""

TransactionVerb = Literal["BEGIN", "COMMIT", "ROLLBACK"]

_VERBS: dict[str, TransactionVerb] = {
    "begin": "BEGIN",
    "start": "BEGIN",
    "commit": "COMMIT",
    "end": "COMMIT",
    "rollback": "ROLLBACK",
    "abort": "ROLLBACK",
}
_COMMENT = r"--[^\n]*|/\*.*?(?:\*/|\Z)"
_FIRST_WORD = re.compile(rf"(?:\s|{_COMMENT})*+(\w*)", re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class ConnectionRequest(JsonMessage):
    """The body of `begin_transaction` and `close_connection`, which has no fields."""


@dataclass(frozen=True, kw_only=True)
class EndTransactionRequest(JsonMessage):
    """The body of `commit_transaction` and `rollback_transaction`."""

    transaction: str


def parse_transaction_statement(text: str) -> TransactionVerb | None:
    """Return what a statement does to a transaction, or None if it is of another kind."""
    found = _FIRST_WORD.match(text)
    first = found[1].lower() if found else ""
    if first not in (*_VERBS, "savepoint", "release"):
        return None
    bare = re.sub(_COMMENT, " ", text, flags=re.DOTALL).lower().strip("; \t\r\n")
    if ";" in bare:  # several statements, which the server refuses
        return None
    rest = bare.split()[1:]
    if first not in _VERBS or "to" in rest:
        raise no_savepoints_error()
    if rest not in ([], ["transaction"], ["work"]):
        raise UnsupportedError(
            f"{_VERBS[first]} takes no options, as every transaction has the same isolation; "
            "leave them out"
        )
    return _VERBS[first]


def no_savepoints_error() -> UnsupportedError:
    return UnsupportedError(
        "savepoints in a transaction are not supported; roll the whole transaction back, "
        "or go on with it, since a statement that fails changes nothing"
    )
