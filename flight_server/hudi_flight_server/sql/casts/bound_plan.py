"""The casts that DuckDB will make in a query, read from its bound plan.

The plan gives each cast a place in the text. So a probe, a copy of the query, is written with the
place of each expression noted, which leads from a cast back to a node of our tree.
"""

import json
import re
import secrets
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import duckdb
from sqlglot import exp

from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError
from hudi_flight_server.sql.syntax import ASSIGNED_TO, TOO_DEEP, quoted, render_marked

_PLAN = (
    "SELECT json_serialize_plan(?, optimize := false, skip_null := true, skip_empty := true, "
    "skip_default := true)"
)
_NUMBER = "number in the probe"
_OPERATORS = (
    *(exp.Add, exp.Sub, exp.Mul, exp.Div, exp.IntDiv, exp.Mod, exp.Pow, exp.DPipe),
    *(exp.BitwiseAnd, exp.BitwiseOr, exp.BitwiseLeftShift, exp.BitwiseRightShift),
    *(exp.JSONExtractScalar, exp.AtTimeZone, exp.Collate, exp.BitwiseNot),
)
"""DuckDB gives these no place, but it gives one to a function around them."""
_VALUES = (
    exp.Condition,
    exp.Subquery,
    exp.Tuple,
    exp.Filter,
    exp.WithinGroup,
    exp.PositionalColumn,
)
_LISTS = (exp.Values, exp.In, exp.Array)
_HOLDERS_OF_VALUES = (*_LISTS, exp.Tuple, exp.Cast, exp.Neg, exp.PropertyEQ)
_LONG_LIST = 8
_LONG_CHAIN = 30


@dataclass(frozen=True)
class SqlType:
    """One of DuckDB's types."""

    id: str
    width: int = 0
    scale: int = 0
    children: tuple[tuple[str, "SqlType"], ...] = ()
    """A struct's fields, a list's element, or a map's struct of key and value."""

    def __str__(self) -> str:
        return f"DECIMAL({self.width},{self.scale})" if self.id == "DECIMAL" else self.id


@dataclass(frozen=True)
class BoundCast:
    operand: exp.Expr | None
    """None if it is no expression in the text, as with a column of `*` or of `USING`."""
    source: SqlType
    target: SqlType
    is_explicit: bool = False
    is_compared: bool = False
    column: str | None = None
    """The column that stores the result, if the cast is that of an assignment."""


def bound_casts(
    connection: duckdb.DuckDBPyConnection, query: exp.Expr, tables: Collection[str]
) -> Iterator[BoundCast]:
    """`tables` are registered with the connection. No row of theirs is read."""
    probe = _Probe(query, _stand_ins(connection, tables))
    ((text,),) = connection.execute(_PLAN, [probe.sql]).fetchall()
    try:
        plan = json.loads(text)
    except RecursionError:
        raise InvalidRequestError(TOO_DEEP) from None
    if plan["error"]:
        raise UnsupportedError(f"cannot check this statement's casts: {plan['error_message']}")
    for cast, parent in _cast_nodes(plan):
        (child,) = cast["children"]
        source = _type_of(child.get("return_type") or child["value"]["type"])
        target, is_compared = _type_of(cast["return_type"]), "COMPAR" in parent
        start, length = cast.get("query_location"), cast.get("query_location_length", 0)
        nodes, is_written = probe.nodes_at(start, length)
        for node in (each for one in nodes for each in _with_other_mentions(one, is_written)):
            column = node.meta.get(ASSIGNED_TO) if is_written else None
            operand = node.this if is_written else node
            yield BoundCast(operand, source, target, is_written and not column, is_compared, column)
        # Other casts with no node belong to the definitions of DuckDB's own functions.
        is_of_operator = start is not None and not length
        if not nodes and (is_compared or is_of_operator or parent.startswith("LOGICAL")):
            yield BoundCast(None, source, target, is_compared=is_compared)


def _with_other_mentions(node: exp.Expr, is_written: bool) -> Iterator[exp.Expr]:
    """An expression that a query groups by is bound once, but its mentions must stay alike.

    A written CAST is the same wherever it stands. An implicit one depends on what is around it.
    """
    yield node
    select, context = node.parent_select, node if is_written else node.parent
    while isinstance(context, exp.Paren):
        context = context.parent
    if select and select.args.get("group") and isinstance(context, exp.Condition):
        parts = _parts(context)
        for other in select.find_all(type(context)):
            if other is not context and other.parent_select is select:
                others = _parts(other)
                if list(map(_spelling, others)) == list(map(_spelling, parts)):
                    yield from (new for old, new in zip(parts, others, strict=True) if old is node)


def _parts(expression: exp.Expr) -> list[exp.Expr]:
    found = expression.dfs(prune=lambda node: isinstance(node, exp.Column))
    return [node for node in found if not isinstance(node, exp.Paren)]


def _spelling(node: exp.Expr) -> tuple[str, str]:
    """A column's table is left out, since only some of its mentions may name it."""
    if isinstance(node, exp.DataType):
        return node.key, str(node.this)
    return node.key, node.name if node.is_string else node.name.lower()


