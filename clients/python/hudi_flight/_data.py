"""Converts the rows that callers pass, such as frames and dicts, to Arrow.

Arrow picks one type for a column of Python objects, and silently alters some values that do not fit
it. Much of this module detects those cases, and refuses them.
"""

import re
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from itertools import chain, compress, islice
from operator import attrgetter, countOf
from typing import Any, Protocol

import pyarrow as pa

from hudi_flight._results import Description
from hudi_flight.errors import InvalidRequestError
from hudi_flight.protocol.requests import PutRequest


class ArrowStream(Protocol):
    """Anything with Arrow's stream interface: a table, a reader, a data frame or a scan."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


class LazyFrame(Protocol):
    """A lazy frame of Polars, described without importing Polars."""

    def collect_schema(self) -> Any: ...


Data = (
    ArrowStream
    | LazyFrame
    | Mapping[str, Any]
    | Iterable[Mapping[str, Any]]
    | Iterable[pa.RecordBatch]
)
"""Whatever a write accepts as rows."""
Rows = pa.Table | pa.RecordBatchReader

_MissingKeyCheck = Callable[[list[str]], None]
_UNCONVERTIBLE = (ValueError, TypeError, OverflowError, pa.ArrowException)


def convert_data_for_write(
    data: Data, request: PutRequest, describe: Callable[[], Description]
) -> Rows:
    """Convert the rows of a write to an existing table.

    A key that only some dicts have becomes null in the others. That is refused where a null would
    do harm: in a partial upsert, and in a partition column. `describe` may cost a call to the
    server, so it is used only if keys are missing.
    """

    def check_missing_keys(names: list[str]) -> None:
        if request.partial:
            raise InvalidRequestError(
                "the rows of a partial upsert must all have the same columns, "
                f'but some lack "{names[0]}"'
            )
        if request.operation in ("append", "overwrite_table"):
            return
        table = describe()
        needs_partition = request.operation != "delete" or not table.global_keys
        for name in table.partition_by if needs_partition else ():
            if any(f"{name}.".startswith(f"{one}.") or _is_label_of(one, name) for one in names):
                raise InvalidRequestError(f'some rows lack the partition column "{name}"')

    return convert_data(data, check_missing_keys)


def _is_label_of(key: str, column: str) -> bool:
    """Whether the server would take a key like `Order Date` for a column like `order_date`."""

    def letters(text: str) -> str:
        return re.sub(r"[\W_]", "", unicodedata.normalize("NFKD", text)).lower()

    is_label = not (key.isascii() and key.replace(".", "").isidentifier())
    return is_label and letters(key) == letters(column)


def convert_data(data: Data, check_missing_keys: _MissingKeyCheck = lambda names: None) -> Rows:
    """Return a table for rows that are in memory, and so can be sent again; else a reader."""
    source: Any = data
    if isinstance(source, Rows):
        return source
    if isinstance(source, pa.RecordBatch):
        return pa.Table.from_batches([source])
    if _is_instance(source, "polars", "LazyFrame"):
        source = source.collect()
    if _is_instance(source, "polars", "DataFrame"):
        table: pa.Table = source.to_arrow()  # its stream has views, which cannot be cut small
        return table
    if not hasattr(source, "__arrow_c_stream__") and not isinstance(source, Mapping):
        source = _from_iterable(source)
        if isinstance(source, Rows):
            return source
    try:
        if _is_instance(source, "pandas", "DataFrame"):
            return _from_pandas(source)
        if isinstance(source, Mapping):
            return pa.table({name: _to_column(name, values) for name, values in source.items()})
        if isinstance(source, list):
            return _from_dicts(source, check_missing_keys)
        return pa.RecordBatchReader.from_stream(source)
    except _UNCONVERTIBLE as error:
        raise InvalidRequestError(f"the data cannot be turned into Arrow: {error}") from error


def _is_instance(value: object, module: str, name: str) -> bool:
    """Test for a class of an optional library, without importing the library."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _from_iterable(items: object) -> Rows | list[Mapping[str, Any]]:
    """Turn record batches into Arrow rows, and dicts into a list. The first item decides."""
    if isinstance(items, Iterable) and not isinstance(items, str | bytes):
        rest = iter(items)
        first = list(islice(rest, 1))
        if first and isinstance(first[0], pa.RecordBatch):
            batches = _check_batches(first[0].schema, chain(first, rest))
            reader = pa.RecordBatchReader.from_batches(first[0].schema, batches)
            return reader.read_all() if isinstance(items, Sequence) else reader
        if all(isinstance(row, Mapping) for row in first):
            return [*first, *rest]
    raise TypeError(f"expected a data frame, Arrow data or dicts, not {type(items).__name__}")


