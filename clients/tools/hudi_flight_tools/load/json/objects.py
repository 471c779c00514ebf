"""Cuts JSON text into its objects, without parsing them."""

import re
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.arrays import to_mask
from hudi_flight_engine.schema.nested import Array
from hudi_flight_tools.load.errors import LoadError, shown
from hudi_flight_tools.load.sources import Source
from hudi_flight_tools.load.text import MOST_RECORD_BYTES, count_lines

_AN_OBJECT_A_LINE = re.compile(rb"\s*\{[^\r\n]*\}[ \t]*[\r\n]")
_BETWEEN_OBJECTS = np.frombuffer(b" \t\r\n,[]", np.uint8)


class Objects(NamedTuple):
    texts: Array
    starts: Any
    data: bytes
    line: int

    def line_of(self, row: int) -> int:
        return self.line + count_lines(self.data[: self.starts[row]])


def split_objects(texts: Iterator[bytes], source: Source) -> Iterator[Objects]:
    first = next(texts, b"")
    by_line = _AN_OBJECT_A_LINE.match(first)
    braces = _Braces(source)
    rest, line = b"", 1
    for text in chain([first], texts):
        data = rest + text
        starts, ends, used = _lines(data) if by_line else braces.find(data, line)
        if len(starts):
            yield Objects(_slices(data, starts, ends), starts, data, line)
        rest, line = data[used:], line + count_lines(data[:used])
        if len(rest) > MOST_RECORD_BYTES:
            raise LoadError(
                f"{source.at(line)}: the object does not end within {MOST_RECORD_BYTES >> 20} MiB"
            )
    if rest or braces.in_array:
        what = "object that starts here" if rest else "array"
        raise LoadError(
            f"{source.at(line - (not rest))}: the {what} never ends; is the file cut short?"
        )


def _slices(data: bytes, starts: Any, ends: Any) -> Array:
    offsets: Any = np.column_stack([starts, ends]).ravel().astype(np.int64)
    buffers: list[Any] = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    with_gaps = pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)
    return with_gaps.take(np.arange(0, len(offsets), 2))


def _lines(data: bytes) -> tuple[Any, Any, int]:
    view = np.frombuffer(data, np.uint8)
    ends = np.flatnonzero((view == ord("\n")) | (view == ord("\r")))
    if not len(ends):
        return ends, ends, 0
    starts = np.concatenate([[0], ends[:-1] + 1])
    filled = ends > starts
    if (view[starts[filled]] != ord("{")).any():
        filled = to_mask(pc.match_substring_regex(_slices(data, starts, ends), r"\S"))
    return starts[filled], ends[filled], int(ends[-1]) + 1


class _Braces:
    """Finds objects that span or share lines, by the depth of the braces outside strings."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.in_array = False

    def find(self, data: bytes, line: int) -> tuple[Any, Any, int]:
        view = np.frombuffer(data.replace(b"\\\\", b"__").replace(b'\\"', b"__"), np.uint8)
        braces = np.flatnonzero((view == ord("{")) | (view == ord("}")))
        braces = braces[np.searchsorted(np.flatnonzero(view == ord('"')), braces) % 2 == 0]
        opens = view[braces] == ord("{")
        depths = np.cumsum(np.where(opens, 1, -1))
        starts, ends = braces[opens & (depths == 1)], braces[~opens & (depths == 0)] + 1
        used = int(starts[-1]) if len(starts) > len(ends) else len(data)
        steps = np.zeros(len(data) + 1, np.int8)
        steps[starts] += 1
        steps[ends] -= 1
        self._check_between(data, np.flatnonzero(np.cumsum(steps, dtype=np.int8)[:used] == 0), line)
        return starts[: len(ends)], ends, used

    def _check_between(self, data: bytes, positions: Any, line: int) -> None:
        signs = np.frombuffer(data, np.uint8)[positions]
        depths = self.in_array + np.cumsum((signs == ord("[")).astype(int) - (signs == ord("]")))
        wrong = positions[~np.isin(signs, _BETWEEN_OBJECTS) | (depths < 0) | (depths > 1)]
        if len(wrong):
            at = int(wrong[0])
            found = data[at : at + 40].splitlines()[0].decode(errors="ignore")
            place = self._source.at(line + count_lines(data[:at]))
            raise LoadError(f"{place}: each row must be a JSON object, not {shown(found)}")
        if len(depths):
            self.in_array = bool(depths[-1])
