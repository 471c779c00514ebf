"""Reads a `pyarrow.compute.Expression`, which has no interface for that but its pickled form.

That is an Arrow file: one row holds the constants, and the schema's metadata spells the tree.
"""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight._engines.pushdown import CallNode, ColumnNode, Node

_ENTRY = re.compile(r"(\w+): '(.*)'")


def parse_arrow_expression(expression: Any) -> Node:
    """None if any of it is in an unknown form."""
    if isinstance(expression, pa.Scalar):  # what DataFusion passes for a constant filter
        return expression
    return _parse(expression) if is_form_known() else None


@cache
def is_form_known() -> bool:
    """Whether this pyarrow spells a sample, with every kind of entry, as expected."""
    a, b = pc.field("a"), pc.field("b", "c")
    less = CallNode("less", (ColumnNode(("a",)), pa.scalar(1)))
    listed = CallNode("is_in", (ColumnNode(("b", "c")), pa.array([2])))
    absent = CallNode("invert", (CallNode("is_null", (ColumnNode(("a",)),)),))
    expected = CallNode("or_kleene", (CallNode("and_kleene", (less, listed)), absent))
    return bool(_parse((a < 1) & b.isin([2]) | ~a.is_null()) == expected)


def _parse(expression: Any) -> Node:
    try:
        _, (serialized,) = expression.__reduce__()
        constants = pa.ipc.open_file(serialized).get_batch(0)
        return _tree(_entries(constants.schema), constants)
    except (ValueError, TypeError, LookupError, AttributeError, StopIteration, pa.ArrowException):
        return None


def _entries(schema: pa.Schema) -> Iterator[tuple[str, str]]:
    """Keys repeat, so the dict of `schema.metadata` has lost most of them."""
    text = schema.to_string(truncate_metadata=False).rpartition("-- schema metadata --\n")[2]
    matches = [_ENTRY.fullmatch(line) for line in text.split("\n")]
    if not all(matches):
        raise ValueError(text)
    return ((match[1], match[2]) for match in matches if match)


def _tree(entries: Iterator[tuple[str, str]], constants: pa.RecordBatch) -> Node:
    levels: list[list[Node]] = [[]]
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
                levels[-1].extend(_options(constants.column(int(value))[0]))
            case _:
                raise ValueError(key)
    ((root,),) = levels
    return root


def _options(options: Any) -> list[Node]:
    """As further arguments. Unknown options make a call that nothing is concluded from."""
    if "value_set" in options.keys():  # noqa: SIM118  # a scalar's `in` tests something else
        return [options["value_set"].values]
    is_plain = options.as_py() == {"nan_is_null": False, "_type_name": b"NullOptions"}
    return [] if is_plain else [None, None]
