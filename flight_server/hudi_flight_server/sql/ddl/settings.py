"""A new table's settings, from the clauses and properties of its CREATE TABLE."""

from typing import Any

from hudi_flight.protocol.requests import (
    TableSettings,
)
from hudi_flight_engine.errors import (
    InvalidRequestError,
    did_you_mean,
)
from hudi_flight_engine.spi import TableConfig
from hudi_flight_server.sql.dml.target import NameMatcher
from hudi_flight_server.sql.grammar import CreateClauses

_SETTINGS = {
    "key": "key",
    "primarykey": "key",
    "primary_key": "key",
    "partition_by": "partition_by",
    "partitioned_by": "partition_by",
    "ordering": "ordering",
    "precombinefield": "ordering",
    "orderingfields": "ordering",
    "type": "type",
    "global_keys": "global_keys",
    "table_version": "table_version",
}
"""The settings of a table, by the property names that SQL dialects have for them."""
_INDEX_TYPE = "hoodie.index.type"
_SETTING_WORDS = {"true": True, "false": False, "merge_on_read": "mor", "copy_on_write": "cow"}


def parse_settings(definition: CreateClauses, columns: list[str]) -> TableSettings:
    """Sort the properties of a CREATE TABLE into our settings and Hudi's, and check them."""
    properties: dict[str, str] = {}
    fields: dict[str, Any] = {}
    for name, text in definition.settings:
        if name.startswith("hoodie."):
            properties[name] = text
        elif setting := _SETTINGS.get(name.lower()):
            value = _parse_setting(setting, text, columns)
            if fields.setdefault(setting, value) != value:
                raise InvalidRequestError(f'the table\'s "{setting}" is given twice')
        else:
            advice = did_you_mean(name.lower(), _SETTINGS) or '; Hudi\'s begin with "hoodie."'
            raise InvalidRequestError(f'unknown property "{name}"{advice}')
    if definition.has_primary_key and _needs_global_keys(fields, properties):
        fields.setdefault("global_keys", True)
    return TableSettings.from_fields({**fields, "properties": properties, "if_not_exists": False})


def _needs_global_keys(fields: dict[str, Any], properties: dict[str, str]) -> bool:
    """Whether a key needs looking up in every partition to be unique in the whole table."""
    if set(fields.get("partition_by", ())) <= set(fields["key"]):
        return False
    has_local_index = _INDEX_TYPE in properties and not TableConfig(properties).global_keys
    if has_local_index or fields.get("global_keys") is False:
        setting = (
            f"{_INDEX_TYPE}={properties[_INDEX_TYPE]}" if has_local_index else "global_keys=false"
        )
        raise InvalidRequestError(
            f"a PRIMARY KEY is unique in the whole table, but {setting} keeps keys unique only in "
            "a partition; add the partition columns to the key, or give the key as the property "
            "primaryKey"
        )
    return True


def _parse_setting(setting: str, text: str, columns: list[str]) -> object:
    if setting in ("key", "partition_by", "ordering"):
        names = filter(None, (name.strip() for name in text.split(",")))
        known = NameMatcher(columns)
        return [known.find(name) or name for name in names]
    is_number = text.isdecimal() and len(text) < 20  # Python refuses to parse very long ones
    return int(text) if is_number else _SETTING_WORDS.get(text.lower(), text.lower())
