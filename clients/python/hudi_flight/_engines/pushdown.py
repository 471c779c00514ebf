"""Pushdown."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Any, TypeAlias

import pyarrow as pa
from pyarrow import flight

from hudi_flight._download import Batches
from hudi_flight._transport import Transport
from hudi_flight.protocol.requests import Filter, ReadRequest

ALL_ROWS = 2**61
"""A limit that drops nothing, and that every engine accepts."""


@dataclass(frozen=True)
class PinnedScan:
    transport: Transport
    schema: pa.Schema
    parts: Sequence[ReadRequest]
    """What the tickets of the scan's endpoints say."""

    def batches(
        self, columns: Iterable[str] | None = None, condition: Node = None, limit: int | None = None
    ) -> Batches:
        """Rows that the condition rules out may be missing, but the caller must still apply it.

        The limit counts rows before the condition.
        """
        names = self.schema.names if columns is None else list(dict.fromkeys(columns))
        sql = to_sql(condition, self.schema) if limit is None else None
        requests = [self._narrowed(part, names, sql, limit) for part in self.parts]
        tickets = [flight.Ticket(request.encode()) for request in requests]
        with closing(self.transport.read(*tickets)) as batches:
            for batch in batches:
                if limit is not None and limit <= batch.num_rows:
                    yield batch.slice(0, limit).select(names)
                    return
                limit = None if limit is None else limit - batch.num_rows
                yield batch.select(names)

    def _narrowed(
        self, part: ReadRequest, names: list[str], sql: str | None, limit: int | None
    ) -> ReadRequest:
        is_changes = part.query == "changes"
        columns = [name for name in names if not (is_changes and name == "_change")]
        # The server filters before its limit, and before it works out the changes.
        if sql and part.limit is None and not is_changes:
            part = replace(part, filter=_combine_filters(part.filter, sql))
        limits = [one for one in (part.limit, limit) if one is not None]
        return replace(part, columns=columns, meta_fields=False, limit=min(limits, default=None))


# TODO fold into a docstring (_engines.conditions):
# An engine's filter as a tree, and the SQL by which the server can drop rows for it.
#
# The SQL may keep rows that the filter drops, but never the reverse, and the filter is always
# applied again to what arrives. So whatever engines differ on, or is not understood, is left out.


@dataclass(frozen=True)
class ColumnNode:
    path: tuple[str, ...]


@dataclass(frozen=True)
class CallNode:
    """A function, named as in `pyarrow.compute`. The last argument of `is_in` is an array."""

    name: str
    arguments: tuple[Node, ...]


Node: TypeAlias = "ColumnNode | CallNode | pa.Scalar[Any] | pa.Array[Any] | None"
"""None is something that was not understood."""

_OPERATORS = {
    "equal": "=",
    "not_equal": "!=",
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
}
_OPPOSITES = {"=": "!=", "!=": "=", "<": ">=", ">=": "<", ">": "<=", "<=": ">"}
_MIRRORS = str.maketrans("<>", "><")
_DEEPEST = 8
_LONGEST_SQL = 100_000


def to_sql(condition: Node, schema: pa.Schema) -> str | None:
    """True for at least the rows that the condition is true for. None for all rows."""
    try:
        sql = _Translator(schema).where(condition, True, _DEEPEST)
    except RecursionError:
        return None
    return sql if sql and len(sql) <= _LONGEST_SQL else None


def columns_of(node: Node) -> Iterator[str]:
    pending = [node]
    while pending:
        node = pending.pop()
        if isinstance(node, ColumnNode):
            yield node.path[0]
        elif isinstance(node, CallNode):
            pending.extend(node.arguments)


def operands(name: str, node: Node) -> Iterator[Node]:
    """The terms of a chain of AND, or of OR."""
    pending = [node]
    while pending:
        node = pending.pop()
        if isinstance(node, CallNode) and node.name == name:
            pending.extend(reversed(node.arguments))
        else:
            yield node


@dataclass(frozen=True)
class _Translator:
    schema: pa.Schema

    def where(self, node: Node, outcome: bool, depth: int) -> str | None:
        """Covers the rows for which the node has this outcome."""
        match node:
            case CallNode("invert", (operand,)):
                return self.where(operand, not outcome, depth)
            case CallNode("and_kleene" | "or_kleene" as name) if depth:
                terms = [self.where(one, outcome, depth - 1) for one in operands(name, node)]
                return _all(terms) if (name == "and_kleene") == outcome else _any(terms)
            case CallNode("if_else", (_, then, pa.Scalar(is_valid=False))):
                return self.where(then, outcome, depth)
            case ColumnNode():
                return self._test("equal", node, pa.scalar(True), outcome)
            case CallNode(name, (ColumnNode() as column,)):
                return self._test(name, column, None, outcome)
            case CallNode(name, (ColumnNode() as column, other)):
                return self._test(name, column, other, outcome)
            case CallNode(name, (pa.Scalar() as value, ColumnNode() as column)) if (
                name in _OPERATORS
            ):
                mirrored = _OPERATORS[name].translate(_MIRRORS)
                name = next(key for key, sign in _OPERATORS.items() if sign == mirrored)
                return self._test(name, column, value, outcome)
        return None

    def _test(self, name: str, column: ColumnNode, other: Node, outcome: bool) -> str | None:
        kind = self._type_of(column)
        if kind is None:
            return None
        target, negation = _column_sql(column.path), "" if outcome else "NOT "
        if name in ("is_null", "is_valid") and other is None:
            return f"{target} IS {'' if (name == 'is_null') == outcome else 'NOT '}NULL"
        if name == "not_equal" and isinstance(other, ColumnNode) and other == column:
            return f"{negation}isnan({target})" if pa.types.is_floating(kind) else None
        if name == "is_in" and isinstance(other, pa.Array):
            return _membership(target, kind, other, outcome)
        if not isinstance(other, pa.Scalar) or not (value := _constant_sql(other, kind)):
            return None
        if name == "starts_with" and outcome:
            return f"startswith({target}, {value})" if pa.types.is_string(kind) else None
        if name not in _OPERATORS:
            return None
        operator = _OPERATORS[name] if outcome else _OPPOSITES[_OPERATORS[name]]
        if pa.types.is_floating(kind):
            return _float_comparison(target, operator, value)
        return f"{target} {operator} {value}"

    def _type_of(self, column: ColumnNode) -> pa.DataType | None:
        kind: pa.DataType = pa.struct(list(self.schema))
        for name in column.path:
            if not isinstance(kind, pa.StructType) or kind.get_field_index(name) < 0:
                return None
            kind = kind.field(name).type
        return kind


