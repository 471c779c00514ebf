"""A table's key generator, which gives each row its record key and its partition path.

A key or path in the wrong format silently duplicates rows, and the table's properties do not always
say which format its writers use. So each possible format is tried on a sample of the stored rows,
and exactly one must match. The formats of keys are here, and those of paths in `partition_paths`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.arrays import column_at, type_at
from hudi_flight_engine.config.table_config import CREATED_HERE, TableConfig
from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError, did_you_mean
from hudi_flight_engine.keygen.generator_types import GeneratorType, generator_type, time_setting
from hudi_flight_engine.keygen.java_text import (
    Codes,
    TimestampStyle,
    has_stable_text,
    is_printable,
    is_zoned_timestamp,
    java_text,
    raw_bytes,
    replace_where,
)
from hudi_flight_engine.keygen.partition_paths import PathFormat, level_tags, possible_path_formats
from hudi_flight_engine.schema.columns import PARTITION_PATH, RECORD_KEY, Chunked

_SAMPLE_ROWS = 1000
_INFINITY_CODE = re.compile(r"92233720368\d{8}")
"""Matches another system's code for infinity. We read that as another value than its key has."""
_Format = TypeVar("_Format", "KeyFormat", PathFormat)

NULL_PLACEHOLDER = "__null__"
EMPTY_PLACEHOLDER = "__empty__"


@dataclass(frozen=True)
class KeyGenerator:
    """Makes the record keys and partition paths of rows, as the table's other writers do."""

    _key_format: KeyFormat | None
    _path_format: PathFormat | None

    @classmethod
    def for_table(
        cls, config: TableConfig, schema: pa.Schema, stored: Callable[[], pa.Table | None]
    ) -> KeyGenerator:
        """Infer a table's formats. `stored` loads a few rows with their meta columns, or None."""
        generator_type(config)  # refuses a generator that is a user's own Java class
        if not config.has_meta_fields:
            # Such a table is only ever read, and stores no keys or paths to learn from.
            return cls(_infer_key_format(config, schema, None), None)
        sample = stored()
        if sample is not None:
            sample = sample.slice(0, _SAMPLE_ROWS)
        return cls(
            _infer_key_format(config, schema, sample), _infer_path_format(config, schema, sample)
        )

    def record_keys(self, rows: pa.Table, strict: bool = True) -> Chunked:
        """Return each row's key. Unless `strict`, null and empty values get placeholders."""
        if self._key_format is None:
            raise InvalidRequestError("the table has no key")
        return self._key_format.format(rows, strict)

    def mark_ambiguous(self, rows: pa.Table) -> Chunked | None:
        """Mark the rows whose key could also come from other values. None if there are none."""
        return self._key_format.mark_ambiguous(rows) if self._key_format else None

    def partition_paths(self, rows: pa.Table) -> tuple[list[str], Codes]:
        """Return the distinct paths, all safe to use as folders, and each row's index into them."""
        return self._require_path_format().format(rows, strict=True)

    def partition_ids(self, rows: pa.Table, columns: Sequence[str]) -> tuple[list[str], Codes]:
        """Like `partition_paths` for some of the columns, but no two values share a string."""
        return self._require_path_format().exact(columns).format(rows, strict=False)

    def _require_path_format(self) -> PathFormat:
        if self._path_format is None:
            raise UnsupportedError(
                "writing a table with hoodie.populate.meta.fields=false is not supported; write it "
                "with Spark"
            )
        return self._path_format


def _infer_key_format(
    config: TableConfig, schema: pa.Schema, sample: pa.Table | None
) -> KeyFormat | None:
    if not config.key:
        return None
    types = _stored_column_types(schema, config.key, "key")
    candidates = possible_key_formats(config, schema)
    subject = f"the record keys of {_describe(config, config.key)}"
    if sample is not None and _has_columns(sample, [RECORD_KEY, *config.key]):
        candidates = _matching_formats(candidates, _key_strings, sample, RECORD_KEY, subject)
    elif config.version >= 9:
        # Only an upgrade brings bare keys to this version, and it brings rows with them.
        usual = candidates[0]
        candidates = [one for one in candidates if one.has_field_names == usual.has_field_names]
    unstable_columns = [name for name, data_type in types.items() if not has_stable_text(data_type)]
    return _choose_format(config, candidates, sample, unstable_columns, subject)


