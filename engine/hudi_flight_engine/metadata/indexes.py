"""Which indexes a table should have, which a commit maintains, and whether one is up to date.

The properties that ask for an index are Hudi's own, so Spark's writer builds and drops the same
indexes that we do.

The record index and the partition statistics change with every write, so a reader must check that
they cover its snapshot. An index's base files stand for the commits up to some point, and its logs
for the later ones. Logs that are newer than the snapshot do no harm, since readers take every
version of a record into account. Base files that are newer do, since they hold only the last
version.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from hudi_flight_engine.arrow.arrays import type_at
from hudi_flight_engine.config.table_config import TableConfig
from hudi_flight_engine.errors import (
    CorruptError,
    InvalidRequestError,
    UnsupportedError,
    did_you_mean,
)
from hudi_flight_engine.metadata.column_stats import (
    MAX_STATS_COLUMNS,
    STATS_COLUMN_LIST,
    StatsColumns,
    choose_stats_columns,
)
from hudi_flight_engine.metadata.partitions import (
    COLUMN_STATS,
    PARTITION_STATS,
    RECORD_INDEX,
    IndexDefinitions,
    supported_indexes,
)
from hudi_flight_engine.metadata.payload import new_payload_schema
from hudi_flight_engine.metadata.reader import IndexReader
from hudi_flight_engine.metadata.view import MetadataView, lags_behind, metadata_path
from hudi_flight_engine.runtime.threads import concurrent_map
from hudi_flight_engine.schema.columns import META_COLUMNS
from hudi_flight_engine.schema.table_schema import TableSchema
from hudi_flight_engine.storage.base import Storage
from hudi_flight_engine.timeline.commit_metadata import CommitMetadata, commit_from_record
from hudi_flight_engine.timeline.history import TableHistory
from hudi_flight_engine.timeline.instants import DELTA_COMMIT, ActiveTimeline, Instant, read_instant

METADATA_ENABLED = "hoodie.metadata.enable"

_ENABLING_PROPERTIES = {
    COLUMN_STATS: ["hoodie.metadata.index.column.stats.enable"],
    PARTITION_STATS: ["hoodie.metadata.index.partition.stats.enable"],
    RECORD_INDEX: [
        "hoodie.metadata.record.index.enable",
        "hoodie.metadata.global.record.level.index.enable",
    ],
}
"""The properties that turn each index on. We set the first, and any other that the table has."""
_PARTITIONED_RECORD_INDEX = "hoodie.metadata.record.level.index.enable"
_KEYS_PER_GROUP = 10_000_000


@dataclass(frozen=True)
class MaintainedIndexes:
    """The indexes that a commit updates. It must drop the table's others, or be refused."""

    names: Sequence[str] = ()
    columns: StatsColumns = field(default_factory=dict)
    """The columns whose statistics it writes. Empty if it writes none."""
    definitions: IndexDefinitions | None = None
    unsupported_reason: str = ""
    """Why the table's statistics cannot be maintained, if they cannot."""

    @classmethod
    def load(
        cls,
        storage: Storage,
        config: TableConfig,
        schema: TableSchema,
        new_schema: TableSchema | None = None,
    ) -> MaintainedIndexes:
        """Work them out from the definitions. `new_schema` is for a commit that changes it."""
        present = supported_indexes(config)
        if not present:
            return cls()
        definitions = IndexDefinitions.load(storage, config)
        record_index = [RECORD_INDEX] if RECORD_INDEX in present else []
        if definitions.records_are_partitioned or definitions.format_version(RECORD_INDEX) != "V1":
            record_index = []
        # Partition statistics cannot stand alone, since Spark derives them from those of files.
        if COLUMN_STATS not in present:
            return cls(record_index, {}, definitions)
        try:
            columns = choose_stats_columns(config, definitions, schema, new_schema or schema)
        except UnsupportedError as error:
            return cls(record_index, {}, definitions, str(error))
        statistics = [name for name in present if name != RECORD_INDEX]
        return cls([*statistics, *record_index], columns, definitions)


def choose_payload_schema(view: MetadataView, columns: StatsColumns) -> str:
    """Return the table's payload schema, unless it predates a field that we need to write."""
    is_typed = any(encoding.ordinal for encoding in columns.values())
    needed = "valueType" if is_typed else "isTightBound" if view.config.version > 6 else ""
    if needed in view.schema:
        return view.schema
    return new_payload_schema(9 if is_typed else view.config.version)


