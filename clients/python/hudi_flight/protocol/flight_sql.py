"""What we add to Flight SQL, and the one message of it that the client sends."""

import re
from urllib.parse import quote

IS_COUNT = b"hudi.rows_changed"
"""In the schema metadata of the result of a statement that is no query, which is its count."""
WARNINGS = b"hudi.warnings"
"""Beside it, the change's warnings as a JSON list, if it has any."""
IS_DUPLICATE = b"hudi.duplicate"
"""Beside it, if the statement had run before under its request id."""
REQUEST_ID = "hudi_request_id"
"""What a comment in a statement calls its request id."""
INGEST_ID_HEADER = "hudi-ingest-request-id"
"""The header that gives the request id of a bulk ingest, which has no text."""

_FIRST_WORD = re.compile(r"(?:[\s(]|--[^\n]*|/\*.*?\*/)*+(\w*)", re.DOTALL)
_WRITES = frozenset({"insert", "update", "delete", "merge", "truncate", "create", "with"})
_READS = frozenset({"select", "from", "values", "pivot", "unpivot", "show", "describe", "explain"})
_STATEMENT = b"type.googleapis.com/arrow.flight.protocol.sql.CommandStatementQuery"


def takes_request_id(text: str) -> bool:
    """Whether the statement may be a write that is safe to repeat under an id, and has none."""
    return _first_word(text) in _WRITES and REQUEST_ID not in text.lower()


def is_read_only(text: str) -> bool:
    return _first_word(text) in _READS


def with_request_id(text: str, request_id: str) -> str:
    return f"/* {REQUEST_ID} = '{quote(request_id, safe='')}' */ {text}"


def statement_command(text: str) -> bytes:
    """A `CommandStatementQuery` inside an `Any`, encoded with no protobuf library."""
    return _field(1, _STATEMENT) + _field(2, _field(1, text.encode()))


def _first_word(text: str) -> str:
    found = _FIRST_WORD.match(text)
    return found[1].lower() if found else ""


def _field(number: int, value: bytes) -> bytes:
    head, size = bytearray([number << 3 | 2]), len(value)
    while size > 0x7F:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*head, size]) + value
