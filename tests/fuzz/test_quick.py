"""A short, seeded pass over what `make fuzz` explores, and the faults that it has found."""

from random import Random

import pytest

from hudi_flight_engine.config.table_config import TableConfig
from hudi_flight_engine.errors import InvalidRequestError
from tests.fuzz.targets import TARGETS

_SLOW = ("reads", "logs", "hfiles")


@pytest.mark.parametrize("name", TARGETS)
def test_only_coded_errors_come_out(name):
    target = TARGETS[name]
    seeds = range(50 if name in _SLOW else 300)
    accepted = {target.check(target.input(Random(seed))) for seed in seeds}
    assert accepted == {True, False}


@pytest.mark.parametrize("digits", [str(2**63), "9" * 5000])
def test_a_huge_number_in_a_property_is_refused(digits):
    assert TableConfig({"n": str(2**63 - 1)}).number("n", 0) == 2**63 - 1
    with pytest.raises(InvalidRequestError, match=r"below 2\^63"):
        TableConfig({"n": digits}).number("n", 0)
