"""Parses a `pyarrow.compute.Expression`, the form in which DuckDB and DataFusion give filters.

An expression cannot be inspected, except through its pickled form. That is an Arrow file, in which
one row holds the constants and the schema's metadata lists the nodes of the tree.

This module stands apart from `pushdown`, so that importing the client loads no Arrow kernels.
"""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight._engines.pushdown import CallNode, ColumnNode, FilterNode

_ENTRY = re.compile(r"(\w+): '(.*)'")


def parse_arrow_expression(expression: Any) -> FilterNode:
    """Return the expression as a tree, or None if any of it is in an unknown format."""
    if isinstance(expression, pa.Scalar):  # what DataFusion passes for a constant filter
        return expression
    return _parse(expression) if is_format_known() else None


@cache
def is_format_known() -> bool:
    """Whether this pyarrow serialises a sample, with every kind of node, as we expect."""
    a, b = pc.field("a"), pc.field("b", "c")
    less = CallNode("less", (ColumnNode(("a",)), pa.scalar(1)))
    listed = CallNode("is_in", (ColumnNode(("b", "c")), pa.array([2])))
    absent = CallNode("invert", (CallNode("is_null", (ColumnNode(("a",)),)),))
    expected = CallNode("or_kleene", (CallNode("and_kleene", (less, listed)), absent))
    return bool(_parse((a < 1) & b.isin([2]) | ~a.is_null()) == expected)


def _parse(expression: Any) -> FilterNode:
    try:
        _, (serialized,) = expression.__reduce__()
        constants = pa.ipc.open_file(serialized).get_batch(0)
        return _build_tree(_read_metadata_entries(constants.schema), constants)
    except (ValueError, TypeError, LookupError, AttributeError, StopIteration, pa.ArrowException):
        return None


def _read_metadata_entries(schema: pa.Schema) -> Iterator[tuple[str, str]]:
    """Yield a schema's metadata in order. Keys repeat, so its dict has lost most of them."""
    text = schema.to_string(truncate_metadata=False).rpartition("-- schema metadata --\n")[2]
    matches = [_ENTRY.fullmatch(line) for line in text.split("\n")]
    if not all(matches):
        raise ValueError(text)
    return ((match[1], match[2]) for match in matches if match)


def _build_tree(entries: Iterator[tuple[str, str]], constants: pa.RecordBatch) -> FilterNode:
    levels: list[list[FilterNode]] = [[]]
    for key, value in entries:
        match key:
            case "call":
                levels.append([])
            case "end":
                arguments = tuple(levels.pop())
                levels[-1].append(CallNode(value, arguments))
            case "field_ref":
                levels[-1].append(ColumnNode((value,)))
            case "nested_field_ref":
                levels[-1].append(ColumnNode(tuple(next(entries)[1] for _ in range(int(value)))))
            case "literal":
                levels[-1].append(constants.column(int(value))[0])
            case "options":
                levels[-1].extend(_options_as_arguments(constants.column(int(value))[0]))
            case _:
                raise ValueError(key)
    ((root,),) = levels
    return root


def _options_as_arguments(options: Any) -> list[FilterNode]:
    """Turn a call's options into arguments. Unknown options make the call untranslatable."""
    if "value_set" in options.keys():  # noqa: SIM118  # a scalar's `in` tests something else
        return [options["value_set"].values]
    is_plain = options.as_py() == {"nan_is_null": False, "_type_name": b"NullOptions"}
    return [] if is_plain else [None, None]
