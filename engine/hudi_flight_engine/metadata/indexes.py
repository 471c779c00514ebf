"""Which indexes a table's properties ask for, and which of its indexes a commit maintains.

The properties are Hudi's own, so Spark's writer builds and drops the same indexes that we do.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from hudi_flight_engine.arrow.arrays import type_at
from hudi_flight_engine.config.table_config import TableConfig
from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError, did_you_mean
from hudi_flight_engine.metadata.column_stats import (
    MAX_STATS_COLUMNS,
    STATS_COLUMN_LIST,
    StatsColumns,
    choose_stats_columns,
)
from hudi_flight_engine.metadata.partitions import (
    COLUMN_STATS,
    PARTITION_STATS,
    RECORD_INDEX,
    IndexDefinitions,
    supported_indexes,
)
from hudi_flight_engine.metadata.payload import new_payload_schema
from hudi_flight_engine.metadata.view import MetadataView
from hudi_flight_engine.schema.columns import META_COLUMNS
from hudi_flight_engine.schema.table_schema import TableSchema
from hudi_flight_engine.storage.base import Storage

METADATA_ENABLED = "hoodie.metadata.enable"

_ENABLING_PROPERTIES = {
    COLUMN_STATS: ["hoodie.metadata.index.column.stats.enable"],
    PARTITION_STATS: ["hoodie.metadata.index.partition.stats.enable"],
    RECORD_INDEX: [
        "hoodie.metadata.record.index.enable",
        "hoodie.metadata.global.record.level.index.enable",
    ],
}
"""The properties that turn each index on. We set the first, and any other that the table has."""
_PARTITIONED_RECORD_INDEX = "hoodie.metadata.record.level.index.enable"
_KEYS_PER_GROUP = 10_000_000


@dataclass(frozen=True)
class MaintainedIndexes:
    """The indexes that a commit updates. It must drop the table's others, or be refused."""

    names: Sequence[str] = ()
    columns: StatsColumns = field(default_factory=dict)
    """The columns whose statistics it writes. Empty if it writes none."""
    definitions: IndexDefinitions | None = None
    unsupported_reason: str = ""
    """Why the table's statistics cannot be maintained, if they cannot."""

    @classmethod
    def load(
        cls,
        storage: Storage,
        config: TableConfig,
        schema: TableSchema,
        new_schema: TableSchema | None = None,
    ) -> MaintainedIndexes:
        """Work them out from the definitions. `new_schema` is for a commit that changes it."""
        present = supported_indexes(config)
        if not present:
            return cls()
        definitions = IndexDefinitions.load(storage, config)
        record_index = [RECORD_INDEX] if RECORD_INDEX in present else []
        if definitions.records_are_partitioned or definitions.format_version(RECORD_INDEX) != "V1":
            record_index = []
        # Partition statistics cannot stand alone, since Spark derives them from those of files.
        if COLUMN_STATS not in present:
            return cls(record_index, {}, definitions)
        try:
            columns = choose_stats_columns(config, definitions, schema, new_schema or schema)
        except UnsupportedError as error:
            return cls(record_index, {}, definitions, str(error))
        statistics = [name for name in present if name != RECORD_INDEX]
        return cls([*statistics, *record_index], columns, definitions)


def choose_payload_schema(view: MetadataView, columns: StatsColumns) -> str:
    """Return the table's payload schema, unless it predates a field that we need to write."""
    is_typed = any(encoding.ordinal for encoding in columns.values())
    needed = "valueType" if is_typed else "isTightBound" if view.config.version > 6 else ""
    if needed in view.schema:
        return view.schema
    return new_payload_schema(9 if is_typed else view.config.version)


