"""The folder of each row, spelled as Hive does."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.arrays import Indices, dictionary_encode
from hudi_flight_engine.errors import InvalidRequestError, did_you_mean
from hudi_flight_engine.keygen.partition_paths import DEFAULT_PARTITION, escape_folder_name
from hudi_flight_engine.schema.column_types import type_name
from hudi_flight_server.core.export.text import is_number, is_text, to_text

PARTITION_TYPES = b"hudi.flight.partition_types"
"""In a file's metadata: the SQL type of each column that its folders hold."""
EMPTY_MARK = "empty-{}"
"""In a file's name: the column is an empty text, though its folder is that of a null."""

_LONGEST_NAME_BYTES = 255


def check_partition_by(schema: pa.Schema, names: Sequence[str]) -> None:
    for name in names:
        if name not in schema.names:
            advice = did_you_mean(name, schema.names)
            raise InvalidRequestError(f'the read has no column "{name}" to partition by{advice}')
        if names.count(name) > 1:
            raise InvalidRequestError(f'the partition column "{name}" is named twice')
        type = schema.field(name).type
        is_plain = pa.types.is_temporal(type) or pa.types.is_boolean(type)
        if not (is_plain or is_number(type) or is_text(type)):
            raise InvalidRequestError(f'cannot partition by "{name}", which is {type_name(type)}')
    if len(names) == len(schema):
        raise InvalidRequestError("the files need at least one column that is not a partition")


def drop_partition_columns(rows: pa.Table, names: Sequence[str]) -> pa.Table:
    """The rows as their files hold them."""
    types = {name: type_name(rows.schema.field(name).type) for name in names}
    metadata = {PARTITION_TYPES: json.dumps(types).encode()} if names else None
    return rows.drop_columns(list(names)).replace_schema_metadata(metadata)


def partition_folders(rows: pa.Table, names: Sequence[str]) -> tuple[list[str], Indices]:
    """What the paths of files start with, and the place among them of each row's.

    That is a folder with a slash at its end, and then the marks of empty texts.
    """
    starts, places = [("", "")], np.zeros(rows.num_rows, np.int64)
    for name in names:
        codes, values = dictionary_encode(rows[name])
        levels = _levels(name, values)
        places, pairs = dictionary_encode(pa.chunked_array([places * len(levels) + codes]))
        parents, children = np.divmod(pairs.to_numpy(), len(levels))
        starts = [
            (f"{starts[up][0]}{levels[own][0]}/", starts[up][1] + levels[own][1])
            for up, own in zip(parents, children, strict=True)
        ]
    return list(map("".join, starts)), places


def partition_value_texts(values: "pa.Array[Any]") -> list[str | None]:
    """Before they are escaped."""
    text = to_text(values)
    if pa.types.is_timestamp(values.type):
        short = pc.replace_substring_regex(text, r"(?:\.0+|(\.\d*[1-9])0*)?Z?$", r"\1")
        text = pc.replace_substring(short, "T", " ")
    texts: list[str | None] = text.to_pylist()
    return texts


def _levels(name: str, values: "pa.Array[Any]") -> list[tuple[str, str]]:
    """Each value's folder, and its mark. Spark refuses a folder that ends with `=`."""
    label = escape_folder_name(name)
    mark = f"{EMPTY_MARK.format(label)}."
    levels = [
        (f"{label}={_escaped(text)}", mark * (text == "")) for text in partition_value_texts(values)
    ]
    if any(len(folder.encode()) > _LONGEST_NAME_BYTES for folder, _ in levels):
        raise InvalidRequestError(
            f'a value of "{name}" is too long for the {_LONGEST_NAME_BYTES} bytes of a folder name'
        )
    return levels


def _escaped(text: str | None) -> str:
    if text == DEFAULT_PARTITION:
        return text.replace("_", "%5F", 1)
    return escape_folder_name(text) if text else DEFAULT_PARTITION
