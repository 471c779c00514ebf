"""A store in memory, and one server's failing connection to it."""

from contextlib import contextmanager
from enum import Enum
from typing import NamedTuple

import pyarrow as pa

from hudi_flight_engine.errors import StorageError
from hudi_flight_engine.storage.base import FolderListing, TaggedBytes, join_path

WRITING_VERBS = ("create", "replace", "touch", "output", "copy", "delete", "swap")


class Fault(Enum):
    CRASH = "the server dies, and the request is never sent"
    FAILURE = "the request fails with no effect"
    LOST_REPLY = "the request takes effect, and is reported to have failed"
    DUPLICATE = "the request is sent twice, and the second reply comes back"
    PAUSE = "the server stops for longer than a lease, and then sends the request"
    LONG_PAUSE = "the same, for longer than a heartbeat lasts"
    EXCEPTION = "an exception that no code expects is raised, and the request is never sent"
    LATE_EXCEPTION = "the same, after the request has taken effect"
    TORN_LISTING = "other requests come between the two pages of a listing"


class Crash(BaseException):
    """Clean-up code still runs, but its requests never reach the store."""


class UnexpectedError(MemoryError):
    """Stands for any exception that is neither the engine's nor the system's."""


class File(NamedTuple):
    data: bytes
    modified: object
    tag: str


class Store:
    def __init__(self, clock, files=()):
        self.files = dict(files)
        self.clock = clock
        self.created = []
        """Paths in the order in which they appeared."""
        self._writes = max((int(file.tag) for file in self.files.values()), default=0)

    def put(self, path, data):
        if path not in self.files:
            self.created.append(path)
        self._writes += 1
        self.files[path] = File(data, self.clock(), str(self._writes))
        return self.files[path].tag

    def put_if(self, path, data, tag):
        found = self.files.get(path)
        return self.put(path, data) if (found and found.tag) == tag else None

    def under(self, folder):
        prefix = join_path(folder, "")
        return sorted(path[len(prefix) :] for path in self.files if path.startswith(prefix))

    def listing(self, folder):
        prefix, paths = join_path(folder, ""), self.under(folder)
        sizes = {one: len(self.files[prefix + one].data) for one in paths if "/" not in one}
        return FolderListing(sizes, sorted({one.partition("/")[0] for one in paths if "/" in one}))


class Connection:
    """A `Storage`. `before(verb, path)` may let others run first, and returns a fault or None."""

    def __init__(self, store, before=lambda verb, path: None, *, is_local=False, rewrite_seconds=0):
        """With `rewrite_seconds`, the lock is used as on GCS. The limit itself is not simulated."""
        self.is_local = is_local
        self.rewrite_seconds = rewrite_seconds
        self.uri = "s3://simulated/t"
        self._store = store
        self._before = before
        self._has_crashed = False

    def check_safe_to_write(self):
        """It honours conditions."""

    def names(self, folder):
        found = self.listing(folder)
        return [*found.files, *found.folders]

    def listing(self, folder):
        fault = self._send("list", folder)
        first = self._store.listing(folder)
        if fault is not Fault.TORN_LISTING or not first.files:
            return first
        self._send("page", folder)
        last_of_page = list(first.files)[-1]
        rest = self._store.listing(folder).files.items()
        later = {name: size for name, size in rest if name > last_of_page}
        return FolderListing(first.files | later, first.folders)

    def read(self, path):
        if found := self._get(path):
            return found.data
        raise FileNotFoundError(path)

    def read_ranges(self, path, spans):
        data = self.read(path)
        return [data[span.start : span.end] for span in spans]

    def open(self, path):
        return pa.BufferReader(self.read(path))

    def modified(self, path):
        found = self._get(path)
        return found and found.modified

    def load(self, path):
        found = self._get(path)
        return found and TaggedBytes(found.data, found.tag)

    def create(self, path, data, *, durable=True):
        if not self._write("create", path, lambda: self._store.put_if(path, data, None)):
            raise FileExistsError(path)

    def create_copies(self, paths, data):
        for path in paths:
            self._write("create", path, lambda path=path: self._store.put_if(path, data, None))

    def swap(self, path, data, tag, *, durable=False):
        return self._write("swap", path, lambda: self._store.put_if(path, data, tag))

    def replace(self, path, data):
        self._write("replace", path, lambda: self._store.put(path, data))

    def touch(self, path):
        self._write("touch", path, lambda: self._store.put(path, b""))

    @contextmanager
    def output(self, path, *, durable=True):
        file = pa.BufferOutputStream()
        yield file
        data = file.getvalue().to_pybytes()
        if self.is_local:
            self._write("output", path, lambda: self._store.put(path, data[: len(data) // 2]))
        self._write("output", path, lambda: self._store.put(path, data))

    def sync(self, paths):
        """Power cuts are not simulated."""

    def delete(self, paths):
        for path in reversed(list(paths)):  # no order is promised
            self._write("delete", path, lambda path=path: self._store.files.pop(path, None))

    def move(self, targets):
        def copy(path):
            if found := self._store.files.get(path):
                self._store.put(targets[path], found.data)

        for path in targets:
            self._write("copy", path, lambda path=path: copy(path))
        self.delete(targets)

    def delete_folder(self, folder):
        self._send("list", folder)
        self.delete(join_path(folder, path) for path in self._store.under(folder))

    def _get(self, path):
        self._send("read", path)
        return self._store.files.get(path)

    def _write(self, verb, path, effect):
        fault = self._send(verb, path)
        result = effect()
        if fault is Fault.LOST_REPLY:
            raise StorageError(f"cannot {verb} {path}: no reply")
        if fault is Fault.LATE_EXCEPTION:
            raise UnexpectedError
        if fault is Fault.DUPLICATE:
            self._send("repeat", path)
            return effect()
        return result

    def _send(self, verb, path):
        fault = Fault.CRASH if self._has_crashed else self._before(verb, path)
        if fault is Fault.CRASH:
            self._has_crashed = True
            raise Crash
        if fault is Fault.FAILURE:
            raise StorageError(f"cannot {verb} {path}: refused")
        if fault is Fault.EXCEPTION:
            raise UnexpectedError
        return fault
