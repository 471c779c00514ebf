"""One simulated run: a table with some history, calls on it, and what they were told."""

import itertools
import random
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import pyarrow as pa

from hudi_flight_engine.config.property_rules import TableDefinition
from hudi_flight_engine.errors import ConflictError, HistoryExpiredError, StorageError
from hudi_flight_engine.timeline.instants import parse_instant
from hudi_flight_engine.write.definition import create_table
from tests.simulation.operations import PARTITIONS, SCHEMA, SHARED_IDS, Operation
from tests.simulation.store import Crash, UnexpectedError
from tests.simulation.world import World
from tests.support.indexes import ALL_INDEXES

_TIMELINE_FOLDERS = (".hoodie", ".hoodie/timeline")


class TableVariant(NamedTuple):
    type: str
    version: int
    has_metadata: bool
    has_indexes: bool = False

    def __str__(self):
        suffix = "-indexes" * self.has_indexes
        return f"{self.type}-{self.version}{'-metadata' * self.has_metadata}{suffix}"


VARIANTS = [TableVariant(*one) for one in itertools.product(("mor", "cow"), (9, 6), (True, False))]
INDEXED_VARIANTS = [
    TableVariant("mor", 9, True, True),
    TableVariant("cow", 8, True, True),
    TableVariant("mor", 6, True, True),
]


@dataclass
class Attempt:
    operation: Operation
    commits_before: int
    commits_after: int = 0
    result: object = None
    error: BaseException | None = None

    @property
    def is_outcome_unknown(self):
        return isinstance(self.error, Crash | StorageError | UnexpectedError)


class Read(NamedTuple):
    rows: list
    checkpoint: str
    commits_before: int
    commits_after: int


class Scenario:
    def __init__(self, world, variant, first_rows):
        self.world = world
        self.variant = variant
        self.first_rows = first_rows
        self.attempts = []
        self.snapshots = []
        self.increments = []

    def copy(self):
        """A scenario that goes on from this moment, in a copy of the world."""
        scenario = Scenario(self.world.copy(), self.variant, self.first_rows)
        scenario.attempts = list(self.attempts)
        scenario.snapshots, scenario.increments = list(self.snapshots), list(self.increments)
        return scenario

    def commits(self):
        """Those of this run, in the order in which the store got them."""
        paths = (path.rpartition("/") for path in dict.fromkeys(self.world.store.created))
        names = (name for folder, _, name in paths if folder in _TIMELINE_FOLDERS)
        return [one for one in map(parse_instant, names) if one and one.is_commit]

    @property
    def was_cleaned(self):
        return any(
            attempt.operation.kind in ("clean", "thin", "erase") for attempt in self.attempts
        )

    def attempt(self, operation, table):
        """Any error that does not invite a retry fails the run."""
        attempt = Attempt(operation, len(self.commits()))
        self.attempts.append(attempt)
        try:
            attempt.result = operation.send(table)
        except (Crash, StorageError, ConflictError, UnexpectedError) as error:
            attempt.error = error
        attempt.commits_after = len(self.commits())
        return attempt

    def read_snapshot(self, table):
        self.snapshots.append(self._read(table))

    def read_increment(self, table):
        start = self.increments[-1].checkpoint if self.increments else None
        self.increments.append(self._read(table, query="incremental", start=start))

    def recover(self):
        """Minutes later, a new server repeats what failed and may be repeated."""
        self.world.scheduler.sleep(600)
        table = self.world.server("recovery")
        last = {attempt.operation.name: attempt for attempt in self.attempts}
        failed = [attempt.operation for attempt in last.values() if attempt.error]
        closing = Operation.random("append", 999, self.world.random)
        for operation in (*(one for one in failed if one.may_be_repeated), closing):
            if error := self.attempt(operation, table).error:
                raise error

    @contextmanager
    def annotating_failures(self, note):
        """A failure gets the note, and the requests that led to it as `trace`."""
        try:
            yield
        except Exception as error:
            error.add_note(note)
            error.trace = self.world.trace
            raise

    def _read(self, table, **request):
        before = len(self.commits())
        try:
            scan = table.scan(meta_fields=True, **request)
            rows = scan.to_arrow().to_pylist()
        except HistoryExpiredError:
            # These cleans keep no margin of time, but only a newer commit lets one reach a read.
            if len(self.commits()) == before:
                raise
            return self._read(table, **request)
        return Read(rows, scan.checkpoint, before, len(self.commits()))


@contextmanager
def new_scenario(variant, seed=0, *, is_local=False, rewrite_seconds=0, **options):
    """The `options` are those of `World.running`."""
    files, rows = _initial_table(variant)
    # Late enough for the slowest clock to be past the time that restores go back to.
    world = World(seed, files, elapsed=300.0, is_local=is_local, rewrite_seconds=rewrite_seconds)
    with world.running(**options):
        yield Scenario(world, variant, rows)


@cache
def _initial_table(variant):
    """Logs to compact, and a metadata table that is compacted at every other commit."""
    properties = {
        "hoodie.metadata.enable": str(variant.has_metadata).lower(),
        "hoodie.metadata.compact.max.delta.commits": "2",
        "hoodie.keep.min.commits": "2",
        "hoodie.archive.beyond.savepoint": "true",
        "hoodie.clean.commits.retained": "1",
        "hoodie.clean.hours.retained": "0",
        "hoodie.flight.history.days": "7",
        "hoodie.flight.history.max.multiple": "2",
        "hoodie.flight.history.min.bytes": "0",
    }
    rows = [
        {"id": key, "p": p, "ts": 1, "v": key, "note": "first"}
        for p in PARTITIONS
        for key in SHARED_IDS[:-1]
    ]
    with World(random.Random("beginning").random()).running() as world:
        table = world.server()
        key = ["id", "p"] if variant.has_indexes else ["id"]  # a record index has each key once
        layout = TableDefinition("t", variant.type, variant.version, key, ["p"], ["ts"], False)
        create_table(table._context, layout, SCHEMA, properties)
        if variant.has_indexes:
            table.alter(properties=ALL_INDEXES)
        table.upsert(pa.Table.from_pylist(rows, SCHEMA))
        table.upsert(pa.Table.from_pylist(rows[::3], SCHEMA))
    return world.store.files, {(row["p"], row["id"]): row for row in rows}
