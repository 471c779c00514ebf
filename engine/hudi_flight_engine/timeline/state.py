"""The current state of a table, kept up to date by applying only what has changed.

Each request reads the properties and lists the timeline, and then reads just the new commits.
Archival and cleaning do not rebuild the state. The files that archived commits superseded are
dropped from it, so a commit costs the same however much history is kept; a read that goes further
back begins at a file manifest, or else lists the folders.
"""

import logging
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial

from hudi_flight_engine.config.table_config import CREATED_HERE, TableConfig
from hudi_flight_engine.errors import CorruptError, UnsupportedError
from hudi_flight_engine.runtime.cache import cached_property
from hudi_flight_engine.runtime.forking import init_per_process
from hudi_flight_engine.runtime.threads import concurrent_map, concurrent_pair
from hudi_flight_engine.storage.base import Storage
from hudi_flight_engine.storage.cached import disk_cache_of
from hudi_flight_engine.timeline.archive import Archive
from hudi_flight_engine.timeline.commit_metadata import SCHEMA_WITH_IDS, CommitMetadata
from hudi_flight_engine.timeline.extended_history import ExtendedHistory
from hudi_flight_engine.timeline.file_manifests import replay_files
from hudi_flight_engine.timeline.file_system_view import (
    FileListing,
    FileSlice,
    FileSystemView,
    extend_slices,
    list_folders,
    list_without_orphans,
)
from hudi_flight_engine.timeline.history import SequenceFinder, Sequences, TableHistory
from hudi_flight_engine.timeline.instants import (
    CLEAN,
    RESTORE,
    ROLLBACK,
    ActiveTimeline,
    Instant,
    MissingInstantError,
    list_timeline,
    load_config_and_timeline,
    parse_instant,
)
from hudi_flight_engine.timeline.table_properties import ConfigLoader
from hudi_flight_engine.timeline.times import TimelineZone, ZoneFinder

FileLister = Callable[[TableConfig, ActiveTimeline], FileListing | None]
"""Lists a table's files from its metadata table. It returns None if it cannot."""

SCHEMA_FOLDER = ".hoodie/.schema"

_ATTEMPTS = 5

_log = logging.getLogger(__name__)


class SchemaFolder:
    """The listing of `SCHEMA_FOLDER`, made on first use. States share it until it may differ."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._names: list[str] | None = None

    def names(self) -> list[str]:
        if self._names is None:
            self._names = self._storage.names(SCHEMA_FOLDER)
        return self._names


@dataclass(frozen=True, eq=False)
class TableState:
    """A table's configuration, timeline and files, as one request found them."""

    storage: Storage
    config: TableConfig
    history: TableHistory
    files: FileSystemView
    """The committed files, less those that archived commits superseded, so that it stays small."""
    is_from_commits: bool
    """Whether commits named every one of `files`, so that none comes from a listing."""
    schema_folder: SchemaFolder
    incarnation: object
    """The table's identity in cache keys. One that is dropped and made again gets a new one."""
    sequence_finder: SequenceFinder
    zone_finder: ZoneFinder
    staged_paths: Mapping[str, str] = field(default_factory=dict)
    """In a transaction's workspace: where its own data files lie, by their paths in the table."""

    @property
    def timeline(self) -> ActiveTimeline:
        return self.history.timeline

    @cached_property
    def sequences(self) -> Sequences:
        """Each writer's last committed sequence."""
        return self.sequence_finder.find(self.history)

    @cached_property
    def zone(self) -> TimelineZone:
        return self.zone_finder.find(self.config, self.history)

    @cached_property
    def latest_slices(self) -> dict[str, list[FileSlice]]:
        """A cache of the latest file slices by partition, shared by the snapshots that need it."""
        return {}

    @cached_property
    def files_with_archive(self) -> FileSystemView:
        """A view that also has the files, cleaned or not, that archived commits wrote."""
        return self.files_in(self.list_archived_files(), self.history.archived_commits())

    def extended_history(self) -> ExtendedHistory:
        """Read which times can be read, and what is stored for them beyond Hudi's history."""
        return ExtendedHistory.load(self.storage, self.history)

    def list_archived_files(self) -> FileListing:
        """List the folders, unless the table has never been archived and so commits name all."""
        if _has_no_archive(self.history):
            return {}
        return list_without_orphans(self.storage, self.history, partial(list_folders, self.storage))

    def files_in(self, listed: FileListing, archived: Iterable[Instant] = ()) -> FileSystemView:
        """Build a view from a listing, the active commits and these archived ones."""
        commits = [*reversed(list(archived)), *self.timeline.commits.values()]
        found = FileSystemView.from_listing(listed, self.timeline.start)
        return found.with_commits(_with_metadata(self.history, commits))

    def history_now(self) -> TableHistory:
        """List the timeline again, and return the history as it is by now."""
        timeline = list_timeline(self.storage, self.config, self.timeline)
        if timeline is self.timeline:
            return self.history
        return TableHistory(self.storage, self.config, timeline, self.history)


