"""The metadata table, as reads and commits of the data table use it.

A read calls `list_files`. A write calls `prepare` before it begins, `begin_instant` and
`record_instant` as it commits, and `maintain` afterwards.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from hudi_flight_engine.config.table_config import TableConfig
from hudi_flight_engine.errors import ConflictError, CorruptError
from hudi_flight_engine.metadata.compaction import (
    compact_files_partition,
    deltas_since_compaction,
    resolve_pending_compactions,
)
from hudi_flight_engine.metadata.files_partition import (
    FileSizes,
    ListingChanges,
    files_by_partition,
)
from hudi_flight_engine.metadata.partitions import (
    FILES,
    check_droppable,
    declared_indexes,
    store_partition_list,
    supported_indexes,
    unknown_folders,
)
from hudi_flight_engine.metadata.view import (
    MetadataFolder,
    MetadataView,
    lags_behind,
    open_view,
    read_files_slice,
)
from hudi_flight_engine.metadata.writer import (
    create_metadata_table,
    next_completion_time,
    remove_delta_commit,
    write_delta_commit,
)
from hudi_flight_engine.storage.base import Storage
from hudi_flight_engine.timeline.commit_metadata import WriteStat
from hudi_flight_engine.timeline.instants import ActiveTimeline, list_timeline
from hudi_flight_engine.timeline.times import Clock, next_time

COMPACT_AFTER = "hoodie.metadata.compact.max.delta.commits"
_READ_RETRIES = 2


class MetadataTable:
    """The metadata table of one data table. It is long-lived and thread-safe.

    `config` and `timeline` are always the data table's. Every method but `list_files` and
    `open_stored` needs the table's lock. If the table has no metadata table, those that maintain
    one do nothing.
    """

    def __init__(self, storage: Storage, direct: Storage | None = None) -> None:
        """If `storage` buffers a commit's changes, `direct` takes the files too large for that."""
        self.deltas_since_compaction: int | None = None
        """The count that `record_instant` last saw, which spares `maintain` a listing."""
        self.postponed_until = 0
        """How many deltacommits a costly compaction of the indexes is waiting for."""
        self.awaits_compaction = False
        """Whether such a compaction is due, and was left to background maintenance."""
        self._storage = storage
        self._folder = MetadataFolder(storage)
        self._direct_folder = MetadataFolder(direct or storage)
        self._last_view: MetadataView | None = None

    def list_files(self, config: TableConfig, timeline: ActiveTimeline) -> FileSizes | None:
        """Return the data table's files, or None if its folders must be listed instead.

        As a listing would, it may show files of commits that are newer than `timeline`.
        """
        for _ in range(_READ_RETRIES):
            # A file that a cleaner or a rollback removes under us looks like damage.
            with suppress(CorruptError):
                return self._list_files(config, timeline)
            self._last_view = None
        return self._list_files(config, timeline)

    def open(self, config: TableConfig) -> MetadataView | None:
        """Return a view that includes buffered changes, or None if there is no metadata table."""
        return self._open(config, self._folder)

    def open_stored(self, config: TableConfig) -> MetadataView | None:
        """Return a view of only what is stored, without buffered changes."""
        return self._open(config, self._direct_folder)

    def initialize(
        self,
        config: TableConfig,
        timeline: ActiveTimeline,
        files: Mapping[str, Mapping[str, int]],
        now: Clock,
    ) -> TableConfig:
        """Give the table a metadata table that lists `files`, in place of any that it has."""
        check_droppable(config, timeline)
        if config.metadata_partitions:
            config = store_partition_list(self._storage, config, [])
        completion_time = next_time(timeline.greatest_time, now)
        create_metadata_table(self._folder, config, timeline, files, completion_time)
        self._last_view = None
        return store_partition_list(self._storage, config, [FILES])

    def prepare(
        self,
        config: TableConfig,
        timeline: ActiveTimeline,
        maintained: Sequence[str] = (),
        folders: Sequence[str] = (),
    ) -> TableConfig:
        """Before a write, drop the indexes that it will not maintain, or refuse the write.

        `folders` are those of the metadata table, if the caller has listed them already.
        """
        if FILES not in config.metadata_partitions:
            return config
        check_droppable(config, timeline, maintained)
        folders = folders or self._folder.names("")
        unwanted = [*declared_indexes(config, excluding=maintained), *unknown_folders(folders)]
        if not unwanted and FILES in folders:
            return config
        return self.drop(config, timeline, unwanted)

    def drop(
        self, config: TableConfig, timeline: ActiveTimeline, names: Collection[str]
    ) -> TableConfig:
        """Remove partitions from the table's properties, and then delete their files."""
        view = self.open(config)
        if view is None:
            return store_partition_list(self._storage, config, [])
        if not set(names).isdisjoint(declared_indexes(config)):
            remaining = [name for name in config.metadata_partitions if name not in names]
            config = store_partition_list(self._storage, config, remaining)
        self.resolve_compactions(config, timeline, view)
        for name in names:
            self._folder.delete_folder(name)
        return config

    def begin_instant(
        self, config: TableConfig, timeline: ActiveTimeline, instant: str, *, with_indexes: bool
    ) -> MetadataView | None:
        """Make ready to mirror an instant that is about to complete in the data table.

        Returns the view for `record_instant`, or None if there is no metadata table. In between,
        a caller that passed `with_indexes` writes the instant's logs to the indexes.
        """
        view = self.open(config)
        if view is None:
            return None
        maintained = supported_indexes(config) if with_indexes else []
        if added_since := declared_indexes(config, excluding=maintained):
            raise ConflictError(f"another writer added {added_since[0]} to the metadata table")
        view = self.resolve_compactions(config, timeline, view)
        view = view.prefetch_listings([FILES, *maintained])
        # Only a compaction is attempted twice, and the statistics of lost files do no harm.
        return view.reload() if remove_delta_commit(view, instant) else view

    def record_instant(
        self,
        view: MetadataView,
        instant: str,
        changes: ListingChanges,
        now: Clock,
        index_stats: Sequence[WriteStat] = (),
    ) -> None:
        """Commit the files that an instant adds and removes, and its logs in the indexes."""
        completion_time = next_completion_time(instant, view, now)
        write_delta_commit(view, instant, changes, completion_time, index_stats)
        self.deltas_since_compaction = len(deltas_since_compaction(view)) + 1

    def roll_back(self, config: TableConfig, instant: str) -> None:
        """Remove an instant that never completed, before it leaves the data table's timeline."""
        if view := self.open(config):
            remove_delta_commit(view, instant, supported_indexes(config))

    def maintain(self, config: TableConfig, timeline: ActiveTimeline, now: Clock) -> None:
        """After a commit to a table with no indexes, compact the metadata table if that is due."""
        counted, self.deltas_since_compaction = self.deltas_since_compaction, None
        if counted is not None and counted < compaction_interval(config):
            return
        view = self.open(config)
        # Hudi takes a compaction to cover every partition, and this one covers only `files`.
        if view is None or declared_indexes(config):
            return
        view = self.resolve_compactions(config, timeline, view)
        if len(deltas_since_compaction(view)) >= compaction_interval(config):
            timeline = list_timeline(self._storage, config, timeline)
            completion_time = next_completion_time(timeline.greatest_time, view, now)
            compact_files_partition(view, timeline, compaction_interval(config), completion_time)

    def resolve_compactions(
        self, config: TableConfig, timeline: ActiveTimeline, view: MetadataView
    ) -> MetadataView:
        """Finish or remove the compactions that are pending, and return the view after that."""
        indexes = supported_indexes(config)
        return resolve_pending_compactions(view, timeline, indexes, self._direct_folder)

    def clear_cache(self) -> None:
        """Drop the decoded files, so that the next use reads them again."""
        self._last_view = None

    def _open(self, config: TableConfig, folder: Storage) -> MetadataView | None:
        if FILES not in config.metadata_partitions:
            return None
        view = self._last_view = open_view(folder, self._last_view)
        return view

    def _list_files(self, config: TableConfig, timeline: ActiveTimeline) -> FileSizes | None:
        view = self.open(config)
        if view is None or lags_behind(view, timeline):
            return None
        return files_by_partition(read_files_slice(view, timeline, view.latest))


def compaction_interval(config: TableConfig) -> int:
    """Return the number of deltacommits after which the metadata table is compacted."""
    return max(1, config.number(COMPACT_AFTER, 10))
