"""How the rows of one file are encoded."""

from dataclasses import dataclass
from io import IOBase
from typing import IO, Any, Protocol, Self, cast

import pyarrow as pa
from pyarrow import parquet

from hudi_flight.protocol.requests import Export
from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_server.export.text import CsvWriter, json_lines

_CODECS = {
    "parquet": ("snappy", "zstd", "gzip", "lz4", "none"),
    "feather": ("none", "zstd", "lz4"),
    "csv": ("none", "gzip", "zstd"),
    "json": ("none", "gzip", "zstd"),
}
"""The first is the default."""
_SUFFIXES = {"gzip": ".gz", "zstd": ".zst"}
_TEXT_ROWS = 8192


class Encoder(Protocol):
    def write_table(self, rows: pa.Table, /) -> None:
        """Holds nothing back, so the file's size shows what the rows took."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Format:
    name: str
    codec: Any
    csv: CsvWriter
    """It counts what it escapes, in all the files."""

    @classmethod
    def of(cls, request: Export) -> Self:
        codecs = _CODECS[request.format]
        codec = request.compression or codecs[0]
        if codec not in codecs:
            raise InvalidRequestError(
                f'the compression of {request.format} is one of {", ".join(codecs)}, not "{codec}"'
            )
        csv = CsvWriter(request.escape_formulas)
        return cls(request.format, None if codec == "none" else codec, csv)

    @property
    def extension(self) -> str:
        """Readers of text learn its compression from the name."""
        is_text = self.name in ("csv", "json")
        return f".{self.name}{_SUFFIXES.get(self.codec, '') if is_text else ''}"

    def encoder(self, file: IO[bytes], schema: pa.Schema) -> Encoder:
        sink = pa.PythonFile(cast(IOBase, file), mode="w")
        if self.name == "parquet":
            return parquet.ParquetWriter(sink, schema, compression=self.codec or "none")
        if self.name == "feather":
            options = pa.ipc.IpcWriteOptions(compression=self.codec)
            return pa.ipc.new_file(sink, schema, options=options)
        return _TextEncoder(sink, schema, self)


class _TextEncoder:
    def __init__(self, sink: pa.NativeFile, schema: pa.Schema, format: Format) -> None:
        self._sink = pa.CompressedOutputStream(sink, format.codec) if format.codec else sink
        self._format = format
        if format.name == "csv":
            self._sink.write(format.csv.header(schema.names))

    def write_table(self, rows: pa.Table) -> None:
        for batch in rows.to_batches(_TEXT_ROWS):
            if self._format.name == "csv":
                self._sink.write(self._format.csv.lines(batch.columns))
            else:
                self._sink.write(json_lines(batch))
        self._sink.flush()

    def close(self) -> None:
        self._sink.close()
