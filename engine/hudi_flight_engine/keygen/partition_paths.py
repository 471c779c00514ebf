"""Partition paths, which have one level of folders for each partition column.

Writers turn rows into paths with a `PathFormat`. Readers go the other way, and learn from a path
what values its rows can have.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, Protocol
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from hudi_flight_engine.arrow.arrays import column_at, type_at
from hudi_flight_engine.config.table_config import TableConfig
from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError
from hudi_flight_engine.expr.tree import ColumnRange
from hudi_flight_engine.keygen.generator_types import GeneratorType, generator_type, partition_tags
from hudi_flight_engine.keygen.java_text import (
    Codes,
    TimestampStyle,
    distinct_values,
    has_stable_text,
    is_zoned_timestamp,
    java_text,
)
from hudi_flight_engine.keygen.timestamp_paths import possible_time_levels
from hudi_flight_engine.schema.columns import Chunked

DEFAULT_PARTITION = "__HIVE_DEFAULT_PARTITION__"
"""The folder for rows whose partition value is null or empty."""

_SLASHED_DATES = "hoodie.datasource.write.slash.separated.date.partitioning"
_OLD_DEFAULT_FOLDER = re.compile(r"(^|[/=])default(/|$)")
_MAX_SEGMENT_BYTES = 255
# Object stores allow 1,024 bytes for the table's prefix, this and a file name.
_MAX_PATH_BYTES = 768
_ESCAPED = re.compile(r"""[\x00-\x1f\x7f"#%'*/:=?\\{\[\]^]""")
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")


@dataclass(frozen=True)
class PathFormat:
    """One way of turning a row's partition columns into its partition path."""

    levels: tuple[PathLevel, ...]
    hive_style: bool
    url_encoded: bool

    def format(self, rows: pa.Table, strict: bool) -> tuple[list[str], Codes]:
        """Return the distinct paths, and each row's index into them.

        If `strict`, a path that is not safe to use as a folder is refused.
        """
        if not self.levels:
            return [""], np.zeros(len(rows), np.int32)
        paths, codes = self._folders(self.levels[0], rows, strict)
        for level in self.levels[1:]:
            folders, inner = self._folders(level, rows, strict)
            pairs, codes = distinct_values(
                pa.chunked_array([codes.astype(np.int64) * len(folders) + inner])
            )
            indices = (divmod(pair, len(folders)) for pair in pairs.to_numpy().tolist())
            paths = [f"{paths[outer]}/{folders[last]}" for outer, last in indices]
        if strict:
            self._check_lengths(paths)
        return _deduplicate(paths, codes)

    def exact(self, columns: Collection[str]) -> PathFormat:
        """Return a format of only these columns, which tells apart values that share a folder.

        A level of the timestamp key generator stays as it is: its period is the partition.
        """
        levels = [
            _ExactLevel(level.name) if isinstance(level, _ValueLevel) else level
            for level in self.levels
            if level.name in columns
        ]
        return PathFormat(tuple(levels), hive_style=False, url_encoded=True)

    def _folders(self, level: PathLevel, rows: pa.Table, strict: bool) -> tuple[list[str], Codes]:
        texts, codes = level.texts(column_at(rows, level.name))
        folders = [self._folder(level, text) for text in texts]
        for text, folder in zip(texts, folders, strict=True):
            if strict and (reason := _why_unsafe(folder, outermost=level is self.levels[0])):
                raise InvalidRequestError(
                    f'the partition column "{level.name}" cannot hold {text[:80]!r}: {reason}'
                )
        return folders, codes

    def _folder(self, level: PathLevel, text: str) -> str:
        by_value = level if isinstance(level, _ValueLevel) else None
        if self.url_encoded or (by_value and by_value.timestamp_style is TimestampStyle.SQL):
            text = escape_folder_name(text)
        if self.hive_style:
            text = f"{level.name}={text}"
        return text.replace("-", "/") if by_value and by_value.dashes_to_slashes else text

    def _check_lengths(self, paths: list[str]) -> None:
        for path in paths:
            if len(path.encode()) > _MAX_PATH_BYTES:
                names = ", ".join(f'"{level.name}"' for level in self.levels)
                raise InvalidRequestError(
                    f"the partition path {path[:80]!r}, from {names}, "
                    f"is over {_MAX_PATH_BYTES} bytes long"
                )


class PathLevel(Protocol):
    """Names the folders of one partition column."""

    @property
    def name(self) -> str: ...

    def texts(self, column: Chunked) -> tuple[list[str], Codes]:
        """Return the unescaped folder names, and each row's index into them."""


