"""Turns SQL text into the typed tree.

sqlglot parses the text. Binding then resolves its names against a schema, and checks its types.
"""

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
from hudi_flight_engine.expr.casts import cast, require_constant_text
from hudi_flight_engine.expr.conditions import (
    And,
    Case,
    IsNull,
    IsTrue,
    Not,
    compare,
    is_in,
    logical_or,
    not_distinct,
)
from hudi_flight_engine.expr.functions import (
    add_days,
    add_interval,
    apply_function,
    apply_operator,
    divide_integers,
    extract_date_field,
    like,
    negate,
    to_date,
    trim,
)
from hudi_flight_engine.expr.tree import NULL, Expression, NumberLiteral, find_column, literal
from hudi_flight_engine.expr.types import pc
from hudi_flight_engine.schema.column_types import parse_type

# Keeps binding and evaluation well inside Python's stack. Chains of AND and OR count as one level.
_MAX_DEPTH = 64
_TOO_DEEP = "the expression is nested too deeply"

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
    """Binds expressions over one schema, all with the same current time.

    Each `_bind_*` method handles one family of syntax nodes, and returns None for any other.
    `reads_clock` says whether any expression so far has used the current time.
    """

    def __init__(self, schema: pa.Schema, now: datetime | None) -> None:
        self._schema = schema
        self._now = now or datetime.now(UTC)
        self.reads_clock = False
        self._depth = 0

    def bind_sql(self, sql: str) -> Expression:
        return self._bind(_parse_sql(sql))

    def bind_tree(self, tree: exp.Expr) -> Expression:
        return self._bind(tree)

    def _bind(self, node: exp.Expr) -> Expression:
        if self._depth == _MAX_DEPTH:
            raise InvalidRequestError(_TOO_DEEP)
        self._depth += 1
        try:
            node = node.unnest() if isinstance(node, exp.Paren) else node
            bound = (
                self._bind_leaf(node)
                or self._bind_logic(node)
                or self._bind_comparison(node)
                or self._bind_value(node)
            )
        finally:
            self._depth -= 1
        if bound is None:
            raise _unsupported(node)
        return bound

    def _bind_leaf(self, node: exp.Expr) -> Expression | None:
        match node:
            case exp.Column() | exp.Dot():
                return find_column(_column_names(node), self._schema)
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
        return self._bind_clock(node)

    def _bind_clock(self, node: exp.Expr) -> Expression | None:
        is_bare_call = isinstance(node, exp.Anonymous) and not node.expressions
        name = node.name.lower() if is_bare_call else None
        if isinstance(node, exp.CurrentTimestamp) or name in ("current_timestamp", "now"):
            self.reads_clock = True
            return literal(self._now)
        if isinstance(node, exp.CurrentDate) or name == "current_date":
            self.reads_clock = True
            return to_date(literal(self._now))
        return None

    def _bind_logic(self, node: exp.Expr) -> Expression | None:
        match node:
            case exp.And():
                return And([self._bind(term) for term in node.flatten()])
            case exp.Or():
                return logical_or([self._bind(term) for term in node.flatten()])
            case exp.Not():
                return Not(self._bind(node.this))
            case exp.Is(expression=exp.Null()):
                return _negate_if_marked(node, IsNull(self._bind(node.this)))
            case exp.Is(expression=exp.Boolean() as truth):
                operand = self._bind(node.this)
                return _negate_if_marked(node, IsTrue(operand if truth.this else Not(operand)))
            case exp.Case():
                return self._bind_case(node)
        return None

    def _bind_case(self, node: exp.Case) -> Expression:
        branches, default = node.args["ifs"], node.args.get("default")
        conditions = [self._bind(branch.this) for branch in branches]
        if node.this:
            subject = self._bind(node.this)
            conditions = [compare("=", subject, value) for value in conditions]
        results = [self._bind(branch.args["true"]) for branch in branches]
        return Case(conditions, [*results, self._bind(default) if default else NULL])

    def _bind_comparison(self, node: exp.Expr) -> Expression | None:
        match node:
            case _ if type(node) in _COMPARISONS:
                return compare(_COMPARISONS[type(node)], *self._bind_operands(node))
            case exp.NullSafeEQ():
                return not_distinct(*self._bind_operands(node))
            case exp.NullSafeNEQ():
                return Not(not_distinct(*self._bind_operands(node)))
            case exp.Between() if not node.args.get("symmetric"):
                value, low, high = (self._bind(node.args[key]) for key in ("this", "low", "high"))
                return And([compare(">=", value, low), compare("<=", value, high)])
            case exp.In() if node.expressions:
                return is_in(self._bind(node.this), [self._bind(v) for v in node.expressions])
            case exp.Like() | exp.ILike():
                return self._bind_like(node, "\\")
            case exp.Escape(this=exp.Like() | exp.ILike()):
                escape = require_constant_text(self._bind(node.expression), "ESCAPE")
                return self._bind_like(node.this, escape)
        return None

    def _bind_like(self, node: exp.Expr, escape: str) -> Expression:
        ignore_case = isinstance(node, exp.ILike)
        return _negate_if_marked(
            node, like(*self._bind_operands(node), escape, ignore_case=ignore_case)
        )

    def _bind_value(self, node: exp.Expr) -> Expression | None:
        match node:
            case _ if type(node) in _OPERATORS:
                return self._bind_operator(_OPERATORS[type(node)], node)
            case exp.IntDiv():
                return divide_integers(*self._bind_operands(node))
            case exp.Neg():
                return negate(self._bind(node.this))
            case exp.Cast() if type(node) is exp.Cast and not node.args.get("format"):
                return cast(self._bind(node.this), parse_type(node.to.sql("spark")))
            case exp.Extract() if node.name.lower() != "second":
                return extract_date_field(node.name.lower(), self._bind(node.expression))
            case exp.Trim():
                kernel = _TRIMS.get(node.args.get("position", ""), pc.utf8_trim)
                characters = self._bind(node.expression) if node.expression else literal(" ")
                return trim(kernel, self._bind(node.this), of=characters)
            case exp.Anonymous():
                return apply_function(node.name.lower(), [self._bind(a) for a in node.expressions])
            case _ if type(node) in _SPECIAL_FORMS:
                name, keys = _SPECIAL_FORMS[type(node)]
                given = filter(None, map(node.args.get, keys))
                return apply_function(name, [self._bind(argument) for argument in given])
        return None

    def _bind_operator(self, operator: str, node: exp.Expr) -> Expression:
        sign = {"+": 1, "-": -1}.get(operator)
        if sign and isinstance(node.expression, exp.Interval):
            count, unit = _parse_interval(node.expression)
            return add_interval(self._bind(node.this), sign * count, unit)
        left, right = self._bind_operands(node)
        if sign and left.type == pa.date32():
            return add_days(left, right if sign > 0 else negate(right))
        return apply_operator(operator, left, right)

    def _bind_operands(self, node: exp.Expr) -> tuple[Expression, Expression]:
        return self._bind(node.this), self._bind(node.expression)


