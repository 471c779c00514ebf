"""The properties of a new table, and which properties a user may set or change.

Some follow from the table's definition and can never be given. Some can be given only when the
table is created, since stored rows depend on them. The rest are what Hudi calls a job's settings,
and may change at any time.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hudi_flight_engine.config.table_config import (
    ATTRIBUTES_COPY,
    COMMIT_TIME_STRATEGY,
    CREATED_HERE,
    EVENT_TIME_STRATEGY,
    PAYLOAD_STRATEGY,
    VERSIONS,
    TableConfig,
    bloom_settings,
    check_service_properties,
    parse_merge_rules,
)
from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError

_TYPES = {"mor": "MERGE_ON_READ", "cow": "COPY_ON_WRITE"}
_MODE = "hoodie.record.merge.mode"
_PAYLOAD = "hoodie.compaction.payload.class"
_STRATEGY = "hoodie.record.merge.strategy.id"
_MODES = {
    "EVENT_TIME_ORDERING": ("DefaultHoodieRecordPayload", EVENT_TIME_STRATEGY),
    "COMMIT_TIME_ORDERING": ("OverwriteWithLatestAvroPayload", COMMIT_TIME_STRATEGY),
}
_PAYLOAD_PACKAGE = "org.apache.hudi.common.model."

_SPARK_LOCKING = {
    "hoodie.write.concurrency.mode": "optimistic_concurrency_control",
    "hoodie.write.lock.provider": (
        "org.apache.hudi.client.transaction.lock.FileSystemBasedLockProvider"
    ),
}
_STATISTICS = (
    "hoodie.metadata.index.column.stats.enable",
    "hoodie.metadata.index.partition.stats.enable",
)

# These are prefixes of property names.
_PAYLOAD_SETTINGS = "hoodie.payload."
_DERIVED = (
    "hoodie.table.",
    "hoodie.timeline.",
    "hoodie.archivelog.",
    "hoodie.bootstrap.",
    CREATED_HERE,
)
_SET_ONCE = (
    "hoodie.table.cdc.",
    "hoodie.table.keygenerator.",
    "hoodie.table.partial.update.mode",
    "hoodie.table.timeline.timezone",
    "hoodie.table.base.file.format",
    "hoodie.database.name",
    "hoodie.record.merge.",
    _PAYLOAD_SETTINGS,
    "hoodie.compaction.payload.class",
    "hoodie.compaction.record.merger.strategy",
    "hoodie.populate.meta.fields",
    "hoodie.datasource.write.hive_style_partitioning",
    "hoodie.datasource.write.partitionpath.urlencode",
    "hoodie.datasource.write.drop.partition.columns",
)


@dataclass(frozen=True)
class TableDefinition:
    """What is fixed when a table is created: its type, version, key, partitioning and ordering."""

    name: str
    type: str
    version: int
    key: Sequence[str]
    partition_by: Sequence[str]
    ordering: Sequence[str]
    global_keys: bool

    def __post_init__(self) -> None:
        if self.type not in _TYPES:
            raise InvalidRequestError(f'the type is "mor" or "cow", not "{self.type}"')
        if self.version not in VERSIONS:
            raise UnsupportedError(f"table version {self.version} is not supported; use 6, 8 or 9")
        if len(self.ordering) > 1 and self.version < 9:
            raise InvalidRequestError("several ordering columns need table version 9")
        if self.global_keys and not self.key:
            raise InvalidRequestError("global_keys needs a key")


def new_config(
    definition: TableDefinition, defaults: Mapping[str, str], given: Mapping[str, str]
) -> TableConfig:
    """Return the checked properties of a new table. The user's `given` ones override `defaults`."""
    for name in given:
        _check_name(name)
        if name.startswith(_DERIVED) and not name.startswith(_SET_ONCE):
            raise InvalidRequestError(
                f"the property {name} follows from the table's other settings"
            )
    ordering = (
        "hoodie.table.ordering.fields"
        if definition.version > 8
        else "hoodie.table.precombine.field"
    )
    properties = {
        "hoodie.table.name": definition.name,
        "hoodie.table.type": _TYPES[definition.type],
        "hoodie.table.recordkey.fields": ",".join(definition.key),
        "hoodie.table.partition.fields": ",".join(definition.partition_by),
        ordering: ",".join(definition.ordering),
        "hoodie.table.timeline.timezone": "UTC",
        "hoodie.populate.meta.fields": "true",
        "hoodie.datasource.write.hive_style_partitioning": "true",
        "hoodie.datasource.write.partitionpath.urlencode": "true",
        "hoodie.datasource.write.drop.partition.columns": "false",
        "hoodie.index.type": "GLOBAL_SIMPLE" if definition.global_keys else "",
        **_version_properties(definition.version),
        **defaults,
        **given,
        **_merge_properties(definition, given),
    }
    properties["hoodie.table.checksum"] = TableConfig(properties).checksum
    config = TableConfig({name: value for name, value in properties.items() if value})
    config.check_readable()
    config.check_writable()
    check_service_properties(config)
    bloom_settings(config)  # raises for a bad setting
    if config.merge_rules.java_merger:
        raise UnsupportedError(
            f"{config.merge_rules.java_merger} is Java code, which cannot run here; leave it out, "
            "and choose which row wins by an ordering column"
        )
    if definition.global_keys and not config.global_keys:
        raise InvalidRequestError("global_keys needs a global hoodie.index.type, or none")
    return config


