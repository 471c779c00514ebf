"""Syntax trees: parsing a statement, writing the text that DuckDB runs, and building nodes.

The dialect is DuckDB's, with time travel clauses, Spark's quoted names and the statements of
`grammar`. sqlglot is set up to leave function calls as they were written, so that DuckDB gets the
user's query and not a translation of it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any, ClassVar, TypeVar

import pyarrow as pa
from sqlglot import ErrorLevel, Token, TokenType, exp, generator
from sqlglot.dialects.duckdb import DuckDB
from sqlglot.errors import ParseError, SqlglotError, TokenError
from sqlglot.generators.duckdb import DuckDBGenerator
from sqlglot.parsers.duckdb import DuckDBParser

from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError
from hudi_flight_engine.spi import decoded_type, is_bytes, is_text, parse_type
from hudi_flight_server.sql.catalog.grammar import CatalogGrammar

_Node = TypeVar("_Node", bound=exp.Expr)

TOO_DEEP = "the statement is nested too deeply"
ASSIGNED_TO = "assigned to"
"""Marks a CAST that the server wrote for a column, with that column's name. It must be exact."""
SERVER_ADDED = "added by the server"
"""Marks a meta column that the server put in a query, and the reference to its table.

That table then has the meta columns, without their showing up in the `*` of the query's others.
"""
PARAMETER_COLUMN = "hudi#$"
"""The prefix of the columns that stand for parameters, when a statement has many rows of them."""

_MAX_CACHED_LENGTH = 8192
_BACKTRACKING_ALLOWANCE = 50_000
_BACKTRACKING_PER_TOKEN = 8
_TEXT_OFFSET = "offset in the text"
_PARAMETER_NAME = "name of the parameter"
_FUNCTIONS_WITH_OWN_SYNTAX = frozenset(
    {"CAST", "EXTRACT", "OVERLAY", "POSITION", "SUBSTRING", "TRIM", "TRY_CAST"}
)

_CLAUSE_NAMES = {"order": "ORDER BY", "exists": "IF EXISTS", "joins": "JOIN"}
_CLAUSE_ADVICE = {
    "RETURNING": "select the rows in a query of their own",
    "LIMIT": "choose the rows in a subquery",
    "ORDER BY": "choose the rows in a subquery",
    "JOIN": "join in a subquery, or use MERGE INTO",
}
_HISTORY_COLUMNS = (
    *("requested_time", "completion_time", "action", "operation"),
    *("num_inserts", "num_updates", "num_deletes", "message", "user"),
)
_TYPE_NAMES: dict[pa.DataType, str] = {
    pa.bool_(): "BOOLEAN",
    pa.int8(): "TINYINT",
    pa.int16(): "SMALLINT",
    pa.int32(): "INT",
    pa.int64(): "BIGINT",
    pa.uint8(): "UTINYINT",
    pa.uint16(): "USMALLINT",
    pa.uint32(): "UINTEGER",
    pa.uint64(): "UBIGINT",
    pa.float32(): "FLOAT",
    pa.float64(): "DOUBLE",
    pa.date32(): "DATE",
    pa.date64(): "DATE",
}
_LIST_TYPES = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)


def parse_statement(sql: str) -> exp.Expr:
    """Parse the one statement in the text. Every parameter in it gets a number, from 1."""
    # A client sends the same text to prepare, to plan and to fetch.
    return _parse(sql) if len(sql) > _MAX_CACHED_LENGTH else _parse_cached(sql).copy()


def parameter_names(tree: exp.Expr) -> list[str]:
    """Return the names of the parameters in the order of their numbers, if they have names."""
    named = (one for one in tree.find_all(exp.Placeholder) if _PARAMETER_NAME in one.meta)
    by_number = {int(one.name): one.meta[_PARAMETER_NAME] for one in named}
    return [by_number[number] for number in sorted(by_number)]


def tokenize(sql: str) -> list[Token]:
    """Split a text that `parse_statement` has accepted into tokens."""
    return _HudiDialect().tokenize(sql)


def is_query(tree: exp.Expr) -> bool:
    return isinstance(tree, exp.Query | exp.Values | exp.Pivot)


def is_default(value: exp.Expr) -> bool:
    """Whether a value is the word DEFAULT."""
    if isinstance(value, exp.Column):
        is_keyword = not value.table and not value.this.args.get("quoted")
    else:
        is_keyword = isinstance(value, exp.Var)
    return is_keyword and value.name.upper() == "DEFAULT"


