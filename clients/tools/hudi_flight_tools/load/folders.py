"""Folders of files, as Hive, Spark and `export` write them: `shop=a` is a column and its value."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import PurePath
from urllib.parse import unquote

import pyarrow as pa

from hudi_flight_engine.errors import HudiError
from hudi_flight_engine.keygen.paths import DEFAULT_PARTITION
from hudi_flight_engine.schema.sql_types import parse_type
from hudi_flight_server.core.export.hive import EMPTY_MARK, PARTITION_TYPES, partition_value_texts
from hudi_flight_tools.load.errors import LoadError

_NO_DATA = re.compile(
    r"_(SUCCESS|(common_)?metadata|(started|committed)_\w+|temporary|_MACOSX)"
    r"|.*(_\$folder\$|\.crc)|\.DS_Store|Thumbs\.db|desktop\.ini|~\$.*"
)
_TABLE_LOG = re.compile(
    r"\.hoodie(_partition_metadata.*)?|_delta_log|.*\.metadata\.json|_spark_metadata"
)
_TYPES: tuple[pa.DataType, ...] = (
    *(pa.bool_(), pa.int64(), pa.float64()),
    *(pa.date32(), pa.timestamp("us")),
)


def is_data(path: str) -> bool:
    """Whether it is no marker, checksum or unfinished output of the program that wrote a folder."""
    return not any(map(_NO_DATA.fullmatch, PurePath(path).parts))


def files_in(folder: str) -> Iterator[str]:
    """Those at any depth that have data and are not hidden."""

    def refuse(error: OSError) -> None:
        raise LoadError(f"{error.filename}: {error.strerror}")

    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        if log := next(filter(_TABLE_LOG.fullmatch, folders + files), None):
            raise LoadError(
                f"{parent} belongs to a table, as {log} shows, so its files may hold old versions "
                "of rows; load an export of that table"
            )
        folders[:] = [name for name in folders if is_data(name) and name[0] != "."]
        for path in (os.path.join(parent, name) for name in files if name[0] != "."):
            is_empty = os.path.isfile(path) and not os.path.getsize(path)
            if is_data(os.path.basename(path)) and not is_empty:
                yield path


def partition_of(path: str) -> dict[str, str | None]:
    """The value that the path gives each column."""
    *folders, file = PurePath(os.path.normpath(path)).parts
    values: dict[str, str | None] = {}
    for label, _, text in (name.partition("=") for name in folders if "=" in name[1:]):
        try:
            name, value = (unquote(os.fsencode(each), errors="strict") for each in (label, text))
        except UnicodeError:
            raise LoadError(f"{path}: the name of a folder is not UTF-8") from None
        is_empty = EMPTY_MARK.format(label) in file.split(".")
        values[name] = value if text != DEFAULT_PARTITION else "" if is_empty else None
    return values


def partition_types(partitions: Sequence[dict[str, str | None]]) -> dict[str, pa.DataType]:
    """For each column, the first type that spells all its values just as the folders do."""
    texts = defaultdict(set)
    for partition in partitions:
        for name, value in partition.items():
            texts[name].add(value)
    return {name: _type_of(pa.array(list(some), pa.string())) for name, some in texts.items()}


def recorded_types(schema: pa.Schema) -> dict[str, pa.DataType]:
    """Those of the folders' columns, which an export records in its Parquet and Arrow files."""
    with suppress(ValueError, AttributeError, TypeError, HudiError):
        recorded = json.loads((schema.metadata or {}).get(PARTITION_TYPES, "{}"))
        return {name: parse_type(text) for name, text in recorded.items()}
    return {}


def _type_of(text: "pa.Array[pa.StringScalar]") -> pa.DataType:
    for kind in _TYPES if text.null_count < len(text) else ():
        with suppress(pa.ArrowInvalid):
            if partition_value_texts(text.cast(kind)) == text.to_pylist():
                return kind
    return pa.string()