def multi_writer_properties(given: Mapping[str, str]) -> dict[str, str]:
    """Return the properties that make a default Spark job safe beside us, for a table on a disk.

    Spark's writer takes them from the table, and then locks it and spares our pending writes. They
    are left out if the creator chose otherwise. They are of no use in an object store: Spark
    refuses this lock there, and has no other without a further jar or server.
    """
    for name, default in _SPARK_LOCKING.items():
        if given.get(name, default).strip().lower() != default.lower():
            return {}
    if any(name in given for name in _STATISTICS):
        return dict(_SPARK_LOCKING)
    # Spark's partition statistics lose values when a write that began later commits first.
    # This switch keeps it from building them.
    return _SPARK_LOCKING | {_STATISTICS[0]: "false"}


def changed_config(config: TableConfig, changes: Mapping[str, str | None]) -> TableConfig:
    """Return the checked properties after some changes. A value of None removes the property."""
    for name, value in changes.items():
        _check_name(name)
        if name.startswith(_DERIVED + _SET_ONCE) and value != config.properties.get(name):
            raise InvalidRequestError(f"the property {name} cannot change: stored rows rest on it")
    merged = {CREATED_HERE: "false", **config.properties, **changes}
    changed = TableConfig({name: value for name, value in merged.items() if value is not None})
    changed.check_writable()
    check_service_properties(changed)
    bloom_settings(changed)  # raises for a bad setting
    return changed


def with_attributes_copy(properties: Mapping[str, str], copy: str) -> dict[str, str]:
    """Return the properties with a new copy of the columns' attributes, or with none if empty."""
    others = {name: value for name, value in properties.items() if name != ATTRIBUTES_COPY}
    return {CREATED_HERE: "false"} | others | ({ATTRIBUTES_COPY: copy} if copy else {})


def job_settings(properties: Mapping[str, str]) -> dict[str, str]:
    """Return the properties that Hudi counts as a job's settings, and not as part of the table."""
    return {
        name: value
        for name, value in properties.items()
        if name.startswith((CREATED_HERE, _PAYLOAD_SETTINGS))
        or not name.startswith(_DERIVED + _SET_ONCE)
    }


def non_default_properties(
    definition: TableDefinition, properties: Mapping[str, str]
) -> dict[str, str]:
    """Return the properties that one would have to give to create a table like this one."""
    # The new table may be in an object store, so those that a disk would add are not named.
    given = dict(properties.items() - {(_STATISTICS[0], "false")})
    default = new_config(definition, multi_writer_properties(given), {}).properties
    return {
        name: value
        for name, value in sorted(properties.items())
        if default.get(name) != value
        and (
            name.startswith(_SET_ONCE)
            or not name.startswith((*_DERIVED, ATTRIBUTES_COPY, "hoodie.flight.creating."))
        )
    }


def _check_name(name: str) -> None:
    if not name.startswith("hoodie."):
        raise InvalidRequestError(f'the property "{name}" must begin with "hoodie."')
    if name == ATTRIBUTES_COPY:
        raise InvalidRequestError(f"the property {name} follows from the table's columns")


def _version_properties(version: int) -> dict[str, str]:
    if version == 6:
        return {
            "hoodie.table.version": "6",
            "hoodie.timeline.layout.version": "1",
            "hoodie.archivelog.folder": "archived",
        }
    return {
        "hoodie.table.version": str(version),
        "hoodie.table.initial.version": str(version),
        "hoodie.timeline.layout.version": "2",
        "hoodie.timeline.path": "timeline",
        "hoodie.timeline.history.path": "history",
    }


def _merge_properties(definition: TableDefinition, given: Mapping[str, str]) -> dict[str, str]:
    """Return the merge properties of the table's version. A user may have given any version's."""
    payload = given.get(_PAYLOAD, "")
    modes = {_PAYLOAD_PACKAGE + known: mode for mode, (known, _) in _MODES.items()}
    if payload and payload not in modes:
        if definition.version == 9 and not parse_merge_rules({_PAYLOAD: payload}, ()).java_merger:
            raise InvalidRequestError(
                f"table version 9 has merge properties in place of {_PAYLOAD}; "
                "see hoodie.table.partial.update.mode and hoodie.record.merge.property"
            )
        custom = {_MODE: "CUSTOM", _STRATEGY: PAYLOAD_STRATEGY}
        return custom if definition.version > 6 else {_MODE: ""}

    default = "EVENT_TIME_ORDERING" if definition.ordering else "COMMIT_TIME_ORDERING"
    mode = given.get(_MODE, "").upper() or modes.get(payload, default)
    if mode not in _MODES:
        raise UnsupportedError(f"{_MODE}={mode} is not supported; use {' or '.join(_MODES)}")
    if mode == "EVENT_TIME_ORDERING" and not definition.ordering:
        raise InvalidRequestError("merging by event time needs an ordering column")
    payload, strategy = _MODES[mode]
    return {
        _MODE: mode if definition.version > 6 else "",
        _PAYLOAD: _PAYLOAD_PACKAGE + payload if definition.version < 9 else "",
        _STRATEGY: strategy if definition.version == 8 else "",
    }
