"""One export: rows and checkpoints go in, and files come out."""

from __future__ import annotations

import re
import time
from dataclasses import dataclass
from typing import Self

import pyarrow as pa

from hudi_flight.protocol.requests import ExportRequest
from hudi_flight_engine.errors import InvalidRequestError, using_temporary_directory
from hudi_flight_server import settings
from hudi_flight_server.core.export.destination import ExportDestination
from hudi_flight_server.core.export.hive import check_partition_by
from hudi_flight_server.core.export.writer import FileFormat, OpenFiles, PartitionedWriter
from hudi_flight_server.settings import SettingError

BUFFER_BYTES = 64 << 20
"""How much of the rows an export holds in memory."""
_SECONDS_PER_UNIT = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600}

ExportStep = pa.RecordBatch | str
"""What a continuous export is fed: rows, or the checkpoint after them.

While nothing happens, the last checkpoint repeats.
"""


@dataclass(frozen=True)
class ExportReport:
    """The files that an export has finished since its last report."""

    files: list[str]
    num_rows: int
    num_bytes: int
    checkpoint: str
    num_escaped: int = 0


class ExportJob:
    """Writes the rows of a read as files, once or continuously.

    Use it as a context manager. On exit, it deletes the files that no report has named.
    """

    def __init__(
        self,
        request: ExportRequest,
        destination: ExportDestination,
        buffer_bytes: int = BUFFER_BYTES,
    ) -> None:
        self.timeout = _parse_timeout(request.timeout)
        self._max_size = _parse_max_size(request.max_size)
        self._partition_by, self._destination = request.partition_by, destination
        self._format = FileFormat.from_request(request)
        self._files = OpenFiles(destination, self._format, self._max_size)
        self._writer = PartitionedWriter(self._files, request.partition_by, buffer_bytes)
        self._schema = pa.schema([])
        self._num_rows = 0
        self._waiting_since = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._files.discard()
        self._destination.close()

    def expect(self, schema: pa.Schema) -> None:
        """Declare the schema of the rows to come. They go to new files."""
        check_partition_by(schema, self._partition_by)
        with using_temporary_directory():
            self._writer.finish()
        self._schema = schema

    def add(self, batch: pa.RecordBatch) -> None:
        if not batch.num_rows:
            return
        if not batch.schema.equals(self._schema):
            self.expect(batch.schema)
        if not self._num_rows:
            self._waiting_since = time.monotonic()
        self._num_rows += batch.num_rows
        with using_temporary_directory():
            self._writer.add(batch)

    def commit(self, checkpoint: str) -> ExportReport:
        """Finish the files of all the rows so far, which end at this checkpoint, and keep them."""
        with using_temporary_directory():
            self._writer.finish()
        files = self._destination.commit()
        csv = self._format.csv
        report = ExportReport(
            files, self._num_rows, self._files.num_bytes, checkpoint, csv.num_escaped
        )
        self._num_rows = self._files.num_bytes = csv.num_escaped = 0
        return report

    def follow(self, step: ExportStep) -> ExportReport | None:
        """Take the next step of a continuous export.

        It commits, and returns a report, at the first checkpoint after rows have waited for the
        timeout.
        """
        if not isinstance(step, str):
            self.add(step)
        elif self._num_rows and time.monotonic() >= self._waiting_since + self.timeout:
            return self.commit(step)
        elif self._writer.buffered_bytes >= self._max_size:
            with using_temporary_directory():
                self._writer.flush()
        return None


def _parse_max_size(max_size: int | str) -> int:
    try:
        return settings.size_parser("1KB")(max_size)
    except SettingError as error:
        raise InvalidRequestError(f'"max_size": {error}') from None


def _parse_timeout(timeout: float | str) -> float:
    match = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) *([a-z]*)", str(timeout).strip())
    seconds = float(match[1]) * _SECONDS_PER_UNIT.get(match[2], 0) if match else 0
    if seconds >= 0.01:
        return seconds
    raise InvalidRequestError(
        f'"timeout": expected at least 10ms, such as 30s, 5min or 1h, not {timeout!r}'
    )
