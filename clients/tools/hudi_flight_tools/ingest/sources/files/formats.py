"""Detects a file's format and picks its reader. The short one for Parquet and Arrow is here."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from tempfile import NamedTemporaryFile
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hudi_flight_engine.errors import HudiError
from hudi_flight_engine.spi import Array, child_arrays, nulls, parse_type
from hudi_flight_server.core.export.writer import PARTITION_TYPES
from hudi_flight_tools.ingest.decoding.storable import FINER_THAN_MICROS, LossPolicy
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
    return _read_columnar_chunks(file, format, options)


@dataclass(frozen=True, kw_only=True)
class _ColumnarChunk(Chunk):
    first_row: int

    def locate(self, row: int) -> str:
        return f"{self.file.name}, row {self.first_row + row}"


def _read_columnar_chunks(file: InputFile, format: FileFormat, options: FileOptions) -> Chunks:
    """Read Parquet or Arrow. The first chunk is empty, so that a file with no rows has columns."""
    first_row = 1
    try:
        with ExitStack() as stack:
            stream = _open_seekable(file, stack, options.block_bytes)
            is_parquet = format == "parquet"
            for batch in (
                _read_parquet(stream, file, options) if is_parquet else _read_arrow(stream)
            ):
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


def _read_parquet(
    stream: pa.NativeFile, file: InputFile, options: FileOptions
) -> Iterator[pa.RecordBatch]:
    """Read Parquet. Its old INT96 timestamps fit no one unit, so they are read in two."""

    def open_reader(int96_unit: str) -> pq.ParquetFile:
        return pq.ParquetFile(
            stream,
            buffer_size=1 << 18,
            pre_buffer=False,
            coerce_int96_timestamp_unit=int96_unit,
            page_checksum_verification=True,
        )

    reader, finer = open_reader("us"), open_reader("ns")
    schema = reader.schema_arrow
    int96 = [
        one.name for one, other in zip(schema, finer.schema_arrow, strict=True) if one != other
    ]
    yield _empty_batch(schema)
    for number in range(reader.num_row_groups):
        group = reader.metadata.row_group(number)
        rows = group.num_rows * options.block_bytes // max(group.total_byte_size, 1)
        rows = min(max(rows, 1), _MAX_BATCH_ROWS)
        in_nanos = finer.iter_batches(rows, [number], int96) if int96 else None
        for batch in reader.iter_batches(rows, [number]):
            yield _keep_nanoseconds(batch, next(in_nanos), file, options) if in_nanos else batch


def _keep_nanoseconds(
    batch: pa.RecordBatch, in_nanos: pa.RecordBatch, file: InputFile, options: FileOptions
) -> pa.RecordBatch:
    """Use the nanoseconds of the columns that have any, unless years like 9999 overflow them."""
    for name, finer in zip(in_nanos.schema.names, in_nanos.columns, strict=True):
        pairs = list(_pair_ticks(batch[name], finer))
        if all(np.array_equal(micros * 1000, nanos) for micros, nanos in pairs):  # overflows alike
            continue
        if all(np.abs(micros).max(initial=0) < 2**63 // 1000 for micros, _ in pairs):
            batch = batch.set_column(batch.schema.get_field_index(name), name, finer)
        elif refusal := LossPolicy(options.allow_lossy).refusal(FINER_THAN_MICROS):
            raise LoadError(f'{file.name}: a value of "{name}" {refusal}')
        else:
            note = f'{file.name}: a value of "{name}" {FINER_THAN_MICROS.describe_accepted()}'
            file.notes[f"loss {name}"] = note
    return batch


def _pair_ticks(coarse: Array, fine: Array) -> Iterator[tuple[Any, Any]]:
    """Yield the microseconds and the nanoseconds of the INT96 values at any depth of a column."""
    if pa.types.is_nested(coarse.type):
        for pair in zip(child_arrays(coarse).values(), child_arrays(fine).values(), strict=True):
            yield from _pair_ticks(*pair)
    elif coarse.type != fine.type:
        micros, nanos = (one.view(pa.int64()).drop_null().to_numpy() for one in (coarse, fine))
        yield micros, nanos


def _read_arrow(stream: pa.NativeFile) -> Iterator[pa.RecordBatch]:
    """Read either of Arrow's IPC formats: a file, which is also Feather, or a stream."""
    is_file = stream.read(6) == b"ARROW1"
    stream.seek(0)
    if is_file:
        reader = pa.ipc.open_file(stream)
        yield _empty_batch(reader.schema)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = pa.ipc.open_stream(stream)
        yield _empty_batch(batches.schema)
        yield from batches


def _empty_batch(schema: pa.Schema) -> pa.RecordBatch:
    """Arrow cannot build one from Python's values if a nested field is a UUID."""
    return pa.RecordBatch.from_arrays([nulls(0, kind) for kind in schema.types], schema=schema)


def _read_partition_types(schema: pa.Schema) -> dict[str, pa.DataType]:
    """Return the types of the folders' columns, which an export records in its files."""
    with suppress(ValueError, AttributeError, TypeError, HudiError):
        recorded = json.loads((schema.metadata or {}).get(PARTITION_TYPES, "{}"))
        return {name: parse_type(text) for name, text in recorded.items()}
    return {}