def _float_comparison(target: str, operator: str, value: str) -> str | None:
    """Some engines put -0.0 below 0.0, or a NaN below every number."""
    if float(value) == 0:
        if operator == "!=":
            return None
        operator = {"<": "<=", ">": ">="}.get(operator, operator)
    test = f"{target} {operator} {value}"
    return _any([test, f"isnan({target})"]) if operator.startswith("<") else test


def _membership(
    target: str, kind: pa.DataType, members: pa.Array[Any], outcome: bool
) -> str | None:
    """Engines differ on whether null is a member, and on which zeros are."""
    if len(members) > _LONGEST_SQL // 10 or (pa.types.is_floating(kind) and not outcome):
        return None
    values = [_constant_sql(member, kind) for member in members if member.is_valid]
    if not values or None in values:
        return None
    test = f"{target} {'' if outcome else 'NOT '}IN ({', '.join(map(str, values))})"
    return test if outcome and not members.null_count else _any([test, f"{target} IS NULL"])


def _all(terms: Iterable[str | None]) -> str | None:
    return " AND ".join(filter(None, terms)) or None


def _any(terms: list[str | None]) -> str | None:
    return None if None in terms else f"({' OR '.join(map(str, terms))})"


_EPOCH = datetime(1970, 1, 1)
_TEXT = (pa.string(), pa.large_string(), pa.string_view())
_BYTES = (pa.binary(), pa.large_binary(), pa.binary_view())


def _column_sql(path: Sequence[str]) -> str:
    return ".".join(_quoted(part, '"') for part in path)


def _constant_sql(value: pa.Scalar[Any], column: pa.DataType) -> str | None:
    """None unless comparing it with such a column takes no rounding, and so no engine's rules."""
    kind = value.type
    if not value.is_valid:
        return None
    if _is_exact(kind) and _is_exact(column):
        return format(Decimal(value.as_py()), "f")
    if kind in _TEXT and column in _TEXT:
        return _quoted(value.as_py(), "'")
    if kind in _BYTES and column in _BYTES:
        return f"X'{value.as_py().hex()}'"
    if kind != column:
        return None
    if pa.types.is_floating(kind):
        text = repr(number := float(value.as_py()))
        return (text if "e" in text else f"{text}e0") if math.isfinite(number) else None
    return str(value.as_py()).upper() if kind == pa.bool_() else _moment(value)


def _combine_filters(own: Filter | None, pushed: str) -> Filter:
    """A scan's own filter, narrowed. It stays as it is if it has no exact form in SQL."""
    if not own:
        return pushed
    terms = [own] if isinstance(own, str) else [_term(*term) for term in own]
    if None in terms or (isinstance(own, str) and ";" in own):  # which may end the text
        return own
    # The line break ends a comment.
    return " AND ".join(f"({term}\n)" for term in [*terms, pushed])


def _is_exact(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_decimal128(kind)


def _moment(value: pa.Scalar[Any]) -> str | None:
    try:
        if value.type == pa.date32():
            day: date = value.as_py()
            return f"DATE '{day.isoformat()}'"
        if isinstance(value.type, pa.TimestampType) and value.type.unit == "us":
            since = timedelta(microseconds=value.cast(pa.int64()).as_py())
            return f"TIMESTAMP '{(_EPOCH + since).isoformat(' ')}'"
    except OverflowError:  # beyond the years 1 to 9999
        pass
    return None


def _term(column: str, operator: str, value: object) -> str | None:
    """Of a list filter that the server has accepted."""
    values = [_json_value(one) for one in (value if isinstance(value, list) else [value])]
    if not values or None in values:
        return None
    listed = ", ".join(map(str, values))
    operand = f"({listed})" if isinstance(value, list) else listed
    return f"{_column_sql(column.split('.'))} {operator} {operand}"


def _json_value(value: object) -> str | None:
    if isinstance(value, str):
        return _quoted(value, "'")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return format(Decimal(str(value)), "f")
    return None


def _quoted(text: str, quote: str) -> str:
    return quote + text.replace(quote, 2 * quote) + quote