def allow_only(node: exp.Expr, statement: str, *clauses: str) -> None:
    """Refuse any clause but these, since it would otherwise be ignored."""
    for clause, value in node.args.items():
        if value and clause not in clauses:
            name = _CLAUSE_NAMES.get(clause, clause.strip("_").upper())
            raise UnsupportedError(
                f"{statement} with {name} is not supported; "
                f"{_CLAUSE_ADVICE.get(name, 'leave that out')}"
            )


def replace_node(old: exp.Expr, new: _Node) -> _Node:
    """Like `old.replace(new)`, which would visit all the siblings, of which there may be many."""
    parent, key, index = old.parent, old.arg_key, old.index
    if parent is None or key is None or index is None:
        return old.replace(new)
    siblings = parent.args[key]
    parent.set(key, [new])  # which also lets the parents forget their hashes
    siblings[index], new.index = new, index
    parent.args[key] = siblings
    old.parent = old.arg_key = old.index = None
    return new


def render(tree: exp.Expr, *, copy: bool = True) -> str:
    """Write a tree as SQL for DuckDB. Without `copy`, the tree may be changed."""
    return _generate(_Generator(**_GENERATOR_OPTIONS), tree, copy)


def render_marked(tree: exp.Expr, mark: Callable[[exp.Expr, str], str]) -> str:
    """Like `render`, but pass each node's text through `mark`. The tree may be changed."""
    writer = _MarkingGenerator(**_GENERATOR_OPTIONS)
    writer.mark = mark
    return _generate(writer, tree, False)


@lru_cache(maxsize=16)
def _parse_cached(sql: str) -> exp.Expr:
    return _parse(sql)


def _parse(sql: str) -> exp.Expr:
    try:
        parsed = _HudiDialect().parse(sql)
    except TokenError as error:
        raise InvalidRequestError("the statement has an unclosed quote or a bad token") from error
    except ParseError as error:
        raise InvalidRequestError(_describe_parse_error(error)) from error
    except RecursionError:
        raise InvalidRequestError(TOO_DEEP) from None
    trees = [tree for tree in parsed if tree and not isinstance(tree, exp.Semicolon)]
    if len(trees) != 1:
        raise InvalidRequestError(f"expected one SQL statement, not {len(trees)}")
    _number_parameters(trees[0])
    return trees[0]


def _number_parameters(tree: exp.Expr) -> None:
    """Turn each `?`, or each distinct `$name`, into `$1`, `$2` and so on, in the text's order."""
    parameters = sorted(tree.find_all(exp.Placeholder), key=lambda one: one.meta[_TEXT_OFFSET])
    if len({(bool(one.this), one.name.isdecimal()) for one in parameters}) > 1:
        raise InvalidRequestError(
            "write all parameters as ?, all as $1, $2 and so on, or all as $name"
        )
    named: dict[str, int] = {}
    for position, parameter in enumerate(parameters, 1):
        if not parameter.this:
            parameter.set("this", str(position))
        elif not parameter.name.isdecimal():
            parameter.meta[_PARAMETER_NAME] = parameter.name
            parameter.set("this", str(named.setdefault(parameter.name, len(named) + 1)))
    numbers = {one.name for one in parameters}
    if numbers != {str(number + 1) for number in range(len(numbers))}:
        raise InvalidRequestError("write parameters as ?, or as $1, $2 and so on with no gap")


def _describe_parse_error(error: ParseError) -> str:
    if isinstance(error.__cause__, RecursionError):
        return TOO_DEEP
    # sqlglot's own message has terminal colours and names its classes.
    first = error.errors[0] if error.errors else {}
    if not first.get("highlight"):
        return "syntax error"
    return f"syntax error near {first['highlight'][:50]!r}, line {first['line']}"


def _generate(writer: _Generator, tree: exp.Expr, copy: bool) -> str:
    try:
        return writer.generate(tree, copy=copy)
    except SqlglotError as error:
        raise UnsupportedError(
            f"this SQL cannot be run ({error}); write it in DuckDB's own syntax"
        ) from error
    except RecursionError:
        raise InvalidRequestError(TOO_DEEP) from None


# The dialect. The methods of these classes override sqlglot's.


