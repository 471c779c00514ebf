"""A fault at each write of a drop, a restore, a rename and the like, in an object store.

Meanwhile one server writes to the table, and another reads it under each of its names. Then the
call is repeated. A table must never be seen in part, and must keep every acknowledged row.
"""

import itertools
import random
from collections.abc import Callable
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import NamedTuple
from unittest.mock import patch

import pyarrow as pa

from hudi_flight.protocol.requests import TableSettings
from hudi_flight_engine import Runtime
from hudi_flight_engine.commit.lock import LOCK_FILE
from hudi_flight_engine.errors import (
    ConflictError,
    CorruptError,
    HudiError,
    NotFoundError,
    StorageError,
)
from hudi_flight_engine.spi import Author, join_path
from hudi_flight_server.core.catalog import Catalog
from hudi_flight_server.core.claims import CLAIMS_FILE
from hudi_flight_server.settings import Settings
from tests.simulation.store import WRITING_VERBS, Connection, Crash, Fault, UnexpectedError
from tests.simulation.world import World

FAULTS = (Fault.CRASH, Fault.FAILURE, Fault.LOST_REPLY, Fault.DUPLICATE, Fault.LONG_PAUSE)

_FIRST_IDS = {1, 2}
_REQUEST_SECONDS = 0.001
_PAUSE_SECONDS = 500
_REPEAT_AFTER_SECONDS = 5
_WEEK_SECONDS = 7 * 24 * 3600


class Subject(NamedTuple):
    call: Callable
    begins_in_trash: bool
    ends_in: str | None
    """A table's name, the trash, or nowhere."""


SUBJECTS = {
    "drop": Subject(lambda catalog: catalog.drop("t", purge=False), False, "trash"),
    "purge": Subject(lambda catalog: catalog.drop("t", purge=True), False, None),
    "rename": Subject(lambda catalog: catalog.rename("t", "u", "request"), False, "u"),
    "clone": Subject(
        lambda catalog: catalog.clone("t", partial(_open, catalog, "t"), "u", None, "request"),
        False,
        "u",
    ),
    "restore": Subject(lambda catalog: catalog.restore("t", None, "t", "request"), True, "t"),
    "restore as": Subject(lambda catalog: catalog.restore("t", None, "u", "request"), True, "u"),
    "empty": Subject(lambda catalog: catalog.empty_trash(lambda id: True, None), True, None),
    "expire": Subject(lambda catalog: catalog.trash.expire(), True, None),
}


def runs():
    return [partial(sweep, *one) for one in itertools.product(SUBJECTS, FAULTS)]


def sweep(subject, fault, step=1):
    """Put the fault at every write of the call, or at every `step`th. Returns how many it tried."""
    position = len(subject) % step
    try:
        while _Run(subject, fault, position).play():
            position += step
    except Exception as error:
        error.add_note(f"in the warehouse's {subject}, with {fault.name} at write {position}")
        raise
    return position // step


class Folder:
    """A folder of the bucket, through one server's connection."""

    def __init__(self, bucket, uri, *, is_local=False, rewrite=0):
        self.uri = uri
        self.is_local = is_local
        self.rewrite_seconds = rewrite
        self._bucket = bucket
        self._root = uri.removeprefix("s3://").partition("/")[2]

    def __getattr__(self, method):
        """Most methods take a path first."""
        send = getattr(self._bucket, method)
        return lambda path, *rest, **options: send(self._key(path), *rest, **options)

    def check_safe_to_write(self):
        """It honours conditions."""

    def ancestor(self, levels):
        return Folder(self._bucket, self.uri.rsplit("/", levels)[0], is_local=self.is_local)

    def sync(self, paths):
        """Power cuts are not simulated."""

    def paths_under(self, folder):
        return [join_path(folder, path) for path in self._bucket.under(self._key(folder))]

    def copy(self, source, target):
        self._bucket.copy(self._key(source), self._key(target))

    def move(self, source, target):
        self._bucket.move(self._key(source), self._key(target))

    def create_copies(self, paths, data):
        self._bucket.create_copies(list(map(self._key, paths)), data)

    def delete(self, paths):
        self._bucket.delete(map(self._key, paths))

    def _key(self, path):
        return join_path(self._root, path).rstrip("/")