class StateLoader:
    """Loads a table's state, reusing all that it can of the last one. Threads share it."""

    def __init__(
        self,
        storage: Storage,
        list_files: FileLister,
        on_commit: Callable[[object, CommitMetadata], None] = lambda incarnation, commit: None,
    ) -> None:
        """`on_commit` is told of each new commit, with the table's incarnation, to evict caches."""
        self._on_commit = on_commit
        self._storage = storage
        self._list_files = list_files
        self.configs = ConfigLoader(storage)
        self._config: TableConfig | None = None
        self._state: TableState | None = None
        self.incarnations: list[object] = []
        """Those under which the cache may have entries, the present one last."""
        init_per_process(self._init_lock)

    def _init_lock(self) -> None:
        self._lock = threading.Lock()

    @property
    def last_seen(self) -> TableState | None:
        """The state that was loaded last, with no request to storage."""
        return self._state

    def read_config(self) -> TableConfig:
        """Read the configuration. Raises unless there is a table that can be read."""
        self._config = self.configs.load()
        return self._config

    def current(self) -> TableState:
        """Load the state, with all that any writer has committed by now."""
        with self._lock:
            attempts_left = _ATTEMPTS
            while True:
                try:
                    self._state = self._load(self._state)
                    return self._state
                except MissingInstantError:
                    attempts_left -= 1
                    if not attempts_left:
                        raise

    def after_commit(self, instant: Instant, commit: CommitMetadata) -> TableState:
        """Add a commit that we have just made to the state, which saves reading it back."""
        if disk_cache := disk_cache_of(self._storage):
            disk_cache.commit(commit.paths)
        with self._lock:
            if (old := self._state) and instant.requested in old.timeline.pending:
                names = old.timeline.names | {instant.file_name}
                timeline = ActiveTimeline(old.timeline.folder, names, old.timeline)
                self._state = self._build_state(old, old.config, timeline, {instant: commit})
                return self._state
        return self.current()

    def forget_failed(self, time: str) -> None:
        """Drop the cached state if it may hold the files of this failed write.

        Once archival has passed a failed write, a listing takes its late files for data.
        """
        with self._lock:
            if self._state and self._state.timeline.is_archived(time):
                self._state = None

    def _load(self, old: TableState | None) -> TableState:
        known = old.timeline if old else None
        config, timeline = load_config_and_timeline(
            self._storage, self.read_config, self._config, known
        )
        if old and timeline is old.timeline and config == old.config:
            return old
        archive = Archive(self._storage, config, old.history.archive if old else None)
        # Files of instants that are archived already must not count as active.
        left_behind = {commit.file_name for commit in archive.left_behind(timeline)}
        if stale := archive.stale_files(timeline) | left_behind:
            timeline = ActiveTimeline(timeline.folder, timeline.names - stale, timeline)
        if old and not old.timeline.commits.keys() & timeline.commits.keys():
            old = None  # with no commit in common, it may be another table by now
        # On a disk, another table's folder may have taken its place between those two reads.
        if old is None and self._storage.is_local and self.read_config() != config:
            raise MissingInstantError("the table was replaced while it was being read")
        return self._build_state(old, config, timeline, {})

    def _build_state(
        self,
        old: TableState | None,
        config: TableConfig,
        timeline: ActiveTimeline,
        contents: Mapping[Instant, CommitMetadata],
    ) -> TableState:
        """Extend the `old` state to a new timeline where that is possible, or else start afresh.

        `contents` has the metadata of commits that need not be read.
        """
        history = TableHistory(self._storage, config, timeline, old.history if old else None)
        history.remember(contents)
        schema_folder = SchemaFolder(self._storage)
        is_continued = old is not None and _is_continuation(old.timeline, timeline)
        if old and is_continued:
            added = [
                one for time, one in timeline.commits.items() if time not in old.timeline.commits
            ]
            new = self._read_commits(history, added)
            files, is_from_commits = old.files, old.is_from_commits
            for _, commit in new:
                self._on_commit(old.incarnation, commit)
            if not any(SCHEMA_WITH_IDS in commit.extra for _, commit in new):
                schema_folder = old.schema_folder
        else:
            fetch = partial(self._read_commits, history, list(timeline.commits.values()))
            new, _ = concurrent_pair(self._storage, fetch, schema_folder.names)
            if replayed := self._replay_archived_commits(config, history):
                files, is_from_commits = replayed, True
                new = [(time, commit) for time, commit in new if time >= timeline.start]
            else:
                listed = self._list_archived_files(config, history)
                files = FileSystemView.from_listing(listed, timeline.start)
                is_from_commits = _has_no_archive(history)
        files = files.with_commits(new)
        has_same_start = old is not None and is_continued and old.timeline.start == timeline.start
        if not has_same_start:
            files = files.without_superseded(history)
        incarnation = old.incarnation if old else object()
        if old is None:
            self.incarnations.append(incarnation)
        state = TableState(
            self._storage,
            config,
            history,
            files,
            is_from_commits,
            schema_folder,
            incarnation=incarnation,
            sequence_finder=old.sequence_finder if old else SequenceFinder(self._storage),
            zone_finder=old.zone_finder if old else ZoneFinder(self._storage),
        )
        if old and has_same_start and config == old.config:
            state.latest_slices.update(extend_slices(old.latest_slices, new, files))
        return state

    def _read_commits(
        self, history: TableHistory, commits: list[Instant]
    ) -> list[tuple[str, CommitMetadata]]:
        concurrent_map(self._storage, history.commit, commits)
        return _with_metadata(history, commits)

    def _replay_archived_commits(
        self, config: TableConfig, history: TableHistory
    ) -> FileSystemView | None:
        """Find the files from before the active timeline with no listing, if that is possible."""
        start = history.timeline.start
        if not start or CREATED_HERE not in config.properties or _has_no_archive(history):
            return None
        return replay_files(
            self._storage, history, start, lambda one: one.requested < start, lambda _: True
        )

    def _list_archived_files(self, config: TableConfig, history: TableHistory) -> FileListing:
        if _has_no_archive(history):
            return {}
        try:
            listed = self._list_files(config, history.timeline)
        except (CorruptError, UnsupportedError) as error:
            _log.warning("the folders of %s are listed, since %s", config.name, error)
            listed = None
        if listed is None:
            listed = list_without_orphans(
                self._storage, history, partial(list_folders, self._storage)
            )
        _check_not_cleaned_meanwhile(self._storage, config, history)
        return listed


