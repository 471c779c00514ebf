"""Detects a file's format and reads it."""

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile

import pyarrow as pa
import pyarrow.parquet as pq

from hudi_flight_tools.ingest.errors import LoadError
from hudi_flight_tools.ingest.options import FileFormat, FileOptions
from hudi_flight_tools.ingest.sources.files.csv_reader import read_delimited
from hudi_flight_tools.ingest.sources.files.input_files import (
    Cells,
    Chunk,
    Chunks,
    InputFile,
    marked_encoding,
    recorded_types,
)
from hudi_flight_tools.ingest.sources.files.json_reader import read_json

_ROW_NUMBERS = re.compile(r"__index_level_\d+__")
"""What pandas calls an index that has no name."""
_MOST_ROWS = 65_536


def read_columnar(source: InputFile, format: FileFormat, block_bytes: int) -> Chunks:
    first = 1
    try:
        with ExitStack() as stack:
            path = _seekable(source, stack, block_bytes)
            file = stack.enter_context(pa.OSFile(str(path), "rb"))
            for batch in _parquet(file, block_bytes) if format == "parquet" else _arrow(file):
                batch.validate(full=True)
                source.partition_types = source.partition_types | recorded_types(batch.schema)
                source.position = source.size * file.tell() // file.size()
                columns = map(Cells, batch.schema.names, batch.columns)
                named = [cells for cells in columns if not _ROW_NUMBERS.fullmatch(cells.label)]
                yield Chunk(source, format, named, batch.num_rows, partial(_place, source, first))
                first += batch.num_rows
    except (pa.ArrowException, OSError) as error:
        raise LoadError(f"{source.name}: it cannot be read as {format.title()}: {error}") from None


def _place(source: InputFile, first: int, row: int) -> str:
    return f"{source.name}, row {first + row}"


def _seekable(source: InputFile, stack: ExitStack, block_bytes: int) -> Path:
    if "compression" not in source.found:
        return source.path
    copy = stack.enter_context(NamedTemporaryFile(prefix="hudi-flight-"))  # noqa: SIM115
    copy.writelines(source.blocks(block_bytes))
    copy.flush()
    return Path(copy.name)


def _parquet(file: pa.NativeFile, block_bytes: int) -> Iterator[pa.RecordBatch]:
    # Spark's old timestamps would overflow as nanoseconds, in the year 9999.
    reader = pq.ParquetFile(
        file,
        buffer_size=1 << 18,
        pre_buffer=False,
        coerce_int96_timestamp_unit="us",
        page_checksum_verification=True,
    )
    yield pa.RecordBatch.from_pylist([], reader.schema_arrow)
    for number in range(reader.num_row_groups):
        group = reader.metadata.row_group(number)
        rows = group.num_rows * block_bytes // max(group.total_byte_size, 1)
        yield from reader.iter_batches(min(max(rows, 1), _MOST_ROWS), [number])


def _arrow(file: pa.NativeFile) -> Iterator[pa.RecordBatch]:
    is_file = file.read(6) == b"ARROW1"
    file.seek(0)
    if is_file:
        reader = pa.ipc.open_file(file)
        yield pa.RecordBatch.from_pylist([], reader.schema)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        stream = pa.ipc.open_stream(file)
        yield pa.RecordBatch.from_pylist([], stream.schema)
        yield from stream


_JSON_START = re.compile(r'\ufeff?\s*(\{\s*["}]|\[\s*[{\]])')
_JSON_NAME = re.compile(r"\.(json|jsonl|ndjson)(\.(gz|bz2|xz|zst|lz4|zip))?$", re.IGNORECASE)
_START_BYTES = 4096


def find_format(source: InputFile, reading: FileOptions) -> FileFormat:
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
    source: InputFile, format: FileFormat, reading: FileOptions, known: Mapping[str, pa.DataType]
) -> Chunks:
    """`known` are the columns whose types the table or the user states."""
    if format == "csv":
        return read_delimited(source, reading, known)
    if format == "json":
        return read_json(source, reading, known)
    return read_columnar(source, format, reading.block_bytes)
