"""Text that a spreadsheet would run as a formula, and the apostrophe that keeps it text.

Text that already has apostrophes before a formula gets one more, so the escape can be undone.
"""

from typing import Any

import pyarrow.compute

pc: Any = pyarrow.compute

_FORMULA = r"^'*(\s*[=+\-@\x{ff1d}\x{ff0b}\x{ff0d}\x{ff20}]|[\t\r\n])"
_NUMBER = r"^'* *[-+](\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)? *$"


def escape(text: Any, *, is_alone: bool = False) -> tuple[Any, int]:
    """The text, and how many of its values changed.

    In a file's only column a null is `""`, so an empty text is escaped there too.
    """
    is_live = _needs_escape(text, is_alone)
    if not is_live.true_count:
        return text, 0
    return pc.if_else(is_live, pc.utf8_replace_slice(text, 0, 0, "'"), text), is_live.true_count


def looks_escaped(text: Any, *, is_alone: bool = False) -> Any:
    """A mask of the values that `escape` could have made."""
    is_marked = pc.starts_with(text, "'")
    return pc.and_(is_marked, _needs_escape(text, is_alone)) if is_marked.true_count else is_marked


def unescape(text: Any, *, is_alone: bool = False) -> Any:
    is_escaped = looks_escaped(text, is_alone=is_alone)
    if not is_escaped.true_count:
        return text
    return pc.if_else(is_escaped, pc.utf8_slice_codeunits(text, 1), text)


def _needs_escape(text: Any, is_alone: bool) -> Any:
    is_live = pc.match_substring_regex(text, _FORMULA + "|^'*$" * is_alone)
    if not is_live.true_count:
        return is_live
    return pc.and_not(is_live, pc.match_substring_regex(text, _NUMBER))
