"""Rewriting a query so that no implicit cast changes a value.

Constants are checked before the query runs. Any other operand is wrapped in a check that fails on
the first value that would change. If a DOUBLE `x` goes into an INTEGER column, it becomes in effect

    CASE WHEN CAST(CAST(x AS INTEGER) AS DOUBLE) = x THEN x ELSE <an error that shows x> END

The same pass turns the text 'infinity', where it is read as a time, into the value that a table
stores for it, since DuckDB's own infinities lie beyond those.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace

import duckdb
from sqlglot import exp

from hudi_flight_engine.errors import HudiError, InvalidRequestError, SchemaMismatchError
from hudi_flight_server.sql.casts.bound_plan import BoundCast, SqlType, find_casts
from hudi_flight_server.sql.casts.exactness import (
    INFINITY_VALUES,
    NUMBERS,
    TEXT,
    TIMESTAMPTZ,
    CastPurpose,
    becomes_text,
    exact_cast_condition,
    is_between_float_and_decimal,
)
from hudi_flight_server.sql.syntax import PARAMETER_COLUMN, replace_node

_VALUE = '"hudi#value"'
"""The name by which checks refer to the value under test."""
_INFINITY = r"\s*([+-]?)inf(inity)?\s*"
_IS_INFINITY = re.compile(_INFINITY, re.IGNORECASE)
_INFINITY_TESTS = ("isinf", "isfinite")
_ALWAYS_EXACT_TEXT = re.compile(r"\d{4}-\d\d-\d\d|-?[1-9]\d{0,6}|0")
"""A plain date or a small integer, which no cast rounds."""
_NUMBER_TIME_OR_NESTED = re.compile(
    r"[\s+-]*[\d.][\d\s._eE+-]*$|\s*(\d+([-/ ]\d+[-/ ]\d+[ T]|:)|[\[{(])"
)
_FAILED_CHECK = re.compile(
    r"""convert string '((?:column "|an implicit cast).*)' to BOOL""", re.DOTALL
)


def rewrite_casts(
    connection: duckdb.DuckDBPyConnection,
    query: exp.Expr,
    tables: Collection[str],
    *,
    feeds_write: bool,
) -> bool:
    """Put the checks in a query's tree, and return whether it needed any change.

    Raises if a constant would change, or if a cast might and has no operand that can be checked.
    """
    _order_unions_by_position(query)
    casts = list(find_casts(connection, query, tables))
    if has_typed_tuples := _add_types_to_tuples(casts):
        casts = list(find_casts(connection, query, tables))

    edits = _TreeEdits()
    constants: dict[_CastCheck, list[exp.Expr]] = defaultdict(list)
    for cast in casts:
        operand = cast.operand
        is_text = operand is not None and operand.unnest().is_string
        if edits.map_infinity(cast) or cast.is_explicit or not (feeds_write or is_text):
            continue
        if cast.is_compared and cast.target.children and becomes_text(cast.source, cast.target):
            raise InvalidRequestError(
                "an implicit cast would compare the numbers or times in a list, struct or tuple "
                "as text; CAST the text on the other side to their type"
            )
        check = _CastCheck.from_cast(cast)
        if operand is None:
            _refuse_if_inexact(check)
        elif is_text or _casts_number_constant(cast):
            constants[check].append(operand)
        else:
            edits.wrap(operand).add_check(check)

    for check in _find_failing_checks(connection, constants):
        edits.replacements += _check_constants(connection, check, constants[check])
    for test in filter(_is_infinity_test, query.walk()):
        edits.wrap(test.expressions[0]).restore_infinities()
    return edits.apply() or has_typed_tuples


def may_need_rewriting(query: exp.Expr) -> bool:
    """Whether a query that feeds no write is worth checking. Most are not, and save the time.

    It is if it has text that a cast might round, or anything that might involve an infinity.
    """
    for node in query.walk():
        if isinstance(node, exp.Literal) and node.is_string:
            text = node.name
            may_round = not (
                isinstance(node.parent, exp.Cast) or _ALWAYS_EXACT_TEXT.fullmatch(text)
            )
            if _IS_INFINITY.fullmatch(text) or (may_round and _NUMBER_TIME_OR_NESTED.match(text)):
                return True
        elif isinstance(node, exp.Cast):
            if node.to.is_type(*exp.DataType.TEMPORAL_TYPES) and not node.this.is_string:
                return True
        elif _is_infinity_test(node):
            return True
    return False


def find_cast_error(duckdb_message: str) -> HudiError | None:
    """Recover our error from DuckDB's message, if it was one of these checks that failed."""
    found = _FAILED_CHECK.search(duckdb_message)
    return _make_error(found[1]) if found else None


