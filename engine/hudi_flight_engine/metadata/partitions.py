"""Which partitions the metadata table has: making `files`, and dropping those we cannot keep up."""

from collections.abc import Iterable, Mapping

from hudi_flight_engine.config.properties import render_properties
from hudi_flight_engine.config.table import TableConfig
from hudi_flight_engine.errors import UnsupportedError
from hudi_flight_engine.format.file_names import PARTITION_MARKER, BaseName
from hudi_flight_engine.metadata.contents import encode_base
from hudi_flight_engine.metadata.instants import begin_delta_commit, complete
from hudi_flight_engine.metadata.keys import COLUMN_STATS, PARTITION_STATS, RECORD_INDEX
from hudi_flight_engine.metadata.listings import changes_of
from hudi_flight_engine.metadata.schema import new_schema
from hudi_flight_engine.metadata.view import BUILD_SUFFIX, FILE_ID, FILES, path_of
from hudi_flight_engine.storage.base import Storage, join_path
from hudi_flight_engine.timeline.commit_metadata import CommitMetadata, WriteStat
from hudi_flight_engine.timeline.instants import INDEXING, ActiveTimeline, InstantState
from hudi_flight_engine.timeline.table_properties import store_config
from hudi_flight_engine.timeline.times import BEGINNING

DROP_INDEXES = "hoodie.flight.metadata.drop.indexes"

INDEXES = COLUMN_STATS, PARTITION_STATS, RECORD_INDEX

_LISTED = "hoodie.table.metadata.partitions"
_BEING_BUILT = f"{_LISTED}.inflight"
_STATISTICS = COLUMN_STATS, PARTITION_STATS, "bloom_filters"
_INDEX_KINDS = {
    RECORD_INDEX: "partitioned or unfinished record",
    "secondary_index": "secondary",
    "expr_index": "expression",
}


def listed_indexes(config: TableConfig) -> list[str]:
    """Those that are complete, and of a kind that we can keep up."""
    listed = set(config.names(_LISTED)) - set(config.names(_BEING_BUILT))
    return [name for name in INDEXES if name in listed and FILES in listed]


def other_partitions(config: TableConfig, kept: Iterable[str] = ()) -> list[str]:
    return sorted({*config.names(_LISTED), *config.names(_BEING_BUILT)} - {FILES, *kept})


def check_droppable(config: TableConfig, data: ActiveTimeline, kept: Iterable[str] = ()) -> None:
    """Spark rebuilds statistics unasked. An index was somebody's choice, and costs far more."""
    for instant in data.pending.values():
        if instant.action == INDEXING:
            raise UnsupportedError(
                f"writing while an index is being built (the indexing instant {instant.requested})"
            )
    indexes = [name for name in other_partitions(config, kept) if name not in _STATISTICS]
    if indexes and not config.flag(DROP_INDEXES):
        raise UnsupportedError(
            f"writing would leave {', '.join(map(_describe, indexes))} stale; set the table "
            f"property {DROP_INDEXES}=true to drop such indexes, which Spark must then rebuild"
        )


def list_partitions(storage: Storage, config: TableConfig, names: Iterable[str]) -> TableConfig:
    listed = ",".join(sorted(set(names)))
    return store_config(storage, {**config.properties, _LISTED: listed, _BEING_BUILT: ""})


def unknown_folders(present: Iterable[str]) -> list[str]:
    """Left by a drop that was cut short. That of one of our kinds may be a build under way."""
    return [name for name in present if name[0] != "." and name not in (FILES, *INDEXES)]


def create(
    folder: Storage,
    data_config: TableConfig,
    data: ActiveTimeline,
    files: Mapping[str, Mapping[str, int]],
    completion_time: str,
) -> None:
    """Make the table anew. Nobody reads it until the data table lists it."""
    schema = new_schema(data_config.version)
    records = changes_of(files, {})
    content = encode_base(records, schema)
    name = BaseName(FILE_ID, _first_instant(data_config, data), extension="hfile")

    folder.delete_folder("")
    config = store_config(folder, _properties(data_config))
    pending = begin_delta_commit(folder, config, name.instant)
    mark_partition(folder, FILES, name.instant)
    folder.replace(path_of(name), content)
    count = len(records)
    stat = WriteStat(FILES, FILE_ID, str(name), len(content), num_writes=count, num_inserts=count)
    complete(
        folder, config, pending, completion_time, CommitMetadata("BULK_INSERT", [stat]), schema
    )


def mark_partition(folder: Storage, partition: str, time: str) -> None:
    marker = {"commitTime": time, "partitionDepth": "1"}
    folder.replace(join_path(partition, PARTITION_MARKER), render_properties(marker))


def _describe(partition: str) -> str:
    kinds = (kind for prefix, kind in _INDEX_KINDS.items() if partition.startswith(prefix))
    return f'the {next(kinds, "metadata")} index "{partition}"'


def _first_instant(config: TableConfig, data: ActiveTimeline) -> str:
    if config.version > 6:
        return BEGINNING
    completed = (one.requested for one in data.instants if one.state is InstantState.COMPLETED)
    return max(completed, default="0" * 14) + BUILD_SUFFIX


def _properties(data_config: TableConfig) -> dict[str, str]:
    version = str(data_config.version)
    properties = {
        "hoodie.table.name": f"{data_config.name}_metadata",
        "hoodie.table.type": "MERGE_ON_READ",
        "hoodie.table.version": version,
        "hoodie.table.base.file.format": "HFILE",
        "hoodie.table.recordkey.fields": "key",
        "hoodie.table.timeline.timezone": "UTC" if data_config.utc_timeline else "LOCAL",
        "hoodie.populate.meta.fields": "false",
        "hoodie.datasource.write.drop.partition.columns": "false",
        "hoodie.compaction.payload.class": "org.apache.hudi.metadata.HoodieMetadataPayload",
    }
    if data_config.version == 6:
        properties |= {
            "hoodie.timeline.layout.version": "1",
            "hoodie.archivelog.folder": "archived",
            "hoodie.table.keygenerator.class": (
                "org.apache.hudi.metadata.HoodieTableMetadataKeyGenerator"
            ),
        }
    else:
        properties |= {
            "hoodie.table.initial.version": version,
            "hoodie.timeline.layout.version": "2",
            "hoodie.timeline.path": "timeline",
            "hoodie.timeline.history.path": "history",
            "hoodie.archivelog.folder": "history",
            "hoodie.table.keygenerator.type": "HOODIE_TABLE_METADATA",
            "hoodie.record.merge.mode": "CUSTOM",
            "hoodie.record.merge.strategy.id": "00000000-0000-0000-0000-000000000000",
        }
    return properties | {"hoodie.table.checksum": TableConfig(properties).checksum}
