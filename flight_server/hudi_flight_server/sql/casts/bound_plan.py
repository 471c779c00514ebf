"""Finding the casts that DuckDB will make in a query, and their operands in our tree.

Only DuckDB knows the types of expressions, and so where it adds casts. Its bound plan, as JSON,
lists each cast with its two types and with a location: a range of bytes in the SQL text.

To get from a location back to a node, DuckDB is given a *probe*: a copy of the query, written out
while noting the bytes that each expression takes. The probe is only planned, never run.
"""

from __future__ import annotations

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
from hudi_flight_server.sql.syntax import ASSIGNED_TO, TOO_DEEP, quoted, render_marked, replace_node

_SERIALIZE_PLAN = (
    "SELECT json_serialize_plan(?, optimize := false, skip_null := true, skip_empty := true, "
    "skip_default := true)"
)
_NUMBER = "number in the probe"

_VALUE_NODES = (
    exp.Condition,
    exp.Subquery,
    exp.Tuple,
    exp.Filter,
    exp.WithinGroup,
    exp.PositionalColumn,
)
"""The nodes that have a value, and so may be the operand of a cast."""
_OPERATORS = (
    *(exp.Add, exp.Sub, exp.Mul, exp.Div, exp.IntDiv, exp.Mod, exp.Pow, exp.DPipe),
    *(exp.BitwiseAnd, exp.BitwiseOr, exp.BitwiseLeftShift, exp.BitwiseRightShift),
    *(exp.JSONExtractScalar, exp.AtTimeZone, exp.Collate, exp.BitwiseNot),
)
"""DuckDB gives these no location, but it gives one to a function around them."""
_LISTS = (exp.Values, exp.In, exp.Array)
_PLAIN_LITERAL_PARENTS = (*_LISTS, exp.Tuple, exp.Cast, exp.Neg, exp.PropertyEQ)
"""Under these, a literal's own type is all that counts. A function's type may rest on its value."""
_LONG_LIST = 8
_LONG_CHAIN = 30


@dataclass(frozen=True)
class SqlType:
    """One of DuckDB's types."""

    id: str
    width: int = 0
    scale: int = 0
    children: tuple[tuple[str, SqlType], ...] = ()
    """A struct's fields, a list's element, or a map's struct of key and value."""

    def __str__(self) -> str:
        return f"DECIMAL({self.width},{self.scale})" if self.id == "DECIMAL" else self.id


@dataclass(frozen=True)
class BoundCast:
    """A cast in DuckDB's plan for a query."""

    operand: exp.Expr | None
    """The node whose value is cast. None if the text has none, as under `*` or `USING`."""
    source: SqlType
    target: SqlType
    is_explicit: bool = False
    """Whether the user wrote it."""
    is_compared: bool = False
    """Whether its result is one side of a comparison."""
    column: str | None = None
    """The column that stores the result, if the server wrote the cast for an assignment."""


def find_casts(
    connection: duckdb.DuckDBPyConnection, query: exp.Expr, tables: Collection[str]
) -> Iterator[BoundCast]:
    """Yield the casts in a query. `tables` are registered with the connection, and are not read."""
    probe = _Probe(query, _define_empty_tables(connection, tables))
    ((text,),) = connection.execute(_SERIALIZE_PLAN, [probe.sql]).fetchall()
    try:
        plan = json.loads(text)
    except RecursionError:
        raise InvalidRequestError(TOO_DEEP) from None
    if plan["error"]:
        raise UnsupportedError(
            f"this statement's casts cannot be checked ({plan['error_message']}); write that part "
            "of it in another way"
        )

    for cast, consumer in _walk_casts(plan):
        (child,) = cast["children"]
        source = _parse_type(child.get("return_type") or child["value"]["type"])
        target, is_compared = _parse_type(cast["return_type"]), "COMPAR" in consumer
        start, length = cast.get("query_location"), cast.get("query_location_length", 0)
        nodes, is_cast_node = probe.find_nodes(start, length)
        for node in (each for one in nodes for each in _with_grouped_mentions(one, is_cast_node)):
            column = node.meta.get(ASSIGNED_TO) if is_cast_node else None
            operand, is_explicit = node.this if is_cast_node else node, is_cast_node and not column
            yield BoundCast(operand, source, target, is_explicit, is_compared, column)
        # Other casts with no node belong to the definitions of DuckDB's own functions.
        is_of_operator = start is not None and not length
        if not nodes and (is_compared or is_of_operator or consumer.startswith("LOGICAL")):
            yield BoundCast(None, source, target, is_compared=is_compared)


