"""Transactions that move an amount between the rows of several tables, through faults.

Meanwhile another server writes to the tables and runs their services, and readers add the amounts
up. No read may find another total, and in the end each transfer must be in all its tables or in
none, as its client was told.
"""

import itertools
import random
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache, partial
from unittest.mock import patch

import pyarrow as pa

from hudi_flight_engine import Runtime, Table
from hudi_flight_engine.commit.lock import LOCK_FILE
from hudi_flight_engine.config.property_rules import TableDefinition
from hudi_flight_engine.errors import AlreadyExistsError, BusyError, ConflictError, StorageError
from hudi_flight_engine.transactions.manager import TransactionManager
from hudi_flight_engine.transactions.snapshots import SnapshotSet
from hudi_flight_engine.write.definition import create_table
from tests.simulation.store import WRITING_VERBS, Connection, Crash, Fault, UnexpectedError
from tests.simulation.warehouse import Folder
from tests.simulation.world import World

FAULTS = (Fault.CRASH, Fault.LOST_REPLY, Fault.DUPLICATE, Fault.LONG_PAUSE, Fault.LATE_EXCEPTION)
STORES = ("s3", "disk", "gcs")

_TABLES = {"a": ("mor", 9, False), "b": ("cow", 6, False), "s/c": ("mor", 9, True)}
"""Each one's type, its version, and whether it has a metadata table."""
_SCHEMA = pa.schema({"id": pa.int64(), "amount": pa.int64()})
_ACCOUNTS = (0, 1)
_FIRST_RECEIPT = 100
_FAILURES = (Crash, StorageError, ConflictError, BusyError, UnexpectedError)
_PAUSE_SECONDS = {Fault.PAUSE: 45, Fault.LONG_PAUSE: 500}


def runs(num_schedules):
    sweeps = [partial(sweep, *one) for one in itertools.product(STORES, FAULTS)]
    return sweeps + [partial(run_schedule, seed) for seed in range(num_schedules)]


def sweep(store, fault, step=1):
    """Put the fault at every write of a transfer, or every `step`th. Returns how many it tried."""
    for position in itertools.count(len(fault.name) % step, step):
        writes = itertools.count()

        def faults(verb, position=position, writes=writes):
            return fault if verb in WRITING_VERBS and next(writes) == position else None

        with _running(f"{store} {fault.name} {position}", store) as run:
            run.play(partial(run.transfer, _Transfer(1, ("a", "s/c"), 0), faults))
        if next(writes) <= position:
            return position // step
    return 0


def run_schedule(seed):
    """Three clients make two transfers each, with random faults. Returns the transfers."""
    with _running(seed, STORES[seed % len(STORES)]) as run:
        rng, numbers = run.world.random, itertools.count(1)
        rate = rng.choice((0, 0.01, 0.04))

        def faults(verb):
            if rng.random() < (rate if verb in WRITING_VERBS else rate / 8):
                return rng.choice(list(Fault))
            if rng.random() < 0.05:
                run.world.scheduler.sleep(0.03 * rng.random())
            return None

        def client():
            for _ in range(2):
                names = rng.sample(list(_TABLES), rng.choice((2, 2, 3)))
                run.transfer(_Transfer(next(numbers), names, rng.choice(_ACCOUNTS)), faults)

        run.play(client, client, client)
    return run.transfers


@dataclass
class _Transfer:
    """The first table gives an amount to each of the others, and all get a receipt."""

    number: int
    tables: tuple
    account: int
    is_committed: bool | None = False
    """What its client was told. None if that never found out."""

    def amount_for(self, name):
        amount = 1 << self.number
        return -amount * (len(self.tables) - 1) if name == self.tables[0] else amount


class _Server:
    def __init__(self, world, faults=lambda verb: None, skew=0):
        def before(verb, path):
            fault = faults(verb)
            world.scheduler.sleep(_PAUSE_SECONDS.get(fault, 0.0001))
            if not path.endswith(LOCK_FILE) and fault is None:
                world._run_due_tasks()
            world.trace.append(
                f"{world.scheduler.elapsed:10.4f} {name} {verb} {path} {fault or ''}"
            )
            return fault

        name, bucket = world.random.getrandbits(16), Connection(world.store, before)
        runtime = Runtime(
            workers=1,
            clock=lambda: world.scheduler.now() + timedelta(seconds=skew),
            sleep=world.scheduler.sleep,
            randomness=random.Random(world.random.getrandbits(64)),
        )
        folder = partial(Folder, bucket, is_local=world.is_local, rewrite=world.rewrite_seconds)
        self.tables = {one: Table(folder(f"s3://b/w/{one}"), runtime) for one in _TABLES}
        self.manager = TransactionManager(
            folder("s3://b/w"), runtime, self.tables.get, timedelta(hours=9)
        )

    def table(self, id, name):
        return self.manager.join(id, None).table(name, self.tables[name])

    def commit(self, id):
        self.manager.join(id, None).commit(lambda name: nullcontext(self.tables[name]))