@dataclass(frozen=True)
class _ValueLevel:
    """A folder named after the value itself."""

    name: str
    timestamp_style: TimestampStyle = TimestampStyle.MICROS
    dashes_to_slashes: bool = False

    def texts(self, column: Chunked) -> tuple[list[str], Codes]:
        values, codes = distinct_values(column)
        texts = java_text(pa.chunked_array([values]), self.name, self.timestamp_style).to_pylist()
        return [text or DEFAULT_PARTITION for text in texts], codes


@dataclass(frozen=True)
class _ExactLevel:
    """A `_ValueLevel` in which no two values have the same text, not even null and ""."""

    name: str

    def texts(self, column: Chunked) -> tuple[list[str], Codes]:
        values, codes = distinct_values(column)
        return list(map(repr, java_text(pa.chunked_array([values]), self.name).to_pylist())), codes


def possible_path_formats(
    config: TableConfig, schema: pa.Schema, dashes_to_slashes: bool = False
) -> list[PathFormat]:
    """Return every format that Hudi may have given this table's paths, the usual one first.

    `dashes_to_slashes` stands for Spark's setting of slash-separated dates, which it does not
    record.
    """
    # Hudi applies that setting only where it formats each column on its own.
    is_alone = len(config.partition_by) == 1 or generator_type(config) is GeneratorType.CUSTOM
    dashes_to_slashes = is_alone and (dashes_to_slashes or config.flag(_SLASHED_DATES))
    choices = [
        _possible_levels(config, name, type_at(schema, name) or pa.null(), tag, dashes_to_slashes)
        for name, tag in zip(config.partition_by, level_tags(config), strict=True)
    ]
    return [
        PathFormat(levels, config.hive_style, config.url_encoded) for levels in product(*choices)
    ]


def level_tags(config: TableConfig) -> list[str]:
    """Return `SIMPLE` or `TIMESTAMP` for each partition column, or "" if the table does not say."""
    generator = generator_type(config)
    if generator is GeneratorType.CUSTOM:
        return partition_tags(config)
    tag = "TIMESTAMP" if generator is GeneratorType.TIMESTAMP else "SIMPLE"
    return [tag] * len(config.partition_by)


def _possible_levels(
    config: TableConfig, name: str, data_type: pa.DataType, tag: str, dashes_to_slashes: bool
) -> list[PathLevel]:
    levels: list[PathLevel] = []
    if tag != "TIMESTAMP":
        styles = list(TimestampStyle) if is_zoned_timestamp(data_type) else [TimestampStyle.MICROS]
        levels += [_ValueLevel(name, style, dashes_to_slashes) for style in styles]
    if tag != "SIMPLE":
        levels += possible_time_levels(config, name, data_type)
    return levels


def escape_folder_name(text: str) -> str:
    """Percent-encode the characters that Hive and Hudi escape in a partition value."""
    return _ESCAPED.sub(lambda match: f"%{ord(match[0]):02X}", text)


def _why_unsafe(folder: str, outermost: bool) -> str | None:
    if outermost and ":" in folder.partition("/")[0]:
        return "Spark would take the colon for a URI scheme, unless the table URL-encodes its paths"
    if _CONTROL.search(folder):
        return "a folder name cannot hold a control character"
    for segment in folder.split("/"):
        if not segment:
            return "a leading, trailing or doubled slash makes a folder with no name"
        if segment in (".", ".."):
            return f'"{segment}" is not a folder of its own'
        if segment.lower().startswith(".hoodie"):
            return "names that start with .hoodie are Hudi's"
        if len(segment.encode()) > _MAX_SEGMENT_BYTES:
            return f"a folder name has at most {_MAX_SEGMENT_BYTES} bytes"
    return None


def _deduplicate(paths: list[str], codes: Codes) -> tuple[list[str], Codes]:
    """Merge equal paths. Different values can share one: null and empty, or two times of a day."""
    positions: dict[str, int] = {}
    moved = [positions.setdefault(path, len(positions)) for path in paths]
    if len(positions) == len(paths):
        return paths, codes
    return list(positions), np.array(moved, np.int32)[codes]


# What a path says about its rows


def partition_ranges(
    config: TableConfig, schema: pa.Schema, path: str
) -> dict[tuple[str, ...], ColumnRange]:
    """Return the bounds that a path proves for the partition columns, leaving out any others."""
    return {
        tuple(name.split(".")): _range_of_value(value)
        for name, value in _known_values(config, schema, path).items()
        # A float column may have been widened since, and has two zeros and NaN besides.
        if not pa.types.is_floating(value.type)
    }


def partition_values(
    config: TableConfig, schema: pa.Schema, path: str
) -> dict[str, pa.Scalar[Any]]:
    """Return the partition values in a path, for a table that leaves them out of its files."""
    values = _known_values(config, schema, path)
    for name in config.partition_by:
        if name not in values:
            raise UnsupportedError(
                f'the column "{name}" is not in the files, and the path "{path}" does not give it; '
                "read this table with Spark"
            )
    return values


