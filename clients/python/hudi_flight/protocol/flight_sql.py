"""Our additions to Flight SQL, and the one Flight SQL message that the client sends."""

import re
from urllib.parse import quote

IS_COUNT = b"hudi.rows_changed"
"""A key of a result's schema metadata: the statement was a change, and this is its row count."""
WARNINGS = b"hudi.warnings"
"""Another such key: the change's warnings as a JSON list, if it has any."""
IS_DUPLICATE = b"hudi.duplicate"
"""Another such key: the statement had already run under its request id."""
REQUEST_ID = "hudi_request_id"
"""The name under which a comment in a statement gives the statement's request id."""
INGEST_ID_HEADER = "hudi-ingest-request-id"
"""The header that gives the request id of a bulk ingest, which has no text."""

_FIRST_WORD = re.compile(r"(?:[\s(]|--[^\n]*|/\*.*?\*/)*+(\w*)", re.DOTALL)
_WRITE_KEYWORDS = frozenset({"insert", "update", "delete", "merge", "truncate", "create", "with"})
_READ_KEYWORDS = frozenset(
    {"select", "from", "values", "pivot", "unpivot", "show", "describe", "explain"}
)
_STATEMENT_TYPE_URL = b"type.googleapis.com/arrow.flight.protocol.sql.CommandStatementQuery"


def needs_request_id(text: str) -> bool:
    """Whether the statement may be a write that an id makes safe to repeat, and has no id yet."""
    return _first_word(text) in _WRITE_KEYWORDS and REQUEST_ID not in text.lower()


def is_read_only(text: str) -> bool:
    """Whether the first word of the statement shows that it changes nothing."""
    return _first_word(text) in _READ_KEYWORDS


def with_request_id(text: str, request_id: str) -> str:
    """Put a request id in a comment before the statement."""
    return f"/* {REQUEST_ID} = '{quote(request_id, safe='')}' */ {text}"


def encode_statement(text: str) -> bytes:
    """Encode a `CommandStatementQuery` inside an `Any`, with no protobuf library."""
    return _encode_protobuf_field(1, _STATEMENT_TYPE_URL) + _encode_protobuf_field(
        2, _encode_protobuf_field(1, text.encode())
    )


def _first_word(text: str) -> str:
    found = _FIRST_WORD.match(text)
    return found[1].lower() if found else ""


def _encode_protobuf_field(number: int, value: bytes) -> bytes:
    """Encode a length-delimited field: its tag, its size as a varint, and its bytes."""
    head, size = bytearray([number << 3 | 2]), len(value)
    while size > 0x7F:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*head, size]) + value
