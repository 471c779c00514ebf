"""How much is fetched together, and how far work runs ahead of its consumer."""

from contextlib import closing
from types import SimpleNamespace

import pytest

from hudi_flight_engine import Runtime
from hudi_flight_engine.storage.base import ByteRange
from hudi_flight_engine.storage.ranges import coalesce

MIB = 1 << 20


def test_near_spans_are_joined():
    spans = [
        ByteRange(5 * MIB, 6 * MIB),
        ByteRange(100, 200),
        ByteRange(0, 50),
        ByteRange(120, 130),
        ByteRange(MIB, MIB),
    ]
    assert coalesce(spans) == [ByteRange(0, 200), ByteRange(5 * MIB, 6 * MIB)]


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
