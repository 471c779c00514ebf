"""The SQL that registers a table. Athena's DDL is Hive's."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from hudi_flight import Description
from hudi_flight_engine.config.table_config import TableConfig
from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError
from hudi_flight_engine.keygen import partition_ranges
from hudi_flight_engine.keygen.partition_paths import DEFAULT_PARTITION
from hudi_flight_engine.schema.column_types import type_name
from hudi_flight_engine.schema.columns import META_FIELDS, NodeKind, child_types, node_kind
from hudi_flight_server.core.warehouse import is_object_store, local_folder

_SERDE = "org.apache.hadoop.hive.ql.io.parquet.serde.ParquetHiveSerDe"
_OUTPUT_FORMAT = "org.apache.hadoop.hive.ql.io.parquet.MapredParquetOutputFormat"
_INPUT_FORMATS = {
    "cow": "org.apache.hudi.hadoop.HoodieParquetInputFormat",
    "mor": "org.apache.hudi.hadoop.realtime.HoodieParquetRealtimeInputFormat",
}
_PARTITIONS_PER_STATEMENT = 100
_NAME = re.compile(r"(\w+\.)?\w+", re.ASCII)
_ESCAPED_IN_URIS = re.compile(r'[\s%#?"<>\\^`{|}\[\]]')
_ACTIVE = re.compile(r"['\\;$\x00-\x1f\x7f]")
"""What ends a string, splits a script or starts a variable."""


class DdlScript(NamedTuple):
    statements: list[str]
    warnings: list[str]


def location_in(warehouse: str, table: str, dialect: str) -> str:
    """With the scheme that the engine knows. A bare path would mean HDFS."""
    root = warehouse if is_object_store(warehouse) else f"file://{local_folder(warehouse)}"
    scheme, _, rest = root.partition("://")
    if scheme in ("s3", "s3a"):
        scheme = "s3" if dialect == "athena" else "s3a"
    elif scheme in ("az", "abfs", "abfss"):
        if "@" not in rest.partition("/")[0]:
            raise InvalidRequestError(
                "Hadoop needs the storage account; give --location "
                "abfss://CONTAINER@ACCOUNT.dfs.core.windows.net/FOLDER"
            )
        scheme = "abfss"
    return f"{scheme}://{rest.rstrip('/')}/{table.replace('.', '/')}"


def build_script(
    dialect: str, name: str, location: str, table: Description, partitions: Sequence[str]
) -> DdlScript:
    if not _NAME.fullmatch(name):
        raise InvalidRequestError(
            f"a metastore cannot hold the name {name!r}; give --name as TABLE or DATABASE.TABLE, "
            "with ASCII letters, digits and _"
        )
    name, location = ".".join(map(_identifier, name.split("."))), location.rstrip("/")
    if dialect == "spark":  # which takes the columns and partitions from the table itself
        if found := _ESCAPED_IN_URIS.search(location):
            raise UnsupportedError(f"Hudi's Spark catalog cannot find a folder with {found[0]!r}")
        create = f"CREATE TABLE IF NOT EXISTS {name} USING hudi\nLOCATION {_string(location)}"
        return DdlScript([create], [])
    config = TableConfig(table.properties)
    _check_readable(dialect, config, location)
    clauses = {path: _partition(table, config, location, path) for path in partitions}
    # Hive refuses the partition of nulls, which must not take others with it.
    of_nulls = [clauses.pop(path) for path in partitions if DEFAULT_PARTITION in path]
    plain, size = list(clauses.values()), _PARTITIONS_PER_STATEMENT
    groups = [plain[at : at + size] for at in range(0, len(plain), size)] + [of_nulls]
    adding = [f"ALTER TABLE {name} ADD IF NOT EXISTS\n" + "\n".join(one) for one in groups if one]
    warnings = []
    if of_nulls and dialect == "hive":
        warnings.append("Hive refuses the last statement, for nulls; add those with Hudi's sync")
    if config.flag("hoodie.schema.on.read.enable"):
        warnings.append("the engine finds columns by name, so it may misread any that were altered")
    return DdlScript([_external_table(name, location, table), *adding], warnings)


def _check_readable(dialect: str, config: TableConfig, location: str) -> None:
    if config.text("hoodie.table.base.file.format", "PARQUET").upper() != "PARQUET":
        raise UnsupportedError(f"{dialect} statements for a table whose files are not Parquet")
    if nested := [name for name in config.partition_by if "." in name]:
        raise UnsupportedError(f'{dialect} cannot partition by the struct field "{nested[0]}"')
    if dialect == "athena" and config.version != 6:
        raise UnsupportedError(
            f"Athena has Hudi 0.14 and 0.15, which cannot read table version {config.version}; "
            "create the table with version 6"
        )
    if dialect == "athena" and not location.startswith("s3://"):
        raise InvalidRequestError("Athena needs an s3:// location")


def _external_table(name: str, location: str, table: Description) -> str:
    def listed(fields: Sequence["pa.Field[pa.DataType]"]) -> str:
        lines = [f"  {_identifier(one.name)} {_type(one.type)}" for one in fields]
        return "(\n" + ",\n".join(lines) + "\n)"

    columns = [one for one in table.schema if one.name not in table.partition_by]
    partition_by = [table.schema.field(name) for name in table.partition_by]
    return "\n".join(
        [
            f"CREATE EXTERNAL TABLE IF NOT EXISTS {name} {listed([*META_FIELDS, *columns])}",
            *([f"PARTITIONED BY {listed(partition_by)}"] if partition_by else []),
            f"ROW FORMAT SERDE '{_SERDE}'",
            f"STORED AS INPUTFORMAT '{_INPUT_FORMATS[table.type]}'",
            f"OUTPUTFORMAT '{_OUTPUT_FORMAT}'",
            f"LOCATION {_string(location)}",
        ]
    )


def _partition(table: Description, config: TableConfig, location: str, path: str) -> str:
    """Hive takes these columns' values from here and not from the files, so they must be exact."""
    ranges = partition_ranges(config, table.schema, path)
    values = []
    for name in table.partition_by:
        if (known := ranges.get((name,))) is None:
            raise UnsupportedError(f'the folder {path!r} does not give the value of "{name}"')
        value = None if known.has_null else known.low
        text = DEFAULT_PARTITION if value is None else value.cast(pa.string()).as_py()
        values.append(f"{_identifier(name)} = {_partition_value(text)}")
    return f"  PARTITION ({', '.join(values)}) LOCATION {_string(f'{location}/{path}')}"


