"""A query in which no implicit cast changes a value, and `infinity` is what a table stores.

Constants are checked before the query runs. Any other operand gets a check that fails on the first
value that would change. A query that feeds no write has only its text constants checked.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace

import duckdb
from sqlglot import exp

from hudi_flight_engine.errors import HudiError, InvalidRequestError, SchemaMismatchError
from hudi_flight_server.sql.casts.bound_plan import BoundCast, SqlType, bound_casts
from hudi_flight_server.sql.casts.exactness import (
    ENDS,
    INSTANT,
    NUMBERS,
    TEXT,
    Use,
    becomes_text,
    meet_as_text,
    unchanged,
)
from hudi_flight_server.sql.syntax import PARAMETER_COLUMN, render

_VALUE = '"hudi#value"'
_INFINITY = r"\s*([+-]?)inf(inity)?\s*"
_IS_INFINITY = re.compile(_INFINITY, re.IGNORECASE)
_SAFE_TEXT = re.compile(r"\d{4}-\d\d-\d\d|-?[1-9]\d{0,6}|0")
_NUMBER_TIME_OR_NESTED = re.compile(
    r"[\s+-]*[\d.][\d\s._eE+-]*$|\s*(\d+([-/ ]\d+[-/ ]\d+[ T]|:)|[\[{(])"
)
_INFINITY_TESTS = ("isinf", "isfinite")
_FAILURE = re.compile(r"""convert string '((?:column "|an implicit cast).*)' to BOOL""", re.DOTALL)


@dataclass(frozen=True)
class _Check:
    source: SqlType
    target: SqlType
    use: Use
    column: str | None

    @property
    def condition(self) -> str | None:
        return unchanged(_VALUE, self.source, self.target, self.use)

    @property
    def message(self) -> tuple[str, str]:
        """What comes before the value, and after it."""
        type = "its type" if self.target.children else self.target
        if self.column is not None:
            advice = "if that is meant, write a CAST"
            return f'column "{self.column}" would change the value ', f" to fit {type}; {advice}"
        advice = "CAST it, or what stands beside it, to the type that you mean"
        return f"an implicit cast to {self.target} would change the value ", f"; {advice}"


def may_need_rewriting(query: exp.Expr) -> bool:
    """For a query that feeds no write. Most need none, and are spared the time."""
    for node in query.walk():
        if isinstance(node, exp.Literal) and node.is_string:
            is_read = not isinstance(node.parent, exp.Cast) and not _SAFE_TEXT.fullmatch(node.name)
            if _IS_INFINITY.fullmatch(node.name) or (
                is_read and _NUMBER_TIME_OR_NESTED.match(node.name)
            ):
                return True
        elif isinstance(node, exp.Cast):
            if node.to.is_type(*exp.DataType.TEMPORAL_TYPES) and not node.this.is_string:
                return True
        elif _is_infinity_test(node):
            return True
    return False


def rewritten(
    connection: duckdb.DuckDBPyConnection,
    query: exp.Expr,
    tables: Collection[str],
    *,
    is_written: bool,
) -> str | None:
    """The SQL to run in place of the query's; None if that can stay. Raises for a constant.

    The tree may be changed.
    """
    _order_by_position(query)
    edits = _Edits()
    constants: dict[_Check, list[exp.Expr]] = defaultdict(list)
    casts = list(bound_casts(connection, query, tables))
    if has_typed_tuples := _type_tuples(casts):
        casts = list(bound_casts(connection, query, tables))
    for cast in casts:
        operand = cast.operand
        is_text = operand is not None and operand.unnest().is_string
        if edits.map_infinity(cast) or cast.is_explicit or not (is_written or is_text):
            continue
        check = _check_of(cast)
        if cast.is_compared and cast.target.children and becomes_text(cast.source, cast.target):
            raise InvalidRequestError(
                "an implicit cast would compare the numbers or times in a list, struct or tuple "
                "as text; CAST the text on the other side to their type"
            )
        if operand is None:
            _refuse_if_inexact(check)
        elif is_text or _is_number(cast):
            constants[check].append(operand)
        else:
            edits.wrapper(operand).check(check)
    for check, operands in constants.items():
        edits.replacements += _check_constants(connection, check, operands)
    for test in filter(_is_infinity_test, query.walk()):
        edits.wrapper(test.expressions[0]).restore_infinities()
    return render(query, copy=False) if edits.apply() or has_typed_tuples else None


def as_cast_error(text: str) -> HudiError | None:
    """The error for DuckDB's message, if one of our checks raised it."""
    found = _FAILURE.search(text)
    return _error(found[1]) if found else None


