"""How the rows of one file are encoded."""

import io
import os
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from io import IOBase
from itertools import chain
from typing import IO, Any, Protocol, Self, cast

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from hudi_flight.protocol.requests import ExportRequest
from hudi_flight_engine.arrow.arrays import Indices, group_positions, rebatch, split_by_bytes, take
from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.runtime.spill import RowChunk, RowSet, SpillFile
from hudi_flight_server.core.export.destination import ExportDestination
from hudi_flight_server.core.export.hive import drop_partition_columns, partition_folders
from hudi_flight_server.core.export.text import CsvWriter, json_lines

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
class FileFormat:
    name: str
    codec: Any
    csv: CsvWriter
    """It counts what it escapes, in all the files."""

    @classmethod
    def of(cls, request: ExportRequest) -> Self:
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


MOST_OPEN = 16
_SAMPLE_ROWS = 512
_LARGEST_WRITE_BYTES = 32 << 20
_FULL = 0.9
"""Past this share of its size, a file would gain only a few more rows."""


class _Draft:
    def __init__(self, format: FileFormat, schema: pa.Schema) -> None:
        self.file = tempfile.TemporaryFile(prefix="hudi-flight-")  # noqa: SIM115
        self._view = open(self.file.fileno(), "wb", closefd=False)  # noqa: SIM115
        self.encoder = format.encoder(self._view, schema)

    def size(self) -> int:
        return self._view.tell()

    def finish(self) -> int:
        """Returns the size. Some encoders close what they write to, which is why that is a view."""
        with self._view:
            self.encoder.close()
        return os.fstat(self.file.fileno()).st_size


class OpenFiles:
    def __init__(self, destination: ExportDestination, format: FileFormat, max_size: int) -> None:
        self._destination, self._format, self._max_size = destination, format, max_size
        self._drafts: dict[str, _Draft] = {}
        """By folder, the one that was written last at the end."""
        self._ratio: float | None = None
        """Of the bytes that rows take in a file to those that they take in memory."""
        self.num_bytes = 0

    def is_open(self, folder: str) -> bool:
        return folder in self._drafts

    def write(self, folder: str, rows: pa.Table) -> None:
        while rows.num_rows:
            ratio = self._ratio or self._sample(rows)
            draft = self._draft(folder, rows.schema)
            before = draft.size()
            room = (self._max_size - before) * (1 + _FULL) / 2
            piece = _first(rows, min(room / ratio, _LARGEST_WRITE_BYTES))
            draft.encoder.write_table(piece.combine_chunks())
            written = draft.size() - before
            # A few rows say little about many.
            is_telling = piece.num_rows < rows.num_rows or written > room / 4
            self._ratio = max(written, 1) / max(piece.nbytes, 1) if is_telling else ratio
            rows = rows.slice(piece.num_rows)
            if draft.size() >= self._max_size * _FULL:
                self.finish(folder)

    def finish(self, folder: str) -> None:
        if draft := self._drafts.get(folder):
            self.num_bytes += draft.finish()
            del self._drafts[folder]
            self._destination.publish(draft.file, folder, self._format.extension)

    def finish_all(self) -> None:
        for folder in list(self._drafts):
            self.finish(folder)

    def discard(self) -> None:
        while self._drafts:
            _, draft = self._drafts.popitem()
            with draft.file, suppress(OSError, ValueError):
                draft.finish()

    def _draft(self, folder: str, schema: pa.Schema) -> _Draft:
        if folder not in self._drafts and len(self._drafts) >= MOST_OPEN:
            self.finish(next(iter(self._drafts)))
        draft = self._drafts.pop(folder, None) or _Draft(self._format, schema)
        self._drafts[folder] = draft
        return draft

    def _sample(self, rows: pa.Table) -> float:
        sample, file = rows.slice(0, _SAMPLE_ROWS), io.BytesIO()
        uncounted = replace(self._format, csv=replace(self._format.csv))
        encoder = uncounted.encoder(file, rows.schema)
        encoder.write_table(sample)
        size = file.tell()
        encoder.close()
        return max(size, 1) / max(sample.nbytes, 1)


def _first(rows: pa.Table, most_bytes: float) -> pa.Table:
    """At least one row."""
    while rows.num_rows > 1 and (size := rows.nbytes) > most_bytes:
        rows = rows.slice(0, max(1, int(rows.num_rows * most_bytes / size)))
    return rows