class Explain(exp.Expression):
    """The tree of `EXPLAIN [ANALYZE] statement`, which sqlglot would leave unparsed."""

    arg_types: ClassVar = {"this": True, "analyze": False}


def _noting_offset(parse: Callable[[Any], exp.Expr | None]) -> Callable[[Any], exp.Expr | None]:
    """Wrap the parser of a parameter, since a tree does not keep the order of the text."""

    def parse_and_note(parser: Any) -> exp.Expr | None:
        if parameter := parse(parser):
            parameter.meta[_TEXT_OFFSET] = parser._prev.start
        return parameter

    return parse_and_note


class _Parser(CatalogGrammar):
    """Leaves function calls as written, and adds time travel, EXPLAIN and DESCRIBE HISTORY."""

    # Calls of unknown functions keep their written name and arguments, as `exp.Anonymous`.
    FUNCTIONS: ClassVar[dict[str, Callable[..., Any]]] = {"DATE": lambda args: _read_date(args)}
    FUNCTION_PARSERS: ClassVar = {
        name: DuckDBParser.FUNCTION_PARSERS[name] for name in _FUNCTIONS_WITH_OWN_SYNTAX
    }
    # Otherwise `range < 3` starts a type.
    TYPE_TOKENS: ClassVar = DuckDBParser.TYPE_TOKENS - {TokenType.RANGE}
    VERSION_PHRASES: ClassVar = {
        **DuckDBParser.VERSION_PHRASES,
        ("FOR", "TIME"): "TIMESTAMP",
        ("FOR", "SYSTEM_VERSION"): "VERSION",
        ("SYSTEM_TIME", "AS", "OF"): "TIMESTAMP",
    }
    PLACEHOLDER_PARSERS: ClassVar = {
        token: _noting_offset(parse) for token, parse in DuckDBParser.PLACEHOLDER_PARSERS.items()
    }

    # Otherwise no table named `history` could be described.
    DESCRIBE_STYLES: ClassVar = DuckDBParser.DESCRIBE_STYLES - {"HISTORY"}
    TYPE_CONVERTERS: ClassVar = {
        **DuckDBParser.TYPE_CONVERTERS,
        exp.DType.FLOAT: lambda type: _choose_float_type(type),
    }

    _backtracked_tokens = 0

    def _retreat(self, index: int) -> None:
        """Bound the backtracking, which some nestings double at each level, uninterruptibly."""
        self._backtracked_tokens += max(0, self._index - index)
        limit = _BACKTRACKING_ALLOWANCE + _BACKTRACKING_PER_TOKEN * len(self._tokens)
        if self._backtracked_tokens > limit:
            raise InvalidRequestError(TOO_DEEP)
        super()._retreat(index)

    def _parse_statement(self) -> exp.Expr | None:
        if self._curr and self._match_text_seq("EXPLAIN"):
            analyze = self._match_text_seq("ANALYZE") or self._match_text_seq("(", "ANALYZE", ")")
            return self.expression(Explain(this=self._parse_statement(), analyze=analyze))
        return self._parse_describe_history() or super()._parse_statement()

    def _parse_describe_history(self) -> exp.Expr | None:
        """Read `DESCRIBE HISTORY t [LIMIT n]` as the query that it stands for."""
        start = self._index
        if not (self._match_texts(("DESCRIBE", "DESC")) and self._match_text_seq("HISTORY")):
            self._retreat(start)
            return None
        if not self._curr or self._is_at(TokenType.DOT):  # then HISTORY is a name
            self._retreat(start)
            return None
        table: Any = self._parse_table_parts(schema=True)
        name = ".".join(part.name for part in table.parts)
        timeline = exp.Table(this=_call("hudi_timeline", exp.Literal.string(name)))
        query = select(map(column, _HISTORY_COLUMNS), timeline)
        query = query.where("state = 'completed'").order_by("completion_time DESC")
        query.set("limit", self._parse_limit())
        return query

    def _parse_struct_types(self, type_required: bool = False) -> exp.Expr | None:
        """Also read a field as `name: type`, which is how DESCRIBE writes it."""
        if not (self._next and self._next.token_type == TokenType.COLON):
            return super()._parse_struct_types(type_required)
        name = self._read_name()
        self._expect(":")
        if (kind := self._parse_types()) is None:
            self.raise_error("expected a type")
        return exp.ColumnDef(this=quoted(name), kind=kind)

    def _warn_unsupported(self) -> None:
        """Log nothing. Such a statement is refused, and a client's text does not belong in logs."""


