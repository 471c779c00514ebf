"""The whole simulation: every fault at every request of every operation, then random schedules."""

import argparse
import gc
import itertools
import logging
import random
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import partial
from pathlib import Path

from tests.simulation import cloning, transactions, warehouse
from tests.simulation.request_ids import sweep_request_index
from tests.simulation.scenario import INDEXED_VARIANTS, VARIANTS
from tests.simulation.schedules import run_schedule
from tests.simulation.store import Crash, Fault
from tests.simulation.sweeps import INDEX_SUBJECTS, SUBJECTS, sweep

_SWEPT_FAULTS = (Fault.CRASH, Fault.LOST_REPLY, Fault.LONG_PAUSE, Fault.LATE_EXCEPTION)
_REPORT_SECONDS = 30
_OBJECTS_BETWEEN_COLLECTIONS = 50_000
_FAILURES_FILE = Path(".cache/simulation/failures.txt")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schedules", type=int, default=10_000)
    parser.add_argument("--jobs", type=int, help="processes; by default, one for each core")
    parser.add_argument("--seed", type=int, help="run this schedule alone, and print its requests")
    parser.add_argument("--failures", type=Path, default=_FAILURES_FILE, help="where to keep them")
    options = parser.parse_args()
    if options.seed is not None:
        return _replay(options.seed)
    return int(_run_all(_list_runs(options.schedules), options.jobs, options.failures) > 0)


def _list_runs(num_schedules):
    """Long and short runs are mixed, so that the share that is done tells the time that is left."""
    runs = [partial(sweep, *one) for one in itertools.product(SUBJECTS, VARIANTS, _SWEPT_FAULTS)]
    indexed = itertools.product(INDEX_SUBJECTS, INDEXED_VARIANTS, _SWEPT_FAULTS)
    runs += [partial(sweep, *one) for one in indexed]
    runs += [partial(sweep_request_index, *one) for one in itertools.product((6, 9), _SWEPT_FAULTS)]
    runs += [*cloning.runs(), *warehouse.runs(), *transactions.runs(num_schedules // 10)]
    runs += [partial(run_schedule, seed) for seed in range(num_schedules)]
    random.Random(0).shuffle(runs)
    return runs


def _run_all(runs, jobs, failures_path):
    """Report each failure when it is found. Returns how many there were."""
    failures_path.parent.mkdir(parents=True, exist_ok=True)
    began = reported = time.monotonic()
    failures = 0
    with (
        failures_path.open("w") as file,
        ProcessPoolExecutor(jobs, initializer=_start_worker) as pool,
    ):
        futures = [pool.submit(_failure_of, run) for run in runs]
        for done, future in enumerate(as_completed(futures), 1):
            if failure := future.result():
                failures += 1
                print(failure, flush=True)
                print(failure, file=file, flush=True)
            if (now := time.monotonic()) > reported + _REPORT_SECONDS or done == len(runs):
                reported, minutes = now, (now - began) / 60
                print(
                    f"{done} of {len(runs)} sweeps and schedules in {minutes:.1f} minutes, "
                    f"{failures} failed, about {minutes * (len(runs) / done - 1):.0f} minutes left",
                    flush=True,
                )
    return failures


def _start_worker():
    logging.disable()
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


def _replay(seed):
    try:
        print(*run_schedule(seed), f"seed {seed} passed", sep="\n")
    except Exception as error:
        print(*getattr(error, "trace", ()), sep="\n")
        raise
    return 0


def _failure_of(run):
    try:
        run()
    except (Exception, Crash) as error:
        return "".join(traceback.format_exception_only(error))
    return None


if __name__ == "__main__":
    sys.exit(main())
