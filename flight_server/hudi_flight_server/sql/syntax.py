"""SQL text to one syntax tree, and a tree back to the text that DuckDB runs."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, ClassVar

from sqlglot import ErrorLevel, Token, TokenType, exp, generator
from sqlglot.dialects.duckdb import DuckDB
from sqlglot.errors import ParseError, SqlglotError, TokenError
from sqlglot.generators.duckdb import DuckDBGenerator
from sqlglot.parsers.duckdb import DuckDBParser

from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError
from hudi_flight_server.sql.change.grammar import Grammar

TOO_DEEP = "the statement is nested too deeply"
_LONGEST_KEPT = 8192
_MOST_REREAD_TOKENS = 50_000
_REREADS_OF_A_TOKEN = 8
_PLACE = "place"
_OWN_SYNTAX = frozenset({"CAST", "EXTRACT", "OVERLAY", "POSITION", "SUBSTRING", "TRIM", "TRY_CAST"})


class Explain(exp.Expression):
    arg_types: ClassVar = {"this": True}


class _Parser(Grammar):
    # Calls then keep the name and the arguments that were written, as `exp.Anonymous`.
    FUNCTIONS: ClassVar[dict[str, Callable[..., Any]]] = {}
    FUNCTION_PARSERS: ClassVar = {name: DuckDBParser.FUNCTION_PARSERS[name] for name in _OWN_SYNTAX}
    # Otherwise `range < 3` starts a type.
    TYPE_TOKENS: ClassVar = DuckDBParser.TYPE_TOKENS - {TokenType.RANGE}
    VERSION_PHRASES: ClassVar = {
        **DuckDBParser.VERSION_PHRASES,
        ("FOR", "TIME"): "TIMESTAMP",
        ("FOR", "SYSTEM_VERSION"): "VERSION",
        ("SYSTEM_TIME", "AS", "OF"): "TIMESTAMP",
    }
    PLACEHOLDER_PARSERS: ClassVar = {
        **DuckDBParser.PLACEHOLDER_PARSERS,
        TokenType.PLACEHOLDER: lambda self: self._parse_question_mark(),
    }

    _reread_tokens = 0

    def _retreat(self, index: int) -> None:
        """Some nestings double the backtracking at each level, and nothing can interrupt it."""
        self._reread_tokens += max(0, self._index - index)
        if self._reread_tokens > _MOST_REREAD_TOKENS + _REREADS_OF_A_TOKEN * len(self._tokens):
            raise InvalidRequestError(TOO_DEEP)
        super()._retreat(index)

    def _parse_statement(self) -> exp.Expr | None:
        if self._curr and self._match_text_seq("EXPLAIN"):
            return self.expression(Explain(this=self._parse_statement()))
        return super()._parse_statement()

    def _parse_question_mark(self) -> exp.Placeholder:
        placeholder = exp.Placeholder()
        placeholder.meta[_PLACE] = self._prev.start
        return placeholder

    def _warn_unsupported(self) -> None:
        """Such a statement is refused, and a client's text does not belong in the log."""


class _Generator(DuckDBGenerator):
    """Writes these as they were, where sqlglot would need to know the function."""

    # Otherwise `string_agg(DISTINCT a, '-')` gets one argument, a pair.
    MULTI_ARG_DISTINCT = True

    def ignorenulls_sql(self, expression: exp.IgnoreNulls) -> str:
        return generator.Generator.ignorenulls_sql(self, expression)

    def respectnulls_sql(self, expression: exp.RespectNulls) -> str:
        return generator.Generator.respectnulls_sql(self, expression)

    def withingroup_sql(self, expression: exp.WithinGroup) -> str:
        return generator.Generator.withingroup_sql(self, expression)


class _MarkingGenerator(_Generator):
    mark: Callable[[exp.Expr, str], str]

    def sql(
        self, expression: str | exp.Expr | None, key: str | None = None, comment: bool = True
    ) -> str:
        text = super().sql(expression, key, comment)
        return self.mark(expression, text) if isinstance(expression, exp.Expr) and not key else text


