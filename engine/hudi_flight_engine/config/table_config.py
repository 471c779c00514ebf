"""What a table's properties mean: its version, keys, merge rules, files and maintenance.

The properties have Hudi's names. Where Hudi has renamed a cleaner's property, the old name works
too.
"""

from __future__ import annotations

import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum
from typing import Literal, NamedTuple
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from hudi_flight_engine.errors import (
    CorruptError,
    InvalidRequestError,
    UnsupportedError,
    did_you_mean,
)
from hudi_flight_engine.runtime.cache import cached_property

PROPERTIES_FILE = ".hoodie/hoodie.properties"
VERSIONS = (6, 8, 9)
OLD_VERSIONS = (3, 4, 5)
"""The table versions of Hudi 0.10 to 0.13, which are only read. They are laid out as 6 is."""
MIB = 1 << 20

SCHEMA_STRATEGY = "hoodie.schema.evolution.strategy"
SCHEMA_STRATEGIES = ("enforce", "merge")
CREATED_HERE = "hoodie.flight.created"
"""True if this engine made the table; false if it only stored properties in another's."""
ADOPTED = "hoodie.flight.adopted"
"""Whether the table's owner has handed its maintenance to this engine, or taken it away."""
ATTRIBUTES_COPY = "hoodie.flight.column.attributes"
"""The table's comments, NOT NULL and defaults, for when another engine's commit lacks them."""
TIMELINE_ZONE = "hoodie.flight.timeline.zone"
"""The time zone of the other engine that writes a `LOCAL` timeline."""

EVENT_TIME_STRATEGY = "eeb8d96f-b1e4-49fd-bbf8-28ac514178e5"
COMMIT_TIME_STRATEGY = "ce9acb64-bde0-424c-9b91-f6ebba25356d"
PAYLOAD_STRATEGY = "00000000-0000-0000-0000-000000000000"

_OVERWRITING_PAYLOAD = "org.apache.hudi.common.model.OverwriteWithLatestAvroPayload"
_ORDERING_PAYLOAD = "org.apache.hudi.common.model.DefaultHoodieRecordPayload"

_CODEC = "hoodie.parquet.compression.codec"
_MAX_FILE_BYTES = "hoodie.parquet.max.file.size"
_SMALL_FILE_BYTES = "hoodie.parquet.small.file.limit"
_GLOBAL_INDEXES = ("GLOBAL_SIMPLE", "GLOBAL_BLOOM", "RECORD_INDEX", "GLOBAL_RECORD_LEVEL_INDEX")
_MERGE_PROPERTY = "hoodie.record.merge.property."
_DEBEZIUM_DELETE = ("_change_operation_type", "d")
_BLOOM_TYPE = "hoodie.bloom.index.filter.type"
_BLOOM_ENTRIES = "hoodie.index.bloom.num_entries"
_BLOOM_MAX_ENTRIES = "hoodie.bloom.index.filter.dynamic.max.entries"
_BLOOM_ERROR_RATE = "hoodie.index.bloom.fpp"
_MIN_BLOOM_ERROR_RATE = 1e-15
_BLOOM_ENTRY_LIMIT = 5_000_000
"""A filter lies in the file's footer, which every reader parses."""

INLINE_COMPACTION = "hoodie.compact.inline"
_HISTORY_DAYS = "hoodie.flight.history.days"
_HISTORY_MULTIPLE = "hoodie.flight.history.max.multiple"
_HISTORY_MIN_BYTES = "hoodie.flight.history.min.bytes"
_BY_COMMITS = "KEEP_LATEST_COMMITS"
_BY_HOURS = "KEEP_LATEST_BY_HOURS"
_DELTA_COMMITS = "hoodie.compact.inline.max.delta.commits"