# TODO fold into a docstring (export.dealing):
# Dealing rows to any number of partitions, with bounded memory and few open files.
#
# Rows gather in a buffer. When it is full, partitions that have a large share of it go straight to
# their files. The rest is sorted by partition and spilled as a run, and the runs are merged at the
# end. So a small partition gets one file, and the rows of each keep their order.


_MOST_RUNS = 128
_MOST_BATCHES = 1024
_MOST_PARTITIONS = 100_000


class _Run:
    """Rows in the order of their partitions' numbers. It is read once, a block at a time."""

    def __init__(self, blocks: Iterable[RowChunk], numbers: Indices) -> None:
        self._blocks = deque(blocks)
        self._counts = np.bincount(numbers).astype(np.int32)
        self._block = pa.table({})

    def rows_of(self, number: int) -> Iterator[pa.Table]:
        count = int(self._counts[number]) if number < len(self._counts) else 0
        while count:
            if not self._block.num_rows:
                self._block = self._blocks.popleft().load()
            rows = self._block.slice(0, count)
            self._block = self._block.slice(rows.num_rows)
            count -= rows.num_rows
            yield rows


class PartitionedWriter:
    def __init__(self, files: OpenFiles, partition_by: Sequence[str], buffer_bytes: int) -> None:
        self._files, self._partition_by, self._buffer_bytes = files, partition_by, buffer_bytes
        self._buffer: list[pa.RecordBatch] = []
        self.buffered_bytes = 0
        self._spilled: dict[str, int] = {}
        """The number of each folder that has rows in a run."""
        self._runs: list[_Run] = []
        self._scratch: SpillFile | None = None

    def add(self, batch: pa.RecordBatch) -> None:
        self._buffer.append(batch)
        self.buffered_bytes += batch.nbytes
        if self.buffered_bytes >= self._buffer_bytes:
            self.deal()
        elif len(self._buffer) > _MOST_BATCHES:  # each costs far more than a few rows do
            self._buffer = pa.Table.from_batches(self._buffer).combine_chunks().to_batches()

    def deal(self, *, is_last: bool = False) -> None:
        """Empties the buffer. The last time, every file is finished."""
        if self._buffer:
            self._deal_buffer(is_last)
        if is_last or len(self._runs) >= _MOST_RUNS:
            self._merge_runs()
        if is_last:
            self._files.finish_all()

    def _deal_buffer(self, is_last: bool) -> None:
        rows = pa.Table.from_batches(self._buffer).combine_chunks()
        self._buffer, self.buffered_bytes = [], 0
        folders, places = partition_folders(rows, self._partition_by)
        if len(self._spilled.keys() | folders) > _MOST_PARTITIONS:
            raise InvalidRequestError(
                f"there are more than {_MOST_PARTITIONS:,} partitions; use fewer distinct values"
            )
        rows = drop_partition_columns(rows, self._partition_by)
        # Values that are spelled alike, as NaNs are, share a folder.
        unique = {folder: place for place, folder in enumerate(folders)}
        places = np.array([unique[folder] for folder in folders])[places]
        numbers = np.full(len(folders), -1)
        for place, members in group_positions(places):
            folder = folders[place]
            is_large = len(members) * MOST_OPEN >= rows.num_rows and folder not in self._spilled
            if is_large or self._files.is_open(folder):
                self._files.write(folder, rows if len(unique) == 1 else take(rows, members))
            else:
                numbers[place] = self._spilled.setdefault(folder, len(self._spilled))
        if numbers.max() >= 0:
            self._add_run(rows, numbers[places], in_memory=is_last)

    def _add_run(self, rows: pa.Table, numbers: Indices, *, in_memory: bool) -> None:
        order = np.argsort(numbers, kind="stable")[np.count_nonzero(numbers < 0) :]
        rows = take(rows, order)
        blocks: Iterable[RowChunk] = RowSet.from_table(rows).parts
        if not in_memory:
            self._scratch = self._scratch or SpillFile()
            blocks = map(self._scratch.put, split_by_bytes(rows, self._buffer_bytes // _MOST_RUNS))
        self._runs.append(_Run(blocks, numbers[order]))

    def _merge_runs(self) -> None:
        runs, spilled = self._runs, self._spilled
        self._runs, self._spilled, self._scratch = [], {}, None
        for folder, number in spilled.items():
            pieces = chain.from_iterable(run.rows_of(number) for run in runs)
            for rows in rebatch(pieces, self._buffer_bytes // 2):
                self._files.write(folder, rows)
            self._files.finish(folder)
