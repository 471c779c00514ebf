"""The engine's interface for the server and the tools, beyond its public names.

They import only `hudi_flight_engine`, its `errors` and this module, so `__all__` below is the
whole of what a change to the engine can break for them. These names are not public: they may
change in any release. Before adding one, see whether a method of `Table` or `Scan` would do.
"""

from hudi_flight_engine.arrow.arrays import (
    Indices,
    Mask,
    column_at,
    dictionary_encode,
    filter_rows,
    group_positions,
    positions_in,
    rebatch,
    take,
    to_mask,
    top_level_columns,
    with_column,
)
from hudi_flight_engine.arrow.binary import binary_from_ranges, hash_strings, value_offsets
from hudi_flight_engine.cdc.matching import serialize_rows
from hudi_flight_engine.commit.inflight import OutcomeUnknownError
from hudi_flight_engine.config.property_rules import TableDefinition, non_default_properties
from hudi_flight_engine.config.table_config import PROPERTIES_FILE, TableConfig
from hudi_flight_engine.expr.clauses import Predicate, bind_filter
from hudi_flight_engine.expr.types import decimals_to_text
from hudi_flight_engine.format.avro_fields import read_values, read_varints, skip_values
from hudi_flight_engine.iceberg.derived_files import ICEBERG_CLEAN_SECONDS, clean_iceberg_folder
from hudi_flight_engine.keygen.partition_paths import (
    DEFAULT_PARTITION,
    escape_folder_name,
    partition_ranges,
)
from hudi_flight_engine.read.description import describe_columns
from hudi_flight_engine.read.plan import ScanSplit
from hudi_flight_engine.runtime import counters
from hudi_flight_engine.runtime.forking import never_free
from hudi_flight_engine.runtime.memory import MemoryBudget
from hudi_flight_engine.runtime.runtime import Limits
from hudi_flight_engine.runtime.sorting import Shuffle
from hudi_flight_engine.runtime.spill import SpilledPartitions
from hudi_flight_engine.runtime.spool import RowData, Spool, read_in_steps, read_whole
from hudi_flight_engine.runtime.threads import (
    BoundedExecutor,
    concurrent_map,
    log_failures,
    run_periodically,
)
from hudi_flight_engine.schema.coercion import cast_losslessly, coerce_rows
from hudi_flight_engine.schema.column_types import (
    MAX_PRECISION,
    new_column,
    parse_columns,
    parse_type,
    type_name,
)
from hudi_flight_engine.schema.columns import (
    IS_DELETED,
    META_COLUMNS,
    META_FIELDS,
    VALUE,
    Array,
    NodeKind,
    SchemaNode,
    child_arrays,
    child_fields,
    child_types,
    decoded,
    decoded_type,
    is_bytes,
    is_text,
    node_kind,
    nulls,
    reassemble,
    with_child_fields,
)
from hudi_flight_engine.schema.infinity import (
    cast_times,
    is_date_or_timestamp,
    parse_infinities,
    replace_infinities,
)
from hudi_flight_engine.schema.json_records import (
    lacks_member,
    narrow_if_lossless,
    records_to_table,
)
from hudi_flight_engine.schema.labels import (
    LabelIndex,
    find_label,
    match_labels,
    name_columns,
    to_storable_name,
)
from hudi_flight_engine.schema.leaf_casts import cast_leaf, is_castable
from hudi_flight_engine.schema.table_schema import TableSchema
from hudi_flight_engine.services.cache_trimming import TRIM_SECONDS
from hudi_flight_engine.services.check import TableCheck, check_tables
from hudi_flight_engine.storage.base import AccessDeniedError, Storage, TableStorage, join_path
from hudi_flight_engine.storage.cached import cache_location, clear_location
from hudi_flight_engine.storage.clouds.connection import parse_uri
from hudi_flight_engine.storage.locations import open_storage
from hudi_flight_engine.storage.remote import RemoteStorage
from hudi_flight_engine.timeline.times import MAX_CLOCK_SKEW
from hudi_flight_engine.transactions.manager import TransactionManager, WarehouseTransaction
from hudi_flight_engine.transactions.snapshots import SnapshotsDisagreeError, SnapshotSet
from hudi_flight_engine.write.column_rules import evaluate_default
from hudi_flight_engine.write.coordinator import TransactionConflictError, dry_run_write
from hudi_flight_engine.write.inference import find_untyped, with_names
from hudi_flight_engine.write.precombine import RowChecker
from hudi_flight_engine.write.relocation import (
    is_lock_file,
    locked_for_move,
    remove_locks,
    reveal_table,
    split_by_deletion_order,
)
from hudi_flight_engine.write.replacement import NewTableNeededError
from hudi_flight_engine.write.request import (
    ACTION,
    ROW_IDENTITY,
    Author,
    CommitOptions,
    MergeInto,
    RowAction,
    SchemaOptions,
    SequenceUpdate,
    StaticOverwrite,
    WriteOptions,
    WriteRows,
    check_sequence,
    compute_fingerprint,
    reconcile_columns,
    require_columns,
)
from hudi_flight_engine.write.row_level import CardinalityViolationError, row_ids
from hudi_flight_engine.write.stream import check_stream
from hudi_flight_engine.write.transaction import Transaction, TransactionRetries

