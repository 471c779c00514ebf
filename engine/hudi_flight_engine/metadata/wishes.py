"""The indexes that a table's properties ask for. Spark's writer heeds the same properties."""

from collections.abc import Collection, Iterable

from hudi_flight_engine.arrow.arrays import type_at
from hudi_flight_engine.config.table import TableConfig
from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError, did_you_mean
from hudi_flight_engine.metadata.definitions import Definitions
from hudi_flight_engine.metadata.keys import COLUMN_STATS, PARTITION_STATS, RECORD_INDEX
from hudi_flight_engine.metadata.statistics.columns import (
    COLUMN_LIST,
    MOST_COLUMNS,
    indexed_columns,
)
from hudi_flight_engine.schema.meta import META_COLUMNS
from hudi_flight_engine.schema.table_schema import TableSchema

ENABLE = "hoodie.metadata.enable"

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


def wishes(config: TableConfig, changed: Collection[str]) -> tuple[list[str], list[str]]:
    """The indexes to build and to drop, now that these properties have been given."""
    listed = config.metadata_partitions
    stated = [name for name in _SWITCHES if not {ENABLE, *_SWITCHES[name]}.isdisjoint(changed)]
    values = {name: _switch(config, name) for name in stated}
    build = [name for name in stated if values[name] and name not in listed]
    if COLUMN_STATS in listed and not {COLUMN_LIST, MOST_COLUMNS}.isdisjoint(changed):
        build.append(COLUMN_STATS)
    drop = [name for name in stated if values[name] is False and name in listed]
    if not has_room_for_partition_stats(config) and PARTITION_STATS in build:
        build[build.index(PARTITION_STATS)] = COLUMN_STATS
    build = [name for name in with_companions(config, build) if name not in drop]
    return build if config.flag(ENABLE, default=True) else [], drop


def check_wanted(config: TableConfig, schema: TableSchema, changed: Collection[str]) -> None:
    """Before the properties are stored."""
    if _PARTITIONED_RECORDS in changed and config.flag(_PARTITIONED_RECORDS):
        raise UnsupportedError(f"a record index for each partition ({_PARTITIONED_RECORDS})")
    for name in config.names(COLUMN_LIST) if COLUMN_LIST in changed else ():
        if name not in META_COLUMNS and type_at(schema.arrow, name) is None:
            hint = did_you_mean(name, schema.arrow.names)
            raise InvalidRequestError(f'no column "{name}", which {COLUMN_LIST} names{hint}')
    for name in wishes(config, changed)[0]:
        num_groups(config, name, 0)
        if name == COLUMN_STATS:
            indexed_columns(config, Definitions("", {}, config.version), schema, schema)


def with_companions(config: TableConfig, names: Collection[str]) -> list[str]:
    """Statistics of partitions follow from those of files, so the two are built together."""
    wanted = set(names)
    if wanted & {COLUMN_STATS, PARTITION_STATS}:
        wanted.add(COLUMN_STATS)
        # Dropping the statistics switches both off, which is no word against either.
        is_declined = [_switch(config, name) is False for name in (COLUMN_STATS, PARTITION_STATS)]
        is_usual = has_room_for_partition_stats(config) and is_declined != [False, True]
        if is_usual or PARTITION_STATS in config.metadata_partitions:
            wanted.add(PARTITION_STATS)
    return sorted(wanted)


def has_room_for_partition_stats(config: TableConfig) -> bool:
    return config.version > 6 and bool(config.partition_by)


def switches(config: TableConfig, names: Iterable[str], *, on: bool) -> dict[str, str]:
    """Without them, Spark's next write would drop an index, or build one again."""
    return {
        switch: str(on).lower()
        for name in names
        for number, switch in enumerate(_SWITCHES.get(name, ()))
        if number == 0 or switch in config.properties
    }


def num_groups(config: TableConfig, index: str, rows: int) -> int:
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
