"""A sample of what `make simulate` runs, and proof that it can fail."""

import pytest

from hudi_flight_engine.commit import inflight
from hudi_flight_engine.commit.lock import TableLock
from hudi_flight_engine.errors import ConflictError
from tests.simulation.scenario import INDEXED_VARIANTS, VARIANTS, TableVariant
from tests.simulation.schedules import run_schedule
from tests.simulation.store import Fault
from tests.simulation.sweeps import SUBJECTS, run_with_fault, sweep


@pytest.mark.parametrize("subject", SUBJECTS)
def test_a_crash_loses_nothing_and_leaves_nothing(subject):
    number = SUBJECTS.index(subject)
    variant = VARIANTS[(number + 6) % len(VARIANTS)]
    assert sweep(subject, variant, Fault.CRASH, first=number % 3, stride=3) > 0


@pytest.mark.parametrize(
    ("subject", "variant"),
    [("update", TableVariant("mor", 9, True)), ("compact", TableVariant("mor", 6, False))],
)
def test_a_server_that_wakes_late_does_no_harm(subject, variant):
    assert sweep(subject, variant, Fault.LONG_PAUSE, first=1, stride=3) > 0


@pytest.mark.parametrize(
    ("subject", "variant"), [("upsert", 0), ("overwrite", 2), ("first_index", 1)]
)
def test_the_indexes_stay_true_through_a_crash(subject, variant):
    assert sweep(subject, INDEXED_VARIANTS[variant], Fault.CRASH, first=8, stride=9) > 0


@pytest.mark.parametrize("fault", [Fault.EXCEPTION, Fault.LATE_EXCEPTION])
def test_an_unexpected_exception_loses_and_doubles_nothing(fault):
    assert sweep("append", TableVariant("mor", 9, True), fault, first=1, stride=3) > 0


@pytest.mark.parametrize("fault", [Fault.CRASH, Fault.LOST_REPLY, Fault.LONG_PAUSE])
def test_a_commit_through_an_intent_file_survives_a_fault_at_any_step(fault):
    assert sweep("update", TableVariant("cow", 9, True), fault, first=1, stride=3) > 0


def test_a_server_that_wakes_after_archival_forgets_its_own_late_files():
    assert run_with_fault("erase", TableVariant("mor", 6, False), Fault.LONG_PAUSE, path="parquet$")


@pytest.mark.parametrize(("subject", "version"), [("delete", 9), ("upsert", 9), ("append", 6)])
def test_a_late_plan_of_an_archived_compaction_leaves_the_indexes_true(subject, version):
    (variant,) = (one for one in INDEXED_VARIANTS if str(one) == f"mor-{version}-metadata-indexes")
    assert run_with_fault(subject, variant, Fault.LONG_PAUSE, path="metadata/.*compaction.req")


@pytest.mark.parametrize("seed", range(0, 72, 9))
def test_a_random_schedule(seed):
    assert run_schedule(seed)


def test_it_catches_a_missing_conflict_check_and_the_seed_repeats_that(monkeypatch):
    monkeypatch.setattr(inflight, "check_conflicts", lambda *_: None)
    seed, first = next(_failures(range(50)))
    assert f"SEED={seed}" in first.__notes__[0]
    _, again = next(_failures([seed]))
    assert (again.args, again.trace) == (first.args, first.trace)


@pytest.mark.parametrize("type", ["mor", "cow"])
def test_it_catches_a_missing_fence(monkeypatch, type):
    def stall_unfenced(lock, _intent):
        lock._storage.touch(".hoodie/.flight/unfenced")

    monkeypatch.setattr(TableLock, "log_commit", stall_unfenced)
    monkeypatch.setattr(TableLock, "_check_lease", lambda _: None)
    with pytest.raises(AssertionError, match=r"rows|act on"):
        run_with_fault("update", TableVariant(type, 9, False), Fault.PAUSE, path="unfenced")


def _failures(seeds):
    for seed in seeds:
        try:
            run_schedule(seed)
        except AssertionError as error:
            yield seed, error
        except ConflictError:
            continue  # the damage stopped the schedule before any check
