"""Pushes the columns, filter and limit of an engine's query down to the server.

The filter becomes SQL that may keep rows that the engine would drop, but never the reverse, and the
whole filter is applied again to what arrives. So any part that is not understood, or on which
engines differ, can simply be left out.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Any, TypeAlias

import pyarrow as pa

from hudi_flight._download import BatchGenerator, stream_batches
from hudi_flight._transport import Transport
from hudi_flight.protocol.requests import Filter, ReadRequest

ALL_ROWS = 2**61
"""A limit that drops nothing, and that every engine accepts."""

_MAX_DEPTH = 8  # levels of AND and OR
_MAX_SQL_LENGTH = 100_000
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
_EPOCH = datetime(1970, 1, 1)
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view())
_BINARY_TYPES = (pa.binary(), pa.large_binary(), pa.binary_view())


@dataclass(frozen=True)
class PinnedScan:
    """A scan of one snapshot, which each of an engine's queries can narrow."""

    transport: Transport
    schema: pa.Schema
    parts: Sequence[ReadRequest]
    """The tickets of the scan's endpoints, decoded."""

    def batches(
        self,
        columns: Iterable[str] | None = None,
        condition: FilterNode = None,
        limit: int | None = None,
    ) -> BatchGenerator:
        """Yield these columns, without some of the rows that the condition rules out.

        The caller must still apply the condition. The limit counts rows before the condition.
        """
        names = self.schema.names if columns is None else list(dict.fromkeys(columns))
        sql = _to_sql(condition, self.schema) if limit is None else None
        requests = [self._narrow_request(part, names, sql, limit) for part in self.parts]
        tickets = [request.encode() for request in requests]
        with closing(stream_batches(self.transport, tickets)) as batches:
            for batch in batches:
                if limit is not None and limit <= batch.num_rows:
                    yield batch.slice(0, limit).select(names)
                    return
                limit = None if limit is None else limit - batch.num_rows
                yield batch.select(names)

    def _narrow_request(
        self, part: ReadRequest, names: list[str], sql: str | None, limit: int | None
    ) -> ReadRequest:
        is_changes = part.query == "changes"
        columns = [name for name in names if not (is_changes and name == "_change")]
        # The server would filter before the scan's own limit, and before it works out changes.
        # That would give other rows than the engine's filter, which comes after both.
        if sql and part.limit is None and not is_changes:
            part = replace(part, filter=_combine_filters(part.filter, sql))
        limits = [one for one in (part.limit, limit) if one is not None]
        return replace(part, columns=columns, meta_fields=False, limit=min(limits, default=None))


# An engine's filter, as a tree


@dataclass(frozen=True)
class ColumnNode:
    """A column, or a struct field within one."""

    path: tuple[str, ...]


@dataclass(frozen=True)
class CallNode:
    """A function, named as in `pyarrow.compute`. The last argument of `is_in` is an array."""

    name: str
    arguments: tuple[FilterNode, ...]


FilterNode: TypeAlias = "ColumnNode | CallNode | pa.Scalar[Any] | pa.Array[Any] | None"
"""A part of an engine's filter. None stands for one that was not understood."""


def list_columns(node: FilterNode) -> Iterator[str]:
    """Yield the top-level columns that a filter reads."""
    pending = [node]
    while pending:
        node = pending.pop()
        if isinstance(node, ColumnNode):
            yield node.path[0]
        elif isinstance(node, CallNode):
            pending.extend(node.arguments)


def list_terms(name: str, node: FilterNode) -> Iterator[FilterNode]:
    """Yield the terms of a chain of calls to one function, such as AND."""
    pending = [node]
    while pending:
        node = pending.pop()
        if isinstance(node, CallNode) and node.name == name:
            pending.extend(reversed(node.arguments))
        else:
            yield node


# From the tree to SQL


def _to_sql(condition: FilterNode, schema: pa.Schema) -> str | None:
    """Return SQL that matches at least the rows that the condition does, or None for all rows."""
    try:
        sql = _SqlTranslator(schema).translate(condition, True, _MAX_DEPTH)
    except RecursionError:
        return None
    return sql if sql and len(sql) <= _MAX_SQL_LENGTH else None


