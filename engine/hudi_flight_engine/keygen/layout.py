"""Which columns can be a table's key or partition it."""

from collections.abc import Sequence

import pyarrow as pa

from hudi_flight_engine.arrow.arrays import type_at
from hudi_flight_engine.config.table import TableConfig
from hudi_flight_engine.errors import InvalidRequestError, did_you_mean
from hudi_flight_engine.keygen.kinds import Kind, kind_of, time_setting
from hudi_flight_engine.keygen.paths import level_tags, path_forms
from hudi_flight_engine.keygen.text import is_printable, prints_one_way


def check_layout(config: TableConfig, schema: pa.Schema) -> None:
    """Refuse a new table whose keys or paths Spark might spell differently."""
    for name, kind in column_types(schema, config.key, "key", InvalidRequestError).items():
        if not (prints_one_way(kind) or pa.types.is_timestamp(kind)):
            raise InvalidRequestError(f'the {kind} column "{name}" cannot be part of the key')
    kinds = column_types(schema, config.partition_by, "partition", InvalidRequestError)
    for (name, kind), tag in zip(kinds.items(), level_tags(config), strict=True):
        if tag != "TIMESTAMP" and not prints_one_way(kind):
            raise InvalidRequestError(
                f'the {kind} column "{name}" cannot be a partition column; '
                "use a string, integer, boolean, date or decimal"
            )
        if tag == "TIMESTAMP" and not time_setting(config, "output.dateformat"):
            raise InvalidRequestError(
                f'partitioning by the time in "{name}" needs '
                "hoodie.keygen.timebased.output.dateformat"
            )
    _check_generator(config, schema)


def _check_generator(config: TableConfig, schema: pa.Schema) -> None:
    kind = kind_of(config)
    if kind is Kind.NON_PARTITION and config.partition_by:
        raise InvalidRequestError("the NON_PARTITION key generator takes no partition columns")
    if kind in (Kind.SIMPLE, Kind.TIMESTAMP) and (
        len(config.key) > 1 or len(config.partition_by) != 1
    ):
        raise InvalidRequestError(
            f"the {kind.name} key generator takes one key column and one partition column"
        )
    if len(path_forms(config, schema)) != 1:
        raise InvalidRequestError(
            "the key generator's settings do not say how to read the partition columns; see "
            "hoodie.keygen.timebased.timestamp.type and hoodie.keygen.timebased.input.dateformat"
        )


def column_types(
    schema: pa.Schema, names: Sequence[str], role: str, error: type[Exception]
) -> dict[str, pa.DataType]:
    kinds: dict[str, pa.DataType] = {}
    for name in names:
        kind = type_at(schema, name)
        if kind is None:
            hint = did_you_mean(name, schema.names)
            raise error(f'the {role} column "{name}" is not in the schema{hint}')
        if not is_printable(kind):
            raise error(f'the {role} column "{name}" is a {kind}, which Hudi gives no fixed text')
        if name in kinds:
            raise error(f'the {role} column "{name}" is named twice')
        kinds[name] = kind
    return kinds
