"""SQL text to the typed tree."""

from __future__ import annotations

import re
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, ClassVar

import pyarrow as pa
from sqlglot import TokenType, exp, parser, tokens
from sqlglot.dialects.dialect import Dialect
from sqlglot.errors import ParseError, TokenError

from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.expr import casts, functions
from hudi_flight_engine.expr.casts import cast
from hudi_flight_engine.expr.conditions import (
    And,
    Case,
    IsNull,
    IsTrue,
    Not,
    any_of,
    compare,
    is_in,
    not_distinct,
)
from hudi_flight_engine.expr.functions import apply_function
from hudi_flight_engine.expr.tree import NULL, Expression, NumberLiteral, find_column, literal
from hudi_flight_engine.expr.types import pc
from hudi_flight_engine.schema.column_types import parse_type

TOO_DEEP = "the expression is nested too deeply"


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


def _parse_sql(sql: str) -> exp.Expr:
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


def _explain_parse_error(error: ParseError, sql: str) -> str:
    if isinstance(error.__cause__, RecursionError):
        return TOO_DEEP
    # sqlglot's own message has terminal colours and names its classes.
    token = error.errors[0].get("highlight") if error.errors else None
    place = f" near {token[:50]!r}" if token else ""
    return f"syntax error{place} in {sql[:100]!r}"


# Keeps binding and evaluation well inside Python's stack. Chains of AND and OR count as one level.
MAX_DEPTH = 64

_COMPARISONS: dict[type, str] = {
    exp.EQ: "=",
    exp.NEQ: "!=",
    exp.LT: "<",
    exp.LTE: "<=",
    exp.GT: ">",
    exp.GTE: ">=",
}
_OPERATORS: dict[type, str] = {exp.Add: "+", exp.Sub: "-", exp.Mul: "*", exp.Div: "/", exp.Mod: "%"}

# Functions with a syntax of their own, and where sqlglot keeps their arguments.
_SPECIAL_FORMS: dict[type, tuple[str, tuple[str, ...]]] = {
    exp.Ceil: ("ceil", ("this", "decimals")),
    exp.DPipe: ("concat", ("this", "expression")),
    exp.Floor: ("floor", ("this", "decimals")),
    exp.If: ("if", ("this", "true", "false")),
    exp.RegexpLike: ("regexp_like", ("this", "expression")),
    exp.StrPosition: ("instr", ("this", "substr", "position")),
    exp.Substring: ("substring", ("this", "start", "length")),
}
_TRIMS = {"LEADING": pc.utf8_ltrim, "TRAILING": pc.utf8_rtrim}