class _Probe:
    def __init__(self, query: exp.Expr, prefix: str) -> None:
        copy = query.copy()
        self._originals = {
            id(new): [old] for old, new in zip(query.walk(), copy.walk(), strict=True)
        }
        self._nodes: list[tuple[list[exp.Expr], bool]] = []
        self._by_end: dict[int, list[tuple[int, int]]] = defaultdict(list)
        everything = list(copy.walk())  # it keeps them alive, and so their ids apart
        for node in reversed(everything):
            if isinstance(node, _LISTS) and len(node.expressions) > _LONG_LIST:
                self._shorten(node)
        self._deep = {id(node) for node in copy.find_all(*_OPERATORS) if _is_deep(node)}
        for node in list(copy.walk()):
            if isinstance(node, _VALUES) and not isinstance(node.parent, exp.ToMap):
                self._number(node)
        mark = secrets.token_hex(8)

        def marked(node: exp.Expr, text: str) -> str:
            number = node.meta.get(_NUMBER)
            return text if number is None else f"{mark}{number}{mark}{text}{mark}{mark}"

        self.sql = self._unmarked(f"{prefix}SELECT * FROM ({render_marked(copy, marked)})", mark)

    def nodes_at(self, start: int | None, length: int) -> tuple[list[exp.Expr], bool]:
        """Those of the query, and whether the place is that of a CAST itself."""
        if start is not None and length:
            # The place of `list[1]` is only `[1]`. The innermost expression comes first.
            for own_start, number in self._by_end.get(start + length, ()):
                if own_start <= start:
                    return self._nodes[number]
        return [], False

    def _shorten(self, node: exp.Expr) -> None:
        """One item stands for all that differ only in their values, or the plan would be huge."""
        first_of: dict[Hashable, list[exp.Expr]] = {}
        for item in node.expressions:
            parts = list(item.walk())
            first = first_of.setdefault(tuple(map(_shape, parts)), parts)
            for kept, dropped in zip(first, parts, strict=True) if first is not parts else ():
                self._originals[id(kept)] += self._originals[id(dropped)]
        node.set("expressions", [parts[0] for parts in first_of.values()])

    def _number(self, node: exp.Expr) -> None:
        originals, is_cast = self._originals[id(node)], isinstance(node, exp.Cast)
        node.meta[_NUMBER] = len(self._nodes)
        self._nodes.append((originals, is_cast))
        # Around a CAST, the function tells an implicit cast of its result from the CAST itself.
        if is_cast or (isinstance(node, _OPERATORS) and id(node) not in self._deep):
            around = node.replace(exp.Anonymous(this="coalesce"))
            around.set("expressions", [node, exp.null()])
            around.meta[_NUMBER] = len(self._nodes)
            self._nodes.append((originals, False))

    def _unmarked(self, text: str, mark: str) -> str:
        """Notes the places, in bytes. Between two marks is a number, or nothing at an end."""
        pieces, place = text.split(mark), 0
        begun: list[tuple[int, int]] = []
        for piece, number in zip(pieces[::2], pieces[1::2], strict=False):
            place += len(piece.encode())
            if number:
                begun.append((place, int(number)))
            else:
                self._by_end[place].append(begun.pop())
        return "".join(pieces[::2])


def _is_deep(operator: exp.Expr) -> bool:
    """In a long chain of operators, which is written without recursion only if left as it is."""
    node = operator
    for _ in range(_LONG_CHAIN):
        if not isinstance(node.parent, _OPERATORS):
            return False
        node = node.parent
    return True


def _shape(node: exp.Expr) -> Hashable:
    """All about a node that may decide a type."""
    if isinstance(node, exp.Literal) and isinstance(node.parent, _HOLDERS_OF_VALUES):
        if node.is_string:
            return (
                node.name
                if node.arg_key == "this" and isinstance(node.parent, exp.PropertyEQ)
                else None
            )
        is_integer = node.name.isdecimal() and len(node.name) < 40
        return (
            (len(node.name), int(node.name).bit_length())
            if is_integer
            else (re.sub(r"\d", "0", node.name),)
        )
    arguments = (
        (name, len(value) if isinstance(value, list) else isinstance(value, exp.Expr) or value)
        for name, value in node.args.items()
    )
    return type(node), *arguments


def _stand_ins(connection: duckdb.DuckDBPyConnection, tables: Collection[str]) -> str:
    """A WITH clause of tables with the same types, since a plan that scans Arrow has no JSON."""
    definitions = []
    for name in tables:
        table = connection.sql(f'FROM "{name}"')
        columns = (
            f"CAST(NULL AS {type}) AS {quoted(column).sql('duckdb')}"
            for column, type in zip(table.columns, table.types, strict=True)
        )
        definitions.append(f'"{name}" AS (SELECT {", ".join(columns)})')
    return f"WITH {', '.join(definitions)} " if definitions else ""


def _cast_nodes(plan: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    """Each with the kind of operator or expression that takes its result."""
    waiting: list[tuple[Any, str]] = [(plan, "")]
    while waiting:
        node, parent = waiting.pop()
        if isinstance(node, list):
            waiting += [(item, parent) for item in node]
        elif isinstance(node, dict):
            kind = node.get("type")
            if kind == "OPERATOR_CAST":
                yield node, parent
            if kind != "VALUE_CONSTANT":
                inner = [value for key, value in node.items() if key != "return_type"]
                waiting.append((inner, kind if isinstance(kind, str) else parent))


def _type_of(described: dict[str, Any]) -> SqlType:
    details = described.get("type_info", {})
    fields = [(one.get("first", ""), one["second"]) for one in details.get("child_types", ())]
    if "child_type" in details:
        fields = [("", details["child_type"])]
    children = tuple((name, _type_of(child)) for name, child in fields)
    return SqlType(described["id"], details.get("width", 0), details.get("scale", 0), children)