@dataclass(frozen=True)
class _SqlTranslator:
    """Translates the nodes of a filter. A result of None means that every row must be kept."""

    schema: pa.Schema

    def translate(self, node: FilterNode, outcome: bool, depth: int) -> str | None:
        """Return SQL that matches at least the rows for which the node has this outcome."""
        match node:
            case CallNode("invert", (operand,)):
                return self.translate(operand, not outcome, depth)
            case CallNode("and_kleene" | "or_kleene" as name) if depth:
                terms = [self.translate(one, outcome, depth - 1) for one in list_terms(name, node)]
                return _and_sql(terms) if (name == "and_kleene") == outcome else _or_sql(terms)
            case CallNode("if_else", (_, then, pa.Scalar(is_valid=False))):
                return self.translate(then, outcome, depth)
            case ColumnNode():
                return self._translate_test("equal", node, pa.scalar(True), outcome)
            case CallNode(name, (ColumnNode() as column,)):
                return self._translate_test(name, column, None, outcome)
            case CallNode(name, (ColumnNode() as column, other)):
                return self._translate_test(name, column, other, outcome)
            case CallNode(name, (pa.Scalar() as value, ColumnNode() as column)) if (
                name in _OPERATORS
            ):
                mirrored = _OPERATORS[name].translate(_MIRRORS)  # `1 < a` is `a > 1`
                name = next(key for key, sign in _OPERATORS.items() if sign == mirrored)
                return self._translate_test(name, column, value, outcome)
        return None

    def _translate_test(
        self, name: str, column: ColumnNode, other: FilterNode, outcome: bool
    ) -> str | None:
        kind = self._find_type(column)
        if kind is None:
            return None
        target, negation = _column_sql(column.path), "" if outcome else "NOT "
        if name in ("is_null", "is_valid") and other is None:
            return f"{target} IS {'' if (name == 'is_null') == outcome else 'NOT '}NULL"
        if name == "not_equal" and isinstance(other, ColumnNode) and other == column:
            return f"{negation}isnan({target})" if pa.types.is_floating(kind) else None
        if name == "is_in" and isinstance(other, pa.Array):
            return _membership_sql(target, kind, other, outcome)
        if not isinstance(other, pa.Scalar) or not (value := _constant_sql(other, kind)):
            return None
        if name == "starts_with" and outcome:
            return f"startswith({target}, {value})" if pa.types.is_string(kind) else None
        if name not in _OPERATORS:
            return None
        operator = _OPERATORS[name] if outcome else _OPPOSITES[_OPERATORS[name]]
        if pa.types.is_floating(kind):
            return _float_comparison_sql(target, operator, value)
        return f"{target} {operator} {value}"

    def _find_type(self, column: ColumnNode) -> pa.DataType | None:
        kind: pa.DataType = pa.struct(list(self.schema))
        for name in column.path:
            if not isinstance(kind, pa.StructType) or kind.get_field_index(name) < 0:
                return None
            kind = kind.field(name).type
        return kind


def _float_comparison_sql(target: str, operator: str, value: str) -> str | None:
    """Compare loosely, since some engines put -0.0 below 0.0, or NaN below every number."""
    if float(value) == 0:
        if operator == "!=":
            return None
        operator = {"<": "<=", ">": ">="}.get(operator, operator)
    test = f"{target} {operator} {value}"
    return _or_sql([test, f"isnan({target})"]) if operator.startswith("<") else test


def _membership_sql(
    target: str, kind: pa.DataType, members: pa.Array[Any], outcome: bool
) -> str | None:
    """Translate IN loosely, since engines differ on whether null and each zero are members."""
    if len(members) > _MAX_SQL_LENGTH // 10 or (pa.types.is_floating(kind) and not outcome):
        return None
    values = [_constant_sql(member, kind) for member in members if member.is_valid]
    if not values or None in values:
        return None
    test = f"{target} {'' if outcome else 'NOT '}IN ({', '.join(map(str, values))})"
    return test if outcome and not members.null_count else _or_sql([test, f"{target} IS NULL"])


def _and_sql(terms: Iterable[str | None]) -> str | None:
    return " AND ".join(filter(None, terms)) or None


def _or_sql(terms: list[str | None]) -> str | None:
    return None if None in terms else f"({' OR '.join(map(str, terms))})"


def _column_sql(path: Sequence[str]) -> str:
    return ".".join(_quote(part, '"') for part in path)


def _constant_sql(value: pa.Scalar[Any], column: pa.DataType) -> str | None:
    """Return a literal, or None if comparing it with the column takes rounding."""
    kind = value.type
    if not value.is_valid:
        return None
    if _is_exact(kind) and _is_exact(column):
        return format(Decimal(value.as_py()), "f")
    if kind in _TEXT_TYPES and column in _TEXT_TYPES:
        return _quote(value.as_py(), "'")
    if kind in _BINARY_TYPES and column in _BINARY_TYPES:
        return f"X'{value.as_py().hex()}'"
    if kind != column:
        return None
    if pa.types.is_floating(kind):
        text = repr(number := float(value.as_py()))
        return (text if "e" in text else f"{text}e0") if math.isfinite(number) else None
    return str(value.as_py()).upper() if kind == pa.bool_() else _time_sql(value)


def _is_exact(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_decimal128(kind)


def _time_sql(value: pa.Scalar[Any]) -> str | None:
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


def _quote(text: str, quote: str) -> str:
    return quote + text.replace(quote, 2 * quote) + quote


# The scan's own filter


def _combine_filters(own: Filter | None, pushed: str) -> Filter:
    """Add a pushed filter to the scan's own, unless that has no exact form in SQL."""
    if not own:
        return pushed
    terms = [own] if isinstance(own, str) else [_term_sql(*term) for term in own]
    if None in terms or (isinstance(own, str) and ";" in own):  # which may end the text
        return own
    # The line break ends a comment.
    return " AND ".join(f"({term}\n)" for term in [*terms, pushed])


def _term_sql(column: str, operator: str, value: object) -> str | None:
    """Translate one term of a list filter that the server has already accepted."""
    values = [_json_value_sql(one) for one in (value if isinstance(value, list) else [value])]
    if not values or None in values:
        return None
    listed = ", ".join(map(str, values))
    operand = f"({listed})" if isinstance(value, list) else listed
    return f"{_column_sql(column.split('.'))} {operator} {operand}"


def _json_value_sql(value: object) -> str | None:
    if isinstance(value, str):
        return _quote(value, "'")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return format(Decimal(str(value)), "f")
    return None