@dataclass(frozen=True)
class TableConfig:
    """A table's properties, with typed access to those that the engine uses. It is immutable."""

    properties: Mapping[str, str]

    def check_readable(self) -> None:
        """Refuse a table that could only be misread."""
        for required in ("hoodie.table.name", "hoodie.table.type"):
            if not self.text(required):
                raise CorruptError(f"{PROPERTIES_FILE} lacks {required}")
        if self.text("hoodie.table.checksum", self.checksum) != self.checksum:
            raise CorruptError(f"{PROPERTIES_FILE} has a wrong hoodie.table.checksum")
        version = self.text("hoodie.table.version", f"0 ({PROPERTIES_FILE} names none)")
        if version not in map(str, OLD_VERSIONS + VERSIONS):
            raise UnsupportedError(
                f"table version {version} is not supported; use Spark to bring the table to "
                "version 6, 8 or 9"
            )
        merge_settings = "hoodie.record.merge.mode", "hoodie.compaction.payload.class"
        if self.version > 6 and not any(map(self.text, merge_settings)):
            raise CorruptError(f"{PROPERTIES_FILE} lacks {merge_settings[0]}")
        self._require_one_of("hoodie.table.type", "COPY_ON_WRITE", "MERGE_ON_READ")
        self._require_one_of("hoodie.table.format", "NATIVE")
        self._require_one_of("hoodie.table.base.file.format", "PARQUET", "ORC")
        self._require_one_of("hoodie.table.timeline.timezone", "LOCAL", "UTC")
        self._require_one_of("hoodie.timeline.layout.version", "1" if self.version <= 6 else "2")
        if self.text("hoodie.bootstrap.base.path"):
            raise UnsupportedError(
                "bootstrapped tables (hoodie.bootstrap.base.path) are not supported; use Spark to "
                "copy the rows to a plain Hudi table"
            )

    def check_writable(self) -> None:
        """Refuse a table that our files would not suit, or whose settings make no sense."""
        if self.is_old:
            raise UnsupportedError(
                f"a table of version {self.version} can be read but not changed; "
                "upgrade it to version 6 by one write from Spark with Hudi 0.14 or 0.15, or clone "
                "it, which makes a copy of that version"
            )
        self._require_one_of("hoodie.table.base.file.format", "PARQUET", prefix="writing with ")
        self._require_one_of("hoodie.populate.meta.fields", "TRUE", prefix="writing with ")
        dropping = "hoodie.datasource.write.drop.partition.columns"
        self._require_one_of(dropping, "FALSE", prefix="writing with ")
        self._require_one_of(_CODEC, "SNAPPY", "GZIP", "ZSTD", "UNCOMPRESSED")
        if self.text(SCHEMA_STRATEGY, "enforce").lower() not in SCHEMA_STRATEGIES:
            raise InvalidRequestError(f'{SCHEMA_STRATEGY} must be "enforce" or "merge"')
        for size in (_MAX_FILE_BYTES, _SMALL_FILE_BYTES):
            self.number(size, 0)
        if self.timeline_zone and self.utc_timeline:
            raise InvalidRequestError(f"{TIMELINE_ZONE} is for a LOCAL timeline, and this is UTC")

    def _require_one_of(self, name: str, *allowed: str, prefix: str = "") -> None:
        if self.text(name, allowed[0]).upper() not in allowed:
            raise UnsupportedError(
                f"{prefix}{name}={self.text(name)} is not supported; choose "
                f"{' or '.join(allowed).lower()} for that property, or use Spark"
            )

    def text(self, name: str, default: str = "") -> str:
        """Return a property without surrounding spaces, or the default if it is absent or empty."""
        return self.properties.get(name, "").strip() or default

    def flag(self, name: str, default: bool = False) -> bool:
        return self.text(name, str(default)).lower() == "true"

    def number(self, name: str, default: int) -> int:
        value = self.text(name, str(default))
        if not re.fullmatch("[0-9]{1,19}", value) or int(value) >= 2**63:
            raise InvalidRequestError(
                f'the property {name} must be a whole number below 2^63, not "{value}"'
            )
        return int(value)

    def names(self, name: str) -> tuple[str, ...]:
        """Return the items of a comma-separated property."""
        return tuple(part.strip() for part in self.text(name).split(",") if part.strip())

    @property
    def name(self) -> str:
        return self.text("hoodie.table.name")

    @property
    def checksum(self) -> str:
        """The value that Hudi expects in `hoodie.table.checksum`."""
        return str(zlib.crc32(f"{self.text('hoodie.database.name')}.{self.name}".encode()))

    @cached_property
    def version(self) -> int:
        return int(self.text("hoodie.table.version"))

    @property
    def is_old(self) -> bool:
        """Whether the table has one of the `OLD_VERSIONS`."""
        return self.version in OLD_VERSIONS

    @property
    def merge_on_read(self) -> bool:
        return self.text("hoodie.table.type").upper() == "MERGE_ON_READ"

    @cached_property
    def key(self) -> tuple[str, ...]:
        """The columns of the record key. Empty if the table has none."""
        return self.names("hoodie.table.recordkey.fields")

    @cached_property
    def partition_by(self) -> tuple[str, ...]:
        """The partition columns, without the `:TYPE` that the custom key generator adds."""
        return tuple(part.split(":")[0] for part in self.names("hoodie.table.partition.fields"))

    @cached_property
    def ordering(self) -> tuple[str, ...]:
        """The declared ordering (precombine) columns. `merge_rules` says whether they count."""
        return self.names("hoodie.table.ordering.fields") or self.names(
            "hoodie.table.precombine.field"
        )

    @cached_property
    def merge_rules(self) -> MergeRules:
        rules = parse_merge_rules({one: self.text(one) for one in self.properties}, self.ordering)
        return _old_merge_rules(self, rules) if self.is_old else rules

    @property
    def global_keys(self) -> bool:
        """Whether a key is unique in the whole table, so that an upsert can move its row."""
        return self.text("hoodie.index.type").upper() in _GLOBAL_INDEXES

    @property
    def key_scope(self) -> Literal["table", "partition"] | None:
        """Where a key is unique; None if there is no key."""
        if not self.key:
            return None
        is_table_wide = self.global_keys or set(self.partition_by) <= set(self.key)
        return "table" if is_table_wide else "partition"

    @property
    def is_adopted(self) -> bool:
        """Whether background services may work on the table.

        Hudi does not store a job's retention or schedule, so another engine's are unknown here.
        """
        return self.flag(ADOPTED, default=self.flag(CREATED_HERE))

    @cached_property
    def hive_style(self) -> bool:
        """Whether partition folders are named `column=value`."""
        return self.flag("hoodie.datasource.write.hive_style_partitioning")

    @cached_property
    def url_encoded(self) -> bool:
        return self.flag("hoodie.datasource.write.partitionpath.urlencode")

    @property
    def drops_partition_columns(self) -> bool:
        return self.flag("hoodie.datasource.write.drop.partition.columns")

    @cached_property
    def has_meta_fields(self) -> bool:
        return self.flag("hoodie.populate.meta.fields", default=True)

    @property
    def utc_timeline(self) -> bool:
        return self.text("hoodie.table.timeline.timezone").upper() == "UTC"

    @property
    def timeline_zone(self) -> ZoneInfo | None:
        name = self.text(TIMELINE_ZONE)
        try:
            return ZoneInfo(name) if name else None
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise InvalidRequestError(
                f'{TIMELINE_ZONE} must name a time zone, such as America/Los_Angeles, not "{name}"'
            ) from None

    @property
    def timeline_folder(self) -> str:
        if self.version <= 6:
            return ".hoodie"
        return f".hoodie/{self.text('hoodie.timeline.path', 'timeline')}"

    @property
    def archive_folder(self) -> str:
        if self.version <= 6:
            return f".hoodie/{self.text('hoodie.archivelog.folder', 'archived')}"
        return f"{self.timeline_folder}/{self.text('hoodie.timeline.history.path', 'history')}"

    @property
    def metadata_partitions(self) -> tuple[str, ...]:
        """The complete partitions of the metadata table. Empty if there is no such table.

        That of an old table is not used, since its listing and indexes had other rules.
        """
        return () if self.is_old else self.names("hoodie.table.metadata.partitions")

    @property
    def max_file_bytes(self) -> int:
        return max(1, self.number(_MAX_FILE_BYTES, 120 * MIB))

    @property
    def small_file_bytes(self) -> int:
        """A file group below this size takes new rows.

        The default is far below Spark's, since every small insert rewrites such a file.
        """
        return self.number(_SMALL_FILE_BYTES, 4 * MIB)

    @property
    def merge_bytes(self) -> int:
        """The size past which a merge spills to disk. 0 leaves that to the memory limit."""
        return self.number("hoodie.memory.merge.max.size", 0)

    @property
    def codec(self) -> str:
        """The compression of Parquet files, as pyarrow names it."""
        return self.text(_CODEC, "snappy").lower().replace("uncompressed", "none")

    @property
    def captures_changes(self) -> bool:
        """Whether commits must write Hudi's change data capture (CDC) logs."""
        return self.flag("hoodie.table.cdc.enabled")

    @property
    def schema_strategy(self) -> str:
        """What a write with other columns than the table's does: "enforce" or "merge"."""
        reconciles = self.flag("hoodie.datasource.write.reconcile.schema")
        return self.text(SCHEMA_STRATEGY, "merge" if reconciles else "enforce").lower()

    @property
    def allows_schema_on_read(self) -> bool:
        return self.flag("hoodie.schema.on.read.enable", default=True)

    @property
    def protected_columns(self) -> tuple[str, ...]:
        """The columns that identify, place and order rows, and so cannot change."""
        return (*self.key, *self.partition_by, *self.ordering, *self.merge_rules.ordering)


