"""The records that stand in a file group of an index, after all that replaced or removed them."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.arrays import filter_rows, group_positions, single_chunk
from hudi_flight_engine.format.hfile.reader import HFileCells
from hudi_flight_engine.metadata.index_files import entries_of
from hudi_flight_engine.metadata.keys import RECORD_INDEX, group_numbers
from hudi_flight_engine.metadata.lookup.partition import IndexPartition
from hudi_flight_engine.metadata.lookup.runs import Removal, Run
from hudi_flight_engine.metadata.statistics.records import combine
from hudi_flight_engine.metadata.values import decode_value, encode_value, layout_of
from hudi_flight_engine.runtime.sorting import (
    count_keys_before,
    mark_last_of_each_key,
    merge_sorted,
    sort_by_key,
)

Parts = Sequence[Run | Removal]
"""Oldest first."""

_KEYS_PER_BLOCK = 4
"""With more keys than this to seek, nearly every block is needed."""


def widest_schema(parts: Parts, least: str) -> str:
    """Hudi's releases only ever added fields."""
    schemas = [least, *(part.schema for part in parts if isinstance(part, Run))]
    return max(schemas, key=lambda schema: len(layout_of(schema)))


def standing(
    partition: str, parts: Parts, schema: str, blocks: Mapping[int, Sequence[int]] | None = None
) -> Iterator[pa.Table]:
    """Sorted entries in this schema. `blocks` limits some parts, by their place in the list."""
    runs = (_entries(part, schema, (blocks or {}).get(n)) for n, part in enumerate(parts))
    resolve = _newest if partition == RECORD_INDEX else partial(_combined, schema)
    for versions in merge_sorted(runs):
        entries = resolve(versions)
        yield filter_rows(entries, np.asarray(entries.column(1).is_valid()))


def newest_records(parts: Parts, keys: Any) -> Iterator[tuple[str, HFileCells]]:
    """The last record of each of these sorted keys that was not removed since, with its schema."""
    for part in reversed(parts):
        if len(keys) == 0:
            return
        if isinstance(part, Removal):
            keys = keys.filter(pc.invert(pc.is_in(keys, part.keys())))
            continue
        is_few = len(keys) < _KEYS_PER_BLOCK * len(part.index.blocks)
        found = [keys[:0]]
        for cells in part.batches_near(keys.to_pylist()) if is_few else part.batches():
            is_wanted = _is_among(cells.keys, keys)
            found.append(cells.keys.filter(is_wanted))
            if len(found[-1]):
                yield part.schema, HFileCells(found[-1], cells.values.filter(is_wanted))
        keys = keys.filter(pc.invert(pc.is_in(keys, pa.concat_arrays(found))))


def look_up(index: IndexPartition, keys: Sequence[str]) -> dict[str, tuple[bytes, str]]:
    """For few keys: the last record of each, and its schema."""
    wanted = pa.array(sorted(key.encode() for key in keys), pa.large_binary())
    found: dict[str, tuple[bytes, str]] = {}
    for number, members in group_positions(group_numbers(wanted, len(index.groups))):
        (parts,) = index.parts([index.groups[number]])
        for schema, cells in newest_records(parts, wanted.take(members)):
            pairs = zip(cells.keys.to_pylist(), cells.values.to_pylist(), strict=True)
            found |= {key.decode(): (value, schema) for key, value in pairs if key and value}
    return found


def _is_among(sorted_keys: Any, sorted_wanted: Any) -> Any:
    """Only the wanted keys within their range are worth hashing."""
    wanted = pa.table([sorted_wanted], ["key"])
    start = count_keys_before(wanted, sorted_keys[0].as_py())
    end = count_keys_before(wanted, sorted_keys[-1].as_py()) + 1
    return pc.is_in(sorted_keys, sorted_wanted[start:end])


def _entries(part: Run | Removal, schema: str, blocks: Sequence[int] | None) -> Iterator[pa.Table]:
    if isinstance(part, Removal):
        keys = part.keys()
        yield sort_by_key(entries_of(keys, pa.nulls(len(keys), pa.large_binary())))
        return
    for keys, values in part.batches(blocks):
        is_same = layout_of(part.schema) == layout_of(schema)
        yield entries_of(keys, values if is_same else _converted(values, part.schema, schema))


def _converted(values: Any, written: str, schema: str) -> Any:
    """For what was written before an upgrade. The record index has few distinct values."""
    coded = values.dictionary_encode()
    distinct = [decode_value(value, written) for value in coded.dictionary.to_pylist()]
    converted = [encode_value(record, schema) for record in distinct]
    return pa.array(converted, pa.large_binary()).take(coded.indices)


def _newest(versions: pa.Table) -> pa.Table:
    return filter_rows(versions, mark_last_of_each_key(versions))


def _combined(schema: str, versions: pa.Table) -> pa.Table:
    """Statistics may add to earlier ones. There is a record for each file, not for each row."""
    is_last = mark_last_of_each_key(versions)
    if is_last.all():
        return versions
    values = single_chunk(versions.column(1)).to_pylist()
    for place in (np.flatnonzero(~is_last) + 1).tolist():
        if values[place - 1] and values[place]:
            values[place] = combine(values[place - 1], values[place], schema)
    return filter_rows(entries_of(versions.column(0), pa.array(values, pa.large_binary())), is_last)
