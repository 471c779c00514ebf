"""Partition paths: one level of folders for each partition column."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from itertools import product
from typing import Protocol

import numpy as np
import pyarrow as pa

from hudi_flight_engine.arrow.arrays import column_at, type_at
from hudi_flight_engine.config.table import TableConfig
from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.keygen.columns import Codes, Column, distinct
from hudi_flight_engine.keygen.kinds import Kind, kind_of, partition_tags
from hudi_flight_engine.keygen.text import Moments, is_instant, text_of
from hudi_flight_engine.keygen.time_levels import time_levels

DEFAULT_PARTITION = "__HIVE_DEFAULT_PARTITION__"

_SLASHED_DATES = "hoodie.datasource.write.slash.separated.date.partitioning"
_MAX_SEGMENT_BYTES = 255
# Object stores allow 1,024 bytes for the table's prefix, this and a file name.
_MAX_PATH_BYTES = 768
_ESCAPED = re.compile(r"""[\x00-\x1f\x7f"#%'*/:=?\\{\[\]^]""")
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")


class Level(Protocol):
    @property
    def name(self) -> str: ...

    def texts(self, column: Column) -> tuple[list[str], Codes]:
        """Unescaped folder names, and each row's index into them."""


@dataclass(frozen=True)
class ValueLevel:
    """A folder named after the value itself."""

    name: str
    moments: Moments = Moments.MICROS
    slashed: bool = False

    def texts(self, column: Column) -> tuple[list[str], Codes]:
        values, codes = distinct(column)
        texts = text_of(pa.chunked_array([values]), self.name, self.moments).to_pylist()
        return [text or DEFAULT_PARTITION for text in texts], codes


@dataclass(frozen=True)
class _ExactLevel:
    """As a `ValueLevel`, but no two values have the same text."""

    name: str

    def texts(self, column: Column) -> tuple[list[str], Codes]:
        values, codes = distinct(column)
        return list(map(repr, text_of(pa.chunked_array([values]), self.name).to_pylist())), codes


@dataclass(frozen=True)
class PathForm:
    levels: tuple[Level, ...]
    hive_style: bool
    url_encoded: bool

    def spell(self, rows: pa.Table, strict: bool) -> tuple[list[str], Codes]:
        """The distinct paths, and each row's index into them."""
        if not self.levels:
            return [""], np.zeros(len(rows), np.int32)
        paths, codes = self._folders(self.levels[0], rows, strict)
        for level in self.levels[1:]:
            folders, inner = self._folders(level, rows, strict)
            pairs, codes = distinct(
                pa.chunked_array([codes.astype(np.int64) * len(folders) + inner])
            )
            indices = (divmod(pair, len(folders)) for pair in pairs.to_numpy().tolist())
            paths = [f"{paths[outer]}/{folders[last]}" for outer, last in indices]
        if strict:
            self._check_lengths(paths)
        return _without_repeats(paths, codes)

    def exact(self, columns: Collection[str]) -> "PathForm":
        """A form of only these levels, which tells apart the values that share a folder.

        A level that a timestamp key generator makes stays as it is: its period is the partition.
        """
        levels = [
            _ExactLevel(level.name) if isinstance(level, ValueLevel) else level
            for level in self.levels
            if level.name in columns
        ]
        return PathForm(tuple(levels), hive_style=False, url_encoded=True)

    def _folders(self, level: Level, rows: pa.Table, strict: bool) -> tuple[list[str], Codes]:
        texts, codes = level.texts(column_at(rows, level.name))
        folders = [self._folder(level, text) for text in texts]
        for text, folder in zip(texts, folders, strict=True):
            if strict and (flaw := _flaw(folder, outermost=level is self.levels[0])):
                raise InvalidRequestError(
                    f'the partition column "{level.name}" cannot hold {text[:80]!r}: {flaw}'
                )
        return folders, codes

    def _folder(self, level: Level, text: str) -> str:
        plain = level if isinstance(level, ValueLevel) else None
        if self.url_encoded or (plain and plain.moments is Moments.SQL):
            text = escape(text)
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


def path_forms(config: TableConfig, schema: pa.Schema, slashed: bool = False) -> list[PathForm]:
    """Every form that Hudi may have given this table's paths, the usual one first.

    `slashed` stands for the setting that turns dashes into slashes, which Spark does not record.
    """
    alone = len(config.partition_by) == 1 or kind_of(config) is Kind.CUSTOM
    slashed = alone and (slashed or config.flag(_SLASHED_DATES))
    choices = [
        _levels(config, name, type_at(schema, name) or pa.null(), tag, slashed)
        for name, tag in zip(config.partition_by, level_tags(config), strict=True)
    ]
    return [PathForm(levels, config.hive_style, config.url_encoded) for levels in product(*choices)]


def level_tags(config: TableConfig) -> list[str]:
    """`SIMPLE` or `TIMESTAMP` for each partition column; empty where the table does not say."""
    kind = kind_of(config)
    if kind is Kind.CUSTOM:
        return partition_tags(config)
    return ["TIMESTAMP" if kind is Kind.TIMESTAMP else "SIMPLE"] * len(config.partition_by)


def escape(text: str) -> str:
    return _ESCAPED.sub(lambda match: f"%{ord(match[0]):02X}", text)


def _levels(
    config: TableConfig, name: str, kind: pa.DataType, tag: str, slashed: bool
) -> list[Level]:
    levels: list[Level] = []
    if tag != "TIMESTAMP":
        forms = list(Moments) if is_instant(kind) else [Moments.MICROS]
        levels += [ValueLevel(name, moments, slashed) for moments in forms]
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