def _partition_value(text: str) -> str:
    """Hive resolves no escape in these."""
    quote = '"' if "'" in text else "'"
    if quote in text or "${" in text or _ACTIVE.search(re.sub("['$]", "", text)):
        raise UnsupportedError(f"Hive's SQL cannot spell the partition value {text!r}")
    return f"{quote}{text}{quote}"


def _type(data_type: pa.DataType) -> str:
    children = [(name, _type(child)) for name, child in child_types(data_type)]
    match node_kind(data_type):
        case NodeKind.STRUCT:
            return f"struct<{','.join(f'{_identifier(name)}:{text}' for name, text in children)}>"
        case NodeKind.LIST:
            return f"array<{children[0][1]}>"
        case NodeKind.MAP:
            return f"map<{children[0][1]},{children[1][1]}>"
    if pa.types.is_timestamp(data_type):
        return "timestamp"
    if pa.types.is_time(data_type) or pa.types.is_null(data_type):
        raise UnsupportedError(f"Hive has no type for {type_name(data_type)} columns")
    return type_name(data_type)


def _identifier(name: str) -> str:
    if _ACTIVE.search(name) or "`" in name:
        raise UnsupportedError(f"a metastore cannot hold the name {name!r}")
    return f"`{name}`"


def _string(text: str) -> str:
    """Octal escapes, which leave nothing for a shell of any dialect to act on."""
    return "'" + _ACTIVE.sub(lambda found: f"\\{ord(found[0]):03o}", text) + "'"
