"""Writing rows to Hive-style partitions, with bounded memory and few open files.

Rows gather in a buffer, of 64 MiB by default. When it is full, the partitions that have a large
share of it go straight to their files, of which at most 16 are open. The rest is spilled to disk,
and written one partition at a time at the end. So a small partition gets one file.
"""

from __future__ import annotations

import io
import json
import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from io import IOBase
from typing import IO, Any, Protocol, Self, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from hudi_flight.protocol.requests import ExportRequest
from hudi_flight_engine.errors import InvalidRequestError, did_you_mean
from hudi_flight_engine.spi import (
    DEFAULT_PARTITION,
    Indices,
    SpilledPartitions,
    dictionary_encode,
    escape_folder_name,
    group_positions,
    rebatch,
    take,
    type_name,
)
from hudi_flight_server.core.export.destination import ExportDestination
from hudi_flight_server.core.export.text import (
    CsvWriter,
    is_number,
    is_string_type,
    json_lines,
    to_text,
)

PARTITION_TYPES = b"hudi.flight.partition_types"
"""In a file's metadata: the SQL type of each column that its folders hold."""
EMPTY_MARK = "empty-{}"
"""In a file's name: the column is an empty text, though its folder is that of a null."""

_CODECS = {
    "parquet": ("snappy", "zstd", "gzip", "lz4", "none"),
    "feather": ("none", "zstd", "lz4"),
    "csv": ("none", "gzip", "zstd"),
    "json": ("none", "gzip", "zstd"),
}
"""The codecs of each format. The first is the default."""
_SUFFIXES = {"gzip": ".gz", "zstd": ".zst"}
_TEXT_ROWS = 8192

_MAX_OPEN_FILES = 16
_SAMPLE_ROWS = 512
_MAX_WRITE_BYTES = 32 << 20
_FULL_FRACTION = 0.9
"""A file counts as full at this fraction of its size, since it would gain few more rows."""

_MAX_NAME_BYTES = 255
_MAX_RUNS = 128
_MAX_BATCHES = 1024
_MAX_PARTITIONS = 100_000


