"""Hive-style partitioning of an export: which folder each row goes to, such as `city=Oslo/`."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.errors import InvalidRequestError, did_you_mean
from hudi_flight_engine.spi import (
    DEFAULT_PARTITION,
    Indices,
    dictionary_encode,
    escape_folder_name,
    type_name,
)
from hudi_flight_server.core.export.text import is_number, is_string_type, to_text

PARTITION_TYPES = b"hudi.flight.partition_types"
"""In a file's metadata: the SQL type of each column that its folders hold."""
EMPTY_MARK = "empty-{}"
"""In a file's name: the column is an empty text, though its folder is that of a null."""

_MAX_NAME_BYTES = 255


def check_partition_by(schema: pa.Schema, names: Sequence[str]) -> None:
    """Refuse columns that an export cannot be partitioned by."""
    for name in names:
        if name not in schema.names:
            advice = did_you_mean(name, schema.names)
            raise InvalidRequestError(f'the read has no column "{name}" to partition by{advice}')
        if names.count(name) > 1:
            raise InvalidRequestError(f'the partition column "{name}" is named twice')
        type = schema.field(name).type
        is_plain = pa.types.is_temporal(type) or pa.types.is_boolean(type)
        if not (is_plain or is_number(type) or is_string_type(type)):
            raise InvalidRequestError(f'cannot partition by "{name}", which is {type_name(type)}')
    if len(names) == len(schema):
        raise InvalidRequestError("the files need at least one column that is not a partition")


def drop_partition_columns(rows: pa.Table, names: Sequence[str]) -> pa.Table:
    """Return the rows as their files hold them, with the partition columns' types as metadata."""
    types = {name: type_name(rows.schema.field(name).type) for name in names}
    metadata = {PARTITION_TYPES: json.dumps(types).encode()} if names else None
    return rows.drop_columns(list(names)).replace_schema_metadata(metadata)


def partition_folders(rows: pa.Table, names: Sequence[str]) -> tuple[list[str], Indices]:
    """Return the distinct path prefixes of the rows' files, and for each row the index of its own.

    A prefix is a folder with a slash at its end, followed by an `EMPTY_MARK` for each empty text.
    """
    prefixes, row_codes = [("", "")], np.zeros(rows.num_rows, np.int64)
    for name in names:
        codes, values = dictionary_encode(rows[name])
        levels = _name_levels(name, values)
        row_codes, pairs = dictionary_encode(pa.chunked_array([row_codes * len(levels) + codes]))
        parents, children = np.divmod(pairs.to_numpy(), len(levels))
        prefixes = [
            (f"{prefixes[up][0]}{levels[own][0]}/", prefixes[up][1] + levels[own][1])
            for up, own in zip(parents, children, strict=True)
        ]
    return list(map("".join, prefixes)), row_codes


def partition_value_texts(values: "pa.Array[Any]") -> list[str | None]:
    """Return partition values as they are written in folder names, before escaping."""
    text = to_text(values)
    if pa.types.is_timestamp(values.type):
        short = pc.replace_substring_regex(text, r"(?:\.0+|(\.\d*[1-9])0*)?Z?$", r"\1")
        text = pc.replace_substring(short, "T", " ")
    texts: list[str | None] = text.to_pylist()
    return texts


def _name_levels(name: str, values: "pa.Array[Any]") -> list[tuple[str, str]]:
    """Return each value's folder name, and its `EMPTY_MARK` if it needs one.

    Spark refuses a folder name that ends with `=`, so an empty text shares the folder of null.
    """
    label = escape_folder_name(name)
    mark = f"{EMPTY_MARK.format(label)}."
    levels = [
        (f"{label}={_escape_value(text)}", mark * (text == ""))
        for text in partition_value_texts(values)
    ]
    if any(len(folder.encode()) > _MAX_NAME_BYTES for folder, _ in levels):
        raise InvalidRequestError(
            f'a value of "{name}" is too long for the {_MAX_NAME_BYTES} bytes of a folder name'
        )
    return levels


def _escape_value(text: str | None) -> str:
    if text == DEFAULT_PARTITION:
        return text.replace("_", "%5F", 1)
    return escape_folder_name(text) if text else DEFAULT_PARTITION