# Merge rules


@dataclass(frozen=True)
class MergeRules:
    """How two versions of one row are merged.

    Hudi says that with a merge mode or, in older tables, with the name of a Java payload class.
    Both come down to these rules.
    """

    ordering: tuple[str, ...] = ()
    """The columns whose larger value wins. If there are none, the later row wins."""
    partial_update_mode: PartialUpdateMode | None = None
    unavailable_value: str = "__debezium_unavailable_value"
    delete_marker: tuple[str, str] | None = None
    """A column and the value of it that makes a row a delete."""
    java_merger: str | None = None
    """Describes the table's custom merger, which we cannot run, if it has one."""
    overwrites_base: bool = False
    """Whether the ordering decides only among the logs, whose winner replaces any base row."""


class PartialUpdateMode(Enum):
    """Which values of the winning version of a row are filled in from the losing one."""

    DEFAULTS = "IGNORE_DEFAULTS"
    """Those that equal the column's default, which is usually null."""
    UNAVAILABLE = "FILL_UNAVAILABLE"
    """Those that are the placeholder which Debezium sends for an unchanged large value."""


def parse_merge_rules(properties: Mapping[str, str], ordering: tuple[str, ...]) -> MergeRules:
    """Derive the merge rules from a table's properties and its declared ordering columns."""
    mode = properties.get("hoodie.record.merge.mode", "").upper()
    strategy = properties.get("hoodie.record.merge.strategy.id") or properties.get(
        "hoodie.compaction.record.merger.strategy", ""
    )
    payload = properties.get("hoodie.compaction.payload.class", "")

    if mode == "EVENT_TIME_ORDERING":
        rules = MergeRules(ordering)
    elif mode == "COMMIT_TIME_ORDERING":
        rules = MergeRules()
    elif strategy not in ("", EVENT_TIME_STRATEGY, COMMIT_TIME_STRATEGY, PAYLOAD_STRATEGY):
        rules = MergeRules(ordering, java_merger=f"the custom merge strategy {strategy}")
    elif payload:
        rules = _payload_rules(payload, ordering)
    elif mode:
        rules = MergeRules(ordering, java_merger=f"the merge mode {mode}")
    else:
        rules = MergeRules()
    return _with_merge_properties(rules, properties)


