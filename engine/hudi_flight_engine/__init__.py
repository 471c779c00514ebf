"""Apache Hudi tables as a library, with no JVM and no server.

Read `table.py` first. What is named here, and `hudi_flight_engine.errors`, is public. The server
also uses what `spi` declares. The other modules are private.
"""

from hudi_flight_engine.cdc.feed import Feed
from hudi_flight_engine.commit.idempotency import WriteResult
from hudi_flight_engine.iceberg.export import IcebergMetadata
from hudi_flight_engine.read.description import Description, SliceFiles, TimelineEntry
from hudi_flight_engine.read.scan import Scan
from hudi_flight_engine.read.table_size import TableSize
from hudi_flight_engine.runtime.runtime import Runtime
from hudi_flight_engine.schema.attributes import ColumnAttributes
from hudi_flight_engine.services.archive import ArchiveResult
from hudi_flight_engine.services.clean import CleanResult
from hudi_flight_engine.services.clone.table_copy import CloneResult
from hudi_flight_engine.services.cluster import ClusteringResult
from hudi_flight_engine.services.erase import EraseResult
from hudi_flight_engine.services.index import IndexResult
from hudi_flight_engine.services.restore import SavepointResult
from hudi_flight_engine.services.verify.report import Finding, Verification
from hudi_flight_engine.table import Table
from hudi_flight_engine.write.compactor import CompactionResult
from hudi_flight_engine.write.stream import StreamResult

__all__ = [
    "ArchiveResult",
    "CleanResult",
    "CloneResult",
    "ClusteringResult",
    "ColumnAttributes",
    "CompactionResult",
    "Description",
    "EraseResult",
    "Feed",
    "Finding",
    "IcebergMetadata",
    "IndexResult",
    "Runtime",
    "SavepointResult",
    "Scan",
    "SliceFiles",
    "StreamResult",
    "Table",
    "TableSize",
    "TimelineEntry",
    "Verification",
    "WriteResult",
]
