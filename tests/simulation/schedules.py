"""A random schedule: three servers with their own clocks and faults, and a reader."""

from functools import partial

from tests.simulation.checks import check
from tests.simulation.operations import WRITES, Operation
from tests.simulation.scenario import INDEXED_VARIANTS, VARIANTS, new_scenario
from tests.simulation.store import WRITING_VERBS, Crash, Fault

_INDEXED_EVERY = 7
_SERVERS = 3
_CALLS_EACH = 3
_READS = 3
_RETRIES = 2
_KINDS = (*WRITES, "upsert", "update", "add", "compact", "compact", "cluster")
_HISTORY_SERVICES = ("clean", "thin", "thin", "archive", "archive", "archive", "savepoint")
_SKEWS = (0, 0, 0, 0.005, -0.7, 4, -15, 40, -200)


def run_schedule(seed):
    """Returns the trace of storage requests."""
    variants = INDEXED_VARIANTS if seed % _INDEXED_EVERY == _INDEXED_EVERY - 1 else VARIANTS
    variant, mode = variants[seed % len(variants)], seed // len(VARIANTS)
    is_local, is_like_gcs = mode % 3 == 1, mode % 3 == 2
    with (
        new_scenario(
            variant,
            seed,
            is_local=is_local,
            rewrite_seconds=int(is_like_gcs),
            small_writes_hold_lock=mode % 2 == 0,
            lists_files=mode % 5 < 2,
        ) as scenario,
        scenario.annotating_failures(
            f"seed {seed} failed; repeat it with: make simulate SEED={seed}"
        ),
    ):
        _play(scenario, uses_transactions=seed % 5 in (1, 4))
        scenario.recover()
        check(scenario)
    return scenario.world.trace


def _play(scenario, uses_transactions):
    rng = scenario.world.random
    kinds = rng.choices(_KINDS, k=_SERVERS * _CALLS_EACH)
    if uses_transactions:
        kinds = ["transaction" if kind in ("update", "numbered") else kind for kind in kinds]
    if scenario.variant.has_indexes:
        kinds[rng.randrange(len(kinds))] = "index"
    # Both change the properties. On a disk, one made very late can undo the other: a known gap.
    for only_once in rng.sample(("rename", "enable_metadata"), 1 if scenario.world.is_local else 2):
        if rng.random() < 0.4:
            kinds[rng.randrange(len(kinds))] = only_once
    operations = [
        Operation.random(kind, number, rng, has_id=rng.random() < 0.8)
        for number, kind in enumerate(kinds, 1)
    ]
    if rng.random() < 0.7 and "restore" not in kinds:  # which needs the first rows
        for number, kind in enumerate(rng.choices(_HISTORY_SERVICES, k=2 * _SERVERS), 50):
            position = rng.randint(_SERVERS, len(operations))
            operations.insert(position, Operation.random(kind, number, rng))
    workloads = [operations[n::_SERVERS] for n in range(_SERVERS)]
    # An impatient client sends a request again while the first may still be running.
    if repeatable := [one for one in workloads[0] if one.may_be_repeated and one.kind != "staged"]:
        workloads[1].insert(rng.randrange(_CALLS_EACH), rng.choice(repeatable))
    fault_rate, max_pause = rng.choice((0.01, 0.03, 0.08)), rng.choice((0.01, 30, 300))
    servers = [
        partial(_serve, scenario, f"server-{n}", workload, fault_rate, max_pause)
        for n, workload in enumerate(workloads)
    ]
    scenario.world.scheduler.run(*servers, partial(_follow, scenario, max_pause))


def _serve(scenario, name, operations, fault_rate, max_pause):
    world, rng = scenario.world, scenario.world.random
    start = partial(
        world.server, name, partial(_random_fault, world, fault_rate), rng.choice(_SKEWS)
    )
    table = start()
    for operation in operations:
        for _ in range(1 + _RETRIES * operation.may_be_repeated):
            world.scheduler.sleep(rng.choice((0, max_pause * rng.random())))
            error = scenario.attempt(operation, table).error
            if isinstance(error, Crash):
                table = start()
            if error is None:
                break


def _follow(scenario, max_pause):
    world = scenario.world
    table = world.server("reader", partial(_delay, world))
    for _ in range(_READS):
        world.scheduler.sleep(world.random.choice((0.05, max_pause)) * world.random.random())
        scenario.read_increment(table)
    scenario.read_snapshot(table)


def _random_fault(world, rate, verb, path):
    if world.random.random() < (rate if verb in WRITING_VERBS else rate / 8):
        return world.random.choice(list(Fault))
    return _delay(world, verb, path)


def _delay(world, verb, _path):
    """Now and then a request is slow enough for whole commits to pass it."""
    if verb == "page" or world.random.random() < 0.05:
        world.scheduler.sleep(0.03 * world.random.random())
    return Fault.TORN_LISTING if verb == "list" and world.random.random() < 0.1 else None