def _check_batches(schema: pa.Schema, batches: Iterable[object]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        if not isinstance(batch, pa.RecordBatch) or not batch.schema.equals(schema):
            raise InvalidRequestError("the data must all be record batches of one schema")
        yield batch


def _from_pandas(frame: Any) -> pa.Table:
    """Convert a pandas frame. A named index becomes a column; an unnamed one is dropped."""
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(named) if named else frame
    maps = {
        name: kind
        for name, column in frame.items()
        if (kind := _infer_map_type(column)) is not None
    }
    rows = pa.Table.from_pandas(frame.assign(**dict.fromkeys(maps)), preserve_index=False)
    for name, kind in maps.items():
        entries = pa.array(frame[name], kind, from_pandas=True)
        rows = rows.set_column(rows.schema.get_field_index(name), name, entries)
    for (name, objects), column in zip(frame.items(), rows.columns, strict=True):
        if objects.dtype == object:
            _check_unchanged(name, objects, column)
    return rows


def _infer_map_type(column: Any) -> pa.DataType | None:
    """Recognise a map, which `to_pandas` made into lists of pairs that Arrow would refuse."""
    if column.dtype != object:
        return None
    filled = (one for one in column if one is not None and (not isinstance(one, list) or one))
    match next(filled, None):
        case list([tuple((str(), _)), *_]):
            values = [value for entries in column.dropna() for _, value in entries]
            kind: Any = pa.array(values, from_pandas=True).type
            found: pa.DataType = pa.map_(pa.string(), kind)
            return found
    return None


def _from_dicts(
    rows: Sequence[Mapping[str, Any]], check_missing_keys: _MissingKeyCheck
) -> pa.Table:
    """Convert dicts. Unlike `Table.from_pylist`, keep the columns that the first row lacks."""
    if not all(isinstance(row, Mapping) for row in rows):
        raise TypeError("some rows are dicts, and some are not")
    names = dict.fromkeys(name for row in rows for name in row)
    table = pa.table({name: _to_column(name, [row.get(name) for row in rows]) for name in names})
    if missing := list(_find_missing_keys(rows, table.schema)):
        check_missing_keys(missing)
    return table


def _find_missing_keys(
    rows: Sequence[Mapping[str, Any]], fields: Any, parent: str = ""
) -> Iterator[str]:
    """Yield the dotted names of the columns and struct fields that only some dicts have."""
    is_ragged = min(map(len, rows), default=0) < len(fields)
    for field in fields:
        name = field.name
        if is_ragged and not all(name in row for row in rows):
            yield parent + name
        if pa.types.is_struct(field.type):
            inner = [one for row in rows if isinstance(one := row.get(name), Mapping)]
            yield from _find_missing_keys(inner, field.type, f"{parent}{name}.")


def _to_column(name: str, values: Any) -> Any:
    if isinstance(values, str | bytes | Mapping) or not hasattr(values, "__iter__"):
        raise TypeError(f"{name!r} is not a list of values; for one row, pass a list of one dict")
    is_list = isinstance(values, list | tuple)
    if not is_list and str(getattr(values, "dtype", "")) != "object":
        return values
    try:
        column = _from_objects(values) if is_list else pa.array(values)
    except _UNCONVERTIBLE as error:
        raise ValueError(f"column {name!r}: {error}") from error
    _check_unchanged(name, values, column)
    return column


def _check_unchanged(name: object, values: Iterable[Any], column: Any) -> None:
    """Raise if converting these Python objects to `column` altered any, at any depth."""
    kind = column.type
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        return
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if pa.types.is_decimal(kind) and column.null_count:
        missing = compress(values, column.is_null().to_pylist())
        if any(isinstance(one, Decimal) for one in missing):
            raise ValueError(f"column {name!r} has a decimal that is not a number")
    present = list(compress(values, column.is_valid().to_pylist()) if column.null_count else values)
    if pa.types.is_struct(kind):
        for field, child in zip(kind, column.drop_null().flatten(), strict=True):
            _check_unchanged(name, [one.get(field.name) for one in present], child)
    elif pa.types.is_map(kind):
        items = column.view(pa.list_(kind.field(0))).flatten().field(1)
        pairs = (one.items() if isinstance(one, Mapping) else one for one in present)
        _check_unchanged(name, [value for _, value in chain.from_iterable(pairs)], items)
    elif pa.types.is_list(kind):
        if any(str(getattr(one, "dtype", "object")) == "object" for one in present):
            _check_unchanged(name, list(chain.from_iterable(present)), column.flatten())
    elif mixed := _describe_mixed_values(present, kind):
        raise ValueError(f"column {name!r} has {mixed}")


def _describe_mixed_values(values: list[Any], kind: Any) -> str | None:
    """Say which mix of values a column of this type would alter, or return None."""
    classes = set(map(type, values))
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        has_booleans = any(one.__name__ in ("bool", "bool_") for one in classes)  # or NumPy's
        return "both numbers and booleans" if has_booleans else None
    if pa.types.is_binary(kind):
        return "both text and bytes" if any(issubclass(one, str) for one in classes) else None
    if not (pa.types.is_date(kind) or pa.types.is_timestamp(kind)):
        return None
    if any(issubclass(one, int | float) for one in classes):
        return "both times and numbers"
    are_times = {issubclass(one, datetime) for one in classes}
    if pa.types.is_date(kind):
        return "both dates and datetimes" if True in are_times else None
    if are_times == {True} and 0 < countOf(map(attrgetter("tzinfo"), values), None) < len(values):
        return "datetimes both with and without a time zone"
    may_have_nanoseconds = kind.unit != "ns" and classes != {datetime}
    if may_have_nanoseconds and any(getattr(one, "nanosecond", 0) for one in values):
        return "a timestamp with digits below a microsecond"
    return None


def _from_objects(values: Sequence[Any]) -> Any:
    """Convert a list, which may hold pandas' `NA`, `NaT`, NaN among text, or nanoseconds."""
    try:
        column = pa.array(values)
        if not pa.types.is_temporal(column.type):
            return column
    except _UNCONVERTIBLE:
        pass
    column = pa.array(values, from_pandas=True)
    is_timestamp = isinstance(column.type, pa.TimestampType)
    if is_timestamp and any(getattr(value, "nanosecond", 0) > 0 for value in values):
        return pa.array(values, pa.timestamp("ns", column.type.tz), from_pandas=True)
    return column
