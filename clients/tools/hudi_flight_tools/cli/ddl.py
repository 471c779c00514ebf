"""Builds the SQL that registers a table in Spark, Hive or Athena, for the `ddl` command.

Athena's DDL is Hive's.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from hudi_flight import Description
from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError
from hudi_flight_engine.spi import (
    DEFAULT_PARTITION,
    META_FIELDS,
    NodeKind,
    TableConfig,
    child_types,
    node_kind,
    partition_ranges,
    type_name,
)
from hudi_flight_server.core.warehouse import is_object_store, local_folder

_SERDE = "org.apache.hadoop.hive.ql.io.parquet.serde.ParquetHiveSerDe"
_OUTPUT_FORMAT = "org.apache.hadoop.hive.ql.io.parquet.MapredParquetOutputFormat"
_INPUT_FORMATS = {
    "cow": "org.apache.hudi.hadoop.HoodieParquetInputFormat",
    "mor": "org.apache.hudi.hadoop.realtime.HoodieParquetRealtimeInputFormat",
}
_PARTITIONS_PER_STATEMENT = 100
_METASTORE_NAME = re.compile(r"(\w+\.)?\w+", re.ASCII)
_ESCAPED_IN_URIS = re.compile(r'[\s%#?"<>\\^`{|}\[\]]')
_SPECIAL_CHARACTERS = re.compile(r"['\\;$\x00-\x1f\x7f]")
"""The characters that end a string, split a script or start a variable."""


class DdlScript(NamedTuple):
    """The statements to run, and warnings for the user about them."""

    statements: list[str]
    warnings: list[str]


def find_table_location(warehouse: str, table: str, dialect: str) -> str:
    """Return a table's URI, with a scheme that the engine knows. A bare path would mean HDFS."""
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
    """Return the statements that create the table in the metastore and add its partitions."""
    if not _METASTORE_NAME.fullmatch(name):
        raise InvalidRequestError(
            f"a metastore cannot hold the name {name!r}; give --name as TABLE or DATABASE.TABLE, "
            "with ASCII letters, digits and _"
        )
    name, location = ".".join(map(_quote_identifier, name.split("."))), location.rstrip("/")
    if dialect == "spark":  # which takes the columns and partitions from the table itself
        if found := _ESCAPED_IN_URIS.search(location):
            raise UnsupportedError(
                f"Hudi's Spark catalog cannot find a folder with {found[0]!r}; move the table to a "
                "folder without it"
            )
        create = f"CREATE TABLE IF NOT EXISTS {name} USING hudi\nLOCATION {_quote_string(location)}"
        return DdlScript([create], [])
    config = TableConfig(table.properties)
    _check_readable(dialect, config, location)
    clauses = {path: _partition_clause(table, config, location, path) for path in partitions}
    # Hive refuses the partition of nulls, so it gets a statement of its own, the last.
    null_partitions = [clauses.pop(path) for path in partitions if DEFAULT_PARTITION in path]
    plain, size = list(clauses.values()), _PARTITIONS_PER_STATEMENT
    groups = [plain[at : at + size] for at in range(0, len(plain), size)] + [null_partitions]
    add_statements = [
        f"ALTER TABLE {name} ADD IF NOT EXISTS\n" + "\n".join(one) for one in groups if one
    ]
    warnings = []
    if null_partitions and dialect == "hive":
        warnings.append("Hive refuses the last statement, for nulls; add those with Hudi's sync")
    if config.flag("hoodie.schema.on.read.enable"):
        warnings.append("the engine finds columns by name, so it may misread any that were altered")
    return DdlScript([_create_external_table(name, location, table), *add_statements], warnings)


