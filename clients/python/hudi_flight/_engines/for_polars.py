"""A scan as a Polars frame. A lazy one is an IO source, which Polars trusts to filter."""

import json
from collections.abc import Iterator
from contextlib import closing
from decimal import Decimal
from typing import Any

import polars
import pyarrow as pa
from polars.io.plugins import register_io_source

from hudi_flight._engines.pushdown import CallNode, ColumnNode, Node, PinnedScan

_KNOWN_RELEASE = "2."
_OPERATORS = {
    "Eq": "equal",
    "NotEq": "not_equal",
    "Lt": "less",
    "LtEq": "less_equal",
    "Gt": "greater",
    "GtEq": "greater_equal",
    "And": "and_kleene",
    "LogicalAnd": "and_kleene",
    "Or": "or_kleene",
    "LogicalOr": "or_kleene",
}
_TESTS = {"Not": "invert", "IsNull": "is_null", "IsNotNull": "is_valid"}
_ENDS = {
    "Both": (True, True),
    "Left": (True, False),
    "Right": (False, True),
    "None": (False, False),
}
_UNEXPECTED = (
    polars.exceptions.PolarsError,
    pa.ArrowException,
    ArithmeticError,
    AttributeError,
    RecursionError,
    TypeError,
    ValueError,
)
_TYPES: dict[str, pa.DataType] = {
    "Boolean": pa.bool_(),
    "Int32": pa.int32(),
    "Int64": pa.int64(),
    "Float32": pa.float32(),
    "Float64": pa.float64(),
    "String": pa.string(),
    "Date": pa.date32(),
}


def eager(rows: pa.Table | pa.RecordBatch) -> polars.DataFrame:
    return polars.DataFrame(polars.from_arrow(rows, rechunk=False))


def lazy(source: PinnedScan) -> polars.LazyFrame:
    def frames(
        columns: list[str] | None, predicate: polars.Expr | None, limit: int | None, _: int | None
    ) -> Iterator[polars.DataFrame]:
        names = source.schema.names if columns is None else columns
        tested = [] if predicate is None else predicate.meta.root_names()
        needed = [*names, *tested] or source.schema.names[:1]
        with closing(source.batches(needed, _parse(predicate), limit)) as batches:
            for frame in map(eager, batches):
                kept = frame if predicate is None else frame.filter(predicate)
                yield kept.drop(set(needed) - set(names))

    return register_io_source(frames, schema=eager(source.schema.empty_table()).schema)


def _parse(predicate: polars.Expr | None) -> Node:
    """Polars does not promise this form, so anything unexpected is left for it to evaluate."""
    if predicate is None or not polars.__version__.startswith(_KNOWN_RELEASE):
        return None
    try:
        return _node(json.loads(predicate.meta.serialize(format="json")))
    except _UNEXPECTED:
        return None


def _node(tree: Any) -> Node:
    match tree:
        case {"Column": str(name)}:
            return ColumnNode((name,))
        case {"Literal": {"Scalar": scalar}}:
            return _constant(scalar)
        case {"BinaryExpr": {"left": left, "op": str(name), "right": right}} if name in _OPERATORS:
            return CallNode(_OPERATORS[name], (_node(left), _node(right)))
        case {"Function": {"input": list(inputs), "function": function}}:
            return _function(function, tuple(map(_node, inputs)))
    return None


def _function(function: Any, arguments: tuple[Node, ...]) -> Node:
    match function, arguments:
        case {"Boolean": str(name)}, (_,) if name in _TESTS:
            return CallNode(_TESTS[name], arguments)
        case {"Boolean": {"IsIn": _}}, (_, pa.Array()):
            return CallNode("is_in", arguments)
        case {"Boolean": {"IsBetween": {"closed": str(closed)}}}, (value, low, high):
            if closed not in _ENDS:
                return None
            low_is_in, high_is_in = _ENDS[closed]
            above = CallNode("greater_equal" if low_is_in else "greater", (value, low))
            below = CallNode("less_equal" if high_is_in else "less", (value, high))
            return CallNode("and_kleene", (above, below))
        case {"StringExpr": "StartsWith"}, _:
            return CallNode("starts_with", arguments)
        case {"StructExpr": {"FieldByName": str(name)}}, (ColumnNode(path),):
            return ColumnNode((*path, name))
    return None


def _constant(scalar: Any) -> Node:
    match scalar:
        case {"Datetime": [int(micros), "Microseconds", None | {"inner": "UTC"} as zone]}:
            return pa.scalar(micros, pa.timestamp("us", zone and "UTC"))
        case {"Decimal": [int(unscaled), _, int(scale)]}:
            return pa.scalar(Decimal(f"{unscaled}e-{scale}"), pa.decimal128(38, scale))
        case {"Binary": list(data)}:
            return pa.scalar(bytes(data))
        case {"List": list(data)}:
            members = pa.ipc.open_stream(pa.py_buffer(bytes(data))).read_all().column(0)
            return members.combine_chunks()
        case dict() if len(scalar) == 1 and (name := next(iter(scalar))) in _TYPES:
            return pa.scalar(scalar[name], _TYPES[name])
    return None
