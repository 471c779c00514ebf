"""Partition paths: one level of folders for each partition column."""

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
from hudi_flight_engine.expr import ColumnRange
from hudi_flight_engine.keygen.generator_types import GeneratorType, generator_type, partition_tags
from hudi_flight_engine.keygen.java_text import (
    Codes,
    Column,
    TimestampStyle,
    distinct_values,
    has_stable_text,
    is_zoned_timestamp,
    java_text,
)
from hudi_flight_engine.keygen.timestamp_paths import time_levels

DEFAULT_PARTITION = "__HIVE_DEFAULT_PARTITION__"

_SLASHED_DATES = "hoodie.datasource.write.slash.separated.date.partitioning"
_MAX_SEGMENT_BYTES = 255
# Object stores allow 1,024 bytes for the table's prefix, this and a file name.
_MAX_PATH_BYTES = 768
_ESCAPED = re.compile(r"""[\x00-\x1f\x7f"#%'*/:=?\\{\[\]^]""")
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")


class PathLevel(Protocol):
    @property
    def name(self) -> str: ...

    def texts(self, column: Column) -> tuple[list[str], Codes]:
        """Unescaped folder names, and each row's index into them."""


@dataclass(frozen=True)
class _ValueLevel:
    """A folder named after the value itself."""

    name: str
    moments: TimestampStyle = TimestampStyle.MICROS
    slashed: bool = False

    def texts(self, column: Column) -> tuple[list[str], Codes]:
        values, codes = distinct_values(column)
        texts = java_text(pa.chunked_array([values]), self.name, self.moments).to_pylist()
        return [text or DEFAULT_PARTITION for text in texts], codes


@dataclass(frozen=True)
class _ExactLevel:
    """As a `ValueLevel`, but no two values have the same text."""

    name: str

    def texts(self, column: Column) -> tuple[list[str], Codes]:
        values, codes = distinct_values(column)
        return list(map(repr, java_text(pa.chunked_array([values]), self.name).to_pylist())), codes


@dataclass(frozen=True)
class PathFormat:
    levels: tuple[PathLevel, ...]
    hive_style: bool
    url_encoded: bool

    def spell(self, rows: pa.Table, strict: bool) -> tuple[list[str], Codes]:
        """The distinct paths, and each row's index into them."""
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
        return _without_repeats(paths, codes)

    def exact(self, columns: Collection[str]) -> "PathFormat":
        """A form of only these levels, which tells apart the values that share a folder.

        A level that a timestamp key generator makes stays as it is: its period is the partition.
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
            if strict and (flaw := _flaw(folder, outermost=level is self.levels[0])):
                raise InvalidRequestError(
                    f'the partition column "{level.name}" cannot hold {text[:80]!r}: {flaw}'
                )
        return folders, codes

    def _folder(self, level: PathLevel, text: str) -> str:
        plain = level if isinstance(level, _ValueLevel) else None
        if self.url_encoded or (plain and plain.moments is TimestampStyle.SQL):
            text = escape_folder_name(text)
        if self.hive_style:
            text = f"{level.name}={text}"
        return text.replace("-", "/") if plain and plain.slashed else text

    def _check_lengths(self, paths: list[str]) -> None:
        for path in paths:
            if len(path.encode()) > _MAX_PATH_BYTES:
                names = ", ".join(f'"{level.name}"' for level in self.levels)
                raise InvalidRequestError(
                    f"the partition path {path[:80]!r}, from {names}, "
                    f"is over {_MAX_PATH_BYTES} bytes long"
                )


def possible_path_formats(
    config: TableConfig, schema: pa.Schema, slashed: bool = False
) -> list[PathFormat]:
    """Every form that Hudi may have given this table's paths, the usual one first.

    `slashed` stands for the setting that turns dashes into slashes, which Spark does not record.
    """
    alone = len(config.partition_by) == 1 or generator_type(config) is GeneratorType.CUSTOM
    slashed = alone and (slashed or config.flag(_SLASHED_DATES))
    choices = [
        _levels(config, name, type_at(schema, name) or pa.null(), tag, slashed)
        for name, tag in zip(config.partition_by, level_tags(config), strict=True)
    ]
    return [
        PathFormat(levels, config.hive_style, config.url_encoded) for levels in product(*choices)
    ]


def level_tags(config: TableConfig) -> list[str]:
    """`SIMPLE` or `TIMESTAMP` for each partition column; empty where the table does not say."""
    kind = generator_type(config)
    if kind is GeneratorType.CUSTOM:
        return partition_tags(config)
    return ["TIMESTAMP" if kind is GeneratorType.TIMESTAMP else "SIMPLE"] * len(config.partition_by)


def escape_folder_name(text: str) -> str:
    return _ESCAPED.sub(lambda match: f"%{ord(match[0]):02X}", text)


def _levels(
    config: TableConfig, name: str, kind: pa.DataType, tag: str, slashed: bool
) -> list[PathLevel]:
    levels: list[PathLevel] = []
    if tag != "TIMESTAMP":
        forms = list(TimestampStyle) if is_zoned_timestamp(kind) else [TimestampStyle.MICROS]
        levels += [_ValueLevel(name, moments, slashed) for moments in forms]
    if tag != "SIMPLE":
        levels += time_levels(config, name, kind)
    return levels


def _flaw(folder: str, outermost: bool) -> str | None:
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


def _without_repeats(paths: list[str], codes: Codes) -> tuple[list[str], Codes]:
    """Different values can share a path: null and empty, or two moments of one day."""
    positions: dict[str, int] = {}
    moved = [positions.setdefault(path, len(positions)) for path in paths]
    if len(positions) == len(paths):
        return paths, codes
    return list(positions), np.array(moved, np.int32)[codes]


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


def constant_partition_values(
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
    return decoded if escape_folder_name(decoded) == text else None


def _parse(text: str, kind: pa.DataType, name: str) -> "pa.Scalar[Any] | None":
    """The one value that prints as this text."""
    if text == DEFAULT_PARTITION:
        return pa.scalar(None, kind)
    if not (has_stable_text(kind) or pa.types.is_timestamp(kind) or pa.types.is_floating(kind)):
        return None
    try:
        column = pa.chunked_array([[text]], pa.string())
        values = (column.cast(pa.int64()) if pa.types.is_timestamp(kind) else column).cast(kind)
        return values[0] if java_text(values, name)[0].as_py() == text else None
    except (pa.ArrowInvalid, InvalidRequestError, UnicodeError):
        return None
