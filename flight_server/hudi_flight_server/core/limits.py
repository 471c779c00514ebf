"""Bounds on filters and SQL, checked before they are parsed, since parsing is what costs."""

import re
import string

import numpy as np

from hudi_flight.protocol.requests import Filter, TableRequest
from hudi_flight_engine.errors import InvalidRequestError, TooLargeError
from hudi_flight_server.settings import Settings

_QUOTED_OR_COMMENT = re.compile(
    r"""'[^']*'?|"[^"]*"?|`[^`]*`?|\$\$.*?(?:\$\$|\Z)|--[^\n]*|/\*.*?(?:\*/|\Z)""", re.DOTALL
)
_LETTERS = f"{string.ascii_letters}{string.digits}_".encode() + bytes(range(128, 256))
_WORDS = bytes(ord("w" if byte in _LETTERS else " ") for byte in range(256))
"""For `translate`: a word becomes a run of `w`, and all else spaces."""
_STEPS = np.array([(byte in b"([{") - (byte in b")]}") for byte in range(256)], np.int8)
_MARKS_OF_A_TERM = 3
"""Operators, commas and brackets are not terms, but a text of nothing else is as costly."""


def check_expressions(request: TableRequest, settings: Settings) -> None:
    """The filter and the assignments of any request that has them."""
    filter: Filter | None = getattr(request, "filter", None)
    if isinstance(filter, str):
        _check_text(filter, "filter", settings)
    elif filter:
        left = settings.max_filter_terms - 2 * len(filter)
        lists = (part for condition in filter for part in condition if isinstance(part, list))
        if left < 0 or sum(map(len, lists)) > left:
            raise _too_many_terms("filter", settings)
    if assignments := getattr(request, "set", None):
        _check_text("\n".join(assignments.values()), "expression", settings)


def check_statement(sql: str, settings: Settings) -> None:
    """A tree takes hundreds of times the memory of its text."""
    if len(sql) > settings.max_statement_length:
        raise TooLargeError(
            f"the statement has over {settings.max_statement_length:,} characters, the server's "
            "--max-statement-length; send rows as parameters or by ingest"
        )
    _check_text(sql, "statement", settings)


def _check_text(text: str, what: str, settings: Settings) -> None:
    most_terms, most_depth = settings.max_filter_terms, settings.max_filter_depth
    if len(text) <= most_terms and sum(map(text.count, "([{")) <= most_depth:
        return
    # No Python runs for each term, and the work stops at the limit however long the text is.
    bare, num_quoted = _QUOTED_OR_COMMENT.subn(" w ", text, count=most_terms + 1)
    if num_quoted > most_terms:
        raise _too_many_terms(what, settings)
    raw = f" {bare}".encode(errors="replace")
    marks = raw.translate(None, _LETTERS + string.whitespace.encode())
    most_marks = _MARKS_OF_A_TERM * most_terms
    depths = _STEPS[np.frombuffer(marks[:most_marks], np.uint8)].cumsum()
    if depths.max(initial=0) > most_depth:
        raise InvalidRequestError(
            f"the {what} is nested too deeply: over {most_depth} brackets, "
            "the server's --max-filter-depth"
        )
    if len(marks) > most_marks or raw.translate(_WORDS).count(b" w") + raw.count(b"?") > most_terms:
        raise _too_many_terms(what, settings)


def _too_many_terms(what: str, settings: Settings) -> TooLargeError:
    return TooLargeError(
        f"the {what} has over {settings.max_filter_terms:,} names and values, the server's "
        "--max-filter-terms; put long lists in a table, or send them in parts"
    )