def _error(message: str) -> HudiError:
    return (SchemaMismatchError if message.startswith("column") else InvalidRequestError)(message)


def _order_by_position(query: exp.Expr) -> None:
    """A UNION's ORDER BY may repeat a column's expression, which would not match once rewritten."""
    for union in query.find_all(exp.SetOperation):
        order = union.args.get("order")
        for item in order.expressions if order else ():
            for columns in _column_lists(union):
                if not isinstance(item.this, exp.Column | exp.Literal) and item.this in columns:
                    item.set("this", exp.Literal.number(columns.index(item.this) + 1))


def _column_lists(query: exp.Expr) -> Iterator[list[exp.Expr]]:
    """Those of a UNION's SELECTs whose columns stand where the result's do."""
    query = query.unnest()
    if isinstance(query, exp.SetOperation):
        yield from _column_lists(query.left)
        if not query.args.get("by_name"):
            yield from _column_lists(query.right)
    elif isinstance(query, exp.Select) and not query.is_star:
        yield [column.unalias() for column in query.selects]


def _type_tuples(casts: list[BoundCast]) -> bool:
    """In `(day, id) = ('2026-03-15', 1)`, DuckDB would make text of the day, not read the text."""
    texts: dict[int, tuple[exp.Expr, SqlType]] = {}
    for cast in casts:
        row = cast.operand
        if cast.is_compared and isinstance(row, exp.Tuple) and row.parent:
            others = [one for one in row.parent.iter_expressions() if isinstance(one, exp.Tuple)]
            fields = zip(cast.source.children, cast.target.children, strict=False)
            for number, ((_, own), (_, common)) in enumerate(fields):
                items = [item for one in others for item in one.expressions[number : number + 1]]
                if not own.children and becomes_text(own, common):
                    texts |= {id(item): (item, own) for item in items if item.is_string}
    for item, type in texts.values():
        typed = exp.Cast(this=exp.null(), to=exp.DataType.build(str(type), dialect="duckdb"))
        item.replace(exp.Anonymous(this="coalesce", expressions=[item.copy(), typed]))
    return bool(texts)


def _check_of(cast: BoundCast) -> _Check:
    if _is_number(cast):  # its digits say more than its type, which is DOUBLE if there are many
        return _Check(TEXT, cast.target, Use.READING, cast.column)
    if cast.column is not None:
        return _Check(cast.source, cast.target, Use.STORING, cast.column)
    operand = cast.operand and cast.operand.unnest()
    is_parameter = isinstance(operand, exp.Column) and operand.name.startswith(PARAMETER_COLUMN)
    is_read = cast.is_compared and (is_parameter or isinstance(operand, exp.Literal))
    return _Check(cast.source, cast.target, Use.READING if is_read else Use.MIXING, None)


def _refuse_if_inexact(check: _Check) -> None:
    if check.condition:
        raise InvalidRequestError(
            f"an implicit cast from {check.source} to {check.target} could change a value in a "
            "UNION, USING or subquery; name the columns there, and CAST them to one type"
        )


def _check_constants(
    connection: duckdb.DuckDBPyConnection, check: _Check, operands: list[exp.Expr]
) -> Iterator[tuple[exp.Expr, exp.Expr]]:
    """Gives the replacements for those that can be compared exactly in another type."""
    changed = _changed(connection, check, map(_text_of, operands))
    if changed and check.use is Use.READING and check.target.id in ENDS:  # day <= '... 23:59:59'
        to = exp.DataType.build(INSTANT.id, dialect="duckdb")
        for operand in operands:
            if _text_of(operand) in changed:
                yield operand, exp.Cast(this=operand.copy(), to=to.copy())
        changed = _changed(connection, _Check(TEXT, INSTANT, check.use, None), changed)
    if changed:
        before, after = check.message
        raise _error(f"{before}{min(changed)[:80]}{after}")


def _changed(
    connection: duckdb.DuckDBPyConnection, check: _Check, texts: Iterable[str]
) -> set[str]:
    # In a constant, `\x00` is SQL's way to write a byte.
    if not (condition := check.condition) or check.target.id == "BLOB":
        return set()
    query = f"SELECT * FROM unnest(?::VARCHAR[]) AS constants({_VALUE}) WHERE NOT ({condition})"
    return {text for (text,) in connection.execute(query, [list(set(texts))]).fetchall()}