__all__ = [  # noqa: RUF022  # grouped by subject
    # Transactions and row actions, for SQL that changes rows
    "ACTION",
    "ROW_IDENTITY",
    "CardinalityViolationError",
    "MergeInto",
    "RowAction",
    "StaticOverwrite",
    "SnapshotSet",
    "SnapshotsDisagreeError",
    "Transaction",
    "TransactionConflictError",
    "TransactionManager",
    "TransactionRetries",
    "WarehouseTransaction",
    "reconcile_columns",
    "require_columns",
    "row_ids",
    # Write requests: their authors, options and fingerprints, and checking one beforehand
    "Author",
    "CommitOptions",
    "OutcomeUnknownError",
    "RowChecker",
    "SchemaOptions",
    "SequenceUpdate",
    "WriteOptions",
    "WriteRows",
    "check_sequence",
    "check_stream",
    "compute_fingerprint",
    "dry_run_write",
    # Scans and filters
    "Predicate",
    "ScanSplit",
    "bind_filter",
    "decimals_to_text",
    # Table definitions, record keys and partition paths
    "DEFAULT_PARTITION",
    "PROPERTIES_FILE",
    "NewTableNeededError",
    "TableConfig",
    "TableDefinition",
    "escape_folder_name",
    "non_default_properties",
    "partition_ranges",
    # What can be done with the tables in a folder
    "TableCheck",
    "check_tables",
    # Storage, and moving or deleting a table's folder
    "MAX_CLOCK_SKEW",
    "AccessDeniedError",
    "RemoteStorage",
    "Storage",
    "TableStorage",
    "is_lock_file",
    "join_path",
    "locked_for_move",
    "open_storage",
    "parse_uri",
    "remove_locks",
    "reveal_table",
    "split_by_deletion_order",
    # The disk cache
    "TRIM_SECONDS",
    "cache_location",
    "clear_location",
    # The files that Iceberg readers get
    "ICEBERG_CLEAN_SECONDS",
    "clean_iceberg_folder",
    # The memory budget, and rows that spill to disk
    "MemoryBudget",
    "RowData",
    "Shuffle",
    "SpilledPartitions",
    "Spool",
    "read_in_steps",
    "read_whole",
    # Limits, threads and counters
    "BoundedExecutor",
    "Limits",
    "concurrent_map",
    "counters",
    "log_failures",
    "never_free",
    "run_periodically",
    # Schemas, column types and nested columns
    "IS_DELETED",
    "MAX_PRECISION",
    "META_COLUMNS",
    "META_FIELDS",
    "VALUE",
    "Array",
    "NodeKind",
    "SchemaNode",
    "TableSchema",
    "child_arrays",
    "child_fields",
    "child_types",
    "decoded",
    "decoded_type",
    "describe_columns",
    "evaluate_default",
    "is_bytes",
    "is_text",
    "new_column",
    "node_kind",
    "nulls",
    "parse_columns",
    "parse_type",
    "reassemble",
    "type_name",
    "with_child_fields",
    # Names that Avro does not allow, and columns that have no type yet
    "LabelIndex",
    "find_label",
    "find_untyped",
    "match_labels",
    "name_columns",
    "to_storable_name",
    "with_names",
    # Converting values without loss
    "cast_leaf",
    "cast_losslessly",
    "cast_times",
    "coerce_rows",
    "is_castable",
    "is_date_or_timestamp",
    "lacks_member",
    "narrow_if_lossless",
    "parse_infinities",
    "records_to_table",
    "replace_infinities",
    # Avro values, at many positions at once
    "read_values",
    "read_varints",
    "skip_values",
    # Array functions that pyarrow lacks
    "Indices",
    "Mask",
    "binary_from_ranges",
    "column_at",
    "dictionary_encode",
    "filter_rows",
    "group_positions",
    "hash_strings",
    "positions_in",
    "rebatch",
    "serialize_rows",
    "take",
    "to_mask",
    "top_level_columns",
    "value_offsets",
    "with_column",
]
