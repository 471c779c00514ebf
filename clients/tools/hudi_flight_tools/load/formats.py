"""Picks a file's reader by what it holds, since a pipe has no name and names can be wrong."""

import re
from collections.abc import Mapping

import pyarrow as pa

from hudi_flight_tools.load.chunks import Chunks
from hudi_flight_tools.load.columnar import read_columnar
from hudi_flight_tools.load.delimited.reader import read_delimited
from hudi_flight_tools.load.errors import LoadError
from hudi_flight_tools.load.json.reader import read_json
from hudi_flight_tools.load.settings import Format, Reading
from hudi_flight_tools.load.sources import Source
from hudi_flight_tools.load.text import marked_encoding

_JSON_START = re.compile(r'\ufeff?\s*(\{\s*["}]|\[\s*[{\]])')
_JSON_NAME = re.compile(r"\.(json|jsonl|ndjson)(\.(gz|bz2|xz|zst|lz4|zip))?$", re.IGNORECASE)
_START_BYTES = 4096


def find_format(source: Source, reading: Reading) -> Format:
    start = next(source.blocks(_START_BYTES), b"")
    source.position = 0
    text = start.decode(marked_encoding(start) or "latin-1", "ignore")
    if not text.strip("\ufeff \t\r\n") and len(start) < _START_BYTES:
        raise LoadError(f"{source.name}: it is empty")
    if reading.format:
        return reading.format
    if start.startswith(b"PAR1") and b"\0" in start:
        return "parquet"
    if start.startswith((b"ARROW1\0\0", b"\xff\xff\xff\xff")):
        return "arrow"
    return "json" if _JSON_START.match(text) or _JSON_NAME.search(source.name) else "csv"


def read_chunks(
    source: Source, format: Format, reading: Reading, known: Mapping[str, pa.DataType]
) -> Chunks:
    """`known` are the columns whose types the table or the user states."""
    if format == "csv":
        return read_delimited(source, reading, known)
    if format == "json":
        return read_json(source, reading, known)
    return read_columnar(source, format, reading.block_bytes)
