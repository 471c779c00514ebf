"""Reads a JSON file."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight.protocol.codec import JsonNumber
from hudi_flight_engine.spi import Array, Mask, child_arrays, to_mask
from hudi_flight_server.records import records_to_table
from hudi_flight_tools.ingest.decoding.json_parser import (
    parse_objects,
    spelled_nulls,
    unique_members,
)
from hudi_flight_tools.ingest.errors import BadMessageError, LoadError, MisfitError, located, shown
from hudi_flight_tools.ingest.options import FileOptions
from hudi_flight_tools.ingest.sources.files.input_files import (
    MOST_RECORD_BYTES,
    Cells,
    Chunk,
    Chunks,
    InputFile,
    count_lines,
    text_blocks,
)
from hudi_flight_tools.ingest.sources.files.names import match

_AN_OBJECT_A_LINE = re.compile(rb"\s*\{[^\r\n]*\}[ \t]*[\r\n]")
_BETWEEN_OBJECTS = np.frombuffer(b" \t\r\n,[]", np.uint8)


class Objects(NamedTuple):
    texts: Array
    starts: Any
    data: bytes
    line: int

    def line_of(self, row: int) -> int:
        return self.line + count_lines(self.data[: self.starts[row]])


def split_objects(texts: Iterator[bytes], source: InputFile) -> Iterator[Objects]:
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

    def __init__(self, source: InputFile) -> None:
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


_DECODER = json.JSONDecoder(
    parse_float=JsonNumber, parse_constant=JsonNumber, object_pairs_hook=unique_members
)
_Records = list[dict[str, Any]]


def read_json(source: InputFile, reading: FileOptions, known: Mapping[str, pa.DataType]) -> Chunks:
    for objects in split_objects(text_blocks(source, reading), source):
        place = partial(_place, source, objects)
        columns = _columns(objects.texts, known, place)
        if not columns:
            raise LoadError(f"{place(0)}: the object has no members")
        yield Chunk(source, "json", columns, len(objects.texts), place)


def _place(source: InputFile, objects: Objects, row: int) -> str:
    return source.at(objects.line_of(row))


def _columns(
    texts: Array, known: Mapping[str, pa.DataType], place: Callable[[int], str]
) -> list[Cells]:
    """By Arrow, unless it balks: at a fault, NaN, a huge integer, or a column of mixed kinds."""
    records = cache(partial(_records, texts, place))

    def literals(label: str) -> Array:
        return _literals([record.get(label) for record in records()])

    @cache
    def spelled() -> dict[str, Mask]:
        return spelled_nulls(texts, [cells.label for cells in columns if cells.values.null_count])

    def first_absent(cells: Cells, among: Mask) -> int | None:
        """Arrow rules most rows out. It does not see a name that is written with escapes."""
        suspects = among & to_mask(cells.values.is_null())
        if is_by_arrow and suspects.any():
            suspects &= ~spelled()[cells.label]
        rows = map(int, np.flatnonzero(suspects))
        return next((row for row in rows if cells.label not in records()[row]), None)

    try:
        rows = parse_objects(texts, pa.struct(known.items()))
    except BadMessageError:
        is_by_arrow = False
        labels = dict.fromkeys(label for record in records() for label in record)
        stated = {label: known.get(match(label, known) or "", pa.null()) for label in labels}
        columns = [_cells(records(), label, kind, place) for label, kind in stated.items()]
    else:
        is_by_arrow, arrays = True, child_arrays(rows).items()
        columns = [Cells(label, values, partial(literals, label)) for label, values in arrays]
    return [replace(cells, first_absent=partial(first_absent, cells)) for cells in columns]


def _records(texts: Array, place: Callable[[int], str]) -> _Records:
    records = []
    for row, text in enumerate(texts.to_pylist()):
        try:
            record = _DECODER.decode((text or b"").decode("utf-8-sig"))
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise LoadError(f"{place(row)}: it is not valid JSON: {cause}") from None
        if not isinstance(record, dict):
            raise LoadError(f"{place(row)}: each row must be a JSON object")
        records.append(record)
    return records


def _cells(
    records: _Records, label: str, stored: pa.DataType, place: Callable[[int], str]
) -> Cells:
    items = [record.get(label) for record in records]
    kinds = set(map(type, items)) - {type(None)}

    def nested(some: list[Any]) -> Array:
        rows = records_to_table([{label: item} for item in some], pa.schema([(label, stored)]))
        column: Any = rows.column(0)
        values: Array = column.chunk(0)
        return values

    try:
        if kinds & {dict, list} and stored != pa.string():
            return Cells(label, located(nested, items))
        if kinds <= {bool}:
            return Cells(label, pa.array(items))
        return Cells(label, located(_literals, items), is_bare=kinds <= {int, JsonNumber})
    except MisfitError as misfit:
        advice = f"--column-type {label}=string keeps the column as JSON text"
        raise LoadError(f"{place(misfit.row)}: a value {misfit.reason}; {advice}") from None


def _literals(items: list[Any]) -> Array:
    return pa.array([_literal(item) for item in items], pa.string())


def _literal(item: Any) -> str | None:
    if item is None or isinstance(item, str):
        return item
    return item.digits if isinstance(item, JsonNumber) else json.dumps(item, ensure_ascii=False)