class _Hudi(DuckDB):
    """DuckDB's SQL, with time travel and Spark's quoted names."""

    Parser = _Parser
    Generator = _Generator

    class Tokenizer(DuckDB.Tokenizer):
        IDENTIFIERS: ClassVar = ['"', "`"]
        # Otherwise these swallow the rest of the text.
        KEYWORDS: ClassVar = {
            word: kind
            for word, kind in DuckDB.Tokenizer.KEYWORDS.items()
            if word not in ("EXPLAIN", "CALL")
        }


_WRITING: dict[str, Any] = {
    "dialect": _Hudi,
    "comments": False,
    "normalize_functions": False,
    "unsupported_level": ErrorLevel.RAISE,
}


def parse(sql: str) -> exp.Expr:
    """The one statement in the text. Every parameter in it has a number, from 1."""
    # A client sends the same text to prepare, to plan and to fetch.
    return _parse(sql) if len(sql) > _LONGEST_KEPT else _parse_and_keep(sql).copy()


@lru_cache(maxsize=16)
def _parse_and_keep(sql: str) -> exp.Expr:
    return _parse(sql)


def _parse(sql: str) -> exp.Expr:
    try:
        trees = [t for t in _Hudi().parse(sql) if t and not isinstance(t, exp.Semicolon)]
    except TokenError as error:
        raise InvalidRequestError("the statement has an unclosed quote or a bad token") from error
    except ParseError as error:
        raise InvalidRequestError(_explain(error)) from error
    except RecursionError:
        raise InvalidRequestError(TOO_DEEP) from None
    if len(trees) != 1:
        raise InvalidRequestError(f"expected one SQL statement, not {len(trees)}")
    _number_parameters(trees[0])
    return trees[0]


def tokenize(sql: str) -> list[Token]:
    """Of a text that `parse` has taken."""
    return _Hudi().tokenize(sql)


def is_query(tree: exp.Expr) -> bool:
    return isinstance(tree, exp.Query | exp.Values | exp.Pivot)


def render(tree: exp.Expr, *, copy: bool = True) -> str:
    """Without `copy`, the tree may be changed."""
    return _generate(_Generator(**_WRITING), tree, copy)


def render_marked(tree: exp.Expr, mark: Callable[[exp.Expr, str], str]) -> str:
    """`mark` may add to the text of each node. The tree may be changed."""
    writer = _MarkingGenerator(**_WRITING)
    writer.mark = mark
    return _generate(writer, tree, False)


def _generate(writer: _Generator, tree: exp.Expr, copy: bool) -> str:
    try:
        return writer.generate(tree, copy=copy)
    except SqlglotError as error:
        raise UnsupportedError(f"cannot run this SQL: {error}") from error
    except RecursionError:
        raise InvalidRequestError(TOO_DEEP) from None


def _number_parameters(tree: exp.Expr) -> None:
    parameters = list(tree.find_all(exp.Placeholder))
    marks = [one for one in parameters if _PLACE in one.meta]
    if marks and len(marks) < len(parameters):
        raise InvalidRequestError("write all parameters as ?, or all as $1, $2 and so on")
    for number, mark in enumerate(sorted(marks, key=lambda one: one.meta[_PLACE]), 1):
        mark.set("this", str(number))
    numbers = {one.name for one in parameters}
    if numbers != {str(number + 1) for number in range(len(numbers))}:
        raise InvalidRequestError("write parameters as ?, or as $1, $2 and so on with no gap")


def _explain(error: ParseError) -> str:
    if isinstance(error.__cause__, RecursionError):
        return TOO_DEEP
    # sqlglot's own message has terminal colours and names its classes.
    first = error.errors[0] if error.errors else {}
    if not first.get("highlight"):
        return "syntax error"
    return f"syntax error near {first['highlight'][:50]!r}, line {first['line']}"
