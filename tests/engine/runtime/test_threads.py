"""The shared threads: limits hold, nothing deadlocks, and one slow task delays no other."""

import subprocess
import sys
import threading
import weakref
from types import SimpleNamespace

import pytest

from hudi_flight_engine.runtime import threads
from hudi_flight_engine.runtime.threads import (
    BoundedExecutor,
    concurrent_map,
    concurrent_pair,
    run_later,
    run_periodically,
    start_task,
    stop_idle_threads,
)

TIMEOUT = 60
REMOTE = SimpleNamespace(is_local=False)


def test_a_thread_is_reused_for_its_kind_of_work_until_it_is_stopped():
    def run(kind):
        return start_task(threading.current_thread, kind).result(TIMEOUT)

    first = run("one")
    assert run("one") is first
    assert run("other") is not first
    stop_idle_threads()
    assert not first.is_alive()


def test_an_idle_thread_ends_and_loses_no_task(monkeypatch):
    monkeypatch.setattr(threads, "_IDLE_SECONDS", 0)
    used = {start_task(threading.current_thread, "brief").result(TIMEOUT) for _ in range(200)}
    for thread in used:
        thread.join(TIMEOUT)
        assert not thread.is_alive()


def test_an_idle_thread_keeps_no_result_alive():
    freed = threading.Event()
    weakref.finalize(start_task(threading.Event, "test").result(TIMEOUT), freed.set)
    assert freed.wait(TIMEOUT)


def test_an_executor_runs_only_so_many_tasks_and_can_cancel_the_rest():
    started, may_end = threading.Barrier(3), threading.Event()
    executor = BoundedExecutor(2, "test")
    futures = [
        executor.submit(lambda: (started.wait(TIMEOUT), may_end.wait(TIMEOUT))) for _ in range(5)
    ]
    started.wait(TIMEOUT)
    executor.shutdown(wait=False, cancel_futures=True)
    may_end.set()
    executor.shutdown()
    assert [future.cancelled() for future in futures] == [False, False, True, True, True]
    assert all(future.done() for future in futures)
    with pytest.raises(RuntimeError, match="shutdown"):
        executor.submit(int)


def test_nested_requests_do_not_deadlock():
    def inner(n):
        return concurrent_pair(REMOTE, lambda: n, lambda: concurrent_map(REMOTE, abs, [-n, 1]))

    assert concurrent_map(REMOTE, inner, range(100)) == [(n, [n, 1]) for n in range(100)]


def test_a_failure_is_raised_only_once_the_other_request_has_ended():
    failing, ended = threading.Event(), []

    def fail():
        failing.set()
        raise KeyError

    with pytest.raises(KeyError):
        concurrent_pair(REMOTE, fail, lambda: ended.append(failing.wait(TIMEOUT)))
    assert ended == [True]


def test_a_stuck_periodic_task_delays_no_other():
    is_stuck, other_ran = threading.Event(), threading.Event()

    def get_stuck():
        is_stuck.set()
        other_ran.wait(2 * TIMEOUT)

    with run_periodically(0.001, get_stuck, "a slow renewal"):
        assert is_stuck.wait(TIMEOUT)
        with run_periodically(0.001, other_ran.set, "a heartbeat"):
            assert other_ran.wait(TIMEOUT)


def test_a_task_for_later_runs_once_unless_it_is_cancelled():
    ran, calls = threading.Event(), []
    cancelled = run_later(3600, lambda: calls.append("cancelled"), "a release")
    run_later(3600, lambda: calls.append("brought forward"), "a release")
    run_later(0.001, ran.set, "a release")
    assert ran.wait(TIMEOUT)
    cancelled.cancel()
    stop_idle_threads()
    stop_idle_threads()
    assert calls == ["brought forward"]


@pytest.mark.parametrize("in_parent", ["", "import hudi_flight_engine"])
def test_a_forked_worker_runs_its_tasks_for_later_before_it_ends(in_parent):
    program = f"""
import multiprocessing
{in_parent}
def work():
    from hudi_flight_engine.runtime.threads import run_later
    run_later(3600, lambda: print("released", flush=True), "a release")
multiprocessing.get_context("fork").Process(target=work).start()
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=TIMEOUT)
    assert output == "released\n"


def test_a_periodic_task_left_running_does_not_keep_the_process_from_exiting():
    program = """
from hudi_flight_engine.runtime.threads import run_periodically
abandoned = run_periodically(60, int, "a heartbeat")
abandoned.__enter__()
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=TIMEOUT).returncode == 0