class _Run:
    def __init__(self, world):
        self.world = world
        self.transfers = []

    def play(self, *clients):
        self.world.scheduler.run(*clients, self._write_beside, self._query, self._read_slowly)
        self.world.scheduler.sleep(600)
        server = _Server(self.world)
        server.manager.finish_interrupted_commits()
        found = self._check(server)
        for table in server.tables.values():  # whatever was left pending must not come back
            table.upsert(_row(-1))
        assert self._check(server) == found

    def transfer(self, transfer, faults):
        self.transfers.append(transfer)
        start = partial(_Server, self.world, faults, self.world.random.choice((0, 0, -0.7, 4)))
        server = start()
        id = server.manager.begin()
        try:
            for name in transfer.tables:
                change = {"amount": f"amount + {transfer.amount_for(name)}"}
                server.table(id, name).update(change, f"id = {transfer.account}")
                server.table(id, name).upsert(_row(_FIRST_RECEIPT + transfer.number))
            transfer.is_committed = None
            server.commit(id)
            transfer.is_committed = True
        except _FAILURES:
            with suppress(*_FAILURES):
                self._find_out(transfer, start(), id)

    def _find_out(self, transfer, server, id):
        """After a failure, a client repeats its commit, rolls back, or goes away."""
        choice = self.world.random.choice(("commit", "roll back", "leave"))
        if choice == "commit" and transfer.is_committed is None:
            server.commit(id)
            transfer.is_committed = True
        elif choice == "roll back":
            # A transaction whose commit went through to the end has nothing left to roll back.
            has_log = f"w/.transactions/logs/{id}/head" in self.world.store.files
            try:
                server.manager.join(id, None).roll_back()
                transfer.is_committed = False if has_log else transfer.is_committed
            except AlreadyExistsError:
                transfer.is_committed = True

    def _write_beside(self):
        rng, server = self.world.random, _Server(self.world)
        for number in range(3):
            self.world.scheduler.sleep(rng.choice((0.01, 0.03, 40, 200)) * rng.random())
            table = server.tables[rng.choice(list(_TABLES))]
            with suppress(ConflictError):
                rng.choice((partial(table.upsert, _row(10 + number)), table.compact))()

    def _query(self):
        """Read as one SQL query does."""
        rng, server = self.world.random, _Server(self.world)
        for _ in range(4):
            self.world.scheduler.sleep(rng.choice((0.01, 0.03, 10)) * rng.random())
            snapshots, scans = SnapshotSet(server.tables.get, {}), []
            with suppress(ConflictError, BusyError):
                for name in rng.sample(list(_TABLES), len(_TABLES)):
                    scans.append(scan := server.tables[name].scan())
                    snapshots.add(name, scan)
                assert _total(scans) == 0

    def _read_slowly(self):
        rng, server, scans = self.world.random, _Server(self.world), []
        id = server.manager.begin()
        with suppress(ConflictError, BusyError):
            for name in rng.sample(list(_TABLES), len(_TABLES)):
                self.world.scheduler.sleep(rng.choice((0.01, 0.03, 300)) * rng.random())
                scans.append(server.table(id, name).scan())
            assert _total(scans) == 0

    def _check(self, server):
        """Returns the numbers of the transfers that took effect."""
        stored = {
            name: {row["id"]: row["amount"] for row in table.scan().to_arrow().to_pylist()}
            for name, table in server.tables.items()
        }
        amounts, committed = dict.fromkeys(itertools.product(_TABLES, _ACCOUNTS), 0), []
        for one in self.transfers:
            has_receipt = {_FIRST_RECEIPT + one.number in stored[name] for name in one.tables}
            assert len(has_receipt) == 1, f"{one} is in only some of its tables"
            assert one.is_committed in (None, *has_receipt), f"{one} has another outcome"
            if True in has_receipt:
                committed.append(one.number)
                for name in one.tables:
                    amounts[name, one.account] += one.amount_for(name)
        assert {(name, key): stored[name][key] for name, key in amounts} == amounts
        return committed


def _row(key):
    return pa.table({"id": [key], "amount": [0]}, _SCHEMA)


def _total(scans):
    return sum(sum(scan.to_arrow()["amount"].to_pylist()) for scan in scans)


@contextmanager
def _running(seed, store):
    kind = {"is_local": store == "disk", "rewrite_seconds": int(store == "gcs")}
    world = World(seed, _first_files(), elapsed=60, **kind)
    try:
        with (
            world.running(small_writes_hold_lock=world.random.random() < 0.5),
            patch("hudi_flight_engine.transactions.snapshots.run_later", world._run_later),
        ):
            yield _Run(world)
    except Exception as error:
        error.add_note(f"in the transactions of the seed {seed!r}")
        error.trace = world.trace
        raise


@cache
def _first_files():
    with World("transactions").running() as world:
        for name, table in _Server(world).tables.items():
            type, version, has_metadata = _TABLES[name]
            layout = TableDefinition("t", type, version, ["id"], [], [], False)
            properties = {"hoodie.metadata.enable": str(has_metadata).lower()}
            create_table(table._context, layout, _SCHEMA, properties)
            table.upsert(pa.concat_tables(map(_row, _ACCOUNTS)))
    return world.store.files
