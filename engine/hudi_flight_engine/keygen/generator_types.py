"""Which of Hudi's key generators a table uses."""

from collections.abc import Sequence
from enum import Enum

from hudi_flight_engine.config.table_config import TableConfig
from hudi_flight_engine.errors import UnsupportedError

_TYPE = "hoodie.table.keygenerator.type"
_CLASS = "hoodie.table.keygenerator.class"
_PACKAGE = "org.apache.hudi.keygen"

# These wrap another generator and do not say which.
_WRAPPERS = ("SPARK_SQL", "org.apache.spark.sql.hudi.command.SqlKeyGenerator")


class GeneratorType(Enum):
    """Named as in the type property; the value starts the name of the Java class."""

    SIMPLE = "Simple"
    COMPLEX = "Complex"
    NON_PARTITION = "Nonpartitioned"
    TIMESTAMP = "TimestampBased"
    CUSTOM = "Custom"


_KINDS = {
    name: kind
    for kind in GeneratorType
    for name in (
        kind.name,
        f"{kind.name}_AVRO",
        f"{_PACKAGE}.{kind.value}KeyGenerator",
        f"{_PACKAGE}.{kind.value}AvroKeyGenerator",
    )
}


def generator_type(config: TableConfig) -> GeneratorType:
    declared = config.text(_CLASS) or config.text(_TYPE).upper()
    if declared in _KINDS:
        return _KINDS[declared]
    if declared and declared not in _WRAPPERS:
        raise UnsupportedError(f"the key generator {declared}, which is Java code")
    if any(partition_tags(config)):
        return GeneratorType.CUSTOM
    if len(config.partition_by) == 1 and time_setting(config, "output.dateformat"):
        return GeneratorType.TIMESTAMP
    return _default_kind(config.key, config.partition_by)


def generator_properties(
    key: Sequence[str], partition_by: Sequence[str], version: int
) -> dict[str, str]:
    """The property by which Spark would name the key generator of such a table."""
    kind = _default_kind(key, partition_by)
    if version == 6:
        return {_CLASS: f"{_PACKAGE}.{kind.value}KeyGenerator"}
    return {_TYPE: kind.name}


def partition_tags(config: TableConfig) -> list[str]:
    """The custom generator's `SIMPLE` or `TIMESTAMP` for each partition column, if recorded."""
    fields = config.names("hoodie.table.partition.fields")
    return [field.partition(":")[2].upper() for field in fields]


def time_setting(config: TableConfig, name: str) -> str:
    """A setting of the timestamp generator, under its present or its former prefix."""
    return config.text(f"hoodie.keygen.timebased.{name}") or config.text(
        f"hoodie.deltastreamer.keygen.timebased.{name}"
    )


def _default_kind(key: Sequence[str], partition_by: Sequence[str]) -> GeneratorType:
    if not partition_by:
        return GeneratorType.NON_PARTITION
    return (
        GeneratorType.SIMPLE if len(key) <= 1 and len(partition_by) == 1 else GeneratorType.COMPLEX
    )
