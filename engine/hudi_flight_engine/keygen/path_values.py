"""What a partition path says about the rows under it."""

import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from hudi_flight_engine.arrow.arrays import type_at
from hudi_flight_engine.config.table import TableConfig
from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError
from hudi_flight_engine.expr import ColumnRange
from hudi_flight_engine.keygen.paths import DEFAULT_PARTITION, escape, level_tags
from hudi_flight_engine.keygen.text import prints_one_way, text_of


def partition_ranges(
    config: TableConfig, schema: pa.Schema, path: str
) -> dict[tuple[str, ...], ColumnRange]:
    """Bounds on the partition columns, leaving out any that the path does not prove."""
    return {
        tuple(name.split(".")): _range(value)
        for name, value in _known_values(config, schema, path).items()
        # A float column may have been widened since, and has two zeros and NaN besides.
        if not pa.types.is_floating(value.type)
    }


def partition_values(
    config: TableConfig, schema: pa.Schema, path: str
) -> "dict[str, pa.Scalar[Any]]":
    """The partition columns of a table that leaves them out of its files."""
    values = _known_values(config, schema, path)
    for name in config.partition_by:
        if name not in values:
            raise UnsupportedError(
                f'the column "{name}" is not in the files, and the path "{path}" does not give it'
            )
    return values


def sole_values(
    config: TableConfig, schema: pa.Schema, path: str, columns: Sequence[str]
) -> pa.Table | None:
    """One row with the values that all rows under the path have; None if they may differ."""
    ranges, values = partition_ranges(config, schema, path), {}
    for name in columns:
        bounds = ranges.get((name,))
        if bounds is None or (bounds.has_null and bounds.has_value):
            return None
        values[name] = pa.array([bounds.low], schema.field(name).type)
    return pa.table(values)


def _range(value: "pa.Scalar[Any]") -> ColumnRange:
    if value.is_valid:
        return ColumnRange(value, value, has_null=False, has_value=True)
    if pa.types.is_string(value.type):
        # The default partition also takes empty strings, and its own name.
        low, high = pa.scalar(""), pa.scalar(DEFAULT_PARTITION)
        return ColumnRange(low, high, has_null=True, has_value=True)
    return ColumnRange(None, None, has_null=True, has_value=False)


def _known_values(config: TableConfig, schema: pa.Schema, path: str) -> "dict[str, pa.Scalar[Any]]":
    try:
        tags = level_tags(config)
    except UnsupportedError:
        return {}
    folders = [path] if len(tags) == 1 else path.split("/")
    if not path or len(folders) != len(tags):
        return {}
    values = {}
    for name, tag, folder in zip(config.partition_by, tags, folders, strict=True):
        kind = type_at(schema, name)
        text = _unwrap(config, name, kind, folder) if tag == "SIMPLE" and kind else None
        if kind and text and (value := _parse(text, kind, name)) is not None:
            values[name] = value
    return values


def _unwrap(config: TableConfig, name: str, kind: pa.DataType, folder: str) -> str | None:
    """The value's text, or None if the folder is not named as the table's settings say."""
    if folder.startswith(f"{name}=") != config.hive_style:
        return None
    text = folder.removeprefix(f"{name}=")
    if "/" in text and pa.types.is_date32(kind):
        return text.replace("/", "-")
    if re.search(r"\d/\d", text):
        # Spark can turn the dashes of a date string into slashes, and leaves no sign of it.
        return None
    if not config.url_encoded:
        return text
    decoded = unquote(text)
    return decoded if escape(decoded) == text else None


def _parse(text: str, kind: pa.DataType, name: str) -> "pa.Scalar[Any] | None":
    """The one value that prints as this text."""
    if text == DEFAULT_PARTITION:
        return pa.scalar(None, kind)
    if not (prints_one_way(kind) or pa.types.is_timestamp(kind) or pa.types.is_floating(kind)):
        return None
    try:
        column = pa.chunked_array([[text]], pa.string())
        values = (column.cast(pa.int64()) if pa.types.is_timestamp(kind) else column).cast(kind)
        return values[0] if text_of(values, name)[0].as_py() == text else None
    except (pa.ArrowInvalid, InvalidRequestError, UnicodeError):
        return None