class _Bucket(Connection):
    """One server's connection, with the requests that only a warehouse makes."""

    def under(self, folder):
        self._send("list", folder)
        return self._store.under(folder)

    def copy(self, source, target):
        def effect():
            if source not in self._store.files:
                raise FileNotFoundError(source)
            self._store.put(target, self._store.files[source].data)

        self._write("copy", target, effect)


class _Servers(World):
    """Catalogs over one store. Each calls the bucket by its own name, and so has its own faults."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self._buckets = {}

    @contextmanager
    def running(self, **options):
        def connect(uri, *_, **__):
            return Folder(self._buckets[uri.split("/")[2]], uri)

        with (
            super().running(**options),
            patch("hudi_flight_engine.storage.locations.RemoteStorage", connect),
            patch("hudi_flight_server.core.claims.run_periodically", self._run_periodically),
        ):
            yield self

    def catalog(self, faults=lambda verb: None):
        def before(verb, path):
            fault = faults(verb)
            self.scheduler.sleep(_PAUSE_SECONDS if fault is Fault.LONG_PAUSE else _REQUEST_SECONDS)
            if not path.endswith((LOCK_FILE, CLAIMS_FILE)) and fault is None:
                self._run_due_tasks()
            self.trace.append(f"{self.scheduler.elapsed:10.4f} {name} {verb} {path} {fault or ''}")
            return fault

        name = f"server{len(self._buckets)}"
        self._buckets[name] = _Bucket(self.store, before)
        runtime = Runtime(
            workers=1,
            cache_dir="off",
            clock=self.scheduler.now,
            sleep=self.scheduler.sleep,
            randomness=random.Random(self.random.getrandbits(64)),
        )
        return Catalog(Settings(warehouse=f"s3://{name}"), runtime)


class _Run:
    def __init__(self, subject, fault, position):
        self._name, self._subject = subject, SUBJECTS[subject]
        self._fault, self._position = fault, position
        files = _first_files(self._subject.begins_in_trash)
        elapsed = _WEEK_SECONDS + 60 if subject == "expire" else 60
        self._world = _Servers(f"{subject} {fault} {position}", files, elapsed=elapsed)
        self._num_writes = 0
        self._acknowledged = set(_FIRST_IDS)

    def play(self):
        """Returns whether the call had a write at the position."""
        world = self._world
        with world.running(small_writes_hold_lock=world.random.random() < 0.5):
            actors = (self._call, self._write, self._read, self._repeat_meanwhile)
            world.scheduler.run(*actors)
            self._repeat()
            self._check_end()
        return self._num_writes > self._position

    def _fault_of(self, verb):
        if verb not in (*WRITING_VERBS, "copy"):
            return None
        self._num_writes += 1
        return self._fault if self._num_writes == self._position + 1 else None

    def _call(self):
        catalog = self._world.catalog(self._fault_of)
        self._world.scheduler.sleep(0.05)
        try:
            self._subject.call(catalog)
        except (Crash, StorageError, UnexpectedError):
            pass
        except (HudiError, FileNotFoundError):
            if self._fault is not Fault.LONG_PAUSE:  # after which another has done its work
                raise

    def _write(self):
        """A row that is acknowledged must stay, and one that is refused must not appear."""
        world, catalog = self._world, self._world.catalog()
        for id in (3, 4):
            world.scheduler.sleep(world.random.uniform(0, 0.1))
            with suppress(NotFoundError, ConflictError), _detecting_drops(catalog, "t"):
                _open(catalog, "t").upsert(_row(id))
                self._acknowledged.add(id)

    def _read(self):
        world, catalog = self._world, self._world.catalog()
        for name in ("t", "u") * 2:
            world.scheduler.sleep(world.random.uniform(0, 0.1))
            expected = set(_FIRST_IDS if self._name == "clone" else self._acknowledged)
            with suppress(NotFoundError), _detecting_drops(catalog, name):
                assert _ids(_open(catalog, name)) >= expected, f"{name} was seen in part"

    def _repeat_meanwhile(self):
        """The client gives up on a server that stalls, and goes on to use the table elsewhere."""
        if self._fault is Fault.LONG_PAUSE:
            self._world.scheduler.sleep(_REPEAT_AFTER_SECONDS)
            catalog = self._repeat()
            if self._subject.ends_in not in (None, "trash") and self._name != "clone":
                _open(catalog, self._subject.ends_in).upsert(_row(5))
                self._acknowledged.add(5)

    def _repeat(self):
        catalog = self._world.catalog()
        if self._name == "expire":
            self._world.scheduler.sleep(3600)
        try:
            self._subject.call(catalog)
        except NotFoundError:
            if self._name not in ("drop", "purge"):  # which take no request id
                raise
        return catalog

    def _check_end(self):
        ends_in, catalog = self._subject.ends_in, self._world.catalog()
        self._world.scheduler.sleep(3600)
        catalog.trash.expire()  # a claim that could not be released goes here at the latest
        entries = catalog.trash.entries(lambda id: True)
        assert [entry.table for entry in entries] == ["t"] * (ends_in == "trash")
        if ends_in == "trash":
            assert catalog.names() == set()
            ends_in = catalog.restore("t", None, "t", None).table
        names = {ends_in, "t" if self._name == "clone" else None} - {None}
        assert catalog.names() == names
        for name in names:
            self._check_table(_open(catalog, name), name)

        # No rows are left anywhere else, and the names that were given up are free.
        holders = {path.split("/")[0] for path in self._world.store.files if ".parquet" in path}
        assert holders == names
        assert b'"claims": []' in self._world.store.files[CLAIMS_FILE].data
        for name in {"t", "u"} - names:
            _create(catalog, name)
            assert _ids(_open(catalog, name)) == set()

    def _check_table(self, table, name):
        found = _ids(table)
        assert table.describe().properties["hoodie.table.name"] == name
        if self._name == "clone" and name == "u":
            assert _FIRST_IDS <= found <= self._acknowledged
        else:
            assert found == self._acknowledged
            (savepoint,) = table.describe().savepoints
            assert _ids(table, as_of=savepoint) == {1}
            assert table.upsert(_row(2), request_id="second").duplicate
        began = self._world.scheduler.elapsed
        table.upsert(_row(9))
        assert self._world.scheduler.elapsed - began < 1, "the write had to wait for a lock"
        assert _ids(table) == found | {9}
        assert not table.verify().findings


@cache
def _first_files(is_dropped):
    world = _Servers()
    with world.running():
        catalog = world.catalog()
        _create(catalog, "t")
        table = _open(catalog, "t")
        table.upsert(_row(1))
        table.savepoint()
        table.upsert(_row(2), request_id="second")
        if is_dropped:
            catalog.drop("t", purge=False)
    return world.store.files


@contextmanager
def _detecting_drops(catalog, name):
    """What a session does with the errors of a request whose table has gone."""
    try:
        yield
    except (CorruptError, FileNotFoundError):
        if catalog.exists(name):
            raise
        raise NotFoundError(name) from None


def _create(catalog, name):
    catalog.create(name, _row(0).schema, TableSettings(type="cow", key=["id"]), Author())


def _open(catalog, name):
    if (location := catalog.locate(name)) is None:
        raise NotFoundError(name)
    return catalog.open(location)


def _row(id):
    return pa.table({"id": [id]})


def _ids(table, **options):
    return set(table.scan(**options).to_arrow()["id"].to_pylist())
