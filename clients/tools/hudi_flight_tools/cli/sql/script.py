"""Finding where statements end. A semicolon in a string or a comment ends none."""

from typing import ClassVar

from sqlglot import TokenType
from sqlglot.dialects.duckdb import DuckDB
from sqlglot.errors import TokenError


class _Tokenizer(DuckDB.Tokenizer):
    IDENTIFIERS: ClassVar = ['"', "`"]
    COMMANDS: ClassVar[set[TokenType]] = set()


def split(text: str) -> tuple[list[str], str]:
    """The statements that a semicolon ends, and the one that has begun, if any."""
    try:
        tokens = _Tokenizer("duckdb").tokenize(text)
    except TokenError:
        return [], text
    statements, start, has_begun = [], 0, False
    for token in tokens:
        if token.token_type != TokenType.SEMICOLON:
            has_begun = True
            continue
        if has_begun:
            statements.append(text[start : token.start].strip())
        start, has_begun = token.end + 1, False
    return statements, text[start:].lstrip() if has_begun else ""


def creates_table(text: str) -> bool:
    try:
        return any(
            one.token_type == TokenType.CREATE for one in _Tokenizer("duckdb").tokenize(text)
        )
    except TokenError:
        return False
