"""How far work runs ahead of its consumer."""

from contextlib import closing
from types import SimpleNamespace

import pytest

from hudi_flight_engine import Runtime

MIB = 1 << 20


@pytest.mark.parametrize(
    ("is_local", "size", "ahead"),
    [(True, 1, 3), (False, 1, 32), (False, 4 * MIB, 8), (False, 99 * MIB, 3)],
)
def test_work_runs_ahead_by_storage_and_size(is_local, size, ahead):
    items, storage = iter(range(100)), SimpleNamespace(is_local=is_local)
    with (
        Runtime(workers=2) as runtime,
        closing(runtime.map(str, items, storage, lambda _: size)) as results,
    ):
        assert next(results) == "0"
        assert next(items) == ahead