def _old_merge_rules(config: TableConfig, rules: MergeRules) -> MergeRules:
    """Adapt the rules to the releases that read an old table, whose payload classes differ."""
    payload = config.text("hoodie.compaction.payload.class", _OVERWRITING_PAYLOAD)
    if rules.java_merger or payload == _ORDERING_PAYLOAD:
        return rules
    if payload == _OVERWRITING_PAYLOAD:
        return MergeRules(config.ordering, overwrites_base=True)
    return MergeRules(config.ordering, java_merger=f"an old release's payload class {payload}")


def _payload_rules(payload: str, ordering: tuple[str, ...]) -> MergeRules:
    built_in = {
        "DefaultHoodieRecordPayload": MergeRules(ordering),
        "EventTimeAvroPayload": MergeRules(ordering),
        "OverwriteWithLatestAvroPayload": MergeRules(),
        "PartialUpdateAvroPayload": MergeRules(ordering, PartialUpdateMode.DEFAULTS),
        "OverwriteNonDefaultsWithLatestAvroPayload": MergeRules((), PartialUpdateMode.DEFAULTS),
        "AWSDmsAvroPayload": MergeRules(delete_marker=("Op", "D")),
        "PostgresDebeziumAvroPayload": MergeRules(
            ("_event_lsn",), PartialUpdateMode.UNAVAILABLE, delete_marker=_DEBEZIUM_DELETE
        ),
        "MySqlDebeziumAvroPayload": MergeRules(
            ("_event_bin_file", "_event_pos"), delete_marker=_DEBEZIUM_DELETE
        ),
    }
    package, _, name = payload.rpartition(".")
    if package.startswith("org.apache.hudi.") and name in built_in:
        return built_in[name]
    return MergeRules(ordering, java_merger=f"the payload class {payload}")


