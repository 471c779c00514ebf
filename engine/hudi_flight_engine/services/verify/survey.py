"""One look at a table's timeline, metadata table and folders, while writers go on."""

from dataclasses import replace

from hudi_flight_engine.errors import CorruptError, UnsupportedError
from hudi_flight_engine.metadata import MetadataTable
from hudi_flight_engine.metadata.folder import MetadataFolder
from hudi_flight_engine.metadata.view import FILES, open_view
from hudi_flight_engine.runtime.cache import cached_property
from hudi_flight_engine.storage.base import Storage, join_path
from hudi_flight_engine.timeline.files import AnyFile, Listed, list_folders
from hudi_flight_engine.timeline.instants import CLEAN, RESTORE, ROLLBACK, State
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.timeline.state import StateLoader, TableState

_REMOVERS = CLEAN, RESTORE, ROLLBACK


class Survey:
    """The listings lie between two readings of the timeline, and only what both bear out counts.

    Nothing comes from a cache, which would hide what has happened to a file since.
    """

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        loader = StateLoader(storage, list_files=lambda config, timeline: None)
        self.before = _with_archive(loader.current())
        self.indexed = _metadata_listing(self.before)
        """None if there is no metadata table."""
        self.folders = list_folders(storage)
        self.after = _with_archive(loader.current())
        self.snapshot = Snapshot(self.before)
        self.sizes = sizes_by_path(self.folders)

    @cached_property
    def committed(self) -> dict[str, AnyFile]:
        """Every file that a commit wrote, cleaned or not."""
        return _files(self.before)

    @cached_property
    def in_use(self) -> dict[str, AnyFile]:
        """The files of the latest snapshot."""
        still = {file.path for one in Snapshot(self.after).all_slices() for file in one.files}
        files = (file for one in self.snapshot.all_slices() for file in one.files)
        return {file.path: file for file in files if file.path in still}

    @cached_property
    def known(self) -> dict[str, AnyFile]:
        """Also has the files of commits that were made meanwhile."""
        return self.committed | _files(self.after)

    @cached_property
    def was_cleaned(self) -> bool:
        instants = [*self.after.timeline.instants, *self.after.history.archive.instants]
        return any(instant.action in _REMOVERS for instant in instants)

    @cached_property
    def is_being_cleaned(self) -> bool:
        removals = self.after.timeline.of_action(*_REMOVERS)
        is_pending = any(instant.state is not State.COMPLETED for instant in removals)
        return is_pending or removals != self.before.timeline.of_action(*_REMOVERS)

    def was_pending(self, time: str) -> bool:
        return time in self.before.timeline.pending or time in self.after.timeline.pending


def sizes_by_path(listed: Listed) -> dict[str, int]:
    return {
        join_path(folder, name): size
        for folder, sizes in listed.items()
        for name, size in sizes.items()
    }


def _with_archive(state: TableState) -> TableState:
    return replace(state, files=state.files_with_archive)


def _files(state: TableState) -> dict[str, AnyFile]:
    return {file.path: file for name in state.files.partitions for file in state.files.of(name)}


def _metadata_listing(state: TableState) -> Listed | CorruptError | UnsupportedError | None:
    if FILES not in state.config.metadata_partitions:
        return None
    try:
        if open_view(MetadataFolder(state.storage), None) is None:
            return None  # Spark lists the folders then
        listed = MetadataTable(state.storage).list_files(state.config, state.timeline)
    except (CorruptError, UnsupportedError) as error:
        return error
    if listed is None:
        return CorruptError("the metadata table lacks a commit, whose rows Spark will miss")
    return listed