def _read_date(arguments: list[exp.Expr]) -> exp.Expr:
    """Read `date(x)` as the CAST that it is to DuckDB, or it would count as an implicit one."""
    if len(arguments) != 1:
        return exp.Anonymous(this="date", expressions=arguments)
    return exp.Cast(this=arguments[0], to=to_sql_type(pa.date32()))


def _choose_float_type(type: exp.DataType) -> exp.DataType:
    """Read `FLOAT(bits)` as a column's type is read. sqlglot would write it as `REAL(bits)`."""
    if not type.expressions:
        return type
    return to_sql_type(parse_type(f"float({', '.join(one.name for one in type.expressions)})"))


class _Generator(DuckDBGenerator):
    """Writes aggregates' modifiers as they came. sqlglot would need to know the function."""

    # Otherwise `string_agg(DISTINCT a, '-')` gets one argument, a pair.
    MULTI_ARG_DISTINCT = True

    def query_modifiers(self, expression: exp.Expr, *sqls: str) -> str:
        """sqlglot writes FETCH as LIMIT, and would drop its options, and rows with them."""
        limit = expression.args.get("limit")
        options = limit.args.get("limit_options") if isinstance(limit, exp.Fetch) else None
        if options and (options.args.get("percent") or options.args.get("with_ties")):
            raise UnsupportedError(
                "FETCH with PERCENT or WITH TIES is not supported; use LIMIT n%, or QUALIFY with "
                "rank()"
            )
        return super().query_modifiers(expression, *sqls)

    def ignorenulls_sql(self, expression: exp.IgnoreNulls) -> str:
        return generator.Generator.ignorenulls_sql(self, expression)

    def respectnulls_sql(self, expression: exp.RespectNulls) -> str:
        return generator.Generator.respectnulls_sql(self, expression)

    def withingroup_sql(self, expression: exp.WithinGroup) -> str:
        return generator.Generator.withingroup_sql(self, expression)


class _MarkingGenerator(_Generator):
    """Passes the text of each node through `mark`."""

    mark: Callable[[exp.Expr, str], str]

    def sql(
        self, expression: str | exp.Expr | None, key: str | None = None, comment: bool = True
    ) -> str:
        text = super().sql(expression, key, comment)
        return self.mark(expression, text) if isinstance(expression, exp.Expr) and not key else text


class _HudiDialect(DuckDB):
    Parser = _Parser
    Generator = _Generator

    class Tokenizer(DuckDB.Tokenizer):
        IDENTIFIERS: ClassVar = ['"', "`"]
        # Otherwise these swallow the rest of the text.
        KEYWORDS: ClassVar = {
            word: kind
            for word, kind in DuckDB.Tokenizer.KEYWORDS.items()
            if word not in ("EXPLAIN", "CALL")
        } | {"<=>": TokenType.NULLSAFE_EQ}  # as in Spark; DuckDB's is the cosine distance


_GENERATOR_OPTIONS: dict[str, Any] = {
    "dialect": _HudiDialect,
    "comments": False,
    "normalize_functions": False,
    "unsupported_level": ErrorLevel.RAISE,
}


# Building the queries behind a statement


def quoted(name: str) -> exp.Identifier:
    return exp.Identifier(this=name, quoted=True)


def column(name: str, table: str | None = None) -> exp.Column:
    return exp.Column(this=quoted(name), table=None if table is None else quoted(table))


def aliased(value: exp.Expr, name: str) -> exp.Alias:
    return exp.Alias(this=value, alias=quoted(name))


def relation(name: str, alias: str | None = None) -> exp.Table:
    return exp.Table(this=quoted(name), alias=None if alias is None else table_alias(alias))


def table_alias(name: str, columns: Iterable[str] = ()) -> exp.TableAlias:
    return exp.TableAlias(this=quoted(name), columns=list(map(quoted, columns)))


def select(values: Iterable[exp.Expr], source: exp.Expr, *joins: exp.Join) -> exp.Select:
    return exp.Select(expressions=list(values), from_=exp.From(this=source), joins=list(joins))