class PartitionedWriter:
    """Sends rows to the files of their partitions. The rows of a partition keep their order."""

    def __init__(self, files: OpenFiles, partition_by: Sequence[str], buffer_bytes: int) -> None:
        self._files, self._partition_by, self._buffer_bytes = files, partition_by, buffer_bytes
        self._buffer: list[pa.RecordBatch] = []
        self.buffered_bytes = 0
        self._spill = SpilledPartitions(buffer_bytes // _MAX_RUNS)
        self._spilled_folders: dict[str, int] = {}
        """The partition number of each folder that has rows in the spill, counting from 0."""

    def add(self, batch: pa.RecordBatch) -> None:
        self._buffer.append(batch)
        self.buffered_bytes += batch.nbytes
        if self.buffered_bytes >= self._buffer_bytes:
            self.flush()
        elif len(self._buffer) > _MAX_BATCHES:  # each batch costs far more than a few rows do
            self._buffer = pa.Table.from_batches(self._buffer).combine_chunks().to_batches()

    def flush(self) -> None:
        """Empty the buffer, into the files and the spill."""
        self._write_buffer(is_last=False)
        if self._spill.num_runs >= _MAX_RUNS:
            self._write_spilled()

    def finish(self) -> None:
        """Write all the rows so far, and finish every file. More rows may follow."""
        self._write_buffer(is_last=True)
        self._write_spilled()
        self._files.finish_all()

    def _write_buffer(self, *, is_last: bool) -> None:
        if not self._buffer:
            return
        rows = pa.Table.from_batches(self._buffer).combine_chunks()
        self._buffer, self.buffered_bytes = [], 0
        folders, codes = _partition_folders(rows, self._partition_by)
        spilled = self._spilled_folders
        if len(spilled.keys() | folders) > _MAX_PARTITIONS:
            raise InvalidRequestError(
                f"there are more than {_MAX_PARTITIONS:,} partitions; use fewer distinct values"
            )
        rows = _drop_partition_columns(rows, self._partition_by)
        # Values that are spelled alike, as NaNs are, share a folder.
        unique = {folder: code for code, folder in enumerate(folders)}
        codes = np.array([unique[folder] for folder in folders])[codes]
        numbers = np.full(len(folders), -1)
        for code, positions in group_positions(codes):
            folder = folders[code]
            is_large = len(positions) * _MAX_OPEN_FILES >= rows.num_rows and folder not in spilled
            if is_large or self._files.is_open(folder):
                self._files.write(folder, rows if len(unique) == 1 else take(rows, positions))
            else:
                numbers[code] = spilled.setdefault(folder, len(spilled))
        if numbers.max() >= 0:
            self._spill.add(rows, numbers[codes], in_memory=is_last)

    def _write_spilled(self) -> None:
        spill, folders = self._spill, list(self._spilled_folders)
        self._spill = SpilledPartitions(self._buffer_bytes // _MAX_RUNS)
        self._spilled_folders = {}
        for number, tables in spill:
            for rows in rebatch(tables, self._buffer_bytes // 2):
                self._files.write(folders[number], rows)
            self._files.finish(folders[number])


class OpenFiles:
    """The current file of each partition, which grows in the temporary directory.

    A file is published when it is full, or when too many are open.
    """

    def __init__(self, destination: ExportDestination, format: FileFormat, max_size: int) -> None:
        self._destination, self._format, self._max_size = destination, format, max_size
        self._open: dict[str, _OpenFile] = {}
        """By folder, with the one that was written most recently last."""
        self._ratio: float | None = None
        """The size of rows in a file, divided by their size in memory."""
        self.num_bytes = 0

    def is_open(self, folder: str) -> bool:
        return folder in self._open

    def write(self, folder: str, rows: pa.Table) -> None:
        """Write rows to the folder, starting a new file whenever the current one is full."""
        while rows.num_rows:
            ratio = self._ratio or self._estimate_ratio(rows)
            current = self._get_or_open(folder, rows.schema)
            before = current.size()
            room = (self._max_size - before) * (1 + _FULL_FRACTION) / 2
            piece = _take_first(rows, min(room / ratio, _MAX_WRITE_BYTES))
            current.encoder.write_table(piece.combine_chunks())
            written = current.size() - before
            # The ratio of a few rows says little about that of many.
            is_representative = piece.num_rows < rows.num_rows or written > room / 4
            self._ratio = max(written, 1) / max(piece.nbytes, 1) if is_representative else ratio
            rows = rows.slice(piece.num_rows)
            if current.size() >= self._max_size * _FULL_FRACTION:
                self.finish(folder)

    def finish(self, folder: str) -> None:
        """Close the folder's current file, if it has one, and publish it."""
        if current := self._open.get(folder):
            self.num_bytes += current.finish()
            del self._open[folder]
            self._destination.publish(current.file, folder, self._format.extension)

    def finish_all(self) -> None:
        for folder in list(self._open):
            self.finish(folder)

    def discard(self) -> None:
        """Close all the open files without publishing them."""
        while self._open:
            _, current = self._open.popitem()
            with current.file, suppress(OSError, ValueError):
                current.finish()

    def _get_or_open(self, folder: str, schema: pa.Schema) -> _OpenFile:
        if folder not in self._open and len(self._open) >= _MAX_OPEN_FILES:
            self.finish(next(iter(self._open)))
        current = self._open.pop(folder, None) or _OpenFile(self._format, schema)
        self._open[folder] = current
        return current

    def _estimate_ratio(self, rows: pa.Table) -> float:
        """Encode a few rows, with a copy of the CSV writer so that they are not counted twice."""
        sample, file = rows.slice(0, _SAMPLE_ROWS), io.BytesIO()
        uncounted = replace(self._format, csv=replace(self._format.csv))
        encoder = uncounted.open_encoder(file, rows.schema)
        encoder.write_table(sample)
        size = file.tell()
        encoder.close()
        return max(size, 1) / max(sample.nbytes, 1)


class _OpenFile:
    """A temporary file with its encoder.

    The encoder gets a second handle on the file, because some encoders close what they write to.
    """

    def __init__(self, format: FileFormat, schema: pa.Schema) -> None:
        self.file = tempfile.TemporaryFile(prefix="hudi-flight-")  # noqa: SIM115
        self._view = open(self.file.fileno(), "wb", closefd=False)  # noqa: SIM115
        self.encoder = format.open_encoder(self._view, schema)

    def size(self) -> int:
        return self._view.tell()

    def finish(self) -> int:
        """Close the encoder, and return the size of the file."""
        with self._view:
            self.encoder.close()
        return os.fstat(self.file.fileno()).st_size


def _take_first(rows: pa.Table, max_bytes: float) -> pa.Table:
    """Return the first rows that fit in this size, and at least one."""
    while rows.num_rows > 1 and (size := rows.nbytes) > max_bytes:
        rows = rows.slice(0, max(1, int(rows.num_rows * max_bytes / size)))
    return rows


@dataclass(frozen=True)
class FileFormat:
    """The format and compression of the files of an export."""

    name: str
    codec: Any
    csv: CsvWriter
    """Shared by all the files, so that it counts every value that was escaped."""

    @classmethod
    def from_request(cls, request: ExportRequest) -> Self:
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
        """The end of a file name. Readers of text formats learn the compression from it."""
        is_text = self.name in ("csv", "json")
        return f".{self.name}{_SUFFIXES.get(self.codec, '') if is_text else ''}"

    def open_encoder(self, file: IO[bytes], schema: pa.Schema) -> _Encoder:
        sink = pa.PythonFile(cast(IOBase, file), mode="w")
        if self.name == "parquet":
            return parquet.ParquetWriter(sink, schema, compression=self.codec or "none")
        if self.name == "feather":
            options = pa.ipc.IpcWriteOptions(compression=self.codec)
            return pa.ipc.new_file(sink, schema, options=options)
        return _TextEncoder(sink, schema, self)


class _Encoder(Protocol):
    """Turns rows into the bytes of one file."""

    def write_table(self, rows: pa.Table, /) -> None:
        """Write the rows and hold nothing back, so that the size of the file accounts for them."""

    def close(self) -> None: ...


class _TextEncoder:
    """Writes CSV or JSON lines."""

    def __init__(self, sink: pa.NativeFile, schema: pa.Schema, format: FileFormat) -> None:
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


# Which folder each row goes to, such as `city=Oslo/`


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


def _drop_partition_columns(rows: pa.Table, names: Sequence[str]) -> pa.Table:
    """Return the rows as their files hold them, with the partition columns' types as metadata."""
    types = {name: type_name(rows.schema.field(name).type) for name in names}
    metadata = {PARTITION_TYPES: json.dumps(types).encode()} if names else None
    return rows.drop_columns(list(names)).replace_schema_metadata(metadata)


def _partition_folders(rows: pa.Table, names: Sequence[str]) -> tuple[list[str], Indices]:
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


def partition_value_texts(values: pa.Array[Any]) -> list[str | None]:
    """Return partition values as they are written in folder names, before escaping."""
    text = to_text(values)
    if pa.types.is_timestamp(values.type):
        short = pc.replace_substring_regex(text, r"(?:\.0+|(\.\d*[1-9])0*)?Z?$", r"\1")
        text = pc.replace_substring(short, "T", " ")
    texts: list[str | None] = text.to_pylist()
    return texts


def _name_levels(name: str, values: pa.Array[Any]) -> list[tuple[str, str]]:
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
