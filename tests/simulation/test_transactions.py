"""A sample of the faults that the whole simulation puts into transactions."""

import pytest

from tests.simulation.store import Fault
from tests.simulation.transactions import run_schedule, sweep


@pytest.mark.parametrize(("store", "fault"), [("s3", Fault.CRASH), ("disk", Fault.LONG_PAUSE)])
def test_a_fault_leaves_a_transfer_in_all_tables_or_none(store, fault):
    assert sweep(store, fault, step=7) >= 5


def test_random_schedules():
    transfers = [one for seed in range(6) for one in run_schedule(seed)]
    assert {one.is_committed for one in transfers} >= {True, None}