def _define_empty_tables(connection: duckdb.DuckDBPyConnection, tables: Collection[str]) -> str:
    """Write a WITH clause of tables with the same types. A plan that scans Arrow has no JSON."""
    definitions = []
    for name in tables:
        table = connection.sql(f'FROM "{name}"')
        columns = (
            f"CAST(NULL AS {type}) AS {quoted(column).sql('duckdb')}"
            for column, type in zip(table.columns, table.types, strict=True)
        )
        definitions.append(f'"{name}" AS (SELECT {", ".join(columns)})')
    return f"WITH {', '.join(definitions)} " if definitions else ""


def _walk_casts(plan: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield each cast in the plan, with the kind of operator or expression that consumes it."""
    waiting: list[tuple[Any, str]] = [(plan, "")]
    while waiting:
        node, consumer = waiting.pop()
        if isinstance(node, list):
            waiting += [(item, consumer) for item in node]
        elif isinstance(node, dict):
            kind = node.get("type")
            if kind == "OPERATOR_CAST":
                yield node, consumer
            if kind != "VALUE_CONSTANT":
                inner = [value for key, value in node.items() if key != "return_type"]
                waiting.append((inner, kind if isinstance(kind, str) else consumer))


def _parse_type(described: dict[str, Any]) -> SqlType:
    details = described.get("type_info", {})
    fields = [(one.get("first", ""), one["second"]) for one in details.get("child_types", ())]
    if "child_type" in details:
        fields = [("", details["child_type"])]
    children = tuple((name, _parse_type(child)) for name, child in fields)
    return SqlType(described["id"], details.get("width", 0), details.get("scale", 0), children)


def _with_grouped_mentions(node: exp.Expr, is_cast_node: bool) -> Iterator[exp.Expr]:
    """Yield the node, and its counterparts in other mentions of a GROUP BY expression.

    DuckDB binds such an expression once, so the plan shows one cast. But all its mentions must be
    rewritten alike, or they would no longer match. A CAST in the text is the same wherever it
    stands. An implicit one depends on the expression around it, so that must be equal too.
    """
    yield node
    select, context = node.parent_select, node if is_cast_node else node.parent
    while isinstance(context, exp.Paren):
        context = context.parent
    if select and select.args.get("group") and isinstance(context, exp.Condition):
        parts = _list_parts(context)
        for other in select.find_all(type(context)):
            if other is not context and other.parent_select is select:
                others = _list_parts(other)
                if list(map(_compare_key, others)) == list(map(_compare_key, parts)):
                    yield from (new for old, new in zip(parts, others, strict=True) if old is node)


def _list_parts(expression: exp.Expr) -> list[exp.Expr]:
    nodes = expression.dfs(prune=lambda node: isinstance(node, exp.Column))
    return [node for node in nodes if not isinstance(node, exp.Paren)]


def _compare_key(node: exp.Expr) -> tuple[str, str]:
    """What makes two nodes equal. A column's table is left out, as only some mentions name it."""
    if isinstance(node, exp.DataType):
        return node.key, str(node.this)
    return node.key, node.name if node.is_string else node.name.lower()


class _Probe:
    """The text of a query, with a map from ranges of its bytes to the query's nodes.

    Each node that has a value gets a number. As the text is generated, each such node is enclosed
    in random marks, which are then taken out again while their positions are noted.
    """

    def __init__(self, query: exp.Expr, prefix: str) -> None:
        copy = query.copy()
        self._originals = {
            id(new): [old] for old, new in zip(query.walk(), copy.walk(), strict=True)
        }
        """For each node of the copy, the nodes of the query that it stands for."""
        self._numbered: list[tuple[list[exp.Expr], bool]] = []
        self._by_end: dict[int, list[tuple[int, int]]] = defaultdict(list)
        """For each byte at which nodes end, their starts and numbers, the innermost first."""

        all_nodes = list(copy.walk())  # this keeps them alive, and so their ids apart
        for node in reversed(all_nodes):
            if isinstance(node, _LISTS) and len(node.expressions) > _LONG_LIST:
                self._shorten_list(node)
        self._in_long_chain = {id(one) for one in copy.find_all(*_OPERATORS) if _is_deep(one)}
        for node in list(copy.walk()):
            if isinstance(node, _VALUE_NODES) and not isinstance(node.parent, exp.ToMap):
                self._number_node(node)

        mark = secrets.token_hex(8)

        def add_marks(node: exp.Expr, text: str) -> str:
            number = node.meta.get(_NUMBER)
            return text if number is None else f"{mark}{number}{mark}{text}{mark}{mark}"

        marked = f"{prefix}SELECT * FROM ({render_marked(copy, add_marks)})"
        self.sql = self._remove_marks(marked, mark)

    def find_nodes(self, start: int | None, length: int) -> tuple[list[exp.Expr], bool]:
        """Return the query's nodes at a location, and whether it is that of a CAST in the text."""
        if start is not None and length:
            # Locations are matched by their ends, since that of `list[1]` is only `[1]`.
            for own_start, number in self._by_end.get(start + length, ()):
                if own_start <= start:
                    return self._numbered[number]
        return [], False

    def _shorten_list(self, node: exp.Expr) -> None:
        """Let one item stand for all that differ only in their values, to keep the plan small."""
        first_by_shape: dict[Hashable, list[exp.Expr]] = {}
        for item in node.expressions:
            parts = list(item.walk())
            first = first_by_shape.setdefault(tuple(map(_shape, parts)), parts)
            for stays, goes in zip(first, parts, strict=True) if first is not parts else ():
                self._originals[id(stays)] += self._originals[id(goes)]
        node.set("expressions", [parts[0] for parts in first_by_shape.values()])

    def _number_node(self, node: exp.Expr) -> None:
        originals, is_cast = self._originals[id(node)], isinstance(node, exp.Cast)
        node.meta[_NUMBER] = len(self._numbered)
        self._numbered.append((originals, is_cast))
        # `coalesce(node, NULL)` gives an operator a location. Around a CAST, it tells an implicit
        # cast of the result from the CAST itself.
        if is_cast or (isinstance(node, _OPERATORS) and id(node) not in self._in_long_chain):
            around = replace_node(node, exp.Anonymous(this="coalesce"))
            around.set("expressions", [node, exp.null()])
            around.meta[_NUMBER] = len(self._numbered)
            self._numbered.append((originals, False))

    def _remove_marks(self, text: str, mark: str) -> str:
        # Between two marks is a number where a node starts, and nothing where one ends.
        pieces, offset = text.split(mark), 0
        started: list[tuple[int, int]] = []
        for piece, number in zip(pieces[::2], pieces[1::2], strict=False):
            offset += len(piece.encode())
            if number:
                started.append((offset, int(number)))
            else:
                self._by_end[offset].append(started.pop())
        return "".join(pieces[::2])


def _is_deep(operator: exp.Expr) -> bool:
    """Whether it lies far down a chain. Once wrapped, sqlglot would write that by recursion."""
    node = operator
    for _ in range(_LONG_CHAIN):
        if not isinstance(node.parent, _OPERATORS):
            return False
        node = node.parent
    return True


def _shape(node: exp.Expr) -> Hashable:
    """All about a node that may decide a type. For a number, that is its size and length."""
    if isinstance(node, exp.Literal) and isinstance(node.parent, _PLAIN_LITERAL_PARENTS):
        if node.is_string:
            is_field_name = node.arg_key == "this" and isinstance(node.parent, exp.PropertyEQ)
            return node.name if is_field_name else None
        if node.name.isdecimal() and len(node.name) < 40:
            return len(node.name), int(node.name).bit_length()
        return (re.sub(r"\d", "0", node.name),)
    arguments = (
        (name, len(value) if isinstance(value, list) else isinstance(value, exp.Expr) or value)
        for name, value in node.args.items()
    )
    return type(node), *arguments