def _infer_path_format(
    config: TableConfig, schema: pa.Schema, sample: pa.Table | None
) -> PathFormat:
    types = _stored_column_types(schema, config.partition_by, "partition")
    candidates = possible_path_formats(config, schema)
    tags = level_tags(config)
    subject = f"the partition paths of {_describe(config, config.partition_by)}"
    if set(tags) - {"SIMPLE"}:
        subject += " (its hoodie.keygen.timebased settings can be added to the table)"
    if sample is not None and _has_columns(sample, [PARTITION_PATH, *config.partition_by]):
        try:
            candidates = _matching_formats(
                candidates, _path_strings, sample, PARTITION_PATH, subject
            )
        except UnsupportedError:  # Spark may have turned the dashes of dates into slashes
            slashed = possible_path_formats(config, schema, dashes_to_slashes=True)
            candidates = _matching_formats(slashed, _path_strings, sample, PARTITION_PATH, subject)
    unstable_columns = [
        name
        for (name, data_type), tag in zip(types.items(), tags, strict=True)
        if tag != "SIMPLE" or not has_stable_text(data_type)
    ]
    return _choose_format(config, candidates, sample, unstable_columns, subject)


def _matching_formats(
    candidates: list[_Format],
    to_strings: Callable[[_Format, pa.Table], list[str]],
    sample: pa.Table,
    meta_column: str,
    subject: str,
) -> list[_Format]:
    """Return the candidates that reproduce a meta column of the sample. There must be one."""
    stored = sample.column(meta_column).to_pylist()

    def matches(candidate: _Format) -> bool:
        try:
            pairs = zip(to_strings(candidate, sample), stored, strict=True)
            return all(
                ours == theirs or _INFINITY_CODE.search(str(theirs)) for ours, theirs in pairs
            )
        except InvalidRequestError:
            return False

    if matching := [candidate for candidate in candidates if matches(candidate)]:
        return matching
    raise UnsupportedError(
        f"{subject} are stored in an unknown form, such as {stored[0]!r}; write this table with "
        "Spark"
    )


def _choose_format(
    config: TableConfig,
    candidates: list[_Format],
    sample: pa.Table | None,
    unstable_columns: list[str],
    subject: str,
) -> _Format:
    """Return the one format left, if stored values confirm it for each unstable column.

    A table that we created has the usual format, which is the first.
    """
    is_confirmed = not unstable_columns or (
        sample is not None and _has_values(sample, unstable_columns)
    )
    if candidates and ((len(candidates) == 1 and is_confirmed) or config.flag(CREATED_HERE)):
        return candidates[0]
    raise UnsupportedError(
        f"{subject} have several forms, and no stored row shows which one is used; write a row "
        "with Spark first"
    )


def _key_strings(candidate: KeyFormat, rows: pa.Table) -> list[str]:
    return [str(key) for key in candidate.format(rows, strict=False).to_pylist()]


def _path_strings(candidate: PathFormat, rows: pa.Table) -> list[str]:
    paths, codes = candidate.format(rows, strict=False)
    return [paths[code] for code in codes]


def _has_columns(sample: pa.Table, names: list[str]) -> bool:
    return len(sample) > 0 and all(type_at(sample.schema, name) is not None for name in names)


def _has_values(sample: pa.Table, names: list[str]) -> bool:
    return _has_columns(sample, names) and all(
        column_at(sample, name).null_count < len(sample) for name in names
    )


def _describe(config: TableConfig, names: Sequence[str]) -> str:
    return f"the {generator_type(config).name} key generator on ({', '.join(names)})"


