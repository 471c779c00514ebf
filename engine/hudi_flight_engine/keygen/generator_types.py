"""Which of Hudi's built-in key generators a table uses, according to its properties.

`SIMPLE` has one key column and one partition column, `COMPLEX` has several of either, and
`NON_PARTITION` has no partition column. `TIMESTAMP` formats one partition column as a date.
`CUSTOM` tags each partition column as `SIMPLE` or `TIMESTAMP`.
"""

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
    """A built-in generator, named as in the type property. The value starts its class's name."""

    SIMPLE = "Simple"
    COMPLEX = "Complex"
    NON_PARTITION = "Nonpartitioned"
    TIMESTAMP = "TimestampBased"
    CUSTOM = "Custom"


_TYPES_BY_NAME = {
    name: generator
    for generator in GeneratorType
    for name in (
        generator.name,
        f"{generator.name}_AVRO",
        f"{_PACKAGE}.{generator.value}KeyGenerator",
        f"{_PACKAGE}.{generator.value}AvroKeyGenerator",
    )
}


def generator_type(config: TableConfig) -> GeneratorType:
    """Return the table's generator, inferring it as Spark does if the properties name none."""
    declared = config.text(_CLASS) or config.text(_TYPE).upper()
    if declared in _TYPES_BY_NAME:
        return _TYPES_BY_NAME[declared]
    if declared and declared not in _WRAPPERS:
        raise UnsupportedError(
            f"the key generator {declared} is Java code, which cannot run here; write this table "
            "with Spark"
        )
    if any(partition_tags(config)):
        return GeneratorType.CUSTOM
    if len(config.partition_by) == 1 and time_setting(config, "output.dateformat"):
        return GeneratorType.TIMESTAMP
    return _default_type(config.key, config.partition_by)


def generator_properties(
    key: Sequence[str], partition_by: Sequence[str], version: int
) -> dict[str, str]:
    """Return the property by which Spark would name the key generator of such a table."""
    generator = _default_type(key, partition_by)
    if version == 6:
        return {_CLASS: f"{_PACKAGE}.{generator.value}KeyGenerator"}
    return {_TYPE: generator.name}


def partition_tags(config: TableConfig) -> list[str]:
    """Return the custom generator's tag for each partition column, or "" where there is none."""
    fields = config.names("hoodie.table.partition.fields")
    return [field.partition(":")[2].upper() for field in fields]


def time_setting(config: TableConfig, name: str) -> str:
    """Return a setting of the timestamp generator, under its present or its former prefix."""
    return config.text(f"hoodie.keygen.timebased.{name}") or config.text(
        f"hoodie.deltastreamer.keygen.timebased.{name}"
    )


def _default_type(key: Sequence[str], partition_by: Sequence[str]) -> GeneratorType:
    if not partition_by:
        return GeneratorType.NON_PARTITION
    is_simple = len(key) <= 1 and len(partition_by) == 1
    return GeneratorType.SIMPLE if is_simple else GeneratorType.COMPLEX
