"""Several clients at once against one. Each is a process, so that no client's GIL is the limit."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from benchmarks.speed.inputs import CALLS_PER_CLIENT, CLIENT_ROUNDS, CLIENTS, SMALL_ROWS
from benchmarks.speed.workers import client

_READS_PER_CLIENT = 2


def clients(trial):
    """The figures are the seconds from the first start to the last end, for each call."""
    trial.load("trips")
    trial.warm_up()
    # The helper processes fork from one that has done the imports, but has not touched gRPC.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([client.__name__])
    with context.Manager() as manager, ProcessPoolExecutor(CLIENTS, context) as pool:

        def together(jobs):
            ready = manager.Barrier(len(jobs), timeout=300)
            run = partial(client.run, trial.contender.url, trial.table, ready)
            starts, ends = zip(*pool.map(run, jobs), strict=True)
            return max(ends) - min(starts)

        rows = trial.data.base.effect["num_rows"]
        read = partial(client.read, times=_READS_PER_CLIENT, expected_rows=rows)
        together([read, read])
        for _ in trial.runs():
            for count in (1, 2):
                trial.record(
                    f"readers {count}", together([read] * count) / count / _READS_PER_CLIENT
                )

        for _ in trial.runs()[:CLIENT_ROUNDS]:
            for count in (1, CLIENTS):
                sources = [trial.take("client").path for _ in range(count)]
                jobs = [partial(client.upsert, source=one, size=SMALL_ROWS) for one in sources]
                trial.record(f"writers {count}", together(jobs) / count / CALLS_PER_CLIENT)
    trial.check()
