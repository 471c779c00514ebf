"""How far work runs ahead of its consumer."""

import random
import threading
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


@pytest.mark.parametrize(
    ("size", "background", "ahead"), [(1, False, 16), (8 * MIB, False, 4), (1, True, 1)]
)
def test_work_with_small_results_runs_further_ahead_on_a_disk(size, background, ahead):
    items, how = iter(range(100)), {"background": background, "has_small_results": True}
    with (
        Runtime(workers=2) as runtime,
        closing(runtime.map(str, items, None, lambda _: size, **how)) as results,
    ):
        assert (next(results), next(items)) == ("0", ahead)


def test_no_call_queues_behind_background_work():
    def run_a_call(_):
        call = threading.Thread(target=lambda: results.extend(runtime.map(str, [1])))
        call.start()
        call.join(60)
        return list(results)

    results = []
    with Runtime(workers=1) as runtime:
        assert list(runtime.map(run_a_call, [0], background=True)) == [["1"]]


def test_quick_sources_keep_their_turns():
    def read(is_quick):
        sources = [iter(range(10 * n, 10 * n + n % 4)) for n in range(20)]
        return list(runtime.interleave(sources, is_quick=is_quick))

    choose = random.Random(0)
    with Runtime(workers=2) as runtime:
        assert read(lambda _: choose.random() < 0.5) == read(lambda _: False)
