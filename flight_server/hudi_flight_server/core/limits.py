"""Limits on the size of filters and SQL statements.

They are checked on the text, before it is parsed, since parsing is what costs time and memory.
A term is a name, a value or a parameter.
"""

import re
import string

import numpy as np

from hudi_flight.protocol.requests import Filter, TableRequest
from hudi_flight_engine.errors import InvalidRequestError, TooLargeError
from hudi_flight_server.settings import Settings

_QUOTED_OR_COMMENT = re.compile(
    r"""'[^']*'?|"[^"]*"?|`[^`]*`?|\$\$.*?(?:\$\$|\Z)|--[^\n]*|/\*.*?(?:\*/|\Z)""", re.DOTALL
)
_WORD_BYTES = f"{string.ascii_letters}{string.digits}_".encode() + bytes(range(128, 256))
_MASK_WORDS = bytes(ord("w" if byte in _WORD_BYTES else " ") for byte in range(256))
"""A table for `translate`, by which each word becomes a run of `w`, and all else spaces."""
_DEPTH_CHANGE = np.array([(byte in b"([{") - (byte in b")]}") for byte in range(256)], np.int8)
_MAX_SYMBOLS_PER_TERM = 3
"""Operators, commas and brackets are not terms, but a text of nothing else is as costly."""


def check_expressions(request: TableRequest, settings: Settings) -> None:
    """Refuse a request whose filter or assignments, if it has any, are too large or too deep."""
    filter: Filter | None = getattr(request, "filter", None)
    if isinstance(filter, str):
        _check_text(filter, "filter", settings)
    elif filter:  # a list of conditions, each with a name and a value or a list of values
        terms_left = settings.max_filter_terms - 2 * len(filter)
        lists = (part for condition in filter for part in condition if isinstance(part, list))
        if terms_left < 0 or sum(map(len, lists)) > terms_left:
            raise _too_many_terms("filter", settings)
    if assignments := getattr(request, "set", None):
        _check_text("\n".join(assignments.values()), "expression", settings)


def check_statement(sql: str, settings: Settings) -> None:
    """Refuse SQL that is too large or too deep. Its tree takes hundreds of times its memory."""
    if len(sql) > settings.max_statement_length:
        raise TooLargeError(
            f"the statement has over {settings.max_statement_length:,} characters, the server's "
            "--max-statement-length; send rows as parameters or by ingest"
        )
    _check_text(sql, "statement", settings)


def _check_text(text: str, what: str, settings: Settings) -> None:
    max_terms, max_depth = settings.max_filter_terms, settings.max_filter_depth
    if len(text) <= max_terms and sum(map(text.count, "([{")) <= max_depth:
        return
    # No Python runs for each term, and the work stops at the limit however long the text is.
    unquoted, num_quoted = _QUOTED_OR_COMMENT.subn(" w ", text, count=max_terms + 1)
    if num_quoted > max_terms:
        raise _too_many_terms(what, settings)
    raw = f" {unquoted}".encode(errors="replace")
    symbols = raw.translate(None, _WORD_BYTES + string.whitespace.encode())
    max_symbols = _MAX_SYMBOLS_PER_TERM * max_terms
    depths = _DEPTH_CHANGE[np.frombuffer(symbols[:max_symbols], np.uint8)].cumsum()
    if depths.max(initial=0) > max_depth:
        raise InvalidRequestError(
            f"the {what} is nested too deeply: over {max_depth} brackets, "
            "the server's --max-filter-depth"
        )
    if len(symbols) > max_symbols:
        raise _too_many_terms(what, settings)
    if raw.translate(_MASK_WORDS).count(b" w") + raw.count(b"?") > max_terms:
        raise _too_many_terms(what, settings)


def _too_many_terms(what: str, settings: Settings) -> TooLargeError:
    return TooLargeError(
        f"the {what} has over {settings.max_filter_terms:,} names and values, the server's "
        "--max-filter-terms; put long lists in a table, or send them in parts"
    )
