"""Operations on Arrow data that pyarrow lacks, or does badly on large chunked tables."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Indices: TypeAlias = NDArray[np.int64]
Numbers: TypeAlias = NDArray[np.integer[Any]]
Mask: TypeAlias = NDArray[np.bool_]
AnyArray: TypeAlias = "pa.ChunkedArray[Any] | pa.Array[Any]"

_SAFE_BYTES = 128 << 20
"""Far enough below the 2 GiB that one array of strings or lists can hold, even with skew."""
_SMALL_CHUNK_BYTES = 1 << 20
_SMALL_ARRAY_BYTES = 8 << 10
_FEW_CODES = 16
_FEW_COLUMNS = 16


def take(rows: pa.Table, indices: Indices) -> pa.Table:
    """Return the rows at these positions.

    `Table.take` first joins all chunks, which is slow for a few rows and fails above 2 GiB.
    """
    if len(indices) == 0:
        return rows.slice(0, 0)
    if len(indices) == 1 and rows.num_columns:  # this copies the row in a third of the time
        row = rows.slice(int(indices[0]), 1).to_batches()
        return pa.Table.from_batches([pa.concat_batches(row)])  # type: ignore[attr-defined]
    if rows.num_columns and rows.column(0).num_chunks == 1 and len(whole := rows.to_batches()) == 1:
        return _take_ascending(whole, indices)  # within one batch, any order will do
    if np.all(indices[1:] >= indices[:-1]):
        first, last = int(indices[0]), int(indices[-1])
        return _take_ascending(rows.slice(first, last + 1 - first).to_batches(), indices - first)
    batches = rows.to_batches()
    if len(batches) == 1:
        return _take_ascending(batches, indices)
    pieces = []
    step = count_rows_within(rows, _SAFE_BYTES)
    for start in range(0, len(indices), step):
        ascending, positions = np.unique(indices[start : start + step], return_inverse=True)
        taken = _take_ascending(batches, ascending)
        # The rows asked for may be far larger than the average that set the step.
        is_too_large = taken.nbytes > 2 * _SAFE_BYTES
        pieces.append(take(taken, positions) if is_too_large else taken.take(positions))
    return pa.concat_tables(pieces)


def _take_ascending(batches: list[pa.RecordBatch], indices: Indices) -> pa.Table:
    if len(batches) == 1:
        return pa.Table.from_batches([batches[0].take(indices)])
    starts = np.cumsum([0, *(batch.num_rows for batch in batches)])
    edges = pairwise(np.searchsorted(indices, starts))
    taken = [
        batch.take(indices[first:last] - start)
        for batch, start, (first, last) in zip(batches, starts, edges, strict=False)
        if last > first
    ]
    return pa.Table.from_batches(taken)


def filter_rows(rows: pa.Table, wanted: Mask) -> pa.Table:
    """Return the wanted rows, with no copy if that is all of them."""
    return rows if wanted.all() else rows.filter(pa.array(wanted))


def consolidate(rows: pa.Table, num_partitions: int = 1) -> pa.Table:
    """Join chunks that are too small to work on efficiently.

    `num_partitions` is into how many parts the caller will split each chunk.
    """
    least = max(_SMALL_CHUNK_BYTES, _SMALL_ARRAY_BYTES * rows.num_columns * num_partitions)
    chunks = max((column.num_chunks for column in rows.columns), default=0)
    if chunks <= 1 or count_bytes(rows) // chunks >= min(least, _SAFE_BYTES // 2):
        return rows
    pieces = [join_chunks(piece) for piece in split_by_bytes(rows, _SAFE_BYTES)]
    return pa.concat_tables(pieces) if pieces else rows


def join_chunks(rows: pa.Table) -> pa.Table:
    """Make each column one array, unless Arrow cannot join the dictionaries of one exactly."""
    if not all(map(_joins_exactly, rows.schema.types)):
        return rows
    try:
        return rows.combine_chunks()
    except pa.ArrowInvalid:  # the dictionaries have too many values for their codes
        return rows


def _joins_exactly(kind: pa.DataType) -> bool:
    """Whether the type's dictionaries, if it has any, are all of text or integers.

    Arrow refuses to join those of nested values, turns -0.0 into 0.0, and garbles half floats.
    """
    if isinstance(kind, pa.DictionaryType):
        texts = pa.string(), pa.large_string(), pa.string_view()
        return kind.value_type in texts or pa.types.is_integer(kind.value_type)
    if isinstance(kind, pa.BaseExtensionType):
        return _joins_exactly(kind.storage_type)
    count = kind.num_fields
    return not count or all(_joins_exactly(kind.field(number).type) for number in range(count))


def single_chunk(column: pa.ChunkedArray[Any]) -> Any:
    """Return a column as one array. `combine_chunks` would copy even a single chunk."""
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def split_by_bytes(rows: pa.Table, max_bytes: int) -> Iterator[pa.Table]:
    """Cut a table into slices of equal length that average at most this size."""
    step = count_rows_within(rows, max_bytes)
    if step == rows.num_rows:
        return iter([rows])
    return (rows.slice(start, step) for start in range(0, rows.num_rows, step))


def rebatch(tables: Iterable[pa.Table], max_bytes: int) -> Iterator[pa.Table]:
    """Join small tables and cut large ones, so that each comes near this size."""
    waiting: list[pa.Table] = []
    size = 0
    for piece in (piece for table in tables for piece in split_by_bytes(table, max_bytes)):
        piece_bytes = count_bytes(piece)
        if waiting and size + piece_bytes > max_bytes:
            yield pa.concat_tables(waiting)
            waiting, size = [], 0
        waiting.append(piece)
        size += piece_bytes
    if waiting:
        yield pa.concat_tables(waiting)


def count_bytes(rows: pa.Table) -> int:
    """Return about what `nbytes` does, which is slow for a wide table: it visits every array."""
    if rows.num_columns <= _FEW_COLUMNS:
        return rows.nbytes
    widths = [_fixed_width(kind) for kind in rows.schema.types]
    others = rows.select([number for number, width in enumerate(widths) if not width])
    return sum(widths) * rows.num_rows + others.nbytes


def _fixed_width(kind: pa.DataType) -> int:
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind)
    return kind.byte_width if is_number or pa.types.is_temporal(kind) else 0


def count_rows_within(rows: pa.Table, max_bytes: int) -> int:
    """Return how many rows go in each slice, if equal slices are to average at most this size."""
    if rows.get_total_buffer_size() <= max_bytes:  # never less than `nbytes`, and much quicker
        return max(1, rows.num_rows)
    pieces = max(1, -(-count_bytes(rows) // max_bytes))
    return max(1, -(-rows.num_rows // pieces))


def column_at(rows: pa.Table, dotted: str) -> pa.ChunkedArray[Any]:
    """Return a column, or by a path such as `a.b`, a field of a struct column."""
    name, *fields = dotted.split(".")
    return pc.struct_field(rows[name], fields) if fields else rows[name]


def struct_field(values: Any, name: str) -> Any:
    """Like `pc.struct_field` for one array, in time that does not grow with the other fields."""
    field = values.field(name)
    if not values.null_count:
        return field
    return pa.StructArray.from_arrays([field], [name], mask=values.is_null()).flatten()[0]


def top_level_columns(*dotted: str) -> list[str]:
    """Return the names of the columns that hold these columns or fields, each once."""
    return list(dict.fromkeys(name.split(".")[0] for name in dotted))


def type_at(schema: pa.Schema, dotted: str) -> pa.DataType | None:
    """Return the type of a column or struct field, or None if there is no such path."""
    parent: Any = schema
    for name in dotted.split("."):
        if not isinstance(parent, pa.Schema | pa.StructType) or parent.get_field_index(name) < 0:
            return None
        parent = parent.field(name).type
    kind: pa.DataType = parent
    return kind


def with_column(rows: pa.Table, name: str, values: AnyArray) -> pa.Table:
    """Replace the values of a column. For many, use `with_columns`: each call copies them all."""
    position = rows.schema.get_field_index(name)
    return rows.set_column(position, rows.schema.field(position), values)


def with_columns(rows: pa.Table, values: Mapping[str, AnyArray]) -> pa.Table:
    """Replace the values of some columns, by others of the same types."""
    if not values:
        return rows
    pairs = zip(rows.column_names, rows.columns, strict=True)
    return pa.Table.from_arrays([values.get(name, old) for name, old in pairs], schema=rows.schema)


def to_mask(values: AnyArray) -> Mask:
    """Convert booleans to a numpy mask, in which null is false."""
    filled = pc.fill_null(values, pa.scalar(False)) if values.null_count else values
    return np.asarray(filled, dtype=np.bool_)


def min_max(values: AnyArray) -> tuple[Any, Any]:
    """Return the least and the greatest value."""
    found: Any = pc.min_max(values)
    return found["min"].as_py(), found["max"].as_py()


def has_nan(rows: pa.Table) -> bool:
    """Whether a column or a struct's field has a NaN. Lists and maps are not searched."""
    while any(map(pa.types.is_struct, rows.schema.types)):
        rows = rows.flatten()
    floats = (n for n, kind in enumerate(rows.schema.types) if pa.types.is_floating(kind))
    return any(pc.any(pc.is_nan(rows.column(number))).as_py() for number in floats)


