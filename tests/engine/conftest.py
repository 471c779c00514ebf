import pytest

from tests.simulation.world import World


@pytest.fixture
def world():
    """A store in memory, in virtual time."""
    with World().running() as running:
        yield running
