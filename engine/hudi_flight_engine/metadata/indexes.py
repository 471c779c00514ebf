"""Which indexes a table asks for, and which of them a commit maintains."""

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


@dataclass(frozen=True)
class MaintainedIndexes:
    names: Sequence[str] = ()
    columns: StatsColumns = field(default_factory=dict)
    """Empty without statistics."""
    definitions: IndexDefinitions | None = None
    obstacle: str = ""
    """Why the statistics that the table has are not among them."""

    @classmethod
    def of(
        cls, storage: Storage, config: TableConfig, before: TableSchema, after: TableSchema
    ) -> "MaintainedIndexes":
        """For a commit that takes the table from one schema to another, or to the same."""
        listed = supported_indexes(config)
        if not listed:
            return cls()
        definitions = IndexDefinitions.load(storage, config)
        names = [RECORD_INDEX] if RECORD_INDEX in listed else []
        if definitions.records_are_partitioned or definitions.version_of(RECORD_INDEX) != "V1":
            names = []
        # Spark works out those of a partition from those of its files.
        if COLUMN_STATS not in listed:
            return cls(names, {}, definitions)
        try:
            columns = choose_stats_columns(config, definitions, before, after)
        except UnsupportedError as error:
            return cls(names, {}, definitions, str(error))
        return cls(
            [*(name for name in listed if name != RECORD_INDEX), *names], columns, definitions
        )


def choose_payload_schema(view: MetadataView, columns: StatsColumns) -> str:
    """The table's own, unless that is from before an upgrade and lacks a field that we need."""
    is_typed = any(form.ordinal for form in columns.values())
    needed = "valueType" if is_typed else "isTightBound" if view.config.version > 6 else ""
    if needed in view.schema:
        return view.schema
    return new_payload_schema(9 if is_typed else view.config.version)


METADATA_ENABLED = "hoodie.metadata.enable"

_SWITCHES = {
    COLUMN_STATS: ["hoodie.metadata.index.column.stats.enable"],
    PARTITION_STATS: ["hoodie.metadata.index.partition.stats.enable"],
    RECORD_INDEX: [
        "hoodie.metadata.record.index.enable",
        "hoodie.metadata.global.record.level.index.enable",
    ],
}
_PARTITIONED_RECORDS = "hoodie.metadata.record.level.index.enable"
_KEYS_PER_GROUP = 10_000_000


def requested_indexes(config: TableConfig, changed: Collection[str]) -> tuple[list[str], list[str]]:
    """The indexes to build and to drop, now that these properties have been given."""
    listed = config.metadata_partitions
    stated = [
        name for name in _SWITCHES if not {METADATA_ENABLED, *_SWITCHES[name]}.isdisjoint(changed)
    ]
    values = {name: _switch(config, name) for name in stated}
    build = [name for name in stated if values[name] and name not in listed]
    if COLUMN_STATS in listed and not {STATS_COLUMN_LIST, MAX_STATS_COLUMNS}.isdisjoint(changed):
        build.append(COLUMN_STATS)
    drop = [name for name in stated if values[name] is False and name in listed]
    if not supports_partition_stats(config) and PARTITION_STATS in build:
        build[build.index(PARTITION_STATS)] = COLUMN_STATS
    build = [name for name in with_related_indexes(config, build) if name not in drop]
    return build if config.flag(METADATA_ENABLED, default=True) else [], drop


def check_requested_indexes(
    config: TableConfig, schema: TableSchema, changed: Collection[str]
) -> None:
    """Before the properties are stored."""
    if _PARTITIONED_RECORDS in changed and config.flag(_PARTITIONED_RECORDS):
        raise UnsupportedError(f"a record index for each partition ({_PARTITIONED_RECORDS})")
    for name in config.names(STATS_COLUMN_LIST) if STATS_COLUMN_LIST in changed else ():
        if name not in META_COLUMNS and type_at(schema.arrow, name) is None:
            hint = did_you_mean(name, schema.arrow.names)
            raise InvalidRequestError(f'no column "{name}", which {STATS_COLUMN_LIST} names{hint}')
    for name in requested_indexes(config, changed)[0]:
        choose_file_group_count(config, name, 0)
        if name == COLUMN_STATS:
            choose_stats_columns(config, IndexDefinitions("", {}, config.version), schema, schema)


def with_related_indexes(config: TableConfig, names: Collection[str]) -> list[str]:
    """Statistics of partitions follow from those of files, so the two are built together."""
    wanted = set(names)
    if wanted & {COLUMN_STATS, PARTITION_STATS}:
        wanted.add(COLUMN_STATS)
        # Dropping the statistics switches both off, which is no word against either.
        is_declined = [_switch(config, name) is False for name in (COLUMN_STATS, PARTITION_STATS)]
        is_usual = supports_partition_stats(config) and is_declined != [False, True]
        if is_usual or PARTITION_STATS in config.metadata_partitions:
            wanted.add(PARTITION_STATS)
    return sorted(wanted)


def supports_partition_stats(config: TableConfig) -> bool:
    return config.version > 6 and bool(config.partition_by)


def index_properties(config: TableConfig, names: Iterable[str], *, on: bool) -> dict[str, str]:
    """Without them, Spark's next write would drop an index, or build one again."""
    return {
        switch: str(on).lower()
        for name in names
        for number, switch in enumerate(_SWITCHES.get(name, ()))
        if number == 0 or switch in config.properties
    }


def choose_file_group_count(config: TableConfig, index: str, rows: int) -> int:
    """For a new index. It cannot change later, so there is room for the table to double."""
    if index != RECORD_INDEX:
        name = f"hoodie.metadata.index.{index.replace('_', '.')}.file.group.count"
        return min(9999, max(1, config.number(name, 2 if index == COLUMN_STATS else 1)))

    def bound(end: str, default: int) -> int:
        old = config.number(f"hoodie.metadata.record.index.{end}.filegroup.count", default)
        new = f"hoodie.metadata.global.record.level.index.{end}.filegroup.count"
        return config.number(new, old)

    wanted = max(bound("min", 10), 2 * rows // _KEYS_PER_GROUP)
    return max(1, min(wanted, bound("max", 9999), 9999))


def _switch(config: TableConfig, index: str) -> bool | None:
    values = [config.flag(name) for name in _SWITCHES[index] if config.text(name)]
    return any(values) if values else None