def check_key_columns(config: TableConfig, schema: pa.Schema) -> None:
    """Refuse a new table whose keys or partition paths Spark might format differently."""
    for name, data_type in _column_types(schema, config.key, "key").items():
        if not (has_stable_text(data_type) or pa.types.is_timestamp(data_type)):
            raise InvalidRequestError(f'the {data_type} column "{name}" cannot be part of the key')
    types = _column_types(schema, config.partition_by, "partition")
    for (name, data_type), tag in zip(types.items(), level_tags(config), strict=True):
        if tag != "TIMESTAMP" and not has_stable_text(data_type):
            raise InvalidRequestError(
                f'the {data_type} column "{name}" cannot be a partition column; '
                "use a string, integer, boolean, date or decimal"
            )
        if tag == "TIMESTAMP" and not time_setting(config, "output.dateformat"):
            raise InvalidRequestError(
                f'partitioning by the time in "{name}" needs '
                "hoodie.keygen.timebased.output.dateformat"
            )
    _check_generator(config, schema)


def _check_generator(config: TableConfig, schema: pa.Schema) -> None:
    generator = generator_type(config)
    if generator is GeneratorType.NON_PARTITION and config.partition_by:
        raise InvalidRequestError("the NON_PARTITION key generator takes no partition columns")
    if generator in (GeneratorType.SIMPLE, GeneratorType.TIMESTAMP) and (
        len(config.key) > 1 or len(config.partition_by) != 1
    ):
        raise InvalidRequestError(
            f"the {generator.name} key generator takes one key column and one partition column"
        )
    if len(possible_path_formats(config, schema)) != 1:
        raise InvalidRequestError(
            "the key generator's settings do not say how to read the partition columns; see "
            "hoodie.keygen.timebased.timestamp.type and hoodie.keygen.timebased.input.dateformat"
        )


def _stored_column_types(
    schema: pa.Schema, names: Sequence[str], role: str
) -> dict[str, pa.DataType]:
    """Like `_column_types`, for a table that exists already, so that no request is at fault."""
    try:
        return _column_types(schema, names, role)
    except InvalidRequestError as error:
        raise UnsupportedError(
            f"the table cannot be written here, since {error}; write it with Spark"
        ) from None


def _column_types(schema: pa.Schema, names: Sequence[str], role: str) -> dict[str, pa.DataType]:
    """Return the types of the key or partition columns, or raise if one cannot be used."""
    types: dict[str, pa.DataType] = {}
    for name in names:
        data_type = type_at(schema, name)
        if data_type is None:
            hint = did_you_mean(name, schema.names)
            raise InvalidRequestError(f'the {role} column "{name}" is not in the schema{hint}')
        if not is_printable(data_type):
            raise InvalidRequestError(
                f'the {role} column "{name}" is a {data_type}, which Hudi gives no fixed text'
            )
        if name in types:
            raise InvalidRequestError(f'the {role} column "{name}" is named twice')
        types[name] = data_type
    return types


# The formats of record keys


@dataclass(frozen=True)
class KeyFormat:
    """One way of turning a row's key columns into its record key.

    A key is a bare value, or `field:value` pairs joined by commas with no escaping.
    """

    fields: tuple[str, ...]
    has_field_names: bool
    """Whether keys are `field:value` pairs. Otherwise they are the value of the one field."""
    timestamp_style: TimestampStyle = TimestampStyle.MICROS

    def format(self, rows: pa.Table, strict: bool) -> Chunked:
        """Return each row's key. If `strict`, a null or empty key is refused."""
        return self.format_columns([column_at(rows, name) for name in self.fields], strict)

    def format_columns(self, columns: Sequence[Chunked], strict: bool) -> Chunked:
        """Like `format`, for the values of each field."""
        pairs = zip(columns, self.fields, strict=True)
        texts = [java_text(column, name, self.timestamp_style) for column, name in pairs]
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

    def mark_ambiguous(self, rows: pa.Table) -> Chunked | None:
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
    """Whether a column needs the regex. Checking its raw bytes is many times quicker."""
    if text.null_count or _has_empty(text) or pc.any(pc.starts_with(text, "__")).as_py():
        return True
    return any(b"," in bytes(raw_bytes(chunk)[0]) for chunk in text.chunks)
