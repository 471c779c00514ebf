"""The Python client of hudi-flight, an Arrow Flight server for Apache Hudi tables.

>>> with hudi_flight.connect("grpc://127.0.0.1:8815") as db:
...     trips = db.create_table("trips", frame, key="id", partition_by="city", ordering="ts")
...     trips.upsert(changes).num_updates
...     trips.scan(filter="fare > 10").to_pandas()

`connect` returns a `Connection`, which gives you a `Table`. A table is written with methods such as
`upsert`, and read through a `Scan`. Every error is a `HudiFlightError`.

To read the source, start with `_table`, which builds the requests, and go on to `_transport`, which
sends them over a channel: `_flight`, or one of the server's. The client needs only pyarrow.
"""

from hudi_flight._connection import Connection, connect
from hudi_flight._parts import ScanPart
from hudi_flight._results import (
    ArchiveResult,
    CleanResult,
    CloneResult,
    ClusteringResult,
    CompactionResult,
    Description,
    EraseResult,
    ExportResult,
    FileSlice,
    Finding,
    Increment,
    IndexResult,
    Instant,
    SavepointResult,
    TableSummary,
    TimeRange,
    TrashEntry,
    Verification,
    WriteResult,
)
from hudi_flight._scan import Scan
from hudi_flight._sql import SqlResult
from hudi_flight._stream import Stream
from hudi_flight._table import Table
from hudi_flight._transaction import Transaction
from hudi_flight.errors import (
    AlreadyExistsError,
    BusyError,
    ConflictError,
    CorruptError,
    DeniedError,
    HistoryExpiredError,
    HudiFlightError,
    InternalError,
    InvalidRequestError,
    NotFoundError,
    SchemaMismatchError,
    StorageError,
    TooLargeError,
    TransportError,
    UnauthenticatedError,
    UnsupportedError,
)

__all__ = [
    "AlreadyExistsError",
    "ArchiveResult",
    "BusyError",
    "CleanResult",
    "CloneResult",
    "ClusteringResult",
    "CompactionResult",
    "ConflictError",
    "Connection",
    "CorruptError",
    "DeniedError",
    "Description",
    "EraseResult",
    "ExportResult",
    "FileSlice",
    "Finding",
    "HistoryExpiredError",
    "HudiFlightError",
    "Increment",
    "IndexResult",
    "Instant",
    "InternalError",
    "InvalidRequestError",
    "NotFoundError",
    "SavepointResult",
    "Scan",
    "ScanPart",
    "SchemaMismatchError",
    "SqlResult",
    "StorageError",
    "Stream",
    "Table",
    "TableSummary",
    "TimeRange",
    "TooLargeError",
    "Transaction",
    "TransportError",
    "TrashEntry",
    "UnauthenticatedError",
    "UnsupportedError",
    "Verification",
    "WriteResult",
    "connect",
]