def constant_partition_values(
    config: TableConfig, schema: pa.Schema, path: str, columns: Sequence[str]
) -> pa.Table | None:
    """Return one row with the values that all rows under a path have. None if they may differ."""
    ranges, values = partition_ranges(config, schema, path), {}
    for name in columns:
        bounds = ranges.get((name,))
        if bounds is None or (bounds.has_null and bounds.has_value):
            return None
        values[name] = pa.array([bounds.low], schema.field(name).type)
    return pa.table(values)


def partition_column(
    config: TableConfig, schema: pa.Schema, paths: Sequence[str], name: str
) -> Chunked | None:
    """Return the value that each of many paths proves for one column, or null if it proves none.

    It is far quicker than `partition_ranges` for each path, but gives up if one cannot be parsed.
    """
    types, count = _types_in_paths(config, schema), len(config.partition_by)
    if name not in types or pa.types.is_floating(data_type := types[name]):
        return None
    level, texts = config.partition_by.index(name), []
    for path in paths:
        folders = _split_path(path, count)
        text = _folder_value_text(config, name, data_type, folders[level]) if folders else None
        texts.append(text if text and text != DEFAULT_PARTITION else None)
    return _parse_texts(texts, data_type, name)


def is_old_default_partition(config: TableConfig, path: str) -> bool:
    """Whether a path has the folder `default`, which before table version 5 took the nulls too."""
    return config.version < 5 and bool(_OLD_DEFAULT_FOLDER.search(path))


def _range_of_value(value: pa.Scalar[Any]) -> ColumnRange:
    if value.is_valid:
        return ColumnRange(value, value, has_null=False, has_value=True)
    if pa.types.is_string(value.type):
        # The default partition also takes empty strings, and its own name.
        low, high = pa.scalar(""), pa.scalar(DEFAULT_PARTITION)
        return ColumnRange(low, high, has_null=True, has_value=True)
    return ColumnRange(None, None, has_null=True, has_value=False)


def _known_values(config: TableConfig, schema: pa.Schema, path: str) -> dict[str, pa.Scalar[Any]]:
    """Return the partition values that can be read from a path with certainty."""
    types, values = _types_in_paths(config, schema), {}
    folders = _split_path(path, len(config.partition_by))
    for name, folder in zip(config.partition_by, folders, strict=False):
        text = name in types and _folder_value_text(config, name, types[name], folder)
        if text == DEFAULT_PARTITION:
            values[name] = pa.scalar(None, types[name])
        elif text and (parsed := _parse_texts([text], types[name], name)):
            values[name] = parsed[0]
    return values


def _types_in_paths(config: TableConfig, schema: pa.Schema) -> dict[str, pa.DataType]:
    """Return the types of the partition columns whose folders are named after their values."""
    try:
        tags = zip(config.partition_by, level_tags(config), strict=True)
    except UnsupportedError:
        return {}
    return {name: kind for name, tag in tags if tag == "SIMPLE" and (kind := type_at(schema, name))}


def _split_path(path: str, num_levels: int) -> list[str]:
    """Return the folder of each level, or none if the path does not have that many."""
    folders = [path] if num_levels == 1 else path.split("/")
    return folders if path and len(folders) == num_levels else []


def _folder_value_text(
    config: TableConfig, name: str, data_type: pa.DataType, folder: str
) -> str | None:
    """Return the value's text, or None if the folder is not named as the table's settings say."""
    if folder.startswith(f"{name}=") != config.hive_style:
        return None
    if is_old_default_partition(config, folder):
        return None
    text = folder.removeprefix(f"{name}=")
    if "/" in text and pa.types.is_date32(data_type):
        return text.replace("/", "-")
    if "/" in text and re.search(r"\d/\d", text):
        # Spark can turn the dashes of a date string into slashes, and leaves no sign of it.
        return None
    if not config.url_encoded:
        return text
    decoded = unquote(text)
    return decoded if escape_folder_name(decoded) == text else None


def _parse_texts(texts: Sequence[str | None], data_type: pa.DataType, name: str) -> Chunked | None:
    """Return the one value that prints as each text. None if there is a text that has none."""
    is_timestamp = pa.types.is_timestamp(data_type)
    if not (has_stable_text(data_type) or is_timestamp or pa.types.is_floating(data_type)):
        return None
    try:
        column = pa.chunked_array([pa.array(texts, pa.string())])
        values = (column.cast(pa.int64()) if is_timestamp else column).cast(data_type)
        return values if java_text(values, name).equals(column) else None
    except (pa.ArrowInvalid, InvalidRequestError, UnicodeError):
        return None