def struct(fields: Mapping[str, exp.Expr]) -> exp.Expr:
    pairs = [exp.PropertyEQ(this=quoted(name), expression=one) for name, one in fields.items()]
    for pair in pairs:
        pair.this.meta[SERVER_ADDED] = True
    return exp.Anonymous(this="struct_pack", expressions=pairs)


def union_all(queries: list[exp.Select]) -> exp.Expr:
    joined: exp.Expr = queries[0]
    for query in queries[1:]:
        joined = exp.Union(this=joined, expression=query, distinct=False)
    return joined


# Arrow values and types as nodes of a tree


def to_literal(value: pa.Scalar[Any]) -> exp.Expr:
    """Build the literal for a value, cast to its type.

    Text stays without a type, so that it is read as whatever stands beside it.
    """
    if isinstance(value, pa.DictionaryScalar | pa.RunEndEncodedScalar | pa.ExtensionScalar):
        decoded: Any = value.value
        return to_literal(decoded) if value.is_valid else exp.null()
    if is_text(value.type):
        return _string_literal(value.as_py()) if value.is_valid else exp.null()
    if value.type == pa.null():
        return exp.null()
    to = to_sql_type(value.type)
    return exp.Cast(this=_untyped_literal(value) if value.is_valid else exp.null(), to=to)


def to_sql_type(type: pa.DataType) -> exp.DataType:
    """Build DuckDB's type for an Arrow type."""
    type = decoded_type(type)
    if isinstance(type, pa.MapType):
        return _nested_type("MAP", [to_sql_type(type.key_type), to_sql_type(type.item_type)])
    if isinstance(type, _LIST_TYPES):
        return _nested_type("ARRAY", [to_sql_type(type.value_type)])
    if isinstance(type, pa.StructType):
        fields = [exp.ColumnDef(this=quoted(one.name), kind=to_sql_type(one.type)) for one in type]
        return _nested_type("STRUCT", fields)
    return _parse_type(_leaf_type_name(type)).copy()


@lru_cache(maxsize=256)
def _parse_type(name: str) -> exp.DataType:
    # Cached, since each cell of VALUES needs a type, and to copy is far quicker than to parse.
    return exp.DataType.build(name, dialect="duckdb")


def _leaf_type_name(type: pa.DataType) -> str:
    if is_text(type) or type == pa.null():
        return "VARCHAR"
    if is_bytes(type):
        return "BLOB"
    if pa.types.is_decimal(type):
        return f"DECIMAL({type.precision}, {type.scale})"
    if pa.types.is_time(type):
        return "TIME"
    if pa.types.is_timestamp(type):
        return "TIMESTAMPTZ" if type.tz else "TIMESTAMP"
    if pa.types.is_duration(type):
        return "INTERVAL"
    if type not in _TYPE_NAMES:
        raise UnsupportedError(
            f"SQL parameters of type {type} are not supported; send the value as text, and CAST it"
        )
    return _TYPE_NAMES[type]


def _nested_type(kind: str, children: list[Any]) -> exp.DataType:
    return exp.DataType(this=exp.DType[kind], expressions=children, nested=True)


def _untyped_literal(value: Any) -> exp.Expr:
    type = value.type
    if isinstance(type, pa.MapType):
        return _call("map_from_entries", exp.Array(expressions=list(map(to_literal, value.values))))
    if isinstance(type, _LIST_TYPES):
        return exp.Array(expressions=list(map(to_literal, value.values)))
    if isinstance(type, pa.StructType):
        fields = [
            exp.PropertyEQ(this=quoted(name), expression=to_literal(child))
            for name, child in value.items()
        ]
        return exp.Struct(expressions=fields)
    if is_bytes(type):
        return _call("unhex", _string_literal(value.as_py().hex()))
    if pa.types.is_duration(type):
        return _string_literal(f"{value.cast(pa.duration('us')).value} microseconds")
    if pa.types.is_decimal(type):
        return _string_literal(format(value.as_py(), "f"))
    return _string_literal(value.cast(pa.string()).as_py())


def _string_literal(text: str) -> exp.Expr:
    if "\0" in text:  # SQL text has no way to write a zero character
        return _call("decode", _call("unhex", exp.Literal.string(text.encode().hex())))
    return exp.Literal.string(text)


def _call(name: str, argument: exp.Expr) -> exp.Expr:
    return exp.Anonymous(this=name, expressions=[argument])