def _has_no_archive(history: TableHistory) -> bool:
    """Whether the table's first commit is still active, so that commits name every file."""
    timeline = history.timeline
    return bool(timeline.start) and history.commit(timeline.commits[timeline.start]).is_first


def _is_continuation(old: ActiveTimeline, new: ActiveTimeline) -> bool:
    """Whether commits were only added, or archived after `old` had shown them."""
    if new.start != old.start and not (new.start > old.start and new.start in old.commits):
        return False
    gone = filter(None, map(parse_instant, old.names - new.names))
    return (
        all(new.is_archived(one.requested) for one in gone if one.is_commit)
        and not any(new.is_archived(time) for time in old.pending)
        and set(new.of_action(ROLLBACK, RESTORE)) <= set(old.of_action(ROLLBACK, RESTORE))
    )


def _check_not_cleaned_meanwhile(
    storage: Storage, config: TableConfig, history: TableHistory
) -> None:
    """Raise if a listing may lack files whose successors our timeline does not show yet."""
    timeline = history.timeline
    now = list_timeline(storage, config, timeline)
    if set(now.of_action(CLEAN)) <= set(timeline.instants):
        return
    retained = TableHistory(storage, config, now, history).earliest_retained
    if not retained or not timeline.is_committed(retained):
        raise MissingInstantError("the table was cleaned while its files were being listed")


def _with_metadata(
    history: TableHistory, commits: Iterable[Instant]
) -> list[tuple[str, CommitMetadata]]:
    return [(commit.requested, history.commit(commit)) for commit in commits]
