"""One operation, run again and again with a fault at each of its storage requests in turn."""

import itertools
import re
from functools import cache, partial

from tests.simulation.checks import check
from tests.simulation.operations import HISTORY_SERVICES, KINDS, Operation
from tests.simulation.scenario import new_scenario
from tests.simulation.store import WRITING_VERBS, Fault

SUBJECTS = (*KINDS, "start_metadata", "rollback")
"""The last two are what a write does on finding a metadata table to make, or a dead write."""
INDEX_SUBJECTS = (*KINDS, "rollback", "index", "first_index")
"""For tables with indexes. The last two build them anew, and after they were dropped."""
_LARGE_WITH_METADATA = ("append", "delete", "widen", "numbered")
"""These release the lock in tables with a metadata table. The others do so in those without."""


class FaultInjector:
    """Injects a fault at the nth write. One before a read is like one before the next write."""

    def __init__(self, fault, position, path=""):
        """Only the writes whose paths match the expression `path` are counted."""
        self._path = re.compile(path)
        self._fault = fault
        self._left = position

    @property
    def has_fired(self):
        return self._left < 0

    def __call__(self, verb, path):
        if verb not in WRITING_VERBS or not self._path.search(path):
            return None
        self._left -= 1
        return self._fault if self._left == -1 else None


def sweep(subject, variant, fault, *, first=0, stride=1):
    """Returns how many times the fault was injected."""
    positions = itertools.count(first, stride)
    return len(
        list(itertools.takewhile(partial(run_with_fault, subject, variant, fault), positions))
    )


def run_with_fault(subject, variant, fault, position=0, path=""):
    """Run with the fault at this write. False if the operation was over before it."""
    injector = FaultInjector(fault, position, path)
    scenario = _prepared_scenario(subject, variant).copy()
    with (
        scenario.world.running(**_engine_options(subject, variant)),
        scenario.annotating_failures(
            f"{subject} on {variant} failed with {fault.name} at write {position}"
        ),
    ):
        _play(scenario, subject, injector, has_rival=fault is not Fault.CRASH)
        scenario.recover()
        check(scenario)
    return injector.has_fired


def _engine_options(subject, variant):
    """They follow from the variant, so that every position meets the same requests."""
    return {
        "small_writes_hold_lock": variant.has_metadata != (subject in _LARGE_WITH_METADATA),
        "lists_files": (variant.type == "mor") == (variant.version == 6),
    }


@cache
def _prepared_scenario(subject, variant):
    """All that happens before the operation, which is the same for every fault and position."""
    with (
        new_scenario(
            variant,
            is_local=variant.version == 6,
            rewrite_seconds=int(variant.version > 6 and variant.type == "cow"),
            **_engine_options(subject, variant),
        ) as scenario,
        scenario.annotating_failures(f"preparing {subject} on {variant} failed"),
    ):
        _prepare(scenario, subject)
    return scenario


def _prepare(scenario, subject):
    world = scenario.world
    if subject == "rollback":
        _leave_a_dead_write(scenario)
    elif subject in (*HISTORY_SERVICES, "erase"):
        is_extended = subject == "thin" or scenario.variant.has_metadata != world.is_local
        _make_history(scenario, is_extended)
    elif subject == "start_metadata":
        scenario.attempt(Operation.random("enable_metadata", 1, world.random), world.server())
    elif subject == "restore":
        scenario.attempt(Operation.random("overwrite", 1, world.random), world.server())
    elif subject == "first_index":
        world.server().index(drop=["column_stats", "record_index"])


def _play(scenario, subject, injector, has_rival):
    world = scenario.world
    if subject == "first_index":
        subject = "index"
    operation = Operation.random(
        subject if subject in (*KINDS, "index") else "upsert", 2, world.random
    )
    actors = [partial(scenario.attempt, operation, world.server("victim", injector))]
    world.scheduler.run(*actors, *[partial(_run_rival, scenario, subject)] * has_rival)
    scenario.read_snapshot(world.server("reader"))


def _make_history(scenario, is_extended):
    table, kinds = scenario.world.server(), ["update", "archive", "compact", "overwrite", "update"]
    if is_extended:
        kinds[3:3] = ["upsert", "compact", "thin"]
    for number, kind in enumerate(kinds, 10):
        assert not scenario.attempt(
            Operation.random(kind, number, scenario.world.random), table
        ).error


def _leave_a_dead_write(scenario):
    def crash_after_output(verb, _path):
        verbs.append(verb)
        return Fault.CRASH if "output" in verbs and verb == "swap" else None

    verbs = []
    doomed = Operation.random("update", 1, scenario.world.random, has_id=False)
    assert scenario.attempt(doomed, scenario.world.server("dead", crash_after_output)).error
    scenario.world.scheduler.sleep(200)


def _run_rival(scenario, subject):
    """While the victim is paused, and once its heartbeat has run out, another server goes on."""
    world = scenario.world
    table = world.server("other")
    steps = [(1, "update"), (0, "compact"), (200, "upsert")]
    if subject != "restore":  # which needs the first rows
        steps += [(0, "thin" if subject in ("thin", "archive") else "clean"), (0, "archive")]
    for number, (wait, kind) in enumerate(steps, 3):
        world.scheduler.sleep(wait)
        assert not scenario.attempt(Operation.random(kind, number, world.random), table).error
        scenario.read_increment(table)