def repeat_value(value: Any, count: int) -> pa.Array[Any]:
    array: pa.Array[Any] = pa.repeat(value, count)
    return array


def dictionary_encode(values: pa.ChunkedArray[Any]) -> tuple[Indices, pa.Array[Any]]:
    """Return a code for each value, counting from 0, and the distinct values in that order."""
    if len(values) == 0:
        return np.empty(0, np.int64), pa.array([], values.type)
    chunks: Any = pc.dictionary_encode(values, null_encoding="encode").chunks
    codes = np.concatenate([chunk.indices.to_numpy() for chunk in chunks])
    return codes.astype(np.int64), chunks[-1].dictionary


def positions_in(values: AnyArray, wanted: AnyArray) -> Indices:
    """Return the position of each value in `wanted`, or -1 if it is not there."""
    found = pc.index_in(values, value_set=wanted)
    return np.asarray(pc.fill_null(found, pa.scalar(-1, pa.int32())), dtype=np.int64)


def group_positions(codes: Numbers) -> Iterator[tuple[int, Indices]]:
    """Yield each code that occurs, in ascending order, with its positions in ascending order."""
    if len(codes) == 0:
        return
    least, greatest = int(codes.min()), int(codes.max())
    if greatest - least < _FEW_CODES:  # a pass for each needs less time and memory than a sort
        found = ((code, np.flatnonzero(codes == code)) for code in range(least, greatest + 1))
        yield from ((code, positions) for code, positions in found if len(positions))
        return
    if least >= 0 and greatest < 1 << 16:
        codes = codes.astype(np.uint16)  # numpy sorts these in linear time
    order = np.argsort(codes, kind="stable")
    in_order = codes[order]
    edges = np.flatnonzero(in_order[1:] != in_order[:-1]) + 1
    for start, end in pairwise([0, *edges.tolist(), len(codes)]):
        yield int(in_order[start]), order[start:end]