def _check_readable(dialect: str, config: TableConfig, location: str) -> None:
    """Refuse a table that Hive or Athena would fail to read, or would misread."""
    if config.text("hoodie.table.base.file.format", "PARQUET").upper() != "PARQUET":
        raise UnsupportedError(
            f"{dialect} cannot read a table whose files are not Parquet; use the dialect spark"
        )
    if nested := [name for name in config.partition_by if "." in name]:
        raise UnsupportedError(
            f'{dialect} cannot partition by the struct field "{nested[0]}"; use the dialect spark'
        )
    if dialect == "athena" and config.version != 6:
        raise UnsupportedError(
            f"Athena has Hudi 0.14 and 0.15, which cannot read table version {config.version}; "
            "create the table with version 6"
        )
    if dialect == "athena" and not location.startswith("s3://"):
        raise InvalidRequestError("Athena needs an s3:// location")


def _create_external_table(name: str, location: str, table: Description) -> str:
    def column_list(fields: Sequence["pa.Field[pa.DataType]"]) -> str:
        lines = [f"  {_quote_identifier(one.name)} {_hive_type(one.type)}" for one in fields]
        return "(\n" + ",\n".join(lines) + "\n)"

    columns = [one for one in table.schema if one.name not in table.partition_by]
    partition_by = [table.schema.field(name) for name in table.partition_by]
    return "\n".join(
        [
            f"CREATE EXTERNAL TABLE IF NOT EXISTS {name} {column_list([*META_FIELDS, *columns])}",
            *([f"PARTITIONED BY {column_list(partition_by)}"] if partition_by else []),
            f"ROW FORMAT SERDE '{_SERDE}'",
            f"STORED AS INPUTFORMAT '{_INPUT_FORMATS[table.type]}'",
            f"OUTPUTFORMAT '{_OUTPUT_FORMAT}'",
            f"LOCATION {_quote_string(location)}",
        ]
    )


def _partition_clause(table: Description, config: TableConfig, location: str, path: str) -> str:
    """Return a PARTITION clause. Hive takes column values from it, so they must be exact."""
    ranges = partition_ranges(config, table.schema, path)
    values = []
    for name in table.partition_by:
        if (known := ranges.get((name,))) is None:
            raise UnsupportedError(
                f'the folder {path!r} does not give the value of "{name}"; use the dialect spark'
            )
        value = None if known.has_null else known.low
        text = DEFAULT_PARTITION if value is None else value.cast(pa.string()).as_py()
        values.append(f"{_quote_identifier(name)} = {_quote_partition_value(text)}")
    folder = _quote_string(f"{location}/{path}")
    return f"  PARTITION ({', '.join(values)}) LOCATION {folder}"


def _quote_partition_value(text: str) -> str:
    """Quote a value without escapes, which Hive does not resolve in a PARTITION clause."""
    quote = '"' if "'" in text else "'"
    if quote in text or "${" in text or _SPECIAL_CHARACTERS.search(re.sub("['$]", "", text)):
        raise UnsupportedError(
            f"Hive's SQL cannot spell the partition value {text!r}; use the dialect spark, or "
            "change the value"
        )
    return f"{quote}{text}{quote}"


def _hive_type(data_type: pa.DataType) -> str:
    children = [(name, _hive_type(child)) for name, child in child_types(data_type)]
    match node_kind(data_type):
        case NodeKind.STRUCT:
            fields = (f"{_quote_identifier(name)}:{text}" for name, text in children)
            return f"struct<{','.join(fields)}>"
        case NodeKind.LIST:
            return f"array<{children[0][1]}>"
        case NodeKind.MAP:
            return f"map<{children[0][1]},{children[1][1]}>"
    if pa.types.is_timestamp(data_type):
        return "timestamp"
    if pa.types.is_time(data_type) or pa.types.is_null(data_type):
        raise UnsupportedError(
            f"Hive has no type for {type_name(data_type)} columns; use the dialect spark, or drop "
            "them"
        )
    return type_name(data_type)


def _quote_identifier(name: str) -> str:
    if _SPECIAL_CHARACTERS.search(name) or "`" in name:
        raise UnsupportedError(f"a metastore cannot hold the name {name!r}; rename it")
    return f"`{name}`"


def _quote_string(text: str) -> str:
    """Quote text with octal escapes, which no dialect's shell acts on."""
    return "'" + _SPECIAL_CHARACTERS.sub(lambda found: f"\\{ord(found[0]):03o}", text) + "'"
