"""Detects a file's format and picks its reader. The short one for Parquet and Arrow is here."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from tempfile import NamedTemporaryFile

import pyarrow as pa
import pyarrow.parquet as pq

from hudi_flight_engine.errors import HudiError
from hudi_flight_engine.spi import parse_type
from hudi_flight_server.core.export.writer import PARTITION_TYPES
from hudi_flight_tools.ingest.errors import LoadError
from hudi_flight_tools.ingest.options import FileFormat, FileOptions
from hudi_flight_tools.ingest.sources.files.csv_reader import read_csv_chunks
from hudi_flight_tools.ingest.sources.files.input_files import Chunk, Chunks, InputFile, RawColumn
from hudi_flight_tools.ingest.sources.files.json_reader import read_json_chunks

_START_BYTES = 4096
_JSON_START = re.compile(rb'\s*(\{\s*["}]|\[\s*[{\]])')
_JSON_NAME = re.compile(r"\.(json|jsonl|ndjson)(\.(gz|bz2|xz|zst|lz4|zip))?$", re.IGNORECASE)
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
"""What pandas calls an index that has no name. It only numbers the rows."""
_MAX_BATCH_ROWS = 65_536


def detect_format(file: InputFile, options: FileOptions) -> FileFormat:
    """Tell a file's format by its content, since a pipe has no name and names can be wrong."""
    start = next(file.read_blocks(_START_BYTES), b"")
    file.position = 0
    # Without zeros and a byte order mark, ASCII is the same in all the encodings of Unicode.
    text = start.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xfe\xff")
    if not text.strip() and len(start) < _START_BYTES:
        raise LoadError(f"{file.name}: it is empty")
    if options.format:
        return options.format
    if start.startswith(b"PAR1") and b"\0" in start:
        return "parquet"
    if start.startswith((b"ARROW1\0\0", b"\xff\xff\xff\xff")):
        return "arrow"
    return "json" if _JSON_START.match(text) or _JSON_NAME.search(file.name) else "csv"


def read_chunks(
    file: InputFile, format: FileFormat, options: FileOptions, known: Mapping[str, pa.DataType]
) -> Chunks:
    """Read a file in chunks. `known` are the columns whose types the table or the user states."""
    if format == "csv":
        return read_csv_chunks(file, options, known)
    if format == "json":
        return read_json_chunks(file, options, known)
    return _read_columnar_chunks(file, format, options.block_bytes)


@dataclass(frozen=True, kw_only=True)
class _ColumnarChunk(Chunk):
    first_row: int

    def locate(self, row: int) -> str:
        return f"{self.file.name}, row {self.first_row + row}"


def _read_columnar_chunks(file: InputFile, format: FileFormat, block_bytes: int) -> Chunks:
    """Read Parquet or Arrow. The first chunk is empty, so that a file with no rows has columns."""
    first_row = 1
    try:
        with ExitStack() as stack:
            stream = _open_seekable(file, stack, block_bytes)
            is_parquet = format == "parquet"
            for batch in _read_parquet(stream, block_bytes) if is_parquet else _read_arrow(stream):
                batch.validate(full=True)
                file.partition_types = file.partition_types | _read_partition_types(batch.schema)
                file.position = file.size * stream.tell() // stream.size()
                columns = map(RawColumn, batch.schema.names, batch.columns)
                yield _ColumnarChunk(
                    file=file,
                    format=format,
                    columns=[one for one in columns if not _PANDAS_INDEX.fullmatch(one.label)],
                    num_rows=batch.num_rows,
                    first_row=first_row,
                )
                first_row += batch.num_rows
    except (pa.ArrowException, OSError) as error:
        raise LoadError(f"{file.name}: it cannot be read as {format.title()}: {error}") from None


def _open_seekable(file: InputFile, stack: ExitStack, block_bytes: int) -> pa.NativeFile:
    """Open the file or, if it is compressed as a whole, a temporary decompressed copy."""
    path = str(file.path)
    if "compression" in file.detected:
        copy = stack.enter_context(NamedTemporaryFile(prefix="hudi-flight-"))  # noqa: SIM115
        copy.writelines(file.read_blocks(block_bytes))
        copy.flush()
        path = copy.name
    return stack.enter_context(pa.OSFile(path, "rb"))


def _read_parquet(stream: pa.NativeFile, block_bytes: int) -> Iterator[pa.RecordBatch]:
    reader = pq.ParquetFile(
        stream,
        buffer_size=1 << 18,
        pre_buffer=False,
        coerce_int96_timestamp_unit="us",  # as nanoseconds, Spark's year 9999 would overflow
        page_checksum_verification=True,
    )
    yield pa.RecordBatch.from_pylist([], reader.schema_arrow)
    for number in range(reader.num_row_groups):
        group = reader.metadata.row_group(number)
        rows = group.num_rows * block_bytes // max(group.total_byte_size, 1)
        yield from reader.iter_batches(min(max(rows, 1), _MAX_BATCH_ROWS), [number])


def _read_arrow(stream: pa.NativeFile) -> Iterator[pa.RecordBatch]:
    """Read either of Arrow's IPC formats: a file, which is also Feather, or a stream."""
    is_file = stream.read(6) == b"ARROW1"
    stream.seek(0)
    if is_file:
        reader = pa.ipc.open_file(stream)
        yield pa.RecordBatch.from_pylist([], reader.schema)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = pa.ipc.open_stream(stream)
        yield pa.RecordBatch.from_pylist([], batches.schema)
        yield from batches


def _read_partition_types(schema: pa.Schema) -> dict[str, pa.DataType]:
    """Return the types of the folders' columns, which an export records in its files."""
    with suppress(ValueError, AttributeError, TypeError, HudiError):
        recorded = json.loads((schema.metadata or {}).get(PARTITION_TYPES, "{}"))
        return {name: parse_type(text) for name, text in recorded.items()}
    return {}