def _with_merge_properties(rules: MergeRules, properties: Mapping[str, str]) -> MergeRules:
    def setting(name: str) -> str | None:
        return properties.get(_MERGE_PROPERTY + name) or properties.get(name)

    column, marker = setting("hoodie.payload.delete.field"), setting("hoodie.payload.delete.marker")
    if column and marker:
        rules = replace(rules, delete_marker=(column, marker))
    if unavailable := setting("hoodie.write.partial.update.unavailable.value"):
        rules = replace(rules, unavailable_value=unavailable)

    mode = properties.get("hoodie.table.partial.update.mode", "").upper()
    if mode in ("", "NONE"):
        return rules
    if mode in (known.value for known in PartialUpdateMode):
        return replace(rules, partial_update_mode=PartialUpdateMode(mode))
    return replace(rules, java_merger=f"the partial update mode {mode}")


# Bloom filters


class BloomSettings(NamedTuple):
    """The kind and size of the Bloom filter of record keys in each base file."""

    type_code: str
    entries: int
    error_rate: float
    max_entries: int


def bloom_settings(config: TableConfig) -> BloomSettings | None:
    """Return the table's Bloom filter settings, or None if it does not ask for such filters."""
    has_bloom_index = config.text("hoodie.index.type").upper() in ("BLOOM", "GLOBAL_BLOOM")
    if not (has_bloom_index or config.flag("hoodie.parquet.bloom.filter.enabled")):
        return None
    type_code = config.text(_BLOOM_TYPE, "DYNAMIC_V0").upper()
    if type_code not in ("SIMPLE", "DYNAMIC_V0"):
        raise InvalidRequestError(f'{_BLOOM_TYPE} must be "SIMPLE" or "DYNAMIC_V0"')
    entries, max_entries = (
        _bloom_entry_count(config, _BLOOM_ENTRIES, 60_000),
        _bloom_entry_count(config, _BLOOM_MAX_ENTRIES, 100_000),
    )
    return BloomSettings(type_code, entries, _bloom_error_rate(config), max_entries)


def _bloom_entry_count(config: TableConfig, name: str, default: int) -> int:
    count = config.number(name, default)
    if not 0 < count <= _BLOOM_ENTRY_LIMIT:
        raise InvalidRequestError(f"{name} must be from 1 to {_BLOOM_ENTRY_LIMIT}")
    return count


def _bloom_error_rate(config: TableConfig) -> float:
    try:
        rate = float(config.text(_BLOOM_ERROR_RATE, "1e-9"))
    except ValueError:
        rate = 0.0
    if not _MIN_BLOOM_ERROR_RATE <= rate < 1:
        raise InvalidRequestError(
            f"{_BLOOM_ERROR_RATE} must be from {_MIN_BLOOM_ERROR_RATE} to below 1"
        )
    return rate


# Table services: compaction, clustering, cleaning and archival


