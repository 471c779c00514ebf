"""Parquet and Arrow files, which state their own types."""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile

import pyarrow as pa
import pyarrow.parquet as pq

from hudi_flight_tools.load.chunks import Cells, Chunk, Chunks
from hudi_flight_tools.load.errors import LoadError
from hudi_flight_tools.load.folders import recorded_types
from hudi_flight_tools.load.settings import Format
from hudi_flight_tools.load.sources import Source

_ROW_NUMBERS = re.compile(r"__index_level_\d+__")
"""What pandas calls an index that has no name."""
_MOST_ROWS = 65_536


def read_columnar(source: Source, format: Format, block_bytes: int) -> Chunks:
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


def _place(source: Source, first: int, row: int) -> str:
    return f"{source.name}, row {first + row}"


def _seekable(source: Source, stack: ExitStack, block_bytes: int) -> Path:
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