def _make_error(message: str) -> HudiError:
    return (SchemaMismatchError if message.startswith("column") else InvalidRequestError)(message)


# Checks


@dataclass(frozen=True)
class _CastCheck:
    """What must hold of the values that go through a cast, and what to say if it does not."""

    source: SqlType
    target: SqlType
    purpose: CastPurpose
    column: str | None

    @classmethod
    def from_cast(cls, cast: BoundCast) -> _CastCheck:
        if _casts_number_constant(cast):
            # Its digits say more than its type, which is DOUBLE if there are many.
            return cls(TEXT, cast.target, CastPurpose.READING, cast.column)
        if cast.column is not None:
            return cls(cast.source, cast.target, CastPurpose.STORING, cast.column)
        operand = cast.operand and cast.operand.unnest()
        is_parameter = isinstance(operand, exp.Column) and operand.name.startswith(PARAMETER_COLUMN)
        is_read = cast.is_compared and (is_parameter or isinstance(operand, exp.Literal))
        purpose = CastPurpose.READING if is_read else CastPurpose.MIXING
        return cls(cast.source, cast.target, purpose, None)

    @property
    def condition(self) -> str | None:
        """SQL in terms of `_VALUE`. None if no value can change."""
        return exact_cast_condition(_VALUE, self.source, self.target, self.purpose)

    @property
    def message(self) -> tuple[str, str]:
        """The error's text before the value, and after it."""
        type = "its type" if self.target.children else self.target
        if self.column is not None:
            advice = "if that is meant, write a CAST"
            return f'column "{self.column}" would change the value ', f" to fit {type}; {advice}"
        advice = "CAST it, or what stands beside it, to the type that you mean"
        return f"an implicit cast to {self.target} would change the value ", f"; {advice}"


def _refuse_if_inexact(check: _CastCheck) -> None:
    if check.condition:
        raise InvalidRequestError(
            f"an implicit cast from {check.source} to {check.target} could change a value in a "
            "UNION, USING or subquery; name the columns there, and CAST them to one type"
        )


def _find_failing_checks(
    connection: duckdb.DuckDBPyConnection, constants: dict[_CastCheck, list[exp.Expr]]
) -> list[_CastCheck]:
    """Find the checks that some constant fails. Those of columns of one type share a query."""
    texts: dict[_CastCheck, set[str]] = defaultdict(set)
    for check, operands in constants.items():
        texts[replace(check, column=None)].update(map(_constant_text, operands))
    changed = {check: _find_changed_texts(connection, check, texts[check]) for check in texts}
    return [
        check
        for check, operands in constants.items()
        if not changed[replace(check, column=None)].isdisjoint(map(_constant_text, operands))
    ]


def _check_constants(
    connection: duckdb.DuckDBPyConnection, check: _CastCheck, operands: list[exp.Expr]
) -> Iterator[tuple[exp.Expr, exp.Expr]]:
    """Raise if a constant would change, unless another type compares it exactly.

    That is so for `day <= '2026-03-15 23:59:59'`. Yields such operands with their replacements.
    """
    changed = _find_changed_texts(connection, check, map(_constant_text, operands))
    if changed and check.purpose is CastPurpose.READING and check.target.id in INFINITY_VALUES:
        to = exp.DataType.build(TIMESTAMPTZ.id, dialect="duckdb")
        for operand in operands:
            if _constant_text(operand) in changed:
                yield operand, exp.Cast(this=operand.copy(), to=to.copy())
        as_timestamp = _CastCheck(TEXT, TIMESTAMPTZ, check.purpose, None)
        changed = _find_changed_texts(connection, as_timestamp, changed)
    if changed:
        before, after = check.message
        raise _make_error(f"{before}{min(changed)[:80]}{after}")


