"""Filters and SET clauses: from SQL text to the typed tree.

The entry points are `Predicate` for a filter, and `Assignments` for the SET of an update. `parsing`
gives a syntax tree. `ExpressionBinder` then resolves its names against a schema, and checks its
types.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from itertools import pairwise
from typing import Any

import pyarrow as pa
from sqlglot import exp

from hudi_flight_engine.arrow.arrays import with_columns
from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.expr.casts import (
    cast,
    cast_implicitly,
    is_text_literal,
    require_constant_text,
)
from hudi_flight_engine.expr.conditions import (
    And,
    Case,
    IsNull,
    IsTrue,
    Not,
    compare,
    is_in,
    is_in_values,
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
from hudi_flight_engine.expr.parsing import TOO_DEEP, is_bare_expression, parse_expression
from hudi_flight_engine.expr.tree import (
    NULL,
    TRUE,
    ColumnFinder,
    ColumnReference,
    Expression,
    NumberLiteral,
    Ranges,
    literal,
    select_batches,
)
from hudi_flight_engine.expr.types import Values, describe_type, is_ordered_type, pc, promote_types
from hudi_flight_engine.runtime.cache import cached_property
from hudi_flight_engine.schema.column_types import parse_type
from hudi_flight_engine.schema.columns import ColumnPath

_TERM_OPERATORS: dict[str, Callable[[Expression, Expression], Expression]] = {
    **{operator: partial(compare, operator) for operator in ("=", "!=", "<", "<=", ">", ">=")},
    "==": partial(compare, "="),
    "<>": partial(compare, "!="),
    "like": like,
    "not like": lambda column, pattern: Not(like(column, pattern)),
}
_LIST_OPERATORS = ("in", "not in")

# Keeps binding and evaluation well inside Python's stack. Chains of AND and OR count as one level.
_MAX_DEPTH = 64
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


class Predicate:
    """A condition on rows. It holds no state, so threads can share it."""

    def __init__(self, condition: Expression, *, reads_clock: bool = False) -> None:
        self._condition = IsTrue(condition)
        #: Whether the same text would match other rows at another time.
        self.reads_clock = reads_clock
        #: The type of each column and struct field that it reads.
        self.types: Mapping[ColumnPath, pa.DataType] = condition.reads
        #: The top-level columns that `evaluate` needs.
        self.columns: frozenset[str] = frozenset(path[0] for path in condition.reads)

    @cached_property
    def paths(self) -> frozenset[ColumnPath]:
        """The columns and struct fields whose ranges `may_match` can use."""
        return frozenset(path for path, type in self.types.items() if is_ordered_type(type))

    def evaluate(self, rows: pa.Table) -> pa.ChunkedArray[Any]:
        """Return, for each row, whether it matches. The result has no nulls."""
        masks = [self._condition.evaluate(batch) for batch in select_batches(rows, self.columns)]
        return pa.chunked_array(masks, pa.bool_())

    def may_match(self, ranges: Ranges) -> bool:
        """Return False only if no row within the ranges can match. A missing path is unknown."""
        return self._condition.possible_outcomes(ranges).true

    def only_values(self, path: ColumnPath) -> pa.Array[Any] | None:
        """Return the values that a matching row can have in a column, if the filter lists them."""
        return self._condition.only_values(path, True)


def parse_filter(
    filter: str | Sequence[Sequence[object]], schema: pa.Schema, *, now: datetime | None = None
) -> Predicate:
    """Parse and type-check a filter: SQL text, or a list of `[column, operator, value]`.

    `now` replaces the clock behind `current_timestamp`.
    """
    try:
        if isinstance(filter, str):
            binder = ExpressionBinder(schema, now)
            condition = binder.bind_sql(filter)
            return Predicate(condition, reads_clock=binder.reads_clock)
        columns = ColumnFinder(schema)
        return Predicate(And([_bind_term(term, columns) for term in filter] or [TRUE]))
    except InvalidRequestError as error:
        raise InvalidRequestError(f"bad filter: {error}") from error


def bind_filter(conditions: Sequence[exp.Expr], schema: pa.Schema) -> Predicate:
    """Type-check a filter that is parsed already: sqlglot conditions that must all hold."""
    binder = ExpressionBinder(schema, None)
    bound = [binder.bind_tree(condition) for condition in conditions]
    return Predicate(And(bound or [TRUE]), reads_clock=binder.reads_clock)


def _bind_term(term: Sequence[object], columns: ColumnFinder) -> Expression:
    match term:
        case [str(name), str(operator), value]:
            column = columns.find(columns.split_name(name))
            return _bind_term_operator(column, operator.lower(), value)
    raise InvalidRequestError(f"each term must be [column, operator, value], not {term!r:.100}")


def _bind_term_operator(column: Expression, operator: str, value: object) -> Expression:
    if operator in _TERM_OPERATORS:
        if value is None:
            raise InvalidRequestError("no value compares with null; use IS NULL in a SQL filter")
        return _TERM_OPERATORS[operator](column, literal(value))
    if operator not in _LIST_OPERATORS:
        known = ", ".join([*_TERM_OPERATORS, *_LIST_OPERATORS])
        raise InvalidRequestError(f'no operator "{operator}"; use one of {known}')
    if not isinstance(value, list | tuple | set | frozenset):
        raise InvalidRequestError(f'"{operator}" takes a list of values')
    found = is_in_values(column, list(value))
    return found if operator == "in" else Not(found)


class Assignments:
    """The new values that an update gives to columns and struct fields."""

    def __init__(self, values: Mapping[ColumnPath, Expression]) -> None:
        self._values = values
        self._structs = {path[:depth] for path in values for depth in range(1, len(path))}
        #: What is assigned to, with dots before struct fields.
        self.targets: frozenset[str] = frozenset(".".join(path) for path in values)
        reads = [path for value in values.values() for path in value.reads]
        #: The top-level columns that `apply` needs.
        self.columns: frozenset[str] = frozenset(path[0] for path in [*values, *reads])

    def apply(self, rows: pa.Table) -> pa.Table:
        """Return the table with the targets replaced. Every expression sees the old row."""
        old = select_batches(rows, self.columns)
        new = {}
        for name in dict.fromkeys(path[0] for path in self._values):
            field = rows.schema.field(name)
            chunks = [self._new_values((name,), field, batch) for batch in old]
            new[name] = pa.chunked_array(chunks, field.type)
        return with_columns(rows, new)

    def _new_values(
        self, path: ColumnPath, field: pa.Field[pa.DataType], rows: pa.RecordBatch
    ) -> Values:
        values: Values
        if path in self._values:
            with _naming_target(".".join(path)):
                values = self._values[path].evaluate(rows)
        elif isinstance(field.type, pa.StructType) and path in self._structs:
            # As in Spark, setting a field of a null struct makes a struct.
            children = [self._new_values((*path, child.name), child, rows) for child in field.type]
            values = pa.StructArray.from_arrays(children, fields=list(field.type))
        else:
            values = ColumnReference(path, field.type).evaluate(rows)
        if values.null_count and not field.nullable:
            raise InvalidRequestError(f'"{".".join(path)}" cannot be null')
        return values if values.type == field.type else values.cast(field.type)


def parse_assignments(
    set: Mapping[str, str], schema: pa.Schema, *, now: datetime | None = None
) -> Assignments:
    """Parse and type-check an update. `now` replaces the clock behind `current_timestamp`."""
    if not set:
        raise InvalidRequestError("an update must set at least one column")
    binder, columns = ExpressionBinder(schema, now), ColumnFinder(schema)
    values: dict[ColumnPath, Expression] = {}
    for name, sql in set.items():
        with _naming_target(name):
            if not isinstance(sql, str):
                raise InvalidRequestError(f"give a SQL expression as a string, not {sql!r:.100}")
            # Callers match targets against key columns, so another case must not slip through.
            target = columns.find(columns.split_name(name), ignore_case=False)
            values[target.path] = _cast_for_column(binder.bind_sql(sql), target.reads[target.path])
    for outer, inner in pairwise(sorted(values)):
        if inner[: len(outer)] == outer:
            raise InvalidRequestError(f'cannot set both "{".".join(outer)}" and a field of it')
    return Assignments(values)


def evaluate_constant(sql: str, to: pa.DataType, now: datetime) -> pa.Scalar[Any]:
    """Evaluate an expression that names no column, as a value for a column of the type `to`."""
    value = _cast_for_column(ExpressionBinder(pa.schema([]), now).bind_sql(sql), to)
    # Its text is kept, and must be safe to print inside a statement.
    if not is_bare_expression(sql):
        raise InvalidRequestError("write it with no comment or semicolon")
    values: pa.Array[Any] = value.evaluate(pa.record_batch({"": pa.nulls(1)}))
    scalar: pa.Scalar[Any] = values.cast(to)[0]
    return scalar


@contextmanager
def _naming_target(name: str) -> Iterator[None]:
    """Add the name of the column that is being set to any error."""
    try:
        yield
    except InvalidRequestError as error:
        raise InvalidRequestError(f'cannot set "{name}": {error}') from error


def _cast_for_column(value: Expression, to: pa.DataType) -> Expression:
    """Convert a value to its column's type. A literal may be parsed, and anything made text."""
    if not (is_text_literal(value) or to == pa.string()):
        try:
            promote_types([value.type, to])
        except InvalidRequestError:
            raise InvalidRequestError(
                f"it is {describe_type(to)} and the value is {describe_type(value.type)}; use CAST"
            ) from None
    return cast_implicitly(value, to)


# Binding


class ExpressionBinder:
    """Binds expressions over one schema, all with the same current time.

    Each `_bind_*` method handles one family of syntax nodes, and returns None for any other.
    `reads_clock` says whether any expression so far has used the current time.
    """

    def __init__(self, schema: pa.Schema, now: datetime | None) -> None:
        self._columns = ColumnFinder(schema)
        self._now = now or datetime.now(UTC)
        self.reads_clock = False
        self._depth = 0
        self._values: Mapping[str, Sequence[object]] = {}

    def bind_sql(self, sql: str) -> Expression:
        tree, self._values = parse_expression(sql)
        return self._bind(tree)

    def bind_tree(self, tree: exp.Expr) -> Expression:
        return self._bind(tree)

    def _bind(self, node: exp.Expr) -> Expression:
        if self._depth == _MAX_DEPTH:
            raise InvalidRequestError(TOO_DEEP)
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
                return self._columns.find(_column_names(node))
            case exp.Placeholder() if len(self._values.get(node.name, ())) == 1:
                return literal(self._values[node.name][0])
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
            case exp.In(expressions=[exp.Placeholder(name=name)]) if name in self._values:
                return is_in_values(self._bind(node.this), self._values[name])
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