@dataclass(frozen=True)
class Retention:
    """How much history the cleaner keeps.

    So many commits or hours, whichever is more, stay in place, where any Hudi reader finds them.
    The extended history reaches further back, within a limit of space.
    """

    commits: int
    hours: float
    extended_days: int = 0
    max_multiple: int = 10
    """The most that the extended history may store, as a multiple of the table's size."""
    min_bytes: int = 256 * MIB
    """What the extended history may store however small the table is."""
    is_default: bool = False
    """Whether the table leaves it to us how much stays in place."""

    def __post_init__(self) -> None:
        if self.commits < 1:
            raise InvalidRequestError("at least one commit must be retained")
        if not 0 <= self.hours <= 1e6:
            raise InvalidRequestError("the hours to retain must be between 0 and a million")
        if not 0 <= self.extended_days <= 10_000:
            raise InvalidRequestError(f"{_HISTORY_DAYS} must be between 0 and 10000")
        if not 0 <= self.max_multiple <= 1e6:
            raise InvalidRequestError(f"{_HISTORY_MULTIPLE} must be between 0 and a million")

    @classmethod
    def from_config(cls, config: TableConfig) -> Retention:
        policy = config.text(_cleaner_property(config, "policy"), _BY_COMMITS).upper()
        if policy not in (_BY_COMMITS, _BY_HOURS):
            raise UnsupportedError(
                f"cleaning with {_cleaner_property(config, 'policy')}={policy} is not supported; "
                f"set it to {_BY_COMMITS} or {_BY_HOURS}, or let Spark clean"
            )
        # By commits alone, a fast stream would erase the past under running reads.
        commits, hours = (1, 24) if policy == _BY_HOURS else (10, 1)
        names = ("policy", "commits.retained", "hours.retained")
        is_default = not any(config.text(_cleaner_property(config, name)) for name in names)
        return cls(
            config.number(_cleaner_property(config, "commits.retained"), commits),
            config.number(_cleaner_property(config, "hours.retained"), hours),
            config.number(_HISTORY_DAYS, 7 if is_default and config.is_adopted else 0),
            config.number(_HISTORY_MULTIPLE, cls.max_multiple),
            config.number(_HISTORY_MIN_BYTES, cls.min_bytes),
            is_default,
        )

    @property
    def total_hours(self) -> float:
        """How far back history reaches, in place or extended."""
        return max(self.hours, 24 * self.extended_days)

    @property
    def policy(self) -> str:
        """The name of the cleaning policy, as a clean records it."""
        return _BY_HOURS if self.commits == 1 and self.hours else _BY_COMMITS


@dataclass(frozen=True)
class ServicePolicy:
    """Which services background maintenance runs for a table, and when."""

    compacts: bool
    delta_commits: int
    """The least number of deltacommits between compactions."""
    compacts_all: bool
    """Whether the table asks for compaction by count of commits, however little it saves."""
    clusters: bool
    cleans: bool
    archives: bool
    min_commits: int
    """How many commits archival leaves on the active timeline."""
    max_commits: int
    """With more active commits than this, archival is due."""
    archives_beyond_savepoint: bool

    @classmethod
    def from_config(cls, config: TableConfig) -> ServicePolicy:
        inline = config.flag(INLINE_COMPACTION)
        in_background = config.flag("hoodie.datasource.compaction.async.enable", default=True)
        min_commits = max(2, config.number("hoodie.keep.min.commits", 20))
        return cls(
            compacts=config.merge_on_read and (inline or in_background),
            delta_commits=max(1, config.number(_DELTA_COMMITS, 5)),
            compacts_all=inline or bool(config.text(_DELTA_COMMITS)),
            clusters=config.flag("hoodie.clustering.async.enabled", default=True),
            cleans=config.flag("hoodie.clean.automatic", default=True),
            archives=config.flag("hoodie.archive.automatic", default=True),
            min_commits=min_commits,
            max_commits=max(
                min_commits, config.number("hoodie.keep.max.commits", min_commits + 10)
            ),
            archives_beyond_savepoint=config.flag("hoodie.archive.beyond.savepoint"),
        )


def check_service_properties(config: TableConfig) -> None:
    """Refuse a senseless value when it is set, rather than when a service first needs it."""
    ServicePolicy.from_config(config)
    if config.text(ADOPTED, "true").lower() not in ("true", "false"):
        raise InvalidRequestError(f'{ADOPTED} must be "true" or "false"')
    known = _HISTORY_DAYS, _HISTORY_MULTIPLE, _HISTORY_MIN_BYTES
    for name in config.properties:
        if name.startswith("hoodie.flight.history") and name not in known:
            raise InvalidRequestError(f"there is no property {name}{did_you_mean(name, known)}")
    with suppress(UnsupportedError):  # Spark may be the one that cleans
        Retention.from_config(config)


def _cleaner_property(config: TableConfig, name: str) -> str:
    new, old = f"hoodie.clean.{name}", f"hoodie.cleaner.{name}"
    return old if config.text(old) and not config.text(new) else new
