"""A data table that is only a timeline, beside a model of the files that it should list."""

import copy
from datetime import UTC, datetime, timedelta

from hudi_flight_engine.config.properties_file import parse_properties
from hudi_flight_engine.config.table_config import TableConfig
from hudi_flight_engine.format.file_names import LogName
from hudi_flight_engine.format.log_blocks import Header, frame_block
from hudi_flight_engine.metadata.files_partition import listing_changes
from hudi_flight_engine.metadata.metadata_table import MetadataTable
from hudi_flight_engine.metadata.view import MetadataFolder, open_view, path_in_files
from hudi_flight_engine.storage.local import LocalStorage
from hudi_flight_engine.timeline.instants import (
    COMMIT,
    DELTA_COMMIT,
    Instant,
    InstantState,
    completed_instant,
    delete_pending_instant,
    list_timeline,
    write_instant,
)
from hudi_flight_engine.timeline.table_properties import load_config, read_properties, store_config
from hudi_flight_engine.timeline.times import format_time, next_time

COMPACT_AFTER = "hoodie.metadata.compact.max.delta.commits"
PARTITIONS = "hoodie.table.metadata.partitions"


class Crash(BaseException):
    pass


class WatchedStorage(LocalStorage):
    """Notes what is read, and crashes once `writes_left` runs out. It skips syncing, for speed."""

    def __init__(self, root):
        super().__init__(root)
        self.root = root
        self.reads = []
        self.writes_left = None

    def read(self, path):
        self.reads.append(path)
        return super().read(path)

    def create(self, path, data, *, durable=True):
        if (self.root / path).exists():
            raise FileExistsError(path)
        self.replace(path, data)

    def replace(self, path, data):
        self._count_write()
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_bytes(data)

    def touch(self, path):
        self.replace(path, b"")

    def delete(self, paths):
        for path in paths:
            self._count_write()
            super().delete([path])

    def delete_folder(self, folder):
        self._count_write()
        super().delete_folder(folder)

    def _count_write(self):
        if self.writes_left == 0:
            self.writes_left = None
            raise Crash
        if self.writes_left:
            self.writes_left -= 1


class FakeDataTable:
    def __init__(self, root, version, *, initialize=True):
        self.version = version
        self.storage = WatchedStorage(root)
        self.folder = MetadataFolder(self.storage)
        self.files_folder = root / ".hoodie/metadata/files"
        self.metadata = MetadataTable(self.storage)
        self.model = {}
        self.tick = timedelta(seconds=1)
        self._moment = datetime(2030, 1, 1, tzinfo=UTC)
        properties = {
            "hoodie.table.name": "trips",
            "hoodie.table.type": "COPY_ON_WRITE",
            "hoodie.record.merge.mode": "COMMIT_TIME_ORDERING",
            "hoodie.table.version": str(version),
            "hoodie.table.timeline.timezone": "UTC",
        }
        store_config(self.storage, properties)
        if initialize:
            self.metadata.initialize(*self.state(), {}, self.now)

    def now(self):
        self._moment += self.tick
        return self._moment

    def state(self):
        config = load_config(self.storage)
        return config, list_timeline(self.storage, config)

    def set(self, properties):
        store_config(self.storage, load_config(self.storage).properties | properties)

    def view(self):
        return open_view(self.folder, None)

    def listed(self):
        """What a long-lived reader lists, which a new one must list too."""
        files = self.metadata.list_files(*self.state())
        assert files == MetadataTable(self.storage).list_files(*self.state())
        return files

    def begin(self, action=COMMIT):
        pending = Instant(self._new_time(), action, InstantState.REQUESTED)
        write_instant(self.storage, load_config(self.storage), pending)
        return pending

    def record(self, pending, added, removed=None, now=None):
        time = pending.requested
        if view := self.metadata.begin_instant(*self.state(), time, with_indexes=False):
            changes = listing_changes(added, removed or {})
            self.metadata.record_instant(view, time, changes, now or self.now)

    def complete(self, pending, added=None, removed=None):
        config = load_config(self.storage)
        write_instant(self.storage, config, completed_instant(pending, self._new_time(), config))
        for partition, sizes in copy.deepcopy(added or {}).items():
            self.model.setdefault(partition, {}).update(sizes)
        for partition, names in (removed or {}).items():
            for name in names:
                del self.model[partition][name]

    def roll_back(self, pending):
        config = load_config(self.storage)
        self.metadata.roll_back(config, pending.requested)
        delete_pending_instant(self.storage, config, pending)

    def maintain(self):
        self.metadata.maintain(*self.state(), self.now)

    def commit(self, added=None, removed=None, *, maintain=True):
        """By default, of one new file."""
        self.metadata.prepare(*self.state())
        pending = self.begin()
        added = {"p": {f"file-{pending.requested}": 1}} if added is None else added
        self.record(pending, added, removed)
        self.complete(pending, added, removed)
        if maintain:
            self.maintain()
        return pending.requested

    def foreign_commit(self, kind, content, header=None):
        """A commit of both tables with a block that only Spark would write."""
        view, pending = self.view(), self.begin()
        time = pending.requested
        self.add_log(time, frame_block(kind, {Header.INSTANT: time, **(header or {})}, content))
        delta = completed_instant(
            Instant(time, DELTA_COMMIT, InstantState.INFLIGHT), time, view.config
        )
        write_instant(self.folder, view.config, delta)
        self.complete(pending)
        return time

    def add_log(self, time, content):
        view = self.view()
        name = LogName(view.file_id, time)
        if self.version == 6:
            name = LogName(view.file_id, view.latest.base_instant, len(view.latest.logs) + 1)
        self.folder.create(path_in_files(name), content)

    def upgrade(self):
        """From version 6 to 9, as Spark does it: completion times come from the files' ages."""
        for storage in (self.folder, self.storage):
            config = TableConfig(parse_properties(read_properties(storage)))
            old = list_timeline(storage, config)
            config = store_config(storage, config.properties | {"hoodie.table.version": "9"})
            for instant in old.commits.values():
                moved = completed_instant(instant, format_time(self.now()), config)
                write_instant(storage, config, moved, storage.read(old.path(instant)))
            storage.delete(f"{old.folder}/{name}" for name in old.names)
        self.version = 9

    def last_log(self):
        return self.files_folder / str(self.view().latest.logs[-1])

    def _new_time(self):
        return next_time(self.state()[1].greatest_time, self.now)