def _negate_if_marked(node: exp.Expr, test: Expression) -> Expression:
    """Apply the NOT that sqlglot records as a flag on a node, as in `NOT LIKE`."""
    return Not(test) if node.args.get("negate") else test


def _column_names(node: exp.Expr) -> list[str]:
    names: list[str] = []
    while isinstance(node, exp.Dot) and isinstance(node.expression, exp.Identifier):
        names.insert(0, node.expression.name)
        node = node.this
    if not isinstance(node, exp.Column):
        raise _unsupported(node)
    return [part.name for part in node.parts] + names


def _parse_interval(node: exp.Interval) -> tuple[int, str]:
    count, unit = node.this, node.args.get("unit")
    if isinstance(count, exp.Literal) and unit and re.fullmatch(r"-?[0-9]{1,18}", count.name):
        return int(count.name), unit.name
    raise InvalidRequestError("an interval is a whole number and one unit, as in INTERVAL 2 DAYS")


def _unsupported(node: exp.Expr) -> InvalidRequestError:
    if isinstance(node, exp.In):
        return InvalidRequestError("IN takes a list of one or more values")
    name = node.sql_name() if isinstance(node, exp.Func) else node.key.upper()
    return InvalidRequestError(f"this use of {name} is not supported in expressions")


# Parsing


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
        raise InvalidRequestError(_TOO_DEEP) from None
    if len(trees) != 1 or trees[0] is None:
        raise InvalidRequestError(f"expected one SQL expression, not {sql[:100]!r}")
    return trees[0]


def _explain_parse_error(error: ParseError, sql: str) -> str:
    if isinstance(error.__cause__, RecursionError):
        return _TOO_DEEP
    # sqlglot's own message has terminal colours and names its classes.
    token = error.errors[0].get("highlight") if error.errors else None
    location = f" near {token[:50]!r}" if token else ""
    return f"syntax error{location} in {sql[:100]!r}"