def requested_indexes(config: TableConfig, changed: Collection[str]) -> tuple[list[str], list[str]]:
    """Return the indexes to build and to drop, now that the `changed` properties are set."""
    present = config.metadata_partitions
    affected = [
        name
        for name in _ENABLING_PROPERTIES
        if not {METADATA_ENABLED, *_ENABLING_PROPERTIES[name]}.isdisjoint(changed)
    ]
    values = {name: _is_enabled(config, name) for name in affected}
    build = [name for name in affected if values[name] and name not in present]
    if COLUMN_STATS in present and not {STATS_COLUMN_LIST, MAX_STATS_COLUMNS}.isdisjoint(changed):
        build.append(COLUMN_STATS)
    drop = [name for name in affected if values[name] is False and name in present]
    if not supports_partition_stats(config) and PARTITION_STATS in build:
        build[build.index(PARTITION_STATS)] = COLUMN_STATS
    build = [name for name in with_related_indexes(config, build) if name not in drop]
    return build if config.flag(METADATA_ENABLED, default=True) else [], drop


def check_requested_indexes(
    config: TableConfig, schema: TableSchema, changed: Collection[str]
) -> None:
    """Refuse properties that ask for an index we cannot build. Call it before storing them."""
    if _PARTITIONED_RECORD_INDEX in changed and config.flag(_PARTITIONED_RECORD_INDEX):
        raise UnsupportedError(f"a record index for each partition ({_PARTITIONED_RECORD_INDEX})")
    for name in config.names(STATS_COLUMN_LIST) if STATS_COLUMN_LIST in changed else ():
        if name not in META_COLUMNS and type_at(schema.arrow, name) is None:
            hint = did_you_mean(name, schema.arrow.names)
            raise InvalidRequestError(f'no column "{name}", which {STATS_COLUMN_LIST} names{hint}')
    for name in requested_indexes(config, changed)[0]:
        choose_file_group_count(config, name, 0)
        if name == COLUMN_STATS:
            choose_stats_columns(config, IndexDefinitions("", {}, config.version), schema, schema)


def with_related_indexes(config: TableConfig, names: Collection[str]) -> list[str]:
    """Add the indexes that are built together with these: both kinds of statistics."""
    wanted = set(names)
    if wanted & {COLUMN_STATS, PARTITION_STATS}:
        wanted.add(COLUMN_STATS)
        # Dropping the statistics turns both off, which is no choice against partition statistics.
        is_opted_out = (
            _is_enabled(config, PARTITION_STATS) is False
            and _is_enabled(config, COLUMN_STATS) is not False
        )
        by_default = supports_partition_stats(config) and not is_opted_out
        if by_default or PARTITION_STATS in config.metadata_partitions:
            wanted.add(PARTITION_STATS)
    return sorted(wanted)


def supports_partition_stats(config: TableConfig) -> bool:
    return config.version > 6 and bool(config.partition_by)


def index_properties(config: TableConfig, indexes: Iterable[str], *, on: bool) -> dict[str, str]:
    """Return the properties that turn these indexes on or off.

    Without them, Spark's next write would drop an index that we built, or rebuild one we dropped.
    """
    return {
        name: str(on).lower()
        for index in indexes
        for position, name in enumerate(_ENABLING_PROPERTIES.get(index, ()))
        if position == 0 or name in config.properties
    }


def choose_file_group_count(config: TableConfig, index: str, rows: int) -> int:
    """Choose the number of file groups for a new index.

    It cannot change later, so a record index gets room for the table to double.
    """
    if index != RECORD_INDEX:
        name = f"hoodie.metadata.index.{index.replace('_', '.')}.file.group.count"
        return min(9999, max(1, config.number(name, 2 if index == COLUMN_STATS else 1)))

    def bound(end: str, default: int) -> int:
        old = config.number(f"hoodie.metadata.record.index.{end}.filegroup.count", default)
        new = f"hoodie.metadata.global.record.level.index.{end}.filegroup.count"
        return config.number(new, old)

    wanted = max(bound("min", 10), 2 * rows // _KEYS_PER_GROUP)
    return max(1, min(wanted, bound("max", 9999), 9999))


def _is_enabled(config: TableConfig, index: str) -> bool | None:
    """Whether the properties turn an index on. None if they do not mention it."""
    values = [config.flag(name) for name in _ENABLING_PROPERTIES[index] if config.text(name)]
    return any(values) if values else None
