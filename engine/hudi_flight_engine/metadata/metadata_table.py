"""The metadata table, as reads and commits use it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress

from hudi_flight_engine.config.table_config import TableConfig
from hudi_flight_engine.errors import ConflictError, CorruptError
from hudi_flight_engine.metadata import compaction, partitions
from hudi_flight_engine.metadata.files_partition import (
    FileSizes,
    files_by_partition,
    listing_changes,
)
from hudi_flight_engine.metadata.partitions import FILES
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
    """Long-lived and thread-safe. Only `list_files` and `open_stored` need no lock.

    `config` and `timeline` are always the data table's. Without a metadata table in use, the
    methods that maintain one do nothing.
    """

    def __init__(self, storage: Storage, direct: Storage | None = None) -> None:
        """Where `storage` is the draft of a decision, `direct` takes files too large for one."""
        self._storage = storage
        self._folder = MetadataFolder(storage)
        self._direct = MetadataFolder(direct or storage)
        self._last_view: MetadataView | None = None
        self.known_deltas: int | None = None
        """Deltacommits since the last compaction, from `record`, to spare `maintain` a listing."""
        self.put_off_until = 0
        """How many of them a costly compaction of the indexes was last found to need."""
        self.awaits_compaction = False
        """That such a compaction is due, and was left to background maintenance."""

    def list_files(self, config: TableConfig, timeline: ActiveTimeline) -> FileSizes | None:
        """None if the folders must be listed instead.

        As a listing would, it may show files of commits that are newer than `timeline`.
        """
        for _ in range(_READ_RETRIES):
            # A file that a cleaner or a rollback removes under us looks like damage.
            with suppress(CorruptError):
                return self._list_files(config, timeline)
            self._last_view = None
        return self._list_files(config, timeline)

    def prepare(
        self,
        config: TableConfig,
        timeline: ActiveTimeline,
        kept: Sequence[str] = (),
        present: Sequence[str] = (),
    ) -> TableConfig:
        """Before a write that keeps these indexes up: drop the others, or refuse.

        `present` is what its folder holds, if the caller has listed that.
        """
        if FILES not in config.metadata_partitions:
            return config
        partitions.check_droppable(config, timeline, kept)
        others = partitions.declared_indexes(config, kept)
        present = present or self._folder.names("")
        if not others and FILES in present and not partitions.unknown_folders(present):
            return config
        return self.drop(config, timeline, [*others, *partitions.unknown_folders(present)])

    def drop(
        self, config: TableConfig, timeline: ActiveTimeline, names: Collection[str]
    ) -> TableConfig:
        """Unlist partitions, and delete them."""
        view = self.open(config)
        if view is None:
            return partitions.store_partition_list(self._storage, config, [])
        if not set(names).isdisjoint(partitions.declared_indexes(config)):
            left = [name for name in config.metadata_partitions if name not in names]
            config = partitions.store_partition_list(self._storage, config, left)
        self.settled(config, timeline, view)
        for name in names:
            self._folder.delete_folder(name)
        return config

    def record(
        self,
        config: TableConfig,
        timeline: ActiveTimeline,
        instant: str,
        added: Mapping[str, Mapping[str, int]],
        removed: Mapping[str, Collection[str]],
        now: Clock,
        write_indexes: Callable[[MetadataView], Sequence[WriteStat]] | None = None,
    ) -> None:
        """Just before `instant` completes: note its files, in place of any earlier attempt's."""
        view = self.open(config)
        if view is None:
            return
        kept = partitions.supported_indexes(config) if write_indexes else []
        if added_since := partitions.declared_indexes(config, kept):
            raise ConflictError(f"another writer added {added_since[0]} to the metadata table")
        changes = listing_changes(added, removed)
        view = self.settled(config, timeline, view).listed_ahead([FILES, *kept])
        # Only a compaction is attempted twice, and the statistics of lost files do no harm.
        if remove_delta_commit(view, instant):
            view = view.relisted()
        indexed = write_indexes(view) if write_indexes else ()
        write_delta_commit(
            view, instant, changes, next_completion_time(instant, view, now), indexed
        )
        self.known_deltas = len(compaction.deltas_since_compaction(view)) + 1

    def undo(self, config: TableConfig, instant: str) -> None:
        """Forget an instant that never completed, before it leaves the data table's timeline."""
        if view := self.open(config):
            remove_delta_commit(view, instant, partitions.supported_indexes(config))

    def initialize(
        self,
        config: TableConfig,
        timeline: ActiveTimeline,
        files: Mapping[str, Mapping[str, int]],
        now: Clock,
    ) -> TableConfig:
        """Give the table a metadata table that holds `files`, in place of any that it has."""
        partitions.check_droppable(config, timeline)
        if config.metadata_partitions:
            config = partitions.store_partition_list(self._storage, config, [])
        completion_time = next_time(timeline.greatest_time, now)
        create_metadata_table(self._folder, config, timeline, files, completion_time)
        self._last_view = None
        return partitions.store_partition_list(self._storage, config, [FILES])

    def maintain(self, config: TableConfig, timeline: ActiveTimeline, now: Clock) -> None:
        """After a commit to a table with no indexes: compact when it is due."""
        known_deltas, self.known_deltas = self.known_deltas, None
        if known_deltas is not None and known_deltas < compaction_interval(config):
            return
        view = self.open(config)
        # Hudi takes a compaction to cover every partition, and this one covers only `files`.
        if view is None or partitions.declared_indexes(config):
            return
        view = self.settled(config, timeline, view)
        if len(compaction.deltas_since_compaction(view)) >= compaction_interval(config):
            timeline = list_timeline(self._storage, config, timeline)
            completion_time = next_completion_time(timeline.greatest_time, view, now)
            compaction.compact_files_partition(
                view, timeline, compaction_interval(config), completion_time
            )

    def forget(self) -> None:
        """Drop the files that were decoded, so that the next use reads them again."""
        self._last_view = None

    def open(self, config: TableConfig) -> MetadataView | None:
        return self._open(config, self._folder)

    def open_stored(self, config: TableConfig) -> MetadataView | None:
        """Without what a decision that is being drafted has written."""
        return self._open(config, self._direct)

    def settled(
        self, config: TableConfig, timeline: ActiveTimeline, view: MetadataView
    ) -> MetadataView:
        return compaction.resolve_pending_compactions(
            view, timeline, partitions.supported_indexes(config), self._direct
        )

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
    return max(1, config.number(COMPACT_AFTER, 10))
