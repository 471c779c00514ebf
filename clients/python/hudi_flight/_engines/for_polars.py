"""A scan as a Polars frame, eager or lazy."""

import json
from collections.abc import Iterator
from contextlib import closing
from decimal import Decimal
from typing import Any

import polars
import pyarrow as pa
from polars.io.plugins import register_io_source

from hudi_flight._engines.pushdown import CallNode, ColumnNode, FilterNode, PinnedScan

_TESTED_RELEASE = "2."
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
_INCLUDED_ENDS = {
    "Both": (True, True),
    "Left": (True, False),
    "Right": (False, True),
    "None": (False, False),
}
_PARSE_ERRORS = (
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


def to_eager_frame(rows: pa.Table | pa.RecordBatch) -> polars.DataFrame:
    return polars.DataFrame(polars.from_arrow(rows, rechunk=False))


def to_lazy_frame(scan: PinnedScan) -> polars.LazyFrame:
    """Return a frame whose queries read from the scan. Polars trusts us to apply their filters."""

    def read_frames(
        columns: list[str] | None, predicate: polars.Expr | None, limit: int | None, _: int | None
    ) -> Iterator[polars.DataFrame]:
        names = scan.schema.names if columns is None else columns
        filter_columns = [] if predicate is None else predicate.meta.root_names()
        needed = [*names, *filter_columns] or scan.schema.names[:1]
        with closing(scan.batches(needed, _parse_predicate(predicate), limit)) as batches:
            for frame in map(to_eager_frame, batches):
                matching = frame if predicate is None else frame.filter(predicate)
                yield matching.drop(set(needed) - set(names))

    return register_io_source(read_frames, schema=to_eager_frame(scan.schema.empty_table()).schema)


def _parse_predicate(predicate: polars.Expr | None) -> FilterNode:
    """Return a Polars filter as a tree, by way of its JSON form.

    Polars does not promise that form, so anything unexpected is simply not pushed down.
    """
    if predicate is None or not polars.__version__.startswith(_TESTED_RELEASE):
        return None
    try:
        return _parse_node(json.loads(predicate.meta.serialize(format="json")))
    except _PARSE_ERRORS:
        return None


def _parse_node(tree: Any) -> FilterNode:
    match tree:
        case {"Column": str(name)}:
            return ColumnNode((name,))
        case {"Literal": {"Scalar": scalar}}:
            return _parse_constant(scalar)
        case {"BinaryExpr": {"left": left, "op": str(name), "right": right}} if name in _OPERATORS:
            return CallNode(_OPERATORS[name], (_parse_node(left), _parse_node(right)))
        case {"Function": {"input": list(inputs), "function": function}}:
            return _parse_function(function, tuple(map(_parse_node, inputs)))
    return None


def _parse_function(function: Any, arguments: tuple[FilterNode, ...]) -> FilterNode:
    match function, arguments:
        case {"Boolean": str(name)}, (_,) if name in _TESTS:
            return CallNode(_TESTS[name], arguments)
        case {"Boolean": {"IsIn": _}}, (_, pa.Array()):
            return CallNode("is_in", arguments)
        case {"Boolean": {"IsBetween": {"closed": str(closed)}}}, (value, low, high):
            if closed not in _INCLUDED_ENDS:
                return None
            low_is_in, high_is_in = _INCLUDED_ENDS[closed]
            above = CallNode("greater_equal" if low_is_in else "greater", (value, low))
            below = CallNode("less_equal" if high_is_in else "less", (value, high))
            return CallNode("and_kleene", (above, below))
        case {"StringExpr": "StartsWith"}, _:
            return CallNode("starts_with", arguments)
        case {"StructExpr": {"FieldByName": str(name)}}, (ColumnNode(path),):
            return ColumnNode((*path, name))
    return None


def _parse_constant(scalar: Any) -> FilterNode:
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