def _find_changed_texts(
    connection: duckdb.DuckDBPyConnection, check: _CastCheck, texts: Iterable[str]
) -> set[str]:
    # In a constant, `\x00` is SQL's way to write a byte, so a BLOB may differ from its text.
    if not (condition := check.condition) or check.target.id == "BLOB":
        return set()
    query = f"SELECT * FROM unnest(?::VARCHAR[]) AS constants({_VALUE}) WHERE NOT ({condition})"
    return {text for (text,) in connection.execute(query, [list(set(texts))]).fetchall()}


def _constant_text(constant: exp.Expr) -> str:
    constant = constant.unnest()
    return f"-{_constant_text(constant.this)}" if isinstance(constant, exp.Neg) else constant.name


def _casts_number_constant(cast: BoundCast) -> bool:
    """Whether it casts a numeric constant to another type of number."""
    return bool(cast.operand and cast.operand.unnest().is_number) and cast.target.id in NUMBERS


def _is_infinity_test(node: exp.Expr) -> bool:
    is_call = isinstance(node, exp.Anonymous) and len(node.expressions) == 1
    return is_call and node.name.lower() in _INFINITY_TESTS


# Preparing the tree


def _order_unions_by_position(query: exp.Expr) -> None:
    """Make a UNION's ORDER BY name columns by number where it repeats their expressions.

    The two copies of such an expression would no longer match once one is rewritten.
    """
    for union in query.find_all(exp.SetOperation):
        order = union.args.get("order")
        for item in order.expressions if order else ():
            for columns in _list_select_columns(union):
                if not isinstance(item.this, exp.Column | exp.Literal) and item.this in columns:
                    item.set("this", exp.Literal.number(columns.index(item.this) + 1))


def _list_select_columns(query: exp.Expr) -> Iterator[list[exp.Expr]]:
    """Yield the columns of those SELECTs of a UNION that have them in the result's order."""
    query = query.unnest()
    if isinstance(query, exp.SetOperation):
        yield from _list_select_columns(query.left)
        if not query.args.get("by_name"):
            yield from _list_select_columns(query.right)
    elif isinstance(query, exp.Select) and not query.is_star:
        yield [column.unalias() for column in query.selects]


def _add_types_to_tuples(casts: list[BoundCast]) -> bool:
    """Give text in a compared tuple the type of its counterpart. Returns whether there was any.

    In `(day, id) = ('2026-03-15', 1)`, DuckDB would make text of the day, and not read the text.
    """
    texts: dict[int, tuple[exp.Expr, SqlType]] = {}
    for cast in casts:
        row = cast.operand
        if cast.is_compared and isinstance(row, exp.Tuple) and row.parent:
            tuples = [one for one in row.parent.iter_expressions() if isinstance(one, exp.Tuple)]
            fields = zip(cast.source.children, cast.target.children, strict=False)
            for number, ((_, own), (_, common)) in enumerate(fields):
                items = [item for one in tuples for item in one.expressions[number : number + 1]]
                if not own.children and becomes_text(own, common):
                    texts |= {id(item): (item, own) for item in items if item.is_string}
    for item, type in texts.values():
        # Unlike a CAST, `coalesce` leaves the conversion implicit, and so it is checked.
        typed_null = exp.Cast(this=exp.null(), to=exp.DataType.build(str(type), dialect="duckdb"))
        item.replace(exp.Anonymous(this="coalesce", expressions=[item.copy(), typed_null]))
    return bool(texts)


# Editing the tree