def _text_of(constant: exp.Expr) -> str:
    constant = constant.unnest()
    return f"-{_text_of(constant.this)}" if isinstance(constant, exp.Neg) else constant.name


def _is_infinity_test(node: exp.Expr) -> bool:
    is_call = isinstance(node, exp.Anonymous) and len(node.expressions) == 1
    return is_call and node.name.lower() in _INFINITY_TESTS


def _is_number(cast: BoundCast) -> bool:
    """Whether it casts a numeric constant to another type of number."""
    return bool(cast.operand and cast.operand.unnest().is_number) and cast.target.id in NUMBERS


class _Edits:
    """The changes to a tree, which wait until all of its casts have been seen."""

    def __init__(self) -> None:
        self.replacements: list[tuple[exp.Expr, exp.Expr]] = []
        self._wrappers: dict[int, _Wrapper] = {}

    def wrapper(self, operand: exp.Expr) -> "_Wrapper":
        return self._wrappers.setdefault(id(operand), _Wrapper(operand))

    def map_infinity(self, cast: BoundCast) -> bool:
        """For text that is read as a time. Returns whether it is a constant that was replaced."""
        if cast.operand is None or cast.source != TEXT or cast.target.id not in ENDS:
            return False
        if not (text := cast.operand.unnest()).is_string:
            self.wrapper(cast.operand).map_infinities(cast.target)
        elif found := _IS_INFINITY.fullmatch(text.name):
            end = ENDS[cast.target.id][found[1] != "-"]
            self.replacements.append((cast.operand, exp.Literal.string(end)))
            return True
        return False

    def apply(self) -> bool:
        """Returns whether there were any."""
        wrappers = [one for one in self._wrappers.values() if one.steps]
        for old, new in self.replacements:
            old.replace(new)
        for wrapper in wrappers:
            wrapper.apply()
        return bool(wrappers or self.replacements)


class _Wrapper:
    """Steps that the values of an operand pass through. Each is SQL in terms of `_VALUE`."""

    def __init__(self, operand: exp.Expr) -> None:
        self._operand = operand
        self.steps: dict[str, None] = {}

    def check(self, check: _Check) -> None:
        if check.condition and check.column and meet_as_text(check.source, check.target):
            # DuckDB's own cast of the double 0.1 to a long decimal ends in 555.
            self.steps[f"CAST({_VALUE} AS VARCHAR)"] = None
            check = replace(check, source=TEXT)
        if condition := check.condition:
            before, after = (exp.Literal.string(part).sql("duckdb") for part in check.message)
            # A failing cast carries the message. `error()` is volatile, so some clauses refuse it.
            failure = f"CAST({before} || left(CAST({_VALUE} AS VARCHAR), 80) || {after} AS BOOLEAN)"
            self.steps[f"CASE WHEN {condition} THEN {_VALUE} WHEN {failure} THEN NULL END"] = None

    def map_infinities(self, to: SqlType) -> None:
        first, last = ENDS[to.id]
        is_infinity = f"regexp_full_match({_VALUE}, '{_INFINITY}', 'i')"
        end = f"CASE WHEN contains({_VALUE}, '-') THEN '{first}' ELSE '{last}' END"
        self.steps[f"CASE WHEN {is_infinity} THEN {end} ELSE {_VALUE} END"] = None

    def restore_infinities(self) -> None:
        """For `isinf` and `isfinite`, which also take numbers. No number prints as an end does."""
        ends = ", ".join(f"'{end}'" for pair in ENDS.values() for end in pair)
        is_end = f"CAST({_VALUE} AS VARCHAR) IN ({ends})"
        infinite = f"{is_end} OR isinf({_VALUE})"
        self.steps[
            f"CASE WHEN {infinite} THEN 'inf'::DOUBLE WHEN {_VALUE} IS NOT NULL THEN 0 END"
        ] = None

    def apply(self) -> None:
        """As functions of a list of one value, so that the operand is evaluated once."""
        operand = self._operand
        is_named = isinstance(operand.parent, exp.Select) and operand.arg_key == "expressions"
        whole = exp.Anonymous(this="list_extract")
        name = operand.unnest().output_name if is_named else ""
        operand.replace(exp.alias_(whole, name, quoted=True, copy=False) if name else whole)
        values = exp.Anonymous(this="list_value", expressions=[operand])
        for step in self.steps:
            function = exp.Var(this=f"lambda {_VALUE}: {step}")
            values = exp.Anonymous(this="list_transform", expressions=[values, function])
        whole.set("expressions", [values, exp.Literal.number(1)])
