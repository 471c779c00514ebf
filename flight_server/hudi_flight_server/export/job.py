"""One export: rows and checkpoints go in, and files come out."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import pyarrow as pa

from hudi_flight.protocol.requests import Export
from hudi_flight_engine.errors import StorageError
from hudi_flight_server.export.dealing import Dealer
from hudi_flight_server.export.destination import Destination
from hudi_flight_server.export.files import Files
from hudi_flight_server.export.formats import Format
from hudi_flight_server.export.hive import check_partition_by
from hudi_flight_server.export.limits import bytes_of, seconds_of

BUFFER_BYTES = 64 << 20

Step = pa.RecordBatch | str
"""Rows, or the checkpoint after them. While nothing happens, the last checkpoint repeats."""


@dataclass(frozen=True)
class Report:
    files: list[str]
    num_rows: int
    num_bytes: int
    checkpoint: str
    num_escaped: int = 0


class Job:
    """When it is left, files that no report has named are taken back."""

    def __init__(
        self, request: Export, destination: Destination, buffer_bytes: int = BUFFER_BYTES
    ) -> None:
        self.timeout = seconds_of(request.timeout)
        self._max_size = bytes_of(request.max_size)
        self._partition_by, self._destination = request.partition_by, destination
        self._format = Format.of(request)
        self._files = Files(destination, self._format, self._max_size)
        self._dealer = Dealer(self._files, request.partition_by, buffer_bytes)
        self._schema = pa.schema([])
        self._num_rows = 0
        self._waiting_since = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._files.discard()
        self._destination.close()

    def expect(self, schema: pa.Schema) -> None:
        """A file has one schema, so another starts new files."""
        check_partition_by(schema, self._partition_by)
        with _scratch_failures():
            self._dealer.deal(is_last=True)
        self._schema = schema

    def add(self, batch: pa.RecordBatch) -> None:
        if not batch.num_rows:
            return
        if not batch.schema.equals(self._schema):
            self.expect(batch.schema)
        if not self._num_rows:
            self._waiting_since = time.monotonic()
        self._num_rows += batch.num_rows
        with _scratch_failures():
            self._dealer.add(batch)

    def settle(self, checkpoint: str) -> Report:
        """Finishes the files of all rows so far, which end at this checkpoint."""
        with _scratch_failures():
            self._dealer.deal(is_last=True)
        files = self._destination.settle()
        csv = self._format.csv
        report = Report(files, self._num_rows, self._files.num_bytes, checkpoint, csv.num_escaped)
        self._num_rows = self._files.num_bytes = csv.num_escaped = 0
        return report

    def follow(self, step: Step) -> Report | None:
        """Settles at the first checkpoint after rows have waited for the timeout."""
        if not isinstance(step, str):
            self.add(step)
        elif self._num_rows and time.monotonic() >= self._waiting_since + self.timeout:
            return self.settle(step)
        elif self._dealer.buffered_bytes >= self._max_size:
            with _scratch_failures():
                self._dealer.deal()
        return None


@contextmanager
def _scratch_failures() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = error.strerror or "input/output error"
        raise StorageError(f"cannot use the temporary directory: {reason}") from error
