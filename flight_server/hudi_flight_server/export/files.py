"""Each partition's current file, which grows in the temporary directory until it is full."""

import io
import os
import tempfile
from contextlib import suppress
from dataclasses import replace

import pyarrow as pa

from hudi_flight_server.export.destination import Destination
from hudi_flight_server.export.formats import Format

MOST_OPEN = 16
_SAMPLE_ROWS = 512
_LARGEST_WRITE_BYTES = 32 << 20
_FULL = 0.9
"""Past this share of its size, a file would gain only a few more rows."""


class _Draft:
    def __init__(self, format: Format, schema: pa.Schema) -> None:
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


class Files:
    def __init__(self, destination: Destination, format: Format, max_size: int) -> None:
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
