"""Parsing the SQL text of an expression, with sqlglot.

sqlglot takes longer over one value than a look-up takes over its row. So the plain values after `=`
and `IN` are first replaced by placeholders. What is left is short, and is the same for every key,
so its syntax tree is cached.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from operator import methodcaller
from typing import Any, ClassVar, NamedTuple

from sqlglot import TokenType, exp, parser, tokens
from sqlglot.dialects.dialect import Dialect
from sqlglot.errors import ParseError, TokenError

from hudi_flight_engine.errors import InvalidRequestError

TOO_DEEP = "the expression is nested too deeply"

_MAX_CACHED_LENGTH = 1000
_TEXT = r"'(?:[^']++|'')*+'"
_INTEGER = r"-?\d{1,19}+"
_TEXT_PATTERN = re.compile(r"'((?:[^']++|'')*+)'")
_PLAIN_VALUES = re.compile(
    rf"""
    = \s*+ (?P<value> {_TEXT} | {_INTEGER} ) (?= \s*+ (?: \Z | \) ) | \s++ (?: AND | OR ) \b )
    | \b IN \s*+ \( \s*+
      (?P<list> {_TEXT} (?: \s*+,\s*+ {_TEXT} )*+ | {_INTEGER} (?: \s*+,\s*+ {_INTEGER} )*+ )
      \s*+ \)
    | {_TEXT} | "[^"]*+" | `[^`]*+`
    | (?P<unusual> -- | /\* | [:?{{$@#'"`] )
    """,
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
"""Finds the values, and steps over other quoted text. Comments and the like are `unusual`."""


class ParsedExpression(NamedTuple):
    """A syntax tree, which others may share and so must not be changed."""

    tree: exp.Expr
    values: dict[str, list[str] | list[int]]
    """What each placeholder in the tree stands for: one value, or the whole list of an IN."""


def parse_expression(sql: str) -> ParsedExpression:
    """Parse one SQL expression, or raise `InvalidRequestError`."""
    if replaced := _replace_values(sql):
        template, values = replaced
        parse = _parse_cached if len(template) <= _MAX_CACHED_LENGTH else _parse
        with suppress(InvalidRequestError):  # the error must quote the text as it was written
            return ParsedExpression(parse(template), values)
    return ParsedExpression(_parse(sql), {})


def is_bare_expression(sql: str) -> bool:
    """Whether a text that `parse_expression` has accepted is free of comments and semicolons."""
    found = _ExpressionDialect().tokenize(sql)
    return not any(one.comments or one.token_type == TokenType.SEMICOLON for one in found)


def _replace_values(sql: str) -> tuple[str, dict[str, list[str] | list[int]]] | None:
    """Put placeholders for the plain values. None if only a full parser can tell what is one."""
    parts, position = [], 0
    values: dict[str, list[str] | list[int]] = {}
    for found in _PLAIN_VALUES.finditer(sql):
        if found.lastgroup == "unusual":
            return None
        if found.lastgroup:
            name, (start, end) = f"v{len(values)}", found.span(found.lastgroup)
            values[name] = _split_values(sql[start:end])
            parts += [sql[position:start], f" :{name}"]
            position = end
    return "".join([*parts, sql[position:]]), values


def _split_values(written: str) -> list[str] | list[int]:
    if not written.startswith("'"):
        return list(map(int, written.split(",")))
    texts = _TEXT_PATTERN.findall(written)
    return list(map(methodcaller("replace", "''", "'"), texts)) if "''" in written else texts


class _ExpressionDialect(Dialect):
    """Standard SQL, with Spark's quoted names and binary literals too."""

    class Tokenizer(tokens.Tokenizer):
        IDENTIFIERS: ClassVar = ['"', "`"]
        HEX_STRINGS: ClassVar = [("x'", "'"), ("X'", "'")]
        KEYWORDS: ClassVar = {**tokens.Tokenizer.KEYWORDS, "<=>": TokenType.NULLSAFE_EQ}
        # Otherwise a leading column named `show` or `fetch` swallows the rest of the text.
        COMMANDS: ClassVar[set[TokenType]] = set()

    class Parser(parser.Parser):
        # Calls then keep the name and the arguments that were written.
        FUNCTIONS: ClassVar[dict[str, Callable[..., Any]]] = {}


def _parse(sql: str) -> exp.Expr:
    dialect = _ExpressionDialect()
    try:
        trees = dialect.parse_into(exp.Condition, sql)
    except TokenError as error:
        raise InvalidRequestError(f"unclosed quote or bad token in {sql[:100]!r}") from error
    except ParseError as error:
        raise InvalidRequestError(_explain_parse_error(error, sql)) from error
    except RecursionError:
        raise InvalidRequestError(TOO_DEEP) from None
    if len(trees) != 1 or trees[0] is None:
        raise InvalidRequestError(f"expected one SQL expression, not {sql[:100]!r}")
    return trees[0]


_parse_cached = lru_cache(maxsize=256)(_parse)


def _explain_parse_error(error: ParseError, sql: str) -> str:
    if isinstance(error.__cause__, RecursionError):
        return TOO_DEEP
    # sqlglot's own message has terminal colours and names its classes.
    token = error.errors[0].get("highlight") if error.errors else None
    location = f" near {token[:50]!r}" if token else ""
    return f"syntax error{location} in {sql[:100]!r}"
