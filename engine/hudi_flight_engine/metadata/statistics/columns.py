"""Which columns have statistics.

Spark takes a column that it expects in the index, but does not find for a file, to be null there.
So we write those that it expects now, and those that its next write would add.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache

import pyarrow as pa

from hudi_flight_engine.arrow.arrays import type_at
from hudi_flight_engine.config.table import TableConfig
from hudi_flight_engine.errors import UnsupportedError
from hudi_flight_engine.metadata.definitions import Definitions
from hudi_flight_engine.metadata.keys import COLUMN_STATS, PARTITION_STATS
from hudi_flight_engine.metadata.statistics.forms import Form, form_of
from hudi_flight_engine.schema.columns import Column, dotted
from hudi_flight_engine.schema.meta import COMMIT_TIME, META_FIELDS, PARTITION_PATH, RECORD_KEY
from hudi_flight_engine.schema.table_schema import TableSchema

Columns = dict[str, Form]
"""Dots reach into structs."""

COLUMN_LIST = "hoodie.metadata.index.column.stats.column.list"
MOST_COLUMNS = "hoodie.metadata.index.column.stats.max.columns.to.index"
_ALWAYS = COMMIT_TIME, PARTITION_PATH, RECORD_KEY


def indexed_columns(
    config: TableConfig, definitions: Definitions, before: TableSchema, after: TableSchema
) -> Columns:
    """For a commit that takes the table from one schema to another, or to the same."""
    version = definitions.version_of(COLUMN_STATS)
    if definitions.version_of(PARTITION_STATS) != version:
        raise UnsupportedError("statistics of files and of partitions in different versions")
    if config.merge_on_read and config.merging.fill:
        raise UnsupportedError("statistics of logs whose rows are filled in from older ones")
    names = list(definitions.columns or _usual(config, before, version))
    names += config.names(COLUMN_LIST) if after != before else ()
    if after != before:
        names += _renamed(names, before, after)
        earlier = set(_usual(config, before, version))
        names += [name for name in _usual(config, after, version) if name not in earlier]
    return _forms(after, tuple(names), version)


def changed_columns(columns: Iterable[str], before: TableSchema, after: TableSchema) -> list[str]:
    """Those whose stored statistics, if there are any, no longer hold."""
    before = before.with_ids() if after.on_read else before

    def identity(schema: TableSchema, name: str) -> object:
        column = _column(schema, name)  # a name may pass from one column to another
        return column and (after.on_read and column.id, column.leaf)

    return [name for name in columns if identity(before, name) != identity(after, name)]


def has_column(schema: TableSchema, name: str) -> bool:
    return _column(schema, name) is not None


def _usual(config: TableConfig, schema: TableSchema, version: str) -> Sequence[str]:
    if listed := config.names(COLUMN_LIST):
        return [*_ALWAYS, *listed]
    fields = [field for field in schema.storage_schema if not pa.types.is_nested(field.type)]
    if config.version == 6:  # Hudi 0.15 expects every column
        return [*(field.name for field in (*META_FIELDS, *fields))]
    names = [field.name for field in fields if form_of(field.type, version)]
    return [*_ALWAYS, *names[: config.number(MOST_COLUMNS, 32)]]


def _renamed(names: Sequence[str], before: TableSchema, after: TableSchema) -> list[str]:
    if not after.on_read:
        return []
    ids = {one.id for path, one in before.with_ids().row.walk() if dotted(path) in names}
    return [dotted(path) for path, one in after.row.walk() if one.id in ids]


@lru_cache(maxsize=64)
def _forms(schema: TableSchema, names: tuple[str, ...], version: str) -> Columns:
    stored = pa.schema([*META_FIELDS, *schema.storage_schema])
    columns = {}
    for name in names:
        kind = type_at(stored, name)
        if kind is None or pa.types.is_nested(kind):
            continue
        if (form := form_of(kind, version)) is None:
            raise UnsupportedError(
                f'statistics of version {version} for the {kind} column "{name}"'
            )
        columns[name] = form
    return columns


def _column(schema: TableSchema, name: str) -> Column | None:
    column: Column | None = schema.row
    for part in name.split("."):
        column = column and column.by_name.get(part)
    return column
