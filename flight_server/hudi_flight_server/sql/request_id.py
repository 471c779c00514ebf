"""The request id of a statement, which makes a write safe to repeat.

It is a comment in the statement. A header would not do: JDBC sets headers only for a whole
connection, where a second statement with the same text could not be told from a repeat.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from urllib.parse import unquote

import pyarrow as pa

from hudi_flight.protocol.flight_sql import REQUEST_ID
from hudi_flight_engine.errors import InvalidRequestError, StorageError, UnsupportedError
from hudi_flight_engine.spi import OutcomeUnknownError, compute_fingerprint
from hudi_flight_server.sql.syntax import tokenize

EXAMPLE = f"/* {REQUEST_ID} = 'a-unique-text' */"
_COMMENT = re.compile(rf"{REQUEST_ID}\s*=\s*'([^']+)'", re.IGNORECASE)


@dataclass(frozen=True)
class RequestId:
    """A statement's request id, if it has one, and the fingerprint that a repeat must match."""

    id: str | None = None
    fingerprint: str = ""
    """A hash of the statement and its parameters. Comments and white space are no part of it."""

    def refuse_id(self, statement: str) -> None:
        """Refuse an id for a change that keeps no record. To ignore it would break its promise."""
        if self.id is not None:
            raise UnsupportedError(f"{statement} takes no request id; run it without one")


def find_request_id(sql: str, parameters: pa.Table) -> RequestId:
    """Read the request id from a statement's comments."""
    if REQUEST_ID not in sql.lower():
        return RequestId()
    tokens = tokenize(sql)
    comments = [text for token in tokens for text in token.comments if REQUEST_ID in text.lower()]
    if not comments:
        return RequestId()
    if len(comments) > 1 or not (found := _COMMENT.fullmatch(comments[0].strip())):
        raise InvalidRequestError(f"a statement takes one request id, written as {EXAMPLE}")
    words = [
        (one.token_type.name, one.text) for one in tokens if one.token_type.name != "SEMICOLON"
    ]
    # Drivers name the columns of parameters as they like.
    values = parameters.rename_columns([str(number) for number in range(parameters.num_columns)])
    return RequestId(unquote(found[1]), compute_fingerprint(words, values))


@contextmanager
def explain_unknown_outcome(request_id: str | None, how: str) -> Iterator[None]:
    """Reword the error of a commit whose outcome is unknown, if the write had no request id.

    The engine says to repeat with the same id. `how` tells the user how to give a write one.
    """
    try:
        yield
    except OutcomeUnknownError as error:
        if request_id is not None:
            raise
        raise StorageError(
            "the commit failed but may yet take effect, so look at the table before you write "
            f"again; a write is safe to repeat if it {how}"
        ) from error