class _TreeEdits:
    """The changes to a tree, which wait until all of its casts have been seen."""

    def __init__(self) -> None:
        self.replacements: list[tuple[exp.Expr, exp.Expr]] = []
        self._wrappers: dict[int, _OperandWrapper] = {}

    def wrap(self, operand: exp.Expr) -> _OperandWrapper:
        return self._wrappers.setdefault(id(operand), _OperandWrapper(operand))

    def map_infinity(self, cast: BoundCast) -> bool:
        """Where text is read as a time, make 'infinity' the value that a table stores.

        Returns whether the operand is such a constant, which then needs no check.
        """
        if cast.operand is None or cast.source != TEXT or cast.target.id not in INFINITY_VALUES:
            return False
        if not (text := cast.operand.unnest()).is_string:
            self.wrap(cast.operand).map_infinities(cast.target)
        elif found := _IS_INFINITY.fullmatch(text.name):
            first, last = INFINITY_VALUES[cast.target.id]
            stored = exp.Literal.string(first if found[1] == "-" else last)
            self.replacements.append((cast.operand, stored))
            return True
        return False

    def apply(self) -> bool:
        """Make the changes, and return whether there were any."""
        wrappers = [one for one in self._wrappers.values() if one.steps]
        for old, new in self.replacements:
            replace_node(old, new)
        for wrapper in wrappers:
            wrapper.apply()
        return bool(wrappers or self.replacements)


class _OperandWrapper:
    """The steps that an operand's values will pass through. Each is SQL in terms of `_VALUE`."""

    def __init__(self, operand: exp.Expr) -> None:
        self._operand = operand
        self.steps: list[str] = []

    def add_check(self, check: _CastCheck) -> None:
        """Pass on each value that survives the cast, and fail the query at any other."""
        is_stored = check.condition and check.column
        if is_stored and is_between_float_and_decimal(check.source, check.target):
            # By way of text: DuckDB's own cast of the double 0.1 to a long decimal ends in 555.
            self._add_step(f"CAST({_VALUE} AS VARCHAR)")
            check = replace(check, source=TEXT)
        if condition := check.condition:
            before, after = (exp.Literal.string(part).sql("duckdb") for part in check.message)
            # A failing cast carries the message. `error()` is volatile, so some clauses refuse it.
            failure = f"CAST({before} || left(CAST({_VALUE} AS VARCHAR), 80) || {after} AS BOOLEAN)"
            self._add_step(f"CASE WHEN {condition} THEN {_VALUE} WHEN {failure} THEN NULL END")

    def map_infinities(self, to: SqlType) -> None:
        """Turn text that says infinity into the text of the value that a table stores."""
        first, last = INFINITY_VALUES[to.id]
        is_infinity = f"regexp_full_match({_VALUE}, '{_INFINITY}', 'i')"
        stored = f"CASE WHEN contains({_VALUE}, '-') THEN '{first}' ELSE '{last}' END"
        self._add_step(f"CASE WHEN {is_infinity} THEN {stored} ELSE {_VALUE} END")

    def restore_infinities(self) -> None:
        """Let `isinf` and `isfinite` see stored infinities, by turning each value into a double.

        They take numbers too, but no number prints as one of the stored times does.
        """
        stored = ", ".join(f"'{text}'" for pair in INFINITY_VALUES.values() for text in pair)
        is_infinite = f"CAST({_VALUE} AS VARCHAR) IN ({stored}) OR isinf({_VALUE})"
        self._add_step(
            f"CASE WHEN {is_infinite} THEN 'inf'::DOUBLE WHEN {_VALUE} IS NOT NULL THEN 0 END"
        )

    def apply(self) -> None:
        """Replace the operand by `list_transform([operand], lambda value: step)[1]`.

        A step names its value many times, and this way the operand is still evaluated only once.
        """
        operand = self._operand
        is_selected = isinstance(operand.parent, exp.Select) and operand.arg_key == "expressions"
        name = operand.unnest().output_name if is_selected else ""
        wrapped = exp.Anonymous(this="list_extract")
        replace_node(
            operand, exp.alias_(wrapped, name, quoted=True, copy=False) if name else wrapped
        )
        values = exp.Anonymous(this="list_value", expressions=[operand])
        for step in self.steps:
            function = exp.Var(this=f"lambda {_VALUE}: {step}")
            values = exp.Anonymous(this="list_transform", expressions=[values, function])
        wrapped.set("expressions", [values, exp.Literal.number(1)])

    def _add_step(self, step: str) -> None:
        if step not in self.steps:  # the plan may show one operand's cast several times
            self.steps.append(step)