def requested_indexes(config: TableConfig, changed: Collection[str]) -> tuple[list[str], list[str]]:
    """Return the indexes to build and to drop, now that the `changed` properties are set."""
    present = config.metadata_partitions
    affected = [
        name
        for name in _ENABLING_PROPERTIES
        if not {METADATA_ENABLED, *_ENABLING_PROPERTIES[name]}.isdisjoint(changed)
    ]
    values = {name: _is_enabled(config, name) for name in affected}
    build = [name for name in affected if values[name] and name not in present]
    if COLUMN_STATS in present and not {STATS_COLUMN_LIST, MAX_STATS_COLUMNS}.isdisjoint(changed):
        build.append(COLUMN_STATS)
    drop = [name for name in affected if values[name] is False and name in present]
    if not supports_partition_stats(config) and PARTITION_STATS in build:
        build[build.index(PARTITION_STATS)] = COLUMN_STATS
    build = [name for name in with_related_indexes(config, build) if name not in drop]
    return build if config.flag(METADATA_ENABLED, default=True) else [], drop


def check_requested_indexes(
    config: TableConfig, schema: TableSchema, changed: Collection[str]
) -> None:
    """Refuse properties that ask for an index we cannot build. Call it before storing them."""
    if _PARTITIONED_RECORD_INDEX in changed and config.flag(_PARTITIONED_RECORD_INDEX):
        raise UnsupportedError(
            "a record index for each partition is not supported; leave out "
            f"{_PARTITIONED_RECORD_INDEX}, and build the index for the whole table"
        )
    for name in config.names(STATS_COLUMN_LIST) if STATS_COLUMN_LIST in changed else ():
        if name not in META_COLUMNS and type_at(schema.arrow, name) is None:
            hint = did_you_mean(name, schema.arrow.names)
            raise InvalidRequestError(f'no column "{name}", which {STATS_COLUMN_LIST} names{hint}')
    for name in requested_indexes(config, changed)[0]:
        choose_file_group_count(config, name, 0)
        if name == COLUMN_STATS:
            choose_stats_columns(config, IndexDefinitions("", {}, config.version), schema, schema)


def with_related_indexes(config: TableConfig, names: Collection[str]) -> list[str]:
    """Add the indexes that are built together with these: both kinds of statistics."""
    wanted = set(names)
    if wanted & {COLUMN_STATS, PARTITION_STATS}:
        wanted.add(COLUMN_STATS)
        # Dropping the statistics turns both off, which is no choice against partition statistics.
        is_opted_out = (
            _is_enabled(config, PARTITION_STATS) is False
            and _is_enabled(config, COLUMN_STATS) is not False
        )
        by_default = supports_partition_stats(config) and not is_opted_out
        if by_default or PARTITION_STATS in config.metadata_partitions:
            wanted.add(PARTITION_STATS)
    return sorted(wanted)


def supports_partition_stats(config: TableConfig) -> bool:
    return config.version > 6 and bool(config.partition_by)


def index_properties(config: TableConfig, indexes: Iterable[str], *, on: bool) -> dict[str, str]:
    """Return the properties that turn these indexes on or off.

    Without them, Spark's next write would drop an index that we built, or rebuild one we dropped.
    """
    return {
        name: str(on).lower()
        for index in indexes
        for position, name in enumerate(_ENABLING_PROPERTIES.get(index, ()))
        if position == 0 or name in config.properties
    }


