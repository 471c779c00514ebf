"""Record keys: a bare value, or `field:value` pairs joined by commas with no escaping."""

import re
from dataclasses import dataclass
from functools import reduce
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.arrays import column_at, type_at
from hudi_flight_engine.config.table_config import TableConfig
from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.keygen.generator_types import GeneratorType, generator_type
from hudi_flight_engine.keygen.java_text import (
    TimestampStyle,
    field_text,
    is_zoned_timestamp,
    raw_bytes,
    replace_where,
)
from hudi_flight_engine.schema.columns import Chunked

NULL_PLACEHOLDER = "__null__"
EMPTY_PLACEHOLDER = "__empty__"


@dataclass(frozen=True)
class KeyFormat:
    """One way of turning a row's key columns into its record key."""

    fields: tuple[str, ...]
    has_field_names: bool
    """Whether keys are `field:value` pairs. Otherwise they are the value of the one field."""
    timestamp_style: TimestampStyle = TimestampStyle.MICROS

    def format(self, rows: pa.Table, strict: bool) -> Chunked:
        """Return each row's key. If `strict`, a null or empty key is refused."""
        texts = [field_text(rows, name, self.timestamp_style) for name in self.fields]
        if strict:
            self._check(texts)
        if not self.has_field_names:
            return _with_null_placeholder(texts[0])
        parts: list[Any] = []
        for name, text in zip(self.fields, texts, strict=True):
            parts += [
                f",{name}:" if parts else f"{name}:",
                _with_empty_placeholder(_with_null_placeholder(text)),
            ]
        keys: Chunked = pc.call_function("binary_join_element_wise", [*parts, ""])
        return keys

    def mark_ambiguous(self, rows: pa.Table) -> "Chunked | None":
        """Mark the rows whose key could also come from other values. None if there are none.

        Nothing is escaped, so a value that contains a separator, or is a placeholder, can collide.
        """
        if self.timestamp_style is TimestampStyle.JDBC:
            # This style drops microseconds, so any key may stand for several timestamps.
            return pa.chunked_array([pa.repeat(True, len(rows))]) if len(rows) else None
        if not self.has_field_names:
            return None
        separators = [re.escape(f",{name}:") for name in self.fields[1:]]
        pattern = "|".join([f"^(|{NULL_PLACEHOLDER}|{EMPTY_PLACEHOLDER})$", *separators])
        masks: list[Any] = [
            pc.match_substring_regex(column, pattern).fill_null(True)
            for column in (column_at(rows, name) for name in self.fields)
            if pa.types.is_string(column.type) and _may_be_ambiguous(column)
        ]
        if not masks:
            return None
        mask = reduce(pc.or_, masks)
        return mask if pc.any(mask).as_py() else None

    def _check(self, texts: list[Chunked]) -> None:
        for name, text in zip(self.fields, texts, strict=True):
            if text.null_count:
                row = pc.index(text.is_null(), pa.scalar(True))
                raise InvalidRequestError(f'the key column "{name}" is null in row {row}')
        if all(map(_has_empty, texts)):
            empty = reduce(pc.and_, [pc.equal(text, pa.scalar("")) for text in texts])
            if (row := pc.index(empty, pa.scalar(True))).as_py() >= 0:
                names = ", ".join(f'"{name}"' for name in self.fields)
                raise InvalidRequestError(f"the key ({names}) is empty in row {row}")


def possible_key_formats(config: TableConfig, schema: pa.Schema) -> list[KeyFormat]:
    """Return every format that Hudi may have given this table's keys, the usual one first."""
    namings = [len(config.key) > 1]
    if len(config.key) == 1 and generator_type(config) is GeneratorType.COMPLEX:
        # Hudi 0.14.1 to 1.0.2 leave the field's name out. Later releases put it in, and
        # by default refuse to write such a table until it is at version 9.
        namings = [True, False] if config.version >= 9 else [False, True]
    styles = [TimestampStyle.MICROS]
    if any(is_zoned_timestamp(type_at(schema, name) or pa.null()) for name in config.key):
        styles.append(TimestampStyle.JDBC)
    return [KeyFormat(config.key, naming, style) for naming in namings for style in styles]


def _has_empty(text: Chunked) -> bool:
    return bool(pc.min(pc.binary_length(text)).as_py() == 0)


def _with_null_placeholder(text: Chunked) -> Chunked:
    return replace_where(text, text.is_null(), NULL_PLACEHOLDER) if text.null_count else text


def _with_empty_placeholder(text: Chunked) -> Chunked:
    if not _has_empty(text):
        return text
    return replace_where(text, pc.equal(text, pa.scalar("")), EMPTY_PLACEHOLDER)


def _may_be_ambiguous(text: Chunked) -> bool:
    """Check the raw bytes, which is many times quicker than the regex that it usually spares."""
    if text.null_count or _has_empty(text) or pc.any(pc.starts_with(text, "__")).as_py():
        return True
    return any(b"," in bytes(raw_bytes(chunk)[0]) for chunk in text.chunks)