class ExpressionBinder:
    """Binds expressions over one schema, all with the same current time."""

    def __init__(self, schema: pa.Schema, now: datetime | None) -> None:
        self._schema = schema
        self._now = now or datetime.now(UTC)
        self.reads_clock = False
        self._depth = 0

    def bind_sql(self, sql: str) -> Expression:
        return self._bind(_parse_sql(sql))

    def _bind(self, node: exp.Expr) -> Expression:
        if self._depth == MAX_DEPTH:
            raise InvalidRequestError(TOO_DEEP)
        self._depth += 1
        try:
            node = node.unnest() if isinstance(node, exp.Paren) else node
            bound = self._leaf(node) or self._logic(node) or self._test(node) or self._value(node)
        finally:
            self._depth -= 1
        if bound is None:
            raise _unsupported(node)
        return bound

    def _leaf(self, node: exp.Expr) -> Expression | None:
        match node:
            case exp.Column() | exp.Dot():
                return find_column(_names(node), self._schema)
            case exp.Literal():
                return literal(node.this) if node.is_string else NumberLiteral(node.this)
            case exp.Neg(this=exp.Literal(is_string=False) as number):
                return NumberLiteral(f"-{number.this}")
            case exp.Boolean():
                return literal(node.this)
            case exp.Null():
                return NULL
            case exp.HexString() if re.fullmatch("[0-9a-fA-F]*", node.this):
                return literal(bytes.fromhex("0" * (len(node.this) % 2) + node.this))
        return self._clock(node)

    def _clock(self, node: exp.Expr) -> Expression | None:
        is_bare_call = isinstance(node, exp.Anonymous) and not node.expressions
        name = node.name.lower() if is_bare_call else None
        if isinstance(node, exp.CurrentTimestamp) or name in ("current_timestamp", "now"):
            self.reads_clock = True
            return literal(self._now)
        if isinstance(node, exp.CurrentDate) or name == "current_date":
            self.reads_clock = True
            return functions.to_date(literal(self._now))
        return None

    def _logic(self, node: exp.Expr) -> Expression | None:
        match node:
            case exp.And():
                return And([self._bind(term) for term in node.flatten()])
            case exp.Or():
                return any_of([self._bind(term) for term in node.flatten()])
            case exp.Not():
                return Not(self._bind(node.this))
            case exp.Is(expression=exp.Null()):
                return _negated(node, IsNull(self._bind(node.this)))
            case exp.Is(expression=exp.Boolean() as truth):
                operand = self._bind(node.this)
                return _negated(node, IsTrue(operand if truth.this else Not(operand)))
            case exp.Case():
                return self._case(node)
        return None

    def _case(self, node: exp.Case) -> Expression:
        branches, default = node.args["ifs"], node.args.get("default")
        conditions = [self._bind(branch.this) for branch in branches]
        if node.this:
            subject = self._bind(node.this)
            conditions = [compare("=", subject, value) for value in conditions]
        results = [self._bind(branch.args["true"]) for branch in branches]
        return Case(conditions, [*results, self._bind(default) if default else NULL])

    def _test(self, node: exp.Expr) -> Expression | None:
        match node:
            case _ if type(node) in _COMPARISONS:
                return compare(_COMPARISONS[type(node)], *self._sides(node))
            case exp.NullSafeEQ():
                return not_distinct(*self._sides(node))
            case exp.NullSafeNEQ():
                return Not(not_distinct(*self._sides(node)))
            case exp.Between() if not node.args.get("symmetric"):
                value, low, high = (self._bind(node.args[key]) for key in ("this", "low", "high"))
                return And([compare(">=", value, low), compare("<=", value, high)])
            case exp.In() if node.expressions:
                return is_in(self._bind(node.this), [self._bind(v) for v in node.expressions])
            case exp.Like() | exp.ILike():
                return self._like(node, "\\")
            case exp.Escape(this=exp.Like() | exp.ILike()):
                escape = casts.require_constant_text(self._bind(node.expression), "ESCAPE")
                return self._like(node.this, escape)
        return None

    def _like(self, node: exp.Expr, escape: str) -> Expression:
        ignore_case = isinstance(node, exp.ILike)
        return _negated(node, functions.like(*self._sides(node), escape, ignore_case=ignore_case))

    def _value(self, node: exp.Expr) -> Expression | None:
        match node:
            case _ if type(node) in _OPERATORS:
                return self._operator(_OPERATORS[type(node)], node)
            case exp.IntDiv():
                return functions.divide_whole(*self._sides(node))
            case exp.Neg():
                return functions.negate(self._bind(node.this))
            case exp.Cast() if type(node) is exp.Cast and not node.args.get("format"):
                return cast(self._bind(node.this), parse_type(node.to.sql("spark")))
            case exp.Extract() if node.name.lower() != "second":
                return functions.extract_date_field(node.name.lower(), self._bind(node.expression))
            case exp.Trim():
                kernel = _TRIMS.get(node.args.get("position", ""), pc.utf8_trim)
                characters = self._bind(node.expression) if node.expression else literal(" ")
                return functions.trim(kernel, self._bind(node.this), of=characters)
            case exp.Anonymous():
                return apply_function(node.name.lower(), [self._bind(a) for a in node.expressions])
            case _ if type(node) in _SPECIAL_FORMS:
                name, keys = _SPECIAL_FORMS[type(node)]
                given = filter(None, map(node.args.get, keys))
                return apply_function(name, [self._bind(argument) for argument in given])
        return None

    def _operator(self, operator: str, node: exp.Expr) -> Expression:
        sign = {"+": 1, "-": -1}.get(operator)
        if sign and isinstance(node.expression, exp.Interval):
            count, unit = _interval(node.expression)
            return functions.add_interval(self._bind(node.this), sign * count, unit)
        left, right = self._sides(node)
        if sign and left.type == pa.date32():
            return functions.add_days(left, right if sign > 0 else functions.negate(right))
        return functions.calculate(operator, left, right)

    def _sides(self, node: exp.Expr) -> tuple[Expression, Expression]:
        return self._bind(node.this), self._bind(node.expression)


def _negated(node: exp.Expr, test: Expression) -> Expression:
    return Not(test) if node.args.get("negate") else test


def _names(node: exp.Expr) -> list[str]:
    names: list[str] = []
    while isinstance(node, exp.Dot) and isinstance(node.expression, exp.Identifier):
        names.insert(0, node.expression.name)
        node = node.this
    if not isinstance(node, exp.Column):
        raise _unsupported(node)
    return [part.name for part in node.parts] + names


def _interval(node: exp.Interval) -> tuple[int, str]:
    count, unit = node.this, node.args.get("unit")
    if isinstance(count, exp.Literal) and unit and re.fullmatch(r"-?[0-9]{1,18}", count.name):
        return int(count.name), unit.name
    raise InvalidRequestError("an interval is a whole number and one unit, as in INTERVAL 2 DAYS")


def _unsupported(node: exp.Expr) -> InvalidRequestError:
    if isinstance(node, exp.In):
        return InvalidRequestError("IN takes a list of one or more values")
    name = node.sql_name() if isinstance(node, exp.Func) else node.key.upper()
    return InvalidRequestError(f"this use of {name} is not supported in expressions")