def choose_file_group_count(config: TableConfig, index: str, rows: int) -> int:
    """Choose the number of file groups for a new index.

    It cannot change later, so a record index gets room for the table to double.
    """
    if index != RECORD_INDEX:
        name = f"hoodie.metadata.index.{index.replace('_', '.')}.file.group.count"
        return min(9999, max(1, config.number(name, 2 if index == COLUMN_STATS else 1)))

    def bound(end: str, default: int) -> int:
        old = config.number(f"hoodie.metadata.record.index.{end}.filegroup.count", default)
        new = f"hoodie.metadata.global.record.level.index.{end}.filegroup.count"
        return config.number(new, old)

    wanted = max(bound("min", 10), 2 * rows // _KEYS_PER_GROUP)
    return max(1, min(wanted, bound("max", 9999), 9999))


def _is_enabled(config: TableConfig, index: str) -> bool | None:
    """Whether the properties turn an index on. None if they do not mention it."""
    values = [config.flag(name) for name in _ENABLING_PROPERTIES[index] if config.text(name)]
    return any(values) if values else None


# Whether an index is up to date


@dataclass(frozen=True)
class LoggedCommit:
    """A commit of the data table that the index's base files do not hold."""

    instant: str
    commit: CommitMetadata
    records: int
    """How many records it put into the index."""


@dataclass(frozen=True)
class IndexCoverage:
    """Which commits an index holds in its base files, and which in its logs."""

    base_commit: CommitMetadata | None
    """The metadata table's commit that wrote the base files, if there are any."""
    is_compacted: bool
    """Whether that is a compaction, and not the index's build."""
    logged: list[LoggedCommit]


def find_coverage(
    index: IndexReader,
    history: TableHistory,
    now: ActiveTimeline,
    read: Callable[[Instant], CommitMetadata] | None = None,
) -> IndexCoverage | None:
    """Return the coverage, or None if the index lags behind `history` or its base files are ahead.

    `now` is the data table's timeline, listed after the metadata table's. `read` replaces
    `read_metadata_commit`, so that the caller can cache it.
    """
    view, known = index.view, history.timeline
    if lags_behind(view, known) or not all(map(now.is_committed, known.commits)):
        return None
    base_instant = _find_base_instant(index)
    is_logged = partial(_is_logged, view, base_instant)
    unknown = [commit for time, commit in now.commits.items() if not known.is_committed(time)]
    if not all(map(is_logged, unknown)) or not now.commits.keys() & known.commits.keys():
        return None

    deltas = [one for time, one in view.timeline.commits.items() if index.counts(time)]
    wanted = [one for one in deltas if one == base_instant or is_logged(one)]
    contents = concurrent_map(
        view.folder, read or (lambda one: read_metadata_commit(index, one)), wanted
    )
    mirrors = {one.requested: commit for one, commit in zip(wanted, contents, strict=True)}
    for time, commit in mirrors.items():
        _check_files_present(index, time, commit)
    if base_instant and base_instant.requested not in mirrors:
        return None

    record_counts = {time: _count_records(index, commit) for time, commit in mirrors.items()}
    return IndexCoverage(
        mirrors[base_instant.requested] if base_instant else None,
        base_instant is not None and base_instant.action != DELTA_COMMIT,
        list(_logged_commits(history, record_counts, is_logged, base_instant)),
    )


def read_metadata_commit(index: IndexReader, instant: Instant) -> CommitMetadata:
    """Read a commit from the metadata table's own timeline."""
    timeline = index.view.timeline
    record = read_instant(index.view.folder, timeline, instant)
    if not record:
        raise CorruptError(f"{metadata_path(timeline.path(instant))} is empty")
    return commit_from_record(record, metadata_path(timeline.path(instant)))


def _find_base_instant(index: IndexReader) -> Instant | None:
    """Find the instant that the base files date from: their build, or the newest compaction."""
    commits = index.view.timeline.commits
    newest = max(group.base_instant for group in index.groups)
    built = commits.get(newest)
    compactions = [one for one in commits.values() if one.action != DELTA_COMMIT]
    later = [one for one in compactions if not built or one.effective >= built.effective]
    if newest and not (built or later):
        raise CorruptError(f"no commit accounts for the files of {metadata_path(index.name)}")
    return later[-1] if later else built


def _is_logged(view: MetadataView, base_instant: Instant | None, commit: Instant) -> bool:
    """Whether a commit belongs in the index's logs, rather than in its base files."""
    if base_instant is None:
        return True
    mirror = view.timeline.commits.get(commit.requested)
    if base_instant.action == DELTA_COMMIT:
        return (mirror or commit).effective > base_instant.effective
    if mirror is None:  # archived from the metadata table, or yet to come
        return commit.effective > base_instant.requested
    return mirror != base_instant and view.slice_time(mirror.requested) >= base_instant.requested


def _logged_commits(
    history: TableHistory,
    record_counts: dict[str, int],
    is_logged: Callable[[Instant], bool],
    base_instant: Instant | None,
) -> Iterator[LoggedCommit]:
    timeline = history.timeline
    archived = [
        history.find_commit(time)
        for time, records in record_counts.items()
        if records
        and timeline.is_archived(time)
        and not (base_instant and time == base_instant.requested)
    ]
    for instant in (*filter(None, archived), *filter(is_logged, timeline.commits.values())):
        yield LoggedCommit(
            instant.requested, history.commit(instant), record_counts.get(instant.requested, 0)
        )


def _count_records(index: IndexReader, commit: CommitMetadata) -> int:
    return sum(stat.num_writes for stat in commit.stats if stat.partition == index.name)


def _check_files_present(index: IndexReader, time: str, commit: CommitMetadata) -> None:
    """Check that the index has every file that a commit wrote. A lost one would hide keys."""
    sizes = {file.path: file.size for group in index.groups for file in group.files}
    for stat in commit.stats:
        if stat.partition == index.name and sizes.get(stat.path, -1) < stat.size:
            raise CorruptError(
                f"{metadata_path(stat.path)}, which {time} wrote, is missing or cut short"
            )
