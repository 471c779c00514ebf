"""JSON objects as columns."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow as pa

from hudi_flight.protocol.codec import Number
from hudi_flight_engine.arrow.arrays import Mask, to_mask
from hudi_flight_engine.schema.nested import Array, child_arrays
from hudi_flight_server.records import to_table
from hudi_flight_tools.ingest.decoding.large import unique_members
from hudi_flight_tools.ingest.decoding.parsing import parse, spelled_nulls
from hudi_flight_tools.ingest.errors import BadMessageError
from hudi_flight_tools.load.chunks import Cells, Chunk, Chunks
from hudi_flight_tools.load.errors import LoadError, MisfitError, located
from hudi_flight_tools.load.json.objects import Objects, split_objects
from hudi_flight_tools.load.names import match
from hudi_flight_tools.load.settings import Reading
from hudi_flight_tools.load.sources import Source
from hudi_flight_tools.load.text import text_blocks

_DECODER = json.JSONDecoder(
    parse_float=Number, parse_constant=Number, object_pairs_hook=unique_members
)
_Records = list[dict[str, Any]]


def read_json(source: Source, reading: Reading, known: Mapping[str, pa.DataType]) -> Chunks:
    for objects in split_objects(text_blocks(source, reading), source):
        place = partial(_place, source, objects)
        columns = _columns(objects.texts, known, place)
        if not columns:
            raise LoadError(f"{place(0)}: the object has no members")
        yield Chunk(source, "json", columns, len(objects.texts), place)


def _place(source: Source, objects: Objects, row: int) -> str:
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
        rows = parse(texts, pa.struct(known.items()))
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
        rows = to_table([{label: item} for item in some], pa.schema([(label, stored)]))
        column: Any = rows.column(0)
        values: Array = column.chunk(0)
        return values

    try:
        if kinds & {dict, list} and stored != pa.string():
            return Cells(label, located(nested, items))
        if kinds <= {bool}:
            return Cells(label, pa.array(items))
        return Cells(label, located(_literals, items), is_bare=kinds <= {int, Number})
    except MisfitError as misfit:
        advice = f"--column-type {label}=string keeps the column as JSON text"
        raise LoadError(f"{place(misfit.row)}: a value {misfit.reason}; {advice}") from None


def _literals(items: list[Any]) -> Array:
    return pa.array([_literal(item) for item in items], pa.string())


def _literal(item: Any) -> str | None:
    if item is None or isinstance(item, str):
        return item
    return item.digits if isinstance(item, Number) else json.dumps(item, ensure_ascii=False)
